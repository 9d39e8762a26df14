"""The one check for stale state: what some code has read is as it was.

A graph or a compiled box holds the outcome of Python code that ran once. ``Reads`` remembers the
attributes, globals, cells and hooks that this code read, and says later which have changed::

    ran = CodeThatRan()
    ran.call(lambda: model(x))    # `forward` reads self.temperature
    reads = Reads([model], ran)
    model.note = "new"            # reads.changes([model]) == []
    model.temperature = 2.0       # ... == [Changed("Model.temperature", old=1.0)]

An attribute or a global counts as read if code that ran spells out its name. Whatever that leads
to is followed by the same rule, and a list or a dict counts whole. The check keeps no module or
tensor alive: it is given the roots each time, and repeats the steps that it took from them.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxkit._compat.bytecode import steps
from fxkit._compat.modules import CALL_HOOKS, CHILDREN, MEMBERS, NO_HOOKS, PARAMETERS
from fxkit._compat.monitoring import CallMonitor
from fxkit._compat.patching import ABSENT
from fxkit._compat.tracing import is_script_module
from fxkit._errors import is_installed, is_user_file
from fxkit._state.equality import ATOMS, is_immutable, is_same
from fxkit._state.functions import (
    ORIGINAL_GLOBALS,
    cell_value,
    global_names,
    itself,
    mentioned_names,
    surroundings,
)
from fxkit._state.places import has_visible_attributes
from fxkit._state.structure import LITERALS, attributes_of, slot_names
from fxkit._state.thread import thread_state
from fxkit._state.walk import file_of, fixed_children, walk

#: How to find a value: the label of a root, and then keys.
Way = tuple[Any, ...]

#: Modules of the standard library that only compute. The others lead out of Python's sight.
_COMPUTING_MODULES = frozenset(
    "abc builtins cmath collections contextlib contextvars copy dataclasses enum "  # noqa: SIM905
    "fractions functools inspect itertools math numbers operator re string types typing".split()
)
#: Code with one of these names may read any attribute of an object.
_READS_ALL = frozenset({"vars", "__dict__", "asdict", "astuple", "to_dict"})
_WIRING = ("fxkit._boxes", "fxkit._operators", "fxkit._graph", "torch.distributed")
#: Stands for a function from one of those modules. It may come and go.
_WIRED = object()
_SMALL_ARRAY_BYTES = 4096
_OR_ABSENT = itertools.repeat(ABSENT)


class CodeThatRan(dict[types.CodeType, dict[str, Any]]):
    """The code outside PyTorch that has run, each with its globals."""

    @classmethod
    def in_reach_of(cls, *roots: object) -> CodeThatRan:
        """All code that could run, with every method of the modules among the roots."""
        parts = (part for root in roots if isinstance(root, nn.Module) for part in root.modules())
        bases = {base for part in parts for base in type(part).__mro__}
        methods = (member for base in bases for member in vars(base).values())
        found = (f for f in walk(*roots, *methods, code=True) if type(f) is types.FunctionType)
        users = (function for function in found if is_user_file(function.__code__.co_filename))
        return cls({function.__code__: function.__globals__ for function in users})

    def note(self, frame: types.FrameType) -> None:
        """Add the code of a frame that has just started."""
        # What Python has generated for a named tuple, or for a dataclass of these, reads nothing.
        scope, packages = frame.f_globals, ("fxkit.", "torch.")
        if "_tuple_new" not in scope and not str(scope.get("__name__")).startswith(packages):
            self[frame.f_code] = scope

    def call(self, function: Callable[[], Any]) -> Any:
        """Call a function, and add the code that it runs."""
        with thread_state(ran=self):
            return CallMonitor(self.note, lambda *call: None, ()).call(function)

    def names(self, *, installed: bool = True) -> frozenset[str]:
        """The names and strings in the code. Without ``installed``, in the user's project only."""
        chosen = (code for code in self if installed or not is_installed(code.co_filename))
        return frozenset[str]().union(*map(mentioned_names, chosen))


class Changed(NamedTuple):
    """Something that was read, and is different now."""

    name: str
    old: Any


