"""A Graphviz graph in fxkit's style: its colours, its escaping of text, and its geometry."""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

#: Attributes of a node, an edge or a cluster.
Style = dict[str, Any]

TEXT, MUTED, LINE, WHITE = "#1f2937", "#6b7280", "#9ca3af", "#ffffff"
BOX, ON_BOX, SAVED, BREAK = "#4f46e5", "#e0e7ff", "#d97706", "#b91c1c"
TAG_COLOURS = ("#a7f3d0", "#fde68a", "#bae6fd", "#fbcfe8", "#fed7aa", "#ddd6fe", "#d9f99d")
FONT: Style = {"fontname": "Helvetica", "fontcolor": TEXT}

CALL_NODE: Style = {"fillcolor": WHITE, "color": LINE}
BOX_NODE: Style = {"fillcolor": BOX, "color": "#312e81", "fontcolor": WHITE, "penwidth": 1.5}
#: An input or an output.
END_NODE: Style = {"fillcolor": "#374151", "color": "#374151", "fontcolor": WHITE}
#: A parameter or a buffer.
STATE_NODE: Style = {
    "fillcolor": "#f3f4f6",
    "color": "#e5e7eb",
    "margin": "0.07,0.03",
    "height": 0.2,
}
GUARD_NODE = STATE_NODE | {"fillcolor": WHITE, "color": LINE, "style": "rounded,dashed,filled"}
#: Tensors that are saved for backward.
SAVED_NODE: Style = {"fillcolor": "#fef3c7", "color": SAVED, "margin": "0.09,0.04", "height": 0.2}
#: The two kinds of piece of a stitch.
COMPILED_NODE: Style = {"fillcolor": "#e0f2fe", "color": "#0284c7", "margin": "0.15,0.08"}
EAGER_NODE = COMPILED_NODE | {
    "fillcolor": "#f3f4f6",
    "color": MUTED,
    "style": "rounded,filled,dashed",
}
CLUSTER: Style = {
    "style": "rounded,filled",
    "color": "#cbd5e1",
    "fillcolor": "#64748b0d",
    "labeljust": "l",
    "labelloc": "t",
    "fontsize": 10,
    "margin": 8,
}


# The graph itself, on which users' text is only ever text.
#
# Labels are Graphviz's HTML-like markup. `text` escapes a string, and the rest takes only markup.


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


def swatch(background: str, words: str, colour: str = TEXT, size: int = 10) -> str:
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
        self.graph.graph_attr.update(FONT | spacing | attributes)
        self.graph.node_attr.update(FONT, shape="box", style="rounded,filled", fontsize=12)
        self.graph.node_attr.update(margin="0.12,0.04", height=0.3)
        self.graph.edge_attr.update(FONT, color=LINE, arrowsize=0.6, fontsize=9)
        self.graph.edge_attr.update(fontcolor=MUTED)
        self._numbers: itertools.count[int] = itertools.count()
        self._tag_colours: dict[str, str] = {}
        self._legend: dict[str, str] = {}
        if sharing_with is not None:
            self._numbers, self._legend = sharing_with._numbers, sharing_with._legend
            self._tag_colours = sharing_with._tag_colours

    def node(self, label: str, attributes: Style, within: Any = None) -> str:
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
            name=f"cluster{next(self._numbers)}", label=f"<{label}>", **CLUSTER | attributes
        )

    def add_to_legend(self, words: str, background: str, colour: str = TEXT) -> None:
        """Explain a colour, once however often this is called."""
        self._legend[words] = swatch(background, words, colour)

    def tag_colours(self, tags: Iterable[str]) -> list[str]:
        """The colour of each tag. A new tag gets the next one, and a place in the legend."""
        for tag in tags:
            if tag not in self._tag_colours:
                colour = TAG_COLOURS[len(self._tag_colours) % len(TAG_COLOURS)]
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


# Place things by hand on a canvas that Graphviz has laid out. Lengths are in points.


#: A pair of coordinates in one of Graphviz's attributes.
_POINT = re.compile(r"(-?[\d.]+(?:e[-+]?\d+)?),(-?[\d.]+(?:e[-+]?\d+)?)")


def put_side_by_side(canvas: Canvas, left: Any, right: Any, gap: float) -> float:
    """Make two laid-out graphs the canvas's, and return the ``x`` of the middle of the gap."""
    import pygraphviz

    (left_width, left_height), (_, right_height) = _size(left), _size(right)
    height = max(left_height, right_height)
    _move(left, 0, (height - left_height) / 2)
    _move(right, left_width + gap, (height - right_height) / 2)
    # Graphviz cannot merge graphs with their clusters, so their texts become subgraphs of ours.
    sides = [re.sub(r"^[^{]*", "subgraph ", side.string()) for side in (left, right)]
    unclosed = canvas.graph.string().rstrip().removesuffix("}")
    canvas.graph = pygraphviz.AGraph(string=f"{unclosed}{''.join(sides)}}}")
    canvas.graph.has_layout = True
    return left_width + gap / 2


def _size(graph: Any) -> tuple[float, float]:
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))
    return width, height


def _clusters(graph: Any) -> Iterator[Any]:
    for cluster in graph.subgraphs():
        yield cluster
        yield from _clusters(cluster)


def _move(graph: Any, right: float, up: float) -> None:
    """Shift the positions of all nodes, edges, labels and bounding boxes."""
    tables = [item.attr for item in (*graph.nodes(), *graph.edges(keys=False))]
    for table in (*tables, *(cluster.graph_attr for cluster in _clusters(graph))):
        for key in ("pos", "lp", "bb"):
            if value := table.get(key):
                table[key] = _POINT.sub(
                    lambda p: f"{float(p[1]) + right},{float(p[2]) + up}", value
                )


def spread(wanted: list[float], heights: list[int]) -> list[float]:
    """The ``y``s nearest to the wanted ones at which nodes of these heights do not overlap."""
    found, top_so_far = list(wanted), -math.inf
    for index in sorted(range(len(wanted)), key=wanted.__getitem__):
        found[index] = max(wanted[index], top_so_far + heights[index] / 2)
        top_so_far = found[index] + heights[index] / 2
    mean_shift = (sum(found) - sum(wanted)) / max(len(wanted), 1)
    return [y - mean_shift for y in found]


def dashed_curve(canvas: Canvas, tail: str, head: str, *, arrow: bool) -> None:
    """Draw the edge of a saved tensor, from left to right."""
    canvas.edge(tail, head, color=f"{SAVED}90", style="dashed", dir="forward" if arrow else "none")
