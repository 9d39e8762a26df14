"""What the export notes about each call of a box, to give it its ONNX nodes at the end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import onnx_ir as ir

#: The key, in a node's ``metadata_props``, of the name of the box that the node came from.
BOX_KEY = "fxkit.box"
#: The domain of a placeholder node. Its type is ``call_<number>``, so that no two are ever merged.
PENDING = "fxkit.pending"


class CallSite(NamedTuple):
    """One call of a box."""

    name: str
    #: Makes a model that does what the call does. Equal calls may give the same object.
    build: Callable[[], ir.Model]
    #: Whether the model's nodes take the place of the call. If not, it becomes a function.
    is_spliced: bool
    #: The ONNX attributes of the node that calls that function.
    attributes: Mapping[str, Any] = {}


def onnx_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ONNX can hold: numbers and strings, and lists of either. ``True`` becomes 1."""
    converted = {name: _as_attribute(value) for name, value in attributes.items()}
    return {name: value for name, value in converted.items() if value is not None}


def _as_attribute(value: Any) -> Any:
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else None
    if isinstance(value, float | str):
        return float(value) if isinstance(value, float) else str(value)
    if not isinstance(value, list | tuple):
        return None
    items = [_as_attribute(item) for item in value]
    kinds = set(map(type, items))
    if kinds == {int, float}:
        return [float(item) for item in items]
    return items if kinds in ({int}, {float}, {str}) else None
