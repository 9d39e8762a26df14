"""Draw a stitch: its pieces, the values that link them, and why each ended."""

from __future__ import annotations

import textwrap

from fxkit._boxes.marks import box_of
from fxkit._inspect.draw import style
from fxkit._inspect.draw.canvas import Canvas, rows, text
from fxkit._inspect.draw.describe import shape_text, title_of
from fxkit._stitch.result import Piece, Stitched, break_source, break_summary, calls_of

_MOST_CALLS_NAMED = 8


def draw_pieces(stitched: Stitched) -> Canvas:
    """One node for each piece, with an edge for each value that passes between two."""
    canvas = Canvas(ranksep=0.3, nodesep=0.4)
    # The node that gives each value.
    sources = {
        name: canvas.node(rows(text(name, bold=True)), style.END_NODE) for name in stitched.inputs
    }

    def link(name: str, head: str) -> None:
        if name in sources:
            is_end = name in stitched.inputs or name.startswith("output_")
            shape = shape_text(stitched._examples.get(name))
            canvas.edge(sources[name], head, shape if is_end else f"{name}  {shape}".strip())

    for index, piece in enumerate(stitched.pieces):
        attributes = style.COMPILED_NODE if piece.compiled else style.EAGER_NODE
        canvas.add_to_legend(
            "compiled by Dynamo" if piece.compiled else "ran eagerly", attributes["fillcolor"]
        )
        drawn = canvas.node(_label(canvas, index, piece), attributes)
        for name in piece.inputs:
            link(name, drawn)
        sources |= dict.fromkeys(piece.outputs, drawn)
    for position, name in enumerate(stitched.outputs):
        title = f"output {position}" if len(stitched.outputs) > 1 else "output"
        link(name, canvas.node(rows(text(title, bold=True)), style.END_NODE))
    return canvas


def _label(canvas: Canvas, index: int, piece: Piece) -> str:
    """The piece's number, its first calls, and the graph break that ended it."""
    calls, names = calls_of(piece), []
    for node in calls[:_MOST_CALLS_NAMED]:
        if is_box := box_of(node) is not None:
            canvas.add_to_legend("box", style.BOX, style.WHITE)
        names.append(text(title_of(node), size=11, bold=is_box, colour=style.BOX if is_box else ""))
    if len(calls) > _MOST_CALLS_NAMED:
        names.append(text(f"{len(calls) - _MOST_CALLS_NAMED} more", size=11, colour=style.MUTED))
    lines = [text(f"piece {index}", bold=True, size=13)]
    comma = text(", ", size=11)
    lines += [comma.join(names[start : start + 4]) for start in range(0, len(names), 4)]
    if piece.reason is not None:
        place, reason = break_summary(piece)
        source = f"{place}  {break_source(piece)}"
        lines.append(text(source, size=9, colour=style.BREAK, bold=True, longest=56))
        wrapped = textwrap.wrap(reason, 56, max_lines=3)
        lines += [text(line, size=9, colour=style.BREAK) for line in wrapped]
    return rows(*lines)
