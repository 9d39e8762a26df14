"""Notice when a module or an object no longer has the settings that are built into an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from fxkit._boxes.ops.flatten.constants import ATOMS
from fxkit._boxes.ops.flatten.replicas import Replica, SameModule
from fxkit._boxes.ops.flatten.tree import (
    Constant,
    Container,
    Record,
    Slot,
    Tree,
    Unsupported,
    subtrees,
)
from fxkit._compat.modules import identities


class Settings:
    """The tree of a value as it is now. Its tensors may be exchanged freely."""

    def __init__(self, value: Any, tree_of: Callable[[Any], Tree]) -> None:
        self._tree_of = tree_of
        self._expected = self._tree(value)
        self._is_shallow = all(map(_changes_only_by_assignment, subtrees(self._expected)))
        self._identities: list[Any] | None = None
        self._remember(value)

    def hold_for(self, value: Any) -> bool:
        """Whether the value has the same tree."""
        if self._identities and isinstance(value, nn.Module):  # noqa: SIM102
            if identities(value) == self._identities:
                return True
        if self._tree(value) != self._expected:
            return False
        self._remember(value)
        return True

    def difference(self, value: Any) -> str:
        """The name of an attribute that has changed, or ``""`` if something else has."""
        for old, new in zip(subtrees(self._expected), subtrees(self._tree(value)), strict=False):
            before, now = _settings_in(old), _settings_in(new)
            for name in before | now:
                if before.get(name) != now.get(name):
                    return name
        return ""

    def _tree(self, value: Any) -> Tree | None:
        try:
            return self._tree_of(value)
        except (Unsupported, AttributeError):  # Another kind of object has taken its place.
            return None

    def _remember(self, value: Any) -> None:
        """Note what a module holds, since flattening it on every step would be slow."""
        if self._is_shallow and isinstance(value, nn.Module):
            self._identities = identities(value)
            # While these live, no new value can be given the id of an old one.
            held = (held for module in value.modules() for held in vars(module).values())
            self._kept_alive = [setting for setting in held if type(setting) in (*ATOMS, tuple)]


def _settings_in(tree: Tree) -> dict[str, Tree]:
    if isinstance(tree, Replica):
        return {f"{tree.where}.{name}": setting for name, setting in tree.settings}
    pairs = zip(tree.names, tree.children, strict=True) if isinstance(tree, Record) else ()
    return {f"{getattr(tree, 'where', '')}.{name}": setting for name, setting in pairs}


def _changes_only_by_assignment(tree: Tree) -> bool:
    is_tuple = isinstance(tree, Container) and tree.kind is tuple
    return is_tuple or isinstance(tree, Replica | SameModule | Slot | Constant)
