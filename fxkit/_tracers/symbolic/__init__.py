"""Tracing without an example, in which proxies flow as in ``torch.fx.symbolic_trace``.

``run`` records the calls. ``proxies`` refuse or guard what FX's own get wrong without a word,
``constants`` looks after the real tensors that such a run has too, and ``optional_arguments``
finds the arguments for which ``None`` makes a difference.
"""
