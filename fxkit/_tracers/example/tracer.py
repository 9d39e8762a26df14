"""The tracer that takes examples."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fxkit._errors import FxkitError, checked_args, checked_examples, checked_kwargs
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.example.inputs import Example
from fxkit._tracers.example.run import ExampleCall, ExampleRun
from fxkit._tracers.recording.signature import Signature
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.run import MakeRun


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
        signature = Signature(capture.function, keywords)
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
