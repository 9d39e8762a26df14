"""Give the model its own copy of an example, with a node and the guards for each part of it.

For ``batch={"x": x, "n": 3}`` there is a placeholder, a guard that its kind is
``dict('x': Tensor, 'n': 3)``, and a node ``batch["x"]``. The model gets a new dict with a new
object for ``x`` that shares its memory. So a tensor that the example has twice is two inputs.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._compat import bytecode
from fxkit._compat.dispatch import storage_id, version
from fxkit._errors import is_installed
from fxkit._graph import runtime
from fxkit._graph.runtime import build, describe
from fxkit._recording.arguments import Arguments
from fxkit._recording.facts import DATA, Facts, Memory, meta_for
from fxkit._recording.listener import StartAgain, brief
from fxkit._recording.numbers import plain
from fxkit._recording.objects import Source, TracedObject
from fxkit._recording.placeholders import OMITTED, Placeholder, Placeholders
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.changes import Tracked
from fxkit._state.structure import LITERALS, attributes_of, is_structure
from fxkit._state.walk import walk
from fxkit._tracers.auto_leaves import Lessons
from fxkit._tracers.capture import Capture
from fxkit._tracers.results import Results, TracedCallee, is_constant
from fxkit._tracers.values import ExampleValues, copy_of_input

_SHARED = "The example has one object in two places. Give each place a copy, and trace again."


class Example(NamedTuple):
    """One call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Varying:
    """A number among the positional arguments of an example that is to stay an input."""

    value: int | float


