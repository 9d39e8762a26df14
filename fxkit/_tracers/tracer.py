"""The tracer that takes examples, the one that combines all tracers, and ``fxkit.trace``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxkit._errors import FxkitError, checked_args, checked_examples, checked_kwargs
from fxkit._graph.module import GraphModule, on_root
from fxkit._recording.placeholders import Placeholders
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.capture import Capture
from fxkit._tracers.example_run import ExampleCall, ExampleRun
from fxkit._tracers.inputs import Example
from fxkit._tracers.policies import AssertTracer, AutowrapTracer, LeafTracer, TaggingTracer
from fxkit._tracers.run import MakeRun


@stored("ExampleTracer")
class ExampleTracer(BaseTracer):
    """Traces by running the model on ``args`` and ``kwargs``, so that ordinary Python works.

    Sizes stay dynamic. What the example fixes becomes a guard, and each of ``more_examples``, a
    list of ``(args, kwargs)``, adds the path that it takes. A trace stops when one graph passes
    ``max_nodes``. With no example the tracer is symbolic.

    ``specialize=True`` traces the example's call alone, in the mode that the model is in. Only the
    arguments that hold tensors get placeholders, as other people's passes expect.

    Example:
        >>> def clip(x):
        ...     return x / x.norm() if x.norm() > 1 else x
        >>> small, large = torch.full((4,), 0.1), torch.full((4,), 9.0)
        >>> tracer = fxkit.ExampleTracer(args=(small,), more_examples=[((large,), {})])
        >>> graph = tracer.trace(clip)
        >>> fx.GraphModule(tracer.root, graph)(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
    """

    def __init__(
        self,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        more_examples: Sequence[tuple[Sequence[Any], Mapping[str, Any]]] = (),
        max_nodes: int = 100_000,
        specialize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if type(max_nodes) is not int or max_nodes < 1:
            raise FxkitError(f"max_nodes= takes a positive int, not {max_nodes!r}.")
        self.max_nodes = max_nodes
        self._examples = []
        if args is not None or kwargs is not None:
            self._examples.append(Example(checked_args(args), checked_kwargs(kwargs)))
        self._examples += [Example(*pair) for pair in checked_examples(more_examples)]
        if not isinstance(specialize, bool) or (specialize and len(self._examples) != 1):
            raise FxkitError("specialize= is True or False, and True needs exactly one example.")
        self._specializes, self.traces_all_modes = specialize, not specialize

    def _has_examples(self) -> bool:
        return bool(self._examples)

    def _run_makers(self, capture: Capture, concrete_args: Any) -> list[MakeRun]:
        if not self._examples:
            return super()._run_makers(capture, concrete_args)
        if concrete_args:
            raise FxkitError(
                "With an example, put constants in args or kwargs, not in concrete_args."
            )
        keywords = [name for example in self._examples for name in example.kwargs]
        signature = Placeholders(capture.function, keywords)
        for example in self._examples:
            signature.bind(*example)
            for value in (*example.args, *example.kwargs.values()):
                capture.dry_run.watch(value, "an argument")
        first = self._examples[0]
        if self._specializes:
            signature.specialize(*first)
        codegen = signature.codegen(first.kwargs, len(first.args))
        calls = [
            ExampleCall(signature, codegen, example, self.max_nodes) for example in self._examples
        ]
        return [functools.partial(ExampleRun, capture, call) for call in calls]


# All of fxkit's tracers in one, and the function that uses it.


@stored("Tracer")
class Tracer(TaggingTracer, LeafTracer, AutowrapTracer, AssertTracer, ExampleTracer):
    """All of fxkit's tracers in one, with all of their options.

    Example:
        >>> tracer = fxkit.Tracer(args=(torch.ones(4),), inline=nn.ReLU, tags={"all": "**"})
        >>> graph = tracer.trace(nn.Sequential(nn.Linear(4, 2), nn.ReLU()))
        >>> fx.GraphModule(tracer.root, graph)(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """


def trace(
    root: nn.Module | Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    more_examples: Sequence[tuple[Sequence[Any], Mapping[str, Any]]] = (),
    tracer: type[fx.Tracer] = Tracer,
    **options: Any,
) -> fx.GraphModule:
    """Trace a module or a function: on the example ``args`` and ``kwargs``, or else symbolically.

    ``options`` go to ``tracer``. Those of the default are ``leaves``, ``auto_leaves``,
    ``inline``, ``tags``, ``wrap``, ``specialize`` and ``max_nodes``. The result shares the root's
    parameters and has all of its ``state_dict`` keys. The model, its inputs and the random
    generators stay as they were.

    Example:
        >>> def mean_row(x):
        ...     return x.sum(0) / len(x)
        >>> traced = fxkit.trace(mean_row, (torch.ones(2, 3),))
        >>> traced(torch.ones(5, 2))
        tensor([1., 1.])
    """
    if not (isinstance(tracer, type) and issubclass(tracer, fx.Tracer)):
        raise FxkitError(
            f"tracer= takes a subclass of torch.fx.Tracer, not {tracer!r}. "
            "Pass the class, and its options as keywords of trace()."
        )
    given = {"args": args, "kwargs": kwargs, "more_examples": more_examples}
    if isinstance(more_examples, list | tuple) and not more_examples:
        del given["more_examples"]
    examples: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    instance = _with_base(tracer, ExampleTracer if examples else BaseTracer)(**examples, **options)
    return traced_by(instance, root)


def traced_by(instance: BaseTracer, root: nn.Module | Callable[..., Any]) -> fx.GraphModule:
    """The graph module of a tracer's trace, with the check for stale state."""
    graph = instance.trace(root)
    name = type(root).__name__ if isinstance(root, nn.Module) else getattr(root, "__name__", "")
    module: GraphModule = on_root(
        instance.root, graph, name if name.isidentifier() else "GraphModule", instance.shared_state
    )
    if (reasons := getattr(instance, "auto_leaves", None)) is not None:
        module.meta["auto_leaves"] = reasons
    return module


def _with_base(tracer: type[fx.Tracer], needed: type[BaseTracer]) -> Any:
    """The user's tracer class, combined with the one of fxkit's that the call needs."""
    if tracer is fx.Tracer:
        return needed
    if issubclass(tracer, needed):
        return tracer
    bases = (tracer, needed) if issubclass(tracer, BaseTracer) else (needed, tracer)
    return type(tracer.__name__, bases, {})
