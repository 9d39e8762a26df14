"""Check a registered backward against finite differences, with PyTorch's ``gradcheck``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import gradcheck

from fxkit._boxes.ops.flatten.signature import Signature, signature_of
from fxkit._boxes.ops.infer.real_runs import MadeUpRuns
from fxkit._boxes.ops.run.eager import call_eagerly
from fxkit._compat.dispatch import tree_map_only
from fxkit._errors import without_warnings
from fxkit._inspect.audit.calls import FirstCall
from fxkit._inspect.audit.trial import tensors_of
from fxkit._objects.dry_run import dry_run
from fxkit._objects.isolation import RandomState


class CannotCheck(Exception):
    """There is no safe way to take finite differences. The message is the reason."""


def wrong_gradient(call: FirstCall) -> str:
    """What is wrong with the box's gradient at its first call, or ``""``."""
    with (
        without_warnings(),
        torch.enable_grad(),
        dry_run(call.box, call.box.backward, call.args, call.kwargs),
    ):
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
        return _first_fault(signature, operands, torch.float64)
    except (RuntimeError, TypeError, ValueError):  # The body may be written for float32 alone.
        return _first_fault(signature, operands, torch.float32)


def _first_fault(signature: Signature, operands: Sequence[Any], dtype: torch.dtype) -> str:
    floating = [index for index in signature.tensors if operands[index].is_floating_point()]
    values = [v.detach().to(dtype) if i in floating else v for i, v in enumerate(operands)]
    generators = RandomState(())

    def results(index: int, operand: Tensor) -> list[Tensor]:
        """Of a run on copies, always with the same random numbers."""
        generators.restore()
        copies = tree_map_only(
            Tensor, torch.clone, [*values[:index], operand, *values[index + 1 :]]
        )
        return [r for r in tensors_of(call_eagerly(signature, copies)) if r.is_floating_point()]

    for index in sorted(set(floating).difference(signature.form.buffer_slots())):
        function, point = functools.partial(results, index), values[index].clone().requires_grad_()
        outputs = function(point)
        grads = outputs and torch.autograd.grad(
            [y.sum() for y in outputs], point, allow_unused=True
        )
        if not outputs or (grads[0] is None and not operands[index].requires_grad):
            continue
        is_double = all(tensor.dtype is torch.float64 for tensor in (point, *outputs))
        step, share = (1e-6, 1e-4) if is_double else (1e-2, 3e-2)
        options: dict[str, Any] = {"eps": step, "atol": step, "rtol": share, "nondet_tol": step}
        if not gradcheck(
            function,
            point,
            fast_mode=True,
            raise_exception=False,
            check_undefined_grad=False,
            **options,
        ):
            return (
                f"For {signature.form.names[index]}, register_backward gives another slope than "
                "finite differences do. Correct it, unless it differs on purpose, as a "
                "straight-through estimator does."
            )
    return ""
