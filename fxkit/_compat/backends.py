"""The private parts of ``torch.compile``'s backends. Each function imports what it needs."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx
from torch._ops import OpOverload

from fxkit._compat.dispatch import salt_compile_caches, tree_leaves
from fxkit._compat.watching import named_arguments

Backend = Callable[..., Any]


def lookup_backend(name: str) -> Backend | None:
    """The ``torch.compile`` backend with this name, if there is one."""
    from torch._dynamo import exc, lookup_backend

    try:
        return lookup_backend(name)
    except exc.InvalidBackend:
        return None


class DynamoNotes:
    """What Dynamo has noted on its graph for AOTAutograd, and a copy of the graph would lack.

    The source of each input is among it. Without those, AOTAutograd adds no guards of its own, and
    CUDA graphs copy the parameters on each call.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        names = "_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"
        self._attributes = {name: vars(module)[name] for name in names if name in vars(module)}
        self._meta = dict(module.meta)
        self._inputs = module.graph.find_nodes(op="placeholder")

    def give_to(self, module: fx.GraphModule) -> None:
        """Put the notes on a graph that takes the same inputs."""
        vars(module).update(self._attributes)
        module.meta = self._meta | module.meta
        inputs = module.graph.find_nodes(op="placeholder")
        for node, original in zip(inputs, self._inputs, strict=True):
            node.meta = original.meta | node.meta
            vars(node)["_dynamo_source"] = getattr(original, "_dynamo_source", None)


_notes: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def of_this_compilation() -> dict[Any, Any]:
    """A dict that lives for as long as ``torch.compile`` works on the present frame."""
    return _notes.setdefault(torch._guards.CompileContext.get(), {})


def recompile_unless(holds: Callable[[], bool], description: str, once_for: object = None) -> None:
    """Add a guard to the frame that Dynamo is compiling, also from inside its backend.

    Dynamo builds its guards only after the backend has returned, so this is not too late.
    """
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def create(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda frame: holds(), [description], guard.user_stack
        )

    context = torch._guards.TracingContext.try_get()
    if (
        context is not None
        and of_this_compilation().setdefault((id(context), once_for or holds), holds) is holds
    ):
        install_guard(GlobalStateSource().make_guard(create))


def watched_backend(see: Callable[[fx.GraphModule, bool], object], *, inductor: bool) -> Backend:
    """A backend that calls ``see(graph, is_backward)`` for each graph that AOTAutograd makes.

    Inductor then compiles the graph, or else it runs as it is.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def run_as_it_is(is_backward: bool, module: fx.GraphModule, inputs: Any) -> Any:
        see(module, is_backward)
        return make_boxed_func(module)

    def generate_code(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        see(module, bool(kwargs.get("is_backward")))
        return compile_fx_inner(module, *args, **kwargs)

    def backend(module: fx.GraphModule, inputs: Any) -> Any:
        with torch._functorch.config.patch(enable_autograd_cache=False):  # A hit shows no graph.
            if inductor:
                return compile_fx(module, inputs, inner_compile=generate_code)
            return aot_autograd(
                fw_compiler=functools.partial(run_as_it_is, False),
                bw_compiler=functools.partial(run_as_it_is, True),
            )(module, inputs)

    return backend


def eager_randomness() -> contextlib.AbstractContextManager[Any]:
    """Have Inductor draw the numbers that eager draws."""
    from torch._inductor import config

    return config.patch(fallback_random=True)


def with_options(backend: Backend, **options: Any) -> Backend:
    """The backend with the ``mode`` and the ``options`` that ``torch.compile`` was given."""
    if options and backend is lookup_backend("inductor"):
        mode, patches = options.get("mode"), options.get("options")
        return torch._TorchCompileInductorWrapper(mode, patches, None)
    return functools.partial(backend, **options)


# Tell Inductor about fxkit's operators.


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
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    written = [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]

    def after_the_reads(*args: Any, **kwargs: Any) -> Any:
        named = named_arguments(op, args, kwargs)
        for buffer in tree_leaves([named[name] for name in written]):
            if name := buffer.maybe_get_name():
                V.graph.mark_buffer_mutated(name)
        return lowering.fallback_handler(op)(*args, **kwargs)

    layout = lowering.get_layout_constraint_tag(op)
    lowering.make_fallback(op, lowering.tag_to_layout_constraint(layout), warn=False)
    lowering.lowerings[op] = after_the_reads
    salt_compile_caches("fxkit reads before writes", "finished")


def restart_analysis() -> NoReturn:
    """From a function that Dynamo runs while it traces: drop the graph, and start again."""
    from torch._dynamo.exc import UnspecializeRestartAnalysis  # The new trace may go another way.

    raise UnspecializeRestartAnalysis
