"""The inside of a ``compile=True`` box."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fxkit._errors import FxkitError
from fxkit._torch.dispatch import in_forward_ad, in_functorch, is_capturing


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class CompiledBody:
    """Runs a body through Inductor, or as it is once that has proved impossible."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._call: Callable[..., Any] | None = None

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._call is _call or in_functorch() or in_forward_ad() or is_capturing():
            return function(*args, **kwargs)
        from fxkit._torch import dynamo

        if self._call is None:
            # Dynamo caches by code object, and counts recompilations there too.
            code = _call.__code__.replace(co_name=f"box_{self._name.partition('::')[2]}")
            own, backend = types.FunctionType(code, globals()), dynamo.inductor_for_a_body
            self._call = torch.compile(own, backend=backend, fullgraph=True)
        try:
            return self._call(function, args, kwargs)
        except dynamo.COMPILE_ERRORS as error:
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
