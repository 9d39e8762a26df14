"""Nodes that matter for backward: ``autograd.Function``s, checkpoints and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fxkit._compat.tracing import backward_hooks_of
from fxkit._graph.runtime.nodes import has_effect, stays_a_node
from fxkit._stored import stored


@stored("apply_function")
@stays_a_node
def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an ``autograd.Function``."""
    return function.apply(*args, **kwargs)


@stored("run_checkpointed")
@has_effect
@stays_a_node
def run_checkpointed(body: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Run a subgraph, which returns a tuple, under ``torch.utils.checkpoint``."""
    if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
        return body(*operands)
    return torch.utils.checkpoint.checkpoint(body, *operands, **options)


@stored("register_hook")
@has_effect
@stays_a_node
def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> None:
    """Hook the gradient, if there will be one."""
    if tensor.requires_grad:
        tensor.register_hook(hook)


@stored("call_hook")
@has_effect
@stays_a_node
def call_hook(hook: Callable[..., Any], *args: Any) -> Any:
    """Call a forward hook that changes something outside the model."""
    return hook(*args)


@stored("begin_backward_hooks")
@stays_a_node
def begin_backward_hooks(module: nn.Module, *args: Any) -> tuple[Any, tuple[Any, ...]]:
    """Attach a traced-through module's backward hooks to its arguments."""
    hooks = backward_hooks_of(module)
    return hooks, hooks.setup_input_hook(args)


@stored("end_backward_hooks")
@stays_a_node
def end_backward_hooks(hooks: Any, result: Any) -> Any:
    """Attach those hooks to the module's result."""
    return hooks.setup_output_hook(result)
