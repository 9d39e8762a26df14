"""List the regions that a few tensors determine, as logic synthesis lists the cuts of a circuit.

A *cut* of a node is a set of tensors, its *leaves*, from which steps alone compute the node. For::

    a = x.sigmoid(); b = x * a; c = b * y

the cuts of ``c`` are ``{b, y}``, ``{x, a, y}`` and ``{x, y}``. Those of a node come from those of
its inputs, and only so many are kept, so the work grows with the size of the graph and no faster.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxkit._lowering.recognize.examples import TensorSpec
from fxkit._lowering.recognize.steps import Behaviour, Steps

#: The most steps on tensors that a region has.
MOST_STEPS = 64
#: How many cuts of a node are kept. They are those with the fewest steps.
_MOST_CUTS = 300


class Cut(NamedTuple):
    leaves: frozenset[fx.Node]
    #: The steps between the leaves and the node, which is one of them.
    members: frozenset[fx.Node]


def find_cuts(steps: Steps, most_leaves: int) -> dict[fx.Node, list[Cut]]:
    """The cuts of each step that computes tensors, from the fewest steps to the most."""
    cuts: dict[fx.Node, list[Cut]] = {}
    for node, step in steps.items():
        if not steps.holds_tensors(node):
            continue
        found = [Cut(frozenset(), frozenset([node]))]
        for index, given in enumerate(step.inputs):
            if not steps.holds_tensors(given):
                continue
            choices = []
            if isinstance(steps.examples[given], TensorSpec) and index != step.behaviour.written:
                choices.append(Cut(frozenset([given]), frozenset()))
            if given in cuts and steps[given].segment == step.segment:
                choices += cuts[given]
            found = _joined(found, choices, most_leaves)
        cuts[node] = found
    return cuts


def _joined(firsts: list[Cut], seconds: list[Cut], most_leaves: int) -> list[Cut]:
    found: dict[frozenset[fx.Node], Cut] = {}
    for first in firsts:
        for second in seconds:
            leaves = first.leaves | second.leaves
            if len(leaves) <= most_leaves and leaves not in found:
                members = first.members | second.members
                if len(members) <= MOST_STEPS and members.isdisjoint(leaves):
                    found[leaves] = Cut(leaves, members)
    return sorted(found.values(), key=lambda cut: len(cut.members))[:_MOST_CUTS]


class Region:
    """Some steps as a function of their inputs.

    Attributes:
        nodes: The steps in order, with those that compute sizes from the region's own tensors.
        inputs: The leaves and the numbers that come from outside, in the order of first use.
        results: The nodes whose values the function returns.
        key: Equal for regions that compute the same from the same examples, as in equal layers.
    """

    def __init__(self, steps: Steps, cut: Cut, results: Sequence[fx.Node]) -> None:
        self.cut, self.results = cut, list(results)
        self.nodes = sorted(_with_size_steps(steps, cut), key=steps.position.__getitem__)
        inside = set(self.nodes)
        used = (given for node in self.nodes for given in steps[node].inputs)
        self.inputs = list(dict.fromkeys(given for given in used if given not in inside))
        self.examples = [steps.examples[node] for node in self.inputs]
        self.result_specs: list[TensorSpec] = [steps.examples[node] for node in results]
        self.behaviours: list[Behaviour] = [steps[node].behaviour for node in self.nodes]
        place = {node: index for index, node in enumerate((*self.inputs, *self.nodes))}
        self._sources = [tuple(place[n] for n in steps[node].inputs) for node in self.nodes]
        self._returned = tuple(place[node] for node in results)
        self.key: Hashable = (*map(id, self.behaviours), *self._sources, self._returned)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)
        for behaviour, sources in zip(self.behaviours, self._sources, strict=True):
            values.append(behaviour.function(*(values[index] for index in sources)))
        return tuple(values[index] for index in self._returned)

    @functools.cached_property
    def leaves(self) -> list[int]:
        """The positions of the tensors among the inputs."""
        return [index for index, node in enumerate(self.inputs) if node in self.cut.leaves]

    @functools.cached_property
    def constants(self) -> list[Any]:
        return [number for behaviour in self.behaviours for number in behaviour.constants]

    @functools.cached_property
    def numbers(self) -> list[Any]:
        return [number for behaviour in self.behaviours for number in behaviour.numbers]

    @functools.cached_property
    def names(self) -> collections.Counter[str]:
        return count_names(self.behaviours)

    @property
    def draws(self) -> bool:
        return any(behaviour.draws for behaviour in self.behaviours)


def count_names(behaviours: Iterable[Behaviour]) -> collections.Counter[str]:
    """How often the steps call each ATen operator."""
    return collections.Counter(name for b in behaviours for name in b.names.elements())


def _with_size_steps(steps: Steps, cut: Cut) -> set[fx.Node]:
    """The members, and steps such as ``x.shape[-1] // 2`` that need only the region's tensors."""
    nodes = set(cut.members)

    def is_derived(node: fx.Node, found: set[fx.Node]) -> bool:
        if node in cut.leaves or node in nodes or node in found:
            return True
        if node not in steps or steps.holds_tensors(node):
            return False
        found.add(node)
        return all(is_derived(given, found) for given in steps[node].inputs)

    for member in cut.members:
        for given in steps[member].inputs:
            if is_derived(given, found := set()):
                nodes |= found
    return nodes
