"""Compare a region with a box on made-up tensors.

The model's own values are never used: weights of ones hide ``1 + weight``, and inputs near one hide
an ``eps``. The trials run in ``float64`` with every cast between floating-point types left out, so
that a tight tolerance tells two formulas apart even in a ``bfloat16`` model. A last comparison in
the model's own dtypes finds what only those show, such as an overflow.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._lowering.recognize.cuts import Region
from fxkit._lowering.recognize.examples import TRIAL_DEVICE, TensorSpec, specs_in
from fxkit._lowering.recognize.operators import TRANSCENDENTAL, Branch, Run, Unsuitable
from fxkit._objects.equality import difference, largest_magnitude

Function = Callable[..., tuple[Tensor, ...]]
#: About the rounding of ``float32``, to which a model's constants are often written out.
_TOLERANCE = 1e-6


class Trial(NamedTuple):
    """How to draw the inputs, and how much must agree."""

    #: The scale of each tensor in turn.
    scales: tuple[float, ...]
    #: Applied to the normal numbers before they are scaled.
    change: Callable[[Tensor], Tensor] | None = None
    gradients: bool = True
    #: Where the region gives NaN or infinity, so must the box. Otherwise a box may be more stable.
    is_strict: bool = False
    #: Masks are all false, and integers are large or negative.
    has_odd_indices: bool = False
    tolerance: float = _TOLERANCE


ORDINARY = Trial((1.0,), is_strict=True)
SMALL = Trial((1e-4,))
_RANDOM = (
    ORDINARY,
    SMALL,
    Trial((1.0,), torch.abs),
    *(Trial((scale,)) for scale in (1e-8, 1e-2, 1e1, 1e2)),
    Trial((1e-3, 1e1, 1.0)),
    Trial((1e1, 1e-3, 1e-1)),
)
#: Ties and zeros, at which two spellings of one function may choose other subgradients.
_SPECIAL = (
    Trial((1.0,), torch.round, gradients=False),
    Trial((0.0,), gradients=False),
    Trial((1.0,), gradients=False, has_odd_indices=True),
)
#: These reach a soft clamp such as ``1e9 * tanh(x / 1e9)``.
_HUGE = tuple(Trial((scale,), gradients=False, tolerance=1e-3) for scale in (1e5, 1e10, 1e20))


class DoesNotRun(Exception):
    """The region itself rejects these inputs, so they say nothing of the box."""


class Trials:
    """Runs the trials of one search. Tensors are drawn once, from a generator of its own."""

    def __init__(self) -> None:
        self._normal: dict[Hashable, Tensor] = {}

    def glance(self, function: Function, examples: Sequence[Any]) -> tuple[Tensor, ...] | None:
        """The results of the first trial, or ``None``. It rules out nearly every candidate."""
        try:
            inputs = self._inputs(examples, ORDINARY._replace(gradients=False), in_double=True)
            results: tuple[Tensor, ...] = _run(function, inputs, _coarsest(examples)).result
        except Exception:  # Only a candidate that runs can match.
            return None
        return results

    def why_different(self, region: Region, box: Function, examples: Sequence[Any]) -> str:
        """How the region differs from the box at the sizes of ``examples``, or ``""``."""
        seen: list[tuple[Run, Run]] = []
        for trial in _RANDOM:
            try:
                if reason := self.compare(region, box, examples, trial, seen):
                    return _why_other_branches(seen) or reason
            except DoesNotRun as error:
                if trial is ORDINARY:
                    return f"it does not run on random tensors ({error})"
        if not any(all(r.isfinite().all() for r in ours.result) for ours, _ in seen):
            return "it gives NaN or infinity on all random tensors"
        if reason := _why_other_branches(seen):
            return reason
        curves = [sum(run.names[name] for name in TRANSCENDENTAL) for run in seen[0]]
        for trial in (*_SPECIAL, *(_HUGE if curves[0] != curves[1] else ())):
            try:
                if reason := self.compare(region, box, examples, trial):
                    return reason
            except DoesNotRun:
                continue
        try:
            return self.compare_rounded(region, box, examples)
        except DoesNotRun as error:
            return f"it does not run in its own dtypes on the {TRIAL_DEVICE} ({error})"

    def compare(
        self,
        region: Region,
        box: Function,
        examples: Sequence[Any],
        trial: Trial,
        seen: list[tuple[Run, Run]] | None = None,
    ) -> str:
        """One trial in ``float64``. The two runs are added to ``seen``, with their branches.

        Raises:
            DoesNotRun: The region fails.
        """
        inputs = self._inputs(examples, trial, in_double=True)
        dtype = _coarsest([*examples, *region.result_specs])
        runs = _run_both(region, box, inputs, dtype, notes=seen is not None)
        if isinstance(runs, str):
            return runs
        if seen is not None:
            seen.append(runs)
        ours, theirs = runs
        if list(map(ours.is_view, ours.result)) != list(map(theirs.is_view, theirs.result)):
            return "only one of the two returns a view of an input"
        for index, (expected, actual) in enumerate(zip(ours.result, theirs.result, strict=True)):
            if found := _difference(expected, actual, trial):
                return f"its values differ {_on(trial)}: {found}"
            if trial.gradients and (found := self._gradients(expected, actual, inputs, trial)):
                of_result = f" of result {index}" if len(ours.result) > 1 else ""
                return f"its gradient{of_result} differs {_on(trial)}: {found}"
        return ""

    def compare_rounded(self, region: Region, box: Function, examples: Sequence[Any]) -> str:
        """Compare values in the dtypes of ``examples``, with room for their rounding.

        Raises:
            DoesNotRun: The region fails.
        """
        limits = torch.finfo(_coarsest(examples))
        overflows_early = limits.max < 1e6
        for scale in (1.0, math.sqrt(limits.max) if overflows_early else 1e-3):
            trial = Trial((scale,), gradients=False, tolerance=max(1e-3, 16 * limits.eps))
            runs = _run_both(region, box, self._inputs(examples, trial, in_double=False), None)
            if isinstance(runs, str):
                return runs
            for expected, actual in zip(runs[0].result, runs[1].result, strict=True):
                if found := _difference(expected, actual, trial):
                    return f"its values differ in {limits.dtype} {_on(trial)}: {found}"
        return ""

    def _gradients(
        self, expected: Tensor, actual: Tensor, inputs: Sequence[Any], trial: Trial
    ) -> str:
        sources = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        if expected.requires_grad != actual.requires_grad:
            return "only one of the two has one"
        if not expected.requires_grad:
            return ""
        weights = self._drawn(tuple(expected.shape), expected.is_complex(), -1)
        try:
            wanted, found = (
                torch.autograd.grad(result, sources, weights, retain_graph=True, allow_unused=True)
                for result in (expected, actual)
            )
        except RuntimeError as error:
            return f"it cannot be computed ({_first_line(error)})"
        for source, first, second in zip(sources, wanted, found, strict=True):
            if (first is None) != (second is None):
                return "only one of the two gives an input a gradient"
            # A gradient that cancels to nothing is only as exact as the terms of its sum.
            usual = largest_magnitude(expected) / (largest_magnitude(source) or 1.0)
            if first is not None and (reason := _difference(first, second, trial, 1e-3 * usual)):
                return reason
        return ""

    def _inputs(self, examples: Sequence[Any], trial: Trial, *, in_double: bool) -> list[Any]:
        inputs = list(examples)
        specs = [(i, spec) for i, spec in enumerate(examples) if isinstance(spec, TensorSpec)]
        sizes = [size for _, spec in specs for size in spec.shape if size > 1]
        for turn, (index, spec) in enumerate(specs):
            values, dtype = self._drawn(spec.shape, spec.dtype.is_complex, turn), spec.dtype
            if spec.is_differentiable:
                values = trial.change(values) if trial.change and not dtype.is_complex else values
                values = values * trial.scales[turn % len(trial.scales)]
                dtype = values.dtype if in_double else dtype
            elif dtype is torch.bool:
                values = _mask(values, trial)
            else:  # It may be an index into any dimension.
                values = (values * 100).round()
                values = values if trial.has_odd_indices else values % min(sizes, default=2)
            tensor = spec.empty(TRIAL_DEVICE, dtype).copy_(values)
            inputs[index] = tensor.requires_grad_(trial.gradients and spec.is_differentiable)
        return inputs

    def _drawn(self, shape: tuple[int, ...], is_complex: bool, seed: int) -> Tensor:
        key = shape, is_complex, seed
        if key in self._normal:
            return self._normal[key]
        generator = torch.Generator(TRIAL_DEVICE).manual_seed(seed + 1)
        dtype = torch.complex128 if is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=dtype, device=TRIAL_DEVICE)
        if values.numel() <= 2**16:
            self._normal[key] = values
        return values


def _mask(normal: Tensor, trial: Trial) -> Tensor:
    """Each row has both values, so that no softmax is left without an element."""
    if trial.has_odd_indices:
        return torch.zeros_like(normal, dtype=torch.bool)
    mask = normal > 0
    if mask.ndim and mask.shape[-1] > 1:
        mask[..., 0], mask[..., -1] = True, False
    return mask


def _coarsest(examples: Sequence[Any]) -> torch.dtype:
    dtypes = [spec.dtype for spec in specs_in(examples) if spec.dtype.is_floating_point]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def _run(
    function: Function, inputs: Sequence[Any], dtype: torch.dtype | None, notes: bool = False
) -> Run:
    """Code that draws is run again from a fixed seed, so that two runs draw the same."""
    run = Run(function, inputs, stands_for=dtype, notes=notes)
    if run.draws:
        torch.default_generator.manual_seed(0)
        run = Run(function, inputs, stands_for=dtype, notes=notes)
    return run


def _run_both(
    region: Region,
    box: Function,
    inputs: Sequence[Any],
    dtype: torch.dtype | None,
    notes: bool = False,
) -> tuple[Run, Run] | str:
    try:
        ours = _run(region, inputs, dtype, notes)
    except Unsuitable as error:
        return f"it {error}"
    except Exception as error:
        raise DoesNotRun(_first_line(error)) from error
    try:
        return ours, _run(box, inputs, dtype, notes)
    except Exception as error:  # What the body rejects and the region takes is a difference.
        return why_body_fails(error)


def why_body_fails(error: Exception) -> str:
    if isinstance(error, Unsuitable):
        return f"the body {error}"
    return f"the body fails on its tensors ({_first_line(error)})"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def _on(trial: Trial) -> str:
    if trial.has_odd_indices:
        return "for a mask that is all false, or for large integers"
    return "on inputs of scale " + " and ".join(f"{scale:.3g}" for scale in trial.scales)


def looks_equal(expected: Tensor, actual: Tensor) -> bool:
    """A quick test that any two results pass which pass the first trial."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    allowed = 10 * _TOLERANCE * largest_magnitude(expected)
    return torch.allclose(expected, actual, rtol=0, atol=allowed, equal_nan=True)


