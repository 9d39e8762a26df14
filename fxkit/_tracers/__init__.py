"""Tracers that combine by inheritance, with a file for each.

``base`` drives a trace. ``runs`` calls the model once for each example and mode, either with
proxies (``symbolic``) or with real tensors (``example``). Each run writes one graph with the help
of ``recording``, and ``assembly`` merges the graphs and builds the module.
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
