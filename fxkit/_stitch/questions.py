"""Call the model once as plain Python, and note what it asks about the way that it is called.

Dynamo answers such a question while it compiles, and its graph keeps no trace of that::

    def forward(x):
        return x * 2 if x.requires_grad else x * 3      # The graph is just `x * 3`.

To guard every answer would refuse most calls: one under ``no_grad``, for instance. So only those
are guarded that the model really asks for, under whatever name it has them. The call also shows
that the model works on the example, so that a later error is known to come from the recording.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._compat.cpython import questions as bytecode_questions
from fxkit._compat.cpython.monitoring import CallMonitor
from fxkit._compat.patching import Patches
from fxkit._compat.stitching.graphs import SET_GRAD_ENABLED
from fxkit._compat.watching import FunctionWatcher, OperatorWatcher
from fxkit._errors import TraceError, is_installed, is_user_file
from fxkit._objects.thread import thread_state
from fxkit._stitch.example import Example
from fxkit._stitch.recording.flat_graph import refusal
from fxkit._stitch.recording.numbers import leaves
from fxkit._stitch.recording.printing import redirected_output
from fxkit._tracers.recording.torch_calls import split_call

#: PyTorch's functions that report a setting. Autocast is not among them, as it is always guarded.
_SETTINGS = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype
#: For each attribute or method of a tensor, the fact that its answer follows from.
_FACTS = {
    **dict.fromkeys(("requires_grad", "grad_fn"), "requires_grad"),
    **dict.fromkeys(("stride", "is_contiguous", "dim_order"), "stride"),
    **dict.fromkeys(("layout", "is_sparse", "is_sparse_csr", "is_mkldnn"), "layout"),
    **dict.fromkeys(("dtype", "element_size", "itemsize", "nbytes", "type"), "dtype"),
    **{name: name for name in ("is_leaf", "grad", "storage_offset", "data_ptr")},
}
#: The modules whose frames lie between a call of a tensor's method and the mode that sees it.
_IN_BETWEEN = __name__, FunctionWatcher.__module__, "torch.overrides", "torch._tensor"


@dataclass
class Subjects:
    """The tensors that one fact was asked of."""

    #: Those that were there before the call, by ``id``: inputs, parameters, buffers.
    existing: dict[int, Tensor] = field(default_factory=dict)
    #: Whether it was also asked of one that the call computed, which may have it from any of those.
    has_computed: bool = False


@dataclass
class Questions:
    """What one eager call of a model has asked."""

    #: The functions among ``_SETTINGS`` on whose answers it depends.
    settings: set[Callable[[], Any]] = field(default_factory=set)
    #: By the values of ``_FACTS``.
    facts: dict[str, Subjects] = field(default_factory=lambda: collections.defaultdict(Subjects))
    #: Whether code ran that may ask ``query is key``, which no hook can see.
    compares_objects: bool = False
    #: As its keys, each tensor that the call used and that is still alive.
    used_tensors: Any = field(default_factory=WeakIdKeyDictionary)

    @property
    def depend_on_grad_mode(self) -> bool:
        """Whether the model could tell if gradients were switched on for it."""
        return not self.settings.isdisjoint(
            {torch.is_grad_enabled, torch.is_inference_mode_enabled}
        )


def questions_of(example: Example) -> Questions:
    """Call the model, and undo that. An error of the model's own is raised as it is."""
    listener = _Listener(example)
    monitor = CallMonitor(listener.on_start, listener.on_builtin, {*map(id, _SETTINGS), id(next)})
    with (
        _watching_handed_work(listener),
        redirected_output(lambda stream, text: None),
        thread_state(tracer=listener),
        FunctionWatcher(listener.on_function).in_this_thread(),
        OperatorWatcher(listener.on_operator).in_this_thread(),
    ):
        monitor.call(example.call_eagerly)
    example.run.undo()
    if listener.refusal is not None:
        raise listener.refusal
    return listener.questions


