"""Decide how a captured call is differentiated, and put its backward operator in the graph."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._boxes.ops.infer import real_runs
from fxkit._boxes.ops.infer.inference import Inferred, infer_metadata
from fxkit._boxes.ops.infer.metadata import OutputMetadata, Purity, Unknown, empty
from fxkit._boxes.ops.infer.observe import dry_run_of
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import GradientPlan, Plan, as_list
from fxkit._boxes.ops.run import backward, gradients
from fxkit._boxes.ops.run.differentiation import Gradients
from fxkit._boxes.ops.run.eager import write_without_gradient
from fxkit._compat import dispatch, shapes
from fxkit._errors import FxkitError


def reach_of(plan: Plan, metadata: OutputMetadata) -> list[frozenset[int]]:
    """For each value that the operator returns, the operands that its gradient goes to."""
    reach = [leaf.reach for leaf in metadata.leaves[: plan.result_count]]
    new_values = dict(zip(metadata.written, metadata.leaves[plan.result_count :], strict=True))
    unchanged = frozenset(metadata.needs or ())
    reach += [new_values[i].reach if i in new_values else unchanged & {i} for i in plan.written]
    return [reach[index] for index in plan.returned]


def plan_gradient(plan: Plan, inferred: Inferred, operands: Sequence[Any]) -> GradientPlan | None:
    """``None`` if no gradient can flow through the operator."""
    metadata, box = inferred.metadata, plan.signature.box
    needs = metadata.needs or ()
    if not needs or not plan.returned:
        return None
    if box.backward is not None:
        return _registered(plan, inferred)
    cuts = not any(leaf.reach for leaf in metadata.leaves)
    if (
        cuts
        and metadata.purity is Purity.OPAQUE
        and any(leaf.is_floating for leaf in metadata.leaves)
    ):
        warnings.warn(
            f"Box {box.name} cuts autograd, so no gradient flows through it, as in eager. "
            "If it should have one, give it with register_backward.",
            stacklevel=1,
        )
    # Even then a body that hides its paths is taped, so that a gradient on another path shows.
    if not any(reach_of(plan, metadata)) and metadata.origin == "derived":
        return None
    is_replayable = not (plan.written or plan.draws or plan.purity is Purity.EFFECTS)
    style: Any = "taped"
    if (box.recompute or box.kernels) and is_replayable and not cuts:
        style, metadata = "recomputed", _for_every_argument(plan, metadata, operands)
    reach = reach_of(plan, metadata)
    outputs = tuple(position for position, reached in enumerate(reach) if reached)
    given = tuple(sorted(frozenset().union(*reach)))
    return GradientPlan(plan, style, outputs, metadata.needs or (), given)


def _for_every_argument(
    plan: Plan, metadata: OutputMetadata, operands: Sequence[Any]
) -> OutputMetadata:
    """A hand-written backward has one schema, whichever arguments require a gradient."""
    signature = plan.signature
    arguments = (index for index in signature.tensors if not signature.form.is_state[index])
    floating = {index for index in arguments if operands[index].is_floating_point()}
    needs = tuple(sorted(floating.union(metadata.needs or ())))
    # The body may refuse an argument that requires a gradient, and then that one gets none.
    with contextlib.suppress(FxkitError, RuntimeError):
        return infer_metadata(signature, operands, needs, plan.autocast).metadata
    return metadata


def _registered(plan: Plan, inferred: Inferred) -> GradientPlan | None:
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
    trial = GradientPlan(plan, "registered", outputs, state, (), wants_output)
    key = trial, inferred.operands.pattern
    if key not in signature.metadata:
        with dispatch.outside_capture():
            signature.metadata[key] = _given_by_registered(trial, inferred)
    given = tuple(signature.metadata[key])
    return GradientPlan(plan, "registered", outputs, state, given, wants_output) if given else None


def _given_by_registered(trial: GradientPlan, inferred: Inferred) -> list[int]:
    """The operands for which the registered backward returns a tensor and not ``None``."""
    plan, (metadata, seen) = trial.forward, inferred
    signature = plan.signature
    values = {shapes.variable(index): hint for index, hint in enumerate(seen.hints)}

    def result(index: int) -> Tensor:
        leaf = metadata.leaves[index]
        sizes = [2 if isinstance(n, Unknown) else shapes.evaluate(n, values) for n in leaf.sizes]
        return empty(sizes, leaf, None).fill_(1)

    def call(fill: real_runs.Fill | None) -> list[int]:
        with dry_run_of(signature, signature.box.backward), torch.no_grad():
            operands = real_runs.made_up(seen.pattern, values, fill)
            grads = [result(plan.returned[position]) for position in trial.outputs]
            tensors = [i for i in range(plan.result_count) if metadata.leaves[i].kind == "Tensor"]
            found = backward.registered(trial, grads, operands, list(map(result, tensors)))
        return [index for index, grad in sorted(found.items()) if grad is not None]

    def on_fakes() -> list[int]:
        with shapes.Sandbox().mode:
            return call(None)

    def on_made_up_values() -> list[int]:
        runs = real_runs.MadeUpRuns(seen.pattern)
        runs.check_devices()
        return runs.call(lambda: call(real_runs.FILLS[0]))

    sizes_are_known = not any(
        isinstance(n, Unknown) for leaf in metadata.leaves for n in leaf.sizes
    )
    for attempt in on_fakes, on_made_up_values:
        try:
            return attempt()
        except FxkitError:
            if sizes_are_known:
                raise
        except Exception:  # It needs real values, or other ones. Every real call is checked.
            continue
    return [
        index
        for index in signature.tensors
        if index in trial.inputs
        or (not signature.form.is_state[index] and seen.pattern[index].dtype.is_floating_point)
        or (not signature.form.is_state[index] and seen.pattern[index].dtype.is_complex)
    ]


class Training(NamedTuple):
    """The operators that train one kind of call."""

    plain: Operator
    #: The overload that is called: ``plain``, or one that also returns a residual.
    forward: Operator
    backward: Operator | None
    gradient: GradientPlan


class Differentiated(torch.autograd.Function):
    """One operator in the forward graph and one in the backward graph."""

    @staticmethod
    def forward(
        ctx: Any, training: Training, metadata: OutputMetadata | None, *operands: Any
    ) -> tuple[Any, ...]:
        gradient, plan = training.gradient, training.plain.plan
        with dispatch.below_autograd():
            values = as_list(training.forward.call(*operands))
        ctx.training, ctx.reach = training, None
        is_taped = gradient.style == "taped"
        if metadata is not None and gradient.style != "registered":
            ctx.reach = reach_of(plan, metadata)

        # A later write to an operand is an error only where backward reads it, as in eager.
        reads_all = not is_taped or plan.signature.box.recompute or plan.signature.box.kernels
        read = plan.signature.tensors if reads_all else sorted(metadata.saved if metadata else ())
        kept = list(operands)
        for index, new_value in zip(plan.written, values[len(plan.returned) - len(plan.written) :]):  # noqa: B905
            kept[index] = new_value
        ctx.checked = sorted({*read, *plan.written})
        extra = values[-1:] if is_taped else []
        if gradient.wants_output:
            extra = [value for value in values if isinstance(value, Tensor)]
        ctx.save_for_backward(*(kept[index] for index in ctx.checked), *extra)
        ctx.kept = [None if index in ctx.checked else one for index, one in enumerate(kept)]
        ctx.versions = _versions(ctx.kept)

        others = (value for at, value in enumerate(values) if at not in gradient.outputs)
        ctx.mark_non_differentiable(*(value for value in others if isinstance(value, Tensor)))
        ctx.set_materialize_grads(gradient.style == "registered")
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *all_grads: Any) -> tuple[Any, ...]:
        training: Training = ctx.training
        gradient, plan = training.gradient, training.plain.plan
        operands, saved = list(ctx.kept), ctx.saved_tensors
        for index, tensor in zip(ctx.checked, saved, strict=False):
            operands[index] = tensor
        extra = saved[len(ctx.checked) :]
        grads = [all_grads[position] for position in gradient.outputs]
        live = [at for at in gradient.outputs if all_grads[at] is not None]
        if not live or training.backward is None:
            return (None,) * (2 + len(operands))

        found: Gradients
        if torch.is_grad_enabled():
            raise plan.signature.box.error(
                "is differentiated twice inside a capture, which its backward operator cannot be. "
                "Take second derivatives of the module run eagerly, or with torch.func."
            )
        if gradient.style == "taped":
            intact = not plan.written and _versions(ctx.kept) == ctx.versions
            returned = training.backward.call(*extra, *grads, *operands, intact)
        else:
            returned = training.backward.call(*grads, *operands, *extra)
        found = dict(zip(gradient.given, as_list(returned), strict=True))
        # What only an unused result leads to has no gradient at all.
        wanted = frozenset().union(*(ctx.reach[at] for at in live)) if ctx.reach else found.keys()
        return None, None, *(found.get(i) if i in wanted else None for i in range(len(operands)))


def _versions(values: Sequence[Any]) -> list[int]:
    return [dispatch.version(value) for value in values if isinstance(value, Tensor)]
