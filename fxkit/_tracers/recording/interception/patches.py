"""The patches through which a tracer hears of the model's doings.

They are in place while any thread traces, and act only in a thread that is recording.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from fxkit._compat.patching import Patches, SharedPatches
from fxkit._compat.tracing import (
    INHERITS_DTYPE,
    autocast_settings,
    checkpoint_generator,
    function_of_context,
)
from fxkit._graph import runtime
from fxkit._tracers.recording.current import active, recording


class _LatePatches:
    """Patches that a trace finds it needs on its way. They last as long as the others."""

    def __init__(self) -> None:
        self.patches = Patches()
        self.done: set[Hashable] = set()
        self.lock = threading.RLock()

    def once(self, key: Hashable, install: Callable[[Patches], None]) -> None:
        with self.lock:
            if key not in self.done:
                self.done.add(key)
                install(self.patches)

    def undo(self) -> None:
        self.done.clear()
        self.patches.close()


_late = _LatePatches()


def _install(patches: Patches) -> None:
    patches.callback(_late.undo)
    _hear_modules(patches)
    _hear_modes(patches)
    _hear_checkpoints(patches)
    _hear_autograd_functions(patches)
    _hear_torchscript(patches)
    _hear_imports(patches)
    _hear(patches, threading.Thread, "start", _refusing("work in another thread"))
    _hear(patches, ThreadPoolExecutor, "submit", _refusing("work in another thread"))
    _hear(patches, random, "_urandom", _refusing("the system's random numbers"))
    for flag in (torch.compiler.is_compiling, torch.compiler.is_exporting):
        _redirect(patches, flag, _claims_to_compile)
    seeding = torch.manual_seed, torch.seed, torch.initial_seed, torch.set_rng_state
    for function in (*seeding, torch.set_default_dtype):
        _redirect(patches, inspect.unwrap(function), _refusing(f"torch.{function.__name__}()"))


intercepting = SharedPatches(_install).held


def _hear(patches: Patches, owner: Any, name: str, listener: Callable[..., Any]) -> None:
    """While recording, call ``listener(run, original, *args, **kwargs)`` instead of a function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = None if torch.compiler.is_dynamo_compiling() else recording()
        if run is None:
            return original(*args, **kwargs)
        return listener(run, original, *args, **kwargs)

    patches.set(owner, name, call)


