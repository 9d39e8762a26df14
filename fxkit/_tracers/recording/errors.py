"""How a run of the model ends early, and the advice that refusals give."""

from __future__ import annotations

import functools
import os
import re
import traceback

from fxkit import _errors
from fxkit._errors import TraceError, user_line

_PACKAGE = os.path.dirname(_errors.__file__) + os.sep

KEEP_WHOLE = "Keep that code as one node: pass its function in wrap= or its module in leaves=."
NEEDS_EXAMPLE = (
    "Trace with an example, as in fxkit.trace(model, args), or keep that code as one node: "
    "pass its function in wrap= or its module in leaves=."
)


class StartAgain(BaseException):
    """A run has learnt something that it should have known from its start.

    Whoever raises it has noted that for the next attempt. It is no ``Exception``, so that the
    model's own ``except Exception`` lets it through.
    """


def refusal(what: str, where: str, fix: str = KEEP_WHOLE) -> TraceError:
    """An error of three parts: what the model does, the line that does it, and the way out."""
    return TraceError("\n".join(part for part in (what, where, fix) if part))


@functools.lru_cache(maxsize=1024)
def brief(where: str) -> str:
    """A line of a traceback as ``file.py:12: source``, which keeps generated code readable."""
    found = re.match(r'\s*File "(.*)", line (\d+), in .*\n?(.*)', where)
    return f"{os.path.basename(found[1])}:{found[2]}: {found[3].strip()}" if found else where


def explain_failure(error: Exception, advice: str) -> TraceError:
    """The refusal for an exception that has come out of the model's call."""
    summary = f"{type(error).__name__} while it was traced: {error}"
    if _is_fxkits_fault(error):
        what = f"fxkit itself failed, and not the model, with a {summary}"
        return refusal(what, user_line(error), f"Please report this. Meanwhile: {KEEP_WHOLE}")
    return refusal(f"The model raised {summary}", user_line(error), advice)


def _is_fxkits_fault(error: Exception) -> bool:
    """Whether a look-up failed in fxkit's own code.

    An operation that fxkit runs for the model fails in a frame of fxkit's too, but with other
    kinds of error, or through a ``raise`` statement that imitates Python's.
    """
    if not isinstance(error, KeyError | AttributeError | NameError):
        return False
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    is_on_purpose = (innermost.line or "").startswith("raise ")
    return innermost.filename.startswith(_PACKAGE) and not is_on_purpose
