"""What is known of a node's value, which decides the guards that it needs.

``x.shape[0]`` depends on ``SIZES``, ``self.weight`` on ``STATE``, and ``torch.ones(3)`` on nothing.
A node depends on all that its arguments do. A branch on a value that depends on nothing comes out
the same on every call, and needs no guard.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxkit._boxes.sketch import SKETCH, TensorSketch, sketch
from fxkit._compat.dispatch import without_modes
from fxkit._compat.watching import without_torch_function

# Bits of `Facts.depends_on`. They are plain ints, since `enum.Flag` is slow to combine.
#: The values of the inputs, or chance.
DATA = 1
#: The sizes of the inputs.
SIZES = 2
#: Parameters, buffers, and other tensors that outlive the call.
STATE = 4
#: Something that the previous run left behind.
LEFTOVER = 8
#: Something left behind that depends on the values of the previous input.
EARLIER_DATA = 16

NO_INPUTS: frozenset[fx.Node] = frozenset()
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class Memory:
    """What a tensor shares with its views."""

    __slots__ = ("has_views", "outlives_call", "written")

    def __init__(self, outlives_call: bool = False) -> None:
        self.outlives_call, self.has_views = outlives_call, False
        #: What the values that were written to it depend on.
        self.written = 0


class Facts:
    """What is known of one node's value."""

    __slots__ = ("memory", "own", "rank_from")

    def __init__(
        self,
        own: int,
        rank_from: frozenset[fx.Node] | None = NO_INPUTS,
        memory: Memory | None = None,
    ) -> None:
        #: What it depended on when it was made.
        self.own, self.memory = own, memory or Memory()
        #: The nodes whose ranks decide this one's, or ``None`` if more than ranks does.
        self.rank_from = rank_from

    @property
    def depends_on(self) -> int:
        """What it depends on by now, after any writes to it."""
        return self.own | self.memory.written


class FactsByNode(dict[fx.Node, Facts]):
    """The facts of all nodes of a run."""

    def __missing__(self, node: fx.Node) -> Facts:
        """A node that only puts others together, or one that an override has added."""
        own = STATE if node.op == "get_attr" else 0
        for source in node.all_input_nodes:
            own |= self[source].depends_on
        facts = self[node] = Facts(own, NO_INPUTS if node.op == "get_attr" else None)
        return facts


def meta_for(value: Any) -> dict[str, Any]:
    """The entries of ``node.meta`` that say what a node's value is on the example."""
    if type(value) in (int, bool, torch.Size):
        return _meta_for_size(value)
    with without_torch_function():
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
            return _meta_for_tensor(
                value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            )
    found = sketch(value)
    return _meta_for_tensor(*found[:5]) if isinstance(found, TensorSketch) else {SKETCH: found}


@functools.lru_cache(maxsize=1024, typed=True)
def _meta_for_size(value: Any) -> dict[str, Any]:
    return {SKETCH: sketch(value)}


@functools.lru_cache(maxsize=1024)
def _meta_for_tensor(
    shape: tuple[int, ...],
    stride: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> dict[str, Any]:
    memory_format = None
    if stride is not None:
        with without_torch_function(), without_modes():
            like = torch.empty_strided(shape, stride, device="meta")
            fitting = (kind for kind in _FORMATS if like.is_contiguous(memory_format=kind))
            memory_format = next(fitting, None)
    is_quantized = str(dtype).startswith("torch.q")
    meta = TensorMetadata(
        torch.Size(shape), dtype, requires_grad, stride or (), memory_format, is_quantized, {}
    )
    return {
        SKETCH: TensorSketch(tuple(shape), stride, dtype, device, requires_grad),
        "tensor_meta": meta,
    }
