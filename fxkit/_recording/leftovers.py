"""What a second run finds in the model's caches, and when that may stand for its computation.

::

    if self.mask is None or len(self.mask) != n:   # compared for equality: a cache by size
        self.mask = torch.ones(n, n).tril()
    if n > self.longest:                           # compared by order: only slices of it count
        self.table, self.longest = torch.arange(n), n
    y = x + self.table[:n]                         # the same as in a first call
    y = x / self.longest                           # not the same: it remembers other inputs

The first run's graph is kept if the second computes the same. For that comparison, a leftover
counts as the node that made it if it holds for every input that would be given it.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxkit._graph import runtime
from fxkit._graph.outline import reachable
from fxkit._recording.facts import (
    DATA,
    EARLIER_DATA,
    LEFTOVER,
    SIZES,
    STATE,
    Facts,
    FactsByNode,
    Memory,
)
from fxkit._recording.observers import name_of

_TAKES_A_PART = (operator.getitem, "narrow", "index_select")
_ONLY_LOOKS = (getattr, "size", runtime.guard)
_TAKE_SIZES = (
    "arange",
    "ones",
    "zeros",
    "empty",
    "full",
    "eye",
    "view",
    "reshape",
    "expand",
    "getitem",
)
_CONVERTS = ("to", "type_as", "float")


def leftover() -> None:
    """Stands for what an earlier run computed, in a graph that is only compared and never run."""


class _Leftover(NamedTuple):
    #: The module and the attribute that the previous run's graph stored it in, if it did.
    attribute: Any
    #: The node of the previous run that made it.
    source: fx.Node
    is_tensor: bool


class Leftovers:
    """The leftovers that one run has used."""

    def __init__(self, facts: FactsByNode, earlier_facts: FactsByNode) -> None:
        self._facts, self._earlier_facts = facts, earlier_facts
        self._found: dict[fx.Node, _Leftover] = {}
        #: How the model has checked its leftovers against the present input.
        self._has_compared_equal = self._has_compared_order = self._has_fixed_size = False

    def add(
        self,
        node: fx.Node,
        source: fx.Node,
        value: Any,
        attribute: Any = None,
        is_buffer: bool = False,
    ) -> None:
        """Say that ``node`` stands for a value that ``source`` made in the previous run."""
        depends_on = self._earlier_facts[source].depends_on
        if depends_on & DATA:
            depends_on |= EARLIER_DATA
        own = LEFTOVER | (STATE if is_buffer else depends_on)
        self._facts[node] = Facts(own, memory=Memory(outlives_call=True))
        self._found[node] = _Leftover(attribute, source, isinstance(value, Tensor))

    def note_comparison(self, function: Any, operands: list[fx.Node]) -> None:
        """The model compares numbers. It checks a cache if only some of them are leftovers."""
        if len({self._facts[node].own & LEFTOVER for node in operands}) > 1:
            if function in (operator.eq, operator.ne):
                self._has_compared_equal = True
            else:
                self._has_compared_order = True

    def note_fixed(self, number: fx.Node) -> None:
        """A guard has fixed a number, which may be the key of a dict of tensors."""
        self._has_fixed_size |= not self._facts[number].own & LEFTOVER

    def equivalents(self, caches: Collection[Any]) -> dict[fx.Node, fx.Node | None]:
        """For each leftover that the graph does not read itself, its source, or ``None``."""
        return {
            node: found.source if self._holds_for_this_input(node, found) else None
            for node, found in self._found.items()
            if found.attribute is None or found.attribute in caches
        }

    def cached_from(self, caches: Collection[Any]) -> set[str]:
        """The parameters, buffers and leaves whose values have gone into a cache, by name."""
        sources, facts = filter(None, self.equivalents(caches).values()), self._earlier_facts
        nodes = reachable(sources, _inputs_by_value, lambda node: not facts[node].depends_on & DATA)
        return {str(node.target) for node in nodes if node.op in ("get_attr", "call_module")}

    def _holds_for_this_input(self, node: fx.Node, found: _Leftover) -> bool:
        depends_on = self._earlier_facts[found.source].depends_on
        if depends_on & DATA:
            return False
        if not depends_on & SIZES or self._has_compared_equal:
            return True
        if not found.is_tensor:
            return False
        is_a_prefix = _is_only_sliced(node) and not self._computes_with_a_size(found.source)
        return self._has_fixed_size or (self._has_compared_order and is_a_prefix)

    def _computes_with_a_size(self, table: fx.Node) -> bool:
        """Whether a longer table may begin otherwise, as it does after ``arange(n) / n``."""
        return any(
            "tensor_meta" not in given.meta and self._earlier_facts[given].depends_on & SIZES
            for node in reachable([table], _inputs_by_value)
            if "tensor_meta" in node.meta
            and name_of(node.target).removeprefix("new_") not in _TAKE_SIZES
            for given in node.all_input_nodes
        )


def _is_only_sliced(node: fx.Node) -> bool:
    return all(
        user.target in _ONLY_LOOKS
        or (user.target in _TAKES_A_PART and user.args[0] is node)
        or (user.target in _CONVERTS and _is_only_sliced(user))
        or user.target is runtime.store
        for user in node.users
    )


def _inputs_by_value(node: fx.Node) -> list[fx.Node]:
    """The inputs of a node, but for those that give it only a size, a dtype or a device."""
    name, inputs = name_of(node.target), node.all_input_nodes
    only_looks = node.target in _ONLY_LOOKS and "tensor_meta" not in node.meta
    if only_looks or name.startswith("new_") or name.endswith("_like"):
        return inputs[1:]
    return inputs[:1] if name in _CONVERTS else inputs
