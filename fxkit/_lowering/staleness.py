"""Raise when a lowered module is called after something has changed that it has built in.

An operator holds a copy of its leaf's settings, and a graph holds the tensors that a body found in
its variables::

    lowered = fxkit.lower(traced)
    model.adapter.enabled = False    # The operator still has `enabled = True`.
    context.cache = new_cache        # The graph still passes the old cache.
    lowered(x)                       # GuardError

The check is a pre-hook of the module and no node, so that nothing stands in the graph but the
operators.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.settings import Settings
from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import Path, Tree
from fxkit._errors import GuardError
from fxkit._objects.functions import mentioned_names
from fxkit._objects.walk import walk
from fxkit._stored import stored


class Reference(NamedTuple):
    """A tensor or a module that the graph holds, and the way by which a body would reach it."""

    start: object
    steps: Sequence[tuple[Any, Any]]
    value: object

    def is_current(self) -> bool:
        found = self.start
        try:
            for get, key in self.steps:
                found = get(found, key)
        except (AttributeError, LookupError, TypeError, ValueError):  # The way is gone.
            return False
        return found is self.value

    @property
    def name(self) -> str:
        keys = [str(key) for _, key in self.steps if not str(key).startswith("__")]
        if "cell_contents" in keys:
            return ".".join(["a variable of its closure", *keys[keys.index("cell_contents") + 1 :]])
        return ".".join(keys)


@stored("StalenessCheck")
class StalenessCheck:
    """The pre-hook. A copy of it checks the copied leaves, from their first call on."""

    def __init__(self, leaves: Sequence[nn.Module] = ()) -> None:
        self._unseen = list(leaves)
        self._settings: dict[int, tuple[nn.Module | Definition, Settings]] = {}
        self._references: list[Reference] = []

    def __bool__(self) -> bool:
        return bool(self._unseen or self._settings or self._references)

    def __reduce__(self) -> tuple[Any, ...]:
        leaves = [owner for owner, _ in self._settings.values() if isinstance(owner, nn.Module)]
        return StalenessCheck, (leaves + self._unseen,)

    def watch_settings(self, owner: nn.Module | Definition) -> None:
        """Remember the settings of a leaf, or those of the objects that a box's body holds."""
        if id(owner) not in self._settings:
            new_flattener = functools.partial(_SettingsFlattener, {})
            self._settings[id(owner)] = owner, Settings(owner, new_flattener)

    def watch_reference(self, reference: Reference) -> None:
        self._references.append(reference)

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_dynamo_compiling():
            from fxkit._compat.dynamo import comptime

            comptime(_guard_under_dynamo)
        else:
            self.check()

    def check(self) -> None:
        for name in self._changes():
            raise GuardError(
                f"This module was lowered before a change to {name}, and its operators would go on "
                "without it. Lower it again, or pass that value as an argument."
            )

    def holds(self) -> bool:
        return not any(self._changes())

    def _changes(self) -> Iterator[str]:
        while self._unseen:
            self.watch_settings(self._unseen.pop())
        for reference in self._references:
            if not reference.is_current():
                yield f"what a box reaches as {reference.name}"
        for owner, settings in self._settings.values():
            if not settings.hold_for(owner):
                whole = f"box {owner.name}" if isinstance(owner, Definition) else "a leaf"
                yield settings.difference(owner) or f"the state of {whole}"


def _guard_under_dynamo(context: Any) -> None:
    from fxkit._compat import dynamo

    frame = dynamo.Frame(context, lambda value, handle: value)
    check, source = frame.pinned(frame.local("self"))
    try:
        check.check()
    except GuardError as error:
        raise dynamo.passed_through(error) from None
    frame.guard(source, StalenessCheck.holds, "the state that a lowered module has built in")


class _SettingsFlattener(CallFlattener):
    """Leaves out what libraries add to a module for their own use, as FSDP does when it shards.

    That is hooks, and new attributes that neither the module's class nor its code mentions.
    """

    def __init__(self, first_names: dict[type, set[str]]) -> None:
        """``first_names`` has the attributes that modules had at first. Its first user fills it."""
        super().__init__(follow_modes=True)
        self._first_names, self._is_first = first_names, not first_names
        #: The outermost module, whose code may read the attributes of all the others.
        self._leaf: nn.Module | None = None

    def module(self, module: nn.Module, path: Path, where: str, *, called: bool = True) -> Tree:
        self._leaf = module if self._leaf is None else self._leaf
        return super().module(module, path, where, called=False)

    def attributes(self, value: Any) -> dict[str, Any]:
        found, kind = super().attributes(value), type(value)
        if not isinstance(value, nn.Module):
            return found
        if self._is_first:
            self._first_names.setdefault(kind, set()).update(found)
        added = found.keys() - self._first_names.get(kind, found.keys())
        unread = {name for name in added if not hasattr(kind, name)}
        if unread:
            unread -= _names_in_code(self._leaf, value)
        return {name: held for name, held in found.items() if name not in unread}


def _names_in_code(*roots: nn.Module | None) -> set[str]:
    """The names and strings in the methods of these modules and their children, and in callees."""
    kinds = {type(module) for root in roots if root is not None for module in root.modules()}
    bases = {base for kind in kinds for base in kind.__mro__}.difference(nn.Module.__mro__)
    methods = [member for base in bases for member in vars(base).values()]
    functions = (found for found in walk(*methods, code=True) if type(found) is types.FunctionType)
    return {name for function in functions for name in mentioned_names(function.__code__)}
