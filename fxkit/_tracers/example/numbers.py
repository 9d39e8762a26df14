"""Sizes and numbers that pass for plain ones, and tell the current run what is done to them.

They derive from ``SymInt`` and ``SymFloat`` because PyTorch's argument parser accepts those, and
would read a subclass of ``int`` without asking. Outside a run they act as their values.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxkit._compat import bytecode
from fxkit._compat.tracing import constant_sym_node
from fxkit._tracers.recording.current import recording
from fxkit._tracers.recording.node_meta import words

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

_SIMPLE = frozenset({torch.Tensor, int, float, bool, str, type(None)})


def current() -> ExampleRun | None:
    run: Any = recording()
    return run if run is not None and run.has_values else None


def plain(value: Any) -> Any:
    """The value without traced numbers. A container that holds none is returned itself."""
    kind = type(value)
    if kind in TRACED:
        return value.value
    if kind in (tuple, list, torch.Size):
        if _SIMPLE.issuperset(map(type, value)):
            return value
        items = [plain(item) for item in value]
        return value if all(map(operator.is_, items, value)) else kind(items)
    if isinstance(value, fx.Proxy):
        return plain(vars(value)["value"]) if "value" in vars(value) else value
    if kind is dict:
        entries = {key: plain(item) for key, item in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
    if kind is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    return value


class Traced:
    value: Any
    #: The run that made it, and its number there. Holding a node would keep the model alive.
    run: ExampleRun
    ticket: int

    def _text(self, field: str) -> str:
        run = current()
        sink = run.text.sink() if run else "message"
        if run and sink == "print":
            return run.text.mark(run.node_of(self), field)
        return ("{" + field + "}").format(self.value if sink == "message" else self.fixed())

    def __repr__(self) -> str:
        return self._text("!r")

    def __str__(self) -> str:
        return self._text("!s")

    def __format__(self, spec: str) -> str:
        return self._text(f":{spec}")

    def fixed(self) -> Any:
        """The plain value, under a guard."""
        run = current()
        return run.arithmetic.fix(self) if run else self.value

    def __hash__(self) -> int:
        if current() and bytecode.expects_unhashable(sys._getframe(1)):
            raise TypeError("unhashable type: traced size")  # As a real SymInt would.
        return hash(self.fixed())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        run = current()
        if run and isinstance(self.value, float) and run.is_data(self):
            raise run.refusal("NumPy is given a number that was computed from the input.")
        return sys.modules["numpy"].array(self.fixed(), dtype=dtype)


class Number(Traced):
    def __init__(self, value: Any, run: ExampleRun, ticket: int) -> None:
        self.value, self.run, self.ticket = value, run, ticket

    @property
    def node(self) -> Any:
        """C++ reads this where no mode is asked first, as in ``torch.FloatTensor(n)``."""
        return constant_sym_node(self.fixed())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        run = current()
        return run.arithmetic.truth(self) if run else bool(self.value)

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


def _method(function: Callable[..., Any], is_swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if is_swapped else operands
        if any(isinstance(one, str | list | tuple | type(None)) for one in operands):
            return NotImplemented
        run = current()
        return run.arithmetic.apply(function, operands) if run else function(*plain(operands))

    return method


def _fixing(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.fixed(), name)(*args)


for _name in words("add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor"):
    setattr(Number, f"__{_name.strip('_')}__", _method(getattr(operator, _name)))
    setattr(Number, f"__r{_name.strip('_')}__", _method(getattr(operator, _name), is_swapped=True))
for _name in words("eq ne lt le gt ge neg pos abs invert"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_function))
for _name in words("as_integer_ratio bit_length conjugate hex"):
    setattr(Number, _name, _fixing(_name))
setattr(TracedFloat, "is_integer", _method(float.is_integer))  # noqa: B010


class TracedSize(Traced, tuple[Any, ...]):
    """A tensor's shape, or a slice of it. Only its length needs a guard, if Python asks for it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def _items(self) -> tuple[Any, ...]:
        run = current()
        return run.arithmetic.sizes_in(self) if run else tuple(self.value)

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self._items()[::-1])

    def __getitem__(self, index: Any) -> Any:
        run = current()
        return run.arithmetic.index(self, index) if run else self.value[index]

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
        run = current()
        return run.arithmetic.apply(math.prod, (self,)) if run else self.value.numel()

    __hash__ = Traced.__hash__


def _size(items: tuple[Any, ...]) -> Any:
    return torch.Size(items) if all(isinstance(item, int) for item in items) else items


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: TracedSize, other: Any) -> Any:
        if not isinstance(other, tuple):
            return NotImplemented
        run = current()
        operands = self, other
        return run.arithmetic.apply(function, operands) if run else function(*plain(operands))

    return method


for _name in words("eq ne lt le gt ge"):
    setattr(TracedSize, f"__{_name}__", _comparison(getattr(operator, _name)))

TRACED = (TracedInt, TracedFloat, TracedSize)
