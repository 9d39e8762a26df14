"""What a backward operator does on every step, and the residual that training passes to it.

A graph can carry only tensors, but a derived backward needs a ``Tape``. So the training overload of
a forward operator returns one more tensor, the residual, whose storage has the tape as a Python
attribute. The tape goes wherever the compiler sends that tensor, and is freed with it::

    y, residual = mylib.f.train_v1234(x)
    grad_x = mylib.f_backward.v1234(residual, grad_y, x, intact=True)

A hook on saved tensors may copy the residual, and the copy has no tape. The body then runs again
on the backward operator's own arguments. For that, a random body's residual holds the states of
the generators as its values.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fxkit._compat import autograd, dispatch
from fxkit._operators import forward, gradients
from fxkit._operators.gradients import Gradients, StateAtCall, devices_of, differentiate
from fxkit._operators.metadata import Purity
from fxkit._operators.operator import Operator
from fxkit._operators.plan import GradientPlan, Plan
from fxkit._operators.tape import Tape
from fxkit._operators.traces import Halves
from fxkit._state.isolation import RandomState, drawing_again

#: Room for the state of the CPU's generator, which takes 5056 bytes, and those of accelerators.
_BYTES_FOR_GENERATORS = 8192


@dataclass
class Rerun:
    """What running the body again needs, besides its operands."""

    generators: RandomState | None = None
    #: The operands that the body writes to, as they were before it did.
    old_values: dict[int, Tensor] = field(default_factory=dict)
    state: StateAtCall | None = None


def empty_residual(plan: Plan) -> Tensor:
    size = _BYTES_FOR_GENERATORS if plan.purity is Purity.RANDOM else 1
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def run_forward_half(operator: Operator, halves: Halves, operands: Sequence[Any]) -> list[Any]:
    """The kernel of a pure box's training overload: the results, and what its backward needs."""
    plan, values = operator.plan, halves.forward(*operands)
    if operator.box.fake is not None and plan.is_plain:
        operator.shape_checks.check(operator.box, operands, values[: len(plan.outputs)])
    return forward.made_private(
        values, [*(plan.outputs[i] for i in plan.returned), *halves.residuals]
    )


def run_training(operator: Operator, gradient: GradientPlan, operands: Sequence[Any]) -> list[Any]:
    """The kernel of a training overload: the forward operator's results, then a residual."""
    plan, box = operator.plan, operator.box
    residual = empty_residual(plan)
    if plan.purity is Purity.RANDOM:
        states = torch.cat(RandomState(devices_of(operands), python=False).torch)
        residual[: len(states)] = states
    saved: Tape | Rerun
    if box.recompute or box.kernels:
        old_values = {index: operands[index].clone() for index in plan.written}
        saved = Rerun(RandomState(devices_of(operands)) if plan.draws else None, old_values)
        saved.state = StateAtCall(plan.signature)
        values = forward.run_kernel(operator, operands)
        saved.state.finish()
    else:
        saved = Tape(operands, gradient.omitted)
        values = _run_on_tape(operator, gradient, operands, saved)
        values = forward.released(plan, values, operands)
        saved.finish(operands)
    vars(residual.untyped_storage())["saved"] = saved
    return [*values, residual]


def _run_on_tape(
    operator: Operator, gradient: GradientPlan, operands: Sequence[Any], tape: Tape
) -> list[Any]:
    escaped = functools.partial(
        operator.box.error,
        "has stored a tensor that a loss now depends on, and its gradient would be lost. "
        "Return that tensor from the box.",
    )
    with dispatch.autograd_restored(), torch.enable_grad(), autograd.outside_checkpoints():
        inputs = tape.stand_ins(operands, gradient.inputs, escaped)
        values = _run_differentiable(operator, inputs)
        tape.set_results([values[position] for position in gradient.outputs])
        for position, value in enumerate(values):
            if position not in gradient.outputs and _passes_a_gradient(tape, value):
                raise _unplanned(gradient, "through a result")
    return values


