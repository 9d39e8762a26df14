"""Write one graph: the tracer's own nodes, its guards, and its refusals.

Every node is made by ``tracer.create_node``, so that a user's override sees it. The tracer then
hands it to ``GraphRecorder.annotate``, which notes the tags and contexts that are open.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import fx

from fxkit._errors import TraceError, last_line
from fxkit._graph import runtime
from fxkit._graph.runtime.guards import subject_of
from fxkit._tracers.recording.call_stack import CallStack, line_of
from fxkit._tracers.recording.contexts import Contexts
from fxkit._tracers.recording.errors import KEEP_WHOLE, Obstacles, brief, refusal
from fxkit._tracers.recording.names import Names
from fxkit._tracers.recording.node_meta import CONTEXTS, HELPER
from fxkit._tracers.recording.observers import Observers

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
        self._guards: dict[Hashable, fx.Node] = {}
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

    @contextlib.contextmanager
    def writing_to(self, graph: fx.Graph) -> Iterator[None]:
        """Put the nodes of a block into another graph."""
        before = self.graph, self.contexts
        self.graph = self.tracer.graph = graph
        self.contexts = Contexts()
        self.clear_caches()
        try:
            yield
        finally:
            self.graph, self.contexts = before
            self.tracer.graph = self.graph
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

        ``runtime.guards.look_at`` lists the aspects. A value that may change needs ``once=False``.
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
