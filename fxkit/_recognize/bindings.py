"""Find the ways to bind a box's parameters so that its result looks like a region's.

For ``rms_norm(x, weight, eps: float)`` and the region ``w * (h / (square(h) + 1e-5).sqrt())``:

1. The body runs, and gives the region's shape, with ``x=h, weight=w`` and with ``x=w, weight=h``.
2. The region computes with 2 and 1e-5, so those and a few more numbers are the choices for ``eps``.
3. One trial, the *glance*, shows that only ``x=h, weight=w`` with a small ``eps`` comes near.

Each outcome is remembered by the region's structure, so a model's second layer runs nothing.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._recognize.conditions import MOST_ELEMENTS, trial_examples
from fxkit._recognize.examples import TensorSpec, blanks, count_elements
from fxkit._recognize.patterns import MOST_BINDINGS, Binding, Pattern, RegionInput
from fxkit._recognize.regions import Region
from fxkit._recognize.trials import NEAR, ORDINARY, Trials, distance

#: One tensor for two parameters is unlikely, so it is tried only with this many likely constants.
_MOST_WITH_SHARED_LEAVES = 8

#: Up to this many tensors, one of a region's may be given to several, as in `attention(x, x, x)`.
_MOST_WITH_REPEATS = 4
#: How many orders of a region's tensors are glanced at, of those that give its shape.
_MOST_ORDERS = 120


class Nearest(NamedTuple):
    """The binding with which the body's main result has come nearest to a region."""

    region: Region
    binding: Binding
    #: ``None`` if the region is too large to try.
    distance: float | None


