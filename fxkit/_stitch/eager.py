"""Record the calls of PyTorch that run eagerly between Dynamo's graphs."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxkit._compat import stitching as dynamo
from fxkit._compat.stitching import disabled, never_compiled
from fxkit._graph import runtime
from fxkit._objects.functions import surroundings
from fxkit._stitch.modes import Modes
from fxkit._stitch.numbers import is_number, leaves, map_leaves, plain
from fxkit._stitch.recorder import Recorder
from fxkit._stitch.tape import refusal

#: Facts about a tensor that follow from the guards on the inputs, unless its size is in doubt.
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "nbytes", "is_same_size"}
_STRIDES = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_KINDS = {
    *("dim", "ndimension", "element_size", "get_device", "result_type", "data_ptr", "__dir__"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_neg"),
}
#: Python insists on a plain number from these, so it can only be guarded.
_CONVERSIONS: dict[str, Any] = {"__int__": int, "__index__": int, "__float__": float}
#: These give a bool, so they serve a guard and belong to no piece.
_TESTS = {"equal", "allclose", "is_nonzero", "__contains__"}
_ESCAPES = {
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "storage"),
    *("untyped_storage", "__reduce_ex__", "__deepcopy__", "grad_fn"),
}
#: The modules whose frames lie between a call and the mode that sees it.
_IN_BETWEEN = (__name__, "torch._dynamo", "torch._compile", "torch.overrides", "torch.random")


class Call(NamedTuple):
    """A call as a node spells it."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    op: str = "call_function"


