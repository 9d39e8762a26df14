"""Keep a dtype or a device dynamic where it only goes into a call.

In ``torch.zeros(n, device=x.device)``, Python gets a real ``torch.device``, which cannot be traced.
So reading it adds a guard. But if the bytecode hands it straight to a call, and that very call then
arrives with that very object, nothing else can have seen it. The guard is then taken back, and the
call gets the node ``x.device``.

With ``auto_leaves``, where each guard costs a leaf, Python gets a stand-in. That also follows
``dtype = x.dtype`` into a later ``y.to(dtype)``.
"""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._compat.cpython import bytecode, questions
from fxkit._tracers.example.values.facts import STATE, Facts, meta_for
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.recording.recorder import GraphRecorder

#: How many reads can be on their way into calls at once.
_MOST_PENDING = 8


class _Pending(NamedTuple):
    """A value that is on its way into a call."""

    frame: FrameType
    call: bytecode.Step
    value: Any
    guard: fx.Node


class TensorOptions:
    """One run's reads of dtypes and devices."""

    def __init__(self, recorder: GraphRecorder, values: ExampleValues) -> None:
        self._recorder, self._values, self._facts = recorder, values, values.facts
        #: Whether the model gets the result of ``follow``, and not the value itself.
        self.are_followed = False
        self._pending: list[_Pending] = []
        self._nodes: dict[tuple[fx.Node, str], fx.Node] = recorder.new_cache()

    def note_read(self, tensor: fx.Node, name: str, value: Any, caller: FrameType) -> None:
        """Python reads ``tensor.dtype`` or ``tensor.device``."""
        is_first_read = not self._recorder.is_guarded(tensor, name)
        guard = self._recorder.guard(tensor, name, value)
        self._pending = [item for item in self._pending[-_MOST_PENDING:] if item.guard is not guard]
        step, consumer = bytecode.current(caller), questions.consuming(caller)
        if is_first_read and step.value == name and consumer and consumer.name == "CALL":
            self._pending.append(_Pending(caller, consumer, value, guard))

    def follow(self, tensor: fx.Node, name: str, value: Any) -> Any:
        """A ``TracedObject`` for a dtype or a device. It is guarded if Python looks at it."""
        guard = functools.partial(self._recorder.guard, tensor, name, value)
        return self._values.traced_object(value, self.proxy_for(tensor, name, value).node, guard)

    def with_nodes(self, caller: FrameType, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of a call, with a proxy for each value that has come straight to it."""
        if not self._pending:
            return args, kwargs
        if caller.f_code is torch.overrides.handle_torch_function.__code__:
            caller = (caller.f_back and caller.f_back.f_back) or caller  # A function in Python.
        step = bytecode.current(caller)
        arrived = [item for item in self._pending if item.frame is caller and item.call is step]
        self._pending = [
            item for item in self._pending if item.frame is not caller or item.call is not step
        ]
        for item in arrived:
            uses = sum(value is item.value for value in (*args, *kwargs.values()))
            if uses == 1 and sum(other.value is item.value for other in arrived) == 1:
                tensor, name = item.guard.args[:2]
                self._recorder.retract(item.guard)
                proxy = self.proxy_for(tensor, name, item.value)
                args = tuple(proxy if value is item.value else value for value in args)
                kwargs = {
                    key: proxy if value is item.value else value for key, value in kwargs.items()
                }
        return args, kwargs

    def proxy_for(self, tensor: Any, name: Any, value: Any) -> fx.Proxy:
        """An argument that reads the dtype or the device of a node on each call."""
        if (tensor, name) not in self._nodes:
            add = functools.partial(self._recorder.helper, getattr, tensor, name)
            node = self._nodes[tensor, name] = self._recorder.with_meta(
                getattr, meta_for(value), add
            )
            self._facts[node] = Facts(STATE)
        return self._recorder.proxy_of(self._nodes[tensor, name], value)

    def forget(self) -> None:
        """Let go of the model's frames."""
        self._pending.clear()
