"""The residual that the body of a training operator passes to the body of its backward.

A real residual is one byte that stands for a tape, which needs Python. A traced backward runs the
forward again instead, so it needs only what a second run cannot compute: the operands that were
overwritten, and the results of random operators. Those travel as bytes in one tensor::

    forward:   y, mask = native_dropout(x);  residual = cat([bytes of y, bytes of mask])
    backward:  y, mask = slices of the residual;  grad_x = native_dropout_backward(grad, mask)

Both sides meet the same operators in the same order, so the layout need not be written down. For a
body that neither writes nor draws, the residual is one byte that nothing reads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.infer.metadata import layout_of
from fxkit._boxes.ops.run.forward import with_order
from fxkit._compat.dispatch import TorchDispatchMode, schema_of, tree_leaves, tree_map_only


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """The bytes of the tensors, one after the other, on the device of the first."""
    if not tensors:
        return torch.zeros(1, dtype=torch.uint8, device="cpu")
    flat = [tensor.detach().contiguous().view(-1) for tensor in tensors]
    return torch.cat([part.view(torch.uint8).to(tensors[0].device) for part in flat])


class ResidualReader:
    """Takes tensors out of a residual, in the order in which they were packed."""

    def __init__(self, residual: Tensor) -> None:
        self._residual = residual
        self._offset: Any = 0

    def next_like(self, like: Tensor) -> Tensor:
        """The next tensor, which has the shape, dtype, device and layout of ``like``."""
        # `numel()` would be traced as a use of the random operator that gave `like`.
        length = math.prod(like.shape) * like.element_size()
        # A copy starts at an address that suits any dtype.
        data = self._residual.narrow(0, self._offset, length).to(like.device, copy=True)
        self._offset = self._offset + length
        return with_order(data.view(like.dtype).view(like.shape), layout_of(like)[0])


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


class SavingDraws(TorchDispatchMode):
    """Keeps a copy of what each random operator returns."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saved: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_random(func):
            self.saved += [leaf.clone() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result


class ReadingDraws(TorchDispatchMode):
    """Gives each random operator the results that ``SavingDraws`` kept for it.

    The operator still runs, for the shapes. Nothing uses its node, which is removed afterwards.
    """

    def __init__(self, reader: ResidualReader) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reader = reader

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_random(func):
            return result
        if schema_of(func).is_mutable:
            return tree_map_only(Tensor, lambda t: t.copy_(self._reader.next_like(t)), result)
        return tree_map_only(Tensor, self._reader.next_like, result)
