"""Find out where a box dissolves and whether its backward is right, mend both, and draw it.

It needs the extras fxkit[onnx,draw], ONNX Runtime and a C++ compiler.
"""

import tempfile
from pathlib import Path

import torch
from torch import fx, nn

import fxkit


# The first mistake: torch.fx.wrap keeps a function whole for torch.fx alone.
@fx.wrap
def swish(x):
    return x * x.sigmoid()


@fxkit.wrap(name="mylib::softplus")
def softplus(x):
    return x.exp().log1p()


# The second: the slope of softplus is the sigmoid. Training would still run, only worse.
@softplus.register_backward
def _(grad, x):
    return grad * x.tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return softplus(swish(self.linear(x))).sum()


def bad_rows(report):
    return {(row.box.split("::")[1], row.stage, row.status) for row in report.rows if not row.is_ok}


torch.manual_seed(0)
model, x = Model(), torch.randn(2, 4)

# 1. One call runs every stage and compares each with eager.
report = fxkit.audit(model, (x,))
print(report)
assert bad_rows(report) == {
    *(
        ("swish", stage, "dissolved")
        for stage in ("forward", "backward", "inductor", "export", "onnx")
    ),
    ("softplus", "gradient", "differs"),
}

# 2. Do what the rows say.
swish = fxkit.wrap(swish, name="mylib::swish")


@softplus.register_backward
def _(grad, x):
    return grad * x.sigmoid()


report = fxkit.audit(model, (x,))
print(f"\nMended:\n\n{report}\n")
assert report.ok

# 3. Look at the result. In a notebook, `graphs` alone displays the picture.
graphs = fxkit.aot_graphs(model, (x,))
graphs.backward.graph.print_tabular()
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "training.svg")  # Give a path of your own to keep it.
    fxkit.draw(graphs, path)
    assert "swish_backward" in path.read_text() and "softplus_backward" in path.read_text()
