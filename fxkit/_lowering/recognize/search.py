"""Find the regions of a graph that compute what one box computes.

Each cut of each node passes through tests that get dearer:

1. It has the body's traits, such as a reduction.
2. The body gives the node's shape for some order of its tensors.
3. One trial, the *glance*, gives about the same values for some binding. It is now a *candidate*.
4. All the trials agree, and the conditions of the match are worked out.

The outcomes are remembered by the region's structure, so a model's second layer runs nothing. A box
with several results is found from the one that needs the most parameters, and the others are then
looked for nearby.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.infer.metadata import autocasting
from fxkit._compat import shapes
from fxkit._lowering.recognize.conditions import (
    MOST_ELEMENTS,
    Condition,
    Conditions,
    trial_examples,
)
from fxkit._lowering.recognize.examples import TensorSpec, count_elements, describe
from fxkit._lowering.recognize.hazards import waiting_for, why_not_replaceable
from fxkit._lowering.recognize.operators import Traits
from fxkit._lowering.recognize.patterns import MOST_BINDINGS, Binding, Leaf, Pattern, filled_in
from fxkit._lowering.recognize.regions import Cut, Region, cuts_of
from fxkit._lowering.recognize.runs import Run
from fxkit._lowering.recognize.steps import Steps
from fxkit._lowering.recognize.trials import (
    NEAR,
    ORDINARY,
    Comparison,
    Differs,
    Function,
    Trials,
    distance,
    why_body_fails,
)

#: How many nodes apart the results of one region may stand.
_FARTHEST_RESULT = 256
#: How many steps a candidate may grow by, to fill its gaps.
_MOST_GROWTH = 10


class Freedom(enum.Enum):
    """How a graph's inputs may differ from its example."""

    NONE = enum.auto()
    #: As in a compiler's graph with symbolic sizes, which checks ranks and dtypes itself.
    NUMBERS = enum.auto()
    ANY = enum.auto()


@dataclasses.dataclass
class SearchedGraph:
    """One graph, and what the searches for all boxes know of it."""

    steps: Steps
    freedom: Freedom
    #: The nodes of the matches so far.
    claimed: set[fx.Node] = dataclasses.field(default_factory=set)

    def roots(self) -> Iterator[fx.Node]:
        """The steps that can be a region's result."""
        return (node for node in self.steps if isinstance(self.steps.examples[node], TensorSpec))


class Candidate(NamedTuple):
    region: Region
    binding: Binding

    @property
    def gaps(self) -> int:
        """How many signs there are that the region is only a part of the computation.

        ``softmax((q * 0.5) @ k)`` matches without the product, for a scale of 1. A norm matches
        without its weight if the box's is optional. A cast or a view that is undone in the region
        but done outside leaves a dtype or a size that comes from none of its tensors.
        """
        values, region = self.binding.values(), self.region
        made_up = [
            v for v in values if type(v) is float and v in (0, 1) and v not in region.numbers
        ]
        sizes = {size for spec in region.leaf_specs for size in spec.shape}
        strangers = [
            example
            for example in region.examples
            if isinstance(example, torch.dtype) or (type(example) is int and example not in sizes)
        ]
        return len(made_up) + len(strangers) + sum(value is None for value in values)


class Verdict(NamedTuple):
    """What the trials have found out about a match."""

    conditions: list[Condition]
    #: For each result, whether the box lays it out in memory as the region does.
    keeps_layout: list[bool]


class Match(NamedTuple):
    pattern: Pattern
    region: Region
    binding: Binding
    verdict: Verdict


