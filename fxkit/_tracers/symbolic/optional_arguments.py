"""Set up a symbolic trace: find the arguments for which it matters whether they are ``None``."""

from __future__ import annotations

import functools
import inspect
import typing
from typing import Any

import torch
from torch import fx

from fxkit._compat import bytecode
from fxkit._errors import TraceError
from fxkit._tracers.recording.interception import patches as interception
from fxkit._tracers.recording.node_meta import constant_key, frozen
from fxkit._tracers.recording.signature import Signature, Slot
from fxkit._tracers.runs.attributes import Mode
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.schedule import MakeRun
from fxkit._tracers.runs.second_run import settled_runs
from fxkit._tracers.symbolic.run import SymbolicRun


def symbolic_call(capture: Capture, concrete_args: Any) -> MakeRun:
    """A proxy is never ``None``, so an argument that the model tests for it gets a guard."""
    interception.hear_parameters()
    signature = Signature(capture.function)
    make = functools.partial(SymbolicRun, capture, signature, concrete_args)
    optional = [slot.name for slot in signature.slots if _may_be_none(slot, capture.function)]
    optional = [name for name in optional if name not in (concrete_args or ())]
    if (
        not optional
        or isinstance(concrete_args, tuple)
        or isinstance(capture.model, fx.GraphModule)
    ):
        return functools.partial(make, [], None)

    def steps(absent: str | None) -> list[Any]:
        mode = Mode(None, torch.is_grad_enabled())
        return list(settled_runs(functools.partial(make, [], absent), mode, {})[0].graph.nodes)

    def matters(name: str) -> bool:
        try:
            return _keys(steps(name), name) != _keys(with_all, name)
        except TraceError:
            return True

    with_all = steps(None)
    return functools.partial(make, [name for name in optional if matters(name)], None)


def _may_be_none(slot: Slot, function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    annotation = slot.annotation
    return not slot.is_variadic and (
        slot.default is None
        or type(None) in typing.get_args(annotation)
        or (isinstance(annotation, str) and ("None" in annotation or "Optional" in annotation))
        or (code is not None and slot.name in bytecode.compared_with_none(code))
    )


def _keys(nodes: list[fx.Node], absent: str) -> list[Any]:
    position = {node: index for index, node in enumerate(nodes)}

    def leaf(value: Any) -> Any:
        if isinstance(value, fx.Node):
            is_absent = value.op == "placeholder" and value.target == absent
            return constant_key(None) if is_absent else position[value]
        return constant_key(value)

    return [(node.target, frozen((node.args, node.kwargs), leaf)) for node in nodes]
