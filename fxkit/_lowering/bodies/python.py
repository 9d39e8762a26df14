"""Any operator of a box as a Python function that a tracer can see through.

Most operators carry such a function. A backward that runs the body again is built here from the
forward one, and so is the backward of a tape, which only the real operators have.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.inference import infer_metadata
from fxkit._boxes.ops.infer.metadata import Autocast, Needs, Purity
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import Plan, as_returned
from fxkit._boxes.ops.run import forward
from fxkit._boxes.ops.run.backward import empty_residual
from fxkit._boxes.ops.run.differentiation import differentiate


def python_body(operator: Operator) -> Callable[..., Any]:
    """A function that takes the operator's unpacked arguments and returns what it returns."""
    if operator.body is not None:
        return operator.body
    assert operator.gradient is not None
    if operator.is_backward:
        return functools.partial(_derived_backward, operator)
    return functools.partial(_taped_forward, operator.plan)


def why_untraceable(
    operator: Operator, operands: Sequence[Any] | None, needs: Needs = None, autocast: Autocast = ()
) -> str | None:
    """The reason why no graph can stand for an operator, or ``None``.

    ``operands`` are fake values for those of its forward call, if any are known. With the
    ``needs`` and the ``autocast`` of that call, nothing has to be inferred a second time.
    """
    plan, purity = operator.plan, operator.plan.purity
    if plan.is_composite and operands is not None:
        # A composite operator serves many kinds of call, so its plan does not say.
        purity = infer_metadata(plan.signature, operands, needs, autocast).metadata.purity
    if operator.box.effects or purity is Purity.EFFECTS:
        return "it has effects, which a trace of its body would not repeat"
    gradient = operator.gradient
    runs_forward = gradient is None or gradient.style != "registered"
    if purity is Purity.OPAQUE and runs_forward:
        return "its body needs real values, as NumPy or a branch on one does"
    return None


def _taped_forward(plan: Plan, *operands: Any) -> tuple[Any, ...]:
    """The results of the forward operator, and a residual that nothing reads."""
    return *forward.returned_by_body(plan, *operands), empty_residual(plan).zero_()


def _derived_backward(operator: Operator, *args: Any) -> Any:
    """The gradients that autograd finds in a second run of the body."""
    gradient, plan = operator.gradient, operator.plan
    assert gradient is not None
    _, seeds, operands, _ = gradient.split(args)
    given = dict(zip(gradient.outputs, seeds, strict=True))
    grads = [given.get(position) for position in range(len(plan.returned))]
    found = differentiate(
        lambda inputs: forward.returned_by_body(plan, *inputs), operands, grads, gradient.inputs
    )

    def result(index: int) -> Tensor:
        grad, operand = found.get(index), operands[index]
        if grad is None and all(value is not None for value in given.values()):
            raise operator.box.error(f"gives {plan.signature.form.names[index]} no gradient now.")
        if grad is None:  # Only a result that nothing uses leads to it.
            return torch.zeros_like(operand)
        # The graph around the operator counts on the strides of the operand.
        like = torch.empty_like(operand)
        return grad if grad.stride() == like.stride() else like.copy_(grad)

    return as_returned([result(index) for index in gradient.given])
