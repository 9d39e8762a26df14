"""Put a box's operator into the graph that Dynamo is tracing. Importing this imports Dynamo.

Dynamo cannot trace the definition of an operator, and would be slow to trace the flattening of a
module, so both happen at compile time, beside the trace.
"""

from __future__ import annotations

import types
from typing import Any

from torch import nn

from fxkit._errors import FxkitError, LoweringError
from fxkit._ops.definition import Definition
from fxkit._ops.entry import entry_plan
from fxkit._ops.functions import global_names
from fxkit._ops.register import define
from fxkit._ops.rehearsal import needs_of, rehearse
from fxkit._ops.rule import current_autocast
from fxkit._ops.signature import flatten_call, shared_signature
from fxkit._ops.state import Body, CallFlattener
from fxkit._ops.surroundings import Surroundings, held_by
from fxkit._ops.tree import SINGLE, Assemble, Path, Traced, Tree, Unsupported
from fxkit._torch import dynamo
from fxkit._torch.dynamo import comptime


class _CompileError(LoweringError, dynamo.PassedThrough):
    """Reaches the caller of a compiled function without being wrapped."""


def call(box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function, and ``_record`` sets its locals."""
    leaves: Any = None
    assemble: Any = None
    comptime(_record)
    if leaves is None:  # Dynamo has given up on this frame.
        return box.run(*args, **kwargs)
    return leaves[0] if assemble is None else assemble(*leaves)


class _Flattener(CallFlattener):
    """Sees objects as the traced code has left them."""

    def __init__(self, frame: dynamo.Frame, box: Definition) -> None:
        super().__init__(live=box.effects)
        self._frame = frame

    def attributes(self, value: Any) -> dict[str, Any]:
        return super().attributes(value) | self._frame.new_attributes(value)

    def items(self, mapping: dict[str, Any]) -> dict[str, Any]:
        return self._frame.new_contents(mapping) if self._frame.is_modified(mapping) else mapping

    def container(self, value: Any, path: Path, where: str) -> Tree | None:
        if isinstance(value, list | dict) and self._frame.is_modified(value):
            value = self._frame.new_contents(value)
        return super().container(value, path, where)


def _record(context: Any) -> None:
    frame = dynamo.Frame(context, Traced)
    try:
        _add_node(frame)
    except FxkitError as error:
        raise _CompileError(str(error)) from error


def _add_node(frame: dynamo.Frame) -> None:
    box, source = frame.pinned(frame.local("box"))
    args, kwargs = frame.python(frame.local("args")), frame.python(frame.local("kwargs"))
    flat = flatten_call(box, args, kwargs, _Flattener(frame, box), (source, (getattr, "body")))
    _refuse_stale_state(frame, box, flat.form)
    module = args[0].value if box.is_module and isinstance(args[0], Traced) else None
    for value, its_source in frame.objects:
        _guard(frame, box, value, its_source, is_callee=value is module)
    if flat.form.callee != Body():
        _guard(frame, box, box, source, is_callee=True)

    signature = shared_signature(box, flat.form)
    variables = list(map(frame.variable_at, flat.operands, flat.paths))
    operands, examples = list(map(frame.fake, variables)), list(map(frame.example, variables))
    autocast = current_autocast()
    rule = rehearse(signature, operands, needs_of(signature, operands), autocast, examples).rule
    plan = entry_plan(signature, rule, autocast)
    returned = dict(zip(plan.returned, frame.call(define(plan).op, variables), strict=False))
    leaves = [
        returned[index] if index in returned else frame.variable_for(rule.leaves[index].sizes[0])
        for index in range(plan.result_count)
    ]
    frame.set_local("leaves", frame.tuple_of(leaves))
    if plan.result != SINGLE:
        frame.set_local("assemble", frame.variable_for(Assemble(plan.result)))


def _guard(frame: dynamo.Frame, box: Definition, value: Any, source: Any, is_callee: bool) -> None:
    """Compile again when a setting of an object changes. Dynamo guards the tensors itself."""
    live = box.effects

    def outline(thing: Any) -> Tree | None:
        flattener = CallFlattener(live=live)
        try:
            if is_callee and isinstance(thing, nn.Module):
                return flattener.module(thing, (None,), "", called=False)
            if is_callee:
                return flattener.body(thing.body, (None,))
            return flattener.flatten(thing, (None,), "")
        except (Unsupported, AttributeError):  # Another kind of object has taken its place.
            return None

    expected = outline(value)
    description = f"the settings of the {type(value).__name__} that box {box.name} is given"
    frame.guard(source, lambda thing: outline(thing) == expected, description)


def _refuse_stale_state(frame: dynamo.Frame, box: Definition, form: Any) -> None:
    """Dynamo changes Python objects only after the graph has run, too late for the body."""
    for thing in Surroundings([box.body, *held_by(form)]).objects():
        stale = frame.is_modified(thing)
        if isinstance(thing, types.FunctionType):
            names = global_names(thing.__code__)
            stale = any(frame.assigns_global(thing.__globals__, name) for name in names)
            stale |= any(map(frame.is_modified, thing.__closure__ or ()))
        if stale:
            frame.break_graph(
                f"Box {box.name} reads Python state that the compiled code has just changed.",
                "Pass the value to the box as an argument.",
            )
