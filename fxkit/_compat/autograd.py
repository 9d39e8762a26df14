"""The autograd engine, and the graphs that it runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils import checkpoint

from fxkit._compat.patching import Patches

#: A node of an autograd graph. Its class differs for each operator, and they have no common base.
Node = Any

#: Whether the backward pass under way was started with ``retain_graph=True``.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def detached(tensor: Tensor, *, own_version: bool = False) -> Tensor:
    """``tensor.detach()``, but with the attributes that libraries put on parameters.

    With ``own_version``, a write to the original does not count as one to the alias.
    """
    alias = (
        tensor.data if own_version and type(tensor) in (Tensor, nn.Parameter) else tensor.detach()
    )
    if type(tensor) in (Tensor, nn.Parameter) and vars(tensor):
        vars(alias).update(vars(tensor))
    if type(tensor) is nn.Parameter:
        vars(alias)["_is_param"] = True  # `isinstance` takes it for a parameter too.
    return alias


class _Emit(torch.autograd.Function):
    """Returns tensors that it is handed in a list, so that autograd takes them for its results."""

    @staticmethod
    def forward(
        ctx: Any, tensors: list[Tensor], on_backward: Callable[[], Exception] | None, *anchors: Any
    ) -> tuple[Tensor, ...]:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        if ctx.on_backward is not None:
            raise ctx.on_backward()
        return (None,) * len(ctx.needs_input_grad)


def differentiable_aliases(
    values: Sequence[Any], needs: Sequence[int], on_backward: Callable[[], Exception] | None = None
) -> tuple[list[Any], dict[int, GradientEdge]]:
    """Detach the tensors among the values, and make those in ``needs`` require a gradient.

    They are no leaves, because a leaf cannot be written to, and a graph keeps its leaves alive.
    So their gradients are asked for by their edges, which are returned too. A backward pass that
    goes on beyond those raises what ``on_backward`` returns.
    """
    aliases = [detached(v, own_version=True) if isinstance(v, Tensor) else v for v in values]
    if not needs:
        return aliases, {}
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    # `autograd.grad` visits only what leads to the tensors that it is asked about.
    originals = [values[index] for index in needs if on_backward and values[index].requires_grad]
    sources = _Emit.apply([aliases[index] for index in needs], on_backward, anchor, *originals)
    edge, edges = get_gradient_edge(sources[0]), {}
    for position, (index, source) in enumerate(zip(needs, sources, strict=True)):
        aliases[index], edges[index] = source, edge._replace(output_nr=position)
    return aliases, edges


@contextlib.contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Save tensors as if no checkpoint were open. Other hooks, such as offloading, stay.

    To a checkpoint an operator is one call, which it may skip when it recomputes. It must therefore
    not count what is saved inside.
    """
    engine: Any = torch._C._autograd
    set_aside = []
    try:
        while (hooks := engine._top_saved_tensors_default_hooks(False)) and _is_checkpoints(hooks):
            set_aside.append(hooks)
            engine._pop_saved_tensors_default_hooks()
        yield
    finally:
        for hooks in reversed(set_aside):
            engine._push_saved_tensors_default_hooks(*hooks)


def _is_checkpoints(hooks: tuple[Any, Any]) -> bool:
    return getattr(hooks[1], "__module__", None) == checkpoint.__name__


def next_nodes(node: Node) -> list[Node]:
    """The nodes that a node's gradients flow to."""
    return [following for following, _ in node.next_functions if following is not None]


def saved_by(node: Node) -> Iterator[Tensor]:
    """The tensors that a node keeps for backward, without unpacking them."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name)
        for variable in saved if isinstance(saved, tuple) else (saved,):
            if variable is not None and isinstance(variable.data, Tensor):
                yield variable.data


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_custom_backward(node: Node) -> bool:
    """Whether the node is that of an ``autograd.Function``."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def run_backward(
    roots: Sequence[GradientEdge],
    grads: Sequence[Tensor],
    inputs: Sequence[GradientEdge],
    keep_graph: bool,
) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad`` with ``allow_unused=True``, less its checks in Python."""
    return torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(grads), keep_graph, False, tuple(inputs), True, accumulate_grad=False
    )


def saved_tensor_hooks() -> object:
    """The innermost hooks on saved tensors, also while a capture has them switched off."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Intercept the calls of `autograd.Function` classes.
#
# `apply` is written in C, and an alias such as `reverse = Reverse.apply` escapes any patch of it.
# But every `apply` looks up `forward` on the class, so that is what is patched. PyTorch is inside
# `apply` by then: gradients are off, and it wants the result of `forward`.


FunctionClass = type[torch.autograd.Function]
#: Takes the class, its own ``forward``, the ``ctx`` if ``forward`` takes one, args and kwargs.
Listener = Callable[[FunctionClass, Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


def intercept_forward(
    patches: Patches,
    function: FunctionClass,
    listener: Listener,
    on_setup_context: Callable[..., None] | None = None,
) -> None:
    """Have ``listener`` called in place of one class's ``forward``, in every thread.

    If the class has a ``setup_context``, then ``on_setup_context`` is called with it and its
    arguments.
    """
    forward, setup_context = function.forward, function.setup_context
    has_setup = setup_context is not torch.autograd.Function.setup_context

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if has_setup:
            return listener(function, forward, None, args, kwargs)
        # A subclass may inherit this `forward`, and only the `ctx` knows which class was applied.
        return listener(
            getattr(args[0], "_forward_cls", function), forward, args[0], args[1:], kwargs
        )

    patches.set(function, "forward", staticmethod(intercepted))
    if has_setup and on_setup_context is not None:
        intercepted_setup = functools.partial(on_setup_context, setup_context)
        patches.set(function, "setup_context", staticmethod(intercepted_setup))


def call_forward(forward: Callable[..., Any], context: Any, args: Any, kwargs: Any) -> Any:
    """Make the call that a listener was given."""
    return forward(*args, **kwargs) if context is None else forward(context, *args, **kwargs)


def on_each_apply(patches: Patches, callback: Callable[[FunctionClass], None]) -> None:
    """Report the class of every ``apply`` just before it looks up ``forward``.

    That is when it makes the ``ctx``. So a tracer can intercept only the classes that really run,
    even those that the model defines as it goes.
    """

    def on_new_context(context: Any, *_: Any) -> None:
        callback(context._forward_cls)

    patches.set(torch.autograd.function.BackwardCFunction, "__init__", on_new_context)
