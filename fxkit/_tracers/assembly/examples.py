"""Merge the graphs of several examples into a tree of paths.

The graphs agree up to a guard that asks the same question in each and expects different answers.
That guard becomes the condition of a ``pick`` between the graphs that agree with the first one and
all the others, each of which is merged in the same way. Layers that both sides call later on are
shared, so one condition may have several picks.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import fx

from fxkit._errors import last_line
from fxkit._graph import runtime
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.assembly.joining import Join
from fxkit._tracers.assembly.pairing import Pairs, count_layers, exact_keys, pair_ends, pair_layers
from fxkit._tracers.recording.errors import refusal
from fxkit._tracers.recording.node_meta import (
    CONTEXTS,
    HELPER,
    constant_key,
    drop_unused_helpers,
    leaves_of,
)

#: The aspects of guards that a compiler may be unable to decide while it traces.
_UNKNOWN_TO_COMPILERS = ("bool", "value", "len")


class _Listing(NamedTuple):
    """A graph as its run left it, with a number for each node that is equal for equal nodes."""

    graph: fx.Graph
    nodes: list[fx.Node]
    numbers: list[int]


def merge_examples(editor: GraphEditor, graphs: list[fx.Graph]) -> fx.Graph:
    """The first graph, extended by the paths of the others."""
    if len(graphs) == 1:
        return graphs[0]
    numbers: dict[Hashable, int] = {}
    listings = []
    for graph in graphs:
        nodes = list(graph.nodes)
        keys = exact_keys(nodes)
        listings.append(
            _Listing(graph, nodes, [numbers.setdefault(key, len(numbers)) for key in keys])
        )
    return _merge(editor, listings, 0)


def _merge(editor: GraphEditor, listings: list[_Listing], start: int) -> fx.Graph:
    """Merge graphs whose first ``start`` nodes agree. Those stay as they are."""
    position = _first_difference(listings, start)
    if position is None:
        return listings[0].graph
    _check_same_question(listings, position)
    by_answer: dict[int, list[_Listing]] = {}
    for listing in listings:
        by_answer.setdefault(listing.numbers[position], []).append(listing)
    # A chain from the last answer to the first, each of which is asked before the rest.
    *earlier, last = by_answer.values()
    rest = _merge(editor, last, position + 1)
    for group in reversed(earlier):
        graph = _merge(editor, group, position + 1)
        _branch(editor, list(graph.nodes), list(rest.nodes), position)
        rest = graph
    return rest


def _first_difference(listings: list[_Listing], start: int) -> int | None:
    rows = zip(*(listing.numbers[start:] for listing in listings), strict=False)
    return next((start + index for index, row in enumerate(rows) if len(set(row)) > 1), None)


def _check_same_question(listings: list[_Listing], position: int) -> None:
    guards = [listing.nodes[position] for listing in listings]
    if all(guard.target is runtime.guard for guard in guards):
        questions = {
            (listing.nodes.index(guard.all_input_nodes[0]), guard.args[1])
            for guard, listing in zip(guards, listings, strict=True)
        }
        if len(questions) == 1:
            return
    what = "The examples take different paths here, for no reason that a graph can test."
    raise refusal(what, last_line(guards[0]))


def _branch(
    editor: GraphEditor, first: list[fx.Node], second: list[fx.Node], position: int
) -> None:
    """Let the first graph go on as the second does, where its guard at ``position`` would fail."""
    guard = first[position]
    value, aspect, expected, _ = guard.args
    with editor.inserting_before(guard, guard.meta.get(CONTEXTS, ())) as add:
        condition = add(runtime.holds, value, aspect, expected)
    condition.meta[HELPER] = True
    if guard.stack_trace:
        condition.stack_trace = guard.stack_trace
    guard.graph.erase_node(guard)

    twins = dict(zip(second[:position], first[:position], strict=True))
    ours = drop_unused_helpers(first[position + 1 :])
    # A condition has only one other answer, so the second graph's guard on it cannot fail.
    theirs = drop_unused_helpers(second[position + 1 if aspect == "bool" else position :])
    pairs, throughout = pair_ends(ours, theirs), pair_layers(ours, theirs)
    if count_layers(ours, throughout) > count_layers(ours, pairs) and (
        aspect not in _UNKNOWN_TO_COMPILERS or _suits_cond(ours, theirs, throughout, twins)
    ):
        pairs = throughout
        if aspect == "bool" and "tensor_meta" in getattr(value, "meta", ()):
            with editor.inserting_before(condition.next, condition.meta[CONTEXTS]) as add:
                condition = add(torch.clone, condition)  # A path may write to the tested tensor.
    Join(editor, condition, twins, may_choose=False)(ours, theirs, pairs)


def _suits_cond(
    first: list[fx.Node], second: list[fx.Node], pairs: Pairs, twins: dict[fx.Node, fx.Node]
) -> bool:
    """Whether each fork would return only tensors, and as many on one side as on the other.

    Compilers turn a ``pick`` on a tensor or a size into ``torch.cond``, which needs that.
    """
    twins, done = dict(twins), (0, 0)
    #: The nodes inside the earlier forks, inside the latest one, and after it.
    earlier, latest, later = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for left, right in pairs:
        if fork := {*first[done[0] : left], *second[done[1] : right]}:
            earlier, latest, later = earlier | latest, fork, set()
            if any(source in earlier for node in fork for source in node.all_input_nodes):
                return False
        ours, theirs = (
            leaves_of((node.args, node.kwargs)) for node in (first[left], second[right])
        )
        if len(ours) != len(theirs):
            return False
        for pair in zip(ours, theirs, strict=True):
            if not any(isinstance(side, fx.Node) for side in pair):
                is_fine = constant_key(pair[0]) == constant_key(pair[1])
            elif not all(isinstance(side, fx.Node) for side in pair):
                is_fine = False
            else:
                is_fine = twins.get(pair[1]) is pair[0] or (
                    all("tensor_meta" in side.meta for side in pair)
                    and later.isdisjoint(pair)
                    and (earlier.isdisjoint(pair) or latest.isdisjoint(pair))
                )
            if not is_fine:
                return False
        twins[second[right]], done = first[left], (left + 1, right + 1)
        later |= {first[left], second[right]}
    return True
