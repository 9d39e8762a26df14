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
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxkit._compat.tracing import is_compiled
from fxkit._compat.watching import FunctionWatcher, OperatorWatcher, may_draw
from fxkit._objects.draws import Draws
from fxkit._objects.isolation import muted
from fxkit._objects.places import Place
from fxkit._objects.python_state import PythonState
from fxkit._objects.state_changes import Change, changes_in
from fxkit._objects.tensor_state import TensorState
from fxkit._objects.thread import thread_state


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
