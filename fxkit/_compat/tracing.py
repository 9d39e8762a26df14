"""The private parts of PyTorch that tracing and generated graphs need: modes, FX, and hooks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import fx, nn
from torch._ops import OpOverload
from torch.fx import _symbolic_trace
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import BackwardHook

from fxkit._compat.watching import OperatorWatcher

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
force_recompile = _LazyGraphModule.force_recompile
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
#: Whether autograd knows a tensor as a view, and so passes its gradient on to the base.
is_view = torch.Tensor._is_view

#: ``torch.jit.ScriptFunction``, or ``None`` where this torch lacks it.
ScriptFunction: Any = getattr(torch.jit, "ScriptFunction", None)
_SCRIPT_MODULES = (torch.jit.ScriptModule,) if hasattr(torch.jit, "ScriptModule") else ()
torch_assert = torch._assert
#: What ``__module__`` is for PyTorch's functions on tensors.
OPERATOR_MODULES = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._ops.aten"}
    | {"torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"}
)

#: The attributes of a module that hold hooks which run when its state is saved or loaded.
STATE_HOOKS = (
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
#: Those that hold its state and its children.
STATE_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
#: The methods through which a class can save and load state in a way of its own.
STATE_METHODS = ("get_extra_state", "_save_to_state_dict", "_load_from_state_dict")


# Modes.


def switch_mode(kind: str, *settings: Any) -> Any:
    """Enter a mode, in a way that Dynamo and export record, and return what undoes it."""
    if kind == "autocast" and torch.compiler.is_dynamo_compiling():
        return torch.amp.autocast_mode._enter_autocast(*settings)
    if kind == "autocast":
        return torch.autocast(*settings).__enter__()
    if kind == "inference":
        return torch.autograd.grad_mode._enter_inference_mode(*settings)
    before = torch.is_grad_enabled()
    torch._C._set_grad_enabled(*settings)
    return before


def switch_back(kind: str, before: Any) -> None:
    if kind == "autocast" and torch.compiler.is_dynamo_compiling():
        torch.amp.autocast_mode._exit_autocast(before)
    elif kind == "autocast":
        before.__exit__(None, None, None)
    elif kind == "inference":
        torch.autograd.grad_mode._exit_inference_mode(before)
    else:
        torch._C._set_grad_enabled(before)


#: Marks an ``autocast`` that the model made with no dtype, and that so takes its caller's.
INHERITS_DTYPE = "fxkit_inherits_dtype"


def autocast_settings(context: Any) -> tuple[Any, ...]:
    dtype = None if vars(context).get(INHERITS_DTYPE) else context.fast_dtype
    return context.device, dtype, context._enabled, context._cache_enabled


def is_in_dispatch_mode() -> bool:
    """Whether export, ``make_fx`` or a fake mode is watching this thread. A dry run is not."""
    for index in range(_C._len_torch_dispatch_stack()):
        if not isinstance(_C._get_dispatch_stack_at(index), OperatorWatcher):
            return True
    return bool(_C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch))


def is_known_to_hold(condition: Any) -> bool:
    """Whether a compiler can prove a condition on sizes, without fixing any size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def specialised(number: Any) -> Any:
    """The value of a number that Dynamo may have made symbolic. It compiles again for another."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def constant_sym_node(value: float) -> Any:
    import sympy
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return SymNode(sympy.sympify(value), ShapeEnv(), type(value), value, constant=value)


def constant_under_dynamo(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def take_off_dispatch_mode(mode: TorchDispatchMode) -> bool:
    """Pop a ``TorchDispatchMode`` if it is the innermost one, and return whether it was."""
    depth = _C._len_torch_dispatch_stack()
    if depth and _C._get_dispatch_stack_at(depth - 1) is mode:
        _C._pop_torch_dispatch_stack(None)
        return True
    return False


def take_off_function_mode(mode: Any) -> bool:
    """Pop a ``TorchFunctionMode`` if it is the innermost one, and return whether it was."""
    depth = _C._len_torch_function_stack()
    if depth and _C._get_function_stack_at(depth - 1) is mode:
        _C._pop_torch_function_stack()
        return True
    return False


put_on_dispatch_mode = _C._push_on_torch_dispatch_stack
put_on_function_mode = _C._push_on_torch_function_stack


# Operators.


def is_mutating_operator(target: Any) -> bool:
    if isinstance(target, OpOverloadPacket):
        return any(is_mutating_operator(getattr(target, name)) for name in target.overloads())
    return isinstance(target, OpOverload) and target._schema.is_mutable


# FX.


def append_node(
    graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, name: str | None, annotation: Any
) -> fx.Node:
    """``graph.create_node`` without its search of the arguments, which takes half of its time."""
    if name is None:
        name = _node_name(target if isinstance(target, str) else target.__name__)
    node = graph.create_node(op, target, None, None, name, annotation)
    node._update_args_kwargs(args, kwargs)
    return node


@functools.lru_cache(maxsize=4096)
def _node_name(target: str) -> str:
    name = _BLANK_GRAPH._target_to_str(target).replace(".", "_")  # FX needs two passes for a dot.
    return "self_" if name == "self" else name  # FX would let it hide the module in its code.


_BLANK_GRAPH = fx.Graph()


def codegen_of(graph: fx.Graph) -> fx.graph.CodeGen:
    return graph._codegen


def fx_wrapped_names() -> list[tuple[dict[str, Any], str]]:
    """The globals and the name of everything that was given to ``torch.fx.wrap``."""
    wrapped = _symbolic_trace._wrapped_fns_to_patch.copy()
    return [(namespace, name) for (_, name), namespace in wrapped.items()]


def autowrapped_ids(tracer: fx.Tracer) -> set[int]:
    """The ids of the functions in a tracer's ``autowrap_modules`` and ``autowrap_functions``."""
    return tracer._autowrap_function_ids


