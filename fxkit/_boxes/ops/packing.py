"""Fit any number of operands into a schema. The dispatcher takes at most 64 arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

#: One place is kept for the keyword that tells overloads apart.
_MOST = 63
_UNPACKED = 32


class Packing:
    """In a schema that would be too long, the later arguments go into one list for each type."""

    def __init__(self, arguments: Sequence[str]) -> None:
        #: The positions that each list holds, by its type.
        self.lists: dict[str, list[int]] = {}
        self._count = len(arguments)
        self._kept = self._count if self._count <= _MOST else _UNPACKED
        for position in range(self._kept, self._count):
            kind = re.sub(r"\(a\d+!\)", "(more!)", arguments[position].split()[0])
            self.lists.setdefault(kind, []).append(position)
        lists = [f"{kind}[] _more_{index}" for index, kind in enumerate(self.lists)]
        self.arguments = [*arguments[: self._kept], *lists]

    def pack(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The operator's arguments for these operands."""
        lists = ([operands[position] for position in group] for group in self.lists.values())
        return (*operands[: self._kept], *lists)

    def unpack(self, args: Sequence[Any]) -> list[Any]:
        """The operands among the operator's arguments."""
        operands = [*args[: self._kept], *[None] * (self._count - self._kept)]
        for group, values in zip(self.lists.values(), args[self._kept :], strict=False):
            for position, value in zip(group, values, strict=True):
                operands[position] = value
        return operands
