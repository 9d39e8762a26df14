"""Refuse Python state that traced code changes for a leaf or a box to read.

::

    leaf.config.is_on = False   # The graph would not do this,
    y = leaf(x)                 # so here the leaf would see `True`.
    leaf.config.is_on = True

The model is as it was in the end, so the change shows only at the time of the call. There, all that
the callee can reach is compared with what it held when the trace began, or with what a leaf or a
box last left in it. Assignments to a leaf's own attributes are replayed, and do not count.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxkit._boxes.box import Box
from fxkit._compat.bytecode import assigned_variables, methods_behind
from fxkit._compat.modules import BUFFERS, CALL_HOOKS, CHILDREN, PARAMETERS
from fxkit._compat.patching import ABSENT, Patches
from fxkit._compat.tracing import is_script_module
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.changes import Change, changes_in
from fxkit._state.functions import mentioned_names
from fxkit._state.places import Cell, Entries, Items, Namespace, Place, Slots, Variable, is_pickled
from fxkit._state.walk import Visit, visits
from fxkit._tracers.attributes import Assignments
from fxkit._tracers.capture import Capture

_FIX = "Pass the value as an argument, or set it before you trace."
_INLINE = "Trace through it with inline=, or pass the module around it in leaves=."
_MEMBER_DICTS = (PARAMETERS, BUFFERS, *CALL_HOOKS)


class _Reachable(NamedTuple):
    """The state that some code or object can reach."""

    places: list[Place]
    #: The ``id`` of each dict among them that holds an object's attributes.
    attribute_dicts: set[int]
    functions: list[FunctionType]

    def codes(self) -> list[CodeType]:
        """Constructors are left out: what only they name is a setting that no call reads."""
        return [function.__code__ for function in self.functions if function.__name__ != "__init__"]

    def names(self, key: Any) -> bool:
        """Whether the code spells out a name."""
        return any(key in mentioned_names(code) for code in self.codes())


class _Addition(NamedTuple):
    """A change that is allowed if it lasts, and the line of the call that could read it."""

    place: Place
    key: Any
    where: str


class LeafStateCheck:
    """The check for one run."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        assignments: Assignments,
        previous: LeafStateCheck | None,
    ) -> None:
        self._capture, self._recorder, self._assignments = capture, recorder, assignments
        #: What leaves and boxes themselves have left in places, by the keys of those.
        self._left: dict[Any, Any] = dict(previous._left) if previous else {}
        #: The containers and objects that they have made and left there, by ``id``.
        self._made: dict[int, Any] = dict(previous._made) if previous else {}
        self._stored_before = set(previous._assignments.stores) if previous else set()
        #: For each leaf and box, the variables, keys and attributes outside it that it has changed.
        self.changed_names: dict[Any, set[str]] = {}
        #: The ``id`` of the dicts of attributes and members in the leaf that is being called.
        self._leafs_own: Container[int] = ()
        self._additions: list[_Addition] = []
        self._behind_code: dict[Any, _Reachable] = {}

    # Parameters, buffers and hooks, which `functional_call` and its like exchange.

    def member_changes(self, module: nn.Module) -> list[tuple[nn.Module, Change]]:
        """The tensors and hooks that traced code has given a module, or one inside it."""
        return [
            (part, change)
            for part in (module.modules() if module._modules else (module,))
            for table in map(vars(part).get, _MEMBER_DICTS)
            if isinstance(table, dict) and table  # TorchScript's are no dicts.
            for change in self._changes(Entries(table))
            if not self._is_replayed(part, change.key)
        ]

    @contextlib.contextmanager
    def with_listening_hooks(self, leaf: nn.Module) -> Iterator[None]:
        """Let a leaf run with new forward hooks that only listen, and refuse any other member.

        Libraries add such hooks during their first call, to collect activations on request.
        """
        what = f"The model gives the leaf {type(leaf).__name__} other parameters or hooks."

        def listen(hook: Callable[..., Any], *args: Any) -> None:
            if hook(*args) is not None:
                raise self._recorder.refuse(what, _INLINE)

        with Patches() as patches:
            for module, change in self.member_changes(leaf):
                hooks = change.place.holder
                is_hook = hooks is module._forward_pre_hooks or hooks is module._forward_hooks
                if is_hook and self._capture.has_values and change.old is ABSENT:
                    patches.set_item(hooks, change.key, functools.partial(listen, change.new))
                elif change.new is not True:  # That is an option of a hook, such as `with_kwargs`.
                    raise self._recorder.refuse(what, _INLINE)
            yield

    # All other state.

    def check(self, op: str, target: Any, args: Any) -> list[Place]:
        """Refuse if a call can read something that traced code has changed.

        Returns the places that it can reach, for ``note_changes``.
        """
        roots = self._callees(op, target, args)
        if not roots:
            return []
        self._capture.calls_python = True
        reachable, members = self._reachable_from(roots)
        self._leafs_own = members.keys() if op == "call_module" else ()
        for place in reachable.places:
            if id(place.holder) not in members:
                for change in self._changes(place):
                    self._judge(change, reachable)
            elif owner := members[id(place.holder)]:
                self._check_attributes(owner, place)
        if op != "call_module":
            for module in (root for root in roots[1:] if root in self._capture.names.modules):
                self._check_argument(roots[0], module, reachable)
        return reachable.places

    def note_changes(self, callee: Any, places: list[Place]) -> None:
        """The call has been made. What it has changed, it changes when the graph runs too."""
        places = [place for place in places if place.has_changed()]
        if changed := {place.key: place.read() for place in places}:
            outside = (place for place in places if id(place.holder) not in self._leafs_own)
            self.changed_names.setdefault(callee, set()).update(_changed_names(outside))
            left = (change.new for place in places for change in changes_in(place))
            made = self._capture.dry_run.python.new_places(left)
            self._made |= {id(place.holder): place.holder for place in made}
            self._left |= changed | {place.key: place.saved for place in made}
            self._additions = [item for item in self._additions if item.place.key not in changed]

    def is_made_by_a_callee(self, value: object) -> bool:
        """Whether a leaf, a box or a hook that stays a call has made the object, and stored it."""
        return id(value) in self._made or id(getattr(value, "__dict__", None)) in self._made

    def check_that_additions_stay(self) -> None:
        """At the end of the run: an addition that is gone again was meant for the call alone."""
        for place, key, where in self._additions:
            if isinstance(place, Entries):
                is_kept = key not in place.changed_keys()
            else:
                is_kept = set(map(id, place.saved)) <= set(map(id, place.read()))
            if not is_kept:
                raise self._recorder.refuse(_message(key), _FIX, where)

    def _judge(self, change: Change, reachable: _Reachable) -> None:
        """Refuse an overwritten value. A new entry is taken for a cache that the callee fills."""
        place, key = change.place, change.key
        is_named = isinstance(place, Cell) or reachable.names(key)
        if not is_named and (
            id(place.holder) in reachable.attribute_dicts or type(place) is Namespace
        ):
            return
        if id(place.holder) in self._made:  # It may be made anew on each call, so it is no cache.
            raise self._recorder.refuse(_message(key), _FIX)
        # The callee may set a variable too, as when a helper warns only once.
        is_its_own = isinstance(place, Variable | Cell) and any(
            place.name in assigned_variables(code) for code in reachable.codes()
        )
        if is_named and not is_its_own and not change.fills_a_gap and change.new is not ABSENT:
            raise self._recorder.refuse(_message(key), _FIX)
        self._additions.append(_Addition(place.as_it_is_now(), key, self._recorder.where()))

    def _check_attributes(self, module: nn.Module, place: Place) -> None:
        """Assignments to a leaf's attributes are replayed, but not its children, nor deletions."""
        if place.holder is module._modules:
            names = [change.key for change in self._changes(place)]
        elif module in self._assignments.owners:
            stored = (name for owner, name in self._assignments.stores if owner is module)
            names = [name for name in stored if not hasattr(module, name)]
        else:
            return
        if names:
            what = f"The model replaces or deletes `{type(module).__name__}.{names[0]}` in a leaf."
            raise self._recorder.refuse(what, "Trace through the leaf with inline=.")

    def _check_argument(self, callee: Any, module: nn.Module, reachable: _Reachable) -> None:
        """A box is handed a module that is traced through, where few assignments are replayed."""
        behind = self._behind(callee if isinstance(callee, FunctionType | type) else type(callee))
        names = {name for code in behind.codes() for name in mentioned_names(code)}
        names.update(*(mentioned_names(f.__code__) for f in methods_behind(type(module), *names)))
        children = [child for name, child in module.named_children() if name in names]
        for part in [module, *(inner for child in children for inner in child.modules())]:
            for change in self._changes(Entries(vars(part))):
                is_read = change.key in names or (
                    part is not module and reachable.names(change.key)
                )
                if is_read and not self._is_replayed(part, change.key):
                    raise self._recorder.refuse(_message(change.key), _FIX)

    def _is_replayed(self, module: nn.Module, name: Any) -> bool:
        return (module, name) in self._assignments.stores or (module, name) in self._stored_before

    def _changes(self, place: Place) -> list[Change]:
        """How a place differs from what the graph will find in it."""
        expected = self._left.get(place.key)
        if expected is None:
            expected = self._capture.dry_run.python.held(place)
        if expected is None:
            return []
        now, place.saved = place.saved, expected
        changes = changes_in(place) if place.has_changed() else []
        place.saved = now
        return [change for change in changes if not change.is_harmless]

    # What a call can reach.

    def _callees(self, op: str, target: Any, args: Any) -> list[Any]:
        """The user's code that a node runs, and the modules that it is handed."""
        if op == "call_module":
            module = self._capture.names.module_at(target)
            is_stock = type(module).__module__.startswith("torch.") and not module._modules
            return [] if is_stock else [module]
        if target is runtime.apply_function or target is runtime.call_hook:
            return [args[0]]
        if isinstance(target, Box):
            callee = getattr(target.body, "kind", target.body)
        elif isinstance(target, FunctionType) and is_user_file(target.__code__.co_filename):
            callee = target
        else:
            return []
        return [callee, *(arg for arg in args if isinstance(arg, nn.Module))]

    def _reachable_from(self, roots: list[Any]) -> tuple[_Reachable, dict[int, nn.Module | None]]:
        """What the roots lead to, and the ``id`` of each dict in there that is a module's own.

        That maps to the module if the dict holds attributes or children. The walk through code is
        the same for all leaves of a class, so it is made once.
        """
        data = list(visits([(None, root) for root in roots], {}, into=_has_plain_state))
        found, members = _collect(data), dict[int, nn.Module | None]()
        python = self._capture.dry_run.python
        for visit in data:
            if isinstance(visit.value, nn.Module) and not is_script_module(visit.value):
                state = vars(visit.value)
                members |= dict.fromkeys((id(state), id(state[CHILDREN])), visit.value)
                members |= dict.fromkeys(id(state[name]) for name in _MEMBER_DICTS)
            emptied = (holder for holder in visit.empty.values() if python.has_seen(holder))
            found.places.extend(Entries(h) if isinstance(h, dict) else Items(h) for h in emptied)
        values = (visit.value for visit in data)
        for code in {v if isinstance(v, FunctionType | type) else type(v): None for v in values}:
            behind = self._behind(code)
            found.places.extend(place.as_it_is_now() for place in behind.places)
            found.attribute_dicts.update(behind.attribute_dicts)
            found.functions.extend(behind.functions)
        return found, members

    def _behind(self, code: Any) -> _Reachable:
        """What a function or a class leads to."""
        if code not in self._behind_code:
            walk = visits(
                [(None, code)],
                {},
                code=True,
                into=lambda v: _has_plain_state(v) and not issubclass(type(v), nn.Module),
            )
            self._behind_code[code] = _collect(list(walk))
        return self._behind_code[code]


def _changed_names(places: Iterable[Place]) -> Iterator[str]:
    for place in places:
        for change in changes_in(place):
            name = place.name if isinstance(place, Variable | Cell) else change.key
            if type(name) is str and not change.is_harmless:
                yield name


def _collect(walk: list[Visit]) -> _Reachable:
    found = _Reachable([], set(), [])
    for visit in walk:
        if isinstance(visit.value, FunctionType):
            found.functions.append(visit.value)
        for place in visit.places:
            found.places.append(place)
            is_slots = isinstance(place, Slots)
            if is_slots or (type(place) is Entries and place.holder is not visit.value):
                found.attribute_dicts.add(id(place.holder))
    return found


def _has_plain_state(value: Any) -> bool:
    """Arrays, generators and tensors are too costly to compare at each call."""
    if issubclass(type(value), nn.Module):
        return not is_script_module(value)
    return not (issubclass(type(value), Tensor) or is_pickled(value))


def _message(key: Any) -> str:
    what = f"`{key}`" if key and isinstance(key, str) else "a variable"
    return f"The model changes {what} for this call to read."
