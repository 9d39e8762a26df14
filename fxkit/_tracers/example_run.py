"""A run in which real tensors flow.

``y = x.sin()`` reaches ``record_function``, which asks the tracer for a proxy, so that the user's
overrides see the call. That ends in ``create_proxy``, which computes the real result and adds the
node. The proxy only carries the result back: the model gets the tensor.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._compat.autograd import call_forward
from fxkit._compat.patching import UNKNOWN
from fxkit._compat.rewriting import has_unreported_tests
from fxkit._compat.watching import without_torch_function
from fxkit._graph import runtime
from fxkit._recording.call_stack import Scope
from fxkit._recording.facts import DATA, EARLIER_DATA, STATE, Facts
from fxkit._recording.functions import TYPE_QUESTIONS
from fxkit._recording.listener import KEEP_WHOLE, StartAgain
from fxkit._recording.numbers import TRACED, plain
from fxkit._recording.objects import TracedObject, read, value_of
from fxkit._recording.observers import split_call
from fxkit._recording.placeholders import Placeholders
from fxkit._recording.recorder import leaves_of
from fxkit._state.structure import is_structure
from fxkit._tracers.attributes import Attribute
from fxkit._tracers.auto_leaves import Following
from fxkit._tracers.calls import Calls, NodeCall
from fxkit._tracers.capture import Capture, Mode
from fxkit._tracers.inputs import Example, Inputs
from fxkit._tracers.reading import Read, Reading, TensorOptions, call_builtin
from fxkit._tracers.results import Results
from fxkit._tracers.run import Run
from fxkit._tracers.values import ExampleValues

#: These reach ``__torch_function__``, but compute nothing that a graph needs.
_NOT_RECORDED = ("device", "_parse_to", "__dir__")
#: An ``is`` between two of these is by far the commonest, and needs no guard.
_PLAIN = frozenset({type(None), bool, int, float, str, tuple, list, dict, type})


class ExampleCall(NamedTuple):
    """How the model is called."""

    signature: Placeholders
    codegen: fx.graph.CodeGen
    example: Example
    max_nodes: int


class ExampleRun(Run):
    """Wires up the helpers of this package."""

    advice = f"Check that the model runs on this example. If it does: {KEEP_WHOLE}"
    values: ExampleValues

    def __init__(
        self, capture: Capture, call: ExampleCall, mode: Mode, previous: Run | None
    ) -> None:
        super().__init__(capture, mode, previous)
        recorder, values, arguments = self.recorder, self.values, self.arguments
        self._call = call
        self.graph.set_codegen(copy.copy(call.codegen))
        recorder.on_node = self._on_node
        self._results = Results(capture, recorder, values, arguments.tracked)
        self._inputs = Inputs(capture, recorder, values, arguments, self._results)
        self._options = TensorOptions(recorder, values)
        self._reading = Reading(recorder, self.text, values, self._options, capture.asked)
        leaf_state = self.leaf_state if self.is_checking_leaf_state else None
        self._calls: Calls = Calls(
            capture, recorder, values, arguments, self._results, self.assignments, leaf_state
        )
        if isinstance(previous, ExampleRun):
            self._calls.generators |= previous._calls.generators
        #: The target of the call that is on its way to ``create_proxy`` and is not to be looked
        #: into, and what computes it if not the target itself.
        self._opaque: tuple[Any, Callable[..., Any] | None] = None, None
        #: Whether code has run that can tell a ``TracedObject`` from its value unseen.
        self._has_missed_a_test = False

    def make_values(self) -> ExampleValues:
        previous = self.previous
        if not isinstance(previous, ExampleRun):
            return ExampleValues(self.capture, self.recorder, self.text, None, ())
        stored = previous.assignments.stores
        return ExampleValues(self.capture, self.recorder, self.text, previous.values, stored)

    def call_model(self) -> None:
        self._options.are_followed = self.following is Following.ALL
        with self.recorder.paused():
            follows = self.following >= Following.PASSED_VALUES
            args, kwargs = self._inputs.add(self._call.signature, self._call.example, follows)
        result = self.call_root(args, kwargs)
        with self.recorder.paused():
            self._inputs.guard_changed()
        self.add_output(result)
        with self.recorder.paused():
            self._inputs.passed.finish()

    def execute(self) -> None:
        try:
            super().execute()
        finally:
            self._options.forget()
            self.values.release_objects()
        if self._has_missed_a_test and self.following and not self.recorder.obstacles.found:
            self.capture.search.follow_less()

    def on_failure(self) -> None:
        if self._inputs.passed.give_up_those_read():
            raise StartAgain from None
        self.capture.search.may_follow_less = self.values.has_stand_ins

    def _on_node(self, node: fx.Node) -> None:
        if "stack_trace" not in node.meta and (trace := self.recorder.stack.stack_trace()):
            node.meta["stack_trace"] = trace
        if len(node.graph.nodes) > (most := self._call.max_nodes):
            what = f"The graph has passed {most} nodes, since tracing unrolls the loop around this."
            raise self.recorder.refuse(what, f"{KEEP_WHOLE} Or raise max_nodes=.")

    def on_function_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if bytecode.may_compare_objects(code):
            with self.recorder.paused():
                self.must_start_again |= self._inputs.guard_comparisons(frame)
        if has_unreported_tests(code) or bytecode.has_patterns(code):
            self._has_missed_a_test = True
            with self.recorder.paused():
                for value in self.arguments.contents(list(frame.f_locals.values())):
                    self._look_at(value)

    # What kind of value something is.

    def is_same(self, left: Any, right: Any) -> bool:
        if type(left) in _PLAIN and type(right) in _PLAIN:
            return left is right
        first, second = value_of(left), value_of(right)
        if left is right or not self.recorder.observers.is_recording():
            return first is second
        with self.recorder.paused():
            if issubclass(type(left), Tensor) and issubclass(type(right), Tensor):
                return self._are_the_same_tensor(left, right)
            for value, other in (left, second), (right, first):
                self._look_at(value)
                if type(value) is TracedObject and type(value_of(value)) is type(other):
                    read(value)
        return first is second

    def _are_the_same_tensor(self, first: Tensor, second: Tensor) -> bool:
        tensors = self.values.tensors
        answer = tensors.are_the_same(first, second)
        if first in tensors.nodes and second in tensors.nodes:
            same = self.recorder.helper(operator.is_, tensors.nodes[first], tensors.nodes[second])
            self.recorder.guard(same, "bool", answer, stays=not answer)
        return answer

    def _look_at(self, value: Any) -> None:
        """Python learns whether a value is a tensor, ``None`` or something else."""
        if type(value) is TracedObject:
            if value_of(value) is None:
                read(value)
        elif type(value) in TRACED:
            self.values.arithmetic.rule_out_tensor(value)
        elif issubclass(type(value), Tensor) and (node := self.values.tensors.nodes.get(value)):
            self._inputs.passed.look_at(node)
            self._calls.leaf_results.look_at(node)

    # Calls that become nodes.

    def record_function(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        op, target, name, node_args = split_call(func, args, caller)
        if name in self._reading.handlers and args and isinstance(args[0], Tensor):
            return self._reading.read(Read(name, func, args, kwargs, caller))
        is_recorded = name not in _NOT_RECORDED and not name.startswith("_record_function")
        for value in (*args, *kwargs.values()) if self.values.sources else ():
            if not is_recorded or is_structure(value_of(value)):  # The call needs the parts' nodes.
                read(value)
        if not is_recorded:
            return func(*plain(args), **plain(kwargs))
        node_args, kwargs = self._options.with_nodes(caller, node_args, kwargs)
        try:
            return self.result_of(self.capture.tracer.create_proxy(op, target, node_args, kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            self.recorder.note_failure(error)
            raise

    def call_opaque(
        self,
        op: str,
        target: Any,
        args: Any,
        kwargs: Any,
        compute: Callable[..., Any] | None = None,
    ) -> Any:
        self._opaque = target, compute
        try:
            with self.recorder.paused():
                return self.result_of(
                    self.capture.tracer.create_proxy(op, target, tuple(args), kwargs)
                )
        finally:
            self._opaque = None, None

    def apply_function(
        self, function: Any, forward: Callable[..., Any], context: Any, args: Any, kwargs: Any
    ) -> Any:
        def compute(_: Any, *args: Any, **kwargs: Any) -> Any:
            return call_forward(forward, context, args, kwargs)

        node_args = function, *args
        return self.call_opaque("call_function", runtime.apply_function, node_args, kwargs, compute)

    def create_proxy(self, op: str, target: Any, args: Any, kwargs: Any, *naming: Any) -> fx.Proxy:
        """Make the call as well, so that an override of the tracer changes both alike."""
        tracer, call = self.capture.tracer, NodeCall(op, target, args, kwargs, naming)
        (opaque_target, compute), self._opaque = self._opaque, (None, None)
        with self.recorder.paused():
            if op == "call_module" or opaque_target is target:
                node, value = self._calls.opaque_call(call, compute, bool(self.following))
            elif op in ("call_function", "call_method"):
                node, value = self._calls.torch_call(call)
            else:
                node = tracer.create_node(
                    op, target, *self.arguments.of_call(args, kwargs), *naming
                )
                value = operator.attrgetter(target)(tracer.root) if op == "get_attr" else None
            return self.recorder.proxy_of(node, value)

    def result_of(self, value: Any) -> Any:
        if isinstance(value, fx.Proxy):
            return vars(value)["value"]
        if type(value) in (tuple, list) and any(isinstance(item, fx.Proxy) for item in value):
            return type(value)(map(self.result_of, value))
        return value

    # Calls that do not.

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in TYPE_QUESTIONS and args:
            with self.recorder.paused():
                self._look_at(args[0])
        result = call_builtin(self.recorder, self.values, function, args, kwargs)
        return super().call_builtin(function, args, kwargs) if result is NotImplemented else result

    def hides_its_type(self, question: Any, value: Any) -> bool:
        self._has_missed_a_test |= value is UNKNOWN or type(value) is TracedObject
        self._look_at(value)
        return question is type and type(value) in TRACED

    def on_unrecorded_function(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*plain(args), **plain(kwargs))
        for value in result if type(result) in (tuple, list) else (result,):
            if isinstance(value, Tensor):
                self.values.tensors.made_in_leaves[value] = True
        return result

    def on_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        tensors, name = self.values.tensors, operator.__name__.partition(".")[0]
        given = [value for value in leaves_of((args, kwargs)) if isinstance(value, Tensor)]
        with without_torch_function():
            if name == "lift_fresh" or all(
                t in tensors.constants and t not in tensors.nodes for t in given
            ):
                result = operator(*args, **kwargs)
                for value in leaves_of(result):
                    if isinstance(value, Tensor):
                        tensors.constants[value] = True
                return result
            if name in ("detach", "alias"):  # `Variable(x)` and `torch.Tensor(x)`.
                return operator(*args, **kwargs)
        raise self.recorder.refuse(
            f"The model runs {operator} from C++, where no tracer can follow."
        )

    # Values that the graph reads anew on each call.

    def read_option(self, tensor: Any, name: str) -> Any:
        """What traced code gets for a dtype or a device that goes nowhere but into calls."""
        with self.recorder.paused():
            return self._options.proxy_for(self.values.node_of(tensor), name, getattr(tensor, name))

    def bind_live_value(self, value: Any, node: fx.Node) -> Any:
        """What traced code gets for a plain value that ``node`` reads anew on each call."""
        self.values.note_value(node, value)
        self.values.facts[node] = Facts(DATA)
        return self._results.bind(value, node)

    # For `second_run`.

    def _branches(self) -> list[tuple[fx.Node, Facts]]:
        """The guards on conditions and values, each with the facts of what it tests."""
        guards = self.graph.find_nodes(op="call_function", target=runtime.guard)
        tests = [(guard, guard.args[0]) for guard in guards if guard.args[1] in ("bool", "value")]
        return [
            (guard, self.values.facts[node]) for guard, node in tests if isinstance(node, fx.Node)
        ]

    def effects(self) -> list[fx.Node]:
        """A branch on the previous call's data counts too, since a first call has none."""
        branches = [guard for guard, facts in self._branches() if facts.depends_on & EARLIER_DATA]
        return [*self.recorder.effects, *branches]

    def equivalents(self, caches: Collection[Attribute]) -> dict[fx.Node, fx.Node | None]:
        return self.values.tensors.unchanged | self.values.leftovers.equivalents(caches)

    def cached_from(self, caches: Collection[Attribute]) -> set[str]:
        return self.values.leftovers.cached_from(caches)

    def unexplained_line(self) -> tuple[str, list[Scope]] | None:
        return self.values.tensors.unexplained_line or self._calls.first_draw

    def may_part_next_time(self) -> bool:
        has_written = self._calls.has_written_state or bool(self.assignments.stores)
        return has_written and any(facts.own == STATE for _, facts in self._branches())
