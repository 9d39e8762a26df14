"""Make a function call stand-ins in place of some of the globals that it calls.

In ``len(x) / math.sqrt(n)``, the instruction that loads ``len`` becomes one that loads a constant,
the stand-in. The one that loads ``math`` loads an object whose ``sqrt`` is the stand-in. The new
instructions are padded to the old length, so no jump, line number or exception range moves.

Why nothing simpler works: Python forces the results of ``len`` and ``int`` to be plain numbers.
Replacing them in ``builtins`` or in a module's globals would reach other threads, and would make
``type(3) is int`` false. This can go if Python ever lets ``__len__`` return an int-like object.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from fxkit._compat.cpython import bytecode

StandIn = Callable[..., Any]
#: An instruction's argument is one byte. A larger one would need room for another instruction.
_MOST_CONSTANTS = 256


class _Load(NamedTuple):
    """A global that is called, or whose attribute is read."""

    name: str
    attribute: str
    start: int
    end: int
    #: From Python 3.11, the load of a callee also pushes a marker for the call.
    pushes_null: bool


class _Holder:
    """Stands for a Python module of which one attribute is about to be read."""

    def __init__(self, name: str, value: StandIn) -> None:
        setattr(self, name, value)


def with_stand_ins(
    code: CodeType, scope: dict[str, Any], stand_ins: Mapping[int, StandIn]
) -> CodeType:
    """The rewritten code, or the very same if it calls nothing that has a stand-in.

    ``scope`` is the function's globals, and ``stand_ins`` maps the ``id`` of each original.
    """
    if not bytecode.is_readable():
        return code

    def stand_in_for(name: str, attribute: str) -> StandIn | None:
        value = scope.get(name, vars(builtins).get(name))
        if attribute:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        return stand_ins.get(id(value))

    meaning = tuple([stand_in_for(*callee) for callee in _callees(code)])
    if not any(meaning):
        return code
    versions = _versions(code)
    if meaning not in versions:
        rewritten = _rewrite(code, stand_in_for)
        versions[meaning] = None if rewritten is code else rewritten
    return versions[meaning] or code


@bytecode.per_code
def _versions(code: CodeType) -> dict[tuple[StandIn | None, ...], CodeType | None]:
    """The code that each meaning of the globals has given. It must not refer to ``code``."""
    return {}


@bytecode.per_code
def _callees(code: CodeType) -> frozenset[tuple[str, str]]:
    own = frozenset((load.name, load.attribute) for load in _loads(code))
    return own.union(*(_callees(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _rewrite(code: CodeType, stand_in_for: Callable[[str, str], StandIn | None]) -> CodeType:
    constants = [
        _rewrite(constant, stand_in_for) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    ]
    program = bytearray(code.co_code)
    for load in _loads(code):
        stand_in = stand_in_for(load.name, load.attribute)
        if stand_in is not None and len(constants) < _MOST_CONSTANTS:
            program[load.start : load.end] = _load_constant(load, len(constants))
            constants.append(_Holder(load.attribute, stand_in) if load.attribute else stand_in)
    if list(map(id, constants)) == list(map(id, code.co_consts)):
        return code
    return code.replace(co_code=bytes(program), co_consts=tuple(constants))


@bytecode.per_code
def _loads(code: CodeType) -> list[_Load]:
    listing, program, found = bytecode.steps(code), code.co_code, []
    for index, step in enumerate(listing):
        if step.name != "LOAD_GLOBAL":
            continue
        start = step.offset
        while dis.opname[program[start]] in ("NOP", "NOT_TAKEN"):
            start += 2
        if dis.opname[program[start]] != "LOAD_GLOBAL":  # Its argument takes more than one byte.
            continue
        end = start + 2
        while dis.opname[program[end]] == "CACHE":
            end += 2
        pushes_null = step.effect == 2
        if listing[index + 1].name == "LOAD_ATTR":
            found.append(_Load(step.value, listing[index + 1].value, start, end, pushes_null))
        elif pushes_null or _is_called_on_3_10(listing, index):
            found.append(_Load(step.value, "", start, end, pushes_null))
    return found


def _is_called_on_3_10(listing: tuple[bytecode.Step, ...], index: int) -> bool:
    taker = bytecode.consumer(listing, index) if sys.version_info < (3, 11) else None
    return taker is not None and listing[taker[0]].name == "CALL" and taker[1] == 0


def _load_constant(load: _Load, index: int) -> bytes:
    instructions = [("LOAD_CONST", index)]
    if load.pushes_null:
        instructions.insert(1 if sys.version_info >= (3, 13) else 0, ("PUSH_NULL", 0))
    instructions += [("NOP", 0)] * ((load.end - load.start) // 2 - len(instructions))
    return bytes(byte for name, argument in instructions for byte in (dis.opmap[name], argument))
