"""Sort ATen's operators by what a comparison of values can tell about them.

A smooth function that agrees with another on random inputs agrees everywhere. A clamp is not
smooth, and no ordinary input reaches the one in ``x.clamp(max=1e30)``. So each comparison is noted
as a ``Branch``, with the ways that it has gone:

* if it has gone both ways, the comparison of values has tested it;
* if not, the other side must have the very same one.

An operator that is not known to be smooth counts as a branch that was never tested. A gap in these
tables therefore costs a match, and never makes a false one.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._compat.dispatch import tree_leaves


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PRODUCTS = _words("mm bmm mv dot addmm baddbmm addmv convolution")
#: The other operators that combine many elements into one. A largest element counts as smooth,
#: since random values make each element the largest in turn.
REDUCTIONS = _words(
    """sum mean prod cumsum var std var_mean std_mean linalg_vector_norm norm amax amin max min
    logsumexp _softmax _safe_softmax _log_softmax avg_pool2d native_layer_norm native_group_norm
    _fused_rms_norm"""
)
_PERIODIC = _words("sin cos tan polar")
_LOGARITHMS = _words("log log2 log10 log1p")
#: The other smooth functions that arithmetic and roots cannot spell.
_TRANSCENDENTAL = _LOGARITHMS | _words(
    """exp exp2 expm1 logaddexp logsumexp sigmoid logit log_sigmoid_forward tanh sinh cosh asinh
    acosh atanh asin acos atan erf erfc erfinv special_ndtr silu gelu mish glu softplus elu celu
    _softmax _safe_softmax _log_softmax"""
)
_ARITHMETIC = _words(
    """add sub rsub mul div neg reciprocal pow sqrt rsqrt addcmul addcdiv lerp complex logical_not
    logical_and logical_or bitwise_not bitwise_and bitwise_or"""
)
#: These move elements or make constants. Views need no entry.
_MOVES = _words(
    """clone copy _to_copy _unsafe_view cat stack flip roll repeat unsafe_split constant_pad_nd
    tril triu index index_select gather embedding slice_scatter select_scatter squeeze unsqueeze
    transpose t arange eye full full_like new_full ones ones_like new_ones zeros zeros_like
    new_zeros empty empty_like new_empty fill zero scalar_tensor lift_fresh_copy"""
)
_SMOOTH = {*_PRODUCTS, *REDUCTIONS, *_PERIODIC, *_TRANSCENDENTAL, *_ARITHMETIC, *_MOVES}
#: For each operator that compares its first argument: the bounds, or the parameters that hold them.
_BOUNDS: dict[str, tuple[str | float, ...]] = {
    **dict.fromkeys(_words("lt le gt ge eq ne maximum minimum fmax fmin"), ("other",)),
    **dict.fromkeys(_words("clamp clamp_min clamp_max"), ("min", "max")),
    **dict.fromkeys(_words("relu leaky_relu elu celu _prelu_kernel abs sign"), (0.0,)),
    **dict.fromkeys(_words("hardswish hardsigmoid"), (-3.0, 3.0)),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
}
#: For each operator that picks elements, the parameter that says which.
_CONDITIONS = {"where": "condition", "masked_fill": "mask"}


class Traits(NamedTuple):
    """How many operators of some kinds a computation calls. Comparing these saves most trials."""

    products: int = 0
    #: Operators that combine many elements into one, the products included.
    reductions: int = 0
    periodic: int = 0
    #: The other functions that arithmetic and roots cannot spell.
    transcendental: int = 0
    #: Operators that pick elements by a mask.
    selections: int = 0

    def plus(self, other: Traits) -> Traits:
        return Traits._make(map(operator.add, self, other))

    def is_within(self, other: Traits) -> bool:
        return all(map(operator.le, self, other))


UNLIMITED = Traits._make([sys.maxsize] * len(Traits._fields))


def traits_of(names: Sequence[str]) -> Traits:
    """The traits of code that calls these operators."""
    products = sum(name in _PRODUCTS for name in names)
    reductions, *others = (
        sum(name in kind for name in names)
        for kind in (REDUCTIONS, _PERIODIC, _TRANSCENDENTAL, _CONDITIONS)
    )
    return Traits(products, products + reductions, *others)


def traits_of_spellings(names: Sequence[str], mixed_sums: int) -> tuple[Traits, Traits]:
    """The least and the most traits that another spelling of some code has.

    Args:
        names: The operators that the code calls.
        mixed_sums: How many of its reductions, like ``(x * y).sum(-1)``, can be products.
    """
    own = traits_of(names)
    least = Traits(
        reductions=min(own.reductions, 1),
        periodic=min(own.periodic, 1),
        # `exp(log(x) / 2)` is a root.
        transcendental=min(own.transcendental, 1) if _LOGARITHMS.isdisjoint(names) else 0,
    )
    # Attention selects only when it is given a mask of `bool`.
    selecting = {"_safe_softmax", "tril", "triu", *_CONDITIONS, *_BOUNDS}
    can_select = not selecting.isdisjoint(names)
    most = Traits(
        products=own.products + mixed_sums,
        # One operator, such as a layer norm, can be spelled with several.
        reductions=3 * own.reductions + 2,
        periodic=3 * own.periodic,
        transcendental=3 * own.transcendental + 4,
        selections=sys.maxsize if can_select else 0,
    )
    return least, most


def notable(names: Iterable[str]) -> collections.Counter[str]:
    """The operators in which a reader would look for a difference, in the words that one writes."""
    found = (name for name in names if name not in ("clone", "_to_copy", "_unsafe_view"))
    plain = ("matmul" if name in _PRODUCTS else name.lstrip("_") for name in found)
    return collections.Counter(name.removeprefix("safe_") for name in plain)


@dataclasses.dataclass
class Branch:
    """One comparison, or one call of an operator that is not smooth."""

    #: It completes "the region has ...".
    name: str
    #: The smallest, the largest and the mean of each operand, which a reshape leaves as they are.
    operands: list[float]
    outcomes: set[bool] = dataclasses.field(default_factory=set)
    #: It compares floating-point values, so it is a clamp even when it has been tested.
    is_clamp: bool = False
    #: The number that it compares with.
    bound: float | None = None

    def is_same(self, other: Branch) -> bool:
        if (self.name, len(self.operands)) != (other.name, len(other.operands)):
            return False
        pairs = zip(self.operands, other.operands, strict=True)
        return all(math.isclose(first, second, rel_tol=1e-6) for first, second in pairs)


def branches_of(name: str, named: dict[str, Any], model_dtype: torch.dtype) -> Iterator[Branch]:
    """The branches in one call of an operator that is no view, given its arguments by name."""
    target, source = named.get("dtype"), named.get("self")
    if isinstance(target, torch.dtype) and isinstance(source, Tensor):
        stands_for = model_dtype if source.is_floating_point() else source.dtype
        if (
            _loses(stands_for, target)
            and not name.endswith("_like")
            and not name.startswith("new_")
        ):
            yield Branch(f"a cast to {target}", _summary(source))
    if _is_smooth(name, named):
        return

    operands = [number for leaf in tree_leaves(list(named.values())) for number in _summary(leaf)]
    if name in _CONDITIONS:
        yield Branch(f"a branch ({name})", operands, _outcomes(named[_CONDITIONS[name]]))
    elif name not in _BOUNDS:
        yield Branch(f"a call of {name}", operands)
    for given in _BOUNDS.get(name, ()):
        value, bound = named["self"], named.get(given) if isinstance(given, str) else given
        if bound is not None:
            outcomes = _outcomes(value == bound if name in ("eq", "ne") else value > bound)
            # `x.abs() ** 2` is a way to write a square, and integers are compared to build a mask.
            is_clamp = value.is_floating_point() and name != "abs"
            label = "a clamp" if name.startswith("clamp") else f"a comparison ({name})"
            is_number = not isinstance(bound, Tensor) or (bound.numel() == 1 and is_clamp)
            yield Branch(label, operands, outcomes, is_clamp, float(bound) if is_number else None)


def _is_smooth(name: str, named: dict[str, Any]) -> bool:
    has_special_row = named.get("padding_idx", -1) != -1 or named.get("scale_grad_by_freq")
    is_special = name in _BOUNDS or named.get("rounding_mode") or has_special_row
    return name in _SMOOTH and not is_special


def _loses(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast drops digits or range of ``source``. One to ``float32`` never counts."""
    if target.is_complex or target in (source, torch.float32, torch.float64):
        return False
    if source.is_floating_point:
        return True
    is_integer = not target.is_floating_point and target is not torch.bool
    return is_integer and target.itemsize < source.itemsize


