"""Choose which modules stay nodes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._graph.tags import OPAQUE, tags
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.selectors import Selection, Selectors


@stored("LeafTracer")
class LeafTracer(BaseTracer):
    """Keeps the modules in ``leaves`` as single nodes, and traces through those in ``inline``.

    ``inline`` wins over ``leaves``. What ``leaves`` selects is tagged ``"opaque"``, so that
    ``lower`` makes operators of it. A selected module inside one of PyTorch's layers opens that
    layer. Override ``is_leaf_module`` for rules that selectors cannot say.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        >>> graph = fxkit.LeafTracer(inline=nn.ReLU).trace(model)
        >>> [node.op for node in graph.nodes]
        ['placeholder', 'call_module', 'call_function', 'output']
    """

    def __init__(
        self, *, leaves: Selectors | None = None, inline: Selectors | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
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

    def _registry(self) -> Registry | None:
        others = super()._registry()
        functions = [
            function for function in self._leaves.functions if not _is_recorded_anyway(function)
        ]
        if not functions:
            return others
        return Registry(*functions) | others if others else Registry(*functions)

    def _is_inlined(self, module: nn.Module) -> bool:
        return id(module) in self._inlined or isinstance(module, self._inline.classes)

    def _is_chosen(self, module: nn.Module) -> bool:
        return id(module) in self._kept or isinstance(module, self._leaves.classes)

    def keeps_whole(self, module: nn.Module) -> bool:
        return not self._is_inlined(module) and (
            self._is_chosen(module) or super().keeps_whole(module)
        )

    def opens(self, box: Box[..., Any]) -> bool:
        is_inlined = any(
            function is box or function is box.body for function in self._inline.functions
        )
        return is_inlined or super().opens(box)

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
