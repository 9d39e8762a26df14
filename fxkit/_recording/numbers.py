"""Sizes and numbers that pass for plain ones, and tell the current run what is done to them.

``n = x.shape[0]`` is a ``TracedInt``. ``n * 2`` adds a node and gives another. ``if n > 2`` adds a
guard and gives a plain ``bool``. ``range(n)`` needs a plain ``int``, and gets one under a guard on
its value. Outside a run they all act as their values.

They derive from ``SymInt`` and ``SymFloat`` because PyTorch's argument parser hands those to
``__torch_function__``, and would read a subclass of ``int`` without asking. Their ``__class__``
says ``int`` or ``float``, so that ``isinstance`` answers as in eager mode.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxkit._boxes.sketch import SKETCH, TensorSketch, sketch
from fxkit._compat import bytecode
from fxkit._compat.dispatch import without_modes
from fxkit._compat.tracing import constant_sym_node
from fxkit._compat.watching import without_torch_function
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

    def __reversed__(self) -> Iterator[Any]:
        return iter(self._items()[::-1])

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


# What is known of a node's value, which decides the guards that it needs.
#
# `x.shape[0]` depends on `SIZES`, `self.weight` on `STATE`, and `torch.ones(3)` on nothing.
# A node depends on all that its arguments do. A branch on a value that depends on nothing comes out
# the same on every call, and needs no guard.


# Bits of `Facts.depends_on`. They are plain ints, since `enum.Flag` is slow to combine.
#: The values of the inputs, or chance.
DATA = 1
#: The sizes of the inputs.
SIZES = 2
#: Parameters, buffers, and other tensors that outlive the call.
STATE = 4
#: Something that the previous run left behind.
LEFTOVER = 8
#: Something left behind that depends on the values of the previous input.
EARLIER_DATA = 16

NO_INPUTS: frozenset[fx.Node] = frozenset()
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class Memory:
    """What a tensor shares with its views."""

    __slots__ = ("outlives_call", "written")

    def __init__(self, outlives_call: bool = False) -> None:
        self.outlives_call = outlives_call
        #: What the values that were written to it depend on.
        self.written = 0


class Facts:
    """What is known of one node's value."""

    __slots__ = ("has_fixed_shape", "memory", "own", "rank_from")

    def __init__(
        self,
        own: int,
        rank_from: frozenset[fx.Node] | None = NO_INPUTS,
        memory: Memory | None = None,
    ) -> None:
        #: What it depended on when it was made.
        self.own, self.memory = own, memory or Memory()
        #: The nodes whose ranks decide this one's, or ``None`` if more than ranks does.
        self.rank_from = rank_from
        self.has_fixed_shape = own == 0

    @property
    def depends_on(self) -> int:
        """What it depends on by now, after any writes to it."""
        return self.own | self.memory.written


class FactsByNode(dict[fx.Node, Facts]):
    """The facts of all nodes of a run."""

    def __missing__(self, node: fx.Node) -> Facts:
        """A node that only puts others together, or one that an override has added."""
        own = STATE if node.op == "get_attr" else 0
        for source in node.all_input_nodes:
            own |= self[source].depends_on
        facts = self[node] = Facts(own, NO_INPUTS if node.op == "get_attr" else None)
        return facts


def meta_for(value: Any) -> dict[str, Any]:
    """The entries of ``node.meta`` that say what a node's value is on the example."""
    if type(value) in (int, bool, torch.Size):
        return _meta_for_size(value)
    with without_torch_function():
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            return _meta_for_tensor(
                value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            )
    found = sketch(value)
    return _meta_for_tensor(*found[:5]) if isinstance(found, TensorSketch) else {SKETCH: found}


@functools.lru_cache(maxsize=1024, typed=True)
def _meta_for_size(value: Any) -> dict[str, Any]:
    return {SKETCH: sketch(value)}


@functools.lru_cache(maxsize=1024)
def _meta_for_tensor(
    shape: tuple[int, ...],
    stride: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> dict[str, Any]:
    memory_format = None
    if stride is not None:
        with without_torch_function(), without_modes():
            like = torch.empty_strided(shape, stride, device="meta")
            fitting = (kind for kind in _FORMATS if like.is_contiguous(memory_format=kind))
            memory_format = next(fitting, None)
    is_quantized = str(dtype).startswith("torch.q")
    meta = TensorMetadata(
        torch.Size(shape), dtype, requires_grad, stride or (), memory_format, is_quantized, {}
    )
    return {
        SKETCH: TensorSketch(tuple(shape), stride, dtype, device, requires_grad),
        "tensor_meta": meta,
    }
