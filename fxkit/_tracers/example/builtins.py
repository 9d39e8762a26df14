"""Keep ``len``, ``int``, ``min``, ``math.sqrt`` and their like dynamic, in a run on an example.

The stand-ins of ``call_sites`` end up here. The run is not paused, so a tensor's ``size`` or
``item`` is recorded as if the model had called it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat.watching import without_torch_function
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.example.values.numbers import TRACED, TracedFloat, TracedInt
from fxkit._tracers.recording.interception.call_sites import CLOCKS
from fxkit._tracers.recording.interception.objects import Source, TracedObject, read, value_of
from fxkit._tracers.recording.node_meta import leaves_of
from fxkit._tracers.recording.recorder import GraphRecorder

#: How each conversion of a number is written in a graph, so that export keeps it symbolic.
_CONVERSIONS: dict[Any, Any] = {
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
    elif function is len and isinstance(args[0], Tensor) and _rank(args[0]):
        return args[0].size(0)
    elif any(function is conversion for conversion in _CONVERSIONS) and len(args) == 1:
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
    conversion = _CONVERSIONS[function]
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
    """PyTorch's own classes, such as ``FakeTensor``, get none: a compiler would change the answer."""
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        return False
    return is_input if issubclass(kind, nn.Parameter) else not kind.__module__.startswith("torch")


def _are_numbers(items: tuple[Any, ...]) -> bool:
    return all(isinstance(item, int | float) for item in items)


def _rank(tensor: Tensor) -> int:
    with without_torch_function():
        return tensor.ndim


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)
