"""Replay what ``forward`` assigns to the attributes of the model's modules.

::

    self.mean = 0.9 * self.mean + x.mean()   # a traced value: a `store` node
    self.leaf.gain = 2                       # a leaf will read it: a `store` node
    self.ready = True                        # no node; `second_run` judges the change
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn

from fxkit._graph import runtime
from fxkit._objects.structure import LITERALS, is_structure
from fxkit._tracers.recording.arguments import Arguments
from fxkit._tracers.recording.recorder import GraphRecorder
from fxkit._tracers.runs.capture import Capture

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
