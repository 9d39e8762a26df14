"""What stands in the place of a patched module's ``forward``, and of the functions that it calls.

A call looks for a variant that was traced for its kind of arguments and for settings like the
module's, traces one if there is none, and else runs the code itself. Equal layers share variants.

Where all of a module's matches lie in functions that its ``forward`` calls, as the rotation does in
attention, only those are replaced. The ``forward`` then runs as Python, with whatever cache it
gets.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import dispatch
from fxkit._compat.backends import of_this_compilation, recompile_unless, restart_analysis
from fxkit._compat.bytecode import assigned_variables
from fxkit._compat.modules import own_attributes
from fxkit._compat.patching import ABSENT, Patches
from fxkit._compat.tracing import constant_under_dynamo
from fxkit._errors import TraceError, without_warnings
from fxkit._operators.built_ins import is_pytorchs
from fxkit._operators.metadata import autocasting, current_autocast
from fxkit._patch.attempts import Attempts
from fxkit._patch.variants import Mismatch, Variant, trace_variant
from fxkit._recognize.patterns import Pattern
from fxkit._recognize.recognize import Finder
from fxkit._state.functions import global_names, rebound, surroundings
from fxkit._state.reads import Reads
from fxkit._state.thread import this_thread, thread_state

#: How many variants one class or function gets. Other calls run its own code.
_MOST_VARIANTS = 64


class Variants:
    """All that one call of ``patch`` has traced, by class or function and by kind of call."""

    def __init__(self, patterns: list[Pattern], drop: Collection[str]) -> None:
        self._finder, self._drop = Finder(patterns), drop
        self.known: dict[Any, dict[Any, list[Variant]]] = {}

    def trace(self, target: Any, args: Any, kwargs: Any) -> Variant:
        """A new variant, for a call that may lie inside a checkpoint or a dry run."""
        autocast, has_grad = current_autocast(), torch.is_grad_enabled()
        with Patches() as patches, dispatch.outside_capture(), autocasting(autocast):
            for state in map(vars, target.modules() if isinstance(target, nn.Module) else ()):
                if isinstance(state.get("forward"), Patched | WithHelpers):
                    patches.set_item(state, "forward", ABSENT)
            try:
                with without_warnings(), torch.set_grad_enabled(has_grad):
                    return trace_variant(target, args, kwargs, self._finder, self._drop)
            except TraceError:  # No graph can stand for this code, so it runs as it is.
                return Variant(has_failed=True)


def _kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What is quick to see of a call. A variant requires the rest."""
    values = (*args, *kwargs.values())
    return (*kwargs, *[(v.dtype, v.ndim) if isinstance(v, Tensor) else v is None for v in values])


