"""Turn a plan into a ``torch.library`` operator."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._boxes.ops import fakes
from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.flatten.tree import SINGLE, UnflattenContext
from fxkit._boxes.ops.infer.body_watcher import PURITY_OF_OPERATORS
from fxkit._boxes.ops.infer.inference import infer_metadata, needs_of
from fxkit._boxes.ops.infer.metadata import Purity, current_autocast
from fxkit._boxes.ops.operator import OPERATORS, Operator
from fxkit._boxes.ops.packing import Packing
from fxkit._boxes.ops.plan import GradientPlan, Plan, as_list, as_returned, functional_plan, schema
from fxkit._boxes.ops.run import backward, forward
from fxkit._boxes.ops.run.eager import call_eagerly
from fxkit._boxes.ops.run.training import Differentiated, Training, plan_gradient
from fxkit._compat import dispatch, shapes
from fxkit._compat.dispatch import fx_state, hidden_from_dynamo, is_capturing, mode_count
from fxkit._compat.inductor import keep_out_of_cuda_graphs
from fxkit._graph.tags import annotating
from fxkit._objects.thread import this_thread, thread_state
from fxkit._stored import stored

Kernel = Callable[[Sequence[Any]], list[Any]]
_lock = threading.RLock()
#: The key at which a kernel runs before ``torch.func`` has touched the call.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def call_captured(
    signature: Signature, operands: Sequence[Any], numbers: Collection[int] = ()
) -> Any:
    """Call a box under capture: one functional operator, then its writes and its views."""
    operands = [dispatch.as_traced(one) if isinstance(one, Tensor) else one for one in operands]
    autocast = current_autocast()
    metadata, seen = infer_metadata(signature, operands, needs_of(signature, operands), autocast)
    plan = functional_plan(signature, metadata, autocast, numbers)
    forward.refuse_overlap(plan, operands)
    with annotating(signature.box.annotation):
        returned = plan.unpacked(define(plan).call(*operands))
    values = dict(zip(plan.returned, returned, strict=True))
    for position, index in enumerate(plan.written, plan.result_count):
        operand = operands[index]
        # Autograd allows a write to a parameter only while it is not looking.
        is_tracked = torch.is_grad_enabled() and not (operand.is_leaf and operand.requires_grad)
        with torch.set_grad_enabled(is_tracked):
            operand.copy_(values[position])

    def leaf(index: int) -> Any:
        if index not in values:
            if view := metadata.leaves[index].view:
                base = operands[view.base] if view.of_operand else leaf(view.base)
                values[index] = view.replay(base, seen.values)
            else:
                values[index] = shapes.evaluate(metadata.leaves[index].sizes[0], seen.values)
        return values[index]

    return plan.result.build(UnflattenContext([leaf(index) for index in range(plan.result_count)]))


def define(plan: Plan) -> Operator:
    """The forward operator of a plan. A name, once given, never runs another body."""
    with _lock:
        operators = plan.signature.operators
        if plan not in operators:
            operators[plan] = (_composite if plan.is_composite else _functional)(plan)
        operator: Operator = operators[plan]
        return operator


def define_training(gradient: GradientPlan) -> Training:
    with _lock:
        operators = gradient.forward.signature.operators
        if gradient not in operators:
            plain = define(gradient.forward)
            taped = _training_overload(plain, gradient) if gradient.style == "taped" else plain
            back = _backward(plain, gradient) if gradient.given else None
            operators[gradient] = Training(plain, taped, back, gradient)
        training: Training = operators[gradient]
        return training


@stored("restore")
def restore(plan: Plan, gradient: GradientPlan | None, is_backward: bool) -> dispatch.OpOverload:
    """Define a pickled operator."""
    if gradient is None:
        return define(plan).op
    training = define_training(gradient)
    return (training.backward if is_backward else training.forward).op  # type: ignore[union-attr]


class _Registration:
    """Declares an operator under the first free overload name, and attaches its kernels."""

    def __init__(
        self,
        plan: Plan,
        overload: str,
        arguments: list[str],
        returns: list[str],
        gradient: GradientPlan | None = None,
        *,
        is_backward: bool = False,
    ) -> None:
        name = plan.signature.box.name + ("_backward" if is_backward else "")
        namespace, _, short = name.partition("::")
        candidates = itertools.chain([overload], (f"{overload}_{n}" for n in itertools.count(2)))
        overload = next(one for one in candidates if not dispatch.is_defined(name, one))
        self._name = short if overload == "default" else f"{short}.{overload}"
        self._library = _library(namespace)
        # Bodies are Python, and residuals live on the host.
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]
        if plan.is_composite:
            tags.append(torch.Tag.maybe_aliasing_or_mutating)
        elif plan.purity is not Purity.PURE and not is_backward:
            tags.append(torch.Tag.nondeterministic_seeded)  # It keeps twin calls apart.
        packing = Packing(arguments)
        self._library.define(self._name + schema(overload, packing.arguments, returns), tags=tags)
        op = getattr(getattr(getattr(torch.ops, namespace), short), overload)
        self.operator = OPERATORS[op] = Operator(plan, op, packing, gradient, is_backward)
        PURITY_OF_OPERATORS[op] = plan.purity, plan.draws
        op.__reduce_ex__ = lambda protocol: (restore, (plan, gradient, is_backward))
        if torch.Tag.nondeterministic_seeded in tags:
            dispatch.keep_twins_apart(op)
        if plan.is_ordered and not is_backward:
            dispatch.order_effects(self._library, op)
        elif plan.must_be_kept and not is_backward:
            fx.node.has_side_effect(op)

    def kernel(self, key: str) -> Callable[[Callable[..., Any]], None]:
        return lambda function: self._library.impl(self._name, self._as_kernel(function), key)

    def _as_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        packing = self.operator.packing
        if not packing.lists:
            return hidden_from_dynamo(function)
        return hidden_from_dynamo(lambda *args, **_: function(*packing.unpack(args)))

    def below_autograd(
        self, real: Kernel, fake: Kernel, pack: Callable[[list[Any]], Any] = as_returned
    ) -> None:
        self._real: Callable[..., Any] = lambda *args, **_: pack(real(args))
        self.kernel("CompositeExplicitAutograd")(self._real)

        def on_fakes(*args: Any, **_: bool) -> Any:
            if self.operator.plan.is_ordered:
                keep_out_of_cuda_graphs(self.operator.op)
            return pack(fake(args))

        torch.library.register_fake(self.operator.op, self._as_kernel(on_fakes), lib=self._library)

    def redispatch(self, args: Sequence[Any]) -> Any:
        """Go on below autograd, without the dispatcher where it could only come back here."""
        if not _is_replaceable(self.operator.plan) and dispatch.is_ordinary(args):
            return self._real(*args)
        with dispatch.below_autograd():
            return self.operator.call(*args)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def _is_replaceable(plan: Plan) -> bool:
    """Whether a backend may have its own kernels, as it may for operators with plain schemas."""
    return plan.signature.box.backward is not None or plan.signature.box.recompute


def _is_dissolving(plan: Plan) -> bool:
    return this_thread.dissolves is not None and this_thread.dissolves(plan.signature.box)


def _composite(plan: Plan) -> Operator:
    registration = _Registration(plan, plan.overload(), plan.arguments(), plan.returns())
    signature = plan.signature

    def returned(result: Any) -> Any:
        leaves = forward.result_leaves(plan, result)
        return plan.packed([leaves[index] for index in plan.returned])

    def call(*operands: Any, **_: bool) -> Any:
        if _is_dissolving(plan):
            return body(*operands)
        if is_capturing() and not dispatch.in_functorch():
            return returned(call_captured(signature, operands, plan.returned))
        if signature.box.effects and this_thread.in_dry_run:
            return returned(fakes.made_up_result(signature, operands))
        return returned(call_eagerly(signature, operands))

    def body(*operands: Any) -> Any:
        return returned(signature.run_body(operands))

    def on_fakes(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            return call(*registration.operator.packing.unpack(args))

    registration.kernel("CompositeImplicitAutograd")(call)
    registration.kernel(_BEFORE_TRANSFORMS)(call)
    # Without autograd, as in inference mode, fake tensors would meet the operator whole.
    op = registration.operator.op
    library = _library(op.namespace)
    torch.library.register_torch_dispatch(op, dispatch.FakeTensorMode, on_fakes, lib=library)
    registration.operator.body = body
    return registration.operator


def _functional(plan: Plan) -> Operator:
    registration = _Registration(plan, plan.overload(), plan.arguments(), plan.returns())
    operator, signature = registration.operator, plan.signature
    run = functools.partial(call_eagerly, signature)

    def differentiable(*operands: Any, **_: bool) -> Any:
        return plan.packed(forward.laid_out(plan, forward.run_functional(operator, operands, run)))

    is_direct = signature.is_flat and plan.is_plain and plan.result == SINGLE and not plan.is_padded
    is_direct &= not (signature.box.compile or signature.box.recompute)
    promises = operator.promises

    @registration.kernel("Autograd")
    def autograd(*operands: Any, **_: bool) -> Any:
        box = signature.box
        # The commonest call, with autograd on and no compiler around, goes straight to the body.
        is_bare = is_direct and box.is_bare and not promises.made
        if is_bare and torch.is_grad_enabled() and not (fx_state.CURRENT_PATCHER or mode_count()):
            result = box.body(*operands)
            if type(result) is not Tensor:
                (result,) = forward.result_leaves(plan, result)
            return result.contiguous()
        if is_capturing():
            if _is_dissolving(plan):
                return body(*operands)
            return plan.packed(_captured(operator, operands))
        if dispatch.in_forward_ad() or (
            torch.is_grad_enabled()
            and (not _is_replaceable(plan) or dispatch.any_requires_grad(*operands))
        ):
            return differentiable(*operands)
        return registration.redispatch(operands)

    def body(*operands: Any) -> Any:
        unchecked = Operator(plan, operator.op, operator.packing)
        values = forward.run_functional(unchecked, operands, signature.run_body)
        return plan.packed(forward.laid_out(plan, values))

    registration.kernel(_BEFORE_TRANSFORMS)(differentiable)
    registration.below_autograd(
        functools.partial(forward.run_kernel, operator),
        functools.partial(fakes.forward, operator),
        plan.packed,
    )
    operator.body = body
    operator.stand_in = functools.partial(fakes.made_up_result, signature)
    return operator


def _captured(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    """A functional operator meets autograd during a capture, which need not be its first."""
    plan, signature = operator.plan, operator.plan.signature
    autocast, is_ordered = plan.autocast or current_autocast(), plan.must_be_kept
    is_ordered &= dispatch.in_torch_compile()
    if (autocast, is_ordered) != (plan.autocast, plan.is_ordered):
        operator = define(plan := replace(plan, autocast=autocast, is_ordered=is_ordered))
    inferred = infer_metadata(signature, operands, needs_of(signature, operands), autocast)
    fakes.promise(operator, inferred)
    with _without_effects_at_capture(operator):
        if gradient := plan_gradient(plan, inferred, operands):
            fakes.salt_caches(operator, gradient.overload(), gradient.outputs, gradient.given)
            values = Differentiated.apply(define_training(gradient), inferred.metadata, *operands)
        else:
            with dispatch.below_autograd():
                values = as_list(operator.call(*operands))
    if plan.purity is not Purity.PURE:
        dispatch.forbid_recomputing_last_call()
    return list(values[: len(plan.returned)])


def _without_effects_at_capture(operator: Operator) -> contextlib.AbstractContextManager[None]:
    """A capture on real tensors runs the kernel."""
    is_spared = operator.box.effects and is_capturing()
    return thread_state(in_dry_run=True) if is_spared else contextlib.nullcontext()


def _training_overload(plain: Operator, gradient: GradientPlan) -> Operator:
    plan, overload = plain.plan, f"train_{gradient.overload()}"
    returns = [*plan.returns()[: len(plan.returned)], "Tensor"]
    registration = _Registration(plan, overload, plan.arguments(), returns, gradient)

    @registration.kernel("Autograd")
    def autograd(*operands: Any, **_: bool) -> Any:
        if not (torch.is_grad_enabled() or plain.box.effects):  # As in every compiled step.
            return registration.redispatch(operands)
        needs = needs_of(plan.signature, operands) or ()
        if not set(needs) <= set(gradient.inputs):
            raise plain.box.error(
                "is in a graph that was captured while fewer of its operands required a gradient. "
                "Capture it again."
            )
        with _without_effects_at_capture(plain):
            if not needs:
                return registration.redispatch(operands)
            return as_returned(Differentiated.apply(define_training(gradient), None, *operands))

    registration.below_autograd(
        functools.partial(backward.run_training, plain, gradient),
        lambda operands: [*fakes.forward(plain, operands), backward.empty_residual(plan)],
    )
    return registration.operator


def _backward(plain: Operator, gradient: GradientPlan) -> Operator:
    returns = ["Tensor"] * len(gradient.given)
    registration = _Registration(
        plain.plan, gradient.overload(), gradient.arguments(), returns, gradient, is_backward=True
    )
    operator = registration.operator

    @registration.kernel("Autograd")
    def autograd(*args: Any, **_: bool) -> Any:
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*args):
            return as_returned(_DifferentiableOnce.apply(operator, *args))
        return registration.redispatch(args)

    registration.below_autograd(
        functools.partial(backward.run_backward, plain, gradient),
        functools.partial(fakes.backward, gradient),
    )
    if gradient.style == "registered":
        operator.body = lambda *args: as_returned(backward.gradients_for(plain, gradient, args))
    return operator


class _DifferentiableOnce(torch.autograd.Function):
    """Makes a gradient of a backward operator an error, where PyTorch would give none."""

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
