"""Run some code while watching its ATen operators, and note what random values cannot show.

If a smooth function agrees with another on random inputs, it agrees everywhere. A clamp is not
smooth, and no input of a trial reaches the one in ``x.clamp(max=1e30)``. So a run keeps a list of
*branches*, with the ways that each has gone. An operator that is not known to be smooth counts as
a branch that was never tested, so a gap in these tables costs a match and never makes a false one.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._compat.dispatch import OpOverload, storage_id, tree_leaves, tree_map_only
from fxkit._compat.watching import OperatorWatcher, named_arguments, written_tensors
from fxkit._lowering.recognize.examples import TRIAL_DEVICE


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Smooth operators that arithmetic cannot spell, so that a region needs one if a body has one.
TRANSCENDENTAL = _words(
    """exp exp2 expm1 log log2 log10 log1p logaddexp logsumexp sigmoid logit log_sigmoid_forward
    tanh sinh cosh asinh acosh atanh sin cos tan asin acos atan polar erf erfc erfinv special_ndtr
    silu gelu mish glu softplus _softmax _safe_softmax _log_softmax
    _scaled_dot_product_flash_attention_for_cpu"""
)
#: Those and the operators that do arithmetic, move elements or make constants. A largest element
#: is here too, since random values make each element the largest in turn.
_SMOOTH = TRANSCENDENTAL | _words(
    """add sub rsub mul div neg reciprocal pow sqrt rsqrt addcmul addcdiv lerp sum mean prod cumsum
    var std var_mean std_mean linalg_vector_norm norm amax amin max min mm bmm mv dot addmm baddbmm
    addmv convolution native_layer_norm native_group_norm _fused_rms_norm avg_pool2d complex
    _native_batch_norm_legit_no_training clone copy _to_copy _unsafe_view cat stack flip roll repeat
    unsafe_split constant_pad_nd tril triu index index_select gather embedding slice_scatter
    select_scatter squeeze unsqueeze transpose t arange eye full full_like new_full ones ones_like
    new_ones zeros zeros_like new_zeros empty empty_like new_empty fill zero scalar_tensor
    lift_fresh_copy logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or"""
)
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
_DOUBLE = torch.finfo(torch.float64)


class Unsuitable(Exception):
    """The code does what no match may do. The message completes "it ..."."""


@dataclasses.dataclass
class Branch:
    """One comparison, or one call of an operator that is not smooth."""

    name: str
    #: The smallest, the largest and the mean of each operand, which a reshape leaves as they are.
    operands: list[float]
    #: The outcomes that were seen. With both of them, comparing values has tested the branch.
    outcomes: set[bool]
    #: It compares floating-point values, so it is a clamp even when it has been tested.
    is_clamp: bool = False


class Run:
    """One call on trial tensors. Whatever device the code names, it stays on theirs."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        *,
        stands_for: torch.dtype | None = None,
        notes: bool = False,
        may_write: bool = False,
    ) -> None:
        """Call ``function(*inputs)``.

        Args:
            function: What to call.
            inputs: Its arguments.
            stands_for: Compute in ``float64`` whatever the casts say, in place of this dtype.
            notes: Fill in ``branches`` and ``numbers``.
            may_write: Allow writes to the inputs, and list them in ``written``.

        Raises:
            Unsuitable: The code reads a tensor's values in Python, or writes to an input.
        """
        self.names: collections.Counter[str] = collections.Counter()
        self.branches: list[Branch] = []
        #: The Python numbers that operators were given.
        self.numbers: list[float] = []
        self.draws = False
        #: The ``storage_id`` of each input that was written to.
        self.written: set[int] = set()
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        self._device = next((tensor.device for tensor in tensors), TRIAL_DEVICE)
        self._stands_for, self._notes, self._may_write = stands_for, notes, may_write
        self._inputs = set(map(storage_id, tensors))
        self._made: set[int] = set()
        with OperatorWatcher(self._call).in_this_thread():
            self.result = function(*inputs)

    def is_view(self, value: object) -> bool:
        """Whether the value shares memory with an input."""
        return isinstance(value, Tensor) and storage_id(value) in self._inputs

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(operator, OpOverload):
            raise Unsuitable(f"calls {operator.name()}")
        name = operator.name().partition(".")[0].removeprefix("aten::").removesuffix("_")
        self.names[name] += 1
        if torch.Tag.data_dependent_output in operator.tags:
            raise Unsuitable("reads a tensor's values in Python")
        for tensor in written_tensors(operator, args, kwargs, metadata=True):
            self._check_write(storage_id(tensor))
        draws = _draws(operator, args, kwargs)
        self.draws |= draws
        if self._notes:
            self._note(name, operator, named_arguments(operator, args, kwargs), draws)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self._device}
        if self._stands_for is not None:
            args = [self._in_double(arg) for arg in args]
            kwargs = {key: self._in_double(value) for key, value in kwargs.items()}

        result = operator(*args, **kwargs)
        if name == "lift_fresh" or not operator.is_view:
            if self._stands_for is not None and getattr(result, "dtype", None) is not torch.float64:
                result = tree_map_only(Tensor, _as_double, result)
            parts = result if isinstance(result, tuple | list) else [result]
            self._made.update(storage_id(part) for part in parts if isinstance(part, Tensor))
        return result

    def _check_write(self, storage: int) -> None:
        if storage in self._inputs and self._may_write:
            self.written.add(storage)
        elif storage in self._inputs or storage not in self._made:
            raise Unsuitable("writes to a tensor that it has not made")

    def _in_double(self, arg: Any) -> Any:
        """An argument for a run in ``float64``, in which ``torch.finfo`` gave the wrong limits."""
        if isinstance(arg, torch.dtype):
            return torch.float64 if arg.is_floating_point else arg
        if type(arg) is not float or self._stands_for is torch.float64:
            return arg
        if arg == _DOUBLE.eps:  # PyTorch computes with at least `float32` where it asks for this.
            return torch.finfo(torch.float32).eps
        limits = torch.finfo(self._stands_for)
        return {_DOUBLE.min: limits.min, _DOUBLE.max: limits.max, _DOUBLE.tiny: limits.tiny}.get(
            arg, arg
        )

    def _note(self, name: str, operator: OpOverload, named: dict[str, Any], draws: bool) -> None:
        self.numbers += _numbers_in(named)
        if self._stands_for is None:
            return
        target, source = named.get("dtype"), named.get("self")
        is_cast = isinstance(target, torch.dtype) and isinstance(source, Tensor)
        if is_cast and source.is_floating_point() and _rounds(self._stands_for, target):
            self.branches.append(Branch(f"a cast to {target}", _summary(source), set()))
        is_smooth = (name in _SMOOTH or operator.is_view) and not named.get("rounding_mode")
        if draws:
            numbers = [value for value in named.values() if isinstance(value, float)]
            self.branches.append(Branch(f"randomness ({name})", numbers, set()))
        elif not is_smooth:
            self.branches += _branches(name, named)


