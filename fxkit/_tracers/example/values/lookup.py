"""One object that knows every value of a run on an example: tensors, numbers and proxies."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, fx

from fxkit._tracers.example.values.arithmetic import Arithmetic
from fxkit._tracers.example.values.decisions import Decisions
from fxkit._tracers.example.values.facts import DATA, FactsByNode, meta_for
from fxkit._tracers.example.values.leftovers import Leftovers
from fxkit._tracers.example.values.numbers import TRACED, plain
from fxkit._tracers.example.values.tensors import Tensors
from fxkit._tracers.recording.recorder import GraphRecorder
from fxkit._tracers.recording.text import Text
from fxkit._tracers.runs.attributes import Attribute
from fxkit._tracers.runs.capture import Capture


class ExampleValues:
    """The ``Values`` of such a run. That protocol documents the methods."""

    are_real = True

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        text: Text,
        previous: ExampleValues | None,
        stored_before: Collection[Attribute],
    ) -> None:
        facts = self.facts = FactsByNode()
        self.decisions = Decisions(recorder, facts, capture.policy.take_assert)
        self.leftovers = Leftovers(facts, previous.facts if previous else facts)
        self.tensors: Tensors = Tensors(
            capture,
            recorder,
            facts,
            self.leftovers,
            previous.tensors if previous else None,
            stored_before,
        )
        self.arithmetic: Arithmetic = Arithmetic(
            recorder,
            text,
            facts,
            self.decisions,
            self.leftovers,
            previous.arithmetic if previous else None,
        )
        capture.cleanup.callback(self.arithmetic.release)

    def is_traced(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self.tensors.is_traced(value)
        return kind in TRACED or issubclass(kind, fx.Proxy)

    def is_data(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) in TRACED and self.arithmetic.is_data(value)
        if node := self.tensors.nodes.get(value):
            return bool(self.facts[node].depends_on & DATA)
        return value in self.tensors.made_in_leaves

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.tensors.node_of(value)
        return value.node if isinstance(value, fx.Proxy) else self.arithmetic.node_of(value)

    def pin(self, tensor: Tensor) -> None:
        self.tensors.nodes[tensor] = self.node_of(tensor)

    def plain(self, value: Any) -> Any:
        return plain(value)

    def fixed_key(self, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(self.fixed_key, key))
        return self.arithmetic.fix(key) if type(key) in TRACED else key

    def note_value(self, node: fx.Node, value: Any) -> None:
        node.meta.update(meta_for(plain(value)))

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor may be another on another call."""
        return bool(self.facts[self.node_of(tensor)].depends_on)
