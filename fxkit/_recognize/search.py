"""Find the regions of a graph that compute what one box computes.

Each cut of each node passes through tests that get dearer:

1. It has the body's traits, such as a reduction.
2. The body gives the node's shape for some order of its tensors.
3. One trial, the *glance*, gives about the same values for some binding. It is now a *candidate*.
4. All the trials agree, and the conditions of the match are worked out.

Equal regions share these outcomes. A box with several results is found from the one that needs the
most parameters, and the others are then looked for nearby.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from fxkit._boxes.targets import box_of
from fxkit._errors import FxkitError, last_line
from fxkit._graph.outline import INPUTS, USERS, reachable
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import fetch_target
from fxkit._recognize.bindings import Binder, Nearest, NodeLeaf, with_leaves
from fxkit._recognize.conditions import Freedom, Verdict, trial_examples, verdict_on
from fxkit._recognize.examples import TRIAL_DEVICE, TensorSpec, is_large, specs_in
from fxkit._recognize.operators import UNLIMITED, Traits, notable
from fxkit._recognize.patterns import MOST_BINDINGS, Binding, Pattern
from fxkit._recognize.regions import Cut, Region, cuts_of, waiting_for, why_not_replaceable
from fxkit._recognize.steps import Steps
from fxkit._recognize.trials import Comparison, Differs, Trials, why_body_fails

#: How many nodes apart the results of one region may stand.
_FARTHEST_RESULT = 256
#: How many steps a candidate may grow by, to fill its gaps.
_MOST_GROWTH = 10

#: The tensors on which a body is first tried: floats of some ranks, a mask, and labels.
_SAMPLES = [
    TensorSpec(shape, dtype, TRIAL_DEVICE, tuple(range(len(shape))))
    for dtype, *shapes in (
        (torch.float32, (4, 4), (4,), (4, 4, 4, 4), (4, 4, 4)),
        (torch.bool, (4, 4)),
        (torch.long, (4,), (16,), (4, 4)),
    )
    for shape in shapes
]


@dataclasses.dataclass
class SearchedGraph:
    """One graph, and what the searches for all boxes know of it."""

    steps: Steps
    freedom: Freedom
    #: The nodes of the matches so far.
    claimed: set[fx.Node] = dataclasses.field(default_factory=set)


class Candidate(NamedTuple):
    region: Region
    binding: Binding

    def gaps(self, steps: Steps) -> int:
        """How many signs there are that the region is only a part of the computation.

        ``softmax((q * 0.5) @ k)`` matches without the product, for a scale of 1. A norm matches
        without its weight if the box's is optional. A cast or a view that is undone in the region
        but done outside leaves a dtype or a size that comes from none of its tensors. Grouped
        attention also matches after its keys have been repeated. And an adapter adds a node.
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
        adapted = [value for value in values if value is None or getattr(value, "adapter", None)]
        repeated = list(filter(steps.is_repeated, region.cut.leaves))
        return len(made_up) + len(strangers) + len(adapted) + len(repeated)


class Match(NamedTuple):
    pattern: Pattern
    region: Region
    binding: Binding
    verdict: Verdict


