"""Python numbers that come out of tensors, followed on their way to the next piece."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from fxkit._compat.stitching import disabled


class Follower(Protocol):
    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply ``function`` to numbers, and follow the result too."""

    def pin(self, number: Number) -> Any:
        """The plain value, which from now on the graph has to guard."""

    def show(self, function: Callable[..., str], *operands: Any) -> str:
        """Apply ``function`` to make text for a print."""


class Number:
    """Passes for an ``int`` or a ``float``, but is none, so that no C code can read it unseen."""

    def __init__(self, value: int | float, node: fx.Node, follower: Follower) -> None:
        self.value, self.node, self.follower = value, node, follower
        #: The form in which Dynamo's graphs take the number.
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        self.tensor = torch.tensor(value, dtype=dtype, device="cpu")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    @disabled
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes PyTorch accept the number as an argument. The recorder's mode sees it first."""
        args, kwargs = plain((args, kwargs or {}))
        return function(*args, **kwargs)

    @disabled
    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Those who only probe for an attribute need no guard.
        return getattr(self.follower.pin(self), name)


def is_number(value: Any) -> bool:
    return type(value) is Number


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a call's arguments with every leaf mapped. Slices have leaves too."""
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else tuple(items)
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def plain(value: Any) -> Any:
    if not any(map(is_number, leaves(value))):
        return value
    return map_leaves(lambda leaf: leaf.value if is_number(leaf) else leaf, value)


def _computing(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(number: Number, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        followed = all(isinstance(other, int | float) for other in others)
        operands = (number if followed else number.follower.pin(number), *others)
        operands = operands[::-1] if reflected else operands
        return number.follower.compute(function, *operands) if followed else function(*operands)

    return disabled(method)


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return disabled(lambda number, *rest: function(number.follower.pin(number), *rest))


def _showing(function: Callable[..., str]) -> Callable[..., Any]:
    return disabled(lambda number, *rest: number.follower.show(function, number, *rest))


def _define_methods() -> None:
    binary = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
    binary += ["and", "or", "xor", "lshift", "rshift"]
    methods = {}
    for name in binary:
        methods[name] = _computing(getattr(operator, f"__{name}__"))
        methods[f"r{name}"] = _computing(getattr(operator, f"__{name}__"), reflected=True)
    for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        methods[name] = _computing(getattr(operator, name))
    for function in (round, math.floor, math.ceil, math.trunc):
        methods[function.__name__] = _computing(function)
    methods["bool"] = _computing(bool)
    methods["divmod"] = disabled(lambda number, other: (number // other, number % other))
    methods["rdivmod"] = disabled(lambda number, other: (other // number, other % number))
    for converter in (int, float, complex, hash, operator.index):
        methods[converter.__name__] = _pinning(converter)
    methods["reduce_ex"] = _pinning(lambda value, protocol: (type(value), (value,)))
    for shower in (str, repr, format):
        methods[shower.__name__] = _showing(shower)
    for name, method in methods.items():
        setattr(Number, f"__{name}__", method)


_define_methods()
