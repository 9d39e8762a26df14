"""Tell Inductor about fxkit's operators."""

from __future__ import annotations

import sys
from typing import Any

from torch._ops import OpOverload

from fxkit._compat.dispatch import salt_compile_caches, tree_leaves
from fxkit._compat.watching import named_arguments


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
