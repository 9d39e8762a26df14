"""Find out for which other inputs a match holds, and keep the trials of a large model small.

``x.sum(-1) / 8`` is a mean only while the last size is 8. So a match is tried again at other sizes,
ranks, dtypes and switches, and whatever breaks it becomes a condition that the graph then checks.

Sizes seldom change alone: in ``x * weight`` the last size of both must. The sizes that are equal in
the example are therefore changed one at a time, then in pairs and so on, until the two sides run
and agree. A size for which that never happens is *pinned* to its value.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fxkit._recognize.examples import TensorSpec, blanks, count_elements
from fxkit._recognize.regions import Region
from fxkit._recognize.runs import Run
from fxkit._recognize.trials import ORDINARY, SMALL, Comparison, Differs, DoesNotRun, Trial

#: Inputs with more elements than this are shrunk for the trials, where the region allows it.
_COMFORTABLE = 2**15
#: From this many on, last dimensions are shrunk too. They are the likeliest to have gone into a
#: constant, such as their root.
_UNCOMFORTABLE = 2**18
#: A region whose inputs cannot be shrunk below this many elements is not tried.
MOST_ELEMENTS = 2**24
#: A limit up to this is tried out. A match is guarded against passing a larger one.
_MODEST = 256
#: How many sets of equal sizes are changed together before the rest are pinned.
_MOST_GROUPS = 500
_THOROUGH = ORDINARY, SMALL._replace(gradients=None)
#: At this scale both a function's main terms and its ``eps`` show.
_QUICK = (Trial((1e-2,), gradients=None),)
_USUAL_DTYPES = torch.float32, torch.bfloat16, torch.float64, torch.float16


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
            aspect = "shape" if isinstance(example, TensorSpec) else "value"
            shape = example.shape if isinstance(example, TensorSpec) else example
            for dim, size in enumerate(shape, -len(shape)):
                found[Read(index, aspect, dim)] = size
    return found


def _by_size(examples: Sequence[Any]) -> dict[int, list[Read]]:
    equal: dict[int, list[Read]] = {}
    for read, size in _sizes(examples).items():
        equal.setdefault(size, []).append(read)
    return equal


def _resized(examples: Sequence[Any], reads: Sequence[Read], size: int) -> list[Any]:
    changed = list(examples)
    for index, aspect, dim in reads:
        old = changed[index]
        if dim is None:
            changed[index] = size
            continue
        shape = list(old.shape if aspect == "shape" else old)
        shape[dim] = size
        changed[index] = old.with_shape(shape) if aspect == "shape" else torch.Size(shape)
    return changed


def trial_examples(region: Region, comfortable: int = _COMFORTABLE) -> list[Any]:
    """The region's examples, with no size of 0, and with large sizes made small if it can."""
    examples, equal = region.examples, _by_size(region.examples)
    unused = (size for size in itertools.count(4, 2) if size not in equal)

    def resized(reads: Sequence[Read]) -> list[Any]:
        changed = _resized(examples, reads, next(unused))
        try:
            Run(region, blanks(changed, in_double=True), stands_for=torch.float32)
        except Exception:  # The sizes do not fit together.
            return examples
        return changed

    if any(read.dim is not None for read in equal.get(0, ())):
        examples = resized([read for read in equal[0] if read.dim is not None])
    spelled = {*region.integers, *region.numbers}
    for size in sorted((size for size in equal if size > 8), reverse=True):
        leading = [read for read in equal[size] if read.dim != -1]
        is_also_last = len(leading) < len(equal[size])
        can_change = any(read.dim for read in leading) and (is_also_last or size not in spelled)
        if can_change and count_elements(examples) > comfortable:
            examples = resized(leading)
    for size, reads in sorted(_by_size(examples).items(), reverse=True):
        if size > _MODEST and size not in spelled and count_elements(examples) > _UNCOMFORTABLE:
            examples = resized(reads)
    return examples


