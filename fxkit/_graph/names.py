"""Names for new attributes, nodes and values."""

from __future__ import annotations

import itertools
from collections.abc import Callable


def fresh_name(wanted: str, is_taken: Callable[[str], bool], *, numbered: bool = False) -> str:
    """The first free one of ``x``, ``x_1``, ``x_2``, ..., or if ``numbered`` of ``x0``, ``x1``, ...

    Example:
        >>> fresh_name("relu", {"relu", "relu_1"}.__contains__)
        'relu_2'
    """
    if numbered:
        names = (f"{wanted}{number}" for number in itertools.count())
    else:
        names = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
    return next(name for name in names if not is_taken(name))
