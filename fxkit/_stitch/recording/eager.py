"""Record the calls of PyTorch that run eagerly between Dynamo's graphs.

A function mode sees the calls that Python makes, and a dispatch mode the operators that C++ runs by
itself, as in ``torch.Tensor([1.0])``. What is recorded depends on what the call tells Python::

    x.relu()     # Nothing: a node in an eager piece.
    x.item()     # A number: a node, and the model gets a traced number.
    bool(x)      # Something about values: a guard.
    x.shape      # Something about sizes: see `_read_sizes`.
    x.dtype      # What follows from the guards on the inputs: no node.
    x.numpy()    # Everything, out of sight: refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from fxkit._compat.stitching.eager import shapes_follow_from_shapes
from fxkit._compat.stitching.frames import disabled, never_compiled
from fxkit._compat.watching import FunctionWatcher, OperatorWatcher
from fxkit._graph import runtime
from fxkit._objects.functions import surroundings
from fxkit._stitch.modes import Modes
from fxkit._stitch.node_meta import IS_DISPOSABLE
from fxkit._stitch.recording.flat_graph import Call, refusal
from fxkit._stitch.recording.numbers import is_traced_number, leaves, plain
from fxkit._stitch.recording.recorder import Recorder
from fxkit._tracers.recording.torch_calls import split_call

# PyTorch's functions, methods and properties, by what they tell Python about a tensor.
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "nbytes", "is_same_size"}
_STRIDES = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_RANK = {"dim", "ndim", "ndimension"}
_DTYPE_OR_DEVICE = {
    *("element_size", "get_device", "result_type", "data_ptr", "__dir__"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_neg"),
}
_PREDICATES = {"equal", "allclose", "is_nonzero", "__contains__"}
#: Python insists on a plain number from these, so it can only be guarded.
_CONVERSIONS: dict[str, Any] = {"__int__": int, "__index__": int, "__float__": float}
_TEXT: dict[str, Any] = {"__repr__": repr, "__format__": format}
_ESCAPES = {
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "storage"),
    *("untyped_storage", "__reduce_ex__", "__deepcopy__", "grad_fn"),
}
#: The modules whose frames can lie between a call and the mode that sees it.
_IN_BETWEEN = (
    *(__name__, OperatorWatcher.__module__),
    *("torch._dynamo", "torch._compile", "torch.overrides", "torch.random"),
)


class EagerCalls:
    """Adds eager calls to a recording."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._flat, self._sizes = recorder, recorder.flat, recorder.sizes
        #: While an opaque call runs, the ids of the values that it was given.
        self._opaque_operands: set[int] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record this thread's eager calls for the length of a block."""
        functions, operators = _FunctionMode(self._on_function), OperatorWatcher(self._on_operator)
        with functions.in_this_thread(), operators.in_this_thread():
            yield

    @disabled
    def _on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, flat = self._recorder, self._flat
        run = functools.cache(lambda: function(*plain(args), **plain(kwargs)))
        if not recorder.is_recording or _is_checkpoint_machinery():
            if self._opaque_operands is not None:
                self._refuse_captured(leaves((args, kwargs)))
            return run()
        op, target, name, node_args = split_call(function, args, None)
        if name in _TEXT:
            return recorder.to_text(_TEXT[name], *args)
        with recorder.step():
            if name in _ESCAPES:
                raise refusal(f"`{name}` takes a tensor where no graph can follow it.")
            if name == "register_hook":
                return self._register_hook(*args, **kwargs)
            if name == "__bool__":
                flat.guard(args[0], "bool", run())
                return run()
            if name in _CONVERSIONS:
                recorder.findings.converts_tensors = True
                flat.guard(flat.add(_CONVERSIONS[name], *args), "value", run())
                return run()
            call = Call(target, node_args, kwargs, op)
            if name in _PREDICATES:
                return recorder.bind_result(run(), flat.add_call(call, None))
            if name in _SIZES or name in _STRIDES:
                return self._read_sizes(name, call, run)
            if name in _RANK:
                self._sizes.guard_rank(args[0])
                return run()
            may_be_constant = name in _DTYPE_OR_DEVICE or target is getattr
            return self._record_function(function, call, args, run, may_be_constant)

    @disabled
    def _on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        run = functools.cache(lambda: operator(*args, **kwargs))
        if not recorder.is_recording or _is_checkpoint_machinery():
            return run()
        with recorder.step():
            if operator is torch.ops.aten.lift_fresh.default:  # A tensor made of Python's data.
                fresh = Call(torch.clone, (self._flat.constant_like(args[0]),))
                return self.record(fresh, lambda: args[0], recorder.modes(), may_vary=False)[1]
            is_cut_off = recorder.outer_grad_mode and not torch.is_grad_enabled()
            if is_cut_off and any(getattr(leaf, "requires_grad", False) for leaf in leaves(args)):
                raise refusal("C++ code with a backward of its own runs between two graphs.")
            result = self._record_function(operator, Call(operator, args, kwargs), args, run, False)
            for number in filter(is_traced_number, leaves(result)):
                recorder.specialize(number)  # It goes back to C++.
            return plain(result)

    def _record_function(
        self,
        function: Any,
        call: Call,
        args: tuple[Any, ...],
        run: Callable[[], Any],
        may_be_constant: bool,
    ) -> Any:
        """Record a call, unless its result is the same for every input that passes the guards."""
        operands = leaves((args, call.kwargs))
        has_number = any(map(is_traced_number, operands))
        has_tensor = any(map(torch.is_tensor, operands))
        may_be_constant = may_be_constant or not (has_number or has_tensor)
        if may_be_constant and not any(map(torch.is_tensor, leaves(run()))):
            self._recorder.note_grad_mode()  # This may have been `set_grad_enabled`.
            return run()
        self.refuse_closures(operands)
        may_vary = (
            has_number
            or any(map(self._sizes.varies, operands))
            or not shapes_follow_from_shapes(function, args, call.kwargs or {})
        )
        return self.record(call, run, self._recorder.modes(), may_vary)[1]

    def record(
        self, call: Call, run: Callable[[], Any], modes: Modes, may_vary: bool
    ) -> tuple[fx.Node, Any]:
        """Add a call to an eager piece, and return its node and its result.

        With ``may_vary``, the tensors in that result have no fixed shapes.
        """
        segment = self._flat.segment_for(modes)
        node = self._flat.add_call(call, segment)
        result = self._flat.run_noting_writes(segment, (call.args, call.kwargs), run)
        result = self._recorder.bind_result(result, node)
        if may_vary:
            for tensor in filter(torch.is_tensor, leaves(result)):
                self._sizes.mark_varying(tensor)
        return node, result

    # Sizes.

    def _read_sizes(self, name: str, call: Call, run: Callable[[], Any]) -> Any:
        """Answer a question about sizes or strides: with traced numbers, or under a guard."""
        operands = leaves((call.args, call.kwargs))
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        for tensor in tensors:
            self._sizes.note_look(tensor)
        if self._sizes.dynamic:
            # Dynamo's code reads a carrier's size, to pass the number to a graph.
            if (carried := self._sizes.carried_node(tensors[0])) is not None:
                is_number = name == "size" and call.args[1:] == (0,)
                return (
                    self._recorder.bind_result(run(), carried, is_size=True) if is_number else run()
                )
            if any(map(self._sizes.varies, tensors)):
                return self._trace_sizes(name, call, run())
        self._recorder.findings.relies_on_strides |= name in _STRIDES
        for tensor in tensors:
            self._sizes.guard_shape(tensor)
        for number in filter(is_traced_number, operands):
            self._recorder.specialize(number)
        return run()

    def _trace_sizes(self, name: str, call: Call, answer: Any) -> Any:
        """The answer about a tensor that varies, with a node for each number in it."""
        tensor = call.args[0] if call.args else None
        if name == "__len__":
            return int(self._trace_size(Call("size", (tensor, 0), op="call_method"), answer))
        if name == "dim_order" or not isinstance(answer, tuple):
            return self._trace_size(call, answer)
        assert isinstance(tensor, Tensor)
        self._sizes.guard_rank(tensor)
        method = "stride" if name == "stride" else "size"
        return type(answer)(
            [
                self._trace_size(Call(method, (tensor, dim), op="call_method"), size)
                for dim, size in enumerate(answer)
            ]
        )

    def _trace_size(self, call: Call, answer: Any) -> Any:
        node = self._flat.add_call(call, self._flat.segment_for(self._recorder.modes()))
        node.meta[IS_DISPOSABLE] = True
        return self._recorder.bind_result(answer, node, is_size=True)

    # Python that the graph will run again: hooks, callbacks, boxes and Functions.

    def _register_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> Any:
        self.refuse_closures([hook])
        self._flat.add(runtime.register_hook, tensor, hook)
        handle: Any = tensor.register_hook(hook)

        def remove() -> None:
            if self._recorder.is_recording:
                raise refusal("the model removes a gradient hook again.", "Do not register it.")
            type(handle).remove(handle)

        handle.remove = disabled(remove)
        return handle

    @contextlib.contextmanager
    def allowing_only(self, operands: list[Any]) -> Iterator[None]:
        """While an opaque call runs, refuse its use of any computed value but these."""
        self._opaque_operands = set(map(id, operands))
        try:
            yield
        finally:
            self._opaque_operands = None

    def refuse_closures(self, operands: list[Any]) -> None:
        """Refuse a callback that holds a computed tensor, which every later call would see."""
        for operand in operands:
            if isinstance(operand, functools.partial):
                self._refuse_captured(leaves((operand.args, operand.keywords)))
            elif isinstance(operand, types.FunctionType):
                self._refuse_captured(leaves((operand.__defaults__, dict(surroundings(operand)))))

    def _refuse_captured(self, values: list[Any]) -> None:
        """Refuse the computed tensors among values that a graph keeps as they are now."""
        for value in values:
            if not self._flat.is_computed(value) or id(value) in (self._opaque_operands or ()):
                continue
            if is_traced_number(value):
                self._recorder.specialize(value)
                continue
            raise refusal(
                "a box, a hook or an autograd.Function uses a computed value that is not among "
                "its arguments.",
                "Pass it as an argument.",
            )


def _is_checkpoint_machinery() -> bool:
    """Whether PyTorch's checkpoint makes this call for itself, as it will again in the graph."""
    frame: types.FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_IN_BETWEEN):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == torch.utils.checkpoint.__file__


class _FunctionMode(FunctionWatcher):
    """Unlike its base, it lets the listener make the call, so that the result can be replaced."""

    def __init__(self, listener: Callable[..., Any]) -> None:
        super().__init__(before=lambda function, args: None)
        self._listener = listener

    @never_compiled
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It looks in here when there are other modes too.
            return function(*args, **(kwargs or {}))
        return self._listener(function, args, kwargs or {})
