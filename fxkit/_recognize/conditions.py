"""The inputs for which a match holds. Everything else is guarded.

``x.sum(-1) / 8`` is a mean only while the last size is 8, and attention with a window of 128 is
causal attention only up to that length. The rule for sizes:

1. Sizes that the code ties together, as ``x * weight`` does its last ones, form a *group*. A group
   is free if both sides agree when it is doubled, made odd and made 1, and else keeps its value.
2. Code may change its ways at an integer that it spells out, so a free size may not exceed the
   least such *limit*. The limits up to 256 are dropped if both sides also agree well beyond them.

One run on symbolic sizes shows the groups and the limits. The ranks, a common float dtype, autocast
and the first ``bool`` input are each tried at the other usual values, and guarded if one differs.
All else keeps its value. ``verdict_on`` applies the whole rule.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxkit._compat import shapes
from fxkit._compat.dispatch import sdpa_backends
from fxkit._operators.metadata import Autocast, autocasting, variables_at
from fxkit._recognize.examples import TRIAL_DEVICE, TensorSpec, blanks, count_elements, describe
from fxkit._recognize.patterns import Binding, Pattern
from fxkit._recognize.regions import Region
from fxkit._recognize.runs import WatchedCall
from fxkit._recognize.trials import (
    ORDINARY,
    SMALL,
    Comparison,
    Differs,
    DoesNotRun,
    Function,
    Trial,
    Trials,
    verdict_of,
    why_body_fails,
)

#: Inputs with more elements than this are shrunk for the trials, where the region allows it.
_COMFORTABLE = 2**15
#: From this many on, last dimensions are shrunk too. They are the likeliest to have gone into a
#: constant, such as their root.
_UNCOMFORTABLE = 2**18
#: A region whose inputs cannot be shrunk below this many elements is not tried.
MOST_ELEMENTS = 2**24
#: No trial goes beyond a larger limit than this.
_MODEST = 256
_THOROUGH = ORDINARY, SMALL._replace(gradients=False)
#: At this scale both a function's main terms and its ``eps`` show.
_QUICK = (Trial((1e-2,), gradients=False),)
_USUAL_DTYPES = torch.float32, torch.bfloat16, torch.float64, torch.float16


class Aspect(NamedTuple):
    """An input's ``"value"``, the ``"autocast"`` on its device, or an attribute (``"shape"``)."""

    input: int
    aspect: str
    #: Which item of that is meant, counted from the end.
    dim: int | None = None


class Condition(NamedTuple):
    """``compare(left, right)`` must hold, where ``right`` is a constant or another ``Aspect``."""

    left: Aspect
    compare: Callable[[Any, Any], Any]
    right: Any


def _sizes(examples: Sequence[Any]) -> dict[Aspect, int]:
    """Each size of a tensor, and each integer that comes from outside the region."""
    found = {}
    for index, example in enumerate(examples):
        if type(example) is int:
            found[Aspect(index, "value")] = example
        elif isinstance(example, TensorSpec | torch.Size):
            aspect = "shape" if isinstance(example, TensorSpec) else "value"
            shape = example.shape if isinstance(example, TensorSpec) else example
            for dim, size in enumerate(shape, -len(shape)):
                found[Aspect(index, aspect, dim)] = size
    return found


def _by_size(examples: Sequence[Any]) -> dict[int, list[Aspect]]:
    equal: dict[int, list[Aspect]] = {}
    for read, size in _sizes(examples).items():
        equal.setdefault(size, []).append(read)
    return equal


def _resized(examples: Sequence[Any], reads: Sequence[Aspect], size: int) -> list[Any]:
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

    def resized(reads: Sequence[Aspect]) -> list[Any]:
        changed = _resized(examples, reads, next(unused))
        return changed if _runs(region, changed) else examples

    if any(read.dim is not None for read in equal.get(0, ())):
        examples = resized([read for read in equal[0] if read.dim is not None])
    spelled = {*region.integers, *region.numbers}
    for size in sorted((size for size in equal if size > 8), reverse=True):
        leading = [read for read in equal[size] if read.dim != -1]
        is_also_last = len(leading) < len(equal[size])
        can_change = any(read.dim is not None for read in leading) and (
            is_also_last or size not in spelled
        )
        if can_change and count_elements(examples) > comfortable:
            examples = resized(leading)
    for size, reads in sorted(_by_size(examples).items(), reverse=True):
        most = _UNCOMFORTABLE if size > _MODEST else 4 * _UNCOMFORTABLE
        if size > 8 and size not in region.numbers and count_elements(examples) > most:
            examples = resized(reads)
    return examples


