"""Any operator of a box as a Python function that a tracer can see through.

A forward operator, and a backward one with a registered function, carry such a function. The other
two kinds are built here from the forward one:

* a training overload returns the results and a residual, where the real one keeps a tape;
* a derived backward runs the body again and differentiates it, where the real one uses the tape.

``residual.py`` says how the second run gets the random numbers and the old values of the first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.inference import infer_metadata
from fxkit._boxes.ops.infer.metadata import Autocast, Needs, Purity
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import GradientPlan, as_list, as_returned
from fxkit._boxes.ops.register.define import define
from fxkit._boxes.ops.run.differentiation import differentiate
from fxkit._lowering.bodies.residual import ReadingDraws, ResidualReader, SavingDraws, pack
from fxkit._lowering.calls import OperatorCall


def python_body(operator: Operator) -> Callable[..., Any]:
    """A function that takes the operator's unpacked arguments and returns what it returns."""
    if operator.body is not None:
        return operator.body
    assert operator.gradient is not None
    if operator.is_backward:
        return functools.partial(_derived_backward, operator)
    return functools.partial(_training_forward, operator.gradient)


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


def traced_residual(operator: Operator, args: Sequence[Any]) -> Tensor | None:
    """For a backward operator that takes a residual, a fake one that suits its other arguments.

    It is longer than the one byte that the graph has noted. Call this in the arguments' fake mode.
    """
    gradient = operator.gradient
    if not (operator.is_backward and gradient is not None and gradient.style == "taped"):
        return None
    operands = OperatorCall(operator, list(args)).operands
    residual: Tensor = _training_forward(gradient, *operands)[-1]
    return residual


def _training_forward(gradient: GradientPlan, *operands: Any) -> tuple[Any, ...]:
    """The results of the forward operator, and a residual for ``_derived_backward``."""
    plan = gradient.forward
    # PyTorch may pick another kernel for a tensor that requires a gradient. Both runs must agree.
    inputs = [
        operand.detach().requires_grad_() if index in gradient.inputs else operand
        for index, operand in enumerate(operands)
    ]
    draws = SavingDraws()
    with torch.enable_grad(), draws if plan.draws else contextlib.nullcontext():
        results = _run_forward(gradient, inputs)
    results = [value.detach() if isinstance(value, Tensor) else value for value in results]
    old_values = [operands[index] for index in _overwritten(gradient)]
    return *results, pack([*old_values, *draws.saved])


def _derived_backward(operator: Operator, *args: Any) -> Any:
    """The gradients that autograd finds in a second run of the body."""
    gradient, plan = operator.gradient, operator.plan
    assert gradient is not None
    operands = OperatorCall(operator, list(args)).operands
    reader = None
    if gradient.style == "taped":
        reader, args = ResidualReader(args[0]), args[1:]
        for index in _overwritten(gradient):
            operands[index] = reader.next_like(operands[index])

    def run(inputs: Sequence[Any]) -> list[Any]:
        with ReadingDraws(reader) if reader and plan.draws else contextlib.nullcontext():
            return _run_forward(gradient, inputs)

    given = dict(zip(gradient.outputs, args, strict=False))
    grads = [given.get(position) for position in range(len(plan.returned))]
    found = differentiate(run, operands, grads, gradient.inputs)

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


def _run_forward(gradient: GradientPlan, operands: Sequence[Any]) -> list[Any]:
    plan = gradient.forward
    return as_list(python_body(define(plan))(*operands))[: len(plan.returned)]


def _overwritten(gradient: GradientPlan) -> list[int]:
    """The operands whose values go into the residual.

    The backward operator of a box that writes is given the new values, and is not told whether
    later code has changed the other operands too. So all of them are saved.
    """
    plan = gradient.forward
    return list(plan.signature.tensors) if plan.written else []
