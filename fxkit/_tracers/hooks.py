"""Call a module that is traced through, with its hooks, as ``nn.Module.__call__`` would.

A forward hook is traced like the module's own code. One that cannot be, because it keeps
activations in a list or hands them to NumPy, stays a call in the graph. That shows only when it has
run, so the trace then starts again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from fxkit._compat.tracing import backward_hook_kinds, forward_hooks, has_hooks
from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._recording.arguments import Arguments
from fxkit._recording.listener import Listener, StartAgain
from fxkit._state.changes import Change, PythonState, changes_in
from fxkit._tracers.capture import Capture
from fxkit._tracers.leaf_state import LeafStateCheck


class Hooks:
    """Runs the hooks of one run's modules."""

    def __init__(
        self, capture: Capture, listener: Listener, arguments: Arguments, leaf_state: LeafStateCheck
    ) -> None:
        self._capture, self._recorder = capture, listener.recorder
        self._arguments, self._leaf_state = arguments, leaf_state
        self._call_opaque, self._is_same = listener.call_opaque, listener.is_same

    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace ``forward`` and the hooks around it."""
        if not has_hooks(module):
            return forward(*args, **kwargs)
        for hook, takes_kwargs in forward_hooks(module, before=True):
            result = self._call_hook(hook, module, (args, kwargs) if takes_kwargs else (args,))
            if result is not None and takes_kwargs:
                args, kwargs = result
            elif result is not None:
                args = result if isinstance(result, tuple) else (result,)

        has_backward_hooks, has_deprecated_hooks = backward_hook_kinds(module)
        if has_deprecated_hooks:
            raise self._recorder.refuse(
                f"A graph cannot replay register_backward_hook on {type(module).__name__}.",
                "Use register_full_backward_hook, or pass the module in leaves=.",
            )
        if has_backward_hooks:
            owner = self._recorder.constant(module)
            backward_hooks, hooked = self._add(runtime.begin_backward_hooks, owner, *args)
            args = tuple(operator.getitem(hooked, index) for index in range(len(args)))

        output = forward(*args, **kwargs)
        for hook, takes_kwargs in forward_hooks(module, before=False):
            given = (args, kwargs, output) if takes_kwargs else (args, output)
            result = self._call_hook(hook, module, given)
            output = output if result is None else result
        if has_backward_hooks:
            output = self._add(runtime.end_backward_hooks, backward_hooks, output)
        return output

    def _add(self, target: Callable[..., Any], *args: Any) -> Any:
        return self._call_opaque("call_function", target, args, {})

    def _call_hook(self, hook: Any, module: nn.Module, args: tuple[Any, ...]) -> Any:
        capture, recorder = self._capture, self._recorder
        key: Any = getattr(getattr(hook, "func", hook), "__code__", type(hook))
        if key not in capture.lessons.opaque_hooks:
            return self._trace_hook(key, hook, module, args)
        # Hooks often look their module up in a dict, so they get the model's own and no copy.
        result = self._add(runtime.call_hook, *map(recorder.constant, (hook, module)), *args)
        if capture.has_values or capture.lessons.opaque_hooks[key]:
            return result
        recorder.guard(result.node, "presence", False, fix="Trace with an example.")
        return None

    def _trace_hook(
        self, key: Hashable, hook: Any, module: nn.Module, args: tuple[Any, ...]
    ) -> Any:
        """Trace through a hook, and start again if it fails or changes something outside."""
        capture = self._capture
        with self._recorder.paused():
            capture.dry_run.watch(hook, "a hook")
            capture.functions.prepare(hook)
            outside = PythonState(hook, into=self._is_outside)
        try:
            result = hook(module, *args)
            result = None if self._is_same(result, None) else result
        except Exception as error:
            if capture.has_values and not isinstance(error, TraceError):
                raise
            capture.lessons.opaque_hooks[key] = False
            raise StartAgain from None
        with self._recorder.paused():
            changes = [change for place in outside.changed_places() for change in changes_in(place)]
            if any(map(self._must_be_repeated, changes)):
                capture.lessons.opaque_hooks[key] = result is not None
                raise StartAgain
        return result

    def _must_be_repeated(self, change: Change) -> bool:
        """A library's new entry passes for a cache, unless it depends on the inputs."""
        return not change.is_harmless or self._arguments.holds_data(change.new)

    def _is_outside(self, value: Any) -> bool:
        """Whether an object is neither a module of the model nor made by this call's traced code.

        To collect its layers' outputs, a model may leave a new list where its hooks find it, such
        as in a ``ContextVar``. Filling that is no different from filling a local list.
        """
        if issubclass(type(value), nn.Module):
            return value not in self._capture.names.modules
        return value in self._capture.dry_run or self._leaf_state.is_made_by_a_callee(value)
