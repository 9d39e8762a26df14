"""Whether an object has tensors in it that an operator should take as operands."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import Tensor, nn

from fxkit._boxes.ops.flatten.tree import ATOMS, Traced
from fxkit._objects.functions import surroundings


def is_worth_lifting(value: Any, user: types.FunctionType, *, live: bool) -> bool:
    """Whether a function should see a copy of something around it, made of operands."""
    if type(value) is Traced:
        return True
    if isinstance(value, types.FunctionType):
        return value.__globals__ is user.__globals__ or value.__closure__ is not None
    if isinstance(value, Tensor):
        return value.requires_grad or not live
    # A list of plain tensors may well be a log, and the body must append to the real one.
    return holds_tensors(value, trainable=live or isinstance(value, list | dict))


def holds_tensors(value: Any, *, trainable: bool = False, depth: int = 3) -> bool:
    if isinstance(value, Tensor):
        return not trainable or (value.requires_grad and value.is_leaf)
    if isinstance(value, nn.Module | Traced):
        return True
    if not depth or type(value) in ATOMS or isinstance(value, type | types.ModuleType):
        return False
    parts: Any
    if isinstance(value, types.FunctionType):
        parts = [
            held for _, held in surroundings(value) if not isinstance(held, types.FunctionType)
        ]
    elif isinstance(value, types.MethodType):
        parts = value.__self__, value.__func__
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif _is_plain_object(value):
        parts = vars(value).values()
    else:
        return False
    return any(holds_tensors(part, trainable=trainable, depth=depth - 1) for part in parts)


def _is_plain_object(value: Any) -> bool:
    """Whether a copy of its attributes is a copy of the object. Engines such as FSDP are not."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    from_a_library = kind.__module__.partition(".")[0] in ("torch", "fxkit")
    return hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not from_a_library
