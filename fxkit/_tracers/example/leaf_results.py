"""Guard what a leaf or a box returns, as far as traced code depends on it.

::

    out, weights = attend(x)   # A guard that it is a pair.
    if weights is None: ...    # A guard that `weights` is still a tensor, or still `None`.

A tensor needs that second guard only where Python asks about it, since any other use is a node that
does the same as eager with whatever it gets. A ``None`` is a constant, which the first guard fixes.
With ``auto_leaves`` it is a ``TracedObject``, and is treated like the tensor. A number may then
also turn into a tensor with no dimensions, as the length of a static cache does.

A guard that other inputs are likely to fail is an obstacle, so the caller becomes a leaf in turn.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat.cpython import questions
from fxkit._graph.runtime.guards import describe, outline_of
from fxkit._objects.structure import LITERALS, is_structure
from fxkit._tracers.auto_leaves.search import LeafSearch
from fxkit._tracers.example.results import Results
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.example.values.numbers import plain
from fxkit._tracers.recording.arguments import Arguments
from fxkit._tracers.recording.recorder import GraphRecorder


class LeafResults:
    """The results of one run's leaves and boxes."""

    def __init__(
        self,
        search: LeafSearch,
        recorder: GraphRecorder,
        values: ExampleValues,
        arguments: Arguments,
        results: Results,
    ) -> None:
        self._search, self._recorder, self._values = search, recorder, values
        self._arguments, self._results = arguments, results
        #: The tensors whose kind no guard has fixed, each with the leaf that returned it.
        self._unguarded: dict[fx.Node, Any] = {}

    def bind(self, callee: Any, result: Any, node: fx.Node, follows: bool) -> Any:
        """What the model is to see. ``follows`` gives stand-ins for None, dtypes and devices."""
        if isinstance(result, Tensor):
            return self._follow(callee, result, node)
        stays = not self._varies(callee, result)
        if not follows or self._hides_objects(result):
            self._recorder.guard(node, "structure", describe(result, exact=False), stays=stays)
            return self._results.bind(result, node)
        if id(result) in self._results.passed:
            self._recorder.guard(node, "class", type(result).__name__, stays=True)
        elif type(plain(result)) in (int, float):
            self._recorder.guard(node, "scalarness", True, stays=True)
            self._values.arithmetic.may_be_tensors.add(node)
        elif not _can_be_followed(result):
            self._recorder.guard(node, "outline", outline_of(result), stays=stays)
        return self._follow(callee, result, node)

    def _follow(self, callee: Any, value: Any, node: fx.Node) -> Any:
        if isinstance(value, Tensor):
            self._unguarded[node] = callee
            frame = self._recorder.stack.innermost()
            if frame is not None and questions.has_patterns(frame.f_code):
                self.look_at(node)
        elif _can_be_followed(value):
            self._search.may_give_none(callee, value is None)
            guard = functools.partial(self._recorder.guard, node, "structure", describe(value))
            return self._values.traced_object(value, node, guard)
        elif type(value) is tuple:
            read_item = functools.partial(self._results.read_part, operator.getitem, node)
            items = enumerate(value)
            return tuple([self._follow(callee, item, read_item(at, item)) for at, item in items])
        return self._results.bind(value, node)

    def look_at(self, node: fx.Node) -> None:
        """Python asks what kind of value a tensor is."""
        if node in self._unguarded:
            stays = not self._search.may_give_none(self._unguarded[node])
            self._recorder.guard(node, "structure", "Tensor", stays=stays)

    def _hides_objects(self, result: Any) -> bool:
        """Whether it holds an object that the model may read. An outline has only its class."""
        passed = self._results.passed
        inside = self._arguments.contents(result, closed=passed)
        return any(
            is_structure(part) and not isinstance(part, tuple | list | dict)
            for part in inside
            if part is not result and id(part) not in passed
        )

    def _varies(self, callee: Any, value: Any) -> bool:
        """Whether there is a sign that its structure is another for other inputs."""
        if type(value) in (tuple, list):
            is_uniform = len(set(map(type, value))) < 2
            is_counted = is_uniform and self._search.may_vary_in_length(callee, value)
            return is_counted or any(self._varies(callee, item) for item in value)
        if isinstance(value, LITERALS):
            return type(value) not in (int, float) and not _can_be_followed(value)
        # An object with no tensor in it, such as a context manager, is the outcome of a decision.
        has_tensor = any(isinstance(part, Tensor) for part in self._arguments.contents(value))
        return not (
            has_tensor or isinstance(value, torch.Size) or id(value) in self._results.passed
        )


def _can_be_followed(value: Any) -> bool:
    return value is None or isinstance(value, torch.dtype | torch.device)
