"""The thread's modes while a piece ran, and the nodes that put a piece back into them.

The tracers note each ``with torch.no_grad()`` as it is entered. Dynamo switches modes without
entering those blocks, so a stitch reads the thread's modes at each call instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._compat.dispatch import autocast_device_types
from fxkit._compat.stitching.graphs import SET_GRAD_ENABLED
from fxkit._graph import runtime


class Modes(NamedTuple):
    """The state of ``no_grad``, ``inference_mode`` and ``autocast`` at one moment."""

    grad: bool
    inference: bool
    #: The dtype for each type of device on which autocast is on.
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> Modes:
        devices = filter(torch.is_autocast_enabled, autocast_device_types())
        autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def add_mode_switches(graph: fx.Graph, modes: Modes, entry_modes: Modes) -> None:
    """Make a piece enter those of its ``modes`` that differ from the model's ``entry_modes``.

    It leaves them again at its end, so every piece can be called by itself.
    """
    to_enter: list[tuple[Any, ...]] = []
    if modes.inference != entry_modes.inference:
        to_enter.append(("inference", modes.inference))
    for device in sorted(modes.autocast | entry_modes.autocast):
        dtype = modes.autocast.get(device)
        if dtype != entry_modes.autocast.get(device):
            to_enter.append(("autocast", device, dtype, dtype is not None, None))

    grad_switches = graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        # Dynamo ends a `no_grad` block by switching gradients on. The piece is to switch back to
        # its caller's mode instead, since it may be called under `no_grad` itself.
        grad_on: fx.Node | bool = True
        if grad_switches and entry_modes.grad:
            grad_on = graph.call_function(torch.is_grad_enabled)
            for switch in grad_switches:
                switch.args = (grad_on if switch.args[0] else False,)
        if grad_switches or modes.grad != entry_modes.grad:
            to_enter.append(("grad", grad_on if modes.grad else False))
        entered = [graph.call_function(runtime.enter_mode, mode) for mode in to_enter]
    with graph.inserting_before(graph.output_node()):
        for mode in reversed(entered):
            graph.call_function(runtime.leave_mode, (mode,))
