"""Merge the graphs of several runs, for several examples or modes, into one.

Paired nodes are shared. Each stretch between them is a fork, and becomes a ``pick`` node that runs
one of two subgraphs::

    first          second         joined
    a = f(x)       a = f(x)       a = f(x)
    b = g(a)                      b = pick(condition, path_0, path_1, a)[0]
    c = h(b, 1)    c = h(a, 2)    c = h(b, choose(condition, 1, 2))

Where the arguments of a shared node differ, the value comes out of the latest fork if it can, as
``b`` does, and else from a ``choose`` node.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._boxes.sketch import SKETCH, sketch
from fxkit._errors import first_line, last_line
from fxkit._graph import runtime
from fxkit._graph.outline import copy_value_meta, free_variables
from fxkit._recording.listener import brief, refusal
from fxkit._recording.recorder import (
    CHECKPOINT,
    CONTEXTS,
    HELPER,
    Context,
    arguments_key,
    constant_key,
    drop_unused_helpers,
    leaves_of,
)
from fxkit._tracers.editor import (
    GraphEditor,
    Pairs,
    count_layers,
    exact_keys,
    pair_layers,
    pair_throughout,
)


@dataclass
class _Fork:
    """A stretch in which the two graphs differ."""

    sides: tuple[list[fx.Node], list[fx.Node]]
    #: The node that picks. It gets its arguments last, when all results are known.
    pick: fx.Node
    #: What the two subgraphs return, and the ``getitem`` node for each such pair.
    results: list[tuple[Any, Any]] = field(default_factory=list)
    items: dict[Hashable, fx.Node] = field(default_factory=dict)


class Join:
    """Turns the first graph into the joined one."""

    def __init__(
        self,
        editor: GraphEditor,
        condition: fx.Node,
        twins: dict[fx.Node, fx.Node],
        *,
        may_choose: bool,
    ) -> None:
        """``twins`` maps the nodes that the second graph already shares to those of the first.

        ``choose`` cannot take a tensor under a compiler, so only a plain flag ``may_choose``.
        """
        self._editor, self._condition, self._twins = editor, condition, twins
        self._may_choose = may_choose
        self._forks: list[_Fork] = []
        #: For a node in a fork, the fork's index. For a shared node, how many forks precede it.
        self._fork_of: dict[fx.Node, int] = {}
        self._forks_before: dict[fx.Node, int] = {}
        #: For a node in a fork, the ``getitem`` that has its value afterwards.
        self._exported: dict[fx.Node, fx.Node] = {}
        self._chosen: dict[Hashable, fx.Node] = {}

    def __call__(self, first: list[fx.Node], second: list[fx.Node], pairs: Pairs) -> None:
        """Join the nodes after the shared start. Both lists end in their outputs."""
        done = 0, 0
        for left, right in pairs:
            sides = first[done[0] : left], second[done[1] : right]
            if any(sides) or not (self._may_choose or self._forks):
                self._fork(*sides, first[left])
            self._share(first[left], second[right])
            done = left + 1, right + 1
        for fork in reversed(self._forks):
            self._finish(fork)
        for fork in reversed(self._forks):
            for node in reversed(fork.sides[0]):
                node.graph.erase_node(node)

    def _fork(self, first: list[fx.Node], second: list[fx.Node], following: fx.Node) -> None:
        shared = shared_contexts(first + second)
        with self._editor.inserting_before(following, shared) as add:
            fork = _Fork((first, second), add(runtime.pick))
        self._fork_of |= dict.fromkeys(first + second, len(self._forks))
        self._forks.append(fork)

    def _share(self, node: fx.Node, twin: fx.Node) -> None:
        self._twins[twin] = node
        self._forks_before[node] = len(self._forks)
        node.args = self._unify(node.args, twin.args, node)
        node.kwargs = self._unify(node.kwargs, twin.kwargs, node)

    def _unify(self, first: Any, second: Any, user: fx.Node) -> Any:
        """An argument for a shared node that has each side's value, picked as deep as possible."""
        if isinstance(first, fx.Node) or isinstance(second, fx.Node):
            is_shared = isinstance(second, fx.Node) and self._twins.get(second) is first
            return first if is_shared and first is not None else self._either(first, second, user)
        if type(first) is type(second):
            if isinstance(first, tuple | list) and len(first) == len(second):
                items = [self._unify(*pair, user) for pair in zip(first, second, strict=True)]
                return items if isinstance(first, list) else tuple(items)
            if isinstance(first, dict) and list(first) == list(second):
                return {key: self._unify(first[key], second[key], user) for key in first}
            if isinstance(first, slice):
                ours, theirs = ((side.start, side.stop, side.step) for side in (first, second))
                return slice(*self._unify(ours, theirs, user))
            if not isinstance(first, tuple | list | dict) and repr(first) == repr(second):
                return first
        return self._either(first, second, user)

    def _either(self, first: Any, second: Any, user: fx.Node) -> fx.Node:
        """A node whose value is ``first`` where the condition holds, and else ``second``."""
        nodes = [leaf for leaf in leaves_of((first, second)) if isinstance(leaf, fx.Node)]
        last = max((self._fork_of.get(node, -1) for node in nodes), default=-1)
        if not self._may_choose:
            last = len(self._forks) - 1
            # Two values that one fork has made come out of that fork.
            inside = {self._fork_of[node] for node in nodes if node in self._fork_of}
            last = inside.pop() if len(inside) == 1 and self._precede(nodes, min(inside)) else last
        if last >= 0 and self._precede(nodes, last):
            return self._result(self._forks[last], first, second)
        if first is True and second is False and self._may_choose:
            return self._condition
        key = arguments_key((first, second)), user.meta.get(CONTEXTS)
        if key not in self._chosen:
            values = fx.map_arg((first, second), self._outside)
            with self._editor.inserting_before(user, user.meta.get(CONTEXTS, ())) as add:
                self._chosen[key] = _describe(first, add(runtime.choose, self._condition, *values))
        return self._chosen[key]

    def _precede(self, nodes: list[fx.Node], fork: int) -> bool:
        """Whether the shared ones among these nodes come before a fork."""
        return all(self._forks_before.get(self._twins.get(node, node), 0) <= fork for node in nodes)

    def _result(self, fork: _Fork, first: Any, second: Any) -> fx.Node:
        """Have a fork's two subgraphs return these values, and give the node that reads them."""
        key = arguments_key((first, second))
        if key not in fork.items:
            previous = [fork.pick, *fork.items.values()][-1]
            with self._editor.inserting_before(previous.next, fork.pick.meta[CONTEXTS]) as add:
                item = add(operator.getitem, fork.pick, len(fork.results))
            fork.items[key] = _describe(second if first is None else first, item)
            fork.results.append((first, second))
            for side in (first, second):
                index = self._fork_of.get(side) if isinstance(side, fx.Node) else None
                if index is not None and self._forks[index] is fork:
                    self._exported.setdefault(side, item)
        return fork.items[key]

    def _outside(self, node: fx.Node) -> fx.Node:
        """The node of the joined graph that has this one's value, whenever this one runs."""
        if node not in self._fork_of:
            return self._twins.get(node, node)
        if node not in self._exported:
            is_first = node.graph is self._condition.graph
            fork = self._forks[self._fork_of[node]]
            self._result(fork, *((node, None) if is_first else (None, node)))
        return self._exported[node]

    def _finish(self, fork: _Fork) -> None:
        """Make a fork's subgraphs. That may add results to earlier forks, so go from the last."""
        if not (fork.results or any(fork.sides)):
            fork.pick.graph.erase_node(fork.pick)
            return
        results = [[pair[side] for pair in fork.results] for side in (0, 1)]
        passed_as = [
            {node: self._outside(node) for node in free_variables(nodes, returned)}
            for nodes, returned in zip(fork.sides, results, strict=True)
        ]
        operands = list(dict.fromkeys([*passed_as[0].values(), *passed_as[1].values()]))
        contexts = fork.pick.meta[CONTEXTS]
        with self._editor.inserting_before(fork.pick, contexts) as add:
            paths = [
                add(
                    self._editor.add_outlined(
                        "path", nodes, operands, returned, len(contexts), given
                    )
                )
                for nodes, returned, given in zip(fork.sides, results, passed_as, strict=True)
            ]
        fork.pick.args = (self._condition, *paths, *operands)


