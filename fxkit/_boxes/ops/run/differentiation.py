"""Gradients from running a function again under autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._compat.autograd import detached

#: The gradients of a call's operands, by position.
Gradients = dict[int, Tensor | None]


def differentiate(
    run: Callable[[Sequence[Any]], Sequence[Any]],
    operands: Sequence[Any],
    grads: Sequence[Tensor | None],
    needs: Sequence[int],
) -> Gradients:
    """Call ``run`` and return the gradients of the operands in ``needs``.

    ``grads`` has one entry for each of its results. If autograd is on, the gradients are
    differentiable in their turn.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            _input(operand, index in needs, create_graph)
            if isinstance(operand, Tensor)
            else operand
            for index, operand in enumerate(operands)
        ]
        pairs = [
            (value, grad)
            for value, grad in zip(run(inputs), grads, strict=True)
            if grad is not None and value.requires_grad
        ]
    if not pairs or not needs:
        return {}
    values, grads = zip(*pairs, strict=True)
    wanted = [inputs[index] for index in needs]
    found = torch.autograd.grad(values, wanted, grads, allow_unused=True, create_graph=create_graph)
    return dict(zip(needs, found, strict=True))


def _input(tensor: Tensor, is_needed: bool, create_graph: bool) -> Tensor:
    if create_graph and tensor.requires_grad:
        return tensor.view_as(tensor)  # The same tensor may be two operands.
    return detached(tensor).requires_grad_(is_needed)


def devices_of(operands: Sequence[Any]) -> list[torch.device] | None:
    """The accelerators whose generators a body with these operands may draw from.

    As for a checkpoint, those are the operands' own. If none is on an accelerator, the body must
    name its devices itself, so the answer is ``None``, which stands for all that are in use.
    """
    devices = [operand.device for operand in operands if isinstance(operand, Tensor)]
    return [device for device in dict.fromkeys(devices) if device.type != "cpu"] or None


class StateAtCall:
    """The Python state that a body finds in a call, and must find again if it runs a second time."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._reads = signature, signature.state_now()
        self._own: set[str] = set()

    def finish(self) -> None:
        """Call this after the first run. What that has changed itself is no setting."""
        self._own = {name for name, _ in self._reads.changes(self._signature.roots)}

    def check(self) -> None:
        for name, _ in self._reads.changes(self._signature.roots):
            if name not in self._own:
                raise self._signature.box.error(
                    f"must run again for its gradients, and {name} has changed since the call. "
                    "Change it after backward, or pass it as an argument."
                )
