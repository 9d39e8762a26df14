"""A run in which proxies flow, as in ``torch.fx.symbolic_trace``."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import typing
from collections.abc import Callable, Collection, Hashable
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._boxes.box import Box
from fxkit._compat import bytecode
from fxkit._compat.dispatch import is_own_generator
from fxkit._compat.tracing import autowrapped_ids, has_hooks
from fxkit._compat.watching import OperatorWatcher, may_draw
from fxkit._errors import TraceError, is_user_file
from fxkit._graph import runtime
from fxkit._recording import functions, patches
from fxkit._recording.listener import NEEDS_EXAMPLE
from fxkit._recording.observers import SEEDING, Call, split_call, writes_in_place
from fxkit._recording.placeholders import OMITTED, Parameter, Placeholder, Placeholders
from fxkit._recording.recorder import EFFECT, arguments_key, constant_key, leaves_of
from fxkit._state.changes import Tracked
from fxkit._state.places import Pickled
from fxkit._state.structure import LITERALS
from fxkit._tracers.capture import Capture, Mode
from fxkit._tracers.proxies import Proxy, SymbolicValues
from fxkit._tracers.run import MakeRun, Run
from fxkit._tracers.schedule import record_alone

#: A test of one of these with ``is`` may come out either way, so no guard would be of use.
_BRANCHED_ON = ("dtype", "device", "layout", "grad", "grad_fn")
_PLAIN_ARGUMENTS = frozenset({Proxy, int, float, bool, str, type(None)})
_RANKS = ("dim", "ndim", "ndimension")
_SIZES = frozenset({*_RANKS, "shape", "size", "numel", "nelement", "__len__"})
#: What can be asked of a real tensor without fixing its values.
_METADATA = _SIZES | {
    *("dtype", "device", "layout", "element_size", "requires_grad"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_floating_point", "is_complex"),
}
#: These hand a tensor's values to Python.
_READ_VALUES = frozenset(
    {"__bool__", "__int__", "__index__", "__float__", "__contains__", "__array__", "numpy"}
    | {"__repr__", "__format__"}
)


class ProxyCall(NamedTuple):
    """How the model is called."""

    signature: Placeholders
    concrete_args: Any
    #: The arguments that may be ``None``. The ``required`` ones get a guard that they are not.
    optional: Collection[str]
    required: Collection[str] = ()
    #: The argument that is ``None`` in place of a proxy, to see whether that matters.
    absent: str | None = None


class _DrawStopper(Exception):
    """Stops a call on constants before it draws a random number."""


class SymbolicRun(Run):
    """Parameters and inputs are proxies. Buffers and constants are real until they are needed."""

    advice = NEEDS_EXAMPLE
    values: SymbolicValues

    def __init__(self, capture: Capture, call: ProxyCall, mode: Mode, previous: Run | None) -> None:
        super().__init__(capture, mode, previous)
        self._call = call
        self._parameters: dict[str, fx.Proxy] = self.recorder.new_cache()

    def make_values(self) -> SymbolicValues:
        previous = self.previous.values if isinstance(self.previous, SymbolicRun) else None
        return SymbolicValues(self.recorder, previous)

    # The model's own call.

    def call_model(self) -> None:
        model, signature = self.capture.model, self._call.signature
        self.graph.set_codegen(signature.codegen([], 0))
        if self._needs_fx_arguments():
            result = self._call_as_fx_does()
        elif isinstance(model, fx.GraphModule) and self._is_plain_graph(model):
            result = self.retracer.run(model, list(map(self._placeholder, signature.slots)))
        else:
            proxies = list(map(self._placeholder, signature.slots))
            pairs = zip(signature.slots, proxies, strict=True)
            values = {slot.name: self._argument(slot, proxy) for slot, proxy in pairs}
            result = self.call_root(*signature.call(values, len(values)))
        annotation = signature.return_annotation
        self.add_output(result, None if annotation is Parameter.empty else annotation)
        with self.recorder.paused():
            self.values.clone_constants(self.capture.editor)
            self.assignments.put_tensors_back()

    def _needs_fx_arguments(self) -> bool:
        """FX knows ``concrete_args``, and passes one proxy for ``*args`` or ``**kwargs``."""
        capture = self.capture
        if self._call.concrete_args:
            return True
        function = getattr(capture.function, "__func__", capture.function)
        if not isinstance(function, FunctionType) or isinstance(capture.model, fx.GraphModule):
            return False
        if capture.is_module_call and has_hooks(capture.model):
            return False
        is_variadic = any(slot.is_variadic for slot in self._call.signature.slots)
        is_overridden = (
            type(capture.tracer).create_args_for_root is not fx.Tracer.create_args_for_root
        )
        return is_overridden or (is_variadic and not hasattr(function, "__wrapped__"))

    def _is_plain_graph(self, model: fx.GraphModule) -> bool:
        if not self.capture.is_module_call or has_hooks(model):
            return False
        targets = [slot.target for slot in self._call.signature.slots]
        return targets == [node.target for node in model.graph.find_nodes(op="placeholder")]

    def _call_as_fx_does(self) -> Any:
        capture, tracer = self.capture, self.capture.tracer
        if capture.is_module_call and has_hooks(capture.model):
            what = "concrete_args cannot be given to a model that has hooks."
            raise self.recorder.refuse(what, NEEDS_EXAMPLE)
        capture.opened.add(capture.model)
        function = getattr(capture.function, "__func__", capture.function)
        is_method = function is not capture.function
        root, tracer.root = tracer.root, getattr(capture.function, "__self__", tracer.root)
        try:
            function, args = tracer.create_args_for_root(
                function, is_method, self._call.concrete_args
            )
        finally:
            tracer.root = root
        for index, arg in enumerate(args):
            if isinstance(arg, fx.Proxy) and arg.node.op == "placeholder":
                args[index] = self._optional(str(arg.node.target), arg)
        return function(*args)

    def _placeholder(self, slot: Placeholder) -> fx.Proxy:
        annotation = None if slot.annotation is Parameter.empty else slot.annotation
        return self.capture.tracer.create_proxy(
            "placeholder", slot.target, slot.default_args, {}, type_expr=annotation
        )

    def _argument(self, slot: Placeholder, proxy: fx.Proxy) -> Any:
        """What the model gets for a placeholder."""
        if slot.is_variadic:
            self.recorder.guard(proxy.node, "extras", "nothing", fix=NEEDS_EXAMPLE)
            return {} if slot.kind is Parameter.VAR_KEYWORD else ()
        if slot.default_args == (OMITTED,) and slot.default is not OMITTED:
            is_omitted = self.call_opaque("call_function", operator.is_, (proxy, OMITTED), {})
            choice = is_omitted, slot.default, proxy
            return self.call_opaque("call_function", runtime.choose, choice, {})
        return self._optional(slot.name, proxy)

    def _optional(self, name: str, proxy: fx.Proxy) -> fx.Proxy | None:
        if name in self._call.required:
            fix = f"The model tests whether `{name}` is None. {NEEDS_EXAMPLE}"
            self.recorder.guard(proxy.node, "presence", True, fix=fix)
        return None if name == self._call.absent else proxy

    def is_same(self, left: Any, right: Any) -> bool:
        """A proxy is no other object. Guard that its value is not either, where it could be."""
        if left is not right and self.recorder.observers.is_recording():
            for proxy, other in (left, right), (right, left):
                if issubclass(type(proxy), fx.Proxy):
                    self._guard_that_it_is_not(proxy, other)
        return left is right

    def _guard_that_it_is_not(self, proxy: fx.Proxy, other: Any) -> None:
        recorder = self.recorder
        if isinstance(proxy, fx.proxy.Attribute) and proxy.attr in _BRANCHED_ON:
            raise recorder.refuse(f"The model branches on a tensor's {proxy.attr}.", NEEDS_EXAMPLE)
        node = proxy.node
        is_optional = node.op == "placeholder" and node.target in self._call.optional
        if node.graph is not recorder.graph or not (_may_be_anything(node) or type(other) is bool):
            return
        if isinstance(other, fx.Proxy):
            if node.op == other.node.op == "placeholder" and not is_optional:
                recorder.guard_distinct(sorted([node, other.node]))
            return
        fix = f"The model tests whether this value is {other!r}. {NEEDS_EXAMPLE}"
        module = (
            self.capture.names.module_at(str(node.target)) if node.op == "call_module" else None
        )
        stays = not self.capture.search.may_give_none(node.target if module is None else module)
        if other is None and not is_optional:
            recorder.guard(node, "presence", True, stays=stays, fix=fix)
        elif other is not None and (isinstance(other, LITERALS) or node.target is runtime.choose):
            same = recorder.helper(operator.is_, node, self.capture.tracer.create_arg(other))
            recorder.guard(same, "bool", False, stays=node.op == "placeholder", fix=fix)

    # Calls that become nodes.

    def call_opaque(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        return self.capture.tracer.create_proxy(op, target, tuple(args), kwargs)

    def apply_function(
        self, function: Any, forward: Callable[..., Any], context: Any, args: Any, kwargs: Any
    ) -> Any:
        return self.call_opaque("call_function", runtime.apply_function, (function, *args), kwargs)

    def create_proxy(self, op: str, target: Any, args: Any, kwargs: Any, *naming: Any) -> fx.Proxy:
        recorder, tracer = self.recorder, self.capture.tracer
        if op in ("call_method", "get_attr") or type(target) is BuiltinFunctionType:
            # Most nodes are of this kind. They run none of the user's code, so they need no pause.
            kinds = map(type, (*args, *kwargs.values()))
            if _PLAIN_ARGUMENTS.issuperset(kinds) and not recorder.stack.has_overrides:
                nodes = self.arguments.of_call(args, kwargs)
                return tracer.proxy(tracer.create_node(op, target, *nodes, *naming))
        with recorder.paused():
            if self.is_checking_leaf_state:
                self.leaf_state.check(op, target, args)
            callee = self.capture.names.module_at(target).forward if op == "call_module" else target
            containers = [
                value for value in (*args, *kwargs.values()) if type(value) in (list, dict)
            ]
            function = _users_function(callee)
            code = function and function.__code__
            may_change = bool(containers and code and bytecode.may_change_its_arguments(code))
            with self.arguments.by_reference(True) if may_change else contextlib.nullcontext():
                nodes = self.arguments.of_call(args, kwargs)
            proxy = tracer.proxy(tracer.create_node(op, target, *nodes, *naming))
            # The callee has not run, so traced code will go on with the containers as they are.
            for container in containers if may_change else ():
                if tracked := self.arguments.tracked.get(id(container)):
                    recorder.guard(
                        tracked.node, "len", len(container), once=False, fix=NEEDS_EXAMPLE
                    )
            for value in (*args, *kwargs.values()) if self.arguments.tracked else ():
                if function and id(value) in self.arguments.tracked:
                    self._read_again(value, function, may_change)
            return proxy

    def _read_again(self, value: Any, function: FunctionType, has_new_items: bool) -> None:
        """Give a tracked object proxies for the parts that a callee may have assigned."""
        tracked = self.arguments.tracked[id(value)]
        methods = bytecode.methods_behind(type(value), *function.__code__.co_names)
        names = {n for f in (function, *methods) for n in bytecode.assigned_attributes(f.__code__)}
        whole = (tracer := self.capture.tracer).proxy(tracked.node)
        defaults = (key for key, v in vars(type(value)).items() if not hasattr(v, "__get__"))
        for name in sorted(names & {*tracked.attributes, *defaults}):
            object.__setattr__(value, name, tracer.proxy(getattr(whole, name).node))
        if has_new_items and type(value) in (list, dict):
            for key in list(value) if type(value) is dict else range(len(value)):
                value[key] = whole[key]
        self.arguments.tracked[id(value)] = Tracked(value, tracked.node)

    def on_read_member(self, name: str, value: Any) -> Any:
        return self.capture.tracer.getattr(name, value, self._parameters)

    def effects(self) -> list[fx.Node]:
        known = set(self.recorder.effects)
        return [
            node
            for node in self.graph.nodes
            if node in known
            or node.target is runtime.store
            or writes_in_place(node.target, node.kwargs)
        ]

    # Built-in functions.

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        has_proxy = any(isinstance(value, fx.Proxy) for value in leaves_of(args))
        is_autowrapped = has_proxy and id(function) in autowrapped_ids(self.capture.tracer)
        if is_autowrapped or function in functions.CLOCKS:
            record = functools.partial(self.call_opaque, "call_function", function, args, kwargs)
            return self.recorder.with_meta(function, {"is_wrapped": True}, record)
        if args and isinstance(args[0], fx.Proxy):
            if function is torch.is_tensor:
                return self._assume_a_tensor(isinstance, args[0], Tensor)
            if function in (isinstance, hasattr):
                return self._assume_a_tensor(function, *args)
            if function in (type, torch.cond):
                what = f"{function.__name__}() cannot take a proxy."
                raise self.recorder.refuse(what, NEEDS_EXAMPLE)
        return super().call_builtin(function, args, kwargs)

    def _assume_a_tensor(self, question: Any, proxy: fx.Proxy, about: Any) -> bool:
        """Answer as for a tensor, under a guard. Code that knows of proxies may ask for one."""
        if question is isinstance and isinstance(proxy, about):
            return True
        answer = issubclass(Tensor, about) if question is isinstance else hasattr(Tensor, about)
        asked = self.call_opaque("call_function", question, (proxy, about), {})
        self.recorder.guard(asked.node, "bool", answer, stays=True, fix=NEEDS_EXAMPLE)
        return answer

    def hides_its_type(self, question: Any, value: Any) -> bool:
        return isinstance(value, fx.Proxy)

    # PyTorch's functions.

    def record_function(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        is_torch_function = type(func) is BuiltinFunctionType and "generator" not in kwargs
        if is_torch_function and args and type(args[0]) is Proxy:
            return self.call_opaque("call_function", func, args, kwargs)  # As the proxy would.
        leaves = leaves_of((args, kwargs))
        if is_own_generator(generator := kwargs.get("generator")):
            place = Pickled(generator)  # Nothing draws in this run, so only seeding moves it.
            if self.capture.dry_run.python.held(place) not in (None, place.saved):
                raise self.recorder.refuse(SEEDING)
        if any(isinstance(value, fx.Proxy) for value in leaves):
            if args and isinstance(args[0], Tensor):
                return self._record(split_call(func, args, None), kwargs)
            return func(*args, **kwargs)  # The proxy records it.

        call = split_call(func, args, caller)
        if call.name in _METADATA:
            self._guard_metadata(call.name, args[0] if args else None)
            return func(*args, **kwargs)
        if any(isinstance(value, Tensor) and self.values.is_live(value) for value in leaves):
            return self._call_on_live_tensor(call, kwargs)
        try:
            with OperatorWatcher(_run_unless_random).in_this_thread():
                result = func(*args, **kwargs)
        except _DrawStopper:
            return self._record(call, kwargs)
        self.values.note_made(result, call, kwargs)
        return result

    def _call_on_live_tensor(self, call: Call, kwargs: Any) -> Any:
        if call.name not in _READ_VALUES:
            return self._record(call, kwargs)
        what = "The model reads the value of a buffer, which may change."
        raise self.recorder.refuse(what, NEEDS_EXAMPLE)

    def _record(self, call: Call, kwargs: Any) -> Any:
        result = self.call_opaque(call.op, call.target, call.args, kwargs)
        first = call.args[0] if call.args else None
        if not (isinstance(first, Tensor) and writes_in_place(call.target, kwargs)):
            return result
        if self.values.is_from_earlier_call(first):
            what = "The model writes to a tensor that it made in an earlier call."
            raise self.recorder.refuse(what, NEEDS_EXAMPLE)
        if self.values.is_made(first):
            return result
        result.node.meta[EFFECT] = True
        return first  # So `self.count += 1` leaves a tensor in the model.

    def _guard_metadata(self, name: str, tensor: Any) -> None:
        """The dtype of the model's state changes with ``to()``, and a buffer may be replaced."""
        member = self.capture.names.tensors.get(id(tensor))
        if member is None:
            return
        if name == "dtype":
            aspect, expected = "dtype", tensor.dtype
        elif name in _SIZES and self.assignments.varies(*member):
            aspect, expected = (
                ("ndim", tensor.ndim) if name in _RANKS else ("shape", tuple(tensor.shape))
            )
        else:
            return
        target = self.capture.names.member(*member)
        node = self.values.pinned_node(tensor) or self.recorder.attribute(target)
        self.recorder.guard(node, aspect, expected, fix=NEEDS_EXAMPLE)

    def on_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for tensor in (value for value in leaves_of((args, kwargs)) if isinstance(value, Tensor)):
            is_entered = self.values.is_made(tensor) and self.values.is_live(tensor)
            if is_entered or tensor in self.capture.dry_run:
                what = f"The model runs {operator} from C++, where no tracer can follow."
                raise self.recorder.refuse(what)
        result = operator(*args, **kwargs)
        self.values.note_made(result, Call("call_function", operator, "", args), kwargs)
        return result


