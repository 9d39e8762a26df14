"""Find out what this thread is running under: a capture, a tracer, a transform or a mode."""

from __future__ import annotations

import inspect
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.utils._device import DeviceContext
from torch.utils.checkpoint import CheckpointPolicy

from fxkit._errors import is_user_file

_C: Any = torch._C
_Key = _C.DispatchKey
_MODE_KEYS = _C._TorchDispatchModeKey
_is_included = _C._dispatch_tls_is_dispatch_key_included
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_PRE_DISPATCH = _Key.PreDispatch

_ATTENTION_SWITCHES = [
    getattr(_C, f"_get_{name}_sdp_enabled") for name in ("flash", "mem_efficient", "math", "cudnn")
]
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
#: Its ``CURRENT_PATCHER`` is ``None`` unless an ``fx.Tracer``, or ``make_fx``, runs in some thread.
fx_state: Any = _symbolic_trace
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
jit_is_tracing: Callable[[], bool] = _C._is_tracing
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def is_capturing() -> bool:
    """Whether this thread is being traced by ``make_fx``, AOTAutograd or export, or runs on fakes.

    ``torch.compiler.is_compiling()`` would also say so for every other thread.
    """
    if mode_count():
        get = _C._get_dispatch_mode
        if get(_MODE_KEYS.FAKE) or get(_MODE_KEYS.PROXY) or get(_MODE_KEYS.FUNCTIONAL):
            return True
    return traces_before_dispatch()


def traces_before_dispatch() -> bool:
    """Whether export records this call whole. That puts no mode on the ordinary stack."""
    if fx_state.CURRENT_PATCHER is None:
        return False
    return bool(_is_included(_PRE_DISPATCH) and not _is_excluded(_PRE_DISPATCH))


def wants_operators() -> bool:
    """Whether a capture is looking, or a selective checkpoint, whose policy is asked about each."""
    if not mode_count():
        return traces_before_dispatch()
    if is_capturing():
        return True
    modes = map(_C._get_dispatch_stack_at, range(mode_count()))
    return any(type(mode).__module__ == CheckpointPolicy.__module__ for mode in modes)


def fake_mode() -> FakeTensorMode | None:
    return _C._get_dispatch_mode(_MODE_KEYS.FAKE)


def in_torch_compile() -> bool:
    """Whether the capture belongs to ``torch.compile``, which unlike export can order effects."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


#: Whether an ``fx.Tracer`` may be running.
fx_is_tracing: Callable[[], bool] = getattr(
    _symbolic_trace, "_get_is_fx_tracing", lambda: vars(_symbolic_trace)["_is_fx_tracing_flag"]
)


def functions_wrapped_by_fx() -> list[Any]:
    """The user's Python functions that ``torch.fx.wrap`` has been applied to."""
    found = [scope.get(name) for (_, name), scope in _symbolic_trace._wrapped_fns_to_patch.items()]
    functions = [value for value in found if isinstance(value, types.FunctionType)]
    return [function for function in functions if is_user_file(function.__code__.co_filename)]


def is_aten_tracer(tracer: object) -> bool:
    """Whether it is the tracer of ``make_fx``, which records operators and makes no proxies."""
    return hasattr(tracer, "tensor_tracker")


def symbolic_tracer_of_this_thread() -> Any:
    """The ``torch.fx`` tracer whose ``trace`` this thread is in, or ``None``.

    FX hands a tracer to nobody but its proxies, and the patches that it makes are seen by every
    thread. So this looks at the stack. It can go once FX says which tracer is running.
    """
    if not fx_is_tracing():
        return None
    code = inspect.unwrap(_symbolic_trace.Tracer.trace).__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code)
    tracer = next((frame.f_locals["self"] for frame in frames), None)
    return None if is_aten_tracer(tracer) else tracer


def autocast_device_types() -> list[str]:
    return list(_C._autocast_supported_devices())


def default_device() -> torch.device | None:
    """That of ``with torch.device(...)`` or ``set_default_device``, unless it is the CPU."""
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, DeviceContext):
            return None if mode.device.type == "cpu" else mode.device
    return None


def attention_backends() -> tuple[int, ...]:
    """The kernels that ``sdpa_kernel`` allows, in its order. Empty if it allows them all."""
    if all(is_enabled() for is_enabled in _ATTENTION_SWITCHES):
        return ()
    from torch.nn import attention

    return tuple(map(int, attention._cur_sdpa_kernel_backends(with_priority=True)))
