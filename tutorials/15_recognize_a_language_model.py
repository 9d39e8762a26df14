"""Raise a pretrained language model to a chip's four operators, without naming any of its classes.

Each operator is written once, in whatever way is clearest. ``recognize`` finds it in the model's
graph by what it computes. It needs transformers, and downloads SmolLM2 (270 MB).
"""

import collections

import torch
import torch.nn.functional as F
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxkit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


# 1. Write what the chip can do. The model spells each of these in another way.
@fxkit.wrap(name="chip::rms_norm")
def rms_norm(x, weight, eps: float):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@fxkit.wrap(name="chip::rotary")
def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@fxkit.wrap(name="chip::swiglu")
def swiglu(gate, up):
    return gate * gate.sigmoid() * up


@fxkit.wrap(name="chip::attention")
def attention(query, key, value, mask, scale: float):
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


# 2. Trace the model on one example. With "eager", transformers writes attention out by hand.
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
example = tokenizer("An example of any length.", return_tensors="pt").input_ids
traced = fxkit.trace(model, (example,), {"use_cache": False})

# 3. Find the operators. Their constants come from the model.
raised = fxkit.recognize(traced, [rms_norm, rotary, swiglu, attention])

calls = collections.Counter(
    (fxkit.box_of(node).name, str(fxkit.attributes(node)))
    for node in raised.graph.nodes
    if fxkit.box_of(node)
)
print(tabulate([(*key, n) for key, n in calls.items()], headers=["operator", "constants", "calls"]))
layers = model.config.num_hidden_layers
assert calls == {
    ("chip::rms_norm", "{'eps': 1e-05}"): 2 * layers + 1,
    ("chip::rotary", "{}"): 2 * layers,
    ("chip::attention", "{'scale': 0.125}"): layers,
    ("chip::swiglu", "{}"): layers,
}


# 4. The graph takes other lengths than the example's, and writes the model's own text.
@torch.no_grad()
def complete(predict, prompt, length=8):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    for _ in range(length):
        logits = predict(tokens, use_cache=False).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokenizer.decode(tokens[0])


text = complete(raised, "The capital of France is")
assert text == complete(model, "The capital of France is")
print(f"\nEqual to eager's text: {text!r}")
