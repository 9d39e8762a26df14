"""Compare a stitched module with its model, on the example.

A recording cannot see everything: the clock, a counter in C, a kernel that writes behind PyTorch's
back. Such things show when the module and the model are each called twice in a row. The two calls
also tell a cache, which the model fills once, from state that it changes each time.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxkit._compat.watching import FunctionWatcher, OperatorWatcher
from fxkit._errors import GuardError, TraceError
from fxkit._graph.module import ROOT
from fxkit._objects.dry_run import DryRun, dry_run
from fxkit._objects.equality import difference
from fxkit._objects.python_state import PythonState
from fxkit._objects.state_changes import Change, Verdict, changes_in
from fxkit._objects.structure import LITERALS, attributes_of, is_structure, items_of
from fxkit._stitch.example import Example
from fxkit._stitch.read_back import refusing_to_read_back
from fxkit._stitch.recording.outputs import Outputs
from fxkit._stitch.recording.printing import redirected_output

_TEXT = "the printed text"
#: A tensor that should be zero may be off by rounding errors of values this large.
_LEAST_SCALE = 1e-4


class _Outcome(NamedTuple):
    """What one call did."""

    #: Each tensor and literal that a caller could look at afterwards, by a description of it.
    values: dict[str, Any]
    #: The entries of Python state that it changed. See ``_entry_of``.
    changed: set[Any]
    operators: list[Any]


def check(module: nn.Module, example: Example, outputs: Outputs, text_is_guarded: bool) -> None:
    """Raise ``TraceError`` unless the module does twice what the model does twice.

    With ``text_is_guarded``, a difference in what they print is only a warning. It cannot come from
    a tensor then, but from something like a clock.
    """
    actual, expected = _call_module_twice(module, example, outputs), _call_twice(example, outputs)
    _refuse_unreplayed(outputs, example.run, actual[0], *expected)
    for ordinal, want, got in zip(("first", "second"), expected, actual, strict=False):
        for what in want.values | got.values:
            if _is_close(want.values.get(what), got.values.get(what)):
                continue
            problem = f"{what} differs from the model's in the {ordinal} call with the example"
            if what == _TEXT and text_is_guarded:
                warnings.warn(f"The stitch prints what it recorded: {problem}.", stacklevel=5)
                continue
            raise TraceError(
                f"Cannot stitch: {problem}, so the model depends on something that a graph "
                "cannot hold, such as Python state that changes. Keep that state in a buffer, or "
                "that code whole with fxkit.wrap(effects=True)."
            )


def _refuse_unreplayed(
    outputs: Outputs, run: DryRun, module_call: _Outcome, first: _Outcome, second: _Outcome
) -> None:
    """Refuse each change of the model's that has no node, unless the module is right without it."""
    fills_a_table = any(assignment.old is None for assignment in outputs.assignments) or any(
        change.may_be_a_cache and any(map(torch.is_tensor, values))
        for change, values, _ in outputs.unreplayed
    )
    for change, values, depends_on_input in outputs.unreplayed:
        if _entry_of(change) in module_call.changed:  # A box or a Function makes it when it runs.
            continue
        adds_weights = any(isinstance(v, nn.Module | nn.Parameter) and v not in run for v in values)
        is_made_once = _entry_of(change) not in second.changed
        # The module runs the first call for ever. That may differ from later ones only in that it
        # fills a table, and not, say, in that it initializes weights from its input.
        is_like_later_calls = first.operators == second.operators or (
            change.may_be_a_cache and fills_a_table
        )
        if depends_on_input or adds_weights or not (is_made_once and is_like_later_calls):
            raise TraceError(
                f"Cannot stitch: the model changes {change.name}, which a graph cannot replay.\n"
                "Keep that state in a buffer, or change it in a box with effects=True. If only "
                "the first call changes it, call the model once before you stitch it."
            )


def _entry_of(change: Change) -> tuple[Any, Any]:
    """Equal for two changes to one attribute, variable, item or list."""
    return change.place.key, change.key


def reads_changing_sizes(example: Example) -> bool:
    """Whether the sizes that the model's Python reads follow its state, as of a growing buffer."""
    sizes_per_call: list[list[Any]] = []

    def note_size(function: Any, args: tuple[Any, ...]) -> None:
        is_shape = getattr(function, "__self__", None) is Tensor.shape
        if is_shape or function in (Tensor.size, Tensor.__len__, Tensor.numel):
            sizes_per_call[-1].append(function(*args))

    for _ in range(3):
        sizes_per_call.append([])
        with (
            dry_run(example.args, example.kwargs),
            redirected_output(lambda stream, text: None),
            FunctionWatcher(note_size).in_this_thread(),
        ):
            example.call_eagerly()
    example.run.undo()
    return sizes_per_call[1] != sizes_per_call[2]  # The first call may only have built a table.


