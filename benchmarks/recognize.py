"""The time of ``fxkit.recognize`` on a Llama, divided by that of ``torch.export.export``.

python recognize.py            # at 2 layers and at 20
python recognize.py 2 80       # at other depths

Finding the norms must take at most half as long as exporting. The other row has no goal.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import fxkit

GOAL = 0.5
ROUNDS = 3


@fxkit.wrap(name="benchmark::rms_norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@fxkit.wrap(name="benchmark::rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@fxkit.wrap(name="benchmark::swiglu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@fxkit.wrap(name="benchmark::attention")
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def measure(depth: int) -> bool:
    """Print two rows, and return whether the goal is met."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=depth, **sizes)).eval()
    call = (torch.randint(256, (2, 16)),), {"use_cache": False}
    traced = fxkit.trace(model, *call)
    searches = {
        "norms": ([rms_norm], 2 * depth + 1),
        "norms, rope, SwiGLU, attention": ([rms_norm, rope, swiglu, attention], 6 * depth + 1),
    }
    torch.export.export(model, *call)  # The first call imports much.
    ratios = {}
    for name, (boxes, expected) in searches.items():
        found = sum(bool(fxkit.box_of(node)) for node in fxkit.recognize(traced, boxes).graph.nodes)
        assert found == expected, f"found {found} calls, not {expected}"
        pairs = [
            (
                seconds(lambda boxes=boxes: fxkit.recognize(traced, boxes)),
                seconds(lambda: torch.export.export(model, *call)),
            )
            for _ in range(ROUNDS)
        ]
        ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
        ratios[name] = ours / theirs
        row = f"{depth:3} layers  {name:31} {found:4} calls  {ours:6.2f} s  export {theirs:6.2f} s"
        print(f"{row}  ratio {ratios[name]:.2f}", flush=True)
    return ratios["norms"] <= GOAL


def main() -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The times are those of the processor, summed over threads.
    met = [measure(int(depth)) for depth in sys.argv[1:] or (2, 20)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
