"""Keep an unused result of a compiled body from spoiling the gradients.

Eager autograd never visits it. A compiled backward gives it a gradient of zero, and zero times an
infinite slope is NaN. So when NaN comes out, the graph is differentiated again, uncompiled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.metadata import autocasting, current_autocast
from fxkit._boxes.ops.run.differentiation import differentiate
from fxkit._compat import dispatch
from fxkit._objects.isolation import RandomState, drawing_again

Grads = Sequence[Tensor | None]


class Fallback:
    """Is made before a call of a compiled graph, with what it takes to repeat that call."""

    def __init__(self, uncompiled: Callable[..., Sequence[Any]], args: Sequence[Any]) -> None:
        self._uncompiled = uncompiled
        # Detached, or an argument that is later updated from a result would keep itself alive.
        self._args: Sequence[Any] = [
            one.detach() if isinstance(one, Tensor) else one for one in args
        ]
        self._versions = self._current_versions()
        self._generators, self._autocast = RandomState(), current_autocast()
        #: For each output of the autograd node, its position among the graph's results.
        self._positions: dict[int, int] = {}

    def _current_versions(self) -> list[int]:
        return [dispatch.version(one) for one in self._args if isinstance(one, Tensor)]

    def watch(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        node = None
        for position, result in enumerate(results):
            is_new = isinstance(result, Tensor) and not any(result is one for one in args)
            if is_new and dispatch.is_custom_backward(result.grad_fn):
                node, self._positions[result.output_nr] = result.grad_fn, position
        if node is not None:
            node.register_hook(self._after_backward)

    def _after_backward(self, found: Grads, given: Grads) -> Grads | None:
        used = {output: grad for output, grad in enumerate(given) if grad is not None}
        is_repeatable = self._current_versions() == self._versions
        is_repeatable &= len(found) == len(self._versions)
        has_unused = bool(used) and used.keys() < self._positions.keys()
        again = None
        if is_repeatable and has_unused and any(g is not None and g.isnan().any() for g in found):
            again = self._differentiate(used, found)
        if not dispatch.backward_keeps_graph():
            self._args = ()
        return again

    def _differentiate(self, used: dict[int, Tensor], found: Grads) -> Grads:
        def run(inputs: Sequence[Any]) -> list[Tensor]:
            with autocasting(self._autocast):
                results = self._uncompiled(*inputs)
            return [results[self._positions[output]] for output in used]

        tensors = (index for index, one in enumerate(self._args) if isinstance(one, Tensor))
        grads = dict(zip(tensors, found, strict=True))
        needs = [index for index, grad in grads.items() if grad is not None]
        with drawing_again(self._generators), torch.no_grad():
            again = differentiate(run, self._args, list(used.values()), needs)
        return tuple(_mended(grad, again.get(index)) for index, grad in grads.items())


def _mended(grad: Tensor | None, true: Tensor | None) -> Tensor | None:
    """It stays a function of ``grad``, whose own backward raises instead of being lost."""
    return grad if grad is None else torch.where(grad.isnan(), 0 if true is None else true, grad)
