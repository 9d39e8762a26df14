"""List the regions that a few tensors determine, as logic synthesis lists the cuts of a circuit.

A *cut* of a node is a set of tensors, its *leaves*, from which steps alone compute the node. For::

    a = x.sigmoid(); b = x * a; c = b * y

the cuts of ``c`` are ``{b, y}``, ``{x, a, y}`` and ``{x, y}``. Each comes from the one before it,
by taking in the step that computes one leaf. Only so many are tried for a node, so the work grows
with the size of the graph and no faster.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxkit._graph.outline import USERS, reachable
from fxkit._recognize.examples import TensorSpec
from fxkit._recognize.operators import UNLIMITED, Traits
from fxkit._recognize.steps import Behaviour, Steps, is_functional, only_reads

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


# Find what the rest of a graph could notice of a replacement, although the values are equal.
#
# A region's steps are spread among other nodes, and the box runs all at once, where the last result
# stood. Nothing in between may write to what the region has read, draw random numbers out of turn,
# or count on a tensor inside the region.


def why_not_replaceable(steps: Steps, region: Region, claimed: Container[fx.Node]) -> str:
    """The reason, which calls the region "it", or ``""``."""
    if len({steps[node].segment for node in region.cut.members}) > 1:
        return "a call that may switch a mode stands between its results"
    return (
        _why_inside_is_needed(steps, region)
        or _why_circular(steps, region)
        or _why_written_meanwhile(steps, region)
        or _why_draws_differ(steps, region)
        or _why_cannot_wait(steps, region, claimed)
    )


def waiting_for(results: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes before the last result that depend on an earlier one, in order.

    They must move behind the box. The region's own steps may be among them.
    """
    users, last = (user for result in results for user in result.users), max(results)
    return sorted(reachable(users, USERS, lambda node: node < last))


def _why_inside_is_needed(steps: Steps, region: Region) -> str:
    """A step that other nodes use stays in the graph, but the results no longer come from it."""
    members = region.cut.members
    for member in region.nodes:
        if member in members and member not in region.results:
            for user in member.users:
                if _is_unknown(steps, user):
                    return f"the node {user.name} is given a tensor inside it, and may set a hook"
    for writer in members.intersection(map(steps.writers.get, region.cut.leaves)):
        if writer not in region.results and not members.issuperset(steps.readers(writer)):
            return "it writes to one of its tensors, and other nodes use what it has written"
    for result in region.results:
        source = result
        while source in members and steps[source].behaviour.is_view:
            source = steps[source].tensor_inputs[0]
            if source in members and not members.issuperset(steps.readers(source)):
                return "its result is a view of a tensor that other nodes use"
    return ""


def _why_circular(steps: Steps, region: Region) -> str:
    """The region would have to run before the box that replaces it."""
    members, leaves = region.cut.members, region.cut.leaves
    last = max(leaves)
    later = reachable(members, steps.readers, lambda node: node in members or node <= last)
    return "" if later.isdisjoint(leaves) else "one of its tensors is computed from one inside it"


def _why_written_meanwhile(steps: Steps, region: Region) -> str:
    members = region.cut.members
    between = _between(steps, steps.opaque, min(members), max(members))
    are_layers = steps.layers_own_their_results and all(n.op == "call_module" for n in between)
    for opaque in between[-1:]:
        earlier = [member for member in members if member < opaque]
        read = [given for member in earlier for given in steps[member].tensor_inputs]
        if _can_be_reached(steps, [*earlier, *read], are_layers):
            return f"the node {opaque.name} stands in its middle, and may write to its tensors"
    return ""


def _can_be_reached(steps: Steps, tensors: list[fx.Node], by_layers: bool) -> bool:
    """Whether code that is no step has made one of these tensors or been given it, or a view.

    ``by_layers`` asks about layers alone, which cannot reach what another layer has returned.
    """

    def is_alias(node: fx.Node) -> bool:
        behaviour = steps[node].behaviour if node in steps else None
        return behaviour is not None and (behaviour.is_view or behaviour.written is not None)

    def aliases_of(node: fx.Node) -> list[fx.Node]:
        bases = steps[node].tensor_inputs if is_alias(node) else ()
        return [*filter(is_alias, steps.readers(node)), *bases]

    return any(
        (node not in steps and not (by_layers and node.op == "call_module"))
        or any(user not in steps and user.op != "output" for user in steps.readers(node))
        for node in reachable(tensors, aliases_of)
    )


def _why_draws_differ(steps: Steps, region: Region) -> str:
    own = [node for node in region.nodes if steps[node].behaviour.draws]
    if not own:
        return ""
    if _between(steps, steps.drawing, own[0], max(region.results)) != own:
        return "other random numbers may be drawn in its middle"
    # A step that other nodes use stays in the graph, where it would draw a second time.
    inside = set(region.nodes)
    later = [node for node in region.nodes if node >= own[0] and node not in region.results]
    if any(not inside.issuperset(node.users) for node in later):
        return "other nodes use its random numbers"
    return ""


def _why_cannot_wait(steps: Steps, region: Region, claimed: Container[fx.Node]) -> str:
    waiting = [node for node in waiting_for(region.results) if node not in region.nodes]
    if not waiting:
        return ""
    if not set(waiting).isdisjoint(region.inputs):
        return "one of its inputs is computed from one of its results"
    if _between(steps, steps.opaque, waiting[0], max(region.results)):
        return "a call that may write stands between its results"
    for node in waiting:
        can_move = not steps[node].behaviour.draws if node in steps else only_reads(node)
        if node in claimed or not can_move:
            return f"the node {node.name} needs one of its results before the others are there"
    return ""


def _is_unknown(steps: Steps, node: fx.Node) -> bool:
    """Whether the node may do anything to a tensor that it is given, or hand it on."""
    if node in steps or node.op == "output" or is_functional(node):
        return False
    return node in steps.with_tensors or not only_reads(node)


def _between(steps: Steps, nodes: list[fx.Node], first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """Those of some nodes, which are in order, from ``first`` to ``last``."""
    place = steps.position.__getitem__
    start = bisect.bisect_left(nodes, place(first), key=place)
    return nodes[start : bisect.bisect_right(nodes, place(last), key=place)]
