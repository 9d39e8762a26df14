"""``fxkit.draw``: pictures of graphs, laid out by Graphviz.

``graphs.py`` draws one graph on a ``Canvas``. Stitches and training graphs are drawn here.
"""

from __future__ import annotations

import collections
import importlib.util
import linecache
import os
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxkit._aot.graphs import INPUT_LABEL, AotGraphs
from fxkit._boxes.targets import box_of
from fxkit._errors import FxkitError
from fxkit._files.writing import replacing
from fxkit._graph.outline import INPUTS, reachable
from fxkit._inspect.canvas import (
    BOX,
    BREAK,
    COMPILED_NODE,
    EAGER_NODE,
    END_NODE,
    MUTED,
    SAVED_NODE,
    WHITE,
    Canvas,
    dashed_curve,
    put_side_by_side,
    rows,
    spread,
    text,
)
from fxkit._inspect.graphs import (
    MANY,
    GraphDrawing,
    draw_graph,
    is_unpacking,
    shape_of,
    shape_text,
    summary_of,
    title_of,
)
from fxkit._stitch.result import Piece, Stitched, break_summary, calls_of

Drawable = fx.Graph | fx.GraphModule | ExportedProgram | AotGraphs | Stitched
_FORMATS = ("svg", "png", "pdf")
#: A notebook shows larger results as text, since nobody asked to wait for their picture.
_MOST_NODES_SHOWN = 600


def draw(thing: Drawable, path: str | os.PathLike[str] | None = None) -> str:
    """Draw a graph, training graphs or a stitch, and return the picture as SVG text.

    Boxes stand out, tags have colours, modules are clusters and edges carry shapes.

    Args:
        thing: An ``fx.Graph``, a ``GraphModule``, an ``ExportedProgram``, or the result of
            ``aot_graphs`` or ``stitch``.
        path: A file to write too. Its suffix is ``.svg``, ``.png`` or ``.pdf``.

    Example:
        >>> traced = fxkit.trace(nn.Sequential(nn.Linear(4, 2)), tags={"dense": nn.Linear})
        >>> "dense" in fxkit.draw(traced)
        True
    """
    if not isinstance(path, str | os.PathLike | None):
        raise FxkitError(f"path is a file name such as 'graph.svg', not {path!r}.")
    if not isinstance(thing, Drawable):
        raise FxkitError(
            f"Cannot draw a {type(thing).__name__}. Capture a graph first, with fxkit.trace, "
            "fxkit.aot_graphs or fxkit.stitch."
        )
    suffix = "svg" if path is None else Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise FxkitError(f"Cannot draw to {str(path)!r}: end the name with .svg, .png or .pdf.")
    if not importlib.util.find_spec("pygraphviz"):
        raise FxkitError("Drawing needs pygraphviz: pip install 'fxkit[draw]'")
    picture = _canvas_of(thing).laid_out()
    svg: bytes = picture.draw(format="svg")
    if path is not None:
        if suffix == "png":  # Sharp on a slide, and at most 11,520 pixels a side.
            picture.graph_attr.update(dpi=144, size="80,80")
        with replacing(path) as scratch:
            scratch.write_bytes(svg if suffix == "svg" else picture.draw(format=suffix))
    return svg.decode()


def mimebundle(thing: Drawable) -> dict[str, str]:
    """What a notebook shows for a result, besides the text that it falls back on."""
    if not importlib.util.find_spec("pygraphviz") or _size(thing) > _MOST_NODES_SHOWN:
        return {}
    return {"image/svg+xml": draw(thing)}


def _size(thing: Drawable) -> int:
    if isinstance(thing, Stitched):
        return len(thing.pieces)
    if isinstance(thing, AotGraphs):
        return _size(thing.forward) + _size(thing.backward)
    return len((thing if isinstance(thing, fx.Graph) else thing.graph).nodes)


def _canvas_of(thing: Drawable) -> Canvas:
    if isinstance(thing, Stitched):
        return draw_pieces(thing)
    if isinstance(thing, AotGraphs):
        return draw_training(thing)
    return draw_graph(thing)


# Draw a stitch: its pieces, the values that link them, and why each ended.


_MOST_CALLS_NAMED = 8


