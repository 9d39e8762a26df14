"""Check real results against what a compiler was told about them.

Code that a compiler generates trusts the fake kernel, and would read past the end of a result that
is shorter. So whatever a fake kernel has promised, the real one checks on every call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.metadata import (
    GeneratorPattern,
    Leaf,
    Operands,
    OutputMetadata,
    TensorPattern,
    Unknown,
)
from fxkit._compat import shapes

_REMEMBERED = 512
_ADVICE = {
    "derived": "If that depends on Python state, pass the state as an argument; "
    "or say what the box returns with register_fake.",
    "learned": "That was learned from other values. Say what the box returns with register_fake, "
    "with torch.library.get_ctx().new_dynamic_size() for a size that depends on values.",
    "registered": "Correct its register_fake function.",
}


class ShapeCheck(NamedTuple):
    """One promise: operands of this pattern give results with this metadata."""

    pattern: tuple[Any, ...]
    metadata: OutputMetadata
    #: The variables whose values were not known at capture, so that nothing guards them.
    unguarded: frozenset[Any]
    #: The variables that are no tensor's size.
    numbers: frozenset[Any]

    def values_for(self, operands: Sequence[Any]) -> dict[Any, Any] | None:
        """The variables' values, if a graph that relies on this promise may make such a call."""
        pairs: list[tuple[Any, Any]] = []
        for expected, operand in zip(self.pattern, operands, strict=True):
            if isinstance(expected, GeneratorPattern):
                continue
            if not isinstance(expected, TensorPattern):
                pairs.append((expected, operand))
            elif _kind(expected) == (operand.dtype, operand.device, operand.ndim):
                pairs += zip(expected.sizes, operand.shape, strict=True)
            else:
                return None
        values: dict[Any, Any] = {}
        for expected, size in pairs:
            if shapes.is_formula(expected):
                is_too_small = size < 2 and expected not in self.unguarded | self.numbers
                if is_too_small or values.setdefault(expected, size) != size:
                    return None
            elif not isinstance(expected, Unknown) and repr(expected) != repr(size):
                return None
        guarded = (c for c in self.metadata.conditions if not c.free_symbols & self.unguarded)
        return values if all(shapes.evaluate(condition, values) for condition in guarded) else None


class ShapeChecks:
    """All that an operator's fake kernel has said."""

    def __init__(self) -> None:
        self.made: list[ShapeCheck] = []
        #: By the sizes of operands, the results that are expected of them.
        self._expected: dict[Any, list[tuple[OutputMetadata, list[Any]]]] = {}
        #: By the layouts of operands, where the views were found that have passed their check.
        self.views: dict[Any, list[Any]] = {}

    def add(self, metadata: OutputMetadata, seen: Operands) -> bool:
        """Record a promise, and say whether it is new."""
        unguarded = frozenset(name for name, n in seen.values.items() if shapes.hint(n) is None)
        if any(old.metadata is metadata and old.unguarded == unguarded for old in self.made):
            return False
        self.made.append(ShapeCheck(seen.pattern, metadata, unguarded, seen.numbers))
        self._expected, self.views = {}, {}
        return True

    def forget(self) -> None:
        self.made, self._expected, self.views = [], {}, {}

    def check(self, box: Definition, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Raise unless the results are as in every promise that covers these operands."""
        key, found = tuple(map(_summary, operands)), list(map(_summary, results))
        if (expected := self._expected.get(key)) is None:
            if len(self._expected) > _REMEMBERED:
                self._expected, self.views = {}, {}
            expected = self._expected[key] = self._expectations(operands, len(results))
        for metadata, wanted in expected:
            if wanted != found:
                _compare(box, metadata, wanted, found)

    def _expectations(
        self, operands: Sequence[Any], count: int
    ) -> list[tuple[OutputMetadata, list[Any]]]:
        def expect(leaf: Leaf, values: dict[Any, Any]) -> Any:
            sizes = tuple(shapes.evaluate(size, values) for size in leaf.sizes)
            return (sizes, leaf.dtype, leaf.device) if leaf.kind == "Tensor" else sizes[0]

        return [
            (promise.metadata, [expect(leaf, values) for leaf in promise.metadata.leaves[:count]])
            for promise in self.made
            if (values := promise.values_for(operands)) is not None
        ]


def _kind(pattern: TensorPattern) -> tuple[Any, ...]:
    return pattern.dtype, pattern.device, len(pattern.sizes)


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
