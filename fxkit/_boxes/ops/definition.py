"""Everything about a box that its operators need. ``Box`` adds the ways to call it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from fxkit._errors import LoweringError, user_line
from fxkit._objects.functions import signature_of_function
from fxkit._objects.reads import Reads
from fxkit._stored import stored

Function = Callable[..., Any]


class Definition:
    """A body with its name, its options and the functions registered for it."""

    def __init__(
        self,
        body: Function,
        name: str,
        *,
        is_module: bool,
        effects: bool,
        compile: bool,
        recompute: bool,
        strict: bool,
    ) -> None:
        self.body = body
        self.name = name
        #: The body is a module's ``forward``, so the module is its first argument.
        self.is_module = is_module
        self.effects = effects
        self.compile = compile
        self.recompute = recompute
        self.strict = strict
        self.backward: Function | None = None
        self.fake: Function | None = None
        self.onnx: Function | None = None
        self.kernels: dict[str, Function] = {}
        #: It has no backward, kernel or symbolic, so a call that nobody captures is the body's.
        self.is_bare = True
        #: What its nodes get in ``meta["custom"]``.
        self.annotation: dict[str, Any] = {}
        #: The kinds of call that it has been captured with.
        self.signatures: set[Any] = set()
        #: What the body could read at its latest call, if it may have to run again for that call.
        self.reads: Reads | None = None
        #: The floats that Dynamo has passed it as symbols.
        self.floats: set[float] = set()

    @functools.cached_property
    def parameters(self) -> inspect.Signature | None:
        """The parameters of the body, without the module."""
        found = parameters_of(self.body)
        listed = list(found.parameters.values()) if found and self.is_module else []
        if found and listed and listed[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            return found.replace(parameters=listed[1:])
        return found

    def switches(self) -> tuple[Any, ...]:
        """All that its operators depend on, besides its functions."""
        return self.name, self.effects, self.compile, self.recompute, self.strict, *self.kernels

    def functions(self) -> tuple[Function | None, ...]:
        """The body and all that has been registered."""
        return self.body, self.backward, self.fake, self.onnx, *self.kernels.values()

    def successor(self, body: Function | None) -> Self:
        """A copy that holds ``body``, or no body, in place of one that holds weights."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), parameters=self.parameters, body=body or _missing_body)
        return copy

    def error(
        self,
        problem: str,
        cause: BaseException | None = None,
        kind: type[LoweringError] = LoweringError,
    ) -> LoweringError:
        """An error that names this box and the user's line."""
        return kind(f"Box {self.name} {problem}\n{user_line(cause)}".rstrip())


@stored("missing_body")
def _missing_body(*args: Any, **kwargs: Any) -> Any:
    raise LoweringError("This box has been deleted, and only its operators can still be called.")


def parameters_of(function: Function) -> inspect.Signature | None:
    """A callable's own signature, or ``None`` for a built-in that has none.

    A decorator that declares parameters beyond its function's, such as the old name of one, has
    its own rules for them. It counts as taking anything, so that calls reach it as spelled.
    """
    try:
        own = signature_of_function(function, follow_wrapped=False)
        if hasattr(function, "__signature__") and hasattr(function, "__wrapped__"):
            wrapped = signature_of_function(inspect.unwrap(function))
            if own.parameters.keys() - wrapped.parameters.keys():
                return inspect.signature(lambda *args, **kwargs: None)
    except ValueError:
        return None
    return own
