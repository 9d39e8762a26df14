"""What Python reads from a tensor: sizes and numbers stay traced, and the rest is guarded."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._graph import runtime
from fxkit._tracers.example.facts import NO_INPUTS
from fxkit._tracers.example.numbers import TRACED, TracedFloat, TracedInt, plain
from fxkit._tracers.recording.interception import call_sites
from fxkit._tracers.recording.node_meta import leaves_of

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

_LEAVING = (
    "numpy __array__ __dlpack__ __cuda_array_interface__ untyped_storage storage __reduce_ex__"
)
_PROPERTIES = (
    "layout is_cuda is_cpu is_mps is_xpu is_xla is_meta is_sparse is_sparse_csr is_nested "
    "is_quantized is_mkldnn is_leaf itemsize"
)
_CONVERSIONS = ("__int__", "__index__", "__float__", "__bool__")
#: How each conversion of a number is written in a graph.
_SYMBOLIC: dict[Any, Any] = {int: torch.sym_int, float: torch.sym_float}
_SYMBOLIC |= {one: one for one in _SYMBOLIC.values()}
#: The class of ``torch.FloatTensor`` and its kin.
_TensorType = type(torch.FloatTensor)


class _Passed(NamedTuple):
    """A dtype or a device that seems to be on its way straight into a call."""

    frame: FrameType
    offsets: list[int]
    value: Any
    guard: fx.Node


class Reading:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run
        self._passed: list[_Passed] = []
        self._known_ranks: set[fx.Node] = set()
        #: Each takes the call's name, its caller, and a function that gives its result.
        self.handlers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("shape", "size", "numel", "nelement"), self._size),
            **dict.fromkeys(("dim", "ndim", "ndimension"), self._rank),
            **dict.fromkeys(("dtype", "device"), self._dtype_or_device),
            **dict.fromkeys(_PROPERTIES.split(), self._property),
            **dict.fromkeys(("requires_grad", "grad_fn"), self._requires_grad),
            **dict.fromkeys(("__int__", "__index__", "__float__", "__len__"), self._plain_number),
            **dict.fromkeys(("__repr__", "__format__"), self._text),
            **dict.fromkeys(_LEAVING.split(), self._leave_pytorch),
            **dict.fromkeys(("__bool__", "is_nonzero"), self._truth),
            "__deepcopy__": self._deepcopy,
            "register_hook": self._register_hook,
        }

    def read(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        """The model may catch an error, and so learn something that needs a guard."""
        try:
            return self.handlers[name](name, caller, func, args, kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if name in ("size", "__len__"):
                self._fix_rank(self._run.node_of(args[0]), "ndim")
            elif name in _CONVERSIONS:
                self._run.note_failure(error)
            raise

    # Ranks.

    def _size(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        run = self._run
        node, value = run.node_of(args[0]), func(*plain(args), **plain(kwargs))
        if run.facts[node].has_fixed_shape and not run.holds_traced((args[1:], kwargs)):
            return value
        if name == "shape":
            return run.arithmetic.of_tensor(node, getattr, ("shape",), value)
        rest = run.tracer.create_arg((*args[1:], *kwargs.values()))
        return run.arithmetic.of_tensor(node, "size" if name == "size" else "numel", rest, value)

    def _rank(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        self._fix_rank(self._run.node_of(args[0]), "ndim")
        return func(*args)

    def fix_rank_of_shape(self, shape: fx.Node) -> None:
        is_of_tensor = shape.target in (getattr, "size")
        self._fix_rank(*((shape.all_input_nodes[0], "ndim") if is_of_tensor else (shape, "len")))

    def knows_rank_of_shape(self, shape: fx.Node) -> bool:
        return (
            shape.target in (getattr, "size")
            and self._open_ranks(shape.all_input_nodes[0]) == NO_INPUTS
        )

    def _open_ranks(self, node: fx.Node) -> frozenset[fx.Node] | None:
        inputs = self._run.facts[node].rank_from
        return inputs and inputs - self._known_ranks

    def _fix_rank(self, node: fx.Node, aspect: str) -> None:
        """Where one input decides the rank, guard that: then one guard serves the whole model."""
        run, inputs = self._run, self._open_ranks(node)
        if inputs != NO_INPUTS:
            guarded = next(iter(inputs)) if inputs and len(inputs) == 1 else node
            aspect = "ndim" if guarded is not node else aspect
            run.guard(guarded, aspect, run.rank_of(guarded))
            self._known_ranks.add(guarded)
        run.facts[node].rank_from = NO_INPUTS

    # Dtypes, devices and the like.

    def _property(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        run, value = self._run, func(*args)
        if run.facts[node := run.node_of(args[0])].depends_on:
            run.guard(node, name, value)
        return value

    def _dtype_or_device(
        self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any
    ) -> Any:
        """The guard is taken back if the value turns out to go nowhere but into a tensor call."""
        run, value = self._run, func(*args)
        node = run.node_of(args[0])
        if not run.facts[node].depends_on:
            return value
        is_new = not run.is_guarded(node, name)
        guard = run.guard(node, name, value)
        self._passed = [one for one in self._passed[-8:] if one.guard is not guard]
        consumer = bytecode.consuming(caller) if is_new else ()
        if consumer and bytecode.is_call(consumer[0]) and bytecode.current(caller).argval == name:
            self._passed.append(_Passed(caller, [one.offset for one in consumer], value, guard))
        return value

    def with_passed_values(self, caller: FrameType, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """In ``torch.zeros(n, device=x.device)``, pass the node of ``x.device``."""
        if not self._passed:
            return args, kwargs
        if caller.f_code is torch.overrides.handle_torch_function.__code__:
            caller = (caller.f_back and caller.f_back.f_back) or caller
        here = [
            one for one in self._passed if one.frame is caller and caller.f_lasti in one.offsets
        ]
        self._passed = [one for one in self._passed if not any(one is other for other in here)]
        for one in here:
            places = [value for value in (*args, *kwargs.values()) if value is one.value]
            if len(places) == 1 and sum(other.value is one.value for other in here) == 1:
                tensor, name = one.guard.args[:2]
                self._run.retract(one.guard)
                proxy = self._run.attribute_of(tensor, name, one.value)
                args = tuple(proxy if value is one.value else value for value in args)
                kwargs = {
                    key: proxy if value is one.value else value for key, value in kwargs.items()
                }
        return args, kwargs

    def forget(self) -> None:
        self._passed.clear()

    def _requires_grad(
        self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any
    ) -> Any:
        run = self._run
        if run.facts[node := run.node_of(args[0])].depends_on:
            run.state.ask_grad()
            run.guard(node, "requires_grad", args[0].requires_grad)
        value = func(*args)
        uses = bytecode.consuming(caller) if name == "grad_fn" else ()
        if any(str(one.argval).startswith("register") for one in uses):
            raise run.refusal("A graph cannot replay a hook on grad_fn.", "Use register_hook.")
        return value

    # Values.

    def _truth(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> bool:
        return self.decide(self._run.node_of(args[0]), func(*args), is_tensor=True)

    def decide(self, node: fx.Node, outcome: bool, *, is_tensor: bool = False) -> bool:
        """Python is about to act on the truth of a value."""
        run = self._run
        if run.facts[node].depends_on and (is_tensor or not run.is_guarded(node, "bool")):
            frame = next(run.frames(), None)
            if frame is None or run.take_assert(node, frame, outcome) is None:
                run.guard(node, "bool", outcome, once=not is_tensor)
        return outcome

    def _plain_number(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        """Python insists on a plain number here."""
        func(*args)
        with self._run.resumed():
            number = args[0].size(0) if name == "__len__" else args[0].item()
            return float(number) if name == "__float__" else int(number)

    def _text(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        run = self._run
        node, sink = run.node_of(args[0]), run.text.sink()
        if sink == "print":
            return run.text.mark(node, f":{args[1]}" if args[1:] else "!r")
        if sink == "other" and run.facts[node].depends_on:
            if name == "__format__" and args[0].ndim == 0 and type(args[0].item()) is int:
                with run.resumed():  # An index that becomes a key, as that of an expert does.
                    return format(int(args[0].item()), args[1])
            raise run.refusal("The model makes a string of a tensor, and does more than print it.")
        return func(*args, **kwargs)

    def _leave_pytorch(
        self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any
    ) -> Any:
        run = self._run
        if name not in ("numpy", "__array__") or run.facts[run.node_of(args[0])].depends_on:
            where = "NumPy" if name in ("numpy", "__array__") else name
            raise run.refusal(
                f"The model hands a traced tensor to {where}, where no graph can follow."
            )
        array = func(*args, **kwargs).copy()
        array.flags.writeable = kwargs.get("copy") is True  # A write would not reach the graph.
        return array

    def _deepcopy(self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any) -> Any:
        return self._run.call("call_function", copy.deepcopy, args[:1], {})

    def _register_hook(
        self, name: str, caller: FrameType, func: Any, args: Any, kwargs: Any
    ) -> Any:
        run = self._run
        if not args[0].requires_grad:
            return func(*args, **kwargs)  # It raises.
        run.effect(runtime.register_hook, *run.tracer.create_arg((*args, *kwargs.values())))
        return _Handle(run)

    # Built-in functions.

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The call, kept dynamic, or ``NotImplemented`` if there is nothing special to do."""
        arithmetic = self._run.arithmetic
        if function in call_sites.CLOCKS:
            return arithmetic.read_clock(function)
        if function is torch.cond:
            return _cond(*args, **kwargs)
        if kwargs or not args:
            return NotImplemented
        if function is type and type(args[0]) in TRACED:
            arithmetic.fix_type(args[0])
            return args[0].__class__
        if function is isinstance and len(args) == 2:
            self._guard_class(*args)
        if function is len:
            return (
                args[0].size(0)
                if isinstance(args[0], Tensor) and not _is_scalar(self._run, args[0])
                else NotImplemented
            )
        if any(function is one for one in _SYMBOLIC) and len(args) == 1:
            number: Any = args[0].item() if isinstance(args[0], Tensor) else args[0]
            if type(number) not in (TracedInt, TracedFloat):
                return function(number)
            convert = _SYMBOLIC[function]
            has_type = (type(number) is TracedInt) == (convert is torch.sym_int)
            if has_type and arithmetic.has_fixed_type(number):
                return number
            return arithmetic.apply(convert, (number,))
        if function in (min, max):
            items = tuple(args[0]) if len(args) == 1 else args
            if len(items) > 1 and all(isinstance(one, int | float) for one in items):
                return arithmetic.apply(function, items)
            return function(items)
        if getattr(function, "__module__", None) == "math" and function is not math.prod:
            items = tuple(one.item() if isinstance(one, Tensor) else one for one in args)
            if all(isinstance(one, int | float) for one in items):
                return arithmetic.apply(function, items)
        return NotImplemented

    def _guard_class(self, value: Any, classes: Any) -> None:
        """Guard what decides ``isinstance(value, classes)``."""
        run = self._run
        if type(value) in TRACED and isinstance(0, classes) != isinstance(0.0, classes):
            run.arithmetic.fix_type(value)
        elif isinstance(value, Tensor) and _TensorType in map(type, leaves_of(classes)):
            value.type()  # Its result is guarded, like any string.


def _is_scalar(run: ExampleRun, tensor: Tensor) -> bool:
    with run.paused():
        return tensor.ndim == 0


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)


class _Handle:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run

    def remove(self) -> None:
        if vars(self._run):
            raise self._run.refusal("A graph cannot replay the removal of a gradient hook.")
