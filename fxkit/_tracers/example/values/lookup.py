"""One object that knows every value of a run on an example: tensors, numbers and proxies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, fx

from fxkit._tracers.example.values.arithmetic import Arithmetic
from fxkit._tracers.example.values.decisions import Decisions
from fxkit._tracers.example.values.facts import DATA, FactsByNode, meta_for
from fxkit._tracers.example.values.leftovers import Leftovers
from fxkit._tracers.example.values.numbers import TRACED, plain
from fxkit._tracers.example.values.tensors import Tensors
from fxkit._tracers.recording.interception.objects import (
    Source,
    TracedObject,
    read,
    source_of,
    values_inside,
)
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
        self.decisions = Decisions(recorder, facts, capture.tracer.take_assert)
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
        self._recorder = recorder
        #: Those of the ``TracedObject``s that the model has been given.
        self.sources: list[Source] = []
        self.has_stand_ins = False

    def traced_object(self, value: Any, node: fx.Node, on_read: Callable[[], object]) -> Any:
        """A stand-in for a node's value, which calls ``on_read`` when Python looks at it."""
        return self.stand_in_for(Source(self._recorder, value, node, on_read))

    def stand_in_for(self, source: Source) -> TracedObject:
        self.sources.append(source)
        self.has_stand_ins |= not callable(source.value)
        return TracedObject(source)

    def release_objects(self) -> None:
        """The run is over, and its stand-ins act as their values from now on."""
        while self.sources:
            self.sources.pop().release()

    def without_stand_ins(self, contents: Iterable[Any]) -> AbstractContextManager[None]:
        """A block in which these objects hold the values of their stand-ins."""
        return values_inside(contents) if self.sources else nullcontext()

    def is_traced(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self.tensors.is_traced(value)
        return kind in TRACED or kind is TracedObject or issubclass(kind, fx.Proxy)

    def is_data(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) in TRACED and self.arithmetic.is_data(value)
        if node := self.tensors.nodes.get(value):
            return bool(self.facts[node].depends_on & DATA)
        return value in self.tensors.made_in_leaves

    def node_of(self, value: Any) -> Any:
        if type(value) is TracedObject:
            source = source_of(value)
            return source.node if source.is_live else self._recorder.convert(source.value)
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
        return self.arithmetic.fix(key) if type(key) in TRACED else read(key)

    def note_value(self, node: fx.Node, value: Any, contents: Iterable[Any] = ()) -> None:
        with self.without_stand_ins(contents):
            node.meta.update(meta_for(plain(value)))

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor may be another on another call."""
        return bool(self.facts[self.node_of(tensor)].depends_on)
