"""What every kind of run needs to write a graph. Nothing here knows how the model is run.

``recorder`` adds nodes, guards and refusals, with ``observers`` to see the model's calls and
``call_stack`` to find its line. ``arguments`` turns Python values into the arguments of nodes, and
``text`` follows traced values into prints. ``interception`` holds the patches. ``signature``,
``tracked``, ``marks`` and ``torch_calls`` need no recorder, and ``stitch`` uses them too.
"""