def _run_differentiable(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    return forward.run_functional(
        operator.plan, operands, operator.plan.signature.run_body, operator
    )


def _passes_a_gradient(tape: Tape, value: Any) -> bool:
    """Requiring a gradient is not enough: the sign from ``slogdet`` does, and passes none on."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return False
    seed = torch.ones_like(value)
    found = tape.gradients_from([(get_gradient_edge(value), seed)], keep_graph=True)
    return any(grad is not None for grad in found.values())


def _unplanned(gradient: GradientPlan, where: str) -> Exception:
    return gradient.forward.signature.box.error(
        f"passes a gradient {where} on this call, but did not when it was planned, so its graph "
        "would lose it. Make every path differentiable alike, or give the gradients with "
        "register_backward. With strict=False, an operand that a path leaves out gets zeros."
    )


def run_backward(operator: Operator, gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    """The kernel of a backward operator. ``operator`` is the forward one.

    Its results are the compiler's to overwrite, and have the strides of their operands.
    """
    if gradient.halves is not None:
        return forward.made_private(
            gradient.halves.backward(operator.box, args), gradient.halves.gradients
        )
    operands = gradient.split(args).operands
    with dispatch.autograd_restored(), dispatch.torch_function_restored(), torch.no_grad():
        grads = gradients_for(operator, gradient, args)
        for position, index in enumerate(gradient.given):
            if grads[position].layout is not torch.strided:
                raise operator.box.error("has a sparse gradient. Use a dense one: sparse=False.")
            grads[position] = dispatch.waited(grads[position]).detach()
            if dispatch.has_wrapper_subclass([grads[position], operands[index]]):
                continue  # A compiler only ever gets what is inside it.
            if not forward.is_fresh_like(operands[index], grads[position]):
                grads[position] = torch.empty_like(operands[index]).copy_(grads[position])
    return grads


def gradients_for(operator: Operator, gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    """A gradient for each operand in ``gradient.given``, from a backward operator's arguments."""
    residual, grads, operands, extra = gradient.split(args)
    if residual is not None:
        found = _from_residual(operator, gradient, residual, grads, operands, *extra)
    elif gradient.style == "recomputed":
        found = recomputed(operator, gradient, grads, operands, Rerun(state=operator.state_at_call))
    else:
        found = registered(gradient, grads, operands, extra)

    names = operator.plan.signature.form.names
    for index in found.keys() - gradient.given:
        if found[index] is not None:
            raise _unplanned(gradient, f"to {names[index]}")

    def or_zeros(index: int) -> Tensor:
        if (grad := found.get(index)) is not None:
            return grad
        is_expected = any(given is None for given in grads) or index in dict(operator.plan.twins)
        if operator.box.strict and not is_expected:
            raise operator.box.error(
                f"gives {names[index]} no gradient on this call, and its graph needs a tensor. "
                "An optimizer tells zeros from None. If zeros will do, give the box strict=False."
            )
        return torch.zeros_like(operands[index])

    return [or_zeros(index) for index in gradient.given]


def registered(
    gradient: GradientPlan, grads: Sequence[Any], operands: Sequence[Any], results: Sequence[Tensor]
) -> Gradients:
    """The gradients from the box's registered backward."""
    plan = gradient.forward
    leaves = range(plan.result_count)
    pairs = zip(gradient.outputs, grads, strict=True)
    by_leaf = {plan.returned[position]: grad for position, grad in pairs}
    outputs = None
    if gradient.wants_output:
        tensors = iter(results)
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
    rerun: Rerun,
) -> Gradients:
    """The gradients from running the body again."""
    plan = operator.plan
    if plan.purity is Purity.EFFECTS and (operator.box.effects or not operator.box.recompute):
        raise operator.box.error("has effects, so its body cannot run again for its gradients.")
    if len(rerun.old_values) < len(plan.written) or (plan.draws and rerun.generators is None):
        raise operator.box.error(
            "must run again for this gradient, but it is random or writes to its arguments. "
            "Declare it with recompute=True, which keeps what a second run needs."
        )
    if rerun.state is not None:
        rerun.state.check()
    operands = [rerun.old_values.get(index, operand) for index, operand in enumerate(operands)]
    run = functools.partial(_run_differentiable, operator)
    in_order = gradient.for_each_result(grads)
    if plan.is_pure and not plan.draws:
        return differentiate(run, operands, in_order, gradient.inputs)
    with drawing_again(rerun.generators or RandomState(devices_of(operands))):
        return differentiate(run, operands, in_order, gradient.inputs)


def _from_residual(
    operator: Operator,
    gradient: GradientPlan,
    residual: Tensor,
    grads: Sequence[Any],
    operands: Sequence[Any],
    intact: bool,
) -> Gradients:
    """The gradients from what the training overload has left on the residual.

    ``intact`` says that no operand has been written to since the forward call.
    """
    holder, keep_graph = vars(residual.untyped_storage()), autograd.backward_keeps_graph()
    saved = holder.get("saved")
    if isinstance(saved, Rerun):
        return recomputed(operator, gradient, grads, operands, saved)
    if isinstance(saved, Tape) and not intact and saved.was_written_to(operands):
        raise operator.box.error(
            "needs an argument for its gradients that has been modified by an inplace operation "
            "since the call. Write to a clone."
        )
    if isinstance(saved, Tape) and saved.follow(operands):
        if not keep_graph:
            del holder["saved"]
        return saved.backward(grads, keep_graph=keep_graph)
    # A hook has copied the residual, or a compiler has merged two calls and the other came first.
    if not intact or gradient.omitted:
        raise operator.box.error(
            "has lost the tape of its forward call, and its arguments have changed since. "
            "Do not write to them in place after the call."
        )
    is_random = operator.plan.purity is Purity.RANDOM
    rerun = Rerun(_generators_in(residual, operands) if is_random else None)
    return recomputed(operator, gradient, grads, operands, rerun)


def _generators_in(residual: Tensor, operands: Sequence[Any]) -> RandomState:
    """The generators as they were when a training overload made this residual."""
    generators = RandomState(devices_of(operands))
    sizes = [len(state) for state in generators.torch]
    generators.torch = [state.clone() for state in residual[: sum(sizes)].split(sizes)]
    return generators
