"""Run a model under Dynamo for one call, and report each frame that Dynamo compiles.

``torch.compile`` tells a backend about graphs only. A stitch must also know what each frame assumed
about sizes, and must keep the numbers that it follows from being baked in. Dynamo has no hooks for
either, so a few of its functions are patched while the call runs. The patches act only in the
calling thread, and Dynamo's caches are left as they were.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.tensor import TensorVariable
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState

from fxkit._compat.patching import Patches
from fxkit._compat.stitching.formatting import defer_formatting
from fxkit._compat.stitching.shape_guards import FrameShapes, ShapeWatcher
from fxkit._compat.watching import FunctionWatcher

F = TypeVar("F", bound=Callable[..., Any])
#: The base of the errors that Dynamo raises when it cannot trace some code.
DynamoError = TorchDynamoException

_NO_LIMITS = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
#: Every number that can change reaches Dynamo inside a tensor, so a plain one is a constant.
_PLAIN_NUMBERS_ARE_CONSTANTS = {"specialize_int": True, "specialize_float": True}


class Observer(Protocol):
    """What ``run_dynamo`` reports to."""

    def backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The backend, as for ``torch.compile``."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Entered while Dynamo itself is at work."""

    def is_traced_number(self, value: object) -> bool:
        """Whether the value stands for the number that its attribute ``carrier`` holds.

        A carrier is a scalar tensor, or an empty tensor whose first size is the number.
        """

    def on_frame(self, code: types.CodeType) -> None:
        """This code is about to run, compiled or not."""

    def on_compile(self, shapes: FrameShapes) -> None:
        """A frame has been compiled under these assumptions, and is about to run."""

    def on_cache_hit(self) -> None:
        """A frame that was compiled earlier is about to run again, on tensors that go untold."""


def run_dynamo(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    observer: Observer,
    *,
    dynamic: bool,
    capture_scalars: bool,
) -> Any:
    """Call the model under ``torch.compile``, with caches of its own and no limit on recompiles.

    With ``dynamic``, a frame is compiled anew each time that it runs, because only then does Dynamo
    tell which tensors its guards on sizes are about.
    """
    settings: dict[str, Any] = _NO_LIMITS | (_PLAIN_NUMBERS_ARE_CONSTANTS if dynamic else {})
    if capture_scalars:
        settings["capture_scalar_outputs"] = True
    weak_observer = weakref.proxy(observer)  # Dynamo keeps each backend for good.

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Any:
        return weak_observer.backend(module, inputs)

    context = torch._dynamo.optimize(backend, dynamic=dynamic, isolate_recompiles=True)
    with torch._dynamo.config.patch(settings), Patches() as patches:
        shapes = ShapeWatcher()
        if dynamic:
            shapes.install(patches)
        _report_frames(patches, context, observer, shapes)
        _report_cache_hits(patches, observer, allow_hits=not dynamic)
        _wrap_values(patches, observer, shapes)
        defer_formatting(patches)
        _ignore_watching_modes(patches)
        # This advice on avoiding a break is out of place when the breaks are what was asked for.
        patches.set(TensorVariable, "_warn_capture_scalar_outputs", staticmethod(lambda: None))
        return context(model)(*args, **kwargs)


def _report_frames(
    patches: Patches, context: Any, observer: Observer, shapes: ShapeWatcher
) -> None:
    """Send every frame to ``context``, even those inside the user's own compiled functions."""
    thread, compile_frame = threading.get_ident(), context.callback
    region = context._isolate_recompiles_id
    seen: dict[int, types.CodeType] = {}

    def callback(frame: Any, *state: Any) -> Any:
        code = frame.f_code
        if id(code) not in seen and not c_eval_frame._get_total_cache_entry_count(code):
            patches.callback(_drop_cache, code, region)
        seen[id(code)] = code
        observer.on_frame(code)
        assumed = shapes.begin_frame()
        with observer.paused():
            compiled = compile_frame(frame, *state)
        if compiled.guarded_code is not None:
            patches.callback(_drop_globals, compiled.guarded_code.code)
            observer.on_compile(assumed)
        return compiled

    callback._torchdynamo_orig_backend = compile_frame  # type: ignore[attr-defined]
    usual_callback = eval_frame._callback_from_stance
    set_region = c_eval_frame.set_eval_frame_isolate_recompiles_id

    @never_compiled
    def choose_callback(wanted: Any) -> Any:
        if threading.get_ident() != thread or wanted in (None, False):
            return usual_callback(wanted)
        set_region(region)
        return callback

    patches.set(eval_frame, "_callback_from_stance", choose_callback)


def _drop_cache(code: types.CodeType, region: int) -> None:
    """Drop what Dynamo keeps for this code, unless somebody else has compiled it meanwhile."""
    ours = len(c_eval_frame._get_cache_entries_for_region(code, region))
    if ours and ours == c_eval_frame._get_total_cache_entry_count(code):
        c_eval_frame.reset_code(code)