def _draws(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    named = named_arguments(operator, args, kwargs)
    return named.get("dropout_p") != 0 and named.get("train") is not False


def _as_double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast drops digits that the model's own dtype has, and that ``float32`` has too."""
    if not target.is_floating_point:
        return not target.is_complex
    return torch.finfo(target).eps > max(torch.finfo(source).eps, torch.finfo(torch.float32).eps)


def _numbers_in(named: dict[str, Any]) -> Iterator[float]:
    for parameter, value in named.items():
        if type(value) is float:
            yield value
        elif parameter == "scale" and value is None and "query" in named:
            yield named["query"].shape[-1] ** -0.5  # What attention takes when it is given none.


def _branches(name: str, named: dict[str, Any]) -> Iterator[Branch]:
    operands = [number for leaf in tree_leaves(list(named.values())) for number in _summary(leaf)]
    if name in _CONDITIONS:
        yield Branch(f"a branch ({name})", operands, _outcomes(named[_CONDITIONS[name]]))
    elif name not in _BOUNDS:
        yield Branch(f"a call of {name}", operands, set())
    for given in _BOUNDS.get(name, ()):
        value, bound = named["self"], named.get(given) if isinstance(given, str) else given
        if bound is not None:
            outcomes = _outcomes(value == bound if name in ("eq", "ne") else value > bound)
            # `x.abs() ** 2` is a way to write a square, and sizes are compared to build a mask.
            is_clamp = value.is_floating_point() and name != "abs"
            label = "a clamp" if name.startswith("clamp") else f"a comparison ({name})"
            yield Branch(label, operands, outcomes, is_clamp)


def _outcomes(condition: Tensor) -> set[bool]:
    return {bool(condition.any()), bool(condition.all())}


def _summary(value: object) -> list[float]:
    if isinstance(value, int | float):
        return [float(value)] * 3
    if not isinstance(value, Tensor) or not value.numel():
        return []
    numbers = (value.abs() if value.is_complex() else value).double().nan_to_num()
    return [float(numbers.min()), float(numbers.max()), float(numbers.abs().mean())]
