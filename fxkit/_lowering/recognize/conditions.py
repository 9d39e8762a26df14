"""Find out for which other inputs a match holds, and keep the trials of a large model small.

``x.sum(-1) / 8`` is a mean only while the last size is 8. So a match is tried again at other sizes,
ranks, dtypes and switches, and whatever breaks it becomes a condition that the graph then checks.

Sizes seldom change alone: in ``x * weight`` the last size of both must. The sizes that are equal in
the example are therefore changed one at a time, then in pairs and so on, until the two sides run
and agree. A size for which that never happens is pinned.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fxkit._lowering.recognize.cuts import Region
from fxkit._lowering.recognize.examples import TensorSpec, blanks, count_elements
from fxkit._lowering.recognize.operators import Run
from fxkit._lowering.recognize.trials import ORDINARY, SMALL, DoesNotRun, Function, Trials

#: Inputs with more elements than this are shrunk for the trials, where the region allows it.
_COMFORTABLE = 2**15
#: Sizes up to this are not shrunk, and a limit up to this is tried out and not assumed.
_MODEST = 256
#: How many sets of equal sizes are changed together before the rest are pinned.
_MOST_GROUPS = 500


class Read(NamedTuple):
    """One aspect of a region's input: ``"value"``, or an attribute such as ``"shape"``."""

    input: int
    aspect: str
    #: Which item of that is meant, counted from the end.
    dim: int | None = None


class Condition(NamedTuple):
    """``compare(left, right)`` must hold, where ``right`` is a constant or another ``Read``."""

    left: Read
    compare: Callable[[Any, Any], Any]
    right: Any


def _sizes(examples: Sequence[Any]) -> dict[Read, int]:
    """Each size of a tensor, and each integer that comes from outside the region."""
    found = {}
    for index, example in enumerate(examples):
        if type(example) is int:
            found[Read(index, "value")] = example
        elif isinstance(example, TensorSpec | torch.Size):
            is_tensor = isinstance(example, TensorSpec)
            shape = example.shape if isinstance(example, TensorSpec) else example
            for dim, size in enumerate(shape, -len(shape)):
                found[Read(index, "shape" if is_tensor else "value", dim)] = size
    return found


def _resized(examples: Sequence[Any], reads: Sequence[Read], size: int) -> list[Any]:
    changed = list(examples)
    for index, aspect, dim in reads:
        if dim is None:
            changed[index] = size
            continue
        shape = list(changed[index].shape if aspect == "shape" else changed[index])
        shape[dim] = size
        changed[index] = (
            changed[index].with_shape(shape) if aspect == "shape" else torch.Size(shape)
        )
    return changed


def _by_size(sizes: dict[Read, int]) -> dict[int, list[Read]]:
    equal: dict[int, list[Read]] = {}
    for read, size in sizes.items():
        equal.setdefault(size, []).append(read)
    return equal


def trial_examples(region: Region) -> list[Any]:
    """The region's examples, with large sizes made small unless the region spells them out."""
    examples = region.examples
    if count_elements(examples) <= _COMFORTABLE:
        return examples
    equal = _by_size(_sizes(examples))
    unused = (size for size in itertools.count(6, 2) if size not in equal)
    # A last dimension is the likeliest to have gone into a constant, such as its root.
    for size in sorted(equal, key=lambda s: (any(read.dim == -1 for read in equal[s]), -s)):
        is_last = any(read.dim == -1 for read in equal[size])
        if count_elements(examples) <= _COMFORTABLE:
            break
        if size > (_MODEST if is_last else 16) and size not in region.constants:
            smaller = _resized(examples, equal[size], next(unused))
            examples = smaller if _runs(region, smaller) else examples
    return examples


def _runs(region: Region, examples: Sequence[Any]) -> bool:
    try:
        Run(region, blanks(examples))
    except Exception:  # The sizes do not fit together.
        return False
    return True


