"""Trees for the state of a call: its modules, its closures and its callable objects.

A body never runs on the user's module. It runs on a replica, which has the same class and settings
and is built around the operands::

    Replica(nn.Linear, parameters=(("weight", Slot(1)), ("bias", Slot(2))), settings=...)

So equal modules share an operator, an operator keeps no weights alive, threads share nothing, and
an assignment to an attribute shows.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fxkit._compat import modules
from fxkit._compat.modules import BUFFERS, CHILDREN, PARAMETERS
from fxkit._compat.patching import ABSENT
from fxkit._operators.constants import picklable_class, same_constant
from fxkit._operators.tree import Constant, DictBuilder, Tree, UnflattenContext
from fxkit._state.equality import identical
from fxkit._state.functions import rebound, surroundings
from fxkit._stored import stored

#: Trees by name.
Entries = tuple[tuple[str, Tree], ...]


def _built(entries: Entries, context: UnflattenContext) -> dict[str, Any]:
    return {name: tree.build(context) for name, tree in entries}


@stored("Body")
@dataclass(unsafe_hash=True)
class Body(Tree):
    """The box's own callable, which the box knows how to pickle and compare."""

    def build(self, context: UnflattenContext) -> Any:
        return context.body


@stored("Rebound")
@dataclass(unsafe_hash=True)
class Rebound(Tree):
    """A function with other values in some of its cells, by position, and globals, by name."""

    function: Tree
    values: tuple[tuple[int | str, Tree], ...]

    def build(self, context: UnflattenContext) -> Any:
        values = {key: value.build(context) for key, value in self.values}
        original = self.function.build(context)
        copy = rebound(original, values)
        before = dict(surroundings(copy))

        def pass_on_assignments() -> str | None:
            """The copy may have globals of its own. What it assigns belongs in the real ones."""
            for key, value in surroundings(copy):
                if value is before.get(key, ...):
                    continue
                if key in values:
                    return key if isinstance(key, str) else copy.__code__.co_freevars[key]
                if isinstance(key, str):
                    original.__globals__[key] = value
            return None

        context.checks.append(pass_on_assignments)
        return copy


def without_cells(function: types.FunctionType, keys: Iterable[int | str]) -> types.FunctionType:
    """A copy of a closure that keeps nothing alive in the cells which ``Rebound`` will replace."""
    return rebound(function, {key: ABSENT for key in keys if isinstance(key, int)})


@stored("Made")
@dataclass(unsafe_hash=True)
class Made(Tree):
    """A bound method, a partial or a set, which ``make`` builds from its arguments."""

    make: Any
    args: tuple[Tree, ...]
    kwargs: Entries = ()

    def build(self, context: UnflattenContext) -> Any:
        kwargs = _built(self.kwargs, context)
        made = self.make(*[arg.build(context) for arg in self.args], **kwargs)
        if self.make is set:
            context.forbid_changes("a set", lambda: made)
        return made


@stored("bound_method")
def bound_method(function: Any, owner: Any) -> Any:
    """``types.MethodType``, which pickle cannot name."""
    return types.MethodType(function, owner)


@stored("SameModule")
@dataclass(unsafe_hash=True)
class SameModule(Tree):
    """A module that was met before."""

    index: int

    def build(self, context: UnflattenContext) -> Any:
        return context.modules[self.index]


@stored("Replica")
@dataclass(unsafe_hash=True)
class Replica(Tree):
    """A module, of which the body may change nothing but the buffers."""

    kind: Any
    parameters: Entries
    buffers: Entries
    children: Entries
    settings: Entries
    #: Attributes that PyTorch computes before each call, as ``weight_norm`` does.
    derived: tuple[str, ...]
    where: str = field(compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"kind": picklable_class(self.kind)}

    def build(self, context: UnflattenContext) -> Any:
        module = object.__new__(self.kind)
        context.modules.append(module)
        state = vars(module)
        parameters, buffers, children, settings = self._builders
        state[PARAMETERS], state[BUFFERS] = parameters(context), buffers(context)
        state[CHILDREN] = children(context)
        for name in modules.CALL_HOOKS:
            state[name] = collections.OrderedDict()
        state.update(settings(context))
        if self.derived:
            modules.list_recurrent_weights(state)
        if restore_cache := modules.set_parametrized_aside(state):
            context.checks.insert(0, restore_cache)
        before = state.copy(), state[BUFFERS].copy(), state[PARAMETERS].copy()
        context.checks.append(functools.partial(self._find_change, context.buffers, state, *before))
        return module

    @functools.cached_property
    def _builders(self) -> list[DictBuilder]:
        blank = ((name, Constant(value)) for name, value in modules.NO_HOOKS.items())
        groups = self.parameters, self.buffers, self.children, (*blank, *self.settings)
        return list(map(DictBuilder, groups))

    def _find_change(
        self,
        all_buffers: list[tuple[str, Any, Any]],
        state: dict[str, Any],
        old_state: dict[str, Any],
        old_buffers: dict[str, Any],
        old_parameters: dict[str, Any],
    ) -> str | None:
        """Add the buffers to ``all_buffers``, and name anything else that the body has assigned."""
        for name in old_buffers | state[BUFFERS]:
            old, new = old_buffers.get(name), state[BUFFERS].get(name)
            if new is not old and not _can_overwrite(old, new):
                return f"{self.where}.{name}"
            all_buffers.append((f"{self.where}.{name}", old, new))
        now = *state.values(), *state[PARAMETERS].values()
        if identical((*old_state.values(), *old_parameters.values()), now):
            return None
        for name in (*_assigned(old_state, state), *_assigned(old_parameters, state[PARAMETERS])):
            is_same = name in old_state and same_constant(old_state[name], state.get(name))
            if not is_same and name not in self.derived:
                return f"{self.where}.{name}"
        return None


def _assigned(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The keys that have been added, deleted or given another object."""
    return [key for key in before | after if before.get(key, ...) is not after.get(key, ...)]


def _can_overwrite(old: Any, new: Any) -> bool:
    """Whether assigning ``new`` to a buffer can be told as a write into ``old``."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or new.requires_grad:
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


@stored("LiveModule")
@dataclass(unsafe_hash=True)
class LiveModule(Tree):
    """A module of a box with effects. Only its parameters are operands, and it gets all changes."""

    original: Constant
    parameters: Entries
    children: Entries

    def build(self, context: UnflattenContext) -> Any:
        original = vars(self.original.value)
        module = object.__new__(type(self.original.value))
        context.modules.append(module)
        state = vars(module)
        state.update(original)
        state[PARAMETERS] = _built(self.parameters, context)
        state[CHILDREN] = _built(self.children, context)
        old_state = state.copy()

        def write_back() -> None:
            for name in _assigned(old_state, state):
                if name in state:
                    original[name] = state[name]
                else:
                    del original[name]

        context.checks.append(write_back)
        return module
