"""What ``stitch`` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import fx

from fxkit._boxes.sketch import Sketch
from fxkit._errors import FxkitError
from fxkit._graph.runtime import guard
from fxkit._late_bound import late_bound
from fxkit._stored import stored

#: In the ``meta`` of ``Stitched.module``: for each value by name, the dimensions that may vary.
DYNAMIC_DIMS = "fxkit_dynamic_dims"


@stored("Link")
class Link(NamedTuple):
    """Result ``output`` of piece ``producer`` is argument ``input`` of piece ``consumer``.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     print("halfway")
        ...     return y.cos()
        >>> fxkit.stitch(model, (torch.ones(2),)).links
        (Link(producer=0, output=0, consumer=1, input=0),)
    """

    producer: int
    output: int
    consumer: int
    input: int


@stored("Piece")
@dataclass(frozen=True, eq=False)
class Piece:
    """The calls that Dynamo puts into one graph, or the tensor work that it leaves to run eagerly.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     return y if y.sum() > 0 else -y
        >>> first = fxkit.stitch(model, (torch.ones(2),)).pieces[0]
        >>> first.compiled, first.inputs, "branching" in first.reason
        (True, ('x',), True)
    """

    #: It takes parameters and buffers as arguments, as Dynamo's graphs do, and returns a tuple.
    module: fx.GraphModule = field(repr=False)
    compiled: bool
    #: The break that ended it, if one did.
    reason: str | None
    filename: str | None
    lineno: int | None
    #: The names of its arguments and results. A value has the same name in every piece.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@stored("Stitched")
@dataclass(frozen=True, eq=False, repr=False)
class Stitched:
    """A model's pieces, how they link, and the module that runs them all. It prints as a table.

    Example:
        >>> stitched = fxkit.stitch(lambda x: x.sin() * x.sum().item(), (torch.ones(2),))
        >>> [piece.compiled for piece in stitched.pieces]
        [True, False, True]
        >>> stitched.module(torch.zeros(2))
        tensor([0., 0.])
    """

    pieces: tuple[Piece, ...]
    links: tuple[Link, ...]
    module: fx.GraphModule
    #: The names of the model's tensor inputs, and of the values in its flattened result.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: What each value looked like. Any other name is an attribute of ``module``.
    _examples: dict[str, Sketch]
    #: The line that reads a tensor which an earlier piece changed through an alias, if one does.
    _aliased_at: str | None

    def to_onnx(self, folder: str | os.PathLike[str], **options: Any) -> list[Path]:
        """Write one ONNX file for each piece, and return their paths in order.

        A value has one name in all files: the model's inputs are named as in ``forward``, and its
        flattened results ``output_0``, ``output_1``, ... ``options`` are those of ``to_onnx``.
        """
        if not isinstance(folder, str | os.PathLike):
            raise FxkitError(f"folder is the path of a folder, not a {type(folder).__name__}.")
        return late_bound("export_pieces")(self, Path(folder), options)

    def __repr__(self) -> str:
        table = [("piece", "kind", "calls", "takes", "ended by")]
        for index, piece in enumerate(self.pieces):
            producers = sorted({link.producer for link in self.links if link.consumer == index})
            takes = [name for name in piece.inputs if name in self.inputs]
            takes += [f"piece {producer}" for producer in producers]
            kind = "compiled" if piece.compiled else "eager"
            row = (str(index), kind, str(len(calls_of(piece))), _brief(", ".join(takes), 32))
            table.append((*row, _brief(": ".join(filter(None, break_summary(piece))), 100)))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return late_bound("mimebundle")(self)


def calls_of(piece: Piece) -> list[fx.Node]:
    """The nodes of a piece that do the model's work."""
    return [
        node
        for node in piece.module.graph.nodes
        if node.op.startswith("call_") and "stack_trace" in node.meta and node.target is not guard
    ]


def break_summary(piece: Piece) -> tuple[str, str]:
    """The place of the break that ended a piece, and the first sentence of its reason."""
    place = f"{os.path.basename(piece.filename)}:{piece.lineno}" if piece.filename else ""
    return place, (piece.reason or "").partition("\n")[0]


def _brief(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."
