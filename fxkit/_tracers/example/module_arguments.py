"""A module that the model is handed as an argument, which may be another one on the next call.

In ``forward(self, x, layer)``, the call ``layer(x)`` becomes one node that calls the placeholder.
``layer.weight`` and ``layer.first`` are read from it on each call, and ``layer.eps`` is guarded.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from fxkit._graph.runtime.guards import describe
from fxkit._tracers.example.results import Results, is_constant
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.recording.interception.listener import recording
from fxkit._tracers.recording.interception.objects import Source
from fxkit._tracers.recording.recorder import GraphRecorder

_SAME_MODULE = "The model reads more of this module than a graph can follow. Pass the same module."


class ModuleArgument(Source):
    """The source of the ``TracedObject`` that the model gets for such a module."""

    def __init__(
        self,
        recorder: GraphRecorder,
        values: ExampleValues,
        results: Results,
        module: nn.Module,
        node: fx.Node,
    ) -> None:
        super().__init__(recorder, module, node, self._guard_identity)
        self._values, self._results = values, results

    def _guard_identity(self) -> None:
        same = self.recorder.constant(self.value).node
        self.recorder.guard(self.node, "identity", same, fix=_SAME_MODULE)

    def call(self, args: Any, kwargs: Any) -> Any:
        listener = recording()
        module = self.recorder.proxy_of(self.node, self.value)
        return listener and listener.call_opaque("call_method", "__call__", (module, *args), kwargs)

    def attribute(self, name: str) -> Any:
        if not hasattr(self.value, name):
            self.recorder.guard(self.recorder.helper(hasattr, self.node, name), "bool", False)
        value = getattr(self.value, name)
        is_members = type(value) is dict and all(map(_can_be_followed, value.values()))
        if not (is_members or _can_be_followed(value)):
            return super().attribute(name)
        return self._bind(getattr, self.node, name, value)

    def assign(self, name: str, value: Any) -> None:
        what = f"The model assigns `{name}` to a module that it is given as an argument."
        raise self.recorder.refuse(what)

    def _bind(self, getter: Callable[..., Any], parent: fx.Node, key: Any, value: Any) -> Any:
        node = self._results.read_part(getter, parent, key, value)
        self.recorder.guard(node, "kind", describe(value), stays=True)
        if isinstance(value, nn.Module):
            child = ModuleArgument(self.recorder, self._values, self._results, value, node)
            return self._values.stand_in_for(child)
        if type(value) is dict:  # Its children or its parameters, as `nn.Sequential` reads them.
            bind = functools.partial(self._bind, operator.getitem, node)
            return {name: bind(name, member) for name, member in value.items()}
        self._values.facts[node].rank_from = None
        return self._results.bind(value, node) if isinstance(value, Tensor) else value


def _can_be_followed(value: Any) -> bool:
    return isinstance(value, Tensor | nn.Module) or is_constant(value)