class Search:
    """Looks for one box in any number of graphs.

    Attributes:
        calls: How many calls of the box the graphs have, with those that matches will become.
        turned_down: The candidates that were no match, by their first result, with the reason.
    """

    def __init__(
        self,
        pattern: Pattern,
        trials: Trials,
        graphs: Sequence[SearchedGraph],
        verdicts: dict[Hashable, Verdict | str],
        is_wanted: Callable[[Steps, Region], bool],
    ) -> None:
        self.pattern, self.trials, self._is_wanted = pattern, trials, is_wanted
        if not pattern.needs and not pattern.learn_from(_SAMPLES, trials):
            # The body takes only certain sizes, so look for some among the graphs' tensors.
            specs = specs_in(e for graph in graphs for e in graph.steps.examples.values())
            pattern.learn_from([s for s in dict.fromkeys(specs) if not is_large([s])], trials)
        self.binder = Binder(pattern, trials)
        self.calls = 0
        self.turned_down: dict[fx.Node, tuple[Region, str]] = {}
        self._verdicts = verdicts

    def matches_in(self, graph: SearchedGraph) -> list[Match]:
        """The matches that overlap no earlier one, whose nodes are then claimed."""
        calls = {node for node in graph.steps.position if box_of(node) is self.pattern.box}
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
        self.calls += len(calls) + len(found)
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
        return cuts_of(
            graph.steps,
            root,
            pattern.most_leaves(result),
            pattern.most,
            graph.claimed,
            pattern.most_steps,
        )

    def _candidates(
        self, graph: SearchedGraph, root: fx.Node, around: frozenset[fx.Node] = frozenset()
    ) -> Iterator[Candidate]:
        """Those whose main result is ``root``. With ``around``, those a little larger than that."""
        steps, main = graph.steps, self.pattern.main
        for cut in self._cuts(graph, root, main):
            if around and len(cut.members) > len(around) + _MOST_GROWTH:
                return
            if not (around < cut.members and self.pattern.least.is_within(cut.traits)):
                continue
            leaves = [steps.examples[leaf] for leaf in cut.leaves]
            if self.binder.may_fit(
                leaves, steps.examples[root], list(filter(steps.is_permuted, cut.leaves))
            ):
                for bound in self.binder.bindings(Region(steps, cut, [root]), main, {}):
                    yield from self._with_other_results(graph, cut, {main: root}, bound)

    def _fuller(self, graph: SearchedGraph, candidate: Candidate) -> Iterator[Candidate]:
        """The candidates around this one that have fewer gaps, from the best on."""
        gaps, steps = candidate.gaps(graph.steps), graph.steps
        if not gaps:
            return
        root = candidate.region.results[self.pattern.main]
        around = frozenset(reachable([root], INPUTS, candidate.region.cut.members.__contains__))
        roots = [root]
        while len(roots) <= _MOST_GROWTH and len(users := steps.readers(roots[-1])) == 1:
            if users[0] not in steps or not isinstance(steps.examples[users[0]], TensorSpec):
                break
            roots.append(users[0])
        better = []
        for other in (other for root in roots for other in self._candidates(graph, root, around)):
            if not other.gaps(steps):
                yield other
            elif other.gaps(steps) < gaps:
                better.append(other)
        yield from sorted(better, key=lambda other: other.gaps(steps))

    def _with_other_results(
        self, graph: SearchedGraph, cut: Cut, results: dict[int, fx.Node], bound: Binding
    ) -> Iterator[Candidate]:
        """Find the missing results. ``bound`` holds a ``NodeLeaf`` for each tensor."""
        needs, main = self.pattern.needs, results[self.pattern.main]
        missing = [index for index in range(len(needs)) if index not in results]
        if not missing:
            region = Region(graph.steps, cut, [results[index] for index in sorted(results)])
            yield Candidate(region, with_leaves(bound, region))
            return
        result = max(missing, key=lambda index: len(needs[index] & bound.keys()))
        leaves = [
            v.node for name, v in bound.items() if name in needs[result] and isinstance(v, NodeLeaf)
        ]
        is_found = False
        for root in _nearby(graph.steps, main, cut, leaves):
            for part in self._cuts(graph, root, result) if root not in results.values() else ():
                joined = Cut(cut.leaves | part.leaves, cut.members | part.members, cut.traits)
                if part.leaves.issuperset(leaves) and joined.leaves.isdisjoint(joined.members):
                    # The body needs the tensors of the other results too, to run at all.
                    region = Region(graph.steps, joined, [root])
                    for more in self.binder.bindings(region, result, bound):
                        is_found, known = True, results | {result: root}
                        yield from self._with_other_results(graph, joined, known, bound | more)
        if not is_found:
            reason = f"nothing near it computes the body's result {result}"
            self.turned_down.setdefault(main, (Region(graph.steps, cut, [main]), reason))

    def _checked(self, graph: SearchedGraph, candidate: Candidate) -> Match | None:
        region, binding = candidate
        key = region.key, repr(binding), graph.freedom
        if key not in self._verdicts:
            try:
                self._verdicts[key] = verdict_on(
                    region, self.pattern, binding, graph.freedom, self.trials
                )
            except Differs as difference:
                self._verdicts[key] = str(difference)
        verdict = self._verdicts[key]
        if isinstance(verdict, str):
            reason = verdict
        elif not self._is_wanted(graph.steps, region):
            reason = "other code needs a matrix product inside it. If that is a result, use drop="
        elif not (reason := why_not_replaceable(graph.steps, region, graph.claimed)):
            return Match(self.pattern, region, binding, verdict)
        self.turned_down.setdefault(region.results[0], (region, reason))
        return None


