"""Train a pretrained GPT-2 under torch.compile, with its MLP blocks as boxes.

It needs transformers, and downloads "distilbert/distilgpt2" from the Hugging Face Hub.
"""

import copy

import torch
from functorch.compile import make_boxed_func
from tabulate import tabulate
from torch._dynamo.backends.common import aot_autograd
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import fxkit

NAME = "distilbert/distilgpt2"
SENTENCE = "A compiler should keep this block in one piece, in both directions."

ids = AutoTokenizer.from_pretrained(NAME)(SENTENCE, return_tensors="pt").input_ids
model = AutoModelForCausalLM.from_pretrained(NAME).train()
reference = copy.deepcopy(model)


def train(forward, parameters, steps=3):
    torch.manual_seed(0)  # Dropout is on, inside the boxes too, and draws what eager draws.
    optimizer, losses = torch.optim.SGD(parameters, lr=1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = forward(ids, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# A backend gets the forward graph, and later the backward graph. This one only looks at them.
graphs = []


def look(module, example_inputs):
    graphs.append(module)
    return make_boxed_func(module)


compiled = torch.compile(model, backend=aot_autograd(fw_compiler=look), fullgraph=True)

# torch.compile is lazy, so the registry must be enabled while the model is called.
with fxkit.Registry(GPT2MLP):
    losses = train(compiled, model.parameters())

for title, graph in zip(("Forward", "Backward"), graphs, strict=True):
    nodes = [node for node in graph.graph.nodes if fxkit.box_of(node)]
    print(f"\n{title}: {len(nodes)} of its {len(graph.graph.nodes)} nodes are boxes\n")
    print(tabulate([(node.name, node.target) for node in nodes], headers=["name", "target"]))
    assert len(nodes) == model.config.n_layer

expected = train(reference, reference.parameters())
print("\n" + tabulate(zip(losses, expected, strict=True), ["with boxes", "eager"], showindex=True))
torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
assert losses[-1] < losses[0]
