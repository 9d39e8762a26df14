"""The module that ``fxkit.export`` exports: a step, with a ``cond`` for each further path.

A path comes from one of ``more_examples``, by way of the tracer, or serves a size of 0 or 1::

    cond(input_ids.size(1) == 1, <the step, with a plain 1 for that size>, <the step>, inputs)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._compat import shapes
from fxkit._compat.dispatch import tree_flatten
from fxkit._compat.modules import with_state
from fxkit._export.branches import ASSERT, settled
from fxkit._export.step import Step, Tensors, as_tensor, set_forward
from fxkit._graph import runtime
from fxkit._graph.module import graph_modules
from fxkit._graph.runtime.paths import unaliased
from fxkit._graph.shared_state import SHARED_STATE
from fxkit._tracers.example.inputs import Varying
from fxkit._tracers.tracer import trace

#: A size for each of some dimensions of some inputs.
Sizes = dict[tuple[str, int], int]
_NUMBERS = int, float, torch.SymInt, torch.SymFloat
_SYMBOLIC: dict[Any, Any] = {max: torch.sym_max, min: torch.sym_min}


class Paths(nn.Module):
    """Takes and returns flat dicts of tensors.

    Attributes:
        own_paths: The sizes that get a path of their own.
        refused: The sizes on which the program is to fail.
        hints: The value of each number in the example, for Python that must know it.
    """

    def __init__(self, step: Step, more_examples: Sequence[Any]) -> None:
        super().__init__()
        self.inputs = {name: as_tensor(value) for name, value in step.values.items()}
        self.numbers = [name for name, x in step.values.items() if not isinstance(x, Tensor)]
        self.own_paths, self.refused, self.hints = list[Sizes](), list[Sizes](), dict[str, Any]()
        run = self._traced(step, more_examples) if more_examples else step
        # The model is the only child, so that the weights keep their names.
        self.model, self.training = run if more_examples else step.model, step.training
        self._run, self.is_traced = run.forward, bool(more_examples)
        set_forward(self, self._checked, self.inputs)

    def _traced(self, step: Step, more_examples: Sequence[Any]) -> fx.GraphModule:
        first, *others = (
            [Varying(x) if name in self.numbers else x for name, x in values.items()]
            for values in (step.values, *(step.values_of(*call) for call in more_examples))
        )
        traced = trace(step, first, more_examples=[(args, {}) for args in others])
        del vars(traced)[SHARED_STATE]  # Export swaps the weights, which is no change.

        def pick(*args: Any) -> Any:
            return self._pick(*args)

        for owner in graph_modules(traced):
            for node in owner.graph.nodes:
                if node.target is runtime.pick or (
                    node.target in _SYMBOLIC and len(node.args) == 2
                ):
                    node.target = _SYMBOLIC.get(node.target, pick)
                elif node.target in (runtime.guard, runtime.holds) and node.args[1] == "bool":
                    with owner.graph.inserting_before(node):
                        node.update_arg(0, owner.graph.call_function(settled, node.args[:1]))
            owner.recompile()
        return traced

    def step(self, inputs: Tensors) -> Tensors:
        """Take the step itself, whatever the sizes."""
        numbers = {
            name: shapes.with_hint(inputs[name].item(), self.hints.get(name))
            for name in self.numbers
        }
        return dict(self._run(*((inputs | numbers)[name] for name in self.inputs)))

    def _checked(self, inputs: Tensors) -> Tensors:
        for sizes in self.refused:
            text = ", ".join(f"{name}.size({dim}) == {size}" for (name, dim), size in sizes.items())
            ASSERT(~_have(inputs, sizes), f"The model has a path of its own for {text}.")
        return self._by_size(self.own_paths, inputs)

    def _by_size(self, paths: list[Sizes], inputs: Tensors) -> Tensors:
        """Take the first of the paths whose sizes the inputs have, or else the usual one."""
        if not paths:
            return self.step(inputs)
        keys: list[str] = []

        def path(sizes: Sizes, *tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            for (name, dim), size in sizes.items():  # The size is then a plain number.
                rows = torch.arange(size, device=given[name].device)
                given[name] = given[name].index_select(dim, rows)
            results = self._by_size(paths[1:], given)
            keys[:] = keys or results
            return [results[key] for key in keys]

        both = functools.partial(path, paths[0]), functools.partial(path, {})
        results = self._pick(_have(inputs, paths[0]), *both, *inputs.values())
        return dict(zip(keys, results, strict=True))

    def _pick(self, condition: Any, first: Any, second: Any, *operands: Any) -> Any:
        """``torch.cond`` without Dynamo, which takes no number that comes from a tensor."""
        if type(condition) is bool or not torch.compiler.is_exporting():
            return (first if condition else second)(*operands)
        state = dict(self.named_parameters()) | dict(self.named_buffers())
        leaves, spec = tree_flatten((operands, state))
        traced = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor | torch.SymInt)}
        numbers: dict[int, Any] = {}

        def run(path: Callable[..., Any], *values: Any) -> tuple[Any, ...]:
            given = dict(enumerate(leaves)) | dict(zip(traced, values, strict=True))
            args, tensors = spec.unflatten(given.values())
            with with_state(self, tensors):
                results = path(*args)
            if path is first:  # The example takes this one.
                numbers.update({at: r for at, r in enumerate(results) if isinstance(r, _NUMBERS)})
            return tuple(unaliased(as_tensor(result)) for result in results)

        both = functools.partial(run, first), functools.partial(run, second)
        results = torch.ops.higher_order.cond(condition, *both, tuple(traced.values()))
        return [
            shapes.with_hint(x.item(), shapes.estimate(numbers[at])) if at in numbers else x
            for at, x in enumerate(results)
        ]


def _have(inputs: Tensors, sizes: Sizes) -> Tensor:
    """Whether the inputs have these sizes. Export itself would take ``size == 0`` for false."""
    given = torch.stack([as_tensor(inputs[name].shape[dim]) for name, dim in sizes])
    return (given == torch.tensor(list(sizes.values()))).all()
