"""Check that a result which a graph takes as a view is one on this call too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxkit._ops.operator import Operator
from fxkit._ops.rule import TensorPattern, layout_of
from fxkit._sameness import same_values
from fxkit._torch import dispatch


def check_views(operator: Operator, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """The operator drops such a result, and the graph makes the view that was rehearsed."""
    box = operator.box
    for promise in operator.promises.made:
        if (values := promise.values_for(operands)) is None:
            continue
        for index in operator.plan.views:
            if (view := promise.rule.leaves[index].view) is None:
                continue
            base = (operands if view.of_operand else results)[view.base]
            if _is_same_memory(planned := view.replay(base.detach(), values), results[index]):
                continue
            # A kernel may copy, and `reshape` or `contiguous` does for other strides.
            may_copy = box.kernels or not all(map(_fits, promise.pattern, operands))
            if not (may_copy and same_values(planned, results[index])):
                names = operator.plan.signature.form.names
                what = names[view.base] if view.of_operand else "another result"
                raise box.error(
                    f"returned {what} or a view of it when it was planned, and returns something "
                    "else now. Return a clone on that path, and a new tensor from register_fake."
                )


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    def walk(tensor: Tensor) -> list[int]:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return [int(tensor.storage_offset()), *(stride for size, stride in steps if size > 1)]

    is_shared = dispatch.storage_id(first) == dispatch.storage_id(second)
    return not first.numel() or (is_shared and walk(first) == walk(second))


def _fits(pattern: Any, operand: Any) -> bool:
    """Whether the operand is sure to be laid out as the one of the rehearsal."""
    return not isinstance(pattern, TensorPattern) or (
        not pattern.strides and layout_of(operand) == (pattern.order, True)
    )
