"""Refuse Python state that passes between a box and the code that Dynamo compiles around it.

Dynamo reads Python objects before its graph runs, and changes them after. A body runs in between,
so it can go wrong both ways::

    config.scale = 2    # Dynamo assigns this after the graph,
    y = box(x)          # so the body would read the old scale.
    return y + box.sum  # Dynamo has read this before the body assigns it.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Iterator
from typing import Any

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.infer.metadata import OutputMetadata
from fxkit._compat import dynamo
from fxkit._compat.cpython.assignments import assigned_attributes, assigned_variables
from fxkit._errors import LoweringError, is_user_file, user_line
from fxkit._objects.functions import global_names, mentioned_names
from fxkit._objects.reads import CodeThatRan
from fxkit._objects.walk import walk

_MUTATORS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "remove", "update"})


def _reachable(signature: Signature, ran: CodeThatRan | None = None) -> Iterator[Any]:
    """All that the body can reach, or with ``ran``, all that it can reach from that code."""

    def is_entered(value: Any) -> bool:
        if ran is None or type(value) is not types.FunctionType:
            return True
        return value.__code__ in ran or not is_user_file(value.__code__.co_filename)

    found = walk(*signature.roots, code=True, into=is_entered)
    return filter(is_entered, found)


def refuse_earlier_changes(
    frame: dynamo.Frame,
    signature: Signature,
    copied: Collection[int],
    metadata: OutputMetadata | None,
) -> None:
    """Break the graph if the compiled code has changed Python state that the box can read.

    ``copied`` has the ids of the objects of which the body gets an up-to-date copy.
    """

    def stale_names(ran: CodeThatRan | None) -> Iterator[str]:
        for value in _reachable(signature, ran):
            if isinstance(value, types.FunctionType):
                code, scope = value.__code__, value.__globals__
                yield from (n for n in global_names(code) if frame.assigns_global(scope, n))
                cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
                yield from (name for name, cell in cells if frame.is_modified(cell))
            elif id(value) not in copied and frame.is_modified(value):
                yield f"a {type(value).__name__}"

    # Much that is in reach is never called, such as the `forward` of a module that is only read.
    box = signature.box
    takes_one_path = metadata is not None and metadata.origin == "derived" and not box.kernels
    ran = metadata.reads.ran if metadata and metadata.reads and takes_one_path else None
    if frame.has_pending_changes():
        for name in stale_names(ran):
            frame.break_graph(
                f"Box {box.name} reads Python state, {name}, that the compiled code has just "
                "changed.",
                "Pass the value to the box as an argument.",
            )


def refuse_later_uses(frame: dynamo.Frame, signature: Signature, metadata: OutputMetadata) -> None:
    """Raise if the compiled code reads or changes Python state that a box with effects changes.

    With ``effects=True`` the body has not run, so it is taken to change each attribute and global
    that its code assigns, and each list and set if it names a method that changes one.
    """
    box, line = signature.box, user_line()
    reachable = {id(value): value for value in _reachable(signature)} if box.effects else {}
    called = (
        f for f in reachable.values() if type(f) is types.FunctionType and f.__name__ != "__init__"
    )
    functions = [function for function in called if is_user_file(function.__code__.co_filename)]
    codes = [function.__code__ for function in functions]
    assigned = set[str]().union(*map(assigned_attributes, codes), *map(assigned_variables, codes))
    holders = {*reachable, *(id(function.__globals__) for function in functions)}
    holders.update(id(getattr(value, "__dict__", value)) for value in reachable.values())
    changes_containers = any(_MUTATORS & mentioned_names(f.__code__) for f in functions)

    def is_changed(holder: Any, key: Any) -> bool:
        if key is None and changes_containers and type(holder) in (list, set):
            return id(holder) in holders
        if isinstance(holder, type | types.MappingProxyType):  # An instance may get its own.
            return key is not None and key in {*assigned, *(name for _, name in metadata.changes)}
        places = id(holder), id(getattr(holder, "__dict__", holder))
        is_seen = any((place, key) in metadata.changes for place in places)
        return is_seen or (key in assigned and id(holder) in holders)

    def check(read: Iterator[tuple[Any, Any]]) -> None:
        for holder, key in read:
            if is_changed(holder, key):
                name = f"a {type(holder).__name__}" if key is None else f"`{key}`"
                raise dynamo.passed_through(
                    LoweringError(
                        f"Box {box.name} changes {name}, which the compiled code around it uses "
                        "too, and would not see the change. Return the value from the box, or use "
                        f"it in boxes only.\n{line}".rstrip()
                    )
                )

    frame.at_the_end(check)
