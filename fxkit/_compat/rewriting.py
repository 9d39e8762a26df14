"""Rewrite a function so that it reports its ``is`` tests, and calls stand-ins for some globals.

::

    len(x) / math.sqrt(n)   ->   <stand-in>(x) / <holder of a stand-in>.sqrt(n)
    left is right           ->   (left, right) in <test>
    "%.3f" % loss           ->   <PercentFormat> % loss

What stands in angle brackets is a constant of the new code. Dynamo's assembler writes that code.

Why nothing simpler works: Python forces the results of ``len`` and ``int`` to be plain numbers, and
asks no object about ``is``. Replacing ``len`` in ``builtins`` or in a module's globals would reach
other threads. A debugger's hook sees instructions but not their operands, and reading the bytecode
finds a tested variable but not ``options.get("mask") is None``.
"""

from __future__ import annotations

import builtins
import dis
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import torch

from fxkit._compat import bytecode
from fxkit._compat.bytecode import IdentityTest
from fxkit._compat.patching import Patches

StandIn = Callable[..., Any]
#: The name of a global, and the attribute that is read of it, or ``""`` if it is called.
Callee = tuple[str, str]

#: A conversion of ``%`` that ``format`` has too: its flags, its width and precision, and its type.
_CONVERSION = re.compile(r"%(\+?0?)(\d*(?:\.\d+)?)([deEfFgGs%])")
_IDENTITY_TESTS = {code for name, code in dis.opmap.items() if name.endswith(("IS_OP", "_NONE"))}


def rewritten(
    code: CodeType, scope: dict[str, Any], stand_ins: Mapping[int, StandIn], test: IdentityTest
) -> CodeType:
    """The rewritten code, or the very same if it needs no change.

    ``scope`` is the function's globals, and ``stand_ins`` maps the ``id`` of each original.
    """

    def stand_in_for(name: str, attribute: str) -> StandIn | None:
        value = scope.get(name, vars(builtins).get(name))
        if attribute:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        return stand_ins.get(id(value))

    chosen = {callee: found for callee in _all_callees(code) if (found := stand_in_for(*callee))}
    versions, key = _versions(code), (test, *chosen.items())
    if key not in versions:
        new = _rewrite(code, chosen, test)
        versions[key] = None if new is code else new
    return versions[key] or code


def original_of(code: CodeType) -> CodeType:
    """The code that this was rewritten from, or else the code itself."""
    source = _versions(code).get("original")
    return (source and source()) or code


@bytecode.per_code
def has_unreported_tests(code: CodeType) -> bool:
    """Whether the code itself has an ``is`` that is not rewritten."""
    return not _IDENTITY_TESTS.isdisjoint(code.co_code[::2])


@bytecode.per_code
def _versions(code: CodeType) -> dict[Any, Any]:
    """The code that each choice of stand-ins has given. It must not keep ``code`` alive."""
    return {}


@bytecode.per_code
def _all_callees(code: CodeType) -> frozenset[Callee]:
    inner = (_all_callees(part) for part in code.co_consts if isinstance(part, CodeType))
    return frozenset(filter(None, _callees(code))).union(*inner)


def _callees(code: CodeType) -> list[Callee | None]:
    """One entry for each instruction that loads a global."""
    listing = bytecode.steps(code)

    def callee_at(index: int) -> Callee | None:
        if listing[index + 1].name == "LOAD_ATTR":
            return listing[index].value, listing[index + 1].value
        if sys.version_info >= (3, 11):  # The load of a callee also pushes a marker for the call.
            return (listing[index].value, "") if listing[index].effect == 2 else None
        taker = bytecode.consumer(listing, index)
        is_called = taker is not None and listing[taker[0]].name == "CALL" and taker[1] == 0
        return (listing[index].value, "") if is_called else None

    return [callee_at(index) for index, step in enumerate(listing) if step.name == "LOAD_GLOBAL"]


