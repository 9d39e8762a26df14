"""Set up a symbolic trace: find the arguments for which it matters whether they are ``None``.

A proxy is never ``None``, so ``forward(x, mask=None)`` is traced as if a mask were given. That is
right for a call without one too if the mask is only passed on. So the model is also run with
``None`` in that place, and the argument gets a guard unless both runs give the same graph.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Hashable
from typing import Any

from torch import fx

from fxkit._compat.cpython import questions
from fxkit._errors import TraceError
from fxkit._tracers.recording.interception import patches
from fxkit._tracers.recording.node_meta import arguments_key, constant_key
from fxkit._tracers.recording.signature import Signature, Slot
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.run import MakeRun
from fxkit._tracers.runs.schedule import record_alone
from fxkit._tracers.symbolic.run import SymbolicCall, SymbolicRun


def symbolic_run_maker(capture: Capture, concrete_args: Any) -> MakeRun:
    """What makes the runs of a symbolic trace. Each optional argument costs a run here."""
    patches.patch_member_reads()
    signature = Signature(capture.function)
    optional = [
        slot.name
        for slot in signature.slots
        if _may_be_none(slot, capture.function) and slot.name not in (concrete_args or ())
    ]
    call = SymbolicCall(signature, concrete_args, optional)
    if (
        not optional
        or isinstance(concrete_args, tuple)
        or isinstance(capture.model, fx.GraphModule)
    ):
        return functools.partial(SymbolicRun, capture, call._replace(optional=()))

    def graph_without(name: str | None) -> fx.Graph:
        make_run = functools.partial(SymbolicRun, capture, call._replace(absent=name))
        return record_alone(capture, make_run, is_trial=name is not None)

    def matters(name: str) -> bool:
        try:
            return _keys(graph_without(name), name) != _keys(with_all, name)
        except TraceError:
            return True

    with_all = graph_without(None)
    required = [name for name in optional if matters(name)]
    return functools.partial(SymbolicRun, capture, call._replace(required=required))


def _may_be_none(slot: Slot, function: Any) -> bool:
    if slot.is_variadic:
        return False
    annotation, code = slot.annotation, getattr(inspect.unwrap(function), "__code__", None)
    tested = questions.compared_with_singletons(code) if code is not None else {}
    return (
        slot.default is None
        or type(None) in typing.get_args(annotation)
        or (isinstance(annotation, str) and ("None" in annotation or "Optional" in annotation))
        or None in tested.get(slot.name, ())
    )


def _keys(graph: fx.Graph, absent: str) -> list[Hashable]:
    """A key for each node, in which the placeholder ``absent`` counts as ``None``."""
    position = {node: index for index, node in enumerate(graph.nodes)}

    def of_node(node: fx.Node) -> Hashable:
        is_absent = node.op == "placeholder" and node.target == absent
        return constant_key(None) if is_absent else position[node]

    return [(node.target, arguments_key((node.args, node.kwargs), of_node)) for node in graph.nodes]
