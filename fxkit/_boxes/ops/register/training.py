"""The autograd functions that tie a forward operator to its backward operator.

A capture traces through them, and so finds one operator in each direction.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.metadata import OutputMetadata
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import GradientPlan, as_list
from fxkit._boxes.ops.register.gradient_plans import reach_of
from fxkit._compat import dispatch


class Training(NamedTuple):
    """The operators that train one kind of call."""

    plain: Operator
    #: The overload that is called: ``plain``, or one that also returns a residual.
    forward: Operator
    backward: Operator | None
    gradient: GradientPlan

    def forget(self) -> None:
        self.plain.forget()


class Differentiated(torch.autograd.Function):
    """Calls ``training.forward``, and for the gradients ``training.backward``.

    The backward operator takes all operands. But a later write to one should be an error only if
    the gradients depend on it, as in eager. So those go through ``save_for_backward``, and the
    others are merely kept.
    """

    @staticmethod
    def forward(
        ctx: Any, training: Training, metadata: OutputMetadata | None, *operands: Any
    ) -> tuple[Any, ...]:
        gradient, plan, box = training.gradient, training.plain.plan, training.plain.box
        with dispatch.below_autograd():
            values = as_list(training.forward.call(*operands))
        ctx.training, ctx.reach = training, None
        if metadata is not None and gradient.style != "registered":
            ctx.reach = reach_of(plan, metadata)

        # For an operand that is written to, keep the new value. The old one is about to be lost.
        kept = list(operands)
        for position, index in enumerate(plan.written, len(plan.returned) - len(plan.written)):
            kept[index] = values[position]
        is_taped = gradient.style == "taped"
        read = set(plan.signature.tensors)
        if is_taped and not (box.recompute or box.kernels):
            read = set(metadata.saved if metadata else ())
        ctx.saved_operands = sorted(read.union(plan.written))
        extra = values[-1:] if is_taped else []
        if gradient.wants_output:
            extra = [value for value in values if isinstance(value, Tensor)]
        ctx.save_for_backward(*(kept[index] for index in ctx.saved_operands), *extra)
        ctx.kept = [None if i in ctx.saved_operands else value for i, value in enumerate(kept)]
        ctx.versions = dispatch.versions(ctx.kept)

        others = (value for at, value in enumerate(values) if at not in gradient.outputs)
        ctx.mark_non_differentiable(*(value for value in others if isinstance(value, Tensor)))
        ctx.set_materialize_grads(gradient.style == "registered")
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *all_grads: Any) -> tuple[Any, ...]:
        training: Training = ctx.training
        gradient, plan = training.gradient, training.plain.plan
        operands, saved = list(ctx.kept), ctx.saved_tensors
        for index, tensor in zip(ctx.saved_operands, saved, strict=False):
            operands[index] = tensor
        extra = saved[len(ctx.saved_operands) :]
        grads = [all_grads[position] for position in gradient.outputs]
        used = [position for position in gradient.outputs if all_grads[position] is not None]
        if not used or training.backward is None:
            return (None,) * (2 + len(operands))
        if torch.is_grad_enabled():
            raise plan.signature.box.error(
                "is differentiated twice inside a capture, which its backward operator cannot be. "
                "Take second derivatives of the module run eagerly, or with torch.func."
            )

        if gradient.style == "taped":
            intact = not plan.written and dispatch.versions(ctx.kept) == ctx.versions
            returned = training.backward.call(*extra, *grads, *operands, intact)
        else:
            returned = training.backward.call(*grads, *operands, *extra)
        found = dict(zip(gradient.given, as_list(returned), strict=True))
        # What only an unused result leads to has no gradient at all.
        wanted = frozenset().union(*(ctx.reach[at] for at in used)) if ctx.reach else found.keys()
        return None, None, *(found.get(i) if i in wanted else None for i in range(len(operands)))


class DifferentiableOnce(torch.autograd.Function):
    """Calls a backward operator, and makes its gradient an error where PyTorch would give none."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *args: Any) -> tuple[Any, ...]:
        ctx.box = operator.box
        return tuple(as_list(operator.call(*args)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise ctx.box.error(
            "has a backward operator that cannot be differentiated. "
            "Take second derivatives of the forward graph alone."
        )
