"""Generate text with a pretrained language model whose attention is one operator.

The attention layer is handed the key-value cache and changes it. Its operator takes that layer's
keys and values, and returns the new ones. It needs transformers, and downloads DistilGPT-2.
"""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention

import fxkit

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()


def generate(prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(
        **inputs, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(tokens[0])


PROMPT = "A compiler is a program that"
expected = generate(PROMPT)

# 1. Name the box. The model's source stays as it is.
registry = fxkit.Registry()
registry.add(GPT2Attention, name="gpt2::attention")

# 2. Write a backend. This one only collects the attention nodes of each graph.
graphs = []


def collect(module, example_inputs):
    graphs.append([node for node in module.graph.nodes if fxkit.box_of(node)])
    return make_boxed_func(module)


# 3. Compile the forward pass, which generate() calls once for each token. torch.compile is lazy,
# so the registry must be enabled during those calls.
backend = aot_autograd(fw_compiler=collect)
model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
with registry:
    text = generate(PROMPT)

print(text)
assert text == expected

# As without a box, there are three graphs: one for the prompt, one for the first token, and one
# with a dynamic length for all the others. Each has one attention node for each layer.
assert [len(nodes) for nodes in graphs] == [model.config.n_layer] * 3
print(f"\nThe text equals eager's. It took {len(graphs)} graphs.")

# 4. Look at an operator. Of the whole cache, layer 2 is given only its own keys and values.
schema = graphs[-1][2].target._schema
print(f"\nThe operands of {schema.name} in layer 2:")
for argument in schema.arguments:
    if not argument.kwarg_only:
        print(f"  {argument.real_type} {argument.name}")
cached = [argument.name for argument in schema.arguments if "_layers_" in argument.name]
assert cached and all("_layers_2_" in name for name in cached)
