"""Tell which sizes are equal for every input, so that they share a node and its guards.

::

    n = x.shape[0]
    h = self.linear(x).relu() + x        # h.shape[0] is n, if the rank of x is guarded.
    q = h.view(n, 4, -1).transpose(0, 1)  # q.shape[1] is n, and q.shape[0] is 4.

Each size is followed back through the calls whose rule is known, to a number or to a dimension of
some tensor. That is its *origin*. A call with no rule ends the search, which
costs a node and nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx, nn

from fxkit._tracers.example.values.facts import FactsByNode
from fxkit._tracers.recording.torch_calls import name_of

#: How many calls back a size is followed.
_DEEPEST = 64
_KEEP_THE_SHAPE = frozenset(
    {"to", "float", "half", "bfloat16", "double", "contiguous", "detach", "softmax", "dropout"}
)
_LAYERS_THAT_KEEP_THE_SHAPE = (
    *(nn.Identity, nn.Dropout, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Softmax),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)
#: Where ATen has another name than Python's operator.
_ATEN_NAMES = {"truediv": "div"}


class SizeOrigins:
    """The origins of one run's sizes."""

    def __init__(
        self,
        facts: FactsByNode,
        has_fixed_rank: Callable[[fx.Node], bool],
        is_size: Callable[[fx.Node], bool],
        cache: dict[Any, Any],
    ) -> None:
        """``cache`` is emptied when a tensor may have changed its shape in place."""
        self._facts, self._has_fixed_rank, self._is_size = facts, has_fixed_rank, is_size
        #: The classes of the ``call_module`` nodes that call a stock layer with no hooks.
        self.layers: dict[fx.Node, type[nn.Module]] = {}
        #: The tensors that ``x.data = y`` has given another value.
        self.replaced: set[fx.Node] = set()
        self._known: dict[tuple[fx.Node, int], Hashable] = cache

    def origin(self, tensor: fx.Node, dim: int, depth: int = 0) -> Hashable:
        """An ``int``, or a tensor's node and a dimension."""
        rank = self._rank(tensor)
        dim = dim + rank if rank and dim < 0 else dim
        if (tensor, dim) not in self._known:
            found = None if depth == _DEEPEST else self._from_call(tensor, dim, rank, depth + 1)
            self._known[tensor, dim] = (tensor, dim) if found is None else found
        return self._known[tensor, dim]

    def note_size(self, size: fx.Node, origin: Hashable) -> None:
        """A node reads a size that has this origin."""
        self._known[size, 0] = origin

    def _rank(self, tensor: fx.Node) -> int | None:
        """Its rank, if that is the same for every input."""
        meta = tensor.meta.get("tensor_meta")
        return len(meta.shape) if meta and self._has_fixed_rank(tensor) else None

    def _from_call(self, node: fx.Node, dim: int, rank: int | None, depth: int) -> Hashable:
        args: tuple[Any, ...] = node.args or (None,)
        name, (first, *rest) = name_of(node.target), args
        if node in self.replaced:
            return None
        if rank is not None and self._facts[node].has_fixed_shape:
            return int(node.meta["tensor_meta"].shape[dim])
        if not isinstance(first, fx.Node) or "tensor_meta" not in node.meta:
            return None
        if node.op == "call_module":
            kind = self.layers.get(node)
            is_leading = dim < -1 or (rank is not None and dim < rank - 1)
            keeps = kind in _LAYERS_THAT_KEEP_THE_SHAPE or (kind is nn.Linear and is_leading)
            return self.origin(first, dim, depth) if keeps else None
        if not _is_pytorchs(node):
            return None
        if name in _KEEP_THE_SHAPE:
            return self.origin(first, dim, depth)
        if _is_pointwise(_ATEN_NAMES.get(name, name)):
            return self._broadcast(node, dim, rank, depth)
        if rank is None or node.kwargs:
            return None
        if name == "transpose" and all(type(axis) is int for axis in rest):
            left, right = (axis % rank for axis in rest)
            return self.origin(first, {left: right, right: left}.get(dim, dim), depth)
        given = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
        if name in ("view", "reshape", "expand") and len(given) == rank > 1:
            return self._of_argument(given[dim])
        if name == "permute" and len(given) == rank and type(given[dim]) is int:
            return self.origin(first, given[dim] % rank, depth)
        return None

    def _of_argument(self, size: Any) -> Hashable:
        if isinstance(size, fx.Node):
            return self._known.get((size, 0)) if self._is_size(size) else None
        return size if type(size) is int and size >= 0 else None

    def _broadcast(self, node: fx.Node, dim: int, rank: int | None, depth: int) -> Hashable:
        """A number other than 1 wins. Any other origin counts if all operands agree on it."""
        operands = [source for source in node.all_input_nodes if not self._is_size(source)]
        if not all("tensor_meta" in operand.meta for operand in operands):
            return None
        if len(operands) == 1:
            return self.origin(operands[0], dim, depth)
        ranks = list(map(self._rank, operands))
        if rank is None or None in ranks:
            return None
        pairs = zip(operands, ranks, strict=True)
        origins = {self.origin(item, dim - rank, depth) for item, own in pairs if own >= rank - dim}  # type: ignore[operator]
        numbers = [origin for origin in origins - {1} if type(origin) is int]
        return (
            next(iter(numbers or origins - {1}), 1) if numbers or len(origins - {1}) < 2 else None
        )


def _is_pytorchs(node: fx.Node) -> bool:
    """Whether it calls a tensor's method, an operator of Python, or a function of torch."""
    module = "torch" if node.op == "call_method" else getattr(node.target, "__module__", None)
    return module in ("torch", "_operator", "torch.nn.functional", "torch._C._nn")


@functools.cache
def _is_pointwise(name: str) -> bool:
    """Whether ATen's operator broadcasts its tensors. Not all forms of ``max`` do."""
    packet = None if name in ("max", "min", "where") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, item) for item in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
