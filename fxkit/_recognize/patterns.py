"""A box as something to look for: its parameters, and what its body does."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import inspect
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fxkit._boxes.box import Box
from fxkit._compat.dispatch import tree_leaves
from fxkit._errors import FxkitError
from fxkit._recognize.examples import TensorSpec, blanks
from fxkit._recognize.operators import UNLIMITED, Traits, traits_of_spellings
from fxkit._recognize.regions import MOST_STEPS, Region
from fxkit._recognize.runs import Unbound, WatchedCall
from fxkit._recognize.trials import ORDINARY, Function, Trials
from fxkit._state.equality import same_values
from fxkit._state.functions import signature_of_function

#: For one region, the body is run with at most this many bindings, whole or in part.
MOST_BINDINGS = 6000
_MOST_TENSORS, _MOST_FLOATS = 10, 3
_KINDS: dict[str, type] = {"float": float, "int": int, "bool": bool}
#: What a constant is while its value does not matter.
_STAND_INS: dict[type, Any] = {float: 0.5, int: 1, bool: False}


@dataclasses.dataclass(frozen=True)
class RegionInput:
    """Stands for the input of a region at this position."""

    index: int
    #: The method of a tensor that adapts it, if the region has no node for just what the box wants.
    adapter: Literal["", "logical_not", "adjoint"] = ""

    def of(self, inputs: Sequence[Any]) -> Any:
        value = inputs[self.index]
        return getattr(value, self.adapter)() if self.adapter else value


class _Absent(Tensor):
    """What a body gets for a parameter that has no tensor yet. Any use of it says so."""

    parameter: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Absent))
        raise Unbound(next(used).parameter)


#: For some parameters of a box, a ``RegionInput``, a constant or ``None``.
Binding = dict[str, Any]


class Pattern:
    """One box, and what a few runs of its body have shown.

    Attributes:
        tensors: The parameters that are bound to a region's tensors.
        constants: The other parameters that are bound, with their types.
        needs: For each result, the parameters that it depends on. Empty until the body has run.
        main: The result that needs the most parameters, from which a search starts.
        names: The ATen operators that the body calls.
        least: The traits that a region must have at least.
        most: The traits that it may have at most.
        failure: The last error that the body has raised.
    """

    def __init__(self, box: Box[..., Any], *, with_backward: bool = True) -> None:
        """Raises ``FxkitError`` for a box that cannot be searched for. The body does not run.

        ``with_backward`` has the trials take their gradients from a registered backward.
        """
        self.box = box
        #: What the trials call. A kernel need not take their tensors, and stands for the body.
        self._tried: Any = box.body
        if with_backward and box.backward is not None:
            self._tried = box.successor(box.body)
            self._tried.kernels = {}
        self._parameters = _parameters_of(box)
        kinds = {name: _kind_of(parameter) for name, parameter in self._parameters.items()}
        self.tensors = [name for name, kind in kinds.items() if kind is Tensor]
        self.constants = {name: kind for name, kind in kinds.items() if kind in _STAND_INS}
        self._optional = {name for name, p in self._parameters.items() if _may_be_none(p)}
        self._check_size()
        self._unbound = {name: torch.empty(0).as_subclass(_Absent) for name in self.tensors}
        for name, tensor in self._unbound.items():
            tensor.parameter = name
        #: How many steps another spelling of one result may have.
        self.most_steps = MOST_STEPS
        #: Whether the search has reached ``MOST_BINDINGS`` for some region.
        self.has_given_up = False
        self.needs: list[set[str]] = []
        self.main = 0
        self.names: list[str] = []
        self.least, self.most = Traits(), UNLIMITED
        self.failure: Exception | None = None
        self.returns_tuple = False
        self._gives_only_floats = False
        #: The kinds of dtype that the body gives for integers and for masks.
        self._kinds_without_floats: set[type] = set()

    def _check_size(self) -> None:
        name, floats = self.box.name, list(self.constants.values()).count(float)
        if not self.tensors:
            raise FxkitError(f"Box {name} takes no tensor, so there is nothing to look for.")
        if len(self.tensors) > _MOST_TENSORS or floats > _MOST_FLOATS:
            raise FxkitError(
                f"Box {name} has too many parameters to search for: the most is {_MOST_TENSORS} "
                f"tensors and {_MOST_FLOATS} floats. Split it into smaller boxes, write some "
                "constants into its body, or name the code that it stands for in a Registry."
            )

    def arguments(self, values: Binding) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of a call. A parameter that is not bound has its default."""
        args, kwargs = [], {}
        for name, parameter in self._parameters.items():
            if parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(values.get(name, parameter.default))
            elif name in values:
                kwargs[name] = values[name]
        return tuple(args), kwargs

    def bound(self, binding: Binding) -> Function:
        """The box as a function of a region's inputs, which returns a tuple."""

        def function(*inputs: Any) -> tuple[Tensor, ...]:
            given = {
                k: v.of(inputs) if isinstance(v, RegionInput) else v for k, v in binding.items()
            }
            args, kwargs = self.arguments(self._unbound | given)
            result = self._tried(*args, **kwargs)
            self.returns_tuple = isinstance(result, tuple | list)
            results = tuple(result) if self.returns_tuple else (result,)
            if not results or not all(isinstance(value, Tensor) for value in results):
                raise _BadResult(
                    f"Box {self.box.name} returns {type(result).__name__}, and recognize needs a "
                    "tensor or a tuple of tensors."
                )
            return results

        return function

    def most_leaves(self, result: int) -> int:
        return len(self.needs[result].intersection(self.tensors))

    def may_give(self, result: TensorSpec, from_floats: bool) -> bool:
        """Whether the body gives such a dtype, from tensors of which some or none are floats."""
        if from_floats and (result.is_differentiable or not self._gives_only_floats):
            return True
        return _kind_of_dtype(result.dtype) in self._kinds_without_floats

    def open_constants(self, result: int, given: Binding) -> list[str]:
        return [name for name in self.constants if name in self.needs[result] and name not in given]

    def completions(
        self,
        start: Binding,
        inputs: Sequence[Any],
        choices: Callable[[str, Binding], Iterable[RegionInput]],
        is_promising: Callable[[Any], bool] = lambda last: True,
    ) -> Iterator[tuple[Binding, WatchedCall]]:
        """Each way to give the other tensor parameters some of the inputs so that the body runs.

        A parameter is bound when the body comes to use it, so a tensor of the wrong shape fails at
        once, and takes with it every order of the remaining ones. Bindings go first with which the
        body has computed tensors that ``is_promising`` knows.
        """
        open_names = [name for name in self.tensors if name not in start]
        absent = [[{}, {name: None}] for name in open_names if name in self._optional]
        starts = (
            functools.reduce(operator.or_, parts, start) for parts in itertools.product(*absent)
        )
        turn = itertools.count()
        pending = [(0, -len(start), next(turn), binding) for binding in starts]
        for _ in range(MOST_BINDINGS):
            if not pending:
                return
            doubts, depth, _, binding = heapq.heappop(pending)
            try:
                run = self.attempt(binding, inputs)
            except Unbound as needed:
                doubts, name = doubts + (not is_promising(needed.last)), needed.args[0]
            else:
                name = (
                    next((name for name in open_names if name not in binding), None)
                    if run
                    else None
                )
                if run and name is None:
                    yield binding, run
            for leaf in choices(name, binding) if name else ():
                heapq.heappush(pending, (doubts, depth - 1, next(turn), binding | {name: leaf}))
        self.has_given_up = True

    def learn_from(self, specs: Sequence[TensorSpec], trials: Trials) -> bool:
        """``learn`` from the first choice among these kinds of tensor on which the body runs."""
        leaves = list(map(RegionInput, range(len(specs))))
        inputs = blanks(specs, in_double=True)
        for binding, _ in self.completions(self.stand_ins, inputs, lambda name, binding: leaves):
            chosen = [specs[binding[name].index] for name in self.tensors if binding[name]]
            if len(chosen) == len(self.tensors) and self.learn(chosen, trials):
                break
        self.has_given_up = False
        return bool(self.needs)

    def choices(self, name: str, region: Region) -> list[Any]:
        """The values to try for a constant, from the likeliest on."""
        kind, default = self.constants[name], self._parameters[name].default
        found: list[Any] = [kind(default)] if isinstance(default, int | float) else []
        if kind is bool:
            found += [False, True]
        elif kind is int:
            computed = [n for n in (*region.numbers, *region.examples) if type(n) is int]
            found += [*region.integers, *computed, -1]
        else:
            is_alone = list(self.constants.values()).count(float) == 1
            found += _floats_for(region, is_thorough=is_alone)
        return list(dict.fromkeys([*found, None] if name in self._optional else found))

    def learn(self, specs: Sequence[TensorSpec], trials: Trials) -> bool:
        """Fill in the attributes, if the body runs on such tensors, one for each of ``tensors``.

        Each parameter is changed in turn. That shows which results depend on it, and which
        operators the body calls only for some values of it.
        """
        binding = self.stand_ins | {
            name: RegionInput(index) for index, name in enumerate(self.tensors)
        }
        # The second half are other tensors of the same kinds.
        inputs = trials.inputs([*specs, *specs], ORDINARY._replace(gradients=False))
        self._drop_backward_if_it_fails(binding, trials.inputs(specs, ORDINARY))
        first = self.attempt(binding, inputs)
        if first is None:
            return False

        runs, self.needs = [first], [set() for _ in first.result]
        reduced_from = [set[str]() for _ in first.reduced]
        for name, value in binding.items():
            is_tensor = isinstance(value, RegionInput)
            changed = RegionInput(value.index + len(specs)) if is_tensor else type(value)(not value)
            other = self.attempt(binding | {name: changed}, inputs)
            for index in _changed(first.result, other.result if other else ()):
                self.needs[index].add(name)
            for index in _changed(first.reduced, other.reduced if other else ()):
                reduced_from[index].update([name] if is_tensor else ())
            runs += filter(None, [other])
            if name in self._optional:
                runs += filter(None, [self.attempt(binding | {name: None}, inputs)])
        self.main = self.needs.index(max(self.needs, key=len))
        # A parameter that has shown no effect here may have one on other values.
        self.needs[self.main].update(binding.keys() - set().union(*self.needs))

        self.names = first.names
        self.most_steps = 14 + 2 * max(len(run.names) for run in runs)
        self._learn_traits(runs, mixed_sums=sum(len(sources) > 1 for sources in reduced_from))
        for dtype in torch.long, torch.bool:
            ones = [x if x.dtype is torch.bool else torch.ones_like(x, dtype=dtype) for x in inputs]
            if run := self.attempt(binding, ones):
                self._kinds_without_floats.update(_kind_of_dtype(r.dtype) for r in run.result)
        self._gives_only_floats = all(r.is_floating_point() for run in runs for r in run.result)
        return True

    def _learn_traits(self, runs: list[WatchedCall], mixed_sums: int) -> None:
        """A region may be like any of the runs."""
        least, most = zip(
            *(traits_of_spellings(run.names, mixed_sums) for run in runs), strict=True
        )
        self.most = Traits._make(map(max, zip(*most, strict=True)))
        if len(self.needs) == 1:  # Otherwise it is not known which result has which traits.
            self.least = Traits._make(map(min, zip(*least, strict=True)))

    @functools.cached_property
    def stand_ins(self) -> Binding:
        defaults = {name: self._parameters[name].default for name in self.constants}
        return {
            name: defaults[name] if type(defaults[name]) is kind else _STAND_INS[kind]
            for name, kind in self.constants.items()
        }

    def _drop_backward_if_it_fails(self, binding: Binding, inputs: Sequence[Any]) -> None:
        """A Triton backward does not take the trials' tensors, so the body gives the gradients."""
        run = self.attempt(binding, inputs) if self._tried is not self.box.body else None
        try:
            for result in (r for r in (run.result if run else ()) if r.requires_grad):
                result.backward(torch.ones_like(result), retain_graph=True)
        except Exception:
            self._tried = self.box.body

    def attempt(self, binding: Binding, inputs: Sequence[Any]) -> WatchedCall | None:
        """A run of the body, or ``None`` if it fails. It raises ``Unbound`` if it needs more."""
        try:
            return WatchedCall(self.bound(binding), inputs, stands_for=torch.float32)
        except _BadResult as error:
            raise FxkitError(*error.args) from None
        except Exception as error:  # Most orders of most tensors do not suit a body.
            self.failure = error
            return None


