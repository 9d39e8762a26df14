"""The run of a model that this thread is in, and the user's place in it."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
import threading
from types import CodeType, FrameType
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxkit._compat import bytecode
from fxkit._errors import TraceError, format_line, is_user_file
from fxkit._objects.thread import this_thread

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

KEEP_WHOLE = "Keep that code as one node: pass its function in wrap= or its module in leaves=."
NEEDS_EXAMPLE = (
    "Trace with an example, as in fxkit.trace(model, args), or keep that code as one node: "
    "pass its function in wrap= or its module in leaves=."
)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_LAYERS = tuple(os.path.join(torch.nn.__path__[0], part, "") for part in ("modules", "utils"))
_PLUMBING = torch.nn.modules.module.__file__


class StartAgain(BaseException):
    """The run has learnt something that it should have known from its start."""


class _Active(threading.local):
    #: It stays set inside a leaf or a box, where nothing is recorded.
    run: Run | None = None
    #: The training flags that this thread sees, in place of those that other threads see.
    flags: dict[nn.Module, bool | None] = {}


active = _Active()


def recording() -> Run | None:
    """The run that wants to hear what this thread does right now."""
    run = active.run
    return run if run is not None and this_thread.tracer is run.tracer else None


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.lru_cache(maxsize=4096)
def is_model_file(filename: str) -> bool:
    """Whether it belongs to neither fxkit, PyTorch nor Python itself."""
    return is_user_file(filename) and (is_installed(filename) or not filename.startswith(_STDLIB))


@functools.lru_cache(maxsize=4096)
def holds_model_code(filename: str) -> bool:
    """Whether the file is the user's, or that of a stock layer which may be traced through."""
    return is_model_file(filename) or (filename.startswith(_LAYERS) and filename != _PLUMBING)


def is_model_code(frame: FrameType) -> bool:
    return holds_model_code(frame.f_code.co_filename)


def line_of(frame: FrameType) -> str:
    """Where a frame stands, as a traceback shows it."""
    known, offset = _lines_of(frame.f_code), frame.f_lasti
    if offset not in known:
        known[offset] = format_line(frame, frame.f_lineno)
    return known[offset]


@bytecode.per_code
def _lines_of(code: CodeType) -> dict[int, str]:
    return {}


@functools.lru_cache(maxsize=1024)
def brief(where: str) -> str:
    """A line of a traceback as ``file.py:12: source``, which keeps generated code readable."""
    found = re.match(r'\s*File "(.*)", line (\d+), in .*\n?(.*)', where)
    return f"{os.path.basename(found[1])}:{found[2]}: {found[3].strip()}" if found else where


def refusal(what: str, where: str, fix: str = KEEP_WHOLE) -> TraceError:
    return TraceError("\n".join(part for part in (what, where, fix) if part))
