"""SmolLM2 in ONNX Runtime: ``fxkit.to_onnx`` beside ``torch.onnx.export`` with a wrapper by hand.

It prints the time of each export, and of a token at a cache of 64. It downloads SmolLM2 (270 MB).
"""

from __future__ import annotations

import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from speed import ratios, seconds
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache

import fxkit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Wrapper(nn.Module):
    """What one writes without fxkit, for this one kind of cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, flat: list[Tensor]) -> tuple[Tensor, ...]:
        cache = DynamicCache(zip(flat[::2], flat[1::2], strict=True))
        return self.model(input_ids, past_key_values=cache).logits, *tensors_of(cache)


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def by_hand(model: nn.Module, tokens: Tensor, cache: Any, path: Path) -> None:
    flat, dynamic = tensors_of(cache), torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, [{0: dynamic, 2: dynamic}] * len(flat)
    torch.onnx.export(
        Wrapper(model).eval(), (tokens, flat), path, dynamic_shapes=shapes, verbose=False
    )


def with_fxkit(model: nn.Module, tokens: Tensor, cache: Any, path: Path) -> None:
    step = {"input_ids": tokens, "past_key_values": cache}
    fxkit.to_onnx(model, (), path, kwargs=step, dynamic=True)


def one_token(path: Path, inputs: list[Tensor]) -> Callable[[], Any]:
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokens = torch.randint(1000, (2, 65))
    example = model, tokens[:, :3], model(tokens[:, :4]).past_key_values
    inputs = [tokens[:1, 64:], *tensors_of(model(tokens[:1, :64]).past_key_values)]
    torch.onnx.export(nn.Linear(2, 2).eval(), (torch.ones(2),), verbose=False)  # It imports much.
    with tempfile.TemporaryDirectory() as folder:
        paths = {way: Path(folder) / f"{way.__name__}.onnx" for way in (with_fxkit, by_hand)}
        ours, theirs = (seconds(lambda w=way: w(*example, paths[w]), 1) for way in paths)
        print(f"export {ours:7.1f} s   by hand {theirs:7.1f} s   ratio {ours / theirs:.2f}")
        pair = [one_token(path, inputs) for path in paths.values()]
    np.testing.assert_allclose(pair[0](), pair[1](), rtol=1e-3, atol=1e-3)
    found, each = ratios(*pair)
    print(f"token by hand {each * 1e3:.1f} ms   ratio {statistics.median(found):.2f}")


if __name__ == "__main__":
    main()
