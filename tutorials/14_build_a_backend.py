"""Build a small torch.compile backend for a chip that has three kernels.

It implements two boxes, fuses a region into a third operator, and leaves the rest to Inductor.
Plain PyTorch stands in for the chip's kernels. It needs a C++ compiler.
"""

import collections

import torch
import torch.nn.functional as F
from torch import nn

import fxkit


# 1. The model. Only the region is marked in its source; the boxes are named later.
class RMSNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), eps

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Block(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm, self.qkv = RMSNorm(width, eps), nn.Linear(width, 3 * width)
        self.gate, self.up = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x))[:, None].chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]
        gate, up = self.gate(x), self.up(x)
        with fxkit.tag_scope("swiglu"):
            hidden = F.silu(gate) * up
        return x + F.gelu(hidden)


torch.manual_seed(0)
model, x = nn.Sequential(Block(16, eps=1e-6), Block(16, eps=1e-2)), torch.randn(2, 5, 16)


def training_step(function):
    loss = function(x).square().mean()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


expected = training_step(model)

# 2. Name the boxes. A registry takes module classes, and PyTorch's own functions too.
registry = fxkit.Registry(F.gelu)  # The chip has no kernel for this one.
registry.add(RMSNorm, name="chip::rms_norm")
registry.add(F.scaled_dot_product_attention, name="chip::attention")
launches = collections.Counter()


# 3. One way to implement a box is to give it a kernel. It may decline a call, and the body then
# runs. The gradients still come from the body.
@registry[F.scaled_dot_product_attention].register_kernel("cpu")
def attention_kernel(query, key, value, is_causal=False, **others):
    if others or not is_causal:
        return NotImplemented
    launches["attention"] += 1
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ value


# 4. The other way is a pass, which puts the chip's own operator in the box's place. `box_of` finds
# the nodes, and `attributes` gives the settings that the kernel needs.
@torch.library.custom_op("chip_runtime::rms_norm", mutates_args=())
def chip_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    launches[f"rms_norm with eps={eps}"] += 1
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rms_norm_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + ctx.eps)
    normed, scaled = x * scale, grad * weight
    grad_x = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return grad_x, (grad * normed).sum_to_size(weight.shape), None


def save_for_backward(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


chip_rms_norm.register_fake(lambda x, weight, eps: torch.empty_like(x))
chip_rms_norm.register_autograd(rms_norm_backward, setup_context=save_for_backward)


def use_chip_norm(module):
    for node in module.graph.nodes:
        if fxkit.box_of(node) is registry[RMSNorm]:
            hidden, weight = node.args  # A module's parameters follow its arguments.
            node.args = (hidden, weight, fxkit.attributes(node)["eps"])
            node.target = torch.ops.chip_runtime.rms_norm.default


# 5. A second pass makes one operator of each tagged region, and gives it a kernel. The operands are
# the region's inputs, in the order in which it first uses them.
def swiglu_kernel(gate, up):
    launches["swiglu"] += 1
    return gate * gate.sigmoid() * up


def fuse_swiglu(module):
    fused = fxkit.lower(module, tag="swiglu", regions=True)
    for box in {fxkit.box_of(node) for node in fused.graph.nodes}:
        if box is not None and box.name == "fxkit_regions::swiglu":
            box.register_kernel("cpu")(swiglu_kernel)
    return fused


# 6. After the passes, each box that nobody has claimed is replaced by its body. So Inductor fuses
# the GELU with the addition after it, as if it had never been a box.
backend = fxkit.backend(use_chip_norm, fuse_swiglu)
with registry:
    found = training_step(torch.compile(model, backend=backend, fullgraph=True))

torch.testing.assert_close(found, expected)
print("The loss and the gradients equal eager's. The chip ran:")
for kernel, count in launches.items():
    print(f"  {count} x {kernel}")
assert launches["attention"] == launches["swiglu"] == 2 and len(launches) == 4

print("\nInductor got these boxes as operators:")
for name, reason in backend.kept.items():
    print(f"  {name}, because {reason}")
assert backend.kept.keys() == {"chip::attention", "fxkit_regions::swiglu"}
