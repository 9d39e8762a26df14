"""The attributes of PyTorch and of Python that tracing replaces.

They are in place while any thread traces, and act only in a thread that is recording. PyTorch has
no per-thread hook for any of them; each can go when it gets one.

``_install`` is the list of those that every trace needs. The public functions below it add patches
that depend on the model, which last as long as the others.
"""

from __future__ import annotations

import functools
import inspect
import logging
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from fxkit._compat import autograd
from fxkit._compat.patching import Patches, SharedPatches
from fxkit._compat.tracing import (
    INHERITS_DTYPE,
    ScriptFunction,
    autocast_settings,
    autowrapped_ids,
    checkpoint_generator,
)
from fxkit._graph import runtime
from fxkit._recording.listener import (
    Handler,
    Listener,
    active,
    intercept,
    recording,
    refusing,
)
from fxkit._recording.objects import read
from fxkit._recording.recorder import Context
from fxkit._state.functions import rebound
from fxkit._state.isolation import DivertedStream

#: The patches that a trace finds it needs on its way, and their keys.
_late, _late_keys, _late_lock = Patches(), set[Hashable](), threading.RLock()


def _patch_once(key: Hashable, install: Callable[[Patches], None]) -> None:
    with _late_lock:
        if key not in _late_keys:
            _late_keys.add(key)
            install(_late)


def _install(patches: Patches) -> None:
    patches.callback(_late.close)
    patches.callback(_late_keys.clear)
    _patch_modules(patches)
    patch_modes(patches)
    patch_checkpoints(patches)
    autograd.on_each_apply(patches, _patch_autograd_function)
    if ScriptFunction is not None:
        intercept(patches, ScriptFunction, "__call__", _call_script_function)
    _patch_messages(patches)
    _patch_imports(patches)
    intercept(patches, threading.Thread, "start", refusing("work in another thread"))
    intercept(patches, ThreadPoolExecutor, "submit", refusing("work in another thread"))
    intercept(patches, random, "_urandom", refusing("the system's random numbers"))
    for question in (torch.compiler.is_compiling, torch.compiler.is_exporting):
        _swap_code(patches, question, _claim_to_compile, _recording_or_without_values)
    seeding = torch.manual_seed, torch.seed, torch.initial_seed, torch.set_rng_state
    for function in (*seeding, torch.set_default_dtype):
        _swap_code(patches, inspect.unwrap(function), refusing(f"torch.{function.__name__}()"))


#: A block in which the patches are in place.
intercepting = SharedPatches(_install).held
#: A block in which ``torch.compile``d parts of the model run as plain Python.
eager_compilers = SharedPatches(
    lambda patches: patches.enter_context(torch.compiler.set_stance("force_eager"))
).held


# Modules.


