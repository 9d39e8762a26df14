"""Find the ways to bind a box's parameters so that its result looks like a region's.

For ``rms_norm(x, weight, eps: float)`` and the region ``w * (h / (square(h) + 1e-5).sqrt())``:

1. The orders ``x=h, weight=w`` and ``x=w, weight=h`` both give the region's shape.
2. The region computes with 2 and 1e-5, so those and a few more numbers are the choices for ``eps``.
3. One trial, the *glance*, shows that only ``x=h, weight=w`` with a small ``eps`` comes near.

Each outcome is remembered by the region's structure, so a model's second layer runs nothing.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, fx

from fxkit._recognize.conditions import MOST_ELEMENTS, trial_examples
from fxkit._recognize.examples import TensorSpec, count_elements
from fxkit._recognize.patterns import MOST_BINDINGS, Binding, Leaf, Pattern, filled_in
from fxkit._recognize.regions import Region
from fxkit._recognize.trials import NEAR, Trials, distance

#: One tensor for two parameters is unlikely, so it is tried only with this many likely constants.
_MOST_WITH_SHARED_LEAVES = 8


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

    def may_fit(self, leaves: Sequence[TensorSpec], result: TensorSpec) -> bool:
        """A quick test: whether some order of these tensors gives the main result this shape."""
        pattern = self._pattern
        if not pattern.may_give(result, any(spec.is_differentiable for spec in leaves)):
            return False
        if int in pattern.constants.values():  # The shape may depend on the region's integers.
            return True
        specs = sorted(leaves, key=lambda spec: spec.shape)
        key = result.shape, *specs
        if key not in self._fits:
            fitting = self._shaped(pattern.main, specs, result.shape, {}, lambda _: [False, True])
            self._fits[key] = next(fitting, None) is not None
        return self._fits[key]

    def bindings(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        """Those that pass the glance for one result of the body, from the likeliest on.

        They extend ``given``, and like it they hold nodes of the graph in place of each ``Leaf``.
        """
        given = with_leaves(given, region)
        key = region.key, result, repr(given)
        # Each binding is glanced at once, and only when those before it have been turned down.
        stored = self._bindings.get(key) or self._passing(region, result, given)
        self._bindings[key], bindings = itertools.tee(stored)
        for binding in bindings:
            yield filled_in(binding, region.inputs)

    def _shaped(
        self,
        result: int,
        specs: list[TensorSpec],
        shape: tuple[int, ...],
        given: Binding,
        choices: Callable[[str], list[object]],
    ) -> Iterator[Binding]:
        """The bindings that give a result this shape. No ``float`` is taken to change a shape."""
        pattern = self._pattern
        names = pattern.open_constants(result, given)
        names = [name for name in names if pattern.constants[name] is not float]
        for order in pattern.orders(result, len(specs), given):
            for values in itertools.product(*map(choices, names)):
                binding = order | dict(zip(names, values, strict=True))
                if whole := pattern.completed(binding, specs, result, shape):
                    yield whole

    def _passing(self, region: Region, result: int, given: Binding) -> Iterator[Binding]:
        pattern, shape = self._pattern, region.result_specs[0].shape

        def choices(name: str) -> list[object]:
            return pattern.choices(name, region)

        shaped = list(self._shaped(result, region.leaf_specs, shape, given, choices))
        if not shaped:
            return
        examples = trial_examples(region)
        if count_elements(examples) > MOST_ELEMENTS:
            self.nearest.setdefault(region.key, Nearest(region, shaped[0], None))
            return
        expected = self._trials.glance(region, examples)
        if expected is None:
            return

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
        usual, another = self._glance(binding, specs), Leaf(len(specs))
        for name, leaf in self._shared(binding, result).items():
            changed = self._glance(binding | {name: another}, (*specs, specs[leaf.index]))
            if usual and changed and distance(usual[result], changed[result]) < NEAR:
                return False
        return True

    def _shared(self, binding: Binding, result: int) -> dict[str, Leaf]:
        """The parameters of one result that have the same leaf as another."""
        needs = self._pattern.needs[result]
        leaves = {name: v for name, v in binding.items() if name in needs and isinstance(v, Leaf)}
        counts = collections.Counter(leaves.values())
        return {name: leaf for name, leaf in leaves.items() if counts[leaf] > 1}


def with_leaves(binding: Binding, region: Region) -> Binding:
    """The binding with a ``Leaf`` in place of each node."""
    return {
        name: Leaf(region.inputs.index(value)) if isinstance(value, fx.Node) else value
        for name, value in binding.items()
    }


def _likeliest_first(choices: list[list[object]]) -> Iterator[tuple[object, ...]]:
    """Each combination, but those of the first few of each list before any of a later one."""
    for last in range(max(map(len, choices), default=1)):
        for ranks in itertools.product(*(range(min(len(c), last + 1)) for c in choices)):
            if max(ranks, default=0) == last:
                yield tuple(values[rank] for values, rank in zip(choices, ranks, strict=True))
