"""Report Python state that passes between a box and the code that Dynamo compiles around it.

Dynamo reads Python objects before its graph runs, and changes them after. Importing this imports
Dynamo.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.state import LiveModule
from fxkit._boxes.ops.flatten.tree import walk
from fxkit._boxes.ops.infer.surroundings import Surroundings, held_by
from fxkit._compat import dynamo
from fxkit._compat.modules import own_attributes
from fxkit._errors import user_line
from fxkit._objects.assignments import assigned_attributes, methods_behind
from fxkit._objects.functions import global_names

_STALE = (
    "may assign to `{}`, and the compiled code after it would read the old value. "
    "Return the value from the box."
)
_OVERWRITTEN = (
    "has effects, and the compiled code after it changes a list or set that it uses, which would "
    "undo its own changes there. Make both changes in boxes."
)


def refuse_earlier_changes(
    frame: dynamo.Frame, box: Definition, form: Any, copied: set[int]
) -> None:
    """They would come too late for the body."""
    for thing in Surroundings([box.body, *held_by(form)], arrays=False).objects():
        stale = id(thing) not in copied and frame.is_modified(thing)
        if isinstance(thing, types.FunctionType):
            names = global_names(thing.__code__)
            stale = any(frame.assigns_global(thing.__globals__, name) for name in names)
            stale |= any(map(frame.is_modified, thing.__closure__ or ()))
        if stale:
            frame.break_graph(
                f"Box {box.name} reads Python state that the compiled code has just changed.",
                "Pass the value to the box as an argument.",
            )


def warn_of_later_uses(frame: dynamo.Frame, box: Definition, form: Any) -> None:
    """The code after a box with effects would not see them, or would write over them.

    What the body changes is a guess from its code, so this is no error.
    """
    modules = [one.original.value for one in walk(form) if isinstance(one, LiveModule)]
    methods = [(module, methods_behind(type(module), "forward")) for module in modules]
    assigned = {(id(one), name) for one, functions in methods for name in _rebound(one, functions)}
    names = {name for _, name in assigned}
    held = [own_attributes(module) for module in modules]
    around = Surroundings(
        [box.body, *held_by(form), *(some for _, some in methods), *held], arrays=False
    )
    containers = [
        value
        for value in around.named_values()
        if type(value) in (list, set) and not frame.is_modified(value)
    ]
    read_before = frame.attributes_read(names)

    line = user_line()

    def check() -> None:
        stale = assigned & (frame.attributes_read(names) - read_before)
        problems = [_STALE.format(name) for _, name in stale]
        problems += [_OVERWRITTEN] if any(map(frame.is_modified, containers)) else []
        for problem in problems:
            warnings.warn(f"Box {box.name} {problem}\n{line}".rstrip(), stacklevel=1)

    frame.at_the_end(check)


def _rebound(module: nn.Module, methods: list[types.FunctionType]) -> Iterator[str]:
    """The attributes that get another object, which a tensor does not from ``+=``."""
    for code in (one.__code__ for one in methods):
        plainly = assigned_attributes(code, augmented=False)
        for name in assigned_attributes(code) - {"training"}:
            if name in plainly or not isinstance(getattr(module, name, None), Tensor):
                yield name
