"""Run a model only to look at it, and undo what that did.

Every capture runs the user's code in this way::

    with dry_run(model, args) as run:
        model(*args)
        run.changes()          # [Change(name='Block.calls', old=0, new=1)]
        run.printed            # 'loss: 0.3\\n', which the terminal did not get
        run.draws.from_python  # False

Afterwards the Python objects and the tensors that the roots lead to, and the global generators, are
as they were, also after an error. Other threads keep their writes to tensors, their random draws
and their printing. Python cannot tell which thread assigned an attribute, so those all count.
"""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import watching
from fxkit._compat.dispatch import storage_id, without_modes
from fxkit._compat.tracing import is_compiled
from fxkit._compat.watching import FunctionWatcher, OperatorWatcher, may_draw
from fxkit._state.changes import Change, PythonState, changes_in
from fxkit._state.equality import same_values
from fxkit._state.isolation import Draws, muted
from fxkit._state.places import Place
from fxkit._state.thread import thread_state


class DryRun:
    """What ``dry_run`` has remembered, and what has happened since."""

    def __init__(self, output: io.StringIO, on_fakes: bool) -> None:
        self.python, self.tensors, self.draws = PythonState(), TensorState(), Draws()
        #: The modes through which it sees this thread's writes and draws.
        self.modes = FunctionWatcher(self.tensors.before_function), OperatorWatcher(self._call)
        self._output, self._on_fakes = output, on_fakes
        #: The addresses of all that has been changed and put back, as ``Reads`` ignores them.
        self.undone: set[tuple[int, Any]] = set()

    def watch(self, root: object, label: str = "") -> None:
        """Also remember what this object leads to. ``label`` names it in errors."""
        state = self.python
        tensors, functions = len(state.tensors), len(state.functions)
        state.add(root, label)
        self.tensors.watch(state.tensors[tensors:])
        # Inductor's kernels write without an operator, though never to a parameter.
        if not self._on_fakes and any(map(is_compiled, state.functions[functions:])):
            for tensor in state.tensors:
                if not isinstance(tensor, nn.Parameter):
                    self.tensors.before_write(tensor)

    def __contains__(self, value: object) -> bool:
        """Whether the object was there before the run."""
        return value in self.python

    @property
    def printed(self) -> str:
        """What this thread has written to ``sys.stdout``."""
        return self._output.getvalue()

    def changes(self) -> list[Change]:
        """The changes to Python state so far, but for the harmless ones."""
        found = (change for place in self.python.changed_places() for change in changes_in(place))
        return [change for change in found if not change.is_harmless]

    def undo(self) -> None:
        """Put everything back now. The run goes on, and can be undone again."""
        self.draws.rewind()
        self.tensors.restore()
        if self._on_fakes:
            self.python.clear_filled_caches()
        changed = self.python.changed_places()
        self.undone.update(change.address for place in changed for change in changes_in(place))
        self.python.restore([place for place in changed if self._must_be_undone(place)])

    def _must_be_undone(self, place: Place) -> bool:
        """A library keeps what it has set up for itself, unless that may hold a fake tensor."""
        if not place.is_library:
            return True
        changes = changes_in(place)
        has_tensor = self._on_fakes and PythonState(*(c.new for c in changes)).tensors
        return bool(has_tensor) or any(not c.is_harmless for c in changes)

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.tensors.before_operator(operator, args, kwargs)
        if self.draws.has_company and may_draw(operator):
            return self.draws.run_operator(functools.partial(operator, *args, **kwargs))
        return operator(*args, **kwargs)


@contextlib.contextmanager
def dry_run(*roots: object, on_fakes: bool = False) -> Iterator[DryRun]:
    """Undo what the block does to all that ``roots`` lead to. A box with effects does not run.

    Args:
        roots: The model or function, its arguments, and whatever else the block will call.
        on_fakes: The block computes with fake tensors or proxies, which write to no real tensor.
            No mode is then entered, and a cache that the block fills is emptied again.
    """
    with muted() as output, thread_state(in_dry_run=True):
        run = DryRun(output, on_fakes)
        for root in roots:
            run.watch(root)
        with run.draws.watching():
            try:
                with contextlib.ExitStack() as stack:
                    for mode in () if on_fakes else run.modes:
                        stack.enter_context(mode.in_this_thread())
                    yield run
            finally:
                run.undo()


# Undo what one thread does to some tensors, and copy only what it writes to.
#
# A dry run tells `TensorState` about each operator before it runs. For `mean.add_(x)`, where
# `mean` shares its memory with a watched tensor, the old values of `mean` go into a log, which is
# played backwards at the end. Weights that are only read cost nothing, and a write by another
# thread, such as an optimizer's step, is never seen and so never undone.


