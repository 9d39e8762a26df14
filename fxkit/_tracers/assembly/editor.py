"""Add nodes and subgraphs to graphs whose runs are over."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from fxkit._graph.outline import outline
from fxkit._tracers.assembly.pairing import exact_keys
from fxkit._tracers.recording.names import Names
from fxkit._tracers.recording.node_meta import CONTEXTS, HELPER, Context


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

    def add_method_call(self, like: fx.Node, method: str, *args: Any) -> fx.Node:
        """Add a call before ``like``, with the tags, the contexts and the source line of that."""
        with like.graph.inserting_before(like):
            added = like.graph.call_method(method, args)
        added.meta = dict(like.meta)
        return added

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
