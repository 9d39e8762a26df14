"""``fxkit.stitch``: a trace of a model, cut where Dynamo breaks it.

The tracer records the model, so a stitch guards, replays and refuses what a trace does. Dynamo only
says where its graphs begin and end, and why.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxkit._boxes.sketch import SKETCH
from fxkit._compat.dispatch import storage_id
from fxkit._compat.watching import OperatorWatcher, written_tensors
from fxkit._errors import FxkitError, check_model, checked_args, checked_kwargs
from fxkit._graph import runtime
from fxkit._stitch.breaks import operator_key, stretches_of
from fxkit._stitch.cutting import Cutter, groups_of
from fxkit._stitch.result import Stitched
from fxkit._tracers.assembly.module import read_sizes_directly
from fxkit._tracers.asserts import AssertTracer
from fxkit._tracers.example.tracer import ExampleTracer
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.tracer import traced_by

_FIX_FOR_SHAPES = "Stitch with dynamic=True, or again with an input like this one."
_FIX_FOR_PATHS = "A stitch holds one path. Stitch again with an input like this one."


def stitch(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
) -> Stitched:
    """Cut a model where Dynamo breaks it, and return the pieces, their links and one module.

    The module shares the model's parameters and can be trained. It prints what the model would
    print, and raises ``GuardError`` for an input that takes another branch. The model, its inputs,
    the random generators and Dynamo are left as they were.

    Args:
        model: A module or a function.
        args: The positional arguments of an example call.
        kwargs: The keyword arguments of the example call.
        dynamic: Whether the module and its ONNX files take other sizes than the example's.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     print("largest:", y.max().item())
        ...     return y + x
        >>> stitched = fxkit.stitch(model, (torch.ones(2),), dynamic=True)
        >>> len(stitched.pieces)
        3
        >>> stitched.module(torch.zeros(3))
        largest: 0.0
        tensor([0., 0., 0.])
    """
    check_model("stitch", model)
    if args is None:
        raise FxkitError("stitch needs an example. Pass its arguments as a tuple, or () for none.")
    if not isinstance(dynamic, bool):
        raise FxkitError(f"dynamic is True or False, not a {type(dynamic).__name__}.")
    from fxkit._compat.frames import uncompiled  # It imports Dynamo.

    model = uncompiled(model)
    tracer = _Stitcher(model, checked_args(args), checked_kwargs(kwargs), dynamic)
    module = traced_by(tracer, model)
    return tracer.cutter.result(module, dynamic)


class _Stitcher(AssertTracer, ExampleTracer):
    """Traces through all layers, as Dynamo does, and then cuts the graph."""

    def __init__(self, model: Any, args: Any, kwargs: dict[str, Any], dynamic: bool) -> None:
        super().__init__(args=args, kwargs=kwargs)
        self.traces_all_modes, self._example, self._dynamic = False, (model, args, kwargs), dynamic
        self._operators: dict[fx.Node, list[Hashable]] = {}
        self._writes: dict[fx.Node, list[list[fx.Node]]] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self.keeps_whole(m)

    def create_proxy(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Note the operators behind each call, and the values whose memory they write to."""
        run: Any = self._run
        keys, writes = list[Hashable](), list[list[fx.Node]]()

        def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            keys.append(operator_key(operator, args))
            for memory in map(storage_id, written_tensors(operator, args, kwargs)):
                alive = run.values.tensors.nodes.items()
                writes.append([node for tensor, node in alive if storage_id(tensor) == memory])
            return operator(*args, **kwargs)

        with run.recorder.paused(), OperatorWatcher(note).in_this_thread():
            proxy = super().create_proxy(*args, **kwargs)
        self._operators[proxy.node], self._writes[proxy.node] = keys, writes
        return proxy

    def edit(self, capture: Capture, graph: fx.Graph) -> None:
        """Cut the graph, while its modes and checkpoints are still notes on its nodes."""
        read_sizes_directly(capture.editor, graph)
        for guard in graph.find_nodes(op="call_function", target=runtime.guard):
            guard.kwargs = {"fix": _FIX_FOR_PATHS, **guard.kwargs}

        def is_operand(target: str) -> bool:
            """What a box has assigned can be read only after its call, so inside the piece."""
            owner = capture.names.module_at(target.rpartition(".")[0])
            return owner not in capture.names.modules or not capture.is_in_leaf(owner)

        cutter = self.cutter = Cutter(capture.editor, graph, self._writes, is_operand)
        for node in () if self._dynamic else cutter.inputs:
            shape, where = node.meta[SKETCH].shape, f"argument `{cutter.names[node]}`"
            with capture.editor.inserting_before(
                max(node, *graph.find_nodes(op="placeholder")).next
            ) as add:
                add(runtime.guard, node, "shape", shape, where, fix=_FIX_FOR_SHAPES)
        operators = {node: self._operators.get(node, []) for node in graph.nodes}
        for stretch, nodes in groups_of(graph, stretches_of(operators, *self._example)):
            cutter.cut(stretch, nodes)
