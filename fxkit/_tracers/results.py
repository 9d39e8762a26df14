"""Give a node to each tensor and number inside a value, such as the result of a call.

For ``out = leaf(x)``, where ``out`` is ``(h, {"n": 3})``, the model gets a tuple in which ``h`` is
bound to the node ``out[0]``, and ``3`` is a traced number for ``out[1]["n"]``. Those nodes go again
if nothing uses them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import BackwardHook

from fxkit._compat import bytecode
from fxkit._compat.rewriting import has_unreported_tests
from fxkit._graph.runtime import build, describe, outline_of, refill
from fxkit._recording.arguments import Arguments
from fxkit._recording.facts import DATA, Facts, meta_for
from fxkit._recording.listener import StartAgain, recording
from fxkit._recording.numbers import TRACED, plain
from fxkit._recording.objects import Source, TracedObject
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.changes import Tracked
from fxkit._state.structure import LITERALS, attributes_of, is_numpy_item, is_structure, items_of
from fxkit._tracers.auto_leaves import LeafSearch
from fxkit._tracers.capture import Capture
from fxkit._tracers.values import ExampleValues, alias


def is_constant(value: Any) -> bool:
    """Whether generated code can spell it out, and nothing can change it."""
    return isinstance(value, LITERALS) or (type(value) is tuple and all(map(is_constant, value)))


class Results:
    """Binds the values of one run's nodes."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        values: ExampleValues,
        tracked: dict[int, Tracked],
    ) -> None:
        self._capture, self._recorder, self._values, self._tracked = (
            capture,
            recorder,
            values,
            tracked,
        )
        #: The stand-in for each argument that the model has only as one, by that argument's ``id``.
        self.passed: dict[int, Any] = {}

    def read_part(self, getter: Any, parent: fx.Node, key: Any, value: Any) -> fx.Node:
        """A node for an item or an attribute of another node's value."""
        recorder, facts = self._recorder, self._values.facts
        if not is_constant(key):
            raise recorder.refuse(
                f"A graph cannot take a dict with a {type(key).__name__} as a key."
            )
        meta = meta_for(value) if isinstance(value, Tensor | int | float) else {}
        add = functools.partial(recorder.helper, getter, parent, key)
        node: fx.Node = recorder.with_meta(getter, meta, add)
        facts[node] = Facts(facts[parent].own, facts[parent].rank_from, facts[parent].memory)
        return node

    def map_parts(
        self,
        value: Any,
        node: fx.Node,
        visit: Callable[[Any, fx.Node], Any],
        is_wanted: Callable[[Any], bool],
    ) -> tuple[Any, dict[str, Any]]:
        """Its items and attributes. Each that is wanted goes through ``visit`` with its node."""

        def mapped(getter: Any, key: Any, part: Any) -> Any:
            return visit(part, self.read_part(getter, node, key, part)) if is_wanted(part) else part

        items = items_of(value)
        if isinstance(items, dict):
            items = {key: mapped(operator.getitem, key, item) for key, item in items.items()}
        elif items is not None and not isinstance(value, set):
            items = [mapped(operator.getitem, index, item) for index, item in enumerate(items)]
        attributes = attributes_of(value)
        return items, {name: mapped(getattr, name, part) for name, part in attributes.items()}

    def bind(self, value: Any, node: fx.Node, written: Any = None, in_object: bool = False) -> Any:
        """What the model is to see of a node's value.

        ``written`` is the tensor that the node has updated in place. A list or dict ``in_object``
        keeps its identity, where one that stands alone is copied.
        """
        values = self._values
        if id(value) in self.passed or type(value) is TracedObject:
            return self.passed.get(id(value), value)
        if isinstance(value, Tensor):
            return self._bind_tensor(value, node, written)
        if type(value) in TRACED:
            value = value.value
        if type(value) in (int, float):
            return values.arithmetic.number(value, node) if values.facts[node].depends_on else value
        if type(value) is torch.Size:
            values.facts[node].rank_from = None
            return values.arithmetic.shape(value, node)
        if id(value) in self._tracked or isinstance(value, LITERALS):
            return value
        if not is_structure(value):
            return self._bind_other(value, node, in_object)
        if value in self._capture.dry_run and not isinstance(value, tuple | list | dict):
            return value if in_object else self._same_object(value, node)
        if isinstance(value, tuple) or (type(value) in (list, dict) and not in_object):
            visit = functools.partial(self.bind, in_object=in_object)
            return build(type(value), *self.map_parts(value, node, visit, _needs_node))
        self.open(value, node)
        return value

    def open(self, value: Any, node: fx.Node) -> None:
        """Give nodes to the parts of a list, a dict or an object, and track it from now on."""
        self._tracked[id(value)] = Tracked(value, node)  # It may contain itself.
        self._bind_in_place(value, node, _needs_node)

    def _bind_in_place(self, value: Any, node: fx.Node, is_wanted: Callable[[Any], bool]) -> None:
        visit = functools.partial(self.bind, in_object=True)
        refill(value, *self.map_parts(value, node, visit, is_wanted), [])
        self._tracked[id(value)] = Tracked(value, node)

    def _bind_tensor(self, tensor: Tensor, node: fx.Node, written: Any) -> Tensor:
        """A call may return its argument on the example only, as dropout does in ``eval()``.

        So the result gets an object of its own. An ``is`` in the model's code still gets the answer
        of eager mode, but PyTorch's layers ask unseen, so for them the result stays the argument.
        """
        tensors, original = self._values.tensors, tensor
        if tensor is not written and tensors.is_known(tensor):
            if self._is_compared_by_identity(tensor):
                self._recorder.guard(node, "identity", tensors.node_of(tensor))
                return tensor
            tensor = tensors.alias(tensor)
        tensors.bind(tensor, node)
        if tensor is not written and vars(original):
            self.bind_attributes(tensor, original, node)
        return tensor

    def bind_attributes(self, tensor: Tensor, original: Tensor, node: fx.Node) -> None:
        """Have the graph read a tensor's Python attributes, as in ``x.scale``, on each call.

        Export's tensors have no attributes, and get the example's.
        """
        vars(tensor).update(found := dict(vars(original)) if type(tensor) is Tensor else {})
        for name, value in found.items():
            if name[0] != "_" and issubclass(type(value), (Tensor, *LITERALS)):
                default: Any = value
                if isinstance(value, Tensor):
                    value, default = alias(value), self._recorder.constant(value.detach()).node
                read = self.read_part(getattr, node, name, value)
                read.args = (*read.args, default)
                if default is value and type(value) not in (int, float):
                    self._recorder.guard(read, "value", value)
                vars(tensor)[name] = self.bind(value, read)
        self._values.tensors.attributes[tensor] = dict(vars(tensor))

    def _is_compared_by_identity(self, tensor: Tensor) -> bool:
        return any(
            frame.f_locals.get(name) is tensor
            for frame in self._recorder.stack.frames()
            if has_unreported_tests(frame.f_code)
            for name in bytecode.compared_by_identity(frame.f_code)
        )

    def _bind_other(self, value: Any, node: fx.Node, in_object: bool) -> Any:
        """Python could read an object that cannot be taken apart, with no tracer the wiser."""
        recorder = self._recorder
        if is_numpy_item(value):
            number, item = value.item(), recorder.helper("item", node)
            self._values.note_value(item, number)
            if type(number) not in (int, float):
                recorder.guard(item, "value", number)
            return self.bind(number, item)
        if not (
            callable(value) or isinstance(value, BackwardHook) or value in self._capture.dry_run
        ):
            raise recorder.refuse(
                f"A call returns a {type(value).__name__}, which no graph can follow.",
                "Return tensors, or pass the code that uses it in wrap= or leaves= as well.",
            )
        if callable(value) and not in_object:
            return self._values.stand_in_for(
                TracedCallee(recorder, self._values, self, value, node)
            )
        if not isinstance(value, nn.Module):
            self._tracked[id(value)] = Tracked(value, node)
        return (
            value
            if in_object or isinstance(value, BackwardHook)
            else self._same_object(value, node)
        )

    def _same_object(self, value: Any, node: fx.Node) -> Any:
        """Guard that a call returns this very object again, which traced code may go on to read."""
        self._recorder.guard(node, "identity", self._recorder.constant(value).node)
        return value

    def rebind_changed(self, target: Any, before: list[Tracked]) -> None:
        """A leaf or a box may have changed the objects that it was given, such as a cache."""
        changers = self._capture.lessons.changers
        for old in (tracked for tracked in before if tracked.changes()):
            if tracked := self._tracked.get(id(old.value)):
                self._read_again(old, tracked.node)
            elif target not in changers:  # From now on it gets lists and dicts that have nodes.
                changers.add(target)
                raise StartAgain
            elif old.value not in self._capture.dry_run:
                raise self._recorder.refuse(
                    f"A leaf or a box changes a {type(old.value).__name__} that it is given.",
                    "Return the new value instead, or trace through that code.",
                )

    def _read_again(self, old: Tracked, node: fx.Node) -> None:
        items = old.items.values() if isinstance(old.items, dict) else old.items or ()
        unchanged = {id(part) for part in (*old.attributes.values(), *items)}

        def is_wanted(part: Any) -> bool:
            return type(part) in (int, float) or (_needs_node(part) and id(part) not in unchanged)

        self._values.facts[node] = Facts(DATA, None)
        structure = describe(old.value, exact=False)
        self._recorder.guard(node, "structure", structure, once=False, stays=True)
        self._bind_in_place(old.value, node, is_wanted)