def _outcomes(condition: Tensor) -> set[bool]:
    return {bool(condition.any()), bool(condition.all())}


def _summary(value: object) -> list[float]:
    if isinstance(value, int | float):
        return [float(value)] * 3
    if not isinstance(value, Tensor) or not value.numel():
        return []
    numbers = (value.abs() if value.is_complex() else value).double().nan_to_num()
    return [float(numbers.min()), float(numbers.max()), float(numbers.abs().mean())]


def why_other_branches(region: Sequence[list[Branch]], body: Sequence[list[Branch]]) -> str:
    """Compare by structure what values have not tested. Each side has a list for each trial."""
    if len(set(map(len, body))) > 1:
        return "the body calls other operators from one trial to the next"
    in_region, in_body = _merged(region), _merged(body)
    for own, others, message in (
        (in_region, in_body, "it has {} that the body lacks"),
        (in_body, in_region, "the body has {} that it lacks"),
    ):
        for branch in own:
            if len(branch.outcomes) == 2:
                is_shared = not branch.is_clamp or any(other.is_clamp for other in others)
            else:
                is_shared = any(map(branch.is_same, others))
            if not is_shared:
                return message.format(branch.name)
    return ""


def _merged(trials: Sequence[list[Branch]]) -> list[Branch]:
    """The branches of the first trial, each with its outcomes in all of them."""
    return [
        dataclasses.replace(same[0], outcomes=set().union(*(branch.outcomes for branch in same)))
        for same in zip(*trials, strict=True)
    ]