def _difference(expected: Tensor, actual: Tensor, trial: Trial, least_scale: float = 0.0) -> str:
    expected, actual = expected.detach(), actual.detach()
    if not trial.is_strict and (expected.shape, expected.dtype) == (actual.shape, actual.dtype):
        actual = actual.where(expected.isfinite(), expected)
    found = difference(expected, actual, tolerance=trial.tolerance, least_scale=least_scale)
    return found.removeprefix("Tensor-likes are not close! ").partition(" Greatest relative")[0]


def _why_other_branches(seen: list[tuple[Run, Run]]) -> str:
    """Compare by structure what the trials have not tested by value."""
    if not seen:
        return ""
    ours, theirs = (_merged([runs[side] for runs in seen]) for side in (0, 1))
    for first, second, message in (
        (ours, theirs, "it has {} that the body lacks"),
        (theirs, ours, "the body has {} that it lacks"),
    ):
        for branch in first:
            if len(branch.outcomes) == 2:
                is_shared = not branch.is_clamp or any(other.is_clamp for other in second)
            else:
                is_shared = any(_is_same_branch(branch, other) for other in second)
            if not is_shared:
                return message.format(branch.name)
    return ""


def _merged(runs: list[Run]) -> list[Branch]:
    """The branches of the first run, each with its outcomes in all of them."""
    return [
        dataclasses.replace(same[0], outcomes=set().union(*(branch.outcomes for branch in same)))
        for same in zip(*(run.branches for run in runs), strict=True)
    ]


def _is_same_branch(first: Branch, second: Branch) -> bool:
    if (first.name, len(first.operands)) != (second.name, len(second.operands)):
        return False
    pairs = zip(first.operands, second.operands, strict=True)
    return all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in pairs)
