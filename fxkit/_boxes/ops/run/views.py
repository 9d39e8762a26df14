"""Check that a result which a graph takes for a view is one on this call too.

For a body that returned ``x[:2]`` at inference, the operator returns nothing, and the graph slices
``x`` itself. If the body now returns something else, the graph would not notice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.metadata import TensorPattern, View, empty, layout_of
from fxkit._boxes.ops.infer.shape_checks import Promise
from fxkit._boxes.ops.operator import Operator
from fxkit._compat import dispatch
from fxkit._objects.equality import same_values
from fxkit._objects.structure import tensors_in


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
    return not first.numel() or (is_shared and layout(first) == layout(second))


def _fits(pattern: Any, operand: Any) -> bool:
    """Whether the operand is sure to be laid out as it was at inference."""
    return not isinstance(pattern, TensorPattern) or (
        not pattern.strides and layout_of(operand) == (pattern.order, True)
    )
