"""The thread's modes while a piece ran, and the nodes that put a piece back into them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._compat.dispatch import autocast_device_types
from fxkit._compat.stitching import SET_GRAD_ENABLED
from fxkit._graph import runtime


class Modes(NamedTuple):
    grad: bool
    inference: bool
    #: The dtype for each type of device on which autocast is on.
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> Modes:
        devices = filter(torch.is_autocast_enabled, autocast_device_types())
        autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def run_in(graph: fx.Graph, modes: Modes, usual: Modes) -> None:
    """Make a piece switch from the ``usual`` modes to its own, and back to its caller's."""
    switches = graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    changes: list[tuple[Any, ...]] = []
    if modes.inference != usual.inference:
        changes.append(("inference", modes.inference))
    for device in sorted(modes.autocast | usual.autocast):
        if (dtype := modes.autocast.get(device)) != usual.autocast.get(device):
            changes.append(("autocast", device, dtype, dtype is not None, None))

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        enabled: Any = True
        if switches and usual.grad:
            # Dynamo ends a no_grad block by switching gradients on, whatever the caller wants.
            enabled = graph.call_function(torch.is_grad_enabled)
            for switch in switches:
                switch.args = (switch.args[0] and enabled,)
        if switches or modes.grad != usual.grad:
            changes.append(("grad", modes.grad and enabled))
        entered = [graph.call_function(runtime.enter_mode, change) for change in changes]
    with graph.inserting_before(graph.output_node()):
        for token in reversed(entered):
            graph.call_function(runtime.leave_mode, (token,))