#: Methods that change a tensor without an operator.
_CHANGE_METADATA = frozenset(
    "__set__ __delete__ requires_grad_ detach_ register_hook "  # noqa: SIM905
    "register_post_accumulate_grad_hook".split()
)
#: Methods after which a tensor's memory can be written to without an operator.
_EXPOSE_MEMORY = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "map2_"}
)


class _Metadata:
    """All of a tensor but its values: its memory, its gradient and its hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._hooks = [list(hooks) for hooks in watching.hook_tables(tensor)]

    def restore(self) -> None:
        tensor, data = self._tensor, self._data
        if _is_plain(data) and (tensor.dtype != data.dtype or not tensor.is_set_to(data)):
            tensor.data = data
        if tensor.grad_fn is not None and not self._requires_grad:
            tensor.detach_()
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self._requires_grad, self._grad
        for hooks, before in zip(watching.hook_tables(tensor), self._hooks, strict=True):
            for key in [key for key in hooks if key not in before]:
                del hooks[key]


class TensorState:
    """The log of one thread's changes to the watched tensors."""

    def __init__(self) -> None:
        self._watched: dict[int, Tensor] = {}
        #: They are sorted by memory only at the first write, which many runs never make.
        self._unsorted: list[Tensor] = []
        self._by_storage: dict[int, list[Tensor]] = {}
        self._metadata: dict[int, _Metadata] = {}
        #: Each region of memory with its old values. Those are on the host: a device may be full.
        self._old_values: dict[Any, tuple[Tensor, Tensor]] = {}
        self._has_run_backward = False

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._watched and not nn.parameter.is_lazy(tensor):
                self._watched[id(tensor)] = tensor
                self._unsorted.append(tensor)

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._watched

    def before_function(self, function: Any, args: tuple[Any, ...]) -> None:
        """A function of ``torch`` or a method of a tensor is about to be called."""
        name = getattr(function, "__name__", "")
        if name in _CHANGE_METADATA and args[0] in self:
            with _unseen():
                self._sort()
                self._keep_metadata([args[0]])
        elif name in _EXPOSE_MEMORY and args and isinstance(args[0], Tensor):
            self.before_write(args[0])

    def before_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """An operator is about to run."""
        if not self._has_run_backward and watching.in_backward():
            self._has_run_backward = True  # Autograd is about to assign gradients.
            with _unseen():
                self._keep_metadata(t for t in self._watched.values() if t.requires_grad)
        for tensor in watching.written_tensors(operator, args, kwargs, metadata=True):
            self.before_write(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """Log a tensor's values, if it shares its memory with a watched one."""
        with _unseen():
            self._sort()
            for part in watching.dense_parts(tensor):
                if sharing := self._by_storage.get(storage_id(part)):
                    self._keep_metadata(sharing)
                    self._keep_values(part)

    def _sort(self) -> None:
        while self._unsorted:
            tensor = self._unsorted.pop()
            grad = tensor.grad if tensor.is_leaf else None
            for holder in (tensor,) if grad is None else (tensor, grad):
                for part in watching.dense_parts(holder):
                    self._by_storage.setdefault(storage_id(part), []).append(tensor)

    def _keep_metadata(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._metadata:
                self._metadata[id(tensor)] = _Metadata(tensor)

    def _keep_values(self, tensor: Tensor) -> None:
        key: Any = storage_id(tensor)
        if _is_plain(view := tensor.data):
            key = key, view.dtype, view.storage_offset(), view.shape, view.stride()
        if key not in self._old_values and not view.is_meta:
            self._old_values[key] = view, view.to("cpu", copy=True)

    def restore(self) -> None:
        """Undo all that has been logged, and start a new log."""
        with _unseen(), torch.no_grad():
            for view, old in reversed(self._old_values.values()):
                if not (_is_plain(view) and same_values(view.cpu(), old)):
                    with torch.inference_mode(view.is_inference()):
                        view.copy_(old)
            for metadata in self._metadata.values():
                metadata.restore()
        self._old_values, self._metadata, self._has_run_backward = {}, {}, False


def _is_plain(data: Tensor) -> bool:
    is_dense = data.layout is torch.strided and not (data.is_quantized or data.is_nested)
    return type(data) is Tensor and is_dense


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """No tracer or other mode is to see the bookkeeping."""
    with watching.without_torch_function(), without_modes():
        yield
