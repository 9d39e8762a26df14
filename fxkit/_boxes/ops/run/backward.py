"""What a backward operator does on every step, and the residual that training passes to it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxkit._boxes.ops.infer.metadata import Purity
from fxkit._boxes.ops.infer.observe import draws
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import GradientPlan
from fxkit._boxes.ops.run import forward, gradients
from fxkit._boxes.ops.run.compiled import CompiledGraphInfo
from fxkit._boxes.ops.run.differentiation import Gradients, detached, differentiate
from fxkit._boxes.ops.run.replay import Replayed, Replays
from fxkit._compat import dispatch
from fxkit._objects.equality import same_values
from fxkit._objects.isolation import RandomState, TorchGenerators, drawing_again

_HOST = torch.device("cpu")


@dataclass
class _Tape:
    """The autograd graph of one call of the body."""

    inputs: list[Any]
    edges: list[GradientEdge | None]


@dataclass
class _Rerun:
    """What running the body again needs, besides its operands."""

    generators: RandomState | None = None
    old_values: dict[int, Tensor] = field(default_factory=dict)


def residual_tensor() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device=_HOST)


def run_training(
    operator: Operator, gradient: GradientPlan, replays: Replays, operands: Sequence[Any]
) -> list[Any]:
    """The forward operator's results, then a residual.

    A graph can carry only tensors, so the residual is one byte whose storage holds the tape. It
    goes wherever the compiler sends that byte, and is freed with it.
    """
    plan, box = operator.plan, operator.box
    saved: _Tape | Replayed | _Rerun
    if box.recompute or box.kernels:
        old_values = {index: operands[index].clone() for index in plan.written}
        saved = _Rerun(RandomState() if plan.draws else None, old_values)
        values = forward.run_kernel(operator, operands)
    else:
        kind = replays.kind_of(operands)
        if replayed := kind and replays.run(kind, operands):
            values, saved = replayed
            operator.promises.check(box, operands, values)
        else:
            values, saved = _taped(operator, gradient, operands, replays, kind)
            values = forward.released(plan, values, operands)
    residual = residual_tensor()
    vars(residual.untyped_storage())["saved"] = saved
    return [*values, residual]


def _taped(
    operator: Operator, gradient: GradientPlan, operands: Sequence[Any], replays: Replays, kind: Any
) -> tuple[list[Any], _Tape]:
    inputs = [detached(one) if isinstance(one, Tensor) else one for one in operands]
    for index in gradient.inputs:
        inputs[index].requires_grad_()
    if operator.plan.purity is Purity.EFFECTS:
        _refuse_escapes(gradient, inputs)
    run, seen = operator.plan.signature.run_fastest, CompiledGraphInfo() if kind else None
    with dispatch.autograd_restored(), dispatch.grad_mode(True):
        values = forward.run_functional(operator, inputs, functools.partial(run, sighting=seen))
        if seen is not None:
            replays.learn(kind, inputs, values[0], seen)
        return values, _Tape(inputs, _edges(gradient, inputs, values))


def _refuse_escapes(gradient: GradientPlan, inputs: list[Any]) -> None:
    """The tape's own backward accumulates nothing, so whatever does has come by another way."""

    def refuse(_: Tensor) -> None:
        raise gradient.forward.signature.box.error(
            "has stored a tensor that a loss now depends on, and its gradient would be lost. "
            "Return that tensor from the box."
        )

    for index in gradient.inputs:
        inputs[index].register_post_accumulate_grad_hook(refuse)


def _edges(
    gradient: GradientPlan, inputs: list[Any], values: list[Any]
) -> list[GradientEdge | None]:
    edges = {
        position: get_gradient_edge(value)
        for position, value in enumerate(values)
        if isinstance(value, Tensor) and value.requires_grad
    }
    # A result can require a gradient and pass none on, as the sign from `slogdet` does.
    for position in edges.keys() - gradient.outputs:
        value, wanted = values[position], [inputs[index] for index in gradient.inputs]
        steps = torch.arange(value.numel(), device=value.device).view(value.shape)
        seed = (2 + steps.sin()).to(value.dtype)  # Uneven, so that no sum of it cancels.
        found = dispatch.run_backward([edges[position]], [seed], wanted, keep_graph=True)
        # A compiled body gives zeros for a gradient that does not flow.
        is_compiled = gradient.forward.signature.box.compile
        if any(one is not None and (not is_compiled or one.any()) for one in found):
            raise _unplanned(gradient, "through a result")
    return [edges.get(position) for position in gradient.outputs]


def _unplanned(gradient: GradientPlan, where: str) -> Exception:
    return gradient.forward.signature.box.error(
        f"passes a gradient {where} on this call, but did not when it was planned, so its graph "
        "would lose it. Make every path differentiable alike, or give the gradients with "
        "register_backward."
    )