class Reads:
    """What some code has read of the objects that it was given, and of its globals.

    Attributes:
        unguarded: The name of something that the user's own code has read and that no check can
            cover, such as a file, a logger or the clock. Empty if there is none.
    """

    def __init__(
        self,
        roots: Sequence[object],
        ran: CodeThatRan | None,
        *,
        copied: Callable[[Any], bool] | None = None,
        ignored: Container[tuple[int, Any]] = (),
        tensors: bool = True,
        hooks: bool = True,
        live: Container[str] = (),
        leaves: Container[int] = (),
    ) -> None:
        """Take the first snapshot.

        Args:
            roots: The model or the function, and other objects that the code was given.
            ran: The code. With ``None`` every attribute counts.
            copied: For an operator, which holds copies of some objects and shares all else, globals
                included. It says which those are, and only they are looked into.
            ignored: The ``id`` of a dict with a key, or of any container with ``None``, for state
                that the code itself keeps changing.
            tensors: Whether a tensor or a module must stay the same one, and not merely be alike.
            hooks: Whether the hooks of the roots themselves count.
            live: The names of the root's submodules that are called whatever they are.
            leaves: The ``id`` of each module that a graph shares and calls. Of those only the
                plain attributes count that the code outside them names.
        """
        self.ran, self._copied, self._ignored = ran, copied, ignored
        self._tensors, self._hooks, self._live, self._leaves = tensors, hooks, live, leaves
        self._names = ran.names() if ran else frozenset()
        own_names = ran.names(installed=False) if ran else frozenset()
        self._reads_all = not _READS_ALL.isdisjoint(own_names)
        #: Strings from which the user's code may build the name that it passes to `getattr`.
        self._stems = tuple(n for n in own_names if "getattr" in own_names and len(n) > 2)
        self._snapshot = _Snapshot(self, roots)
        self.unguarded = self._snapshot.unguarded

    def changes(
        self, roots: Sequence[object], is_in_use: Callable[[Any], bool] = lambda member: True
    ) -> list[Changed]:
        """What differs from the snapshot. The roots stand where the first ones did.

        A parameter, a buffer or a child that has been replaced counts only if it ``is_in_use``.
        """
        old = self._snapshot
        if old.is_intact(roots):
            return []
        new = _Snapshot(self, roots)
        ways = (way for way in old.values | new.values if self._differs(way, old, new))
        found = [
            Changed(_label(way), before)
            for way in ways
            if type(before := old.values.get(way, ABSENT)) is not _Weak
            or way[-2] not in MEMBERS
            or is_in_use(before())
        ]
        if not found:  # Only equal values have taken the place of the old ones.
            self._snapshot = new
        return found

    @property
    def has_modules_as_keys(self) -> bool:
        """Whether the code has read a dict that tells one module from another."""
        return any(isinstance(way[-1], nn.Module) for way in self._snapshot.values)

    def _differs(self, way: Way, old: _Snapshot, new: _Snapshot) -> bool:
        before, now = old.values.get(way, ABSENT), new.values.get(way, ABSENT)
        parent = old.values.get(way[:-1], ABSENT), new.values.get(way[:-1], ABSENT)
        if is_same(_resolved(before), _resolved(now)) or not is_same(*map(_resolved, parent)):
            return False  # If the parent differs, it is reported alone.
        if way in new.in_libraries and (before is ABSENT or before is None):
            return False  # A library fills its own caches and registries when it is first used.
        if before is not _WIRED:
            return not self._is_bookkeeping(_resolved(now), is_new=before is ABSENT)
        # Wiring may go, if the code that it has stood for is back.
        code = getattr(_function_of(_resolved(now)), "__code__", None)
        is_back = code and (not is_user_file(code.co_filename) or code in (self.ran or ()))
        return not (is_back or now is ABSENT)

    def _is_bookkeeping(self, value: Any, is_new: bool) -> bool:
        """Whether a new value leaves the results as they were.

        It may be wiring, or a library's hook that has run already. A function that only raises, as
        one that retires a ``forward`` does, has no result to miss.
        """
        code = getattr(_function_of(value), "__code__", None)
        if value is _WIRED or not isinstance(code, types.CodeType):
            return value is _WIRED
        has_run = is_new and code in (self.ran or ()) and is_installed(code.co_filename)
        is_retired = not is_new and all(step.name != "RETURN_VALUE" for step in steps(code))
        return has_run or is_retired

    def keys_read(self, value: Any, names: Any) -> list[Any]:
        """Those of the names in an object, a class or a Python module that the code has read."""
        is_module = isinstance(value, nn.Module)
        if self.ran is None or (self._reads_all and not is_module and not _is_namespace(value)):
            return [name for name in names if name not in NO_HOOKS]
        spelled = _names_in_stock_layers(type(value)) if is_module else ()  # type: ignore[arg-type]
        stems = () if _is_namespace(value) else self._stems
        return [
            name
            for name, held in list(names.items())
            if (name in self._names and not name.startswith("__"))
            or name in spelled
            or (
                type(held) is types.FunctionType
                and (held.__code__ in self.ran or name == "forward")
            )
            or (name not in NO_HOOKS and name.startswith(stems))
        ]


