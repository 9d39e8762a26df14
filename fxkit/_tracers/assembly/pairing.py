"""Decide which nodes of two graphs are the same step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxkit._graph.tags import tags
from fxkit._tracers.assembly.joining import Pairs
from fxkit._tracers.recording.node_meta import CONTEXTS, constant_key, frozen, leaves_of


def _call(node: fx.Node) -> tuple[Any, ...]:
    named = tuple(tags(node)) if node.meta.get("custom") else ()
    return node.op, node.target, node.meta.get(CONTEXTS, ()), named


def exact_keys(nodes: Sequence[fx.Node]) -> list[Any]:
    """Two lists of nodes with equal keys compute the same."""
    position = {node: index for index, node in enumerate(nodes)}

    def leaf(value: Any) -> Any:
        return position[value] if isinstance(value, fx.Node) else constant_key(value)

    return [(_call(node), frozen((node.args, node.kwargs), leaf)) for node in nodes]


def _loose_key(node: fx.Node, with_numbers: bool) -> Any:
    """It ignores which nodes the arguments are and, unless asked, which numbers."""

    def leaf(value: Any) -> Any:
        if isinstance(value, fx.Node):
            meta = value.meta.get("tensor_meta") if with_numbers else None
            return meta and (meta.dtype, len(meta.shape))
        is_number = isinstance(value, int | float)
        return type(value) if is_number and not with_numbers else constant_key(value)

    module = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    return _call(node), module, frozen((node.args, node.kwargs), leaf)


def pair_throughout(first: Sequence[fx.Node], second: Sequence[fx.Node]) -> Pairs:
    """After each difference, go on at the nearest two nodes that are alike."""
    keys = [[_loose_key(node, False) for node in nodes[:-1]] for nodes in (first, second)]
    pairs: Pairs = []
    left = right = 0
    while found := _nearest(keys[0], keys[1], left, right):
        pairs.append(found)
        left, right = found[0] + 1, found[1] + 1
    return [*pairs, (len(first) - 1, len(second) - 1)]


def _nearest(first: list[Any], second: list[Any], left: int, right: int) -> tuple[int, int] | None:
    seen_left: dict[Any, int] = {}
    seen_right: dict[Any, int] = {}
    while left < len(first) or right < len(second):
        if left < len(first):
            seen_left.setdefault(first[left], left)
            if first[left] in seen_right:
                return left, seen_right[first[left]]
        if right < len(second):
            seen_right.setdefault(second[right], right)
            if second[right] in seen_left:
                return seen_left[second[right]], right
        left, right = left + 1, right + 1
    return None


def pair_ends(first: Sequence[fx.Node], second: Sequence[fx.Node]) -> Pairs:
    """Pair only the common end, so that one node picks, and it alone needs the condition."""
    count = 1
    while count < min(len(first), len(second)) and (
        _loose_key(first[-count - 1], True) == _loose_key(second[-count - 1], True)
    ):
        count += 1
    from_end = {
        node: back for nodes in (first, second) for back, node in enumerate(nodes[::-1][:count])
    }
    for back in range(count):
        ours, theirs = (
            leaves_of((n[-back - 1].args, n[-back - 1].kwargs)) for n in (first, second)
        )
        places = [
            [from_end.get(one, count) if isinstance(one, fx.Node) else count for one in used]
            for used in (ours, theirs)
        ]
        is_alike = back or frozen(first[-1].args, type) == frozen(second[-1].args, type)
        unpaired = (
            [min(pair) for pair in zip(*places, strict=False) if pair[0] != pair[1]]
            if is_alike
            else [*places[0], *places[1]]
        )
        count = min([count, *unpaired])
    return [(len(first) - back, len(second) - back) for back in range(count, 0, -1)]
