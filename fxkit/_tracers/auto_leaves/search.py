"""Trace again and again, each time with the leaves that the previous run has asked for.

A run notes an obstacle for each guard and refusal that a leaf would avoid, and goes on to its end.
So one round finds the leaves of all layers at once, and further rounds only go outwards::

    round 1   `is_unpadded(mask)` needs a guard on a tensor       it becomes a leaf
    round 2   `make_mask` branches on the bool that it returns    it becomes a leaf
    round 3   no obstacle is left                                 this trace is the result

Each round ends in a new leaf, in a leaf that is ruled out, or in fewer traced objects, so the
search ends. Its choices decide only how many inputs the graph takes: the last round is an ordinary
trace, with all of its guards and checks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import is_tensor, nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._compat.cpython import questions
from fxkit._errors import TraceError
from fxkit._tracers.auto_leaves.candidates import Candidates, holds_only_stock_layers
from fxkit._tracers.auto_leaves.side_effects import names_assigned_by
from fxkit._tracers.recording.call_stack import Scope
from fxkit._tracers.recording.errors import Leaf, Obstacle
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.search import Following, Search


class NextRound(BaseException):
    """Ends a round. It is no ``Exception``, so that nothing takes it for the model's failure."""


@dataclass
class _Choice:
    """Why a module or a function is a leaf."""

    name: str
    reason: str
    round: int
    #: Whether the trace fails without it. If not, it only saves guards.
    is_required: bool = False
    #: The lengths and numbers that those guards fixed.
    fixed_numbers: set[int] = field(default_factory=set)


