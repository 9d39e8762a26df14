"""What all parts of a recording share: when it is on, and how a result gets its node.

Each thing that the model does is recorded in the same way::

    with recorder.step():
        segment = recorder.flat.segment_for(recorder.modes())
        node = recorder.flat.add_call(call, segment)
        return recorder.bind_result(run_the_call(), node)
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._compat.dispatch import in_functorch
from fxkit._compat.stitching.eager import inside_function_forward, saved_tensor_hook
from fxkit._compat.stitching.frames import run_dynamo
from fxkit._errors import TraceError, user_line
from fxkit._objects.draws import Draws
from fxkit._objects.isolation import RandomState
from fxkit._objects.structure import LITERALS
from fxkit._stitch.checkpoints import Checkpoint
from fxkit._stitch.modes import Modes
from fxkit._stitch.node_meta import IS_DISPOSABLE, SEGMENT
from fxkit._stitch.questions import Questions
from fxkit._stitch.recording.flat_graph import Call, FlatGraph, Segment, refusal
from fxkit._stitch.recording.numbers import (
    TracedFloat,
    TracedInt,
    TracedNumber,
    is_traced_number,
    leaves,
    like,
    plain,
)
from fxkit._stitch.recording.sizes import Sizes
from fxkit._tracers.recording.marks import Marks, add_print

#: A longer list of numbers is guarded as a whole, since each traced number costs a node.
_MOST_NUMBERS_TRACED = 1024


class Options(NamedTuple):
    """How one recording treats the model. ``record`` says when each of these changes."""

    #: The inputs may have other sizes than the example's.
    dynamic: bool
    #: The result of ``item()`` is a traced number. If not, it is plain and guarded, as is all text.
    traces_values: bool = True
    #: The same for the sizes of tensors that vary.
    traces_sizes: bool = True
    #: Dynamo keeps ``item()`` and ``float(x)`` inside its graphs.
    captures_scalars: bool = False
    #: Gradients are on even if the caller has them off, so that the result can be trained.
    enables_grad: bool = True
    #: The inputs require gradients, or Dynamo would drop the backward of an ``autograd.Function``.
    inputs_require_grad: bool = False
    #: False if the model could tell such inputs from the example's, or has failed on them.
    may_require_grad: bool = True
    #: The error that dynamic sizes have led to, if they were asked for and are now off.
    why_static: str = ""


@dataclass
class Findings:
    """What a recording has found out about the model, besides its graph."""

    #: The code that ran, by ``id``, since Dynamo's code cannot always be hashed.
    codes: dict[int, types.CodeType] = field(default_factory=dict)
    #: Dynamo dropped the backward of an ``autograd.Function``, since no input needed a gradient.
    dropped_backward: bool = False
    #: The model took a path that may depend on the strides of its inputs.
    relies_on_strides: bool = False
    #: It called ``float()`` or ``int()`` on a tensor between two graphs.
    converts_tensors: bool = False
    #: It was given traced numbers or marked text for values, and traced numbers for sizes.
    got_traced_values: bool = False
    got_traced_sizes: bool = False

    def may_read_training(self) -> bool:
        """Whether code that ran spells the attribute ``training``, if only as a string.

        No hook sees a module's attribute being read. So the mode is guarded whenever the code could
        have asked for it, whether it did or not.
        """
        return any(
            type(name) is str and name == "training"
            for code in self.codes.values()
            for name in (*code.co_names, *code.co_consts)
        )


class Recorder:
    """Follows one call of a model, in the thread that makes it."""

    def __init__(
        self, flat: FlatGraph, options: Options, questions: Questions, draws: Draws
    ) -> None:
        self.flat, self.options, self.questions = flat, options, questions
        self.sizes, self.marks, self.findings = Sizes(flat, options.dynamic), Marks(), Findings()
        #: The modes in which the model was called.
        self.entry_modes = Modes.now()
        #: The gradient mode outside the ``autograd.Function`` that is running, if one is.
        self.outer_grad_mode = self.entry_modes.grad
        #: For each reentrant checkpoint that is running, the checkpoints that its inside lies in.
        self.reentrant: list[tuple[Checkpoint, ...]] = []
        self.thread, self._is_paused, self._is_over = threading.get_ident(), False, False
        self._entry_hook = saved_tensor_hook()
        self._checkpoint_of_hook: dict[Any, Checkpoint] = {}
        self._draws, self._generators = draws, RandomState()
        self._first_error: tuple[Exception, str] | None = None

    # When it records.

    @property
    def is_recording(self) -> bool:
        return not (self._is_paused or self._is_over) and threading.get_ident() == self.thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Pause while one action of the model's is recorded, and catch up on what went before."""
        with self.paused():
            try:
                self._refuse_unseen_draws()
                self._update_checkpoints()
                self._note_running_code()
                yield
            except Exception as error:
                self._first_error = self._first_error or (error, user_line())
                raise
            self._generators = RandomState()

    def finish(self) -> None:
        """Refuse what shows only once the model has returned."""
        if self._first_error is not None:
            error, line = self._first_error
            raise TraceError(
                f"Cannot stitch: the model catches {error!r}, and a graph cannot.\n{line}\n"
                "Keep the `try` whole with fxkit.wrap."
            ) from error
        self._refuse_unseen_draws()
        self.flat.checkpoints = ()
        if Modes.now() != self.entry_modes:
            raise refusal(
                "the model leaves a mode switched.", "Use no_grad and autocast in `with`."
            )

    def stop(self) -> None:
        """From now on, the traced numbers that the model has kept behave as plain ones."""
        self._is_over = True

    def _refuse_unseen_draws(self) -> None:
        """Refuse if the model has moved a generator since the last step."""
        if self._generators.torch_moved() and self._draws.from_torch:
            raise refusal("the model seeds PyTorch's generator.", "Seed it outside the model.")
        if self._generators.python_moved() and self._draws.from_python:
            raise refusal(
                "the model has drawn from Python's or NumPy's generator.",
                "Draw with torch, or keep that code whole with fxkit.wrap.",
            )

    def _update_checkpoints(self) -> None:
        """A checkpoint that is not reentrant shows only in its hook on saved tensors."""
        self.flat.checkpoints = self.reentrant[-1] if self.reentrant else ()
        hook = saved_tensor_hook()
        if hook is self._entry_hook:
            return
        if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
            raise refusal("a break falls inside saved_tensors_hooks.", "Set them around the model.")
        checkpoint = self._checkpoint_of_hook.setdefault(hook, Checkpoint({"use_reentrant": False}))
        if checkpoint not in self.flat.checkpoints:
            self.flat.checkpoints += (checkpoint,)

    def _note_running_code(self) -> None:
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not run_dynamo.__code__:
            self.note_code(frame.f_code)
            frame = frame.f_back

    def note_code(self, code: types.CodeType) -> None:
        self.findings.codes[id(code)] = code

    # Modes.

    def modes(self) -> Modes:
        """The modes for the call that is being recorded. Refuse those that no piece can enter."""
        if in_functorch():
            raise refusal("a break falls inside a torch.func transform.")
        if inside_function_forward() and not self.reentrant:
            raise refusal(
                "an autograd.Function that was defined during the call would lose its backward.",
                "Define the class before the model runs.",
            )
        return Modes.now()

    def note_grad_mode(self) -> None:
        if not torch.is_inference_mode_enabled():
            self.outer_grad_mode = torch.is_grad_enabled()

    # Results.

    def bind_result(self, result: Any, node: fx.Node, *, is_size: bool = False) -> Any:
        """Give each part of a call's result a node, and return what the model is to see.

        A number becomes a traced one, which ``is_size`` if it follows from sizes alone. Any other
        Python value is guarded.
        """
        constants: list[tuple[fx.Node, Any]] = []
        result = self._bind(result, node, is_size, constants)
        # A guard ends the segment, so the guards come after the nodes of all parts.
        for part, value in constants:
            self.flat.guard(part, "bool" if isinstance(value, bool) else "value", value)
        return result

    def _bind(
        self, value: Any, node: fx.Node, is_size: bool, constants: list[tuple[fx.Node, Any]]
    ) -> Any:
        traces_numbers = self.options.traces_sizes if is_size else self.options.traces_values
        if isinstance(value, Tensor):
            return self._bind_tensor(value, node)
        if type(value) in (int, float) and traces_numbers:
            return self._traced_number(value, node, is_size)
        if isinstance(value, tuple | list | dict) and not _is_guarded_whole(value):
            segment: Segment | None = node.meta[SEGMENT]
            if segment and type(value) in (tuple, list):
                self.flat.guard(node, "len", len(value), within=segment)
            keys = list(value) if isinstance(value, dict) else range(len(value))
            parts = [
                self._bind(value[key], self.flat.add_item(node, key), is_size, constants)
                for key in keys
            ]
            if all(part is value[key] for key, part in zip(keys, parts, strict=True)):
                return value
            if isinstance(value, dict):
                return type(value)(dict(zip(keys, parts, strict=True)))
            return like(value, parts)
        if not isinstance(value, (*LITERALS, list, torch.Size)):
            raise refusal(f"a {type(value).__name__} passes from one piece to another.")
        if value is not None:
            constants.append((node, list(value) if isinstance(value, list) else value))
        return value

    def _bind_tensor(self, tensor: Tensor, node: fx.Node) -> Tensor:
        earlier, segment = self.flat.node_of(tensor), node.meta[SEGMENT]
        if earlier is not None and not (segment and earlier in segment.writes):
            # The call has handed an argument back, as `contiguous()` and `broadcast_tensors` do
            # for some strides and sizes only.
            if not (self.options.dynamic and self.sizes.varies(tensor)):
                self.findings.relies_on_strides = True
                return tensor
            tensor = tensor.view_as(tensor)
        self.flat.bind(tensor, node)
        return tensor

    def _traced_number(self, value: int | float, node: fx.Node, is_size: bool) -> TracedNumber:
        number = (TracedInt if type(value) is int else TracedFloat)(value, node, self, is_size)
        self.flat.bind_number(number)
        self.sizes.note_number(number)
        self.findings.got_traced_sizes |= is_size
        self.findings.got_traced_values |= not is_size
        return number

    # What traced numbers ask for: see `NumberRecorder`.

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        numbers = [operand for operand in operands if is_traced_number(operand)]
        if not self.is_recording:
            for number in numbers:
                self.specialize(number)
            return function(*plain(operands))
        with self.step():
            result = function(*plain(operands))
            # A comparison only serves its guard, so it belongs to no piece.
            segment = None if isinstance(result, bool) else self.flat.segment_for(self.modes())
            node = self.flat.add_call(Call(function, operands), segment)
            is_size = node.meta[IS_DISPOSABLE] = all(number.is_size for number in numbers)
            return self.bind_result(result, node, is_size=is_size)

    def specialize(self, number: TracedNumber) -> Any:
        if not self._is_over:
            with self.paused():
                self.flat.guard(number, "value", number.value)
        return number.value

    def to_text(self, function: Callable[..., str], value: Any, *spec: Any) -> str:
        if not self.is_recording:
            return function(self.specialize(value), *spec)
        with self.step():
            text = function(plain(value), *spec)
            if not self.options.traces_values:
                self.flat.guard(self.flat.add(function, value, *spec), "value", text)
                return text
            self.findings.got_traced_values = True
            field = f"{{:{spec[0]}}}" if function is format else "{!r}"
            return self.marks.mark(text, field, self.flat.argument(value))

    def on_write(self, stream: str, text: str) -> None:
        """Record a write to a stream. A call that is recorded whole prints again by itself."""
        if self.is_recording and text:
            with self.step():
                add_print(self.flat.add, self.flat.graph, *self.marks.template(text), stream)

    def on_log(self, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Log a message as the model would. The module does not, so its values need no guard."""
        if not self.is_recording:  # Dynamo itself logs at every step.
            method(*args, **kwargs)
            return
        with self.paused():
            unmarked = [self.marks.unmark(arg) if type(arg) is str else plain(arg) for arg in args]
            method(*unmarked, **kwargs)


def _is_guarded_whole(container: Any) -> bool:
    found = leaves(container)
    is_long = len(found) > _MOST_NUMBERS_TRACED and not any(map(torch.is_tensor, found))
    return is_long or isinstance(container, torch.Size)
