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

    A later write to an operand should be an error only if the gradients depend on it, as in eager.
    So only those go through ``save_for_backward``. A taped backward takes the others too, in case
    it must run the body again, and they are merely kept.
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

        kept = [None if i in gradient.omitted else value for i, value in enumerate(operands)]
        read, extra, ctx.sizes = set(plan.signature.tensors), [], []
        if gradient.halves is not None:
            extra = [values[position] for position in gradient.halves.saved]
            ctx.sizes = gradient.halves.sizes_in(operands)
        else:
            # For an operand that is written to, keep the new value. The old one will be lost.
            for position, index in enumerate(plan.written, len(plan.returned) - len(plan.written)):
                kept[index] = values[position]
        if gradient.style == "taped":
            extra = values[-1:]
            if not (box.recompute or box.kernels):
                read = {*(metadata.saved if metadata else ()), *plan.written}
        elif gradient.wants_output:
            extra = [value for value in values if isinstance(value, Tensor)]
        ctx.saved_operands = sorted(read.difference(gradient.omitted))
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
            returned = training.backward.call(*grads, *operands, *extra, *ctx.sizes)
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
