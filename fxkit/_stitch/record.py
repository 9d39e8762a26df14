"""Record a model, assemble the pieces and check them, with the most general options that work.

A recording gives the model more than a plain call would: traced numbers for plain ones, and
gradients that the caller may not want. Most models never notice, and are recorded once. For the
others, ``_options_after_run`` and ``_options_after_error`` say what to change for the next
recording. No change is undone more than once, so this comes to an end.

The model has run eagerly before all that. So an error here is not its own, and is tried again only
if it is of a kind that something which the model was really given can cause.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxkit._compat.patching import Patches
from fxkit._compat.stitching.frames import (
    DynamoError,
    run_dynamo,
    uncompiled,
)
from fxkit._errors import TraceError
from fxkit._objects.dry_run import dry_run
from fxkit._stitch.assemble import assemble
from fxkit._stitch.check import check, reads_changing_sizes
from fxkit._stitch.example import Example, root_of
from fxkit._stitch.questions import Questions, questions_of
from fxkit._stitch.recording.call_guards import CallGuards
from fxkit._stitch.recording.compiled import CompiledFrames
from fxkit._stitch.recording.eager import EagerCalls
from fxkit._stitch.recording.flat_graph import FlatGraph
from fxkit._stitch.recording.inputs import Inputs
from fxkit._stitch.recording.opaque import OpaqueCalls
from fxkit._stitch.recording.outputs import Assignment, Outputs
from fxkit._stitch.recording.printing import intercept_loggers, redirected_output
from fxkit._stitch.recording.recorder import Options, Recorder
from fxkit._stitch.result import Stitched

#: How code rejects a stand-in for a number, how Dynamo fails on a number whose value it does not
#: know, and how the check reports a model that has told the two apart.
_NUMBER_ERRORS = TypeError, ValueError, AssertionError, DynamoError, TraceError
#: How autograd rejects a tensor that requires gradients, as in ``numpy()`` or with ``out=``, how a
#: model asserts that they are off, and how the recording refuses a backward that it cannot keep.
_GRADIENT_ERRORS = RuntimeError, AssertionError, TraceError
#: The patches of a stitch serve one thread. Dynamo compiles for one at a time anyway.
_one_at_a_time = threading.RLock()


def record(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool
) -> Stitched:
    """What ``stitch`` does, once its arguments have been checked."""
    model = uncompiled(model)
    root = root_of(model)
    with _one_at_a_time, dry_run(model, args, kwargs) as run:
        example = Example(model, root, args, kwargs, run)
        example.signature.bind(args, kwargs)  # It explains arguments that do not fit.
        questions = questions_of(example)
        options = _first_options(questions, dynamic)
        while True:
            attempt = _Attempt(example, questions, options)
            try:
                attempt.record()
                options = _options_after_run(attempt.recorder)
                if options == attempt.recorder.options:
                    stitched = attempt.finish()
                    break
            except (*_NUMBER_ERRORS, *_GRADIENT_ERRORS) as error:
                options = _options_after_error(attempt.recorder, error)
                if options == attempt.recorder.options:
                    raise
            run.undo()
    if options.why_static:
        warnings.warn(
            f"All sizes stay fixed. With dynamic ones:\n{options.why_static}", stacklevel=3
        )
    return stitched


def _first_options(questions: Questions, dynamic: bool) -> Options:
    """The most general options whose effect on gradients the model does not ask about."""
    return Options(
        dynamic,
        enables_grad=not questions.depend_on_grad_mode,
        may_require_grad=questions.facts.keys().isdisjoint({"requires_grad", "is_leaf", "grad"}),
    )


def _options_after_run(recorder: Recorder) -> Options:
    """The options that the model has turned out to need."""
    options, findings = recorder.options, recorder.findings
    if not recorder.marks.all_printed():  # The text of a value has gone somewhere else.
        return options._replace(traces_values=False)
    if findings.converts_tensors and options.traces_values and not options.captures_scalars:
        return options._replace(captures_scalars=True)
    if findings.dropped_backward and options.may_require_grad:
        return options._replace(inputs_require_grad=True)
    return options


def _options_after_error(recorder: Recorder, error: Exception) -> Options:
    """The options without the one that may have caused the error. If none can have, the same."""
    options, findings = recorder.options, recorder.findings
    may_be_gradients = isinstance(error, _GRADIENT_ERRORS)
    may_be_numbers = isinstance(error, _NUMBER_ERRORS)
    if may_be_gradients and options.inputs_require_grad:
        return options._replace(inputs_require_grad=False, may_require_grad=False)
    if may_be_numbers and options.traces_values and findings.got_traced_values:
        return options._replace(traces_values=False)
    if may_be_numbers and findings.got_traced_sizes:
        return options._replace(traces_sizes=False)
    if may_be_gradients and options.enables_grad and not torch.is_grad_enabled():
        return options._replace(enables_grad=False, traces_values=True, traces_sizes=True)
    if options.dynamic and isinstance(error, TraceError | DynamoError):
        return _first_options(recorder.questions, dynamic=False)._replace(why_static=str(error))
    return options


class _Attempt:
    """One recording of the model."""

    def __init__(self, example: Example, questions: Questions, options: Options) -> None:
        self._example, self._options = example, options
        self._flat = FlatGraph(example.root, example.run, questions.used_tensors)
        with self._grad_mode():
            self.recorder = Recorder(self._flat, options, questions, example.run.draws)
        self._inputs = Inputs(self.recorder)
        self._outputs = Outputs(self._flat, example.root, self._inputs.tracked)

    @contextlib.contextmanager
    def _grad_mode(self) -> Iterator[None]:
        """The mode to record in: with gradients, or as the caller has it."""
        if not self._options.enables_grad:
            yield
            return
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def record(self) -> None:
        """Run the model, and write its graph."""
        model, _, args, kwargs, run = self._example
        with self._grad_mode():
            result = self._call(model, *self._inputs.add(self._example.signature, args, kwargs))
            self._outputs.add(result, run.changes())

    def _call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, options = self.recorder, self._options
        eager = EagerCalls(recorder)
        observer = CompiledFrames(recorder, OpaqueCalls.on_forward.__code__)
        captures = options.captures_scalars and options.traces_values
        with Patches() as patches:
            patches.callback(recorder.stop)
            # Optimized TorchScript would compute its gradients out of sight.
            patches.enter_context(torch.jit.optimized_execution(False))
            OpaqueCalls(recorder, eager).install(patches)
            intercept_loggers(patches, recorder.on_log)
            with redirected_output(recorder.on_write), eager.watching():
                result = run_dynamo(
                    model, args, kwargs, observer, dynamic=options.dynamic, capture_scalars=captures
                )
            recorder.finish()
        return result

    def finish(self) -> Stitched:
        """Add the last guards, assemble the pieces, and check them against the model."""
        example, recorder, outputs = self._example, self.recorder, self._outputs
        example.run.undo()
        resized = self._attributes_to_guard(outputs.assignments)
        CallGuards(recorder, self._inputs, example.root).add(resized)
        name = getattr(example.model, "__name__", type(example.model).__name__)
        stitched = assemble(
            self._flat,
            self._inputs.names,
            outputs.results,
            recorder.entry_modes,
            example.root,
            name if name.isidentifier() else "Stitched",
        )
        check(stitched.module, example, outputs, text_is_guarded=not self._options.traces_values)
        return stitched

    def _attributes_to_guard(self, assignments: list[Assignment]) -> dict[str, Tensor]:
        """The tensors that the model replaces, and on whose shapes the next call would rely."""
        replaced = [
            assignment
            for assignment in assignments
            if isinstance(assignment.old, Tensor) and isinstance(assignment.new, Tensor)
        ]
        resized = {a.path: a.old for a in replaced if a.old.shape != a.new.shape}
        to_guard = dict(resized) if resized and reads_changing_sizes(self._example) else {}
        # With another input, even a tensor that kept its shape on the example may not.
        sizes = self.recorder.sizes
        for assignment in replaced:
            may_resize = assignment.path not in resized and sizes.varies(assignment.new)
            if may_resize and sizes.was_looked_at(assignment.old):
                to_guard[assignment.path] = assignment.old
        return to_guard
