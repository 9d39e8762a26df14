"""Trace again and again, each time with the leaves that the previous run has asked for.

A run notes an obstacle for each guard and refusal that a leaf would avoid, and goes on to its end.
So one round finds the leaves of all layers at once, and further rounds only go outwards::

    round 1   `is_unpadded(mask)` needs a guard on a tensor       it becomes a leaf
    round 2   `make_mask` branches on the bool that it returns    it becomes a leaf
    round 3   no obstacle is left                                 this trace is the result

Each round ends in a new leaf, in a leaf that is ruled out, or in fewer traced objects. The search's
 choices decide only how many inputs the graph takes: the last round is an ordinary
trace, with all of its guards and checks.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._boxes.stand_ins import mark_on
from fxkit._compat import bytecode
from fxkit._compat.bytecode import assigned_attributes, assigned_variables, methods_behind
from fxkit._errors import TraceError, is_user_file
from fxkit._recording.call_stack import Names, Scope
from fxkit._recording.functions import ModelFunctions
from fxkit._recording.listener import LeafCandidate, Obstacle, StartAgain
from fxkit._state.dry_run import DryRun
from fxkit._state.functions import mentioned_names
from fxkit._state.structure import is_structure


class Following(enum.IntEnum):
    """Which values a run on an example hands to the model as a ``TracedObject``."""

    NOTHING = 0
    #: Arguments that are ``None`` or can be changed, and what leaves return.
    PASSED_VALUES = 1
    #: Also the dtypes and the devices of tensors.
    ALL = 2


@dataclass
class Lessons:
    """What earlier attempts have learnt. Each entry has cost one ``StartAgain``."""

    #: The hooks that must stay calls, by their code, each with whether it returns something.
    opaque_hooks: dict[Hashable, bool] = field(default_factory=dict)
    #: The leaves and boxes that change the lists or dicts which they are given.
    changers: set[Any] = field(default_factory=set)
    #: The attributes that one path assigns, and that some path had taken for fixed.
    varying: set[tuple[nn.Module, str]] = field(default_factory=set)
    #: The places that make text of a traced value and do not print it.
    unprinted_text: set[Hashable] = field(default_factory=set)
    #: Whether the model asks if two inputs are one tensor, which they are in the example.
    compares_inputs: bool = False
    #: Whether it changes an object that the example has in several places.
    shares_inputs: bool = False
    #: The plain objects that each call sets up anew, by ``id``, with the attributes it assigns.
    reset_objects: dict[int, tuple[Any, list[str]]] = field(default_factory=dict)
    #: The arguments that the model reads, and that so get no ``TracedObject``.
    plain_arguments: set[str] = field(default_factory=set)
    #: For each argument that may need no guard on its kind, whether some run needs one.
    guarded_arguments: dict[str, bool] = field(default_factory=dict)
    #: The places of the code that has run without stand-ins, and the functions that have it.
    missed_places: set[Hashable] = field(default_factory=set)


@dataclass
class _Choice:
    """Why a module or a function is a leaf."""

    name: str
    reason: str
    round: int
    #: Whether the trace fails without it. If not, it only saves guards.
    is_required: bool = False
    #: The lengths and numbers that those guards fixed.
    fixed_numbers: set[object] = field(default_factory=set)


class LeafSearch:
    """All that outlasts the attempts of one trace. If it is off, it only names leaves in errors."""

    def __init__(self, is_on: bool, is_inlined: Callable[[Any], bool]) -> None:
        self.is_on, self.is_inlined = is_on, is_inlined
        self.following = Following.ALL if is_on else Following.NOTHING
        self._chosen: dict[Any, _Choice] = {}
        self._unfit: set[Any] = set()
        self._round = 0
        #: The boxes of the chosen functions, and the function behind the body of each.
        self._boxes, self._by_body = dict[Any, Registry](), dict[Any, Any]()
        #: The leaves, also the user's, that have returned ``None``.
        self._gave_none: set[Any] = set()
        self.lessons = Lessons()
        self.begin_round()

    def begin_round(self) -> None:
        """Get ready for a trace. The model's functions have their own code again by now."""
        self._round += 1
        for leaf in self._chosen:
            if not (isinstance(leaf, nn.Module) or leaf in self._boxes):
                self._boxes[leaf] = Registry(leaf)
                self._by_body[self._boxes[leaf][leaf].body] = leaf
        #: Whether the model has raised in this round while it had a ``TracedObject``.
        self.may_follow_less = False
        #: The chosen leaves that have been called, each with the names that it may assign.
        self._called: dict[Any, set[str]] = {}
        #: Those whose calls failed, each with the error.
        self._failed: dict[Any, Exception] = {}

    # What the tracer asks.

    def registry(self) -> Registry:
        """The boxes of the functions that have been chosen as leaves."""
        return Registry(*(self._boxes[leaf] for leaf in self._chosen if leaf in self._boxes))

    def is_chosen(self, module: nn.Module) -> bool:
        """Whether a module has been chosen as a leaf."""
        return module in self._chosen

    def only_saves_guards(self, box: Box[..., Any]) -> bool:
        """Whether a box is a chosen function that could also be traced through."""
        choice = self._chosen.get(self._leaf_behind(box))
        return choice is not None and not choice.is_required

    def note_call(self, callee: Any, arguments: Iterable[Any], has_values: bool) -> None:
        """Note that a node is about to call a module or a box."""
        if (leaf := self._leaf_behind(callee)) in self._chosen:
            assigned = names_assigned_by(
                callee.body if isinstance(callee, Box) else leaf, arguments, has_values
            )
            self._called.setdefault(leaf, set()).update(assigned)

    def note_failure(self, callee: Any, error: Exception) -> None:
        """Note that the call of a module or a box could not be made, or not be recorded."""
        if (leaf := self._leaf_behind(callee)) in self._chosen:
            self._failed[leaf] = error

    def reasons(self) -> dict[str, str]:
        """The reason for each leaf that the latest round has called, by its name."""
        return {self._chosen[leaf].name: self._chosen[leaf].reason for leaf in self._called}

    def _leaf_behind(self, callee: Any) -> Any:
        return self._by_body.get(callee.body) if isinstance(callee, Box) else callee

    # What runs ask.

    def leaf_for(
        self, candidates: Candidates, scopes: Sequence[Scope], is_other_mode: bool
    ) -> LeafCandidate | None:
        """The call among ``scopes`` to keep whole, so that its guard or refusal is not needed.

        A mode other than the one that the model is in is not worth hiding many layers for.
        """
        for name, found in candidates.around(scopes):
            # A function that only saves guards is traced through if its call has no inputs.
            targets = tuple(self._by_body.get(target, target) for target in found)
            if not any(map(self._is_exhausted, targets)):
                is_large = isinstance(found[0], nn.Module) and not holds_only_stock_layers(found[0])
                return None if is_other_mode and is_large else LeafCandidate(name, targets)
        return None

    def _is_exhausted(self, leaf: Any) -> bool:
        return leaf in self._unfit or (leaf in self._chosen and self._chosen[leaf].is_required)

    def may_give_none(self, callee: Any, gives_none: bool = False) -> bool:
        """Whether there is a sign that a leaf or a box returns ``None`` for some inputs."""
        if not self.is_on:
            return False
        if gives_none:
            self._gave_none.add(callee)
        code = _code_of(callee)
        return callee in self._gave_none or (code is not None and bytecode.may_return_none(code))

    def may_vary_in_length(self, callee: Any, result: Sequence[Any]) -> bool:
        """Whether a leaf returns a list, or a tuple whose length one of its guards would fix."""
        choice, code = self._chosen.get(self._leaf_behind(callee)), _code_of(callee)
        is_counted = type(result) is list or (choice and len(result) in choice.fixed_numbers)
        return bool(is_counted and code and not bytecode.returns_fixed_length(code))

    def after_run(
        self,
        obstacles: Sequence[Obstacle],
        changed: dict[Any, set[str]],
        mentioned: Callable[[], set[str]],
    ) -> None:
        """Start again if a run has shown that other leaves are needed.

        Args:
            obstacles: The guards and refusals that leaves would avoid.
            changed: The names that each leaf has assigned.
            mentioned: Gives the names in the code that was traced through.
        """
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
            unfit |= {leaf for leaf, names in self._called.items() if names and names & mentioned()}
        for obstacle in obstacles:
            self._choose(obstacle)
        self._rule_out(unfit)
        if obstacles or unfit:
            self.lessons = Lessons()
            raise StartAgain

    def follow_less(self) -> None:
        """Start again, since the model has told a ``TracedObject`` from its value."""
        self._start_over()
        raise StartAgain

    def _start_over(self) -> None:
        self.following = Following(self.following - 1)
        self.lessons = Lessons()
        self._chosen.clear()
        self._unfit.clear()

    # Decisions.

    def _choose(self, obstacle: Obstacle) -> None:
        for target in obstacle.leaf.targets:
            new = _Choice(obstacle.leaf.name, obstacle.reason, self._round)
            choice = self._chosen.setdefault(target, new)
            choice.is_required |= obstacle.guard is None or choice.round < self._round
            numbers = obstacle.guard.args[2:3] if obstacle.guard else ()
            choice.fixed_numbers.update(number for number in numbers if type(number) is int)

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
        latest, self.lessons = max(rounds.values(), default=0), Lessons()
        self._rule_out({leaf for leaf in rounds if rounds[leaf] == latest})
        return bool(rounds)


