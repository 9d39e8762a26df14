"""The few functions that are called from a layer below their own.

A result draws and exports itself, and a box calls its symbolic, although drawing and ONNX stand on
everything else. Each such call goes through this table, so the imports themselves have no cycle.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

_PATHS = {
    "call_with_symbolic": "fxkit._onnx.symbolics:call_with_symbolic",
    "export_pieces": "fxkit._onnx.to_onnx:export_pieces",
    "mimebundle": "fxkit._inspect.draw:mimebundle",
}


def late_bound(name: str) -> Callable[..., Any]:
    """Import and return one function of the table."""
    return pkgutil.resolve_name(_PATHS[name])
