"""The dispatcher and what stands around it: operators, memory, subclasses, captures and modes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES
from torch.utils._pytree import (
    is_structseq_class,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from torch.utils.checkpoint import CheckpointPolicy

from fxkit._compat.patching import Patches, SharedPatches
from fxkit._compat.shapes import estimate
from fxkit._compat.watching import dense_parts, hidden_from_dynamo
from fxkit._errors import is_user_file

#: Besides what is defined here, these of PyTorch's own names.
__all__ = [
    "PYTREE_NODES",
    "DeviceContext",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "hidden_from_dynamo",
    "is_structseq_class",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# Look operators up, and tell what kind they and their arguments are.


_C: Any = torch._C


def is_defined(name: str, overload: str) -> bool:
    return _C._get_operation_overload(name, "" if overload == "default" else overload) is not None


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_collective(op: object) -> bool:
    """Whether an operator talks to other processes."""
    return isinstance(op, OpOverload) and "c10d" in op.namespace


def is_process_group(value: object) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def is_own_generator(value: object) -> bool:
    """Whether it is a generator other than the global one of its device."""
    if not isinstance(value, torch.Generator):
        return False
    on_devices = getattr(torch.get_device_module(value.device), "default_generators", ())
    shared: Any = torch.default_generator, *on_devices
    return all(value._cdata != other._cdata for other in shared)  # type: ignore[attr-defined]


def flop_counting_mode() -> type:
    """The class of the dispatch mode that ``FlopCounterMode`` enters."""
    from torch.utils.flop_counter import _FlopCounterMode

    return _FlopCounterMode


def has_flop_formula(mode: Any, op: OpOverload) -> bool:
    return op.overloadpacket in mode.counter.flop_registry


# A tensor's memory, and what autograd has noted on it.


any_requires_grad: Callable[..., bool] = _C._any_requires_grad
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of


def version(tensor: Tensor) -> int:
    """A count of the writes to the tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(values: Sequence[Any]) -> list[int]:
    """The versions of the tensors among the values."""
    return [version(value) for value in values if isinstance(value, Tensor)]


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory."""
    return int(tensor.untyped_storage()._cdata) if _C._has_storage(tensor) else id(tensor)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the stretches of memory that two tensors cover have anything in common."""
    if in_functorch():
        return first is second
    if not is_alias_of(first, second) and base_of(first) is not base_of(second):
        return False

    def span(tensor: Tensor) -> range:
        start = estimate(tensor.storage_offset())
        steps = zip(map(estimate, tensor.shape), map(estimate, tensor.stride()), strict=True)
        return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))

    return span(first).start < span(second).stop and span(second).start < span(first).stop


def users_of_memory(tensor: Tensor) -> int:
    """How many tensors share this tensor's storage, itself included."""
    storage = tensor.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata)) - 1  # One use is that of ``storage``.


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or array can see this tensor's memory."""
    # Memory that NumPy has seen is not resizable.
    return users_of_memory(tensor) == 1 and tensor.untyped_storage().resizable()


def move_to_storage(tensor: Tensor, storage: torch.UntypedStorage) -> None:
    """Point a tensor at the same place in another storage, unseen by autograd."""
    with _C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


# Tell plain tensors from fake ones and from subclasses, and find what those stand for.


_MODE_KEYS = _C._TorchDispatchModeKey
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_ordinary(args: Sequence[Any]) -> bool:
    """Whether below autograd the dispatcher would go straight to the kernel for real tensors."""
    for arg in args:
        if arg.is_meta if type(arg) in _PLAIN_TENSORS else isinstance(arg, Tensor):
            return False
    return not mode_count()