def _formats(code: CodeType) -> set[str]:
    """The strings with a conversion such as ``%.3f``, if the code has a ``%`` at all."""
    listing = bytecode.steps(code)
    has_modulo = any(step.name == "BINARY_MODULO" for step in listing)
    texts = (step.value for step in listing if has_modulo and step.name == "LOAD_CONST")
    return {text for text in texts if type(text) is str and _CONVERSION.search(text)}


def _rewrite(code: CodeType, stand_ins: dict[Callee, StandIn], test: IdentityTest) -> CodeType:
    from torch._dynamo import bytecode_transformation as assembler

    new, callees, formats = assembler.create_instruction, _callees(code), _formats(code)

    def replacement(old: Any) -> list[Any]:
        if old.opname == "IS_OP":
            load = new("LOAD_CONST", argval=test)
            return [new("BUILD_TUPLE", arg=2), load, new("CONTAINS_OP", arg=old.arg)]
        if old.opname == "LOAD_CONST" and type(old.argval) is str and old.argval in formats:
            return [new("LOAD_CONST", argval=PercentFormat(old.argval))]
        if old.opname != "LOAD_GLOBAL" or (callee := callees.pop(0)) not in stand_ins:
            return []
        value: Any = stand_ins[callee]
        load = new("LOAD_CONST", argval=_Holder(**{callee[1]: value}) if callee[1] else value)
        if dis.stack_effect(old.opcode, old.arg) == 1:
            return [load]
        return [load, new("PUSH_NULL")] if sys.version_info >= (3, 13) else [new("PUSH_NULL"), load]

    def edit(instructions: list[Any], options: dict[str, Any]) -> None:
        # The assembler cannot count the stack of a generator, since Dynamo never compiles one.
        count = assembler.stacksize_analysis
        patches.set(
            assembler, "stacksize_analysis", lambda of: 0 if of is instructions else count(of)
        )
        assembler.remove_jump_if_none(instructions)
        olds, instructions[:] = list(instructions), []
        for old in olds:
            parts = replacement(old)
            instructions += assembler.overwrite_instruction(old, parts) if parts else [old]

    result = code
    if has_unreported_tests(code) or formats or any(callee in stand_ins for callee in callees):
        with Patches() as patches:
            result, _ = assembler.transform_code_object(code, edit, safe=True)
    constants = [
        _rewrite(part, stand_ins, test) if isinstance(part, CodeType) else part
        for part in result.co_consts
    ]
    if result is not code or list(map(id, constants)) != list(map(id, code.co_consts)):
        result = result.replace(co_consts=tuple(constants), co_stacksize=code.co_stacksize + 2)
        _versions(result)["original"] = weakref.ref(code)
    return result


class _Holder(SimpleNamespace):
    """Stands for a Python module of which one attribute is about to be read."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class PercentFormat(str):
    """A template for ``%`` that lets a traced number make its own text, as in an f-string.

    ``str`` would ask it for a plain number, which fixes its value.
    """

    __slots__ = ()

    def __mod__(self, values: Any) -> str:
        items = list(values) if type(values) is tuple else [values]
        plain = _CONVERSION.sub("", self)
        if "%" in plain or sum(kind != "%" for *_, kind in _CONVERSION.findall(self)) != len(items):
            return str(self) % values

        def text_of(conversion: re.Match[str]) -> str:
            if conversion[3] == "%":
                return "%"
            value, spec = items.pop(0), conversion[0][1:]
            if conversion[3] == "d":
                has_own_text = issubclass(type(value), torch.SymInt) and "." not in spec
            else:
                is_scalar = isinstance(value, torch.Tensor) and value.ndim == 0
                is_traced = is_scalar or issubclass(type(value), torch.SymInt | torch.SymFloat)
                has_own_text = is_traced and conversion[3] != "s"
            return format(value, spec) if has_own_text else conversion[0] % (value,)

        return _CONVERSION.sub(text_of, self)
