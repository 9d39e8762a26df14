"""Take a pretrained language model to ONNX Runtime, with its cache, in ONNX's own operators.

One file serves the prompt and every later token. No wrapper is written, and no class of the model
is named. It needs transformers, fxkit[onnx] and ONNX Runtime, and downloads SmolLM2 (270 MB).
"""

import collections
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxkit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


# 1. Write what each operator computes, and which node it becomes.
@fxkit.wrap(name="chip::rms_norm")
def rms_norm(x, weight, eps: float):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@rms_norm.register_onnx
def _(g, x, weight, eps):
    return g.op("RMSNormalization", x, weight, epsilon_f=eps)


@fxkit.wrap(name="chip::rotary")
def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@rotary.register_onnx
def _(g, x, cos, sin):
    # The model's tables are [1, 1, tokens, width], and both their halves are equal. ONNX takes one
    # half, as [batch, tokens, width / 2].
    batch = g.op("Concat", g.op("Shape", x, end_i=1), torch.tensor([1, 1]), axis_i=0)

    def half(table):
        table = g.op("Squeeze", table, torch.tensor([1]))
        return g.op("Expand", g.op("Split", table, axis_i=2, num_outputs_i=2, outputs=2)[0], batch)

    return g.op("RotaryEmbedding", x, half(cos), half(sin))


@fxkit.wrap(name="chip::attention")
def attention(query, key, value, mask, scale: float):
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


@attention.register_onnx
def _(g, query, key, value, mask, scale):
    return g.op("Attention", query, key, value, mask, scale_f=scale)


# 2. Export one step. The cache becomes plain inputs and outputs, named by their paths.
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
example = tokenizer(["Any example of some length."] * 2, return_tensors="pt").input_ids
with torch.no_grad():
    cache = model(example[:, :4]).past_key_values
    step = {"input_ids": example[:, 4:], "past_key_values": cache}
    program = fxkit.export(model, (), step, dynamic=True)
inputs = program.example_inputs[1]
print("Inputs:", *list(inputs)[:3], "...")

# 3. Find the operators in it, and write the file.
raised = fxkit.recognize(program, [attention, rms_norm, rotary])
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "step.onnx"
    onnx = fxkit.to_onnx(raised, (), path, kwargs=inputs, opset_version=23)
    session = onnxruntime.InferenceSession(path)

nodes = collections.Counter(node.op_type for node in onnx.model.graph)
counts = {name: nodes[name] for name in ("RMSNormalization", "RotaryEmbedding", "Attention")}
print("Nodes:", counts)
layers = model.config.num_hidden_layers
assert list(counts.values()) == [2 * layers + 1, 2 * layers, layers]

# 4. Decode. The cache begins empty, and an output called `x_next` is the next input `x`.
prompt = tokenizer("The capital of France is", return_tensors="pt")
state = {name: x[:1, :, :0].numpy() for name, x in inputs.items() if name != "input_ids"}
names, tokens = [output.name for output in session.get_outputs()], prompt.input_ids[0].tolist()
new = prompt.input_ids.numpy()
for _ in range(10):
    results = dict(zip(names, session.run(None, {"input_ids": new, **state}), strict=True))
    state = {name: results[f"{name}_next"] for name in state}
    new = np.argmax(results["logits"][:, -1:], -1)
    tokens.append(new.item())

expected = model.generate(**prompt, max_new_tokens=10, do_sample=False, eos_token_id=None)
assert tokens == expected[0].tolist()
print(f"Equal to the text of generate: {tokenizer.decode(tokens)!r}")
