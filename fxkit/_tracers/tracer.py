"""All of fxkit's tracers in one, and the function that uses it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxkit._errors import FxkitError
from fxkit._graph.module import GraphModule, on_root
from fxkit._stored import stored
from fxkit._tracers.asserts import AssertTracer
from fxkit._tracers.autowrap import AutowrapTracer
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.example import ExampleTracer
from fxkit._tracers.leaf import LeafTracer
from fxkit._tracers.tagging import TaggingTracer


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
    ``inline``, ``tags``, ``wrap``, ``specialize`` and ``max_nodes``. The result shares the root's parameters and
    has all of its ``state_dict`` keys. The model, its inputs and the random generators stay as
    they were.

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
