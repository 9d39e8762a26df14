"""Record what Python computes from sizes and numbers, and guard what it decides by them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._graph.runtime.guards import describe
from fxkit._tracers.example.facts import DATA, SIZES, STALE, Facts
from fxkit._tracers.example.numbers import TRACED, Traced, TracedFloat, TracedInt, TracedSize, plain
from fxkit._tracers.example.tensors import stale_value
from fxkit._tracers.recording.node_meta import HELPER, constant_key, frozen, leaves_of

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_CONVERTING = (torch.sym_int, torch.sym_float, operator.truediv, math.floor, math.ceil, math.trunc)


class _Part(NamedTuple):
    """An item or a slice of a shape. Most are never used, so their nodes are made late."""

    shape: fx.Node
    position: Any


class Arithmetic:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run
        self._sources: list[fx.Node | _Part] = []
        #: The whole shape that each shape is, or is a slice of.
        self._wholes: dict[int, fx.Node] = {}
        self.lengths: dict[fx.Node, int] = {}
        #: Results by their calls, so that no node and no guard comes twice.
        self.computed: dict[Any, Any] = {}
        #: The nodes whose values a guard has fixed, and those that cannot be negative.
        self._fixed: set[fx.Node] = set()
        self._sizes: set[fx.Node] = set()
        #: Further numbers that are ints for every input, or floats for every input.
        self._typed: set[fx.Node] = set()

    def number(self, value: Any, source: fx.Node | _Part) -> Any:
        self._sources.append(source)
        kind = TracedInt if isinstance(value, int) else TracedFloat
        return kind(value, self._run, len(self._sources) - 1)

    def shape(self, value: torch.Size, node: fx.Node) -> TracedSize:
        self.lengths[node] = len(value)
        items = [self.number(size, _Part(node, index)) for index, size in enumerate(value)]
        return self._shape(value, items, node, node)

    def _shape(self, value: Any, items: Any, source: fx.Node | _Part, whole: fx.Node) -> TracedSize:
        self._sources.append(source)
        shape = TracedSize(items)
        shape.value, shape.run, shape.ticket = value, self._run, len(self._sources) - 1
        self._wholes[shape.ticket] = whole
        return shape

    def node_of(self, traced: Traced) -> Any:
        """Its node, or its plain value if it was made by a trace that is over."""
        run = self._run
        if traced.run is not run:
            return self._from_earlier(traced)
        source = self._sources[traced.ticket]
        if isinstance(source, _Part):
            key = self._key_of_part(source)
            if key not in self.computed:
                self.computed[key] = self._add(operator.getitem, tuple(source), traced.value)
                self._sizes.add(self.computed[key])
                if isinstance(source.position, slice):
                    run.facts[self.computed[key]].rank_from = run.facts[source.shape].rank_from
            return self.computed[key]
        return source

    def is_data(self, traced: Traced) -> bool:
        source = self._sources[traced.ticket]
        return isinstance(source, fx.Node) and bool(self._run.facts[source].depends_on & DATA)

    def _key_of_part(self, part: _Part) -> Any:
        is_of_tensor = part.shape.target in (getattr, "size")
        return "part", part.shape.args[0] if is_of_tensor else part.shape, repr(part.position)

    def _from_earlier(self, traced: Traced) -> Any:
        run, earlier = self._run, traced.run
        if earlier is not run.previous:
            return traced.value
        if (key := (id(earlier), traced.ticket)) not in self.computed:
            source = earlier.arithmetic._sources[traced.ticket]
            node = run.helper(stale_value)
            if isinstance(source, _Part):
                run.tensors.mark_stale(node, source.shape)
                node = self._add(operator.getitem, (node, source.position), traced.value)
            else:
                run.tensors.mark_stale(node, source)
            self.computed[key] = node
        return self.computed[key]

    def _add(self, target: Any, args: tuple[Any, ...], value: Any, extra: int = 0) -> fx.Node:
        run = self._run
        kind = "call_method" if isinstance(target, str) else "call_function"
        with run.paused():
            node = run.add_with_value(value, kind, target, args, {})
        node.meta[HELPER] = True
        for one in node.all_input_nodes:
            extra |= run.facts[one].depends_on
        run.facts[node] = Facts(extra)
        return node

    def of_tensor(self, tensor: fx.Node, target: Any, args: tuple[Any, ...], value: Any) -> Any:
        """A shape, a size or a count of a tensor."""
        is_item = target == "size" and len(args) == 1 and type(args[0]) is int
        is_shape = isinstance(value, torch.Size)
        key = ("part", tensor, repr(args[0])) if is_item else (tensor, is_shape or (target, args))
        if key not in self.computed:
            node = self.computed[key] = self._add(target, (tensor, *args), value)
            known, facts = self._run.facts[tensor], self._run.facts[node]
            facts.own = known.own & ~DATA | (SIZES if known.own & DATA else 0)
            facts.rank_from = known.rank_from if is_shape else facts.rank_from
            self._sizes.add(node)
        node = self.computed[key]
        return self.shape(value, node) if is_shape else self.number(value, node)

    # Shapes.

    def sizes_in(self, shape: TracedSize) -> tuple[Any, ...]:
        if shape.run is self._run:
            self._run.reading.fix_rank_of_shape(self._wholes[shape.ticket])
        return tuple(tuple.__iter__(shape))

    def index(self, shape: TracedSize, index: Any) -> Any:
        if isinstance(index, slice):
            ends = index.start, index.stop, index.step
            index = slice(*(end if end is None else operator.index(end) for end in ends))
        else:
            index = operator.index(index)
        if type(index) is int and not -len(shape.value) <= index < len(shape.value):
            self.sizes_in(shape)  # The model may catch the error, which tells it the rank.
        value = shape.value[index]
        if shape.run is not self._run:
            return tuple.__getitem__(shape, index)
        whole = self._wholes[shape.ticket]
        if self._sources[shape.ticket] is not whole:
            items = self.sizes_in(shape)[index]
            return torch.Size(items) if isinstance(index, slice) else items
        if isinstance(index, slice):
            return self._shape(value, tuple.__getitem__(shape, index), _Part(whole, index), whole)
        if index >= 0 or self._run.reading.knows_rank_of_shape(whole):
            return tuple.__getitem__(shape, index)
        return self.number(value, _Part(whole, index))

    # Computing and deciding.

    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        run = self._run
        if any(isinstance(one, Tensor) for one in operands):
            return run.call("call_function", function, operands, {})
        leaves = [one for one in leaves_of(operands) if type(one) not in TRACED]
        if not all(type(one) in (int, float, bool) or _is_numpy_scalar(one) for one in leaves):
            return function(*[one.fixed() if type(one) in TRACED else one for one in operands])
        with run.paused():
            try:
                value = function(*plain(operands))
            except (ArithmeticError, ValueError) as error:
                run.note_failure(error)
                raise
            value = value.item() if _is_numpy_scalar(value) else value
            args = run.tracer.create_arg(operands)
        nodes = [one for one in leaves_of(args) if isinstance(one, fx.Node)]
        if function in _COMPARISONS and len({run.facts[one].own & STALE for one in nodes}) > 1:
            run.tensors.has_checked_cache = True
        if self._fixed.issuperset(nodes) or (
            function in _COMPARISONS and self._is_certain(function, *args)
        ):
            return value
        if type(value) not in (int, float, bool):
            return function(*[one.fixed() if type(one) in TRACED else one for one in operands])
        key = (
            function,
            frozen(args, lambda one: one if isinstance(one, fx.Node) else constant_key(one)),
        )
        if key not in self.computed:
            self.computed[key] = self._add(function, args, value)
        node = self.computed[key]
        if type(value) is not bool:
            if self._gives_one_type(function, nodes, plain(operands)):
                self._typed.add(node)
            return self.number(value, node)
        is_equal = function in (operator.eq, operator.ne) and value == (function is operator.eq)
        if is_equal and len(nodes) == 1 and nodes[0] in args:
            self._fixed.add(nodes[0])
        return run.reading.decide(node, value)

    def _gives_one_type(self, function: Any, nodes: list[fx.Node], values: Any) -> bool:
        """``max(1, n / 10)`` and ``2 ** (n - 5)`` are ints for some sizes only."""
        if function in _CONVERTING:
            return True
        if function in (min, max) and len(set(map(type, values))) > 1:
            return False
        is_typed = all(one in self._sizes or one in self._typed for one in nodes)
        return is_typed and function is not operator.pow

    def has_fixed_type(self, traced: Traced) -> bool:
        if traced.run is not self._run or type(traced) is TracedSize:
            return True
        source = self._sources[traced.ticket]
        return isinstance(source, _Part) or source in self._sizes or source in self._typed

    def fix_type(self, traced: Traced) -> None:
        if not self.has_fixed_type(traced):
            self._typed.add(node := self.node_of(traced))
            self._run.guard(node, "structure", describe(traced.value, exact=False))

    def _is_certain(self, function: Any, left: Any, right: Any) -> bool:
        """Whether a comparison comes out the same for every size."""
        if left is right and left in self._sizes:
            return True
        for size, bound, order in (left, right, 1), (right, left, -1):
            if isinstance(size, fx.Node) and size in self._sizes and isinstance(bound, int | float):
                outcomes = {function(*(one, bound)[::order]) for one in (0, math.inf)}
                return bound <= 0 and len(outcomes) == 1
        return False

    def truth(self, number: Traced) -> bool:
        node = self.node_of(number)
        if not isinstance(node, fx.Node) or node in self._fixed:
            return bool(number.value)
        return self._run.reading.decide(node, bool(number.value))

    def fix(self, traced: Traced) -> Any:
        run = self._run
        if type(traced) is TracedSize:
            return torch.Size([item.fixed() for item in self.sizes_in(traced)])
        node = self.node_of(traced)
        if isinstance(node, fx.Node) and node not in self._fixed:
            self._fixed.add(node)
            run.guard(node, "value", traced.value)
            run.tensors.has_checked_cache |= not run.facts[node].own & STALE  # It may be a key.
        return traced.value

    def read_clock(self, clock: Callable[[], Any]) -> Any:
        value = clock()
        return self.number(value, self._add(clock, (), value, DATA))


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__.startswith(
        ("int", "uint", "float", "bool")
    )
