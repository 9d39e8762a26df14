"""Decide whether a bound box can stand for a region, and on which conditions."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxkit._boxes.ops.infer.metadata import autocasting
from fxkit._compat import shapes
from fxkit._compat.dispatch.contexts import sdpa_backends
from fxkit._recognize import conditions
from fxkit._recognize.conditions import Condition, trial_examples
from fxkit._recognize.examples import describe
from fxkit._recognize.patterns import Binding, Pattern
from fxkit._recognize.regions import Region
from fxkit._recognize.runs import Run
from fxkit._recognize.trials import (
    ORDINARY,
    Comparison,
    Differs,
    DoesNotRun,
    Function,
    Trials,
    why_body_fails,
)

#: The trials first run on about this many elements, if the region takes so few.
_SMALL = 2**12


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
    usual, small = trial_examples(region), trial_examples(region, _SMALL)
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

    found = conditions.on_sizes(comparison, examples, only_shrunk=freedom is Freedom.NONE)
    if freedom is not Freedom.NONE:
        found += conditions.on_other_values(comparison, examples)
    if freedom is Freedom.ANY:
        # A result is laid out again by a permutation, which suits only one rank.
        ranks = conditions.on_ranks(comparison, examples, is_fixed=not all(keeps_layout))
        found = [*ranks, *conditions.on_dtypes(comparison, examples), *found]
    return Verdict(found, keeps_layout)


def _keeps_layout(region: Region, box: Function, inputs: Sequence[Any]) -> list[bool]:
    with sdpa_backends(
        "FLASH_ATTENTION", "MATH"
    ):  # The trials have passed, so the real kernel takes these.
        ours, theirs = (
            Run(side, inputs, stands_for=torch.float32).result for side in (region, box)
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
