"""What is known of a node's value, which decides the guards that it needs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxkit._boxes.sketch import TensorSketch, sketch
from fxkit._compat.tracing import without_torch_function
from fxkit._tracers.recording.node_meta import SKETCH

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


class FactsByNode(dict[fx.Node, Facts]):
    def __missing__(self, node: fx.Node) -> Facts:
        """A node that only puts others together, or one that an override has added."""
        own = STATE if node.op == "get_attr" else 0
        for source in node.all_input_nodes:
            own |= self[source].depends_on
        facts = self[node] = Facts(own, NO_INPUTS if node.op == "get_attr" else None)
        return facts


def notes_on(value: Any) -> dict[str, Any]:
    """The ``meta`` that says what a node's value was on the example."""
    if type(value) in (int, bool, torch.Size):
        return _notes_on_size(value)
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        return _notes_on_tensor(
            value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        )
    found = sketch(value)
    return _notes_on_tensor(*found) if isinstance(found, TensorSketch) else {SKETCH: found}


@functools.lru_cache(maxsize=1024, typed=True)
def _notes_on_size(value: Any) -> dict[str, Any]:
    return {SKETCH: sketch(value)}


@functools.lru_cache(maxsize=1024)
def _notes_on_tensor(
    shape: tuple[int, ...],
    stride: tuple[int, ...] | None,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> dict[str, Any]:
    memory_format = None
    if stride is not None:
        with without_torch_function():
            like = torch.empty_strided(shape, stride, device="meta")
            fits = (one for one in _FORMATS if like.is_contiguous(memory_format=one))
            memory_format = next(fits, None)
    is_quantized = str(dtype).startswith("torch.q")
    meta = TensorMetadata(
        torch.Size(shape), dtype, requires_grad, stride or (), memory_format, is_quantized, {}
    )
    return {
        SKETCH: TensorSketch(tuple(shape), stride, dtype, device, requires_grad),
        "tensor_meta": meta,
    }
