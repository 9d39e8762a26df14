"""One call of the model, which records one graph.

A ``Run`` is the listener that the modes and the patches report to. It passes each event on to the
helper whose job it is. ``SymbolicRun`` and ``ExampleRun`` add what depends on the values that flow.
"""

from __future__ import annotations

import abc
import functools
import sys
import traceback
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.targets import box_of
from fxkit._compat.monitoring import CallMonitor
from fxkit._compat.patching import UNKNOWN
from fxkit._errors import FxkitError, TraceError, user_line
from fxkit._recording import functions
from fxkit._recording.arguments import Arguments, Values
from fxkit._recording.call_stack import CallStack, Scope, scope_of
from fxkit._recording.listener import Obstacles, StartAgain, active
from fxkit._recording.observers import Observers
from fxkit._recording.recorder import HELPER, GraphRecorder
from fxkit._recording.text import Text
from fxkit._state.thread import thread_state
from fxkit._tracers import attributes
from fxkit._tracers.attributes import Assignments, Attribute
from fxkit._tracers.capture import Capture, Mode
from fxkit._tracers.hooks import Hooks
from fxkit._tracers.leaf_state import LeafStateCheck
from fxkit._tracers.retracing import Retracer

_SAME_MODE = "Trace the model in the mode that it has now."
_CALL_BY_NAME = "Call it by its own name, or keep that code as one node with wrap= or leaves=."


