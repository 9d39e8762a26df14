"""A model's forward and backward graphs, as AOTAutograd traces them."""

from fxkit._aot.capture import aot_graphs
from fxkit._aot.graphs import AotGraphs

__all__ = ["AotGraphs", "aot_graphs"]
