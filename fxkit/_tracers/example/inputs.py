"""Give the model its own copy of an example, with a node and the guards for each part of it."""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._compat.dispatch import storage_id
from fxkit._graph import runtime
from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import build, is_structure
from fxkit._tracers.example.facts import DATA, Facts, Memory, notes_on
from fxkit._tracers.example.objects import is_constant
from fxkit._tracers.example.tensors import alias
from fxkit._tracers.recording.arguments import Tracked
from fxkit._tracers.recording.current import StartAgain, brief, is_model_file
from fxkit._tracers.recording.signature import Signature, Slot

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

_SHARED = "The example has one object in two places. Give each place a copy, and trace again."


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Varying:
    """A number among the positional arguments of an example that is to stay an input."""

    value: int | float


class Inputs:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run
        self._definition = brief(run.capture.first_line()).partition(": ")[0]
        #: Whether the example has one tensor in several places.
        self.has_twins = False
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._tensor_ids: set[int] = set()
        #: The model's copies of the example's lists, dicts and objects, by the ids of those:
        #: all of them, and the latest of each. A plain list or dict gets one for each place.
        self._inputs: list[tuple[int, Tracked]] = []
        self._copies: dict[int, Tracked] = {}
        self._repeated: set[int] = set()

    def add(self, signature: Signature, example: Example) -> tuple[list[Any], dict[str, Any]]:
        """Add the placeholders and their guards, and return private copies of the arguments."""
        run, given = self._run, signature.bind(*example)
        nodes = []
        for slot in signature.slots:
            value = given.get(slot.name, slot.default_args[0] if slot.default_args else ())
            value = value.value if type(value) is Varying else value
            with run.tracer.noting(slot.target, **notes_on(value)):
                nodes.append(
                    run.tracer.create_proxy("placeholder", slot.target, slot.default_args, {}).node
                )
        for slot, node in zip(signature.slots, nodes, strict=True):
            run.facts[node] = Facts(DATA, memory=Memory(is_outside=True))
            if type(number := given.get(slot.name)) is Varying:
                given[slot.name] = run.arithmetic.number(number.value, node)
                continue
            self._guard_kind(slot, node, given)
            if slot.name in given:
                given[slot.name] = self._input(given[slot.name], node)
                if slot.is_variadic:
                    run.arguments.tracked.pop(id(given[slot.name]), None)
        return signature.call(given, len(example.args))

    def _guard_kind(self, slot: Slot, node: fx.Node, given: dict[str, Any]) -> None:
        where = f"argument `{slot.target}` in {self._definition}"
        if slot.is_variadic:
            extras = given.get(slot.name)
            self._run.add(
                runtime.guard, node, "extras", describe(extras) if extras else "nothing", where
            )
        else:
            value = given[slot.name] if slot.name in given else slot.default_args[0]
            self._run.add(runtime.guard, node, "kind", describe(value), where)

    def _input(self, value: Any, node: fx.Node) -> Any:
        run = self._run
        if isinstance(value, Tensor):
            return self._input_tensor(value, node)
        if is_constant(value):
            return value
        if earlier := self._copies.get(id(value)):
            self._repeated.add(id(value))
            is_back_reference = earlier.value is value
            if is_back_reference or run.capture.shares_inputs or type(value) not in (list, dict):
                if run.capture.shares_inputs or run.holds_traced(earlier.value):
                    run.guard(node, "identity", earlier.node, fix=_SHARED)
                return earlier.value
        if not is_structure(value):
            return self._input_object(value, node)
        can_change = not isinstance(value, tuple)
        if can_change:  # What refers back to it is not followed.
            self._copies[id(value)] = Tracked(value, node)
        contents = run.objects.map(value, node, self._input, lambda _, item: not is_constant(item))
        result = build(type(value), *contents)
        if can_change:
            self._copies[id(value)] = run.arguments.tracked[id(result)] = Tracked(result, node)
            self._inputs.append((id(value), self._copies[id(value)]))
        return result

    def guard_changed(self) -> None:
        """Once the model changes an argument, it matters which others are the same object."""
        run = self._run
        inputs = [pair for pair in self._inputs if id(pair[1].value) in run.arguments.tracked]
        changed = {one.node: key for key, one in inputs if one.has_changed()}
        if not (run.capture.shares_inputs or self._repeated.isdisjoint(changed.values())):
            run.capture.shares_inputs = True
            raise StartAgain
        for kind in dict.fromkeys(type(one.value) for _, one in inputs if one.node in changed):
            alike = [one.node for _, one in inputs if type(one.value) is kind]
            if len(alike) > 1:
                written = [node for node in alike if node in changed]
                sides = written, [node for node in alike if node not in changed]
                run.add(runtime.guard, sides, "distinctness", True, self._definition)

    def _input_tensor(self, tensor: Tensor, node: fx.Node) -> Tensor:
        """Each place gets an object of its own, even if the example has one tensor in several."""
        run = self._run
        for original, earlier in self._tensors if run.capture.compares_inputs else ():
            run.guard(
                run.helper(operator.is_, node, run.node_of(earlier)), "bool", original is tensor
            )
            if original is tensor:
                return earlier
        run.capture.snapshot.copy_parameters([tensor])
        self.has_twins |= id(tensor) in self._tensor_ids
        copy = tensor.data if type(tensor) in (Tensor, torch.nn.Parameter) else tensor.detach()
        if tensor.requires_grad:
            copy.requires_grad_()
            with torch.enable_grad():
                copy = copy if tensor.is_leaf else copy.clone()
        vars(copy).update(vars(tensor))
        self._tensor_ids.add(id(tensor))
        self._tensors.append((tensor, copy))
        run.facts[node] = Facts(DATA, frozenset([node]), Memory(is_outside=True))
        run.tensors.nodes[copy] = node
        for name, value in vars(tensor).items() if type(copy) is Tensor else ():
            if name[0] != "_" and (type(value) in (int, float) or isinstance(value, Tensor)):
                vars(copy)[name] = self._attribute(node, name, value)
        return copy

    def _attribute(self, node: fx.Node, name: str, value: Any) -> Any:
        """Export's stand-ins for inputs have no attributes, and get those of the example."""
        run, default = self._run, value
        if isinstance(value, Tensor):
            value, default = alias(value), run.constant(value.detach()).node
        step = run.objects.step(getattr, node, name, value)
        step.args = (*step.args, default)
        return run.objects.bind(value, step)

    def _input_object(self, value: Any, node: fx.Node) -> Any:
        run = self._run
        if isinstance(value, torch.Generator):
            run.arguments.tracked[id(value)] = Tracked(value, node)
        elif type(value).__module__ == "numpy" and value.shape:
            raise run.refusal(
                "An example holds a NumPy array, which no graph can follow.", "Pass a tensor."
            )
        elif type(value).__module__ == "numpy":
            run.guard(node, "value", value.item())
        else:
            run.guard(node, "identity", run.constant(value).node)
        return value

    def see_call(self, function: Any, args: Any, kwargs: Any) -> None:
        """Code that asks ``query is key`` must be given the example's tensor as one object."""
        code = self.has_twins and getattr(inspect.unwrap(function), "__code__", None)
        if code and is_model_file(code.co_filename) and bytecode.compared_by_identity(code):
            with self._run.paused():
                given = self._run.arguments.contents((*args, *kwargs.values()))
                addresses = [storage_id(one) for one in given if isinstance(one, Tensor)]
            if len(set(addresses)) < len(addresses):
                self._run.capture.compares_inputs = True
                raise StartAgain