class LeafSearch(Search):
    """The state that outlasts the rounds. If it is not on, it only names leaves for messages.

    ``Search`` documents the methods that this class overrides.
    """

    def __init__(self, is_on: bool, is_inlined: Callable[[Any], bool]) -> None:
        self.is_on, self._is_inlined = is_on, is_inlined
        self.following = Following.ALL if is_on else Following.NOTHING
        self._chosen: dict[Any, _Choice] = {}
        self._unfit: set[Any] = set()
        self._round = 0
        #: The boxes of the chosen functions, and the function behind the body of each.
        self._boxes, self._by_body = dict[Any, Registry](), dict[Any, Any]()
        #: The leaves, also the user's, that have returned ``None``.
        self._gave_none: set[Any] = set()
        self.begin_round()

    def begin_round(self) -> None:
        """Get ready for a trace. The model's functions have their own code again by now."""
        self._round += 1
        for leaf in self._chosen:
            if not (isinstance(leaf, nn.Module) or leaf in self._boxes):
                self._boxes[leaf] = Registry(leaf)
                self._by_body[self._boxes[leaf][leaf].body] = leaf
        self.may_follow_less = False
        self._candidates: Candidates | None = None
        #: The chosen leaves that have been called, each with the names that it may assign.
        self._called: dict[Any, set[str]] = {}
        #: Those whose calls failed, each with the error.
        self._failed: dict[Any, Exception] = {}

    # What the tracer asks.

    def registry(self) -> Registry:
        return Registry(*(self._boxes[leaf] for leaf in self._chosen if leaf in self._boxes))

    def is_chosen(self, module: nn.Module) -> bool:
        return module in self._chosen

    def only_saves_guards(self, box: Box[..., Any]) -> bool:
        choice = self._chosen.get(self._leaf_behind(box))
        return choice is not None and not choice.is_required

    def note_call(self, callee: Any, arguments: Iterable[Any], has_values: bool) -> None:
        if (leaf := self._leaf_behind(callee)) in self._chosen:
            assigned = names_assigned_by(
                callee.body if isinstance(callee, Box) else leaf, arguments, has_values
            )
            self._called.setdefault(leaf, set()).update(assigned)

    def note_failure(self, callee: Any, error: Exception) -> None:
        if (leaf := self._leaf_behind(callee)) in self._chosen:
            self._failed[leaf] = error

    def reasons(self) -> dict[str, str]:
        """The reason for each leaf that the latest round has called, by its name."""
        return {self._chosen[leaf].name: self._chosen[leaf].reason for leaf in self._called}

    def _leaf_behind(self, callee: Any) -> Any:
        return self._by_body.get(callee.body) if isinstance(callee, Box) else callee

    # What runs ask.

    def leaf_for(
        self, capture: Capture, scopes: Sequence[Scope], is_other_mode: bool
    ) -> Leaf | None:
        self._candidates = self._candidates or Candidates(capture, self._is_inlined)
        for name, found in self._candidates.around(scopes):
            # A function that only saves guards is traced through if its call has no inputs.
            targets = tuple(self._by_body.get(target, target) for target in found)
            if not any(map(self._is_exhausted, targets)):
                is_large = isinstance(found[0], nn.Module) and not holds_only_stock_layers(found[0])
                return None if is_other_mode and is_large else Leaf(name, targets)
        return None

    def _is_exhausted(self, leaf: Any) -> bool:
        return leaf in self._unfit or (leaf in self._chosen and self._chosen[leaf].is_required)

    def may_give_none(self, callee: Any, gives_none: bool = False) -> bool:
        if gives_none:
            self._gave_none.add(callee)
        code = _code_of(callee)
        return callee in self._gave_none or (code is not None and questions.may_return_none(code))

    def may_vary_in_length(self, callee: Any, result: Sequence[Any]) -> bool:
        choice, code = self._chosen.get(self._leaf_behind(callee)), _code_of(callee)
        if code is None or questions.returns_fixed_length(code):
            return False
        if type(result) is list and (questions.has_loop(code) or not any(map(is_tensor, result))):
            return True
        return choice is not None and len(result) in choice.fixed_numbers

    def after_run(
        self, capture: Capture, obstacles: Sequence[Obstacle], changed: dict[Any, set[str]]
    ) -> None:
        if not self.is_on:
            return
        # A leaf whose call was refused can stay where the call around it takes over.
        unfit = {
            leaf
            for leaf, error in self._failed.items()
            if not (isinstance(error, TraceError) and obstacles)
        }
        for callee, names in changed.items():
            self._called.get(self._leaf_behind(callee), set()).update(names)
        if not obstacles:  # By now, the code that was traced is what will be.
            mentioned = capture.functions.mentioned_names
            unfit |= {leaf for leaf, names in self._called.items() if names and names & mentioned()}
        for obstacle in obstacles:
            self._choose(obstacle)
        self._rule_out(unfit)
        if obstacles or unfit:
            raise NextRound

    def follow_less(self) -> None:
        self._start_over()
        raise NextRound

    def _start_over(self) -> None:
        self.following = Following(self.following - 1)
        self._chosen.clear()
        self._unfit.clear()

    # Decisions.

    def _choose(self, obstacle: Obstacle) -> None:
        for target in obstacle.leaf.targets:
            new = _Choice(obstacle.leaf.name, obstacle.reason, self._round)
            choice = self._chosen.setdefault(target, new)
            choice.is_required |= obstacle.guard is None or choice.round < self._round
            if obstacle.guard is not None and type(number := obstacle.guard.args[2]) is int:
                choice.fixed_numbers.add(number)

    def _rule_out(self, leaves: set[Any]) -> None:
        self._unfit |= leaves
        for leaf in leaves:
            self._chosen.pop(leaf, None)

    def retreat(self) -> bool:
        """The trace is refused where no leaf can help. Undo something that may be the cause.

        That is a ``TracedObject``, or the latest of the leaves that only save guards, since a graph
        with guards is better than none. Returns whether there was anything to undo.
        """
        if self.may_follow_less:
            self._start_over()
            return True
        rounds = {leaf: item.round for leaf, item in self._chosen.items() if not item.is_required}
        latest = max(rounds.values(), default=0)
        self._rule_out({leaf for leaf in rounds if rounds[leaf] == latest})
        return bool(rounds)


def _code_of(callee: Any) -> CodeType | None:
    """The code behind a module, a box or any other target of a node."""
    if isinstance(callee, nn.Module | Box):
        callee = callee.body if isinstance(callee, Box) else callee.forward
    return getattr(inspect.unwrap(callee), "__code__", None)
