"""The operators that fxkit has defined, and the checks of their results' sizes.

Code that a compiler generates trusts the fake kernel, and would read past the end of a result that
is shorter. So whatever a fake kernel has promised, the real one checks on every call.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from fxkit._compat import shapes
from fxkit._compat.dispatch import OpOverload
from fxkit._operators.definition import Definition
from fxkit._operators.gradients import StateAtCall
from fxkit._operators.metadata import (
    GeneratorPattern,
    Leaf,
    Operands,
    OutputMetadata,
    TensorPattern,
    Unknown,
)
from fxkit._operators.plan import GradientPlan, Packing, Plan

_REMEMBERED = 512
_ADVICE = {
    "derived": "If that depends on Python state, pass the state as an argument; "
    "or say what the box returns with register_fake.",
    "learned": "That was learned from other values. Say what the box returns with register_fake, "
    "with torch.library.get_ctx().new_dynamic_size() for a size that depends on values.",
    "registered": "Correct its register_fake function.",
}


class Promise:
    """Operands of one pattern give results with this metadata."""

    def __init__(self, metadata: OutputMetadata, seen: Operands) -> None:
        self.metadata, self.pattern = metadata, seen.pattern
        self.reads: Any = metadata.reads
        self.seen = copy.copy(seen)
        self.seen.values = dict.fromkeys(seen.values)  # They belong to a capture.
        #: The graph that stands for the body of a pure box, with its conditions, once there is one.
        self.trace: tuple[Any, tuple[Any, ...]] | None = None
        self.may_trace = False

    def values_for(self, operands: Sequence[Any]) -> dict[Any, Any] | None:
        """The variables' values, if a graph that relies on this promise may make such a call."""
        pairs: list[tuple[Any, Any]] = []
        for expected, operand in zip(self.pattern, operands, strict=True):
            if isinstance(expected, GeneratorPattern):
                continue
            if not isinstance(expected, TensorPattern):
                pairs.append((expected, operand))
            elif (expected.dtype, expected.device, len(expected.sizes)) == (
                operand.dtype,
                operand.device,
                operand.ndim,
            ):
                pairs += zip(expected.sizes, operand.shape, strict=True)
            else:
                return None
        values: dict[Any, Any] = {}
        for expected, size in pairs:
            if shapes.is_formula(expected):
                is_too_small = size < 2 and expected not in self.seen.unguarded | self.seen.numbers
                if is_too_small or values.setdefault(expected, size) != size:
                    return None
            elif not isinstance(expected, Unknown) and repr(expected) != repr(size):
                return None
        guarded = (c for c in self.metadata.conditions if not c.free_symbols & self.seen.unguarded)
        return values if all(shapes.evaluate(condition, values) for condition in guarded) else None


