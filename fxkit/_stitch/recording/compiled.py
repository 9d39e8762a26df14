"""Record the graphs that Dynamo compiles. Each run of one becomes one node, and later one piece."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat.stitching import graphs
from fxkit._compat.stitching.shape_guards import FrameShapes
from fxkit._stitch.recording.flat_graph import Call
from fxkit._stitch.recording.numbers import is_traced_number, plain
from fxkit._stitch.recording.recorder import Recorder


class CompiledFrames:
    """The ``Observer`` that ``run_dynamo`` reports to.

    Args:
        recorder: The recording to add to.
        function_listener: The code that Dynamo inlines once for each ``autograd.Function``.
    """

    def __init__(self, recorder: Recorder, function_listener: types.CodeType) -> None:
        self._recorder, self._function_listener = recorder, function_listener

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self._recorder.paused()

    def is_traced_number(self, value: object) -> bool:
        return is_traced_number(value)

    def on_frame(self, code: types.CodeType) -> None:
        self._recorder.note_code(code)

    def on_compile(self, shapes: FrameShapes) -> None:
        if self._recorder.is_recording:
            with self._recorder.step():
                self._recorder.sizes.guard_frame(shapes)

    def on_cache_hit(self) -> None:
        if self._recorder.is_recording:
            with self._recorder.paused():
                self._recorder.sizes.guard_all_shapes()

    def backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        codes = graphs.code_being_compiled()
        for code in codes:
            self._recorder.note_code(code)
        self._note_dropped_backward(module, codes)
        if _only_looks_at_numbers(module):
            return lambda *_: module.graph.output_node().args[0]
        if self._recorder.options.dynamic:
            graphs.read_sizes_from_tensors(module)
        return functools.partial(self._run, module)

    def _note_dropped_backward(self, module: fx.GraphModule, codes: list[types.CodeType]) -> None:
        """Dynamo inlines the forward of a Function if none of its inputs needs a gradient."""
        owners = [owner for owner in module.modules() if isinstance(owner, fx.GraphModule)]
        kept = sum(graphs.keeps_backward(node) for owner in owners for node in owner.graph.nodes)
        called = sum(code is self._function_listener for code in codes)
        if called > kept and torch.is_grad_enabled():
            self._recorder.findings.dropped_backward = True

    def _run(self, module: fx.GraphModule, *args: Any) -> Any:
        recorder, flat = self._recorder, self._recorder.flat
        if not recorder.is_recording:
            return module.forward(*args)
        placeholders = module.graph.find_nodes(op="placeholder")
        needed = tuple(
            arg if placeholder.users or isinstance(arg, Tensor) else None
            for placeholder, arg in zip(placeholders, args, strict=True)
        )
        with recorder.step():
            segment = flat.segment_for(recorder.modes(), module)
            node = flat.add_call(Call("graph", needed, op="call_module"), segment)
            results = flat.run_noting_writes(segment, args, lambda: module.forward(*plain(args)))
            recorder.note_grad_mode()
            returned: Any = module.graph.output_node().args[0]
            items = [flat.add_item(node, at, inner.name) for at, inner in enumerate(returned)]
            return tuple(map(self._bind, results, items, map(graphs.example_of, returned)))

    def _bind(self, result: Any, item: fx.Node, example: Any) -> Any:
        is_size = graphs.follows_from_sizes(example)
        result = self._recorder.bind_result(result, item, is_size=is_size)
        if graphs.has_symbolic_shape(example):
            self._recorder.sizes.mark_varying(result)
        return result


def _only_looks_at_numbers(module: fx.GraphModule) -> bool:
    """Whether all that the graph does is to take traced numbers out of their carriers."""
    *nodes, output = module.graph.nodes
    return not output.all_input_nodes and all(
        node.op == "placeholder" or node.target == "item" for node in nodes
    )