class _Listener:
    """Fills in the ``Questions``."""

    def __init__(self, example: Example) -> None:
        self.questions, self._run = Questions(), example.run
        #: A box runs its Python again in each call of the module, and gets its own answers then.
        self.is_in_box = False
        #: It is kept for later, since the model might catch it, or a callback may not raise it.
        self.refusal: TraceError | None = None

    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a box calls in place of its body while this is the thread's tracer."""
        self.is_in_box = True
        try:
            with thread_state(tracer=None):
                return box(*args, **kwargs)
        finally:
            self.is_in_box = False

    def on_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if self.is_in_box:
            return
        # Libraries use `is` for much else, so there only a comparison of two variables counts.
        if is_installed(code.co_filename):
            self.questions.compares_objects |= bool(bytecode_questions.compared_by_identity(code))
        else:
            self.questions.compares_objects |= bytecode_questions.may_compare_objects(code)

    def on_builtin(self, function: Callable[..., Any], first_argument: Any) -> None:
        if self.is_in_box:
            return
        if function is not next:
            self.questions.settings.add(function)
        elif first_argument in self._run:  # A dry run cannot see into `itertools.cycle`.
            self.refusal = self.refusal or refusal("the model advances an iterator that it keeps.")

    def on_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._note_used((args, kwargs))
        return operator(*args, **kwargs)

    def on_function(self, function: Any, args: tuple[Any, ...]) -> None:
        self._note_used(args)
        if self.is_in_box:
            return
        if function is SET_GRAD_ENABLED and args[0] and not _is_leaving_a_block():
            # A graph of Dynamo's spells `with enable_grad()` like the end of `with no_grad()`.
            self.questions.settings.add(torch.is_grad_enabled)
        fact = _FACTS.get(split_call(function, args, None).name)
        # PyTorch's layers ask most of these only to choose among kernels. But they do cast.
        if fact and (fact == "dtype" or is_user_file(_caller().f_code.co_filename)):
            self._note_fact(fact, args[0])

    def _note_fact(self, fact: str, tensor: Tensor) -> None:
        subjects = self.questions.facts[fact]
        if tensor in self._run:
            subjects.existing[id(tensor)] = tensor
            return
        subjects.has_computed = True
        if fact in ("requires_grad", "is_leaf"):  # Both follow from what autograd has recorded.
            self.questions.settings.add(torch.is_grad_enabled)
            self.questions.facts["requires_grad"].has_computed = True

    def _note_used(self, arguments: Any) -> None:
        for tensor in filter(torch.is_tensor, leaves(arguments)):
            self.questions.used_tensors[tensor] = True


@contextlib.contextmanager
def _watching_handed_work(listener: _Listener) -> Iterator[None]:
    """Refuse a thread or a pool that computes for the model. One that shows progress is fine."""
    thread, start, submit = threading.get_ident(), threading.Thread.start, ThreadPoolExecutor.submit

    def watched(work: Callable[..., Any]) -> Callable[..., Any]:
        if threading.get_ident() != thread or listener.is_in_box:
            return work
        error = refusal("the model has another thread compute, where no graph can follow.")

        def note_call(function: Any, args: Any) -> None:
            listener.refusal = listener.refusal or error

        def run(*args: Any, **kwargs: Any) -> Any:
            with FunctionWatcher(note_call).in_this_thread():
                return work(*args, **kwargs)

        return run

    def start_watched(new: threading.Thread) -> None:
        # A pool's thread outlives the call, and each of its jobs is watched by itself.
        if threading.get_ident() == thread and is_user_file(sys._getframe(1).f_code.co_filename):
            vars(new)["run"] = watched(new.run)
        start(new)

    def submit_watched(pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, watched(work), *args, **kwargs)

    with Patches() as patches:
        patches.set(threading.Thread, "start", start_watched)
        patches.set(ThreadPoolExecutor, "submit", submit_watched)
        yield


def _caller() -> FrameType:
    """The frame that has called the function which the mode is handling."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__") in _IN_BETWEEN:
        frame = frame.f_back
    return frame


def _is_leaving_a_block() -> bool:
    """Whether gradients are being switched by the ``__exit__`` of ``no_grad`` or its kin."""
    frame: FrameType | None = _caller()
    while frame is not None and frame.f_globals is vars(torch.autograd.grad_mode):
        if frame.f_code.co_name == "__exit__":
            return True
        frame = frame.f_back
    return False
