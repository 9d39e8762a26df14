"""Keep a function or module as one node, from torch.fx to AOTAutograd, Inductor and ONNX."""

from fxkit._aot.capture import aot_graphs
from fxkit._aot.graphs import AotGraphs
from fxkit._backend.backend import backend
from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._boxes.targets import box_of
from fxkit._boxes.wrap import wrap
from fxkit._errors import FxkitError, GuardError, LoweringError, TraceError
from fxkit._export.export import export
from fxkit._files.archive import load, save
from fxkit._graph.tags import tag_scope, tags
from fxkit._inspect.audit import AuditReport, AuditRow, audit
from fxkit._inspect.draw import draw
from fxkit._lowering.attributes import attributes
from fxkit._lowering.bodies import body
from fxkit._lowering.dissolve import dissolve
from fxkit._lowering.lower import lower
from fxkit._onnx.to_onnx import to_onnx
from fxkit._patch.patch import Patch, patch
from fxkit._recognize.recognize import recognize
from fxkit._stitch.result import Link, Piece, Stitched
from fxkit._stitch.stitch import stitch
from fxkit._stored import install_stored_paths as _install_stored_paths
from fxkit._tracers.policies import AssertTracer, AutowrapTracer, LeafTracer, TaggingTracer
from fxkit._tracers.tracer import ExampleTracer, Tracer, trace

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
    "Patch",
    "Piece",
    "Registry",
    "Stitched",
    "TaggingTracer",
    "TraceError",
    "Tracer",
    "aot_graphs",
    "attributes",
    "audit",
    "backend",
    "body",
    "box_of",
    "dissolve",
    "draw",
    "export",
    "load",
    "lower",
    "patch",
    "recognize",
    "save",
    "stitch",
    "tag_scope",
    "tags",
    "to_onnx",
    "trace",
    "wrap",
]

_install_stored_paths()
