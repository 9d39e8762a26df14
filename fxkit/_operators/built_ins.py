"""Send calls of PyTorch's own functions, such as ``F.gelu`` and ``F.normalize``, to their boxes.

A built-in has no code to swap. Replacing its name would miss ``self.act = F.gelu``, and would break
each tensor subclass that tests ``func is F.gelu``. So a ``TorchFunctionMode`` does it::

    F.gelu(x)  ->  export's own modes  ->  _Diverting  ->  box(x)

It lies below every other mode, so that those see the call that the model made. Dynamo traces it
like any other. A mode belongs to one thread, and PyTorch takes it off while it handles a call, an
operator's included. So a box puts it back for its body, where a built-in must be a box too.

A function that is written in Python has its code swapped like any other. But under a mode its body
calls it again, through ``handle_torch_function``, and that call must not be a box once more.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, autograd

from fxkit._compat.dispatch import is_capturing
from fxkit._compat.watching import hidden_from_dynamo, set_lowest_function_mode
from fxkit._operators.definition import Definition
from fxkit._state.functions import global_names, rebound

#: A ``sites.Site``, which calls the box of a function if it has one in this thread.
Site = Any


#: The site of each of PyTorch's functions that some registry intercepts now.
_sites: dict[Any, Site] = {}
#: Each function whose calls the mode diverts, and what it calls in its place.
_replacements: list[tuple[Any, Callable[..., Any]]] = []
#: With these globals, a function of PyTorch's does not hand its call to a mode.
_NO_OVERRIDES: dict[int | str, Any] = dict.fromkeys(
    ("has_torch_function", "has_torch_function_unary"), lambda tensors: False
)


def is_built_in(target: object) -> bool:
    """Whether it is one of PyTorch's bindings of an ATen operator. Only those reach a mode."""
    if not isinstance(target, types.BuiltinFunctionType):
        return False
    return is_pytorchs(target) and hasattr(torch.ops.aten, target.__name__)


def is_pytorchs(function: Callable[..., Any]) -> bool:
    """Whether PyTorch defines the function."""
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"


def are_diverted() -> bool:
    """Whether some registry intercepts one of PyTorch's functions."""
    return bool(_sites)


def box_of_built_in(function: object) -> Any:
    """The box that a function has in this thread, if it is an intercepted built-in."""
    site = _sites.get(function) if isinstance(function, types.BuiltinFunctionType) else None
    return site and site.box()


def set_site(function: Any, site: Site | None) -> None:
    """Note that one of PyTorch's functions is intercepted, or with ``None`` is no more."""
    if site is None:
        _sites.pop(function, None)
    else:
        _sites[function] = site
    built_ins = {target: site for target, site in _sites.items() if is_built_in(target)}
    _replacements[:] = [*built_ins.items(), *_functional_callers(built_ins)]


def _functional_callers(built_ins: dict[Any, Site]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """The functions of ``F`` that name an intercepted built-in, each with a copy that has its site.

    ``multi_head_attention_forward`` reaches a mode as one call, so the mode is off by the time that
    it calls ``scaled_dot_product_attention``.
    """
    members = dict(vars(F))
    sites: dict[int | str, Any] = {
        name: built_ins[value]
        for name, value in members.items()
        if is_built_in(value) and value in built_ins
    }
    written_in_python = [f for f in members.values() if isinstance(f, types.FunctionType)]
    for function in written_in_python if sites else ():
        if sites.keys() & global_names(function.__code__):
            copy = rebound(function, sites)
            del copy.__globals__["__name__"]  # Or Dynamo would read the globals from `F` itself.
            yield function, copy


class _Diverting(torch.overrides.TorchFunctionMode):
    @hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for function, replacement in _replacements:  # Dynamo cannot hash every `func`.
            if func is function:
                return replacement(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and _starts_eager_backward(func, types):
            with self:  # A checkpoint runs the model's code again in there.
                return rebound(func, _NO_OVERRIDES)(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _starts_eager_backward(func: object, types: Collection[type]) -> bool:
    is_backward = func is Tensor.backward or func is autograd.backward or func is autograd.grad
    return is_backward and set(types) <= {Tensor} and not is_capturing()


_MODE = _Diverting()


class _OpenBuiltIns(threading.local):
    def __init__(self) -> None:
        #: One token for each registry that keeps the mode on. They may end in any order.
        self.holders: set[object] = set()
        #: The innermost box whose body is running.
        self.box_name: str | None = None


_thread = _OpenBuiltIns()


@contextlib.contextmanager
def diverting_in_this_thread() -> Iterator[None]:
    """Have the mode on, for as long as this or another such block is open."""
    token, holders = object(), _thread.holders
    try:
        holders.add(token)
        set_lowest_function_mode(_MODE, True)
        yield
    finally:
        holders.discard(token)
        if not _thread.holders:
            set_lowest_function_mode(_MODE, False)


def inside(box: Definition) -> contextlib.AbstractContextManager[None]:
    """A block for a box's body, kernel or backward. Its own function is no box in there."""
    return _inside(box) if _sites else contextlib.nullcontext()


@contextlib.contextmanager
def _inside(box: Definition) -> Iterator[None]:
    own = box_of_built_in(box.body)
    is_on = bool(_replacements) and (own is None or own.name != box.name)
    outer, was_on = _thread.box_name, set_lowest_function_mode(_MODE, is_on)
    try:
        _thread.box_name = box.name
        yield
    finally:
        _thread.box_name = outer
        set_lowest_function_mode(_MODE, was_on)


def is_inside(box: Definition) -> bool:
    """Whether this thread is running that box's body, kernel or backward."""
    return _thread.box_name == box.name
