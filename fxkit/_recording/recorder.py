"""Write one graph: the tracer's own nodes, its guards, and its refusals.

Every node is made by ``tracer.create_node``, so that a user's override sees it. The tracer then
hands it to ``GraphRecorder.annotate``, which notes the tags and contexts that are open.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch.utils.checkpoint
from torch import fx

from fxkit._errors import TraceError, last_line
from fxkit._graph import runtime
from fxkit._graph.runtime import subject_of
from fxkit._recording.call_stack import CallStack, Names, line_of
from fxkit._recording.listener import KEEP_WHOLE, Obstacles, brief, refusal
from fxkit._recording.observers import Observers

_COMPARES_INPUTS = (
    "This function asks whether two inputs are the same object. Trace with an example in which "
    "they are, or keep it whole with wrap= or leaves=."
)


class GraphRecorder:
    """The graph of one run, and the place in the model that its next node belongs to."""

    def __init__(
        self,
        tracer: fx.Tracer,
        names: Names,
        observers: Observers,
        stack: CallStack,
        obstacles: Obstacles,
        home: str,
    ) -> None:
        """``home`` is the line that errors name when no frame of the model is running."""
        self.tracer, self.names, self.observers, self.stack = tracer, names, observers, stack
        self.obstacles, self.paused = obstacles, observers.paused
        self.graph = fx.Graph(tracer_cls=type(tracer))
        self.contexts = Contexts()
        #: The nodes that change something which outlives the call.
        self.effects: list[fx.Node] = []
        #: Is called with every new node.
        self.on_node: Callable[[fx.Node], None] | None = None
        #: While a ``GraphModule`` is traced through, its node that is being run.
        self.source: fx.Node | None = None
        #: The first refusal. The model may catch it.
        self.refused: TraceError | None = None
        #: Gives the refusal for the first failure of an operation, in case the model catches that.
        self.failure: Callable[[], TraceError] | None = None
        #: The latest exception that a leaf or a box has raised.
        self.raised_in_leaf: Exception | None = None
        self._home = home
        self._annotation: dict[str, Any] = {}
        self._coming: tuple[Any, dict[str, Any]] = None, {}
        self._guards: dict[Any, fx.Node] = {}
        self._caches: list[dict[Any, Any]] = []
        self._attributes: dict[str, fx.Node] = self.new_cache()

    # Nodes.

    def add(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call of a function, or for a string of a method. The arguments are converted."""
        op = "call_method" if isinstance(target, str) else "call_function"
        with self.paused():
            return self.tracer.create_node(op, target, args, kwargs)

    def helper(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call that is dropped again unless something uses it."""
        node = self.add(target, *args, **kwargs)
        node.meta[HELPER] = True
        return node

    def effect(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call that changes something which outlives the graph's call."""
        self.effects.append(node := self.add(target, *args, **kwargs))
        return node

    def attribute(self, target: str, *, is_shared: bool = True) -> fx.Node:
        """A ``get_attr`` node. One that ``is_shared`` may be an earlier one."""
        if not is_shared or target not in self._attributes:
            with self.paused():
                node = self.tracer.create_node("get_attr", target, (), {})
            node.meta[HELPER] = True
            self._attributes[target] = node
        return self._attributes[target]

    def convert(self, value: Any) -> Any:
        """The value as an argument of a node. A tuple stays a tuple, and a dict a dict."""
        return self.tracer.create_arg(value)

    def proxy_of(self, node: fx.Node, value: Any) -> fx.Proxy:
        """An argument for ``create_proxy`` that is ``node`` in the graph and ``value`` now."""
        proxy = self.tracer.proxy(node)
        vars(proxy)["value"] = value
        return proxy

    def constant(self, value: Any) -> fx.Proxy:
        """An argument for ``create_proxy`` that is passed as the very object that it is."""
        return self.proxy_of(self.attribute(self.names.constant(value)), value)

    # What nodes are annotated with.

    def annotate(self, node: fx.Node) -> None:
        """Fill in the ``meta`` of a node that has just been made."""
        meta = node.meta
        if self._coming[0] is node.target:
            meta.update(self._coming[1])
        if self._annotation:
            meta["custom"] = meta.get("custom", {}) | self._annotation
        if self.source is not None and self.source.stack_trace:
            meta["stack_trace"] = self.source.stack_trace
        if self.contexts.current:
            meta[CONTEXTS] = self.contexts.current
        if self.on_node:
            self.on_node(node)

    def with_meta(self, target: Any, meta: dict[str, Any], make: Callable[[], Any]) -> Any:
        """Call ``make``. Its node for ``target`` gets this ``meta`` before an override sees it."""
        before = self._coming
        self._coming = target, before[1] | meta if before[0] is target else meta
        try:
            return make()
        finally:
            self._coming = before

    @contextlib.contextmanager
    def annotating(self, custom: dict[str, Any], source: fx.Node | None = None) -> Iterator[None]:
        """Give new nodes these entries of ``meta["custom"]``, and the source line of ``source``."""
        before = self._annotation, self.source
        self._annotation, self.source = self._annotation | custom, source or self.source
        try:
            yield
        finally:
            self._annotation, self.source = before

    # Regions that become graphs of their own.

    def new_cache(self) -> dict[Any, Any]:
        """A dict for nodes that are to be used again. ``clear_caches`` empties it."""
        self._caches.append({})
        return self._caches[-1]

    def clear_caches(self) -> None:
        """Have sizes and attributes read anew. A subgraph would need each as an argument."""
        for cache in self._caches:
            cache.clear()

    @contextlib.contextmanager
    def checkpoint(self, **options: Any) -> Iterator[None]:
        """Note on the nodes of a block that they run under ``checkpoint``."""
        self.clear_caches()
        self.contexts.enter(self.contexts.new_checkpoint(options), options)
        try:
            yield
        finally:
            self.contexts.leave(options)
            self.clear_caches()

    # Guards.

    def guard(
        self,
        node: fx.Node,
        aspect: str,
        expected: Any,
        *,
        once: bool = True,
        stays: bool = False,
        **options: Any,
    ) -> fx.Node:
        """Check on each call that an aspect of a node's value is as expected.

        ``runtime.look_at`` lists the aspects. A value that may change needs ``once=False``.
        A guard that ``stays`` is no reason for an automatic leaf.
        """
        if once and self.is_guarded(node, aspect):
            return self._guards[node, aspect]
        with self.paused():
            where, leaf = (
                self.where(),
                None if stays else self.obstacles.leaf_for(self.stack.scopes()),
            )
            options |= {"leaf": leaf.label} if leaf else {}
            guard = self.add(runtime.guard, node, aspect, expected, brief(where), **options)
            if leaf:
                self.obstacles.note(
                    leaf, f"It needs a guard on {subject_of(aspect)}.", where, guard
                )
        self._guards[node, aspect] = guard
        return guard

    def guard_distinct(self, nodes: list[fx.Node]) -> None:
        """Check on each call that no two of these values are the same object."""
        if (key := frozenset(nodes)) not in self._guards:
            where, fix = brief(self.where()), {"fix": _COMPARES_INPUTS}
            self._guards[key] = self.add(
                runtime.guard, (nodes, []), "distinctness", True, where, **fix
            )

    def is_guarded(self, node: fx.Node, aspect: str) -> bool:
        """Whether an earlier node checks this. After an obstacle, that node may be about to go."""
        return (node, aspect) in self._guards and not self.obstacles.found

    def count_as_guarded(self, node: fx.Node, aspect: str) -> None:
        """Say that something other than a guard checks this, such as an ``assert``."""
        self._guards[node, aspect] = node

    def retract(self, guard: fx.Node) -> None:
        """Remove a guard that has turned out to be needless."""
        self._guards.pop((guard.args[0], guard.args[1]), None)
        self.obstacles.drop(guard)
        self.graph.erase_node(guard)

    # Refusals.

    def where(self) -> str:
        """The model's current line, as a traceback shows it."""
        if frame := self.stack.innermost():
            return line_of(frame)
        return (self.source and last_line(self.source)) or self._home

    def refuse(self, what: str, fix: str = KEEP_WHOLE, where: str = "") -> TraceError:
        """The error to raise. The run fails with it even if the model catches it."""
        if self.observers.monitor.is_debugger_running():
            return refusal(what, where or self.where(), fix)
        with self.paused():
            error = self.obstacles.refusal(what, where or self.where(), fix, self.stack.scopes())
        self.refused = self.refused or error
        return error

    def note_failure(self, error: Exception) -> None:
        """An operation has failed. If the model catches that, it has learnt something unguarded."""
        what = f"The model catches a {type(error).__name__} here, and no guard can test for that."
        self.failure = self.failure or functools.partial(
            self.obstacles.refusal, what, self.where(), KEEP_WHOLE, self.stack.scopes()
        )


# Keep track of the `no_grad`, autocast and checkpoint blocks that the model is in.
#
# Each node gets a note of them, which keeps the graph flat while paths are merged. In the end
# `assembly.add_context_nodes` turns the notes into nodes.


_CHECKPOINT_DEFAULTS = {
    "preserve_rng_state": True,
    "context_fn": torch.utils.checkpoint.noop_context_fn,
    "determinism_check": "default",
    "debug": False,
    "early_stop": True,
    "respect_saved_tensors_hooks": None,
}


class Contexts:
    """A stack of contexts, each with the object that entered it and will leave it."""

    def __init__(self) -> None:
        #: Outermost first, and without repetitions in a row.
        self.current: tuple[Context, ...] = ()
        self._entries: list[tuple[Context, object]] = []
        self._checkpoint_numbers = itertools.count()

    def enter(self, context: Context, owner: object) -> None:
        """``owner`` is ``None`` for a switch that is never left, as ``set_grad_enabled`` may be."""
        self._entries.append((context, owner))
        self._update()

    def leave(self, owner: object) -> None:
        """Leave the context of ``owner``. Switches of the same kind inside it end with it."""
        for index in reversed(range(len(self._entries))):
            (kind, *_), entered_by = self._entries[index]
            if entered_by is owner:
                inner = self._entries[index + 1 :]
                self._entries[index:] = [entry for entry in inner if entry[0][0] != kind]
                self._update()
                return

    def fixes(self, *kinds: str) -> bool:
        """Whether the model itself has set one of these modes, so the caller's does not count."""
        return any(context[0] in kinds for context in self.current)

    def new_checkpoint(self, options: dict[str, Any]) -> Context:
        """A context for one call of ``checkpoint``, with those options that are no defaults."""
        chosen = tuple(
            (name, value)
            for name, value in options.items()
            if name not in _CHECKPOINT_DEFAULTS or value != _CHECKPOINT_DEFAULTS[name]
        )
        return CHECKPOINT, next(self._checkpoint_numbers), chosen

    def _update(self) -> None:
        contexts = (context for context, _ in self._entries)
        self.current = tuple(context for context, _ in itertools.groupby(contexts))


# What tracers note in `node.meta`, and how they compare the arguments of nodes.


#: The modes and checkpoints that a node runs in, outermost first. It is removed at the end.
CONTEXTS = "fxkit_contexts"
#: Marks the tracer's own nodes, such as sizes, which go if unused. It is removed at the end.
HELPER = "fxkit_helper"
#: Marks calls that matter even if their result is unused. It is removed at the end.
EFFECT = "fxkit_effect"
#: The box of the module that a ``call_module`` node calls.
BOX = "fxkit_box"

#: One entry of ``meta[CONTEXTS]``: the arguments of ``runtime.enter_mode``, such as
#: ``("grad", False)``, or ``(CHECKPOINT, number, options)``.
Context = tuple[Any, ...]
CHECKPOINT = "checkpoint"


def drop_unused_helpers(nodes: list[fx.Node]) -> list[fx.Node]:
    """Erase the helper nodes that nothing uses, and return the nodes that are left."""
    kept = []
    for node in reversed(nodes):
        if not node.users and HELPER in node.meta:
            node.graph.erase_node(node)
        else:
            kept.append(node)
    return kept[::-1]


def leaves_of(value: Any) -> list[Any]:
    """Everything inside tuples, lists, dicts and slices, the containers that nodes can hold."""
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def constant_key(value: Any) -> tuple[type, str]:
    """A key that tells ``1`` from ``1.0`` and ``True``, and finds NaN equal to itself."""
    return (type(value), repr(value))


def arguments_key(
    value: Any,
    of_node: Callable[[fx.Node], Hashable] = lambda node: node,
    of_constant: Callable[[Any], Hashable] = constant_key,
) -> Hashable:
    """A hashable form of a node's arguments, with a key for each node and each constant in them."""
    if isinstance(value, fx.Node):
        return of_node(value)
    if isinstance(value, tuple | list):
        items = [arguments_key(item, of_node, of_constant) for item in value]
        return isinstance(value, list), *items
    if isinstance(value, dict):
        return "dict", *value, arguments_key(list(value.values()), of_node, of_constant)
    if isinstance(value, slice):
        return "slice", arguments_key((value.start, value.stop, value.step), of_node, of_constant)
    return of_constant(value)
