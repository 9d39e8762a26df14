"""The ways to compare values: by identity, exactly, and up to rounding."""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fxkit._state.structure import LITERALS


def identical(first: Collection[Any], second: Collection[Any]) -> bool:
    """Whether they hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def same_values(first: Tensor, second: Tensor) -> bool:
    """Like ``torch.equal``, but NaN is equal to itself."""
    if torch.equal(first, second):
        return True
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def is_same(first: object, second: object) -> bool:
    """Whether one Python value can stand for the other.

    Literals and plain containers of them compare by type and value, so ``1`` is not ``1.0``,
    ``0.0`` is not ``-0.0``, and NaN is NaN. Anything else, a tensor too, compares by identity.
    """
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, float | complex):
        return repr(first) == repr(second)
    if isinstance(first, dict) and isinstance(second, dict):
        return is_same(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return isinstance(first, LITERALS) and bool(first == second)


def largest_magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value of a floating-point tensor, and 0 for any other."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return 0.0
    return float(
        (tensor.float() if tensor.itemsize == 1 else tensor)
        .detach()
        .abs()
        .nan_to_num(0, 0, 0)
        .max()
    )


def difference(
    expected: Tensor, actual: Tensor, *, tolerance: float = 1e-3, least_scale: float = 0.0
) -> str:
    """How two dense tensors differ beyond rounding, or ``""`` if they do not.

    An element may be off by ``tolerance`` times the largest one, since a sum that cancels is only
    as exact as its terms. Half precision gets more room, and integers get none. ``least_scale`` is
    for a tensor that should be zero, which is only as exact as the others beside it.
    """
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    share = 0.0 if is_exact else max(tolerance, 16 * torch.finfo(expected.dtype).eps)
    allowed = share * max(largest_magnitude(expected), least_scale)
    try:
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=allowed, equal_nan=True, check_device=False
        )
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


#: The types of the commonest constants, for checks that must be quick.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_IMMUTABLE = (
    *(type, enum.Enum, types.ModuleType, types.EllipsisType, types.BuiltinFunctionType),
    *(torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
)


def is_immutable(value: Any) -> bool:
    """Whether a value cannot change. By Python's convention, only those hash by their value."""
    kind: Any = type(value)
    by_value = kind.__eq__ is not object.__eq__ and kind.__hash__ not in (None, object.__hash__)
    return isinstance(value, _IMMUTABLE) or value is None or by_value
