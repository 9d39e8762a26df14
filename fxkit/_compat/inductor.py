"""Compile the inside of a box with Inductor, and find the two functions that it made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat.dispatch import grad_mode, salt_compile_caches

#: If any of these is set, or is no longer there, AOTAutograd has more to do than to make two calls.
_EXTRAS = (
    *(
        "num_outputs_aliased",
        "num_mutated_inp_runtime_indices",
        "num_mutated_graph_handled_indices",
    ),
    *("tokens", "num_backward_tokens", "is_rng_op_functionalized", "num_graphsafe_rng_states"),
    *("num_opaque_objects_saved_for_bw", "grad_enabled_mutation"),
)
#: What is read from that metadata, and from the ``autograd.Function`` that holds it.
_FACTS = (
    *("num_forward", "input_info", "subclass_tangent_meta"),
    *("tensors_saved_for_backwards_slice", "symints_saved_for_backwards_slice"),
)
_PARTS = ("compiled_fw", "compiled_bw", "maybe_subclass_metadata")


def compile_body(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Inductor for the inside of a box.

    Donated buffers would forbid ``retain_graph=True``, and Inductor's own random numbers would not
    come again when the body is recomputed.
    """
    from torch._inductor.compile_fx import compile_fx

    from fxkit._compat.recurrent import training_recurrent_layers

    salt_compile_caches("fxkit recurrent dropout", "kept")
    with torch._functorch.config.patch(donated_buffer=False), training_recurrent_layers():
        compiled: Any = compile_fx(module, inputs, config_patches={"fallback_random": True})
    return compiled  # type: ignore[no-any-return]


def differentiable_results(module: fx.GraphModule) -> int:
    """How many results of a graph from Dynamo require a gradient."""
    values = (node.meta["example_value"] for node in module.graph.output_node().all_input_nodes)
    return sum(isinstance(value, Tensor) and value.requires_grad for value in values)


def self_contained_compilation(module: fx.GraphModule) -> Any:
    """The id of the compilation under way, if its frame does nothing but call this graph.

    Its inputs must be tensors and their sizes, so that equal tensors give equal numbers.
    """
    from torch._dynamo.source import TensorProperty
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

    frame = InstructionTranslator.current_tx()
    changes = frame.output.side_effects
    if frame.debug_locals or frame.output.backward_state or changes.tensor_hooks:
        return None
    for variable in filter(changes.is_modified, changes.id_to_variable.values()):
        if not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew):
            return None
    for node in module.graph.find_nodes(op="placeholder"):
        given = node.meta["grapharg"]
        is_size = isinstance(getattr(given.source, "prop", None), TensorProperty)
        if not (is_size or isinstance(node.meta["example_value"], Tensor)):
            return None
    return torch._guards.CompileContext.current_compile_id()


class Guards:
    """Those that Dynamo checks before it runs one graph."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @classmethod
    def of(cls, code: Any, compilation: Any) -> Guards | None:
        for entry in torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code):
            if entry.compile_id == compilation:
                return cls(entry.guard_manager)
        return None

    def hold(self, frame: dict[str, Any]) -> bool:
        # Dynamo drops the entry when an object dies that is guarded by its id.
        manager = self._manager
        return getattr(manager, "cache_entry", None) is not None and manager.root.check(frame)


class CompiledFwdBwd:
    """The forward and the backward function of a graph with one result, without autograd."""

    def __init__(self, function: Any) -> None:
        self._function, facts = function, function.metadata
        self._tensors = facts.tensors_saved_for_backwards_slice
        self._sizes = facts.symints_saved_for_backwards_slice

    @classmethod
    def behind(cls, result: Tensor, argument_count: int) -> CompiledFwdBwd | None:
        """Those that made ``result``, if calling them is all that its autograd node does."""
        function: Any = getattr(result.grad_fn, "_forward_cls", None)
        facts: Any = getattr(function, "metadata", None)
        if any(getattr(facts, name, True) for name in _EXTRAS):
            return None
        if not (_has(facts, _FACTS) and _has(function, _PARTS)) or function.maybe_subclass_metadata:
            return None
        if result.is_complex() or facts.num_forward != 1 or len(facts.input_info) != argument_count:
            return None
        wanted = facts.subclass_tangent_meta[0].memory_format
        dense = torch.empty(result.shape, device="meta").stride()
        is_dense = (
            wanted.memory_format is torch.contiguous_format or tuple(wanted.stride or ()) == dense
        )
        return cls(function) if is_dense else None

    def are_ready(self) -> bool:
        """The backward function is compiled when it is first needed."""
        return self._function.compiled_bw is not None

    def forward(self, args: Sequence[Any]) -> tuple[Tensor, Sequence[Any], Sequence[Tensor]]:
        """The result, and the sizes and tensors that ``backward`` takes before the gradient."""
        with grad_mode(False):
            results = self._function.compiled_fw(list(args))
        return results[0], results[self._sizes], results[self._tensors]

    def backward(self, args: list[Any]) -> Sequence[Tensor | None]:
        """A gradient for each argument of ``forward``. It empties ``args``, to free them early."""
        return self._function.compiled_bw(args)  # type: ignore[no-any-return]


def _has(thing: Any, names: Sequence[str]) -> bool:
    return all(hasattr(thing, name) for name in names)
