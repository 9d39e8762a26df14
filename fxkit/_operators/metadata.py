"""What a body does with operands of some pattern, as plain values.

A pattern describes operands without their values, with a variable for each distinct symbolic size.
For ``x[:, 1:].sum(0)`` on a dynamic ``x`` of 4 by 6::

    pattern   (TensorPattern(sizes=(n0, n1), dtype=float32, ...),)
    hints     [4, 6]
    metadata  OutputMetadata(result=Slot(0), leaves=(Leaf("Tensor", (n1 - 1,), reach={0}),))

Neither belongs to any capture, so one inference serves Dynamo, AOTAutograd and export alike.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._compat import shapes
from fxkit._compat.dispatch import (
    any_autocast_enabled,
    autocast_device_types,
    has_wrapper_subclass,
    plain_tensors,
    real_object,
    tree_map_only,
)
from fxkit._operators.tree import Tree
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._stored import stored

#: An ``int``, a SymPy expression of the pattern's variables, or an ``Unknown``.
Size = Any
#: Dimensions from outermost to innermost in memory, or ``None`` for contiguous.
Order = tuple[int, ...] | None
#: The types of device for which autocast is on, each with its dtype.
Autocast = tuple[tuple[str, torch.dtype], ...]
#: The operands that require a gradient, or ``None`` if gradients are off.
Needs = tuple[int, ...] | None
#: A view operator, its arguments after the tensor, its keywords, and which of several results.
ViewStep = tuple[Any, tuple[Any, ...], dict[str, Any], int | None]


@stored("Purity")
class Purity(enum.IntEnum):
    """How free a compiler is to merge, repeat, reorder and drop the calls of a body."""

    PURE = 0
    #: PyTorch cannot see into the body, so two calls are never merged.
    OPAQUE = 1
    #: It draws from PyTorch's generator.
    RANDOM = 2
    #: It prints or changes Python state, so every call is kept, in order.
    EFFECTS = 3


@dataclass(frozen=True)
class Unknown:
    """A number that depends on a tensor's data. Equal labels mean equal numbers."""

    label: str


class TensorPattern(NamedTuple):
    """A tensor operand without its values."""

    sizes: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    order: Order
    #: Given only when the tensor has gaps or overlaps, and then in the example's sizes.
    strides: tuple[int, ...] | None
    wrapper: Wrapper | None = None


@dataclass(frozen=True)
class Wrapper:
    """How a tensor subclass wraps other tensors, by ``__tensor_flatten__``, at static sizes."""

    kind: Any
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    #: The tensors inside it, by the names of their attributes.
    inner: tuple[tuple[str, TensorPattern], ...]
    #: What else its class needs to make it again: other attributes, and its own context.
    others: dict[str, Any] = field(hash=False)
    context: Any = field(hash=False)

    def parts(self) -> list[TensorPattern]:
        """The plain tensors inside it, however deep."""
        groups = (part.wrapper.parts() if part.wrapper else [part] for _, part in self.inner)
        return [part for group in groups for part in group]

    def around(self, parts: Iterator[Tensor]) -> Tensor:
        """Such a wrapper around these plain tensors."""
        inner = {
            name: part.wrapper.around(parts) if part.wrapper else next(parts)
            for name, part in self.inner
        }
        made: Tensor = self.kind.__tensor_unflatten__(
            inner | self.others, self.context, torch.Size(self.sizes), self.strides
        )
        return made.detach() if made.requires_grad else made

    def fits(self, value: Tensor) -> bool:
        """Whether the tensors inside the value would mean the same inside such a wrapper."""
        found, parts = wrapper_of(value), plain_tensors([value])
        if found is None or (found.kind, found.sizes) != (self.kind, self.sizes):
            return False
        if [part[:3] for part in found.parts()] != [part[:3] for part in self.parts()]:
            return False
        if found.context == self.context:
            return True
        # A context may also hold the strides, and whether the tensor requires a gradient.
        both = (replace(wrapper, strides=self.strides) for wrapper in (self, found))
        planned, actual = (wrapper_of(wrapper.around(iter(parts))) for wrapper in both)
        return planned == actual


def wrapper_of(value: Any) -> Wrapper | None:
    """How a value wraps other tensors, if it does. That pins its symbolic sizes."""
    if not has_wrapper_subclass([value]):
        return None
    names, context = value.__tensor_flatten__()
    held = {name: getattr(value, name) for name in names}

    def pattern(tensor: Tensor) -> TensorPattern:
        sizes, order = tuple(map(int, tensor.shape)), layout_of(tensor)[0]
        return TensorPattern(sizes, tensor.dtype, tensor.device, order, None, wrapper_of(tensor))

    inner = tuple((name, pattern(part)) for name, part in held.items() if isinstance(part, Tensor))
    others = {
        name: real_object(part) for name, part in held.items() if not isinstance(part, Tensor)
    }
    sizes, strides = tuple(map(int, value.shape)), tuple(map(int, value.stride()))
    return Wrapper(type(value), sizes, strides, inner, others, _with_plain_sizes(context))


