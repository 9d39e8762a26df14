"""A Graphviz graph with fxkit's look, on which users' text is only ever text."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable
from typing import Any

INK, MUTED, LINE, PAPER = "#1f2937", "#6b7280", "#9ca3af", "#ffffff"
BOX, SAVED, BREAK, ENDS = "#4f46e5", "#d97706", "#b91c1c", "#374151"
_TAG_COLOURS = ("#a7f3d0", "#fde68a", "#bae6fd", "#fbcfe8", "#fed7aa", "#ddd6fe", "#d9f99d")
_FONT = {"fontname": "Helvetica", "fontcolor": INK}

#: The kinds of node.
PLAIN = {"fillcolor": PAPER, "color": LINE}
BOXED = {"fillcolor": BOX, "color": "#312e81", "fontcolor": PAPER, "penwidth": 1.5}
END = {"fillcolor": ENDS, "color": ENDS, "fontcolor": PAPER}
STATE = {"fillcolor": "#f3f4f6", "color": "#e5e7eb", "margin": "0.07,0.03", "height": 0.2}
GUARD = STATE | {"fillcolor": PAPER, "color": LINE, "style": "rounded,dashed,filled"}
KEPT = {"fillcolor": "#fef3c7", "color": SAVED, "margin": "0.09,0.04", "height": 0.2}


def text(
    words: object, *, size: int = 0, colour: str = "", bold: bool = False, longest: int = 60
) -> str:
    """Markup that shows ``words`` as they are, shortened to ``longest`` characters."""
    plain = "".join(c if c.isprintable() else " " for c in str(words)) or " "
    plain = plain if len(plain) <= longest else plain[: longest - 1] + "…"
    # Graphviz would put the node's name in place of \N, even in markup.
    markup = html.escape(plain).replace("\\", "\\\\").replace("]", "&#93;")
    markup = f"<b>{markup}</b>" if bold else markup
    font = (f' point-size="{size}"' if size else "") + (f' color="{colour}"' if colour else "")
    return f"<font{font}>{markup}</font>" if font else markup


def rows(*lines: str, align: str = "center") -> str:
    """A label of several lines of markup. Empty ones are left out."""
    cells = "".join(f'<tr><td align="{align}">{line}</td></tr>' for line in lines if line)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def swatch(colour: str, words: str, ink: str = INK, size: int = 10) -> str:
    """A table cell with a coloured ground."""
    label = text(words, size=size, colour=ink, longest=200)
    return f'<td bgcolor="{colour}" style="rounded" cellpadding="3">{label}</td>'


class Canvas:
    """Nodes, edges and clusters under made-up names, and a legend of the colours in use."""

    def __init__(self, sharing_with: Canvas | None = None, **attributes: Any) -> None:
        import pygraphviz

        self.graph: Any = pygraphviz.AGraph(directed=True, strict=False, name="fxkit")
        spacing = {"ranksep": 0.16, "nodesep": 0.25, "pad": 0.15}
        self.graph.graph_attr.update(_FONT | spacing | {"outputorder": "edgesfirst"} | attributes)
        self.graph.node_attr.update(
            _FONT, shape="box", style="rounded,filled", fontsize=12, margin="0.12,0.04", height=0.3
        )
        self.graph.edge_attr.update(_FONT, color=LINE, arrowsize=0.6, fontsize=9, fontcolor=MUTED)
        self._numbers: itertools.count[int] = (
            sharing_with._numbers if sharing_with else itertools.count()
        )
        self._tags: dict[str, str] = sharing_with._tags if sharing_with else {}
        self._keys: dict[str, str] = sharing_with._keys if sharing_with else {}

    def node(self, label: str, look: dict[str, Any], within: Any = None) -> str:
        name = f"n{next(self._numbers)}"
        (self.graph if within is None else within).add_node(name, label=label, **look)
        return name

    def edge(self, tail: str, head: str, words: str = "", **look: Any) -> None:
        label = {"label": f"<{text(' ' + words)}>"} if words else {}
        self.graph.add_edge(tail, head, **label, **look)

    def cluster(self, label: str, within: Any = None, **look: Any) -> Any:
        plain = {"style": "rounded,filled", "color": "#cbd5e1", "fillcolor": "#64748b0d"}
        return (self.graph if within is None else within).add_subgraph(
            name=f"cluster{next(self._numbers)}",
            label=f"<{label}>",
            **plain | {"labeljust": "l", "labelloc": "t", "fontsize": 10, "margin": 8} | look,
        )

    def explain(self, words: str, colour: str, ink: str = INK) -> None:
        """Add to the legend."""
        self._keys[words] = swatch(colour, words, ink)

    def tag_colours(self, tags: Iterable[str]) -> list[str]:
        for tag in tags:
            if tag not in self._tags:
                self._tags[tag] = _TAG_COLOURS[len(self._tags) % len(_TAG_COLOURS)]
                self.explain(f"tag: {tag}", self._tags[tag])
        return [self._tags[tag] for tag in tags]

    def laid_out(self) -> Any:
        """The finished graph, ready to be rendered."""
        if keys := list(self._keys.values()):
            lines = ("".join(keys[start : start + 5]) for start in range(0, len(keys), 5))
            table = "".join(f"<tr>{line}</tr>" for line in lines)
            legend = f'<<table border="0" cellspacing="6">{table}</table>>'
            self.graph.graph_attr.update(label=legend, labelloc="b")
        self.graph.layout("nop2" if self.graph.has_layout else "dot")
        return self.graph
