"""Turn a plan into an operator, and call operators under a capture.

One kind of call can have five overloads. For ``y = box(x)``, where the body also writes to ``x``:

==========  =========================================  ===========================================
composite   ``y = f.v1(x)``                            in Dynamo's graph and in a lowered one
mutable     ``y = f.v4(x)``, with ``Tensor(a!) x``     what that becomes if no gradient is needed
functional  ``y, new_x = f.v2(x); x.copy_(new_x)``     what it becomes otherwise, when captured
training    ``y, new_x, saved = f.train_v3(x)``        in its place, if a gradient is derived
backward    ``f_backward.v3(grad_y, x, saved)``        in the backward graph
==========  =========================================  ===========================================

Each picks the next in its kernel, so the choice is made by the capture that meets it. While nothing
captures, the first three just call the body, and autograd and ``torch.func`` see through them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxkit._compat import dispatch, shapes
from fxkit._compat.bytecode import may_compare_objects
from fxkit._compat.dispatch import fx_state, is_capturing, mode_count, schema_of, wants_operators
from fxkit._graph.tags import annotating
from fxkit._operators import backward, built_ins, fakes, forward
from fxkit._operators.eager import call_eagerly
from fxkit._operators.inference import infer_metadata, needs_of
from fxkit._operators.library import BEFORE_TRANSFORMS, Declaration, SubclassRule
from fxkit._operators.metadata import OutputMetadata, current_autocast
from fxkit._operators.operator import Operator
from fxkit._operators.plan import (
    GradientPlan,
    Plan,
    as_list,
    as_returned,
    entry_plan,
    functional_plan,
)
from fxkit._operators.signature import Signature
from fxkit._operators.traces import warn_not_compiled
from fxkit._operators.training import DifferentiableOnce, Differentiated, Training, plan_gradient
from fxkit._operators.tree import SINGLE, UnflattenContext
from fxkit._state.thread import this_thread, thread_state
from fxkit._stored import stored

_lock = threading.RLock()

#: After this many kinds of operands, eager calls of a ``compile=True`` box run its body as it is.
_MOST_COMPILED = 32


def call_captured(
    signature: Signature, operands: Sequence[Any], numbers: Collection[int] = ()
) -> Any:
    """Call a box under capture: one functional operator, then its writes and its views.

    ``numbers`` are as for ``functional_plan``.
    """
    operands = [dispatch.as_traced(v) if isinstance(v, Tensor) else v for v in operands]
    autocast, needs = current_autocast(), needs_of(signature, operands)
    metadata, seen = infer_metadata(signature, operands, needs, autocast)
    plan = functional_plan(signature, metadata, autocast, numbers)
    forward.refuse_overlap(signature, metadata.written, operands)
    if plan.can_write_in_place(operands, needs):
        if dispatch.in_torch_compile():  # It makes the operator functional, and then mutable again.
            plan = plan.in_place()
        elif dispatch.traces_before_dispatch():  # Export. Whoever runs its graph makes the choice.
            plan = entry_plan(signature, metadata, autocast)
    with annotating(signature.box.annotation):
        returned = as_list(define(plan).call(*operands))[: len(plan.returned)]
    values = dict(zip(plan.returned, returned, strict=True))
    torch.autograd.graph.increment_version([operands[index] for index in plan.mutated])
    for position, index in enumerate(plan.written, plan.result_count):
        operand = operands[index]
        # Autograd allows a write to a parameter only while it is not looking.
        is_tracked = torch.is_grad_enabled() and not (operand.is_leaf and operand.requires_grad)
        with torch.set_grad_enabled(is_tracked):
            operand.copy_(values[position])

    def leaf(index: int) -> Any:
        """What the operator has returned, or else a view or a number that is made here."""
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
            operators[plan] = _picklable((_composite if plan.is_composite else _functional)(plan))
        operator: Operator = operators[plan]
        operator.checks_reads |= plan.is_default or not dispatch.in_torch_compile()
        operator.accept_subclasses()
        return operator


def define_training(gradient: GradientPlan) -> Training:
    """The operators that train one kind of call."""
    with _lock:
        operators = gradient.forward.signature.operators
        if gradient not in operators:
            plain = called = define(gradient.forward)
            plain.is_recomputed |= gradient.style == "recomputed"
            if gradient.has_training_overload:
                called = _picklable(_training_overload(plain, gradient))
            back = _picklable(_backward(plain, gradient)) if gradient.given else None
            operators[gradient] = Training(plain, called, back, gradient)
        training: Training = operators[gradient]
        for operator in filter(None, training[:3]):
            operator.accept_subclasses()
        return training


def _picklable(operator: Operator) -> Operator:
    """Have the operator pickled as its plan, since another process has yet to define it."""
    recipe = restore, (operator.plan, operator.gradient, operator.is_backward)
    operator.op.__reduce_ex__ = lambda protocol: recipe  # type: ignore[method-assign]
    return operator


@stored("restore")
def restore(plan: Plan, gradient: GradientPlan | None, is_backward: bool) -> dispatch.OpOverload:
    """Define a pickled operator."""
    if gradient is None:
        return define(plan).op
    training = define_training(gradient)
    return (training.backward if is_backward else training.forward).op  # type: ignore[union-attr]


def _is_dissolving(plan: Plan) -> bool:
    return this_thread.dissolves is not None and this_thread.dissolves(plan.signature.box)


def _is_compiled(signature: Signature, operands: Sequence[Any]) -> bool:
    """Whether an eager call goes the way of a captured one, for ``compile=True`` to take effect."""
    box = signature.box
    if not box.compile or dispatch.in_functorch() or dispatch.in_forward_ad():
        return False
    if (
        this_thread.in_dry_run
        or not dispatch.is_ordinary(operands)
        or len(signature.metadata) > _MOST_COMPILED
    ):
        return False
    metadata = infer_metadata(
        signature, operands, needs_of(signature, operands), current_autocast()
    ).metadata
    if metadata.why_opaque:
        warn_not_compiled(box.name, metadata.why_opaque)
    return not metadata.why_opaque


def _composite(plan: Plan) -> Operator:
    declaration = Declaration(plan, plan.overload(), plan.arguments(), plan.returns())
    signature = plan.signature

    def returned(result: Any) -> Any:
        leaves = forward.result_leaves(plan, result)
        return plan.packed([leaves[index] for index in plan.returned])

    def body(*operands: Any) -> Any:
        return returned(signature.run_body(operands))

    def call(*operands: Any, **_: bool) -> Any:
        if _is_dissolving(plan):
            return body(*operands)
        if (wants_operators() and not dispatch.in_functorch()) or _is_compiled(signature, operands):
            return returned(call_captured(signature, operands, plan.returned))
        if signature.box.effects and this_thread.in_dry_run:
            return returned(fakes.made_up_result(signature, operands))
        with dispatch.torch_function_restored():
            return returned(call_eagerly(signature, operands))

    def call_in_mode(mode: Any, operands: list[Any]) -> Any:
        with mode:
            return call(*operands)

    declaration.kernel("CompositeImplicitAutograd")(call)
    declaration.kernel(BEFORE_TRANSFORMS)(call)
    # Without autograd, as in inference mode, fake tensors would meet the operator whole.
    declaration.intercept(dispatch.FakeTensorMode, call_in_mode)
    declaration.intercept_subclasses(lambda subclass, operands: call(*operands))
    declaration.operator.body = body
    return declaration.operator


def _functional(plan: Plan) -> Operator:
    declaration = Declaration(plan, plan.overload(), plan.arguments(), plan.returns())
    operator, signature = declaration.operator, plan.signature
    #: The operator's call is the body's, but for the check of the result.
    is_direct = signature.is_flat and plan.is_plain and plan.result == SINGLE and not plan.is_padded
    is_direct &= not (signature.box.compile or signature.box.recompute)

    def body(*operands: Any) -> Any:
        return plan.packed(forward.returned_by_body(plan, *operands))

    def differentiable(*operands: Any, **_: bool) -> Any:
        run = functools.partial(call_eagerly, signature)
        return plan.packed(
            forward.laid_out(plan, forward.run_functional(plan, operands, run, operator))
        )

    @declaration.kernel("Autograd")
    def autograd(*operands: Any, **_: bool) -> Any:
        # The commonest call, with autograd on and no compiler around, goes straight to the body.
        is_bare = is_direct and not operator.shape_checks.made and signature.box.is_bare
        is_bare = is_bare and torch.is_grad_enabled() and dispatch.torch_function_is_enabled()
        if is_bare and not (fx_state.CURRENT_PATCHER or mode_count()):
            with built_ins.inside(signature.box):
                result = signature.box.body(*operands)
            if type(result) is not Tensor:
                (result,) = forward.result_leaves(plan, result)
            return result.contiguous()
        if wants_operators() or _is_compiled(signature, operands):
            if _is_dissolving(plan):
                return body(*operands)
            return plan.packed(_captured(operator, operands))
        # The body may use parameters that are no operands, unless its backward is its own.
        needs_autograd = torch.is_grad_enabled() and (
            not plan.may_be_reimplemented or dispatch.any_requires_grad(*operands)
        )
        if needs_autograd or dispatch.in_forward_ad():
            return differentiable(*operands)
        return declaration.redispatch(operands)

    declaration.kernel(BEFORE_TRANSFORMS)(differentiable)
    declaration.intercept_subclasses(SubclassRule(declaration))
    declaration.below_autograd(
        functools.partial(forward.run_kernel, operator),
        functools.partial(fakes.forward, operator),
        plan.packed,
    )
    operator.body = body
    operator.made_up_result = functools.partial(fakes.made_up_result, signature)
    return operator


def _captured(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    """The autograd kernel of a functional operator during a capture.

    The operator may come from an earlier one, such as an export that is now compiled, so the plan
    is first brought up to date.
    """
    plan, signature = operator.plan, operator.plan.signature
    needs, autocast = needs_of(signature, operands), plan.autocast or current_autocast()
    inferred = infer_metadata(signature, operands, needs, autocast)
    metadata = inferred.metadata
    now = functional_plan(signature, metadata, autocast)
    if now.purity > plan.purity or now.is_opaque:
        plan = replace(plan, purity=now.purity, draws=now.draws, is_opaque=now.is_opaque)
    plan = replace(
        plan,
        autocast=autocast,
        is_ordered=plan.must_be_kept and dispatch.in_torch_compile(),
        attention=plan.attention or dispatch.attention_backends(),
        enables_grad=plan.enables_grad or (needs == () and metadata.asks("is_grad_enabled")),
        twins=plan.twins or _twins(operands, metadata),
    )
    operator = define(plan)
    fakes.promise(operator, inferred)
    if not dispatch.in_torch_compile():
        signature.copies_show.add(True)
    with _without_effects_at_capture(operator):
        if gradient := plan_gradient(plan, inferred, operands):
            training = define_training(gradient)
            operators = [schema_of(called.op) for called in filter(None, training[:3])]
            fakes.salt_caches(
                operator, *map(str, operators), gradient.halves and gradient.halves.digest
            )
            values = Differentiated.apply(training, metadata, *operands)
        else:
            with dispatch.below_autograd():
                values = as_list(operator.call(*operands))
    if plan.draws or not plan.is_pure:
        dispatch.forbid_recomputing_last_call(in_checkpoints=not plan.is_pure)
    return list(values[: len(plan.returned)])


def _twins(operands: Sequence[Any], metadata: OutputMetadata) -> tuple[tuple[int, int], ...]:
    """Each tensor that is an earlier operand too, with that one, if the body uses ``is``."""
    first: dict[int, int] = {}
    tensors = ((index, value) for index, value in enumerate(operands) if isinstance(value, Tensor))
    pairs = [(index, first.setdefault(id(value), index)) for index, value in tensors]
    found = tuple((index, earlier) for index, earlier in pairs if index != earlier)
    ran = metadata.reads.ran if found and metadata.reads else None
    return found if any(map(may_compare_objects, ran or ())) else ()


def _without_effects_at_capture(operator: Operator) -> contextlib.AbstractContextManager[None]:
    """Keep a body with effects from running in a capture on real tensors, which runs kernels."""
    is_spared = operator.box.effects and is_capturing()
    return thread_state(in_dry_run=True) if is_spared else contextlib.nullcontext()


def _training_overload(plain: Operator, gradient: GradientPlan) -> Operator:
    plan, overload = plain.plan, f"train_{gradient.overload()}"
    halves = gradient.halves
    returns = plan.returns()[: len(plan.returned)] + ["Tensor"] * (
        len(halves.residuals) if halves else 1
    )
    declaration = Declaration(plan, overload, plan.arguments(), returns, gradient)

    @declaration.kernel("Autograd")
    def autograd(*operands: Any, **_: bool) -> Any:
        if not (torch.is_grad_enabled() or plain.box.effects):  # As in every compiled step.
            return declaration.redispatch(operands)
        needs = needs_of(plan.signature, operands) or ()
        if not set(needs) <= set(gradient.inputs):
            raise plain.box.error(
                "is in a graph that was captured while fewer of its operands required a gradient. "
                "Capture it again."
            )
        with _without_effects_at_capture(plain):
            if not needs:
                return declaration.redispatch(operands)
            return as_returned(Differentiated.apply(define_training(gradient), None, *operands))

    declaration.intercept_subclasses(SubclassRule(declaration))
    declaration.below_autograd(
        functools.partial(backward.run_forward_half, plain, halves)
        if halves
        else functools.partial(backward.run_training, plain, gradient),
        lambda operands: [*fakes.forward(plain, operands), *fakes.residuals(gradient, operands)],
    )
    if halves:
        declaration.operator.body = lambda *operands: as_returned(halves.forward(*operands))
    return declaration.operator


def _backward(plain: Operator, gradient: GradientPlan) -> Operator:
    returns = ["Tensor"] * len(gradient.given)
    declaration = Declaration(
        plain.plan, gradient.overload(), gradient.arguments(), returns, gradient, is_backward=True
    )
    operator = declaration.operator

    @declaration.kernel("Autograd")
    def autograd(*args: Any, **_: bool) -> Any:
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*args):
            return as_returned(DifferentiableOnce.apply(operator, *args))
        return declaration.redispatch(args)

    declaration.intercept_subclasses(SubclassRule(declaration))
    declaration.below_autograd(
        functools.partial(backward.run_backward, plain, gradient),
        functools.partial(fakes.backward, gradient),
    )
    if gradient.style == "registered":
        operator.body = lambda *args: as_returned(backward.gradients_for(plain, gradient, args))
    elif halves := gradient.halves:
        operator.body = lambda *args: as_returned(halves.backward(plain.box, args))
    return operator
