"""Reroute calls of ``len``, ``int``, ``math.sqrt`` and the like in the code being traced.

Python forces their results to be plain numbers, which would fix every size that they touch.
Replacing the built-ins themselves would reach other threads and break ``type(3) is int``. So only
the instruction that loads the callee is swapped, for one that loads a stand-in of equal behaviour.
"""

from __future__ import annotations

import builtins
import dis
import math
import sys
import time
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxkit._compat import bytecode
from fxkit._tracers.mode_choices import replace_choices
from fxkit._tracers.recording.current import recording

CLOCKS = (time.time, time.perf_counter, time.monotonic, time.time_ns, time.perf_counter_ns)
_REROUTED: tuple[Any, ...] = (
    *(len, int, float, type, min, max, print, isinstance, hasattr, next),
    *(torch.is_tensor, torch.is_grad_enabled, torch.cond),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(value for name, value in vars(math).items() if callable(value) and name[0] != "_"),
    *CLOCKS,
)


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        run = recording()
        if run is None:
            return function(*args, **kwargs)
        return run.call_builtin(function, args, kwargs)

    call.__name__ = function.__name__
    return call


class _Holder:
    """Stands for a Python module of which one attribute is about to be read."""

    def __init__(self, name: str, value: Any) -> None:
        setattr(self, name, value)


_STAND_INS = {id(function): _stand_in(function) for function in _REROUTED}
_NAMES = frozenset(function.__name__ for function in _REROUTED)


def is_rerouted(value: Any) -> bool:
    return id(value) in _STAND_INS


def rerouted(function: FunctionType) -> CodeType:
    """The function's code with stand-ins, or its own code if it needs none."""
    code, namespace = function.__code__, function.__globals__
    names, versions = _rerouting(code)
    key = tuple([_stand_in_for(namespace, *name) for name in names])
    if key not in versions:
        new = _reroute(code, namespace)
        versions[key] = None if new is code else new
    return versions[key] or code


@bytecode.per_code
def _rerouting(code: CodeType) -> tuple[set[tuple[str, str]], dict[Any, CodeType | None]]:
    """The globals that may be rerouted, and the code that each meaning of them has given."""
    names = {(load.argval, attribute) for load, _, attribute in _global_loads(code)}
    inner = (_rerouting(one)[0] for one in code.co_consts if isinstance(one, CodeType))
    return names.union(*inner), {}


def _stand_in_for(namespace: dict[str, Any], name: str, attribute: str) -> Any:
    value = namespace.get(name, vars(builtins).get(name))
    if attribute:
        value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
    return _STAND_INS.get(id(value))


def _reroute(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    constants = [
        _reroute(one, namespace) if isinstance(one, CodeType) else one for one in code.co_consts
    ]
    program = bytearray(code.co_code)
    for load, end, attribute in _global_loads(code):
        if (stand_in := _stand_in_for(namespace, load.argval, attribute)) and len(constants) < 256:
            program[load.offset : end] = _load_constant(load, len(constants), end - load.offset)
            constants.append(_Holder(attribute, stand_in) if attribute else stand_in)
    replace_choices(code, program, constants)
    if len(constants) == len(code.co_consts) and all(
        new is old for new, old in zip(constants, code.co_consts, strict=True)
    ):
        return code
    stack = code.co_stacksize + 1
    return code.replace(co_code=bytes(program), co_consts=tuple(constants), co_stacksize=stack)


@bytecode.per_code
def _global_loads(code: CodeType) -> list[tuple[dis.Instruction, int, str]]:
    """Each global that is called, or whose attribute is read: its load, the end of it, the name."""
    listing, found = () if _NAMES.isdisjoint(code.co_names) else bytecode.instructions(code), []
    for index, one in enumerate(listing):
        if one.opname != "LOAD_GLOBAL" or (one.arg or 0) > 255:
            continue
        end = one.offset + 2
        while dis.opname[code.co_code[end]] == "CACHE":
            end += 2
        if listing[index + 1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.append((one, end, listing[index + 1].argval))
        elif _is_called(listing, index):
            found.append((one, end, ""))
    return found


def _is_called(listing: bytecode.Instructions, index: int) -> bool:
    if sys.version_info >= (3, 11):
        return bool((listing[index].arg or 0) & 1)
    found = bytecode.consumer(listing, index)
    return bool(found and listing[found[0]].opname.startswith("CALL_FUNCTION") and not found[1])


def _load_constant(load: dis.Instruction, index: int, size: int) -> bytes:
    steps = [(dis.opmap["LOAD_CONST"], index)]
    if sys.version_info >= (3, 11) and (load.arg or 0) & 1:
        steps.insert(1 if sys.version_info >= (3, 13) else 0, (dis.opmap["PUSH_NULL"], 0))
    steps += [(dis.opmap["NOP"], 0)] * (size // 2 - len(steps))
    return bytes(byte for step in steps for byte in step)
