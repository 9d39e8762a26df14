"""A model's forward and backward graphs, as AOTAutograd traces them."""

from fxkit._lowering.aot.capture import aot_graphs
from fxkit._lowering.aot.graphs import AotGraphs

__all__ = ["AotGraphs", "aot_graphs"]
