"""Keep a function or module as one node, from torch.fx to AOTAutograd, Inductor and ONNX."""

from fxkit._aot import AotGraphs, aot_graphs
from fxkit._archive import load, save
from fxkit._audit import AuditReport, AuditRow, audit
from fxkit._box import Box
from fxkit._dissolve import dissolve
from fxkit._draw import draw
from fxkit._errors import FxkitError, GuardError, LoweringError, TraceError
from fxkit._lower import lower
from fxkit._marks import box_of
from fxkit._onnx import to_onnx
from fxkit._registry import Registry
from fxkit._stitch import Link, Piece, Stitched, stitch
from fxkit._tags import tag_scope, tags
from fxkit._tracers import (
    AssertTracer,
    AutowrapTracer,
    ExampleTracer,
    LeafTracer,
    TaggingTracer,
    Tracer,
    trace,
)
from fxkit._wrap import wrap

__all__ = [
    "AotGraphs",
    "AssertTracer",
    "AuditReport",
    "AuditRow",
    "AutowrapTracer",
    "Box",
    "ExampleTracer",
    "FxkitError",
    "GuardError",
    "LeafTracer",
    "Link",
    "LoweringError",
    "Piece",
    "Registry",
    "Stitched",
    "TaggingTracer",
    "TraceError",
    "Tracer",
    "aot_graphs",
    "audit",
    "box_of",
    "dissolve",
    "draw",
    "load",
    "lower",
    "save",
    "stitch",
    "tag_scope",
    "tags",
    "to_onnx",
    "trace",
    "wrap",
]
