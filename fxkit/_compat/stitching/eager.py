"""Questions about a call that runs eagerly, between two of Dynamo's graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.nn.modules import _functions
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from fxkit._compat.patching import Patches

#: The ``autograd.Function`` through which a module's backward hooks get into the backward.
BackwardHookFunction = _functions.BackwardHookFunction


def saved_tensor_hook() -> Any:
    """The hook that packs what autograd saves, as inside a checkpoint that is not reentrant."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def inside_function_forward() -> bool:
    """Whether the forward of an ``autograd.Function`` is running.

    It is the one place besides inference mode where PyTorch switches forward-mode gradients off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def shapes_follow_from_shapes(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the shapes of a call's results are known without the values of its arguments.

    They are if the call works on fake tensors. Whatever it raises there means that they may not be.
    """
    with _disable_current_modes(), torch.no_grad(), Patches() as patches:
        patches.set(fake_tensor.log, "disabled", True)
        try:
            with fake_tensor.FakeTensorMode() as mode:
                args, kwargs = pytree.tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
                function(*args, **kwargs)
        except Exception:
            return False
    return True
