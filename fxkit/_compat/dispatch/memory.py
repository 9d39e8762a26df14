"""A tensor's memory, and what autograd has noted on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._compat.dispatch.captures import in_functorch
from fxkit._compat.shapes import estimate

_C: Any = torch._C
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of


def version(tensor: Tensor) -> int:
    """A count of the writes to the tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(values: Sequence[Any]) -> list[int]:
    """The versions of the tensors among the values."""
    return [version(value) for value in values if isinstance(value, Tensor)]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return int(tensor.untyped_storage()._cdata) if _C._has_storage(tensor) else id(tensor)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the stretches of memory that two tensors cover have anything in common."""
    if in_functorch():
        return first is second
    if not is_alias_of(first, second) and base_of(first) is not base_of(second):
        return False

    def span(tensor: Tensor) -> range:
        start = estimate(tensor.storage_offset())
        steps = zip(map(estimate, tensor.shape), map(estimate, tensor.stride()), strict=True)
        return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))

    return span(first).start < span(second).stop and span(second).start < span(first).stop


def users_of_memory(tensor: Tensor) -> int:
    """How many tensors share this tensor's storage, itself included."""
    storage = tensor.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata)) - 1  # One use is that of ``storage``.


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or array can see this tensor's memory."""
    # Memory that NumPy has seen is not resizable.
    return users_of_memory(tensor) == 1 and tensor.untyped_storage().resizable()


def move_to_storage(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    """Point a tensor at the same place in another storage, unseen by autograd."""
    with _C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)
