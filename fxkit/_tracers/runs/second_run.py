"""Judge the Python state that a run has left behind, by what a second call makes of it.

::

    if self.table is None: self.table = torch.arange(4)   # A second run computes the same: fine.
    self.calls += 1                                       # It changes again: refused.
    if self.first is None: self.first = x.mean()          # It computes otherwise: refused.
    self.scheduler.previous = x                           # It is set before it is read: replayed.

``_objects.state_changes`` says what has changed. A change that it does not ignore is accepted only
if a second run changes nothing that the graph does not, and computes the same. Then the first
graph is right for every call. Each function here is given the runs that it needs by ``schedule``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor, fx

from fxkit._compat.patching import ABSENT
from fxkit._graph.runtime.guards import describe
from fxkit._objects.isolation import RandomState
from fxkit._objects.places import Entries, Items, Place
from fxkit._objects.python_state import PythonState
from fxkit._objects.state_changes import Change, changes_in
from fxkit._objects.structure import LITERALS, is_structure
from fxkit._tracers.recording.node_meta import CONTEXTS, HELPER, arguments_key, constant_key
from fxkit._tracers.runs.attributes import Attribute
from fxkit._tracers.runs.run import Run


def is_replayed(run: Run, change: Change) -> bool:
    """Whether the run's graph makes this change too."""
    for owner, names in run.capture.lessons.reset_objects.values():
        if change.place.holder is vars(owner):
            return change.key in names and change.new is not ABSENT
    return change.is_attribute and (change.place.owner, change.key) in run.assignments.stores


def reset_objects(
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


def settled_attributes(first: Run, later: Run) -> set[Attribute]:
    """The attributes that a first call stores and a later one does not: caches."""
    return first.assignments.stores.keys() - later.assignments.stores.keys()


def compute_the_same(first: Run, later: Run) -> bool:
    """Whether ``later``, which found what its previous run left, agrees with a first call."""
    settled, numbers = settled_attributes(first, later), dict[Hashable, int]()
    if later.previous is not None and later.previous is not first:
        _number_nodes(later.previous, settled, numbers)
    return _number_nodes(first, settled, numbers) == _number_nodes(later, settled, numbers)


def _number_nodes(run: Run, settled: Collection[Attribute], numbers: dict[Any, int]) -> list[int]:
    """Give equal numbers to nodes that compute the same, and return those of the run's results.

    A value that comes out of a cache gets the number of the node that put it there.
    """
    equivalents = run.equivalents(settled)
    for node in run.graph.nodes:
        if node in equivalents:
            source = equivalents[node]
            numbers[node] = len(numbers) if source is None else numbers[source]
        else:
            contexts = () if node.op == "get_attr" else node.meta.get(CONTEXTS, ())
            arguments = arguments_key((node.args, node.kwargs), numbers.__getitem__)
            key = node.op, node.target, arguments, contexts
            numbers[node] = numbers.setdefault(key, len(numbers))
    dropped = {node for key in settled for node in run.assignments.stores.get(key, ())}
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
    for attribute in settled_attributes(first, second):
        for node in first.assignments.stores.pop(attribute):
            first.graph.erase_node(node)


def plain_settings(run: Run, changes: list[Change]) -> dict[Hashable, Place]:
    """The places that a run has assigned, and in which another path may have read a plain value."""
    found: dict[Hashable, Place] = {}
    for change in changes:
        is_plain = isinstance(change.place, Entries) and issubclass(type(change.new), LITERALS)
        if not isinstance(change.old, Tensor) if is_replayed(run, change) else is_plain:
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
        self._state = RandomState()

    def __call__(self) -> bool:
        before, self._state = self._state, RandomState()
        return before.python_moved()