class Inputs:
    """The arguments of one run."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        values: ExampleValues,
        arguments: Arguments,
        results: Results,
    ) -> None:
        self._lessons, self._recorder, self._values = capture.lessons, recorder, values
        self._arguments, self._results = arguments, results
        self._modules = capture.names.modules
        self.passed = PassedArguments(capture.lessons, recorder, values, arguments, results)
        self._definition = brief(capture.first_line).partition(": ")[0]
        #: Each tensor of the example with the model's copy, and each copy's node by its ``id``.
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._tensor_nodes: dict[int, fx.Node] = {}
        #: The model's copies of lists, dicts and objects, each after the ``id`` of its original.
        self._copies: list[tuple[int, Tracked]] = []
        self._latest_copy: dict[int, Tracked] = {}
        #: The ``id`` of those originals that the example has in several places.
        self._repeated: set[int] = set()

    def add(
        self, signature: Placeholders, example: Example, follows: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        """Add the placeholders and their guards, and return the model's args and kwargs.

        If the run ``follows`` passed values, some arguments may get by with fewer guards.
        """
        given, slots = signature.bind(*example), signature.inputs
        if follows and not signature.is_decorated:  # A decorator could tell that they are given.
            omitted = (slot for slot in slots if slot.name not in given)
            given |= {slot.name: None for slot in omitted if slot.is_optional}
        originals = dict(given)
        nodes = [self._placeholder(slot, given) for slot in slots]
        for slot, node in zip(slots, nodes, strict=True):
            self._values.facts[node] = Facts(DATA, memory=Memory(outlives_call=True))
            if type(number := given.get(slot.name)) is Varying:
                given[slot.name] = self._values.arithmetic.number(number.value, node)
                continue
            where = f"argument `{slot.target}` in {self._definition}"
            may_pass, value = follows and not slot.is_variadic, given.get(slot.name)
            others = [other for name, other in originals.items() if name != slot.name]
            if may_pass and self.passed.can_pass(node, value, others):
                self._recorder.add(runtime.guard, node, "class", type(value).__name__, where)
                given[slot.name] = self.passed.add_object(node, value)
                continue
            guard = self._recorder.add(runtime.guard, node, *slot.kind_guard(given), where)
            if slot.name not in given:
                continue
            value = given[slot.name] = self._copy(value, node)
            if slot.is_variadic:  # The caller never sees what the model does to `**kwargs`.
                self._arguments.tracked.pop(id(value), None)
            elif may_pass and isinstance(value, Tensor | None) and slot.default_args != (OMITTED,):
                given[slot.name] = self.passed.add_optional(node, value, guard)
        return signature.call(given, len(example.args))

    def _placeholder(self, slot: Placeholder, given: dict[str, Any]) -> fx.Node:
        value = given.get(slot.name, slot.default_args[0] if slot.default_args else ())
        meta = meta_for(value.value if type(value) is Varying else value)
        create_proxy = self._recorder.tracer.create_proxy
        create = functools.partial(create_proxy, "placeholder", slot.target, slot.default_args, {})
        return self._recorder.with_meta(slot.target, meta, create).node

    def _copy(self, value: Any, node: fx.Node) -> Any:
        """What the model gets for a part of the example that ``node`` reads."""
        if isinstance(value, Tensor):
            return self._copy_tensor(value, node)
        if is_constant(value):
            return value
        if earlier := self._latest_copy.get(id(value)):
            self._repeated.add(id(value))
            # A plain list or dict in two places is two inputs, unless the model changes it.
            is_back_reference = earlier.value is value
            if is_back_reference or self._lessons.shares_inputs or type(value) not in (list, dict):
                if self._lessons.shares_inputs or self._arguments.holds_traced(earlier.value):
                    self._recorder.guard(node, "identity", earlier.node, fix=_SHARED)
                return earlier.value
        if not is_structure(value):
            return self._pass_as_it_is(value, node)
        can_change = not isinstance(value, tuple)
        if can_change:  # What refers back to it is not followed.
            self._latest_copy[id(value)] = Tracked(value, node)
        parts = self._results.map_parts(value, node, self._copy, lambda part: not is_constant(part))
        copy = build(type(value), *parts)
        if can_change:
            tracked = self._latest_copy[id(value)] = self._arguments.tracked[id(copy)] = Tracked(
                copy, node
            )
            self._copies.append((id(value), tracked))
        return copy

    def _copy_tensor(self, tensor: Tensor, node: fx.Node) -> Tensor:
        recorder, values = self._recorder, self._values
        for original, earlier in self._tensors if self._lessons.compares_inputs else ():
            is_same = recorder.helper(operator.is_, node, values.node_of(earlier))
            recorder.guard(is_same, "bool", original is tensor)
            if original is tensor:
                return earlier
        copy = copy_of_input(tensor)
        self._tensors.append((tensor, copy))
        self._tensor_nodes[id(copy)] = values.tensors.nodes[copy] = node
        values.facts[node] = Facts(DATA, frozenset([node]), Memory(outlives_call=True))
        self._results.bind_attributes(copy, tensor, node)
        return copy

    def _pass_as_it_is(self, value: Any, node: fx.Node) -> Any:
        """Most objects that cannot be copied must be the same one on each call."""
        recorder = self._recorder
        if isinstance(value, nn.Module) and value not in self._modules:
            source = TracedCallee(recorder, self._values, self._results, value, node)
            return self._values.stand_in_for(source)
        if isinstance(value, torch.Generator):
            self._arguments.tracked[id(value)] = Tracked(value, node)
        elif type(value).__module__ == "numpy" and value.shape:
            what = "An example holds a NumPy array, which no graph can follow."
            raise recorder.refuse(what, "Pass a tensor.")
        elif type(value).__module__ == "numpy":
            recorder.guard(node, "value", value.item())
        else:
            recorder.guard(node, "identity", recorder.constant(value).node)
        return value

    # Which inputs are the same object.

    def guard_comparisons(self, frame: FrameType) -> bool:
        """A function starts that may ask ``query is key`` of inputs. Guard that they differ.

        Returns whether they are one tensor in the example, so that the trace must start again.
        """
        code = frame.f_code
        if len(self._tensors) < 2 or self._lessons.compares_inputs:
            return False
        given, names = dict(frame.f_locals), bytecode.compared_by_identity(code)
        # Libraries use `is` for much else, so there only a comparison of two arguments counts.
        is_plain = (names and names <= given.keys()) or is_installed(code.co_filename)
        compared = (
            [given[name] for name in names if name in given] if is_plain else list(given.values())
        )
        tensors = [
            value for value in self._arguments.contents(compared) if isinstance(value, Tensor)
        ]
        originals = {id(copy): id(original) for original, copy in self._tensors}
        has_twins = len(set(originals.values())) < len(originals)
        if has_twins and len(set(map(storage_id, tensors))) < len(tensors):
            self._lessons.compares_inputs = True
            return True
        nodes = [self._tensor_nodes[id(tensor)] for tensor in tensors if id(tensor) in originals]
        if len(nodes) > 1:
            self._recorder.guard_distinct(nodes)
        return False

    def guard_changed(self) -> None:
        """Replay what the model has assigned to input tensors, and guard what it has changed.

        Once it has changed an argument, it matters which others are the same object.
        """
        for _, tensor in self._tensors:
            self._values.node_of(tensor)  # It replays what was assigned to the tensor.
        copies = [pair for pair in self._copies if id(pair[1].value) in self._arguments.tracked]
        changed = {tracked.node: original for original, tracked in copies if tracked.changes()}
        if not (self._lessons.shares_inputs or self._repeated.isdisjoint(changed.values())):
            self._lessons.shares_inputs = True
            raise StartAgain
        opened = self.passed.opened()
        kinds = {tracked.node: type(tracked.value) for _, tracked in copies} | opened
        for kind in dict.fromkeys(kinds[node] for node in (*changed, *opened)):
            alike = [node for node in kinds if kinds[node] is kind]
            if len(alike) > 1:
                written = [node for node in alike if node in changed or node in opened]
                others = [node for node in alike if node not in written]
                self._recorder.add(
                    runtime.guard, (written, others), "distinctness", True, self._definition
                )


# With `auto_leaves`, guard an argument only as far as traced code looks at it.
#
#     def forward(self, x, cache, mask=None):
#         start = cache.length                  # A traced number.
#         return self.attend(x, mask, cache)    # A leaf.
#
# Here `mask` gets no guard, so it can be a tensor or `None`, and `cache` gets one on its class.
# The model is handed a `TracedObject` for each. When traced code reads more of the cache, it is
# *opened*: a guard fixes its structure, and its parts get nodes. That guard is an obstacle, since
# the next call will find the cache changed, so the code that reads it becomes a leaf.
#
# An argument that is read and not changed is no such state. The trace then starts again, and it
# gets the usual guard on its kind.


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
            {
                id(part)
                for part in self._arguments.contents(roots)
                if is_structure(part) and not isinstance(part, tuple)
            }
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


def _only_hands_on(user: fx.Node) -> bool:
    return user.op in ("call_module", "output") or isinstance(user.target, Box)


def _copy(value: Any) -> Any:
    """The model's own copy of an argument. Its tensors share their memory with the originals."""
    shared = (part for part in walk(value, into=is_structure) if not is_structure(part))
    memo = {id(part): copy_of_input(part) if isinstance(part, Tensor) else part for part in shared}
    return copy.deepcopy(value, memo)