def _needs_node(part: Any) -> bool:
    return type(part) in (int, float) or not isinstance(part, LITERALS)


_SAME_MODULE = "The model reads more of this module than a graph can follow. Pass the same module."


class TracedCallee(Source):
    """A module or a function that is an argument or a leaf's result, and may be another next time.

    In ``forward(self, x, layer)``, the call ``layer(x)`` becomes one node that calls the argument.
    ``layer.weight`` and ``layer.first`` are read from it on each call, and ``layer.eps`` is
    guarded.
    """

    def __init__(
        self,
        recorder: GraphRecorder,
        values: ExampleValues,
        results: Results,
        module: Callable[..., Any],
        node: fx.Node,
    ) -> None:
        super().__init__(recorder, module, node, self._guard_identity)
        self._values, self._results = values, results

    def _guard_identity(self) -> None:
        same = self.recorder.constant(self.value).node
        self.recorder.guard(self.node, "identity", same, fix=_SAME_MODULE)

    def call(self, args: Any, kwargs: Any) -> Any:
        listener = recording()
        module = self.recorder.proxy_of(self.node, self.value)
        return listener and listener.call_opaque("call_method", "__call__", (module, *args), kwargs)

    def attribute(self, name: str) -> Any:
        if not hasattr(self.value, name):
            self.recorder.guard(self.recorder.helper(hasattr, self.node, name), "bool", False)
        value = getattr(self.value, name)
        is_members = type(value) is dict and all(map(_can_be_followed, value.values()))
        if not (is_members or _can_be_followed(value)):
            return super().attribute(name)
        return self._bind(getattr, self.node, name, value)

    def assign(self, name: str, value: Any) -> None:
        what = f"The model assigns `{name}` to a module that it is given, or that a leaf returns."
        raise self.recorder.refuse(what)

    def _bind(self, getter: Callable[..., Any], parent: fx.Node, key: Any, value: Any) -> Any:
        node = self._results.read_part(getter, parent, key, value)
        self.recorder.guard(node, "kind", describe(value), stays=True)
        if isinstance(value, nn.Module):
            child = TracedCallee(self.recorder, self._values, self._results, value, node)
            return self._values.stand_in_for(child)
        if type(value) is dict:  # Its children or its parameters, as `nn.Sequential` reads them.
            bind = functools.partial(self._bind, operator.getitem, node)
            return {name: bind(name, member) for name, member in value.items()}
        self._values.facts[node].rank_from = None
        return self._results.bind(value, node) if isinstance(value, Tensor) else value


