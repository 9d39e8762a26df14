"""Nodes that make or update Python objects when a graph runs."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

from fxkit._compat.tracing import constant_under_dynamo
from fxkit._graph.runtime.nodes import has_effect, stays_a_node
from fxkit._objects.functions import rebound
from fxkit._objects.structure import builtin_base
from fxkit._stored import stored


@stored("build")
@stays_a_node
def build(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """An object with these contents. Its ``__init__`` ran while tracing, and does not again."""
    if issubclass(kind, tuple):
        value = kind._make(items) if hasattr(kind, "_make") else kind(items)
    elif items is None:
        value = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    else:
        value = builtin_base(kind).__new__(kind)
        _set_items(value, items)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


@stored("refill")
@has_effect
@stays_a_node
def refill(value: Any, items: Any, changed: dict[str, Any], deleted: list[str]) -> None:
    """Change an object of the caller's as the model did."""
    if items is not None:
        value.clear()
        _set_items(value, items)
    for name in deleted:
        object.__delattr__(value, name)
    for name, attribute in changed.items():
        object.__setattr__(value, name, attribute)


def _set_items(value: Any, items: Any) -> None:
    if isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif isinstance(value, set):
        set.update(value, items)
    elif isinstance(value, collections.deque) or not _overrides_extend(type(value)):
        value.extend(items)  # Dynamo of torch 2.13 cannot trace `list.extend`.
    else:
        list.extend(value, items)


@constant_under_dynamo
def _overrides_extend(kind: Any) -> bool:
    return kind.extend is not list.extend


@stored("rebind")
@stays_a_node
def rebind(function: Any, cells: dict[str, Any], defaults: Any, keywords: Any) -> Any:
    """A copy of a closure, such as a gradient hook, that sees this call's values."""
    names = function.__code__.co_freevars
    copy = rebound(function, {names.index(name): value for name, value in cells.items()})
    copy.__defaults__, copy.__kwdefaults__ = defaults, keywords and dict(keywords)
    return copy


@stored("store")
@has_effect
@stays_a_node
def store(owner: Any, name: str, value: Any) -> None:
    """``owner.name = value``."""
    setattr(owner, name, value)


@stored("member")
@stays_a_node
def member(owner: Any, name: str) -> Any:
    """``owner.name``, for names that generated code cannot spell."""
    return getattr(owner, name)


@stored("call_with_keywords")
@has_effect
@stays_a_node
def call_with_keywords(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, for keywords that generated code cannot spell."""
    return function(*args, **kwargs)


@stored("augmented")
@stays_a_node
def augmented(name: str, left: Any, right: Any) -> Any:
    """``left += right`` and its kin. FX's own code for them also rebinds the name ``left``."""
    return getattr(operator, name)(left, right)


@stored("keep")
@has_effect
@stays_a_node
def keep(*values: Any) -> None:
    """Uses what FX would take for unused: the result of an in-place call, a subgraph's modules."""