class Search:
    """Looks for one box in any number of graphs.

    Attributes:
        main: The result that the search starts from.
        calls_before: How many calls of the box the graphs had already.
        turned_down: The first candidate that was no match, and the reason.
        nearest: For each kind of region that was glanced at, its best binding and how far off that
            is, or ``None`` for one that is too large to try.
    """

    def __init__(self, pattern: Pattern, trials: Trials, graphs: Sequence[SearchedGraph]) -> None:
        self.pattern, self.trials = pattern, trials
        pattern.learn_from_samples(trials)
        if not pattern.needs:
            self._learn_from(graphs)
        self.main = max(range(len(pattern.needs)), key=lambda i: len(pattern.needs[i]), default=0)
        self.calls_before = 0
        self.turned_down: tuple[Region, str] | None = None
        self.nearest: dict[Hashable, tuple[Candidate, float | None]] = {}
        self._fits: dict[Hashable, bool] = {}
        self._bindings: dict[Hashable, Iterator[Binding]] = {}
        self._glances: dict[Hashable, list[Tensor] | None] = {}
        self._verdicts: dict[Hashable, Verdict | str] = {}

    def _learn_from(self, graphs: Sequence[SearchedGraph]) -> None:
        """For a body that only takes certain sizes, find some among the graphs' tensors."""
        count = len(self.pattern.tensors)
        tried = set()
        for graph in graphs:
            for cut in (cut for root in graph.roots() for cut in cuts_of(graph.steps, root, count)):
                specs = tuple(graph.steps.examples[leaf] for leaf in sorted(cut.leaves))
                if specs in tried or count_elements(specs) > MOST_ELEMENTS:
                    continue
                tried.add(specs)
                orders = itertools.product(dict.fromkeys(specs), repeat=count)
                if any(self.pattern.learn(order, self.trials) for order in orders):
                    return

    def matches_in(self, graph: SearchedGraph) -> list[Match]:
        """The matches that overlap no earlier one, whose nodes are then claimed."""
        calls = {node for node in graph.steps.position if box_of(node) is self.pattern.box}
        self.calls_before += len(calls)
        graph.claimed |= calls
        found = []
        for root in self._promising_roots(graph) if self.pattern.needs else ():
            options = (
                option
                for candidate in self._candidates(graph, root)
                for option in itertools.chain(self._fuller(graph, candidate), [candidate])
            )
            if match := next(filter(None, (self._checked(graph, o) for o in options)), None):
                found.append(match)
                graph.claimed.update(match.region.cut.members, waiting_for(match.region.results))
        return found

    def _promising_roots(self, graph: SearchedGraph) -> Iterator[fx.Node]:
        """The roots above which the body's traits can be found without passing an earlier match."""
        pattern, steps = self.pattern, graph.steps
        above: dict[fx.Node, Traits] = {}
        for node, step in steps.items():
            if not step.behaviour.traits.is_within(pattern.most):
                continue
            sources = (n for n in step.tensor_inputs if n in above and n not in graph.claimed)
            traits = [step.behaviour.traits, *(above[source] for source in sources)]
            above[node] = Traits(*map(max, zip(*traits, strict=True)))
            example = steps.examples[node]
            if not isinstance(example, TensorSpec) or not pattern.least.is_within(above[node]):
                continue
            if pattern.may_give(example, from_floats=True):
                yield node

    def _cuts(self, graph: SearchedGraph, root: fx.Node, result: int) -> Iterator[Cut]:
        pattern = self.pattern
        return cuts_of(graph.steps, root, pattern.most_leaves(result), pattern.most, graph.claimed)

    def _candidates(
        self, graph: SearchedGraph, root: fx.Node, around: frozenset[fx.Node] = frozenset()
    ) -> Iterator[Candidate]:
        """Those whose main result is ``root``. With ``around``, those a little larger than that."""
        for cut in self._cuts(graph, root, self.main):
            if around and len(cut.members) > len(around) + _MOST_GROWTH:
                return
            if around < cut.members and self._may_fit(graph.steps, root, cut):
                for bound in self._bound(Region(graph.steps, cut, [root]), self.main, {}):
                    yield from self._with_other_results(graph, cut, {self.main: root}, bound)

    def _fuller(self, graph: SearchedGraph, candidate: Candidate) -> Iterator[Candidate]:
        """The candidates around this one that have fewer gaps, from the best on."""
        gaps, steps = candidate.gaps, graph.steps
        if not gaps:
            return
        root = candidate.region.results[self.main]
        around = frozenset(_ancestors(steps, root, candidate.region.cut.members))
        roots = [root]
        while len(roots) <= _MOST_GROWTH and len(users := steps.readers(roots[-1])) == 1:
            if users[0] not in steps or not isinstance(steps.examples[users[0]], TensorSpec):
                break
            roots.append(users[0])
        better = []
        for other in (other for root in roots for other in self._candidates(graph, root, around)):
            if not other.gaps:
                yield other
            elif other.gaps < gaps:
                better.append(other)
        yield from sorted(better, key=lambda other: other.gaps)

    def _with_other_results(
        self, graph: SearchedGraph, cut: Cut, results: dict[int, fx.Node], bound: Binding
    ) -> Iterator[Candidate]:
        """Find the results that are still missing. ``bound`` holds nodes, and no ``Leaf``."""
        needs, main = self.pattern.needs, results[self.main]
        missing = [index for index in range(len(needs)) if index not in results]
        if not missing:
            region = Region(graph.steps, cut, [results[index] for index in sorted(results)])
            yield Candidate(region, _with_leaves(bound, region))
            return
        result = max(missing, key=lambda index: len(needs[index] & bound.keys()))
        leaves = [
            v for name, v in bound.items() if name in needs[result] and isinstance(v, fx.Node)
        ]
        is_found = False
        for root in _nearby(graph.steps, main, cut, leaves):
            for part in self._cuts(graph, root, result) if root not in results.values() else ():
                joined = Cut(cut.leaves | part.leaves, cut.members | part.members, cut.traits)
                if part.leaves.issuperset(leaves) and joined.leaves.isdisjoint(joined.members):
                    # The body needs the tensors of the other results too, to run at all.
                    for more in self._bound(Region(graph.steps, joined, [root]), result, bound):
                        is_found, known = True, results | {result: root}
                        yield from self._with_other_results(graph, joined, known, bound | more)
        if not is_found and self.turned_down is None:
            reason = f"nothing near it computes the body's result {result}"
            self.turned_down = Region(graph.steps, cut, [main]), reason

    def _bound(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        """The bindings, to nodes, with which the region passes the glance for one result."""
        given = _with_leaves(given, region)
        key = region.key, result, repr(given)
        # Each binding is glanced at once, and only when those before it have been turned down.
        stored = self._bindings.get(key) or self._passing(region, result, given)
        self._bindings[key], bindings = itertools.tee(stored)
        for binding in bindings:
            yield filled_in(binding, region.inputs)

    def _may_fit(self, steps: Steps, root: fx.Node, cut: Cut) -> bool:
        """Whether the cut has the body's traits, and the body gives the root's shape for it."""
        pattern, shape = self.pattern, steps.examples[root].shape
        if not pattern.least.is_within(cut.traits):
            return False
        specs = sorted((steps.examples[leaf] for leaf in cut.leaves), key=lambda spec: spec.shape)
        if not pattern.may_give(steps.examples[root], any(s.is_differentiable for s in specs)):
            return False
        if int in pattern.constants.values():  # The shape may depend on the region's integers.
            return True
        key = shape, *specs
        if key not in self._fits:
            fitting = self._shaped(self.main, specs, shape, {}, lambda _: [False, True])
            self._fits[key] = next(fitting, None) is not None
        return self._fits[key]

    def _shaped(
        self,
        result: int,
        specs: list[TensorSpec],
        shape: tuple[int, ...],
        given: Binding,
        choices: Callable[[str], list[object]],
    ) -> Iterator[Binding]:
        """The bindings that give a result this shape. No ``float`` is taken to change a shape."""
        pattern = self.pattern
        names = pattern.open_constants(result, given)
        names = [name for name in names if pattern.constants[name] is not float]
        for order in pattern.orders(result, len(specs), given):
            for values in itertools.product(*map(choices, names)):
                binding = order | dict(zip(names, values, strict=True))
                if whole := pattern.completed(binding, specs, result, shape):
                    yield whole

    def _passing(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        """The bindings with which one result of the body looks like that of the region."""
        pattern, shape = self.pattern, region.result_specs[0].shape

        def choices(name: str) -> list[object]:
            return pattern.choices(name, region)

        shaped = list(self._shaped(result, region.leaf_specs, shape, given, choices))
        if not shaped:
            return
        examples = trial_examples(region)
        if count_elements(examples) > MOST_ELEMENTS:
            self.nearest.setdefault(region.key, (Candidate(region, shaped[0]), None))
            return
        expected = self.trials.glance(region, examples)
        if expected is None:
            return

        names = [n for n in pattern.open_constants(result, given) if pattern.constants[n] is float]
        pairs = ((v, b) for v in _likeliest_first(list(map(choices, names))) for b in shaped)
        specs, least = tuple(examples[: len(region.leaf_specs)]), 2.0
        for values, binding in itertools.islice(pairs, MOST_BINDINGS):
            binding = binding | dict(zip(names, values, strict=True))
            if not (actual := self._glance(binding, specs)):
                continue
            found = distance(expected[0], actual[result])
            if found < least + NEAR and not self._uses_each_tensor(binding, specs, result):
                continue
            if found < least and result == self.main:
                self.nearest[region.key], least = (Candidate(region, binding), found), found
            if found < NEAR:
                yield {name: v for name, v in binding.items() if name in pattern.needs[result]}

    def glance_at(self, region: Region) -> None:
        """Enter a region in ``nearest``, whatever its traits, if the body gives its shape."""
        next(self._passing(region, self.main, {}), None)

    def _glance(self, binding: Binding, specs: tuple[TensorSpec, ...]) -> list[Tensor] | None:
        key = specs, repr(binding)
        if key not in self._glances:
            found = self.trials.glance(self.pattern.bound(binding), specs)
            self._glances[key] = found if found and len(found) == len(self.pattern.needs) else None
        return self._glances[key]

    def _uses_each_tensor(
        self, binding: Binding, specs: tuple[TensorSpec, ...], result: int
    ) -> bool:
        """Whether each parameter that shares a leaf with another matters to the result.

        ``attention(s, s, v, mask=s, scale=0)`` equals ``softmax(s) @ v``, but is not what is meant.
        """
        needed = [(n, v) for n, v in binding.items() if n in self.pattern.needs[result]]
        counts = collections.Counter(value for _, value in needed if isinstance(value, Leaf))
        usual = self._glance(binding, specs)
        for name, leaf in needed:
            if counts[leaf] > 1:
                other = self._glance(
                    binding | {name: Leaf(len(specs))}, (*specs, specs[leaf.index])
                )
                if usual and other and distance(usual[result], other[result]) < NEAR:
                    return False
        return True

    def _checked(self, graph: SearchedGraph, candidate: Candidate) -> Match | None:
        region, binding = candidate
        key = region.key, repr(binding), graph.freedom
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._verdict(candidate, graph.freedom)
            except Differs as reason:
                self._verdicts[key] = str(reason)
        verdict = self._verdicts[key]
        if isinstance(verdict, Verdict):
            verdict = why_not_replaceable(graph.steps, region, graph.claimed) or verdict
        if isinstance(verdict, Verdict):
            return Match(self.pattern, region, binding, verdict)
        self.turned_down = self.turned_down or (region, verdict)
        return None

    def _verdict(self, candidate: Candidate, freedom: Freedom) -> Verdict:
        """Raises ``Differs`` if the candidate is no match."""
        region, box = candidate.region, self.pattern.bound(candidate.binding)
        comparison, examples = Comparison(self.trials, region, box), trial_examples(region)
        comparison.check_all(examples)
        if region.autocast:
            _check_dtypes_under_autocast(region, box)

        inputs = self.trials.inputs(examples, ORDINARY)
        ours, theirs = (Run(side, inputs, stands_for=torch.float32) for side in (region, box))
        keeps_layout = [
            describe(second).order in (spec.order, describe(first).order)
            for spec, first, second in zip(
                region.result_specs, ours.result, theirs.result, strict=True
            )
        ]
        probes = Conditions(comparison, examples)
        found = probes.on_sizes(self.pattern.limits, only_shrunk=freedom is Freedom.NONE)
        if freedom is not Freedom.NONE:
            found += probes.on_other_values()
        if freedom is Freedom.ANY:
            ranks = probes.on_ranks() if all(keeps_layout) else probes.fixed_ranks()
            found = [*ranks, *probes.on_dtypes(), *found]
        return Verdict(found, keeps_layout)


def _check_dtypes_under_autocast(region: Region, box: Function) -> None:
    """Each type of device has its own rules, and the trials have only seen those of theirs."""
    with shapes.Sandbox().entered(), autocasting(region.autocast):
        try:
            results = box(*(spec.empty(spec.device) for spec in region.leaf_specs))
        except Exception as error:
            raise Differs(f"under autocast, {why_body_fails(error)}") from None
    for spec, result in zip(region.result_specs, results, strict=True):
        if spec.dtype != result.dtype:
            raise Differs(f"under autocast it gives {spec.dtype}, and the body {result.dtype}")


def _with_leaves(bound: Binding, region: Region) -> Binding:
    return {
        name: Leaf(region.inputs.index(value)) if isinstance(value, fx.Node) else value
        for name, value in bound.items()
    }


def _likeliest_first(choices: list[list[object]]) -> Iterator[tuple[object, ...]]:
    """Each combination, but those of the first few of each list before any of a later one."""
    for last in range(max(map(len, choices), default=1)):
        for ranks in itertools.product(*(range(min(len(c), last + 1)) for c in choices)):
            if max(ranks, default=0) == last:
                yield tuple(values[rank] for values, rank in zip(choices, ranks, strict=True))


def _ancestors(steps: Steps, root: fx.Node, members: frozenset[fx.Node]) -> set[fx.Node]:
    """The members that ``root`` is computed from, and itself."""
    found, pending = {root}, [root]
    while pending:
        inputs = members.intersection(steps[pending.pop()].tensor_inputs) - found
        pending += inputs
        found |= inputs
    return found


def _nearby(steps: Steps, main: fx.Node, cut: Cut, leaves: list[fx.Node]) -> list[fx.Node]:
    """The steps that may be another result of a cut, which is computed from ``leaves`` too.

    The cut's own members come first, and then those nearest to its result ``main``.
    """

    def how_far(node: fx.Node) -> int:
        return abs(steps.position[node] - steps.position[main])

    found: set[fx.Node] = set()
    pending = [max(leaves)] if leaves else []
    while pending:
        users = (user for user in pending.pop().users if user in steps and user not in found)
        near = [user for user in users if how_far(user) <= _FARTHEST_RESULT]
        pending += near
        found.update(near)
    roots = (node for node in found if isinstance(steps.examples[node], TensorSpec))
    return sorted(roots, key=lambda node: (node not in cut.members, how_far(node), node < main))