def shared_contexts(nodes: list[fx.Node]) -> tuple[Context, ...]:
    """The contexts that go around a ``pick``: those of all its nodes, down to the last checkpoint.

    Modes below that stay inside the subgraphs, where a failing guard can leave them.
    """
    shared: list[Context] = []
    for level in zip(*(node.meta.get(CONTEXTS, ()) for node in nodes), strict=False):
        if any(context != level[0] for context in level):
            break
        shared.append(level[0])
    while shared and shared[-1][0] != CHECKPOINT:
        shared.pop()
    return tuple(shared)


def _describe(value: Any, node: fx.Node) -> fx.Node:
    """Note on a new node what its value was on one side."""
    if isinstance(value, fx.Node):
        return copy_value_meta(value, node)
    if not any(isinstance(leaf, fx.Node) for leaf in leaves_of(value)):
        node.meta[SKETCH] = sketch(value)
    return node


# Merge the graphs of several examples into a tree of paths.
#
# The graphs agree up to a guard that asks the same question in each and expects different answers.
# That guard becomes the condition of a `pick` between the graphs that agree with the first one and
# all the others, each of which is merged in the same way. Layers that both sides call later on are
# shared, so one condition may have several picks.


#: The aspects of guards that a compiler may be unable to decide while it traces.
_UNKNOWN_TO_COMPILERS = ("bool", "value", "len")


