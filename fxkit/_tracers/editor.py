"""Edit graphs whose runs are over, and tell which nodes of two graphs are the same step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import ARGUMENTS
from fxkit._graph.outline import outline
from fxkit._graph.tags import tags
from fxkit._recording.call_stack import Names
from fxkit._recording.recorder import (
    CONTEXTS,
    HELPER,
    Context,
    arguments_key,
    constant_key,
)


class GraphEditor:
    """Makes its nodes through the tracer, so that a user's overrides see those too."""

    def __init__(self, tracer: fx.Tracer, names: Names) -> None:
        self.names = names
        #: Every subgraph so far by its name, also those that no graph uses in the end.
        self.subgraphs: dict[str, fx.Graph] = {}
        self._tracer = tracer
        self._subgraph_names: dict[Hashable, str] = {}

    @contextlib.contextmanager
    def inserting_before(
        self, node: fx.Node, contexts: tuple[Context, ...] = ()
    ) -> Iterator[Callable[..., fx.Node]]:
        """Gives ``add(target, *args, **kwargs)``: a new call, or for a string a ``get_attr``."""

        def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
            op = "get_attr" if isinstance(target, str) else "call_function"
            added = self._tracer.create_node(op, target, args, kwargs)
            added.meta[CONTEXTS] = contexts
            if op == "get_attr":
                added.meta[HELPER] = True
            return added

        before, self._tracer.graph = self._tracer.graph, node.graph
        try:
            with node.graph.inserting_before(node):
                yield add
        finally:
            self._tracer.graph = before

    def add_subgraph(self, kind: str, graph: fx.Graph) -> str:
        """The name of a subgraph. Equal ones share it, so that their callers compare equal too.

        The pieces of a stitch never do, since the user may edit one of them.
        """
        key = graph if kind == "piece" else tuple(exact_keys(list(graph.nodes)))
        if key not in self._subgraph_names:
            name = self._subgraph_names[key] = self.names.fresh(f"{kind}_")
            self.subgraphs[name] = vars(self.names.root)[name] = graph
        return self._subgraph_names[key]

    def add_outlined(
        self,
        kind: str,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        results: Sequence[Any],
        depth: int,
        passed_as: Mapping[fx.Node, fx.Node] | None = None,
    ) -> str:
        """Copy nodes into a subgraph whose caller is ``depth`` contexts deep. Returns its name."""
        outlined = outline(nodes, inputs, results, passed_as)
        for node in nodes:
            outlined.copies[node].meta[CONTEXTS] = node.meta.get(CONTEXTS, ())[depth:]
        return self.add_subgraph(kind, outlined.graph)


# Decide which nodes of two graphs are the same step, so that the merged graph has them once.
#
# Two nodes can be paired if they make the same call, even on other arguments: `joining` then picks
# the arguments. Any pairing gives a correct graph, and a good pairing gives a small one.


#: Positions in two lists of nodes, in ascending order. The last pair is that of the outputs.
Pairs = list[tuple[int, int]]


def call_key(node: fx.Node) -> Hashable:
    """All that two nodes must share to become one, beside the layout of their arguments."""
    named = tuple(tags(node)) if node.meta.get("custom") else ()
    sketch = node.meta.get(ARGUMENTS)
    objects = sketch.structure if sketch else None
    return node.op, node.target, node.meta.get(CONTEXTS, ()), objects, named


def exact_keys(nodes: Sequence[fx.Node]) -> list[Hashable]:
    """A key for each node of a whole graph. Two graphs with equal keys compute the same."""
    position = {node: index for index, node in enumerate(nodes)}
    return [
        (call_key(node), arguments_key((node.args, node.kwargs), position.__getitem__))
        for node in nodes
    ]


def _loose_key(node: fx.Node, *, is_strict: bool) -> Hashable:
    """A key that ignores which nodes the arguments are.

    A strict one keeps their dtypes and ranks, and the numbers among the arguments.
    """

    def of_node(argument: fx.Node) -> Hashable:
        meta = argument.meta.get("tensor_meta") if is_strict else None
        return meta and (meta.dtype, len(meta.shape))

    def of_constant(value: Any) -> Hashable:
        return (
            constant_key(value)
            if is_strict or not isinstance(value, int | float)
            else id(type(value))
        )

    module_path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    return (
        call_key(node),
        module_path,
        arguments_key((node.args, node.kwargs), of_node, of_constant),
    )


def pair_throughout(
    first: Sequence[fx.Node], second: Sequence[fx.Node], *, is_strict: bool = False
) -> Pairs:
    """After each difference, go on at the nearest two nodes that are alike."""
    keys = [[_loose_key(n, is_strict=is_strict) for n in nodes[:-1]] for nodes in (first, second)]
    pairs: Pairs = []
    left = right = 0
    while found := _nearest(keys[0], keys[1], left, right):
        pairs.append(found)
        left, right = found[0] + 1, found[1] + 1
    return [*pairs, (len(first) - 1, len(second) - 1)]


def _nearest(
    first: list[Hashable], second: list[Hashable], left: int, right: int
) -> tuple[int, int] | None:
    """Go forward in both lists in step, until one shows a key that the other has shown."""
    seen_left: dict[Hashable, int] = {}
    seen_right: dict[Hashable, int] = {}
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


def pair_layers(first: Sequence[fx.Node], second: Sequence[fx.Node]) -> Pairs:
    """Pair the runs of common nodes that hold a layer, and the outputs.

    Sharing any other run would only cut the graph into more forks.
    """
    *pairs, outputs = pair_throughout(first, second, is_strict=True)
    kept: Pairs = []
    for _, group in itertools.groupby(enumerate(pairs), _distance_from_start):
        run = [pair for _, pair in group]
        ends_the_graph = run[-1] == (outputs[0] - 1, outputs[1] - 1)
        kept += run if ends_the_graph or count_layers(first, run) else []
    return [*kept, outputs]


def _distance_from_start(numbered: tuple[int, tuple[int, int]]) -> tuple[int, int]:
    """It stays the same for as long as both graphs go on in step."""
    index, (left, right) = numbered
    return left - index, right - index


def count_layers(first: Sequence[fx.Node], pairs: Pairs) -> int:
    """How many calls of modules and boxes these pairs share."""
    nodes = (first[left] for left, _ in pairs)
    return sum(node.op == "call_module" or isinstance(node.target, Box) for node in nodes)
