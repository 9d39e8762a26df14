"""Find the smallest call around a line that can be a leaf.

When ``Attention.forward`` calls ``softmax_or_zeros``, and that branches on a tensor, the calls in
progress are, innermost first::

    softmax_or_zeros      a function: it is the answer
    Attention.forward     no call of its own, since it stands for the module
    blocks.0.attention    the answer if the function turns out unfit
    blocks.0              the answer after that
    the model             never a leaf, so the guard would stay
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fxkit._boxes.stand_ins import mark_on
from fxkit._errors import is_user_file
from fxkit._objects.dry_run import DryRun
from fxkit._tracers.recording.call_stack import Scope
from fxkit._tracers.recording.errors import Leaf
from fxkit._tracers.recording.interception.functions import ModelFunctions
from fxkit._tracers.recording.names import Names

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: Python does more with the other special methods than to hand their result to the caller.
_PLAIN_SPECIAL_METHODS = ("__call__", "__getitem__", "__setitem__")


@dataclass
class Candidates:
    """The calls of one trace that could be leaves."""

    model: nn.Module
    #: The model's ``forward``, or the function that is traced.
    function: Callable[..., Any]
    names: Names
    dry_run: DryRun
    functions: ModelFunctions
    #: Tells the modules and functions that the user wants traced through.
    is_inlined: Callable[[Any], bool]

    @functools.cached_property
    def _forwards(self) -> set[Any]:
        forwards = {self.function, *(module.forward for module in self.names.modules)}
        return {inspect.unwrap(getattr(f, "__func__", f)) for f in forwards}

    def around(self, scopes: Sequence[Scope]) -> Iterator[Leaf]:
        """The possible leaves among some calls in progress, smallest first."""
        for scope in scopes:
            if isinstance(scope, nn.Module):
                if scope is self.model or any(map(self.is_inlined, scope.modules())):
                    return
                if scope in self.dry_run:  # Else the model makes it anew on each call.
                    name = self.names.modules.get(scope) or type(scope).__name__
                    yield Leaf(name, (scope,))
            elif functions := self._functions_with(scope):
                decorated = list(map(_as_decorated, functions))
                if any(map(self.is_inlined, (*functions, *decorated))):
                    return
                name = functions[0].__qualname__.rpartition("<locals>.")[2]
                yield Leaf(name, tuple(dict.fromkeys(decorated)))
                yield Leaf(name, tuple(functions))

    def _functions_with(self, code: CodeType) -> list[FunctionType]:
        """Those that can be boxes. There are several for closures from one factory."""
        name = code.co_name
        is_special = name.startswith("__") and name.endswith("__")
        if code.co_flags & _RESUMABLE or (is_special and name not in _PLAIN_SPECIAL_METHODS):
            return []
        if not is_user_file(code.co_filename):
            return []
        functions = self.functions.lasting_functions(code)
        if functions and str(functions[0].__module__).partition(".")[0] == "numpy":
            return []  # They would return arrays, which no graph can follow.
        plain = (_original(f) for f in functions if not hasattr(f, "__wrapped__"))
        return [function for function in dict.fromkeys(plain) if function not in self._forwards]


def _named(function: FunctionType) -> FunctionType | None:
    """The function that its qualified name leads to, if there is one."""
    first, *rest = function.__qualname__.split(".")
    named = function.__globals__.get(first)
    for part in rest:
        named = vars(named).get(part) if isinstance(named, type) else None
    named = named.fget if isinstance(named, property) else getattr(named, "__func__", named)
    return named if isinstance(named, FunctionType) else None


def _original(function: FunctionType) -> FunctionType:
    """The function itself. If it is a copy, as the body of a box is, the one that was copied."""
    named = _named(function)
    inner = inspect.unwrap(named) if named else None
    if not isinstance(inner, FunctionType):
        return function
    code = getattr(mark_on(inner), "body", inner).__code__  # A registry may have swapped its own.
    places = {(item.co_filename, item.co_firstlineno) for item in (code, function.__code__)}
    return inner if len(places) == 1 else function


def _as_decorated(function: FunctionType) -> FunctionType:
    """The function with its decorators, which is what callers see and what ``pickle`` can name."""
    named = _named(function)
    return named if named and inspect.unwrap(named) is function else function


def holds_only_stock_layers(module: nn.Module) -> bool:
    """Whether it is a small block, as opposed to one that is built from the model's own blocks."""
    _, *inside = module.modules()
    return all(type(part).__module__.startswith("torch.") for part in inside)
