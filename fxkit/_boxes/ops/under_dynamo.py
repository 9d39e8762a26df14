"""Put a box's operator into the graph that Dynamo is tracing. Importing this imports Dynamo.

Dynamo cannot trace the definition of an operator, and would be slow to trace the flattening of a
module, so both happen at compile time, beside the trace.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.entry import entry_plan
from fxkit._boxes.ops.flatten.signature import flatten_call, shared_signature
from fxkit._boxes.ops.flatten.state import Body, CallFlattener, Replica, SameModule
from fxkit._boxes.ops.flatten.tree import (
    ATOMS,
    SINGLE,
    Assemble,
    Constant,
    Path,
    Slot,
    Traced,
    Tree,
    Unsupported,
    subtrees,
)
from fxkit._boxes.ops.infer.inference import infer_metadata, needs_of
from fxkit._boxes.ops.infer.metadata import Purity, current_autocast
from fxkit._boxes.ops.register import define
from fxkit._boxes.ops.stale_state import refuse_earlier_changes, watch_later_uses
from fxkit._compat import dynamo
from fxkit._compat.dynamo import comptime
from fxkit._compat.modules import identities
from fxkit._errors import FxkitError
from fxkit._objects.dry_run import dry_run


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
        #: The changed objects of which the body gets an up-to-date copy, by ``id``.
        self.copied: set[int] = set()

    def is_pending(self, value: Any) -> bool:
        return not self._live and self._frame.is_modified(value)

    def attributes(self, value: Any) -> dict[str, Any]:
        self.copied.add(id(value))
        found = super().attributes(value) | self._frame.new_attributes(value)
        return {name: self._current(attribute) for name, attribute in found.items()}

    def container(self, value: Any, path: Path, where: str) -> Tree | None:
        return super().container(self._current(value), path, where)

    def _current(self, value: Any) -> Any:
        if not (isinstance(value, list | dict) and self._frame.is_modified(value)):
            return value
        self.copied.add(id(value))
        return self._frame.new_contents(value)


def _record(context: Any) -> None:
    frame = dynamo.Frame(context, Traced)
    try:
        _add_node(frame)
    except dynamo.COMPILE_ERRORS:
        raise
    except Exception as error:
        if not isinstance(error, FxkitError) and frame.may_break_graph():
            # The body rejects this call. Run eagerly, it raises where the caller can catch it.
            frame.break_graph(f"A box raises {error!r}.", "Correct the call.")
        raise dynamo.passed_through(error) from error


def _add_node(frame: dynamo.Frame) -> None:
    box, source = frame.pinned(frame.local("box"))
    args, kwargs = frame.python(frame.local("args")), frame.python(frame.local("kwargs"))
    flattener = _Flattener(frame, box)
    flat = flatten_call(box, args, kwargs, flattener, (source, (getattr, "body")))
    refuse_earlier_changes(frame, box, flat.form, flattener.copied)
    module = args[0].value if box.is_module and isinstance(args[0], Traced) else None
    for value, its_source in frame.objects:
        _guard(frame, box, value, its_source, is_callee=value is module)
    if flat.form.callee != Body():
        _guard(frame, box, box, source, is_callee=True)

    signature = shared_signature(box, flat.form)
    variables = list(map(frame.variable_at, flat.operands, flat.paths))
    operands = list(map(frame.fake, variables))
    examples = functools.partial(_real_operands, frame, variables)
    autocast = current_autocast()
    metadata = infer_metadata(
        signature, operands, needs_of(signature, operands), autocast, examples
    ).metadata
    if metadata.purity is Purity.EFFECTS:
        watch_later_uses(frame, box, flat.form)
    plan = entry_plan(signature, metadata, autocast)
    operator = define(plan)
    results = frame.call(operator.op, operator.packing.pack(variables), box.annotation)
    returned = dict(zip(plan.returned, results, strict=False))
    leaves = [
        returned[index]
        if index in returned
        else frame.variable_for(metadata.leaves[index].sizes[0])
        for index in range(plan.result_count)
    ]
    frame.set_local("leaves", frame.tuple_of(leaves))
    if plan.result != SINGLE:
        frame.set_local("assemble", frame.variable_for(Assemble(plan.result)))


def _real_operands(frame: dynamo.Frame, variables: Sequence[dynamo.Variable]) -> list[Any]:
    """Compute the operands from the real inputs of the call that is being compiled."""
    inputs = frame.real_inputs()
    with dry_run(inputs), torch.no_grad():
        return frame.compute(variables, inputs)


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
    # Flattening a module on every step is slow, and needless while nothing in it is replaced.
    seen = identities(value) if isinstance(value, nn.Module) and _is_shallow(expected) else None
    settings = [*map(_immutable_settings, value.modules())] if seen else []

    def holds(thing: Any, keep_alive: object = settings) -> bool:
        is_untouched = seen and isinstance(thing, nn.Module) and identities(thing) == seen
        return is_untouched or outline(thing) == expected

    frame.guard(source, holds, f"the settings of the {type(value).__name__} in box {box.name}")


def _is_shallow(tree: Tree | None) -> bool:
    """Whether a module can change only by getting a new attribute or member."""
    simple = Replica | SameModule | Slot | Constant
    return all(
        isinstance(one, simple) or getattr(one, "kind", 0) is tuple for one in subtrees(tree)
    )


def _immutable_settings(module: nn.Module) -> list[Any]:
    """Holding on to them keeps a new value from being given the ``id`` of an old one."""
    return [value for value in vars(module).values() if type(value) in (*ATOMS, tuple)]
