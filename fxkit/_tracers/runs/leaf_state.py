"""Refuse Python state that traced code changes for a leaf or a box to read.

The graph would not make the change. Even one that is undone after the call, and so leaves the model
as it was, shows at the time of the call.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxkit._boxes.box import Box
from fxkit._boxes.ops.infer.surroundings import Surroundings
from fxkit._compat.modules import own_attributes
from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._graph.runtime.objects import LITERALS
from fxkit._objects.assignments import assigns_variables, methods_behind
from fxkit._objects.equality import identical
from fxkit._objects.places import Cell, Entries, Place, Variable
from fxkit._tracers.recording.current import refusal
from fxkit._tracers.recording.interception.functions import is_model_function
from fxkit._tracers.recording.node_meta import constant_key

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

_FIX = "Pass the value as an argument, or set it before you trace."
#: A larger container, such as a vocabulary, would take too long to look at for each call.
_LARGEST = 64
_ABSENT: Any = object()


class Loans:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: What leaves and boxes themselves have left in places, by the keys of those.
        self._left: dict[Any, Place] = {}
        self._additions: list[tuple[Place, Any, TraceError]] = []

    def check(self, kind: str, target: Any, args: Any) -> list[Place]:
        """Look at what a call can read, and return those places."""
        run = self._run
        callee = run.capture.module_at(target) if kind == "call_module" else _callee(target, args)
        # The graph's `train` changes what the model's does.
        if callee is None or (run.mode.train is not None and run.capture.flags.train_does_more()):
            return []
        inside = callee.modules() if isinstance(callee, nn.Module) else ()
        modules = [one for one in inside if not isinstance(one, torch.jit.ScriptModule)]
        functions = list(_functions_of([callee, *modules]))
        if not functions:
            return []
        held = [value for module in modules for value in own_attributes(module).values()]
        around = Surroundings([*functions, *held], arrays=False, largest=_LARGEST)
        for module in modules:
            self._check_members(module)
        for place in around.places:
            for key in self._changed(place):
                self._see_loan(place, key, around)
        return [*around.places, *(Entries(module._modules) for module in modules)]

    def _see_loan(self, place: Place, key: Any, around: Surroundings) -> None:
        """An addition that stays is a cache, which the callee can fill too."""
        is_named = key == "" or key in around.names()
        owners = (getattr(one, "__dict__", None) for one in around.objects())
        if not is_named and any(one is place.holder for one in owners):
            return  # Such as a field of a config that only the code around it reads.
        what = f"`{key}`" if key and isinstance(key, str) else "a variable"
        error = refusal(f"The model changes {what} for this call to read.", self._run.where(), _FIX)
        codes = (one.__code__ for one in around.objects() if isinstance(one, FunctionType))
        if isinstance(place, Variable | Cell) and any(map(assigns_variables, codes)):
            is_named = False  # The callee may set it too, as when a helper warns only once.
        if is_named and key in place.saved and self._before(place).get(key) is not None:
            raise self._run.remember(error)
        self._additions.append((place, key, error))

    def check_that_additions_stay(self) -> None:
        for place, key, error in self._additions:
            if key in _changed_keys(place.saved, place.read(), ignoring_additions=True):
                raise error

    def see_changes(self, places: list[Place]) -> None:
        """The call has been made. What it has changed, it changes in the graph too."""
        changed = {place.key: place.as_it_is_now() for place in places if place.has_changed()}
        self._left |= changed
        if changed:
            self._additions = [one for one in self._additions if one[0].key not in changed]

    def _check_members(self, module: nn.Module) -> None:
        """Assignments to attributes are replayed, but not those of children, nor deletions."""
        run = self._run
        names = self._changed(Entries(module._modules))
        if module in run.state.owners:
            stored = (name for owner, name in run.state.stores if owner is module)
            names += [name for name in stored if not hasattr(module, name)]
        if names:
            what = f"The model replaces or deletes `{type(module).__name__}.{names[0]}` in a leaf."
            raise run.refusal(what, "Trace through the leaf with inline=.")

    def _before(self, place: Place) -> Any:
        if place.key in self._left:
            return self._left[place.key].saved
        previous = self._run.previous
        return previous.loans._before(place) if previous else self._run.capture.snapshot.held(place)

    def _changed(self, place: Place) -> list[Any]:
        before = self._before(place)
        return [] if before is None else _changed_keys(before, place.saved)


def _changed_keys(before: Any, now: Any, *, ignoring_additions: bool = False) -> list[Any]:
    """A list or a set has the one key ``None``."""
    if not isinstance(now, dict):
        is_kept = ignoring_additions and set(map(id, before)) <= set(map(id, now))
        return [] if is_kept or identical(before, now) else [None]
    keys = before | now
    return [key for key in keys if _differ(before.get(key, _ABSENT), now.get(key, _ABSENT))]


def _differ(old: Any, new: Any) -> bool:
    are_plain = issubclass(type(old), LITERALS) and type(old) is type(new)
    return old is not new and not (are_plain and constant_key(old) == constant_key(new))


def _callee(target: Any, args: Any) -> Any:
    if target is runtime.apply_function or target is runtime.call_hook:
        return args[0]
    if isinstance(target, Box):
        return args[0] if target.is_module else getattr(target.body, "kind", target.body)
    return target if isinstance(target, FunctionType) and is_model_function(target) else None


def _functions_of(things: list[Any]) -> Iterator[Any]:
    for kind in dict.fromkeys(type(one) if isinstance(one, nn.Module) else one for one in things):
        if not isinstance(kind, type):
            yield kind
        elif not kind.__module__.startswith("torch."):
            yield from methods_behind(kind, "forward", "backward")
