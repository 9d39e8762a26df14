"""Keep track of the ``no_grad``, autocast and checkpoint blocks that the model is in.

Each node gets a note of them, which keeps the graph flat while paths are merged. In the end
``assembly.contexts`` turns the notes into nodes.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch.utils.checkpoint

from fxkit._tracers.recording.node_meta import CHECKPOINT, Context

_CHECKPOINT_DEFAULTS = {
    "preserve_rng_state": True,
    "context_fn": torch.utils.checkpoint.noop_context_fn,
    "determinism_check": "default",
    "debug": False,
    "early_stop": True,
    "respect_saved_tensors_hooks": None,
}


class Contexts:
    """A stack of contexts, each with the object that entered it and will leave it."""

    def __init__(self) -> None:
        #: Outermost first, and without repetitions in a row.
        self.current: tuple[Context, ...] = ()
        self._entries: list[tuple[Context, object]] = []
        self._checkpoint_numbers = itertools.count()

    def enter(self, context: Context, owner: object) -> None:
        """``owner`` is ``None`` for a switch that is never left, as ``set_grad_enabled`` may be."""
        self._entries.append((context, owner))
        self._update()

    def leave(self, owner: object) -> None:
        """Leave the context of ``owner``. Switches of the same kind inside it end with it."""
        for index in reversed(range(len(self._entries))):
            (kind, *_), entered_by = self._entries[index]
            if entered_by is owner:
                inner = self._entries[index + 1 :]
                self._entries[index:] = [entry for entry in inner if entry[0][0] != kind]
                self._update()
                return

    def fixes(self, *kinds: str) -> bool:
        """Whether the model itself has set one of these modes, so the caller's does not count."""
        return any(context[0] in kinds for context in self.current)

    def new_checkpoint(self, options: dict[str, Any]) -> Context:
        """A context for one call of ``checkpoint``, with those options that are no defaults."""
        chosen = tuple(
            (name, value)
            for name, value in options.items()
            if name not in _CHECKPOINT_DEFAULTS or value != _CHECKPOINT_DEFAULTS[name]
        )
        return CHECKPOINT, next(self._checkpoint_numbers), chosen

    def _update(self) -> None:
        contexts = (context for context, _ in self._entries)
        self.current = tuple(context for context, _ in itertools.groupby(contexts))
