"""Intercept calls of code that cannot be edited, for as long as some registry wants that.

What is patched depends on the target:

=====================  =======================================================================
a module               its ``forward``, on the instance or on the class
``autograd.Function``  its ``apply``, and the globals that hold that
a function             its ``__code__``, with code that does nothing but call the ``Site``
a built-in             nothing; a mode diverts its calls, as ``ops/built_ins.py`` explains
=====================  =======================================================================

Replacing a function's name would miss ``from library import f``, partials, bound methods and
tables of functions. All of those share the function object, and so its code.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxkit._boxes.box import Box
from fxkit._boxes.stand_ins import (
    MARK,
    OWN_FORWARD,
    instance_attributes,
    is_function_class,
    mark_on,
    stand_in,
)
from fxkit._boxes.targets import Apply
from fxkit._compat.patching import Patches
from fxkit._compat.watching import is_decomposition
from fxkit._operators import built_ins
from fxkit._state.functions import itself, nested_code, rebound
from fxkit._state.thread import this_thread
from fxkit._stored import stored

#: The sites that are patched now, by the ``id`` of their targets. Swapped code looks itself up.
SITES: dict[int, Site] = {}
_lock = threading.RLock()


class Site:
    """Stands where a target was, and calls its box if it has one in this thread."""

    def __init__(self, target: Any) -> None:
        self.target = target
        is_function = isinstance(target, types.FunctionType | types.BuiltinFunctionType)
        #: The target is one of PyTorch's own functions, which PyTorch also calls for itself.
        self.is_pytorchs = is_function and built_ins.is_pytorchs(target)
        #: The boxes of the enabled registries. The last counts.
        self.enabled: list[Box[..., Any]] = []
        self.holders = 0
        self.patches = Patches()
        #: The ``apply`` that a class had of its own, if any.
        self.replaced: Any = None
        #: What runs when there is no box. Like a box's body, it takes a module first.
        self.body: Any = None
        #: The body again, under the name by which ``walk`` sees through a wrapper.
        self.__wrapped__: Any = None

    def box(self) -> Box[..., Any] | None:
        """That of this thread's tracer, else of an enabled registry, else one from ``wrap``."""
        registry = this_thread.registry
        if registry is not None and self.target in registry:
            return registry[self.target]
        below = self.body if isinstance(self.body, Box) else mark_on(self.body)
        return self.enabled[-1] if self.enabled else below if isinstance(below, Box) else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return (self.enabled[-1] if self.enabled else self.body)(*args, **kwargs)
        box = self.box()
        if box is None or (self.is_pytorchs and _is_pytorchs_own_call(box)):
            return self.body(*args, **kwargs)
        if isinstance(self.target, types.FunctionType):
            args, kwargs = _as_written(self.target, args, kwargs)
        return box(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module that is made meanwhile does not stay intercepted."""
        return itself, (self.body if isinstance(self.body, Box) else _call_class_forward,)

    def install(self) -> None:
        """Patch the target. Closing ``patches`` undoes that."""
        target, patches = self.target, self.patches
        if isinstance(target, nn.Module):
            mark = mark_on(vars(target).get("forward"))
            self.body = mark or _call_class_forward
            for name, value in instance_attributes(target, self).items():
                patches.set_item(vars(target), name, value)
        elif is_function_class(target):
            self.body, self.replaced = Apply(target), vars(target).get("apply")
            apply = stand_in(target.forward, self)
            for scope, name in _aliases_of_apply(target):
                patches.set_item(scope, name, apply)
            # A subclass would inherit the stand-in and run this class's forward.
            patches.set(target, "apply", _OwnApply(apply, target))
        elif isinstance(target, type):
            self.body = target.forward  # type: ignore[attr-defined]
            patches.set(target, "forward", stand_in(self.body, self))
        elif built_ins.is_built_in(target):
            self.body = target
        else:
            # Every alias, partial and bound method of a function shares its code.
            self.body = rebound(target, {})
            patches.set(target, "__code__", _trampoline(target.__code__, id(target)))
            patches.set_item(vars(target), MARK, (target.__code__, self))
        self.__wrapped__ = self.body
        if self.is_pytorchs:
            patches.callback(built_ins.set_site, target, None)
            built_ins.set_site(target, self)


class _OwnApply(staticmethod):  # type: ignore[type-arg]
    """An ``apply`` that subclasses do not inherit."""

    def __init__(self, apply: Any, kind: type) -> None:
        super().__init__(apply)
        self._kind = kind

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.__func__ if owner is self._kind else Apply(owner)


@stored("_call_class_forward")
def _call_class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if own := vars(module).get(OWN_FORWARD):
        return own(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _aliases_of_apply(kind: type) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that hold ``kind.apply``, as after ``reverse = Reverse.apply``."""
    scope = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    methods = types.MethodType, types.BuiltinMethodType
    for alias in [v for v in scope.values() if isinstance(v, methods) and v.__self__ is kind]:
        for holder in gc.get_referrers(alias) if alias.__name__ == "apply" else ():
            if isinstance(holder, dict) and "__name__" in holder and "__builtins__" in holder:
                yield from [(holder, name) for name, value in holder.items() if value is alias]


def _trampoline(code: types.CodeType, key: int) -> types.CodeType:
    """Code that passes its arguments on to a site.

    It has the same free variables, or it could not be assigned to ``__code__``, and the same
    parameters, which Dynamo has cached. It runs with the target's globals, so it imports the table.
    """
    names = list(code.co_varnames)
    positional = [names.pop(0) for _ in range(code.co_argcount)]
    keyword_only = [names.pop(0) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{names.pop(0)}"] if code.co_flags & inspect.CO_VARARGS else []
    keywords = [f"**{names.pop(0)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []

    separator = ["*"] if keyword_only and not rest else []
    parameters = [*positional, *rest, *separator, *keyword_only, *keywords]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *rest, *(f"{name}={name}" for name in keyword_only), *keywords]
    free = ", ".join(code.co_freevars)
    source = (
        f"def outer({free}):\n"
        f"    def inner({', '.join(parameters)}):\n"
        f"        {f'nonlocal {free}' if free else 'pass'}\n"
        "        from fxkit._boxes.sites import SITES as __fxkit_sites\n"
        f"        return __fxkit_sites[{key}]({', '.join(arguments)})\n"
    )
    (outer,) = nested_code(compile(source, __file__, "exec"))
    (inner,) = nested_code(outer)
    return inner.replace(co_name=code.co_name)


def _is_pytorchs_own_call(box: Box[..., Any]) -> bool:
    """Whether a site is called by its own body, or by a decomposition of some operator."""
    caller = sys._getframe(3)  # Above this one are the site's frame and the trampoline's.
    return built_ins.is_inside(box) or is_decomposition(caller)


def _as_written(
    function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Leave out the defaults that the trampoline has filled in."""
    defaults, named = list(function.__defaults__ or ()), function.__kwdefaults__ or {}
    if len(args) == function.__code__.co_argcount:
        while defaults and args[-1] is defaults.pop():
            args = args[:-1]
    return args, {key: value for key, value in kwargs.items() if named.get(key, args) is not value}


@contextlib.contextmanager
def intercepted(target: Any, box: Box[..., Any] | None) -> Iterator[None]:
    """Intercept a target. With a box, that is the target's box for every thread."""
    with _lock:
        site = SITES.get(id(target))
        if site is None:
            site = SITES[id(target)] = Site(target)
            try:
                site.install()
            except BaseException:
                site.patches.close()
                del SITES[id(target)]
                raise
        site.holders += 1
        if box is not None:
            site.enabled.append(box)
    try:
        is_built_in = built_ins.is_built_in(target)
        with built_ins.diverting_in_this_thread() if is_built_in else contextlib.nullcontext():
            yield
    finally:
        with _lock:
            if box is not None:
                site.enabled.remove(box)
            site.holders -= 1
            if not site.holders:
                site.patches.close()
                del SITES[id(target)]
