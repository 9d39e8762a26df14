"""One call of a box's operator, as a module that can be exported by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.ops import operands_of
from fxkit._compat.onnx import example_size

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
_DTYPES |= {int: torch.int64, float: torch.float32, bool: torch.bool}  # type: ignore[dict-item]


def operand_values(node: fx.Node) -> list[Any]:
    return [one.meta["val"] if isinstance(one, fx.Node) else one for one in operands_of(node)]


class Body(nn.Module):
    """Takes and returns tensors only. An operand that is a constant is part of the body."""

    def __init__(self, body: Callable[..., Any], node: fx.Node) -> None:
        super().__init__()
        self.eval()
        self._body, self._operands = body, operand_values(node)
        self._positions = [i for i, one in enumerate(operands_of(node)) if isinstance(one, fx.Node)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        operands = list(self._operands)
        for position, tensor in zip(self._positions, inputs, strict=True):
            is_tensor = isinstance(operands[position], Tensor)
            operands[position] = tensor if is_tensor else tensor.item()
        results = self._body(*operands)
        return tuple(map(as_tensor, results if isinstance(results, tuple) else (results,)))

    def example(self) -> tuple[list[Tensor], list[dict[int, Any]]]:
        """The inputs, and which of their sizes vary."""
        inputs, shapes = [], []
        for operand in (self._operands[position] for position in self._positions):
            if not isinstance(operand, Tensor):
                operand = torch.zeros((), dtype=_DTYPES[type(operand)])
            sizes = list(map(example_size, operand.shape))
            inputs.append(torch.empty(sizes, dtype=operand.dtype, device=operand.device))
            varying = [i for i, size in enumerate(operand.shape) if not isinstance(size, int)]
            shapes.append(dict.fromkeys(varying, torch.export.Dim.DYNAMIC))
        return inputs, shapes

    def key(self) -> str:
        """Equal for the calls of one operator that give the same function."""
        return repr(
            [(one.shape, one.dtype) if isinstance(one, Tensor) else one for one in self._operands]
        )


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=_DTYPES[type(value)])
