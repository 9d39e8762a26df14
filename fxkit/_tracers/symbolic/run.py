"""A run in which proxies flow, as in ``torch.fx.symbolic_trace``."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._compat.dispatch import storage_id, version
from fxkit._compat.tracing import has_hooks
from fxkit._graph import runtime
from fxkit._objects.isolation import RandomState
from fxkit._objects.places import Pickled
from fxkit._tracers.recording.current import NEEDS_EXAMPLE
from fxkit._tracers.recording.interception import call_sites
from fxkit._tracers.recording.interception.functions import is_model_function
from fxkit._tracers.recording.names import value_of
from fxkit._tracers.recording.node_meta import leaves_of, words, writes_in_place
from fxkit._tracers.recording.signature import OMITTED, Parameter, Signature, Slot
from fxkit._tracers.recording.torch_calls import SEEDING, is_own_generator, is_random, split_call
from fxkit._tracers.runs.attributes import Mode
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.retracing import interpret_on
from fxkit._tracers.runs.run import Run
from fxkit._tracers.symbolic.constants import copy_scratch_tensors

_SIZES = words("shape size dim ndim ndimension numel nelement __len__")
#: What can be asked of a real tensor without fixing its values.
_METADATA = _SIZES | words(
    "dtype device layout is_cuda is_cpu is_meta is_sparse is_floating_point is_complex "
    "element_size requires_grad"
)
_ESCAPES = words(
    "__bool__ __int__ __index__ __float__ __contains__ __array__ __repr__ __format__ numpy"
)
_RESIZING = ("append", "extend", "insert", "pop", "clear", "update", "setdefault")


def _may_resize_containers(callee: Any) -> bool:
    function = inspect.unwrap(getattr(callee, "__func__", callee)) if callable(callee) else None
    if not isinstance(function, FunctionType) or not is_model_function(function):
        return False
    listing, code = bytecode.instructions(function.__code__), function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(
        one.argval in parameters and (then.argval in _RESIZING or last.opname == "STORE_SUBSCR")
        for one, then, last in zip(listing, listing[1:], listing[2:], strict=False)
    )


class SymbolicRun(Run):
    """Buffers and tensors made from constants are real, as in FX, until a graph needs them."""

    has_values = False
    advice = NEEDS_EXAMPLE

    def __init__(
        self,
        capture: Capture,
        signature: Signature,
        concrete_args: Any,
        required: list[str],
        absent: str | None,
        mode: Mode,
    ) -> None:
        super().__init__(capture, mode)
        self._signature, self._concrete_args = signature, concrete_args
        self._required, self._absent = required, absent
        self._parameters: dict[str, fx.Proxy] = {}
        #: Tensors that this run made, and the storages that several of them share.
        self._made: dict[int, Tensor] = {}
        self._aliased: set[int] = set()
        #: Those that the graph uses, each with its node and its version at that time.
        self._entered: dict[int, tuple[Tensor, fx.Node, int]] = {}
        self._pinned: dict[int, fx.Node] = {}

    def call_model(self) -> None:
        capture, tracer, slots = self.capture, self.tracer, self._signature.slots
        function = getattr(capture.function, "__func__", capture.function)
        is_plain = isinstance(function, FunctionType) and not isinstance(
            capture.model, fx.GraphModule
        )
        is_plain = is_plain and not (capture.calls_model and has_hooks(capture.model))
        is_variadic = any(slot.is_variadic for slot in slots) and "__wrapped__" not in dir(function)
        is_overridden = type(tracer).create_args_for_root is not fx.Tracer.create_args_for_root
        self.graph.set_codegen(self._signature.codegen([], 0))
        if self._concrete_args or (is_plain and (is_variadic or is_overridden)):
            result = self._call_as_fx_does(function)
        elif isinstance(capture.model, fx.GraphModule) and self._is_plain_graph(capture.model):
            result = interpret_on(self, capture.model, [self._placeholder(slot) for slot in slots])
        else:
            proxies = {slot.name: self._placeholder(slot) for slot in slots}
            values = {slot.name: self._value(slot, proxies[slot.name]) for slot in slots}
            result = self.call_root(*self._signature.call(values, len(slots)))
        annotations = getattr(inspect.unwrap(capture.function), "__annotations__", {})
        self.add_output(result, annotations.get("return"))
        with self.paused():
            self._check_constants()
            self.state.put_tensors_back()

    def _is_plain_graph(self, model: fx.GraphModule) -> bool:
        targets = [slot.target for slot in self._signature.slots]
        if not self.capture.calls_model or has_hooks(model):
            return False
        return targets == [node.target for node in model.graph.find_nodes(op="placeholder")]

    def _call_as_fx_does(self, function: Any) -> Any:
        """FX passes one proxy for ``*args`` or ``**kwargs``, and knows ``concrete_args``."""
        capture, tracer = self.capture, self.tracer
        is_method = function is not capture.function
        if capture.calls_model and has_hooks(capture.model):
            raise self.refusal(
                "concrete_args cannot be given to a model that has hooks.", NEEDS_EXAMPLE
            )
        capture.opened.add(capture.model)
        root, tracer.root = tracer.root, getattr(capture.function, "__self__", tracer.root)
        try:
            function, args = tracer.create_args_for_root(function, is_method, self._concrete_args)
        finally:
            tracer.root = root
        for index, arg in enumerate(args):
            if isinstance(arg, fx.Proxy) and arg.node.op == "placeholder":
                args[index] = self._optional(str(arg.node.target), arg)
        return function(*args)

    def _placeholder(self, slot: Slot) -> fx.Proxy:
        annotation = None if slot.annotation is Parameter.empty else slot.annotation
        return self.tracer.create_proxy(
            "placeholder", slot.target, slot.default_args, {}, type_expr=annotation
        )

    def _value(self, slot: Slot, proxy: fx.Proxy) -> Any:
        if slot.is_variadic:
            self.guard(proxy.node, "extras", "nothing", fix=NEEDS_EXAMPLE)
            return {} if slot.kind is Parameter.VAR_KEYWORD else ()
        if slot.default_args == (OMITTED,) and slot.default is not OMITTED:
            is_omitted = self.call_whole("call_function", operator.is_, (proxy, OMITTED), {})
            return self.call_whole(
                "call_function", runtime.choose, (is_omitted, slot.default, proxy), {}
            )
        return self._optional(slot.name, proxy)

    def _optional(self, name: str, proxy: fx.Proxy) -> fx.Proxy | None:
        if name in self._required:
            fix = f"The model tests whether `{name}` is None. {NEEDS_EXAMPLE}"
            self.guard(proxy.node, "presence", True, fix=fix)
        return None if name == self._absent else proxy

    # Calls.

    def call_whole(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.create_proxy(kind, target, tuple(args), kwargs)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *naming: Any
    ) -> fx.Proxy:
        """A list or a dict that a leaf or a box may add to is checked after the call."""
        given = [one for one in (*args, *kwargs.values()) if type(one) in (list, dict)]
        with self.paused():
            self.loans.check(kind, target, args)
            may_change = bool(given) and _may_resize_containers(
                self.capture.module_at(target).forward if kind == "call_module" else target
            )
            with self.arguments.by_reference(True) if may_change else contextlib.nullcontext():
                nodes = self.arguments.of_call(args, kwargs)
            node = self.tracer.create_node(kind, target, *nodes, *naming)
            for one in given if may_change else ():
                if tracked := self.arguments.tracked.get(id(one)):
                    self.guard(tracked.node, "len", len(one), once=False, fix=NEEDS_EXAMPLE)
            return self.tracer.proxy(node)

    def apply_function(self, kind: Any, forward: Any, context: Any, args: Any, kwargs: Any) -> Any:
        return self.call_whole("call_function", runtime.apply_function, (kind, *args), kwargs)

    def set_up_context(self, original: Callable[..., None], args: Any) -> None:
        """No backward pass follows a symbolic run."""

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        has_proxy = any(isinstance(one, fx.Proxy) for one in leaves_of(args))
        if not has_proxy and function not in call_sites.CLOCKS:
            return super().call_builtin(function, args, kwargs)
        if function in call_sites.CLOCKS or self.autowraps(function):
            with self.tracer.noting(function, is_wrapped=True):
                return self.call_whole("call_function", function, args, kwargs)
        if isinstance(args[0], fx.Proxy):
            if function is torch.is_tensor:
                function, args = isinstance, (args[0], Tensor)
            if function in (isinstance, hasattr):
                return self._assume_a_tensor(function, *args)
            if function in (type, torch.cond):
                raise self.refusal(f"{function.__name__}() cannot take a proxy.", NEEDS_EXAMPLE)
        return super().call_builtin(function, args, kwargs)

    def _assume_a_tensor(self, question: Any, proxy: fx.Proxy, about: Any) -> bool:
        if question is isinstance and isinstance(proxy, about):
            return True
        answer = bool(
            issubclass(Tensor, about) if question is isinstance else hasattr(Tensor, about)
        )
        asked = self.call_whole("call_function", question, (proxy, about), {})
        self.guard(asked.node, "bool", answer, fix=NEEDS_EXAMPLE)
        return answer

    def call_torch(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        leaves = leaves_of((args, kwargs))
        if is_own_generator(generator := kwargs.get("generator")):
            place = Pickled(generator)  # Nothing draws in this run, so only seeding moves it.
            if self.capture.snapshot.held(place) not in (None, place.saved):
                raise self.refusal(SEEDING)
        if any(isinstance(one, fx.Proxy) for one in leaves):
            if isinstance(args[0] if args else None, Tensor):
                return self._record(func, args, kwargs, None)
            return func(*args, **kwargs)
        name = split_call(func, args, None)[2]
        tensors = [one for one in leaves if isinstance(one, Tensor)]
        is_live = any(id(one) not in self._made or id(one) in self._entered for one in tensors)
        if name in _METADATA:
            self._guard_metadata(name, args[0] if args else None, caller)
            return func(*args, **kwargs)
        if is_live and name in ("__repr__", "__format__"):
            if self.text.sink() == "print":
                return self.text.mark(self.node_of(args[0]), f":{args[1]}" if args[1:] else "!r")
            if self.text.sink() == "message":
                return func(*args, **kwargs)
        if is_live and name in _ESCAPES:
            raise self.refusal(
                "The model reads the value of a buffer, which may change.", NEEDS_EXAMPLE
            )
        if is_live or is_random(name) or "generator" in kwargs:
            return self._record(func, args, kwargs, caller)
        before = RandomState()
        result = func(*args, **kwargs)
        if before.torch_moved():
            before.restore()
            return self._record(func, args, kwargs, caller)
        return self._note_made(result, tensors)

    def _guard_metadata(self, name: str, tensor: Any, caller: FrameType) -> None:
        """The dtype of the model's state changes with ``to()``, and a buffer may be replaced."""
        member = self.capture.names.tensors.get(id(tensor))
        if member and name == "dtype" and any(map(bytecode.is_call, bytecode.consuming(caller))):
            self._guard_member(member, tensor, "dtype", tensor.dtype)
        elif member and name in _SIZES and self.state.varies(*member):
            aspect = "ndim" if "dim" in name else "shape"
            expected = tensor.ndim if aspect == "ndim" else tuple(tensor.shape)
            self._guard_member(member, tensor, aspect, expected)

    def _guard_member(self, member: Any, tensor: Tensor, aspect: str, expected: Any) -> None:
        node = self._pinned.get(id(tensor)) or self.attribute(self.capture.names.member(*member))
        self.guard(node, aspect, expected, fix=NEEDS_EXAMPLE)

    def _record(self, func: Any, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        kind, target, _, call_args = split_call(func, args, caller)
        result = self.call_whole(kind, target, call_args, kwargs)
        is_on_state = args and isinstance(args[0], Tensor) and id(args[0]) not in self._made
        if is_on_state and writes_in_place(target, kwargs):
            self.note_effect(result.node)
            return args[0]  # So `self.count += 1` leaves a tensor in the model.
        return result

    def _note_made(self, result: Any, sources: list[Tensor]) -> Any:
        storages = set(map(storage_id, sources))
        for tensor in leaves_of(result):
            if isinstance(tensor, Tensor) and id(tensor) not in self._made:
                self._made[id(tensor)] = tensor
                self._aliased |= storages & {storage_id(tensor)}
        return result

    def see_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self.paused():
            tensors = [one for one in leaves_of((args, kwargs)) if isinstance(one, Tensor)]
            if any(one in self.capture.snapshot or id(one) in self._entered for one in tensors):
                raise self.refusal(
                    f"The model runs {operator} from C++, where no tracer can follow."
                )
            return self._note_made(operator(*args, **kwargs), [])

    # Values.

    def read_member(self, name: str, value: Any) -> Any:
        return self.tracer.getattr(name, value, self._parameters)

    def forget_helpers(self) -> None:
        super().forget_helpers()
        self._parameters.clear()

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, fx.Proxy)

    is_data = is_traced

    def pin(self, tensor: Tensor) -> None:
        self._pinned[id(tensor)] = self.node_of(tensor)

    def node_of(self, value: Any) -> Any:
        if isinstance(value, fx.Proxy):
            if value.node.graph is not self.graph:
                raise self.refusal(
                    "The model uses a value that it kept from an earlier call.", NEEDS_EXAMPLE
                )
            return value.node
        names, key = self.capture.names, id(value)
        if key in self._pinned:
            return self._pinned[key]
        if key in self._entered:
            return self._entered[key][1]
        if key in names.tensors and value_of(*names.tensors[key]) is value:
            return self.attribute(names.member(*names.tensors[key]), is_shared=False)
        if key not in self._made and not self._was_made_before(value):
            return self.attribute(names.constant(value), is_shared=False)
        node = self.attribute(names.made_tensor(value), is_shared=False)
        self._entered[key] = value, node, version(value)
        if value.requires_grad:
            node = self.helper("requires_grad_", self.helper("clone", node))
            self._entered[key] = value, node, version(value)
        return node

    def all_effects(self) -> list[fx.Node]:
        known = set(self.effects)
        return [
            node
            for node in self.graph.nodes
            if node in known
            or node.target is runtime.store
            or writes_in_place(node.target, node.kwargs)
        ]

    def _was_made_before(self, tensor: Tensor) -> bool:
        return isinstance(self.previous, SymbolicRun) and id(tensor) in self.previous._made

    def _check_constants(self) -> None:
        entered = self._entered.values()
        written = copy_scratch_tensors(self.capture, [node for _, node, _ in entered])
        for tensor, node, seen in entered:
            if version(tensor) != seen or (node in written and storage_id(tensor) in self._aliased):
                raise self.refusal(
                    "The model writes to a tensor that it made from constants and has a view of.",
                    NEEDS_EXAMPLE,
                )
