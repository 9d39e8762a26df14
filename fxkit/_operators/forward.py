"""What a forward operator does on every step.

A compiler relies on three things that a body knows nothing of. ``run_functional`` sees to the first
two, and ``released`` to the third:

1. The operands are unchanged, unless the schema says otherwise. A body that writes gets clones.
2. The results have the structure, sizes and dtypes that the fake kernel gave.
3. The results have the planned strides and are seen by nobody else, so they can be overwritten.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import dispatch, shapes
from fxkit._compat.dispatch import sdpa_backends, version
from fxkit._operators.definition import Definition
from fxkit._operators.eager import run_fastest
from fxkit._operators.gradients import StateAtCall
from fxkit._operators.metadata import (
    Leaf,
    Order,
    TensorPattern,
    View,
    autocasting,
    copy_with_order,
    empty,
    has_order,
    layout_of,
    with_order,
)
from fxkit._operators.operator import Operator, Promise
from fxkit._operators.plan import Output, Plan
from fxkit._operators.signature import Signature
from fxkit._operators.traces import Trace, forward_trace
from fxkit._operators.tree import SINGLE, Unsupported, flatten_result, number_kind
from fxkit._state.equality import same_values
from fxkit._state.structure import tensors_in
from fxkit._state.thread import this_thread

Runner = Callable[[Sequence[Any]], Any]
_NUMBERS: dict[str | None, Any] = {"SymInt": int, "float": float, "bool": bool}


def result_leaves(plan: Plan, result: Any) -> list[Any]:
    """The leaves of a result, which must have the planned structure."""
    if isinstance(result, Tensor) and plan.result == SINGLE and plan.outputs[0].kind == "Tensor":
        return [result]
    box = plan.signature.box
    try:
        tree, leaves = flatten_result(result)
    except Unsupported as error:
        raise box.error(f"returns {error}, which no operator can return.") from None
    kinds = ["Tensor" if isinstance(leaf, Tensor) else number_kind(leaf) for leaf in leaves]
    is_as_planned = tree == plan.result and kinds == plan.kinds_of_results
    if not is_as_planned or any(leaves[index] != flag for index, flag in plan.flags.items()):
        raise box.error(
            f"returned a {type(result).__name__} of another structure than its operator was "
            "defined for. Make every path return the same structure, on fake tensors too; say what "
            "that is with register_fake, or lower with an example of this call."
        )
    return [
        _NUMBERS[kind](leaf) if type(leaf).__module__ == "numpy" else leaf
        for leaf, kind in zip(leaves, kinds, strict=True)
    ]


def run_functional(
    plan: Plan, operands: Sequence[Any], run: Runner, operator: Operator | None = None
) -> list[Any]:
    """Call ``run``, and return what the operator returns. Autograd sees through this.

    With an ``operator``, the results are held to what its fake kernel has promised.
    """
    signature, inputs = plan.signature, operands
    is_skipped = this_thread.in_dry_run and signature.box.effects
    if is_skipped and operator and operator.made_up_result:
        run = operator.made_up_result
    if plan.written:
        refuse_overlap(signature, plan.written, operands)
        inputs = [value.clone() if i in plan.written else value for i, value in enumerate(operands)]
    versions = [version(operands[index]) for index in plan.read_only]
    if plan.has_surroundings or not dispatch.torch_function_is_enabled():
        with _surroundings(plan), dispatch.torch_function_restored():
            same = dict(plan.twins)
            leaves = result_leaves(plan, run([inputs[same.get(i, i)] for i in range(len(inputs))]))
    else:
        leaves = result_leaves(plan, run(inputs))
    for index, old in zip(plan.read_only, versions, strict=True):
        if version(operands[index]) != old:
            raise unplanned_write(plan, index)
    # An autocast block around a graph that was captured without one changes its dtypes.
    is_as_captured = plan.autocast or not dispatch.any_autocast_enabled()
    if leaves and operator and operator.shape_checks.made and is_as_captured:
        operator.shape_checks.check(signature.box, operands, leaves)
        if plan.views and not is_skipped and not dispatch.in_functorch():
            check_views(operator, inputs, leaves)
    if len(plan.returned) == len(leaves) == len(plan.outputs):
        return leaves
    leaves += [inputs[index] for index in plan.written]
    return [leaves[index] for index in plan.returned]


@contextlib.contextmanager
def _surroundings(plan: Plan) -> Iterator[None]:
    with autocasting(plan.autocast), contextlib.ExitStack() as stack:
        if plan.attention:
            stack.enter_context(sdpa_backends(*plan.attention))
        if plan.enables_grad:
            stack.enter_context(torch.enable_grad())
        yield


def unplanned_write(plan: Plan, index: int) -> Exception:
    return plan.signature.box.error(
        f"wrote to {plan.signature.form.names[index]}, which it did not do when it was planned. "
        "Write to it on every path, or to a copy; a register_fake function must write to it too."
    )


def refuse_overlap(signature: Signature, writes: Sequence[int], operands: Sequence[Any]) -> None:
    """Refuse a write to an operand that shares memory with another, which would not see it."""
    for written in writes:
        for other in signature.tensors:
            if other != written and dispatch.overlap(operands[written], operands[other]):
                names = signature.form.names
                raise signature.box.error(
                    f"writes to {names[written]}, which shares its memory with {names[other]}. "
                    "Pass a clone for one of them."
                )


def laid_out(plan: Plan, values: list[Any]) -> list[Any]:
    """Give the results the strides that the graph around the operator expects."""
    for position, index in enumerate(plan.returned):
        if isinstance(values[position], Tensor):
            values[position] = with_order(values[position], plan.outputs[index].order)
    return values


def released(plan: Plan, values: list[Any], operands: Sequence[Any]) -> list[Any]:
    """Make the results a compiler's to overwrite: copy those that anything else can see.

    ``values`` must hold the last references to them.
    """
    for position, index in enumerate(plan.returned):
        if isinstance(values[position], Tensor):
            values[position] = dispatch.waited(values[position]).detach()
            values[position] = _released(plan, plan.outputs[index], values[position], operands)
    return values


def _released(plan: Plan, output: Output, value: Tensor, operands: Sequence[Any]) -> Tensor:
    if type(value) is dispatch.FakeTensor:
        raise plan.signature.box.error(
            "returned a fake tensor, which a cache inside it kept from capture. "
            "Fill that cache with an eager call before capturing."
        )
    if dispatch.has_wrapper_subclass([value]):  # A compiler only ever gets what is inside it.
        return value
    if _is_private(value) and has_order(value, output.order):
        return value
    signature = plan.signature
    may_be_copied = output.is_disguised or plan.is_pure or signature.copies_show == {False}
    for index in signature.tensors if signature.box.strict and not may_be_copied else ():
        if dispatch.is_alias_of(value, operands[index]):
            raise signature.box.error(
                f"returns {signature.form.names[index]} or a view of it on only some calls. Its "
                "operator must return a copy, and a later write to one would not reach the other. "
                "Return a clone, or accept the copy with strict=False."
            )
    return copy_with_order(value, output.order)


def _is_private(value: Tensor) -> bool:
    """Whether a compiler may take the tensor's memory for a fresh buffer."""
    is_plain = not (value.storage_offset() or value.is_conj() or value.is_neg())
    return is_plain and dispatch.owns_its_memory(value)


