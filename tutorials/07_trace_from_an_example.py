"""Trace a pretrained transformer from one sentence, edit its graph, and run it on other batches.

Symbolic tracing refuses this model, since its Python looks at sizes and at which arguments are
given. With an example real tensors flow, so that code simply runs.
"""

import itertools

import torch
from tabulate import tabulate
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fxkit

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()


def encode(*sentences):
    return dict(
        tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False)
    )


# 1. Trace from one sentence, and tag the linear layers on the way.
traced = fxkit.trace(model, kwargs=encode("A small delight."), tags={"linear": nn.Linear})

# Layers are call_module nodes under their own names, and each node knows the shape that it had on
# the example. The graph itself does not depend on those shapes.
layer = (node for node in traced.graph.nodes if "layer_0" in node.name and node.op == "call_module")
rows = [
    (node.target, tuple(node.meta["tensor_meta"].shape), ", ".join(fxkit.tags(node)))
    for node in itertools.islice(layer, 12)
]
print(f"{len(traced.graph.nodes)} nodes. The modules of the first layer:\n")
print(tabulate(rows, headers=["target", "shape on the example", "tags"]))


# 2. Replace every tagged layer, here by one that stores its weights in eight bits.
class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        weight = linear.weight.detach()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        self.register_buffer("weight", (weight / self.scale[:, None]).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype)) * self.scale + self.bias


batches = [
    encode("A small delight.", "Two hours of my life that I will never get back."),
    encode("Dull.", "Warm, funny and beautifully acted from the first scene to the last.", "Bad."),
]

with torch.no_grad():
    # Before the edit the graph gives the model's own results, at other sizes and with padding.
    for batch in batches:
        torch.testing.assert_close(traced(**batch).logits, model(**batch).logits)

    linears = [node for node in traced.graph.nodes if "linear" in fxkit.tags(node)]
    for node in linears:
        traced.set_submodule(node.target, Int8Linear(traced.get_submodule(node.target)))
    print(f"\nReplaced {len(linears)} linear layers.\n")

    # The traced module has containers of its own, so the original is as it was.
    assert not any(isinstance(module, Int8Linear) for module in model.modules())

    # 3. Run the two side by side.
    rows = []
    for batch in batches:
        original, edited = (one(**batch).logits.softmax(-1)[:, 1] for one in (model, traced))
        torch.testing.assert_close(edited, original, atol=0.02, rtol=0)
        sentences = tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
        rows += zip(sentences, original.tolist(), edited.tolist(), strict=True)
    print(tabulate(rows, headers=["sentence", "positive: original", "edited"], floatfmt=".4f"))

# 4. What the example fixed is guarded. It had no labels, so the graph holds no loss, and says so.
try:
    traced(**batches[0], labels=torch.tensor([1, 0]))
except fxkit.GuardError as error:
    print(f"\n{error}")
else:
    raise SystemExit("the labels were ignored")
