"""``fxkit.draw``: pictures of graphs, laid out by Graphviz.

``graphs.py``, ``training.py`` and ``pieces.py`` each draw one kind of result on a ``Canvas``, with
the words from ``describe.py`` and the colours from ``style.py``.
"""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from torch import fx
from torch.export import ExportedProgram

from fxkit._aot.graphs import AotGraphs
from fxkit._errors import FxkitError
from fxkit._inspect.draw.canvas import Canvas
from fxkit._inspect.draw.graphs import draw_graph
from fxkit._inspect.draw.pieces import draw_pieces
from fxkit._inspect.draw.training import draw_training
from fxkit._objects.files import replacing
from fxkit._stitch.result import Stitched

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
    if not _has_graphviz():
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
    if not _has_graphviz() or _size(thing) > _MOST_NODES_SHOWN:
        return {}
    return {"image/svg+xml": draw(thing)}


def _has_graphviz() -> bool:
    return importlib.util.find_spec("pygraphviz") is not None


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