def autowrapped_modules(tracer: fx.Tracer) -> list[Any]:
    return tracer._autowrap_search


@contextlib.contextmanager
def fx_tracing_flag() -> Iterator[None]:
    """Let ``is_fx_tracing()`` hold, where PyTorch keeps that to one thread."""
    scope = getattr(_symbolic_trace, "_is_fx_tracing_context", None)
    with scope(True) if scope else contextlib.nullcontext():
        yield


def is_script_module(module: nn.Module) -> bool:
    """Whether TorchScript compiled the module, where this torch still has TorchScript."""
    return isinstance(module, _SCRIPT_MODULES)


def is_compiled(thing: Any) -> bool:
    """Whether ``torch.compile`` made this function or module."""
    names = ("_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx")
    return any(map(getattr(thing, "__dict__", {}).get, names))


def is_proxyable(value: Any) -> bool:
    return type(value) in _symbolic_trace._proxyable_classes


# Hooks and checkpoints.


def backward_hooks_of(module: nn.Module) -> BackwardHook:
    return BackwardHook(module, module._get_backward_hooks()[0], module._get_backward_pre_hooks())


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._has_any_global_hook()
    )


def backward_hook_kinds(module: nn.Module) -> tuple[bool, bool]:
    """Whether the module has full backward hooks, and whether it has the deprecated kind."""
    full, deprecated = module._get_backward_hooks()
    return bool(full or module._get_backward_pre_hooks()), bool(deprecated)


def forward_hooks(module: nn.Module, before: bool) -> list[tuple[Callable[..., Any], bool]]:
    """The hooks that run before or after ``forward``, each with whether it takes ``kwargs``."""
    if before:
        hooks = {**_module._global_forward_pre_hooks, **module._forward_pre_hooks}
        with_kwargs = module._forward_pre_hooks_with_kwargs
    else:
        hooks = {**_module._global_forward_hooks, **module._forward_hooks}
        with_kwargs = _module._global_forward_hooks_with_kwargs | module._forward_hooks_with_kwargs
    return [(hook, key in with_kwargs) for key, hook in hooks.items()]


def checkpoint_generator() -> tuple[str, Callable[..., dict[str, Any]]]:
    """The name of the generator behind non-reentrant checkpoints, and a reader of its options."""
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(torch.utils.checkpoint, f"{name}_impl"):
        return f"{name}_impl", lambda *args, **options: options
    names = "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"
    return name, lambda function, *args, **kwargs: dict(zip(names, args, strict=False))
