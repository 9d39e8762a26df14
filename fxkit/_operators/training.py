"""Tie a forward operator to its backward operator, and plan the gradients that it returns.

A capture traces through them, and so finds one operator in each direction.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._compat import dispatch, shapes
from fxkit._errors import FxkitError
from fxkit._operators import backward, forward, gradients, real_runs
from fxkit._operators.eager import write_without_gradient
from fxkit._operators.fakes import is_worth_tracing
from fxkit._operators.inference import Inferred, infer_metadata
from fxkit._operators.metadata import OutputMetadata, Purity, Unknown, all_hold, empty, variables_at
from fxkit._operators.observe import dry_run_of
from fxkit._operators.operator import Operator
from fxkit._operators.plan import GradientPlan, Plan, as_list
from fxkit._operators.traces import Halves, split_body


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
                "is differentiated twice, which its backward operator cannot be. Take second "
                "derivatives outside a capture and without compile=True, or with torch.func."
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


# Decide how a captured call is differentiated, and which gradients its backward returns.


def reach_of(plan: Plan, metadata: OutputMetadata) -> list[frozenset[int]]:
    """For each value that the operator returns, the operands that its gradient goes to."""
    reach = [leaf.reach for leaf in metadata.leaves[: plan.result_count]]
    for index in plan.written:
        if index in metadata.new_values:
            reach.append(metadata.new_values[index].reach)
        else:  # On these operands the body leaves it alone, so it passes its own gradient on.
            reach.append(frozenset(metadata.needs or ()) & {index})
    return [reach[index] for index in plan.returned]


def plan_gradient(plan: Plan, inferred: Inferred, operands: Sequence[Any]) -> GradientPlan | None:
    """The plan of the backward operator, or ``None`` if no gradient can flow."""
    metadata, box = inferred.metadata, plan.signature.box
    if not metadata.needs or not plan.returned:
        return None
    if box.backward is not None:
        return _plan_registered(plan, inferred)
    cuts_autograd = not any(leaf.reach for leaf in metadata.leaves)
    # An opaque body is taped even so, and a gradient on another path shows.
    if not any(reach_of(plan, metadata)) and metadata.origin == "derived" and not plan.is_opaque:
        return None
    needs_only_operands = not (plan.written or plan.draws or plan.purity is Purity.EFFECTS)
    if (box.recompute or box.kernels) and needs_only_operands and not cuts_autograd:
        return _recomputed(plan, metadata, operands)
    taped = _derived(plan, "taped", metadata)
    if halves := not box.kernels and _halves(taped, inferred):
        omitted = tuple(index for index in plan.signature.tensors if index not in halves.used)
        return replace(taped, style="split", omitted=omitted, halves=halves)
    if box.fake and plan.is_pure and needs_only_operands and not cuts_autograd:
        return _recomputed(plan, metadata, operands)  # Its kernels cannot be traced, only launched.
    # A buffer may be updated before backward, as a moving average is.
    needed = {*metadata.saved, *taped.inputs, *plan.written}
    buffers = () if box.recompute or box.kernels else plan.signature.form.buffer_slots()
    return replace(taped, omitted=tuple(index for index in buffers if index not in needed))


def _derived(plan: Plan, style: Any, metadata: OutputMetadata) -> GradientPlan:
    reach = reach_of(plan, metadata)
    outputs = tuple(position for position, reached in enumerate(reach) if reached)
    given = tuple(sorted(frozenset().union(*reach)))
    return GradientPlan(plan, style, outputs, metadata.needs or (), given)


def _recomputed(plan: Plan, metadata: OutputMetadata, operands: Sequence[Any]) -> GradientPlan:
    return _derived(plan, "recomputed", _for_every_argument(plan, metadata, operands))


def _halves(gradient: GradientPlan, inferred: Inferred) -> Halves | None:
    """The body of a pure box and its backward as graphs, if they hold for this capture's sizes."""
    plan, (metadata, seen) = gradient.forward, inferred
    signature = plan.signature
    is_wanted = signature.box.compile or (
        dispatch.is_capturing() and not torch.compiler.is_exporting()
    )
    if not (is_wanted and is_worth_tracing(plan, metadata)) or seen.wrappers or seen.unguarded:
        return None
    known = metadata.halves.setdefault(gradient, [])
    fitting = [h for h in known if h is None or all_hold(h.conditions, seen.hints)]
    if not fitting:
        repeats = signature.box.compile or signature.box.recompute
        changed = (*plan.written, *(signature.form.buffer_slots() if repeats else ()))
        body = functools.partial(forward.returned_by_body, plan)
        fitting = [split_body(signature, seen, body, gradient.outputs, gradient.given, changed)]
        known += fitting
    halves: Halves | None = fitting[0]
    new = set(halves.conditions).difference(metadata.conditions) if halves else ()
    if any(map(shapes.pins_a_variable, new)):  # The tape takes any size.
        return None
    for condition in new:
        shapes.assume(shapes.evaluate(condition, seen.values))
    return halves


