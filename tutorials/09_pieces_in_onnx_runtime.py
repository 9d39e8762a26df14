"""Run a model with a graph break in ONNX Runtime: piece by piece, then as a whole."""

import tempfile
import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from tabulate import tabulate
from torch import nn

import fxkit


@fxkit.wrap
def swish(x):
    return x * x.sigmoid()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = swish(self.first(x))
        print("halfway")
        return self.last(hidden) + x


def run(path, values):
    """Give a file the values that it asks for, and return its results by name."""
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = session.run(None, {one.name: values[one.name] for one in session.get_inputs()})
    return {one.name: result for one, result in zip(session.get_outputs(), results, strict=True)}


def show(path):
    nodes = onnx.load(path).graph.node
    rows = [(node.op_type, ", ".join(node.input), ", ".join(node.output)) for node in nodes]
    print(f"\n{path.name}\n{tabulate(rows, headers=['node', 'inputs', 'outputs'])}")


model, example, x = Model().eval(), torch.randn(4, 8), torch.randn(4, 8)
expected = model(x).detach()

with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
    warnings.filterwarnings("always", "ONNX cannot hold")

    # One file for each piece. A value has the same name in every file, so running them in order
    # takes only a dict. Inputs are named as in forward, and results output_0, output_1, ...
    values = {"x": x.numpy()}
    for path in fxkit.stitch(model, (example,)).to_onnx(folder):
        show(path)
        values |= run(path, values)
    torch.testing.assert_close(torch.from_numpy(values["output_0"]), expected)

    # The whole model in one file needs no stitch, and its sizes may vary. Here as in the first
    # piece the box is one node. It calls an ONNX function, which any runtime can run.
    whole = Path(folder, "whole.onnx")
    fxkit.to_onnx(model, (example,), whole, dynamic_shapes=({0: "batch"},))
    show(whole)
    (result,) = run(whole, {"x": x[:3].numpy()}).values()
    torch.testing.assert_close(torch.from_numpy(result), expected[:3])
    assert [function.name for function in onnx.load(whole).functions] == ["swish"]

# ONNX has no print. Both exports left it out, and said so.
said = [str(one.message) for one in caught if "halfway" in str(one.message)]
assert len(said) == 2
print(f"\n{said[0]}")
