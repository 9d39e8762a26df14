"""The whole graph of a model that Dynamo breaks into pieces.

One call of the model is recorded on a flat tape (``tape``): Dynamo's graphs by ``recorder``, the
eager work between them by ``eager`` and ``wholes``, and its two ends by ``boundary``. ``assemble``
cuts the tape into pieces, and ``check`` compares the result with the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxkit._errors import FxkitError
from fxkit._stitch.result import Link, Piece, Stitched

__all__ = ["Link", "Piece", "Stitched", "stitch"]


def stitch(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Stitched:
    """Run a model under Dynamo, and return its graphs, how they link, and one module of them all.

    The module shares the model's parameters and can be trained. It prints what the model printed,
    and raises ``GuardError`` for an input that takes another branch or has another size. The model,
    its inputs, the random generators and Dynamo are left as they were.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     print("largest:", y.max().item())
        ...     return y + x
        >>> stitched = fxkit.stitch(model, (torch.ones(2),))
        >>> len(stitched.pieces)
        3
        >>> stitched.module(torch.zeros(2))
        largest: 0.0
        tensor([0., 0.])
    """
    if not callable(model) or isinstance(model, type):
        raise FxkitError(f"stitch takes a module or a function, not a {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise FxkitError(f"args is a tuple, not a {type(args).__name__}: stitch(model, (x,)).")
    if not isinstance(kwargs, Mapping | None):
        raise FxkitError(
            f"kwargs is a dict of the model's keyword arguments, not a {type(kwargs).__name__}."
        )
    from fxkit._stitch.record import record  # It imports Dynamo.

    return record(model, tuple(args), dict(kwargs or {}))
