"""Run a model under Dynamo for one call, to see where it breaks. This module imports Dynamo.

Dynamo's caches are left as they were, and so are the functions that the user has compiled.
"""

from __future__ import annotations

import inspect
import re
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import TensorVariable

from fxkit._compat.patching import Patches
from fxkit._errors import is_user_file

#: Where the useful part of one of Dynamo's explanations ends.
_END_OF_SUMMARY = r" with argument types| with config\.| \(reason:|\. "


class Break(NamedTuple):
    """The graph break that ended one of Dynamo's graphs. All is ``None`` if none did."""

    #: Its first line is a summary.
    reason: str | None = None
    filename: str | None = None
    lineno: int | None = None


def break_of(module: fx.GraphModule) -> Break:
    """Why and where Dynamo ended a graph that it has handed to a backend."""
    ending: Any = module.compile_subgraph_reason
    if not ending.graph_break:
        return Break()
    reason, stack = ending.reason, ending.user_stack
    if reason.startswith("generic_jump"):
        reason = "Data-dependent branching on a tensor or a computed number"
    elif explanation := re.search(r"Explanation: (.*)", reason):
        # Dynamo's title alone often leaves out what it was that it could not trace.
        summary = re.sub(r"<function (\S+) at 0x\w+>", r"\1", explanation[1])
        reason = f"{re.split(_END_OF_SUMMARY, summary)[0].strip()}\n{reason}"
    frames = [frame for frame in stack if is_user_file(frame.filename)] or stack
    return Break(reason, frames[-1].filename, frames[-1].lineno)


def holds_a_checkpoint(module: fx.GraphModule) -> bool:
    """Whether one of Dynamo's graphs has a whole ``torch.utils.checkpoint`` in it."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return "tag_activation_checkpoint" in names


def uncompiled(model: Any) -> Any:
    """The module inside a result of ``torch.compile``, or else the model itself."""
    return model._orig_mod if isinstance(model, eval_frame.OptimizedModule) else model


def run_under_dynamo(
    model: Callable[..., Any], args: Any, kwargs: Any, backend: Callable[..., Any]
) -> None:
    """Call the model with this backend, also for the parts that the user has compiled.

    Dynamo has no way to choose a backend for one thread, or to forget what one call has compiled.
    """
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options = {"isolate_recompiles": True} if can_isolate else {}
    context: Any = torch._dynamo.optimize(backend, dynamic=False, **options)
    thread, usual_callback = threading.get_ident(), eval_frame._callback_from_stance

    def compile_frame(frame: Any, *state: Any) -> Any:
        is_new = not c_eval_frame._debug_get_cache_entry_list(frame.f_code)
        compiled = context.callback(frame, *state)
        if compiled.guarded_code is not None and is_new:
            patches.callback(_forget, frame.f_code, compiled.guarded_code.code)
        return compiled

    def choose_callback(wanted: Any) -> Any:
        if threading.get_ident() != thread or wanted in (None, False):
            return usual_callback(wanted)
        if can_isolate:
            c_eval_frame.set_eval_frame_isolate_recompiles_id(context._isolate_recompiles_id)
        return compile_frame

    vars(compile_frame)["_torchdynamo_orig_backend"] = context.callback
    eval_frame.skip_code(choose_callback.__code__)
    no_limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with torch._dynamo.config.patch(no_limits), Patches() as patches:
        patches.set(eval_frame, "_callback_from_stance", choose_callback)
        # This advice on avoiding a break is out of place when the breaks are what was asked for.
        patches.set(TensorVariable, "_warn_capture_scalar_outputs", staticmethod(lambda: None))
        context(model)(*args, **kwargs)


def _forget(code: types.CodeType, generated: types.CodeType) -> None:
    """Drop what Dynamo keeps for some code, and what it has put among the user's globals for it.

    Those globals lead back to the generated code, so they would keep the model's weights alive.
    """
    c_eval_frame.reset_code(code)
    hooks = CleanupManager.instance.get(generated) or []
    while hooks:
        hooks.pop()()
