"""Run a graph module node by node, with the arguments that its ``forward`` takes."""

from __future__ import annotations

import inspect
from typing import Any

from torch import fx

from fxkit._compat.modules import is_plain_call


class Interpreter(fx.Interpreter):
    """Also steps into children that are graph modules, and leaves errors as they are."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        names = {
            node: str(node.target).strip("*") for node in self.graph.find_nodes(op="placeholder")
        }
        if hasattr(self.module, "_in_spec") or not set(names.values()) <= bound.arguments.keys():
            return self.run(*bound.arguments.values())
        return self.run(initial_env={node: bound.arguments[name] for node, name in names.items()})

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        child = self.fetch_attr(target)
        if isinstance(child, fx.GraphModule) and is_plain_call(child):
            return type(self)(child).call(args, kwargs)
        return child(*args, **kwargs)
