"""One pass through the model, which records one graph."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.marks import box_of
from fxkit._compat.tracing import DispatchWatcher, autowrapped_ids
from fxkit._errors import FxkitError, TraceError, user_line
from fxkit._graph import runtime
from fxkit._objects.isolation import muted
from fxkit._objects.thread import this_thread, thread_state
from fxkit._tracers.hidden import refuse_hidden
from fxkit._tracers.leaf_states import call_altered
from fxkit._tracers.recording.arguments import Arguments
from fxkit._tracers.recording.contexts import Contexts
from fxkit._tracers.recording.current import (
    KEEP_WHOLE,
    active,
    brief,
    is_model_code,
    line_of,
    refusal,
)
from fxkit._tracers.recording.node_meta import CONTEXTS, EFFECT, HELPER
from fxkit._tracers.recording.recorder import FunctionMode, Pause
from fxkit._tracers.recording.text import Text
from fxkit._tracers.runs import hooks
from fxkit._tracers.runs.attributes import Mode, State
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.leaf_state import Loans
from fxkit._tracers.runs.retracing import interpret

_AUTOCAST = "Trace the model with autocast as it is now."
_PAUSED_ALREADY = contextlib.nullcontext()


class Run:
    """What symbolic runs and runs on an example have in common."""

    #: Whether real values flow.
    has_values: bool
    #: What to try when the model raises an error of its own.
    advice: str

    def __init__(self, capture: Capture, mode: Mode) -> None:
        self.capture, self.tracer, self.mode = capture, capture.tracer, mode
        self.graph = fx.Graph(tracer_cls=type(self.tracer))
        #: The run just before, if this one is to show whether the model's state has settled.
        self.previous: Run | None = None
        #: Called before and after whatever runs unrecorded.
        self.around_pauses: tuple[Callable[[], object], Callable[[], object]] | None = None
        #: The frame that has paused the run. No code of the model's is traced below it.
        self.paused_in: FrameType | None = None
        self.contexts, self.state = Contexts(self), State(self)
        self.arguments, self.text = Arguments(self), Text(self)
        self.loans, self.function_mode = Loans(self), FunctionMode(self)
        self.watcher = DispatchWatcher(self.see_operator)
        #: The nodes that change something which outlives the call.
        self.effects: list[fx.Node] = []
        self._attributes: dict[str, fx.Node] = {}
        self._guards: dict[tuple[Any, Any], fx.Node] = {}
        self._refused: TraceError | None = None
        self._failure: TraceError | None = None
        #: The line that uses a tensor of unknown origin. A second run must find it again.
        self.needs_second_look = ""
        #: The places of the plain values that it has assigned, by what it assigned there.
        self.settings: dict[Any, Any] = {}
        #: Those of plain values that its graph replaces, such as a ``None`` with a tensor.
        self.replaced_settings: dict[Any, Any] = {}
        self._entry: FrameType | None = None
        capture.runs.append(self)

    # What each kind of run does in its own way.

    def call_model(self) -> None:
        """Add the placeholders, call the model and add the output."""
        raise NotImplementedError

    def call_torch(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        raise NotImplementedError

    def call_whole(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        """Record a call that is not looked into, and return its result."""
        raise NotImplementedError

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is print:
            return self.text.print(*args, **kwargs)
        if function is next and args and args[0] in self.capture.snapshot:
            raise self.refusal("The model advances an iterator that outlives the call.")
        if function is torch.is_grad_enabled:
            return self.state.ask_grad()
        if function is torch.is_autocast_enabled and self.contexts.fixes("autocast"):
            return function(*args, **kwargs)
        if function is torch.is_autocast_enabled or function is torch.get_autocast_dtype:
            return self._ask_autocast(function, args, kwargs)
        return function(*args, **kwargs)

    def _ask_autocast(self, question: Any, args: Any, kwargs: Any) -> Any:
        answer, key = question(*args, **kwargs), (question, (args, self.contexts.current))
        if key not in self._guards:
            node = self.helper(question, *args, **kwargs)
            aspect = "bool" if type(answer) is bool else "value"
            self._guards[key] = self.guard(node, aspect, answer, fix=_AUTOCAST)
        return answer

    def apply_function(self, kind: Any, forward: Any, context: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def set_up_context(self, original: Callable[..., None], args: Any) -> None:
        raise NotImplementedError

    def see_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """An operator runs that no Python function accounts for, as in ``torch.Tensor([1])``."""
        raise NotImplementedError

    def node_of(self, value: Any) -> Any:
        """The node of a tensor or of a traced value."""
        raise NotImplementedError

    def is_traced(self, value: Any) -> bool:
        raise NotImplementedError

    def is_data(self, value: Any) -> bool:
        """Whether it may depend on the values of the inputs, or on chance."""
        raise NotImplementedError

    def pin(self, tensor: Tensor) -> None:
        """Read an attribute now, since it is about to be replaced."""
        raise NotImplementedError

    def equivalents(self, settled: set[Any]) -> dict[fx.Node, fx.Node | None]:
        """Nodes that have the value of an earlier one, of this run or the previous, or of none."""
        return {}

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *naming: Any
    ) -> fx.Proxy:
        raise NotImplementedError

    def number_by_mode(self, module: nn.Module, training: float, evaluating: float) -> Any:
        return training if module.training else evaluating

    def live_value(self, value: Any, node: fx.Node) -> Any:
        """What the model is to see of a value that ``node`` reads anew on each call."""
        raise NotImplementedError

    def result_of(self, value: Any) -> Any:
        """What the model is to see of the value that the tracer's ``call_module`` returned."""
        return value

    def note_value(self, node: fx.Node, value: Any) -> None:
        """Say on the node what its value was."""

    def may_part_next_time(self) -> bool:
        """Whether it branched on a buffer, such as a flag that the first call sets."""
        return False

    def all_effects(self) -> list[fx.Node]:
        return self.effects

    def plain(self, value: Any) -> Any:
        """The value with traced numbers replaced by what they were on the example."""
        return value

    def passed_attribute(self, tensor: Any, name: str) -> Any:
        """A dtype or a device that goes nowhere but into calls."""
        return getattr(tensor, name)

    def plain_key(self, key: Any) -> Any:
        return key

    def read_member(self, name: str, value: Any) -> Any:
        return value

    def see_unrecorded(self, result: Any) -> Any:
        return result

    def see_node(self, node: fx.Node) -> None:
        if self.contexts.current:
            node.meta[CONTEXTS] = self.contexts.current

    # Running.

    def execute(self) -> None:
        tracer, outer = self.tracer, (active.run, active.flags)
        tracer.begin_run(self)
        self._entry, active.run, active.flags = sys._getframe(), self, self.state.begin()
        try:
            with muted(), torch.set_grad_enabled(self.mode.grad):
                self.state.switch_mode()
                with self._recording():
                    self.call_model()
                if torch.is_grad_enabled() != self.mode.grad:
                    raise self.refusal(
                        "The model returns with another grad mode than it was called in."
                    )
        except FxkitError:
            raise
        except Exception as error:
            what = f"The model raised {type(error).__name__} while it was traced: {error}"
            raise self._refused or refusal(what, user_line(error), self.advice) from error
        finally:
            self._entry, (active.run, active.flags) = None, outer
            tracer.end_run()
        if caught := self._refused or self._failure:  # The model caught it, and went on.
            raise caught

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        with (
            thread_state(tracer=self.tracer, printed=self.text, in_dry_run=True),
            self.function_mode,
        ):
            self.watcher.start()
            try:
                yield
            finally:
                self.watcher.stop()

    @contextlib.contextmanager
    def recording_into(self, graph: fx.Graph) -> Iterator[None]:
        before = self.graph, self.contexts
        self.graph = self.tracer.graph = graph
        self.contexts = Contexts(self)
        self.forget_helpers()
        try:
            yield
        finally:
            self.graph, self.contexts = before
            self.tracer.graph = self.graph
            self.forget_helpers()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _PAUSED_ALREADY if this_thread.tracer is None else Pause(self)

    def call_root(self, args: Any, kwargs: Any) -> Any:
        capture = self.capture
        if capture.calls_model:
            return capture.model(*args, **kwargs)
        capture.opened.add(capture.model)
        return capture.function(*args, **kwargs)

    def add_output(self, result: Any, annotation: Any = None) -> None:
        with self.paused():
            self.state.end()
            self.loans.check_that_additions_stay()
            self.arguments.write_back_all()
            with self.arguments.by_reference():
                value = self.tracer.create_arg(result)
            self.tracer.create_node("output", "output", (value,), {}, type_expr=annotation)

    # Calls.

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            self.capture.opening.append(module)
            try:
                return self.open_module(module, *args, **kwargs)
            finally:
                self.capture.opening.pop()

        if module is self.capture.model:
            return self.open_module(module, *args, **kwargs)
        if module not in self.capture.names.modules:
            with self.paused():
                is_opaque = self.tracer.keeps_whole(module)
            if not is_opaque:  # It may have been made just now, from traced sizes.
                with self.tracer.entering(module):
                    return forward(*args, **kwargs)
            with self.paused():
                refuse_hidden(self, module)
        with self.tracer.entering(module):
            if self.capture.is_altered_leaf(module):
                return call_altered(self, module, forward, args, kwargs)
            return self.result_of(self.tracer.call_module(module, forward, args, kwargs))

    def open_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Trace through a module and its hooks."""
        if module not in self.capture.opened:
            with self.paused():
                self.capture.opened.add(module)
                self.capture.reach.module(module)
        forward: Callable[..., Any] = module.forward
        if isinstance(module, fx.GraphModule) and not box_of(module):
            forward = functools.partial(interpret, self, module)
        return hooks.call_with_hooks(self, module, forward, args, kwargs)

    def call_wrapped(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A function of ``torch.fx.wrap`` or ``autowrap_functions`` is a node if it must be."""
        with self.paused():
            needs_node = self.holds_traced((args, kwargs))
        if not needs_node:
            return function(*args, **kwargs)
        with self.tracer.noting(function, is_wrapped=True):
            return self.call_whole("call_function", function, args, kwargs)

    def autowraps(self, function: Any) -> bool:
        return id(function) in autowrapped_ids(self.tracer)

    def holds_traced(self, value: Any) -> bool:
        return any(map(self.is_traced, self.arguments.contents(value)))

    def holds_data(self, value: Any) -> bool:
        return any(map(self.is_data, self.arguments.contents(value)))

    # The tracer's own nodes.

    def add(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        kind = "call_method" if isinstance(target, str) else "call_function"
        with self.paused():
            return self.tracer.create_node(kind, target, args, kwargs)

    def helper(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """A node that is dropped again unless something uses it."""
        node = self.add(target, *args, **kwargs)
        node.meta[HELPER] = True
        return node

    def effect(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        self.effects.append(node := self.add(target, *args, **kwargs))
        return node

    def note_effect(self, node: fx.Node) -> None:
        node.meta[EFFECT] = True

    def attribute(self, target: str, *, is_shared: bool = True) -> fx.Node:
        if not is_shared or target not in self._attributes:
            with self.paused():
                node = self._attributes[target] = self.tracer.create_node(
                    "get_attr", target, (), {}
                )
            node.meta[HELPER] = True
        return self._attributes[target]

    def constant(self, value: Any) -> fx.Proxy:
        """An argument that is passed as the very object that it is."""
        proxy = self.tracer.proxy(self.attribute(self.capture.names.constant(value)))
        vars(proxy)["value"] = value
        return proxy

    def forget_helpers(self) -> None:
        """Nodes are not shared across the edge of a checkpoint, or it would have to pass them."""
        self._attributes.clear()

    def guard(
        self, node: fx.Node, aspect: str, expected: Any, *, once: bool = True, **options: Any
    ) -> fx.Node:
        if not once or (node, aspect) not in self._guards:
            guard = self.add(runtime.guard, node, aspect, expected, brief(self.where()), **options)
            self._guards[node, aspect] = guard
        return self._guards[node, aspect]

    def is_guarded(self, node: fx.Node, aspect: str) -> bool:
        return (node, aspect) in self._guards

    def count_as_guarded(self, node: fx.Node, aspect: str) -> None:
        self._guards[node, aspect] = node

    def retract(self, guard: fx.Node) -> None:
        del self._guards[guard.args[0], guard.args[1]]
        self.graph.erase_node(guard)

    # The user's place.

    def frames(self) -> Iterator[FrameType]:
        """The frames of the model's code, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._entry:
            if is_model_code(frame) and not self.tracer.owns(frame):
                yield frame
            frame = frame.f_back

    def where(self) -> str:
        for frame in self.frames():
            return line_of(frame)
        return self.tracer.retraced_line() or self.capture.first_line()

    def refusal(self, what: str, fix: str = KEEP_WHOLE) -> TraceError:
        return self.remember(refusal(what, self.where(), fix))

    def remember(self, error: TraceError) -> TraceError:
        self._refused = self._refused or error
        return error

    def note_failure(self, error: Exception) -> None:
        what = f"The model catches a {type(error).__name__} here, and no guard can test for that."
        self._failure = self._failure or refusal(what, self.where())
