"""Replay what ``forward`` assigns to the attributes of the model's modules.

::

    self.mean = 0.9 * self.mean + x.mean()   # a traced value: a `store` node
    self.leaf.gain = 2                       # a leaf will read it: a `store` node
    self.ready = True                        # no node; `second_run` judges the change
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._compat.bytecode import assigned_attributes, methods_behind
from fxkit._graph import runtime
from fxkit._graph.runtime import describe
from fxkit._recording import patches
from fxkit._recording.arguments import Arguments
from fxkit._recording.listener import Listener
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.functions import mentioned_names
from fxkit._state.structure import LITERALS, is_structure
from fxkit._tracers.capture import Capture

#: A module, and the name of one of its attributes or buffers.
Attribute = tuple[nn.Module, str]


class Assignments:
    """The assignments of one run."""

    def __init__(self, capture: Capture, recorder: GraphRecorder, arguments: Arguments) -> None:
        self._capture, self._recorder, self._arguments = capture, recorder, arguments
        #: The nodes that replay them.
        self.stores: dict[Attribute, list[fx.Node]] = {}
        #: The modules that those assign to.
        self.owners: set[nn.Module] = set()
        #: The attributes that this run has treated as if no path assigned to them.
        self.taken_for_fixed: set[Attribute] = set()
        self._replaced_tensors: dict[Attribute, Tensor] = {}
        #: Containers that were assigned without a traced value. The model may go on to fill them.
        self._containers: dict[Attribute, Any] = {}

    def assign(self, module: nn.Module, name: str, value: Any) -> None:
        """Traced code is about to set an attribute."""
        capture, values = self._capture, self._arguments.values
        if module not in capture.names.modules or isinstance(value, nn.Module | nn.Parameter):
            return
        old = module._buffers.get(name, vars(module).get(name))
        self._containers.pop((module, name), None)
        if isinstance(old, Tensor):
            if old is value:
                return
            values.pin(old)
            if values.is_traced(value):
                self._replaced_tensors.setdefault((module, name), old)
        is_read_by_graph = name == "training" or capture.is_in_leaf(module)
        if is_read_by_graph or values.is_traced(value) or isinstance(old, Tensor):
            self._store(module, name, value)
        elif isinstance(value, LITERALS):
            if self.varies(module, name):  # As in `self.loss = loss if self.training else None`.
                self._store(module, name, value)
        elif is_structure(value):
            self._containers[module, name] = value

    def varies(self, module: nn.Module, name: str) -> bool:
        """Whether some path is known to store it. If that turns out later, all start again."""
        self.taken_for_fixed.add((module, name))
        return (module, name) in self._capture.lessons.varying

    def store_filled_containers(self) -> None:
        """At the end of the run, store the containers that hold traced values by now."""
        for (module, name), value in self._containers.items():
            if self._arguments.holds_traced(value):
                self._store(module, name, value)

    def store_reset_objects(self) -> None:
        """At the end of the run, leave in each such object what the model has left there."""
        recorder = self._recorder
        for owner, names in self._capture.lessons.reset_objects.values():
            state = {name: vars(owner)[name] for name in names if name in vars(owner)}
            with self._arguments.by_reference(may_change=True):
                nodes = {name: recorder.convert(value) for name, value in state.items()}
            recorder.effect(runtime.refill, recorder.constant(owner).node, None, nodes, [])

    def put_tensors_back(self) -> None:
        """Undo the assignments of proxies, which a second run could not compute with."""
        for (module, name), tensor in self._replaced_tensors.items():
            (module._buffers if name in module._buffers else vars(module))[name] = tensor

    def _store(self, module: nn.Module, name: str, value: Any) -> None:
        recorder = self._recorder
        owner = recorder.attribute(recorder.names.target_of(module))
        node = recorder.effect(runtime.store, owner, name, recorder.convert(value))
        self.stores.setdefault((module, name), []).append(node)
        self.owners.add(module)


# Read from a leaf, when the graph runs, the attributes that the leaf assigns.
#
#     y = self.experts(x)            # A leaf, whose forward sets `self.aux_loss`.
#     return y + self.experts.aux_loss
#
# The second line must become a `get_attr` node and no constant. An attribute counts as assigned if
# a leaf has really assigned it, or if the code of its class could, as on a path not taken. Counting
# too many only costs guards.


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

    def __init__(self, capture: Capture, listener: Listener, arguments: Arguments) -> None:
        self._capture, self._listener, self._arguments = capture, listener, arguments
        self._recorder = listener.recorder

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
        return (
            value
            if value is None or isinstance(value, Tensor)
            else self._listener.bind_live_value(value, node)
        )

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
