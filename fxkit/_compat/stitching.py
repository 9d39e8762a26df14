"""Run Dynamo for one call, in a way that its other users do not notice."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo import eval_frame as frames
from torch._dynamo import eval_frame
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import get_traced_code
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxkit._compat.patching import Patches

__all__ = ["TorchDispatchMode"]

F = TypeVar("F", bound=Callable[..., Any])
#: What Dynamo's graphs call to switch gradients on and off.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
_one_at_a_time = threading.RLock()


class Observer(Protocol):
    """What is told about a run."""

    #: Dynamo compiles as if this mode were not there.
    mode: torch.overrides.TorchFunctionMode
    #: Dynamo takes an instance of this class for the unknown number in its attribute ``tensor``.
    number_class: Any

    def backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]: ...

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Entered while Dynamo itself is at work."""

    def saw_code(self, code: types.CodeType) -> None:
        """Dynamo has read this code."""

    def size_was_fixed(self, tensor: torch.Tensor | None) -> None:
        """Dynamo relies on the size of this tensor or, with ``None``, perhaps of any."""


def run_dynamo(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], observer: Observer
) -> Any:
    """Call the model under ``torch.compile``, with caches and limits of its own."""
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], sys.maxsize)
    context: Any = torch._dynamo.optimize(observer.backend, dynamic=False, isolate_recompiles=True)
    with _one_at_a_time, torch._dynamo.config.patch(limits), Patches() as patches:
        _observe_frames(patches, context, observer)
        _observe_values(patches, observer)
        return context(model)(*args, **kwargs)


def capturing_numbers(enabled: bool) -> Any:
    return torch._dynamo.config.patch({"capture_scalar_outputs": True} if enabled else {})


def uncompiled(model: Any) -> Any:
    if isinstance(model, eval_frame.OptimizedModule):
        return model._orig_mod
    return model


def _observe_frames(patches: Patches, context: Any, observer: Observer) -> None:
    """Send every frame to ``context``, even those inside the user's own compiled functions."""
    thread, compile_frame = threading.get_ident(), context.callback
    seen: dict[int, types.CodeType] = {}

    def callback(frame: Any, *state: Any) -> Any:
        code = frame.f_code
        if id(code) not in seen and not frames._get_total_cache_entry_count(code):
            patches.callback(_forget, code, context._isolate_recompiles_id)
        seen[id(code)] = code
        observer.saw_code(code)
        with observer.paused():
            return compile_frame(frame, *state)

    callback._torchdynamo_orig_backend = compile_frame  # type: ignore[attr-defined]
    choose_callback = eval_frame._callback_from_stance
    set_region = frames.set_eval_frame_isolate_recompiles_id

    @never_compiled
    def our_callback(wanted: Any) -> Any:
        is_ours = threading.get_ident() == thread and wanted not in (None, False)
        if is_ours:
            set_region(context._isolate_recompiles_id)
        return callback if is_ours else choose_callback(wanted)

    @never_compiled
    def after_guards(hit: bool) -> bool:
        if hit and threading.get_ident() == thread:
            observer.size_was_fixed(None)
        return earlier_hook(hit) if earlier_hook else hit

    patches.set(eval_frame, "_callback_from_stance", our_callback)
    earlier_hook: Any = frames.set_guard_complete_hook(after_guards)  # type: ignore[arg-type]
    patches.callback(frames.set_guard_complete_hook, earlier_hook)


def _forget(code: types.CodeType, region: int) -> None:
    """Drop what Dynamo keeps for this code, unless somebody else has compiled it meanwhile."""
    ours = len(frames._get_cache_entries_for_region(code, region))
    if ours and ours == frames._get_total_cache_entry_count(code):
        frames.reset_code(code)