class EagerWatcher:
    """Sees Python's calls with a function mode, and those of C++ with a dispatch mode."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._tape = recorder, recorder.tape
        #: While a call is recorded as a whole, the ids of the values that it was given.
        self.given: set[int] | None = None
        self.function_mode = recorder.mode = _Functions(self._see_function)
        self.dispatch_mode = _Operators(self._see_operator)

    @disabled
    def _see_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, tape = self._recorder, self._tape
        if not recorder.is_recording or _is_checkpoint_machinery():
            if self.given is not None:
                self.refuse_computed(leaves((args, kwargs)))
            return function(*plain(args), **plain(kwargs))
        name = _name_of(function)
        if name in ("__repr__", "__format__"):
            return recorder.show(format if name == "__format__" else repr, *args)
        with recorder.step():
            if name in _ESCAPES:
                raise refusal(f"`{name}` takes a tensor where no graph can follow it.")
            if name == "__bool__":
                tape.guard(args[0], "bool", truth := function(*args))
                return truth
            if name in _CONVERSIONS:
                value, recorder.converts_tensors = function(*args), True
                tape.guard(tape.add(_CONVERSIONS[name], args), "value", value)
                return value
            if name in _TESTS:
                truth = function(*plain(args), **plain(kwargs))
                return recorder.follow(truth, tape.add(*_spelled(function, name, args, kwargs)))
            if name == "register_hook":
                return self._register_hook(*args, **kwargs)
            return self._call(function, name, args, kwargs)

    def _register_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Any:
        self.refuse_closures([hook])
        self._tape.add(runtime.register_hook, (tensor, hook))
        handle: Any = tensor.register_hook(hook)

        def remove() -> None:
            if self._recorder.is_recording:
                raise refusal("the model removes a gradient hook again.", "Do not register it.")
            type(handle).remove(handle)

        handle.remove = disabled(remove)
        return handle

    @disabled
    def _see_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if not recorder.is_recording or _is_checkpoint_machinery():
            return operator(*args, **kwargs)
        with recorder.step():
            if operator is torch.ops.aten.lift_fresh.default:  # A tensor made of Python's data.
                fresh = Call(torch.clone, (args[0].clone(),), {})
                return self.record(fresh, lambda: args[0], recorder.modes(), is_unsure=False)
            is_cut_off = recorder.grad and not torch.is_grad_enabled()
            if is_cut_off and any(getattr(one, "requires_grad", False) for one in leaves(args)):
                raise refusal("C++ code with a backward of its own runs between two graphs.")
            result = self._call(operator, "", args, kwargs)
            return map_leaves(lambda one: recorder.pin(one) if is_number(one) else one, result)

    def _call(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = leaves((args, kwargs))
        run = functools.cache(lambda: function(*plain(args), **plain(kwargs)))
        if name in _SIZES | _STRIDES:
            self._recorder.relies_on_strides |= name in _STRIDES
            for operand in operands:
                if is_number(operand):
                    self._recorder.pin(operand)
                elif isinstance(operand, Tensor):
                    self._tape.fix_size(operand)
            return run()
        takes_values = any(isinstance(one, Tensor) or is_number(one) for one in operands)
        may_be_fact = name in _KINDS or function.__name__ == "__get__" or not takes_values
        if may_be_fact and not any(map(torch.is_tensor, leaves(run()))):
            self._recorder.note_grad_mode()
            return run()

        self.refuse_closures(operands)
        is_unsure = any(is_number(one) or self._tape.has_unsure_size(one) for one in operands)
        is_unsure = is_unsure or not dynamo.sizes_follow_from_sizes(function, (args, kwargs))
        call = _spelled(function, name, args, kwargs)
        return self.record(call, run, self._recorder.modes(), is_unsure)

    def record(self, call: Call, run: Callable[[], Any], modes: Modes, is_unsure: bool) -> Any:
        """Add the call to an eager piece. ``is_unsure``: its sizes may depend on values."""
        tape = self._tape
        stretch = tape.stretch(modes)
        node = tape.add_to(stretch, *call)
        result = tape.noting_writes(stretch, (call.args, call.kwargs), run)
        for tensor in filter(torch.is_tensor, leaves(result) if is_unsure else ()):
            tape.doubt_size(tensor)
        return self._recorder.follow(result, node)

    def refuse_computed(self, values: list[Any]) -> None:
        for value in values:
            if self._tape.is_computed(value) and id(value) not in (self.given or ()):
                raise refusal(
                    "a box, a hook or an autograd.Function uses a computed value that is not among "
                    "its arguments.",
                    "Pass it as an argument.",
                )

    def refuse_closures(self, operands: list[Any]) -> None:
        """A callback, such as a gradient hook, would see this call's values for ever."""
        for operand in operands:
            if isinstance(operand, functools.partial):
                self.refuse_computed(leaves((operand.args, operand.keywords)))
            elif isinstance(operand, types.FunctionType):
                around = dict(surroundings(operand))
                self.refuse_computed(leaves((operand.__defaults__, around)))


def _name_of(function: Any) -> str:
    is_property = function.__name__ in ("__get__", "__set__")
    owner = function.__self__ if is_property else function
    return str(getattr(owner, "fget", owner).__name__)


def _spelled(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if function.__name__ == "__get__":
        return Call(getattr, (args[0], name), {})
    if function.__name__ == "__set__":
        return Call(runtime.store, (args[0], name, args[1]), {})
    is_method = "Tensor" in getattr(function, "__qualname__", "").partition(".")[0]
    if name and is_method and args and isinstance(args[0], Tensor) and hasattr(Tensor, name):
        return Call(name, args, kwargs, "call_method")
    return Call(function, args, kwargs)


def _is_checkpoint_machinery() -> bool:
    """Whether PyTorch's checkpoint makes this call for itself, as it will again in the graph."""
    frame: Any = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_IN_BETWEEN):
        frame = frame.f_back
    return bool(frame) and frame.f_code.co_filename == torch.utils.checkpoint.__file__


class _Functions(TorchFunctionMode):
    def __init__(self, see: Callable[..., Any]) -> None:
        super().__init__()
        self._see = see

    @never_compiled
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It looks in here when there are other modes too.
            return function(*args, **(kwargs or {}))
        return self._see(function, args, kwargs or {})


class _Operators(dynamo.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, see: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._see(operator, args, kwargs or {})
