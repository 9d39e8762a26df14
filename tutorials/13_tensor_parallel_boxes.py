"""Train a tensor-parallel model through boxes, on two local processes.

A norm runs on its half of the sequence, and an MLP on its half of the weights. Each stays one node
in the forward and in the backward graph, with no sharding rule written for it.
"""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fxkit

RANKS = 2


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 4 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(width), GatedMLP(width)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def train_step(model, x):
    """One forward and backward pass. It returns the collectives that this process took part in."""
    model.zero_grad()
    with torch.profiler.profile() as profile:
        model(x).square().sum().backward()
    return [event.name for event in profile.events() if event.name.startswith("gloo:")]


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model, x = Block(16), torch.randn(2, 8, 16)
    reference = copy.deepcopy(model)
    reference(x).square().sum().backward()

    # 1. Shard the model as you would without fxkit. Each process holds half of the sequence.
    plan = {
        "norm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "mlp.gate": ColwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    x = x.chunk(RANKS, dim=1)[rank].contiguous()
    without_boxes = train_step(model, x)

    # 2. Name the boxes, and compile with a backend that lists them.
    registry = fxkit.Registry()
    registry.add(nn.RMSNorm, name="parallel::norm")
    registry.add(GatedMLP, name="parallel::mlp")
    graphs = []

    def collect(module, example_inputs):
        nodes = filter(fxkit.box_of, module.graph.nodes)
        graphs.append([node.target.name().partition(".")[0] for node in nodes])
        return make_boxed_func(module)

    # Inductor's partitioner. The default one copies what precedes a collective into the backward.
    backend = aot_autograd(fw_compiler=collect, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with registry:
        compiled(x).sum().backward()
        with_boxes = train_step(compiled, x)

    # 3. Check the graphs, the gradients and the communication.
    forward, backward = graphs
    assert forward == ["parallel::norm", "parallel::mlp"]
    assert backward == ["parallel::mlp_backward", "parallel::norm_backward"]
    for weight, whole in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)
    assert len(with_boxes) <= len(without_boxes)

    if rank == 0:
        print("Forward: ", *forward)
        print("Backward:", *backward)
        print(f"Collectives in a step: {len(with_boxes)} with boxes, {len(without_boxes)} without.")
        print("The gradients equal those of the unsharded model.")
    dist.destroy_process_group()


if __name__ == "__main__":
    # The two processes talk over the loopback interface only.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(folder,), nprocs=RANKS)
