"""Check a registered backward against finite differences of the body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops import call_eagerly, signature_of
from fxkit._inspect.audit.calls import Called
from fxkit._inspect.audit.trial import tensors_in
from fxkit._objects.isolation import RandomState

#: For each precision: the size of a step, and the relative error that is allowed.
_SETTINGS = {torch.float64: (1e-6, 1e-4), torch.float32: (1e-2, 3e-2)}
_DIRECTIONS = 3


def wrong_gradient(called: Called) -> str:
    """What is wrong with the box's gradient at its first call, or nothing."""
    try:
        return _compare(called, torch.float64)
    except (RuntimeError, TypeError, ValueError):  # The body may be written for float32 alone.
        return _compare(called, torch.float32)


def _compare(called: Called, dtype: torch.dtype) -> str:
    signature, operands = signature_of(called.box, called.args, called.kwargs)
    floating = [index for index in signature.tensors if operands[index].is_floating_point()]
    needs = [index for index in floating if operands[index].requires_grad]
    buffers = signature.form.buffer_slots()
    checked = [index for index in floating if index not in buffers]
    operands = [one.detach().to(dtype) if i in floating else one for i, one in enumerate(operands)]
    generators, noise = RandomState(), torch.Generator().manual_seed(0)

    def results(run: Any, values: Sequence[Any]) -> list[Tensor]:
        generators.restore()
        copies = [one.clone() if isinstance(one, Tensor) else one for one in values]
        return [one for one in tensors_in(run(copies)) if one.is_floating_point()]

    def random_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=noise, dtype=torch.float64).to(tensor)

    inputs = [
        one.clone().requires_grad_() if i in checked else one for i, one in enumerate(operands)
    ]
    outputs = results(lambda values: call_eagerly(signature, values), inputs)
    weights = [random_like(one) for one in outputs]
    if not outputs or not checked:
        return ""
    grads = torch.autograd.grad(outputs, [inputs[i] for i in checked], weights, allow_unused=True)

    def height(index: int, moved: Tensor) -> float:
        with torch.no_grad():
            found = results(signature.run_body, [*operands[:index], moved, *operands[index + 1 :]])
        return sum(float((a.double() * b).sum()) for a, b in zip(found, weights, strict=True))

    is_exact = all(one.dtype is torch.float64 for one in outputs)
    step, tolerance = _SETTINGS[dtype if is_exact else torch.float32]
    for index, grad in zip(checked, grads, strict=True):
        if grad is None and index not in needs:
            continue  # The model asks for no gradient there.
        misses = []
        for _ in range(_DIRECTIONS):
            point, direction = operands[index], random_like(operands[index])
            rise = height(index, point + step * direction) - height(index, point - step * direction)
            numerical = rise / (2 * step)
            claimed = 0.0 if grad is None else float((grad * direction).sum())
            scale = max(abs(numerical), 0.0 if grad is None else float(grad.norm()), step)
            if not abs(claimed - numerical) <= tolerance * scale:
                misses.append((claimed, numerical))
        if len(misses) > _DIRECTIONS // 2:  # One direction may cross a kink.
            return (
                f"For {signature.form.names[index]}, register_backward gives the slope "
                f"{misses[0][0]:.4g} where finite differences give {misses[0][1]:.4g}. Correct it, "
                "unless it differs on purpose, as a straight-through estimator does."
            )
    return ""
