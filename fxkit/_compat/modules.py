"""How ``nn.Module`` keeps its members and its hooks."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
MEMBERS = (PARAMETERS, BUFFERS, CHILDREN)
#: The attribute that, if a module has it, is called in place of its hooks and its ``forward``.
OWN_CALL = "_compiled_call_impl"
_BLANK = vars(nn.Module())
#: The dicts that registering a hook on a call writes to.
CALL_HOOKS = tuple(
    name for name, value in _BLANK.items() if isinstance(value, dict) and "ward_" in name
)
#: The rest of a blank module's bookkeeping, which a call only reads.
NO_HOOKS: dict[str, Any] = {
    name: types.MappingProxyType({}) if isinstance(value, dict) else value
    for name, value in _BLANK.items()
    if name not in (*MEMBERS, *CALL_HOOKS, "training")
}
_NOT_SETTINGS = frozenset({*MEMBERS, *NO_HOOKS, *CALL_HOOKS, OWN_CALL})


def settings(state: dict[str, Any], *, hooks: bool, without: Collection[str]) -> dict[str, Any]:
    """The attributes of a module that can affect a call, but for its members."""
    found = {key: value for key, value in state.items() if key not in _NOT_SETTINGS}
    if hooks:
        found |= {name: state[name] for name in CALL_HOOKS if state[name]}
        if state["_is_full_backward_hook"] is not None:
            found["_is_full_backward_hook"] = state["_is_full_backward_hook"]
    else:
        found.pop("forward", None)
    for name in without:
        found.pop(name, None)
    return found


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that a blank module does not have."""
    return {name: value for name, value in vars(module).items() if name not in _BLANK}


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The attributes that are tensors, but neither parameters nor buffers."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BLANK and isinstance(value, Tensor)
    }


def derived_attributes(state: dict[str, Any], *, hooks: bool) -> tuple[str, ...]:
    """The attributes that PyTorch computes from a module's members before each call.

    They are the weight lists of recurrent layers, and what ``weight_norm``, ``spectral_norm`` and
    pruning set in their hooks.
    """
    lists = ("_flat_weights", "_flat_weight_refs") if "_flat_weights_names" in state else ()
    from_hooks = (
        getattr(hook, "_tensor_name", None) or hook.name
        for hook in state["_forward_pre_hooks"].values()
        if hooks and type(hook).__module__.startswith("torch.nn.utils")
    )
    return (*lists, *from_hooks)


def list_recurrent_weights(state: dict[str, Any]) -> None:
    """Fill in a recurrent layer's lists. It fetches the weights that are no parameters itself."""
    if "_flat_weights_names" in state:
        weights = [state[PARAMETERS].get(name) for name in state["_flat_weights_names"]]
        state["_flat_weights"] = weights
        state["_flat_weight_refs"] = [weakref.ref(nn if w is None else w) for w in weights]


def set_parametrized_aside(state: dict[str, Any]) -> Callable[[], None] | None:
    """``parametrize.cached()`` takes a replica for its original. The result restores the cache."""
    if not (parametrize._cache_enabled and "parametrizations" in state[CHILDREN]):
        return None
    before, parametrize._cache = parametrize._cache, {}
    return functools.partial(setattr, parametrize, "_cache", before)


def is_uninitialized(state: dict[str, Any]) -> bool:
    """Whether a lazy module still waits for its first call."""
    return "_initialize_hook" in state


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module comes to at present."""
    return getattr(module, OWN_CALL) or module._call_impl


def is_plain_call(module: nn.Module) -> bool:
    """Whether calling the module is the same as calling its ``forward``."""
    bases = (base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
    overrides = any("__call__" in vars(base) for base in bases)
    return not overrides and not any(vars(module)[name] for name in CALL_HOOKS)


def with_state(
    model: nn.Module, tensors: dict[str, Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """A block in which a module has other parameters and buffers, as in ``functional_call``."""
    return torch.nn.utils.stateless._reparametrize_module(model, tensors, tie_weights=True)
