"""With ``auto_leaves``, guard an argument only as far as traced code looks at it.

::

    def forward(self, x, cache, mask=None):
        start = cache.length                  # A traced number.
        return self.attend(x, mask, cache)    # A leaf.

Here ``mask`` gets no guard, so it can be a tensor or ``None``, and ``cache`` gets one on its class.
The model is handed a ``TracedObject`` for each. When traced code reads more of the cache, it is
*opened*: a guard fixes its structure, and its parts get nodes. That guard is an obstacle, since the
next call will find the cache changed, so the code that reads it becomes a leaf.

An argument that is read and not changed is no such state. The trace then starts again, and it gets
the usual guard on its kind.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx

from fxkit._boxes.box import Box
from fxkit._compat.dispatch import version
from fxkit._graph import runtime
from fxkit._graph.runtime.guards import describe
from fxkit._objects.structure import LITERALS, attributes_of, is_structure
from fxkit._objects.walk import walk
from fxkit._tracers.auto_leaves.search import Lessons
from fxkit._tracers.example.results import Results
from fxkit._tracers.example.values.facts import DATA, Facts, Memory
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.example.values.numbers import plain
from fxkit._tracers.example.values.tensors import copy_of_input
from fxkit._tracers.recording.arguments import Arguments
from fxkit._tracers.recording.errors import StartAgain
from fxkit._tracers.recording.interception.objects import Source, TracedObject
from fxkit._tracers.recording.recorder import GraphRecorder


class PassedArguments:
    """The arguments of one run that may need no guard."""

    def __init__(
        self,
        lessons: Lessons,
        recorder: GraphRecorder,
        values: ExampleValues,
        arguments: Arguments,
        results: Results,
    ) -> None:
        self._lessons, self._recorder, self._values = lessons, recorder, values
        self._arguments, self._results = arguments, results
        #: The guards on tensors and on ``None`` that are taken back unless the model looks.
        self._guards: dict[fx.Node, fx.Node] = {}
        self._looked_at: set[fx.Node] = set()
        self._objects: list[_Object] = []

    def can_pass(self, node: fx.Node, value: Any, others: Collection[Any]) -> bool:
        """Whether an argument is a list, a dict or an object that shares none with the others."""
        if node.target in self._lessons.plain_arguments or isinstance(value, tuple):
            return False
        own, elsewhere = (
            {id(part) for part in self._arguments.contents(roots) if _is_mutable(part)}
            for roots in (value, tuple(others))
        )
        return is_structure(value) and own.isdisjoint(elsewhere)

    def add_object(self, node: fx.Node, value: Any) -> TracedObject:
        """What the model gets for such an argument."""
        self._values.facts[node] = Facts(DATA, None, Memory(outlives_call=True))
        source = _Object(self._recorder, _copy(value), node, self._arguments, self._results)
        self._objects.append(source)
        traced = self._results.passed[id(source.value)] = self._values.stand_in_for(source)
        return traced

    def add_optional(self, node: fx.Node, value: Tensor | None, guard: fx.Node) -> Any:
        """What the model gets for a tensor or ``None``, whose kind ``guard`` checks."""
        self._guards[node] = guard
        if value is not None or node.target in self._lessons.plain_arguments:
            self._looked_at.update([node] if value is None else [])
            return value
        self._values.facts[node].rank_from = None
        return self._values.traced_object(None, node, functools.partial(self.look_at, node))

    def look_at(self, node: fx.Node) -> None:
        """Python asks what kind of value a node has."""
        if node in self._guards:
            self._looked_at.add(node)

    def give_up_those_read(self) -> bool:
        """After a failure, have the next run get the real values of those. Returns whether any."""
        nodes = [*self._looked_at, *(item.node for item in self._objects if item.was_read)]
        names = {str(node.target) for node in nodes if "tensor_meta" not in node.meta}
        is_new = not names <= self._lessons.plain_arguments
        self._lessons.plain_arguments |= names
        return is_new

    def finish(self) -> None:
        """At the end of the run, take back the needless guards. All runs must agree on those."""
        lessons = self._lessons
        if unchanged := [
            item for item in self._objects if item.was_read and not item.has_changed()
        ]:
            lessons.plain_arguments.update(str(item.node.target) for item in unchanged)
            raise StartAgain
        for node, guard in self._guards.items():
            is_needed = node in self._looked_at or not all(
                user is guard or _only_hands_on(user) for user in node.users
            )
            if lessons.guarded_arguments.setdefault(str(node.target), is_needed):
                continue
            if is_needed:
                lessons.guarded_arguments[str(node.target)] = True
                raise StartAgain
            node.graph.erase_node(guard)

    def opened(self) -> dict[fx.Node, type]:
        """The node and the class of each object that traced code has read."""
        return {item.node: type(item.value) for item in self._objects if item.was_read}


class _Object(Source):
    """A list, a dict or an object among the arguments."""

    def __init__(
        self,
        recorder: GraphRecorder,
        value: Any,
        node: fx.Node,
        arguments: Arguments,
        results: Results,
    ) -> None:
        super().__init__(recorder, value, node, self._open)
        self._arguments, self._results = arguments, results
        self.was_read = False
        self._tensors = self._tensors_inside()  # They are kept, so that their `id`s stay theirs.
        self._before = self._state()

    def has_changed(self) -> bool:
        return self._state() != self._before

    def _tensors_inside(self) -> list[Tensor]:
        everything = self._arguments.contents(self.value)
        return [part for part in everything if issubclass(type(part), Tensor)]

    def _state(self) -> tuple[str, list[tuple[int, int]]]:
        tensors = [(id(tensor), version(tensor)) for tensor in self._tensors_inside()]
        return describe(self.value), tensors

    @property
    def _is_open(self) -> bool:
        return id(self.value) in self._arguments.tracked

    def _open(self) -> None:
        self.was_read = True
        if not self._is_open or self.recorder.obstacles.found:  # Each reader needs its own leaf.
            self.recorder.guard(self.node, "structure", describe(self.value, exact=False))
        if not self._is_open:
            self._results.open(self.value, self.node)

    def _is_plain_attribute(self, name: str) -> bool:
        kind: Any = type(self.value)
        has_own_access = kind.__setattr__ is not object.__setattr__ or hasattr(kind, "__getattr__")
        return not (self._is_open or has_own_access) and name in attributes_of(self.value)

    def attribute(self, name: str) -> Any:
        """A number or a flag can be read by itself."""
        value = attributes_of(self.value)[name] if self._is_plain_attribute(name) else None
        if value is None or not isinstance(value, LITERALS):
            return super().attribute(name)
        self.was_read = True
        part = self._results.read_part(getattr, self.node, name, value)
        is_number = type(value) in (int, float)
        self.recorder.guard(part, "structure", describe(value, exact=False), stays=is_number)
        return self._results.bind(value, part)

    def assign(self, name: str, value: Any) -> None:
        """So can it be assigned."""
        if not (self._is_plain_attribute(name) and isinstance(value, int | float | str)):
            return super().assign(name, value)
        self.was_read = True
        self.recorder.effect(runtime.store, self.node, name, self._arguments.convert(value))
        return setattr(self.value, name, plain(value))


def _is_mutable(value: Any) -> bool:
    return is_structure(value) and not isinstance(value, tuple)


def _only_hands_on(user: fx.Node) -> bool:
    return user.op in ("call_module", "output") or isinstance(user.target, Box)


def _copy(value: Any) -> Any:
    """The model's own copy of an argument. Its tensors share their memory with the originals."""
    shared = (part for part in walk(value, into=is_structure) if not is_structure(part))
    memo = {id(part): copy_of_input(part) if isinstance(part, Tensor) else part for part in shared}
    return copy.deepcopy(value, memo)