class _Listing(NamedTuple):
    """A graph as its run left it, with a number for each node that is equal for equal nodes."""

    graph: fx.Graph
    nodes: list[fx.Node]
    numbers: list[int]


def merge_examples(editor: GraphEditor, graphs: list[fx.Graph]) -> fx.Graph:
    """The first graph, extended by the paths of the others."""
    if len(graphs) == 1:
        return graphs[0]
    numbers: dict[Hashable, int] = {}
    listings = []
    for graph in graphs:
        nodes = list(graph.nodes)
        keys = exact_keys(nodes)
        listings.append(
            _Listing(graph, nodes, [numbers.setdefault(key, len(numbers)) for key in keys])
        )
    return _merge(editor, listings, 0)


def _merge(editor: GraphEditor, listings: list[_Listing], start: int) -> fx.Graph:
    """Merge graphs whose first ``start`` nodes agree. Those stay as they are."""
    position = _first_difference(listings, start)
    if position is None:
        return listings[0].graph
    _check_same_question(listings, position)
    by_answer: dict[int, list[_Listing]] = {}
    for listing in listings:
        by_answer.setdefault(listing.numbers[position], []).append(listing)
    # A chain from the last answer to the first, each of which is asked before the rest.
    *earlier, last = by_answer.values()
    rest = _merge(editor, last, position + 1)
    for group in reversed(earlier):
        graph = _merge(editor, group, position + 1)
        _branch(editor, list(graph.nodes), list(rest.nodes), position)
        rest = graph
    return rest


def _first_difference(listings: list[_Listing], start: int) -> int | None:
    rows = zip(*(listing.numbers[start:] for listing in listings), strict=False)
    return next((start + index for index, row in enumerate(rows) if len(set(row)) > 1), None)


def _check_same_question(listings: list[_Listing], position: int) -> None:
    guards = [listing.nodes[position] for listing in listings]
    if all(guard.target is runtime.guard for guard in guards):
        questions = {
            (listing.nodes.index(guard.all_input_nodes[0]), guard.args[1])
            for guard, listing in zip(guards, listings, strict=True)
        }
        if len(questions) == 1:
            return
    what = "The examples take different paths here, for no reason that a graph can test."
    raise refusal(what, last_line(guards[0]))


def _branch(
    editor: GraphEditor, first: list[fx.Node], second: list[fx.Node], position: int
) -> None:
    """Let the first graph go on as the second does, where its guard at ``position`` would fail."""
    guard = first[position]
    value, aspect, expected, _ = guard.args
    with editor.inserting_before(guard, guard.meta.get(CONTEXTS, ())) as add:
        condition = add(runtime.holds, value, aspect, expected)
    condition.meta[HELPER] = True
    if guard.stack_trace:
        condition.stack_trace = guard.stack_trace
    guard.graph.erase_node(guard)

    twins = dict(zip(second[:position], first[:position], strict=True))
    ours = drop_unused_helpers(first[position + 1 :])
    # A condition has only one other answer, so the second graph's guard on it cannot fail.
    theirs = drop_unused_helpers(second[position + 1 if aspect == "bool" else position :])
    pairs = pair_layers(ours, theirs)
    # With only their common end shared, one node picks, and it alone needs the condition.
    end = [
        pair
        for at, pair in enumerate(pairs, -len(pairs))
        if pair == (len(ours) + at, len(theirs) + at)
    ]
    if count_layers(ours, pairs) == count_layers(ours, end) or (
        aspect in _UNKNOWN_TO_COMPILERS and not _suits_cond(ours, theirs, pairs, twins)
    ):
        pairs = end
    elif aspect == "bool" and "tensor_meta" in getattr(value, "meta", ()):
        with editor.inserting_before(condition.next, condition.meta[CONTEXTS]) as add:
            condition = add(torch.clone, condition)  # A path may write to the tested tensor.
    Join(editor, condition, twins, may_choose=False)(ours, theirs, pairs)


