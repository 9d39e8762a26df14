"""Take arguments apart, with the tensors that modules, closures and objects hold.

A body never runs on the user's module. It runs on a replica built around the operands, so equal
modules share an operator, threads share nothing, and a write to Python state shows.
"""

from __future__ import annotations

import collections
import functools
import operator
import types
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._boxes.ops.flatten.holding import holds_tensors, is_worth_lifting
from fxkit._boxes.ops.flatten.local_classes import picklable_class
from fxkit._boxes.ops.flatten.tree import (
    ATOMS,
    NUMBER_KINDS,
    Constant,
    Flattener,
    Path,
    Traced,
    Tree,
    UnflattenContext,
    Unsupported,
    is_immutable,
    same_constant,
)
from fxkit._compat import modules as private
from fxkit._objects.equality import identical
from fxkit._objects.functions import rebound, surroundings
from fxkit._stored import stored

#: A container with more entries than this and no tensor is shared instead of copied.
_LARGE = 256
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Entries = tuple[tuple[str, Tree], ...]
#: For each module of a box with effects, the attributes that compiled code reads after its call.
READ_AFTER_CALL = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


@stored("Body")
class Body(Tree):
    """The box's own callable, which the box knows how to pickle and compare."""

    def build(self, context: UnflattenContext) -> Any:
        return context.body

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Body()"


@stored("Rebound")
@dataclass(unsafe_hash=True)
class Rebound(Tree):
    """A function with other values in some of its cells and globals."""

    function: Tree
    values: tuple[tuple[int | str, Tree], ...]

    def build(self, context: UnflattenContext) -> Any:
        values = {key: value.build(context) for key, value in self.values}
        original = self.function.build(context)
        copy = rebound(original, values)
        before = dict(surroundings(copy))
        context.checks.append(functools.partial(_pass_on_writes, original, copy, values, before))
        return copy


def _pass_on_writes(original: Any, copy: Any, lifted: Any, before: dict[Any, Any]) -> str | None:
    """The copy may have globals of its own. What it assigns there belongs in the real ones."""
    for key, value in surroundings(copy):
        if value is not before.get(key, ...):
            if key in lifted:
                return key if isinstance(key, str) else str(copy.__code__.co_freevars[key])
            if isinstance(key, str):
                original.__globals__[key] = value
    return None


@stored("Made")
@dataclass(unsafe_hash=True)
class Made(Tree):
    """A bound method, a partial or a set."""

    make: Any
    args: tuple[Tree, ...]
    kwargs: Entries = ()

    def build(self, context: UnflattenContext) -> Any:
        kwargs = {name: value.build(context) for name, value in self.kwargs}
        made = self.make(*[arg.build(context) for arg in self.args], **kwargs)
        if self.make is set:
            context.watch("a set", lambda: made)
        return made


@stored("bound_method")
def bound_method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


@stored("SameModule")
@dataclass(unsafe_hash=True)
class SameModule(Tree):
    """A module that was met before."""

    index: int

    def build(self, context: UnflattenContext) -> Any:
        return context.modules[self.index]