def _run_unless_random(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if may_draw(operator) and getattr(operator, "namespace", "") != "profiler":
        raise _DrawStopper
    return operator(*args, **kwargs)


def _users_function(callee: Any) -> FunctionType | None:
    function = inspect.unwrap(getattr(callee, "__func__", callee)) if callable(callee) else None
    is_users = isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename)
    return function if is_users else None


def _runs_users_code(callee: Any) -> bool:
    """Whether a call may return anything, as opposed to PyTorch's own, which give no ``None``."""
    code = getattr(callee, "__code__", None)
    return isinstance(callee, Box) or (code is not None and is_user_file(code.co_filename))


def _may_be_anything(node: fx.Node) -> bool:
    """Whether it is an input, a part of something, or the result of an opaque call."""
    if node.op == "call_function":
        parts = getattr, operator.getitem, runtime.choose
        return node.target in parts or _runs_users_code(node.target)
    if node.op == "call_method":
        return not hasattr(Tensor, str(node.target))
    if node.op == "call_module":
        _, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", object))
        return not kind.__module__.startswith("torch.")
    return node.op == "placeholder"


# Set up a symbolic trace: find the arguments for which it matters whether they are `None`.
#
# A proxy is never `None`, so `forward(x, mask=None)` is traced as if a mask were given. That is
# right for a call without one too if the mask is only passed on. So the model is also run with
# `None` in that place, and the argument gets a guard unless both runs give the same graph.


