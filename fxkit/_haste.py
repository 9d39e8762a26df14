"""Spare the building of a large graph two costs of CPython's own."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fxkit._compat.patching import Patches, SharedPatches

P = ParamSpec("P")
R = TypeVar("R")


def _stop_collecting(patches: Patches) -> None:
    if gc.isenabled():
        gc.disable()
        patches.callback(gc.enable)


#: New nodes are no garbage, but many of them set off full collections, which grow with the graph.
_without_collections = SharedPatches(_stop_collecting).held
#: CPython keeps frames in blocks of 16 KB, and maps a block anew each time that calls cross into
#: it. A frame with this many slots gets a block of 256 KB, and leaves half of it to those below.
_SLOTS = 2**14


def builds_graphs(function: Callable[P, R]) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _without_collections():
            return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(call)
