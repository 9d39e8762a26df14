"""Replace a function by one that asks this thread's listener, if it is recording."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import torch

from fxkit._compat.patching import Patches
from fxkit._tracers.recording.interception.listener import Listener, recording

#: Takes the listener, the original function, and the arguments of the call.
Handler = Callable[..., Any]


def intercept(patches: Patches, owner: Any, name: str, handler: Handler) -> None:
    """Have traced code call ``handler`` in place of ``owner.name``."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = None if torch.compiler.is_dynamo_compiling() else recording()
        if listener is None:
            return original(*args, **kwargs)
        return handler(listener, original, *args, **kwargs)

    patches.set(owner, name, call)


def is_wrapper(value: object) -> bool:
    """Whether ``intercept`` made it."""
    return type(value) is FunctionType and value.__code__.co_filename == __file__


def refusing(what: str) -> Handler:
    """A handler for something that no graph can do again."""

    def refuse(listener: Listener, /, *_: Any, **__: Any) -> NoReturn:
        raise listener.recorder.refuse(f"A graph cannot replay {what}.")

    return refuse
