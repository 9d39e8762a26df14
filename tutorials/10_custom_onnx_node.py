"""Give a function ONNX nodes of your own, which depend on the opset."""

import io
import math
import warnings

import onnx
import onnxruntime
import scipy.special
import torch
from tabulate import tabulate
from torch import nn

import fxkit


# No exporter can see into SciPy, so this body cannot become an ONNX function.
@fxkit.wrap
def gelu(x):
    return x * torch.from_numpy(scipy.special.ndtr(x.detach().numpy()))


# A symbolic says which nodes stand for it. g is PyTorch's graph context, and x a value in it.
@gelu.register_onnx
def _(g, x):
    if g.opset >= 20:  # ONNX has had the operator since then.
        return g.op("Gelu", x, approximate_s="none")
    erf = g.op("Erf", g.op("Div", x, torch.tensor(math.sqrt(2))))
    return g.op("Mul", g.op("Mul", x, torch.tensor(0.5)), g.op("Add", erf, torch.tensor(1.0)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return gelu(self.linear(x))


model, x = Model().eval(), torch.randn(2, 4)


def show_and_check(title, proto):
    """Print the nodes, compare ONNX Runtime with eager, and return the types of the nodes."""
    nodes = [node for node in proto.graph.node if node.op_type != "Constant"]
    rows = [(node.op_type, ", ".join(node.input)) for node in nodes]
    print(f"{title}\n{tabulate(rows, headers=['node', 'inputs'])}\n")
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x).detach())
    return [node.op_type for node in nodes]


assert "Erf" in show_and_check("opset 18", fxkit.to_onnx(model, (x,), opset_version=18).model_proto)
program = fxkit.to_onnx(model, (x,), opset_version=20)
assert "Gelu" in show_and_check("opset 20", program.model_proto)

# The same symbolic serves PyTorch's older exporter.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, opset_version=20)
assert "Gelu" in show_and_check("dynamo=False", onnx.load_from_string(file.getvalue()))


# An autograd.Function that has a symbolic needs no wrap. This one names a node of ONNX Runtime's
# own domain, as one would name a TensorRT plugin. ONNX cannot work out the shape of such a node's
# result, so setType gives it.
class RuntimeGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return nn.functional.gelu(x)

    @staticmethod
    def symbolic(g, x):
        return g.op("com.microsoft::Gelu", x).setType(x.type())


program = fxkit.to_onnx(lambda x: RuntimeGelu.apply(model.linear(x)), (x,))
show_and_check("a node of another domain", program.model_proto)
assert program.model_proto.graph.node[-1].domain == "com.microsoft"