def _suits_cond(
    first: list[fx.Node], second: list[fx.Node], pairs: Pairs, twins: dict[fx.Node, fx.Node]
) -> bool:
    """Whether each fork would return only tensors, and as many on one side as on the other.

    Compilers turn a ``pick`` on a tensor or a size into ``torch.cond``, which needs that.
    """
    twins, done = dict(twins), (0, 0)
    #: The nodes inside the earlier forks, inside the latest one, and after it.
    earlier, latest, later = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for left, right in pairs:
        if fork := {*first[done[0] : left], *second[done[1] : right]}:
            earlier, latest, later = earlier | latest, fork, set()
            if any(source in earlier for node in fork for source in node.all_input_nodes):
                return False
        ours, theirs = (
            leaves_of((node.args, node.kwargs)) for node in (first[left], second[right])
        )
        if len(ours) != len(theirs):
            return False
        for pair in zip(ours, theirs, strict=True):
            if not any(isinstance(side, fx.Node) for side in pair):
                is_fine = constant_key(pair[0]) == constant_key(pair[1])
            elif not all(isinstance(side, fx.Node) for side in pair):
                is_fine = False
            else:
                is_fine = twins.get(pair[1]) is pair[0] or (
                    all("tensor_meta" in side.meta for side in pair)
                    and later.isdisjoint(pair)
                    and (earlier.isdisjoint(pair) or latest.isdisjoint(pair))
                )
            if not is_fine:
                return False
        twins[second[right]], done = first[left], (left + 1, right + 1)
        later |= {first[left], second[right]}
    return True


# Merge the graphs of a model's modes into one that reads the flags on each call.
#
# Each graph comes with its pattern, which has a `t` or an `f` for each flag that the model asked
# about. The merged graph picks only where they differ, and guards against patterns that were not
# traced, such as one part of the model in `train()` and another in `eval()`.


class ModeFlag(NamedTuple):
    """A flag that the model has asked about."""

    #: The name of the module whose ``training`` it is, or ``None`` for the grad mode.
    path: str | None
    line: str

    @property
    def target(self) -> Any:
        """The target of a node that reads it."""
        return torch.is_grad_enabled if self.path is None else f"{self.path}.training".lstrip(".")


def merge_modes(
    editor: GraphEditor,
    flags: list[ModeFlag],
    modes: dict[str, fx.Graph | Exception],
    are_combined: bool,
) -> fx.Graph:
    """The first mode's graph, extended by the others. ``modes`` has each pattern's outcome."""
    graphs = {pattern: graph for pattern, graph in modes.items() if isinstance(graph, fx.Graph)}
    errors = [error for error in modes.values() if isinstance(error, Exception)]
    graph = next(iter(graphs.values()))
    if len(modes) == 1:
        return graph

    groups: dict[Hashable, tuple[fx.Graph, list[str]]] = {}
    for pattern, other in graphs.items():
        groups.setdefault(tuple(exact_keys(list(other.nodes))), (other, []))[1].append(pattern)
    if len(groups) == 1 and not errors and not (are_combined and len(flags) > 1):
        return graph
    (_, patterns), *rest = groups.values()

    # One condition for each further graph: whether the flags fit one of those before it.
    conditions = []
    with editor.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")) as add:
        reads = [add(flag.target) for flag in flags]
        if len(flags) == 1 and rest:
            conditions.append(
                reads[0] if patterns == ["t"] else add(runtime.modes_are, patterns, *reads)
            )
        else:
            known = [pattern for _, some in groups.values() for pattern in some]
            add(runtime.guard_modes, known, brief(flags[0].line) + _failure_note(errors), *reads)
            for _, more in rest:
                conditions.append(add(runtime.modes_are, patterns, *reads))
                patterns = patterns + more
    for condition, (other, _) in zip(conditions, rest, strict=True):
        first = list(graph.nodes)
        first = first[first.index(conditions[-1]) + 1 :]
        second = [node for node in other.nodes if node.op != "placeholder"]
        inputs = dict(zip(other.nodes, graph.find_nodes(op="placeholder"), strict=False))
        join = Join(editor, condition, inputs, may_choose=True)
        join(first, second, pair_throughout(first, second))
    return graph


def _failure_note(errors: list[Exception]) -> str:
    if not errors or not errors[0].args:  # One with no message stands for a mode that was left out.
        return ""
    return f"\nTracing the other mode failed with {first_line(errors[0])}"
