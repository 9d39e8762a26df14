"""Random bodies with random signatures, each compared with eager."""

import sys
import types

import pytest
import stages
import torch
from boxes import Host
from case import Call, Case
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fxkit

#: Each makes a new tensor of the same shape from the latest one, ``y``, and an argument, ``a``.
STEPS = [
    "y = y.sin() + a",
    "y = y * a.tanh()",
    "y = y.sigmoid()",
    "y = y.t().contiguous().t()",
    "y = y - y.detach().mean(0)",
    "y = y * scale",
    "y = y + torch.rand_like(y)",
    "y = y / 2 if y.abs().max() > 1 else y * 3",
    "y = y + torch.from_numpy(a.detach().numpy() ** 2)",
    "y = y.clone(); y[0] = 0",
    "count.add_(1); y = y * count.clone()",
    "print(y.shape[1]); y = y + 1",
]
#: The parameters, how the body gets ``x`` and ``a`` from them, and the call.
SIGNATURES = [
    ("x, a, count, scale=0.5", "pass", "box(h, other, self.count)"),
    ("x, /, *, count, a, scale", "pass", "box(h, scale=3, a=other, count=self.count)"),
    (
        "*args, **options",
        "x, a, count = args; scale = options['k']",
        "box(h, h, self.count, k=2.0)",
    ),
    (
        "batch, scale",
        "x, (a, count) = batch['x'], batch['rest']",
        "box({'x': h, 'rest': [other, self.count]}, h.shape[0])",
    ),
]
RESULTS = ["y", "y, y.sum(0)", "{'y': y, 'none': None, 'view': x[:, 1:]}", "[y.argmax(1), (y, 7)]"]


@pytest.mark.filterwarnings("ignore")
@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    signature=st.sampled_from(SIGNATURES),
    result=st.sampled_from(RESULTS),
    recompute=st.booleans(),
    stage=st.sampled_from(["lowered", "compiled", "dynamic", "exported"]),
)
def test_a_random_box_equals_eager(steps, signature, result, recompute, stage):
    parameters, unpack, call = signature
    lines = [f"def body({parameters}):", unpack, "y = x * 1", *steps, f"return {result}"]
    # Dynamo finds a function's globals through the module of that name.
    scope = vars(sys.modules.setdefault("random_box", types.ModuleType("random_box")))
    scope["torch"] = torch
    exec("\n    ".join(lines), scope)
    scope["box"] = fxkit.wrap(scope["body"], recompute=recompute)
    exec(f"def step(self, h):\n    other = h.cos()\n    return {call}", scope)

    def build():
        first, second = (Call(torch.randn(rows, 6, requires_grad=True)) for rows in (4, 7))
        return Case(Host(scope["step"], count=torch.zeros(())), first, second)

    assert stages.verdict(build, stage) == ("ok", ""), "\n".join(lines)