def _can_be_followed(value: Any) -> bool:
    return isinstance(value, Tensor | nn.Module) or is_constant(value)


# Guard what a leaf or a box returns, as far as traced code depends on it.
#
#     out, weights = attend(x)   # A guard that it is a pair.
#     if weights is None: ...    # A guard that `weights` is still a tensor, or still `None`.
#
# A tensor needs that second guard only where Python asks about it, since any other use is a node
# that does the same as eager with whatever it gets. A `None` is a constant, which the first guard
# fixes. With `auto_leaves` it is a `TracedObject`, and is treated like the tensor. A number may
# then also turn into a tensor with no dimensions, as the length of a static cache does.
#
# A guard that other inputs are likely to fail is an obstacle, so the caller becomes a leaf in turn.


class LeafResults:
    """The results of one run's leaves and boxes."""

    def __init__(
        self,
        search: LeafSearch,
        recorder: GraphRecorder,
        values: ExampleValues,
        arguments: Arguments,
        results: Results,
    ) -> None:
        self._search, self._recorder, self._values = search, recorder, values
        self._arguments, self._results = arguments, results
        #: The tensors whose kind no guard has fixed, each with the leaf that returned it.
        self._unguarded: dict[fx.Node, Any] = {}

    def bind(self, callee: Any, result: Any, node: fx.Node, follows: bool) -> Any:
        """What the model is to see. ``follows`` gives stand-ins for None, dtypes and devices."""
        if isinstance(result, Tensor):
            return self._follow(callee, result, node)
        stays = not self._varies(callee, result)
        if not follows or self._hides_objects(result):
            self._recorder.guard(node, "structure", describe(result, exact=False), stays=stays)
            return self._results.bind(result, node)
        if id(result) in self._results.passed:
            self._recorder.guard(node, "class", type(result).__name__, stays=True)
        elif type(plain(result)) in (int, float):
            self._recorder.guard(node, "scalarness", True, stays=True)
            self._values.arithmetic.may_be_tensors.add(node)
        elif not _can_be_guarded(result):
            self._recorder.guard(node, "outline", outline_of(result), stays=stays)
        return self._follow(callee, result, node)

    def _follow(self, callee: Any, value: Any, node: fx.Node) -> Any:
        if isinstance(value, Tensor):
            self._unguarded[node] = callee
            frame = self._recorder.stack.innermost()
            if frame is not None and bytecode.has_patterns(frame.f_code):
                self.look_at(node)
        elif _can_be_guarded(value):
            self._search.may_give_none(callee, value is None)
            guard = functools.partial(self._recorder.guard, node, "structure", describe(value))
            return self._values.traced_object(value, node, guard)
        elif type(value) is tuple:
            read_item = functools.partial(self._results.read_part, operator.getitem, node)
            items = enumerate(value)
            return tuple([self._follow(callee, item, read_item(at, item)) for at, item in items])
        return self._results.bind(value, node)

    def look_at(self, node: fx.Node) -> None:
        """Python asks what kind of value a tensor is."""
        if node in self._unguarded:
            stays = not self._search.may_give_none(self._unguarded[node])
            self._recorder.guard(node, "structure", "Tensor", stays=stays)

    def _hides_objects(self, result: Any) -> bool:
        """Whether it holds an object that the model may read. An outline has only its class."""
        passed = self._results.passed
        inside = self._arguments.contents(result, closed=passed)
        return any(
            is_structure(part) and not isinstance(part, tuple | list | dict)
            for part in inside
            if part is not result and id(part) not in passed
        )

    def _varies(self, callee: Any, value: Any) -> bool:
        """Whether there is a sign that its structure is another for other inputs."""
        if type(value) in (tuple, list):
            is_uniform = len(set(map(type, value))) < 2
            is_counted = is_uniform and self._search.may_vary_in_length(callee, value)
            return is_counted or any(self._varies(callee, item) for item in value)
        if isinstance(value, LITERALS):
            return type(value) not in (int, float) and not _can_be_guarded(value)
        # An object with no tensor in it, such as a context manager, is the outcome of a decision.
        has_tensor = any(isinstance(part, Tensor) for part in self._arguments.contents(value))
        return not (
            has_tensor or isinstance(value, torch.Size) or id(value) in self._results.passed
        )


def _can_be_guarded(value: Any) -> bool:
    return value is None or isinstance(value, torch.dtype | torch.device)
