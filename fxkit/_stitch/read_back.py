"""Refuse a model that reads what its previous call has stored in a plain attribute.

The module stores a computed value as the model does. But where the attribute held no tensor before,
the module has that first value built in, and would never look at the new one::

    def forward(self, x):                        # self.peak starts as 0.0
        scale = self.peak                        # The graph has the constant 0.0.
        self.peak = max(scale, x.max().item())

Equal results on the example would prove nothing, so the model's second call is watched instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from fxkit._compat.watching import FunctionWatcher, OperatorWatcher
from fxkit._objects.walk import walk
from fxkit._stitch.recording.flat_graph import refusal
from fxkit._stitch.recording.numbers import TracedFloat, TracedInt, leaves
from fxkit._stitch.recording.outputs import Assignment


@contextlib.contextmanager
def refusing_to_read_back(root: nn.Module, assignments: list[Assignment]) -> Iterator[None]:
    """In this block, any use of what those attributes now hold raises ``TraceError``."""
    watched: dict[int, tuple[Any, _Stored]] = {}
    for assignment in assignments:
        if assignment.depends_on_input and not isinstance(assignment.old, Tensor):
            stored = _Stored(assignment.path)
            value = stored.with_stand_ins(assignment.read(root))
            setattr(root.get_submodule(assignment.module), assignment.name, value)
            parts = walk(value, into=lambda part: not isinstance(part, nn.Module))
            watched |= {id(part): (part, stored) for part in parts}

    def refuse_watched(function: Any, args: Any) -> None:
        for leaf in leaves(args):
            if id(leaf) in watched:
                watched[id(leaf)][1].refuse()

    def call_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        refuse_watched(operator, (args, kwargs))
        return operator(*args, **kwargs)

    with (
        FunctionWatcher(refuse_watched).in_this_thread(),
        OperatorWatcher(call_operator).in_this_thread(),
    ):
        yield


class _Stored:
    """A ``NumberRecorder`` for the numbers in one attribute, which refuses all that it is told."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._node = fx.Graph().placeholder("stored")

    def with_stand_ins(self, value: Any) -> Any:
        """The attribute's value, with a traced number in place of each plain one."""
        if type(value) in (int, float):
            return (TracedInt if type(value) is int else TracedFloat)(
                value, self._node, self, False
            )
        if type(value) in (list, tuple, torch.Size):
            return type(value)([self.with_stand_ins(item) for item in value])
        if type(value) is dict:
            return {key: self.with_stand_ins(item) for key, item in value.items()}
        return value

    def refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            f"the model reads back what its previous call has stored in {self._path}.",
            "Keep that state in a buffer, or in a tensor that is there from the start.",
        )

    compute = specialize = to_text = refuse