def _hear_modules(patches: Patches) -> None:
    def call(run: Any, _: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run.call_module(module, args, kwargs)

    def assign(run: Any, original: Any, module: nn.Module, name: str, value: Any) -> None:
        if name not in vars(module).get("_buffers", ()):  # Or it goes on to `register_buffer`.
            with run.paused():
                run.state.assign(module, name, value)
        original(module, name, value)

    def register(
        run: Any, original: Any, module: Any, name: str, tensor: Any, *args: Any, **kwargs: Any
    ) -> None:
        with run.paused():
            run.state.assign(module, name, tensor)
        original(module, name, tensor, *args, **kwargs)

    def get_training(module: nn.Module) -> Any:
        if "training" not in vars(module):
            raise AttributeError("training")
        if torch.compiler.is_dynamo_compiling():
            return vars(module)["training"]
        if run := recording():
            run.state.ask_training(module)
        flag = active.flags.get(module) if active.flags else None
        return vars(module)["training"] if flag is None else flag

    def set_training(module: nn.Module, value: bool) -> None:
        if active.flags and module in active.flags:
            active.flags[module] = value
        else:
            vars(module)["training"] = value

    _hear(patches, nn.Module, "__call__", call)
    _hear(patches, nn.Module, "__setattr__", assign)
    _hear(patches, nn.Module, "register_buffer", register)
    patches.set(nn.Module, "training", property(get_training, set_training))


def hear_own_call(kind: type) -> None:
    """A leaf's own ``__call__`` runs with the leaf, so it must not be traced as well."""

    def call(run: Any, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with run.paused():
            is_leaf = module in run.capture.names.modules and run.capture.is_in_leaf(module)
        return (
            run.call_module(module, args, kwargs) if is_leaf else original(module, *args, **kwargs)
        )

    _late.once((kind, "__call__"), lambda patches: _hear(patches, kind, "__call__", call))


def hear_attributes(kind: type, names: frozenset[str], listener: Callable[..., Any]) -> None:
    """Pass these attributes of instances through ``listener(run, module, name, value)``."""

    def read(run: Any, original: Any, module: nn.Module, name: str) -> Any:
        value = original(module, name)
        is_heard = name in names and type(module) is kind and not callable(value)
        return listener(run, module, name, value) if is_heard else value

    _late.once((kind, "attributes"), lambda patches: _hear(patches, kind, "__getattribute__", read))


def hear_parameters() -> None:
    """Symbolic tracing gives out proxies for parameters."""

    def read(run: Any, original: Any, module: nn.Module, name: str) -> Any:
        return run.read_member(name, original(module, name))

    _late.once("getattr", lambda patches: _hear(patches, nn.Module, "__getattr__", read))


def _hear_modes(patches: Patches) -> None:
    def hear(kind: Any, entry: str, describe: Callable[[Any], tuple[Any, ...]]) -> None:
        def enter(run: Any, original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
            with run.paused():
                result = original(context, *args, **kwargs)
            run.contexts.enter(describe(context), context)
            return result

        def leave(run: Any, original: Any, context: Any, *error: Any) -> Any:
            run.contexts.leave(context)
            with run.paused():
                return original(context, *error)

        _hear(patches, kind, entry, enter)
        _hear(patches, kind, "__exit__", leave)

    def make_autocast(run: Any, original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        vars(context)[INHERITS_DTYPE] = (*args[1:], kwargs.get("dtype"))[0] is None

    hear(torch.no_grad, "__enter__", lambda _: ("grad", False))
    hear(torch.enable_grad, "__enter__", lambda _: ("grad", True))
    hear(torch.set_grad_enabled, "__init__", lambda context: ("grad", context.mode))
    hear(torch.inference_mode, "__enter__", lambda context: ("inference", context.mode))
    hear(torch.autocast, "__enter__", lambda context: ("autocast", *autocast_settings(context)))
    _hear(patches, torch.autocast, "__init__", make_autocast)
    saved_tensors_hooks = torch.autograd.graph.saved_tensors_hooks
    _hear(patches, saved_tensors_hooks, "__enter__", _refusing("saved_tensors_hooks"))


def _hear_checkpoints(patches: Patches) -> None:
    name, read_options = checkpoint_generator()

    def around(run: Any, _: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with run.contexts.checkpoint(use_reentrant=False, **read_options(*args, **kwargs)):
            yield

    def reentrant(run: Any, _: Any, function: Any, preserve: bool, *args: Any) -> Any:
        with run.paused():
            tensors = [run.node_of(one) for one in args if isinstance(one, Tensor | fx.Proxy)]
        with run.contexts.checkpoint(use_reentrant=True, preserve_rng_state=preserve):
            # Even an unused one matters: there are gradients only if an argument needs one.
            run.add(runtime.keep, *tensors)
            return function(*args)

    _hear(patches, torch.utils.checkpoint, name, around)
    _hear(patches, torch.utils.checkpoint.CheckpointFunction, "apply", reentrant)


def _hear_autograd_functions(patches: Patches) -> None:
    """An alias of ``apply`` cannot be patched, but it makes a context before it calls forward."""

    def made(context: Any, *_: Any) -> None:
        if recording():
            function = function_of_context(context)
            _late.once(function, lambda late: _hear_forward(late, function))

    patches.set(torch.autograd.function.BackwardCFunction, "__init__", made)


def _hear_forward(patches: Patches, function: Any) -> None:
    has_setup = function.setup_context is not torch.autograd.Function.setup_context

    def forward(run: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = args if has_setup else args[1:]
        kind = function if has_setup else function_of_context(args[0])
        context = None if has_setup else args[0]
        return run.apply_function(kind, original, context, inputs, kwargs)

    def setup_context(run: Any, original: Any, *args: Any) -> None:
        run.set_up_context(original, args)

    _hear(patches, function, "forward", forward)
    if has_setup:
        _hear(patches, function, "setup_context", setup_context)


def _hear_torchscript(patches: Patches) -> None:
    def call(run: Any, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run.call_whole("call_method", "__call__", (function, *args), kwargs)

    _hear(patches, torch.jit.ScriptFunction, "__call__", call)


def _hear_imports(patches: Patches) -> None:
    """An import is no part of the model, and must not hold on to what is patched for now."""

    def load(run: Any, original: Any, *args: Any) -> Any:
        with run.paused():
            return original(*args)

    def repair(known: set[str]) -> None:
        for name in sys.modules.keys() - known if len(sys.modules) != len(known) else ():
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            for key, value in list(namespace.items()):
                if type(value) is FunctionType and value.__code__.co_filename == __file__:
                    namespace[key] = vars(value).get("__wrapped__", value)

    patches.callback(repair, set(sys.modules))
    _hear(patches, sys.modules["_frozen_importlib"], "_find_and_load", load)


def _claims_to_compile(run: Any, original: Callable[[], bool]) -> bool:
    return run.has_values or original()


def _refusing(what: str) -> Callable[..., Any]:
    def refuse(run: Any, /, *_: Any, **__: Any) -> None:
        raise run.refusal(f"A graph cannot replay {what}.")

    return refuse


def _redirect(patches: Patches, function: Any, listener: Callable[..., Any]) -> None:
    """Like ``_hear``, but the function keeps its identity, by which Dynamo knows it."""
    original = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        run = recording()
        return listener(run, original, *args, **kwargs) if run else original(*args, **kwargs)

    def template(*args: Any, **kwargs: Any) -> Any:
        callee: Any = "callee"
        return callee(*args, **kwargs)

    constants = tuple(call if one == "callee" else one for one in template.__code__.co_consts)
    patches.set(function, "__code__", template.__code__.replace(co_consts=constants))


def swap_code(function: FunctionType, make: Callable[[FunctionType], CodeType]) -> None:
    def install(patches: Patches) -> None:
        old, new = function.__code__, make(function)
        if new is not old:
            function.__code__ = new
            patches.callback(restore, old, new)

    def restore(old: CodeType, new: CodeType) -> None:
        if function.__code__ is new:  # Else a registry has swapped it since, and holds on to it.
            function.__code__ = old

    _late.once(function, install)


def hear_global(namespace: dict[str, Any], name: str, original: Any, is_for_all: bool) -> None:
    """Make a global function a node, as ``torch.fx.wrap`` and ``autowrap_functions`` ask."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        run = None if torch.compiler.is_dynamo_compiling() else recording()
        if run is None or not (is_for_all or run.autowraps(original)):
            return original(*args, **kwargs)
        return run.call_wrapped(original, args, kwargs)

    _late.once((id(namespace), name), lambda patches: patches.set_item(namespace, name, call))


@contextlib.contextmanager
def eager_compilers() -> Iterator[None]:
    """Let ``torch.compile``d parts of the model run as plain Python."""
    with _force_eager.held():
        yield


_force_eager = SharedPatches(
    lambda patches: patches.enter_context(torch.compiler.set_stance("force_eager"))
)
