"""Everything about a box that its operators need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxkit._errors import LoweringError, user_line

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
    ) -> None:
        self.body = body
        self.name = name
        #: The body is a module's ``forward``, so the module is its first argument.
        self.is_module = is_module
        self.effects = effects
        self.compile = compile
        self.recompute = recompute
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

    def switches(self) -> tuple[Any, ...]:
        """All that its operators depend on, besides its functions."""
        return self.name, self.effects, self.compile, self.recompute, tuple(self.kernels)

    def functions(self) -> tuple[Function | None, ...]:
        """The body and all that has been registered."""
        return self.body, self.backward, self.fake, self.onnx, *self.kernels.values()

    def error(
        self,
        problem: str,
        cause: BaseException | None = None,
        kind: type[LoweringError] = LoweringError,
    ) -> LoweringError:
        """An error that names this box and the user's line."""
        return kind(f"Box {self.name} {problem}\n{user_line(cause)}".rstrip())
