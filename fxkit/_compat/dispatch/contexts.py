"""Step out of, or back into, what the dispatcher has switched on and off for this thread."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import (
    _disable_current_modes,
)

from fxkit._compat.dispatch.captures import is_capturing, mode_count
from fxkit._compat.patching import SharedPatches

_C: Any = torch._C
_Key = _C.DispatchKey
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_PRE_DISPATCH = _Key.PreDispatch
_AUTOGRAD = _Key.AutogradFunctionality
below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = (
    _C._AutoDispatchBelowAutograd
)
_NOTHING = contextlib.nullcontext()


def autograd_is_hidden() -> bool:
    """Whether the dispatcher skips autograd, as it does below a dispatch mode."""
    return bool(_is_excluded(_AUTOGRAD)) and not torch.is_inference_mode_enabled()


def autograd_restored() -> contextlib.AbstractContextManager[None]:
    """Let autograd and ``torch.func`` work inside a kernel."""
    if not _is_excluded(_AUTOGRAD):
        return _NOTHING
    excluded = _C._dispatch_tls_local_exclude_set() & _autocast_keys().add(_PRE_DISPATCH)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


#: Fake tensors log each operator that fails, and inference expects some to.
_quiet_fakes = SharedPatches(
    lambda patches: patches.set(logging.getLogger(FakeTensor.__module__), "disabled", True)
)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Run as a new thread would: no modes or transforms, no autocast, no hooks on saved tensors."""
    included = _C.DispatchKeySet(_Key.BackendSelect) | _C.DispatchKeySet(_Key.ADInplaceOrView)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_function_modes_popped())
        stack.enter_context(no_python_dispatcher())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_C._ForceDispatchKeyGuard(included, _autocast_keys()))
        stack.enter_context(_C._EnableTorchFunction())
        stack.enter_context(_quiet_fakes.held())
        # PyTorch skips the hooks on saved tensors while this flag is set.
        hooks_off = _C._autograd._saved_tensors_hooks_set_tracing
        stack.callback(hooks_off, hooks_off(True))
        yield


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """For bookkeeping on real tensors, which no tracer or fake mode should see."""
    return _disable_current_modes() if is_capturing() or mode_count() else contextlib.nullcontext()


@functools.cache
def _autocast_keys() -> Any:
    """Not all of them have a name in Python, but they are just what a new thread excludes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_C._dispatch_tls_local_exclude_set).result()


@contextlib.contextmanager
def _function_modes_popped() -> Iterator[None]:
    modes = [torch.overrides._pop_mode() for _ in range(_C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


torch_function_is_enabled: Callable[[], bool] = _C._is_torch_function_enabled


def torch_function_restored() -> contextlib.AbstractContextManager[None]:
    """Let subclasses override functions inside a kernel.

    A subclass turns that off while it passes a call on, and so it is off in a box's operator.
    """
    if torch_function_is_enabled() or _C._is_torch_function_all_disabled():
        return _NOTHING
    return _C._EnableTorchFunction()


def sdpa_backends(*backends: str | int) -> contextlib.AbstractContextManager[Any]:
    """``sdpa_kernel`` for kernels given by name or by number, in this order."""
    from torch.nn.attention import SDPBackend, sdpa_kernel  # It imports Dynamo.

    found = [SDPBackend(b) if isinstance(b, int) else getattr(SDPBackend, b) for b in backends]
    return sdpa_kernel(found, set_priority=True)
