"""Put tags on nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx, nn

from fxkit._errors import FxkitError
from fxkit._graph.tags import check_tag, tags
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.selectors import Selection, Selectors


@stored("TaggingTracer")
class TaggingTracer(BaseTracer):
    """Tags the nodes that ``tags={"name": selectors}`` selects.

    A module selects every node that is made inside it, a function its own node or the nodes
    made inside it, and ``"**"`` all nodes. Override ``tags_for`` for rules of your own.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        >>> graph = fxkit.TaggingTracer(tags={"dense": nn.Linear}).trace(model)
        >>> [node.target for node in graph.nodes if "dense" in fxkit.tags(node)]
        ['0']
    """

    def __init__(self, *, tags: Mapping[str, Selectors] | None = None, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(tags, Mapping | None):
            raise FxkitError(
                f"tags= maps each tag to its selectors, as in tags={{'dense': nn.Linear}}, "
                f"but it got {tags!r}."
            )
        self._selections = {
            check_tag(tag): Selection(selectors, f"tags[{tag!r}]")
            for tag, selectors in (tags or {}).items()
        }
        self._tagged_modules: dict[str, set[int]] = {}
        #: The tags of every node, and those of the modules that are running.
        self._everywhere: set[str] = set()
        self._here: set[str] = set()

    def tags_for(self, node: fx.Node) -> set[str]:
        """The tags to give a node that has just been made."""
        found = self._everywhere | self._here
        for tag, selection in self._selections.items():
            if selection.functions and (
                selection.is_called_by(node)
                or (
                    self._run is not None
                    and any(map(selection.is_run_by, self._run.recorder.stack.frames()))
                )
            ):
                found.add(tag)
        return found

    def _select(self, model: nn.Module) -> None:
        super()._select(model)
        self._tagged_modules = {
            tag: selection.modules(model) for tag, selection in self._selections.items()
        }
        self._here = self._tags_of(model)
        self._everywhere = {
            tag for tag, selection in self._selections.items() if selection.selects_all
        }

    def _tags_of(self, module: nn.Module) -> set[str]:
        return {
            tag
            for tag, selection in self._selections.items()
            if id(module) in self._tagged_modules[tag] or isinstance(module, selection.classes)
        }

    def entering(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return self._entering(module) if self._selections else super().entering(module)

    @contextlib.contextmanager
    def _entering(self, module: nn.Module) -> Iterator[None]:
        before, self._here = self._here, self._here | self._tags_of(module)
        try:
            with super().entering(module):
                yield
        finally:
            self._here = before

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        found = self.tags_for(node)
        if isinstance(found, str):
            raise FxkitError(f"tags_for must return a set of tags, such as {{{found!r}}}.")
        if found:
            tags(node).update(found)
        return node
