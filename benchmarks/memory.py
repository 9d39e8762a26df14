"""The memory of a training step with boxes, as a share of eager's, and whether it stays flat.

It counts the bytes that PyTorch's allocator hands out, as its profiler reports them.
"""

from __future__ import annotations

import gc
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from speed import Block, blocks, store_row, writer
from torch import Tensor, nn

import fxkit

Step = Callable[[], object]


def allocations(step: Step) -> list[int]:
    """The bytes in use, beyond those at the start, after each allocation or release."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return [0, *itertools.accumulate(size for _, size in changes)]


def stepper(model: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Step:
    return lambda: torch.autograd.grad(function(x).square().sum(), list(model.parameters()))


def routes(x: Tensor, count: int, **options: bool) -> dict[str, tuple[nn.Module, Callable]]:
    model = blocks(count, x.shape[1])
    for block in model:
        fxkit.wrap(block, **options)
    return {
        "lowered": (model, fxkit.lower(fxkit.trace(model), (x,))),
        "compiled": (model, torch.compile(model, fullgraph=True)),
    }


def peaks() -> list[tuple[str, float, float]]:
    x, model = torch.randn(2048, 256), blocks(8, 256)
    eager, rows = stepper(model, model, x), []
    limit = max(allocations(eager))
    for options, goal in ({}, 1.1), ({"recompute": True}, 1.0):
        for name, route in routes(x, 8, **options).items():
            step = stepper(*route, x)
            torch.testing.assert_close(step(), eager(), rtol=1e-3, atol=1e-2)
            rows.append((f"peak, {name} {' '.join(options)}", max(allocations(step)) / limit, goal))
    return rows


def growth() -> list[tuple[str, float, float]]:
    """Bytes and Python objects that a thousand steps leave behind, for each step."""
    x, rows = torch.randn(16, 16), []
    for name, (model, function) in routes(x, 2).items():
        steps = {"trained": stepper(model, function, x), "no backward": lambda f=function: f(x)}
        for kind, step in steps.items():

            def many(step: Step = step) -> None:
                for _ in range(1000):
                    step()

            step()
            rows.append((f"bytes kept a step, {name}, {kind}", allocations(many)[-1] / 1000, 0))
            gc.collect()
            before = len(gc.get_objects())
            many()
            gc.collect()
            kept = max(0, len(gc.get_objects()) - before) / 1000
            rows.append((f"objects kept a step, {name}, {kind}", kept, 0.1))
    return rows


def survivors() -> list[tuple[str, float, float]]:
    model, x = blocks(4, 16), torch.randn(2, 16)
    fxkit.lower(fxkit.trace(model, (x,), leaves=Block))(x).sum().backward()
    watched = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    return [("modules and parameters alive after del", sum(r() is not None for r in watched), 0)]


def copies() -> list[tuple[str, float, float]]:
    """The peak of a capture beside the weights, and of a write beside the tensor written to."""
    model, x = blocks(8, 1024), torch.randn(1, 1024)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    capture = max(allocations(lambda: fxkit.lower(fxkit.trace(model, (x,), leaves=Block), (x,))))
    write = writer(fxkit.wrap(store_row))
    written = write().nbytes
    return [
        ("peak of trace and lower, by the weights", capture / weights, 0.05),
        ("peak of a write of one row, by the tensor", max(allocations(write)) / written, 0.01),
    ]


def chunked_loss() -> list[tuple[str, float, float]]:
    """A step of a Llama with a vocabulary of 50,000, on 2,048 tokens, whose loss is patched."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(hidden: Tensor, weight: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        logits = (hidden @ weight.T).float().flatten(0, -2)
        return nn.functional.cross_entropy(logits, labels, reduction=reduction)

    box = fxkit.wrap(lambda hidden, weight, labels: loss(hidden, weight, labels))

    def shares(hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterator[Tensor]:
        for part, wanted in zip(hidden.flatten(0, 1).split(128), labels.split(128), strict=True):
            yield loss(part, weight, wanted, "sum") / (labels != -100).sum()

    @box.register_backward
    def _(grad: Tensor, hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Any, ...]:
        hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        with torch.enable_grad():
            for share in shares(hidden, weight, labels):
                share.backward(grad, retain_graph=True)
        return hidden.grad, weight.grad, None

    box.register_kernel("cpu")(lambda hidden, weight, labels: sum(shares(hidden, weight, labels)))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, vocab_size=50_000, **sizes))
    tokens = torch.randint(50_000, (4, 512))

    def step() -> None:
        torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    before = max(allocations(step))
    fxkit.patch(model, box, (tokens[:2, :8],), {"labels": tokens[:2, :8]}, drop="logits")
    step()
    after, logits = max(allocations(step)), tokens.numel() * 50_000 * 4
    print(f"chunked loss: peak {before / 1e6:.0f} MB before, {after / 1e6:.0f} MB after")
    return [("peak with a chunked loss, by the peak less the logits", after / (before - logits), 1)]


def main() -> int:
    warnings.simplefilter("ignore")
    rows = [*peaks(), *growth(), *copies(), *chunked_loss(), *survivors()]
    for name, found, goal in rows:
        print(f"{name:48} {found:6.2f}  goal {goal}")
    return int(any(found > goal for _, found, goal in rows))


if __name__ == "__main__":
    sys.exit(main())