class _Snapshot:
    """The values that were read, and the steps that find them again.

    ``values`` has each by its way, for an exact comparison. The steps give the quick one: they
    list the objects anew, and if those are the same, nothing has changed. A list or a dict cannot
    be remembered without keeping its contents alive, so its type and its contents stand for it.
    """

    def __init__(self, reads: Reads, roots: Sequence[object]) -> None:
        self._reads = reads
        self.values: dict[Way, Any] = {}
        self.in_libraries: set[Way] = set()
        self.unguarded = ""
        #: Each step lists what the object at a position holds: all of it, or the values of keys.
        self._steps: list[tuple[int, Callable[[Any], Any], list[Any] | None]] = []
        self._sizes: list[int] = []
        #: The tables of modules that are empty, and must stay so.
        self._empty: list[dict[Any, Any]] = []
        self._found: list[Any] = list(roots)
        self._ways: list[Way] = [(_name_of(root), index) for index, root in enumerate(roots)]
        self._root_ids = set(map(id, roots))
        #: The globals and classes that no step leads to, by ``id``, and those not yet added.
        self._fixed: dict[int, Any] = {}
        self._waiting: list[tuple[Any, str, str]] = []
        self._globals: dict[int, set[str]] = collections.defaultdict(set)
        for code, scope in reads.ran.items() if reads.ran and not reads._copied else ():
            scope = scope.get(ORIGINAL_GLOBALS, scope)
            self._globals[id(scope)].update(global_names(code))
            self._add_fixed(scope, scope.get("__name__", ""), code.co_filename)
        seen, kept = set[int](), set[int]()
        for position, value in enumerate(self._found):  # It grows meanwhile.
            way = self._ways[position]
            is_live = way[2:3] == (CHILDREN,) and ".".join(map(str, way[3::2])) in reads._live
            is_new = type(value) not in ATOMS and id(value) not in seen and not is_live
            seen.add(id(value))
            is_opened = is_new and self._open(position, value)
            token = self.values[way] = nn.Module if is_live else self._token(value, is_opened)
            kept.update([id(value)] if token is value else ())
            if position == len(self._found) - 1:
                self._add_namespaces()
        self._types = list(map(type, self._found))
        strong = {at: value for at, value in enumerate(self._found) if id(value) in kept}
        others = ((at, value) for at, value in enumerate(self._found) if at not in strong)
        weak = {at: weakref.ref(value) for at, value in others if self._is_referred_to(value)}
        #: The positions at which the very same objects must be found, and those objects.
        self._same = [*strong, *weak], list(strong.values()), list(weak.values())
        del self._found, self._ways, self._reads

    def is_intact(self, roots: Sequence[object]) -> bool:
        """The quick test. If it fails, all values may still be equal."""
        found, sizes = list[Any](roots), []
        try:
            for position, read, keys in self._steps:
                held = found[position] if read is itself else read(found[position])
                sizes.append(len(held))
                found += held if keys is None else map(held.get, keys, _OR_ABSENT)
        except (AttributeError, LookupError, TypeError):  # Another kind of object is there now.
            return False
        positions, strong, weak = self._same
        expected = strong + [reference() for reference in weak]
        return (
            sizes == self._sizes
            and list(map(type, found)) == self._types
            and all(map(operator.is_, map(found.__getitem__, positions), expected))
            and not any(self._empty)
        )

    def _add_fixed(self, namespace: Any, name: str, filename: str) -> None:
        if id(namespace) not in self._fixed:
            self._fixed[id(namespace)] = namespace
            self._waiting.append((namespace, name, filename))

    def _add_namespaces(self) -> None:
        namespaces = [namespace for namespace, _, _ in self._waiting]
        self._steps += [(0, lambda root: namespaces, None)] if namespaces else []
        self._sizes += [len(namespaces)] if namespaces else []
        self._found += namespaces
        while self._waiting:
            namespace, name, filename = self._waiting.pop(0)
            self._ways.append((name, id(namespace)))
            self.in_libraries.update(self._ways[-1:] if is_installed(filename) else ())

    def _step(
        self, position: int, read: Callable[[Any], Any], keys: list[Any] | None, *label: str
    ) -> bool:
        """Add what an object holds. ``read`` gives a dict if there are ``keys``, or else a list."""
        way, held = (*self._ways[position], *label), read(self._found[position])
        if keys is not None:
            holder = self._found[position] if isinstance(held, types.MappingProxyType) else held
            ignored = self._reads._ignored
            keys = [
                k for k in keys if (id(holder), k) not in ignored and (id(held), k) not in ignored
            ]
        self._sizes.append(len(held))
        children = list(
            enumerate(held) if keys is None else zip(keys, map(held.get, keys), strict=True)
        )
        self._steps.append((position, read, keys))
        self._found += [child for _, child in children]
        self._ways += [(*way, key) for key, _ in children]
        if way in self.in_libraries:
            self.in_libraries.update((*way, key) for key, _ in children)
        return True

    def _open(self, position: int, value: Any) -> bool:
        """Add the steps into an object, and say whether its contents stand for it."""
        kind, reads = type(value), self._reads
        if issubclass(kind, Tensor) and reads._tensors and not reads._copied:
            self._step(position, vars, [name for name in vars(value) if name in reads._names])
        if (id(value), None) in reads._ignored or issubclass(kind, (Tensor, *LITERALS)):
            return False
        is_shared = reads._copied and not reads._copied(value)
        if is_shared or is_script_module(value) or _is_a_patch(value):
            return False
        if id(value) in reads._leaves:
            state = vars(value)
            keys = [k for k in reads._names & state.keys() if not isinstance(state[k], Tensor)]
            keys = [key for key in keys if key not in NO_HOOKS and key != "training"]
            keys += [] if reads._names.isdisjoint(state[CHILDREN]) else [CHILDREN]
            return bool(keys) and not self._step(position, vars, keys)
        if reads._copied and kind is types.FunctionType:
            held = _surroundings_of(value).items()
            lifted = [key for key, part in held if isinstance(part, Tensor) or reads._copied(part)]
            self._step(position, _surroundings_of, lifted)
            return False
        if id(value) in self._globals:
            return self._step(position, itself, list(self._globals[id(value)] & value.keys()))
        if _is_namespace(value) and is_user_file(file_of(value)):
            self.in_libraries.update([self._ways[position]] * is_installed(file_of(value)))
            self._step(position, vars, reads.keys_read(value, vars(value)))
            self._add_classes(getattr(value, "__bases__", ()))
        elif kind is types.FunctionType and self._ways[position] not in self.in_libraries:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            own = {name for name, cell in cells if (id(cell), None) in reads._ignored}
            if value.__code__ in (reads.ran or ()) or not is_user_file(value.__code__.co_filename):
                held = _closure_of(value).items()
                defaults = all(type(default) in ATOMS for default in value.__defaults__ or ())
                if keys := [
                    k for k, _ in held if k not in own and not (k == "__defaults__" and defaults)
                ]:
                    self._step(position, _closure_of, keys)
        elif (
            kind is not types.FunctionType
            and not _is_namespace(value)
            and self._open_object(position, value)
        ):
            return not issubclass(kind, nn.Module)
        if not self.unguarded and self._ways[position] not in self.in_libraries:
            self.unguarded = "" if _can_be_guarded(value) else _label(self._ways[position])
        return False

    def _open_object(self, position: int, value: Any) -> bool:
        kind: Any = type(value)
        count = len(self._steps)
        if issubclass(kind, dict):
            # A subclass may have a `get` of its own, which makes a new value each time.
            self._step(
                position,
                itself
                if kind.get is dict.get
                else lambda d: types.MappingProxyType(dict(dict.items(d))),
                list(value),
            )
            way = self._ways[position]
            if len(value) > 1 and way[-1] != PARAMETERS and way not in self.in_libraries:
                self._step(position, itself, None, "the order of its keys")
        elif issubclass(kind, list | tuple | set | frozenset | collections.deque):
            self._step(position, itself, None)
        elif kind is contextvars.ContextVar and self._ways[position] not in self.in_libraries:
            self._step(position, lambda variable: [variable.get(None)], None)
        elif kind.__name__ == "ndarray" and value.nbytes <= _SMALL_ARRAY_BYTES:
            self._step(
                position,
                lambda array: [sys.intern(f"{array.shape}{array.dtype}{array.tobytes().hex()}")],
                None,
            )
        elif fixed := dict(fixed_children(value)):
            self._step(position, lambda value: dict(fixed_children(value)), list(fixed))
        if issubclass(kind, nn.Module):
            self._open_module(position, value)
        elif has_visible_attributes(kind) and kind.__module__ != "builtins":
            read = vars if hasattr(value, "__dict__") and not slot_names(kind) else attributes_of
            self._step(position, read, self._reads.keys_read(value, read(value)))
        self._add_classes(kind.__mro__)
        return len(self._steps) > count

    def _open_module(self, position: int, module: nn.Module) -> None:
        """Its members and hooks count always. Its mode is for the caller to follow."""
        state, reads = vars(module), self._reads
        has_hooks = reads._hooks or id(module) not in self._root_ids
        tables = [*MEMBERS, *(CALL_HOOKS if has_hooks else ())]
        skipped = {*MEMBERS, *CALL_HOOKS, *(() if reads.ran is None else ["training"])}
        is_graph = isinstance(getattr(state.get("forward"), "__self__", None), fx.GraphModule)
        if is_graph and id(module) in self._root_ids:  # As after `model.forward = traced.forward`.
            skipped.add("forward")
        self._empty += [state[name] for name in tables if not state[name]]
        for name in tables:
            self.values[(*self._ways[position], name)] = dict
        keys = [key for key in reads.keys_read(module, state) if key not in skipped]
        self._step(position, vars, keys + [name for name in tables if state[name]])

    def _add_classes(self, kinds: Iterable[type]) -> None:
        for kind in () if self._reads._copied else kinds:
            if is_user_file(file_of(kind)):
                self._add_fixed(kind, kind.__name__, file_of(kind))

    def _token(self, value: Any, is_opened: bool) -> Any:
        """What stands for a value in the exact comparison."""
        if callable(value) and _is_wiring(value):
            return _WIRED
        if is_opened and type(value) is types.BuiltinMethodType:
            return type(value), value.__name__
        if is_opened:
            return dict if isinstance(value, dict) else type(value)
        if issubclass(type(value), Tensor) and not self._reads._tensors:
            return Tensor
        if issubclass(type(value), nn.Module) and not self._reads._tensors:
            return type(value)
        if self._is_referred_to(value) and not isinstance(value, type | set | list | dict):
            return _Weak(value)
        return value

    def _is_referred_to(self, value: Any) -> bool:
        """Whether a weak reference can tell that an object is still the same one, and should."""
        is_any_tensor = issubclass(type(value), Tensor) and not self._reads._tensors
        return bool(type(value).__weakrefoffset__) and not is_any_tensor


