"""Decide which operator each node becomes, and which nodes stay Python."""

from fxkit._lowering.planning.planner import Lowering, Planner, ValueOf, last_line_of

__all__ = ["Lowering", "Planner", "ValueOf", "last_line_of"]
