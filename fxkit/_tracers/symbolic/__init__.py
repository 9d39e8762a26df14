"""Tracing without an example."""
