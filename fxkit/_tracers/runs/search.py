"""What the tracer and its runs ask of the search for automatic leaves."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._tracers.recording.call_stack import Scope
from fxkit._tracers.recording.errors import Leaf, Obstacle


class Following(enum.IntEnum):
    """Which values a run on an example hands to the model as a ``TracedObject``."""

    NOTHING = 0
    #: Arguments that are ``None`` or can be changed, and what leaves return.
    PASSED_VALUES = 1
    #: Also the dtypes and the devices of tensors.
    ALL = 2


class Search:
    """The search of a tracer that has no ``auto_leaves``: it never finds a leaf."""

    is_on = False
    following = Following.NOTHING
    #: Whether the model has raised in this round while it had a ``TracedObject``.
    may_follow_less = False

    # What the tracer asks.

    def registry(self) -> Registry | None:
        """The boxes of the functions that have been chosen as leaves."""
        return None

    def is_chosen(self, module: nn.Module) -> bool:
        """Whether a module has been."""
        return False

    def only_saves_guards(self, box: Box[..., Any]) -> bool:
        """Whether it is a chosen function that could also be traced through."""
        return False

    def note_call(self, callee: Any, arguments: Iterable[Any], has_values: bool) -> None:
        """A node is about to call a module or a box."""

    def note_failure(self, callee: Any, error: Exception) -> None:
        """That call could not be made, or not be recorded."""

    # What runs ask.

    def leaf_for(self, capture: Any, scopes: Sequence[Scope], is_other_mode: bool) -> Leaf | None:
        """The call among ``scopes`` to keep whole, so that its guard or refusal is not needed.

        A mode other than the one that the model is in is not worth hiding many layers for.
        """
        return None

    def may_give_none(self, callee: Any, gives_none: bool = False) -> bool:
        """Whether there is a sign that a leaf or a box returns ``None`` for some inputs."""
        return False

    def may_vary_in_length(self, callee: Any, result: Sequence[Any]) -> bool:
        """Whether there is a sign that a tuple or a list of its has another length for some."""
        return False

    def after_run(
        self, capture: Any, obstacles: Sequence[Obstacle], changed: dict[Any, set[str]]
    ) -> None:
        """End this trace if another should follow. ``changed`` is what leaves have assigned."""

    def follow_less(self) -> None:
        """End this trace, since the model has told a ``TracedObject`` from its value."""
