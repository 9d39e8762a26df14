"""Find formulas for the sizes of a body's results, when it cannot run on symbolic sizes.

The body runs at other sizes than the example's, and a few simple formulas are tried against what
it returns. If ``n0`` is 8, 9, 10, 11 and 73, and the result has 5, 5, 6, 6 and 37 rows, then it is
taken to have ``n0 // 2 + 1``. That is a guess, so ``ShapeChecks`` holds every real call to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fxkit._boxes.ops.infer.metadata import OutputMetadata, Size, Unknown, variables_at
from fxkit._compat import shapes

#: Runs the body with these values for the variables. It gives ``None`` if the body rejects them.
Probe = Callable[[list[int]], OutputMetadata | None]


class _Sample(NamedTuple):
    point: list[int]
    metadata: OutputMetadata


def generalised(metadata: OutputMetadata, hints: Sequence[int], probe: Probe) -> OutputMetadata:
    """Turn the metadata for the example's sizes, ``hints``, into metadata with formulas.

    A variable that the body will not let change stays fixed. If no formula fits, they all do.
    """
    samples, free = _samples(metadata, hints, probe)
    leaves = []
    for position, leaf in enumerate(metadata.leaves):
        seen = [(point, found.leaves[position]) for point, found in samples]
        sizes = [
            size if isinstance(size, Unknown) else _fit([(p, at.sizes[dim]) for p, at in seen])
            for dim, size in enumerate(leaf.sizes)
        ]
        if any(size is None for size in sizes) or any(at.view != leaf.view for _, at in seen):
            return replace(metadata, conditions=fixed(hints, range(len(hints))))
        leaves.append(replace(leaf, sizes=tuple(sizes)))
    pinned = [index for index in range(len(hints)) if index not in free]
    return metadata.with_leaves(leaves, conditions=fixed(hints, pinned), origin="learned")


def fixed(hints: Sequence[int], variables: Iterable[int]) -> tuple[Any, ...]:
    """The conditions that these variables have the example's values."""
    return tuple(shapes.equality(shapes.variable(index), hints[index]) for index in variables)


def _samples(
    metadata: OutputMetadata, hints: Sequence[int], probe: Probe
) -> tuple[list[_Sample], list[int]]:
    """Runs at several sizes, the example's first, and the variables that could be changed."""

    def sample(moves: dict[int, int]) -> _Sample | None:
        point = [hint + moves.get(index, 0) for index, hint in enumerate(hints)]
        found = probe(point)
        is_alike = found is not None and _form_of(found) == _form_of(metadata)
        return _Sample(point, found) if found and is_alike else None

    samples = [_Sample(list(hints), metadata)]
    #: The smallest step by which each variable can move. A size may have to be even, say.
    steps: dict[int, int] = {}
    for index, hint in enumerate(hints):
        for step in 1, 2, 4, hint:
            if near := sample({index: step}):
                further = [sample({index: step * times}) for times in (2, 3, 61 // step + 4)]
                if all(further):
                    samples += [near, *filter(None, further)]
                    steps[index] = step
                break
    if len(steps) > 1:
        together = sample({index: step * (index + 2) for index, step in steps.items()})
        if together is None:
            return samples[:1], []
        samples.append(together)
    return samples, list(steps)


def _form_of(metadata: OutputMetadata) -> tuple[Any, ...]:
    return metadata.result, metadata.written, [len(leaf.sizes) for leaf in metadata.leaves]


def _fit(points: list[tuple[list[int], Size]]) -> Size | None:
    """A formula that gives the size that was seen at each point, if there is one."""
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
        if all(shapes.evaluate(formula, variables_at(point)) == value for point, value in points):
            return formula
    return None


def _candidates(base: list[int], size: int, slopes: dict[int, int]) -> Iterator[Size]:
    """Formulas that give ``size`` at ``base``: a linear one, products, and rounded fractions."""
    variables = {index: shapes.variable(index) for index in slopes}
    yield size + sum(slope * (variables[i] - base[i]) for i, slope in slopes.items())
    for power in 1, 2:
        product = math.prod(base[index] ** power for index in slopes)
        if size % product == 0:
            yield size // product * math.prod(symbol**power for symbol in variables.values())
    if len(slopes) == 1:
        ((index, variable),) = variables.items()
        for divisor in 2, 3, 4, 8:
            for offset in range(divisor):
                rest = size - (base[index] + offset) // divisor
                yield shapes.floor_division(variable + offset, divisor) + rest
