"""Find out what a call that has a ``symbolic`` returns: its structure, its dtypes and its ranks.

Its forward is often a stub or NumPy, so it runs on real tensors. In order of preference:

1. The model runs once on the user's example, and each such call's result is noted.
2. A call that the example does not reach runs on made-up values, on the CPU and with a time limit.
3. On an accelerator, where a kernel that rejects its input can end the process, it runs on fakes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.box import Box
from fxkit._boxes.ops.infer.real_runs import FILLS, Fill, MadeUpRuns
from fxkit._compat import shapes
from fxkit._compat.dispatch import has_values, outside_capture, tree_leaves, tree_map_only, version
from fxkit._compat.export.onnx import empty_example, known_value
from fxkit._errors import FxkitError
from fxkit._objects.dry_run import dry_run
from fxkit._objects.thread import thread_state
from fxkit._onnx.legacy import SymbolicCall


class ExampleResults:
    """The results that the calls with a symbolic give on the user's example."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """``model`` is ``None`` if there is no real example."""
        self._model, self._args, self._kwargs = model, args, kwargs
        #: Whether ``record`` has yet to be called. Most exports never need it.
        self.is_pending = model is not None
        self._results: dict[Hashable, Any] = {}
        self._writers: set[Hashable] = set()

    def record(self) -> None:
        """Run the model on the example, as the thread's tracer, and undo that."""
        self.is_pending = False
        # A model that is written for export alone may fail. The calls after that are not reached.
        with (
            dry_run(self._model, self._args, self._kwargs),
            thread_state(tracer=self),
            torch.no_grad(),
            contextlib.suppress(Exception),
        ):
            self._model(*self._args, **self._kwargs)

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if box.onnx is None:
            return box.run(*args, **kwargs)
        call = SymbolicCall(box, args, kwargs)
        result, wrote = _run(call, call.tensors)
        if all(map(has_values, call.tensors)):
            self._results.setdefault(_kind_of(call), tree_map_only(Tensor, torch.clone, result))
            if wrote:
                self._writers.add(_kind_of(call))
        return result

    def result_of(self, call: SymbolicCall) -> Any:
        """A result, with real tensors, like that of a call which the export makes on fake ones."""
        kind = _kind_of(call)
        with outside_capture(), torch.no_grad():
            if kind in self._results:
                result, wrote = self._results[kind], kind in self._writers
            elif all(tensor.device.type == "cpu" for tensor in call.tensors):
                result, wrote = _on_made_up_values(call)
            else:
                result, wrote = _on_fakes(call)
        if wrote:
            raise FxkitError(
                f"{call.name} writes to an argument, which its symbolic cannot do. Return the new "
                "value instead."
            )
        return result


def _kind_of(call: SymbolicCall) -> Hashable:
    """Equal for calls whose results have the same form. Modules count by identity."""

    def describe(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.device, tuple(map(shapes.hint, leaf.shape))
        leaf = shapes.hint(leaf)
        return repr(leaf) if isinstance(leaf, int | float | str | None) else id(leaf)

    return call.name, *map(describe, tree_leaves(call.arguments))


def _run(call: SymbolicCall, tensors: Sequence[Tensor]) -> tuple[Any, bool]:
    """The forward's result, and whether it wrote to an argument."""
    before = list(map(version, tensors))
    with thread_state(tracer=None):
        result = call.run(*tensors)
    return result, before != list(map(version, tensors))


def _on_made_up_values(call: SymbolicCall) -> tuple[Any, bool]:
    runs, failures = MadeUpRuns(()), []
    for fill in FILLS:
        with dry_run(call.box, call.arguments):
            tensors = [_made_up(tensor, fill) for tensor in call.tensors]
            try:
                return runs.call(functools.partial(_run, call, tensors))
            except Exception as error:  # The next values may suit it.
                failures.append(error)
    raise _unknown_result(call, "made-up values", failures[0]) from failures[0]


def _made_up(fake: Tensor, fill: Fill) -> Tensor:
    tensor, constant = empty_example(fake), known_value(fake)
    return tensor.copy_(fill(tensor, torch.Generator()) if constant is None else constant)


def _on_fakes(call: SymbolicCall) -> tuple[Any, bool]:
    try:
        with dry_run(call.box, call.arguments, on_fakes=True), shapes.Sandbox().mode:
            result, wrote = _run(call, list(map(empty_example, call.tensors)))
    except Exception as error:
        raise _unknown_result(call, "fake tensors", error) from error
    return tree_map_only(Tensor, empty_example, result), wrote


def _unknown_result(call: SymbolicCall, inputs: str, error: Exception) -> FxkitError:
    return FxkitError(
        f"{call.name} fails on {inputs}, on which it is run for the dtypes and ranks of its "
        f"result: {error!r}. Export with an example that reaches it, or let it return any tensors "
        "of those kinds during an export (torch.onnx.is_in_onnx_export())."
    )
