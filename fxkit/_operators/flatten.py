"""Take a call apart: its arguments, and the state that its modules and closures hold.

The two follow different rules:

============================  ===========================  ==================================
                              in an argument               in state
============================  ===========================  ==================================
a tensor                      an operand each time         one operand, however often it comes
a list, dict or plain object  copied; the caller gets the  copied, and a change is refused.
                              body's changes               An object with no tensor is shared.
any other mutable object      refused                      shared
============================  ===========================  ==================================

A module that is passed as an argument is state. A callable is too, and an object that hashes by
value is a constant, unless the body turns out to change it: see ``CallFlattener.opens_all``.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import modules
from fxkit._compat.dispatch import PYTREE_NODES, default_device, is_process_group
from fxkit._compat.modules import BUFFERS, CHILDREN, MEMBERS, PARAMETERS
from fxkit._compat.shapes import Symbolic
from fxkit._operators.changes import Collection, SameObject, Withheld, plain_items
from fxkit._operators.constants import is_plain_object
from fxkit._operators.replicas import (
    Body,
    Entries,
    LiveModule,
    Made,
    Rebound,
    Replica,
    SameModule,
    bound_method,
    without_cells,
)
from fxkit._operators.tree import (
    NUMBER_KINDS,
    Constant,
    Container,
    Dictionary,
    Flattener,
    Path,
    Registered,
    Traced,
    Tree,
    Unsupported,
    child_names,
)
from fxkit._state.equality import ATOMS, is_immutable
from fxkit._state.functions import surroundings
from fxkit._state.structure import builtin_base
from fxkit._state.walk import children

#: A container in state with more entries than this and no tensor is shared instead of copied.
_LARGE = 256


class CallFlattener(Flattener):
    """Takes a call apart. Its tensors, and the numbers that a tracer follows, become operands."""

    def __init__(self, *, live: bool = False, follow_modes: bool = False) -> None:
        """``live`` is for a box with effects. ``follow_modes`` makes ``training`` an operand."""
        super().__init__(takes_objects=False)
        #: For each operand, its name for errors, and whether it is state.
        self.names: list[str] = []
        self.is_state: list[bool] = []
        #: The names of the attributes that users and libraries have put on real operands.
        self.tensor_attributes: set[str] = set()
        #: The lists, dicts and objects among the arguments, each with the path to it.
        self.objects: list[tuple[Any, Path]] = []
        #: Whether to copy every plain object among the arguments, and pass its changes on. Else one
        #: that is callable, hashes by value or is a registered pytree is taken to stay as it is.
        self.opens_all = False
        #: Whether it has met such an object, and whether it has copied one.
        self.has_closed_objects = self.has_opened_objects = False
        #: Of the objects that lie inside such an object, only those with these names are taken
        #: apart. The others are withheld. With ``None``, nothing is.
        self.wanted: set[str] | None = None
        #: The ids of the modules and the pieces of state that have been looked into.
        self.opened: set[int] = set()
        self.live, self._follow_modes = live, follow_modes
        self.in_state = self._in_plain_object = False
        self._object_index: dict[int, int] = {}
        self._module_index: dict[int, int] = {}
        self._state_slots: dict[int, Tree] = {}
        #: The ids of the handles whose numbers are only examples.
        self._varying: set[int] = set()
        #: The ids of the pieces of state that are being taken apart. They may contain themselves.
        self._enclosing: set[int] = set()

    def operand(self, value: Any, path: Path, where: str) -> Tree:
        self.names.append(where)
        if type(value) in (Tensor, nn.Parameter):
            self.tensor_attributes.update(vars(value))
        self.is_state.append(self.in_state)
        return self.slot(value, path)

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if type(value) is Traced:
            if value.varies:
                self._varying.add(id(value.handle))
            value, path = value.value, (value.handle,)
        if type(value) in ATOMS or isinstance(value, torch.Generator):
            is_operand = id(path[0]) in self._varying and self._may_vary(value)
            return self.operand(value, path, where) if is_operand else Constant(value)
        if isinstance(value, Tensor) and self.in_state:
            if id(value) not in self._state_slots:
                self._state_slots[id(value)] = self.operand(value, path, where)
            return self._state_slots[id(value)]
        if isinstance(value, Tensor | Symbolic):
            return self.operand(value, path, where)
        if isinstance(value, nn.Module):
            return self.module(value, path, where)
        if id(value) in self._object_index:
            return SameObject(self._object_index[id(value)])
        if self.in_state:
            return self._piece_of_state(value, path, where)
        return self.container(value, path, where) or self.other(value, path, where)

    def _may_vary(self, value: Any) -> bool:
        """A flag in an object, such as ``is_initialized``, tends to decide the result's form."""
        if type(value) is bool:
            return not self._in_plain_object
        return type(value) in NUMBER_KINDS or isinstance(value, torch.Generator)

    # Arguments.

    def other(self, value: Any, path: Path, where: str) -> Tree:
        if isinstance(value, types.MethodType) and self._opens(
            owner.value if type(owner := value.__self__) is Traced else owner
        ):
            owner = self.flatten(value.__self__, (*path, (getattr, "__self__")), where)
            return Made(bound_method, (Constant(value.__func__), owner))
        if callable(value) and not self._opens(value):
            return self.state(value, path, where)
        if is_process_group(value):
            return Constant(value)
        if is_immutable(value) and not (
            self._opens(value) or (is_plain_object(value) and holds_tensors(value))
        ):
            return Constant(value)
        if builtin_base(type(value)) in (list, dict, collections.OrderedDict, set):
            return self._collection(value, path, where)
        if not _can_be_copied(value):
            raise Unsupported(value, where)
        if self._in_plain_object and self.wanted is not None and where not in self.wanted:
            return Withheld(self.on_change(value, path, where)["index"], where)
        self.plain_objects.append(value)
        outer, self._in_plain_object = self._in_plain_object, True
        try:
            return self.record(value, path, where)
        finally:
            self._in_plain_object = outer

    def registered(self, value: Any, path: Path, where: str) -> Tree | None:
        if self.in_state or not is_plain_object(value):
            return super().registered(value, path, where)
        if self._opens(value) or (names := child_names(value)) is None:
            return None
        children = tuple(
            self.flatten(getattr(value, name), (*path, (getattr, name)), f"{where}[{position}]")
            for position, name in enumerate(names)
        )
        context = PYTREE_NODES[type(value)].flatten_fn(value)[1]
        return Registered(type(value), context, children, where)

    def _opens(self, value: Any) -> bool:
        """Whether to copy an object that looks as if the body would only read it."""
        if not _can_be_copied(value):
            return False
        if self.opens_all or self.is_pending(value):
            self.has_opened_objects = True
            return True
        self.has_closed_objects = True
        return False

    def _collection(self, value: Any, path: Path, where: str) -> Tree:
        index = self.on_change(value, path, where)["index"]
        self.plain_objects.append(value)
        attributes, items = self.attributes(value), self.items(value, path)

        def as_dict(get: Any, entries: dict[Any, Any]) -> Tree:
            children = self._children(get, entries.items(), path, where)
            return Dictionary(dict, tuple(map(Constant, entries)), children)

        if isinstance(items, dict):
            items_tree = as_dict(operator.getitem, items)
        elif not isinstance(value, set):
            children = self._children(operator.getitem, enumerate(items), path, where)
            items_tree = Container(list, children)
        elif all(is_immutable(item) and not holds_tensors(item) for item in items):
            items_tree = Container(list, tuple(map(Constant, items)))
        else:  # No path leads to an item of a set.
            raise Unsupported(value, where)
        return Collection(type(value), items_tree, as_dict(getattr, attributes), index)

    def items(self, value: Any, path: Path) -> Any:
        """A plain list or dict of what a set, or a subclass of a container, holds."""
        return plain_items(value)

    def on_change(self, value: Any, path: Path, where: str) -> dict[str, Any]:
        if self.in_state or value is None:
            return {"where": where}
        self._object_index[id(value)] = len(self.objects)
        self.objects.append((value, path))
        return {"index": self._object_index[id(value)]}

    # State.

    @contextlib.contextmanager
    def _as_state(self) -> Iterator[None]:
        outer, self.in_state = self.in_state, True
        try:
            yield
        finally:
            self.in_state = outer

    def state(self, value: Any, path: Path, where: str) -> Tree:
        """Take a value apart by the rules for state."""
        with self._as_state():
            return self.flatten(value, path, where)

    def body(self, function: Any, path: Path) -> Tree:
        """The tree of the box's own callable, which is ``Body()`` if it holds no tensor."""
        tree = self.state(function, path, "the body")
        if isinstance(tree, Rebound):
            return Rebound(Body(), tree.values)
        return Body() if isinstance(tree, Constant) else tree

    def module(self, module: nn.Module, path: Path, where: str, *, called: bool = True) -> Tree:
        """``called`` is false where only ``forward`` will run, the hooks having run outside."""
        if id(module) in self._module_index:
            return SameModule(self._module_index[id(module)])
        self._module_index[id(module)] = len(self._module_index)
        self.opened.add(id(module))
        with self._as_state():
            state = self.attributes(module)
            self.opened.update(id(state[name]) for name in (*MEMBERS, *modules.CALL_HOOKS))
            if modules.is_uninitialized(state):
                raise Unsupported(module, f"{where} before its first call")

            def members(name: str) -> Entries:
                return self._entries(state[name], (*path, (getattr, name)), operator.getitem, where)

            parameters = members(PARAMETERS)
            if self.live:
                return LiveModule(Constant(module), parameters, members(CHILDREN))
            buffers, children = members(BUFFERS), members(CHILDREN)
            derived = modules.derived_attributes(state, hooks=called)
            attributes = modules.settings(state, hooks=called, without=derived)
            settings = dict(self._entries(attributes, path, getattr, where))
            settings |= _renumbered_hooks(settings)
            if self._follow_modes:
                mode_path = *path, (getattr, "training")
                settings["training"] = self.operand(module.training, mode_path, f"{where}.training")
        entries = tuple(settings.items())
        return Replica(type(module), parameters, buffers, children, entries, derived, where)

    def _entries(self, items: dict[str, Any], path: Path, get: Any, where: str) -> Entries:
        return tuple(
            (key, Constant(value))
            if type(value) in ATOMS
            else (key, self.flatten(value, (*path, (get, key)), f"{where}.{key}"))
            for key, value in items.items()
        )

    def attributes(self, value: Any) -> dict[str, Any]:
        return vars(value) if isinstance(value, nn.Module) else super().attributes(value)

    def default_device(self) -> torch.device | None:
        """The device on which the caller makes new tensors, unless that is the CPU."""
        return default_device()

    def is_pending(self, value: Any) -> bool:
        """Whether a tracer holds changes to an object that the real one will get only later."""
        return False

    def test_for_copies(self) -> Callable[[Any], bool]:
        """Tells the pieces of state of which a body gets a copy. It keeps no operand alive."""
        return functools.partial(lambda opened, value: id(value) in opened, self.opened)

    def _piece_of_state(self, value: Any, path: Path, where: str) -> Tree:
        """The tree of a piece of state that is neither a tensor nor a module."""
        if id(value) in self._enclosing or isinstance(value, type | types.ModuleType):
            return Constant(value)
        self._enclosing.add(id(value))
        try:
            tree = self._copy_of(value, path, where)
        finally:
            self._enclosing.remove(id(value))
        if tree is None:
            return Constant(value)
        self.opened.add(id(value))
        return tree

    def _copy_of(self, value: Any, path: Path, where: str) -> Tree | None:
        """The tree that copies a piece of state, or ``None`` if the body should share it."""

        def part(name: str) -> Any:
            return self.flatten(getattr(value, name), (*path, (getattr, name)), where)

        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, types.MethodType) and holds_tensors(value):
            return Made(bound_method, (part("__func__"), part("__self__")))
        if isinstance(value, functools.partial) and holds_tensors(value):
            args, keywords = part("args"), part("keywords")
            named = tuple(zip(value.keywords, keywords.children, strict=True))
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
        values: dict[int | str, Tree] = {}
        for key, value in surroundings(function):
            if not (self.is_pending(value) or is_worth_lifting(value, function, live=self.live)):
                continue
            if isinstance(key, int):
                name = function.__code__.co_freevars[key]
                steps: Path = (getattr, "__closure__"), (operator.getitem, key)
                steps += ((getattr, "cell_contents"),)
            else:
                name, steps = key, ((getattr, "__globals__"), (operator.getitem, key))
            tree = self.flatten(value, (*path, *steps), name)
            if not isinstance(tree, Constant) or type(value) is Traced:
                values[key] = tree
        if not values:
            return None
        # Any other function lives as long as its module does, and is pickled by its name.
        is_local = "<locals>" in function.__qualname__
        kept = without_cells(function, values) if is_local else function
        return Rebound(Constant(kept), tuple(values.items()))