def _code_of(callee: Any) -> CodeType | None:
    """The code behind a module, a box or any other target of a node."""
    if isinstance(callee, nn.Module | Box):
        callee = callee.body if isinstance(callee, Box) else callee.forward
    return getattr(inspect.unwrap(callee), "__code__", None)


# Find the smallest call around a line that can be a leaf.
#
# When `Attention.forward` calls `softmax_or_zeros`, and that branches on a tensor, the calls in
# progress are, innermost first:
#
#     softmax_or_zeros      a function: it is the answer
#     Attention.forward     no call of its own, since it stands for the module
#     blocks.0.attention    the answer if the function turns out unfit
#     blocks.0              the answer after that
#     the model             never a leaf, so the guard would stay


_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: Python does more with the other special methods than to hand their result to the caller.
_PLAIN_SPECIAL_METHODS = ("__call__", "__getitem__", "__setitem__")


@dataclass
class Candidates:
    """The calls of one trace that could be leaves."""

    model: nn.Module
    #: The model's ``forward``, or the function that is traced.
    function: Callable[..., Any]
    names: Names
    dry_run: DryRun
    functions: ModelFunctions
    #: Tells the modules and functions that the user wants traced through.
    is_inlined: Callable[[Any], bool]

    @functools.cached_property
    def _forwards(self) -> set[Any]:
        forwards = {self.function, *(module.forward for module in self.names.modules)}
        return {inspect.unwrap(getattr(f, "__func__", f)) for f in forwards}

    def around(self, scopes: Sequence[Scope]) -> Iterator[LeafCandidate]:
        """The possible leaves among some calls in progress, smallest first."""
        for scope in scopes:
            if isinstance(scope, nn.Module):
                if scope is self.model or any(map(self.is_inlined, scope.modules())):
                    return
                if scope in self.dry_run:  # Else the model makes it anew on each call.
                    name = self.names.modules.get(scope) or type(scope).__name__
                    yield LeafCandidate(name, (scope,))
            elif functions := self._functions_with(scope):
                decorated = list(map(_as_decorated, functions))
                if any(map(self.is_inlined, (*functions, *decorated))):
                    return
                name = functions[0].__qualname__.rpartition("<locals>.")[2]
                yield LeafCandidate(name, tuple(dict.fromkeys(decorated)))
                yield LeafCandidate(name, tuple(functions))

    def _functions_with(self, code: CodeType) -> list[FunctionType]:
        """Those that can be boxes. There are several for closures from one factory."""
        name = code.co_name
        is_special = name.startswith("__") and name.endswith("__")
        if code.co_flags & _RESUMABLE or (is_special and name not in _PLAIN_SPECIAL_METHODS):
            return []
        if not is_user_file(code.co_filename):
            return []
        functions = self.functions.lasting_functions(code)
        if functions and str(functions[0].__module__).partition(".")[0] == "numpy":
            return []  # They would return arrays, which no graph can follow.
        plain = (_original(f) for f in functions if not hasattr(f, "__wrapped__"))
        return [function for function in dict.fromkeys(plain) if function not in self._forwards]


