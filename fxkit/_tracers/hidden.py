"""Find traced values in objects that a graph cannot take apart, and would keep as constants."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxkit._graph.runtime.objects import LITERALS

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

#: How many references away from the object they are looked for.
_DEPTH = 6


def hides_traced(run: Run, value: Any) -> bool:
    level, seen = [value], dict[int, Any]()
    for _ in range(_DEPTH):
        if any(map(run.is_traced, level)):
            return True
        new = {id(one): one for one in level if id(one) not in seen}
        seen |= new
        level = [part for one in new.values() for part in _references(run, one)]
    return False


def _references(run: Run, value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, (*LITERALS, Tensor, ModuleType)) or run.capture.snapshot.has_seen(value):
        return ()
    if issubclass(kind, type):
        return vars(value).values() if "<locals>" in value.__qualname__ else ()
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if kind is weakref.ref:
        return [value()]
    if kind.__name__ == "ndarray" and value.dtype == object:
        return list(value.flat)
    return () if str(kind.__module__).partition(".")[0] == "fxkit" else gc.get_referents(value)


def refuse_hidden(run: Run, value: Any) -> None:
    if hides_traced(run, value):
        raise run.refusal(
            f"A graph cannot make this {type(value).__name__} anew, and it holds traced values.",
            "Pass those values themselves, or in a list, a tuple, a dict or a dataclass.",
        )
