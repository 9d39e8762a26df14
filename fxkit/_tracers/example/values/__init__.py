"""The values that flow in a run on an example, and the node behind each.

Tensors are real, and are looked up by identity (``tensors``). Sizes and ``item()`` give numbers
that record their own arithmetic (``numbers``, ``arithmetic``), and ``size_origins`` finds the sizes
that are equal. ``facts`` says what
a value depends on, from which ``decisions`` tells whether a branch on it needs a guard.
``leftovers`` is for what a second run finds in the model's caches, and ``lookup`` puts all of them
together.
"""
