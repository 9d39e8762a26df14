"""The three ways in which a run sees what this thread does, and the switch that pauses them.

A ``TorchFunctionMode`` sees the calls that become nodes. A dispatch mode sees the operators that
run without such a call, from C++. A ``CallMonitor`` sees which Python functions start. All three
are paused while the tracer does its own work, and while a leaf or a box runs.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from fxkit._compat import bytecode, tracing
from fxkit._compat.monitoring import CallMonitor
from fxkit._compat.tracing import is_mutating_operator
from fxkit._compat.watching import OperatorWatcher
from fxkit._graph import runtime
from fxkit._operators.built_ins import box_of_built_in
from fxkit._state.thread import this_thread, thread_state

_PAUSED_ALREADY = contextlib.nullcontext()


class Observers:
    """The modes and the monitor of one run."""

    def __init__(self, tracer: Any, listener: Any, monitor: CallMonitor) -> None:
        self.tracer, self.listener, self.monitor = tracer, listener, monitor
        self.function_mode = _FunctionMode(self)
        self.dispatch_mode = OperatorWatcher(self._on_operator)
        #: If set, these two are called just after each pause begins and just before it ends.
        self.around_pauses: tuple[Callable[[], object], Callable[[], object]] | None = None

    def observe(self, function: Callable[[], None]) -> None:
        """Call a function with all three on."""
        with (
            thread_state(tracer=self.tracer),
            self.function_mode,
            self.dispatch_mode.in_this_thread(),
        ):
            self.monitor.call(function)

    def is_on(self) -> bool:
        """Whether this thread is in the run, and the run is not paused."""
        return this_thread.tracer is self.tracer

    def is_recording(self) -> bool:
        """Whether the calling code is traced code: not paused, and not typed into a debugger."""
        return this_thread.tracer is self.tracer and not self.monitor.is_debugger_running()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """A block in which code runs as in eager mode, unrecorded."""
        return _PAUSED_ALREADY if this_thread.tracer is None else _Pause(self)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A block inside a pause in which calls of PyTorch are recorded again."""
        with thread_state(tracer=self.tracer), self.function_mode:
            yield

    def _on_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_recording():
            return operator(*args, **kwargs)
        with self.paused():
            return self.listener.on_operator(operator, args, kwargs)


class _Pause:
    """There are several for each node, so this is a class and no generator."""

    __slots__ = ("_observers", "_state")

    def __init__(self, observers: Observers) -> None:
        self._observers = observers

    def __enter__(self) -> None:
        observers = self._observers
        self._state = (
            observers.monitor.stop(),
            this_thread.tracer,
            tracing.take_off_dispatch_mode(observers.dispatch_mode),
            tracing.take_off_function_mode(observers.function_mode),
        )
        this_thread.tracer = None
        if observers.around_pauses:
            observers.around_pauses[0]()

    def __exit__(self, *error: object) -> None:
        observers = self._observers
        if observers.around_pauses:
            observers.around_pauses[1]()
        had_monitor, this_thread.tracer, had_dispatch_mode, had_function_mode = self._state
        if had_function_mode:
            tracing.put_on_function_mode(observers.function_mode)
        if had_dispatch_mode:
            tracing.put_on_dispatch_mode(observers.dispatch_mode)
        if had_monitor:
            observers.monitor.start()


class _FunctionMode(TorchFunctionMode):
    def __init__(self, observers: Observers) -> None:
        super().__init__()
        self._observers = observers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observers = self._observers
        if not observers.is_recording():
            return observers.listener.on_unrecorded_function(func, args, kwargs or {})
        if box := box_of_built_in(func):
            return box(*args, **(kwargs or {}))
        with _Pause(observers):
            return observers.listener.on_torch_function(func, args, kwargs or {}, sys._getframe(1))


# Spell a call that reaches `__torch_function__` as a node, as symbolic tracing would.
#
# `x + 1` and `x.add(1)` both arrive as `Tensor.add`, and `x.T` as the `__get__` of a
# descriptor. They become `operator.add(x, 1)`, the method `x.add(1)` and `getattr(x, "T")`.


#: The names in ``operator`` of Python's binary operators, each of which has a form like ``+=``.
BINARY_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("lshift", "rshift", "and_", "or_", "xor"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: The functions behind ``+=`` and its kin, by their names.
AUGMENTED = {
    name: getattr(operator, name) for name in (f"i{name.rstrip('_')}" for name in BINARY_OPERATORS)
}
SEEDING = "A graph cannot replay the seeding of this generator."

_OPERATORS = frozenset(
    {*BINARY_OPERATORS, *COMPARISONS, *AUGMENTED, "neg", "pos", "invert", "getitem", "setitem"}
)
#: Where a tensor's method has another name than Python's operator.
_OPERATOR_NAMES = {
    "div": "truediv",
    "idiv": "itruediv",
    "remainder": "mod",
    "iremainder": "imod",
    "positive": "pos",
    "bitwise_not": "invert",
    "and": "and_",
    "or": "or_",
}


class Call(NamedTuple):
    """The parts of a node, and the plain name of what it calls or reads."""

    op: str
    target: Any
    name: str
    args: tuple[Any, ...]


def split_call(func: Any, args: Sequence[Any], caller: FrameType | None) -> Call:
    """The node for a call. ``caller`` tells ``a + b`` from ``a.add(b)``, if it is given."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        if name == "__get__":
            return Call("call_function", getattr, attribute, (args[0], attribute))
        return Call("call_function", runtime.store, name, (args[0], attribute, args[1]))
    if not getattr(func, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return Call("call_function", func, name, tuple(args))
    found = _as_operator(name)
    if found and (name.startswith("__") or (caller is not None and _is_operator(caller))):
        function, is_swapped = found
        return Call("call_function", function, name, tuple(args[::-1] if is_swapped else args))
    return Call("call_method", name, name, tuple(args))


@functools.cache
def _as_operator(method: str) -> tuple[Callable[..., Any], bool] | None:
    """The function of ``operator`` behind a method, and whether its operands are swapped."""
    is_special, name = method.startswith("__"), method.strip("_")
    if not is_special and method.endswith("_"):
        name = f"i{name}"
    if (plain := _OPERATOR_NAMES.get(name, name)) in _OPERATORS:
        return getattr(operator, plain), False
    reflected = _OPERATOR_NAMES.get(name[1:], name[1:])
    if is_special and name.startswith("r") and reflected in _OPERATORS:
        return getattr(operator, reflected), True
    return None


def _is_operator(frame: FrameType) -> bool:
    while frame.f_back and frame.f_code.co_filename.endswith(("overrides.py", "_tensor.py")):
        frame = frame.f_back  # Some of a tensor's operators are written in Python.
    return bytecode.is_at_operator(frame)


def name_of(target: Any) -> str:
    """The name of a node's function or method."""
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def writes_in_place(target: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether PyTorch's conventions say that a call writes: ``add_``, ``+=``, ``out=``."""
    name = name_of(target)
    if name.endswith("__"):
        return name.strip("_") in (*AUGMENTED, "setitem")
    if name.endswith("_"):
        return name not in ("and_", "or_", "is_", "not_")
    if kwargs and (kwargs.get("inplace") is True or kwargs.get("out") is not None):
        return True
    return (
        target is operator.setitem or target is AUGMENTED.get(name) or is_mutating_operator(target)
    )
