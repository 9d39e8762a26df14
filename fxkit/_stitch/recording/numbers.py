"""Stand-ins for the Python numbers that a model takes out of tensors.

``x.item()`` gives the model a ``TracedNumber``, which tells the recorder what becomes of it::

    n = x.argmax().item()  # A node.
    m = n + 1              # Another node.
    if m > 2: ...          # A guard on the comparison.
    range(m)               # Python needs a plain number: a guard on the value.

The tracers have numbers of their own. These differ in that they pass through Dynamo: it must keep
out of their methods, and takes each as a graph input through its ``carrier``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fxkit._compat.stitching.frames import disabled
from fxkit._compat.tracing import constant_sym_node


class NumberRecorder(Protocol):
    """What a traced number reports to."""

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply ``function`` to numbers, and trace the result too."""

    def specialize(self, number: TracedNumber) -> Any:
        """Guard the number's value, and return that."""

    def to_text(self, function: Callable[..., str], *operands: Any) -> str:
        """Apply ``str``, ``repr`` or ``format``."""


class TracedNumber:
    """Passes for an ``int`` or a ``float``, but is none, so that no C code can read it unseen."""

    def __init__(
        self, value: int | float, fx_node: fx.Node, recorder: NumberRecorder, is_size: bool
    ) -> None:
        self.value, self.fx_node, self.recorder = value, fx_node, recorder
        #: Whether it is computed from sizes alone. Dynamo may then branch on it, under a guard.
        self.is_size = is_size
        #: The tensor in which Dynamo's graphs take the number: as a size, or as its one element.
        if is_size and isinstance(value, int) and value >= 0:
            self.carrier = torch.empty((value, 0), device="cpu")
        else:
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            self.carrier = torch.tensor(value, dtype=dtype, device="cpu")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @disabled
    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Whoever only probes for an attribute needs no guard.
        return getattr(self.recorder.specialize(self), name)


class TracedFloat(TracedNumber):
    """A traced ``float``."""

    @classmethod
    @disabled
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Make PyTorch accept the number as an argument. The recorder's mode comes first."""
        args, kwargs = plain((args, kwargs or {}))
        return function(*args, **kwargs)


class TracedInt(TracedNumber, torch.SymInt):
    """A traced ``int``. Unless it were a ``SymInt``, ``torch.Size`` would make it a plain one."""

    @property
    @disabled
    def node(self) -> Any:  # type: ignore[override]
        return _SpecializingNode(self)


class _SpecializingNode:
    """The ``SymNode`` that C++ reads where no mode is asked first.

    Dynamo only looks at its class, so the number is not specialized until an attribute is read.
    """

    def __init__(self, number: TracedInt) -> None:
        self._number = number

    @disabled
    def __getattr__(self, name: str) -> Any:
        return getattr(constant_sym_node(self._number.recorder.specialize(self._number)), name)


def is_traced_number(value: object) -> bool:
    return issubclass(type(value), TracedNumber)


def leaves(arguments: Any) -> list[Any]:
    """All that is in a call's arguments, through tuples, lists, dicts and slices."""
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return found


def plain(arguments: Any) -> Any:
    """A call's arguments with plain numbers for traced ones. If there are none, the same object."""
    if is_traced_number(arguments):
        return arguments.value
    if not any(map(is_traced_number, leaves(arguments))):
        return arguments
    if isinstance(arguments, slice):
        return slice(*plain((arguments.start, arguments.stop, arguments.step)))
    if isinstance(arguments, dict):
        return {key: plain(item) for key, item in arguments.items()}
    return like(arguments, [plain(item) for item in arguments])


def like(sequence: Any, items: list[Any]) -> Any:
    """A list or tuple of the same class as ``sequence``, with other items."""
    return getattr(sequence, "_make", type(sequence))(items)


def _computing(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """A method that records an operation on numbers."""

    def method(number: TracedNumber, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        if all(isinstance(other, int | float) for other in others):
            operands = (*others, number) if reflected else (number, *others)
            return number.recorder.compute(function, *operands)
        value = number.recorder.specialize(number)  # As in `[0] * n`.
        return function(*others, value) if reflected else function(value, *others)

    return method


def _specializing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that needs the plain value."""
    return lambda number, *rest: function(number.recorder.specialize(number), *rest)


def _formatting(function: Callable[..., str]) -> Callable[..., Any]:
    """A method that makes text."""
    return lambda number, *rest: number.recorder.to_text(function, number, *rest)


def _define_special_methods() -> None:
    arithmetic = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
    bitwise = "and", "or", "xor", "lshift", "rshift"
    methods = {}
    for name in (*arithmetic, *bitwise):
        methods[name] = _computing(getattr(operator, f"__{name}__"))
        methods[f"r{name}"] = _computing(getattr(operator, f"__{name}__"), reflected=True)
    for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        methods[name] = _computing(getattr(operator, name))
    for function in (bool, round, math.floor, math.ceil, math.trunc):
        methods[function.__name__] = _computing(function)
    methods["divmod"] = lambda number, other: (number // other, number % other)
    methods["rdivmod"] = lambda number, other: (other // number, other % number)
    for converter in (int, float, complex, hash, operator.index):
        methods[converter.__name__] = _specializing(converter)
    methods["reduce_ex"] = _specializing(lambda value, protocol: (type(value), (value,)))
    for formatter in (str, repr, format):
        methods[formatter.__name__] = _formatting(formatter)
    for name, method in methods.items():
        setattr(TracedNumber, f"__{name}__", disabled(method))


_define_special_methods()
