"""Find the tensors in Python objects, such as those that leaves and boxes return or change."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.utils.hooks import BackwardHook

from fxkit._compat import bytecode
from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import (
    LITERALS,
    attributes_of,
    build,
    is_numpy_item,
    is_structure,
    items_of,
    refill,
)
from fxkit._tracers.example.facts import DATA, Facts, notes_on
from fxkit._tracers.example.numbers import TRACED
from fxkit._tracers.example.tensors import alias
from fxkit._tracers.recording.arguments import Tracked
from fxkit._tracers.recording.current import StartAgain

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun


def is_constant(value: Any) -> bool:
    return isinstance(value, LITERALS) or (type(value) is tuple and all(map(is_constant, value)))


class Objects:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run

    def step(self, target: Any, parent: fx.Node, key: Any, value: Any) -> fx.Node:
        run = self._run
        if not is_constant(key):
            raise run.refusal(f"A graph cannot take a dict with a {type(key).__name__} as a key.")
        with run.tracer.noting(
            target, **notes_on(value) if isinstance(value, Tensor | int | float) else {}
        ):
            node = run.helper(target, parent, key)
        known = run.facts[parent]
        run.facts[node] = Facts(known.own, known.rank_from, known.memory)
        return node

    def map(self, value: Any, node: fx.Node, visit: Any, wanted: Any) -> tuple[Any, dict[str, Any]]:
        """The items and attributes. Each that is wanted goes through ``visit`` with its node."""

        def one(target: Any, key: Any, item: Any) -> Any:
            return visit(item, self.step(target, node, key, item)) if wanted(key, item) else item

        items = items_of(value)
        if isinstance(items, dict):
            items = {key: one(operator.getitem, key, item) for key, item in items.items()}
        elif items is not None and not isinstance(value, set):
            items = [one(operator.getitem, key, item) for key, item in enumerate(items)]
        attributes = attributes_of(value)
        return items, {name: one(getattr, name, item) for name, item in attributes.items()}

    def bind(
        self, value: Any, node: fx.Node, written: Any = None, inside_object: bool = False
    ) -> Any:
        """What the model is to see of a node's value. ``written`` is the tensor that it updated."""
        run = self._run
        if isinstance(value, Tensor):
            if value is not written and run.tensors.is_known(value):
                if self._is_compared_by_identity(value):
                    run.guard(node, "identity", run.node_of(value))
                    return value
                value = alias(value)
            run.tensors.nodes[value] = node
            run.tensors.latest.append(value)
            return value
        if type(value) in (int, float):
            return run.arithmetic.number(value, node) if run.facts[node].depends_on else value
        if type(value) is torch.Size:
            run.facts[node].rank_from = None
            return run.arithmetic.shape(value, node)
        if type(value) in TRACED:
            return self.bind(value.value, node)
        if id(value) in run.arguments.tracked or isinstance(value, LITERALS):
            return value
        if not is_structure(value):
            return self._foreign_result(value, node)
        if value in run.capture.snapshot and not isinstance(value, tuple | list | dict):
            return value
        is_plain = isinstance(value, tuple) or (type(value) in (list, dict) and not inside_object)
        if not is_plain:
            run.arguments.tracked[id(value)] = Tracked(value, node)
        visit = functools.partial(self.bind, inside_object=inside_object or not is_plain)
        items, attributes = self.map(value, node, visit, self._is_wanted)
        if is_plain:
            return build(type(value), items, attributes)
        refill(value, items, attributes, [])
        run.arguments.tracked[id(value)] = Tracked(value, node)
        return value

    def _is_compared_by_identity(self, tensor: Tensor) -> bool:
        return any(
            frame.f_locals.get(name) is tensor
            for frame in self._run.frames()
            for name in bytecode.compared_by_identity(frame.f_code)
        )

    @staticmethod
    def _is_wanted(key: Any, item: Any) -> bool:
        return type(item) in (int, float) or not isinstance(item, LITERALS)

    def see_changes(self, target: Any, before: list[Tracked]) -> None:
        """A leaf or a box may have changed the objects that it was given, such as a cache."""
        run = self._run
        for old in (one for one in before if one.has_changed()):
            if tracked := run.arguments.tracked.get(id(old.value)):
                self._read_again(old, tracked.node)
            elif target not in run.capture.changers:
                run.capture.changers.add(target)
                raise StartAgain
            elif old.value not in run.capture.snapshot:
                raise run.refusal(
                    f"A leaf or a box changes a {type(old.value).__name__} that it is given.",
                    "Return the new value instead, or trace through that code.",
                )

    def _foreign_result(self, value: Any, node: fx.Node) -> Any:
        """Python could read such an object with no tracer the wiser."""
        run = self._run
        if is_numpy_item(value):
            item = run.helper("item", node)
            run.note_value(item, value.item())
            if not isinstance(value.item(), int | float) or isinstance(value.item(), bool):
                run.guard(item, "value", value.item())
            return self.bind(value.item(), item)
        if not (
            callable(value) or isinstance(value, BackwardHook) or value in run.capture.snapshot
        ):
            raise run.refusal(
                f"A call returns a {type(value).__name__}, which no graph can follow.",
                "Return tensors, or pass the code that uses it in wrap= or leaves= as well.",
            )
        if not isinstance(value, torch.nn.Module):
            run.arguments.tracked[id(value)] = Tracked(value, node)
        return value

    def _read_again(self, old: Tracked, node: fx.Node) -> None:
        run, value = self._run, old.value
        kept = {id(one) for one in (*old.attributes.values(), *_values(old.items))}
        run.facts[node] = Facts(DATA, None)
        run.guard(node, "structure", describe(value, exact=False), once=False)
        contents = self.map(
            value,
            node,
            functools.partial(self.bind, inside_object=True),
            lambda key, item: (
                self._is_wanted(key, item) and (id(item) not in kept or type(item) in (int, float))
            ),
        )
        refill(value, *contents, [])
        run.arguments.tracked[id(value)] = Tracked(value, node)


def _values(items: Any) -> Any:
    return items.values() if isinstance(items, dict) else items or ()
