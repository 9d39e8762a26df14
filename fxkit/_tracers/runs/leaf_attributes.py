"""Read from a leaf, when the graph runs, the attributes that the leaf assigns.

::

    y = self.experts(x)            # A leaf, whose forward sets `self.aux_loss`.
    return y + self.experts.aux_loss

The second line must become a ``get_attr`` node and no constant. An attribute counts as assigned if
a leaf has really assigned it, or if the code of its class could, as on a path not taken. Counting
too many only costs guards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._compat.cpython.assignments import assigned_attributes, methods_behind
from fxkit._graph.runtime.guards import describe
from fxkit._objects.functions import mentioned_names
from fxkit._objects.structure import LITERALS
from fxkit._tracers.recording.arguments import Arguments
from fxkit._tracers.recording.interception import patches
from fxkit._tracers.recording.recorder import GraphRecorder
from fxkit._tracers.runs.capture import Capture

_FIX = "A leaf assigns this attribute. Return the value from the leaf, or trace through the leaf."


def watch_leaf_classes(capture: Capture) -> None:
    """Watch the attributes that the code of the model's leaves assigns."""
    by_class: dict[type, list[nn.Module]] = {}
    for module in capture.names.modules:
        by_class.setdefault(type(module), []).append(module)
    for kind, modules in by_class.items():
        methods = methods_behind(kind, "forward")
        names = {name for method in methods for name in assigned_attributes(method.__code__)}
        if names and any(map(capture.is_in_leaf, modules)):
            for name in names:
                watch(capture, kind, name)


def watch(capture: Capture, kind: type, name: str) -> None:
    """Have traced code's reads of an attribute reported from now on."""
    if name != "training" and not kind.__module__.startswith(("torch.", "fxkit.")):
        capture.leaf_attributes.setdefault(kind, set()).add(name)
        patches.patch_attribute_reads(kind)


class LeafAttributes:
    """One run's reads of those attributes."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        arguments: Arguments,
        bind: Callable[[Any, fx.Node], Any],
    ) -> None:
        """``bind(value, node)`` gives what the model is to see of a value that the node reads."""
        self._capture, self._recorder, self._arguments = capture, recorder, arguments
        self._bind = bind

    def read(self, module: nn.Module, name: str, value: Any) -> Any:
        """What traced code gets for ``module.name``."""
        capture, recorder = self._capture, self._recorder
        if module not in capture.names.modules or not capture.is_in_leaf(module):
            return value
        if not self._can_be_read(value):
            return value
        # Before the leaf's call, `None` asks for a warm-up. The graph does what a first call does.
        if value is None and not self._was_called(module):
            return value
        methods = methods_behind(type(module), "forward")
        if any("training" in mentioned_names(method.__code__) for method in methods):
            capture.asked.ask_training(recorder, module)  # The value may follow the mode.
        capture.read_leaves.add(module)
        node = recorder.attribute(capture.names.member(module, name), is_shared=False)
        if type(value) not in (int, float, torch.Size):
            structure, stays = describe(value, exact=False), isinstance(value, Tensor)
            recorder.guard(node, "structure", structure, stays=stays, fix=_FIX)
        return value if value is None or isinstance(value, Tensor) else self._bind(value, node)

    def _can_be_read(self, value: Any) -> bool:
        if not self._capture.has_values:
            return value is None  # The leaf has not run, so only this much can be checked.
        is_plain = isinstance(value, (*LITERALS, tuple)) and not self._arguments.holds_traced(value)
        return is_plain or isinstance(value, Tensor)

    def _was_called(self, module: nn.Module) -> bool:
        """Whether this run has called the module, or a leaf around it."""
        capture = self._capture
        path = capture.names.modules[module]
        while path and capture.is_in_leaf(capture.names.module_at(path)):
            if path in capture.tracer.num_calls:
                return True
            path = path.rpartition(".")[0]
        return False
