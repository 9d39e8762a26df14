"""Place things by hand on a canvas that Graphviz has laid out. Lengths are in points."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fxkit._inspect.draw import style
from fxkit._inspect.draw.canvas import Canvas

#: Graphviz is slow to lead edges around the nodes of a larger picture, so there they pass behind.
_MOST_NODES_ROUTED = 150
_POINTS_PER_INCH = 72
_ARROW_LENGTH = 6
#: A pair of coordinates in one of Graphviz's attributes.
_POINT = re.compile(r"(-?[\d.]+(?:e[-+]?\d+)?),(-?[\d.]+(?:e[-+]?\d+)?)")


class Position(NamedTuple):
    """The middle of a node, and half its width."""

    x: float
    y: float
    half_width: float


def position_of(canvas: Canvas, name: str) -> Position:
    """Where a node is."""
    attributes = canvas.graph.get_node(name).attr
    x, y = map(float, attributes["pos"].split(","))
    return Position(x, y, float(attributes["width"] or 0) * _POINTS_PER_INCH / 2)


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

    def shifted(point: re.Match[str]) -> str:
        return f"{float(point[1]) + right},{float(point[2]) + up}"

    tables = [item.attr for item in (*graph.nodes(), *graph.edges(keys=False))]
    for table in (*tables, *(cluster.graph_attr for cluster in _clusters(graph))):
        for key in ("pos", "lp", "bb"):
            if value := table.get(key):
                table[key] = _POINT.sub(shifted, value)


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
    direction = "forward" if arrow else "none"
    attributes = {"color": f"{style.SAVED}90", "style": "dashed", "dir": direction}
    if canvas.graph.number_of_nodes() > _MOST_NODES_ROUTED:
        left, right = position_of(canvas, tail), position_of(canvas, head)
        start, tip = left.x + left.half_width, right.x - right.half_width
        end = tip - _ARROW_LENGTH if arrow else tip
        middle = (start + end) / 2
        points = f"{start},{left.y} {middle},{left.y} {middle},{right.y} {end},{right.y}"
        attributes["pos"] = f"e,{tip},{right.y} {points}" if arrow else points
    canvas.edge(tail, head, **attributes)
