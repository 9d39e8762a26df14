"""Trace a model that is itself TorchScript, which no tracer can look into.

The graph is one call of it. That graph lives on a plain module with the same children, parameters
and buffers, so that it has the model's ``state_dict`` keys::

    script.training = self.training
    guard(self.weight is script.weight)   # `to()` may have replaced one of the two.
    return script(x)
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from fxkit._graph import runtime
from fxkit._tracers.recording.interception.listener import recording
from fxkit._tracers.recording.recorder import GraphRecorder

_NOT_SHARED = (
    "The graph calls a TorchScript model whose tensors it no longer shares. Move that "
    "model, and trace it again."
)


def plain_form_of(script: Any) -> tuple[nn.Module, Callable[..., Any]]:
    """The module for the graph to live on, and the function to trace."""
    holder, saved = nn.Module().train(script.training), script.state_dict()
    for name, parameter in script.named_parameters(recurse=False):
        holder._parameters[name] = parameter
    for name, buffer in script.named_buffers(recurse=False):
        holder.register_buffer(name, buffer, persistent=name in saved)
    holder._modules.update(script.named_children())

    def call(*args: Any, **kwargs: Any) -> Any:
        if listener := recording():
            with listener.recorder.paused():
                _tie_together(listener.recorder, holder, script)
        return script(*args, **kwargs)

    vars(call)["__signature__"] = _signature_of(script)
    return holder, call


def _signature_of(script: Any) -> inspect.Signature:
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                argument.name,
                parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else parameter.empty,
            )
            for argument in script.forward.schema.arguments[1:]
        ]
    )


def _tie_together(recorder: GraphRecorder, holder: nn.Module, script: nn.Module) -> None:
    """Guard the holder's own tensors, which ``to()`` may replace, and one of its children's."""
    node = recorder.constant(script).node
    recorder.add(runtime.store, node, "training", recorder.attribute("training"))
    every = (name for name, _ in (*holder.named_parameters(), *holder.named_buffers()))
    nested = itertools.islice((name for name in every if "." in name), 1)
    for name in (*holder._parameters, *holder._buffers, *nested):
        read = functools.partial(recorder.helper, getattr)
        theirs = functools.reduce(read, name.split("."), node)
        recorder.guard(recorder.attribute(name), "identity", theirs, stays=True, fix=_NOT_SHARED)