class Run(abc.ABC):
    """What symbolic runs and runs on an example have in common."""

    #: What to try when the model raises an error of its own.
    advice: str

    def __init__(self, capture: Capture, mode: Mode, previous: Run | None) -> None:
        """``previous`` is the run just before, if the model is still as that one left it."""
        self.capture, self.mode, self.previous = capture, mode, previous
        monitor = CallMonitor(self._on_start, self._on_direct_call, functions.CRITICAL)
        observers = Observers(capture.tracer, self, monitor)
        stack = CallStack(capture.tracer.overrides)
        leaf_for = functools.partial(
            capture.search.leaf_for, capture.candidates, is_other_mode=mode != capture.given_mode
        )
        obstacles = Obstacles(leaf_for, are_kept=capture.search.is_on)
        recorder = GraphRecorder(
            capture.tracer, capture.names, observers, stack, obstacles, capture.first_line
        )
        self.recorder, self.graph = recorder, recorder.graph
        self.text = Text(recorder, capture.lessons.unprinted_text)
        self.values = self.make_values()
        self.arguments = Arguments(recorder, self.values, capture.dry_run.python)
        self.assignments = Assignments(capture, recorder, self.arguments)
        self.leaf_state: LeafStateCheck = LeafStateCheck(
            capture, recorder, self.assignments, previous.leaf_state if previous else None
        )
        self.retracer = Retracer(capture, self, self.arguments)
        self._hooks = Hooks(capture, self, self.arguments, self.leaf_state)
        self._leaf_attributes = attributes.LeafAttributes(capture, self, self.arguments)
        #: The training flags as this run sees them. A second call goes on with those of the first.
        self.flags: dict[nn.Module, bool | None] = (
            previous.flags if previous and previous.mode == mode else capture.flags.seen_in(mode)
        )
        #: What the model's `train` changes for a leaf, the graph's `train` changes too.
        self.is_checking_leaf_state = mode.train is None or not capture.flags.train_does_more
        #: Set by a callback that has learnt a lesson, and may not raise ``StartAgain`` itself.
        self.must_start_again = False
        #: Which values the model gets as a ``TracedObject``.
        self.following = capture.search.following
        self._mode_guards: set[Any] = set()
        #: The latest exception that has left a module, and the calls in which it was raised.
        self._raised: tuple[Exception, list[Scope]] | None = None

    # What each kind of run does in its own way.

    @abc.abstractmethod
    def make_values(self) -> Values:
        """The helper that knows this run's values."""

    @abc.abstractmethod
    def call_model(self) -> None:
        """Add the placeholders, call ``call_root``, and end with ``add_output``."""

    @abc.abstractmethod
    def create_proxy(self, op: str, target: Any, args: Any, kwargs: Any, *naming: Any) -> fx.Proxy:
        """The tracer's ``create_proxy``, after the user's overrides."""

    @abc.abstractmethod
    def call_opaque(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        """Record a call that is not looked into, and return its result."""

    @abc.abstractmethod
    def apply_function(
        self, function: Any, forward: Callable[..., Any], context: Any, args: Any, kwargs: Any
    ) -> Any:
        """Record the call of an ``autograd.Function``, and return the result of its ``forward``."""

    @abc.abstractmethod
    def record_function(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """Record a call that has reached ``__torch_function__``, and return its result."""

    @abc.abstractmethod
    def on_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run or refuse an operator that no Python function accounts for."""

    @abc.abstractmethod
    def is_same(self, left: Any, right: Any) -> bool:
        """Stands for ``left is right``, also inside a leaf. In traced code it may add a guard."""

    def on_function_start(self, frame: FrameType) -> None:  # noqa: B027
        """One of the model's functions starts. The run is not paused."""

    def on_failure(self) -> None:  # noqa: B027
        """The model has raised. Start again if the run's own stand-ins may be the cause."""

    def on_unrecorded_function(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Make a call that is not the traced code's."""
        return func(*args, **kwargs)

    def on_read_member(self, name: str, value: Any) -> Any:
        """What traced code gets for a parameter, a buffer or a child."""
        return value

    def result_of(self, value: Any) -> Any:
        """What traced code gets for a value that the tracer's ``create_proxy`` has returned."""
        return value

    # What `second_run` asks afterwards.

    def effects(self) -> list[fx.Node]:
        """The nodes that matter beside the output, in order."""
        return self.recorder.effects

    def equivalents(self, caches: Collection[Attribute]) -> dict[fx.Node, fx.Node | None]:
        """Nodes that have the value of an earlier one, of this run or the previous, or of none."""
        return {}

    def cached_from(self, caches: Collection[Attribute]) -> set[str]:
        """The names of the weights and leaves whose values the previous run has put in a cache."""
        return set()

    def unexplained_line(self) -> tuple[str, list[Scope]] | None:
        """The line that uses something which only a second run can show to be constant."""
        return None

    def may_part_next_time(self) -> bool:
        """Whether it branched on a buffer and wrote to one, as with a first-call flag."""
        return False

    # Running.

    def execute(self) -> None:
        """Record the graph. The model is left as the call leaves it."""
        try:
            self._call_and_observe()
        except FxkitError:
            self._start_again_if_needed(check_text=False)
            raise
        except Exception as error:
            self._start_again_if_needed(check_text=True)
            if self.recorder.refused:
                raise self.recorder.refused from error
            self.on_failure()
            raise self._refusal_for(error) from error
        finally:
            self._raised = None
        self._start_again_if_needed(check_text=True)
        if self.recorder.refused:  # The model went on after it.
            raise self.recorder.refused
        if self.recorder.failure:
            raise self.recorder.failure()

    def _refusal_for(self, error: Exception) -> TraceError:
        what = f"The model raised {type(error).__name__} while it was traced: {error}"
        parts = what, user_line(error), self.advice
        if str(error).startswith("Creating a new Tensor subclass"):
            parts = (
                "The model calls a subclass of Tensor on a tensor, which no dispatch mode allows.",
                user_line(error),
                "Write x.as_subclass(Subclass) in place of Subclass(x).",
            )
        return self.recorder.obstacles.refusal(*parts, self._scopes_of(error))

    def _scopes_of(self, error: Exception, module: nn.Module | None = None) -> list[Scope]:
        """The calls in which an exception was raised that has just left ``module``, or the model.

        There are none if a leaf has raised it, since a larger leaf would raise it too.
        """
        if self._raised is None or self._raised[0] is not error:
            stack = self.recorder.stack
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
            scopes = [scope_of(frame) for frame in frames if stack.is_model_frame(frame)]
            scopes += [] if module is None else [module, *stack.scopes()]
            self._raised = error, [] if error is self.recorder.raised_in_leaf else scopes
        return self._raised[1]

    def _call_and_observe(self) -> None:
        capture, mode, outer = self.capture, self.mode, (active.listener, active.flags)
        try:
            active.listener, active.flags = self, self.flags
            with capture.tracer.recording(self), torch.set_grad_enabled(mode.grad):
                is_second_call = self.previous is not None and self.previous.mode == mode
                if capture.flags.with_own_train and mode.train is not None and not is_second_call:
                    capture.flags.call_train(mode.train)  # The graph depends on all that it does.
                with (
                    thread_state(printed=self.text),
                    self.recorder.stack.inside(None, sys._getframe()),
                ):
                    self.recorder.observers.observe(self.call_model)
                if torch.is_grad_enabled() != mode.grad:
                    what = "The model returns with another grad mode than it was called in."
                    raise self.recorder.refuse(what)
        finally:
            active.listener, active.flags = outer

    def _start_again_if_needed(self, *, check_text: bool) -> None:
        """Whatever came of a run is void if it lacked stand-ins, or if marked text went astray."""
        has_missed = self.capture.functions.catch_up()
        if has_missed or self.must_start_again or (check_text and self.text.note_lost_marks()):
            raise StartAgain from None

    def call_root(self, args: Any, kwargs: Any) -> Any:
        """Call the model, or the function that is traced."""
        capture = self.capture
        if capture.is_module_call:
            return capture.model(*args, **kwargs)
        capture.opened.add(capture.model)
        return capture.function(*args, **kwargs)

    def add_output(self, result: Any, annotation: Any = None) -> None:
        """Replay what is still to be replayed, and end the graph."""
        tracer = self.capture.tracer
        with self.recorder.paused():
            self.assignments.store_filled_containers()
            self.assignments.store_reset_objects()
            self.leaf_state.check_that_additions_stay()
            self.arguments.write_back_all()
            with self.arguments.by_reference():
                value = tracer.create_arg(result)
            tracer.create_node("output", "output", (value,), {}, type_expr=annotation)

    # Calls of modules.

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Stands for ``nn.Module.__call__``. The tracer picks a node or tracing through."""
        capture, forward = self.capture, functools.partial(self._trace_through, module)
        if module is capture.model:
            return forward(*args, **kwargs)
        with capture.tracer.entering(module):
            with self.recorder.paused():
                is_foreign = module not in capture.names.modules  # It may have been made just now.
                is_altered = self.is_leaf(module) and self.leaf_state.member_changes(module)
                must_stay = (is_foreign or is_altered) and capture.tracer.keeps_whole(module)
                if is_foreign and must_stay:
                    self.arguments.check_constant(module)
            if (is_foreign or is_altered) and not must_stay:
                return forward(*args, **kwargs)
            if is_altered:
                with self.leaf_state.with_listening_hooks(module):
                    return self.result_of(capture.tracer.call_module(module, forward, args, kwargs))
            try:
                return self.result_of(capture.tracer.call_module(module, forward, args, kwargs))
            except Exception as error:
                scopes = self._scopes_of(error, module)
                if is_foreign or not capture.search.is_on or self.is_leaf(module):
                    raise
                return self._go_on_after(error, scopes, module, args, kwargs)

    def _go_on_after(
        self, error: Exception, scopes: list[Scope], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """Call a module as a leaf after it has failed, so that this run finds the other leaves too.

        The run's graph is not used, so it does no harm that a part of the module runs twice.
        """
        recorder, obstacles = self.recorder, self.recorder.obstacles
        with recorder.paused():
            is_refusal = isinstance(error, FxkitError) and bool(obstacles.found)
            if not (is_refusal or obstacles.leaf_for(scopes)):
                raise error
            if not is_refusal:
                self.on_failure()
            found, disturbed = len(obstacles.found), recorder.stack.scopes()
        try:
            result = self.call_opaque(
                "call_module", self.capture.names.modules[module], args, kwargs
            )
        except Exception:
            raise error from None  # It is the model's own, which may catch it.
        finally:
            del obstacles.found[found:]
        with recorder.paused():
            if not is_refusal:
                self._refusal_for(error)
            obstacles.disturbed += disturbed
        return result

    def _trace_through(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in self.capture.opened:
            with self.recorder.paused():
                self.capture.opened.add(module)
                self.capture.functions.prepare(module.forward)
        forward: Callable[..., Any] = module.forward
        if isinstance(module, fx.GraphModule) and not box_of(module):
            forward = functools.partial(self.retracer.call, module)
        with self.recorder.stack.inside(module, sys._getframe()):
            return self._hooks.call(module, forward, args, kwargs)

    def is_leaf(self, module: nn.Module) -> bool:
        """Whether it is one of the model's leaves, or lies in one."""
        with self.recorder.paused():
            return module in self.capture.names.modules and self.capture.is_in_leaf(module)

    # Calls of functions.

    def on_torch_function(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """A call has reached ``__torch_function__``. The observers are paused."""
        if getattr(func, "__name__", "") == "_set_grad_enabled":
            self.recorder.contexts.enter(("grad", *args), None)
            return func(*args)
        return self.record_function(func, args, kwargs, caller)

    def call_wrapped(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A function of ``torch.fx.wrap`` is a node if it is given a traced value."""
        with self.recorder.paused():
            given = self.arguments.contents((args, kwargs))
            needs_node = any(self.values.is_traced(v) or isinstance(v, nn.Parameter) for v in given)
        if not needs_node:
            return function(*args, **kwargs)
        record = functools.partial(self.call_opaque, "call_function", function, args, kwargs)
        return self.recorder.with_meta(function, {"is_wrapped": True}, record)

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Stands for a call of one of the functions in ``functions``."""
        recorder = self.recorder
        if function is print:
            return self.text.print(*args, **kwargs)
        if function is next and args and args[0] in self.capture.dry_run:
            raise recorder.refuse("The model advances an iterator that outlives the call.")
        if function is torch.is_grad_enabled:
            return self.capture.asked.ask_grad(recorder)
        answer = function(*args, **kwargs)
        if function in functions.MODE_QUESTIONS:
            self._guard_mode(function, args, kwargs, answer)
        return answer

    def excuse_condition(self) -> None:
        """The model checks the latest condition with ``torch._assert``, so that needs no leaf."""
        if found := self.recorder.obstacles.found:
            later = (node for node in reversed(self.graph.nodes) if HELPER not in node.meta)
            if (
                (guard := found[-1].guard) is next(later, None)
                and guard
                and guard.args[1] == "bool"
            ):
                self.recorder.obstacles.drop(guard)

    def _guard_mode(self, question: Any, args: Any, kwargs: Any, answer: Any) -> None:
        contexts = self.recorder.contexts
        if question is torch.is_autocast_enabled and contexts.fixes("autocast"):
            return
        args = self.values.fixed_key(tuple(args))
        key = question, args, contexts.current
        if key not in self._mode_guards or self.recorder.obstacles.found:
            self._mode_guards.add(key)
            node = self.recorder.helper(question, *args, **kwargs)
            aspect = "bool" if type(answer) is bool else "value"
            self.recorder.guard(node, aspect, answer, fix=_SAME_MODE)

    def _on_start(self, frame: FrameType) -> None:
        if not self.recorder.stack.is_model_frame(frame):
            return
        if not self.capture.functions.has_started(frame.f_code):
            with self.recorder.paused():
                for function in self.capture.functions.on_start(frame):
                    self._on_direct_call(function, UNKNOWN)
        self.on_function_start(frame)

    def _on_direct_call(self, function: Any, first: Any) -> None:
        """The model has called a function without its stand-in, as through a table."""
        if function is torch.is_grad_enabled:
            self.capture.asked.ask_grad(self.recorder)
            return
        if function in functions.MODE_QUESTIONS:
            with self.recorder.paused():
                for args in _arguments_of_question(function, first):
                    self._guard_mode(function, args, {}, function(*args))
            return
        if function is next and first not in self.capture.dry_run:
            return
        if function in functions.TYPE_QUESTIONS and not self.hides_its_type(function, first):
            return
        if not self.recorder.stack.is_in_override():
            what = f"The model calls {function.__name__}() in a way that the tracer cannot follow."
            self.recorder.refuse(what, _CALL_BY_NAME)  # The run raises it at its end.

    @abc.abstractmethod
    def hides_its_type(self, question: Any, value: Any) -> bool:
        """Whether ``type``, ``isinstance`` or their like would not answer as in eager mode."""

    # Attributes.

    def on_assign(self, module: nn.Module, name: str, value: Any) -> None:
        """Traced code is about to set an attribute of a module."""
        with self.recorder.paused():
            self.assignments.assign(module, name, value)

    def on_assign_in_leaf(self, module: nn.Module, name: str) -> None:
        """A leaf or a box is about to."""
        if self.is_leaf(module):
            attributes.watch(self.capture, type(module), name)

    def on_read_training(self, module: nn.Module) -> None:
        """Traced code reads a flag. One that it has set itself says nothing about the caller."""
        if (
            module in self.capture.names.modules
            and (module, "training") not in self.assignments.stores
        ):
            self.capture.asked.ask_training(self.recorder, module)

    def on_read_attribute(self, owner: Any, name: str, value: Any) -> Any:
        """What traced code gets for an attribute of an object whose class is watched."""
        if name not in self.capture.leaf_attributes.get(type(owner), ()):
            return value
        with self.recorder.paused():
            return self._leaf_attributes.read(owner, name, value)


#: Makes the run for one example, from the mode and the previous run.
MakeRun = Callable[[Mode, Run | None], Run]


def _arguments_of_question(question: Any, first: Any) -> list[tuple[str, ...]]:
    """All that a question about a mode may have been asked with, if Python has not told us."""
    if question is torch.is_inference_mode_enabled:
        return [()]
    if type(first) is str:
        return [(first,)]
    accelerator = torch.accelerator.current_accelerator()
    devices = {"cpu", "cuda", accelerator.type if accelerator else "cpu"}
    return [(device,) for device in sorted(devices)]
