"""Judge the Python state that a run has left behind, by what a second call makes of it.

::

    if self.table is None: self.table = torch.arange(4)   # A second run computes the same: fine.
    self.calls += 1                                       # It changes again: refused.
    if self.first is None: self.first = x.mean()          # It computes otherwise: refused.
    self.scheduler.previous = x                           # It is set before it is read: replayed.

``_state.changes`` says what has changed. A change that it does not ignore is accepted only
if a second run changes nothing that the graph does not, and computes the same. Then the first
graph is right for every call. ``Schedule._check_second_call`` makes the runs and gives the verdict,
from the answers of the functions here. ``attributes`` replays assignments, and ``leftovers`` says
when a cached value may stand for its computation.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxkit._compat.patching import ABSENT
from fxkit._errors import format_line
from fxkit._graph.runtime import describe
from fxkit._recording.call_stack import Scope
from fxkit._recording.recorder import CONTEXTS, HELPER, arguments_key, constant_key
from fxkit._state.changes import Change, PythonState, changes_in
from fxkit._state.isolation import RandomState
from fxkit._state.places import Entries, Items, Place
from fxkit._state.structure import LITERALS, is_structure
from fxkit._tracers.attributes import Attribute
from fxkit._tracers.run import Run


def is_replayed(run: Run, change: Change) -> bool:
    """Whether the run's graph makes this change too."""
    for owner, names in run.capture.lessons.reset_objects.values():
        if change.place.holder is vars(owner):
            return change.key in names and change.new is not ABSENT
    return change.is_attribute and (change.place.owner, change.key) in run.assignments.stores


def objects_set_up_anew(
    run: Run, ongoing: list[Place], changes: list[Change]
) -> dict[int, tuple[Any, list[str]]]:
    """The plain objects in whose attributes each call leaves tensors, as a sampler's scheduler.

    If a second call computes the same, it has set them up anew, and the graph can do so too.
    """
    found = {}
    for place in ongoing:
        owner = run.capture.dry_run.python.object_of(place)
        if is_structure(owner) and getattr(owner, "__dict__", None) is place.holder:
            again = changes_in(place)
            both = [*(change for change in changes if change.place.holder is place.holder), *again]
            if any(run.arguments.holds_traced(change.new) for change in again):
                found[id(owner)] = owner, list(dict.fromkeys(change.key for change in both))
    return found


def is_ongoing(run: Run, change: Change) -> bool:
    """Whether a later call has left something new, and not just an equal constant made anew."""
    if change.is_harmless or is_replayed(run, change):
        return False
    if (
        not isinstance(change.place, Entries | Items)
        or change.old is ABSENT
        or change.new is ABSENT
    ):
        return True
    return describe(change.old) != describe(change.new) or run.arguments.holds_traced(change.new)


def ongoing_places(second: Run, between: PythonState) -> list[Place]:
    """The places that the second run has changed again. ``between`` is from after the first."""
    changed = between.changed_places()
    return [place for place in changed if any(is_ongoing(second, c) for c in changes_in(place))]


def cache_attributes(first: Run, later: Run) -> set[Attribute]:
    """The attributes that a first call stores and a later one does not: caches."""
    return first.assignments.stores.keys() - later.assignments.stores.keys()


def compute_the_same(first: Run, later: Run) -> bool:
    """Whether ``later``, which found what its previous run left, agrees with a first call."""
    caches, numbers = cache_attributes(first, later), dict[Hashable, int]()
    if later.previous is not None and later.previous is not first:
        _number_nodes(later.previous, caches, numbers)
    return _number_nodes(first, caches, numbers) == _number_nodes(later, caches, numbers)


def _number_nodes(run: Run, caches: Collection[Attribute], numbers: dict[Any, int]) -> list[int]:
    """Give equal numbers to nodes that compute the same, and return those of the run's results.

    A value that comes out of a cache gets the number of the node that put it there.
    """
    equivalents = run.equivalents(caches)
    for node in run.graph.nodes:
        if node in equivalents:
            source = equivalents[node]
            numbers[node] = len(numbers) if source is None else numbers[source]
        else:
            contexts = () if node.op == "get_attr" else node.meta.get(CONTEXTS, ())
            arguments = arguments_key((node.args, node.kwargs), numbers.__getitem__)
            key = node.op, node.target, arguments, contexts
            numbers[node] = numbers.setdefault(key, len(numbers))
    dropped = {node for key in caches for node in run.assignments.stores.get(key, ())}
    results: list[fx.Node] = [*run.effects(), run.graph.output_node()]
    return [numbers[node] for node in results if node not in dropped]


def make_the_same_calls(first: Run, second: Run) -> bool:
    """Whether two runs compute the same tensors by the same calls, and return the same.

    An argument may be a node in one and a constant in the other.
    """

    def calls_of(run: Run) -> list[fx.Node]:
        nodes = (node for node in run.graph.nodes if HELPER not in node.meta)
        return [node for node in nodes if "tensor_meta" in node.meta or node.op == "output"]

    def agree(left: Any, right: Any) -> bool:
        if isinstance(left, fx.Node) and isinstance(right, fx.Node):
            return left not in twins or twins[left] is right or right not in twins.values()
        if isinstance(left, fx.Node) or isinstance(right, fx.Node):
            return True
        if type(left) is type(right) and isinstance(left, tuple | list | dict):
            parts = (
                list(side.values() if isinstance(side, dict) else side) for side in (left, right)
            )
            return len(left) == len(right) and all(map(agree, *parts))
        return isinstance(left, slice) or constant_key(left) == constant_key(right)

    ours, theirs = calls_of(first), calls_of(second)
    twins = dict(zip(ours, theirs, strict=False))
    return len(ours) == len(theirs) and all(
        (left.target, left.meta.get("tensor_meta")) == (right.target, right.meta.get("tensor_meta"))
        and agree((left.args, left.kwargs), (right.args, right.kwargs))
        for left, right in twins.items()
    )


