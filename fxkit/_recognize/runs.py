"""Call some code on made-up tensors while watching its ATen operators.

The watching keeps the call harmless. It cannot write to a tensor that it has not made, it stays on
the device of its inputs whatever device it names, and it draws from a generator of its own, which
is the same for every run. The watching can also leave out the casts between floating-point types,
so that code which was written for ``bfloat16`` computes in ``float64``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._compat import dispatch
from fxkit._compat.dispatch import OpOverload, schema_of, storage_id, tree_leaves, tree_map_only
from fxkit._compat.watching import OperatorWatcher, call_draws, named_arguments, written_tensors
from fxkit._recognize.examples import TRIAL_DEVICE, double_of
from fxkit._recognize.operators import REDUCTIONS, Branch, branches_of
from fxkit._state.structure import tensors_in

_DOUBLE = torch.finfo(torch.float64)


class Unsuitable(Exception):
    """The code does what no match may do. The message completes "it ..."."""


class Unbound(BaseException):
    """A body has come to use a parameter that has no tensor yet. No body can catch it."""

    #: The last tensor that it had computed.
    last: Any = None


#: No operator of a trial gives more elements than this.
_LARGEST_RESULT = 2**25
#: How the names of the parameters begin whose integers no size is compared with.
_NO_LIMITS = ("dim", "size", "shape", "normalized_shape", "ignore", "reduction")


class _OperatorFacts(NamedTuple):
    #: Without the namespace, the overload, and the underscore of an operator that works in place.
    name: str
    is_view: bool
    may_draw: bool
    takes_generator: bool
    #: The positions of the arguments that arithmetic is done with, unlike a dimension or a size.
    operands: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def _facts_of(operator: Any) -> _OperatorFacts:
    if not isinstance(operator, OpOverload):
        raise Unsuitable(f"calls {operator.name()}")
    if torch.Tag.data_dependent_output in operator.tags:
        raise Unsuitable("reads a tensor's values in Python")
    name = operator.name().partition(".")[0].removeprefix("aten::").removesuffix("_")
    arguments = schema_of(operator).arguments
    return _OperatorFacts(
        name,
        is_view=operator.is_view and name != "lift_fresh",  # That one ends `torch.tensor(...)`.
        may_draw=torch.Tag.nondeterministic_seeded in operator.tags,
        takes_generator=any(arg.name == "generator" and arg.kwarg_only for arg in arguments),
        operands=tuple(index for index, arg in enumerate(arguments) if "int" not in str(arg.type)),
    )


class WatchedCall:
    """One watched call.

    Attributes:
        result: What the function has returned.
        names: The operators that it has called, in order, without the views.
        numbers: The Python numbers that they have computed with.
        limits: The integers in their arguments that a size may pass, as the 100 in ``x[:100]``.
        last: What the last of them has returned.
        branches: Their comparisons, if ``notes_branches``.
        reduced: The operand of each reduction among them.
        casts: The dtypes that they were asked to give.
        draws: Whether they have drawn random numbers.
        written: The ``storage_id`` of each input that they have written to.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        *,
        stands_for: torch.dtype | None = None,
        notes_branches: bool = False,
        may_write: bool = False,
    ) -> None:
        """Call ``function(*inputs)``.

        Args:
            function: What to call.
            inputs: Its arguments.
            stands_for: Compute in ``float64`` whatever the casts say, in place of this dtype.
            notes_branches: Fill in ``branches``. This needs ``stands_for``.
            may_write: Allow writes to the inputs.

        Raises:
            Unsuitable: The code reads a tensor's values in Python, or writes where it must not.
        """
        self.names: list[str] = []
        self.numbers: list[float] = []
        self.limits: set[int] = set()
        self.last: Any = None
        self.branches: list[Branch] = []
        self.reduced: list[Tensor] = []
        self.casts: set[torch.dtype] = set()
        self.draws = False
        self.written: set[int] = set()
        self._stands_for, self._notes_branches = stands_for, notes_branches
        self._may_write = may_write
        tensors = tensors_in(inputs)
        self._device = tensors[0].device if tensors else TRIAL_DEVICE
        self._inputs = set(map(storage_id, tensors))
        self._made: set[int] = set()
        with OperatorWatcher(self._call).in_this_thread():
            try:
                self.result = function(*inputs)
            except Unbound as needed:
                needed.last = self.last
                raise

    def is_view(self, value: object) -> bool:
        """Whether the value shares memory with an input."""
        return isinstance(value, Tensor) and storage_id(value) in self._inputs

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "prim":  # A fake tensor is asked for its device.
            return operator(*args, **kwargs)
        facts = _facts_of(operator)
        if not facts.is_view or facts.name == "detach":
            self.names.append(facts.name)
        for tensor in written_tensors(operator, args, kwargs, metadata=True):
            self._check_write(storage_id(tensor))
        if dispatch.fake_mode() is not None:  # Only there is a plain integer no size.
            self.limits.update(_limits_in(named_arguments(operator, args, kwargs)))
        if facts.is_view:
            return operator(*args, **kwargs)

        if self._device.type != "meta" and dispatch.fake_mode() is None:
            _check_size_of_result(operator, args, kwargs)
        draws = facts.may_draw and call_draws(operator, args, kwargs)
        self._note(operator, facts, args, kwargs, draws)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self._device}
        if self._stands_for is not None:
            args = [self._in_double(arg) for arg in args]
            kwargs = {key: self._in_double(value) for key, value in kwargs.items()}
        result = self._drawing(operator, args, kwargs) if draws else operator(*args, **kwargs)
        if self._stands_for is not None and getattr(result, "dtype", None) is not torch.float64:
            result = tree_map_only(
                Tensor, lambda tensor: tensor.to(double_of(tensor.dtype)), result
            )
        parts = result if isinstance(result, tuple | list) else [result]
        self.last = parts[0] if parts else None
        self._made.update(storage_id(part) for part in parts if isinstance(part, Tensor))
        return result

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(TRIAL_DEVICE).manual_seed(0)

    def _drawing(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.draws = True
        if _facts_of(operator).takes_generator:
            return operator(*args, **kwargs | {"generator": self._generator})
        users = torch.get_rng_state()  # The operator knows only the global generator.
        torch.set_rng_state(self._generator.get_state())
        try:
            return operator(*args, **kwargs)
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(users)

    def _check_write(self, storage: int) -> None:
        if storage in self._inputs and self._may_write:
            self.written.add(storage)
        elif storage in self._inputs or storage not in self._made:
            raise Unsuitable("writes to a tensor that it has not made")

    def _note(
        self, operator: Any, facts: _OperatorFacts, args: Any, kwargs: Any, draws: bool
    ) -> None:
        operands = [args[index] for index in facts.operands if index < len(args)]
        self.numbers += [n for n in (*operands, *kwargs.values()) if type(n) in (int, float)]
        if facts.name in REDUCTIONS:
            self.reduced.append(args[0])
        if kwargs.get("dtype") is not None:
            self.casts.add(kwargs["dtype"])
        if not self._notes_branches:
            return
        named = named_arguments(operator, args, kwargs)
        if draws:
            settings = [value for value in named.values() if isinstance(value, float)]
            self.branches.append(Branch(f"randomness ({facts.name})", settings))
        else:
            assert self._stands_for is not None
            self.branches += branches_of(facts.name, named, self._stands_for)

    def _in_double(self, arg: Any) -> Any:
        """An argument for a run in ``float64``, in which ``torch.finfo`` gave the wrong limits."""
        if isinstance(arg, torch.dtype):
            return double_of(arg)
        if type(arg) is not float or self._stands_for is None or self._stands_for is torch.float64:
            return arg
        if arg == _DOUBLE.eps:  # PyTorch computes with at least `float32` where it asks for this.
            return torch.finfo(torch.float32).eps
        for limit in ("min", "max", "tiny"):
            if arg == getattr(_DOUBLE, limit):
                return getattr(torch.finfo(self._stands_for), limit)
        return arg


def _check_size_of_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Tensors that were not meant for some code may broadcast to more than any memory holds."""
    sizes = [arg.numel() for arg in args if type(arg) is Tensor]
    if len(sizes) > 1 and math.prod(sorted(sizes)[-2:]) > _LARGEST_RESULT:
        on_meta = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        if any(t.numel() > _LARGEST_RESULT for t in tensors_in(operator(*on_meta, **kwargs))):
            raise Unsuitable("gives too large a result")


def _limits_in(named: dict[str, Any]) -> Iterator[int]:
    """The 8 in ``i < 8`` is a limit. Those in ``x / 8`` and ``x.view(-1, 8)`` are not."""
    is_on_floats = any(tensor.is_floating_point() for tensor in tensors_in(named))
    for name, value in named.items():
        is_operand = is_on_floats and name in ("self", "other", "exponent", "value", "min", "max")
        if not is_operand and not name.startswith(_NO_LIMITS):
            kinds = (int,) if is_on_floats or name == "fill_value" else (int, float)
            numbers = (n for n in tree_leaves(value) if type(n) in kinds and math.isfinite(n))
            yield from (abs(int(number)) for number in numbers)
