"""Find what a model's author wants kept whole, by watching one eager call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.operator import operator_of
from fxkit._boxes.registry import Registry
from fxkit._compat.dispatch import functions_wrapped_by_fx, tree_map_only
from fxkit._graph.tags import OPAQUE
from fxkit._inspect.audit.trial import copy_of, tensors_of
from fxkit._lowering.calls import fetch_target, is_selected
from fxkit._objects.thread import thread_state


@dataclass
class FirstCall:
    """A box, with the arguments of its first call if it has a backward or a kernel to check."""

    box: Box[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: It is no box of fxkit's: only ``torch.fx`` has been asked to keep it.
    is_for_fx_only: bool
    returns_no_tensor: bool = False


class BoxWatcher(torch.overrides.TorchFunctionMode):
    """Hears of boxes as the thread's tracer, and of lowered operators as a function mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.called: dict[str, FirstCall] = {}
        #: What ``torch.fx`` keeps whole. It is made a box for the call, so that it is seen too.
        self.for_fx_only = Registry(*functions_wrapped_by_fx(), *_unlowered_leaves(model))

    def call_model(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model eagerly, and fill in ``called``."""
        with self.for_fx_only.for_this_thread(), thread_state(tracer=self), self:
            return self._model(*args, **kwargs)

    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._note_and_run(box, args, kwargs, lambda: box.run(*args, **kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (operator := operator_of(func)):
            return func(*args, **(kwargs or {}))
        call = operator.arguments(operator.packing.unpack(args))
        return self._note_and_run(operator.box, *call, lambda: func(*args))

    def _note_and_run(
        self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if box.name not in self.called:
            is_checked = box.backward is not None or box.kernels
            args, kwargs = (
                tree_map_only(Tensor, copy_of, (args, kwargs)) if is_checked else ((), {})
            )
            is_for_fx_only = any(box is self.for_fx_only[target] for target in self.for_fx_only)
            self.called[box.name] = FirstCall(box, args, kwargs, is_for_fx_only)
        with thread_state(tracer=None):  # A box inside a box is part of it.
            result = run()
        self.called[box.name].returns_no_tensor = not tensors_of(result)
        return result


def _unlowered_leaves(model: nn.Module) -> Iterator[nn.Module]:
    """The leaves of a traced model that are no boxes."""
    for owner in model.modules():
        if isinstance(owner, fx.GraphModule):
            for node in owner.graph.find_nodes(op="call_module"):
                if is_selected(node, OPAQUE) and box_of(leaf := fetch_target(node)) is None:
                    yield leaf
