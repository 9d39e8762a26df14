"""Say why a box has matched nowhere: which region comes closest, and how it differs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from torch import fx

from fxkit._boxes.marks import box_of
from fxkit._errors import is_user_file
from fxkit._lowering.calls import fetch_target
from fxkit._recognize.bindings import Nearest
from fxkit._recognize.conditions import trial_examples
from fxkit._recognize.operators import notable
from fxkit._recognize.regions import Region, cuts_of
from fxkit._recognize.search import Search, SearchedGraph
from fxkit._recognize.trials import Comparison, Differs, why_body_fails


def explain_miss(search: Search, graphs: Sequence[SearchedGraph]) -> str:
    """The text of the warning."""
    pattern = search.pattern
    start = f"Box {pattern.box.name} matches nothing in this graph"
    if not pattern.needs and pattern.failure is not None:
        return f"{start}: on all the tensors that were tried, {why_body_fails(pattern.failure)}."
    closest = _taken_earlier(search, graphs) or search.turned_down or _closest(search, graphs)
    hints = _layers_kept_whole(graphs)
    if closest is None:
        return "\n".join([f"{start}, which has no call that can be looked through.", *hints])
    region, reason = closest
    last = max(region.results)
    lines = [
        f"{start}. The closest region ends at the node {last.name}:",
        line_of(last),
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
    """A line on the leaves that have layers inside, if there are any."""
    nodes = (node for graph in graphs for node in graph.steps.position if node.op == "call_module")
    leaves = (fetch_target(node) for node in nodes if not box_of(node))
    names = {
        type(leaf).__name__
        for leaf in leaves
        if any(True for _ in leaf.children()) and not isinstance(leaf, fx.GraphModule)
    }
    listed = ", ".join(sorted(names))
    return [f"Nothing inside {listed} is searched, unless you trace with inline=."] if names else []


def line_of(node: fx.Node) -> str:
    """The innermost line of the user's code that made a node, or else the node's own call."""
    lines = (node.stack_trace or "").rstrip().splitlines()
    starts = [index for index, line in enumerate(lines) if line.lstrip().startswith('File "')]
    users = [index for index in starts if is_user_file(lines[index].split('"')[1])]
    if not starts:
        return f"  {node.format_node()}"
    start = (users or starts)[-1]
    return "\n".join(["  " + lines[start].strip(), *lines[start + 1 : start + 2]])


def _taken_earlier(search: Search, graphs: Sequence[SearchedGraph]) -> tuple[Region, str] | None:
    """A region that would match if no earlier box had."""
    for graph in graphs:
        unclaimed = SearchedGraph(graph.steps, graph.freedom)
        for match in search.matches_in(unclaimed) if graph.claimed else ():
            return match.region, "it matches, but overlaps the match of an earlier box"
    return None


def _closest(search: Search, graphs: Sequence[SearchedGraph]) -> tuple[Region, str] | None:
    """The region whose operators and values are most like the body's, and how it differs."""
    pattern, alike = search.pattern, _most_alike(search, graphs)
    if not alike:
        return None
    for region in alike:
        next(search.binder.bindings(region, pattern.main, {}), None)  # It fills in `nearest`.

    def likeness(region: Region) -> float:
        return _likeness(region.names, pattern.names)

    def score(entry: Nearest) -> float:
        region, _, distance = entry
        # Unrelated values are at a distance of about 0.7.
        return likeness(region) + (0 if distance is None else max(0, 1 - 2 * distance))

    nearest = max(search.binder.nearest.values(), key=score, default=None)
    region = max(alike, key=likeness)
    # A region that could be run says more than one that only has some of the body's operators.
    if nearest is not None and (likeness(region) < 0.75 or score(nearest) >= likeness(region)):
        return nearest.region, _how_it_differs(search, nearest)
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
            for cut in cuts_of(steps, root, len(pattern.tensors) + 1):
                names = (name for node in cut.members for name in steps[node].behaviour.names)
                likeness, count = _likeness(names, pattern.names), len(cut.leaves)
                if count not in best or likeness > best[count][0]:
                    best[count] = likeness, Region(steps, cut, [root])
    return [best[count][1] for count in sorted(best)]


def _likeness(first: Iterable[str], second: Iterable[str]) -> float:
    """The share of their operators that two computations have in common."""
    ours, theirs = notable(first), notable(second)
    return (ours & theirs).total() / max((ours | theirs).total(), 1)