def _named(function: FunctionType) -> FunctionType | None:
    """The function that its qualified name leads to, if there is one."""
    first, *rest = function.__qualname__.split(".")
    named = function.__globals__.get(first)
    for part in rest:
        named = vars(named).get(part) if isinstance(named, type) else None
    named = named.fget if isinstance(named, property) else getattr(named, "__func__", named)
    return named if isinstance(named, FunctionType) else None


def _original(function: FunctionType) -> FunctionType:
    """The function itself. If it is a copy, as the body of a box is, the one that was copied."""
    named = _named(function)
    inner = inspect.unwrap(named) if named else None
    if not isinstance(inner, FunctionType):
        return function
    code = getattr(mark_on(inner), "body", inner).__code__  # A registry may have swapped its own.
    places = {(item.co_filename, item.co_firstlineno) for item in (code, function.__code__)}
    return inner if len(places) == 1 else function


def _as_decorated(function: FunctionType) -> FunctionType:
    """The function with its decorators, which is what callers see and what ``pickle`` can name."""
    named = _named(function)
    return named if named and inspect.unwrap(named) is function else function


def holds_only_stock_layers(module: nn.Module) -> bool:
    """Whether it is a small block, as opposed to one that is built from the model's own blocks."""
    _, *inside = module.modules()
    return all(type(part).__module__.startswith("torch.") for part in inside)


