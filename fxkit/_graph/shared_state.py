"""Keep a graph from falling behind the model whose weights and layers it shares.

::

    traced = fxkit.trace(model, (x,))
    model.temperature = 2.0    # The graph still divides by 1.0,
    traced(x)                  # so this raises GuardError.
    model.eval()               # A mode is no error. The graph follows it.

The check runs before ``forward`` and is no node, so that passes do not see it. A copy of the graph
and a pickle share nothing with the model, and have no check.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxkit._compat.backends import recompile_unless
from fxkit._compat.dispatch import version
from fxkit._compat.modules import MEMBERS
from fxkit._compat.tracing import constant_under_dynamo
from fxkit._errors import FxkitError, GuardError, user_line
from fxkit._state.reads import Reads

#: The attribute of a graph module that holds its ``SharedState``.
SHARED_STATE = "_shared_state"

_STALE = (
    "This graph was captured before a change to {}, and would go on without it. "
    "Undo the change, pass the value as an argument, or {} again."
)
_CACHED = (
    "The model fills a cache from {}, which has changed since the capture. The model may go "
    "on with the old values, and this graph would not. Name the cache's module in leaves=, or "
    "capture the model again."
)

_by_id: weakref.WeakValueDictionary[int, SharedState] = weakref.WeakValueDictionary()


class Watched(NamedTuple):
    """Some objects, and what a capture has read of them."""

    roots: Sequence[object]
    reads: Reads
    #: Completes "Capture it again:", such as ``"call fxkit.trace"``.
    remedy: str

    #: Whether the graph has all the members that were read in its copies of the modules.
    is_a_trace: bool = False


@dataclasses.dataclass(eq=False)
class CachedWeight:
    """A tensor from which the model's first call fills a cache, as in ``self.fused = w * scale``.

    The model goes on with those values, while a graph reads the tensor on every call.
    """

    name: str
    tensor: Tensor
    #: The module that holds the cache, and the mode in which it uses it or ``None`` for both.
    owner: nn.Module | None
    training: bool | None
    #: The tensor's version when the cache was filled. With ``None`` the next call fills it.
    filled_at: int | None = None


@dataclasses.dataclass(eq=False)
class SharedState:
    """All that one graph module checks before a call."""

    watched: tuple[Watched, ...] = ()
    #: Each module of the model that the graph has a copy of, with that copy.
    twins: tuple[tuple[nn.Module, nn.Module], ...] = ()
    #: The name of a box whose operator runs on the model's own module, and so on no copy of it.
    live_box: str = ""
    #: Whether the graph calls Python that may itself change what was read.
    checks_afterwards: bool = False
    cached: tuple[CachedWeight, ...] = ()

    def __post_init__(self) -> None:
        self.key = id(self)
        _by_id[self.key] = self
        self.accept_modes()

    def accept_modes(self) -> None:
        """Let the graph's modes stand until the model's change again."""
        self._modes = [module.training for module, _ in self.twins]
        for weight in itertools.filterfalse(self._uses_cache, self.cached):
            if getattr(type(weight.owner), "train", None) is not nn.Module.train:
                weight.filled_at = None  # A `train` of its own is where caches are emptied.

    def check(self) -> None:
        """Raise ``GuardError`` after a change, and follow the model's ``train()`` or ``eval()``."""
        if not self._has_its_modes():
            for (module, twin), before in zip(self.twins, self._modes, strict=True):
                twin.training = twin.training if module.training == before else module.training
            self.accept_modes()
        if change := self._first_change():
            raise GuardError(f"{change}\n{user_line()}".rstrip())

    def holds(self) -> bool:
        """Whether ``check`` would do nothing."""
        return self._has_its_modes() and not self._first_change()

    def _first_change(self) -> str:
        """What is to be said of a change that the graph cannot follow, if there is one."""
        for roots, reads, remedy, is_a_trace in self.watched:
            for change in reads.changes(roots, self._uses) if is_a_trace else reads.changes(roots):
                return _STALE.format(change.name, remedy)
        for weight in filter(self._uses_cache, self.cached):
            if weight.filled_at not in (None, now := version(weight.tensor)):
                return _CACHED.format(weight.name)
            weight.filled_at = now
        return ""

    def _uses_cache(self, weight: CachedWeight) -> bool:
        modes = [twin.training for module, twin in self.twins if module is weight.owner]
        return weight.training is None or (not weight.training) not in modes

    def _uses(self, member: object) -> bool:
        """False for a member of the model that has been replaced in the graph too, as by ``to``."""
        tables = (vars(twin)[name] for _, twin in self.twins for name in MEMBERS)
        held = [*dict(self.twins), *(value for table in tables for value in table.values())]
        return member is not None and any(member is value for value in held)

    def _has_its_modes(self) -> bool:
        return self._modes == [module.training for module, _ in self.twins]

    def for_copies(self, copies: dict[int, Any]) -> SharedState:
        """The same check for a graph whose modules have these copies, by ``id``."""
        self.check()
        twins = tuple((module, copies.get(id(twin), twin)) for module, twin in self.twins)
        return dataclasses.replace(self, twins=twins)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        if self.live_box:
            raise FxkitError(
                f"Box {self.live_box} has effects=True, so a copy of its graph would still run on "
                "the original module. Copy the model first, and lower the copy."
            )


@constant_under_dynamo
def check_under_dynamo(key: int) -> None:
    """Check now, while Dynamo traces the graph, and compile again when the check would act."""
    from fxkit._compat.dynamo import passed_through

    try:
        _by_id[key].check()
    except GuardError as error:
        raise passed_through(error) from None
    recompile_unless(
        lambda: key in _by_id and _by_id[key].holds(), "the state that a graph has read"
    )
