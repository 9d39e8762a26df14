"""Draw forward going down and backward coming up, with the saved tensors between them.

Graphviz lays out each side alone, since together it would not keep them apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import fx

from fxkit._aot import AotGraphs
from fxkit._draw import canvas as look
from fxkit._draw.canvas import Canvas, rows, text
from fxkit._draw.describe import shape_of
from fxkit._draw.graphs import GraphDrawing

#: In points: the width of the middle column, and the least distance between two saved tensors.
_GAP, _STEP = 190, 50
#: Graphviz is slow to lead edges around the nodes of a larger picture, so they pass behind.
_MOST_NODES_ROUTED = 150
_POINT = re.compile(r"(-?[\d.]+(?:e[-+]?\d+)?),(-?[\d.]+(?:e[-+]?\d+)?)")


def draw_training(graphs: AotGraphs) -> Canvas:
    import pygraphviz

    canvas, forward, backward = (
        Canvas(splines=True, esep="+5"),
        graphs.forward.graph,
        graphs.backward.graph,
    )
    returned: list[Any] = list(forward.output_node().args[0])  # type: ignore[arg-type]
    outputs = [("output", node) for node in returned[: len(returned) - len(graphs.saved)]]
    gradients = zip(graphs.gradient_names, backward.output_node().args[0], strict=True)  # type: ignore[arg-type]
    left, down = _side(canvas, "forward", forward, "TB", outputs, ())
    named = [(f"grad of {name}", node) for name, node in gradients]
    right, up = _side(canvas, "backward", backward, "BT", named, graphs.saved)

    (width, height), (_, other_height) = _size(left), _size(right)
    top = max(height, other_height)
    _move(left, 0, (top - height) / 2)
    _move(right, width + _GAP, (top - other_height) / 2)
    sides = [re.sub(r"^[^{]*", "subgraph ", side.string()) for side in (left, right)]
    head = canvas.graph.string().rstrip().removesuffix("}")
    canvas.graph = pygraphviz.AGraph(string=f"{head}{''.join(sides)}}}")
    canvas.graph.has_layout = True

    made = {node.name: node for node in forward.nodes}
    taken = {node.name: node for node in backward.nodes}
    ends = {
        name: (down.get(made[name]), [up[user] for user in taken[name].users if user in up])
        for name in graphs.saved
    }
    heights = {
        name: (_place(canvas, tail)[1] + _place(canvas, heads[0])[1]) / 2
        for name, (tail, heads) in ends.items()
        if tail and heads
    }
    for name, y in _spread(heights):
        title = made[name].meta.get("fxkit_input", ("", name))[1]
        label = rows(
            text(title, size=10, longest=24), text(shape_of(made[name]), size=8, colour=look.MUTED)
        )
        saved = canvas.node(label, {**look.KEPT, "pos": f"{width + _GAP / 2},{y}"})
        canvas.explain("saved for backward", str(look.KEPT["fillcolor"]))
        tail, heads = ends[name]
        _curve(canvas, str(tail), saved, arrow=False)
        for head in heads:
            _curve(canvas, saved, head, arrow=True)
    return canvas


def _side(
    canvas: Canvas, title: str, graph: fx.Graph, direction: str, results: Any, hidden: Any
) -> tuple[Any, dict[fx.Node, str]]:
    side = Canvas(canvas, rankdir=direction)
    frame = side.cluster(
        text(title, size=16, bold=True),
        labeljust="c",
        labelloc="t" if direction == "TB" else "b",
        fillcolor="none",
        margin=12,
    )
    inputs = [(node.name, *node.meta.get("fxkit_input", ("input", ""))) for node in graph.nodes]
    state = {node: name for node, role, name in inputs if role != "input"}
    shown = [(name, node) for name, node in results if isinstance(node, fx.Node)]
    drawing = GraphDrawing(side, graph, frame, state=state, hidden=hidden, results=shown)
    side.graph.layout("dot")
    return side.graph, drawing.drawn


def _size(graph: Any) -> tuple[float, float]:
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))
    return width, height


def _clusters(graph: Any) -> Iterator[Any]:
    for cluster in graph.subgraphs():
        yield cluster
        yield from _clusters(cluster)


def _move(graph: Any, right: float, up: float) -> None:
    tables = [item.attr for item in (*graph.nodes(), *graph.edges(keys=False))]
    for table in (*tables, *(cluster.graph_attr for cluster in _clusters(graph))):
        for key in ("pos", "lp", "bb"):
            if value := table.get(key):
                table[key] = _POINT.sub(
                    lambda p: f"{float(p[1]) + right},{float(p[2]) + up}", value
                )


def _place(canvas: Canvas, name: str) -> tuple[float, float, float]:
    """The middle of a node, and half its width."""
    attributes = canvas.graph.get_node(name).attr
    x, y = map(float, attributes["pos"].split(","))
    return x, y, float(attributes["width"] or 0) * 36


def _spread(heights: dict[str, float]) -> list[tuple[str, float]]:
    """The heights, moved apart where they are too close."""
    names, spread = sorted(heights, key=heights.__getitem__), list[float]()
    for name in names:
        spread.append(max([heights[name], *(y + _STEP for y in spread[-1:])]))
    shift = (sum(spread) - sum(heights.values())) / max(len(names), 1)
    return [(name, y - shift) for name, y in zip(names, spread, strict=True)]


def _curve(canvas: Canvas, tail: str, head: str, arrow: bool) -> None:
    (x, y, half), (other_x, other_y, other_half) = _place(canvas, tail), _place(canvas, head)
    start, tip = x + half, other_x - other_half
    end = tip - 6 * arrow
    middle = (start + end) / 2
    points = f"{start},{y} {middle},{y} {middle},{other_y} {end},{other_y}"
    position = f"e,{tip},{other_y} {points}" if arrow else points
    style = {"color": f"{look.SAVED}90", "style": "dashed", "dir": "forward" if arrow else "none"}
    if canvas.graph.number_of_nodes() > _MOST_NODES_ROUTED:
        style["pos"] = position
    canvas.edge(tail, head, **style)
