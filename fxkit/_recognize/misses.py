"""Say why a box has matched nowhere: which region comes closest, and how it differs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from torch import fx

from fxkit._errors import FxkitError, last_line
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import fetch_target
from fxkit._recognize.bindings import Nearest
from fxkit._recognize.conditions import trial_examples
from fxkit._recognize.operators import UNLIMITED, notable
from fxkit._recognize.patterns import MOST_BINDINGS
from fxkit._recognize.regions import Region, cuts_of
from fxkit._recognize.search import Search, SearchedGraph
from fxkit._recognize.trials import Comparison, Differs, why_body_fails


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

    Its score is twice the share of operators that the two have in common, plus up to 1 for values that
    come near. It must be above ``least``.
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
    score, region, reason = max(scores, key=lambda entry: entry[0], default=(-1.0, None, ""))
    if region is None or score < least - 0.25:
        return None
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
        for root in graph.roots():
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
