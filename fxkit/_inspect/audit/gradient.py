"""Check a registered backward against finite differences of the body.

The results are reduced to one number with random weights. For each operand, the slope of that
number along a few random directions is then found twice: from the registered gradient, and from
running the body a small step to either side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature, signature_of
from fxkit._boxes.ops.infer.real_runs import MadeUpRuns
from fxkit._boxes.ops.run.eager import call_eagerly
from fxkit._inspect.audit.calls import FirstCall
from fxkit._inspect.audit.trial import quietly, tensors_in
from fxkit._objects.dry_run import dry_run
from fxkit._objects.isolation import RandomState


class _Precision(NamedTuple):
    step: float
    #: The relative error that is allowed.
    tolerance: float


_PRECISIONS = {torch.float64: _Precision(1e-6, 1e-4), torch.float32: _Precision(1e-2, 3e-2)}
_DIRECTIONS = 3


class CannotCheck(Exception):
    """There is no safe way to take finite differences. The message is the reason."""


def wrong_gradient(call: FirstCall) -> str:
    """What is wrong with the box's gradient at its first call, or ``""``."""
    with quietly(), dry_run(call.box, call.box.backward, call.args, call.kwargs):
        signature, operands = signature_of(call.box, call.args, call.kwargs)
        if all(operands[index].is_cpu for index in signature.tensors):
            return _in_best_precision(signature, operands)
        # A step may leave the body's domain, and a kernel that rejects it can end the process.
        for index in signature.tensors:
            operands[index] = operands[index].cpu()
        try:
            return MadeUpRuns(()).call(lambda: _in_best_precision(signature, operands))
        except Exception as error:
            reason = f"Finite differences are taken on the CPU, where it fails: {error}"
            raise CannotCheck(reason) from error


def _in_best_precision(signature: Signature, operands: Sequence[Any]) -> str:
    try:
        return _GradientCheck(signature, operands, torch.float64).first_fault()
    except (RuntimeError, TypeError, ValueError):  # The body may be written for float32 alone.
        return _GradientCheck(signature, operands, torch.float32).first_fault()


class _GradientCheck:
    def __init__(self, signature: Signature, operands: Sequence[Any], dtype: torch.dtype) -> None:
        floating = [index for index in signature.tensors if operands[index].is_floating_point()]
        self._signature = signature
        self._checked = [i for i in floating if i not in signature.form.buffer_slots()]
        #: The operands for which the model itself asks for a gradient.
        self._needed = [index for index in floating if operands[index].requires_grad]
        self._operands = [
            operand.detach().to(dtype) if index in floating else operand
            for index, operand in enumerate(operands)
        ]
        self._dtype, self._weights = dtype, list[Tensor]()
        self._generators, self._noise = RandomState(()), torch.Generator().manual_seed(0)

    def first_fault(self) -> str:
        inputs = [
            operand.clone().requires_grad_() if index in self._checked else operand
            for index, operand in enumerate(self._operands)
        ]
        outputs = self._results(lambda values: call_eagerly(self._signature, values), inputs)
        if not outputs or not self._checked:
            return ""
        self._weights = list(map(self._random_like, outputs))
        wanted = [inputs[index] for index in self._checked]
        grads = torch.autograd.grad(outputs, wanted, self._weights, allow_unused=True)
        is_double = all(output.dtype is torch.float64 for output in outputs)
        precision = _PRECISIONS[self._dtype if is_double else torch.float32]
        for index, grad in zip(self._checked, grads, strict=True):
            if grad is None and index not in self._needed:
                continue
            misses = [
                miss for _ in range(_DIRECTIONS) if (miss := self._miss(index, grad, precision))
            ]
            if len(misses) > _DIRECTIONS // 2:  # One direction may cross a kink.
                claimed, numerical = misses[0]
                return (
                    f"For {self._signature.form.names[index]}, register_backward gives the slope "
                    f"{claimed:.4g} where finite differences give {numerical:.4g}. Correct it, "
                    "unless it differs on purpose, as a straight-through estimator does."
                )
        return ""

    def _miss(
        self, index: int, grad: Tensor | None, precision: _Precision
    ) -> tuple[float, float] | None:
        """The claimed and the numerical slope along a new direction, if they differ."""
        point, step = self._operands[index], precision.step
        direction = self._random_like(point)
        above = self._weighted_sum(index, point + step * direction)
        below = self._weighted_sum(index, point - step * direction)
        numerical = (above - below) / (2 * step)
        claimed = 0.0 if grad is None else float((grad * direction).sum())
        scale = max(abs(numerical), 0.0 if grad is None else float(grad.norm()), step)
        is_close = abs(claimed - numerical) <= precision.tolerance * scale
        return None if is_close else (claimed, numerical)

    def _weighted_sum(self, index: int, moved: Tensor) -> float:
        operands = [*self._operands[:index], moved, *self._operands[index + 1 :]]
        with torch.no_grad():
            results = self._results(self._signature.run_body, operands)
        pairs = zip(results, self._weights, strict=True)
        return sum(float((result.double() * weight).sum()) for result, weight in pairs)

    def _results(self, run: Callable[[list[Any]], Any], operands: Sequence[Any]) -> list[Tensor]:
        """The floating-point results of a run on copies, always with the same random numbers."""
        self._generators.restore()
        copies = [value.clone() if isinstance(value, Tensor) else value for value in operands]
        return [result for result in tensors_in(run(copies)) if result.is_floating_point()]

    def _random_like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._noise, dtype=torch.float64).to(tensor)
