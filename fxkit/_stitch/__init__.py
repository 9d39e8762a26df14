"""The whole graph of a model that Dynamo breaks into pieces.

``recording`` runs the model once under Dynamo, and writes all that happens into one flat graph.
``assemble`` cuts that graph into pieces and makes a module that calls them, and ``check`` compares
the module with the model. ``record`` takes these steps, and decides when to take them again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxkit._errors import FxkitError, checked_args, checked_kwargs
from fxkit._stitch.result import Link, Piece, Stitched

__all__ = ["Link", "Piece", "Stitched", "stitch"]


def stitch(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
) -> Stitched:
    """Run a model under Dynamo, and return its graphs, how they link, and one module of them all.

    The module shares the model's parameters and can be trained. It prints what the model would
    print, and raises ``GuardError`` for an input that takes another branch. The model, its inputs,
    the random generators and Dynamo are left as they were.

    Args:
        model: A module or a function.
        args: The positional arguments of an example call.
        kwargs: The keyword arguments of the example call.
        dynamic: Whether the module and its ONNX files take other sizes than the example's.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     print("largest:", y.max().item())
        ...     return y + x
        >>> stitched = fxkit.stitch(model, (torch.ones(2),), dynamic=True)
        >>> len(stitched.pieces)
        3
        >>> stitched.module(torch.zeros(3))
        largest: 0.0
        tensor([0., 0., 0.])
    """
    if isinstance(model, type):
        raise FxkitError(f"stitch takes a module or a function, not the class {model.__name__}.")
    if not callable(model):
        raise FxkitError(f"stitch takes a module or a function, not a {type(model).__name__}.")
    if args is None:
        raise FxkitError("stitch needs an example. Pass its arguments as a tuple, or () for none.")
    if not isinstance(dynamic, bool):
        raise FxkitError(f"dynamic is True or False, not a {type(dynamic).__name__}.")
    from fxkit._stitch.record import record  # It imports Dynamo.

    return record(model, checked_args(args), checked_kwargs(kwargs), dynamic)
