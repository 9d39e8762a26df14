"""A run in which real tensors flow."""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn

from fxkit._compat.tracing import without_torch_function
from fxkit._graph import runtime
from fxkit._objects.thread import this_thread, thread_state
from fxkit._tracers.example.arithmetic import Arithmetic
from fxkit._tracers.example.calls import Calls
from fxkit._tracers.example.facts import CARRIED, DATA, STATE, Facts, FactsByNode, notes_on
from fxkit._tracers.example.inputs import Example, Inputs
from fxkit._tracers.example.lines import Lines
from fxkit._tracers.example.numbers import TRACED, plain
from fxkit._tracers.example.objects import Objects
from fxkit._tracers.example.reading import Reading
from fxkit._tracers.example.tensors import Tensors
from fxkit._tracers.recording.current import KEEP_WHOLE
from fxkit._tracers.recording.node_meta import leaves_of
from fxkit._tracers.recording.signature import Signature
from fxkit._tracers.recording.torch_calls import split_call
from fxkit._tracers.runs.attributes import Mode
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.run import Run


class ExampleRun(Run):
    has_values = True
    advice = f"Check that the model runs on this example. If it does: {KEEP_WHOLE}"

    def __init__(
        self,
        capture: Capture,
        signature: Signature,
        codegen: fx.graph.CodeGen,
        example: Example,
        max_nodes: int,
        mode: Mode,
    ) -> None:
        super().__init__(capture, mode)
        self._signature, self._example = signature, example
        self.graph.set_codegen(copy.copy(codegen))
        self.facts = FactsByNode()
        self.inputs, self.tensors, self.objects = Inputs(self), Tensors(self), Objects(self)
        self.arithmetic, self.reading = Arithmetic(self), Reading(self)
        #: The target of the call that is about to be recorded without being looked into.
        self._whole: tuple[Any, Callable[..., Any] | None] = None, None
        self._branches_on_state = False
        self.calls, self._lines = Calls(self), Lines(self, max_nodes)

    def call_model(self) -> None:
        if isinstance(self.previous, ExampleRun):
            self.calls.generators |= self.previous.calls.generators
        with self._lines.below(sys._getframe()):
            with self.paused():
                args, kwargs = self.inputs.add(self._signature, self._example)
            self.inputs.see_call(self.capture.function, args, kwargs)
            result = self.call_root(args, kwargs)
            with self.paused():
                self.inputs.guard_changed()
            self.add_output(result)
        self.reading.forget()

    def open_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.inputs.see_call(module.forward, args, kwargs)
        with self._lines.below(sys._getframe()):
            return super().open_module(module, *args, **kwargs)

    def frames(self) -> Iterator[FrameType]:
        return self._lines.frames() if self._lines.is_inside else super().frames()

    def see_node(self, node: fx.Node) -> None:
        super().see_node(node)
        self._lines.see_node(node)

    # Calls.

    def call_torch(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        kind, target, name, call_args = split_call(func, args, caller)
        if name in self.reading.handlers and args and isinstance(args[0], Tensor):
            return self.reading.read(name, caller, func, args, kwargs)
        if name.startswith("_record_function") or name in ("device", "_parse_to", "__dir__"):
            return func(*plain(args), **plain(kwargs))
        call_args, kwargs = self.reading.with_passed_values(caller, call_args, kwargs)
        try:
            return self.result_of(self.tracer.create_proxy(kind, target, call_args, kwargs))
        except (RuntimeError, IndexError) as error:
            self.note_failure(error)
            raise

    def call(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        with self.paused():
            return self.result_of(self.tracer.create_proxy(kind, target, args, kwargs))

    def call_whole(
        self,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        compute: Callable[..., Any] | None = None,
    ) -> Any:
        self._whole = target, compute
        try:
            return self.call(kind, target, tuple(args), kwargs)
        finally:
            self._whole = None, None

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = self.reading.call_builtin(function, args, kwargs)
        return super().call_builtin(function, args, kwargs) if result is NotImplemented else result

    def apply_function(self, kind: Any, forward: Any, context: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch is inside ``apply`` already, and wants the result of ``forward``."""

        def compute(_: Any, *args: Any, **kwargs: Any) -> Any:
            return forward(*[context] * (context is not None), *args, **kwargs)

        return self.call_whole(
            "call_function", runtime.apply_function, (kind, *args), kwargs, compute
        )

    def set_up_context(self, original: Callable[..., None], args: Any) -> None:
        with self.paused():
            original(*plain(args))

    def result_of(self, value: Any) -> Any:
        if isinstance(value, fx.Proxy):
            return vars(value)["value"]
        if type(value) in (tuple, list) and any(isinstance(one, fx.Proxy) for one in value):
            return type(value)(map(self.result_of, value))
        return value

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *naming: Any
    ) -> fx.Proxy:
        """Make the call as well, so that an override of the tracer changes both alike."""
        if this_thread.tracer is not None:
            with self.paused():
                return self.create_proxy(kind, target, args, kwargs, *naming)
        whole, compute = self._whole
        self._whole = None, None
        if kind == "call_module" or whole is target:
            node, value = self.calls.unseen_call(kind, target, args, kwargs, naming, compute)
        elif kind in ("call_function", "call_method"):
            node, value = self.calls.torch_call(kind, target, args, kwargs, naming)
        else:
            nodes = self.arguments.of_call(args, kwargs)
            node, value = self.tracer.create_node(kind, target, *nodes, *naming), None
            if kind == "get_attr":
                value = operator.attrgetter(target)(self.tracer.root)
        proxy = self.tracer.proxy(node)
        vars(proxy)["value"] = value
        return proxy

    def add_with_value(self, value: Any, kind: str, target: Any, *rest: Any) -> fx.Node:
        """Add a node that has its ``meta`` by the time that ``tags_for`` sees it."""
        self.tracer.coming_value = target, notes_on(value)
        node = self.tracer.create_node(kind, target, *rest)
        self.tracer.coming_value = None
        return node

    def see_unrecorded(self, result: Any) -> Any:
        for one in result if type(result) in (tuple, list) else (result,):
            if isinstance(one, Tensor):
                self.tensors.hidden[one] = True
        return result

    def see_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self.paused(), without_torch_function():
            tensors = [one for one in leaves_of((args, kwargs)) if isinstance(one, Tensor)]
            name = operator.__name__.partition(".")[0]
            if name == "lift_fresh" or all(self.tensors.is_unused_constant(one) for one in tensors):
                result = operator(*args, **kwargs)
                for one in leaves_of(result):
                    if isinstance(one, Tensor):
                        self.tensors.constants[one] = True
                return result
            if name in ("detach", "alias"):  # `Variable(x)` and `torch.Tensor(x)`.
                self.tensors.stays_attached = name == "alias"
                return operator(*args, **kwargs)
            raise self.refusal(f"The model runs {operator} from C++, where no tracer can follow.")

    # Values.

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.tensors.nodes.get(value) or self.tensors.node_of(value)
        return value.node if isinstance(value, fx.Proxy) else self.arithmetic.node_of(value)

    def is_traced(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            runs: list[Any] = [self, self.previous]
            return any(run and run.tensors.nodes.get(value) for run in runs)
        return type(value) in TRACED or isinstance(value, fx.Proxy)

    def is_data(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            node = self.tensors.nodes.get(value)
            return bool(
                self.facts[node].depends_on & DATA if node else self.tensors.hidden.get(value)
            )
        return type(value) in TRACED and value.run is self and self.arithmetic.is_data(value)

    def number_by_mode(self, module: nn.Module, training: float, evaluating: float) -> Any:
        if not self.state.has_live_flag(module):
            return super().number_by_mode(module, training, evaluating)
        if repr(training) == repr(evaluating):
            return training
        with self.paused():
            value = super().number_by_mode(module, training, evaluating)
            flag = self.attribute(self.capture.flags.target(module), is_shared=False)
            node = self.helper(runtime.choose, flag, training, evaluating)
        self.note_value(node, value)
        self.facts[node] = Facts(STATE)
        self.state.choices.append((module, node, self.where()))
        return self.arithmetic.number(value, node)

    def live_value(self, value: Any, node: fx.Node) -> Any:
        self.note_value(node, value)
        self.facts[node] = Facts(DATA)
        return self.objects.bind(value, node)

    def note_value(self, node: fx.Node, value: Any) -> None:
        node.meta.update(notes_on(plain(value)))

    def plain(self, value: Any) -> Any:
        return plain(value)

    def plain_key(self, key: Any) -> Any:
        with self.resumed():
            if type(key) is tuple:
                return tuple(map(self.plain_key, key))
            return key.fixed() if type(key) in TRACED else key

    def pin(self, tensor: Tensor) -> None:
        self.tensors.nodes[tensor] = self.node_of(tensor)

    def equivalents(self, settled: set[Any]) -> dict[fx.Node, fx.Node | None]:
        return self.tensors.equivalents(settled)

    def rank_of(self, node: fx.Node) -> int:
        if "tensor_meta" in node.meta:
            return len(node.meta["tensor_meta"].shape)
        return self.arithmetic.lengths[node]

    def passed_attribute(self, tensor: Any, name: str) -> Any:
        with self.paused():
            return self.attribute_of(self.node_of(tensor), name, getattr(tensor, name))

    def attribute_of(self, tensor: Any, name: Any, value: Any) -> fx.Proxy:
        if (key := (tensor, name)) not in self.arithmetic.computed:
            with self.tracer.noting(getattr, **notes_on(value)):
                self.arithmetic.computed[key] = node = self.helper(getattr, tensor, name)
            self.facts[node] = Facts(STATE)
        proxy = self.tracer.proxy(self.arithmetic.computed[key])
        vars(proxy)["value"] = value
        return proxy

    def forget_helpers(self) -> None:
        super().forget_helpers()
        self.arithmetic.computed.clear()

    def guard(
        self, node: fx.Node, aspect: str, expected: Any, *, once: bool = True, **options: Any
    ) -> fx.Node:
        guard = super().guard(node, aspect, expected, once=once, **options)
        if self.facts[node].depends_on & CARRIED and aspect in ("bool", "value"):
            self.effects.append(guard)
        if self.facts[node].depends_on == STATE and aspect in ("bool", "value"):
            self._branches_on_state = True
        return guard

    def may_part_next_time(self) -> bool:
        return self._branches_on_state and (
            self.calls.has_written_outside or bool(self.state.stores)
        )

    def take_assert(self, node: fx.Node, frame: FrameType, outcome: bool) -> bool | None:
        with self.resumed():
            taken = self.tracer.take_assert(node, frame, outcome)
        if taken is not None:
            self.count_as_guarded(node, "bool")
        return taken

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Record again, from inside a pause."""
        with thread_state(tracer=self.tracer), self.function_mode:
            yield
