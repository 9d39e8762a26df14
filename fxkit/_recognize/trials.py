"""Compare a region with a box on made-up tensors.

The model's own values are never used: weights of ones hide ``1 + weight``, and inputs near one hide
an ``eps``. The trials run in ``float64`` with every cast between floating-point types left out, so
that a tight tolerance tells two formulas apart even in a ``bfloat16`` model. Another comparison in
the model's own dtypes finds what only those show, such as an overflow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._compat.dispatch import storage_id
from fxkit._errors import first_line
from fxkit._operators.metadata import Autocast, autocasting
from fxkit._recognize.examples import (
    TRIAL_DEVICE,
    TensorSpec,
    coarsest_dtype,
    count_elements,
    double_of,
    on_trial_device,
)
from fxkit._recognize.operators import traits_of, why_other_branches
from fxkit._recognize.regions import Region
from fxkit._recognize.runs import Unsuitable, WatchedCall
from fxkit._state.equality import difference, largest_magnitude

Function = Callable[..., tuple[Tensor, ...]]
#: A number up to this is a way to write minus infinity in a mask.
_MINUS_INFINITY = -1e9
#: How many elements of a result a glance keeps.
_GLANCED = 256
#: Two glances that are further apart than this belong to different computations.
NEAR = 1e-4


class Trial(NamedTuple):
    """How to draw the inputs, and how much must agree."""

    #: The scale of each tensor in turn.
    scales: tuple[float, ...]
    #: Applied to the normal numbers before they are scaled.
    change: Callable[[Tensor], Tensor] | None = None
    #: Whether the box's gradients must equal the region's.
    gradients: bool = True
    #: Where the region gives NaN or infinity, so must the box. Otherwise a box may be more stable.
    is_strict: bool = False
    #: The value of each element of a mask. Integers are then large or negative.
    mask: bool | None = None
    #: The default is about the rounding of ``float32``, to which constants are often written out.
    tolerance: float = 1e-6
    #: How a message names these inputs, if not by their scale.
    words: str = ""

    def __str__(self) -> str:
        scales = " and ".join(f"{scale:.3g}" for scale in self.scales)
        return self.words or f"on inputs of scale {scales}"


def _to_bounds(bounds: Sequence[float], normal: Tensor) -> Tensor:
    """Each element becomes one of the bounds, so that ``x > 0.3`` differs from ``x >= 0.3``."""
    choices = torch.tensor([*bounds, *(-bound for bound in bounds)], dtype=normal.dtype)
    return choices[(1000 * normal).long() % len(choices)]


ORDINARY = Trial((1.0,), is_strict=True)
SMALL = Trial((1e-4,))
_RANDOM = (
    ORDINARY,
    SMALL,
    Trial((1.0,), torch.abs),
    Trial((1.0,), lambda normal: normal - 16, gradients=False, words="on inputs far below zero"),
    *(Trial((scale,)) for scale in (1e-8, 1e-2, 1e1, 1e2)),
    Trial((1e-3, 1e1, 1.0)),
    Trial((1e1, 1e-3, 1e-1)),
)
#: At ties and zeros, two spellings of one function may choose other subgradients, and then differ.
_SPECIAL = (
    Trial((1.0,), lambda normal: (4 * normal).round() / 4, words="on inputs with ties"),
    Trial((0.0,), words="on zeros"),
)
_MASKED = tuple(
    Trial((1.0,), mask=value, words=f"for a mask of all {value} or large integers")
    for value in (False, True)
)


class DoesNotRun(Exception):
    """The region itself rejects these inputs, so they say nothing of the box."""


class Differs(Exception):
    """The region and the box differ. The message says how, and calls the region "it"."""


class Trials:
    """Makes the tensors of one search, from a generator of its own."""

    def __init__(self) -> None:
        self._normal: dict[Hashable, Tensor] = {}

    def glance(self, function: Function, examples: Sequence[Any]) -> list[Tensor] | None:
        """Some elements of each result in the first trial. They rule out nearly every candidate."""
        try:
            inputs = self.inputs(examples, ORDINARY._replace(gradients=False))
            results = WatchedCall(function, inputs, stands_for=coarsest_dtype(examples)).result
        except Exception:  # Only a candidate that runs can match.
            return None
        samples = (result.flatten()[:: result.numel() // _GLANCED | 1] for result in results)
        real = (sample.real if sample.is_complex() else sample for sample in samples)
        return [sample.detach().double().nan_to_num(0.0, 1e300, -1e300) for sample in real]

    def inputs(self, examples: Sequence[Any], trial: Trial, in_double: bool = True) -> list[Any]:
        """A value for each example. The same examples always give the same values."""
        inputs = list(examples)
        specs = [(i, spec) for i, spec in enumerate(examples) if isinstance(spec, TensorSpec)]
        sizes = [size for _, spec in specs for size in spec.shape if size > 1]
        for turn, (index, spec) in enumerate(specs):
            values = self.normal(spec.shape, spec.dtype.is_complex, turn)
            if spec.is_differentiable:
                if trial.change and not spec.dtype.is_complex:
                    values = trial.change(values)
                values = values * trial.scales[turn % len(trial.scales)]
            elif spec.dtype is torch.bool:
                values = _mask(values, trial)
            else:  # It may be an index into any dimension.
                values = (values * 100).round()
                values = values % min(sizes, default=2) if trial.mask is None else values
            dtype = double_of(spec.dtype) if in_double else spec.dtype
            tensor = spec.empty(TRIAL_DEVICE, dtype).copy_(values)
            inputs[index] = tensor.requires_grad_(bool(trial.gradients) and spec.is_differentiable)
        return inputs

    def normal(self, shape: tuple[int, ...], is_complex: bool, seed: int) -> Tensor:
        key = shape, is_complex, seed
        if key in self._normal:
            return self._normal[key]
        generator = torch.Generator(TRIAL_DEVICE).manual_seed(seed + 1)
        dtype = torch.complex128 if is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=dtype, device=TRIAL_DEVICE)
        if values.numel() <= 2**16:
            self._normal[key] = values
        return values


def distance(first: Tensor, second: Tensor) -> float:
    """How far apart two glances are, from 0 to 1."""
    if first.shape != second.shape or not first.numel():
        return 1.0
    return float(((first - second).abs() / (first.abs() + second.abs() + 1e-9)).mean())


class Comparison:
    """One region and one bound box.

    Each method returns if the two agree, and otherwise raises ``Differs`` or ``DoesNotRun``.
    """

    def __init__(self, trials: Trials, region: Region, box: Function) -> None:
        self._trials, self.region, self.box = trials, region, box

    def check_all(self, examples: Sequence[Any]) -> None:
        """Every trial, at the sizes of ``examples``. It only raises ``Differs``."""
        try:
            first = self._check_random(examples)
            self.check_rounded(examples)
        except DoesNotRun as error:
            raise Differs(f"it does not run on random tensors ({error})") from None

        trials = [*_SPECIAL]
        if not all(spec.is_differentiable for spec in self.region.leaf_specs):
            trials += _MASKED
        found = {branch.bound for run in first for branch in run.branches if branch.is_clamp}
        if bounds := sorted(b for b in found if b is not None and math.isfinite(b)):
            to_bounds = functools.partial(_to_bounds, bounds)
            trials.append(Trial((1.0,), to_bounds, words="at the bound of a comparison"))
        trials += [Trial((scale,), gradients=False, tolerance=1e-3) for scale in _far_scales(first)]
        for trial in trials:
            try:
                self.check(examples, trial)
            except DoesNotRun:  # An index is out of range, say.
                continue

    def agrees(self, examples: Sequence[Any], trials: Sequence[Trial]) -> bool | None:
        """Whether some trials pass. ``None`` if the inputs are huge, or the region rejects them."""
        if count_elements(examples) > 2**22:
            return None
        return verdict_of(lambda: list(map(functools.partial(self.check, examples), trials)))

    def _check_random(self, examples: Sequence[Any]) -> tuple[WatchedCall, WatchedCall]:
        """The trials on normal numbers, and the branches in them. Returns the first runs."""
        seen: list[tuple[WatchedCall, WatchedCall]] = []

        def check_branches() -> None:
            in_region, in_body = ([runs[side].branches for runs in seen] for side in (0, 1))
            if reason := why_other_branches(in_region, in_body):
                raise Differs(reason)

        for trial in _RANDOM:
            try:
                self.check(examples, trial, seen)
            except DoesNotRun:
                if trial is ORDINARY:
                    raise
            except Differs:
                check_branches()  # "It has a clamp" says more than "its values differ".
                raise
        check_branches()
        if not any(all(result.isfinite().any() for result in run.result) for run, _ in seen):
            raise Differs("it gives NaN or infinity on all random tensors")
        return seen[0]

    def check(
        self,
        examples: Sequence[Any],
        trial: Trial,
        seen: list[tuple[WatchedCall, WatchedCall]] | None = None,
    ) -> None:
        """One trial in ``float64``. The two runs are added to ``seen``, with their branches."""
        inputs = self._trials.inputs(examples, trial)
        dtype = coarsest_dtype([*examples, *self.region.result_specs])
        ours, theirs = self._run_both(inputs, dtype, notes_branches=seen is not None)
        if seen is not None:
            seen.append((ours, theirs))
        for index, (expected, actual) in enumerate(zip(ours.result, theirs.result, strict=True)):
            of_result = f" of result {index}" if len(ours.result) > 1 else ""
            if found := _value_difference(expected, actual, trial):
                raise Differs(f"its values{of_result} differ {trial}: {found}")
            if trial.gradients and (found := self._gradients(expected, actual, inputs, trial)):
                raise Differs(f"its gradients{of_result} differ {trial}: {found}")

    def check_rounded(self, examples: Sequence[Any], autocast: Autocast = ()) -> None:
        """Compare values in the dtypes of ``examples``, with room for their rounding."""
        autocast = autocast or on_trial_device(self.region.autocast)
        dtypes = [coarsest_dtype(examples), *(dtype for _, dtype in autocast)]
        limits = max(map(torch.finfo, dtypes), key=lambda limits: limits.eps)
        overflows_early = limits.max < 1e6
        for scale in (1.0, math.sqrt(limits.max) if overflows_early else 1e-3, 0.0):
            trial = Trial((scale,), gradients=False, tolerance=max(1e-3, 16 * limits.eps))
            inputs = self._trials.inputs(examples, trial, in_double=False)
            with autocasting(autocast):
                ours, theirs = self._run_both(inputs, None)
            if _aliasing(ours) != _aliasing(theirs):
                raise Differs("only one of the two returns a view of an input or of another result")
            if dtypes == [torch.float64] and torch.float32 in theirs.casts - ours.casts:
                raise Differs("it computes in torch.float64, and the body casts to torch.float32")
            found = _first_difference(ours.result, theirs.result, trial)
            if found and scale > 1:  # So near to an overflow, a box may be the more exact one.
                doubles = self._trials.inputs(examples, trial)
                exact = WatchedCall(self.region, doubles, stands_for=dtypes[0]).result
                exact = [e.to(own.dtype) for e, own in zip(exact, ours.result, strict=True)]
                found = _first_difference(exact, theirs.result, trial) and found
            if found:
                raise Differs(f"its values differ in torch.{limits.dtype} {trial}: {found}")

    def _run_both(
        self, inputs: Sequence[Any], dtype: torch.dtype | None, notes_branches: bool = False
    ) -> tuple[WatchedCall, WatchedCall]:
        try:
            ours = WatchedCall(self.region, inputs, stands_for=dtype, notes_branches=notes_branches)
        except Unsuitable as error:
            raise Differs(f"it {error}") from None
        except Exception as error:
            raise DoesNotRun(first_line(error)) from None
        try:
            theirs = WatchedCall(self.box, inputs, stands_for=dtype, notes_branches=notes_branches)
        except Exception as error:  # What the body rejects and the region takes is a difference.
            raise Differs(why_body_fails(error)) from None
        if len(theirs.result) != len(ours.result):
            raise Differs(f"the body returns {len(theirs.result)} results for its tensors")
        return ours, theirs

    def _gradients(
        self, expected: Tensor, actual: Tensor, inputs: Sequence[Any], trial: Trial
    ) -> str:
        """How the gradients of a random weighting of one result differ, or ``""``."""
        sources = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        if expected.requires_grad != actual.requires_grad:
            return "only one of the two has any"
        if not expected.requires_grad:
            return ""
        weights = self._trials.normal(tuple(expected.shape), expected.is_complex(), -1)
        try:
            wanted, found = (
                torch.autograd.grad(result, sources, weights, retain_graph=True, allow_unused=True)
                for result in (expected, actual)
            )
        except Exception as error:  # A registered backward may raise anything.
            return f"they cannot be computed ({first_line(error)})"
        scale = _usual_magnitude(expected, trial)
        for source, first, second in zip(sources, wanted, found, strict=True):
            if first is None or second is None:
                reason = "" if first is second else "only one of the two gives an input a gradient"
            else:
                # A gradient that cancels to nothing is only as exact as the terms of its sum.
                terms = 1e-3 * scale / (largest_magnitude(source) or 1.0)
                reason = _difference(first, second, trial, max(largest_magnitude(first), terms))
            if reason:
                return reason
        return ""


def _mask(normal: Tensor, trial: Trial) -> Tensor:
    """Each row of a random mask has both values, so that no softmax is left without an element."""
    if trial.mask is not None:
        return torch.full_like(normal, trial.mask, dtype=torch.bool)
    mask = normal > 0
    if mask.ndim and mask.shape[-1] > 1:
        mask[..., 0], mask[..., -1] = True, False
    return mask


def _far_scales(runs: Sequence[WatchedCall]) -> list[float]:
    """The scales beyond those of the random trials at which either side may change its ways.

    A tiny constant shows only on inputs near it or its root. Huge inputs reach a clamp that has no
    comparison, such as ``1e9 * tanh(x / 1e9)``. But they would turn rounding into another phase
    of a sine, and outgrow what a mask subtracts.
    """
    numbers = [number for run in runs for number in run.numbers]
    tiny = {number for number in map(abs, numbers) if 1e-100 < number < 1e-8}
    found = sorted({scale for number in tiny for scale in (number, math.sqrt(number))})
    is_periodic = all(traits_of(run.names).periodic for run in runs)
    has_mask = any(number <= _MINUS_INFINITY for number in numbers)
    return found if is_periodic or has_mask else [*found, 1e5, 1e30]


def _aliasing(run: WatchedCall) -> list[tuple[bool, int]]:
    """For each result, whether it is a view of an input, and the first result with its memory."""
    storages = list(map(storage_id, run.result))
    return [(run.is_view(result), storages.index(storage_id(result))) for result in run.result]


def why_body_fails(error: Exception) -> str:
    if isinstance(error, Unsuitable):
        return f"the body {error}"
    return f"the body fails ({first_line(error)})"


def verdict_of(check: Callable[[], object]) -> bool | None:
    """Whether the two sides agree, or ``None`` if the region itself does not take such inputs."""
    try:
        check()
    except Differs:
        return False
    except DoesNotRun:
        return None
    return True


def _first_difference(expected: Sequence[Tensor], actual: Sequence[Tensor], trial: Trial) -> str:
    pairs = zip(expected, actual, strict=True)
    return next(filter(None, (_value_difference(*pair, trial) for pair in pairs)), "")


def _value_difference(expected: Tensor, actual: Tensor, trial: Trial) -> str:
    return _difference(expected, actual, trial, _usual_magnitude(expected, trial))


def _usual_magnitude(result: Tensor, trial: Trial) -> float:
    """That of the largest element, unless that is far beyond the inputs, as a mask's -1e9 is."""
    plausible = 10 * max(1.0, *trial.scales) ** 2
    return min(largest_magnitude(result), plausible)


def _difference(expected: Tensor, actual: Tensor, trial: Trial, magnitude: float) -> str:
    """An element may be off by the tolerance, times its own size or ``magnitude``."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        ours, theirs = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (expected, actual))
        return f"it gives {ours} where the body gives {theirs}"
    if not (expected.is_floating_point() or expected.is_complex()):
        return difference(expected, actual)
    expected, actual = expected.detach(), actual.detach()
    if expected.itemsize == 1:  # An 8-bit float has few operators, and may round either way.
        trial = trial._replace(tolerance=torch.finfo(expected.dtype).eps)
        expected, actual = expected.float(), actual.float()
    allowed = trial.tolerance * magnitude
    is_close = torch.isclose(actual, expected, trial.tolerance, allowed, equal_nan=True)
    if is_close.all():
        return ""
    is_wrong = ~is_close if trial.is_strict else ~is_close & expected.isfinite()
    if not is_wrong.any():
        return ""
    expected, actual = expected[is_wrong], actual[is_wrong]
    worst = (expected - actual).abs().argmax()
    return f"it gives {expected[worst].item():.7g} where the body gives {actual[worst].item():.7g}"