class ShapeChecks:
    """All that an operator's fake kernel has said."""

    def __init__(self) -> None:
        self.made: list[Promise] = []
        self._covering: dict[Any, list[Any]] = {}

    def add(self, metadata: OutputMetadata, seen: Operands) -> Promise:
        """Record a promise, unless it has been made before."""
        for old in self.made:
            if old.metadata is metadata and old.seen.unguarded == seen.unguarded:
                return old
        self.made.append(Promise(metadata, seen))
        self._covering = {}
        return self.made[-1]

    def covering(self, operands: Sequence[Any]) -> list[tuple[Promise, dict[Any, Any], list[Any]]]:
        """Each promise for such operands, with the variables' values and the expected results."""
        key = tuple(map(_summary, operands))
        if (found := self._covering.get(key)) is None:
            if len(self._covering) > _REMEMBERED:
                self._covering = {}
            found = self._covering[key] = [
                (promise, values, [_expected(leaf, values) for leaf in promise.metadata.leaves])
                for promise in self.made
                if (values := promise.values_for(operands)) is not None
            ]
        return found

    def check(self, box: Definition, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Raise unless the results are as in every promise that covers these operands."""
        found = list(map(_summary, results))
        for promise, _, wanted in self.covering(operands):
            if wanted[: len(found)] != found:
                _compare(box, promise.metadata, wanted[: len(found)], found)


def _expected(leaf: Leaf, values: dict[Any, Any]) -> Any:
    sizes = tuple(shapes.evaluate(size, values) for size in leaf.sizes)
    return (sizes, leaf.dtype, leaf.device) if leaf.kind == "Tensor" else sizes[0]


def _summary(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value


def _compare(
    box: Definition, metadata: OutputMetadata, wanted: list[Any], found: list[Any]
) -> None:
    unknowns: dict[Unknown, Any] = {}

    def agree(want: Any, got: Any) -> bool:
        if isinstance(want, tuple) and isinstance(got, tuple):
            return len(want) == len(got) and all(map(agree, want, got))
        want = unknowns.setdefault(want, got) if isinstance(want, Unknown) else want
        return bool(want == got or (want != want and got != got))

    for want, got in zip(wanted, found, strict=True):
        if not agree(want, got):
            raise box.error(
                f"returned {_show(got)} where its graph was compiled for {_show(want)}. "
                + _ADVICE[metadata.origin]
            )


def _show(value: Any) -> str:
    if not isinstance(value, tuple):
        return repr(value)
    sizes = ", ".join("?" if isinstance(size, Unknown) else str(size) for size in value[0])
    return f"a {value[1]} tensor of shape [{sizes}] on device {value[2]}"


# The operators that fxkit has defined, and what each knows about itself.


@dataclass(eq=False)
class Operator:
    """One overload in ``torch.library``. For a backward one, ``plan`` is that of its forward."""

    plan: Plan
    op: OpOverload
    packing: Packing
    #: Set for a backward operator, and for the training overload that feeds it a residual.
    gradient: GradientPlan | None = None
    is_backward: bool = False
    #: What its fake kernel has told compilers, and its real kernel is held to.
    shape_checks: ShapeChecks = field(default_factory=ShapeChecks)
    #: What runs during a dry run, in place of a body with effects.
    made_up_result: Callable[[Sequence[Any]], Any] | None = None
    has_run: bool = False
    #: What the body has read in the latest call, if a backward operator runs it again.
    state_at_call: StateAtCall | None = None
    is_recomputed: bool = False
    #: Each call checks what its trace has read. Else that is left to ``torch.compile``, which must
    #: then be its only caller, and have seen only one state of the settings.
    checks_reads: bool = False
    #: Traceable Python that returns what the operator returns, unless that involves a residual.
    body: Callable[..., Any] | None = None
    #: Registers its rule for a tensor subclass, and the subclasses for which that has been done.
    intercept_subclass: Callable[[type], None] | None = None
    subclasses: set[type] = field(default_factory=set)

    @property
    def box(self) -> Definition:
        return self.plan.signature.box

    def call(self, *operands: Any) -> Any:
        """Call the operator through the dispatcher."""
        return self.op(*self.packing.pack(operands)) if self.packing.lists else self.op(*operands)

    def arguments(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The user's call that a forward operator's operands stand for."""
        call = self.plan.signature.bind(operands)
        return (*call.module, *call.args), call.kwargs

    def accept_subclasses(self) -> None:
        """Take over from the ``__torch_dispatch__`` of each subclass that its signature has met."""
        for kind in self.plan.signature.subclasses - self.subclasses:
            self.subclasses.add(kind)
            if self.intercept_subclass is not None:
                self.intercept_subclass(kind)

    def forget(self) -> None:
        """Stop checking results against metadata that no longer holds."""
        self.shape_checks = ShapeChecks()


OPERATORS: dict[OpOverload, Operator] = {}


def operator_of(target: object) -> Operator | None:
    """The operator behind a node's target, if fxkit defined it."""
    return OPERATORS.get(target) if isinstance(target, OpOverload) else None


def operands_of(node: fx.Node) -> list[Any]:
    """The arguments of an operator's node, one for each operand."""
    return OPERATORS[node.target].packing.unpack(node.args)  # type: ignore[index]
