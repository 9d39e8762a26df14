"""What is known of a node's value, which decides the guards that it needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxkit._sketch import TensorSketch, sketch
from fxkit._tracers.notes import SKETCH

# What a value may depend on. One that depends on nothing is a constant, and needs no guards.
#: The values of the inputs, or chance.
DATA = 1
#: The sizes of the inputs.
SIZES = 2
#: Parameters, buffers, and other tensors that outlive the call.
STATE = 4
#: Something that the previous run left behind.
STALE = 8
#: Something left behind that depends on the values of the previous input.
CARRIED = 16

NO_INPUTS: frozenset[fx.Node] = frozenset()
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class Memory:
    """Is shared by a tensor and its views."""

    __slots__ = ("is_outside", "written")

    def __init__(self, is_outside: bool = False) -> None:
        #: Whether it outlives the call.
        self.is_outside = is_outside
        #: What the values that were written to it depend on.
        self.written = 0


class Facts:
    __slots__ = ("has_fixed_shape", "memory", "own", "rank_from")

    def __init__(
        self,
        own: int,
        rank_from: frozenset[fx.Node] | None = NO_INPUTS,
        memory: Memory | None = None,
    ) -> None:
        self.own, self.memory = own, memory or Memory()
        #: The inputs whose ranks decide this one's, or ``None`` if more than that does.
        self.rank_from = rank_from
        self.has_fixed_shape = own == 0

    @property
    def depends_on(self) -> int:
        return self.own | self.memory.written


def notes_on(value: Any) -> dict[str, Any]:
    """The ``meta`` that says what a node's value was on the example."""
    found = sketch(value)
    if not isinstance(found, TensorSketch):
        return {SKETCH: found}
    return {SKETCH: found, "tensor_meta": _tensor_meta(value, found)}


def _tensor_meta(tensor: Tensor, found: TensorSketch) -> TensorMetadata:
    memory_format = None
    for candidate in _FORMATS if found.stride is not None else ():
        if tensor.is_contiguous(memory_format=candidate):
            memory_format = candidate
            break
    return TensorMetadata(
        *(torch.Size(found.shape), found.dtype, found.requires_grad, found.stride or ()),
        *(memory_format, tensor.is_quantized, {}),
    )
