"""Inductor: compiling the inside of a box, and telling it about fxkit's operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from fxkit._compat.dispatch import salt_compile_caches, tree_leaves
from fxkit._compat.watching import named_arguments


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


def finish_reads_before_writes(op: OpOverload) -> None:
    """Have Inductor compute all that depends on a tensor before this operator writes to it.

    Inductor puts off a pointwise value until it is used. It does catch up when an operator without
    a lowering writes to the value's source, but after that operator, so the result is wrong::

        positions = length + 1            # Put off, and computed once for each user.
        y = attend(x, positions, length)  # It adds to `length`.
        z = attend(y, positions, other)   # These positions would come from the new `length`.

    This can go once ``FallbackKernel`` marks its writes before it takes its place in the order.
    """
    from torch._inductor.lowering import user_lowerings
    from torch._inductor.virtualized import V

    written = [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]

    def before_the_usual_lowering(*args: Any, **kwargs: Any) -> None:
        named = named_arguments(op, args, kwargs)
        for buffer in tree_leaves([named[name] for name in written]):
            if name := buffer.maybe_get_name():
                V.graph.mark_buffer_mutated(name)

    user_lowerings[op] = before_the_usual_lowering
    salt_compile_caches("fxkit reads before writes", "finished")
