"""Record the eager calls that have a backward of their own: boxes, Functions and checkpoints.

A box or an ``autograd.Function`` is *opaque*: one node, which runs its Python again in each call of
the module, prints and all. A reentrant checkpoint is a Function too, but it is looked into, so that
Dynamo's graphs inside it are pieces like any other.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from fxkit._compat.autograd_functions import FunctionClass, call_forward, intercept_forward
from fxkit._compat.dispatch import version
from fxkit._compat.export.onnx import subclasses_of
from fxkit._compat.patching import Patches
from fxkit._compat.stitching.eager import BackwardHookFunction
from fxkit._compat.stitching.frames import break_graph, disabled, never_compiled
from fxkit._compat.tracing import constant_under_dynamo
from fxkit._graph import runtime
from fxkit._objects.thread import thread_state
from fxkit._stitch.checkpoints import Checkpoint, checkpoint_arguments, checkpoint_result
from fxkit._stitch.modes import Modes
from fxkit._stitch.recording.eager import EagerCalls
from fxkit._stitch.recording.flat_graph import Call, refusal
from fxkit._stitch.recording.numbers import leaves, like, plain
from fxkit._stitch.recording.recorder import Recorder
from fxkit._tracers.recording.signature import is_spellable


class OpaqueCalls:
    """Adds the calls of boxes and Functions to a recording, where Dynamo does not trace them."""

    def __init__(self, recorder: Recorder, eager: EagerCalls) -> None:
        self._recorder, self._flat, self._eager = recorder, recorder.flat, eager
        self._thread = recorder.thread

    def install(self, patches: Patches) -> None:
        """Intercept boxes, and every Function that exists by now.

        The tracers intercept a Function when it is first applied. That is too late here, because
        Dynamo reads ``forward`` without applying anything.
        """
        # A subclass comes first, or it would inherit its base's patch and be intercepted twice.
        functions = sorted(_function_classes(), key=lambda function: -len(function.__mro__))
        for function in functions:
            listener = functools.partial(self.on_forward, hasattr(function, "symbolic"))
            intercept_forward(patches, function, listener)
            never_compiled(function.forward)
        patches.enter_context(thread_state(tracer=self))

    @disabled
    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a box calls in place of its body while this is the thread's tracer."""
        if not self._recorder.is_recording:
            with thread_state(tracer=None):
                return box(*args, **kwargs)
        with self._recorder.step():
            run = functools.partial(box.run, *plain(args), **plain(kwargs))
            call = Call(box, args, kwargs)
            if not all(map(is_spellable, kwargs)):
                call = Call(runtime.call_with_keywords, (box, args, kwargs))
            return self._record(call, run, self._recorder.modes())

    def _record(self, call: Call, run: Callable[[], Any], modes: Modes) -> Any:
        operands = leaves((call.args, call.kwargs))
        self._eager.refuse_closures(operands)

        def run_watched() -> Any:
            with self._eager.allowing_only(operands), thread_state(tracer=None):
                return run()

        node, result = self._eager.record(call, run_watched, modes, may_vary=True)
        self._guard_kind(node, result)
        return result

    def _guard_kind(self, node: fx.Node, result: Any) -> None:
        """Unlike an operator, Python may return ``None`` or another dtype for other values."""
        flat, segment, where = self._flat, self._flat.open_eager_segment, f"The result of {node}"
        if result is None:
            flat.guard(node, "presence", False, where, within=segment)
        if "dtype" in self._recorder.questions.facts:
            for tensor in filter(torch.is_tensor, leaves(result)):
                flat.guard(tensor, "dtype", tensor.dtype, where, within=segment)

    # Functions.

    @never_compiled
    def on_forward(
        self,
        has_symbolic: bool,
        function: FunctionClass,
        forward: Any,
        context: Any,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """What runs in place of the ``forward`` of each Function."""
        if torch.compiler.is_dynamo_compiling():
            if has_symbolic and _current_thread() == self._thread:
                break_graph("An autograd.Function stays whole for its symbolic")
            return call_forward(forward, context, args, kwargs)
        if function is CheckpointFunction:
            body, preserve_rng_state, *operands = args
            if self._enter_checkpoint(preserve_rng_state, operands):
                # Dynamo stays on, and sees the body as the backward runs it: with gradients.
                return self._leave_checkpoint(body(*operands))
        return self._apply(function, forward, context, args, kwargs)

    @disabled
    def _apply(
        self, function: FunctionClass, forward: Any, context: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        recorder = self._recorder
        if not recorder.is_recording:
            return call_forward(forward, context, args, kwargs)

        def run() -> Any:
            versions = {id(arg): version(arg) for arg in args if isinstance(arg, Tensor)}

            def as_output(value: Any) -> Any:
                # Of an argument that is handed back, autograd would make this view out of sight.
                is_argument = id(value) in versions and versions[id(value)] == version(value)
                return value.view_as(value) if is_argument else value

            result = call_forward(forward, context, plain(args), plain(kwargs))
            return _map_outputs(as_output, result)

        with recorder.step():
            if function is BackwardHookFunction:
                raise refusal("a module has a backward hook.", "Use Tensor.register_hook instead.")
            # PyTorch has switched gradients off by now, but the node will run outside `apply`.
            modes = Modes.now()
            modes = modes._replace(grad=recorder.outer_grad_mode and not modes.inference)
            return self._record(Call(runtime.apply_function, (function, *args), kwargs), run, modes)

    # Reentrant checkpoints.

    @disabled
    def _enter_checkpoint(self, preserve_rng_state: bool, operands: list[Any]) -> bool:
        """Begin a checkpoint in the graph, and return whether it is being recorded."""
        recorder, flat = self._recorder, self._flat
        if not recorder.is_recording:
            return False
        with recorder.step():
            if recorder.outer_grad_mode:  # Without gradients a checkpoint is only a call.
                options = {"use_reentrant": True, "preserve_rng_state": preserve_rng_state}
                flat.checkpoints += (Checkpoint(options),)
                flat.add(checkpoint_arguments, *filter(torch.is_tensor, operands))
            recorder.reentrant.append(flat.checkpoints)
            torch.set_grad_enabled(recorder.outer_grad_mode)
        return True

    @disabled
    def _leave_checkpoint(self, result: Any) -> Any:
        """End the checkpoint, and return its results without gradients, as ``apply`` expects."""
        recorder, flat = self._recorder, self._flat

        def as_output(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            output = value.detach()
            marker: Any = checkpoint_result if recorder.outer_grad_mode else torch.detach
            flat.bind(output, flat.add(marker, value))
            if recorder.sizes.varies(value):
                recorder.sizes.mark_varying(output)
            return output

        with recorder.step():
            recorder.reentrant.pop()
            torch.set_grad_enabled(False)
            return _map_outputs(as_output, result)


@constant_under_dynamo
def _current_thread() -> int:
    return threading.get_ident()


def _map_outputs(function: Callable[[Any], Any], result: Any) -> Any:
    """Map the outputs of a Function, which returns one or a tuple of them."""
    if isinstance(result, tuple):
        return like(result, [function(output) for output in result])
    return function(result)


def _function_classes() -> list[FunctionClass]:
    """The Functions that have a ``forward``, but for the helpers of ``torch.utils.checkpoint``."""
    return [
        function
        for function in subclasses_of(Function)
        if function.forward is not Function.forward
        and (function is CheckpointFunction or function.__module__ != CheckpointFunction.__module__)
    ]
