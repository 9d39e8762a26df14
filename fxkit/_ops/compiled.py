"""The inside of a ``compile=True`` box."""

from __future__ import annotations

import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._errors import FxkitError
from fxkit._torch.dispatch import in_forward_ad, in_functorch, is_capturing, tree_leaves, version
from fxkit._torch.inductor import Halves, compile_body


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Shortcut:
    """Trains a compiled body with one result by calling its two functions, with no autograd tape.

    Dynamo still checks its guards and picks the graph. The wrappers that this skips take longer
    than many a body.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        #: Set once the shortcut has been taken.
        self.halves: Halves | None = None

    def forward(self, halves: Halves, args: Sequence[Any]) -> Tensor | None:
        places = {id(one): index for index, one in enumerate(self.inputs)}
        self._operands = [places.get(id(one)) for one in args]
        for one, index in zip(args, self._operands):  # noqa: B905
            if index is None and getattr(one, "requires_grad", False):
                return None
        result, self._sizes, self._saved = halves.forward(args)
        self.halves, self._versions = halves, list(map(version, self._saved))
        return result

    def is_stale(self) -> bool:
        return list(map(version, self._saved)) != self._versions

    def backward(self, grad: Tensor, keep: bool) -> dict[int, Tensor | None]:
        assert self.halves is not None
        args = [*self._sizes, *self._saved, grad.resolve_neg().contiguous()]
        if not keep:
            self._saved = ()
        found = zip(self._operands, self.halves.backward(args), strict=True)
        return {index: one for index, one in found if index is not None}


class _Call(threading.local):
    #: Offered to the next graph that runs.
    shortcut: Shortcut | None = None
    #: A graph that has yet to learn whether it can take one, with its results and its arguments.
    learner: tuple[_Graph, Sequence[Any], int] | None = None


_this_call = _Call()


class _Graph:
    """One compilation of a body."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._general = compile_body(module, inputs)
        self._halves: Halves | None = None
        self._has_learned = False

    def __call__(self, *args: Any) -> Any:
        shortcut, _this_call.shortcut = _this_call.shortcut, None
        if shortcut is not None and self._halves is not None and self._halves.are_ready():
            result = shortcut.forward(self._halves, args)
            if result is not None:
                return (result,)
        results = self._general(*args)
        if shortcut is not None and not self._has_learned:
            _this_call.learner = self, results, len(args)
        return results

    def learn(self, results: Sequence[Any], argument_count: int, returned: Any) -> None:
        self._has_learned = True
        tensors = [one for one in tree_leaves(returned) if isinstance(one, Tensor)]
        if len(results) == len(tensors) == 1 and results[0] is tensors[0]:
            self._halves = Halves.behind(tensors[0], argument_count)


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return _Graph(module, inputs).__call__


def _offering(shortcut: Shortcut | None, compiled: Callable[..., Any], *args: Any) -> Any:
    _this_call.shortcut = shortcut
    try:
        returned = compiled(*args)
        if _this_call.learner is not None:
            graph, results, argument_count = _this_call.learner
            graph.learn(results, argument_count, returned)
        return returned
    finally:
        _this_call.shortcut = _this_call.learner = None


class CompiledBody:
    """Runs a body through Inductor, or as it is once that has proved impossible."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._call: Callable[..., Any] | None = None

    def __call__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shortcut: Shortcut | None = None,
    ) -> Any:
        if self._call is _call or in_functorch() or in_forward_ad() or is_capturing():
            return function(*args, **kwargs)
        if self._call is None:
            # Dynamo caches by code object, and counts recompilations there too.
            code = _call.__code__.replace(co_name=f"box_{self._name.partition('::')[2]}")
            own = types.FunctionType(code, globals())
            self._call = torch.compile(own, backend=_backend, fullgraph=True)
        try:
            return _offering(shortcut, self._call, function, args, kwargs)
        except Exception as error:
            from fxkit._torch import dynamo

            if not isinstance(error, dynamo.COMPILE_ERRORS):
                raise
            if dynamo.lacks_a_compiler(error):
                raise FxkitError(
                    f"Box {self._name} has compile=True, which needs a C++ compiler, and none "
                    "works. Install one, point the CXX variable to it, or drop compile=True."
                ) from error
            reason = str(error).strip().partition("\n")[0]
        # Nothing has run yet. An error of the body's own is raised by this call.
        result = function(*args, **kwargs)
        self._call = _call
        warnings.warn(
            f"Box {self._name} cannot be compiled and runs as it is: {reason}", stacklevel=2
        )
        return result
