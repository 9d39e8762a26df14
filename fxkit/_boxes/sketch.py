"""A small description of a value, which tracers leave on nodes for ``lower``."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.tree import Tree, UnflattenContext, Unsupported, flatten_result
from fxkit._stored import stored


@stored("TensorSketch")
class TensorSketch(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def make(self) -> Tensor:
        """An empty tensor like the original. Call it in a fake mode."""
        options: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        if self.stride is None:
            return torch.empty(self.shape, **options).requires_grad_(self.requires_grad)
        tensor = torch.empty_strided(self.shape, self.stride, **options)
        return tensor.requires_grad_(self.requires_grad)


@stored("TreeSketch")
class TreeSketch(NamedTuple):
    tree: Tree
    leaves: tuple[Any, ...]

    def make(self) -> Any:
        leaves = [one.make() if isinstance(one, TensorSketch) else one for one in self.leaves]
        return self.tree.build(UnflattenContext(leaves))


@stored("ObjectSketch")
class ObjectSketch(NamedTuple):
    """A value that no operator can take."""

    kind: str

    def make(self) -> Any:
        return type(self.kind, (), {})()


Sketch = TensorSketch | TreeSketch | ObjectSketch


def sketch(value: Any) -> Sketch:
    """Describe a value without keeping any of its tensors alive."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return ObjectSketch("NestedTensor")
        stride = value.stride() if value.layout is torch.strided else None
        shape = tuple(value.shape)
        return TensorSketch(shape, stride, value.dtype, value.device, value.requires_grad)
    try:
        tree, leaves = flatten_result(value)
    except Unsupported as error:
        return ObjectSketch(error.kind)
    return TreeSketch(tree, tuple(sketch(v) if isinstance(v, Tensor) else v for v in leaves))
