"""Decide how often the model runs, and merge the graphs of those runs.

For each example, in each mode that the model asks about, ``Schedule.settled_runs`` makes:

====  ===========================================================================================
runs  when
====  ===========================================================================================
1     always
+1    if that changed Python state, used a tensor of unknown origin, or set a buffer that it tests
+1    if the second changed state again, or if Python's generator moved: was it a leaf that did?
+1    if the model was given a ``TracedObject``, which only ``auto_leaves`` does: did that matter?
====  ===========================================================================================

Two paths of which one sets what the other does not cost three more, to see that they do not affect
each other. A refusal costs one more, for its line. A ``StartAgain`` repeats all that came before
it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxkit._compat.dispatch import version
from fxkit._errors import TraceError
from fxkit._graph.module import ROOT
from fxkit._graph.shared_state import SHARED_STATE, CachedWeight, SharedState, Watched
from fxkit._recording.listener import KEEP_WHOLE, StartAgain
from fxkit._recording.recorder import drop_unused_helpers
from fxkit._state.changes import Change
from fxkit._state.places import Place
from fxkit._state.reads import Reads
from fxkit._state.thread import this_thread
from fxkit._state.walk import walk
from fxkit._tracers import second_run
from fxkit._tracers.assembly import Copies
from fxkit._tracers.auto_leaves import Following
from fxkit._tracers.capture import AskedFlags, Capture, Mode
from fxkit._tracers.example_run import ExampleRun
from fxkit._tracers.joining import ModeFlag, merge_examples, merge_modes
from fxkit._tracers.run import MakeRun, Run
from fxkit._tracers.second_run import DrawWatch, PlaceWatch

_WARM_UP = (
    f"{KEEP_WHOLE} If this happens on the first call only, call the model once before you trace it."
)
_PYTHON_DRAWS = "Use torch.rand, or pass the function in wrap= or its module in leaves=."


class _Path(NamedTuple):
    """One example in one mode."""

    make_run: MakeRun
    mode: Mode
    settings: dict[Hashable, Place]


def record_alone(capture: Capture, make_run: MakeRun, *, is_trial: bool) -> fx.Graph:
    """The graph of one run in the present mode, which is only to be looked at.

    A trial is a call that the user has not asked for, so it needs no leaves.
    """
    with _undoing(capture):
        run = make_run(capture.given_mode, None)
        if is_trial:
            run.execute()
        return run.graph if is_trial else _executed(run).graph


class Schedule:
    """The runs of one attempt at a trace."""

    def __init__(self, capture: Capture, examples: Sequence[MakeRun]) -> None:
        capture.asked = AskedFlags()  # A trial may have asked.
        self._capture, self._examples = capture, examples
        self._given = capture.given_mode
        self._paths: list[_Path] = []
        self._runs: list[Run] = []
        #: For each mode its graph, or the error that it failed with.
        self._outcomes: dict[Mode, fx.Graph | Exception] = {}

    def record(self) -> fx.Graph:
        """The graph for all examples in all modes. The model is as it was afterwards."""
        capture = self._capture
        self._outcomes[self._given] = self._graph_in(self._given)
        if capture.flags.train_does_more:
            for module in capture.flags.with_own_train:
                capture.asked.lines.setdefault(module, capture.first_line)
        while mode := self._next_mode():
            try:
                is_wanted = capture.tracer.traces_all_modes
                self._outcomes[mode] = self._graph_in(mode) if is_wanted else TraceError()
            except Exception as error:  # Such as a loss that needs labels: that mode gets a guard.
                self._outcomes[mode] = error
        self._check_assumptions()
        self._check_independence()
        flags = [
            ModeFlag(
                capture.names.modules[flag] if isinstance(flag, torch.nn.Module) else None, line
            )
            for flag, line in capture.asked.lines.items()
        ]
        graphs = {self._pattern(mode): outcome for mode, outcome in self._outcomes.items()}
        return merge_modes(capture.editor, flags, graphs, capture.asked.are_combined)

    # Modes.

    def _pattern(self, mode: Mode) -> str:
        """A ``t`` or an ``f`` for each flag that the model has asked about so far."""
        flags = (self._capture.flags.value(mode, flag) for flag in self._capture.asked.lines)
        return "".join("t" if flag else "f" for flag in flags)

    def _next_mode(self) -> Mode | None:
        """A mode in which the model would get other answers than in any so far."""
        known = set(map(self._pattern, self._outcomes))
        for grad in (self._given.grad, not self._given.grad):
            for train in (None, True, False):
                if self._pattern(Mode(train, grad)) not in known:
                    return Mode(train, grad)
        return None

    def _graph_in(self, mode: Mode) -> fx.Graph:
        runs = [run for make_run in self._examples for run in self.settled_runs(make_run, mode)]
        self._runs += runs
        graph = merge_examples(self._capture.editor, [run.graph for run in runs])
        drop_unused_helpers(list(graph.nodes))
        return graph

    # One example in one mode.

    def settled_runs(self, make_run: MakeRun, mode: Mode) -> list[Run]:
        """The runs whose graphs hold for every call: one, or two if a second takes another path."""
        dry_run = self._capture.dry_run
        with _undoing(self._capture):
            runs = [first := _executed(make_run(mode, None))]
            has_drawn, changes = dry_run.draws.from_python, dry_run.changes()
            if changes or first.unexplained_line():
                self._check_second_call(make_run, first, changes)
            elif first.may_part_next_time():
                runs.append(_executed(make_run(mode, None)))
        if isinstance(first, ExampleRun) and first.values.has_stand_ins:
            _check_traced_objects(make_run, first)
        if has_drawn:
            self._check_draws(make_run, mode)
        self._paths.append(_Path(make_run, mode, second_run.plain_settings(first, changes)))
        return runs

    def _check_second_call(self, make_run: MakeRun, first: Run, changes: list[Change]) -> None:
        for change in changes:
            made = (part for part in walk(change.new) if part not in self._capture.dry_run)
            if any(isinstance(part, torch.nn.Parameter) for part in made):
                self._capture.dry_run.undo()
                last, what = make_run(first.mode, None), "The model makes new weights in `{}`."
                raise self._refusal(last, PlaceWatch(last, [change.place]), what, _WARM_UP)
        mode, between = first.mode, self._capture.dry_run.python.again()
        second = _executed(make_run(mode, first))
        ongoing = second_run.ongoing_places(second, between)
        is_same = second_run.compute_the_same(first, second)

        lessons = self._capture.lessons
        found = second_run.objects_set_up_anew(second, ongoing, changes) if is_same else {}
        if new := found.keys() - lessons.reset_objects.keys():
            lessons.reset_objects |= {key: found[key] for key in new}
            raise StartAgain
        if ongoing:
            third = make_run(mode, second)
            watch = PlaceWatch(third, ongoing, functools.partial(second_run.is_ongoing, third))
            if second_run.is_changed_by_traced_code(third, watch):
                last = make_run(mode, third)
                watch = PlaceWatch(last, ongoing, functools.partial(second_run.is_ongoing, last))
                what = "The model changes `{}` on every call, which a graph cannot replay."
                raise self._refusal(last, watch, what, KEEP_WHOLE)
        if not is_same and not changes:
            what = "The model uses a tensor that is made anew where no tracer can follow."
            line, scopes = first.unexplained_line() or ("", [])
            error = first.recorder.obstacles.refusal(what, line, KEEP_WHOLE, scopes)
            _report_obstacles(first)
            raise error
        if not is_same:
            self._capture.dry_run.undo()
            last = make_run(mode, None)
            watch = PlaceWatch(last, [change.place for change in changes])
            what = "The model's first call changes `{}`, so its second computes otherwise."
            raise self._refusal(last, watch, what, _WARM_UP)
        self._note_cached_weights(first, second, changes)
        second_run.drop_cache_stores(first, second)

    def _note_cached_weights(self, first: Run, second: Run, changes: list[Change]) -> None:
        """The graph computes a cache anew on each call, which is right until its weights change."""
        capture = self._capture
        owner = next(
            (change.place.owner for change in changes if change.place.owner is not None), None
        )
        training = capture.flags.value(first.mode, owner) if owner in capture.asked.lines else None
        capture.cached_weights += [
            CachedWeight(name, tensor, owner, training)
            for name in second.cached_from(second_run.cache_attributes(first, second))
            for tensor in walk(operator.attrgetter(name)(capture.names.root))
            if isinstance(tensor, torch.Tensor)
        ]

    def _check_draws(self, make_run: MakeRun, mode: Mode) -> None:
        with _undoing(self._capture):
            is_frozen = second_run.is_changed_by_traced_code(make_run(mode, None), DrawWatch())
        if is_frozen:
            what = "The model draws from Python's or NumPy's generator, which a graph would freeze."
            with _undoing(self._capture):
                raise self._refusal(make_run(mode, None), DrawWatch(), what, _PYTHON_DRAWS)

    def _refusal(self, run: Run, watch: PlaceWatch | DrawWatch, what: str, fix: str) -> TraceError:
        """Execute a run to find the line of a change, whose name fills the braces in ``what``."""
        obstacles = run.recorder.obstacles
        errors = [
            obstacles.refusal(what.format(culprit.name), culprit.line, fix, culprit.scopes)
            for culprit in second_run.find_lines(run, watch, lambda: getattr(watch, "name", ""))
        ]
        _report_obstacles(run)
        return errors[0]

    # Between paths.

    def _check_assumptions(self) -> None:
        """Start again if one path stores an attribute that another took for fixed."""
        stored = {attribute for run in self._runs for attribute in run.assignments.stores}
        fixed = {attribute for run in self._runs for attribute in run.assignments.taken_for_fixed}
        if misjudged := (stored & fixed) - self._capture.lessons.varying:
            self._capture.lessons.varying |= misjudged
            raise StartAgain

    def _check_independence(self) -> None:
        """Refuse a path that computes otherwise after another path has run.

        If one of the two is in a mode that was not asked for, it is enough to guard that mode.
        """
        for earlier, later in itertools.product(self._paths, repeat=2):
            keys = earlier.settings.keys() - later.settings.keys()
            modes = {earlier.mode, later.mode}
            has_failed = any(isinstance(self._outcomes[mode], Exception) for mode in modes)
            # What `train` assigns, it assigns again on the way to the other mode.
            is_reset = (
                self._capture.flags.train_does_more and earlier.mode.train != later.mode.train
            )
            try:
                if keys and not has_failed and not is_reset:
                    self._check_pair(earlier, later, [earlier.settings[key] for key in keys])
            except TraceError as error:
                if modes == {self._given}:
                    raise
                self._outcomes[earlier.mode if later.mode == self._given else later.mode] = error

    def _check_pair(self, earlier: _Path, later: _Path, places: list[Place]) -> None:
        with _undoing(self._capture):
            alone = _executed(later.make_run(later.mode, None))
        with _undoing(self._capture):
            before = _executed(earlier.make_run(earlier.mode, None))
            after = _executed(later.make_run(later.mode, before))
        if not second_run.compute_the_same(alone, after):
            what = "One path of the model changes `{}`, and then another computes otherwise."
            with _undoing(self._capture):
                run = earlier.make_run(earlier.mode, None)
                raise self._refusal(run, PlaceWatch(run, places), what, _WARM_UP)


def _executed(run: Run) -> Run:
    try:
        run.execute()
    except TraceError:
        _report_obstacles(run)
        raise
    _report_obstacles(run)
    if written := set[str]().union(*run.leaf_state.changed_names.values()):
        for name in sorted(written & run.capture.functions.mentioned_names()):
            what = f"A leaf or a box assigns `{name}`, and a graph would not read the new value."
            raise run.recorder.refuse(what, "Return the value from that call instead.")
    return run


def _report_obstacles(run: Run) -> None:
    """Start again if the run has shown that ``auto_leaves`` needs other leaves."""
    changed, mentioned = run.leaf_state.changed_names, run.capture.functions.mentioned_names
    run.capture.search.after_run(run.recorder.obstacles.found, changed, mentioned)


def _check_traced_objects(make_run: MakeRun, run: Run) -> None:
    """Run the model on plain values too, in case unseen code has told the two apart."""
    plain = make_run(run.mode, None)
    plain.following = Following.NOTHING
    with _undoing(run.capture), contextlib.suppress(TraceError):
        plain.execute()
        if second_run.make_the_same_calls(run, plain):
            return
    run.capture.search.follow_less()


@contextlib.contextmanager
def _undoing(capture: Capture) -> Iterator[None]:
    """Put the model, its inputs and the generators back after a block."""
    try:
        yield
    finally:
        capture.dry_run.undo()


# What a trace has read of its model, for the check that its graph makes before each call.


def shared_state_of(capture: Capture, copies: Copies) -> SharedState:
    """The check for a finished trace. The model must be as it was before it."""
    ran, modules, twins = capture.functions.ran, capture.names.modules, copies.twins
    if this_thread.ran is not None:
        this_thread.ran.update(ran)
    # What the model's own calls change has been judged: it is a cache, or the graph changes it too.
    ignored = capture.dry_run.undone | {
        (id(vars(module)), name)
        for module in modules
        for name in (*capture.leaf_attributes.get(type(module), ()), "training")
    }
    roots = [capture.model if capture.is_module_call else capture.function]
    leaves = {id(module) for module in modules if module not in twins}
    watched = [Watched(roots, Reads(roots, ran, ignored=ignored, leaves=leaves), _REMEDY, True)]

    def is_copied(value: Any) -> bool:
        return value in twins if isinstance(value, nn.Module) else isinstance(value, _CONTAINERS)

    if copies.passed:
        reads = Reads(copies.passed, None, copied=is_copied, ignored=ignored)
        watched.append(Watched(copies.passed, reads, _REMEDY, True))
    cached = [
        replace(weight, filled_at=version(weight.tensor)) for weight in capture.cached_weights
    ]
    pairs = list(twins.items())
    for graph in capture.opened:  # One that was traced through has read a model of its own.
        if inner := vars(graph).get(SHARED_STATE):
            inner.check()
            watched, cached = [*watched, *inner.watched], [*cached, *inner.cached]
            copy_of = twins | {vars(graph)[ROOT]: twins.get(graph, graph)}
            pairs += [(module, copy_of.get(twin, twin)) for module, twin in inner.twins]
    return SharedState(
        tuple(watched), tuple(pairs), checks_afterwards=capture.calls_python, cached=tuple(cached)
    )


_REMEDY = "capture the model"
_CONTAINERS = dict, list, set
