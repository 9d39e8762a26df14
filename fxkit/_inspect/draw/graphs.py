"""Draw an FX graph: a node for each call, a cluster for each module, and shapes on the edges."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxkit._boxes.marks import box_of
from fxkit._graph.runtime import guard
from fxkit._graph.tags import OPAQUE, tags
from fxkit._inspect.draw import style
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
from fxkit._lowering.calls import fetch_target


def draw_graph(thing: fx.Graph | fx.GraphModule | ExportedProgram) -> Canvas:
    """A new canvas with one graph on it."""
    state: dict[str, str] = {}
    if isinstance(thing, ExportedProgram):
        specs = thing.graph_signature.input_specs
        state = {spec.arg.name: spec.target for spec in specs if spec.target}
    canvas = Canvas()
    GraphDrawing(canvas, thing if isinstance(thing, fx.Graph) else thing.graph, state=state)
    return canvas


def _calls_per_module(graph: fx.Graph) -> collections.Counter[tuple[Any, ...]]:
    """How many calls lie within each stack of module calls."""
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for node in graph.nodes:
        if node.op.startswith("call_") and not is_unpacking(node):
            modules = modules_of(node)
            counts.update(tuple(modules[: depth + 1]) for depth in range(len(modules)))
    return counts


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
        #: The cluster for each stack of module calls. The empty stack has the outermost one.
        self._clusters: dict[tuple[Any, ...], Any] = {(): within}
        self._call_counts = _calls_per_module(graph)
        self._state_groups = self._group_state(hidden)
        #: The name in the picture of each node, or of the call whose result it unpacks.
        self.drawn: dict[fx.Node, str] = {}
        self.outputs: list[str] = []
        for node in graph.nodes:
            if node.op == "output":
                self._results(node, results, caption)
            elif node.name in hidden:
                continue
            elif is_unpacking(node):
                self.drawn[node] = self.drawn[node.all_input_nodes[0]]
            elif node.target is guard:
                self._guard(node)
            elif node.op.startswith("call_"):
                self.drawn[node] = self._call(node)
                self._link(node.all_input_nodes, self.drawn[node])
            else:
                self._source(node)

    def _is_state(self, node: fx.Node) -> bool:
        return node.op == "get_attr" or node.name in self._state

    def _group_state(self, hidden: Collection[str]) -> dict[fx.Node, list[fx.Node]]:
        """For each parameter or buffer, all those that the very same calls take."""
        by_users = collections.defaultdict(list)
        for node in self._graph.nodes:
            if self._is_state(node) and node.name not in hidden and self._subgraph(node) is None:
                by_users[tuple(user for user in node.users if user.name not in hidden)].append(node)
        return {node: group for group in by_users.values() for node in group}

    def _source(self, node: fx.Node) -> None:
        """Draw a subgraph, an input, or a parameter or buffer."""
        if inner := self._subgraph(node):
            frame = self._canvas.cluster(text(node.target), self._clusters[()], style="dashed")
            for name in GraphDrawing(self._canvas, inner.graph, frame).outputs:
                self.drawn[node] = name
        elif node.op == "placeholder" and node.name not in self._state:
            label = rows(text(node.target, bold=True))
            self.drawn[node] = self._canvas.node(label, style.END_NODE, self._clusters[()])
        elif node.users and node not in self.drawn:
            group = self._state_groups[node] if len(self._state_groups[node]) >= MANY else [node]
            names = [self._state.get(member.name, str(member.target)) for member in group]
            name, detail = names[0], shape_of(node)
            if len(group) > 1:
                name, detail = summary_of(names), f"{len(group)} values"
            label = rows(text(name, size=9), text(detail, size=8, colour=style.MUTED))
            within = self._cluster(next(iter(node.users)))
            self.drawn |= dict.fromkeys(group, self._canvas.node(label, style.STATE_NODE, within))

    def _guard(self, node: fx.Node) -> None:
        value, aspect, expected = node.args[:3]
        if (aspect, expected) == ("kind", "Tensor") or not isinstance(value, fx.Node):
            return  # Every input has one, and it goes without saying.
        words = expected if aspect in ("bool", "value") else f"{aspect} is {expected}"
        label = rows(text(f"guard: {words}", size=9, colour=style.MUTED, longest=32))
        self.drawn[node] = self._canvas.node(label, style.GUARD_NODE, self._cluster(node))
        if value in self.drawn:
            self._canvas.edge(self.drawn[value], self.drawn[node], style="dashed", dir="none")

    def _subgraph(self, node: fx.Node) -> fx.GraphModule | None:
        if node.op != "get_attr" or self._graph.owning_module is None:
            return None
        value = fetch_target(node)
        return value if isinstance(value, fx.GraphModule) else None

    def _call(self, node: fx.Node) -> str:
        canvas, own_tags = self._canvas, sorted(tags(node) - {OPAQUE})
        is_box = box_of(node) is not None or OPAQUE in tags(node)
        detail = str(node.target) if node.op == "call_module" else constants_of(node)
        if not detail and (modules := modules_of(node)) and self._call_counts[tuple(modules)] == 1:
            detail = modules[-1][1]
        lines = [
            text(title_of(node), bold=is_box, size=14 if is_box else 12),
            detail
            and text(detail, size=9, colour=style.ON_BOX if is_box else style.MUTED, longest=32),
        ]
        attributes: dict[str, Any] = dict(style.BOX_NODE if is_box else style.CALL_NODE)
        if is_box:
            canvas.add_to_legend("box", style.BOX, style.WHITE)
        colours = canvas.tag_colours(own_tags)
        if len(colours) == 1 and not is_box:
            attributes["fillcolor"] = colours[0]
        elif colours:
            chips = "".join(
                swatch(colour, tag, size=8) for colour, tag in zip(colours, own_tags, strict=True)
            )
            lines.append(f'<table border="0" cellspacing="2"><tr>{chips}</tr></table>')
        return canvas.node(rows(*lines), attributes, self._cluster(node))

    def _cluster(self, node: fx.Node) -> Any:
        """The innermost module around the node that is more than one call."""
        modules, cluster = modules_of(node), self._clusters[()]
        for depth, (_, path, kind) in enumerate(modules):
            key = tuple(modules[: depth + 1])
            if self._call_counts[key] < 2:
                break
            if key not in self._clusters:
                label = f"{text(path, bold=True)}{text('  ' + kind, colour=style.MUTED)}"
                self._clusters[key] = self._canvas.cluster(label, cluster)
            cluster = self._clusters[key]
        return cluster

    def _results(
        self, output: fx.Node, results: list[tuple[str, fx.Node]] | None, caption: str
    ) -> None:
        """Draw the outputs. Many that come from one call, as gradients do, are drawn as one."""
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
            self._canvas.node(rows(text(name, bold=True)), style.END_NODE, self._clusters[()])
        )
        return self.outputs[-1]

    def _link(self, sources: list[fx.Node], head: str) -> None:
        """Draw an edge from each source. State that is drawn as one node gets one edge."""
        linked = set()
        for source in sources:
            is_state = self._is_state(source)
            if source in self.drawn and not (is_state and self.drawn[source] in linked):
                linked.add(self.drawn[source])
                self._canvas.edge(self.drawn[source], head, "" if is_state else shape_of(source))
