"""Watch one thread's calls of PyTorch, and tell what an operator writes to or draws."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

_C: Any = torch._C
without_torch_function = torch._C.DisableTorchFunction


F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Keep Dynamo out of this function's frames and all below them, at no cost to a call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class OperatorWatcher(TorchDispatchMode):
    """A dispatch mode that hands each operator to ``call``, and leaves compilers as they are."""

    supports_higher_order_operators = True

    def __init__(self, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo gives up on each frame that it meets meanwhile.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Like ``with mode:``, which however also sets flags that every thread sees."""
        depth = _C._len_torch_dispatch_stack()
        try:
            _C._push_on_torch_dispatch_stack(self)
            yield
        finally:
            while _C._len_torch_dispatch_stack() > depth:
                _C._pop_torch_dispatch_stack(None)


class FunctionWatcher(torch.overrides.TorchFunctionMode):
    """A function mode that shows each call to ``before``, but for those that Dynamo traces."""

    def __init__(self, before: Callable[[Any, tuple[Any, ...]], None]) -> None:
        super().__init__()
        self._before = before

    @hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._before(func, args)
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Like ``with mode:``, but an interrupt cannot leave this or a later mode behind."""
        depth = _C._len_torch_function_stack()
        try:
            _C._push_on_torch_function_stack(self)
            yield
        finally:
            while _C._len_torch_function_stack() > depth:
                _C._pop_torch_function_stack()


def set_lowest_function_mode(mode: torch.overrides.TorchFunctionMode, is_on: bool) -> bool:
    """Put a mode below this thread's others, or take it out. Returns whether it was there.

    No ``with`` block of another mode can then end it. Only that of ``set_default_device`` insists
    on staying lower.
    """
    stack = torch.overrides._get_current_function_mode_stack()
    was_on = mode in stack
    if was_on != is_on:
        others = [other for other in stack if other is not mode]
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        lower = 1 if others and others[0] is default_device else 0
        for _ in stack:
            _C._pop_torch_function_stack()
        for kept in [*others[:lower], mode, *others[lower:]] if is_on else others:
            _C._push_on_torch_function_stack(kept)
    return was_on


def is_decomposition(frame: FrameType) -> bool:
    """Whether the frame is one in which PyTorch implements an operator, or runs Inductor's code."""
    homes = "_decomp", "_inductor", "_meta_registrations", "_prims", "_refs"
    name = str(frame.f_globals.get("__name__"))
    return name.startswith("torch.") and name.removeprefix("torch.").startswith(homes)


def in_backward() -> bool:
    """Whether the autograd engine has called the code that is running."""
    return bool(_C._current_graph_task_id() != -1)


def hook_tables(tensor: Tensor) -> list[dict[Any, Any]]:
    """A tensor's dicts of gradient hooks."""
    return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold a tensor's memory: itself, or those inside a wrapper subclass."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for held in inner if isinstance(held, Tensor) for part in dense_parts(held)]


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an operator's call by the names in its schema, with their defaults."""
    parameters = operator._schema.arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    return defaults | dict(zip((p.name for p in parameters), args, strict=False)) | kwargs


def written_tensors(
    operator: Any, args: Any, kwargs: dict[str, Any], *, metadata: bool = False
) -> list[Tensor]:
    """The tensors whose values a call may change, and with ``metadata`` also their sizes."""
    names = _written_parameters(operator)
    if not names or (not metadata and torch.Tag.inplace_view in operator.tags):
        return []
    named = named_arguments(operator, args, kwargs)
    if "running_mean" in names and not named.get("training", named.get("use_input_stats", True)):
        names = tuple(name for name in names if not name.startswith("running_"))
    values = tree_leaves([named.get(name) for name in names])
    return [value for value in values if isinstance(value, Tensor)]


@functools.lru_cache(maxsize=4096)
def _written_parameters(operator: Any) -> tuple[str, ...]:
    if not isinstance(operator, torch._ops.OpOverload):  # Higher-order operators are functional.
        return ()
    parameters = operator._schema.arguments
    names = [parameter.name for parameter in parameters]
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    # Three kinds of operator write without saying so in their schemas.
    if {"running_mean", "momentum"} <= set(names) and "no_training" not in operator.name():
        return (*written, "running_mean", "running_var")
    if operator.namespace == "c10d":
        return tuple(names[:1])
    is_unsure = torch.Tag.maybe_aliasing_or_mutating in operator.tags
    return tuple(names if is_unsure and operator.namespace != "aten" else written)


def may_write(operator: Any) -> bool:
    """Whether some call of an operator changes an argument."""
    return bool(_written_parameters(operator))


def may_draw(operator: Any) -> bool:
    """Whether an operator may draw random numbers. Only ATen's say so reliably."""
    is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace in ("aten", "prim")
    return not is_aten or torch.Tag.nondeterministic_seeded in operator.tags


def call_draws(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of one of ATen's operators draws. Attention may, but only with a dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    named, switches = (
        named_arguments(operator, args, kwargs),
        ("dropout_p", "dropout", "train", "training"),
    )
    return not any(named.get(name, True) in (0, False) for name in switches)
