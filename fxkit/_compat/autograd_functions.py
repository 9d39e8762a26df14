"""Intercept the calls of ``autograd.Function`` classes.

``apply`` is written in C, and an alias such as ``reverse = Reverse.apply`` escapes any patch of it.
But every ``apply`` looks up ``forward`` on the class, so that is what is patched. PyTorch is inside
``apply`` by then: gradients are off, and it wants the result of ``forward``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxkit._compat.patching import Patches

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
