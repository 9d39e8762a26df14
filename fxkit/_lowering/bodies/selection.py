"""Choose boxes by what a user names: ``dissolve(boxes=...)`` and ``backend(keep=...)``."""

from __future__ import annotations

from typing import Any

from torch import nn

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.registry import Registry
from fxkit._boxes.stand_ins import unmarked


def as_selectors(given: object) -> list[Any]:
    """One selector, several, or the targets of a registry, as a list."""
    if isinstance(given, list | tuple | set | frozenset | Registry):
        return [selector for item in given for selector in as_selectors(item)]
    return [given]


def selects(selector: Any, box: Definition) -> bool:
    """Whether the selector is the box, its operator's name, or what it was made of."""
    if isinstance(selector, str):
        return selector == box.name
    named = box_of(selector)
    if named is not None and named.name == box.name:
        return True
    # Equal modules share an operator, so one of them stands for its class.
    wanted = type(selector) if isinstance(selector, nn.Module) and named is None else selector
    return unmarked(getattr(box, "target", None)) is unmarked(wanted)
