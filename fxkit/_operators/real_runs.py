"""Infer metadata from real calls, for a body that cannot run on fake tensors.

Where the call has a real example, the body runs once, on a copy of it, and sees no other values.
One run cannot show which sizes depend on values, so a size is trusted only if an operand has it::

    np.cumsum(x, 0)   # x is [n0, 6] and so is the result
    np.diff(x, 1)     # [n0, ?]
    np.unique(x)      # [?]

Where there is nothing real, as for a graph that is lowered from its sizes alone, the body runs on a
few kinds of made-up values, and a size is trusted if they all agree on it. That happens on the CPU
only, since a kernel that rejects its input on a GPU ends the process's use of the device. It also
happens against the clock, since a loop that converges on real data may not on these.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxkit._compat import dispatch, shapes
from fxkit._compat.watching import OperatorWatcher
from fxkit._errors import is_user_file
from fxkit._operators.definition import Definition
from fxkit._operators.metadata import (
    GeneratorPattern,
    Leaf,
    Operands,
    OutputMetadata,
    Size,
    TensorPattern,
    Unknown,
    empty,
    variables_at,
)

T = TypeVar("T")
#: Gives values for a tensor like its first argument.
Fill = Callable[[Tensor, torch.Generator], Tensor]


def _noise(scale: float, shift: float) -> Fill:
    def fill(like: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.rand(like.shape, generator=generator, device="cpu")
        # Integers are often indices, and only 0 and 1 are likely to be in range.
        is_floating = like.is_floating_point() or like.is_complex()
        return noise * scale + shift if is_floating else noise > 0.5

    return fill


#: Values that between them satisfy most bodies and take both sides of most branches.
FILLS: tuple[Fill, ...] = (
    _noise(0.8, 0.1),
    _noise(2e3, -1e3),
    _noise(1e-3, -1e-3),
    lambda like, generator: torch.zeros(()),
    lambda like, generator: torch.ones(()),
    lambda like, generator: torch.eye(*like.shape[-2:]) if like.ndim > 1 else torch.ones(()),
)


def made_up(pattern: Sequence[Any], values: dict[Any, Any], fill: Fill | None = None) -> list[Any]:
    """Operands of the pattern, with ``values`` for its variables. No ``fill`` leaves them empty."""
    generator = torch.Generator().manual_seed(0)

    def make(operand: Any) -> Any:
        if isinstance(operand, Unknown):
            return 1.0 if operand.label == "SymFloat" else True
        if isinstance(operand, GeneratorPattern):
            return torch.Generator(operand.device)
        if not isinstance(operand, TensorPattern):
            return shapes.evaluate(operand, values)
        if operand.wrapper:
            return operand.wrapper.around(map(make, operand.wrapper.parts()))
        sizes = [shapes.evaluate(size, values) for size in operand.sizes]
        if operand.strides and not values and fill is None:
            return torch.empty_strided(
                sizes, operand.strides, dtype=operand.dtype, device=operand.device
            )
        tensor = empty(sizes, operand, operand.order)
        return tensor.copy_(fill(tensor, generator)) if fill else tensor

    return [make(operand) for operand in pattern]


def copy_examples(inputs: Sequence[Any], examples: Sequence[Any], indices: Iterable[int]) -> None:
    """Give these inputs the values of their examples."""
    for index in indices:
        if examples[index].shape == inputs[index].shape:
            pairs = (dispatch.plain_tensors([values[index]]) for values in (inputs, examples))
            for part, example in zip(*pairs, strict=True):
                part.copy_(example.detach())


class OnAccelerator(Exception):
    """Made-up values were about to reach a device other than the CPU."""


class MadeUpRuns:
    """Makes the calls of one body on made-up values, each on the CPU and within a time limit."""

    #: The first call may have to load or compile something.
    FIRST_SECONDS = 20.0
    LEAST_SECONDS = 2.0

    def __init__(self, pattern: Sequence[Any]) -> None:
        self._devices = [part.device for part in pattern if isinstance(part, TensorPattern)]
        self._seconds = self.FIRST_SECONDS

    def check_devices(self) -> None:
        """Call this before making up any values."""
        _refuse_accelerators(self._devices)

    def call(self, function: Callable[[], T]) -> T:
        """It raises ``TimeoutError`` if the function takes far longer than the quickest call."""
        start, debugger = time.monotonic(), sys.gettrace()

        def stop_if_late(frame: FrameType, event: str, argument: object) -> Any:
            """Only a line of the user's is stopped, so that no cleaning up is cut short."""
            if not is_user_file(frame.f_code.co_filename):
                return None
            if (seconds := time.monotonic() - start) > self._seconds:
                self._seconds = self.LEAST_SECONDS
                raise TimeoutError(f"it was stopped after {seconds:.0f} seconds")
            return stop_if_late

        try:
            sys.settrace(stop_if_late)
            with OperatorWatcher(_call_on_the_host).in_this_thread():
                result = function()
        finally:
            sys.settrace(debugger)
        self._seconds = min(self._seconds, self.LEAST_SECONDS + 20 * (time.monotonic() - start))
        return result


