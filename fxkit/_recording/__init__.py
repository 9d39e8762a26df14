"""What a run of the model needs to write a graph. Nothing here knows how the model is run.

``recorder`` adds nodes, guards and refusals, with ``observers`` to see the model's calls and
``call_stack`` to find its line. ``arguments`` turns Python values into the arguments of nodes.
``numbers`` and ``objects`` are the traced values that are no tensors, and ``arithmetic`` records
what is done to numbers. What no PyTorch mode reports reaches the ``listener`` of this thread
through ``patches`` and rewritten ``functions``.
"""
