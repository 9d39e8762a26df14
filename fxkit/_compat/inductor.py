"""Inductor: compiling the inside of a box, and telling it about fxkit's operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from fxkit._compat.dispatch import salt_compile_caches


def compile_body(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compile a graph from Dynamo that is the inside of a box.

    Donated buffers are off, because they would forbid ``retain_graph=True``. So are Inductor's own
    random numbers, which would not come again when the body is recomputed.
    """
    from torch._inductor.compile_fx import compile_fx

    from fxkit._compat.aot.recurrent import training_recurrent_layers

    salt_compile_caches("fxkit recurrent dropout", "kept")
    with torch._functorch.config.patch(donated_buffer=False), training_recurrent_layers():
        compiled: Any = compile_fx(module, inputs, config_patches={"fallback_random": True})
    return compiled  # type: ignore[no-any-return]


def differentiable_results(module: fx.GraphModule) -> int:
    """How many results of a graph from Dynamo require a gradient."""
    values = (node.meta["example_value"] for node in module.graph.output_node().all_input_nodes)
    return sum(isinstance(value, Tensor) and value.requires_grad for value in values)


def keep_out_of_cuda_graphs(op: OpOverload) -> None:
    """Have Inductor, in this thread, cut its CUDA graphs around an operator with ordered effects.

    Inductor looks for the tag ``cudagraph_unsafe`` on a node's target, which for such an operator
    is ``with_effects``. A replayed CUDA graph would then skip the body. This list is checked on the
    operator itself. It can go once Inductor looks through ``with_effects`` for the tag.
    """
    config: Any = sys.modules.get("torch._inductor.config")
    if config is not None and op.name() not in config.custom_should_partition_ops:
        config.custom_should_partition_ops = [*config.custom_should_partition_ops, op.name()]
