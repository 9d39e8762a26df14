"""What Python reads from a tensor.

Sizes stay traced, as the numbers of ``_recording.numbers``. A tensor's rank, truth value or
property is guarded. What would take the values out of PyTorch, where no graph can follow, is
refused.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._compat import bytecode
from fxkit._compat.watching import without_torch_function
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._recording.facts import STATE, Facts, meta_for
from fxkit._recording.functions import CLOCKS
from fxkit._recording.listener import recording
from fxkit._recording.numbers import TRACED, TracedFloat, TracedInt, plain
from fxkit._recording.objects import Source, TracedObject, read, value_of
from fxkit._recording.recorder import GraphRecorder, leaves_of
from fxkit._recording.text import Text
from fxkit._tracers.capture import AskedFlags
from fxkit._tracers.values import ExampleValues

_TO_NUMPY = ("numpy", "__array__")
_TO_MEMORY = (
    "__dlpack__",
    "__cuda_array_interface__",
    "untyped_storage",
    "storage",
    "__reduce_ex__",
)
_PROPERTIES = (
    *(
        "layout",
        "itemsize",
        "is_leaf",
        "is_cuda",
        "is_cpu",
        "is_mps",
        "is_xpu",
        "is_xla",
        "is_meta",
    ),
    *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
)
_CONVERSIONS = ("__int__", "__index__", "__float__", "__bool__")


class Read(NamedTuple):
    """A call of a tensor's method or property."""

    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType

    @property
    def tensor(self) -> Tensor:
        return self.args[0]

    def value(self) -> Any:
        """What it gives on the example."""
        return self.func(*plain(self.args), **plain(self.kwargs))


