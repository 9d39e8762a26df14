"""``fxkit.to_onnx``: ONNX in which a box is one node.

``import fxkit`` imports neither ONNX nor the rest of this package. ``conversion.py`` outlines
an export, and ``symbolics.py`` says how a ``symbolic`` is called.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fxkit._errors import FxkitError

if TYPE_CHECKING:
    from torch.onnx import ONNXProgram


def to_onnx(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any],
    path: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> ONNXProgram:
    """Export a model to ONNX with each box as one node, and write it to ``path`` if one is given.

    A box's node calls an ONNX function that holds its body, and has the box's
    :func:`attributes`. ``register_onnx``, or the ``symbolic`` of an ``autograd.Function``, gives
    the nodes instead. A guard becomes nodes that fail in the runtime. Prints and effects are left
    out, with a warning that names each line. A failed export leaves ``path`` as it was.

    A call that passes or returns objects, or has ``dynamic=True``, is exported as by
    :func:`export`, and the file has that program's names.

    Args:
        model: A module, a function, a traced or lowered module, or an ``ExportedProgram``.
        args: The positional arguments of an example call.
        path: Where to write the file.
        kwargs: The keyword arguments of the example call.
        options: Passed to ``torch.onnx.export``: ``opset_version``, ``dynamic_shapes``, ...

    Example:
        >>> @fxkit.wrap
        ... def swish(x):
        ...     return x * x.sigmoid()
        >>> program = fxkit.to_onnx(lambda x: swish(x).relu(), (torch.randn(3),))
        >>> [node.op_type for node in program.model.graph]
        ['swish', 'Relu']
    """
    require_extra()
    from fxkit._onnx.export import export

    return export(model, args, kwargs, path, options, is_example_real=True)


def require_extra() -> None:
    """Raise unless the packages for ONNX are installed."""
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise FxkitError(f"ONNX export needs {package}: pip install 'fxkit[onnx]'")


def export_pieces(stitched: Any, folder: os.PathLike[str], options: dict[str, Any]) -> Any:
    """What ``Stitched.to_onnx`` does."""
    require_extra()
    from fxkit._onnx import export

    return export.export_pieces(stitched, Path(folder), options)
