"""A box as something to look for: its parameters, and the ways to bind them to a region."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.box import Box
from fxkit._errors import FxkitError
from fxkit._lowering.recognize.examples import TRIAL_DEVICE, TensorSpec, blanks
from fxkit._lowering.recognize.operators import TRANSCENDENTAL, Run
from fxkit._objects.equality import same_values
from fxkit._objects.functions import signature_of_function

#: Every order of a region's tensors is tried with every choice of its constants.
_MOST_TENSORS, _MOST_CONSTANTS = 6, 4
_KINDS: dict[str, type] = {"float": float, "int": int, "bool": bool}
#: What a constant is while its value does not matter.
_STAND_INS: dict[type, Any] = {float: 0.5, int: 1, bool: False}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Stands for the input of a region at this position."""

    index: int


#: For some parameters of a box, a ``Leaf``, a constant or ``None``.
Binding = dict[str, Any]


class Pattern:
    """One box, and what a few runs of its body have shown.

    Attributes:
        tensors: The parameters that are bound to a region's tensors.
        constants: The other parameters that are bound, with their types.
        needs: For each result, the parameters that it depends on.
        names: How often the body calls each ATen operator. Empty if it has not run yet.
        failure: The last error that the body has raised.
    """

    def __init__(self, box: Box[..., Any]) -> None:
        self.box = box
        self._parameters = _parameters_of(box)
        kinds = {name: _kind_of(parameter) for name, parameter in self._parameters.items()}
        self.tensors = [name for name, kind in kinds.items() if kind is Tensor]
        self.constants = {name: k for name, k in kinds.items() if k in _STAND_INS}
        self._optional = {name for name, p in self._parameters.items() if _may_be_none(p)}
        if not self.tensors:
            raise FxkitError(f"Box {box.name} takes no tensor, so there is nothing to look for.")
        if len(self.tensors) > _MOST_TENSORS or len(self.constants) > _MOST_CONSTANTS:
            raise FxkitError(
                f"Box {box.name} has too many parameters to search for: {len(self.tensors)} "
                f"tensors and {len(self.constants)} constants, where recognize tries at most "
                f"{_MOST_TENSORS} and {_MOST_CONSTANTS}. Split it into smaller boxes, or name the "
                "code that it stands for in a Registry."
            )
        self.needs = [{*self.tensors, *self.constants}]
        self.names: collections.Counter[str] = collections.Counter()
        self.failure: Exception | None = None
        self.returns_tuple = False
        #: The body has a function such as ``exp`` whatever its switches are.
        self.is_transcendental = False
        self._shapes: dict[Hashable, list[Any] | None] = {}
        self._learn_from_samples()

    def arguments(self, values: Binding) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of a call. A parameter that is not bound has its default."""
        args, kwargs = [], {}
        for name, parameter in self._parameters.items():
            if parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(values.get(name, parameter.default))
            elif name in values:
                kwargs[name] = values[name]
        return tuple(args), kwargs

    def bound(self, binding: Binding) -> Callable[..., tuple[Tensor, ...]]:
        """The box as a function of a region's inputs, which returns a tuple."""

        def function(*inputs: Any) -> tuple[Tensor, ...]:
            args, kwargs = self.arguments(filled_in(binding, inputs))
            result = self.box(*args, **kwargs)
            self.returns_tuple = isinstance(result, tuple | list)
            results = tuple(result) if self.returns_tuple else (result,)
            if not results or not all(isinstance(value, Tensor) for value in results):
                raise FxkitError(
                    f"Box {self.box.name} returns {type(result).__name__}, and recognize needs a "
                    "tensor or a tuple of tensors."
                )
            return results

        return function

    def leaf_counts(self, result: int) -> range:
        """How many tensors a region for this result can have."""
        needed = self.needs[result].intersection(self.tensors)
        return range(max(len(needed - self._optional), 1), len(needed) + 1)

    def orders(self, result: int, leaves: Sequence[int], given: Binding) -> Iterator[Binding]:
        """Each way to give the leaves to the tensors of one result. ``given`` ones are settled."""
        names = [name for name in self.tensors if name in self.needs[result] and name not in given]
        free = [Leaf(index) for index in leaves if Leaf(index) not in given.values()]
        for chosen in itertools.permutations(names, len(free)):
            if self._optional.issuperset(set(names) - set(chosen)):
                yield given | dict.fromkeys(names) | dict(zip(chosen, free, strict=True))

    def choices(self, name: str, numbers: Sequence[Any]) -> list[Any]:
        """The values to try for a constant, given the numbers in a region."""
        kind, default = self.constants[name], self._parameters[name].default
        found: list[Any] = [False, True]
        if kind is int:
            found = [number for number in numbers if type(number) is int]
        elif kind is float:
            found = [float(n) for n in sorted(numbers, key=lambda number: type(number) is int)]
            usable = [number for number in found if 1e-100 < number < 1e100]
            # One writes `x / 8` for a scale of 0.125, or scales two factors by its root.
            found += [1 / number for number in usable] + [number**2 for number in usable]
            found = [number for number in found if not math.isnan(number)] + [1.0, 0.0]
        if default is not inspect.Parameter.empty:
            found.append(default)
        return list(dict.fromkeys([*found, None] if name in self._optional else found))

    def completed(
        self, binding: Binding, examples: Sequence[Any], result: int, wanted: TensorSpec
    ) -> Binding | None:
        """A binding of all parameters with which one result has the wanted shape and dtype.

        Tensors that the result does not need are given one of the others, so that the body runs.
        """
        missing = [name for name in self.tensors if name not in binding]
        leaves = [value for value in binding.values() if isinstance(value, Leaf)]
        stand_ins = {name: self._stand_in(name) for name in self.constants}
        for leaf in leaves if missing else leaves[:1]:
            whole = stand_ins | dict.fromkeys(missing, leaf) | binding
            found = self._result_shapes(whole, examples)
            if found and found[result] == (wanted.shape, wanted.dtype):
                return whole
        return None

    def _stand_in(self, name: str) -> Any:
        default, kind = self._parameters[name].default, self.constants[name]
        return default if type(default) is kind else _STAND_INS[kind]

    def _result_shapes(self, binding: Binding, examples: Sequence[Any]) -> list[Any] | None:
        values = filled_in(binding, examples)
        key = tuple(values[name] for name in (*self.tensors, *self.constants))
        if key not in self._shapes:
            run = self._attempt(binding, blanks(examples))
            self._shapes[key] = run and [(tuple(r.shape), r.dtype) for r in run.result]
            if run and not self.names:
                self.names = run.names
        return self._shapes[key]

    def _attempt(self, binding: Binding, inputs: Sequence[Any]) -> Run | None:
        try:
            return Run(self.bound(binding), inputs)
        except FxkitError:
            raise
        except Exception as error:  # Most orders of most tensors do not suit a body.
            self.failure = error
            return None

    def _learn_from_samples(self) -> None:
        """Run the body on small tensors of some ranks. If none suit it, the search is slower."""
        binding = {name: self._stand_in(name) for name in self.constants}
        binding |= {name: Leaf(index) for index, name in enumerate(self.tensors)}
        generator = torch.Generator(TRIAL_DEVICE).manual_seed(0)

        def sample(rank: int, is_mask: bool) -> Tensor:
            values = torch.rand((4,) * rank, generator=generator, device=TRIAL_DEVICE)
            return values > 0.5 if is_mask else values

        count = len(self.tensors)
        all_ranks = sorted(itertools.product((2, 1, 4), repeat=count), key=lambda r: len(set(r)))
        for ranks, mask in itertools.product(all_ranks[:100], (None, *range(count))):
            inputs = [sample(rank, index == mask) for index, rank in enumerate(ranks)]
            if run := self._attempt(binding, inputs):
                break
        else:
            return

        self.names, self.needs = run.names, [set() for _ in run.result]
        self.is_transcendental = not TRANSCENDENTAL.isdisjoint(run.names)
        for name, value in binding.items():
            if isinstance(value, Leaf):
                changed = list(inputs)
                changed[value.index] = sample(ranks[value.index], value.index == mask)
                other = self._attempt(binding, changed)
            else:
                other = self._attempt(binding | {name: type(value)(not value)}, inputs)
                self.is_transcendental &= not (other and TRANSCENDENTAL.isdisjoint(other.names))
            for index, needs in enumerate(self.needs):
                if not (other and same_values(run.result[index], other.result[index])):
                    needs.add(name)
        # A parameter that has shown no effect here may have one on other values.
        max(self.needs, key=len).update(binding.keys() - set().union(*self.needs))


def filled_in(binding: Binding, inputs: Sequence[Any]) -> dict[str, Any]:
    """The binding with each ``Leaf`` replaced by that one of the inputs."""
    return {name: inputs[v.index] if isinstance(v, Leaf) else v for name, v in binding.items()}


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
