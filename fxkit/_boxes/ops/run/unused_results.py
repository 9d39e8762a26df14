"""Keep an unused result of a compiled body from spoiling the gradients.

Take this body, of which the caller uses only the second result::

    def body(x):
        return (-x).sqrt(), x.sin()

Eager autograd never visits the square root. A compiled backward gives it a gradient of zero, and
zero times a slope of infinity or NaN is NaN. So when NaN comes out of a backward that had an unused
result, the graph is differentiated again, uncompiled. This can go once AOTAutograd skips the
results whose gradient is undefined.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.metadata import autocasting, current_autocast
from fxkit._boxes.ops.run.differentiation import devices_of, differentiate
from fxkit._compat import autograd, dispatch
from fxkit._objects.isolation import RandomState, drawing_again

Grads = Sequence[Tensor | None]
_CANNOT_MEND = (
    "A box with compile=True has a gradient of NaN, which may come from a result that nothing "
    "uses. Its arguments were written to, so it cannot run again to find out. Drop that result, or "
    "compile=True."
)


class UnusedResultGuard:
    """Holds what it takes to repeat one call of a compiled graph. Make it before that call."""

    def __init__(self, uncompiled: Callable[..., Sequence[Any]], args: Sequence[Any]) -> None:
        self._uncompiled = uncompiled
        # Detached, or an argument that is later updated from a result would keep itself alive.
        self._args: Sequence[Any] = [
            arg.detach() if isinstance(arg, Tensor) else arg for arg in args
        ]
        self._versions = dispatch.versions(self._args)
        self._generators, self._autocast = RandomState(devices_of(args)), current_autocast()
        #: For each output of the autograd node, its position among the graph's results.
        self._positions: dict[int, int] = {}

    def watch(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Put a hook on the autograd node that has made the results."""
        node = None
        for position, result in enumerate(results):
            is_new = isinstance(result, Tensor) and not any(result is arg for arg in args)
            if is_new and autograd.is_custom_backward(result.grad_fn):
                node, self._positions[result.output_nr] = result.grad_fn, position
        if node is not None:
            node.register_hook(self._after_backward)

    def _after_backward(self, input_grads: Grads, output_grads: Grads) -> Grads | None:
        """Gradients to use in place of ``input_grads``, or ``None`` if those are fine."""
        used = {output: grad for output, grad in enumerate(output_grads) if grad is not None}
        has_unused = bool(used) and used.keys() < self._positions.keys()
        is_repeatable = dispatch.versions(self._args) == self._versions
        is_repeatable &= len(input_grads) == len(self._versions)
        mended = None
        if has_unused and any(map(_has_nan, input_grads)):
            if is_repeatable:
                mended = self._differentiate_uncompiled(used, input_grads)
            else:
                warnings.warn(_CANNOT_MEND, stacklevel=1)
        if not autograd.backward_keeps_graph():
            self._args = ()
        return mended

    def _differentiate_uncompiled(self, used: dict[int, Tensor], input_grads: Grads) -> Grads:
        def run(inputs: Sequence[Any]) -> list[Tensor]:
            with autocasting(self._autocast):
                results = self._uncompiled(*inputs)
            return [results[self._positions[output]] for output in used]

        tensors = (index for index, arg in enumerate(self._args) if isinstance(arg, Tensor))
        grads = dict(zip(tensors, input_grads, strict=True))
        needs = [index for index, grad in grads.items() if grad is not None]
        with drawing_again(self._generators), torch.no_grad():
            true_grads = differentiate(run, self._args, list(used.values()), needs)
        return tuple(_without_nan(grad, true_grads.get(index)) for index, grad in grads.items())


def _has_nan(grad: Tensor | None) -> bool:
    return grad is not None and bool(grad.isnan().any())


def _without_nan(grad: Tensor | None, true_grad: Tensor | None) -> Tensor | None:
    """Take the NaNs of ``grad`` from ``true_grad``.

    The result stays a function of ``grad``, so that a second derivative raises and is not lost.
    """
    if grad is None:
        return None
    return torch.where(grad.isnan(), 0 if true_grad is None else true_grad, grad)