class Reading:
    """The handlers of one run. They run while it is paused."""

    def __init__(
        self,
        recorder: GraphRecorder,
        text: Text,
        values: ExampleValues,
        options: TensorOptions,
        asked: AskedFlags,
    ) -> None:
        self._recorder, self._text, self._values = recorder, text, values
        self._options, self._asked = options, asked
        self.handlers: dict[str, Callable[[Read], Any]] = {
            **dict.fromkeys(("shape", "size", "numel", "nelement"), self._size),
            **dict.fromkeys(("dim", "ndim", "ndimension"), self._rank),
            **dict.fromkeys(("dtype", "device"), self._option),
            **dict.fromkeys(_PROPERTIES, self._property),
            **dict.fromkeys(("requires_grad", "grad_fn"), self._requires_grad),
            **dict.fromkeys(("__int__", "__index__", "__float__", "__len__"), self._plain_number),
            **dict.fromkeys(("__bool__", "is_nonzero"), self._truth),
            **dict.fromkeys(("__repr__", "__format__"), self._as_text),
            **dict.fromkeys((*_TO_NUMPY, *_TO_MEMORY), self._leave_pytorch),
            "__deepcopy__": self._deepcopy,
            "register_hook": self._register_hook,
        }

    def read(self, read: Read) -> Any:
        """What the model gets. It may catch an error, and so learn something that needs a guard."""
        try:
            return self.handlers[read.name](read)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if read.name in ("size", "__len__"):
                self._values.decisions.fix_rank(self._values.node_of(read.tensor))
            elif read.name in _CONVERSIONS:
                self._recorder.note_failure(error)
            raise

    # Metadata.

    def _size(self, read: Read) -> Any:
        values, rest = self._values, (*read.args[1:], *read.kwargs.values())
        node, value = values.node_of(read.tensor), read.value()
        if not values.facts[node].own and not any(map(values.is_traced, leaves_of(rest))):
            return value
        if read.name == "shape":
            return values.arithmetic.of_tensor(node, getattr, ("shape",), value)
        method = "size" if read.name == "size" else "numel"
        return values.arithmetic.of_tensor(node, method, self._recorder.convert(rest), value)

    def _rank(self, read: Read) -> Any:
        self._values.decisions.fix_rank(self._values.node_of(read.tensor))
        return read.value()

    def _property(self, read: Read) -> Any:
        value = read.value()
        if self._values.varies(read.tensor):
            self._recorder.guard(self._values.node_of(read.tensor), read.name, value)
        return value

    def _option(self, read: Read) -> Any:
        value = read.value()
        if not self._values.varies(read.tensor):
            return value
        node = self._values.node_of(read.tensor)
        if self._options.are_followed and is_user_file(read.caller.f_code.co_filename):
            return self._options.follow(node, read.name, value)
        self._options.note_read(node, read.name, value, read.caller)
        return value

    def _requires_grad(self, read: Read) -> Any:
        if self._values.varies(read.tensor):
            self._asked.ask_grad(self._recorder)
            node = self._values.node_of(read.tensor)
            aspect = "is_leaf" if read.name == "grad_fn" else read.name  # A leaf has no `grad_fn`.
            self._recorder.guard(node, aspect, getattr(read.tensor, aspect))
        use = bytecode.consuming(read.caller) if read.name == "grad_fn" else None
        if use is not None and use.value in ("register_hook", "register_prehook"):
            raise self._recorder.refuse(
                "A graph cannot replay a hook on grad_fn.", "Use register_hook."
            )
        return read.value()

    # Values.

    def _truth(self, read: Read) -> bool:
        node = self._values.node_of(read.tensor)
        return self._values.decisions.decide(node, read.value(), is_tensor=True)

    def _plain_number(self, read: Read) -> Any:
        """Python insists on a plain number here, so a traced one is made and then fixed."""
        read.value()  # It may raise.
        with self._recorder.observers.resumed():
            number = read.tensor.size(0) if read.name == "__len__" else read.tensor.item()
            return float(number) if read.name == "__float__" else int(number)

    def _as_text(self, read: Read) -> Any:
        tensor, is_format = read.tensor, read.name == "__format__"
        field = f"{{:{read.args[1]}}}" if is_format else "{!r}"
        if not self._values.varies(tensor):
            return read.value()
        text = self._text.of_value(
            read.value(), field, functools.partial(self._values.node_of, tensor)
        )
        if text is not None:
            return text
        if is_format and tensor.ndim == 0 and type(tensor.item()) is int:
            with (
                self._recorder.observers.resumed()
            ):  # An index that becomes a key, as an expert's does.
                return format(int(tensor.item()), read.args[1])
        raise self._recorder.refuse(
            "The model makes a string of a tensor, and does more than print it."
        )

    def _leave_pytorch(self, read: Read) -> Any:
        if read.name in _TO_MEMORY or self._values.varies(read.tensor):
            where = "NumPy" if read.name in _TO_NUMPY else read.name
            what = f"The model hands a traced tensor to {where}, where no graph can follow."
            raise self._recorder.refuse(what)
        array = read.value().copy()
        array.flags.writeable = (
            read.kwargs.get("copy") is True
        )  # A write would not reach the graph.
        return array

    def _deepcopy(self, read: Read) -> Any:
        proxy = self._recorder.tracer.create_proxy(
            "call_function", copy.deepcopy, (read.tensor,), {}
        )
        return vars(proxy)["value"]

    def _register_hook(self, read: Read) -> Any:
        if not read.tensor.requires_grad:
            return read.value()  # It raises.
        args = self._recorder.convert((*read.args, *read.kwargs.values()))
        self._recorder.effect(runtime.register_hook, *args)
        return _HookHandle()


class _HookHandle:
    """Stands for the result of ``register_hook``. The example's tensor gets no hook."""

    def remove(self) -> None:
        if listener := recording():
            raise listener.recorder.refuse("A graph cannot replay the removal of a gradient hook.")


# Keep a dtype or a device dynamic where it only goes into a call.
#
# In `torch.zeros(n, device=x.device)`, Python gets a real `torch.device`, which cannot be traced.
# So reading it adds a guard. But if the bytecode hands it straight to a call, and that very call
# then arrives with that very object, nothing else can have seen it. The guard is then taken back,
# and the call gets the node `x.device`.
#
# With `auto_leaves`, where each guard costs a leaf, Python gets a stand-in. That also follows
# `dtype = x.dtype` into a later `y.to(dtype)`.


#: How many reads can be on their way into calls at once.
_MOST_PENDING = 8


