"""Report Python state that passes between a box and the code that Dynamo compiles around it.

Dynamo reads Python objects before its graph runs, and changes them after. A body runs in between,
so it can go wrong both ways::

    config.scale = 2    # Dynamo assigns this after the graph,
    y = box(x)          # so the body would read the old scale.
    return y + box.sum  # Dynamo has read this before the body assigns it.

Importing this imports Dynamo.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.signature import Form
from fxkit._boxes.ops.flatten.state import READ_AFTER_CALL, LiveModule
from fxkit._boxes.ops.flatten.tree import subtrees
from fxkit._compat import dynamo
from fxkit._errors import user_line
from fxkit._objects.functions import global_names
from fxkit._objects.walk import walk


def _reachable(box: Definition, form: Form) -> Iterator[Any]:
    return walk(box.body, *form.shared_objects(), code=True)


def refuse_earlier_changes(
    frame: dynamo.Frame, box: Definition, form: Form, copied: Collection[int]
) -> None:
    """Break the graph if the compiled code has changed Python state that the box can read.

    ``copied`` has the ids of the objects of which the body gets an up-to-date copy.
    """
    if not frame.has_pending_changes():
        return
    for value in _reachable(box, form):
        is_stale = id(value) not in copied and frame.is_modified(value)
        if isinstance(value, types.FunctionType):
            names = global_names(value.__code__)
            is_stale = any(frame.assigns_global(value.__globals__, name) for name in names)
            is_stale |= any(map(frame.is_modified, value.__closure__ or ()))
        if is_stale:
            frame.break_graph(
                f"Box {box.name} reads Python state, a {type(value).__name__}, that the compiled "
                "code has just changed.",
                "Pass the value to the box as an argument.",
            )


def watch_later_uses(frame: dynamo.Frame, box: Definition, form: Form) -> None:
    """Warn if the compiled code after a box with effects would miss them, or write over them."""
    modules = [tree.original.value for tree in subtrees(form) if isinstance(tree, LiveModule)]
    containers = [value for value in _reachable(box, form) if type(value) in (list, set)]
    untouched = [container for container in containers if not frame.is_modified(container)]
    read_before, line = frame.sources_read(), user_line()

    def check() -> None:
        # Which attributes the body assigns shows only when it runs, so `LiveModule` warns of those.
        read_after = frame.sources_read() - read_before if modules else ()
        for owner, name in frame.attributes_behind(read_after):
            if any(owner is module for module in modules):
                READ_AFTER_CALL.setdefault(owner, set()).add(name)
        if any(map(frame.is_modified, untouched)):
            warnings.warn(
                f"Box {box.name} has effects, and the compiled code after it changes a list or "
                "set that it can reach, which would undo its own changes there. Make both changes "
                f"in boxes.\n{line}".rstrip(),
                stacklevel=1,
            )

    frame.at_the_end(check)