class _BadResult(Exception):
    """The body has returned something that no region can."""


def _kind_of_dtype(dtype: torch.dtype) -> type:
    if dtype.is_floating_point or dtype.is_complex:
        return float
    return bool if dtype is torch.bool else int


def _changed(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[int]:
    """The positions at which there is now another tensor, or none."""
    return [
        index
        for index, tensor in enumerate(before)
        if index >= len(after) or not same_values(tensor, after[index])
    ]


def _floats_for(region: Region, is_thorough: bool) -> list[float]:
    """The numbers that a region computes with, and those that they may stand for."""
    floats_first = sorted(region.numbers, key=lambda number: type(number) is int)
    spelled = [float(number) for number in dict.fromkeys(floats_first) if not math.isnan(number)]
    usable = [number for number in spelled if 1e-100 < number < 1e100 and number != 1]
    # One writes `x / 8` for a scale of 0.125, and attention has a scale that nobody writes.
    found = spelled + [1 / number for number in usable]
    last_sizes = sorted({size for spec in region.leaf_specs for size in spec.shape[-1:] if size})
    found += [size**-0.5 for size in last_sizes]
    found += [1.0, 0.0]
    if is_thorough:
        found += [-number for number in spelled]
        found += [number**power for number in usable for power in (2, 0.5)]
        for first, second in itertools.combinations(usable[:4], 2):
            found += first * second, first / second, second / first, 1 / (first * second)
        # An `eps` that is added to a sum, and not to a mean.
        found += [number / size for number in usable[:4] for size in last_sizes]
    return found


def _parameters_of(box: Box[..., Any]) -> dict[str, inspect.Parameter]:
    if box.effects:
        raise FxkitError(f"Box {box.name} has effects, which no region of a graph can match.")
    fix = "Wrap a Python function that names each tensor and each constant."
    try:
        parameters = dict(signature_of_function(box.body).parameters)
    except (TypeError, ValueError):
        raise FxkitError(f"The parameters of box {box.name} cannot be read. {fix}") from None
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
        raise FxkitError(f"Box {box.name} takes *args or **kwargs, which cannot be bound. {fix}")
    return parameters


def _annotated_types(parameter: inspect.Parameter) -> set[str]:
    """The words of an annotation, which may be a string or a union."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return set()
    text = annotation.__name__ if type(annotation) is type else str(annotation)
    return set(re.findall(r"\w+", text)) - {"typing", "Union", "ForwardRef"}


def _may_be_none(parameter: inspect.Parameter) -> bool:
    optional = {"None", "Optional"}
    return parameter.default is None or not optional.isdisjoint(_annotated_types(parameter))


def _kind_of(parameter: inspect.Parameter) -> Any:
    """``Tensor``, the type of a constant, or ``None`` for a parameter that keeps its default."""
    words, default = _annotated_types(parameter) - {"None", "Optional"}, parameter.default
    if words and words <= _KINDS.keys():
        return next(kind for word, kind in _KINDS.items() if word in words)
    if default is parameter.empty or "Tensor" in words or (default is None and not words):
        return Tensor
    return type(default) if type(default) in _STAND_INS and not words else None
