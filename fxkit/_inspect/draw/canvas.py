"""A Graphviz graph in fxkit's style, on which users' text is only ever text.

Labels are Graphviz's HTML-like markup. ``text`` escapes a string, and the rest takes only markup.
"""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable
from typing import Any

from fxkit._inspect.draw import style

_KEYS_PER_LINE = 5


def text(
    words: object, *, size: int = 0, colour: str = "", bold: bool = False, longest: int = 60
) -> str:
    """Markup that shows ``words`` as they are, shortened to ``longest`` characters."""
    plain = "".join(letter if letter.isprintable() else " " for letter in str(words)) or " "
    plain = plain if len(plain) <= longest else plain[: longest - 1] + "…"
    # Graphviz would put the node's name in place of \N, even in markup.
    markup = html.escape(plain).replace("\\", "\\\\").replace("]", "&#93;")
    markup = f"<b>{markup}</b>" if bold else markup
    font = (f' point-size="{size}"' if size else "") + (f' color="{colour}"' if colour else "")
    return f"<font{font}>{markup}</font>" if font else markup


def rows(*lines: str) -> str:
    """A label of several lines of markup. Empty ones are left out."""
    cells = "".join(f'<tr><td align="center">{line}</td></tr>' for line in lines if line)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def swatch(background: str, words: str, colour: str = style.TEXT, size: int = 10) -> str:
    """A table cell with a coloured background."""
    label = text(words, size=size, colour=colour, longest=200)
    return f'<td bgcolor="{background}" style="rounded" cellpadding="3">{label}</td>'


class Canvas:
    """Nodes, edges and clusters under generated names, and a legend of the colours in use."""

    def __init__(self, sharing_with: Canvas | None = None, **attributes: Any) -> None:
        """A canvas that will be merged into another shares its names, tag colours and legend."""
        import pygraphviz

        self.graph: Any = pygraphviz.AGraph(directed=True, strict=False, name="fxkit")
        spacing = {"ranksep": 0.16, "nodesep": 0.25, "pad": 0.15, "outputorder": "edgesfirst"}
        self.graph.graph_attr.update(style.FONT | spacing | attributes)
        self.graph.node_attr.update(style.FONT, shape="box", style="rounded,filled", fontsize=12)
        self.graph.node_attr.update(margin="0.12,0.04", height=0.3)
        self.graph.edge_attr.update(style.FONT, color=style.LINE, arrowsize=0.6, fontsize=9)
        self.graph.edge_attr.update(fontcolor=style.MUTED)
        self._numbers: itertools.count[int] = itertools.count()
        self._tag_colours: dict[str, str] = {}
        self._legend: dict[str, str] = {}
        if sharing_with is not None:
            self._numbers, self._legend = sharing_with._numbers, sharing_with._legend
            self._tag_colours = sharing_with._tag_colours

    def node(self, label: str, attributes: style.Style, within: Any = None) -> str:
        """Add a node, to a cluster if one is given, and return its name."""
        name = f"n{next(self._numbers)}"
        (self.graph if within is None else within).add_node(name, label=label, **attributes)
        return name

    def edge(self, tail: str, head: str, words: str = "", **attributes: Any) -> None:
        """Join two nodes, with plain text beside the line."""
        label = {"label": f"<{text(' ' + words)}>"} if words else {}
        self.graph.add_edge(tail, head, **label, **attributes)

    def cluster(self, label: str, within: Any = None, **attributes: Any) -> Any:
        """Add a frame, and return it for use as ``within``."""
        return (self.graph if within is None else within).add_subgraph(
            name=f"cluster{next(self._numbers)}", label=f"<{label}>", **style.CLUSTER | attributes
        )

    def add_to_legend(self, words: str, background: str, colour: str = style.TEXT) -> None:
        """Explain a colour, once however often this is called."""
        self._legend[words] = swatch(background, words, colour)

    def tag_colours(self, tags: Iterable[str]) -> list[str]:
        """The colour of each tag. A new tag gets the next one, and a place in the legend."""
        for tag in tags:
            if tag not in self._tag_colours:
                colour = style.TAG_COLOURS[len(self._tag_colours) % len(style.TAG_COLOURS)]
                self._tag_colours[tag] = colour
                self.add_to_legend(f"tag: {tag}", colour)
        return [self._tag_colours[tag] for tag in tags]

    def laid_out(self) -> Any:
        """The finished graph, ready to be rendered."""
        if keys := list(self._legend.values()):
            starts = range(0, len(keys), _KEYS_PER_LINE)
            lines = ("".join(keys[start : start + _KEYS_PER_LINE]) for start in starts)
            table = "".join(f"<tr>{line}</tr>" for line in lines)
            legend = f'<<table border="0" cellspacing="6">{table}</table>>'
            self.graph.graph_attr.update(label=legend, labelloc="b")
        # "nop2" keeps the positions that are there, and only leads the edges that have none.
        self.graph.layout("nop2" if self.graph.has_layout else "dot")
        return self.graph
