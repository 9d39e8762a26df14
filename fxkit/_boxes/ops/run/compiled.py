"""The inside of a ``compile=True`` box."""

from __future__ import annotations

import threading
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxkit._boxes.ops.run.unused_results import Fallback
from fxkit._compat.dispatch import in_forward_ad, in_functorch, is_capturing
from fxkit._compat.inductor import (
    Guards,
    compile_body,
    differentiable_results,
    self_contained_compilation,
)
from fxkit._errors import FxkitError
from fxkit._graph.pickling import copy_graph


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def frame_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The locals of ``_call``, which Dynamo's guards look at."""
    return {"function": function, "args": args, "kwargs": kwargs}


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Inductor rewrites the graph that it is given."""
    return fx.GraphModule(module, copy_graph(module.graph))


class _Graph:
    """One compilation of a body."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._compilation = self_contained_compilation(module)
        self._uncompiled = _copy_of(module) if differentiable_results(module) > 1 else None
        self._compiled = compile_body(module, inputs)

    def __call__(self, *args: Any) -> Any:
        seen, _this_call.sighting = _this_call.sighting, None
        fallback = self._uncompiled and Fallback(self._uncompiled, args)
        results = self._compiled(*args)
        if fallback:
            fallback.watch(args, results)
        if seen is not None:
            seen.graph, seen.args, seen.results = self, args, results
        return results

    def guards(self, code: types.CodeType | None) -> Guards | None:
        """What must hold for the graph to stand for the whole body, if it ever does."""
        return None if self._compilation is None else Guards.of(code, self._compilation)


@dataclass
class CompiledGraphInfo:
    """Is filled in with the graph that Dynamo picks for a call, if it picks any."""

    code: types.CodeType | None = None
    graph: _Graph | None = None
    args: Sequence[Any] = ()
    results: Sequence[Any] = ()


class _Call(threading.local):
    #: Waits for the next graph that runs.
    sighting: CompiledGraphInfo | None = None


_this_call = _Call()


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return _Graph(module, inputs).__call__


class CompiledBody:
    """Runs a body through Inductor, or as it is once that has proved impossible."""

    def __init__(self, name: str) -> None:
        self._name = name
        # Dynamo caches by code object, and counts recompilations there too.
        self._code = _call.__code__.replace(co_name=f"box_{name.partition('::')[2]}")
        self._call: Callable[..., Any] | None = None

    def __call__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        sighting: CompiledGraphInfo | None = None,
    ) -> Any:
        if self._call is _call or in_functorch() or in_forward_ad() or is_capturing():
            return function(*args, **kwargs)
        if self._call is None:
            own = types.FunctionType(self._code, globals())
            self._call = torch.compile(own, backend=_backend, fullgraph=True)
        if sighting is not None:
            sighting.code = self._code
        _this_call.sighting = sighting
        try:
            return self._call(function, args, kwargs)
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
        finally:
            _this_call.sighting = None
        # Nothing has run yet. An error of the body's own is raised by this call.
        result = function(*args, **kwargs)
        self._call = _call
        warnings.warn(
            f"Box {self._name} cannot be compiled and runs as it is: {reason}", stacklevel=2
        )
        return result
