"""One call of a box's operator, as a module that can be exported by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.ops.operator import operands_of
from fxkit._compat.export.onnx import empty_example

#: ONNX passes a number as a tensor with no dimensions.
_DTYPES: dict[type, torch.dtype] = {
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
}


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is, and a number as ONNX passes it."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list):  # A shape.
        return torch.stack(list(map(as_tensor, value)))
    return torch.scalar_tensor(value, dtype=_DTYPES[type(value)])


def operand_values(node: fx.Node) -> list[Any]:
    """The fake value or the constant of each operand of an exported node."""
    return list(fx.map_arg(operands_of(node), lambda given: given.meta["val"]))


class BodyModule(nn.Module):
    """Takes and returns tensors only. An operand that is a constant is part of the body."""

    def __init__(self, body: Callable[..., Any], node: fx.Node) -> None:
        super().__init__()
        self.eval()
        self._body, self._operands = body, operand_values(node)
        #: The operands that are inputs.
        self._positions = [i for i, arg in enumerate(operands_of(node)) if isinstance(arg, fx.Node)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        operands = list(self._operands)
        for position, tensor in zip(self._positions, inputs, strict=True):
            is_tensor = isinstance(operands[position], Tensor)
            operands[position] = tensor if is_tensor else tensor.item()
        results = self._body(*operands)
        return tuple(map(as_tensor, results if isinstance(results, tuple) else (results,)))

    def example(self) -> tuple[list[Tensor], list[dict[int, Any]]]:
        """Inputs to export with, whose values nothing reads, and which of their sizes vary."""
        inputs, shapes = [], []
        for position in self._positions:
            operand = self._operands[position]
            if not isinstance(operand, Tensor):
                operand = torch.zeros((), dtype=_DTYPES[type(operand)])
            inputs.append(empty_example(operand))
            varying = [dim for dim, size in enumerate(operand.shape) if not isinstance(size, int)]
            shapes.append(dict.fromkeys(varying, torch.export.Dim.DYNAMIC))
        return inputs, shapes

    def key(self) -> str:
        """Equal for the calls of one operator that give the same function."""
        return repr([(v.shape, v.dtype) if isinstance(v, Tensor) else v for v in self._operands])
