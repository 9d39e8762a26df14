"""Deal with Python state that a run of the model changed.

A cache or a lazy set-up settles: a second run changes nothing more and computes the same, so the
first graph is right for every call. Anything else, such as a counter, is refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from fxkit._errors import format_line
from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import LITERALS
from fxkit._objects.isolation import RandomState
from fxkit._objects.places import Entries, Items, Place
from fxkit._tracers.recording.current import (
    KEEP_WHOLE,
    StartAgain,
    is_model_code,
    recording,
    refusal,
)
from fxkit._tracers.recording.node_meta import CONTEXTS, constant_key, frozen
from fxkit._tracers.runs.attributes import Mode

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

_WARM_UP = " If this happens on the first call only, call the model once before you trace it."


def settled_runs(make_run: Callable[[Mode], Run], mode: Mode, asked: dict[Any, str]) -> list[Run]:
    """Run the model, and leave it as it was. The flags that it asks about go into ``asked``.

    There are two runs if the first may have sent the next down another path.
    """
    while True:
        with contextlib.suppress(StartAgain):
            return _settled_runs(make_run, mode, asked)


def _settled_runs(make_run: Callable[[Mode], Run], mode: Mode, asked: dict[Any, str]) -> list[Run]:
    runs = [run := make_run(mode)]
    capture, known_changes = run.capture, None
    try:
        with _generators_kept(run) as generators:
            run.execute()
            draws = generators.python_moved()
            changes = capture.snapshot.changes()
            _note_settings(run, changes)
            if changes or run.needs_second_look:
                _check_second_run(run, make_run, changes)
            elif run.may_part_next_time():
                runs.append(make_run(mode))
                runs[-1].execute()
            else:
                known_changes = changes
    finally:
        capture.snapshot.restore(known_changes)
        for one in runs:
            asked.update({key: line for key, line in one.state.asked.items() if key not in asked})
    if draws:
        _check_python_randomness(make_run(mode))
    return runs


@contextlib.contextmanager
def _generators_kept(run: Run) -> Iterator[RandomState]:
    """Rewinding is left out if it can be, since other threads draw from the same generators."""
    state = RandomState()
    try:
        yield state
    finally:
        if run.has_values or state.python_moved():
            state.restore()


@contextlib.contextmanager
def _undone(run: Run) -> Iterator[None]:
    """Put the generators and the model back afterwards."""
    try:
        with _generators_kept(run):
            yield
    finally:
        run.capture.snapshot.restore()


def _check_second_run(first: Run, make_run: Callable[[Mode], Run], changes: list[Place]) -> None:
    capture = first.capture
    later, second = capture.snapshot.again(), make_run(first.mode)
    second.previous = first
    second.execute()
    moving = []
    for place in later.changes():
        if _keeps_moving(second, place):
            moving.append(place)
        elif _holds_a_new_loss(second, place):
            warnings.warn(
                f"The model leaves a differentiable tensor in {_name(place)} on every call, and "
                "the graph does not. If a loss needs it, return it or assign it to an attribute.",
                stacklevel=1,
            )
    settled = first.state.stores.keys() - second.state.stores.keys()
    numbers: dict[Any, int] = {}
    is_same = _fingerprint(first, settled, numbers) == _fingerprint(second, settled, numbers)
    if moving:
        third = make_run(first.mode)
        third.previous = second
        watched = _Watched(moving, functools.partial(_keeps_moving, third))
        if line := _blame(third, watched):
            raise refusal(
                f"The model changes {watched.name} on every call, which a graph cannot replay.",
                line,
            )
    if not is_same and not changes:
        raise refusal(
            "The model uses a tensor that is made anew where no tracer can follow, such as in C++.",
            first.needs_second_look,
        )
    if not is_same:
        capture.snapshot.restore()
        watched = _Watched(changes, lambda place: True)
        line = _blame(make_run(first.mode), watched)
        raise refusal(
            f"The model's first call changes {watched.name}, so its second computes otherwise.",
            line,
            KEEP_WHOLE + _WARM_UP,
        )
    for key in settled:
        first.replaced_settings.pop(key, None)
        for node in first.state.stores.pop(key):
            first.graph.erase_node(node)


def _note_settings(run: Run, changes: list[Place]) -> None:
    """Note what a run has assigned where another one may have read a plain value."""
    for place in (one for one in changes if isinstance(one, Entries)):
        now = place.read()
        for key in place.changed_keys():
            if (place.owner, key) in run.state.stores:
                if not isinstance(place.saved.get(key), Tensor):
                    run.replaced_settings[place.owner, key] = place
            elif key in now and issubclass(type(now[key]), LITERALS):
                run.settings[place.key, key, constant_key(now[key])] = place


def check_independence(
    before: Callable[[], Run], make_run: Callable[[], Run], place: Place
) -> None:
    """Refuse a path that computes otherwise once another path has changed ``place``."""
    fresh, earlier, later = make_run(), before(), make_run()
    later.previous, numbers = earlier, dict[Any, int]()
    for runs in [fresh], [earlier, later]:
        with _undone(fresh):
            for run in runs:
                run.execute()
    settled = fresh.state.stores.keys() - later.state.stores.keys()
    _, expected, found = (_fingerprint(run, settled, numbers) for run in (earlier, fresh, later))
    if expected != found:
        watched = _Watched([place], lambda place: True)
        with _undone(fresh):
            line = _blame(before(), watched)
        raise refusal(
            f"One path of the model changes {watched.name}, and then another computes otherwise.",
            line,
            KEEP_WHOLE + _WARM_UP,
        )


def _keeps_moving(run: Run, place: Place) -> bool:
    """Whether a place holds something new that the graph does not put there."""
    if isinstance(place, Entries):
        now = place.read()
        owner = place.owner
        keys = [key for key in place.changed_keys() if (owner, key) not in run.state.stores]
        if any(key not in now or key not in place.saved for key in keys):
            return True
        pairs = [(place.saved[key], now[key]) for key in keys]
    elif isinstance(place, Items):
        pairs = [(place.saved, place.read())]
    else:
        return True
    return any(describe(old) != describe(new) or run.holds_data(new) for old, new in pairs)


def _holds_a_new_loss(run: Run, place: Place) -> bool:
    """It passes for a cache if no input affects it, as with a penalty on the weights."""
    if not isinstance(place, Entries):
        return False
    keys = (key for key in place.changed_keys() if (place.owner, key) not in run.state.stores)
    values = run.arguments.contents([place.read()[key] for key in keys])
    return any(isinstance(one, Tensor) and one.grad_fn is not None for one in values)


def _fingerprint(run: Run, settled: set[Any], numbers: dict[Any, int]) -> Any:
    """A number for each effect and for the output, equal in two runs if they compute the same."""
    equal = run.equivalents(settled)

    def leaf(value: Any) -> Any:
        return numbers[value] if isinstance(value, fx.Node) else constant_key(value)

    for node in run.graph.nodes:
        if node in equal:
            source = equal[node]
            numbers[node] = len(numbers) if source is None else numbers[source]
        else:
            modes = [one for one in node.meta.get(CONTEXTS, ()) if node.op != "get_attr"]
            key = node.op, node.target, frozen((node.args, node.kwargs), leaf), tuple(modes)
            numbers[node] = numbers.setdefault(key, len(numbers))
    dropped = {node for key in settled for node in run.state.stores.get(key, ())}
    return [
        numbers[node]
        for node in (*run.all_effects(), run.graph.output_node())
        if node not in dropped
    ]


class _Watched:
    """Tells, each time that it is asked, whether one of some places has changed since."""

    def __init__(self, places: list[Place], counts: Callable[[Place], bool]) -> None:
        self._counts = counts
        self._places = [place.as_it_is_now() for place in places]
        self.name = _name(places[0])

    def __call__(self) -> bool:
        changed = [place for place in self._places if place.has_changed() and self._counts(place)]
        if changed:
            self.name = _name(changed[0])
            self._places = [place.as_it_is_now() for place in self._places]
        return bool(changed)


def _name(place: Place) -> str:
    is_attribute = place.owner is not None and place.holder is vars(place.owner)
    keys = place.changed_keys() if isinstance(place, Entries) and is_attribute else []
    return "`" + ".".join([place.label, *keys[:1]]) + "`"


def _check_python_randomness(run: Run) -> None:
    state = RandomState()

    def has_drawn() -> bool:
        nonlocal state
        before, state = state, RandomState()
        return before.python_moved()

    with _undone(run):
        line = _blame(run, has_drawn)
    if line:
        raise refusal(
            "The model draws from Python's or NumPy's generator, which a graph would freeze.",
            line,
            "Use torch.rand, or pass the function in wrap= or its module in leaves=.",
        )


class _Found(BaseException):
    """Ends a run early. The model's own ``except Exception`` must not catch it."""


def _blame(run: Run, has_changed: Callable[[], bool]) -> str:
    """The first line of traced code that makes a change. Leaves and boxes repeat their own."""
    last: list[tuple[FrameType, int]] = []

    def look() -> bool:
        run.around_pauses = None
        with run.paused():
            found = has_changed()
        run.around_pauses = check, look
        return found

    def check() -> None:
        if look() and last:
            raise _Found(format_line(*last[0]))

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if not (recording() and is_model_code(frame)):
            return None
        if event != "call":
            check()
            is_return = event == "return" and frame.f_back and is_model_code(frame.f_back)
            place = frame.f_back if is_return and frame.f_back else frame
            last[:] = [(place, place.f_lineno)]
        return on_line

    run.around_pauses = check, look
    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        run.execute()
    except _Found as found:
        return str(found)
    finally:
        sys.settrace(before)
    return ""
