"""Record what Python computes from sizes and numbers, and guard what it decides by them.

Equal computations share a node, and so a guard. Once a guard has fixed a number, as in ``n == 3``,
what is computed from it alone is a constant, and needs neither.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._graph.runtime import describe
from fxkit._recording.facts import DATA, NO_INPUTS, SIZES, Facts, FactsByNode, meta_for
from fxkit._recording.leftovers import Leftovers, leftover
from fxkit._recording.numbers import TRACED, SizeLike, TracedFloat, TracedInt, TracedSize, plain
from fxkit._recording.observers import COMPARISONS
from fxkit._recording.recorder import GraphRecorder, arguments_key, leaves_of
from fxkit._recording.text import Text
from fxkit._state.structure import is_numpy_item

_COMPARISONS = tuple(getattr(operator, name) for name in COMPARISONS)
#: Their result has the same type whatever they are given.
_CONVERTING = (torch.sym_int, torch.sym_float, operator.truediv, math.floor, math.ceil, math.trunc)


class _Part(NamedTuple):
    """An item or a slice of a shape. Most are never used, so their nodes are made late."""

    shape: fx.Node
    position: int | slice
    #: It lies in the tuple itself, which C code reads whole, as in ``torch.Size([2]) + x.shape``.
    is_stored: bool = False


class Arithmetic:
    """The traced numbers and shapes of one run."""

    def __init__(
        self,
        recorder: GraphRecorder,
        text: Text,
        facts: FactsByNode,
        decisions: Decisions,
        leftovers: Leftovers,
        previous: Arithmetic | None,
    ) -> None:
        self._recorder, self._text, self._facts = recorder, text, facts
        self._decisions, self._leftovers, self._previous = decisions, leftovers, previous
        #: What each traced value stands for, by its serial number.
        self._sources: list[fx.Node | _Part] = []
        #: For a shape or a slice of one, the node of the whole shape.
        self._whole_shapes: dict[int, fx.Node] = {}
        self._computed: dict[Hashable, fx.Node] = recorder.new_cache()
        #: The nodes whose values a guard has fixed.
        self._fixed: set[fx.Node] = set()
        #: The sizes, and the other numbers that are always ints or always floats.
        self._typed: set[fx.Node] = set()
        #: The numbers that come from a leaf which may return a tensor with one value instead.
        self.may_be_tensors: set[fx.Node] = set()

    def release(self) -> None:
        """The trace is over. Traced numbers in the model's caches must keep nothing alive."""
        vars(self).clear()

    # Making traced values.

    def number(self, value: int | float, source: fx.Node | _Part) -> Any:
        """A traced number for a node's value."""
        self._sources.append(source)
        kind = TracedInt if isinstance(value, int) else TracedFloat
        return kind(value, self, len(self._sources) - 1)

    def shape(self, value: torch.Size, node: fx.Node) -> TracedSize:
        """A traced shape for a node's value."""
        self._decisions.lengths[node] = len(value)
        items = [self.number(size, _Part(node, index, True)) for index, size in enumerate(value)]
        return self._shape(value, items, node, node)

    def _shape(self, value: Any, items: Any, source: fx.Node | _Part, whole: fx.Node) -> TracedSize:
        self._sources.append(source)
        shape = TracedSize(items)
        shape.value, shape.owner, shape.serial = value, self, len(self._sources) - 1
        self._whole_shapes[shape.serial] = whole
        return shape

    def of_tensor(self, tensor: fx.Node, target: Any, args: tuple[Any, ...], value: Any) -> Any:
        """A traced shape, size or count of a tensor."""
        is_shape = isinstance(value, torch.Size)
        if is_shape:
            key: Hashable = "shape", tensor
        elif target == "size" and len(args) == 1 and type(args[0]) is int:
            key = "part", tensor, repr(args[0])  # As for `tensor.shape[i]`.
        else:
            key = target, tensor, args
        if key not in self._computed:
            node = self._computed[key] = self._add(target, (tensor, *args), value)
            known, facts = self._facts[tensor], self._facts[node]
            facts.own = (known.own & ~DATA) | (SIZES if known.own & DATA else 0)
            if is_shape:
                facts.rank_from = known.rank_from
            self._typed.add(node)
        node = self._computed[key]
        return self.shape(value, node) if is_shape else self.number(value, node)

    def read_clock(self, clock: Callable[[], Any]) -> Any:
        """The time, which the graph reads anew on each call."""
        value = clock()
        return self.number(value, self._add(clock, (), value, DATA))

    def _add(self, target: Any, args: tuple[Any, ...], value: Any, depends_on: int = 0) -> fx.Node:
        add = functools.partial(self._recorder.helper, target, *args)
        with self._recorder.paused():
            node: fx.Node = self._recorder.with_meta(target, meta_for(value), add)
        for source in node.all_input_nodes:
            depends_on |= self._facts[source].depends_on
        self._facts[node] = Facts(depends_on)
        return node

    # Their nodes.

    def node_of(self, traced: SizeLike) -> Any:
        """Its node, or its plain value if it was made by a trace that is over."""
        if traced.owner is not self:
            return self._from_earlier(traced)
        source = self._sources[traced.serial]
        if not isinstance(source, _Part):
            return source
        if source.is_stored:
            self._decisions.fix_length(source.shape)
        subject: Any = source.shape.args[0] if _is_of_tensor(source.shape) else source.shape
        if (key := ("part", subject, repr(source.position))) not in self._computed:
            node = self._computed[key] = self._add(operator.getitem, source[:2], traced.value)
            self._typed.add(node)
            if isinstance(source.position, slice):
                self._facts[node].rank_from = self._facts[source.shape].rank_from
        return self._computed[key]

    def _from_earlier(self, traced: SizeLike) -> Any:
        if self._previous is None or traced.owner is not self._previous:
            return traced.value
        if (key := ("leftover", traced.serial)) not in self._computed:
            source, node = self._previous._sources[traced.serial], self._recorder.helper(leftover)
            if isinstance(source, _Part):
                self._leftovers.add(node, source.shape, traced)
                node = self._add(operator.getitem, (node, source.position), traced.value)
            else:
                self._leftovers.add(node, source, traced)
            self._computed[key] = node
        return self._computed[key]

    def is_data(self, traced: SizeLike) -> bool:
        """Whether it depends on the values of this run's inputs, and not just on their sizes."""
        source = self._sources[traced.serial] if traced.owner is self else None
        return isinstance(source, fx.Node) and bool(self._facts[source].depends_on & DATA)

    # Shapes.

    def sizes_in(self, shape: TracedSize) -> tuple[Any, ...]:
        """Its items. Python learns how many there are, so that is guarded."""
        if shape.owner is self:
            self._decisions.fix_length(self._whole_shapes[shape.serial])
        return tuple(tuple.__iter__(shape))

    def index(self, shape: TracedSize, index: Any) -> Any:
        """``shape[index]``, which needs no guard on the length as long as it does not fail."""
        if isinstance(index, slice):
            ends = index.start, index.stop, index.step
            index = slice(*(end if end is None else operator.index(end) for end in ends))
        else:
            index = operator.index(index)
        if type(index) is int and not -len(shape.value) <= index < len(shape.value):
            self.sizes_in(shape)  # The model may catch the error, which tells it the rank.
        value = shape.value[index]
        if shape.owner is not self:
            return tuple.__getitem__(shape, index)
        whole = self._whole_shapes[shape.serial]
        if self._sources[shape.serial] is not whole:  # A part of a slice.
            items = self.sizes_in(shape)[index]
            return torch.Size(items) if isinstance(index, slice) else items
        if isinstance(index, slice):
            return self._shape(value, tuple.__getitem__(shape, index), _Part(whole, index), whole)
        from_the_start = index % len(shape.value) if self._decisions.knows_length(whole) else index
        return self.number(value, _Part(whole, from_the_start))

    # Computing.

    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Compute with traced numbers. A number stays traced, and a ``bool`` is guarded."""
        recorder = self._recorder
        if any(isinstance(operand, Tensor) for operand in operands):
            with recorder.paused():
                return vars(recorder.tracer.create_proxy("call_function", function, operands, {}))[
                    "value"
                ]
        others = [leaf for leaf in leaves_of(operands) if type(leaf) not in TRACED]
        if not all(map(_is_number, others)):
            return function(*map(_fixed, operands))
        with recorder.paused():
            try:
                value = function(*plain(operands))
            except (ArithmeticError, ValueError) as error:
                recorder.note_failure(error)
                raise
            value = value.item() if is_numpy_item(value) else value
            args = recorder.convert(operands)

        nodes = [leaf for leaf in leaves_of(args) if isinstance(leaf, fx.Node)]
        if function in _COMPARISONS:
            self._leftovers.note_comparison(function, nodes)
        if self._fixed.issuperset(nodes):
            return value
        if type(value) not in (int, float, bool):
            return function(*map(_fixed, operands))
        if (key := (function, arguments_key(args))) not in self._computed:
            self._computed[key] = self._add(function, args, value)
        node = self._computed[key]
        if type(value) is not bool:
            if self._gives_one_type(function, nodes, plain(operands)):
                self._typed.add(node)
            elif not self.may_be_tensors.isdisjoint(nodes):
                self.may_be_tensors.add(node)
            return self.number(value, node)
        proves_equality = function is (operator.eq if value else operator.ne)
        self._decisions.decide(node, value)
        if proves_equality and len(nodes) == 1 and nodes[0] in args:
            self._note_fixed(nodes[0])
        return value

    def _note_fixed(self, node: fx.Node) -> None:
        """After an obstacle, the guard may be on its way out, and the next use needs its own."""
        if not self._recorder.obstacles.found:
            self._fixed.add(node)

    # Types.

    def _gives_one_type(self, function: Any, nodes: list[fx.Node], values: Any) -> bool:
        """``max(1, n / 10)`` and ``2 ** (n - 5)`` are ints for some sizes only."""
        if function in _CONVERTING:
            return True
        if function is operator.pow or (function in (min, max) and len(set(map(type, values))) > 1):
            return False
        return all(node in self._typed for node in nodes)

    def has_fixed_type(self, traced: SizeLike) -> bool:
        """Whether it is an ``int`` for every input, or a ``float`` for every input."""
        if traced.owner is not self or type(traced) is TracedSize:
            return True
        source = self._sources[traced.serial]
        return isinstance(source, _Part) or source in self._typed

    def fix_type(self, traced: SizeLike) -> None:
        """Python has learnt which of the two it is."""
        if not self.has_fixed_type(traced):
            self._typed.add(node := self.node_of(traced))
            self._recorder.guard(node, "structure", describe(traced.value, exact=False))

    def rule_out_tensor(self, traced: SizeLike) -> None:
        """Python does something with a number that it would do otherwise with a tensor."""
        source = self._sources[traced.serial] if traced.owner is self else None
        if isinstance(source, fx.Node) and source in self.may_be_tensors:
            self._recorder.guard(source, "structure", describe(traced.value, exact=False))

    # Leaving the graph.

    def truth(self, number: SizeLike) -> bool:
        """``bool(number)``, under a guard."""
        node = self.node_of(number)
        if not isinstance(node, fx.Node) or node in self._fixed:
            return bool(number.value)
        return self._decisions.decide(node, bool(number.value))

    def fix(self, traced: SizeLike) -> Any:
        """The plain value, under a guard."""
        if type(traced) is TracedSize:
            return torch.Size([self.fix(item) for item in self.sizes_in(traced)])
        node = self.node_of(traced)
        if isinstance(node, fx.Node) and node not in self._fixed:
            self._recorder.guard(node, "value", traced.value)
            self._note_fixed(node)
            self._leftovers.note_fixed(node)
        return traced.value

    def fix_for_numpy(self, traced: SizeLike) -> Any:
        """Like ``fix``, but a guard on a measured float would refuse every other input."""
        if isinstance(traced.value, float) and self.is_data(traced):
            raise self._recorder.refuse("NumPy is given a number that was computed from the input.")
        return self.fix(traced)

    def text(self, traced: SizeLike, field: str) -> str:
        """What a field of ``str.format`` makes of it."""
        node = functools.partial(self.node_of, traced)
        text = self._text.of_value(field.format(traced.value), field, node)
        return field.format(self.fix(traced)) if text is None else text


def _is_number(value: Any) -> bool:
    if is_numpy_item(value) and type(value).__name__ != "ndarray":
        value = value.item()
    return type(value) in (int, float, bool)


def _fixed(value: Any) -> Any:
    return value.fixed() if type(value) in TRACED else value


# Guard what Python decides by: the truth of a value, and the rank of a tensor.
#
# A rank mostly follows from that of an input. After `h = layer(x).relu()`, `b, n, d = h.shape`
# guards the rank of `x`, and that one guard serves the whole model.


TakeAssert = Callable[[fx.Node, FrameType, bool | None], bool | None]


class Decisions:
    """The guards of one run on conditions and ranks."""

    def __init__(
        self, recorder: GraphRecorder, facts: FactsByNode, take_assert: TakeAssert
    ) -> None:
        self._recorder, self._facts, self._take_assert = recorder, facts, take_assert
        #: The length on the example of each node that is a shape.
        self.lengths: dict[fx.Node, int] = {}
        self._known_ranks: set[fx.Node] = set()

    def decide(self, node: fx.Node, outcome: bool, *, is_tensor: bool = False) -> bool:
        """Guard a truth value that Python acts on. A tensor may change, so it is guarded anew."""
        recorder = self._recorder
        if self._facts[node].depends_on and (is_tensor or not recorder.is_guarded(node, "bool")):
            frame = recorder.stack.innermost()
            with recorder.observers.resumed():  # The message of an assert may compute something.
                is_assert = (
                    frame is not None and self._take_assert(node, frame, outcome) is not None
                )
            if is_assert:
                recorder.count_as_guarded(node, "bool")
            else:
                only_checks = frame is not None and bytecode.raises_otherwise(frame, outcome)
                recorder.guard(node, "bool", outcome, once=not is_tensor, stays=only_checks)
        return outcome

    def fix_rank(self, tensor: fx.Node) -> None:
        """Python has learnt the rank of a tensor."""
        self._fix(tensor, "ndim")

    def fix_length(self, shape: fx.Node) -> None:
        """Python has learnt the length of a shape."""
        if _is_of_tensor(shape):
            self._fix(shape.all_input_nodes[0], "ndim")
        else:
            self._fix(shape, "len")

    def knows_length(self, shape: fx.Node) -> bool:
        """Whether the guards so far fix the length of a shape."""
        return _is_of_tensor(shape) and self._open_ranks(shape.all_input_nodes[0]) == NO_INPUTS

    def _open_ranks(self, node: fx.Node) -> frozenset[fx.Node] | None:
        sources = self._facts[node].rank_from
        return sources and sources - self._known_ranks

    def _fix(self, node: fx.Node, aspect: str) -> None:
        sources = self._open_ranks(node)
        if sources != NO_INPUTS:
            guarded = next(iter(sources)) if sources and len(sources) == 1 else node
            meta = guarded.meta.get("tensor_meta")
            rank = len(meta.shape) if meta else self.lengths[guarded]
            self._recorder.guard(guarded, aspect if guarded is node else "ndim", rank, stays=True)
            self._known_ranks.add(guarded)
        self._facts[node].rank_from = NO_INPUTS


def _is_of_tensor(shape: fx.Node) -> bool:
    return shape.target == "size" or (shape.target is getattr and shape.args[1:] == ("shape",))