class _Weak(weakref.ref[Any]):
    """A reference that a snapshot has made, unlike one that it has found."""


def _resolved(token: Any) -> Any:
    """The value behind a token. One that has died equals no other."""
    value = token() if type(token) is _Weak else token
    return object() if value is None and token is not None else value


def _function_of(value: Any) -> Any:
    return getattr(value, "func", None) or getattr(value, "__func__", value)


def _is_wiring(value: Any) -> bool:
    """Whether a callable only makes a box, or patches or shards a module."""
    if type(value) in (types.FunctionType, types.MethodType, functools.partial):
        return (
            getattr(_function_of(value), "__globals__", {}).get("__name__", "").startswith(_WIRING)
        )
    return _is_a_patch(value)


def _is_a_patch(value: Any) -> bool:
    return str(type(value).__module__).startswith("fxkit._patch")


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {name: cell_value(cell) for name, cell in cells}
    return found | {"__defaults__": function.__defaults__, **(function.__kwdefaults__ or {})}


def _surroundings_of(function: types.FunctionType) -> dict[Any, Any]:
    names = function.__code__.co_freevars
    return {names[key] if type(key) is int else key: held for key, held in surroundings(function)}


def _is_namespace(value: Any) -> bool:
    return issubclass(type(value), type | types.ModuleType)