def drop_cache_stores(first: Run, second: Run) -> None:
    """The graph computes a cached value on each call, and so need not store it."""
    for attribute in cache_attributes(first, second):
        for node in first.assignments.stores.pop(attribute):
            first.graph.erase_node(node)


def plain_settings(run: Run, changes: list[Change]) -> dict[Hashable, Place]:
    """The places that a run has assigned, and in which another path may have read a plain value."""
    found: dict[Hashable, Place] = {}
    for change in changes:
        is_plain = isinstance(change.place, Entries) and issubclass(type(change.new), LITERALS)
        is_stored = is_replayed(run, change)
        if (is_stored and not isinstance(change.old, Tensor)) or (is_plain and not is_stored):
            found[change.place.key, change.key, is_plain and repr(change.new)] = change.place
    return found


class PlaceWatch:
    """Tells, each time that it is called, whether one of some places has changed since.

    It also watches what the run stores there, since a leaf may make a list that traced code fills.
    """

    def __init__(
        self, run: Run, places: list[Place], counts: Callable[[Change], bool] = lambda _: True
    ) -> None:
        self._run, self._counts = run, counts
        self._places = {place.key: place.as_it_is_now() for place in places}
        #: What the user calls the first thing that has changed.
        self.name = places[0].label

    def __call__(self) -> bool:
        changed = [place for place in self._places.values() if place.has_changed()]
        changes = [change for place in changed for change in changes_in(place)]
        self._places |= {place.key: place.as_it_is_now() for place in changed}
        for stored in changes:
            if not is_replayed(self._run, stored):
                for place in self._run.capture.dry_run.python.new_places([stored.new]):
                    place.label = stored.name
                    self._places.setdefault(place.key, place)
        change = next(filter(self._counts, changes), None)
        if change is not None:
            self.name = change.name if change.is_attribute else change.place.label
        return change is not None


class DrawWatch:
    """Tells, each time that it is called, whether Python's or NumPy's generator has moved since."""

    def __init__(self) -> None:
        self._state = RandomState(()).python

    def __call__(self) -> bool:
        before, self._state = self._state, RandomState(()).python
        return any(self._state[name] != state for name, state in before.items())


# Find out whether traced code makes a change, or a leaf or a box, and on which line.
#
# A leaf that counts its calls goes on counting when the graph runs. Traced code that counts is
# frozen. Both leave the same change behind, so the model is run once more, and the state is looked
# at whenever the run pauses or resumes: what changes during a pause is not the traced code's doing.
#
# That alone decides a refusal. Only then does a last run use `sys.settrace` to name the line.


#: Says whether something has changed since it was last called.
HasChanged = Callable[[], bool]


class Culprit(NamedTuple):
    """The line that makes a change, and the calls that it is in, innermost first."""

    line: str
    scopes: list[Scope]
    #: What the user calls the thing that it changes.
    name: str = ""


class _Found(BaseException):
    """Ends a run early. The model's own ``except Exception`` must not catch it."""


def is_changed_by_traced_code(run: Run, has_changed: HasChanged) -> bool:
    """Execute a run, and tell whether a change falls outside its pauses."""
    before_pauses: list[bool] = []
    # The second call, as a pause ends, only forgets what a leaf has changed.
    run.recorder.observers.around_pauses = lambda: before_pauses.append(has_changed()), has_changed
    run.execute()  # It ends with a pause, in which it adds its output.
    return any(before_pauses)


def find_lines(run: Run, has_changed: HasChanged, name: Callable[[], str]) -> list[Culprit]:
    """Execute a run up to the first line of traced code that makes a change.

    ``name()`` says what has changed. For ``auto_leaves`` the run goes on, and finds all such lines.
    """
    recorder, observers = run.recorder, run.recorder.observers
    latest, is_found = Culprit(run.capture.first_line, []), False
    found: list[Culprit] = []

    def look() -> None:
        nonlocal is_found
        is_found = is_found or has_changed()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal latest, is_found
        if not observers.is_on() or not recorder.stack.is_model_frame(frame):
            return None
        if event != "call":
            with recorder.paused():  # This calls `look`.
                pass
            if is_found:
                found.append(latest._replace(name=name()))
                is_found = False
                if not run.capture.search.is_on:
                    raise _Found
            if event == "return" and frame.f_back and recorder.stack.is_model_frame(frame.f_back):
                frame = frame.f_back
            latest = Culprit(format_line(frame, frame.f_lineno), recorder.stack.scopes(frame))
        return on_line

    observers.around_pauses = look, has_changed
    debugger = sys.gettrace()
    sys.settrace(on_line)
    try:
        run.execute()
    except _Found:
        pass
    finally:
        sys.settrace(debugger)
    return found or [latest._replace(name=name())]
