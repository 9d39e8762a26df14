"""Tracers that combine by inheritance, with a file for each.

``base`` drives a trace. ``runs`` calls the model once for each example and mode, either with
proxies (``symbolic``) or with real tensors (``example``). Each run writes one graph with the help
of ``recording``, and ``assembly`` merges the graphs and builds the module.
"""
