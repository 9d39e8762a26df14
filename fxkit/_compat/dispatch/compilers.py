"""Tell FX, Dynamo and AOTAutograd what they must not drop, merge, repeat or take from a cache."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils.checkpoint import CheckpointPolicy

from fxkit._compat.dispatch.captures import in_torch_compile
from fxkit._compat.patching import Patches, SharedPatches

_C: Any = torch._C
_MODE_KEYS = _C._TorchDispatchModeKey


def keep_through_dead_code_elimination(target: Any) -> None:
    """``fx.node.has_side_effect`` does this too, but keeps its argument alive for good."""
    target._nondeterministic_seeded = True


def forbid_recomputing_last_call(*, in_checkpoints: bool) -> None:
    """Keep the partitioner from running the operator just traced again."""
    mode = _C._get_dispatch_mode(_MODE_KEYS.PROXY)
    nodes = reversed(mode.tracer.graph.nodes) if mode and in_torch_compile() else ()
    for node in nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            for kept in (node, *node.users):
                if in_checkpoints or "recompute" not in kept.meta:
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            return


def forget_compiled_code() -> None:
    """Make ``torch.compile`` look at everything again. It misses some changes by itself.

    Not while it compiles, as in a backend's pass: that would free the cache that it is filling.
    """
    if "torch._dynamo" in sys.modules and torch._guards.CompileContext.try_get() is None:
        torch._dynamo.reset_code_caches()


def _allow_recurrent_layers(patches: Patches) -> None:
    """Have Dynamo accept RNN, GRU and LSTM in every thread.

    Setting the option would reach this thread alone, so its default changes too.
    """
    import torch._dynamo.config

    config: Any = torch._dynamo.config
    entry = config._config["allow_rnn"]
    patches.set(entry, "default", True)
    if not config.allow_rnn:  # This thread has set it to `False` at some time.
        patches.set(config, "allow_rnn", True)


recurrent_layers_allowed = SharedPatches(_allow_recurrent_layers).held


def salt_compile_caches(key: str, salt: str) -> None:
    """Add to the key of the on-disk caches, which know an operator by its name alone."""
    if config := sys.modules.get("torch._inductor.config"):
        marked = config.unsafe_marked_cacheable_functions
        if marked.get(key) != salt:
            config.unsafe_marked_cacheable_functions = {**marked, key: salt}  # type: ignore[attr-defined]


def order_effects(library: torch.library.Library, op: OpOverload) -> None:
    """Have AOTAutograd chain this operator to the other effects with a token."""
    library._register_effectful_op(op.name(), torch._library.effects.EffectType.ORDERED)


def keep_twins_apart(op: OpOverload) -> None:
    """Torch 2.13 merges equal calls, whatever their tags, unless their operator is listed."""
    from torch._functorch import compile_utils

    listed = getattr(compile_utils, "rand_ops", [])
    if op.overloadpacket not in listed:
        listed.append(op.overloadpacket)