def _nearby(steps: Steps, main: fx.Node, cut: Cut, leaves: list[fx.Node]) -> list[fx.Node]:
    """The steps that may be another result of a cut, which is computed from ``leaves`` too.

    The cut's own members come first, and then those nearest to its result ``main``.
    """

    def how_far(node: fx.Node) -> int:
        return abs(steps.position[node] - steps.position[main])

    first = max(leaves).users if leaves else ()
    found = reachable(first, USERS, lambda n: n in steps and how_far(n) <= _FARTHEST_RESULT)
    roots = (node for node in found if isinstance(steps.examples[node], TensorSpec))
    return sorted(roots, key=lambda node: (node not in cut.members, how_far(node), node < main))


# Say why a box has matched nowhere: which region comes closest, and how it differs.


def explain_miss(search: Search, graphs: Sequence[SearchedGraph]) -> str:
    """The text of the warning, or ``""`` if the box has matched."""
    pattern = search.pattern
    if search.calls:
        return ""
    start = f"Box {pattern.box.name} matches nothing in this graph"
    if not pattern.needs and pattern.failure is not None:
        return f"{start}: on all the tensors that were tried, {why_body_fails(pattern.failure)}."
    if pattern.has_given_up:
        raise FxkitError(
            f"The search for box {pattern.box.name} found nothing in {MOST_BINDINGS} ways to bind "
            "its tensors, and gave up. Split it into smaller boxes, or use a Registry."
        )
    closest = _taken_earlier(search, graphs) or nearest_miss(search, graphs)
    hints = _layers_kept_whole(graphs)
    if closest is None:
        return "\n".join([f"{start}, which has no call that can be looked through.", *hints])
    region, reason = closest
    last = max(region.results)
    lines = [
        f"{start}. The closest region ends at the node {last.name}:",
        line_or_call(last),
        f"{reason[0].upper()}{reason[1:].rstrip('.')}.",
    ]
    in_region, in_body = notable(region.names), notable(pattern.names)
    if in_region != in_body:
        extra, lacking = (
            ", ".join(c) or "none" for c in (in_region - in_body, in_body - in_region)
        )
        lines.append(f"Operators that only it has: {extra}. That only the body has: {lacking}.")
    return "\n".join([*lines, *hints])


def _layers_kept_whole(graphs: Sequence[SearchedGraph]) -> list[str]:
    """A line on the leaves that are not searched, if there are any."""
    names = set()
    for node in (node for graph in graphs for node in graph.steps.position):
        leaf = fetch_target(node) if node.op == "call_module" else None
        if leaf is not None and not isinstance(leaf, fx.GraphModule):
            names.update(
                [type(leaf).__name__] if list(leaf.children()) or OPAQUE in tags(node) else []
            )
        elif OPAQUE in tags(node) and not any(node in graph.steps for graph in graphs):
            names.add(getattr(node.target, "__name__", node.name))
    listed, way = ", ".join(sorted(names)), "with inline=, or without auto_leaves"
    return [f"Nothing inside {listed} is searched, unless you trace {way}."] if names else []


def line_or_call(node: fx.Node) -> str:
    """The user's line that made a node, or else the node's own call."""
    return last_line(node) or f"  {node.format_node()}"


