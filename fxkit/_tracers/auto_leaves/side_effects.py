"""Find the automatic leaves that change something which traced code reads.

::

    def measure(self, x):                  # It needs a guard, so it would be a leaf.
        self.is_large = bool(x.sum() > 0)

    def forward(self, x):
        self.measure(x)
        return x if self.is_large else -x  # The graph would keep the example's answer.

A leaf is unfit if it assigns a name that traced code mentions, and the search then goes on to the
call around it. What the leaf has really changed counts, and so does what its code could assign on
another input. Counting too much only makes leaves larger.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch import fx, nn

from fxkit._compat.cpython.assignments import (
    assigned_attributes,
    assigned_variables,
    methods_behind,
)
from fxkit._objects.functions import mentioned_names
from fxkit._objects.structure import is_structure


def names_assigned_by(leaf: Any, arguments: Iterable[Any], has_values: bool) -> set[str]:
    """The globals, and the attributes of its arguments, that a call of a leaf may assign.

    The graph reads a leaf's own attributes anew, and with an example also those of an argument
    that is no module. So those do not count.
    """
    codes = _codes_of(leaf)
    found = {name for code in codes for name in assigned_variables(code)}
    called = {name for code in codes for name in mentioned_names(code)}
    for value in arguments:
        if issubclass(type(value), nn.Module) or (not has_values and _is_object(value)):
            methods = [method.__code__ for method in methods_behind(type(value), *called)]
            found.update(*map(assigned_attributes, (*codes, *methods)))
    return found


def _codes_of(leaf: Any) -> list[CodeType]:
    if isinstance(leaf, nn.Module):
        return [method.__code__ for method in methods_behind(type(leaf), "forward", "__call__")]
    return [inspect.unwrap(leaf).__code__]


def _is_object(value: Any) -> bool:
    return not isinstance(value, fx.Proxy | tuple | list | dict) and is_structure(value)