# Find the automatic leaves that change something which traced code reads.
#
#     def measure(self, x):                  # It needs a guard, so it would be a leaf.
#         self.is_large = bool(x.sum() > 0)
#
#     def forward(self, x):
#         self.measure(x)
#         return x if self.is_large else -x  # The graph would keep the example's answer.
#
# A leaf is unfit if it assigns a name that traced code mentions, and the search then goes on to the
# call around it. What the leaf has really changed counts, and so does what its code could assign on
# another input. Counting too much only makes leaves larger.


def names_assigned_by(leaf: Any, arguments: Iterable[Any], has_values: bool) -> set[str]:
    """The globals, and the attributes of its arguments, that a call of a leaf may assign.

    The graph reads a leaf's own attributes anew, and with an example also those of an argument
    that is no module. So those do not count.
    """
    codes = _codes_of(leaf)
    found = {name for code in codes for name in assigned_variables(code)}
    called = {name for code in codes for name in mentioned_names(code)}
    for value in arguments:
        if issubclass(type(value), nn.Module) or (not has_values and _is_object(value)):
            methods = [method.__code__ for method in methods_behind(type(value), *called)]
            found.update(*map(assigned_attributes, (*codes, *methods)))
    return found


def _codes_of(leaf: Any) -> list[CodeType]:
    if isinstance(leaf, nn.Module):
        return [method.__code__ for method in methods_behind(type(leaf), "forward", "__call__")]
    return [inspect.unwrap(leaf).__code__]


def _is_object(value: Any) -> bool:
    return not isinstance(value, fx.Proxy | tuple | list | dict) and is_structure(value)
