"""The functions whose calls a run must see although they reach no PyTorch mode.

``len(x)`` and ``math.sqrt(n)`` would give plain numbers, which fixes a size. ``isinstance`` would
answer for a proxy, and ``torch.is_grad_enabled()`` for the mode of the trace. So the model's code
is rewritten to call a stand-in (see ``_compat.cpython.rewriting``), which asks the run. In other
threads and after the trace, a stand-in just calls the original. The operator ``is`` gets a
stand-in in the same way.
"""

from __future__ import annotations

import functools
import math
import time
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from fxkit._compat.cpython import rewriting
from fxkit._compat.cpython.bytecode import IdentityTest
from fxkit._compat.tracing import torch_assert
from fxkit._tracers.recording.interception.listener import active, recording

CLOCKS = (time.time, time.perf_counter, time.monotonic, time.time_ns, time.perf_counter_ns)
#: They ask about a mode of the caller's. The graph is traced in one, and guards it.
MODE_QUESTIONS = (
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
    torch.is_inference_mode_enabled,
)
TYPE_QUESTIONS = (type, isinstance, hasattr, torch.is_tensor)
_MATH = [value for name, value in vars(math).items() if callable(value) and name[0] != "_"]
#: If one of these is called without its stand-in, as through a table, the graph could be wrong.
#: Any other would at worst cost a guard.
CRITICAL = frozenset(
    map(id, (*CLOCKS, *MODE_QUESTIONS, *TYPE_QUESTIONS, torch.is_grad_enabled, next))
)


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = recording()
        if listener is None:
            return function(*args, **kwargs)
        return listener.call_builtin(function, args, kwargs)

    call.__name__ = function.__name__
    return call


@functools.wraps(torch_assert)
def _assert(condition: Any, message: Any) -> Any:
    """The message only matters on failure, so the values in it need no guards."""
    if listener := recording():
        listener.excuse_condition()
        message = listener.text.marks.unmark(message) if isinstance(message, str) else message
    return torch_assert(condition, message)


def _warn(
    message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    """Warnings are given while tracing, and not when the graph runs."""
    if isinstance(message, str) and (listener := recording()):
        message = listener.text.marks.unmark(message)
    warnings.warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)


_STAND_INS: dict[int, Callable[..., Any]] = {
    id(function): _stand_in(function)
    for function in (
        *(len, int, float, min, max, print, next, torch.is_grad_enabled, torch.cond),
        *(torch.finfo, torch.iinfo),
        *(*_MATH, *CLOCKS, *MODE_QUESTIONS, *TYPE_QUESTIONS),
    )
} | {id(torch_assert): _assert, id(warnings.warn): _warn}


def _is_same(left: Any, right: Any) -> bool:
    listener = active.listener
    return left is right if listener is None else listener.is_same(left, right)


_IDENTITY_TEST = IdentityTest(_is_same)


def has_stand_in(value: object) -> bool:
    """Whether calls of this function are rewritten."""
    return id(value) in _STAND_INS


def rewritten(code: CodeType, scope: dict[str, Any]) -> CodeType:
    """The code with stand-ins, or the very same if it needs none."""
    return rewriting.rewritten(code, scope, _STAND_INS, _IDENTITY_TEST)