class Conditions:
    """Tries one match on other inputs than the ``examples`` on which it has been checked."""

    def __init__(self, comparison: Comparison, examples: Sequence[Any]) -> None:
        self._comparison, self._region, self._examples = comparison, comparison.region, examples
        self._specs: list[TensorSpec] = list(examples[: len(self._region.leaf_specs)])
        self._real, self._tried = _sizes(self._region.examples), _sizes(examples)

    def on_sizes(self, body_limits: Sequence[int], only_shrunk: bool) -> list[Condition]:
        """What the sizes must be like.

        Args:
            body_limits: The integers in the body's code.
            only_shrunk: The graph has no other sizes than the example's, so only try those that
                the trials did not have.

        Raises:
            Differs: The match rests on a size that the trials have changed, or on one of 0 or 1,
                at which too many computations are equal.
        """
        in_body = {abs(limit) for limit in body_limits} - set(self._real.values())
        limits = sorted(n for n in {*map(abs, self._region.limits), *in_body} if n < 2**62)
        found = []
        for size, reads in _by_size(self._examples).items():
            is_shrunk = self._real[reads[0]] != size
            if only_shrunk and not is_shrunk:
                continue
            others = self._other_sizes(size, limits, in_body)
            pinned, differing = set(reads), set[Read]()
            for group in self._free_groups(reads, others, differing):
                pinned -= set(group)
                found += self._ties(group, differing)
                found += self._below_limits(group[0], limits)
            if pinned and is_shrunk:
                raise Differs("it is too large to try, and what it computes depends on its sizes")
            if size <= 1 and any(read.aspect == "shape" for read in pinned & differing):
                raise Differs(f"it is only equal because a size of the example is {size}")
            found += [Condition(read, operator.eq, size) for read in reads if read in pinned]
        return found

    def _other_sizes(self, size: int, limits: list[int], in_body: set[int]) -> list[int]:
        """A multiple, an odd size, 1, and those at which either side may change its ways."""
        found = [2 * size if size > 1 else 3, (size + 1) | 1, 1]
        found += sorted(limit for limit in in_body if 1 < limit <= _MODEST)[:4]
        for limit in [limit for limit in limits if size <= limit <= _MODEST][-1:]:
            step = max(size, 1)
            found += [(limit // step + 1) * step] if limit >= found[0] else []
        return [other for other in dict.fromkeys(found) if other != size]

    def _free_groups(
        self, reads: list[Read], others: list[int], differing: set[Read]
    ) -> Iterator[Sequence[Read]]:
        """Each set of equal sizes that may change together. The others go into ``differing``."""
        groups = (g for n in range(len(reads)) for g in itertools.combinations(reads, n + 1))
        free: set[Read] = set()
        unsettled = (group for group in groups if free.isdisjoint(group))
        for group in itertools.islice(unsettled, _MOST_GROUPS):
            first, *rest = (_resized(self._examples, group, size) for size in others)
            verdict = self._agrees(first, _THOROUGH)
            if verdict is None and (size := self._broadcast_to(group)):
                verdict = self._agrees(_resized(self._examples, group, size), _THOROUGH)
            if verdict and all(self._agrees(examples) is not False for examples in rest):
                free.update(group)
                yield group
            elif verdict is not None:
                differing.update(group)
            if len(free) == len(reads):
                return

    def _broadcast_to(self, group: Sequence[Read]) -> int | None:
        """For one size of 1, the size that another tensor has in that place."""
        if len(group) > 1 or self._tried[group[0]] != 1 or group[0].dim is None:
            return None
        return next((n for read, n in self._tried.items() if read[1:] == group[0][1:] and n > 1), 0)

    def _ties(self, group: Sequence[Read], differing: set[Read]) -> list[Condition]:
        """The sizes that must stay equal. Most need no guard, since both sides raise otherwise."""
        first, *others = group
        if any(read.aspect == "value" or read in differing for read in group):
            return [Condition(first, operator.eq, other) for other in others]
        if not others or self._tried[first] == 1:
            return []
        # A size of 1 may broadcast where any other raises.
        tied = (r for r in group if self._agrees(_resized(self._examples, [r], 1)) is False)
        partners = (others[0] if read == first else read for read in tied)
        return [Condition(first, operator.eq, read) for read in dict.fromkeys(partners)]

    def _below_limits(self, read: Read, limits: list[int]) -> list[Condition]:
        """A size must not pass a limit that is too distant to try."""
        distant = [limit for limit in limits if limit > _MODEST and limit >= self._tried[read]]
        if distant and self._real[read] > distant[0]:
            raise Differs(f"it is too large to try, and may change at a size of {distant[0]}")
        return [Condition(read, operator.le, limit) for limit in distant[:1]]

    def on_ranks(self) -> list[Condition]:
        """``x.mean(2)`` is ``x.mean(-1)`` for one rank only."""
        ranks = [len(spec.shape) for spec in self._specs]
        tallest = tuple(index for index, rank in enumerate(ranks) if rank == max(ranks))
        for chosen in dict.fromkeys([tallest, *((index,) for index in range(len(ranks)))]):
            for grows in True, False:
                examples = list(self._examples)
                for index in chosen:
                    shape = examples[index].shape
                    examples[index] = examples[index].with_shape(
                        (2, *shape) if grows else shape[1:]
                    )
                verdict = self._agrees(examples)
                if verdict is False or (verdict is None and grows and chosen == tallest):
                    return self.fixed_ranks()
        return []

    def fixed_ranks(self) -> list[Condition]:
        ranks = enumerate(len(spec.shape) for spec in self._specs)
        return [Condition(Read(index, "ndim"), operator.eq, rank) for index, rank in ranks]

    def on_dtypes(self) -> list[Condition]:
        """A cast that does nothing on the example may do something on another dtype."""
        specs = self._specs
        floats = [index for index, spec in enumerate(specs) if spec.dtype.is_floating_point]
        dtypes = {specs[index].dtype for index in floats}

        def differs(indices: Sequence[int], dtype: torch.dtype) -> bool:
            examples = list(self._examples)
            for index in indices:
                examples[index] = dataclasses.replace(specs[index], dtype=dtype)
            return _verdict_of(lambda: self._comparison.check_rounded(examples)) is False

        pins = [Condition(Read(i, "dtype"), operator.eq, s.dtype) for i, s in enumerate(specs)]
        unseen = [dtype for dtype in _USUAL_DTYPES if dtype not in dtypes]
        bad = [dtype for dtype in unseen if differs(floats, dtype)] if len(dtypes) == 1 else unseen
        if len(bad) > 1:
            return pins
        # A mask of another dtype means something else.
        found = [pin for index, pin in enumerate(pins) if index not in floats]
        first, *others = (Read(index, "dtype") for index in floats)
        found += [Condition(first, operator.ne, dtype) for dtype in bad]
        if others and (bad or any(differs([index], unseen[0]) for index in floats)):
            found += [Condition(first, operator.eq, other) for other in others]
        return found

    def on_other_values(self) -> list[Condition]:
        """For the inputs that are neither tensors nor sizes, such as a ``training`` flag."""
        found = []
        flags = [index for index, example in enumerate(self._examples) if type(example) is bool]
        for index, example in enumerate(self._examples):
            if isinstance(example, TensorSpec | torch.Size | torch.device) or type(example) is int:
                continue
            # Two flags that are each of no account might matter together.
            if flags[:1] != [index] or not self._agrees_when_flipped(index):
                found.append(Condition(Read(index, "value"), operator.eq, example))
        return found

    def _agrees_when_flipped(self, index: int) -> bool:
        examples = list(self._examples)
        examples[index] = not examples[index]
        return bool(_verdict_of(lambda: self._comparison.check_all(examples)))

    def _agrees(self, examples: Sequence[Any], trials: Sequence[Trial] = _QUICK) -> bool | None:
        def check() -> None:
            for trial in trials:
                self._comparison.check(examples, trial)

        return _verdict_of(check)


def _verdict_of(check: Callable[[], object]) -> bool | None:
    """Whether the two sides agree, or ``None`` if the region itself does not take such inputs."""
    try:
        check()
    except Differs:
        return False
    except DoesNotRun:
        return None
    return True
