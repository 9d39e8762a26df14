"""Find the Python functions that a piece of the model may call, before it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

from torch import nn

from fxkit._compat import bytecode
from fxkit._objects.places import Cell, Variable
from fxkit._objects.snapshot import Snapshot
from fxkit._tracers.recording.current import is_installed, is_model_file

_FORWARD = frozenset({"forward"})
_ENTRIES = frozenset({"__init__", "__post_init__", "__call__", "forward"})


def is_model_function(function: FunctionType) -> bool:
    return is_model_file(function.__code__.co_filename)


@bytecode.per_code
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code, and the functions inside it, name."""
    inner = [names_in(one) for one in code.co_consts if isinstance(one, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _functions_in(value.__func__)
    elif isinstance(value, functools.partial):
        yield from _functions_in(value.func)
    elif isinstance(value, property):
        yield from _functions_in(value.fget)


class Reach:
    """Follows names from function to function. It is a guess: a miss costs only a guard.

    The variables that those functions name are added to the snapshot on the way.
    """

    def __init__(self, snapshot: Snapshot, prepare: Callable[[FunctionType], None]) -> None:
        self._snapshot, self._prepare = snapshot, prepare
        self.functions: set[FunctionType] = set()
        self._methods: dict[tuple[type, frozenset[str]], frozenset[str]] = {}
        self._children: set[tuple[type, frozenset[str]]] = set()
        self._variables: set[tuple[int, str]] = set()

    def module(self, module: nn.Module, entries: frozenset[str] = _FORWARD) -> None:
        names = self._class(type(module), entries)
        for name in vars(module).keys() & names:
            self.callable(vars(module)[name])
        for name in module._modules.keys() & names:
            kind = type(module._modules[name])
            if (kind, names) not in self._children:
                self._children.add((kind, names))
                if kind is not NoneType and kind.__module__.partition(".")[0] != "torch":
                    self._class(kind, names - _FORWARD)

    def callable(self, value: Any, names: frozenset[str] = frozenset()) -> None:
        if isinstance(value, type):
            if not issubclass(value, nn.Module):
                self._class(value, names | _ENTRIES)
        elif isinstance(value, MethodType):
            self._class(type(value.__self__), frozenset({value.__name__}))
        elif callable(value) and not isinstance(value, FunctionType | nn.Module):
            self._class(type(value), frozenset({"__call__"}))
        for function in _functions_in(value):
            self._function(function)

    def _class(self, kind: type, entries: frozenset[str]) -> frozenset[str]:
        """Visit the methods that the entries lead to, and return all that those name."""
        if (kind, entries) in self._methods:
            return self._methods[kind, entries]
        self._methods[kind, entries] = entries
        bases = [base for base in kind.__mro__ if base is not object and base is not nn.Module]
        names, pending = set(entries), set(entries)
        while pending:
            wanted, pending = pending, set()
            for base in bases:
                for name in filter(vars(base).__contains__, wanted):
                    functions = list(_functions_in(vars(base)[name]))
                    for function in functions:
                        self._function(function)
                        pending |= self._names_through_decorators(function)
                    if not functions and self._is_own(base):
                        self._variable(base, name, f"{base.__name__}.{name}")
            pending -= names
            names |= pending
        self._methods[kind, entries] = frozenset(names)
        return self._methods[kind, entries]

    @staticmethod
    def _names_through_decorators(function: Any) -> frozenset[str]:
        names: frozenset[str] = frozenset()
        while isinstance(function, FunctionType):
            names |= names_in(function.__code__)
            function = vars(function).get("__wrapped__")
        return names

    def _is_own(self, kind: type) -> bool:
        methods = (one for one in vars(kind).values() if isinstance(one, FunctionType))
        return all(
            is_model_function(one) and not is_installed(one.__code__.co_filename) for one in methods
        )

    def _function(self, function: FunctionType) -> None:
        if function in self.functions:
            return
        self.functions.add(function)
        self.callable(vars(function).get("__wrapped__"))
        if not is_model_function(function):
            return
        names, namespace = names_in(function.__code__), function.__globals__
        # A library's globals are caches and registries, which must not be put back.
        is_own = not is_installed(function.__code__.co_filename)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            place = Cell(cell)
            if cell not in self._snapshot:
                self._snapshot.add_place(place, name)
            self._follow(place.saved.get(""), names)
        if is_own:
            self._snapshot.add(function.__defaults__, f"a default of {function.__name__}")
            for name in vars(function).keys() & names:
                self._variable(vars(function), name, f"{function.__name__}.{name}")
        for name in namespace.keys() & names:
            if is_own:
                self._variable(namespace, name, name)
            self._follow(namespace[name], names)
        self._prepare(function)

    def _follow(self, value: Any, names: frozenset[str]) -> None:
        if isinstance(value, ModuleType):
            filename = vars(value).get("__file__")
            if filename and is_model_file(filename):
                for name in vars(value).keys() & names:
                    if not is_installed(filename):
                        self._variable(vars(value), name, name)
                    self.callable(vars(value)[name], names)
        elif isinstance(value, type) or callable(value):
            self.callable(value, names)

    def _variable(self, namespace: Any, name: str, label: str) -> None:
        place = Variable(namespace, name)
        is_data = not callable(place.saved[name]) and not name.startswith("__")
        if is_data and (id(namespace), name) not in self._variables:
            self._variables.add((id(namespace), name))
            self._snapshot.add_place(place, label)