def _drop_globals(generated: types.CodeType) -> None:
    """Remove what Dynamo has put among the user's globals for the code that it generated.

    It would do so once that code is freed. But those globals lead back to the code, so they would
    stay for good, and keep the model's weights alive.
    """
    hooks = CleanupManager.instance.get(generated) or []
    while hooks:
        hooks.pop()()


def _report_cache_hits(patches: Patches, observer: Observer, allow_hits: bool) -> None:
    thread = threading.get_ident()

    @never_compiled
    def after_guards(hit: bool) -> bool:
        if hit and threading.get_ident() == thread:
            hit = allow_hits
            if hit:
                observer.on_cache_hit()
        return earlier_hook(hit) if earlier_hook else hit

    earlier_hook: Any = c_eval_frame.set_guard_complete_hook(after_guards)  # type: ignore[arg-type]
    patches.callback(c_eval_frame.set_guard_complete_hook, earlier_hook)


def _wrap_values(patches: Patches, observer: Observer, shapes: ShapeWatcher) -> None:
    """Make traced numbers symbolic, and note each tensor that a frame reads."""
    thread, wrap = threading.get_ident(), VariableBuilder._wrap

    def wrap_observed(builder: VariableBuilder, value: Any) -> Any:
        if threading.get_ident() != thread:
            return wrap(builder, value)
        if observer.is_traced_number(value):
            return _symbolic_number(builder, value.carrier)
        if type(value) is torch.Size and any(map(observer.is_traced_number, value)):
            return _symbolic_shape(builder, value)
        variable = wrap(builder, value)
        if isinstance(variable, TensorVariable) and isinstance(value, Tensor):  # Or NumPy's.
            fake = variable.as_proxy().node.meta["example_value"]
            shapes.note_input(value, fake, builder.tx.output.shape_env)
            _hide_scalar_value(builder, fake)
        return variable

    patches.set(VariableBuilder, "_wrap", wrap_observed)


def _hide_scalar_value(builder: VariableBuilder, fake: Tensor) -> None:
    """Make Dynamo forget the value that it has read from a scalar tensor.

    It would branch on that value, and its guards would call ``item()`` as if the model did.
    """
    value = getattr(fake, "item_memo", None)
    if value is not None:
        fake.item_memo = None  # type: ignore[attr-defined]
        tracked = builder.tx.output.tracked_fakes
        tracked[:] = [entry for entry in tracked if entry.fake is not value]


def _symbolic_number(builder: VariableBuilder, carrier: Tensor) -> Any:
    """Trace ``carrier.size(0)`` or ``carrier.item()``, so that the carrier is a graph input."""
    tx = builder.tx
    variable = VariableBuilder(tx, AttrSource(builder.source, "carrier"))(carrier)
    if carrier.ndim:
        return variable.call_method(tx, "size", [ConstantVariable.create(0)], {})
    with Patches() as patches, torch._dynamo.config.patch(capture_scalar_outputs=True):
        patches.set(tx.fake_mode, "allow_scalar_outputs", True)
        return variable.call_method(tx, "item", [], {})


def _symbolic_shape(builder: VariableBuilder, shape: torch.Size) -> Any:
    """Wrap each size by itself. Dynamo would take the whole shape for a constant."""
    builder.install_guards(GuardBuilder.SEQUENCE_LENGTH)
    sizes = [
        VariableBuilder(builder.tx, GetItemSource(builder.source, dim))(size)
        for dim, size in enumerate(shape)
    ]
    return SizeVariable(sizes, source=builder.source)


def _ignore_watching_modes(patches: Patches) -> None:
    """Have Dynamo trace as if fxkit's function modes, which change no result, were not there."""

    thread, in_any_mode = threading.get_ident(), SymbolicTorchFunctionState.in_torch_function_mode

    def in_another_mode(state: SymbolicTorchFunctionState) -> bool:
        if threading.get_ident() != thread:
            return in_any_mode(state)
        return not all(isinstance(mode.value, FunctionWatcher) for mode in state.mode_stack)

    patches.set(SymbolicTorchFunctionState, "in_torch_function_mode", in_another_mode)


def uncompiled(model: Any) -> Any:
    """The module inside a result of ``torch.compile``, or else the model itself."""
    return model._orig_mod if isinstance(model, eval_frame.OptimizedModule) else model


def never_compiled(function: F) -> F:
    """Keep Dynamo from compiling the function as a frame. It may still inline it."""
    eval_frame.skip_code(function.__code__)
    return function


def disabled(function: F) -> F:
    """Keep Dynamo out of the function, and of all that it calls."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def break_graph(reason: str) -> None:
    """End the graph that Dynamo is tracing."""
    torch._dynamo.graph_break(reason)