def _with_plain_sizes(context: Any) -> Any:
    """A wrapper's context without the symbolic sizes of a capture, which it is to outlive."""
    if not isinstance(context, tuple):
        return int(context) if isinstance(context, torch.SymInt) else context
    make: Any = getattr(context, "_make", type(context))
    return make(list(map(_with_plain_sizes, context)))


class GeneratorPattern(NamedTuple):
    """A ``torch.Generator`` among the operands."""

    device: torch.device


class View(NamedTuple):
    """How a result is made from an operand, or from another result, without a copy."""

    of_operand: bool
    #: The position of the operand or the result that it starts from.
    base: int
    steps: tuple[ViewStep, ...]

    def replay(self, tensor: Tensor, values: dict[Any, Any]) -> Tensor:
        """Make the view of ``tensor``, with these values for the variables."""
        for op, args, kwargs, index in self.steps:
            args = tree_map_only(shapes.is_formula, lambda f: shapes.evaluate(f, values), args)
            made = op(tensor, *args, **kwargs)
            tensor = made if index is None else made[index]
        return tensor


@stored("Leaf")
@dataclass(frozen=True)
class Leaf:
    """A tensor or number in the result, or the new value of an operand that was written to."""

    #: Its type in a schema: ``"Tensor"``, ``"SymInt"``, ``"float"`` or ``"bool"``.
    kind: str
    #: A number has its value as its only size.
    sizes: tuple[Size, ...]
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    order: Order = None
    view: View | None = None
    #: It shares an operand's memory but has a gradient of its own, so it must be copied.
    is_disguised: bool = False
    #: The operands that get a gradient through it.
    reach: frozenset[int] = frozenset()
    wrapper: Wrapper | None = None

    @property
    def is_floating(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)