def _renumbered_hooks(settings: dict[str, Tree]) -> dict[str, Tree]:
    """The tables of hooks with the keys -1, -2 and so on, which no global hook has.

    A hook's own key counts all hooks of the process, so equal modules would not share an operator.
    """
    numbers: dict[int, Constant] = collections.defaultdict(lambda: Constant(-1 - len(numbers)))
    return {
        name: dataclasses.replace(table, keys=tuple(numbers[key.value] for key in table.keys))
        for name in modules.CALL_HOOKS
        if isinstance(table := settings.get(name), Dictionary)
    }


def _can_be_copied(value: Any) -> bool:
    """A copy of an object with a finalizer would release what the original still uses."""
    return is_plain_object(value) and not hasattr(value, "__del__")


# Decide whether the body gets a copy of an object, built around operands, or the object itself.
#
# A tensor that the body reaches through a shared object is hidden from its operator, and gets no
# gradient. But a copy costs time on every call, and the body cannot change the original through it.
# So only objects with a tensor or a module close at hand are copied. A trainable tensor that lies
# deeper is not missed: inference refuses a body that uses one.


#: How many references away from an object its tensors are looked for.
_DEPTH = 3
_REBUILT_KINDS = (types.MethodType, functools.partial, list, tuple, dict, types.SimpleNamespace)