def _runs(region: Region, examples: Sequence[Any]) -> bool:
    try:
        WatchedCall(region, blanks(examples, in_double=True), stands_for=torch.float32)
    except Exception:  # The sizes do not fit together.
        return False
    return True


def on_sizes(comparison: Comparison, examples: Sequence[Any], is_static: bool) -> list[Condition]:
    """What the sizes must be like, for a match that has been checked on ``examples``.

    Args:
        comparison: The match.
        examples: The region's own, or smaller ones.
        is_static: The graph has no other sizes than its example's.

    Raises:
        Differs: The example itself is not among those sizes, or the match rests on a size of 1, at
            which too many computations are equal.
    """
    real = _sizes(comparison.region.examples)
    if is_static and real == _sizes(examples):
        return []
    examples = _without_ones(comparison, examples)
    groups, derived, limits = _groups_and_limits(comparison, examples)
    sizes = _sizes(examples)
    found = [
        Condition(read, operator.eq, sizes[read])
        for read in sizes
        if read not in derived and not any(read in group for group in groups)
    ]
    for group in groups:
        size, first = sizes[group[0]], max(group, key=real.__getitem__)

        def agrees(
            other: int, trials: Sequence[Trial] = _QUICK, group: list[Aspect] = group
        ) -> bool | None:
            changed = _resized(examples, group, other)
            values = variables_at([n for read, n in _sizes(changed).items() if sizes[read] > 1])
            for read, formula in derived.items():
                changed = _resized(changed, [read], shapes.evaluate(formula, values))
            return comparison.agrees(changed, trials)

        if not agrees(2 * size, _THOROUGH) or False in (agrees((size + 1) | 1), agrees(1)):
            found += [Condition(read, operator.eq, size) for read in group if real[read] > 1] or [
                Condition(read, operator.eq, 1)
                for read in group  # They were enlarged for trials.
            ]
            continue
        largest_tried = max((limit for limit in limits if limit <= _MODEST), default=0)
        beyond = size * (2 * largest_tried // size + 1)
        cleared = largest_tried if beyond <= 2 * size or agrees(beyond) else 0
        found += [Condition(first, operator.le, limit) for limit in limits if limit > cleared][:1]
        # Both sides raise where tensors do not fit, but the body never sees a number from outside.
        found += [
            Condition(first, operator.eq, r)
            for r in group
            if r.aspect == "value" and r != first and real[r] == real[first]
        ]
    for left, compare, right in found:
        if not compare(real[left], real.get(right, right)):
            raise Differs(f"what it computes depends on its sizes, and changes at size {right}")
    return found


def _without_ones(comparison: Comparison, examples: Sequence[Any]) -> Sequence[Any]:
    """The examples with each size of 1 made larger where the region allows that.

    Those in one place, counted from the end, change together, to the size that they broadcast to.
    """
    ones = _by_size(examples).get(1, [])
    by_place = [
        [read for read in ones if read.dim == dim] for dim in {read.dim: 0 for read in ones}
    ]
    numbers = [read for read in ones if read.aspect == "value"]
    for reads in [*by_place, *([*reads, *numbers] for reads in by_place), ones] if ones else ():
        sizes = _sizes(examples)
        beside = [n for read, n in sizes.items() if read[1:] == reads[0][1:] and n > 1]
        for size in dict.fromkeys([*beside, 3]) if all(sizes[read] == 1 for read in reads) else ():
            verdict = comparison.agrees(changed := _resized(examples, reads, size), _THOROUGH)
            if verdict is False and not beside:
                raise Differs("it is only equal because a size of the example is 1")
            examples = changed if verdict else examples
            if verdict is not None:
                break
    return examples


def _groups_and_limits(
    comparison: Comparison, examples: Sequence[Any]
) -> tuple[list[list[Aspect]], dict[Aspect, Any], list[int]]:
    """Run both sides with a symbol for each size. A size that either pins is in no group.

    Neither is one that follows from others, such as a flattened one. Those come with a formula.
    """
    sandbox, sizes = shapes.Sandbox(), {r: n for r, n in _sizes(examples).items() if n > 1}
    symbols = dict(zip(sizes, sandbox.sizes(list(sizes.values()), ()), strict=True))
    for read, symbol in symbols.items():
        examples = _resized(examples, [read], symbol)
    try:
        with sandbox.entered():
            inputs = [e.empty(TRIAL_DEVICE) if isinstance(e, TensorSpec) else e for e in examples]
            runs = WatchedCall(comparison.region, inputs), WatchedCall(comparison.box, inputs)
            for ours, theirs in zip(runs[0].result, runs[1].result, strict=True):
                ours.expand_as(theirs)  # Their sizes are tied too.
    except Exception:  # It takes only plain sizes, so all of them keep their values.
        return [], {}, []
    reads, formulas = list(sizes), sandbox.derived_variables()
    derived = {reads[i]: formula for i, formula in formulas.items() if reads[i].aspect == "shape"}
    groups = [[reads[index] for index in group] for group in sandbox.tied_variables()]
    groups = [group for group in groups if not derived.keys() & set(group)]
    spelled = {*runs[0].limits, *runs[1].limits, *sandbox.bounds()}
    return groups, derived, sorted(limit for limit in spelled if 2 < limit < 2**62)


def on_ranks(comparison: Comparison, examples: Sequence[Any], is_fixed: bool) -> list[Condition]:
    """``x.mean(2)`` is ``x.mean(-1)`` for one rank only. ``is_fixed`` keeps them all, untried."""
    ranks = [len(spec.shape) for spec in comparison.region.leaf_specs]
    tallest = tuple(index for index, rank in enumerate(ranks) if rank == max(ranks))
    choices = dict.fromkeys([tallest, *((index,) for index in range(len(ranks)))])
    for chosen, grows in itertools.product(choices, (True, False)):
        changed = list(examples)
        for index in chosen:
            shape = examples[index].shape
            changed[index] = examples[index].with_shape((2, *shape) if grows else shape[1:])
        verdict = False if is_fixed else comparison.agrees(changed, _QUICK)
        if verdict is False or (verdict is None and grows and chosen == tallest):
            return [Condition(Aspect(i, "ndim"), operator.eq, rank) for i, rank in enumerate(ranks)]
    return []


def on_dtypes(comparison: Comparison, examples: Sequence[Any]) -> list[Condition]:
    """A cast that does nothing on the example may act on another dtype, or under autocast."""
    specs = comparison.region.leaf_specs
    floats = [index for index, spec in enumerate(specs) if spec.dtype.is_floating_point]
    dtypes = {specs[index].dtype for index in floats}

    def differs(indices: Sequence[int], dtype: torch.dtype, autocast: Autocast = ()) -> bool:
        changed = list(examples)
        for index in indices:
            changed[index] = dataclasses.replace(examples[index], dtype=dtype)
        return verdict_of(lambda: comparison.check_rounded(changed, autocast)) is False

    found = []
    half = ((TRIAL_DEVICE.type, torch.bfloat16),)
    if not comparison.region.autocast and differs((), torch.bfloat16, half):
        found.append(Condition(Aspect(0, "autocast"), operator.eq, False))
    pins = [Condition(Aspect(i, "dtype"), operator.eq, spec.dtype) for i, spec in enumerate(specs)]
    unseen = [dtype for dtype in _USUAL_DTYPES if dtype not in dtypes]
    if len(dtypes) != 1 or len(bad := [d for d in unseen if differs(floats, d)]) > 1:
        return found + pins
    found += [pin for index, pin in enumerate(pins) if index not in floats]  # As for a mask.
    first, *others = (Aspect(index, "dtype") for index in floats)
    found += [Condition(first, operator.ne, dtype) for dtype in bad]
    if others and any(differs([index], unseen[0]) for index in floats):
        found += [Condition(first, operator.eq, other) for other in others]
    else:
        found += [Condition(other, operator.ne, dtype) for other in others for dtype in bad]
    return found


def on_other_values(comparison: Comparison, examples: Sequence[Any]) -> list[Condition]:
    """For the inputs that are neither tensors nor sizes, such as a ``training`` flag."""
    found = []
    flags = [index for index, example in enumerate(examples) if type(example) is bool]
    for index, example in enumerate(examples):
        if isinstance(example, TensorSpec | torch.Size | torch.device) or type(example) is int:
            continue
        flipped = [*examples[:index], not example, *examples[index + 1 :]]
        # Two flags that are each of no account might matter together.
        if flags[:1] != [index] or not verdict_of(functools.partial(comparison.check_all, flipped)):
            found.append(Condition(Aspect(index, "value"), operator.eq, example))
    return found


# Decide whether a bound box can stand for a region, and on which conditions.


#: The trials first run on about this many elements, if the region takes so few.
_FEW_ELEMENTS = 2**12


class Freedom(enum.Enum):
    """How a graph's inputs may differ from its example."""

    NONE = enum.auto()
    #: As in a compiler's graph with symbolic sizes, which checks ranks and dtypes itself.
    NUMBERS = enum.auto()
    ANY = enum.auto()


class Verdict(NamedTuple):
    """What the trials have found out about a match."""

    conditions: list[Condition]
    #: For each result, whether the box lays it out in memory as the region does.
    keeps_layout: list[bool]


def verdict_on(
    region: Region, pattern: Pattern, binding: Binding, freedom: Freedom, trials: Trials
) -> Verdict:
    """Run all the trials.

    Few matches depend on a batch size or a length, so most trials can run on small tensors. Where
    that finds a difference, the usual sizes have the last word.

    Raises:
        Differs: The region is no match.
    """
    usual, small = trial_examples(region), trial_examples(region, _FEW_ELEMENTS)
    if small != usual:
        with contextlib.suppress(Differs, DoesNotRun):
            Comparison(trials, region, pattern.bound(binding)).check(usual, ORDINARY)
            return _verdict_at(small, region, pattern, binding, freedom, trials)
    return _verdict_at(usual, region, pattern, binding, freedom, trials)


def _verdict_at(
    examples: Sequence[Any],
    region: Region,
    pattern: Pattern,
    binding: Binding,
    freedom: Freedom,
    trials: Trials,
) -> Verdict:
    box = pattern.bound(binding)
    comparison = Comparison(trials, region, box)
    comparison.check_all(examples)
    if region.autocast:
        _check_dtypes_under_autocast(region, box)
    keeps_layout = _keeps_layout(region, box, trials.inputs(examples, ORDINARY))

    found = on_sizes(comparison, examples, is_static=freedom is Freedom.NONE)
    if freedom is not Freedom.NONE:
        found += on_other_values(comparison, examples)
    if freedom is Freedom.ANY:
        # A result is laid out again by a permutation, which suits only one rank.
        ranks = on_ranks(comparison, examples, is_fixed=not all(keeps_layout))
        found = [*ranks, *on_dtypes(comparison, examples), *found]
    return Verdict(found, keeps_layout)


def _keeps_layout(region: Region, box: Function, inputs: Sequence[Any]) -> list[bool]:
    with sdpa_backends(
        "FLASH_ATTENTION", "MATH"
    ):  # The trials have passed, so the real kernel takes these.
        ours, theirs = (
            WatchedCall(side, inputs, stands_for=torch.float32).result for side in (region, box)
        )
    return [
        describe(actual).order in (noted.order, describe(expected).order)
        for noted, expected, actual in zip(region.result_specs, ours, theirs, strict=True)
    ]


def _check_dtypes_under_autocast(region: Region, box: Function) -> None:
    """Each type of device has its own rules, and the trials have only seen those of theirs."""
    with shapes.Sandbox().entered(), autocasting(region.autocast):
        try:
            results = box(*(spec.empty(spec.device) for spec in region.leaf_specs))
        except Exception as error:
            raise Differs(f"under autocast, {why_body_fails(error)}") from None
    for spec, result in zip(region.result_specs, results, strict=True):
        if spec.dtype != result.dtype:
            raise Differs(f"under autocast it gives {spec.dtype}, and the body {result.dtype}")
