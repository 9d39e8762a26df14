"""Tools for looking at graphs: ``audit`` and ``draw``."""
