"""Turn a body's assignments to buffers into writes, which is all that an operator can do.

``self.mean = new`` becomes ``self.mean.copy_(new)`` once the body has returned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.tree import UnflattenContext, flatten_result
from fxkit._compat.dispatch import storage_id
from fxkit._compat.watching import without_torch_function


def write_back(box: Definition, buffers: Sequence[tuple[str, Any, Any]], result: Any) -> Any:
    """Write each buffer's new value into its old tensor, and return the result.

    ``buffers`` has the name, the old tensor and the present one of each. Where the result or a new
    value lies in memory that is about to be overwritten, it is copied first.
    """
    assigned = {id(old): (name, old, new) for name, old, new in buffers if new is not old}
    if not assigned:
        return result
    for name, old, new in buffers:
        if id(old) in assigned and assigned[id(old)][2] is not new:
            raise box.error(
                f"assigns to {assigned[id(old)][0]}, which is the same tensor as {name}. "
                "Register a tensor of its own for each buffer."
            )
    overwritten = {_memory_of(old) for _, old, _ in assigned.values()}

    def saved(value: Any) -> Any:
        is_at_risk = isinstance(value, Tensor) and _memory_of(value) in overwritten
        return value.clone() if is_at_risk else value

    if result is not NotImplemented:
        tree, leaves = flatten_result(result)
        result = tree.build(UnflattenContext(list(map(saved, leaves))))
    for old, new in [(old, saved(new)) for _, old, new in assigned.values()]:
        old.copy_(new)
    return result


def _memory_of(tensor: Tensor) -> int:
    with without_torch_function():  # A tracer may be listening, as under `dissolve`.
        return storage_id(tensor)
