"""Mend PyTorch's decomposition of RNN, GRU and LSTM while a training step is captured."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from fxkit._compat.patching import Patches, SharedPatches


def _keep_dropout(patches: Patches) -> None:
    """The decomposition leaves out the dropout between layers, so give it one at a time."""
    original: Any = getattr(decompositions, "_rnn_helper", None)

    def stack(x: Tensor, hidden: Any, weights: Any, has_biases: bool, *options: Any) -> Any:
        layers, dropout, train, bidirectional, batch_first, step = options
        if not (train and dropout):
            return original(x, hidden, weights, has_biases, *options)
        x, width, finals = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, []
        for start in range(0, layers * width, width):
            own = slice(start, start + width)
            x = torch.dropout(x, dropout, train=True) if start else x
            x, final = original(
                x, hidden[own], weights[own], has_biases, 1, 0.0, train, bidirectional, False, step
            )
            finals += final
        return x.transpose(0, 1) if batch_first else x, finals

    if original is not None:
        patches.set(decompositions, "_rnn_helper", stack)


def _avoid_onednn(patches: Patches) -> None:
    """In a graph, its LSTM kernel makes no workspace, without which its backward fails."""
    original: Any = getattr(decompositions, "select_one_layer_lstm_function", None)

    def select(*args: Any) -> Any:
        return decompositions.one_layer_lstm if torch.is_grad_enabled() else original(*args)

    if original is not None:
        patches.set(decompositions, "select_one_layer_lstm_function", select)


def _mend(patches: Patches) -> None:
    _keep_dropout(patches)
    _avoid_onednn(patches)


training_recurrent_layers = SharedPatches(_mend).held