def is_fresh_like(operand: Tensor, grad: Tensor) -> bool:
    """Whether nothing else can see a gradient, and it has the strides of the fake kernel's."""
    return _is_private(grad) and (
        (operand.is_contiguous() and grad.is_contiguous())
        or grad.stride() == torch.empty_like(operand, device="meta").stride()
    )


def private_with_order(value: Tensor, order: Order) -> Tensor:
    """Like ``with_order``, but it also copies a tensor whose memory anything else can see."""
    return (
        value if _is_private(value) and has_order(value, order) else copy_with_order(value, order)
    )


def run_kernel(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    """The kernel of a functional operator below autograd."""
    if dispatch.autograd_is_hidden():
        with dispatch.autograd_restored(), torch.no_grad():
            return run_kernel(operator, operands)
    plan, before = operator.plan, {}
    if plan.mutated:
        operands = _apart_from_writes(plan, operands)
    if operator.is_recomputed:
        operator.state_at_call = StateAtCall(plan.signature)
    if trace := _trace_for(operator, operands):
        return made_private(trace(*operands), [plan.outputs[index] for index in plan.returned])
    # Inference may not have seen such a body run, and a write through NumPy shows only in the
    # values. So the first call compares those.
    if not operator.has_run and operator.box.fake is not None and not plan.is_pure:
        tensors = (i for i in plan.read_only if dispatch.is_plain_with_values(operands[i]))
        before = {index: operands[index].clone() for index in tensors}
    values = run_functional(
        plan, operands, functools.partial(run_fastest, plan.signature), operator
    )
    for index, old in before.items():
        if not same_values(old, operands[index]):
            raise unplanned_write(plan, index)
    operator.has_run = True
    if operator.state_at_call:
        operator.state_at_call.finish()
    return released(plan, values, operands)


def _apart_from_writes(plan: Plan, operands: Sequence[Any]) -> list[Any]:
    """The operands, with a clone of each that lies in memory which the call writes to.

    A capture refuses that, so Inductor has dropped the model's own clone: pytorch/pytorch#198031.
    """
    found = list(operands)
    for written, read in plan.writes_and_reads:
        pair = operands[written], operands[read]
        if dispatch.is_alias_of(*pair) and dispatch.overlap(*pair):
            found[read] = operands[read].clone()
    return found


def _trace_for(operator: Operator, operands: Sequence[Any]) -> Trace | None:
    """The graph that stands for the body in this call, if a compiler has planned it as pure."""
    plan = operator.plan
    signature = plan.signature
    if (
        not plan.is_pure
        or signature.box.kernels
        or signature.box.fake
        or not dispatch.is_ordinary(operands)
    ):
        return None
    if dispatch.any_autocast_enabled():
        return None
    for promise, values, _ in operator.shape_checks.covering(operands):
        if not promise.may_trace or (
            operator.checks_reads and promise.reads.changes(signature.roots)
        ):
            continue
        if promise.trace is None:
            body = functools.partial(returned_by_body, plan)
            promise.trace = forward_trace(signature, promise.seen, body, plan.has_surroundings)
            promise.may_trace = promise.trace is not None
        if promise.trace and all(shapes.evaluate(c, values) for c in promise.trace[1]):
            return promise.trace[0]
    return None


def returned_by_body(plan: Plan, *operands: Any) -> list[Any]:
    """What the operator returns, from its body and with no check against a capture's promises."""
    return laid_out(plan, run_functional(plan, operands, plan.signature.run_body))


def made_private(values: list[Any], planned: Sequence[Output | Leaf]) -> list[Any]:
    """Like ``released``, for the results of a trace, which need no other check."""
    for position, output in enumerate(planned):
        if isinstance(values[position], Tensor):
            values[position] = values[position].detach()  # A view lets go of its base.
            values[position] = private_with_order(values[position], output.order)
    return values


# Check that a result which a graph takes for a view is one on this call too.
#
# For a body that returned `x[:2]` at inference, the operator returns nothing, and the graph slices
# `x` itself. If the body now returns something else, the graph would not notice.


def check_views(operator: Operator, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """Raise unless the planned views are among the results."""
    if not all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors_in(operands)):
        return  # A subclass may have no memory of its own to compare.
    box = operator.box
    for promise, values, _ in operator.shape_checks.covering(operands):
        for index in operator.plan.views:
            if (view := promise.metadata.leaves[index].view) is None:
                continue
            base = (operands if view.of_operand else results)[view.base].detach()
            if not view.of_operand:  # The operator returns it with the strides that were planned.
                order = promise.metadata.leaves[view.base].order
                if layout_of(base) != (order, True):
                    base = empty(base.shape, base, order).copy_(base)
            planned = view.replay(base, values)
            if not _is_same_memory(planned, results[index]) and not (
                same_values(planned, results[index]) and _may_copy(box, promise, operands, view)
            ):
                names = operator.plan.signature.form.names
                what = names[view.base] if view.of_operand else "another result"
                raise box.error(
                    f"returned {what} or a view of it when it was planned, and something else "
                    "now. Return a clone on that path, and a new tensor from register_fake."
                )


def _may_copy(box: Definition, promise: Promise, operands: Sequence[Any], view: View) -> bool:
    """Whether a result that merely has the view's values may be replaced by the view.

    Not if it could depend on a trainable operand: ``x + adapter(x)`` equals ``x`` while the adapter
    is still zero, and the adapter would get no gradient.
    """
    others = (operand for index, operand in enumerate(operands) if index != view.base)
    if not view.of_operand or not dispatch.any_requires_grad(*others):
        return True
    # A kernel may copy, a fake may be loose, and `reshape` copies for other strides.
    return bool(box.kernels or box.fake) or not all(map(_fits, promise.pattern, operands))


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    def layout(tensor: Tensor) -> list[int]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return [int(tensor.storage_offset()), *(stride for size, stride in steps if size > 1)]

    is_shared = dispatch.storage_id(first) == dispatch.storage_id(second)
    is_in_place = not first.numel() or (is_shared and layout(first) == layout(second))
    return is_in_place and first.shape == second.shape


def _fits(pattern: Any, operand: Any) -> bool:
    """Whether the operand is sure to be laid out as it was at inference."""
    return not isinstance(pattern, TensorPattern) or (
        not pattern.strides and layout_of(operand) == (pattern.order, True)
    )
