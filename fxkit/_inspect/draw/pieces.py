"""Draw a stitch: its pieces, the values that link them, and why each ended."""

from __future__ import annotations

import textwrap
from typing import Any

from fxkit._boxes.marks import box_of
from fxkit._inspect.draw import canvas as look
from fxkit._inspect.draw.canvas import Canvas, rows, text
from fxkit._inspect.draw.describe import shape_text, title_of
from fxkit._stitch.result import Piece, Stitched, break_source, break_summary, calls_of

_COMPILED: dict[str, Any] = {"fillcolor": "#e0f2fe", "color": "#0284c7", "margin": "0.15,0.08"}
_EAGER = _COMPILED | {"fillcolor": "#f3f4f6", "color": look.MUTED, "style": "rounded,filled,dashed"}
_MOST_CALLS_NAMED = 8


def draw_pieces(stitched: Stitched) -> Canvas:
    canvas = Canvas(ranksep=0.3, nodesep=0.4)
    makers = {name: canvas.node(rows(text(name, bold=True)), look.END) for name in stitched.inputs}

    def link(name: str, head: str) -> None:
        if name in makers:
            is_end = name in stitched.inputs or name.startswith("output_")
            shape = shape_text(stitched._examples.get(name))
            canvas.edge(makers[name], head, shape if is_end else f"{name}  {shape}".strip())

    for index, piece in enumerate(stitched.pieces):
        style = _COMPILED if piece.compiled else _EAGER
        canvas.explain(
            "compiled by Dynamo" if piece.compiled else "ran eagerly", style["fillcolor"]
        )
        card = canvas.node(_card(canvas, index, piece), style)
        for name in piece.inputs:
            link(name, card)
        makers |= dict.fromkeys(piece.outputs, card)
    for position, name in enumerate(stitched.outputs):
        title = f"output {position}" if len(stitched.outputs) > 1 else "output"
        link(name, canvas.node(rows(text(title, bold=True)), look.END))
    return canvas


def _card(canvas: Canvas, index: int, piece: Piece) -> str:
    calls, names = calls_of(piece), []
    for node in calls[:_MOST_CALLS_NAMED]:
        if is_box := box_of(node) is not None:
            canvas.explain("box", look.BOX, look.PAPER)
        names.append(text(title_of(node), size=11, bold=is_box, colour=look.BOX if is_box else ""))
    if len(calls) > _MOST_CALLS_NAMED:
        names.append(text(f"{len(calls) - _MOST_CALLS_NAMED} more", size=11, colour=look.MUTED))
    lines = [text(f"piece {index}", bold=True, size=13)]
    comma = text(", ", size=11)
    lines += [comma.join(names[start : start + 4]) for start in range(0, len(names), 4)]
    if piece.reason is not None:
        place, reason = break_summary(piece)
        source = f"{place}  {break_source(piece)}"
        lines.append(text(source, size=9, colour=look.BREAK, bold=True, longest=56))
        wrapped = textwrap.wrap(reason, 56, max_lines=3)
        lines += [text(line, size=9, colour=look.BREAK) for line in wrapped]
    return rows(*lines)
