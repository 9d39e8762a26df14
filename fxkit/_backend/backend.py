"""``fxkit.backend``: a ``torch.compile`` backend that shows boxes to passes, then opens them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxkit._backend.opening import Opener, calls_in
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.definition import Definition
from fxkit._compat.aot import backends
from fxkit._compat.aot.recurrent import training_recurrent_layers
from fxkit._compat.dispatch import salt_compile_caches
from fxkit._errors import FxkitError
from fxkit._lowering.bodies.selection import as_selectors, selects

#: Edits a graph module, or returns another.
Pass = Callable[[fx.GraphModule], object]


class Backend:
    """What :func:`backend` returns.

    Attributes:
        kept: For each box that has stayed an operator in some graph, by name, the reason.
    """

    __name__ = "fxkit"

    def __init__(self, passes: Sequence[Pass], keep: list[Any], compiler: backends.Backend) -> None:
        self._passes, self._keep, self._compiler = passes, keep, compiler
        self.kept: dict[str, str] = {}

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        """Compile one of Dynamo's graphs. ``options`` are those of ``torch.compile``."""
        module, changed = self._run_passes(module)
        opener = Opener(self._why_kept, changed)
        with training_recurrent_layers():
            opener.open_boxes(module)
            self.kept.update(opener.kept)
            # PyTorch's caches must not mix this up with a graph of the unmended decompositions.
            salt_compile_caches("fxkit recurrent dropout", "kept")
            return backends.with_options(self._compiler, **options)(module, inputs)

    def _run_passes(self, module: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
        """A copy of what the passes leave, and the nodes of that copy which they have changed.

        Boxes are opened in the copy, since a pass may keep the graph that it has seen.
        """
        before, notes = calls_in(module), backends.DynamoNotes(module)
        for run_pass in self._passes:
            module = _after(run_pass, module)
        unchanged = {node for node, call in calls_in(module).items() if before.get(node) == call}
        copies: dict[fx.Node, fx.Node] = {}
        notes.give_to(module := _copied(module, copies))
        return module, [copy for node, copy in copies.items() if node not in unchanged]

    def reset(self) -> None:
        """``torch.compiler.reset()`` calls this, and Inductor then frees its CUDA graphs."""
        compiler = backends.with_options(self._compiler, mode=None)
        getattr(getattr(compiler, "func", compiler), "reset", lambda: None)()

    def _why_kept(self, box: Definition) -> str | None:
        return (
            "keep= selects it" if any(selects(selector, box) for selector in self._keep) else None
        )


def _after(run_pass: Pass, module: fx.GraphModule) -> fx.GraphModule:
    """The module that a pass has edited or made. Any other result, such as a count, is ignored."""
    count = len(module.graph.find_nodes(op="placeholder"))
    result = run_pass(module)
    result = getattr(result, "graph_module", result)  # PyTorch's passes give a PassResult.
    if isinstance(result, fx.Graph) and result is not module.graph:
        result = fx.GraphModule(module, result)
    module = result if isinstance(result, fx.GraphModule) else module
    if len(module.graph.find_nodes(op="placeholder")) != count:
        raise FxkitError(
            f"The pass {run_pass!r} adds or removes an input of the graph, which Dynamo calls with "
            "the inputs that it had. Leave the placeholders as they are, used or not."
        )
    module.recompile()  # The next pass may run it.
    return module


def _copied(module: fx.GraphModule, copies: dict[fx.Node, fx.Node]) -> fx.GraphModule:
    """A copy of a module and its subgraphs, in PyTorch's own class. It fills in ``copies``."""
    graph, own = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        own[node] = graph.node_copy(node, own.__getitem__)
    copies |= own
    result = fx.GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in list(result.named_children()):
        if isinstance(child, fx.GraphModule) and box_of(child) is None:
            setattr(result, name, _copied(child, copies))
    return result


def backend(
    *passes: Pass, keep: Any = (), compiler: str | Callable[..., Any] = "inductor"
) -> Backend:
    """A ``torch.compile`` backend in which a box that nobody claims costs nothing.

    The passes see each box as one node. Then boxes are replaced by their bodies, so that the
    compiler can fuse across them. A box stays an operator if opening it would change what runs: a
    registered backward or kernel, effects, ``recompute``, a body that needs real values or has a
    backward of its own. The result's ``kept`` maps the name of each such box to the reason.

    Args:
        passes: Each gets Dynamo's ``GraphModule``, and edits it or returns another.
        keep: What must stay an operator: one or several boxes, operator names, functions or module
            classes of a ``Registry``, or the registry itself.
        compiler: The backend that gets the graph afterwards, or its name.

    Example:
        >>> swish = fxkit.wrap(lambda x: x * x.sigmoid(), name="docs::kept")
        >>> backend = fxkit.backend(keep=swish, compiler="aot_eager")
        >>> torch.compile(lambda x: swish(x) + 1, backend=backend)(torch.zeros(1))
        tensor([1.])
        >>> backend.kept
        {'docs::kept': 'keep= selects it'}
    """
    for run_pass in passes:
        if not callable(run_pass):
            raise FxkitError(
                f"A pass is a function of a GraphModule, not {run_pass!r}. Give each as an "
                "argument of its own, and the compiler as compiler=."
            )
    selectors = as_selectors(() if keep is None else keep)
    for selector in selectors:
        if not (callable(selector) or (isinstance(selector, str) and "::" in selector)):
            raise FxkitError(
                "keep= takes boxes, names such as 'mylib::gelu', functions, module classes and "
                f"registries, not {selector!r}."
            )
    found = backends.lookup_backend(compiler) if isinstance(compiler, str) else compiler
    if not callable(found):
        raise FxkitError(
            f"compiler={compiler!r} is no backend of torch.compile. Give a function, or a name "
            "such as 'inductor' or 'aot_eager'."
        )
    return Backend(passes, selectors, found)
