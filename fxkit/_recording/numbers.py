"""Sizes and numbers that pass for plain ones, and tell the current run what is done to them.

``n = x.shape[0]`` is a ``TracedInt``. ``n * 2`` adds a node and gives another. ``if n > 2`` adds a
guard and gives a plain ``bool``. ``range(n)`` needs a plain ``int``, and gets one under a guard on
its value. Outside a run they all act as their values.

They derive from ``SymInt`` and ``SymFloat`` because PyTorch's argument parser hands those to
``__torch_function__``, and would read a subclass of ``int`` without asking. Their ``__class__``
says ``int`` or ``float``, so that ``isinstance`` answers as in eager mode.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxkit._compat import bytecode
from fxkit._compat.tracing import constant_sym_node
from fxkit._recording.listener import recording
from fxkit._recording.objects import TracedObject, value_of
from fxkit._recording.observers import BINARY_OPERATORS, COMPARISONS
from fxkit._recording.text import TracedText

_SIMPLE = frozenset({torch.Tensor, int, float, bool, str, type(None)})


#: The ``Arithmetic`` that traced numbers report to.
NumberRecorder = Any


def _current() -> NumberRecorder | None:
    """That of the run which is recording, if it is one on an example."""
    listener = recording()
    return getattr(listener.values, "arithmetic", None) if listener else None


def plain(value: Any) -> Any:
    """The value without traced numbers and objects. A container that holds none is given back."""
    kind = type(value)
    if kind in TRACED:
        return value.value
    if kind is TracedObject:
        return value_of(value)
    if kind in (tuple, list, torch.Size):
        if _SIMPLE.issuperset(map(type, value)):
            return value
        items = [plain(item) for item in value]
        return value if all(map(operator.is_, items, value)) else kind(items)
    if issubclass(kind, fx.Proxy):
        return plain(vars(value)["value"]) if "value" in vars(value) else value
    if kind is dict:
        entries = {key: plain(item) for key, item in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
    if kind is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    return value


class SizeLike(TracedText):
    """What traced numbers and traced shapes have in common."""

    #: What it is on the example.
    value: Any
    #: Who made it, and its index there. To hold its node would keep the model alive from a cache.
    owner: NumberRecorder
    serial: int

    def fixed(self) -> Any:
        """The plain value, under a guard."""
        arithmetic = _current()
        return arithmetic.fix(self) if arithmetic else self.value

    def _text(self, field: str) -> str:
        arithmetic = _current()
        return arithmetic.text(self, field) if arithmetic else field.format(self.value)

    def __hash__(self) -> int:
        """A cache that is ready for a real ``SymInt``, as einops' is, need not fix the size."""
        if _current() and bytecode.expects_unhashable(sys._getframe(1)):
            raise TypeError("unhashable type: traced size")
        return hash(self.fixed())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        arithmetic = _current()
        value = arithmetic.fix_for_numpy(self) if arithmetic else self.value
        return sys.modules["numpy"].array(value, dtype=dtype)


class Number(SizeLike):
    """A traced ``int`` or ``float``. Its operators are added below."""

    def __init__(self, value: Any, owner: NumberRecorder, serial: int) -> None:
        self.value, self.owner, self.serial = value, owner, serial

    @property
    def node(self) -> Any:
        """C++ reads this where no mode is asked first, as in ``torch.FloatTensor(n)``."""
        return constant_sym_node(self.fixed())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        arithmetic = _current()
        return arithmetic.truth(self) if arithmetic else bool(self.value)

    def __int__(self) -> int:
        whole: Any = math.trunc(self) if type(self) is TracedFloat else self
        return int(whole.fixed() if type(whole) is TracedInt else whole)

    def __float__(self) -> float:
        return float(self.fixed())

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


class TracedInt(Number, torch.SymInt):  # type: ignore[override]
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        return int(self.fixed())


class TracedFloat(Number, torch.SymFloat):  # type: ignore[override]
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


class TracedSize(SizeLike, tuple[Any, ...]):
    """A tensor's shape, or a slice of it. Only its length needs a guard, if Python asks for it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def _items(self) -> tuple[Any, ...]:
        arithmetic = _current()
        return arithmetic.sizes_in(self) if arithmetic else tuple(self.value)

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __getitem__(self, index: Any) -> Any:
        arithmetic = _current()
        return arithmetic.index(self, index) if arithmetic else self.value[index]

    def __contains__(self, size: object) -> bool:
        return size in self._items()

    def __add__(self, other: Any) -> Any:
        return _size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, times: Any) -> Any:
        return _size(self._items() * times)

    __rmul__ = __mul__

    def numel(self) -> Any:
        return _apply(math.prod, (self,))

    __hash__ = SizeLike.__hash__


TRACED = (TracedInt, TracedFloat, TracedSize)


def _size(items: tuple[Any, ...]) -> Any:
    return torch.Size(items) if all(isinstance(item, int) for item in items) else items


def _apply(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    arithmetic = _current()
    return arithmetic.apply(function, operands) if arithmetic else function(*plain(operands))


def _operator(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(isinstance(operand, str | list | tuple | type(None)) for operand in operands):
            return NotImplemented  # As in `[x] * n`, which asks for `__index__` next.
        return _apply(function, operands[::-1] if is_reflected else operands)

    return method


def _augmented(number: Number, other: Any) -> Any:
    """``n += 1`` goes on as ``n = n + 1``, but would write to a tensor."""
    if arithmetic := _current():
        arithmetic.rule_out_tensor(number)
    return NotImplemented


def _shape_comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: TracedSize, other: Any) -> Any:
        return _apply(function, (self, other)) if isinstance(other, tuple) else NotImplemented

    return method


def _on_fixed_value(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.fixed(), name)(*args)


def _add_methods() -> None:
    for name in BINARY_OPERATORS:
        if name != "matmul":
            function, short = getattr(operator, name), name.rstrip("_")
            setattr(Number, f"__{short}__", _operator(function))
            setattr(Number, f"__r{short}__", _operator(function, is_reflected=True))
            setattr(Number, f"__i{short}__", _augmented)
    for name in (*COMPARISONS, "neg", "pos", "abs", "invert"):
        setattr(Number, f"__{name}__", _operator(getattr(operator, name)))
    for rounding in (round, math.floor, math.ceil, math.trunc):
        setattr(Number, f"__{rounding.__name__}__", _operator(rounding))
    for name in ("as_integer_ratio", "bit_length", "conjugate", "hex"):  # `SymInt` has its own.
        setattr(Number, name, _on_fixed_value(name))
    setattr(TracedFloat, "is_integer", _operator(float.is_integer))  # noqa: B010
    for name in COMPARISONS:
        setattr(TracedSize, f"__{name}__", _shape_comparison(getattr(operator, name)))


_add_methods()
