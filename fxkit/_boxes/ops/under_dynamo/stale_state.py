"""Report Python state that passes between a box and the code that Dynamo compiles around it.

Dynamo reads Python objects before its graph runs, and changes them after. A body runs in between,
so it can go wrong both ways::

    config.scale = 2    # Dynamo assigns this after the graph,
    y = box(x)          # so the body would read the old scale.
    return y + box.sum  # Dynamo has read this before the body assigns it.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.replicas import READ_AFTER_CALL, LiveModule
from fxkit._boxes.ops.flatten.signature import Form
from fxkit._boxes.ops.flatten.tree import subtrees
from fxkit._compat import dynamo
from fxkit._errors import is_user_file, user_line
from fxkit._objects.functions import global_names
from fxkit._objects.walk import walk

#: The code of the user's functions that a body has called, or ``None`` if that is not known.
CodeThatRan = Collection[types.CodeType] | None


def _reachable(box: Definition, form: Form, ran: CodeThatRan = None) -> Iterator[Any]:
    """All that the body can reach, or with ``ran``, all that it can reach from that code."""

    def is_entered(value: Any) -> bool:
        if ran is None or type(value) is not types.FunctionType:
            return True
        return value.__code__ in ran or not is_user_file(value.__code__.co_filename)

    found = walk(box.body, *form.shared_objects(), code=True, into=is_entered)
    return filter(is_entered, found)


def refuse_earlier_changes(
    frame: dynamo.Frame,
    box: Definition,
    form: Form,
    copied: Collection[int],
    find_code_that_runs: Callable[[], CodeThatRan],
) -> None:
    """Break the graph if the compiled code has changed Python state that the box can read.

    ``copied`` has the ids of the objects of which the body gets an up-to-date copy.
    """

    def stale_names(ran: CodeThatRan) -> Iterator[str]:
        for value in _reachable(box, form, ran):
            if isinstance(value, types.FunctionType):
                code, scope = value.__code__, value.__globals__
                yield from (n for n in global_names(code) if frame.assigns_global(scope, n))
                cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
                yield from (name for name, cell in cells if frame.is_modified(cell))
            elif id(value) not in copied and frame.is_modified(value):
                yield f"a {type(value).__name__}"

    # Much that is in reach is never called, such as the `forward` of a module that is only read.
    if frame.has_pending_changes() and any(stale_names(None)):
        for name in stale_names(find_code_that_runs()):
            frame.break_graph(
                f"Box {box.name} reads Python state, {name}, that the compiled code has just "
                "changed.",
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
