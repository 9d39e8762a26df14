"""A Llama's training step and decoding step on a GPU, with boxes and without.

    python llama.py           # every way
    python llama.py decode    # those whose name contains "decode"

Each way compiles in a process of its own, side by side. Then they are timed one at a time.
"""

from __future__ import annotations

import collections
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm

import fxkit

GRAPHS = "reduce-overhead"
Step = Callable[[], Tensor]


def llama(layers: int) -> nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8,
        num_hidden_layers=layers, vocab_size=32000,
    )  # fmt: skip
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16()


def norm_by_hand() -> None:
    """What a kernel author writes today: two operators, two fakes, a formula and a patch."""
    import triton_kernels as kernels

    forward = torch.library.custom_op("hand::norm", kernels.rms_norm_forward, mutates_args=())
    backward = torch.library.custom_op(
        "hand::norm_grad", kernels.rms_norm_backward, mutates_args=()
    )
    forward.register_fake(lambda x, weight, eps: torch.empty_like(x))
    backward.register_fake(lambda grad, x, w, eps: (torch.empty_like(x), torch.empty_like(w)))

    def save(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]

    forward.register_autograd(
        lambda ctx, grad: (*backward(grad, *ctx.saved_tensors, ctx.eps), None), setup_context=save
    )
    LlamaRMSNorm.forward = lambda self, x: forward(x, self.weight, self.variance_epsilon)


def norm_recognized(mode: str | None) -> dict[str, Any]:
    """The same kernels through fxkit, with no class named."""
    import triton_kernels as kernels

    @fxkit.wrap(name="chip::rms_norm")
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)

    rms_norm.register_kernel("cuda")(kernels.rms_norm_forward)
    rms_norm.register_backward(kernels.rms_norm_backward)
    warnings.filterwarnings("error", ".*rms_norm.*")  # A box that matches nowhere.
    return {"backend": fxkit.backend(lambda graph: fxkit.recognize(graph, rms_norm)), "mode": mode}


def options_for(way: str, mode: str | None) -> dict[str, Any]:
    """Switch the way's boxes on, and give the arguments of ``torch.compile``."""
    if way == "kernel by hand":
        norm_by_hand()
    if way == "kernel recognized":
        return norm_recognized(mode)
    if way in ("boxes kept", "boxes opened"):
        fxkit.Registry(LlamaAttention, LlamaRMSNorm).enable()
    return {"mode": mode, **({"backend": fxkit.backend()} if way == "boxes opened" else {})}


def train(model: nn.Module, run: Callable[..., Any]) -> Step:
    tokens = torch.randint(32000, (4, 1024), generator=torch.Generator().manual_seed(0)).cuda()

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        run(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.model.layers[0].input_layernorm.weight.grad

    return step


def decode(model: nn.Module, run: Callable[..., Any]) -> Step:
    cache, token = StaticCache(model.eval().config, max_cache_len=1024), torch.tensor([[7]]).cuda()
    with torch.no_grad():
        model(torch.arange(16).cuda()[None], past_key_values=cache)

    @torch.no_grad()
    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return run(token, past_key_values=cache).logits

    return step


JOBS = {"train": (train, 4), "decode": (decode, 8)}
WAYS = "no boxes", "boxes kept", "boxes opened", "kernel by hand", "kernel recognized"


def measure(job: str, way: str, mode: str | None, ready: Any, turn: Any, rows: Any) -> None:
    build, layers = JOBS[job]
    try:
        model, start = llama(layers), time.perf_counter()
        eager = build(model, model)
        expected = [eager().float().clone() for _ in range(4)]
        step = eager
        if way != "eager":
            options = options_for(way, mode)
            step = build(model, torch.compile(model, fullgraph=True, **options))
        got = [step().float().clone() for _ in range(4)] if way != "eager" else expected
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(got, expected, strict=True))
        row = {"first steps s": round(time.perf_counter() - start), "error": round(error, 4)}
    except Exception:
        step, row = None, {"failed": traceback.format_exc()[-900:]}
    ready.wait()
    with turn:
        if step:
            row |= timed(step)
        rows[job, way, mode] = row


def timed(step: Step) -> dict[str, Any]:
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 100)
    with torch.profiler.profile() as profile:
        step()
    calls = collections.Counter(event.name for event in profile.events())
    return {
        "ms": round(statistics.median(times), 3),
        "CUDA graphs": calls["cudaGraphLaunch"],
        "reserved GB": round(torch.cuda.memory_reserved() / 2**30, 2),
    }


def main() -> None:
    context = multiprocessing.get_context("spawn")
    every = [(job, "eager", None) for job in JOBS]
    every += [(job, way, mode) for job in JOBS for way in WAYS for mode in (None, GRAPHS)]
    chosen = sorted(
        (key for key in every if "".join(sys.argv[1:]) in " ".join(map(str, key))), key=str
    )
    ready, turn, rows = context.Barrier(len(chosen)), context.Lock(), context.Manager().dict()
    workers = [context.Process(target=measure, args=(*key, ready, turn, rows)) for key in chosen]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for key in chosen:
        print(f"{key[0]:7}{key[1]:18}{'CUDA graphs' if key[2] else '':12}{rows.get(key)}")


if __name__ == "__main__":
    main()
