"""Decide whether the body gets a copy of an object, built around operands, or the object itself.

A tensor that the body reaches through a shared object is hidden from its operator, and gets no
gradient. But a copy costs time on every call, and the body cannot change the original through it.
So only objects with a tensor or a module close at hand are copied. A trainable tensor that lies
deeper is not missed: inference refuses a body that uses one.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import Tensor, nn

from fxkit._boxes.ops.flatten.constants import is_plain_object
from fxkit._boxes.ops.flatten.tree import Traced
from fxkit._objects.functions import surroundings
from fxkit._objects.walk import children

#: How many references away from an object its tensors are looked for.
_DEPTH = 3
_REBUILT_KINDS = (types.MethodType, functools.partial, list, tuple, dict, types.SimpleNamespace)


def is_worth_lifting(value: Any, user: types.FunctionType, *, live: bool) -> bool:
    """Whether a function should see a copy of something in its closure or its globals.

    ``live`` is for a box with effects, which shares all but what needs a gradient.
    """
    if type(value) is Traced:
        return True
    if isinstance(value, types.FunctionType):
        return value.__globals__ is user.__globals__ or value.__closure__ is not None
    if isinstance(value, Tensor):
        return value.requires_grad or not live
    # A list of plain tensors may well be a log, and the body must append to the real one.
    return holds_tensors(value, trainable=live or isinstance(value, list | dict))


def holds_tensors(value: Any, *, trainable: bool = False, depth: int = _DEPTH) -> bool:
    """Whether a module or a tensor lies in the value, behind objects that can be copied."""
    if isinstance(value, Tensor):
        return not trainable or (value.requires_grad and value.is_leaf)
    if isinstance(value, nn.Module | Traced):
        return True
    if not depth:
        return False
    if isinstance(value, types.FunctionType):
        parts = [held for _, held in surroundings(value) if type(held) is not types.FunctionType]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, _REBUILT_KINDS) or is_plain_object(value):
        parts = [child for _, child in children(value)]
    else:
        return False
    return any(holds_tensors(part, trainable=trainable, depth=depth - 1) for part in parts)
