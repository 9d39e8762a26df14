"""Find what a model's author wants kept whole, by watching one eager call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops import operator_of
from fxkit._boxes.registry import Registry
from fxkit._compat.dispatch import functions_wrapped_by_fx, tree_map_only
from fxkit._graph.tags import OPAQUE
from fxkit._inspect.audit.trial import copy_of, tensors_in
from fxkit._lowering.calls import fetch_target, is_selected
from fxkit._objects.thread import thread_state


@dataclass
class Called:
    """A box, with the arguments of its first call."""

    box: Box[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: It is no box of fxkit's: only ``torch.fx`` has been asked to keep it.
    is_for_fx_only: bool
    returns_no_tensor: bool = False


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.called: dict[str, Called] = {}
        self.for_fx_only = Registry(*functions_wrapped_by_fx(), *_unlowered_leaves(model))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self.for_fx_only.for_this_thread(), thread_state(tracer=self), self:
            yield

    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._noted(box, args, kwargs, lambda: box.run(*args, **kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (operator := operator_of(func)):
            return func(*args, **(kwargs or {}))
        call = operator.arguments(operator.packing.unpack(args))
        return self._noted(operator.box, *call, lambda: func(*args))

    def _noted(
        self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if box.name not in self.called:
            args, kwargs = tree_map_only(Tensor, copy_of, (args, kwargs))
            is_ours = all(box is not self.for_fx_only[target] for target in self.for_fx_only)
            self.called[box.name] = Called(box, args, kwargs, not is_ours)
        with thread_state(tracer=None):  # A box inside a box is part of it.
            result = run()
        self.called[box.name].returns_no_tensor = not tensors_in(result)
        return result


def _unlowered_leaves(model: nn.Module) -> Iterator[nn.Module]:
    for owner in model.modules():
        for node in owner.graph.nodes if isinstance(owner, fx.GraphModule) else ():
            if node.op == "call_module" and is_selected(node, OPAQUE):
                leaf = fetch_target(node)
                if box_of(leaf) is None:
                    yield leaf