def _for_every_argument(
    plan: Plan, metadata: OutputMetadata, operands: Sequence[Any]
) -> OutputMetadata:
    """The metadata as if all arguments required a gradient, which gives a backward one schema."""
    signature = plan.signature
    arguments = (index for index in signature.tensors if not signature.form.is_state[index])
    floating = {index for index in arguments if operands[index].is_floating_point()}
    needs = tuple(sorted(floating.union(metadata.needs or ())))
    # The body may refuse an argument that requires a gradient, and then that one gets none.
    # Where only the real example has shown the gradients, nothing can show those of the others.
    with contextlib.suppress(FxkitError, RuntimeError):
        if not metadata.has_seen_an_example:
            return infer_metadata(signature, operands, needs, plan.autocast).metadata
    return metadata


def _plan_registered(plan: Plan, inferred: Inferred) -> GradientPlan | None:
    metadata, signature = inferred.metadata, plan.signature
    assert signature.box.backward is not None
    for index in set(plan.written) & set(metadata.needs or ()):
        raise write_without_gradient(signature, index)
    results = [index for index in plan.returned if index < plan.result_count]
    outputs = tuple(at for at, index in enumerate(results) if metadata.leaves[index].is_floating)
    if not outputs:
        return None
    state = tuple(index for index in metadata.needs or () if signature.form.is_state[index])
    wants_output = gradients.wants_output(signature.box.backward)
    draft = GradientPlan(plan, "registered", outputs, state, (), wants_output)
    key = draft, inferred.operands.pattern
    if key not in signature.metadata:
        with dispatch.outside_capture():
            signature.metadata[key] = _given_by_registered(draft, inferred)
    given = tuple(signature.metadata[key])
    return GradientPlan(plan, "registered", outputs, state, given, wants_output) if given else None


def _given_by_registered(draft: GradientPlan, inferred: Inferred) -> list[int]:
    """The operands for which the registered backward returns a tensor and not ``None``.

    If it runs neither on fake nor on made-up tensors, they are taken to be all that can have one.
    """
    plan, (metadata, seen) = draft.forward, inferred
    signature, values = plan.signature, variables_at(seen.hints)

    def result(index: int) -> Tensor:
        leaf = metadata.leaves[index]
        sizes = [2 if isinstance(n, Unknown) else shapes.evaluate(n, values) for n in leaf.sizes]
        return empty(sizes, leaf, None).fill_(1)

    def call(fill: real_runs.Fill | None) -> list[int]:
        with dry_run_of(signature, signature.box.backward), torch.no_grad():
            operands = real_runs.made_up(seen.pattern, values, fill)
            grads = [result(plan.returned[position]) for position in draft.outputs]
            tensors = [i for i in range(plan.result_count) if metadata.leaves[i].kind == "Tensor"]
            found = backward.registered(draft, grads, operands, list(map(result, tensors)))
        return [index for index, grad in sorted(found.items()) if grad is not None]

    def on_fakes() -> list[int]:
        with shapes.Sandbox().mode:
            return call(None)

    def on_made_up_values() -> list[int]:
        runs = real_runs.MadeUpRuns(seen.pattern)
        runs.check_devices()
        return runs.call(lambda: call(real_runs.FILLS[0]))

    sizes = [size for leaf in metadata.leaves for size in leaf.sizes]
    for attempt in on_fakes, on_made_up_values:
        try:
            return attempt()
        except FxkitError:
            if not any(isinstance(size, Unknown) for size in sizes):  # Or the sizes are to blame.
                raise
        except Exception:  # It needs real values, or other ones. Every real call is checked.
            continue

    def is_differentiable_argument(index: int) -> bool:
        dtype = seen.pattern[index].dtype
        return not signature.form.is_state[index] and (dtype.is_floating_point or dtype.is_complex)

    return [i for i in signature.tensors if i in draft.inputs or is_differentiable_argument(i)]