def _observe_values(patches: Patches, observer: Observer) -> None:
    thread, wrap = threading.get_ident(), VariableBuilder._wrap

    def wrap_observed(builder: VariableBuilder, value: Any) -> Any:
        if type(value) is observer.number_class:
            return _unknown_number(builder, value.tensor)
        variable = wrap(builder, value)
        if threading.get_ident() == thread and isinstance(value, torch.Tensor):
            observer.size_was_fixed(value)
            if isinstance(variable, TensorVariable) and value.ndim == 0:
                # Or Dynamo would branch on the value that it has now, and guard that by itself.
                example_of(variable.as_proxy().node).item_memo = None
        return variable

    def in_another_mode(state: SymbolicTorchFunctionState) -> bool:
        return any(mode.value is not observer.mode for mode in state.mode_stack)

    def format_without_source(tx: Any, *options: Any) -> None:
        """Torch 2.13 gives the text of a number the number's source, and so takes it for that."""
        if threading.get_ident() == thread and isinstance(tx.stack[-1], SymNodeVariable):
            tx.stack[-1] = copy.copy(tx.stack[-1].realize())
            tx.stack[-1].source = None
        format_value(tx, *options)

    format_value = InstructionTranslatorBase._format_value
    patches.set(InstructionTranslatorBase, "_format_value", format_without_source)
    patches.set(VariableBuilder, "_wrap", wrap_observed)
    # Its advice on avoiding a break is out of place when the breaks are what was asked for.
    patches.set(TensorVariable, "_warn_capture_scalar_outputs", staticmethod(lambda: None))
    patches.set(SymbolicTorchFunctionState, "in_torch_function_mode", in_another_mode)


def _unknown_number(builder: VariableBuilder, tensor: torch.Tensor) -> Any:
    tx = builder.tx
    variable = VariableBuilder(tx, AttrSource(builder.source, "tensor"))(tensor)
    with Patches() as patches, torch._dynamo.config.patch(capture_scalar_outputs=True):
        patches.set(tx.fake_mode, "allow_scalar_outputs", True)
        return variable.call_method(tx, "item", [], {})


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling the function as a frame. It may still inline it."""
    eval_frame.skip_code(function.__code__)
    return function


def break_of(module: fx.GraphModule) -> tuple[str, list[traceback.FrameSummary]] | None:
    """Why Dynamo ended this graph and where, unless it ran to the end of its function."""
    reason: Any = module.compile_subgraph_reason
    return (reason.reason, reason.user_stack) if reason.graph_break else None


def code_being_compiled() -> list[types.CodeType]:
    """In a backend: the code of the frame and of each call that Dynamo inlined into it."""
    return get_traced_code() or []


def example_of(node: fx.Node) -> Any:
    """The fake value that Dynamo had for a node."""
    return node.meta.get("example_value")


def is_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def keeps_backward(node: fx.Node) -> bool:
    """Whether this is the call of an ``autograd.Function`` that Dynamo did not just inline."""
    return getattr(node.target, "__name__", "") == "autograd_function_apply"


def saved_tensor_hook() -> Any:
    """The hook that packs what autograd saves, as inside a checkpoint that is not reentrant."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def inside_function_forward() -> bool:
    """PyTorch switches forward-mode gradients off in the forward of an ``autograd.Function``."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def without_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Take this function mode, and all dispatch modes, off their stacks."""
    stack = torch.overrides._get_current_function_mode_stack()
    torch._dynamo.utils.set_torch_function_mode_stack([one for one in stack if one is not mode])
    try:
        with _disable_current_modes():
            yield
    finally:
        torch._dynamo.utils.set_torch_function_mode_stack(stack)


def sizes_follow_from_sizes(function: Callable[..., Any], arguments: Any) -> bool:
    """Whether the call works on tensors that have no values, so that its sizes depend on none."""
    try:
        with FakeTensorMode() as mode, torch.no_grad(), _quiet_fakes():
            args, kwargs = pytree.tree_map_only(torch.Tensor, mode.from_tensor, arguments)
            function(*args, **kwargs)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _quiet_fakes() -> Iterator[None]:
    with Patches() as patches:
        patches.set(torch._subclasses.fake_tensor.log, "disabled", True)
        yield


def disabled(function: F) -> F:
    """Keep Dynamo out of the function altogether."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)