def _patch_modules(patches: Patches) -> None:
    def call(listener: Listener, _: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return listener.call_module(module, args, kwargs)

    def register_buffer(
        listener: Listener,
        original: Any,
        module: nn.Module,
        name: str,
        tensor: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        listener.on_assign(module, name, tensor)
        original(module, name, tensor, *args, **kwargs)

    set_attribute = nn.Module.__setattr__

    @functools.wraps(set_attribute)
    def assign(module: nn.Module, name: str, value: Any) -> None:
        listener = None if torch.compiler.is_dynamo_compiling() else active.listener
        if listener is not None and recording() is None:
            listener.on_assign_in_leaf(module, name)
        elif listener is not None and name not in vars(module).get("_buffers", ()):
            listener.on_assign(module, name, value)  # A buffer goes on to `register_buffer`.
        set_attribute(module, name, value)

    intercept(patches, nn.Module, "__call__", call)
    intercept(patches, nn.Module, "register_buffer", register_buffer)
    patches.set(nn.Module, "__setattr__", assign)
    patches.set(nn.Module, "training", property(_get_training, _set_training))


def _get_training(module: nn.Module) -> Any:
    if "training" not in vars(module):
        raise AttributeError("training")
    if torch.compiler.is_dynamo_compiling():
        return vars(module)["training"]
    if listener := recording():
        listener.on_read_training(module)
    flag = active.flags.get(module) if active.flags else None
    return vars(module)["training"] if flag is None else flag


def _set_training(module: nn.Module, value: bool) -> None:
    if active.flags and module in active.flags:
        active.flags[module] = value
    else:
        vars(module)["training"] = value


def patch_own_call(kind: type[nn.Module]) -> None:
    """Keep a leaf's own ``__call__`` out of the graph, since it runs again with the leaf."""

    def call(listener: Listener, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if listener.is_leaf(module):
            return listener.call_module(module, args, kwargs)
        return original(module, *args, **kwargs)

    _patch_once((id(kind), "__call__"), lambda patches: intercept(patches, kind, "__call__", call))


def patch_attribute_reads(kind: type) -> None:
    """Pass each attribute of this class's instances, but for methods, through the listener."""

    def read(listener: Listener, original: Any, owner: Any, name: str) -> Any:
        value = original(owner, name)
        if type(owner) is not kind or callable(value):
            return value
        return listener.on_read_attribute(owner, name, value)

    name = "__getattribute__"
    _patch_once((kind, name), lambda patches: intercept(patches, kind, name, read))


def patch_member_reads() -> None:
    """Pass each parameter and buffer through the listener, which may give a proxy for it."""

    def read(listener: Listener, original: Any, module: nn.Module, name: str) -> Any:
        return listener.on_read_member(name, original(module, name))

    _patch_once("members", lambda patches: intercept(patches, nn.Module, "__getattr__", read))


# Functions.


def _patch_autograd_function(function: autograd.FunctionClass) -> None:
    def forward(kind: Any, original: Any, context: Any, args: Any, kwargs: Any) -> Any:
        listener = None if torch.compiler.is_dynamo_compiling() else recording()
        if listener is None:
            return autograd.call_forward(original, context, args, kwargs)
        return listener.apply_function(kind, original, context, args, kwargs)

    def setup_context(original: Any, *args: Any) -> None:
        listener = None if torch.compiler.is_dynamo_compiling() else recording()
        if listener is None:
            original(*args)
        elif listener.values.are_real:  # No backward pass follows a symbolic run.
            with listener.recorder.paused():
                original(*listener.values.plain(args))

    def install(patches: Patches) -> None:
        autograd.intercept_forward(patches, function, forward, setup_context)

    if recording():
        _patch_once(function, install)


def _call_script_function(
    listener: Listener, _: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return listener.call_opaque("call_method", "__call__", (function, *args), kwargs)


def _claim_to_compile(listener: Listener, original: Callable[[], bool]) -> bool:
    """Libraries skip their shortcuts that read values if they think that they are compiled."""
    return listener.values.are_real or original()


def _recording_or_without_values() -> Listener | None:
    """A leaf on the meta device cannot take those shortcuts either."""
    return active.listener if active.is_leaf_on_meta else recording()


def _swap_code(
    patches: Patches,
    function: Any,
    handler: Handler,
    find_listener: Callable[[], Listener | None] = recording,
) -> None:
    """Like ``intercept``, but it reaches imported aliases, and Dynamo still knows the function.

    The new code is that of ``template``, with the wrapper in place of one of its constants.
    """
    original = rebound(function, {})

    def call(*args: Any, **kwargs: Any) -> Any:
        listener = find_listener()
        if listener is None:
            return original(*args, **kwargs)
        return handler(listener, original, *args, **kwargs)

    def template(*args: Any, **kwargs: Any) -> Any:
        callee: Any = "callee"
        return callee(*args, **kwargs)

    code = template.__code__
    constants = tuple(call if constant == "callee" else constant for constant in code.co_consts)
    patches.set(function, "__code__", code.replace(co_consts=constants))


def rewrite(function: FunctionType, make: Callable[[CodeType, dict[str, Any]], CodeType]) -> None:
    """Give a function the code that ``make`` returns for its code and its globals."""

    def install(patches: Patches) -> None:
        old = function.__code__
        if (new := make(old, function.__globals__)) is not old:
            patches.callback(restore, old, new)
            function.__code__ = new

    def restore(old: CodeType, new: CodeType) -> None:
        if function.__code__ is new:  # Else a registry has swapped it since, and holds on to it.
            function.__code__ = old

    _patch_once(function, install)


def patch_global(scope: dict[str, Any], name: str, original: Any, *, is_for_all: bool) -> None:
    """Make a global function a node: for all tracers, or for those that have it as autowrapped."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = None if torch.compiler.is_dynamo_compiling() else recording()
        if listener and (is_for_all or id(original) in autowrapped_ids(listener.recorder.tracer)):
            return listener.call_wrapped(original, args, kwargs)
        return original(*args, **kwargs)

    _patch_once((id(scope), name), lambda patches: patches.set_item(scope, name, call))


# What is no part of the graph.


def _patch_messages(patches: Patches) -> None:
    """Text that arrives at a logger or a profiler has no say in the result."""

    def report(listener: Listener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with listener.recorder.paused():
            unmark = listener.text.marks.unmark
            return original(*(unmark(arg) if type(arg) is str else arg for arg in args), **kwargs)

    def log(listener: Listener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 3  # The wrapper, `log` and `report`.
        return report(listener, original, *args, **kwargs)

    for level in ("debug", "info", "warning", "error", "critical", "log"):
        intercept(patches, logging.Logger, level, log)
    intercept(patches, torch.autograd.profiler.record_function, "__init__", report)
    patches.set(sys, "stderr", DivertedStream(sys.stderr, _error_stream))


def _error_stream() -> Any:
    """What traced code itself writes to ``sys.stderr`` becomes a print."""
    listener = recording()
    if listener and listener.recorder.stack.is_model_frame(sys._getframe(2)):
        return SimpleNamespace(
            write=functools.partial(listener.text.print, end="", file=sys.stderr)
        )
    return None


def _patch_imports(patches: Patches) -> None:
    """An import is no part of the model, and must not hold on to what is patched for now."""

    def load(listener: Listener, original: Any, *args: Any) -> Any:
        with listener.recorder.paused():
            return original(*args)

    def unwrap_in_new_modules(known: set[str]) -> None:
        wrapping_files = __file__, intercept.__code__.co_filename
        for name in sys.modules.keys() - known if len(sys.modules) != len(known) else ():
            scope = getattr(sys.modules.get(name), "__dict__", {})
            for key, value in list(scope.items()):
                if type(value) is FunctionType and value.__code__.co_filename in wrapping_files:
                    scope[key] = vars(value).get("__wrapped__", value)

    patches.callback(unwrap_in_new_modules, set(sys.modules))
    intercept(patches, sys.modules["_frozen_importlib"], "_find_and_load", load)


# The patches that tell a run when the model enters a grad mode, autocast or a checkpoint.


def patch_modes(patches: Patches) -> None:
    """Let the context managers switch their modes for real, and note that on the nodes inside."""

    def patch(kind: type, entry: str, describe: Callable[[Any], Context]) -> None:
        def enter(
            listener: Listener, original: Any, manager: Any, *args: Any, **kwargs: Any
        ) -> Any:
            with listener.recorder.paused():
                result = original(manager, *args, **kwargs)
            listener.recorder.contexts.enter(describe(manager), manager)
            return result

        intercept(patches, kind, entry, enter)
        intercept(patches, kind, "__exit__", _leave)

    patch(torch.no_grad, "__enter__", lambda _: ("grad", False))
    patch(torch.enable_grad, "__enter__", lambda _: ("grad", True))
    patch(torch.set_grad_enabled, "__init__", lambda manager: ("grad", manager.mode))
    patch(torch.inference_mode, "__enter__", lambda manager: ("inference", manager.mode))
    patch(torch.autocast, "__enter__", lambda manager: ("autocast", *autocast_settings(manager)))
    intercept(patches, torch.autocast, "__init__", _make_autocast)
    saved_tensors_hooks = torch.autograd.graph.saved_tensors_hooks
    intercept(patches, saved_tensors_hooks, "__enter__", refusing("saved_tensors_hooks"))


def _leave(listener: Listener, original: Any, manager: Any, *error: Any) -> Any:
    listener.recorder.contexts.leave(manager)
    with listener.recorder.paused():
        return original(manager, *error)


def _make_autocast(_: Listener, original: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
    """``autocast`` looks up a missing dtype at once. The graph must look it up on each call.

    It hands its arguments to C++ unchecked, so none of them may be a stand-in.
    """
    args, kwargs = tuple(map(read, args)), {name: read(value) for name, value in kwargs.items()}
    original(manager, *args, **kwargs)
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    vars(manager)[INHERITS_DTYPE] = dtype is None


def patch_checkpoints(patches: Patches) -> None:
    """Run a checkpointed function plainly, and note the checkpoint on its nodes."""
    generator_name, read_options = checkpoint_generator()

    def non_reentrant(listener: Listener, _: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with listener.recorder.checkpoint(use_reentrant=False, **read_options(*args, **kwargs)):
            yield

    def reentrant(listener: Listener, _: Any, function: Any, preserve: bool, *args: Any) -> Any:
        recorder = listener.recorder
        with recorder.paused():
            tensors = [arg for arg in args if isinstance(arg, Tensor | fx.Proxy)]
            nodes = [listener.values.node_of(tensor) for tensor in tensors]
        with recorder.checkpoint(use_reentrant=True, preserve_rng_state=preserve):
            # Even an unused argument matters: there are gradients only if one needs them.
            recorder.add(runtime.keep, *nodes)
            return function(*args)

    intercept(patches, torch.utils.checkpoint, generator_name, non_reentrant)
    intercept(patches, torch.utils.checkpoint.CheckpointFunction, "apply", reentrant)
