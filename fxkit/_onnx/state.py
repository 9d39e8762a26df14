"""Find the Python state that a model changes while it is exported, and judge it.

An ONNX file has no such state. So each change is one of three kinds::

    self.table = torch.arange(8)     # A cache, which the file computes for itself.
    self.history.append(y)           # It is left out, with a warning.
    self.calls += 1; y * self.calls  # The next call computes something else, so it is refused.

``torch.export`` puts back a module's attributes by itself, and so the changes are read from inside
the export, as the model's call ends.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxkit._aot.effects import fills_only_caches
from fxkit._errors import TraceError
from fxkit._graph.module import graph_modules
from fxkit._objects.dry_run import dry_run
from fxkit._objects.equality import same_values
from fxkit._objects.python_state import PythonState
from fxkit._objects.state_changes import Change, Verdict, changes_in
from fxkit._onnx.symbolics import fragment_of

Example = tuple[Any, tuple[Any, ...], dict[str, Any]]


class ChangeLog:
    """What the latest call of a model in this thread has changed."""

    def __init__(self) -> None:
        self.in_model: list[Change] = []
        #: A file takes its arguments anew on each call, so these never freeze anything. Those in an
        #: argument that the model returns, such as a key-value cache, are left out.
        self.in_arguments: list[Change] = []
        self._thread = threading.get_ident()
        self._states: list[tuple[PythonState, PythonState]] = []

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Hook into the model's calls for the length of a block."""
        with (
            model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._after),
        ):
            yield

    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self._states.append((_state_of(model), _state_of(args, kwargs)))

    def _after(self, model: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread:
            self.in_model, in_arguments = map(_changes_since, self._states.pop())
            returned = {place.key for place in _state_of(result).places} if in_arguments else ()
            self.in_arguments = [c for c in in_arguments if c.place.key not in returned]


def _state_of(*roots: object) -> PythonState:
    """Export keeps notes of its own in the attributes of tensors, so those are left out."""
    return PythonState(*roots, into=lambda value: not isinstance(value, Tensor))


def _changes_since(state: PythonState) -> list[Change]:
    changes = (change for place in state.changed_places() for change in changes_in(place))
    return list(filter(_is_the_models, changes))


def _is_the_models(change: Change) -> bool:
    """False for a library's own doing, and for a buffer, whose update the program has."""
    is_buffer = change.is_attribute and change.place.holder is not vars(change.place.owner)
    return not (change.verdict is Verdict.IGNORE or change.adds_a_hook or is_buffer)


def are_caches(changes: list[Change], example: Example) -> bool:
    """Whether the changes make no difference to any later call."""
    if not all(change.may_be_a_cache for change in changes):
        return False
    try:
        return fills_only_caches(*example)
    except TraceError:  # The state has some other use, which `refuse_if_it_matters` looks into.
        return False


def refuse_if_it_matters(
    what: str, example: Example, program: ExportedProgram, export: Callable[[], ExportedProgram]
) -> None:
    """Call the model once, export it again from the state that this leaves, and compare."""
    model, args, kwargs = example
    with dry_run(model, args, kwargs):
        arguments = _state_of(args, kwargs)
        with torch.no_grad():
            model(*args, **kwargs)
        arguments.restore()
        is_same = _compute_the_same(export(), program)
    if not is_same:
        raise TraceError(
            f"The model changes {what}, and then computes something else, which its ONNX file "
            "would not. Pass such state in as a tensor, and return its new value. If it is a "
            "cache, fill it with an eager call first."
        )


def _compute_the_same(first: ExportedProgram, second: ExportedProgram) -> bool:
    if _calls_of(first) != _calls_of(second):
        return False
    return all(map(same_values, _constants_of(first), _constants_of(second)))


def _calls_of(program: ExportedProgram) -> list[str]:
    nodes = [node for owner in graph_modules(program.graph_module) for node in owner.graph.nodes]
    # The first argument of a stand-in is a serial number.
    return [repr((n.target, n.args[1:] if fragment_of(n) else n.args, n.kwargs)) for n in nodes]


def _constants_of(program: ExportedProgram) -> list[Tensor]:
    """The plain tensors that the graph reads. An attribute that is only assigned is not one."""
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    used = [node.name for node in program.graph.find_nodes(op="placeholder") if node.users]
    return [program.constants[names[name]] for name in used if name in names]
