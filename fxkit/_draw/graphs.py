"""Draw an FX graph."""

from __future__ import annotations

import collections
import operator
from collections.abc import Collection, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxkit._draw import canvas as look
from fxkit._draw.canvas import Canvas, rows, swatch, text
from fxkit._draw.describe import constants_of, is_unpacking, modules_of, shape_of, title_of
from fxkit._marks import box_of
from fxkit._runtime import guard
from fxkit._tags import tags


def draw_graph(thing: fx.Graph | fx.GraphModule | ExportedProgram) -> Canvas:
    state: dict[str, str] = {}
    if isinstance(thing, ExportedProgram):
        state = {s.arg.name: s.target for s in thing.graph_signature.input_specs if s.target}
    canvas = Canvas()
    GraphDrawing(canvas, thing if isinstance(thing, fx.Graph) else thing.graph, state=state)
    return canvas


class GraphDrawing:
    """Puts one graph, and the graphs that its nodes call, on a canvas.

    Args:
        state: The names to show for the placeholders that are parameters or buffers.
        hidden: The names of the nodes to leave out.
        results: The outputs to show, each after its name.
    """

    def __init__(
        self,
        canvas: Canvas,
        graph: fx.Graph,
        within: Any = None,
        *,
        state: Mapping[str, str] | None = None,
        hidden: Collection[str] = (),
        results: list[tuple[str, fx.Node]] | None = None,
    ) -> None:
        self._canvas, self._graph, self._state = canvas, graph, state or {}
        self._clusters: dict[tuple[Any, ...], Any] = {(): within}
        self._sizes = collections.Counter(
            tuple(modules[: depth + 1])
            for node in graph.nodes
            if node.op.startswith("call_") and not is_unpacking(node)
            for modules in [modules_of(node)]
            for depth in range(len(modules))
        )
        #: The name in the picture of each node, or of the call whose result it unpacks.
        self.drawn: dict[fx.Node, str] = {}
        self.outputs: list[str] = []
        for node in graph.nodes:
            if node.name in hidden and node.op != "output":
                continue
            if is_unpacking(node):
                self.drawn[node] = self.drawn[node.all_input_nodes[0]]
            elif node.target is guard:
                self._guard(node)
            elif node.op.startswith("call_"):
                self.drawn[node] = self._call(node)
                self._link(node.all_input_nodes, self.drawn[node])
            elif node.op == "output":
                self._results(node, results)
            else:
                self._source(node)

    def _source(self, node: fx.Node) -> None:
        if inner := self._subgraph(node):
            frame = self._canvas.cluster(text(node.target), self._clusters[()], style="dashed")
            for name in GraphDrawing(self._canvas, inner.graph, frame).outputs:
                self.drawn[node] = name
        elif node.op == "placeholder" and node.name not in self._state:
            label = rows(text(node.target, bold=True))
            self.drawn[node] = self._canvas.node(label, look.END, self._clusters[()])
        elif node.users:
            name = self._state.get(node.name, str(node.target))
            label = rows(text(name, size=9), text(shape_of(node), size=8, colour=look.MUTED))
            within = self._cluster(next(iter(node.users)))
            self.drawn[node] = self._canvas.node(label, look.STATE, within)

    def _guard(self, node: fx.Node) -> None:
        value, aspect, expected = node.args[:3]
        if (aspect, expected) == ("kind", "Tensor") or not isinstance(value, fx.Node):
            return  # Every input has one, and it goes without saying.
        words = expected if aspect in ("bool", "value") else f"{aspect} is {expected}"
        label = rows(text(f"guard: {words}", size=9, colour=look.MUTED, longest=32))
        self.drawn[node] = self._canvas.node(label, look.GUARD, self._cluster(node))
        if value in self.drawn:
            self._canvas.edge(self.drawn[value], self.drawn[node], style="dashed", dir="none")

    def _subgraph(self, node: fx.Node) -> fx.GraphModule | None:
        if node.op != "get_attr" or self._graph.owning_module is None:
            return None
        value = operator.attrgetter(str(node.target))(self._graph.owning_module)
        return value if isinstance(value, fx.GraphModule) else None

    def _call(self, node: fx.Node) -> str:
        canvas, own_tags = self._canvas, sorted(tags(node) - {"opaque"})
        is_box = box_of(node) is not None or "opaque" in tags(node)
        detail = str(node.target) if node.op == "call_module" else constants_of(node)
        if not detail and (modules := modules_of(node)) and self._sizes[tuple(modules)] == 1:
            detail = modules[-1][1]
        lines = [
            text(title_of(node), bold=is_box, size=14 if is_box else 12),
            detail and text(detail, size=9, colour="#e0e7ff" if is_box else look.MUTED, longest=32),
        ]
        style: dict[str, Any] = dict(look.BOXED if is_box else look.PLAIN)
        if is_box:
            canvas.explain("box", look.BOX, look.PAPER)
        colours = canvas.tag_colours(own_tags)
        if len(colours) == 1 and not is_box:
            style["fillcolor"] = colours[0]
        elif colours:
            chips = "".join(
                swatch(c, tag, size=8) for c, tag in zip(colours, own_tags, strict=True)
            )
            lines.append(f'<table border="0" cellspacing="2"><tr>{chips}</tr></table>')
        return canvas.node(rows(*lines), style, self._cluster(node))

    def _cluster(self, node: fx.Node) -> Any:
        """The innermost module around the node that is more than one call."""
        modules, cluster = modules_of(node), self._clusters[()]
        for depth, (_, path, kind) in enumerate(modules):
            key = tuple(modules[: depth + 1])
            if self._sizes[key] < 2:
                break
            if key not in self._clusters:
                label = f"{text(path, bold=True)}{text('  ' + kind, colour=look.MUTED)}"
                self._clusters[key] = self._canvas.cluster(label, cluster)
            cluster = self._clusters[key]
        return cluster

    def _results(self, output: fx.Node, results: list[tuple[str, fx.Node]] | None) -> None:
        groups = [("output", output.all_input_nodes)]
        if results is not None:
            groups = [(name, [node]) for name, node in results]
        for name, nodes in groups:
            end = self._canvas.node(rows(text(name, bold=True)), look.END, self._clusters[()])
            self.outputs.append(end)
            self._link(nodes, end)

    def _link(self, sources: list[fx.Node], head: str) -> None:
        for source in sources:
            if source in self.drawn:
                is_state = source.op == "get_attr" or source.name in self._state
                self._canvas.edge(self.drawn[source], head, "" if is_state else shape_of(source))
