"""Record a call as generally as the model allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxkit._compat import stitching as dynamo
from fxkit._compat.patching import Patches
from fxkit._errors import FxkitError
from fxkit._objects.isolation import forked_generators
from fxkit._objects.snapshot import Snapshot, preserved
from fxkit._objects.thread import thread_state
from fxkit._stitch.assemble import assemble
from fxkit._stitch.check import Example, check, sees_changing_sizes
from fxkit._stitch.eager import EagerWatcher
from fxkit._stitch.inputs_outputs import Boundary
from fxkit._stitch.printing import diverted
from fxkit._stitch.recorder import Recorder
from fxkit._stitch.result import Stitched
from fxkit._stitch.tape import Tape
from fxkit._stitch.wholes import WholeCalls


class _Attempt(NamedTuple):
    #: Computed numbers stay values of the graph. If not, they are guarded.
    follows_numbers: bool = True
    #: Gradients are on even if the caller has them off, so that the result can be trained.
    enables_grad: bool = True
    #: The inputs need gradients, so that Dynamo keeps the backward of each Function.
    needs_gradients: bool = False
    may_need_gradients: bool = True
    #: Dynamo keeps ``float(x)`` in its graph, since outside it the number can only be guarded.
    captures_numbers: bool = False


class _TryAgain(Exception):
    def __init__(self, attempt: _Attempt) -> None:
        self.attempt = attempt


def record(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stitched:
    model = dynamo.uncompiled(model)
    owner = getattr(model, "__self__", model)
    root = owner if isinstance(owner, nn.Module) else nn.Module()
    if isinstance(root, torch.jit.ScriptModule):
        raise FxkitError("Dynamo cannot see into TorchScript. Stitch the module that was scripted.")
    if any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
        raise FxkitError("The model has lazy parameters. Call it once before stitching it.")

    attempt = _Attempt()
    with preserved(root, args, kwargs) as snapshot, thread_state(in_dry_run=True):
        example = Example(model, root, args, kwargs, snapshot)
        while True:
            try:
                return _record_once(example, attempt)
            except _TryAgain as again:
                attempt = again.attempt
            except Exception:
                # The model may have choked on a stand-in for a number, or on gradients.
                if attempt.needs_gradients:
                    attempt = attempt._replace(needs_gradients=False)
                elif attempt.follows_numbers:
                    attempt = attempt._replace(follows_numbers=False)
                elif attempt.enables_grad and not torch.is_grad_enabled():
                    attempt = _Attempt(enables_grad=False)
                else:
                    raise
            snapshot.restore()


def _record_once(example: Example, attempt: _Attempt) -> Stitched:
    model, root, args, kwargs, snapshot = example
    grad = attempt.enables_grad or torch.is_grad_enabled()
    inference = torch.is_inference_mode_enabled() and not attempt.enables_grad
    with torch.inference_mode(inference), torch.set_grad_enabled(grad):
        attributes = Snapshot(values=False)
        attributes.add(root)
        tape = Tape(root, snapshot)
        recorder = Recorder(tape, attempt.follows_numbers)
        boundary = Boundary(recorder, root, attempt.needs_gradients)
        forward = model.forward if isinstance(model, nn.Module) else model
        with dynamo.capturing_numbers(attempt.captures_numbers and attempt.follows_numbers):
            result = _run(recorder, model, *boundary.enter(forward, args, kwargs))
        boundary.leave(result, attributes.changes())

    reads_grad_mode = bool({"is_grad_enabled", "enable_grad"} & recorder.user_names)
    if not recorder.marks.all_printed():
        raise _TryAgain(attempt._replace(follows_numbers=False))
    if recorder.converts_tensors and attempt.follows_numbers and not attempt.captures_numbers:
        raise _TryAgain(attempt._replace(captures_numbers=True))
    if reads_grad_mode and grad and not torch.is_grad_enabled():
        raise _TryAgain(attempt._replace(enables_grad=False))
    can_add_gradients = attempt.may_need_gradients and "requires_grad" not in recorder.user_names
    if recorder.dropped_backward and can_add_gradients:
        raise _TryAgain(attempt._replace(needs_gradients=True, may_need_gradients=False))

    snapshot.restore()
    state_sizes = bool(boundary.resized) and sees_changing_sizes(example)
    boundary.guard_what_was_read(reads_grad_mode or not grad, state_sizes)
    name = getattr(model, "__name__", type(model).__name__)
    stitched = assemble(
        tape, boundary, recorder.usual, root, name if name.isidentifier() else "Stitched"
    )
    check(stitched.module, example, boundary.stored, may_differ_in_text=not attempt.follows_numbers)
    return stitched


def _run(
    recorder: Recorder, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    watcher = EagerWatcher(recorder)
    with forked_generators(), Patches() as patches:
        patches.callback(recorder.stop)
        # Optimized TorchScript would compute its gradients out of sight.
        patches.enter_context(torch.jit.optimized_execution(False))
        WholeCalls(recorder, watcher).install(patches)
        with diverted(recorder.take_text), watcher.function_mode, watcher.dispatch_mode:
            result = dynamo.run_dynamo(model, args, kwargs, recorder)
        recorder.finish()
    return result
