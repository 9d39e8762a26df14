"""Draw forward going down and backward coming up, with the saved tensors between them.

Graphviz lays out each side alone, since together it would not keep them apart. The saved tensors
that go to the same backward nodes share one node, a card, which is placed by hand.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

from torch import fx

from fxkit._aot.graphs import AotGraphs
from fxkit._aot.split import INPUT_LABEL
from fxkit._boxes.marks import box_of
from fxkit._inspect.draw import geometry, style
from fxkit._inspect.draw.canvas import Canvas, rows, text
from fxkit._inspect.draw.describe import MANY, is_unpacking, shape_of, summary_of, title_of
from fxkit._inspect.draw.graphs import GraphDrawing

#: In points: the width of the middle column, a line on a card, and the rest of the card's room.
_GAP, _LINE_HEIGHT, _PADDING = 240, 15, 22
#: The name in the picture of each node of a graph.
Drawn = dict[fx.Node, str]


def draw_training(graphs: AotGraphs) -> Canvas:
    """A new canvas with both graphs of a training step."""
    canvas = Canvas(splines=True, esep="+5")
    forward, backward = graphs.forward.graph, graphs.backward.graph
    results = _returned(forward)[: graphs._convention.result_count]
    hidden = _only_for_updates(forward, results, graphs.saved)
    outputs = [("output", node) for node in results]
    left, in_forward = _side(canvas, forward, outputs, hidden, is_backward=False)
    gradients = zip(graphs.gradient_names, _returned(backward), strict=False)
    right, in_backward = _side(canvas, backward, gradients, graphs.saved, is_backward=True)
    middle = geometry.put_side_by_side(canvas, left, right, _GAP)

    by_name = {node.name: node for node in in_forward}
    cards = collections.defaultdict(list)
    for node in backward.find_nodes(op="placeholder"):
        heads = tuple(in_backward[user] for user in node.users if user in in_backward)
        if heads and node.name in graphs.saved and node.name in by_name:
            cards[heads].append(by_name[node.name])
    _draw_cards(canvas, cards, in_forward, middle)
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


def _side(
    canvas: Canvas,
    graph: fx.Graph,
    results: Iterable[tuple[str, Any]],
    hidden: Collection[str],
    *,
    is_backward: bool,
) -> tuple[Any, Drawn]:
    """Lay out one of the two graphs, in a frame, on a canvas of its own."""
    side = Canvas(canvas, rankdir="BT" if is_backward else "TB")
    frame = side.cluster(
        text("backward" if is_backward else "forward", size=16, bold=True),
        labeljust="c",
        labelloc="b" if is_backward else "t",  # Graphviz flips it with the direction.
        fillcolor="none",
        margin=12,
    )
    labels = {node.name: _label_of(node) for node in graph.find_nodes(op="placeholder")}
    drawing = GraphDrawing(
        side,
        graph,
        frame,
        state={node: name for node, (role, name) in labels.items() if role != "input"},
        hidden=hidden,
        results=[(name, node) for name, node in results if isinstance(node, fx.Node)],
        caption="grad of " if is_backward else "",
    )
    side.graph.layout("dot")
    return side.graph, drawing.drawn


def _label_of(node: fx.Node) -> tuple[str, str]:
    """The role and the name of a parameter or a buffer. All else counts as an input."""
    return node.meta.get(INPUT_LABEL, ("input", node.name))


def _draw_cards(
    canvas: Canvas, cards: dict[tuple[str, ...], list[fx.Node]], in_forward: Drawn, x: float
) -> None:
    """``cards`` has the saved nodes of forward, by the backward nodes that they go to."""
    lines = [_card_lines(nodes) for nodes in cards.values()]
    halfway = [
        sum(geometry.position_of(canvas, end).y for end in (in_forward[nodes[-1]], heads[0])) / 2
        for heads, nodes in cards.items()
    ]
    ys = geometry.spread(halfway, [_LINE_HEIGHT * len(card) + _PADDING for card in lines])
    for (heads, nodes), label, y in zip(cards.items(), lines, ys, strict=True):
        card = canvas.node(rows(*label), style.SAVED_NODE | {"pos": f"{x},{y}"})
        canvas.add_to_legend("saved for backward", style.SAVED_NODE["fillcolor"])
        for tail in dict.fromkeys(in_forward[node] for node in nodes):
            geometry.dashed_curve(canvas, tail, card, arrow=False)
        for head in heads:
            geometry.dashed_curve(canvas, card, head, arrow=True)


def _card_lines(nodes: list[fx.Node]) -> list[str]:
    """A line for each value, or one for many that are a module's state or one call's results."""
    by_call: dict[fx.Node | None, list[fx.Node]] = collections.defaultdict(list)
    for node in nodes:
        is_state = _label_of(node)[0] != "input"
        source = node.all_input_nodes[0] if is_unpacking(node) else node
        by_call[None if is_state else source].append(node)
    lines = []
    for call, group in by_call.items():
        names = [
            _label_of(node)[1] if call in (None, node) else f"from {title_of(call or node)}"
            for node in group
        ]
        if len(group) >= MANY:
            title = summary_of(names) if call is None else f"from {title_of(call)}"
            lines.append((title, f"{len(group)} values"))
        else:
            lines += zip(names, map(shape_of, group), strict=True)
    return [
        text(name, size=10, longest=26) + text(f"  {detail}", size=10, colour=style.MUTED)
        for name, detail in lines
    ]
