"""Tracing with an example.

Real tensors flow through the model, and a ``TorchFunctionMode`` records what is done to them
(``run``). ``tensors`` knows the node behind each. Sizes and ``item()`` give numbers that record
their arithmetic (``numbers``, ``arithmetic``), and whatever Python learns of a value becomes a
guard (``reading``). ``objects`` finds the tensors in arguments and results.
"""

from fxkit._tracers.example.tracer import ExampleTracer

__all__ = ["ExampleTracer"]
