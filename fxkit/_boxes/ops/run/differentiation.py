"""Gradients from running a function again under autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

#: By the position of the operand.
Gradients = dict[int, Tensor | None]


def differentiate(
    run: Callable[[Sequence[Any]], Sequence[Any]],
    operands: Sequence[Any],
    grads: Sequence[Tensor | None],
    needs: Sequence[int],
) -> Gradients:
    """Differentiate ``run``. The gradients are differentiable too if autograd is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            _input(one, index in needs, create_graph) if isinstance(one, Tensor) else one
            for index, one in enumerate(operands)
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


def detached(tensor: Tensor) -> Tensor:
    """It keeps the attributes that libraries put on parameters, such as a scale."""
    twin = tensor.detach()
    if type(tensor) in (Tensor, nn.Parameter) and vars(tensor):
        vars(twin).update(vars(tensor))
    return twin
