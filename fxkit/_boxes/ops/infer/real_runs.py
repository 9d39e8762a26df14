"""Learn what a body does from real calls, when it cannot run on fake tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.metadata import Leaf, OutputMetadata, TensorPattern, Unknown, empty
from fxkit._compat import shapes

Fill = Callable[[Tensor, torch.Generator], Tensor]


def _noise(scale: float, shift: float) -> Fill:
    def fill(like: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.rand(like.shape, generator=generator, device="cpu")
        # Integers are often indices, and only 0 and 1 are likely to be in range.
        is_floating = like.is_floating_point() or like.is_complex()
        return noise * scale + shift if is_floating else noise > 0.5

    return fill


def _identity(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.eye(*like.shape[-2:]) if like.ndim > 1 else torch.ones(())


#: Values that between them satisfy most bodies and take both sides of most branches.
FILLS: tuple[Fill, ...] = (
    _noise(0.8, 0.1),
    _noise(2e3, -1e3),
    _noise(1e-3, -1e-3),
    lambda like, generator: torch.zeros(()),
    lambda like, generator: torch.ones(()),
    _identity,
)


def made_up(pattern: Sequence[Any], values: dict[Any, Any], fill: Fill | None = None) -> list[Any]:
    """Operands of the pattern, with ``values`` for its variables. No ``fill`` leaves them empty."""
    generator = torch.Generator().manual_seed(0)

    def make(operand: Any) -> Any:
        if isinstance(operand, Unknown):
            return 1.0 if operand.label == "SymFloat" else True
        if not isinstance(operand, TensorPattern):
            return shapes.evaluate(operand, values)
        sizes = [shapes.evaluate(size, values) for size in operand.sizes]
        if operand.strides and not values and fill is None:
            return torch.empty_strided(
                sizes, operand.strides, dtype=operand.dtype, device=operand.device
            )
        tensor = empty(sizes, operand, operand.order)
        return tensor.copy_(fill(tensor, generator)) if fill else tensor

    return [make(operand) for operand in pattern]


def merged(box: Definition, rules: Sequence[OutputMetadata]) -> OutputMetadata:
    """One rule for runs on different values. Sizes that differ among them are unknown."""

    def outline(metadata: OutputMetadata) -> Any:
        own = metadata.leaves[: len(metadata.leaves) - len(metadata.written)]
        return metadata.result, [(leaf.kind, leaf.dtype, len(leaf.sizes)) for leaf in own]

    first = rules[0]
    if any(outline(metadata) != outline(first) for metadata in rules):
        raise box.error(
            "returns results whose structure, rank or dtype depends on the values that it is "
            "given. An operator needs one form: make every path return it, or, if real input "
            "never takes the other paths, say what it returns with register_fake."
        )
    count = len(first.leaves) - len(first.written)
    written = tuple(sorted({index for metadata in rules for index in metadata.written}))
    columns = [[metadata.leaves[position] for metadata in rules] for position in range(count)]
    for index in written:
        writers = [metadata for metadata in rules if index in metadata.written]
        column = [metadata.leaves[count + metadata.written.index(index)] for metadata in writers]
        if len(writers) < len(rules) and index in (first.needs or ()):
            column.append(replace(column[0], reach=frozenset({index})))
        columns.append(column)
    return first.with_leaves(
        [_merged_leaf(at, column, first.needs or ()) for at, column in enumerate(columns)],
        written=written,
        saved=frozenset().union(*(metadata.saved for metadata in rules)),
        purity=max(metadata.purity for metadata in rules),
        draws=any(metadata.draws for metadata in rules),
    )


def _merged_leaf(position: int, seen: Sequence[Leaf], needs: Sequence[int]) -> Leaf:
    def agreed(name: str, otherwise: Any) -> Any:
        value = getattr(seen[0], name)
        return value if all(getattr(leaf, name) == value for leaf in seen) else otherwise

    is_tensor = seen[0].kind == "Tensor"
    sizes = tuple(
        found[0] if is_tensor and len(set(found)) == 1 else Unknown(f"{position}.{dim}")
        for dim, found in enumerate(zip(*(leaf.sizes for leaf in seen), strict=True))
    )
    return replace(
        seen[0],
        sizes=sizes,
        order=agreed("order", None),
        view=agreed("view", None),
        # A body that takes several paths may take yet another, which reaches any operand.
        reach=agreed("reach", frozenset(needs)),
    )


def generalised(
    metadata: OutputMetadata,
    hints: Sequence[int],
    probe: Callable[[list[int]], OutputMetadata | None],
) -> OutputMetadata:
    """Turn a rule for the example's sizes into formulas, by probing at other sizes.

    A variable that the body will not let change, or that no formula explains, stays fixed.
    """

    def sample(point: list[int]) -> tuple[list[int], OutputMetadata] | None:
        found = probe(point)
        alike = found is not None and (found.result, found.written) == (
            metadata.result,
            metadata.written,
        )
        if found is None or not alike:
            return None
        ranks_agree = [len(one.sizes) for one in found.leaves] == [
            len(a.sizes) for a in metadata.leaves
        ]
        return (point, found) if ranks_agree else None

    def moved(steps: dict[int, int]) -> list[int]:
        return [hint + steps.get(index, 0) for index, hint in enumerate(hints)]

    samples, steps = [(list(hints), metadata)], {}
    for index, hint in enumerate(hints):
        for step in 1, 2, 4, hint:
            if near := sample(moved({index: step})):
                further = [sample(moved({index: step * times})) for times in (2, 3, 61 // step + 4)]
                if all(further):
                    samples += [near, *filter(None, further)]
                    steps[index] = step
                break
    if len(steps) > 1:
        together = sample(moved({index: step * (index + 2) for index, step in steps.items()}))
        samples, steps = ([*samples, together], steps) if together else (samples[:1], {})

    leaves = []
    for position, leaf in enumerate(metadata.leaves):
        sizes = []
        for dim, size in enumerate(leaf.sizes):
            points = [(point, found.leaves[position].sizes[dim]) for point, found in samples]
            formula = size if isinstance(size, Unknown) else _fit(points)
            if formula is None:
                return replace(metadata, conditions=fixed(hints, range(len(hints))))
            sizes.append(formula)
        same_view = all(found.leaves[position].view == leaf.view for _, found in samples)
        if not same_view:
            return replace(metadata, conditions=fixed(hints, range(len(hints))))
        leaves.append(replace(leaf, sizes=tuple(sizes)))
    pinned = [index for index in range(len(hints)) if index not in steps]
    return metadata.with_leaves(leaves, conditions=fixed(hints, pinned), origin="learned")


def fixed(hints: Sequence[int], variables: Sequence[int]) -> tuple[Any, ...]:
    return tuple(shapes.equality(shapes.variable(index), hints[index]) for index in variables)


def _fit(points: list[tuple[list[int], Any]]) -> Any:
    """A formula that gives every size that was seen, or ``None``."""
    (base, size), *others = points
    if all(value == size for _, value in others):
        return size
    if not all(type(value) is int for _, value in points):
        return None
    slopes: dict[int, int] = {}
    for point, value in others:
        moved = [index for index in range(len(base)) if point[index] != base[index]]
        if len(moved) == 1 and value != size:
            slopes.setdefault(moved[0], (value - size) // (point[moved[0]] - base[moved[0]]))
    for formula in _candidates(base, size, slopes):
        at = ({shapes.variable(i): n for i, n in enumerate(point)} for point, _ in points)
        if [shapes.evaluate(formula, values) for values in at] == [value for _, value in points]:
            return formula
    return None


def _candidates(base: list[int], size: int, slopes: dict[int, int]) -> Iterator[Any]:
    variables = {index: shapes.variable(index) for index in slopes}
    yield size + sum(slope * (variables[i] - base[i]) for i, slope in slopes.items())
    for power in 1, 2:
        product = math.prod(base[index] ** power for index in slopes)
        if size % product == 0:
            yield size // product * math.prod(one**power for one in variables.values())
    if len(slopes) == 1:
        ((index, variable),) = variables.items()
        for divisor in 2, 3, 4, 8:
            for offset in range(divisor):
                rest = size - (base[index] + offset) // divisor
                yield shapes.floor_division(variable + offset, divisor) + rest
