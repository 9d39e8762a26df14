"""Whether things are as they were."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def identical(first: Collection[Any], second: Collection[Any]) -> bool:
    """Whether they hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def same_values(first: Tensor, second: Tensor) -> bool:
    """Like ``torch.equal``, but NaN is equal to itself."""
    if torch.equal(first, second):
        return True
    return bool(((first == second) | ((first != first) & (second != second))).all())