def _call_module_twice(module: nn.Module, example: Example, outputs: Outputs) -> list[_Outcome]:
    """The outcomes of two calls of the module in a row, or of one if a guard stops the second."""
    stand_in = vars(module)[ROOT]
    example.run.watch(stand_in)
    example = example._replace(model=module, root=stand_in)
    outcomes = [_call(example, outputs)]
    with contextlib.suppress(GuardError):
        outcomes.append(_call(example, outputs))
    example.run.undo()
    return outcomes


def _call_twice(example: Example, outputs: Outputs) -> list[_Outcome]:
    """The outcomes of two calls of the model in a row."""
    outcomes = [_call(example, outputs)]
    with refusing_to_read_back(example.root, outputs.assignments):
        outcomes.append(_call(example, outputs))
    example.run.undo()
    return outcomes


def _call(example: Example, outputs: Outputs) -> _Outcome:
    """Call the model, and then put the arguments back as they were."""
    printed: list[str] = []
    operators: list[Any] = []

    def note_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operators.append(operator)
        return operator(*args, **kwargs)

    before = example.run.python.again() if outputs.unreplayed else PythonState()
    with dry_run(example.args, example.kwargs) as arguments_run:
        with (
            redirected_output(lambda stream, text: printed.append(text)),
            OperatorWatcher(note_operator).in_this_thread(),
        ):
            result = example.call_eagerly()
        visible = {"the result": result, "the arguments": (example.args, example.kwargs)}
        visible |= {stored.path: stored.read(example.root) for stored in outputs.assignments}
        values = _copy_values(visible, example.run) | {_TEXT: "".join(printed)}
        arguments_run.draws.keep()  # The next call is to draw other numbers than this one.
    changes = [change for place in before.changed_places() for change in changes_in(place)]
    changed = {_entry_of(change) for change in changes if change.verdict is not Verdict.IGNORE}
    return _Outcome(values, changed, operators)


def _copy_values(visible: dict[str, Any], run: DryRun) -> dict[str, Any]:
    """Each tensor and literal in some named values, and where each tensor's gradient goes."""
    values: dict[str, Any] = {}
    for name, value in visible.items():
        for path, part in _leaves_with_paths(value, name):
            if isinstance(part, Tensor):
                values[path] = part.detach().clone()
                values[f"the gradient of {path}"] = _gradient_targets(part, run)
            else:
                values[path] = part
    return values


def _leaves_with_paths(
    value: Any, path: str, ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Unlike ``walk``, this gives literals too, and an object once for each path to it."""
    if isinstance(value, (Tensor, *LITERALS)):
        yield path, value
    elif is_structure(value) and id(value) not in ancestors:
        ancestors, items = (*ancestors, id(value)), items_of(value) or {}
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _leaves_with_paths(item, f"{path}[{key!r}]", ancestors)
        for name, item in attributes_of(value).items():
            yield from _leaves_with_paths(item, f"{path}.{name}", ancestors)


def _gradient_targets(tensor: Tensor, run: DryRun) -> set[int] | None:
    """The ids of the parameters and inputs that the tensor's backward gets to, if it has one."""
    if not tensor.requires_grad:
        return None
    reached: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in reached:
            reached.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    leaves = [step.variable for step in reached if hasattr(step, "variable")]
    return {id(leaf) for leaf in leaves if leaf in run}


def _is_close(expected: Any, actual: Any) -> bool:
    """Whether two entries of ``_Outcome.values`` agree, up to rounding."""
    if isinstance(expected, set) and isinstance(actual, set):
        return expected <= actual  # A reentrant checkpoint hides the leaves inside it.
    if isinstance(expected, float) and isinstance(actual, float):
        expected, actual = torch.tensor([expected, actual], dtype=torch.float64)
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return type(expected) is type(actual) and bool(expected == actual)
    if expected.is_nested or expected.is_meta or expected.is_quantized:
        return True
    return not difference(expected.to_dense(), actual.to_dense(), least_scale=_LEAST_SCALE)
