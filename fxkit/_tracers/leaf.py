"""Choose which modules stay nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._errors import FxkitError
from fxkit._graph.tags import OPAQUE, tags
from fxkit._stored import stored
from fxkit._tracers.auto_leaves.search import LeafSearch
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.selectors import Selection, Selectors


@stored("LeafTracer")
class LeafTracer(BaseTracer):
    """Keeps the modules in ``leaves`` as single nodes, and traces through those in ``inline``.

    ``inline`` wins over ``leaves``. What ``leaves`` selects is tagged ``"opaque"``, so that
    ``lower`` makes operators of it. A selected module inside one of PyTorch's layers opens that
    layer. Override ``is_leaf_module`` for rules that selectors cannot say.

    With ``auto_leaves=True`` it also keeps whole the smallest module or function around each line
    that would need a guard or be refused. After a trace, ``auto_leaves`` maps the name of each such
    leaf to the reason.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        >>> graph = fxkit.LeafTracer(inline=nn.ReLU).trace(model)
        >>> [node.op for node in graph.nodes]
        ['placeholder', 'call_module', 'call_function', 'output']
    """

    def __init__(
        self,
        *,
        leaves: Selectors | None = None,
        inline: Selectors | None = None,
        auto_leaves: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(auto_leaves, bool):
            raise FxkitError(
                f"auto_leaves= is True or False, not {auto_leaves!r}. Selectors go in leaves=."
            )
        self._finds_leaves = auto_leaves
        self.auto_leaves: dict[str, str] | None = None
        self._leaves, self._inline = Selection(leaves, "leaves="), Selection(inline, "inline=")
        #: The ``id`` of the selected modules, and of those that must be opened to reach them.
        self._kept: set[int] = set()
        self._inlined: set[int] = set()
        self._around_selected: set[int] = set()

    def _select(self, model: nn.Module) -> None:
        super()._select(model)
        self._kept, self._inlined = self._leaves.modules(model), self._inline.modules(model)
        self._around_selected = set()
        if selected := self._kept | self._inlined:
            named = dict(model.named_modules(remove_duplicate=False))
            for path in (path for path, module in named.items() if id(module) in selected):
                while path := path.rpartition(".")[0]:
                    self._around_selected.add(id(named[path]))

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: Any = None) -> fx.Graph:
        search = self.search = LeafSearch(self._finds_leaves, self._is_to_be_traced_through)
        graph = super().trace(root, concrete_args)
        self.auto_leaves = search.reasons() if search.is_on else None
        return graph

    def _is_to_be_traced_through(self, callee: Any) -> bool:
        if isinstance(callee, nn.Module):
            return self._is_inlined(callee)
        return any(callee is getattr(item, "body", item) for item in self._inline.functions)

    def _registry(self) -> Registry | None:
        others = super()._registry()
        if found := self.search.registry():
            others = found | others if others else found
        functions = [
            function for function in self._leaves.functions if not _is_recorded_anyway(function)
        ]
        if not functions:
            return others
        return Registry(*functions) | others if others else Registry(*functions)

    def _is_inlined(self, module: nn.Module) -> bool:
        return id(module) in self._inlined or isinstance(module, self._inline.classes)

    def _is_chosen(self, module: nn.Module) -> bool:
        is_selected = id(module) in self._kept or isinstance(module, self._leaves.classes)
        return is_selected or self.search.is_chosen(module)

    def keeps_whole(self, module: nn.Module) -> bool:
        return not self._is_inlined(module) and (
            self._is_chosen(module) or super().keeps_whole(module)
        )

    def opens(self, box: Box[..., Any], arguments: Any) -> bool:
        is_inlined = any(
            function is box or function is box.body for function in self._inline.functions
        )
        if self._run is not None and self.search.only_saves_guards(box):
            with self._run.recorder.paused():  # A call on constants needs no guard.
                contents, is_traced = self._run.arguments.contents, self._run.values.is_traced
                is_inlined = not any(
                    is_traced(part) or isinstance(part, torch.Tensor | nn.Module)
                    for part in contents(arguments)
                )
        return is_inlined or super().opens(box, arguments)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if self.keeps_whole(m):
            return True
        if self._is_inlined(m) or id(m) in self._around_selected:
            return False
        return super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        if node.op == "call_module" and self._capture is not None:
            module = self._capture.names.module_at(str(node.target))
            if self._is_chosen(module) and not self._is_inlined(module):
                tags(node).add(OPAQUE)
        elif self._leaves.functions and self._leaves.is_called_by(node):
            tags(node).add(OPAQUE)
        return node


def _is_recorded_anyway(function: Any) -> bool:
    """PyTorch's own functions and boxes are nodes without any help."""
    if isinstance(function, Box):
        return True
    if inspect.isclass(function):
        return False
    return torch.overrides.resolve_name(function) is not None or inspect.isbuiltin(function)
