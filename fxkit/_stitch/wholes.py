"""Record eager calls that have a backward of their own: boxes, Functions and checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from fxkit._compat.dispatch import version
from fxkit._compat.onnx import subclasses_of
from fxkit._compat.patching import Patches
from fxkit._compat.stitching import break_graph, disabled, never_compiled
from fxkit._graph import runtime
from fxkit._objects.thread import thread_state
from fxkit._stitch.checkpoints import Region, checkpoint_arguments, checkpoint_result
from fxkit._stitch.eager import Call, EagerWatcher
from fxkit._stitch.modes import Modes
from fxkit._stitch.numbers import leaves, map_leaves, plain
from fxkit._stitch.recorder import Recorder
from fxkit._stitch.tape import refusal


class WholeCalls:
    """A box or a Function is one node, which runs its own Python again, prints and all."""

    def __init__(self, recorder: Recorder, watcher: EagerWatcher) -> None:
        self._recorder, self._tape, self._watcher = recorder, recorder.tape, watcher

    def install(self, patches: Patches) -> None:
        """Wrap each ``forward``, because ``apply`` is often looked up long before it is called."""
        for kind, forward in list(_forwards()):
            patches.set(kind, "forward", staticmethod(self._watched(kind, forward)))
        patches.enter_context(thread_state(tracer=self))

    @disabled
    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._recorder.is_recording:
            with thread_state(tracer=None):
                return box(*args, **kwargs)
        with self._recorder.step():
            run = functools.partial(box.run, *plain(args), **plain(kwargs))
            return self._record(Call(box, args, kwargs), run, self._recorder.modes())

    def _record(self, call: Call, run: Callable[[], Any], modes: Modes) -> Any:
        operands = leaves((call.args, call.kwargs))
        self._watcher.refuse_closures(operands)

        def watched_run() -> Any:
            self._watcher.given = set(map(id, operands))
            try:
                with self._recorder.mode, thread_state(tracer=None):
                    return run()
            finally:
                self._watcher.given = None

        return self._watcher.record(call, watched_run, modes, is_unsure=True)

    def _watched(self, kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        has_symbolic = hasattr(kind, "symbolic")

        @never_compiled
        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if has_symbolic:
                    break_graph("An autograd.Function stays whole for its symbolic")
                return forward(*args, **kwargs)
            if kind is not CheckpointFunction or not self._begin_checkpoint(*args[2:]):
                return self._apply(kind, forward, args, kwargs)
            # Dynamo stays on, and sees the inside as the backward pass runs it: with gradients.
            return self._end_checkpoint(args[1](*args[3:]))

        self._recorder.function_wrapper = watched.__code__  # type: ignore[attr-defined]
        return watched

    @disabled
    def _apply(self, kind: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._recorder.is_recording:
            return forward(*args, **kwargs)
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        given = args[1:] if has_context else args

        def run() -> Any:
            versions = {id(one): version(one) for one in given if isinstance(one, Tensor)}

            def own(one: Any) -> Any:
                """Autograd would make this view of an argument that is handed back, unseen."""
                is_argument = id(one) in versions and versions[id(one)] == version(one)
                return one.view_as(one) if is_argument else one

            return map_leaves(own, forward(*plain(args), **plain(kwargs)))

        with self._recorder.step():
            if kind.__name__ == "BackwardHookFunction":
                raise refusal("a module has a backward hook.", "Use Tensor.register_hook instead.")
            modes = Modes.now()
            modes = modes._replace(grad=self._recorder.grad and not modes.inference)
            return self._record(Call(runtime.apply_function, (kind, *given), kwargs), run, modes)

    @disabled
    def _begin_checkpoint(self, preserve_rng_state: bool, *args: Any) -> bool:
        recorder = self._recorder
        if not recorder.is_recording:
            return False
        with recorder.step():
            if recorder.grad:  # Without gradients a checkpoint is only a call.
                options = {"use_reentrant": True, "preserve_rng_state": preserve_rng_state}
                self._tape.regions += (Region(options),)
                self._tape.add(checkpoint_arguments, list(filter(torch.is_tensor, args)))
            recorder.reentrant.append(self._tape.regions)
            torch.set_grad_enabled(recorder.grad)
        return True

    @disabled
    def _end_checkpoint(self, result: Any) -> Any:
        recorder, tape = self._recorder, self._tape

        def hand_out(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            node = tape.add(checkpoint_result if recorder.grad else torch.detach, [value])
            tape.bind(own := value.detach(), node)
            if tape.has_unsure_size(value):
                tape.doubt_size(own)
            return own

        with recorder.step():
            recorder.reentrant.pop()
            torch.set_grad_enabled(False)
            return tuple(map(hand_out, result)) if isinstance(result, tuple) else hand_out(result)


def _forwards() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for kind in subclasses_of(Function):
        is_machinery = kind.__module__ == CheckpointFunction.__module__
        if kind.forward is not Function.forward and (
            kind is CheckpointFunction or not is_machinery
        ):
            yield kind, kind.forward
