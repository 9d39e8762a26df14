"""fxkit's exceptions, and how their messages find the user's line."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import fx

from fxkit._stored import stored


@stored("FxkitError")
class FxkitError(Exception):
    """Base of every error that fxkit raises. The message names the cause and the fix.

    Example:
        >>> try:
        ...     fxkit.wrap(torch.sin, name="no namespace")
        ... except fxkit.FxkitError as error:
        ...     print("namespace::name" in str(error))
        True
    """


@stored("TraceError")
class TraceError(FxkitError, fx.proxy.TraceError):
    """The model does something that a graph cannot replay. It is also ``torch.fx``'s error.

    Example:
        >>> try:
        ...     fxkit.trace(lambda x: x if x.sum() > 0 else -x)
        ... except fxkit.TraceError as error:
        ...     print("wrap" in str(error))
        True
    """


@stored("LoweringError")
class LoweringError(FxkitError):
    """A call cannot become an operator, or an operator's body broke what was planned for it.

    Example:
        >>> first = fxkit.wrap(lambda x, options: x + 1)
        >>> try:
        ...     fxkit.aot_graphs(lambda x: first(x, object()).sum(), (torch.ones(2),))
        ... except fxkit.LoweringError as error:
        ...     print("options" in str(error))
        True
    """


@stored("GuardError")
class GuardError(FxkitError):
    """An input takes a path that the graph does not hold.

    Example:
        >>> traced = fxkit.trace(lambda x: x if x.sum() > 0 else -x, (torch.ones(2),))
        >>> try:
        ...     traced(-torch.ones(2))
        ... except fxkit.GuardError as error:
        ...     print("more_examples" in str(error))
        True
    """


_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    "<eval_with_key>",
    "<frozen",
)


#: PyTorch computes symbolic sizes with these.
_SIZE_ALGEBRA = f"-packages{os.sep}sympy{os.sep}", f"-packages{os.sep}mpmath{os.sep}"
_STDLIB = sysconfig.get_path("stdlib") + os.sep


def is_installed(filename: str) -> bool:
    """Whether the file belongs to an installed package, and so not to the user's own project."""
    return "site-packages" in filename or "dist-packages" in filename


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    """Whether the file belongs to neither fxkit, PyTorch nor Python's standard library."""
    is_standard = filename.startswith(_STDLIB) and not is_installed(filename)
    is_pytorchs = filename.startswith(_LIBRARIES) or any(part in filename for part in _SIZE_ALGEBRA)
    return not is_standard and not is_pytorchs


def user_line(error: BaseException | None = None) -> str:
    """The user's innermost line, as a traceback shows it: that of ``error``, or the current one."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
    for frame, lineno in (*frames, *traceback.walk_stack(sys._getframe())):
        if is_user_file(frame.f_code.co_filename):
            return format_line(frame, lineno)
    return ""


def format_line(frame: FrameType, lineno: int) -> str:
    """One line of source as a traceback shows it, with no newline at the end."""
    summary = traceback.FrameSummary(frame.f_code.co_filename, lineno, frame.f_code.co_name)
    return "".join(traceback.format_list([summary])).rstrip()


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choices, or nothing when none is close."""
    close = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def checked_args(args: object) -> tuple[Any, ...]:
    """An ``args=`` parameter as a tuple. A bare tensor would be unpacked into its rows."""
    if args is not None and not isinstance(args, tuple | list):
        raise FxkitError(
            f"args is a tuple of the model's arguments, not a {type(args).__name__}. "
            "For one argument, write (x,)."
        )
    return tuple(args or ())


def checked_kwargs(kwargs: object) -> dict[str, Any]:
    """A ``kwargs=`` parameter as a dict."""
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise FxkitError(
            f"kwargs is a dict of the model's keyword arguments by name, not {kwargs!r:.60}."
        )
    return dict(kwargs)


def first_line(error: BaseException) -> str:
    """An error's type, and the first line of its message."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def checked_examples(examples: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The ``args`` and ``kwargs`` of each of ``more_examples=``."""
    if not isinstance(examples, list | tuple) or not all(map(_is_pair, examples)):
        raise FxkitError("more_examples= takes a list of (args, kwargs) pairs, as in [((x,), {})].")
    return [(checked_args(args), checked_kwargs(kwargs)) for args, kwargs in examples]


def _is_pair(example: Any) -> bool:
    return (
        isinstance(example, tuple | list)
        and len(example) == 2
        and isinstance(example[0], tuple | list | None)
        and isinstance(example[1], Mapping | None)
    )


def check_model(function: str, model: object) -> None:
    """Raise unless the ``model`` of a public function is a module or a function."""
    if isinstance(model, type) or not callable(model):
        what = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise FxkitError(f"{function} takes a module or a function, not {what}.")


def check_node(function: str, node: object) -> None:
    """Raise unless the argument of a public function is one node."""
    if not isinstance(node, fx.Node):
        raise FxkitError(
            f"{function}() takes one fx.Node, not a {type(node).__name__}. "
            "Loop over `module.graph.nodes`."
        )


@contextlib.contextmanager
def explaining(kind: type[FxkitError], what: str, fix: str = "") -> Iterator[None]:
    """Turn any other error in a block into one that names what failed, the line and the fix."""
    try:
        yield
    except FxkitError:
        raise
    except Exception as error:
        raise kind(f"{what} ({first_line(error)}).\n{user_line(error)}\n{fix}".rstrip()) from error


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """A block for a run that the user has not asked for."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def last_line(node: fx.Node) -> str:
    """The user's innermost line in a node's stack trace, or else its innermost line, or ``""``."""
    frames = list(re.finditer(r'File "(.*)", line \d+.*(\n    \S.*)?', node.stack_trace or ""))
    users = [frame for frame in frames if is_user_file(frame[1])] or frames
    return f"  {users[-1][0]}" if users else ""