def _can_be_guarded(value: Any) -> bool:
    """Whether an object that is compared by identity always does the same."""
    if isinstance(value, types.ModuleType):
        home = value.__name__
    else:
        home = str(getattr(value if callable(value) else type(value), "__module__", None))
    package = home.partition(".")[0].lstrip("_")
    if not callable(value) and not _is_namespace(value):
        return (
            type(value) is object
            or is_immutable(value)
            or package in ("typing", "numpy", "torch", "fxkit")
        )
    return package in _COMPUTING_MODULES or package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def _names_in_stock_layers(kind: type) -> frozenset[str]:
    """What PyTorch's own code may read of a module. ``CodeThatRan`` leaves that code out."""
    bases = (base for base in kind.__mro__[:-2] if base.__module__.startswith("torch."))
    methods = (m for base in bases for m in vars(base).values() if type(m) is types.FunctionType)
    return frozenset({"forward"}).union(*(mentioned_names(m.__code__) for m in methods))


def _name_of(root: object) -> str:
    return (
        getattr(root, "__name__", "")
        if callable(root) and not isinstance(root, nn.Module)
        else type(root).__name__
    )


def _label(way: Way) -> str:
    """``("Model", 0, "_modules", "norm", "eps")`` reads ``Model.norm.eps``."""
    root, _, *keys = way
    steps = (f".{key}" if type(key) is str else f"[{key!r}]" for key in keys if key not in MEMBERS)
    return f"{root}{''.join(steps)}"