def gradients_for(operator: Operator, gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    """The results of a backward operator. ``operator`` is the forward one."""
    plan, count = operator.plan, len(gradient.outputs)
    residual, args = (args[0], args[1:]) if gradient.style == "taped" else (None, args)
    grads, rest = args[:count], args[count:]
    operands, extra = rest[: len(plan.signature.form.kinds)], rest[len(plan.signature.form.kinds) :]
    if residual is not None:
        found = _from_residual(operator, gradient, residual, grads, operands, *extra)
    elif gradient.style == "recomputed":
        found = recomputed(operator, gradient, grads, operands, _Rerun())
    else:
        found = registered(gradient, grads, operands, extra)

    names = plan.signature.form.names
    for index in found.keys() - gradient.given:
        if found[index] is not None:
            raise _unplanned(gradient, f"to {names[index]}")
    for index in gradient.given:
        if found.get(index) is None:
            if all(grad is not None for grad in grads):
                warnings.warn(
                    f"Box {operator.box.name} gives {names[index]} no gradient on this call, and "
                    "its graph needs a tensor, so the gradient is zero where eager's is None.",
                    stacklevel=1,
                )
            found[index] = torch.zeros_like(operands[index])
    return [found[index] for index in gradient.given]  # type: ignore[misc]


def run_backward(operator: Operator, gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    holder = vars(args[0].untyped_storage()) if gradient.style == "taped" else {}
    saved = holder.get("saved")
    if type(saved) is Replayed and saved.needs_no_checks(args[2:]):
        if not (keep := dispatch.backward_keeps_graph()):
            del holder["saved"]
        found = saved.backward(args[1], keep)
        return [found[index] for index in gradient.given]
    del saved  # Or the tape would outlive its use.
    with dispatch.autograd_restored(), dispatch.grad_mode(False):
        values = gradients_for(operator, gradient, args)
        first = len(gradient.outputs) + (gradient.style == "taped")
        for position, index in enumerate(gradient.given):
            if values[position].layout is not torch.strided:
                raise operator.box.error("has a sparse gradient. Use a dense one: sparse=False.")
            values[position] = values[position].detach()
            if not forward.is_fresh_like(args[first + index], values[position]):
                values[position] = torch.empty_like(args[first + index]).copy_(values[position])
    return values


def registered(
    gradient: GradientPlan, grads: Sequence[Any], operands: Sequence[Any], results: Sequence[Tensor]
) -> Gradients:
    plan = gradient.forward
    by_leaf = {plan.returned[position]: grad for position, grad in zip(gradient.outputs, grads)}  # noqa: B905
    leaves, tensors = range(plan.result_count), iter(results)
    outputs = None
    if gradient.wants_output:
        outputs = [next(tensors) if plan.outputs[i].kind == "Tensor" else None for i in leaves]
    in_order = [by_leaf.get(index) for index in leaves]
    return gradients.from_registered(
        plan.signature, operands, plan.result, in_order, outputs, gradient.inputs
    )


def recomputed(
    operator: Operator,
    gradient: GradientPlan,
    grads: Sequence[Any],
    operands: Sequence[Any],
    rerun: _Rerun | None = None,
) -> Gradients:
    plan = operator.plan
    if plan.purity is Purity.EFFECTS and (operator.box.effects or not operator.box.recompute):
        raise operator.box.error("has effects, so its body cannot run again for its gradients.")
    if rerun is None and (plan.written or plan.draws):
        raise operator.box.error(
            "must run again for this gradient, but it is random or writes to its arguments. "
            "Declare it with recompute=True, which keeps what a second run needs."
        )
    rerun = rerun or _Rerun()
    operands = [rerun.old_values.get(index, one) for index, one in enumerate(operands)]
    by_position = dict(zip(gradient.outputs, grads, strict=True))
    in_order = [by_position.get(position) for position in range(len(plan.returned))]
    run = functools.partial(forward.run_functional, operator, run=plan.signature.run_fastest)
    is_pure = plan.purity is Purity.PURE
    with contextlib.nullcontext() if is_pure else drawing_again(rerun.generators):
        before = None if plan.draws else TorchGenerators()
        found = differentiate(run, operands, in_order, gradient.inputs)
        # Another thread may have moved the generators, so look closer before blaming the body.
        if before and before.moved() and draws(functools.partial(run, operands)):
            raise operator.box.error(
                "draws random numbers now, but did not when it was planned, so running it again "
                "for its gradients draws others. Capture it again, or drop recompute=True."
            )
    return found


def _from_residual(
    operator: Operator,
    gradient: GradientPlan,
    residual: Tensor,
    grads: Sequence[Any],
    operands: Sequence[Any],
    intact: bool,
) -> Gradients:
    """``intact`` says that the operands still have the values that the body saw."""
    holder, keep = vars(residual.untyped_storage()), dispatch.backward_keeps_graph()
    saved = holder.get("saved")
    if isinstance(saved, _Rerun):
        return recomputed(operator, gradient, grads, operands, saved)
    if type(saved) is Replayed and saved.is_stale():
        saved = None
    if saved is None or (intact and _was_overwritten(operator, saved, operands)):
        # A hook has copied the residual, or a twin call has used the tape up.
        if not intact:
            raise operator.box.error(
                "has lost the tape of its forward call, and its arguments have changed since. "
                "Do not write to them in place after the call."
            )
        return recomputed(operator, gradient, grads, operands)
    if not keep:
        del holder["saved"]
    if type(saved) is Replayed:
        return {**saved.backward(grads[0], keep)}
    live = [(edge, g) for edge, g in zip(saved.edges, grads) if edge and g is not None]  # noqa: B905
    if not live:
        return {}
    inputs = [saved.inputs[index] for index in gradient.inputs]
    found = dispatch.run_backward([e for e, _ in live], [g for _, g in live], inputs, keep)
    return dict(zip(gradient.inputs, found, strict=True))


def _was_overwritten(operator: Operator, tape: _Tape | Replayed, operands: Sequence[Any]) -> bool:
    """Whether a compiler has recomputed an operand and reused the memory that the tape reads."""
    for index in operator.plan.signature.tensors:
        old, new = tape.inputs[index], operands[index]
        if old is not new and old.data_ptr() != new.data_ptr() and not same_values(old, new):
            return True
    return False
