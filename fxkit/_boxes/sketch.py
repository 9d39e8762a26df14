"""A small description of a value, which tracers leave on nodes for ``lower``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._operators.flatten import CallFlattener
from fxkit._operators.tree import Constant, Tree, UnflattenContext, Unsupported, flatten_result
from fxkit._stored import stored

#: What the node's value was on the example, without its data. ``lower`` reads it.
SKETCH = "fxkit_sketch"
#: The key in a node's ``meta`` for its ``ArgumentSketch``.
ARGUMENTS = "fxkit_arguments"


@stored("TensorSketch")
class TensorSketch(NamedTuple):
    """A tensor without its values."""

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
    """A container, with a sketch in place of each tensor."""

    tree: Tree
    leaves: tuple[Any, ...]

    def make(self) -> Any:
        leaves = [leaf.make() if isinstance(leaf, TensorSketch) else leaf for leaf in self.leaves]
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
        tree, leaves = flatten_result(value, takes_objects=False)
    except Unsupported as error:
        return ObjectSketch(error.kind)
    return TreeSketch(tree, tuple(sketch(v) if isinstance(v, Tensor) else v for v in leaves))


@dataclass(frozen=True)
class ArgumentSketch:
    """The arguments of one call, among which is an object that calls change, such as a cache.

    The sketch on that object's own node shows it as it was at first, and not at this call.
    """

    sketch: TreeSketch
    #: Calls that differ in this cannot share an operator, and so should not share a node.
    structure: Tree | None

    def make(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's ``args`` and ``kwargs``. Call it in a fake mode."""
        args, kwargs = self.sketch.make()
        return args, dict(kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> ArgumentSketch:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It is left out of files, which could not name every class in it."""
        return tuple, ()


class _ArgumentFlattener(CallFlattener):
    """Keeps modules as they are."""

    def module(self, module: Any, path: Any, where: str, *, called: bool = True) -> Tree:
        return Constant(module)


def sketch_arguments(
    args: Sequence[Any], kwargs: dict[str, Any], plain: Callable[[Any], Any]
) -> ArgumentSketch | None:
    """Describe a call's arguments, if a list, a dict, an object or a generator is among them.

    ``plain`` gives the example's value of a number that is being traced.
    """
    for opens_all in True, False:
        flattener = _ArgumentFlattener()
        flattener.opens_all = opens_all
        with contextlib.suppress(Unsupported):
            tree = flattener.flatten((tuple(args), tuple(kwargs.items())), (None,), "")
            break
    else:
        return None
    has_generator = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
    if not (flattener.objects or has_generator):
        return None
    leaves = (
        sketch(leaf) if isinstance(leaf, Tensor) else plain(leaf) for leaf in flattener.leaves
    )
    return ArgumentSketch(
        TreeSketch(tree, tuple(leaves)), tree if flattener.plain_objects else None
    )