@dataclass(frozen=True)
class OutputMetadata:
    """What a body returns and does, for operands of one pattern."""

    result: Tree
    #: The leaves of the result, then one for each of ``written``.
    leaves: tuple[Leaf, ...]
    #: The operands that the body writes to.
    written: tuple[int, ...] = ()
    #: The operands that autograd keeps for backward.
    saved: frozenset[int] = frozenset()
    purity: Purity = Purity.PURE
    #: The body has drawn from a generator, PyTorch's or another.
    draws: bool = False
    #: What must hold of the variables for the rest to be true.
    conditions: tuple[Any, ...] = ()
    #: Where the sizes come from: ``"derived"``, ``"learned"`` or ``"registered"``.
    origin: str = "derived"
    #: The body has run on real operands, which a later inference may no longer have.
    has_seen_an_example: bool = field(default=False, repr=False)
    needs: Needs = None
    #: Why the body must run as Python on each call, or ``""`` if the box is pure.
    why_opaque: str = "its body needs real values, as NumPy or a branch on one does"
    #: An ``autograd.Function`` or a hook in the body has a say in its gradients.
    has_own_backward: bool = False
    #: What the body has read, and the ``id`` and key of each place that it has changed.
    reads: Reads | None = field(default=None, repr=False, compare=False)
    changes: frozenset[tuple[int, Any]] = field(default=frozenset(), repr=False)

    #: The graphs that have been traced for it, by the plan of their backward operator.
    halves: dict[Any, list[Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def asks(self, name: str) -> bool:
        """Whether the code that ran spells out this name."""
        return self.reads is not None and name in (self.reads.ran or CodeThatRan()).names()

    @property
    def result_leaves(self) -> tuple[Leaf, ...]:
        return self.leaves[: len(self.leaves) - len(self.written)]

    @property
    def new_values(self) -> dict[int, Leaf]:
        """The leaf for each operand that is written to."""
        return dict(zip(self.written, self.leaves[len(self.result_leaves) :], strict=True))

    def with_leaves(self, leaves: Sequence[Leaf], **changes: Any) -> OutputMetadata:
        return replace(self, leaves=tuple(leaves), **changes)


def variables_at(sizes: Sequence[Any]) -> dict[Any, Any]:
    """The variables ``n0``, ``n1`` and so on, with these values."""
    return {shapes.variable(index): size for index, size in enumerate(sizes)}


def all_hold(conditions: Sequence[Any], hints: Sequence[int]) -> bool:
    """Whether the conditions hold for these values of the variables."""
    values = variables_at(hints)
    return all(shapes.evaluate(condition, values) for condition in conditions)


class Operands:
    """Operands seen as a pattern in which each distinct symbolic size is a variable."""

    def __init__(self, operands: Sequence[Any], first: Sequence[Any] = ()) -> None:
        """A real tensor's size is a variable too, if it differs in the pattern ``first``."""
        self._variables: dict[Any, Any] = {}
        #: The symbolic size that each variable stands for.
        self.values: dict[Any, Any] = {}
        self.pattern = tuple(map(self._describe, operands, first or [None] * len(operands)))
        sizes = {n for part in self.pattern if type(part) is TensorPattern for n in part.sizes}
        #: The variables that are no tensor's size, such as a position. They may be less than 2.
        self.numbers = frozenset(self.values.keys() - sizes)
        #: The variables that depend on a tensor's data.
        self.unguarded = frozenset(
            name for name, n in self.values.items() if shapes.hint(n) is None
        )
        #: The value that each variable has in the example.
        self.hints = [shapes.estimate(value) for value in self.values.values()]
        #: The positions of the operands that wrap other tensors.
        self.wrappers = [i for i, part in enumerate(self.pattern) if getattr(part, "wrapper", None)]
        #: The pattern as a key, in which ``1``, ``1.0`` and ``True`` differ.
        self.key = self.pattern, tuple(map(type, self.pattern))

    def _describe(self, operand: Any, first: Any) -> Any:
        if isinstance(operand, torch.Generator):
            return GeneratorPattern(operand.device)
        if not isinstance(operand, Tensor):
            return self._size(operand, is_size=False)
        wrapper = wrapper_of(operand)
        sizes = wrapper.sizes if wrapper else tuple(map(self._size, operand.shape))
        if first and len(first.sizes) == len(sizes):
            pairs = zip(sizes, first.sizes, strict=True)
            sizes = tuple(n if n == old or n < 2 else self._variable(n, n) for n, old in pairs)
        order, is_dense = layout_of(operand)
        strides = None if is_dense else tuple(map(shapes.estimate, operand.stride()))
        return TensorPattern(sizes, operand.dtype, operand.device, order, strides, wrapper)

    def sources(self) -> list[tuple[int, int | None]]:
        """For each variable, an operand that is it, or an operand's dimension of that size."""
        found: dict[Any, tuple[int, int | None]] = {}
        for index, part in enumerate(self.pattern):
            sizes = enumerate(part.sizes) if type(part) is TensorPattern else [(None, part)]
            found |= {size: (index, dim) for dim, size in sizes if shapes.is_formula(size)}
        return [found[variable] for variable in self.values]

    def _size(self, number: Any, *, is_size: bool = True) -> Size:
        formula = shapes.expression(number)
        if not shapes.is_formula(formula):
            return formula
        example = shapes.hint(number)
        if not isinstance(number, torch.SymInt):
            return Unknown(type(number).__name__) if example is None else type(example)(number)
        if is_size and example is not None and example < 2:
            return int(number)  # PyTorch's symbolic sizes are at least 2.
        return self._variable(formula, number)

    def _variable(self, formula: Any, number: Any) -> Size:
        if formula not in self._variables:
            self._variables[formula] = shapes.variable(len(self._variables))
            self.values[self._variables[formula]] = number
        return self._variables[formula]


def order_of(sizes: Sequence[int], strides: Sequence[Any]) -> tuple[int, ...]:
    """The dimensions from outermost to innermost. Those with no step in memory stay put."""
    steps = list(map(shapes.estimate, strides))
    moving = [dim for dim, size in enumerate(sizes) if size > 1 and steps[dim]]
    ranked = iter(sorted(moving, key=lambda dim: -steps[dim]))
    return tuple(next(ranked) if dim in moving else dim for dim in range(len(sizes)))


def layout_of(tensor: Tensor) -> tuple[Order, bool]:
    """The order of the tensor's dimensions in memory, and whether it fills that memory."""
    sizes, strides = (list(map(shapes.estimate, part)) for part in (tensor.shape, tensor.stride()))
    order = order_of(sizes, strides)
    is_dense, step = True, 1
    for dim in reversed(order):
        is_dense &= sizes[dim] == 1 or strides[dim] == step
        step *= sizes[dim]
    return (None if order == tuple(range(len(sizes))) else order), is_dense or not step


def empty(sizes: Sequence[Any], like: TensorPattern | Leaf | Tensor, order: Order) -> Tensor:
    """An empty tensor with the dtype and device of ``like``, and this order in memory."""
    if order is None:
        return torch.empty(sizes, dtype=like.dtype, device=like.device)
    return torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device)


def current_autocast() -> Autocast:
    if not any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, autocast_device_types())
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextlib.contextmanager
def autocasting(autocast: Autocast) -> Iterator[None]:
    """Turn on what ``current_autocast`` has found."""
    with contextlib.ExitStack() as stack:
        for device, dtype in autocast:
            # The cache would keep casts of tensors that are made anew for each call.
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def with_order(value: Tensor, order: Order) -> Tensor:
    """The tensor, or a copy of it, with its dimensions in this order in memory."""
    return value if has_order(value, order) else copy_with_order(value, order)


def has_order(value: Tensor, order: Order) -> bool:
    return (value if order is None else value.permute(order)).is_contiguous()


def copy_with_order(value: Tensor, order: Order) -> Tensor:
    if order is None:
        return value.clone(memory_format=torch.contiguous_format)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return value.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)
