"""A run in which real tensors flow."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit import _runtime
from fxkit._box import Box
from fxkit._errors import TraceError
from fxkit._runtime.guards import describe
from fxkit._runtime.objects import LITERALS, is_structure
from fxkit._thread import thread_state
from fxkit._torch.tracing import storage_id, version, without_torch_function
from fxkit._tracers import bytecode
from fxkit._tracers.arguments import Tracked
from fxkit._tracers.capture import Capture
from fxkit._tracers.current import KEEP_WHOLE, holds_model_code, refusal
from fxkit._tracers.example.arithmetic import Arithmetic
from fxkit._tracers.example.facts import CARRIED, DATA, NO_INPUTS, STATE, Facts, notes_on
from fxkit._tracers.example.numbers import TRACED, plain
from fxkit._tracers.example.objects import Example, Objects
from fxkit._tracers.example.reading import Reading
from fxkit._tracers.example.tensors import Tensors
from fxkit._tracers.functions import is_random, split_call
from fxkit._tracers.notes import HELPER, leaves_of, writes_in_place
from fxkit._tracers.run import Run
from fxkit._tracers.signature import Signature
from fxkit._tracers.state import Mode

#: Calls whose results have as many parts as a size or a rank says.
_VARIABLE_LENGTH = (
    "split",
    "chunk",
    "unbind",
    "nonzero",
    "where",
    "gradient",
    "stride",
    "dim_order",
)
#: Calls whose rank is decided by their other arguments alone.
_RESHAPES = frozenset(
    "view reshape expand repeat permute new_zeros new_ones new_full new_empty".split()
)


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
        self._signature, self._example, self._max_nodes = signature, example, max_nodes
        self.graph.set_codegen(copy.copy(codegen))
        self.facts: dict[fx.Node, Facts] = _FactsByNode()
        self.tensors, self.objects = Tensors(self), Objects(self)
        self.arithmetic, self.reading = Arithmetic(self), Reading(self)
        #: The target of the call that is about to be recorded without being looked into.
        self._whole: tuple[Any, Callable[..., Any] | None] | None = None
        self._branches_on_state = False
        self._count = itertools.count(1)
        self._loop_frames: dict[FrameType, int] = {}
        self._outer_trace: tuple[FrameType | None, str] = None, ""

    def call_model(self) -> None:
        self._outer_trace = sys._getframe(), ""
        with self.paused():
            args, kwargs = self.objects.add_inputs(self._signature, self._example)
        try:
            self.objects.see_call(self.capture.function, args, kwargs)
            self.add_output(self.call_root(args, kwargs))
        finally:
            self.reading.forget()
            self._loop_frames, self._outer_trace = {}, (None, "")

    # Calls.

    def call_torch(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        kind, target, name, call_args = split_call(func, args, caller)
        if name in self.reading.handlers and args and isinstance(args[0], Tensor):
            return self.reading.handlers[name](name, caller, func, args, kwargs)
        if name.startswith("_record_function") or name in ("device", "_parse_to", "__dir__"):
            return func(*plain(args), **plain(kwargs))
        call_args, kwargs = self.reading.with_passed_values(caller, call_args, kwargs)
        try:
            return self.call(kind, target, call_args, kwargs)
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
            self._whole = None

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = self.reading.call_builtin(function, args, kwargs)
        return super().call_builtin(function, args, kwargs) if result is NotImplemented else result

    def apply_function(self, kind: Any, forward: Any, context: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch is inside ``apply`` already, and wants the result of ``forward``."""

        def compute(_: Any, *args: Any, **kwargs: Any) -> Any:
            return forward(*[context] * (context is not None), *args, **kwargs)

        return self.call_whole(
            "call_function", _runtime.apply_function, (kind, *args), kwargs, compute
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
        with self.paused():
            whole, self._whole = self._whole, None
            if kind == "call_module" or (whole and whole[0] is target):
                node, value = self._call_unseen(
                    kind, target, args, kwargs, naming, whole and whole[1]
                )
            elif kind in ("placeholder", "get_attr"):
                node = self.tracer.create_node(
                    kind, target, *self.arguments.of_call(args, kwargs), *naming
                )
                value = (
                    operator.attrgetter(target)(self.tracer.root) if kind == "get_attr" else None
                )
            else:
                nodes = self.arguments.of_call(args, kwargs)
                args, kwargs = plain(args), kwargs and plain(kwargs)
                result = _callee(kind, target)(*args, **kwargs)
                node = self.add_with_value(result, kind, target, *nodes, *naming)
                value = self._see_result(node, target, args, kwargs, result)
            proxy = self.tracer.proxy(node)
            vars(proxy)["value"] = value
            return proxy

    def add_with_value(self, value: Any, kind: str, target: Any, *rest: Any) -> fx.Node:
        """Add a node that has its ``meta`` by the time that ``tags_for`` sees it."""
        self.tracer.coming_value = target, notes_on(value)
        node = self.tracer.create_node(kind, target, *rest)
        self.tracer.coming_value = None
        return node

    def _see_result(self, node: fx.Node, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        if not node.all_input_nodes and isinstance(result, LITERALS):
            self.graph.erase_node(node)  # Such as `torch._assert` on a condition that is guarded.
            return result
        facts = self._derive(node, DATA if is_random(name) else 0, name in _RESHAPES)
        if is_random(name):
            self.effects.append(node)  # It moves the generator on.
        if name.startswith("squeeze"):
            facts.rank_from = None
        written = kwargs.get("out") if kwargs.get("out") is not None else args[0] if args else None
        is_write = writes_in_place(target, kwargs) or target is _runtime.store
        if is_write:
            self._see_write(node, leaves_of(node.kwargs.get("out") or node.args[:1]), facts.own)
        first = node.args[0] if node.args else None
        if isinstance(first, fx.Node) and isinstance(args[0], Tensor):
            self._share_memory(facts, self.facts[first], args[0], result)
            if result is args[0] and not is_write:
                self.tensors.unchanged[node] = first
        if result is None and not is_write:
            self._see_nothing(node, name)
        elif isinstance(result, LITERALS) and type(result) not in (int, float):
            self._see_constant(node, name, result)
        elif isinstance(result, list | tuple) and type(result) is not torch.Size:
            self._guard_length(node, name, args, result)
        return self.objects.bind(result, node, written if is_write else None)

    def _derive(self, node: fx.Node, own: int, ignores_first_rank: bool = False) -> Facts:
        ranks: frozenset[fx.Node] | None = NO_INPUTS
        for index, source in enumerate(node.all_input_nodes):
            known = self.facts[source]
            own |= known.own | known.memory.written
            if (
                ranks is not None
                and known.rank_from is not NO_INPUTS
                and (index or not ignores_first_rank)
            ):
                ranks = None if known.rank_from is None else ranks | known.rank_from
        facts = self.facts[node] = Facts(own, ranks)
        return facts

    @staticmethod
    def _share_memory(facts: Facts, source: Facts, tensor: Tensor, result: Any) -> None:
        if source.memory.is_outside or not source.own & DATA:
            part = result[0] if isinstance(result, tuple | list) and result else result
            if isinstance(part, Tensor) and storage_id(part) == storage_id(tensor):
                facts.memory = source.memory

    def _see_write(self, node: fx.Node, targets: list[Any], depends_on: int) -> None:
        self.note_effect(node)
        for facts in (self.facts[one] for one in targets if isinstance(one, fx.Node)):
            facts.memory.written |= depends_on
            if facts.memory.is_outside or facts.own & DATA:
                self.effects.append(node)

    def _see_nothing(self, node: fx.Node, name: str) -> None:
        if node.target is getattr:
            self.guard(node, "presence", False)
        else:
            self.note_effect(node)

    def _see_constant(self, node: fx.Node, name: str, result: Any) -> None:
        if result is None:
            return
        node.meta[HELPER] = True
        if type(result) is bool:
            is_item = name == "item"  # Export cannot branch on it, but can check the tensor.
            self.reading.decide(
                node.all_input_nodes[0] if is_item else node, result, is_tensor=is_item
            )
        elif self.facts[node].depends_on:
            self.guard(node, "value", result)

    def _guard_length(self, node: fx.Node, name: str, args: Any, result: Any) -> None:
        if not self.facts[node].depends_on:
            return
        if name == "tolist":
            self.guard(node, "structure", describe(result, exact=False))
        elif type(result) is list or any(word in name for word in _VARIABLE_LENGTH):
            has_sections = "split" in name and len(args) > 1 and isinstance(args[1], list | tuple)
            if not has_sections:
                self.guard(node, "len", len(result))

    def _call_unseen(
        self, kind: str, target: Any, args: Any, kwargs: Any, naming: Any, compute: Any
    ) -> tuple[fx.Node, Any]:
        """Call a leaf or a box, of which only the arguments and the result can be seen."""
        given, objects = [*args, *kwargs.values()], []
        if all(type(one) is Tensor for one in given):
            nodes = self.arguments.of_call(args, kwargs)
        else:
            with self.arguments.by_reference(may_change=target in self.capture.changers):
                nodes = self.arguments.of_call(args, kwargs)
            args, kwargs = plain(args), plain(kwargs)
            given = list(self.arguments.contents((*args, *kwargs.values())))
            objects = [Tracked(one, None) for one in given if is_structure(one)]
        versions = [(one, version(one)) for one in given if isinstance(one, Tensor)]
        module = self.capture.module_at(target) if kind == "call_module" else None
        is_stock = module is not None and _is_stock(module)
        callee = module if module is not None else compute or _callee(kind, target)
        result = self._evaluate(callee, args, kwargs, is_stock)
        node = self.add_with_value(result, kind, target, *nodes, *naming)

        facts = self._derive(node, STATE if is_stock and not _is_random(type(module)) else DATA)
        written = [tensor for tensor, before in versions if version(tensor) != before]
        if written or not is_stock:
            self._see_write(node, [self.node_of(tensor) for tensor in written], facts.own)
        if not is_stock:
            facts.rank_from = None
            if not isinstance(result, Tensor):
                self.guard(node, "structure", describe(result, exact=False))
        self.objects.see_changes(target, objects)
        is_dirty = target is _runtime.apply_function and any(result is one for one in written)
        return node, self.objects.bind(result, node, result if is_dirty else None)

    def _evaluate(self, callee: Any, args: Any, kwargs: Any, is_stock: bool) -> Any:
        try:
            if is_stock:
                return callee(*args, **kwargs)
            with self.function_mode:  # It notes the tensors that are made in there.
                return (callee.run if isinstance(callee, Box) else callee)(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            self.note_failure(error)
            raise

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
            return self.tensors.node_of(value)
        return value.node if isinstance(value, fx.Proxy) else self.arithmetic.node_of(value)

    def is_traced(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            previous: Any = self.previous
            return any(run and run.tensors.nodes.get(value) for run in (self, previous))
        return type(value) in TRACED or isinstance(value, fx.Proxy)

    def is_data(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            node = self.tensors.nodes.get(value)
            return bool(
                self.facts[node].depends_on & DATA if node else self.tensors.hidden.get(value)
            )
        return type(value) in TRACED and value.run is self and self.arithmetic.is_data(value)

    def note_value(self, node: fx.Node, value: Any) -> None:
        node.meta.update(notes_on(plain(value)))

    def plain(self, value: Any) -> Any:
        return plain(value)

    def plain_key(self, key: Any) -> Any:
        with self.resumed():
            return fx.node.map_aggregate(
                key, lambda one: one.fixed() if type(one) in TRACED else one
            )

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
        if aspect in ("bool", "value") and self.facts[node].depends_on & (DATA | STATE) == STATE:
            self._branches_on_state = True
        return guard

    def may_part_next_time(self) -> bool:
        return self._branches_on_state and bool(self.effects)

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

    # Source lines, and the limit on nodes.

    def see_node(self, node: fx.Node) -> None:
        super().see_node(node)
        if trace := self._stack_trace():
            node.meta.setdefault("stack_trace", trace)
        count = next(self._count)
        if count >= 0.9 * self._max_nodes and not self._loop_frames:
            self._loop_frames = {frame: frame.f_lasti for frame in self.frames()}
        if count > self._max_nodes:
            raise self._too_many_nodes(list(self.frames()))

    def _stack_trace(self) -> str:
        """Only the frames inside the current module are walked. Those around it stand still."""
        frame: FrameType | None = sys._getframe(2)
        (last, outer), text = self._outer_trace, ""
        while frame is not last and frame is not None:
            if holds_model_code(frame.f_code.co_filename) and not self.tracer.owns(frame):
                text = f"{self.capture.line_of(frame)}\n{text}"
            frame = frame.f_back
        return outer + text

    def open_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.objects.see_call(module.forward, args, kwargs)
        before = self._outer_trace
        self._outer_trace = sys._getframe(), self._stack_trace()
        try:
            return super().open_module(module, *args, **kwargs)
        finally:
            self._outer_trace = before

    def _too_many_nodes(self, frames: list[FrameType]) -> TraceError:
        """The loop is in the innermost frame that has lasted through the latest nodes."""
        where = self.where()
        for frame in (one for one in frames if one in self._loop_frames):
            line = bytecode.loop_line(frame, self._loop_frames[frame])
            if line is not None:
                summary = traceback.FrameSummary(
                    frame.f_code.co_filename, line, frame.f_code.co_name
                )
                where = traceback.format_list([summary])[0].rstrip()
                break
        what = f"The graph has passed {self._max_nodes} nodes, since tracing unrolls this loop."
        return self.remember(refusal(what, where, f"{KEEP_WHOLE} Or raise max_nodes=."))


class _FactsByNode(dict[fx.Node, Facts]):
    def __missing__(self, node: fx.Node) -> Facts:
        """A node that only puts others together, or one that an override has added."""
        own = STATE if node.op == "get_attr" else 0
        for source in node.all_input_nodes:
            own |= self[source].depends_on
        facts = self[node] = Facts(own, NO_INPUTS if node.op == "get_attr" else None)
        return facts


def _callee(kind: str, target: Any) -> Any:
    if kind == "call_method":
        return lambda owner, /, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    return target


def _is_stock(module: nn.Module) -> bool:
    """Whether the kind and the rank of its result follow from those of its arguments."""
    return not (module._forward_hooks or module._forward_pre_hooks) and (
        type(module).__module__.startswith("torch.nn.modules.")
        and not isinstance(module, nn.Sequential)
    )


@functools.lru_cache(maxsize=256)
def _is_random(kind: type) -> bool:
    return any(
        word in kind.__name__
        for word in ("Drop", "RReLU", "Attention", "Transformer", "Fractional")
    )