def _taken_earlier(search: Search, graphs: Sequence[SearchedGraph]) -> tuple[Region, str] | None:
    """A region that would match if no earlier box had."""
    for graph in graphs:
        unclaimed = SearchedGraph(graph.steps, graph.freedom)
        for match in search.matches_in(unclaimed) if graph.claimed else ():
            return match.region, "it matches, but overlaps the match of an earlier box"
    return None


def nearest_miss(
    search: Search, graphs: Sequence[SearchedGraph], least: float = 0.0
) -> tuple[Region, str] | None:
    """The unclaimed region that is most like the body, and how it differs.

    Its score is twice the share of operators that the two have in common, plus up to 1 for values
    that come near. It must be above ``least``.
    """
    pattern, alike = search.pattern, _most_alike(search, graphs)
    for region in alike:
        next(search.binder.bindings(region, pattern.main, {}), None)  # It fills in `nearest`.

    def is_unclaimed(region: Region) -> bool:
        members = region.cut.members
        return any(region.results[0] in g.steps and g.claimed.isdisjoint(members) for g in graphs)

    # Unrelated values are at a distance of about 0.7.
    found: list[tuple[float, Region, str | Nearest]] = [
        *((1.1, region, reason) for region, reason in search.turned_down.values()),
        *((max(0, 1 - 2 * (n.distance or 0)), n.region, n) for n in search.binder.nearest.values()),
        *((-0.25, region, "") for region in alike),
    ]
    scores = [
        (near + 2 * _likeness(r.names, pattern.names), r, why)
        for near, r, why in found
        if is_unclaimed(r)
    ]
    if all(score < least - 0.25 for score, _, _ in scores):
        return None
    _, region, reason = max(scores, key=lambda entry: entry[0])
    if reason:
        return region, reason if isinstance(reason, str) else _how_it_differs(search, reason)
    shapes = ", ".join(str(list(spec.shape)) for spec in region.leaf_specs)
    result = list(region.result_specs[0].shape)
    if len(region.leaf_specs) > len(pattern.tensors):
        return region, f"it takes more tensors than the box: {shapes}"
    return region, f"the body does not compute its result {result} from its tensors {shapes}"


def _how_it_differs(search: Search, nearest: Nearest) -> str:
    if nearest.distance is None:
        return "its tensors are too large to try, and it spells out their sizes"
    region, box, main = nearest.region, search.pattern.bound(nearest.binding), search.pattern.main
    comparison = Comparison(search.trials, region, lambda *inputs: (box(*inputs)[main],))
    try:
        comparison.check_all(trial_examples(region))
    except Differs as reason:
        return str(reason)
    return "it computes only one of the body's results"


def _most_alike(search: Search, graphs: Sequence[SearchedGraph]) -> list[Region]:
    """For each number of tensors up to one too many, the region with the most similar operators."""
    pattern = search.pattern
    best: dict[int, tuple[float, Region]] = {}
    seen: set[Hashable] = set()
    for graph in graphs:
        steps = graph.steps
        for root in (n for n in graph.steps if isinstance(graph.steps.examples[n], TensorSpec)):
            sources = (steps[given] for given in steps[root].tensor_inputs if given in steps)
            key = steps[root].behaviour, *(source.behaviour for source in sources)
            if key in seen:  # It is most likely the same as in an earlier layer.
                continue
            seen.add(key)
            for cut in cuts_of(
                steps, root, len(pattern.tensors) + 1, UNLIMITED, graph.claimed, pattern.most_steps
            ):
                names = (name for node in cut.members for name in steps[node].behaviour.names)
                likeness, count = _likeness(names, pattern.names), len(cut.leaves)
                if count not in best or likeness > best[count][0]:
                    best[count] = likeness, Region(steps, cut, [root])
    return [best[count][1] for count in sorted(best)]


def _likeness(first: Iterable[str], second: Iterable[str]) -> float:
    """The share of their operators that two computations have in common."""
    ours, theirs = notable(first), notable(second)
    return (ours & theirs).total() / max((ours | theirs).total(), 1)
