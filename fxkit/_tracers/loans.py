"""Refuse Python state that traced code changes for a leaf or a box to read.

The graph would not make the change. Even one that is undone after the call, and so leaves the model
as it was, shows at the time of the call.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from fxkit import _runtime
from fxkit._box import Box
from fxkit._ops.surroundings import Surroundings
from fxkit._places import Entries, Place
from fxkit._runtime.objects import LITERALS
from fxkit._sameness import identical
from fxkit._torch.modules import own_attributes
from fxkit._tracers.notes import constant_key
from fxkit._tracers.reach import is_model_function, methods_behind, names_in

if TYPE_CHECKING:
    from fxkit._tracers.run import Run

_FIX = "Pass the value as an argument, or set it before you trace."
_ABSENT: Any = object()


class Loans:
    def __init__(self, run: Run) -> None:
        self._run = run
        #: What leaves and boxes themselves have left in places, by the keys of those.
        self._left: dict[Any, Any] = {}

    def check(self, kind: str, target: Any, args: Any) -> list[Place]:
        """Look at what a call can read, and return those places."""
        run = self._run
        callee = run.capture.module_at(target) if kind == "call_module" else _callee(target, args)
        # The graph's `train` changes what the model's does.
        if callee is None or (run.mode.train is not None and run.capture.flags.train_does_more()):
            return []
        modules = list(callee.modules()) if isinstance(callee, nn.Module) else []
        functions = list(_functions_of(modules or [callee]))
        if not functions:
            return []
        held = [value for module in modules for value in own_attributes(module).values()]
        around = Surroundings([*functions, *held], arrays=False)
        for module in modules:
            self._check_members(module)
        for place in around.places:
            if (changed := self._changed(place)) and _is_read(place, changed, around):
                what = f"`{changed[0]}`" if isinstance(changed[0], str) else "a container"
                raise run.refusal(f"The model changes {what} for this call to read.", _FIX)
        return [*around.places, *(Entries(module._modules) for module in modules)]

    def see_changes(self, places: list[Place]) -> None:
        """The call has been made. What it has changed, it changes in the graph too."""
        self._left.update({place.key: place.read() for place in places if place.has_changed()})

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
            return self._left[place.key]
        previous = self._run.previous
        return previous.loans._before(place) if previous else self._run.capture.snapshot.held(place)

    def _changed(self, place: Place) -> list[Any]:
        before, now = self._before(place), place.saved
        if before is None:
            return []
        if not isinstance(now, dict):
            return [] if identical(before, now) else [None]
        keys = before | now
        return [key for key in keys if _differ(before.get(key, _ABSENT), now.get(key, _ABSENT))]


def _differ(old: Any, new: Any) -> bool:
    are_plain = issubclass(type(old), LITERALS) and type(old) is type(new)
    return old is not new and not (are_plain and constant_key(old) == constant_key(new))


def _callee(target: Any, args: Any) -> Any:
    if target is _runtime.apply_function or target is _runtime.call_hook:
        return args[0]
    if isinstance(target, Box):
        return args[0] if target.is_module else getattr(target.body, "kind", target.body)
    return target if isinstance(target, FunctionType) and is_model_function(target) else None


def _functions_of(things: list[Any]) -> Iterator[Any]:
    for kind in dict.fromkeys(type(one) if isinstance(one, nn.Module) else one for one in things):
        if not isinstance(kind, type):
            yield kind
        elif not kind.__module__.startswith("torch."):
            yield from methods_behind(kind, {"forward", "backward"})


def _is_read(place: Place, keys: list[Any], around: Surroundings) -> bool:
    """Of an object's attributes, as of a model's config, only those count that the code names."""
    objects = around.objects()
    if not any(getattr(one, "__dict__", None) is place.holder for one in objects):
        return True
    codes = [one.__code__ for one in objects if isinstance(one, FunctionType)]
    return any(key in names_in(code) or key in code.co_consts for code in codes for key in keys)
