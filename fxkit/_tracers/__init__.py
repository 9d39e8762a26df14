"""Tracers that combine by inheritance.

``base`` drives a trace. A ``Capture`` holds what its runs share. Each ``Run`` (``symbolic``, or
``example.run``) calls the model once and records one graph. ``variants`` makes a run for each
example and mode and merges their graphs, and ``assembly`` builds the module.
"""

from fxkit._tracers.asserts import AssertTracer
from fxkit._tracers.autowrap import AutowrapTracer
from fxkit._tracers.example import ExampleTracer
from fxkit._tracers.leaf import LeafTracer
from fxkit._tracers.tagging import TaggingTracer
from fxkit._tracers.tracer import Tracer, trace

__all__ = [
    "AssertTracer",
    "AutowrapTracer",
    "ExampleTracer",
    "LeafTracer",
    "TaggingTracer",
    "Tracer",
    "trace",
]
