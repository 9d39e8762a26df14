"""A backend engineer's loop on a real Llama, with no edit to its source.

Keep attention and RMSNorm as single nodes, swap in a kernel for one, then dissolve the rest and
compile ahead of time. It needs transformers and a C++ compiler.
"""

import collections
import tempfile

import torch
from tabulate import tabulate
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm

import fxkit

torch.manual_seed(0)
config = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=4,
    vocab_size=100,
    use_cache=False,  # Training needs no key-value cache.
)
model, ids = LlamaForCausalLM(config), torch.randint(100, (2, 12))

expected = model(ids, labels=ids)
gradients = torch.autograd.grad(expected.loss, list(model.parameters()))


def count_boxes(module):
    nodes = [node for node in module.graph.nodes if fxkit.box_of(node)]
    return collections.Counter(node.target.name().partition(".")[0] for node in nodes)


# 1. Name the boxes. With recompute=True the norm's two operators take only its arguments, so a
# backend can supply both without knowing what autograd would have saved.
registry = fxkit.Registry()
registry.add(LlamaAttention, name="llama::attention")
registry.add(LlamaRMSNorm, name="llama::rms_norm", recompute=True)

with registry:
    graphs = fxkit.aot_graphs(model, (ids,), {"labels": ids})

counts = count_boxes(graphs.forward) + count_boxes(graphs.backward)
print(tabulate(counts.items(), headers=["operator", "nodes"]))
assert counts == {
    "llama::rms_norm": 5,
    "llama::attention": 2,
    "llama::rms_norm_backward": 5,
    "llama::attention_backward": 2,
}
torch.testing.assert_close(tuple(graphs.step(ids, labels=ids)[1].values()), gradients)

# 2. Swap in a kernel. It takes the module first, and may decline a call with NotImplemented.
# The body still gives the shapes and the gradients.
calls = []


@registry[LlamaRMSNorm].register_kernel("cpu")
def fused_rms_norm(module, x):
    if x.dtype != torch.float32:
        return NotImplemented
    calls.append(x.shape)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


torch.testing.assert_close(tuple(graphs.step(ids, labels=ids)[1].values()), gradients)
assert len(calls) == 5
print("\nThe kernel ran for each of the 5 norms, and the gradients still equal eager's.")


# 3. Export. The boxes are operators there too.
class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


with registry, torch.no_grad():
    program = torch.export.export(Logits(model.eval()), (ids,))

# Dissolve the boxes for which there is no kernel, and the other stays.
partly = fxkit.dissolve(program, [registry[LlamaAttention]])
assert count_boxes(partly.graph_module) == {"llama::rms_norm": 5}
with torch.no_grad():
    torch.testing.assert_close(partly.module()(ids), expected.logits)

# 4. An AOTInductor package may run where there is no Python, and so no Python kernel either.
# For that, dissolve them all.
plain = fxkit.dissolve(program)
assert not count_boxes(plain.graph_module)
with tempfile.TemporaryDirectory() as folder:
    path = torch._inductor.aoti_compile_and_package(plain, package_path=f"{folder}/llama.pt2")
    logits = torch._inductor.aoti_load_package(path)(ids)
torch.testing.assert_close(logits, expected.logits)
print("AOTInductor's logits equal eager's.")
