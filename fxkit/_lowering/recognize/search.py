"""Find the regions of a graph that compute what one box computes.

Each cut of each node passes through tests that get dearer: the operators that it must have, the
shape that the body gives for its tensors, one trial for each binding, and then all the trials. All
but the first are remembered by the region's structure, so a model's second layer runs nothing.

A box with several results is found from the one that needs the most parameters. The others are
then looked for among the cuts that share a tensor with it.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import fx

from fxkit._boxes.marks import box_of
from fxkit._lowering.recognize.conditions import Condition, Conditions, trial_examples
from fxkit._lowering.recognize.cuts import Cut, Region
from fxkit._lowering.recognize.examples import TensorSpec, count_elements, describe
from fxkit._lowering.recognize.operators import TRANSCENDENTAL
from fxkit._lowering.recognize.patterns import Binding, Leaf, Pattern, filled_in
from fxkit._lowering.recognize.steps import Steps
from fxkit._lowering.recognize.trials import Trials, looks_equal
from fxkit._objects.python_state import PythonState

#: A region whose inputs cannot be shrunk below this many elements is not tried.
MOST_ELEMENTS = 2**24
#: How many choices of constants are tried for one order of a region's tensors.
_MOST_CHOICES = 2000


class Verdict(NamedTuple):
    """The outcome of all the trials of one binding."""

    #: How the region differs from the box. Empty for a match.
    reason: str
    conditions: list[Condition]
    #: For each result, whether the box lays it out in memory as the region does.
    keeps_layout: list[bool]


@dataclasses.dataclass
class Match:
    pattern: Pattern
    region: Region
    binding: Binding
    verdict: Verdict


@dataclasses.dataclass
class SearchedGraph:
    """One graph, and what the searches for all boxes know of it."""

    steps: Steps
    cuts: dict[fx.Node, list[Cut]]
    #: Its inputs may have other sizes or dtypes than the example's.
    is_dynamic: bool
    #: The nodes of the matches so far.
    claimed: set[fx.Node] = dataclasses.field(default_factory=set)


class Search:
    """Looks for one box in any number of graphs."""

    def __init__(self, pattern: Pattern, trials: Trials) -> None:
        self.pattern, self.trials = pattern, trials
        #: The result that the search starts from.
        self.main = max(range(len(pattern.needs)), key=lambda index: len(pattern.needs[index]))
        #: How many calls of the box the graphs had already.
        self.calls_before = 0
        #: The regions that have passed the first trial and were then turned down, and why.
        self.near_misses: list[tuple[Region, str]] = []
        self._integers = _integers_in_code(pattern)
        self._fits: dict[Hashable, bool] = {}
        self._bindings: dict[Hashable, list[Binding]] = {}
        #: The body's results in the first trial, by binding, for the latest kinds of input.
        self._glances: Callable[[Hashable], dict[str, Any]] = functools.lru_cache(32)(lambda _: {})
        self._verdicts: dict[Hashable, Verdict] = {}

    def matches_in(self, graph: SearchedGraph) -> list[Match]:
        """The matches that overlap no earlier one, whose nodes are then claimed."""
        calls = {node for node in graph.steps.position if box_of(node) is self.pattern.box}
        self.calls_before += len(calls)
        graph.claimed |= calls
        with_leaf: dict[fx.Node, list[tuple[fx.Node, Cut]]] = collections.defaultdict(list)
        for node, cuts in graph.cuts.items() if len(self.pattern.needs) > 1 else ():
            for cut in cuts:
                for leaf in cut.leaves:
                    with_leaf[leaf].append((node, cut))
        curved = {n for n, s in graph.steps.items() if TRANSCENDENTAL & s.behaviour.names.keys()}
        needs_curve = self.pattern.is_transcendental and len(self.pattern.needs) == 1

        found = []
        for node, cuts in graph.cuts.items():
            usable = (cut for cut in cuts if not (needs_curve and curved.isdisjoint(cut.members)))
            matches = (m for cut in usable for m in self._matches(graph, node, cut, with_leaf))
            if match := _preferred(matches):
                found.append(match)
                graph.claimed |= match.region.cut.members
        return found

    def _matches(
        self,
        graph: SearchedGraph,
        node: fx.Node,
        cut: Cut,
        with_leaf: dict[fx.Node, list[tuple[fx.Node, Cut]]],
    ) -> Iterator[Match]:
        def extended(whole: Cut, results: dict[int, fx.Node], bound: Binding) -> Iterator[Match]:
            """Find the results that are still missing. ``bound`` holds nodes, and no ``Leaf``."""
            missing = [i for i in range(len(self.pattern.needs)) if i not in results]
            if not missing:
                ordered = [results[index] for index in sorted(results)]
                yield from self._checked(graph, Region(graph.steps, whole, ordered), bound)
                return
            result = max(missing, key=lambda i: len(self.pattern.needs[i] & bound.keys()))
            given = {name: v for name, v in bound.items() if name in self.pattern.needs[result]}
            leaves = [value for value in given.values() if isinstance(value, fx.Node)]
            is_found = False
            for other, part in with_leaf[leaves[0]] if leaves else ():
                joined = Cut(whole.leaves | part.leaves, whole.members | part.members)
                if other in results.values() or not joined.leaves.isdisjoint(joined.members):
                    continue
                if part.leaves.issuperset(leaves):
                    for more in self._bound(graph, other, part, result, given):
                        is_found = True
                        yield from extended(joined, results | {result: other}, bound | more)
            if not is_found and not self.near_misses:
                reason = f"nothing beside it computes the body's result {result}"
                self.near_misses.append((Region(graph.steps, cut, [node]), reason))

        for bound in self._bound(graph, node, cut, self.main, {}):
            yield from extended(cut, {self.main: node}, bound)

    def _bound(
        self, graph: SearchedGraph, node: fx.Node, cut: Cut, result: int, given: Binding
    ) -> list[Binding]:
        """The bindings, to nodes, with which the cut passes the first trial for one result."""
        if not self.may_fit(graph, node, cut, result):
            return []
        region = Region(graph.steps, cut, [node])
        given = _with_leaves(given, region)
        key = region.key, result, repr(given)
        if key not in self._bindings:
            self._bindings[key] = list(self._passing(region, result, given))
        return [filled_in(binding, region.inputs) for binding in self._bindings[key]]

    def may_fit(self, graph: SearchedGraph, node: fx.Node, cut: Cut, result: int) -> bool:
        """Whether the cut is free, and the body gives the node's shape for some order of it."""
        pattern, wanted = self.pattern, graph.steps.examples[node]
        if len(cut.leaves) not in pattern.leaf_counts(result) or not isinstance(wanted, TensorSpec):
            return False
        if not graph.claimed.isdisjoint(cut.members):
            return False
        if int in pattern.constants.values():  # The shape may depend on the region's integers.
            return True
        specs = sorted((graph.steps.examples[leaf] for leaf in cut.leaves), key=hash)
        key = result, wanted, *specs
        if key not in self._fits:
            bindings = self._shaped(result, specs, list(range(len(specs))), {}, [], wanted)
            self._fits[key] = next(bindings, None) is not None
        return self._fits[key]

    def _shaped(
        self,
        result: int,
        examples: list[Any],
        leaves: list[int],
        given: Binding,
        numbers: list[Any],
        wanted: TensorSpec,
    ) -> Iterator[Binding]:
        """The bindings that give the wanted shape. No ``float`` is taken to change a shape."""
        pattern = self.pattern
        open_names = self._open_constants(result, given)
        names = [name for name in open_names if pattern.constants[name] is not float]
        for order in pattern.orders(result, leaves, given):
            for values in itertools.product(*(pattern.choices(name, numbers) for name in names)):
                binding = order | dict(zip(names, values, strict=True))
                if whole := pattern.completed(binding, examples, result, wanted):
                    yield whole

    def _open_constants(self, result: int, given: Binding) -> list[str]:
        needs = self.pattern.needs[result]
        return [name for name in self.pattern.constants if name in needs and name not in given]

    def candidates(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        """Each binding of all parameters that gives the shape of the region's one result."""
        pattern, wanted = self.pattern, region.result_specs[0]
        names = [n for n in self._open_constants(result, given) if pattern.constants[n] is float]
        choices = [pattern.choices(name, region.numbers) for name in names]
        for binding in self._shaped(
            result, region.examples, region.leaves, given, region.numbers, wanted
        ):
            for values in itertools.islice(itertools.product(*choices), _MOST_CHOICES):
                yield binding | dict(zip(names, values, strict=True))

    def _passing(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        candidates = list(self.candidates(region, result, given))
        if not candidates:
            return
        examples = trial_examples(region)
        if count_elements(examples) > MOST_ELEMENTS:
            return
        expected = self.trials.glance(region, examples)
        if expected is None:
            return
        glances = self._glances(tuple(examples))
        for binding in candidates:
            if (key := repr(binding)) not in glances:
                glances[key] = self.trials.glance(self.pattern.bound(binding), examples)
            if (actual := glances[key]) and looks_equal(expected[0], actual[result]):
                yield {name: v for name, v in binding.items() if name in self.pattern.needs[result]}

    def _checked(self, graph: SearchedGraph, region: Region, bound: Binding) -> Iterator[Match]:
        binding = _with_leaves(bound, region)
        key = region.key, repr(binding), graph.is_dynamic
        if key not in self._verdicts:
            self._verdicts[key] = self._verdict(region, binding, graph.is_dynamic)
        verdict = self._verdicts[key]
        if reason := verdict.reason or _why_not_replaceable(graph.steps, region):
            self.near_misses.append((region, reason))
        else:
            yield Match(self.pattern, region, binding, verdict)

    def _verdict(self, region: Region, binding: Binding, is_dynamic: bool) -> Verdict:
        box, examples = self.pattern.bound(binding), trial_examples(region)
        if reason := self.trials.why_different(region, box, examples):
            return Verdict(reason, [], [])
        ours, theirs = (self.trials.glance(side, examples) or () for side in (region, box))
        keeps_layout = [
            describe(second).order in (spec.order, describe(first).order)
            for spec, first, second in zip(region.result_specs, ours, theirs, strict=True)
        ]
        if not is_dynamic and examples == region.examples:
            return Verdict("", [], keeps_layout)

        probes = Conditions(self.trials, region, box, examples)
        integers = [n for n in region.constants if type(n) is int] + self._integers
        conditions = probes.on_sizes(integers)
        if conditions is None:
            return Verdict("it is too large to try, and what it computes depends on a size", [], [])
        conditions += probes.on_other_values()
        if is_dynamic:
            ranks = probes.on_ranks() if all(keeps_layout) else probes.fixed_ranks()
            conditions = [*ranks, *probes.on_dtypes(), *conditions]
        return Verdict("", conditions, keeps_layout)


def _with_leaves(bound: Binding, region: Region) -> Binding:
    return {
        name: Leaf(region.inputs.index(value)) if isinstance(value, fx.Node) else value
        for name, value in bound.items()
    }


def _preferred(matches: Iterator[Match]) -> Match | None:
    """The first, and so smallest, match, unless a later one has a constant that it only made up.

    In ``softmax((q * 0.5) @ k)`` the smallest region would leave the product outside, with a scale
    of 1. A larger region that is tried after it holds the real scale.
    """
    first = None
    for match in matches:
        floats = [value for value in match.binding.values() if type(value) is float]
        if all(value != 1.0 or value in match.region.constants for value in floats):
            return match
        first = first or match
    return first


def _why_not_replaceable(steps: Steps, region: Region) -> str:
    """What the rest of the graph could see of the change, although the values are equal."""
    members, results = region.cut.members, region.results
    if len({steps[node].segment for node in members}) > 1:
        return "a call that may write or switch a mode stands between its results"
    for result in results:
        source = result
        while source in members and steps[source].behaviour.is_view:
            source = steps[source].inputs[0]
            if source in members and not members.issuperset(steps.readers(source)):
                return "its result is a view of a tensor that other nodes use"

    place = steps.position.__getitem__
    own_draws = [node for node in region.nodes if steps[node].behaviour.draws]
    first, last = min(map(place, [*own_draws, *results])), max(map(place, results))
    start, stop = (bisect.bisect(steps.drawing, end, key=place) for end in (first - 1, last))
    if steps.drawing[start:stop] != own_draws:
        return "other random numbers are drawn in the middle of it"
    # A step that other nodes use stays in the graph, where it would draw a second time.
    later = [node for node in region.nodes if own_draws and place(node) >= place(own_draws[0])]
    inside = set(region.nodes)
    if any(node not in results and not inside.issuperset(node.users) for node in later):
        return "other nodes use its random numbers"

    # The call stands where the last result stood, so no input can wait for an earlier one.
    pending, waiting = list(results), set()
    while pending:
        users = {user for user in pending.pop().users if steps.position.get(user, last) < last}
        pending += users - waiting
        waiting |= users
    if not waiting.isdisjoint(region.inputs):
        return "one of its inputs is computed from one of its results"
    return ""


def _integers_in_code(pattern: Pattern) -> list[int]:
    """The integers that the body and the functions that it calls spell out."""
    found = []
    pending: list[Any] = [
        getattr(f, "__code__", None) for f in PythonState(pattern.box.body).functions
    ]
    while pending:
        item = pending.pop()
        if isinstance(item, types.CodeType):
            pending += item.co_consts
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, slice):
            pending += item.start, item.stop
        elif type(item) is int:
            found.append(item)
    return found
