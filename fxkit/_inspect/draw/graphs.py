"""Draw an FX graph."""

from __future__ import annotations

import collections
import operator
from collections.abc import Collection, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxkit._boxes.marks import box_of
from fxkit._graph.runtime import guard
from fxkit._graph.tags import tags
from fxkit._inspect.draw import canvas as look
from fxkit._inspect.draw.canvas import Canvas, rows, swatch, text
from fxkit._inspect.draw.describe import (
    MANY,
    constants_of,
    is_unpacking,
    modules_of,
    shape_of,
    summary_of,
    title_of,
)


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
        caption: What comes before the name of each of those.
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
        caption: str = "",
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
        #: The parameters and buffers, by the calls that take them.
        groups = collections.defaultdict(list)
        for node in graph.nodes:
            is_state = node.op == "get_attr" or node.name in self._state
            if is_state and node.name not in hidden and self._subgraph(node) is None:
                groups[tuple(one for one in node.users if one.name not in hidden)].append(node)
        self._group_of = {one: group for group in groups.values() for one in group}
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
                self._results(node, results, caption)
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
        elif node.users and node not in self.drawn:
            group = self._group_of[node] if len(self._group_of[node]) >= MANY else [node]
            names = [self._state.get(one.name, str(one.target)) for one in group]
            name, detail = names[0], shape_of(node)
            if len(group) > 1:
                name, detail = summary_of(names), f"{len(group)} values"
            label = rows(text(name, size=9), text(detail, size=8, colour=look.MUTED))
            within = self._cluster(next(iter(node.users)))
            self.drawn |= dict.fromkeys(group, self._canvas.node(label, look.STATE, within))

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

    def _results(
        self, output: fx.Node, results: list[tuple[str, fx.Node]] | None, caption: str
    ) -> None:
        if results is None:
            self._link(output.all_input_nodes, self._end("output"))
        by_call = collections.defaultdict(list)
        for name, node in results or ():
            by_call[self.drawn.get(node)].append((name, node))
        for call, group in by_call.items():
            if call and caption and len(group) >= MANY:
                end = self._end(caption + summary_of([name for name, _ in group]))
                self._canvas.edge(call, end, f"{len(group)} tensors")
            else:
                for name, node in group:
                    self._link([node], self._end(caption + name))

    def _end(self, name: str) -> str:
        self.outputs.append(
            self._canvas.node(rows(text(name, bold=True)), look.END, self._clusters[()])
        )
        return self.outputs[-1]

    def _link(self, sources: list[fx.Node], head: str) -> None:
        linked = set()
        for source in sources:
            is_state = source.op == "get_attr" or source.name in self._state
            if source in self.drawn and not (is_state and self.drawn[source] in linked):
                linked.add(self.drawn[source])
                self._canvas.edge(self.drawn[source], head, "" if is_state else shape_of(source))
