"""Say why a box has matched nowhere: which region comes closest, and how it differs."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from torch import Tensor, fx

from fxkit._errors import is_user_file
from fxkit._lowering.recognize.conditions import trial_examples
from fxkit._lowering.recognize.cuts import Cut, Region, count_names
from fxkit._lowering.recognize.examples import TensorSpec, count_elements
from fxkit._lowering.recognize.search import MOST_ELEMENTS, Search, SearchedGraph
from fxkit._lowering.recognize.trials import why_body_fails

#: How many of the regions whose operators are most like the body's are run.
_MOST_RUN = 30


def explain_miss(search: Search, graphs: Sequence[SearchedGraph]) -> str:
    """The text of the warning."""
    pattern = search.pattern
    start = f"Box {pattern.box.name} matches nothing in this graph"
    if search.near_misses:
        region, reason = search.near_misses[0]
    elif not pattern.names and pattern.failure is not None:
        return f"{start}: {why_body_fails(pattern.failure)}."
    elif closest := _closest(search, graphs):
        region, reason = closest
    else:
        return f"{start}: no calls that can be looked through are left to compare it with."
    last = max(region.results)
    return f"{start}. The closest region ends at the node {last.name}:\n{line_of(last)}\n" + (
        f"{reason[0].upper()}{reason[1:].rstrip('.')}."
    )


def line_of(node: fx.Node) -> str:
    """The innermost line of the user's code that made a node, or else the node's own call."""
    lines = (node.stack_trace or "").rstrip().splitlines()
    starts = [index for index, line in enumerate(lines) if line.lstrip().startswith('File "')]
    users = [index for index in starts if is_user_file(lines[index].split('"')[1])]
    if not starts:
        return f"  {node.format_node()}"
    start = (users or starts)[-1]
    return "\n".join(["  " + lines[start].strip(), *lines[start + 1 : start + 2]])


def _closest(search: Search, graphs: Sequence[SearchedGraph]) -> tuple[Region, str] | None:
    """Among the regions with the most similar operators, the one with the nearest values."""
    pattern = search.pattern
    ranked: dict[Hashable, tuple[float, bool, SearchedGraph, fx.Node, Cut]] = {}
    for graph in graphs:
        for node, cuts in graph.cuts.items():
            for cut in cuts if isinstance(graph.steps.examples[node], TensorSpec) else ():
                fits = search.may_fit(graph, node, cut, search.main)
                behaviours = [graph.steps[member].behaviour for member in cut.members]
                key = tuple(sorted(map(id, behaviours))), len(cut.leaves), fits
                if key not in ranked:  # Otherwise it is the same in a later layer.
                    likeness = _likeness(count_names(behaviours), pattern.names)
                    ranked[key] = likeness, fits, graph, node, cut
    if not ranked:
        return None
    entries = sorted(ranked.values(), key=lambda entry: entry[:2], reverse=True)

    regions: dict[Hashable, Region] = {}
    best = None
    for likeness, fits, graph, node, cut in entries:
        if fits and len(regions) < _MOST_RUN and likeness >= entries[0][0] / 2:
            region = Region(graph.steps, cut, [node])
            regions.setdefault(region.key, region)
    for region in regions.values():
        examples = trial_examples(region)
        if count_elements(examples) > MOST_ELEMENTS:
            if best is None:
                return region, "its tensors are too large to try, and it spells out their sizes"
            continue
        expected = search.trials.glance(region, examples)
        for binding in search.candidates(region, search.main, {}) if expected else ():
            box = pattern.bound(binding)
            if expected and (actual := search.trials.glance(box, examples)):
                distance = _distance(expected[0], actual[search.main])
                if best is None or distance < best[0]:
                    best = distance, region, box, examples
    if best is not None:
        _, region, box, examples = best
        reason = search.trials.why_different(
            region, lambda *inputs: (box(*inputs)[search.main],), examples
        )
        return region, reason or "it computes only one of the body's results"

    *_, graph, node, cut = entries[0]
    region = Region(graph.steps, cut, [node])
    if not graph.claimed.isdisjoint(cut.members):
        return region, "it belongs to the match of an earlier box"
    if len(cut.leaves) not in pattern.leaf_counts(search.main):
        return region, f"it takes {len(cut.leaves)} tensors, and the box {len(pattern.tensors)}"
    return region, "the body gives another shape or dtype for its tensors, in any order"


def _likeness(first: collections.Counter[str], second: collections.Counter[str]) -> float:
    return (first & second).total() / max((first | second).total(), 1)


def _distance(expected: Tensor, actual: Tensor) -> float:
    """The mean error as a share of the mean magnitude. From 0.5 on, all are equally far off."""
    if expected.shape != actual.shape or not expected.is_floating_point():
        return 0.5
    share = (expected - actual).abs().nanmean() / expected.abs().nanmean()
    return min(float(share.nan_to_num(0.5)), 0.5)