def is_worth_lifting(value: Any, user: types.FunctionType, *, live: bool) -> bool:
    """Whether a function should see a copy of something in its closure or its globals.

    ``live`` is for a box with effects, which shares all but what needs a gradient.
    """
    if type(value) is Traced:
        return True
    if isinstance(value, types.FunctionType):
        return value.__globals__ is user.__globals__ or value.__closure__ is not None
    if isinstance(value, Tensor):
        return value.requires_grad or not live
    # A list of plain tensors may well be a log, and the body must append to the real one.
    return holds_tensors(value, trainable=live or isinstance(value, list | dict))


def holds_tensors(value: Any, *, trainable: bool = False, depth: int = _DEPTH) -> bool:
    """Whether a module or a tensor lies in the value, behind objects that can be copied."""
    if isinstance(value, Tensor):
        return not trainable or (value.requires_grad and value.is_leaf)
    if isinstance(value, nn.Module | Traced):
        return True
    if not depth:
        return False
    if isinstance(value, types.FunctionType):
        parts = [held for _, held in surroundings(value) if type(held) is not types.FunctionType]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, _REBUILT_KINDS) or is_plain_object(value):
        parts = [child for _, child in children(value)]
    else:
        return False
    return any(holds_tensors(part, trainable=trainable, depth=depth - 1) for part in parts)
