"""The ``wrap`` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch
from torch import nn

from fxkit._boxes.box import Box, check_options
from fxkit._boxes.stand_ins import instance_attributes, is_module_target, stand_in
from fxkit._boxes.targets import new_box
from fxkit._compat.dispatch import forget_compiled_code, recurrent_layers_allowed
from fxkit._compat.patching import Patches
from fxkit._errors import FxkitError

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=nn.Module | type[nn.Module])
#: Never closed, since a module that ``wrap`` has marked stays a box.
_for_good = Patches()


class _Decorator(Protocol):
    @overload
    def __call__(self, target: M, /) -> M: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: type[torch.autograd.Function], /) -> Box[..., Any]: ...
    @overload
    def __call__(self, target: Callable[P, R], /) -> Box[P, R]: ...


@overload
def wrap(  # type: ignore[overload-overlap]
    target: M,
    /,
    *,
    name: str | None = ...,
    tags: str | Iterable[str] = ...,
    effects: bool = ...,
    compile: bool = ...,
    recompute: bool = ...,
    strict: bool = ...,
) -> M: ...
@overload
def wrap(target: type[torch.autograd.Function], /, **options: Any) -> Box[..., Any]: ...
@overload
def wrap(target: Callable[P, R], /, **options: Any) -> Box[P, R]: ...
@overload
def wrap(target: None = None, /, **options: Any) -> _Decorator: ...
def wrap(
    target: Any = None,
    /,
    *,
    name: str | None = None,
    tags: str | Iterable[str] = (),
    effects: bool = False,
    compile: bool = False,
    recompute: bool = False,
    strict: bool = True,
    **unknown: Any,
) -> Any:
    """Keep a function or module as one node, in every tracer and compiler.

    In eager mode it stays the plain call. Shapes and the backward operator are derived from it.

    Args:
        target: Any callable gives a :class:`Box`, and an ``autograd.Function`` class a box of its
            ``apply``. A module class or instance is marked and returned; see :func:`box_of`.
        name: The operator's ``"namespace::name"``. By default it follows from the target's.
        tags: Tags for its nodes, beside ``"opaque"``.
        effects: The body has outside state, so it runs once for each call, in order, and never at
            capture. If it has a result, it needs ``register_fake``.
        compile: Inductor compiles the inside of the forward and of the backward operator.
        recompute: Save only the arguments, and run the body again in backward.
        strict: A graph has one form for all of a body's paths. With ``False`` it may give zeros for
            a gradient that a call lacks, and a copy for an argument that a call returns.

    Example:
        >>> @fxkit.wrap
        ... def swish(x):
        ...     return x * x.sigmoid()
        >>> [node.name for node in fx.symbolic_trace(lambda x: swish(x) + 1).graph.nodes]
        ['x', 'swish', 'add', 'output']
    """
    tags = tuple(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else tags
    options = {"name": name, "tags": tags, "effects": effects, "compile": compile}
    check_options(options := {**options, "recompute": recompute, "strict": strict, **unknown})
    if target is None:
        return functools.partial(wrap, **options)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap(target.__func__, **options))
    if not callable(target):
        advice = f"wrap(name={target!r}), or Registry({target!r}) for a dotted name"
        raise FxkitError(
            f"wrap takes a function or a module, not {target!r}."
            + (f" Did you mean {advice}?" if isinstance(target, str) else "")
        )
    box = new_box(target, options)
    if not is_module_target(target):
        return box
    box.is_mark = True
    if isinstance(target, type):
        target.forward = stand_in(box.body, box)  # type: ignore[attr-defined]
    else:
        vars(target).update(instance_attributes(target, box))
    if is_recurrent(target):
        _for_good.enter_context(recurrent_layers_allowed())
    forget_compiled_code()  # Dynamo does not notice a new ``forward``.
    return target


def is_recurrent(target: Any) -> bool:
    """Dynamo refuses these layers on sight, before it could learn that they are boxes."""
    return issubclass(target if isinstance(target, type) else type(target), nn.RNNBase)