class Conditions:
    """Tries one match on other inputs than the ``examples`` on which it has been checked."""

    def __init__(
        self, trials: Trials, region: Region, box: Function, examples: Sequence[Any]
    ) -> None:
        self._trials, self._region, self._box, self._examples = trials, region, box, examples

    def on_sizes(self, integers: Sequence[int]) -> list[Condition] | None:
        """``None`` if a size that was shrunk matters, since the trials then say nothing.

        ``integers`` are those that either side spells out. One may be a limit, as in ``x[:100]``.
        """
        real, tried = _sizes(self._region.examples), _sizes(self._examples)
        limits = sorted({abs(n) for n in integers if abs(n) < 2**62} - set(real.values()))
        found = []
        for size, reads in _by_size(tried).items():
            pinned = set(reads)
            for group, is_tied in self._free_groups(reads, size, limits):
                pinned -= set(group)
                first, *others = group
                found += [Condition(first, operator.eq, other) for other in others if is_tied]
                distant = [limit for limit in limits if limit > _MODEST]
                if distant and real[first] > distant[0]:
                    if real[first] != size:
                        return None
                    distant = [limit for limit in distant if limit > size]
                found += [Condition(first, operator.le, limit) for limit in distant[:1]]
            if any(real[read] != size for read in pinned):
                return None
            found += [Condition(read, operator.eq, size) for read in reads if read in pinned]
        return found

    def _free_groups(
        self, reads: list[Read], size: int, limits: list[int]
    ) -> Iterator[tuple[Sequence[Read], bool]]:
        """Each set of equal sizes that may change together, and whether they must stay equal."""
        others = [2 * size if size > 1 else 3, (size + 1) | 1, 1]
        others += [limit + 1 for limit in limits if size < limit <= _MODEST][-1:]
        groups = (g for n in range(len(reads)) for g in itertools.combinations(reads, n + 1))
        free: set[Read] = set()
        differing: set[Read] = set()
        unsettled = (group for group in groups if free.isdisjoint(group))
        for group in itertools.islice(unsettled, _MOST_GROUPS):
            changed = [_resized(self._examples, group, n) for n in dict.fromkeys(others)]
            verdict = self._agrees(changed[0])
            if verdict and all(self._agrees(examples) is not False for examples in changed[1:]):
                free.update(group)
                has_number = any(read.aspect == "value" for read in group)
                yield group, has_number or not differing.isdisjoint(group)
            elif verdict is not None:
                differing.update(group)
            if len(free) == len(reads):
                return

    def on_ranks(self) -> list[Condition]:
        """``x.mean(2)`` is ``x.mean(-1)`` for one rank only."""
        specs = self._specs()
        highest = max(len(spec.shape) for spec in specs.values())
        tallest = [index for index, spec in specs.items() if len(spec.shape) == highest]
        for chosen in dict.fromkeys([tuple(tallest), *((index,) for index in specs)]):
            for grows in True, False:
                examples = list(self._examples)
                for index in chosen:
                    shape = specs[index].shape
                    examples[index] = specs[index].with_shape((2, *shape) if grows else shape[1:])
                verdict = self._agrees(examples)
                if verdict is False or (verdict is None and grows and list(chosen) == tallest):
                    return self.fixed_ranks()
        return []

    def fixed_ranks(self) -> list[Condition]:
        specs = self._specs().items()
        return [Condition(Read(i, "ndim"), operator.eq, len(spec.shape)) for i, spec in specs]

    def on_dtypes(self) -> list[Condition]:
        """A cast that does nothing on the example may do something on another dtype."""
        floats = {i: spec for i, spec in self._specs().items() if spec.dtype.is_floating_point}
        reads = {index: Read(index, "dtype") for index in self._specs()}
        dtypes = {spec.dtype for spec in floats.values()}

        def differs(indices: Sequence[int], dtype: torch.dtype) -> bool:
            examples = list(self._examples)
            for index in indices:
                examples[index] = dataclasses.replace(floats[index], dtype=dtype)
            try:
                return bool(self._trials.compare_rounded(self._region, self._box, examples))
            except DoesNotRun:
                return False

        # A mask of another dtype means something else.
        pinned = [index for index in reads if index not in floats or len(dtypes) > 1]
        found = [Condition(reads[i], operator.eq, self._examples[i].dtype) for i in pinned]
        if len(dtypes) == 1:
            first, *others = floats
            usual = (torch.float32, torch.bfloat16, torch.float64, torch.float16)
            unseen = [dtype for dtype in usual if dtype not in dtypes]
            bad = [dtype for dtype in unseen if differs(list(floats), dtype)]
            found += [Condition(reads[first], operator.ne, dtype) for dtype in bad]
            if others and (bad or any(differs([index], unseen[0]) for index in floats)):
                found += [Condition(reads[first], operator.eq, reads[index]) for index in others]
        return found

    def on_other_values(self) -> list[Condition]:
        """For the inputs that are neither tensors nor sizes, such as a ``training`` flag."""
        found = []
        for index, example in enumerate(self._examples):
            if isinstance(example, TensorSpec | torch.Size | torch.device) or type(example) is int:
                continue
            if type(example) is bool:
                flipped = [*self._examples[:index], not example, *self._examples[index + 1 :]]
                if not self._trials.why_different(self._region, self._box, flipped):
                    continue
            found.append(Condition(Read(index, "value"), operator.eq, example))
        return found

    def _specs(self) -> dict[int, TensorSpec]:
        return {index: self._examples[index] for index in self._region.leaves}

    def _agrees(self, examples: Sequence[Any]) -> bool | None:
        """``None`` if the region itself does not take such inputs."""
        trials = ORDINARY, SMALL._replace(gradients=False)
        try:
            return not any(
                self._trials.compare(self._region, self._box, examples, t) for t in trials
            )
        except DoesNotRun:
            return None
