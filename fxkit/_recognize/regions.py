"""List the regions that a few tensors determine, as logic synthesis lists the cuts of a circuit.

A *cut* of a node is a set of tensors, its *leaves*, from which steps alone compute the node. For::

    a = x.sigmoid(); b = x * a; c = b * y

the cuts of ``c`` are ``{b, y}``, ``{x, a, y}`` and ``{x, y}``. Each comes from the one before it,
by taking in the step that computes one leaf. Only so many are tried for a node, so the work grows
with the size of the graph and no faster.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxkit._recognize.behaviours import Behaviour
from fxkit._recognize.examples import TensorSpec
from fxkit._recognize.operators import UNLIMITED, Traits
from fxkit._recognize.steps import Steps

#: The most steps on tensors that one result of a region has.
MOST_STEPS = 64
#: How many cuts with one number of steps are grown further. They are those with the fewest leaves.
_MOST_GROWN = 64


class Cut(NamedTuple):
    leaves: frozenset[fx.Node]
    #: The steps between the leaves and the node, which is one of them.
    members: frozenset[fx.Node]
    traits: Traits


class _GrowingCut(NamedTuple):
    """Steps are taken in from the last to the first, so that each cut is reached in one way."""

    members: frozenset[fx.Node]
    #: The leaves that will stay leaves.
    settled: frozenset[fx.Node]
    #: The leaves that may still be taken in, from the last to the first.
    open: list[fx.Node]
    traits: Traits


def cuts_of(
    steps: Steps,
    root: fx.Node,
    most_leaves: int,
    most: Traits = UNLIMITED,
    claimed: Container[fx.Node] = (),
    most_steps: int = MOST_STEPS,
) -> Iterator[Cut]:
    """The cuts of a step, from the fewest members to the most. None of those is in ``claimed``."""
    segment = steps[root].segment

    def can_take_in(node: fx.Node) -> bool:
        return node in steps and steps[node].segment == segment and node not in claimed

    def can_be_leaf(node: fx.Node) -> bool:
        return isinstance(steps.examples[node], TensorSpec)  # A tuple cannot.

    def grown(cut: _GrowingCut) -> Iterator[_GrowingCut]:
        settled = cut.settled
        for index, node in enumerate(cut.open):
            step, members = steps[node], cut.members | {node}
            traits = cut.traits.plus(step.behaviour.traits)
            ends = [given for given in step.tensor_inputs if not can_take_in(given)]
            leaves = settled.union(ends)
            is_small = len(leaves) <= most_leaves and traits.is_within(most)
            if is_small and all(map(can_be_leaf, ends)):
                rest = {*cut.open[index + 1 :], *step.tensor_inputs} - leaves
                in_order = sorted(rest, key=steps.position.__getitem__, reverse=True)
                yield _GrowingCut(members, leaves, in_order, traits)
            if len(settled) == most_leaves or not can_be_leaf(node):
                return
            settled = settled | {node}

    level = [_GrowingCut(frozenset(), frozenset(), [root], Traits())] if can_take_in(root) else []
    for _ in range(min(most_steps, MOST_STEPS)):
        level = [larger for cut in level for larger in grown(cut)]
        level = sorted(level, key=lambda cut: len(cut.settled) + len(cut.open))[:_MOST_GROWN]
        if not level:
            return
        for cut in level:
            if not 0 < len(cut.settled) + len(cut.open) <= most_leaves:
                continue
            if all(map(can_be_leaf, cut.open)):
                yield Cut(cut.settled.union(cut.open), cut.members, cut.traits)


class Region:
    """Some steps as a function of their inputs.

    Attributes:
        nodes: The steps in order, with those that compute sizes from the region's own tensors.
        inputs: The leaves in the order of first use, and then what else comes from outside, such as
            a size or a ``training`` flag.
        results: The nodes whose values the function returns.
        permuted: The positions of the inputs that a ``permute`` has made. A box may want them with
            the last two dimensions the other way round.
        key: Equal for regions that compute the same from the same examples, as in equal layers.
    """

    def __init__(self, steps: Steps, cut: Cut, results: Sequence[fx.Node]) -> None:
        self.cut, self.results = cut, list(results)
        self.nodes = sorted(_with_size_steps(steps, cut), key=steps.position.__getitem__)
        inside = set(self.nodes)
        used = (given for node in self.nodes for given in steps[node].inputs)
        outside = dict.fromkeys(given for given in used if given not in inside)
        self.inputs = sorted(outside, key=lambda node: node not in cut.leaves)
        self.examples = [steps.examples[node] for node in self.inputs]
        self.leaf_specs: list[TensorSpec] = self.examples[: len(cut.leaves)]
        self.result_specs: list[TensorSpec] = [steps.examples[node] for node in results]
        self.behaviours: list[Behaviour] = [steps[node].behaviour for node in self.nodes]
        self.autocast = steps[results[0]].autocast
        place = {node: index for index, node in enumerate((*self.inputs, *self.nodes))}
        self._sources = [tuple(place[n] for n in steps[node].inputs) for node in self.nodes]
        self._returned = tuple(place[node] for node in results)
        self.permuted = [i for i, node in enumerate(self.inputs) if steps.is_permuted(node)]
        self.key: Hashable = (*self.behaviours, *self._sources, self._returned, *self.permuted)

    def __call__(self, *inputs: Any, computed: list[Any] | None = None) -> tuple[Any, ...]:
        """``computed`` gets the value of each step, and last of all the first result."""
        values = list(inputs)
        for behaviour, sources in zip(self.behaviours, self._sources, strict=True):
            values.append(behaviour.function(*(values[index] for index in sources)))
        if computed is not None:
            computed += [*values[len(inputs) :], values[self._returned[0]]]
        return tuple(values[index] for index in self._returned)

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for behaviour in self.behaviours for name in behaviour.names]

    @functools.cached_property
    def numbers(self) -> list[float]:
        return [number for behaviour in self.behaviours for number in behaviour.numbers]

    @functools.cached_property
    def integers(self) -> list[int]:
        return [number for behaviour in self.behaviours for number in behaviour.integers]


def _with_size_steps(steps: Steps, cut: Cut) -> set[fx.Node]:
    """The members, and the steps that compute numbers for them.

    ``x.shape[-1] // 2`` is taken in whole if ``x`` is one of the region's tensors. Of
    ``y.shape[0] * heads`` only the product is, so that its factor can change with equal sizes.
    """
    nodes = set(cut.members)

    def is_derived(node: fx.Node, found: set[fx.Node]) -> bool:
        if node in cut.leaves or node in nodes or node in found:
            return True
        if node not in steps or node in steps.with_tensors or len(found) == MOST_STEPS:
            return False
        found.add(node)
        return all(is_derived(given, found) for given in steps[node].inputs)

    def is_arithmetic(node: fx.Node) -> bool:
        if node not in steps or node in steps.with_tensors or len(nodes) > 4 * MOST_STEPS:
            return False
        return all(isinstance(steps.examples[given], int | float) for given in steps[node].inputs)

    pending = sorted(cut.members)
    while pending:
        for given in steps[pending.pop()].inputs:
            found: set[fx.Node] = set()
            if is_derived(given, found):
                nodes |= found
            elif is_arithmetic(given):
                nodes.add(given)
                pending.append(given)
    return nodes