def symbolic_run_maker(capture: Capture, concrete_args: Any) -> MakeRun:
    """What makes the runs of a symbolic trace. Each optional argument costs a run here."""
    patches.patch_member_reads()
    signature = Placeholders(capture.function)
    optional = [
        slot.name
        for slot in signature.slots
        if _may_be_none(slot, capture.function) and slot.name not in (concrete_args or ())
    ]
    call = ProxyCall(signature, concrete_args, optional)
    if (
        not optional
        or isinstance(concrete_args, tuple)
        or isinstance(capture.model, fx.GraphModule)
    ):
        return functools.partial(SymbolicRun, capture, call._replace(optional=()))

    def graph_without(name: str | None) -> fx.Graph:
        make_run = functools.partial(SymbolicRun, capture, call._replace(absent=name))
        return record_alone(capture, make_run, is_trial=name is not None)

    def matters(name: str) -> bool:
        try:
            return _keys(graph_without(name), name) != _keys(with_all, name)
        except TraceError:
            return True

    with_all = graph_without(None)
    required = [name for name in optional if matters(name)]
    return functools.partial(SymbolicRun, capture, call._replace(required=required))


def _may_be_none(slot: Placeholder, function: Any) -> bool:
    if slot.is_variadic:
        return False
    annotation, code = slot.annotation, getattr(inspect.unwrap(function), "__code__", None)
    tested = bytecode.compared_with_singletons(code) if code is not None else {}
    return (
        slot.default is None
        or type(None) in typing.get_args(annotation)
        or (isinstance(annotation, str) and ("None" in annotation or "Optional" in annotation))
        or None in tested.get(slot.name, ())
    )


def _keys(graph: fx.Graph, absent: str) -> list[Hashable]:
    """A key for each node, in which the placeholder ``absent`` counts as ``None``."""
    position = {node: index for index, node in enumerate(graph.nodes)}

    def of_node(node: fx.Node) -> Hashable:
        is_absent = node.op == "placeholder" and node.target == absent
        return constant_key(None) if is_absent else position[node]

    return [(node.target, arguments_key((node.args, node.kwargs), of_node)) for node in graph.nodes]