@stored("Replica")
@dataclass(unsafe_hash=True)
class Replica(Tree):
    kind: Any
    parameters: Entries
    buffers: Entries
    children: Entries
    settings: Entries
    #: Attributes that PyTorch computes before each call, as ``weight_norm`` does.
    derived: tuple[str, ...]
    where: str = field(compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kind": picklable_class(self.kind)}

    def build(self, context: UnflattenContext) -> Any:
        module = object.__new__(self.kind)
        context.modules.append(module)
        state = vars(module)
        state.update(private.NO_HOOKS)
        state[private.PARAMETERS] = {name: tree.build(context) for name, tree in self.parameters}
        state[private.BUFFERS] = buffers = {
            name: tree.build(context) for name, tree in self.buffers
        }
        state[private.CHILDREN] = {name: tree.build(context) for name, tree in self.children}
        for name in private.CALL_HOOKS:
            state[name] = collections.OrderedDict()
        for name, tree in self.settings:
            state[name] = tree.build(context)
        if self.derived:
            private.list_recurrent_weights(state)
        if put_back := private.set_parametrized_aside(state):
            context.checks.insert(0, put_back)
        before = state.copy(), buffers.copy(), state[private.PARAMETERS].copy()
        context.checks.append(functools.partial(self._settle, context.buffers, state, *before))
        return module

    def _settle(
        self,
        left: list[tuple[str, Any, Any]],
        state: dict[str, Any],
        settings: dict[str, Any],
        buffers: dict[str, Any],
        parameters: dict[str, Any],
    ) -> str | None:
        for name in buffers | state[private.BUFFERS]:
            old, new = buffers.get(name), state[private.BUFFERS].get(name)
            if new is not old and not _can_overwrite(old, new):
                return f"{self.where}.{name}"
            left.append((f"{self.where}.{name}", old, new))
        for name in (*_changed(settings, state), *_changed(parameters, state[private.PARAMETERS])):
            same = name in settings and same_constant(settings[name], state.get(name))
            if not same and name not in self.derived:
                return f"{self.where}.{name}"
        return None


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    if identical(before.values(), after.values()):
        return []
    return [key for key in before | after if before.get(key, ...) is not after.get(key, ...)]


def _can_overwrite(old: Any, new: Any) -> bool:
    """Whether assigning ``new`` to a buffer can be told as a write into ``old``."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or new.requires_grad:
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


@stored("LiveModule")
@dataclass(unsafe_hash=True)
class LiveModule(Tree):
    """A module of a box with effects: only parameters are swapped, and writes reach it."""

    original: Constant
    parameters: Entries
    children: Entries

    def build(self, context: UnflattenContext) -> Any:
        original = vars(self.original.value)
        module = object.__new__(type(self.original.value))
        context.modules.append(module)
        state = vars(module)
        state.update(original)
        state[private.PARAMETERS] = {name: tree.build(context) for name, tree in self.parameters}
        state[private.CHILDREN] = {name: tree.build(context) for name, tree in self.children}
        before, buffers = state.copy(), state[private.BUFFERS].copy()

        def write_back() -> None:
            assigned = _changed(before, state)
            self._warn_of_stale_reads([*assigned, *_changed(buffers, state[private.BUFFERS])])
            for name in assigned:
                if name in state:
                    original[name] = state[name]
                else:
                    del original[name]

        context.checks.append(write_back)
        return module

    def _warn_of_stale_reads(self, assigned: list[str]) -> None:
        module = self.original.value
        for name in READ_AFTER_CALL.get(module, set()).intersection(assigned):
            warnings.warn(
                f"The box of {type(module).__name__} has assigned to `{name}`, and the compiled "
                "code after it reads the old value. Return the value from the box.",
                stacklevel=1,
            )


class CallFlattener(Flattener):
    """Takes a call apart. Its tensors, and the numbers that a tracer follows, become leaves.

    Arguments must be pytrees, modules, callables or immutable. State, which is what those modules
    and callables hold, may be anything: an object with no tensor in it is shared by reference.
    """

    watches = True

    def __init__(self, *, live: bool = False, follow_modes: bool = False) -> None:
        super().__init__()
        self.names: list[str] = []
        self.is_state: list[bool] = []
        self._live, self._follow_modes = live, follow_modes
        self._in_state = False
        self._modules: dict[int, int] = {}
        self._state_slots: dict[int, Tree] = {}
        self._varying: set[int] = set()
        self._open: set[int] = set()

    def operand(self, value: Any, path: Path, where: str) -> Tree:
        self.names.append(where)
        self.is_state.append(self._in_state)
        return self.slot(value, path)

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if type(value) is Traced:
            if value.varies:
                self._varying.add(id(value.handle))
            value, path = value.value, (value.handle,)
        if type(value) in ATOMS:
            varies = type(value) in NUMBER_KINDS and id(path[0]) in self._varying
            return self.operand(value, path, where) if varies else Constant(value)
        if isinstance(value, Tensor):
            if not self._in_state:
                return self.operand(value, path, where)
            if id(value) not in self._state_slots:
                self._state_slots[id(value)] = self.operand(value, path, where)
            return self._state_slots[id(value)]
        if isinstance(value, _SYMBOLIC):
            return self.operand(value, path, where)
        if isinstance(value, nn.Module):
            return self.module(value, path, where)
        if self._in_state:
            return self._held(value, path, where)
        return self.container(value, path, where) or self.other(value, path, where)

    def other(self, value: Any, path: Path, where: str) -> Tree:
        if callable(value):
            return self.state(value, path, where)
        if is_immutable(value):
            return Constant(value)
        raise Unsupported(value, where)

    def state(self, value: Any, path: Path, where: str) -> Tree:
        outer, self._in_state = self._in_state, True
        try:
            return self.flatten(value, path, where)
        finally:
            self._in_state = outer

    def body(self, function: Any, path: Path) -> Tree:
        tree = self.state(function, path, "the body")
        if isinstance(tree, Rebound):
            return Rebound(Body(), tree.values)
        return Body() if isinstance(tree, Constant) else tree

    def module(self, module: nn.Module, path: Path, where: str, *, called: bool = True) -> Tree:
        """``called`` is false where only ``forward`` will run, the hooks having run outside."""
        if id(module) in self._modules:
            return SameModule(self._modules[id(module)])
        self._modules[id(module)] = len(self._modules)
        state = self.attributes(module)
        if private.is_uninitialized(state):
            raise Unsupported(module, f"{where} before its first call")

        def entries(items: dict[str, Any], via: Path = ()) -> Entries:
            get = operator.getitem if via else getattr
            return tuple(
                [
                    (key, Constant(value))
                    if type(value) in ATOMS
                    else (key, self.state(value, (*path, *via, (get, key)), f"{where}.{key}"))
                    for key, value in items.items()
                ]
            )

        def members(name: str) -> Entries:
            return entries(state[name], ((getattr, name),)) if state[name] else ()

        parameters = members(private.PARAMETERS)
        if self._live:
            return LiveModule(Constant(module), parameters, members(private.CHILDREN))
        buffers, children = members(private.BUFFERS), members(private.CHILDREN)
        derived = private.derived_attributes(state, hooks=called)
        settings = entries(private.settings(state, hooks=called, without=derived))
        if self._follow_modes:
            outer, self._in_state = self._in_state, True
            mode = self.operand(
                module.training, (*path, (getattr, "training")), f"{where}.training"
            )
            self._in_state = outer
            settings = tuple((key, mode if key == "training" else tree) for key, tree in settings)
        return Replica(type(module), parameters, buffers, children, settings, derived, where)

    def attributes(self, value: Any) -> dict[str, Any]:
        return vars(value) if isinstance(value, nn.Module) else super().attributes(value)

    def is_pending(self, value: Any) -> bool:
        """Whether a tracer holds changes to an object that the real one will get only later."""
        return False

    def _held(self, value: Any, path: Path, where: str) -> Tree:
        """A piece of state that is neither a tensor nor a module."""
        if id(value) in self._open or isinstance(value, type | types.ModuleType):
            return Constant(value)
        self._open.add(id(value))
        try:
            return self._lift(value, path, where) or Constant(value)
        finally:
            self._open.remove(id(value))

    def _lift(self, value: Any, path: Path, where: str) -> Tree | None:
        def part(name: str) -> Tree:
            return self.flatten(getattr(value, name), (*path, (getattr, name)), where)

        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, types.MethodType) and holds_tensors(value):
            return Made(bound_method, (part("__func__"), part("__self__")))
        if isinstance(value, functools.partial) and holds_tensors(value):
            args: Any = part("args")
            kwargs: Any = part("keywords")
            named = tuple(zip(value.keywords, kwargs.children, strict=True))
            return Made(functools.partial, (part("func"), *args.children), named)
        if isinstance(value, list | dict) and len(value) > _LARGE and not holds_tensors(value):
            return None
        if isinstance(value, set):
            return Made(set, (Constant(frozenset(value)),))
        if tree := self.container(value, path, where):
            return tree
        is_copied = holds_tensors(value) or (self.is_pending(value) and hasattr(value, "__dict__"))
        return self.record(value, path, where) if is_copied else None

    def _function(self, function: types.FunctionType, path: Path) -> Tree | None:
        values: list[tuple[int | str, Tree]] = []
        for key, value in surroundings(function):
            if not (self.is_pending(value) or is_worth_lifting(value, function, live=self._live)):
                continue
            if isinstance(key, int):
                name = function.__code__.co_freevars[key]
                steps: Path = ((getattr, "__closure__"), (operator.getitem, key))
                steps += ((getattr, "cell_contents"),)
            else:
                name, steps = key, ((getattr, "__globals__"), (operator.getitem, key))
            tree = self.flatten(value, (*path, *steps), name)
            if not isinstance(tree, Constant) or type(value) is Traced:
                values.append((key, tree))
        return Rebound(Constant(function), tuple(values)) if values else None
