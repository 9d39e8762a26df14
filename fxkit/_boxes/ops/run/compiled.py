"""The inside of a ``compile=True`` box: its body, run through ``torch.compile``."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxkit._boxes.ops.run.unused_results import UnusedResultGuard
from fxkit._compat.dispatch import in_forward_ad, in_functorch, is_capturing
from fxkit._compat.inductor import compile_body, differentiable_results
from fxkit._errors import FxkitError
from fxkit._graph.pickling import copy_graph
from fxkit._objects.thread import this_thread


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Inductor, with a guard against NaN if one of several results may go unused."""
    if differentiable_results(module) < 2:
        return compile_body(module, inputs)
    uncompiled = fx.GraphModule(module, copy_graph(module.graph))  # Inductor rewrites the original.
    compiled = compile_body(module, inputs)

    def run(*args: Any) -> Any:
        guard = UnusedResultGuard(uncompiled, args)
        results = compiled(*args)
        guard.watch(args, results)
        return results

    return run


class CompiledBody:
    """Runs a body through Inductor, or as it is once that has proved impossible."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._compiled: Callable[..., Any] | None = None
        self._has_failed = False

    def __call__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        is_transformed = in_functorch() or in_forward_ad() or is_capturing()
        if self._has_failed or is_transformed or this_thread.in_dry_run:
            return function(*args, **kwargs)
        try:
            return self._entry()(function, args, kwargs)
        except Exception as error:
            from fxkit._compat import dynamo

            if not isinstance(error, dynamo.COMPILE_ERRORS):
                raise
            if dynamo.lacks_a_compiler(error):
                raise FxkitError(
                    f"Box {self._name} has compile=True, which needs a C++ compiler, and none "
                    "works. Install one, point the CXX variable to it, or drop compile=True."
                ) from error
            reason = str(error).strip().partition("\n")[0]
        # Nothing has run yet. If the fault is the body's own, this call raises it.
        result = function(*args, **kwargs)
        self._has_failed = True
        warnings.warn(
            f"Box {self._name} cannot be compiled and runs as it is: {reason}", stacklevel=2
        )
        return result

    def _entry(self) -> Callable[..., Any]:
        """A compiled copy of ``_call``. Dynamo counts recompilations by code object."""
        if self._compiled is None:
            code = _call.__code__.replace(co_name=f"box_{self._name.partition('::')[2]}")
            copy = types.FunctionType(code, globals())
            self._compiled = torch.compile(copy, backend=_backend, fullgraph=True)
        return self._compiled
