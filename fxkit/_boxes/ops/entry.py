"""Choose the operator that stands for a whole call in a graph of ``torch`` functions."""

from __future__ import annotations

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.infer.metadata import Autocast, Leaf, OutputMetadata, Unknown
from fxkit._boxes.ops.plan import Output, Plan, functional_plan
from fxkit._compat import shapes


def entry_plan(signature: Signature, metadata: OutputMetadata, autocast: Autocast) -> Plan:
    """The functional operator if it needs nothing around it, else the composite one."""
    plan = functional_plan(signature, metadata, autocast)
    if plan.is_plain and not any(output.is_disguised for output in plan.outputs):
        return plan

    def output(leaf: Leaf) -> Output:
        if leaf.kind == "Tensor":
            return Output("Tensor")
        varies = isinstance(leaf.sizes[0], Unknown) or shapes.is_formula(leaf.sizes[0])
        return Output(leaf.kind, is_returned=varies)

    outputs = tuple(map(output, metadata.leaves[: plan.result_count]))
    return Plan(signature, metadata.result, outputs, is_composite=True)
