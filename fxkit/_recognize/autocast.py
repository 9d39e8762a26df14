"""Find out which nodes of a graph run under autocast, where a body may give other dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxkit._boxes.ops.infer.metadata import Autocast, current_autocast
from fxkit._compat.aot import make_fx
from fxkit._graph.runtime import enter_mode, leave_mode
from fxkit._lowering.calls import fetch_target
from fxkit._recognize.examples import TRIAL_DEVICE


def autocast_of_nodes(module: fx.GraphModule) -> dict[fx.Node, Autocast]:
    """For each node, those of subgraphs too. The graph begins in this thread's autocast."""
    found: dict[fx.Node, Autocast] = {}

    def walk(graph: fx.Graph, autocast: Autocast) -> None:
        before: dict[Any, Autocast] = {}
        for node in graph.nodes:
            found[node] = autocast
            if node.target is enter_mode and node.args[0] == "autocast":
                before[node], autocast = autocast, _entered(autocast, node.args[1:])
            elif node.target is make_fx.enter_autocast:
                before[node], autocast = autocast, _entered(autocast, node.args)
            elif node.target in (leave_mode, make_fx.exit_autocast):
                autocast = before.get(node.args[0], autocast)
            is_block = make_fx.is_autocast_block(node)
            for subgraph in _subgraphs_of(node):
                walk(subgraph.graph, _entered(autocast, node.args) if is_block else autocast)

    walk(module.graph, current_autocast())
    return found


def _entered(outer: Autocast, settings: Sequence[Any]) -> Autocast:
    """The state inside ``torch.autocast(*settings)``. A setting that a node gives counts as on."""
    defaults: list[Any] = [None, None, True]
    device, dtype, enabled = [*settings, *defaults[len(settings) :]][:3]
    if not isinstance(device, str):
        return outer
    dtypes = dict(outer)
    if not enabled:
        dtypes.pop(device, None)
    elif isinstance(dtype, torch.dtype):
        dtypes[device] = dtype
    else:
        dtypes.setdefault(device, torch.get_autocast_dtype(device))
    return tuple(dtypes.items())


def _subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    named = [given for given in node.all_input_nodes if given.op == "get_attr"]
    targets = map(fetch_target, [node] if node.op == "call_module" else named)
    return [target for target in targets if isinstance(target, fx.GraphModule)]


def on_trial_device(autocast: Autocast) -> Autocast:
    """The nearest thing to this autocast that a trial can have."""
    return tuple((TRIAL_DEVICE.type, dtype) for _, dtype in autocast[:1])
