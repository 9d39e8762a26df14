"""Reroute calls of ``len``, ``int``, ``math.sqrt`` and the like in the code being traced.

Python forces their results to be plain numbers, which would fix every size that they touch.
Replacing the built-ins themselves would reach other threads and break ``type(3) is int``. So only
the instruction that loads the callee is swapped, for one that loads a stand-in of equal behaviour.
"""

from __future__ import annotations

import builtins
import dis
import functools
import math
import sys
import time
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxkit._tracers import bytecode
from fxkit._tracers.current import recording

CLOCKS = (time.time, time.perf_counter, time.monotonic, time.time_ns, time.perf_counter_ns)
_REROUTED: tuple[Any, ...] = (
    *(len, int, float, type, min, max, print, isinstance, hasattr, next),
    *(torch.is_tensor, torch.is_grad_enabled, torch.is_autocast_enabled, torch.cond),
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
    return _reroute(function.__code__, function.__globals__)


def _reroute(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    constants = [
        _reroute(one, namespace) if isinstance(one, CodeType) else one for one in code.co_consts
    ]
    program = bytearray(code.co_code)
    for load, end, attribute in () if _NAMES.isdisjoint(code.co_names) else _global_loads(code):
        value = namespace.get(load.argval, vars(builtins).get(load.argval))
        if attribute:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        if (stand_in := _STAND_INS.get(id(value))) and len(constants) < 256:
            program[load.offset : end] = _load_constant(load, len(constants), end - load.offset)
            constants.append(_Holder(attribute, stand_in) if attribute else stand_in)
    if len(constants) == len(code.co_consts) and all(
        new is old for new, old in zip(constants, code.co_consts, strict=True)
    ):
        return code
    return code.replace(co_code=bytes(program), co_consts=tuple(constants))


@functools.lru_cache(maxsize=2048)
def _global_loads(code: CodeType) -> list[tuple[dis.Instruction, int, str]]:
    """Each global that is called, or whose attribute is read: its load, the end of it, the name."""
    listing, found = bytecode.instructions(code), []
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
