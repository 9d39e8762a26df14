"""Draw forward going down and backward coming up, with the saved tensors between them.

Graphviz lays out each side alone, since together it would not keep them apart.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import fx

from fxkit._boxes.marks import box_of
from fxkit._inspect.draw import canvas as look
from fxkit._inspect.draw.canvas import Canvas, rows, text
from fxkit._inspect.draw.describe import MANY, is_unpacking, shape_of, summary_of, title_of
from fxkit._inspect.draw.graphs import GraphDrawing
from fxkit._lowering.aot import AotGraphs

#: In points: the width of the middle column, a line on a card, and the rest of the card's room.
_GAP, _LINE, _SPACE = 240, 15, 22
#: Graphviz is slow to lead edges around the nodes of a larger picture, so they pass behind.
_MOST_NODES_ROUTED = 150
_POINT = re.compile(r"(-?[\d.]+(?:e[-+]?\d+)?),(-?[\d.]+(?:e[-+]?\d+)?)")


def draw_training(graphs: AotGraphs) -> Canvas:
    canvas = Canvas(splines=True, esep="+5")
    forward, backward = graphs.forward.graph, graphs.backward.graph
    results = _returned(forward)[: graphs._convention.result_count]
    outputs = [("output", node) for node in results]
    hidden = _only_for_updates(forward, results, graphs.saved)
    left, down = _side(canvas, "forward", forward, "TB", outputs, hidden)
    gradients = zip(graphs.gradient_names, _returned(backward), strict=False)
    right, up = _side(canvas, "backward", backward, "BT", gradients, graphs.saved)
    middle = _put_side_by_side(canvas, left, right)

    # A card has the tensors that go to the same nodes.
    made = {node.name: node for node in forward.nodes}
    cards = collections.defaultdict(list)
    for node in backward.find_nodes(op="placeholder"):
        heads = tuple(up[user] for user in node.users if user in up)
        if heads and node.name in graphs.saved and (source := made[node.name]) in down:
            cards[heads].append(source)
    lines = {heads: _saved_lines(nodes) for heads, nodes in cards.items()}
    wanted = [
        (_place(canvas, down[nodes[-1]])[1] + _place(canvas, heads[0])[1]) / 2
        for heads, nodes in cards.items()
    ]
    heights = _spread(wanted, [_LINE * len(card) + _SPACE for card in lines.values()])
    for (heads, nodes), y in zip(cards.items(), heights, strict=True):
        card = canvas.node(rows(*lines[heads]), {**look.KEPT, "pos": f"{middle},{y}"})
        canvas.explain("saved for backward", str(look.KEPT["fillcolor"]))
        for tail in dict.fromkeys(down[node] for node in nodes):
            _curve(canvas, tail, card, arrow=False)
        for head in heads:
            _curve(canvas, card, head, arrow=True)
    return canvas


def _returned(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _only_for_updates(graph: fx.Graph, results: list[Any], saved: list[str]) -> set[str]:
    """The nodes that only give buffers their new values. Batch norms would fill the page."""
    shown = {node for node in results if isinstance(node, fx.Node)}
    for node in reversed(graph.nodes):
        is_effect = node.op == "call_function" and not node.users
        if node in shown or node.name in saved or is_effect or box_of(node) is not None:
            shown.update([node], node.all_input_nodes)
    return {node.name for node in graph.nodes if node not in shown}


def _saved_lines(nodes: list[fx.Node]) -> list[str]:
    """A line for each value, or one for many that are a module's state or one call's results."""
    groups = collections.defaultdict(list)
    for node in nodes:
        role, name = node.meta.get("fxkit_input", ("input", node.name))
        source = node.all_input_nodes[0] if is_unpacking(node) else node
        groups[source if role == "input" else None].append((name, node))
    lines = []
    for origin, group in groups.items():
        names = [name for name, _ in group]
        if len(group) >= MANY:
            title = summary_of(names) if origin is None else f"from {title_of(origin)}"
            lines.append((title, f"{len(group)} values"))
        else:
            lines += [
                (
                    f"from {title_of(origin)}" if origin and origin is not node else name,
                    shape_of(node),
                )
                for name, node in group
            ]
    return [
        text(name, size=10, longest=26) + text(f"  {detail}", size=10, colour=look.MUTED)
        for name, detail in lines
    ]


def _put_side_by_side(canvas: Canvas, left: Any, right: Any) -> float:
    """Make the two layouts the canvas's, and return the place of the middle between them."""
    import pygraphviz

    (width, height), (_, other_height) = _size(left), _size(right)
    top = max(height, other_height)
    _move(left, 0, (top - height) / 2)
    _move(right, width + _GAP, (top - other_height) / 2)
    sides = [re.sub(r"^[^{]*", "subgraph ", side.string()) for side in (left, right)]
    head = canvas.graph.string().rstrip().removesuffix("}")
    canvas.graph = pygraphviz.AGraph(string=f"{head}{''.join(sides)}}}")
    canvas.graph.has_layout = True
    return width + _GAP / 2


def _is_large(canvas: Canvas) -> bool:
    return bool(canvas.graph.number_of_nodes() > _MOST_NODES_ROUTED)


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
    caption = "" if direction == "TB" else "grad of "
    drawing = GraphDrawing(
        side, graph, frame, state=state, hidden=hidden, results=shown, caption=caption
    )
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


def _spread(wanted: list[float], sizes: list[int]) -> list[float]:
    """The heights nearest to those wanted at which cards of these sizes do not overlap."""
    heights, ceiling = list(wanted), -math.inf
    for index in sorted(range(len(wanted)), key=wanted.__getitem__):
        heights[index] = max(wanted[index], ceiling + sizes[index] / 2)
        ceiling = heights[index] + sizes[index] / 2
    shift = (sum(heights) - sum(wanted)) / max(len(wanted), 1)
    return [height - shift for height in heights]


def _curve(canvas: Canvas, tail: str, head: str, arrow: bool) -> None:
    (x, y, half), (other_x, other_y, other_half) = _place(canvas, tail), _place(canvas, head)
    start, tip = x + half, other_x - other_half
    end = tip - 6 * arrow
    middle = (start + end) / 2
    points = f"{start},{y} {middle},{y} {middle},{other_y} {end},{other_y}"
    position = f"e,{tip},{other_y} {points}" if arrow else points
    style = {"color": f"{look.SAVED}90", "style": "dashed", "dir": "forward" if arrow else "none"}
    if _is_large(canvas):
        style["pos"] = position
    canvas.edge(tail, head, **style)
