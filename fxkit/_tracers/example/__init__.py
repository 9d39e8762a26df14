"""Tracing with an example.

Real tensors flow through the model, and a ``TorchFunctionMode`` records what is done to them.
``run`` passes each event on: ``inputs`` gives the model its arguments, ``calls`` makes a call and
adds its node, and ``results`` finds the tensors in what it returns. What Python reads from a tensor
goes to ``reading``, ``options`` and ``builtins``. ``values`` knows the node behind each value.
"""

from fxkit._tracers.example.tracer import ExampleTracer

__all__ = ["ExampleTracer"]