class _Pending(NamedTuple):
    """A value that is on its way into a call."""

    frame: FrameType
    call: bytecode.Instruction
    value: Any
    guard: fx.Node


class TensorOptions:
    """One run's reads of dtypes and devices."""

    def __init__(self, recorder: GraphRecorder, values: ExampleValues) -> None:
        self._recorder, self._values, self._facts = recorder, values, values.facts
        #: Whether the model gets the result of ``follow``, and not the value itself.
        self.are_followed = False
        self._pending: list[_Pending] = []
        self._nodes: dict[tuple[fx.Node, str], fx.Node] = recorder.new_cache()

    def note_read(self, tensor: fx.Node, name: str, value: Any, caller: FrameType) -> None:
        """Python reads ``tensor.dtype`` or ``tensor.device``."""
        is_first_read = not self._recorder.is_guarded(tensor, name)
        guard = self._recorder.guard(tensor, name, value)
        self._pending = [item for item in self._pending[-_MOST_PENDING:] if item.guard is not guard]
        step, consumer = bytecode.current(caller), bytecode.consuming(caller)
        if is_first_read and step.value == name and consumer and consumer.name == "CALL":
            self._pending.append(_Pending(caller, consumer, value, guard))

    def follow(self, tensor: fx.Node, name: str, value: Any) -> Any:
        """A ``TracedObject`` for a dtype or a device. It is guarded if Python looks at it."""
        guard = functools.partial(self._recorder.guard, tensor, name, value)
        return self._values.traced_object(value, self.proxy_for(tensor, name, value).node, guard)

    def with_nodes(self, caller: FrameType, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of a call, with a proxy for each value that has come straight to it."""
        if not self._pending:
            return args, kwargs
        if caller.f_code is torch.overrides.handle_torch_function.__code__:
            caller = (caller.f_back and caller.f_back.f_back) or caller  # A function in Python.
        step = bytecode.current(caller)
        arrived = [item for item in self._pending if item.frame is caller and item.call is step]
        self._pending = [
            item for item in self._pending if item.frame is not caller or item.call is not step
        ]
        for item in arrived:
            uses = sum(value is item.value for value in (*args, *kwargs.values()))
            if uses == 1 and sum(other.value is item.value for other in arrived) == 1:
                tensor, name = item.guard.args[:2]
                self._recorder.retract(item.guard)
                proxy = self.proxy_for(tensor, name, item.value)
                args = tuple(proxy if value is item.value else value for value in args)
                kwargs = {
                    key: proxy if value is item.value else value for key, value in kwargs.items()
                }
        return args, kwargs

    def proxy_for(self, tensor: Any, name: Any, value: Any) -> fx.Proxy:
        """An argument that reads the dtype or the device of a node on each call."""
        if (tensor, name) not in self._nodes:
            add = functools.partial(self._recorder.helper, getattr, tensor, name)
            node = self._nodes[tensor, name] = self._recorder.with_meta(
                getattr, meta_for(value), add
            )
            self._facts[node] = Facts(STATE)
        return self._recorder.proxy_of(self._nodes[tensor, name], value)

    def forget(self) -> None:
        """Let go of the model's frames."""
        self._pending.clear()


# Keep `len`, `int`, `min`, `math.sqrt` and their like dynamic, in a run on an example.
#
# The stand-ins of `functions` end up here. The run is not paused, so a tensor's `size` or
# `item` is recorded as if the model had called it.


#: How each conversion of a number is written in a graph, so that export keeps it symbolic.
_CONVERTING_BUILTINS: dict[Any, Any] = {
    int: torch.sym_int,
    float: torch.sym_float,
    torch.sym_int: torch.sym_int,
    torch.sym_float: torch.sym_float,
}
#: The class of ``torch.FloatTensor`` and its kin.
_TensorType = type(torch.FloatTensor)


def call_builtin(
    recorder: GraphRecorder, values: ExampleValues, function: Any, args: Any, kwargs: Any
) -> Any:
    """The result of the call, or ``NotImplemented`` if the function itself can be called."""
    arithmetic = values.arithmetic
    if function in CLOCKS:
        return arithmetic.read_clock(function)
    if function is torch.cond:
        return _cond(*args, **kwargs)
    if kwargs or not args:
        return NotImplemented
    if function is type and type(args[0]) is TracedObject:
        return args[0].__class__
    if function in (torch.finfo, torch.iinfo) and type(args[0]) is TracedObject:
        return _limits(recorder, values, function, args[0])
    if function is type and type(args[0]) in TRACED:
        arithmetic.fix_type(args[0])
        return args[0].__class__
    if function is isinstance and len(args) == 2:
        _guard_class(recorder, values, *args)
    elif function is len and isinstance(args[0], Tensor) and _unguarded_rank(args[0]):
        return args[0].size(0)
    elif any(function is conversion for conversion in _CONVERTING_BUILTINS) and len(args) == 1:
        return _convert(values, function, args[0])
    elif function in (min, max):
        items = tuple(args[0]) if len(args) == 1 else args
        return (
            arithmetic.apply(function, items)
            if len(items) > 1 and _are_numbers(items)
            else function(items)
        )
    elif getattr(function, "__module__", None) == "math" and function is not math.prod:
        items = tuple(arg.item() if isinstance(arg, Tensor) else arg for arg in args)
        if _are_numbers(items):
            return arithmetic.apply(function, items)
    return NotImplemented


def _limits(recorder: GraphRecorder, values: ExampleValues, function: Any, dtype: Any) -> Any:
    """``torch.finfo(x.dtype)``, whose ``min`` and ``eps`` follow the dtype."""
    with recorder.paused():
        node = recorder.helper(function, values.node_of(dtype))
        on_read = functools.partial(read, dtype)
        return values.stand_in_for(
            _Limits(recorder, values, function(value_of(dtype)), node, on_read)
        )


class _Limits(Source):
    def __init__(self, recorder: GraphRecorder, values: ExampleValues, *args: Any) -> None:
        super().__init__(recorder, *args)
        self._values = values

    def attribute(self, name: str) -> Any:
        if type(number := getattr(self.value, name)) not in (int, float):
            return super().attribute(name)
        node = self.recorder.helper(getattr, self.node, name)
        self._values.note_value(node, number)
        return self._values.arithmetic.number(number, node)


def _convert(values: ExampleValues, function: Any, value: Any) -> Any:
    number: Any = value.item() if isinstance(value, Tensor) else value
    if type(number) not in (TracedInt, TracedFloat):
        return function(number)
    conversion = _CONVERTING_BUILTINS[function]
    has_that_type = (type(number) is TracedInt) == (conversion is torch.sym_int)
    if has_that_type and values.arithmetic.has_fixed_type(number):
        return number
    return values.arithmetic.apply(conversion, (number,))


def _guard_class(recorder: GraphRecorder, values: ExampleValues, value: Any, classes: Any) -> None:
    """Guard what decides ``isinstance(value, classes)``."""
    if type(value) in TRACED and isinstance(0, classes) != isinstance(0.0, classes):
        values.arithmetic.fix_type(value)
    elif isinstance(value, Tensor) and _TensorType in map(type, leaves_of(classes)):
        value.type()  # Its result is guarded, like any string.
    elif isinstance(value, Tensor) and not issubclass(Tensor, classes):
        node = values.tensors.nodes.get(value)
        is_input = node is not None and node.op == "placeholder"
        for kind in (k for k in leaves_of(classes) if node and _needs_a_guard(k, is_input)):
            asked = recorder.helper(isinstance, node, recorder.constant(kind).node)
            recorder.guard(asked, "bool", isinstance(value, kind), stays=True)


def _needs_a_guard(kind: Any, is_input: bool) -> bool:
    """PyTorch's own classes, such as ``FakeTensor``, get none, as a compiler changes them."""
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        return False
    return is_input if issubclass(kind, nn.Parameter) else not kind.__module__.startswith("torch")


def _are_numbers(items: tuple[Any, ...]) -> bool:
    return all(isinstance(item, int | float) for item in items)


def _unguarded_rank(tensor: Tensor) -> int:
    with without_torch_function():
        return tensor.ndim


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)
