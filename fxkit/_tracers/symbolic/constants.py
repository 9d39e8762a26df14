"""Keep a constant fresh for every call, where the model made it anew and may write to it."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxkit._tracers.recording.node_meta import (
    CONTEXTS,
    leaves_of,
    name_of,
    updates_statistics,
    words,
    writes_in_place,
)

if TYPE_CHECKING:
    from fxkit._tracers.runs.capture import Capture

#: Calls whose results never share memory with their arguments.
_FRESH = words(
    "add sub mul div truediv floordiv pow neg matmul mm bmm cat stack where linear einsum sum mean "
    "clone masked_fill eq ne lt le gt ge and_ or_ invert embedding softmax guard size"
)


def copy_scratch_tensors(capture: Capture, constants: Iterable[fx.Node]) -> set[fx.Node]:
    """Clone those that may be written to or returned, and return those that may be written to."""
    written = set()
    for node in constants:
        is_written, escapes = _fate(capture, node)
        if is_written:
            written.add(node)
        if is_written or escapes:
            users = set(node.users)
            with capture.inserting_before(node.next, node.meta.get(CONTEXTS, ())) as add:
                copy = add(torch.clone, node)
            node.replace_all_uses_with(copy, users.__contains__)
    return written


def _fate(capture: Capture, constant: fx.Node) -> tuple[bool, bool]:
    aliases, pending, escapes = {constant}, [constant], False
    while pending:
        node = pending.pop()
        for user in node.users:
            target: Any = user.target
            name = name_of(target)
            is_first = node in leaves_of(user.args[:1]) or user.kwargs.get("out") is node
            if user.op == "call_module":
                module = capture.module_at(target)
                is_stock = type(module).__module__.startswith("torch.nn")
                escapes |= not is_stock or bool(getattr(module, "inplace", False))
            elif writes_in_place(target, user.kwargs):
                if is_first:
                    return True, escapes
                continue
            elif updates_statistics(name) and not is_first:
                return True, escapes
            elif name in _FRESH or (target is operator.getitem and not is_first):
                continue
            elif user.op != "call_method":
                package = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
                escapes |= user.op == "output" or package not in ("torch", "_operator", "builtins")
            if is_first and user not in aliases:
                aliases.add(user)
                pending.append(user)
    return False, escapes