class Binder:
    """Binds one box to any number of regions.

    Attributes:
        nearest: For each kind of region that was glanced at, how near the body came.
    """

    def __init__(self, pattern: Pattern, trials: Trials) -> None:
        self._pattern, self._trials = pattern, trials
        self.nearest: dict[Hashable, Nearest] = {}
        self._fits: dict[Hashable, bool] = {}
        self._bindings: dict[Hashable, Iterator[Binding]] = {}
        self._glances: dict[Hashable, list[Tensor] | None] = {}

    def may_fit(
        self, leaves: Sequence[TensorSpec], result: TensorSpec, transposed: Sequence[fx.Node]
    ) -> bool:
        """A quick test: whether some order of these tensors gives the main result this shape."""
        pattern = self._pattern
        if not pattern.may_give(result, any(spec.is_differentiable for spec in leaves)):
            return False
        if transposed or int in pattern.constants.values():  # The region's integers may count.
            return True
        specs = sorted(leaves, key=lambda spec: spec.shape)
        key = result.shape, *specs
        if key not in self._fits:
            inputs, plain = blanks(specs, in_double=True), list(map(RegionInput, range(len(specs))))
            fitting = self._shaped(
                pattern.main, inputs, result.shape, {}, lambda _: [False, True], plain, specs
            )
            self._fits[key] = next(fitting, None) is not None
        return self._fits[key]

    def bindings(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        """Those that pass the glance for one result of the body, from the likeliest on.

        They extend ``given``, and like it they hold a ``NodeLeaf`` in place of each
        ``RegionInput``.
        """
        given = with_leaves(given, region)
        key = region.key, result, repr(given)
        # Each binding is glanced at once, and only when those before it have been turned down.
        stored = self._bindings.get(key) or self._passing(region, result, given)
        self._bindings[key], bindings = itertools.tee(stored)
        for binding in bindings:
            yield {
                name: NodeLeaf(region.inputs[v.index], v.adapter)
                if isinstance(v, RegionInput)
                else v
                for name, v in binding.items()
            }

    def _shaped(
        self,
        result: int,
        inputs: list[Any],
        shape: tuple[int, ...],
        given: Binding,
        constants: Callable[[str], list[object]],
        leaves: list[RegionInput],
        kinds: Sequence[object] | None = None,
        is_promising: Callable[[Any], bool] = lambda last: True,
    ) -> Iterator[Binding]:
        """The bindings that use every leaf and give a result this shape. No ``float`` changes one.

        Of leaves that have equal ``kinds``, only the first that is unused is tried.
        """
        pattern, needed = self._pattern, self._pattern.needs[result]
        indices = {leaf.index for leaf in leaves}

        def unused_in(binding: Binding) -> set[int]:
            used = (v for name, v in binding.items() if name in needed or name in given)
            return indices - {value.index for value in used if isinstance(value, RegionInput)}

        def choices(name: str, binding: Binding) -> list[RegionInput]:
            if name not in needed:  # It only has to let the body run.
                return [leaf for leaf in leaves if not leaf.adapter]
            unused = unused_in(binding)
            others = len(needed.intersection(pattern.tensors) - binding.keys()) - 1
            may_repeat = others >= len(unused) and len(pattern.tensors) <= _MOST_WITH_REPEATS
            found = sorted(
                (leaf for leaf in leaves if may_repeat or leaf.index in unused),
                key=lambda leaf: leaf.index not in unused,
            )
            by_kind = {
                (kinds[leaf.index], leaf.index in unused) if kinds else leaf: leaf
                for leaf in reversed(found)
            }
            return list(reversed(by_kind.values()))

        names = [
            n for n in pattern.open_constants(result, given) if pattern.constants[n] is not float
        ]
        for values in itertools.product(*map(constants, names)):
            start, seen = pattern.stand_ins | given | dict(zip(names, values, strict=True)), set()
            for binding, run in pattern.completions(start, inputs, choices, is_promising):
                own = repr([binding[name] for name in pattern.tensors if name in needed])
                fits = len(run.result) == len(pattern.needs) and run.result[result].shape == shape
                if fits and not unused_in(binding) and own not in seen:
                    seen.add(own)
                    yield binding

    def _passing(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        pattern, shape = self._pattern, region.result_specs[0].shape

        def choices(name: str) -> list[object]:
            return pattern.choices(name, region)

        examples, leaves = trial_examples(region), _leaves_of(region)
        if count_elements(examples) > MOST_ELEMENTS:
            inputs = blanks(region.leaf_specs, in_double=True)
            for binding in itertools.islice(
                self._shaped(result, inputs, shape, given, choices, leaves), 1
            ):
                self.nearest.setdefault(region.key, Nearest(region, binding, None))
            return
        computed: list[Any] = []
        expected = self._trials.glance(functools.partial(region, computed=computed), examples)
        if expected is None:
            return
        # Of many tensors with one shape, the right one makes the body compute what the region does.
        totals = [_total(value) for value in computed]
        inputs = self._trials.inputs(
            examples[: len(region.leaf_specs)], ORDINARY._replace(gradients=False)
        )

        def is_promising(last: Any) -> bool:
            total = _total(last)
            return last is None or any(math.isclose(total, other, rel_tol=1e-6) for other in totals)

        found_shapes = self._shaped(
            result, inputs, computed[-1].shape, given, choices, leaves, None, is_promising
        )
        shaped = list(itertools.islice(found_shapes, _MOST_ORDERS))
        floats = [n for n in pattern.open_constants(result, given) if pattern.constants[n] is float]
        distinct = [binding for binding in shaped if not self._shared(binding, result)]
        bindings = (
            binding | dict(zip(floats, values, strict=True))
            for rank, values in enumerate(_likeliest_first([choices(name) for name in floats]))
            for binding in (shaped if rank < _MOST_WITH_SHARED_LEAVES else distinct)
        )
        specs, least = tuple(examples[: len(region.leaf_specs)]), float("inf")
        for binding in itertools.islice(bindings, MOST_BINDINGS):
            if not (actual := self._glance(binding, specs)):
                continue
            found = distance(expected[0], actual[result])
            if found >= max(least, NEAR) or not self._uses_each_tensor(binding, specs, result):
                continue
            if found < least and result == pattern.main:
                self.nearest[region.key] = Nearest(region, binding, found)
            least = min(least, found)
            if found < NEAR:
                yield {name: v for name, v in binding.items() if name in pattern.needs[result]}

    def _glance(self, binding: Binding, specs: tuple[TensorSpec, ...]) -> list[Tensor] | None:
        key = specs, repr(binding)
        if key not in self._glances:
            found = self._trials.glance(self._pattern.bound(binding), specs)
            self._glances[key] = found if found and len(found) == len(self._pattern.needs) else None
        return self._glances[key]

    def _uses_each_tensor(
        self, binding: Binding, specs: tuple[TensorSpec, ...], result: int
    ) -> bool:
        """Whether each parameter that shares a leaf with another matters to the result.

        ``attention(s, s, v, mask=s, scale=0)`` equals ``softmax(s) @ v``, but is not what is meant.
        """
        usual, another = self._glance(binding, specs), RegionInput(len(specs))
        for name, leaf in self._shared(binding, result).items():
            changed = self._glance(binding | {name: another}, (*specs, specs[leaf.index]))
            if usual and changed and distance(usual[result], changed[result]) < NEAR:
                return False
        return True

    def _shared(self, binding: Binding, result: int) -> dict[str, RegionInput]:
        """The parameters of one result that have the same leaf as another."""
        needs = self._pattern.needs[result]
        leaves = {
            name: v for name, v in binding.items() if name in needs and isinstance(v, RegionInput)
        }
        counts = collections.Counter(leaf.index for leaf in leaves.values())
        return {name: leaf for name, leaf in leaves.items() if counts[leaf.index] > 1}


def _leaves_of(region: Region) -> list[RegionInput]:
    """Each of a region's tensors, and then the negation of each mask and the transposes."""
    specs = list(enumerate(region.leaf_specs))
    leaves = [RegionInput(index) for index, _ in specs]
    leaves += [
        RegionInput(index, "logical_not") for index, spec in specs if spec.dtype is torch.bool
    ]
    return leaves + [RegionInput(index, "adjoint") for index in region.permuted]


def _total(value: Any) -> float:
    """A number that tells most tensors apart, and that a reshape leaves as it is."""
    return float((value.detach() * 1).abs().sum()) if isinstance(value, Tensor) else math.nan


class NodeLeaf(NamedTuple):
    """A ``RegionInput`` apart from any region."""

    node: fx.Node
    adapter: Any


def with_leaves(binding: Binding, region: Region) -> Binding:
    """The binding with a ``RegionInput`` in place of each ``NodeLeaf``."""
    return {
        name: RegionInput(region.inputs.index(v.node), v.adapter) if isinstance(v, NodeLeaf) else v
        for name, v in binding.items()
    }


def _likeliest_first(choices: list[list[object]]) -> Iterator[tuple[object, ...]]:
    """Each combination, but those of the first few of each list before any of a later one."""
    for last in range(max(map(len, choices), default=1)):
        for ranks in itertools.product(*(range(min(len(c), last + 1)) for c in choices)):
            if max(ranks, default=0) == last:
                yield tuple(values[rank] for values, rank in zip(choices, ranks, strict=True))
