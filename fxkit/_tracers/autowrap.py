"""Keep other people's functions as nodes."""

from __future__ import annotations

from typing import Any

from fxkit._boxes.registry import Registry
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer


@stored("AutowrapTracer")
class AutowrapTracer(BaseTracer):
    """Makes boxes of ``wrap``, a ``Registry`` or its targets, for this tracer alone.

    Unlike ``torch.fx.wrap`` it reaches every alias of a function, and needs no edit to its source.

    Example:
        >>> def clip(x):
        ...     return x / x.norm() if x.norm() > 1 else x
        >>> graph = fxkit.AutowrapTracer(wrap=[clip]).trace(lambda x: clip(x) + 1)
        >>> [node.name for node in graph.nodes]
        ['x', 'clip', 'add', 'output']
    """

    def __init__(self, *, wrap: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._wrapped = None if wrap is None else Registry.of(wrap)

    def _registry(self) -> Registry | None:
        others = super()._registry()
        return self._wrapped | others if self._wrapped and others else self._wrapped or others
