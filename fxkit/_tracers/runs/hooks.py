"""Call a module that is traced through, with its hooks.

A forward hook is traced like the module's own code. One that cannot be, because it keeps
activations in a list or hands them to NumPy, stays a call in the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from fxkit._compat.tracing import backward_hook_kinds, forward_hooks, has_hooks
from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._objects.snapshot import Snapshot
from fxkit._tracers.recording.current import StartAgain
from fxkit._tracers.recording.interception.functions import Reach

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run


def call_with_hooks(
    run: Run, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if not has_hooks(module):
        return forward(*args, **kwargs)
    for hook, takes_kwargs in forward_hooks(module, before=True):
        result = _call(run, hook, module, args, *[kwargs][:takes_kwargs])
        if result is not None and takes_kwargs:
            args, kwargs = result
        elif result is not None:
            args = result if isinstance(result, tuple) else (result,)

    has_backward_hooks, has_deprecated_ones = backward_hook_kinds(module)
    if has_deprecated_ones:
        raise run.refusal(
            f"A graph cannot replay register_backward_hook on {type(module).__name__}.",
            "Use register_full_backward_hook, or pass the module in leaves=.",
        )
    if has_backward_hooks:
        hooks, hooked = run.call_whole(
            "call_function", runtime.begin_backward_hooks, (run.constant(module), *args), {}
        )
        args = tuple(operator.getitem(hooked, index) for index in range(len(args)))

    output = forward(*args, **kwargs)
    for hook, takes_kwargs in forward_hooks(module, before=False):
        result = _call(run, hook, module, args, *[kwargs][:takes_kwargs], output)
        output = output if result is None else result
    if has_backward_hooks:
        output = run.call_whole("call_function", runtime.end_backward_hooks, (hooks, output), {})
    return output


def _call(run: Run, hook: Any, module: nn.Module, *args: Any) -> Any:
    capture = run.capture
    key: Any = getattr(getattr(hook, "func", hook), "__code__", type(hook))
    if key in capture.whole_hooks:
        # Hooks often look their module up in a dict, so they get the model's own and no copy.
        call = run.constant(hook), run.constant(module), *args
        result = run.call_whole("call_function", runtime.call_hook, call, {})
        if run.has_values or capture.whole_hooks[key]:
            return result
        run.guard(result.node, "presence", False, fix="Trace with an example.")
        return None

    with run.paused():
        capture.snapshot.add(hook, "a hook")
        capture.reach.callable(hook)
        outside = Snapshot(values=False, skipping=capture.names.modules)
        outside.add(hook)
        Reach(outside, lambda function: None).callable(hook)
    try:
        result = hook(module, *args)
    except Exception as error:
        if run.has_values and not isinstance(error, TraceError):
            raise
        capture.whole_hooks[key] = False
        raise StartAgain from None
    with run.paused():
        if outside.changes():
            capture.whole_hooks[key] = result is not None
            raise StartAgain
    return result