def plain_tensors(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among the values, with a wrapper subclass replaced by the tensors inside it."""
    return [part for value in values if isinstance(value, Tensor) for part in dense_parts(value)]


def has_values(tensor: Tensor) -> bool:
    fake = isinstance(tensor, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(tensor)
    return not fake and not tensor.is_meta


def is_plain_with_values(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TENSORS and not tensor.is_meta


def is_real_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and all(map(has_values, dense_parts(value)))


def real_behind(value: Any) -> Tensor | None:
    """The real tensor that a tensor of a capture was made from, if it is an input or is real."""
    if isinstance(value, FunctionalTensor):
        value = torch._from_functional_tensor(value.elem)
    if not isinstance(value, FakeTensor):
        return value if is_real_tensor(value) else None
    converter = value.fake_mode.fake_tensor_converter.meta_converter
    for real, key in list(converter.describer.lookup_tensor.items()):
        if converter.tensor_memo.get(key) is value and has_values(real):
            return real
    return None


def as_traced(tensor: Tensor) -> Tensor:
    """What export traces in place of a real parameter, which a closure may still hold."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode, tracing = fake_mode(), get_proxy_mode()
    is_functional = _C._get_dispatch_mode(_MODE_KEYS.FUNCTIONAL) is not None
    if mode is None or tracing is None or is_functional or not has_values(tensor):
        return tensor
    fake = mode.fake_tensor_converter._get_memo(tensor)
    return fake if fake is not None and has_proxy_slot(fake, tracing.tracer) else tensor


def overrides_torch_function(kind: type) -> bool:
    """Whether it is a tensor subclass that has a ``__torch_function__`` and wraps nothing."""
    if kind in _PLAIN_TENSORS or not issubclass(kind, Tensor):
        return False
    has_dispatch = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not has_dispatch and kind.__torch_function__ is not _C._disabled_torch_function_impl


def has_wrapper_subclass(values: Sequence[Any]) -> bool:
    """Whether a tensor that wraps others, such as a ``DTensor``, is among the values."""
    others = (value for value in values if type(value) not in _PLAIN_TENSORS)
    return any(map(is_traceable_wrapper_subclass, others))


def waited(value: Any) -> Any:
    """The value once the collectives that compute it are done. Eagerly, they run meanwhile."""
    if not has_wrapper_subclass([value]):
        return value
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(value, collectives.AsyncCollectiveTensor):
        return value.wait()
    names, context = value.__tensor_flatten__()
    inner = {name: getattr(value, name) for name in names}
    done = {name: waited(part) for name, part in inner.items()}
    if all(done[name] is part for name, part in inner.items()):
        return value
    return type(value).__tensor_unflatten__(done, context, value.shape, value.stride())


def real_object(value: Any) -> Any:
    """The object behind the stand-in that a capture has for it, as for a device mesh."""
    return (
        getattr(value, "real_obj", value) if type(value).__name__ == "FakeScriptObject" else value
    )


# Find out what this thread is running under: a capture, a tracer, a transform or a mode.


aten = torch.ops.aten
_Key = _C.DispatchKey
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


# Step out of, or back into, what the dispatcher has switched on and off for this thread.


_AUTOGRAD = _Key.AutogradFunctionality
below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = (
    _C._AutoDispatchBelowAutograd
)


def autograd_is_hidden() -> bool:
    """Whether the dispatcher skips autograd, as it does below a dispatch mode."""
    return bool(_is_excluded(_AUTOGRAD)) and not torch.is_inference_mode_enabled()


def autograd_restored() -> contextlib.AbstractContextManager[None]:
    """Let autograd and ``torch.func`` work inside a kernel."""
    if not _is_excluded(_AUTOGRAD):
        return contextlib.nullcontext()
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
        return contextlib.nullcontext()
    return _C._EnableTorchFunction()


def sdpa_backends(*backends: str | int) -> contextlib.AbstractContextManager[Any]:
    """``sdpa_kernel`` for kernels given by name or by number, in this order."""
    from torch.nn.attention import SDPBackend, sdpa_kernel  # It imports Dynamo.

    found = [SDPBackend(b) if isinstance(b, int) else getattr(SDPBackend, b) for b in backends]
    return sdpa_kernel(found, set_priority=True)


# Tell FX, Dynamo and AOTAutograd what they must not drop, merge, repeat or take from a cache.


def keep_through_dead_code_elimination(target: Any) -> None:
    """``fx.node.has_side_effect`` does this too, but keeps its argument alive for good."""
    target._nondeterministic_seeded = True


def forbid_recomputing_last_call(*, in_checkpoints: bool) -> None:
    """Keep the partitioner from running the operator just traced again."""
    mode = _C._get_dispatch_mode(_MODE_KEYS.PROXY)
    nodes = reversed(mode.tracer.graph.nodes) if mode and in_torch_compile() else ()
    for node in nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            for kept in (node, *node.users):
                if in_checkpoints or "recompute" not in kept.meta:
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            return


def forget_compiled_code() -> None:
    """Make ``torch.compile`` look at everything again. It misses some changes by itself.

    Not while it compiles, as in a backend's pass: that would free the cache that it is filling.
    """
    if "torch._dynamo" in sys.modules and torch._guards.CompileContext.try_get() is None:
        torch._dynamo.reset_code_caches()


def _allow_recurrent_layers(patches: Patches) -> None:
    """Have Dynamo accept RNN, GRU and LSTM in every thread.

    Setting the option would reach this thread alone, so its default changes too.
    """
    import torch._dynamo.config

    config: Any = torch._dynamo.config
    entry = config._config["allow_rnn"]
    patches.set(entry, "default", True)
    if not config.allow_rnn:  # This thread has set it to `False` at some time.
        patches.set(config, "allow_rnn", True)


recurrent_layers_allowed = SharedPatches(_allow_recurrent_layers).held


def salt_compile_caches(key: str, salt: str) -> None:
    """Add to the key of the on-disk caches, which know an operator by its name alone."""
    if config := sys.modules.get("torch._inductor.config"):
        marked = config.unsafe_marked_cacheable_functions
        if marked.get(key) != salt:
            config.unsafe_marked_cacheable_functions = {**marked, key: salt}  # type: ignore[attr-defined]


def order_effects(library: torch.library.Library, op: OpOverload) -> None:
    """Have AOTAutograd chain this operator to the other effects with a token."""
    library._register_effectful_op(op.name(), torch._library.effects.EffectType.ORDERED)


def keep_twins_apart(op: OpOverload) -> None:
    """Torch 2.13 merges equal calls, whatever their tags, unless their operator is listed."""
    from torch._functorch import compile_utils

    listed = getattr(compile_utils, "rand_ops", [])
    if op.overloadpacket not in listed:
        listed.append(op.overloadpacket)
