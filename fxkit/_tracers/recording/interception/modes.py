"""The patches that tell a run when the model enters a grad mode, autocast or a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from fxkit._compat.patching import Patches
from fxkit._compat.tracing import INHERITS_DTYPE, autocast_settings, checkpoint_generator
from fxkit._graph import runtime
from fxkit._tracers.recording.interception.listener import Listener
from fxkit._tracers.recording.interception.objects import read
from fxkit._tracers.recording.interception.wrappers import intercept, refusing
from fxkit._tracers.recording.node_meta import Context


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
