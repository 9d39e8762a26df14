"""Strings on nodes.

Each tag is one key of ``node.meta["custom"]``, the only entry that PyTorch carries through its
own passes. Copies of a node share that dict, so it is replaced and never changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, MutableSet
from typing import Any

import torch
import torch.fx.traceback
from torch import fx

from fxkit._errors import FxkitError, check_node
from fxkit._state.thread import this_thread

OPAQUE = "opaque"
_PREFIX = "fxkit.tag."


def check_tag(tag: object) -> str:
    if not isinstance(tag, str) or not tag:
        raise FxkitError(f"A tag is a string that is not empty, such as 'attention', not {tag!r}.")
    return tag


def as_annotation(names: Iterable[str]) -> dict[str, bool]:
    """The entries of ``meta["custom"]``, or of ``fx.traceback.annotate``, that mean these tags."""
    return {_PREFIX + check_tag(name): True for name in names}


class Tags(MutableSet[str]):
    """The tags of one node: a set whose changes are written to the node."""

    def __init__(self, node: fx.Node) -> None:
        self._node = node

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> set[Any]:
        return set(names)

    def _custom(self) -> dict[Any, Any]:
        return self._node.meta.get("custom") or {}

    def __contains__(self, tag: object) -> bool:
        return isinstance(tag, str) and _PREFIX + tag in self._custom()

    def __iter__(self) -> Iterator[str]:
        keys = (key for key in self._custom() if isinstance(key, str) and key.startswith(_PREFIX))
        return iter(sorted(key.removeprefix(_PREFIX) for key in keys))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"

    def add(self, value: str) -> None:
        self.update([value])

    def update(self, *groups: Iterable[str]) -> None:
        if added := as_annotation(name for group in groups for name in group):
            self._node.meta["custom"] = {**self._custom(), **added}

    def discard(self, value: str) -> None:
        if value in self:
            custom = self._node.meta["custom"] = dict(self._custom())
            del custom[_PREFIX + value]

    def copy(self) -> set[str]:
        return set(self)


def tags(node: fx.Node) -> Tags:
    """The live, mutable set of a node's tags.

    Unlike an attribute of the node, they survive copying, pickling, ``fx.Transformer``, tracing
    again and ``torch.export``.

    Example:
        >>> traced = fxkit.trace(lambda x: torch.sin(x), tags={"wave": torch.sin})
        >>> _, sin, _ = traced.graph.nodes
        >>> fxkit.tags(sin).add("cheap")
        >>> fxkit.tags(sin)
        {'cheap', 'wave'}
    """
    check_node("tags", node)
    return Tags(node)


def tag_scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Tag what is traced inside a ``with`` block. In eager mode it does nothing.

    It works under fxkit's tracers, ``torch.export`` and ``torch.compile``.

    Example:
        >>> def model(x):
        ...     with fxkit.tag_scope("head"):
        ...         x = x.relu()
        ...     return x.sum()
        >>> [node.name for node in fxkit.trace(model).graph.nodes if "head" in fxkit.tags(node)]
        ['relu']
    """
    check_tag(name)
    if not torch.compiler.is_dynamo_compiling():
        if tagging := getattr(this_thread.tracer, "tagging", None):
            return tagging([name])
        if not (torch.fx.traceback.has_preserved_node_meta() or torch.compiler.is_exporting()):
            return contextlib.nullcontext()
        return annotating({_PREFIX + name: True})
    return torch.fx.traceback.annotate({_PREFIX + name: True})


@contextlib.contextmanager
def annotating(annotation: dict[str, Any]) -> Iterator[None]:
    """``fx.traceback.annotate``, which by itself does not reach the nodes of an export."""
    is_ignored = torch.compiler.is_exporting() and not torch.fx.traceback.has_preserved_node_meta()
    with torch.fx.traceback.preserve_node_meta() if is_ignored else contextlib.nullcontext():
        # Older versions of ``annotate`` write into this dict, which outlives the block in the copy
        # that ``preserve_node_meta`` has kept. So they get a dict of their own.
        if is_ignored:
            torch.fx.traceback.get_current_meta()["custom"] = {}
        with torch.fx.traceback.annotate(annotation):
            yield