def _call_on_the_host(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    values = dispatch.tree_leaves((args, kwargs))
    devices = (value.device if isinstance(value, Tensor) else value for value in values)
    _refuse_accelerators(device for device in devices if isinstance(device, torch.device))
    if dispatch.is_collective(op):
        raise OnAccelerator("made-up values must not reach another process")
    return op(*args, **kwargs)


def _refuse_accelerators(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type not in ("cpu", "meta"):
            raise OnAccelerator(f"made-up values must not reach a kernel on {device}")


def from_one_run(
    box: Definition, metadata: OutputMetadata, operands: Operands, *, branches: bool
) -> OutputMetadata:
    """Keep of a run on the example what is likely to hold for other values and sizes too.

    ``branches`` says that the body decides by values. On another path, an operand that was
    returned as it is may then be replaced, and a box that is not strict may give any a gradient.
    """
    values = variables_at(operands.hints)
    tensors = [part for part in operands.pattern if isinstance(part, TensorPattern)]
    #: The sizes of each operand in the example, and in the pattern.
    known = [(tuple(shapes.evaluate(n, values) for n in t.sizes), t.sizes) for t in tensors]

    def sizes_of(position: int, leaf: Leaf) -> tuple[Size, ...]:
        if leaf.kind != "Tensor":
            return (Unknown(f"{position}.0"),)
        if leaf.view is not None:
            return operands.pattern[leaf.view.base].sizes if is_whole(leaf) else leaf.sizes
        if same_shape := [sizes for example, sizes in known if example == leaf.sizes]:
            return same_shape[0]
        if len(leaf.sizes) == 1:  # As from `unique` or a mask. It may be a size by chance.
            return (Unknown(f"{position}.0"),)
        return tuple(size_of(position, dim, size) for dim, size in enumerate(leaf.sizes))

    def size_of(position: int, dim: int, size: int) -> Size:
        # It is mostly the number of rows that depends on values, so that must be an operand's too.
        dims = slice(None) if dim else slice(1)
        pairs = (zip(example[dims], sizes[dims], strict=True) for example, sizes in known)
        found = {formula for pair in pairs for value, formula in pair if value == size}
        return found.pop() if len(found) == 1 else Unknown(f"{position}.{dim}")

    def is_whole(leaf: Leaf) -> bool:
        return leaf.view is not None and leaf.view.of_operand and not leaf.view.steps

    leaves = []
    for position, leaf in enumerate(metadata.leaves):
        leaf = replace(leaf, sizes=sizes_of(position, leaf))
        if branches and leaf.reach and not box.strict:
            leaf = replace(leaf, reach=frozenset(metadata.needs or ()))
        if branches and leaf.view and is_whole(leaf) and leaf.view.base not in metadata.written:
            leaf = replace(leaf, view=None)
        leaves.append(leaf)
    # The steps of a view hold the example's sizes as plain numbers.
    has_steps = any(leaf.view and not is_whole(leaf) for leaf in leaves)
    pinned = range(len(operands.hints)) if has_steps else ()
    return metadata.with_leaves(leaves, conditions=fixed(operands.hints, pinned))


def merged(box: Definition, runs: Sequence[OutputMetadata]) -> OutputMetadata:
    """The metadata that covers runs on different values. Sizes that differ are unknown."""

    def form_of(run: OutputMetadata) -> tuple[Any, ...]:
        return run.result, [(leaf.kind, leaf.dtype, len(leaf.sizes)) for leaf in run.result_leaves]

    first = runs[0]
    if any(form_of(run) != form_of(first) for run in runs):
        raise box.error(
            "returns results whose structure, rank or dtype depends on the values that it is "
            "given. An operator needs one form: make every path return it, or, if real input "
            "never takes the other paths, say what it returns with register_fake."
        )
    needs = first.needs or ()
    written = tuple(sorted({index for run in runs for index in run.written}))
    #: For each leaf, what each run has seen.
    columns = [list(column) for column in zip(*(run.result_leaves for run in runs), strict=True)]
    for index in written:
        column = [run.new_values[index] for run in runs if index in run.written]
        if len(column) < len(runs) and index in needs:  # Left alone, it passes its gradient on.
            column.append(replace(column[0], reach=frozenset({index})))
        columns.append(column)
    return first.with_leaves(
        [_merged_leaf(position, column, needs) for position, column in enumerate(columns)],
        written=written,
        saved=frozenset().union(*(run.saved for run in runs)),
        purity=max(run.purity for run in runs),
        draws=any(run.draws for run in runs),
        changes=frozenset().union(*(run.changes for run in runs)),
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


# Find formulas for the sizes of a body's results, when it cannot run on symbolic sizes.
#
# The body runs at other sizes than the example's, and a few simple formulas are tried against what
# it returns. If `n0` is 8, 9, 10, 11 and 73, and the result has 5, 5, 6, 6 and 37 rows, then it is
# taken to have `n0 // 2 + 1`. That is a guess, so `ShapeChecks` holds every real call to it.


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