def draw_pieces(stitched: Stitched) -> Canvas:
    """One node for each piece, with an edge for each value that passes between two."""
    canvas = Canvas(ranksep=0.3, nodesep=0.4)
    # The node that gives each value.
    sources = {name: canvas.node(rows(text(name, bold=True)), END_NODE) for name in stitched.inputs}

    def link(name: str, head: str) -> None:
        if name in sources:
            is_end = name in stitched.inputs or name.startswith("output_")
            shape = shape_text(stitched._examples.get(name))
            canvas.edge(sources[name], head, shape if is_end else f"{name}  {shape}".strip())

    for index, piece in enumerate(stitched.pieces):
        attributes = COMPILED_NODE if piece.compiled else EAGER_NODE
        canvas.add_to_legend(
            "compiled by Dynamo" if piece.compiled else "ran eagerly", attributes["fillcolor"]
        )
        drawn = canvas.node(_label(canvas, index, piece), attributes)
        for name in piece.inputs:
            link(name, drawn)
        sources |= dict.fromkeys(piece.outputs, drawn)
    for position, name in enumerate(stitched.outputs):
        title = f"output {position}" if len(stitched.outputs) > 1 else "output"
        link(name, canvas.node(rows(text(title, bold=True)), END_NODE))
    return canvas


def _label(canvas: Canvas, index: int, piece: Piece) -> str:
    """The piece's number, its first calls, and the graph break that ended it."""
    calls, names = calls_of(piece), []
    for node in calls[:_MOST_CALLS_NAMED]:
        if is_box := box_of(node) is not None:
            canvas.add_to_legend("box", BOX, WHITE)
        names.append(text(title_of(node), size=11, bold=is_box, colour=BOX if is_box else ""))
    if len(calls) > _MOST_CALLS_NAMED:
        names.append(text(f"{len(calls) - _MOST_CALLS_NAMED} more", size=11, colour=MUTED))
    lines = [text(f"piece {index}", bold=True, size=13)]
    comma = text(", ", size=11)
    lines += [comma.join(names[start : start + 4]) for start in range(0, len(names), 4)]
    if piece.reason is not None:
        place, reason = break_summary(piece)
        source = f"{place}  {linecache.getline(piece.filename or '', piece.lineno or 0).strip()}"
        lines.append(text(source, size=9, colour=BREAK, bold=True, longest=56))
        wrapped = textwrap.wrap(reason, 56, max_lines=3)
        lines += [text(line, size=9, colour=BREAK) for line in wrapped]
    return rows(*lines)


# Draw forward going down and backward coming up, with the saved tensors between them.
#
# Graphviz lays out each side alone, since together it would not keep them apart. The saved tensors
# that go to the same backward nodes share one node, a card, which is placed by hand.


#: In points: the width of the middle column, a line on a card, and the rest of the card's room.
_GAP, _LINE_HEIGHT, _PADDING = 240, 15, 22
#: Graphviz is slow to lead edges around the nodes of a larger picture, so there they pass behind.
_MOST_NODES_ROUTED = 150
#: The name in the picture of each node of a graph.
Drawn = dict[fx.Node, str]


def draw_training(graphs: AotGraphs) -> Canvas:
    """A new canvas with both graphs of a training step."""
    canvas = Canvas(splines=_size(graphs) <= _MOST_NODES_ROUTED, esep="+5")
    forward, backward = graphs.forward.graph, graphs.backward.graph
    results = _returned(forward)[: graphs._convention.result_count]
    hidden = _only_for_updates(forward, results, graphs.saved)
    outputs = [("output", node) for node in results]
    left, in_forward = _side(canvas, forward, outputs, hidden, is_backward=False)
    gradients = zip(graphs.gradient_names, _returned(backward), strict=False)
    right, in_backward = _side(canvas, backward, gradients, graphs.saved, is_backward=True)
    middle = put_side_by_side(canvas, left, right, _GAP)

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
    ends = (n for n in graph.nodes if n in results or n.name in saved or box_of(n) is not None)
    shown = reachable(
        [*ends, *(n for n in graph.nodes if n.op == "call_function" and not n.users)], INPUTS
    )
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
    ends = ((in_forward[nodes[-1]], heads[0]) for heads, nodes in cards.items())
    halfway = [
        sum(float(canvas.graph.get_node(end).attr["pos"].split(",")[1]) for end in pair) / 2
        for pair in ends
    ]
    ys = spread(halfway, [_LINE_HEIGHT * len(card) + _PADDING for card in lines])
    for (heads, nodes), label, y in zip(cards.items(), lines, ys, strict=True):
        card = canvas.node(rows(*label), SAVED_NODE | {"pos": f"{x},{y}"})
        canvas.add_to_legend("saved for backward", SAVED_NODE["fillcolor"])
        for tail in dict.fromkeys(in_forward[node] for node in nodes):
            dashed_curve(canvas, tail, card, arrow=False)
        for head in heads:
            dashed_curve(canvas, card, head, arrow=True)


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
        text(name, size=10, longest=26) + text(f"  {detail}", size=10, colour=MUTED)
        for name, detail in lines
    ]