class Patched:
    """Calls a module's ``forward`` or a function through its variants."""

    def __init__(
        self, target: Any, own: Callable[..., Any], variants: Variants, module: nn.Module
    ) -> None:
        self.target, self.__wrapped__, self.variants, self.module = target, own, variants, module
        #: For each kind of call, the variants that have served it, each with this target's check.
        self.adopted: dict[Any, list[tuple[Variant, Reads | None]]] = {}
        self._key = type(target) if isinstance(target, nn.Module) else target
        _by_id[id(self)] = self
        self.id, self.is_undone = id(self), False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = _kind_of_call(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._compiled_call(kind, args, kwargs)
        if self.is_undone or this_thread.tracer is not None:
            return self._own(*args, **kwargs)
        attempts = Attempts()
        for variant in self._candidates(kind, args, kwargs):
            function = variant.function
            if function is None:
                break
            if this_thread.observer:
                observer = functools.partial(this_thread.observer, module=self.module)
                function = thread_state(observer=observer)(variant.observed())
            try:
                if attempts or variant.requires_late:
                    return attempts.make(function, self.target, *args, **kwargs)
                return function(self.target, *args, **kwargs)
            except Mismatch:
                self.adopted[kind].sort(key=lambda entry: entry[0] is variant)
        return attempts.make(self._own, *args, **kwargs) if attempts else self._own(*args, **kwargs)

    def _own(self, /, *args: Any, **kwargs: Any) -> Any:
        """The code itself. The module's class may have got another ``forward`` since the patch."""
        if self.target is self.module:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.target(*args, **kwargs)

    def _compiled_call(self, kind: Any, args: Any, kwargs: Any) -> Any:
        # After a graph break in the variant, Dynamo leaves this frame to Python.
        index = _index_under_dynamo(self.id, kind) if torch.compiler.is_dynamo_compiling() else -1
        if index >= 0:
            variant: Any = self.adopted[kind][index][0]
            try:
                return variant.function(self.target, *args, **kwargs)
            except Mismatch:
                if variant.requires_late:
                    _start_again_without(self.id, kind, index)
        return self._own(*args, **kwargs)

    def _candidates(self, kind: Any, args: Any, kwargs: Any) -> Iterator[Variant]:
        """The variants whose settings fit: this target's, then its equals', and then a new one."""
        adopted, roots = self.adopted.setdefault(kind, []), [self.target]
        for variant, reads in adopted.copy():
            if reads and not reads.changes(roots):
                yield variant
        by_kind = self.variants.known.setdefault(self._key, {})
        shared = by_kind.setdefault((kind, _settings_of(self.target)), [])
        for variant in shared.copy():
            reads = copy.copy(variant.reads)
            is_new = not any(variant is old for old, _ in adopted)
            if not reads or (is_new and not reads.changes(roots)):
                adopted[:0] = [(variant, reads)] * is_new
                yield variant
        may_trace = not dispatch.is_capturing() and not dispatch.in_functorch()
        if may_trace and sum(map(len, by_kind.values())) < _MOST_VARIANTS:
            shared.append(variant := self.variants.trace(self.target, args, kwargs))
            adopted.insert(0, (variant, copy.copy(variant.reads)))
            yield variant

    def _variants(self) -> list[Variant]:
        return [variant for found in self.adopted.values() for variant, _ in found]

    @property
    def has_matched(self) -> bool:
        return any(variant.function for variant in self._variants())

    @property
    def has_failed(self) -> bool:
        return any(variant.has_failed for variant in self._variants())

    def misses(self) -> list[tuple[str, str]]:
        return [miss for variant in self._variants() for miss in variant.misses()]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self.module, memo)
        return Patched(module, own_forward(module), self.variants, module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored model runs its own code, and needs no fxkit."""
        return functools.partial, (type(self.module).forward, self.module)


_by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@constant_under_dynamo
def _index_under_dynamo(key: int, kind: Any) -> int:
    """The variant that ``torch.compile`` traces, or -1. It compiles again if that goes stale."""
    patched, roots = _by_id[key], [_by_id[key].target]
    for index, (variant, reads) in enumerate(patched.adopted.get(kind, ())):
        is_untried = variant.function and variant.function not in of_this_compilation()
        if is_untried and reads and not reads.changes(roots):
            recompile_unless(
                functools.partial(_still_fits, key, reads),
                "the settings of a patched module",
            )
            return index
    return -1


@constant_under_dynamo
def _start_again_without(key: int, kind: Any, index: int) -> None:
    """A variant has given up after calling children, whose calls must leave Dynamo's graph."""
    of_this_compilation()[_by_id[key].adopted[kind][index][0].function] = "does not fit"
    restart_analysis()


def _still_fits(key: int, reads: Reads) -> bool:
    return key in _by_id and not reads.changes([_by_id[key].target])


def _settings_of(target: Any) -> Any:
    """What layers must have in common to be taken for equal, if nothing matches in one of them."""
    if not isinstance(target, nn.Module):
        return None
    switches = [v for v in own_attributes(target).values() if isinstance(v, bool | str | None)]
    shapes = [parameter.shape for parameter in target.parameters(recurse=False)]
    return *switches, *shapes, *map(type, target.children())


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(type(module).forward, module)


def helpers_of(module: nn.Module) -> dict[str, Any]:
    """The functions outside PyTorch that a module's ``forward`` calls by their global names."""
    inner = inspect.unwrap(type(module).forward)
    if (
        not isinstance(inner, types.FunctionType)
        or assigned_variables(inner.__code__) & inner.__globals__.keys()
    ):
        return {}
    held = set(map(id, vars(module).values()))  # As in `self.act is gelu`, which must stay true.
    named = ((k, v) for k, v in surroundings(inner) if isinstance(k, str) and id(v) not in held)
    kinds = types.FunctionType, nn.Module
    return {key: v for key, v in named if isinstance(v, kinds) and not is_pytorchs(v)}


class WithHelpers:
    """A module's own ``forward``, in which some global functions are patched ones."""

    def __init__(self, module: nn.Module, names: Collection[str], variants: Variants) -> None:
        self.module, self.variants, self.__wrapped__ = module, variants, own_forward(module)
        helpers = helpers_of(module)
        self.helpers = {
            name: Patched(helpers[name], helpers[name], variants, module) for name in names
        }
        self._original, self.is_undone, self.id = type(module).forward, False, id(self)
        _by_id[self.id] = self
        inner = inspect.unwrap(self._original)
        self._scope, self._names = inner.__globals__, global_names(inner.__code__)
        self._values = list(map(self._scope.get, self._names))
        self.function = _with_globals(self._original, self.helpers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiled = torch.compiler.is_dynamo_compiling()
        if _is_current_under_dynamo(self.id) if is_compiled else self.is_current():
            return self.function(self.module, *args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def is_current(self) -> bool:
        """The copy has globals of its own, so it is stale once a real one is assigned."""
        is_same_code = type(self.module).forward is self._original
        return (
            is_same_code
            and not self.is_undone
            and all(map(operator.is_, map(self._scope.get, self._names), self._values))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return WithHelpers(copy.deepcopy(self.module, memo), self.helpers, self.variants)

    __reduce__ = Patched.__reduce__


@constant_under_dynamo
def _is_current_under_dynamo(key: int) -> bool:
    answer: bool = _by_id[key].is_current()
    recompile_unless(lambda: key in _by_id and _by_id[key].is_current() == answer, "some globals")
    return answer


def _with_globals(function: Any, values: dict[Any, Any]) -> Any:
    """A copy of a function, or of its decorators and what they wrap, that sees other globals."""
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, types.FunctionType):
        return function
    if inner is None:
        copy = rebound(function, values)
        copy.__globals__.pop("__name__", None)  # Or Dynamo would read the globals of that module.
        return copy
    cells = [key for key, held in surroundings(function) if held is inner and type(key) is int]
    return rebound(function, dict.fromkeys(cells, _with_globals(inner, values)))
