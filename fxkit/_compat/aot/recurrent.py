"""Mend PyTorch's decomposition of RNN, GRU and LSTM while this thread captures a training step.

AOTAutograd traces these layers through Python decompositions, which have two faults: they leave out
the dropout between layers, and for an LSTM on a CPU they pick a kernel whose backward fails in a
graph. Neither has a hook, so they are patched. Each patch can go when its fault is gone upstream.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from fxkit._compat.patching import Patches, ThreadPatches


def _keep_dropout(patches: Patches) -> None:
    """Give the decomposition one layer at a time, and apply the dropout in between."""
    run_layers: Any = decompositions._rnn_helper

    def run_with_dropout(x: Tensor, hidden: Any, weights: Any, has_biases: bool, *rest: Any) -> Any:
        layers, dropout, train, bidirectional, batch_first, step = rest
        if not (train and dropout):
            return run_layers(x, hidden, weights, has_biases, *rest)
        directions = 2 if bidirectional else 1
        one_layer = 1, 0.0, train, bidirectional, False, step
        x = x.transpose(0, 1) if batch_first else x
        final_states = []
        for layer in range(layers):
            if layer > 0:
                x = torch.dropout(x, dropout, train=True)
            own = slice(layer * directions, (layer + 1) * directions)
            x, states = run_layers(x, hidden[own], weights[own], has_biases, *one_layer)
            final_states += states
        return x.transpose(0, 1) if batch_first else x, final_states

    _mended.replace(patches, decompositions, "_rnn_helper", run_with_dropout)


def _avoid_onednn(patches: Patches) -> None:
    """Take the plain LSTM for training. In a graph, oneDNN's gives its backward no workspace."""
    select: Any = decompositions.select_one_layer_lstm_function

    def select_for_training(*args: Any) -> Any:
        return decompositions.one_layer_lstm if torch.is_grad_enabled() else select(*args)

    _mended.replace(patches, decompositions, "select_one_layer_lstm_function", select_for_training)


def _mend(patches: Patches) -> None:
    _keep_dropout(patches)
    _avoid_onednn(patches)


_mended = ThreadPatches(_mend)
training_recurrent_layers = _mended.held


def _skip_launches(patches: Patches) -> None:
    if jit := sys.modules.get("triton.runtime.jit"):
        _without_launches.replace(
            patches, jit.KernelInterface, "__getitem__", lambda *grid: _nothing
        )


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_without_launches = ThreadPatches(_skip_launches)
#: A block in which this thread's ``kernel[grid](...)`` does nothing, so that it takes fake tensors.
triton_launches_skipped = _without_launches.held
