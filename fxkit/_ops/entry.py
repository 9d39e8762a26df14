"""Choose the operator that stands for a whole call in a graph of ``torch`` functions."""

from __future__ import annotations

from fxkit._ops.plan import Output, Plan, functional_plan
from fxkit._ops.rule import Autocast, Leaf, Rule, Unknown
from fxkit._ops.signature import Signature
from fxkit._torch import shapes


def entry_plan(signature: Signature, rule: Rule, autocast: Autocast) -> Plan:
    """The functional operator if it needs nothing around it, else the composite one."""
    plan = functional_plan(signature, rule, autocast)
    if plan.is_plain and not any(output.is_disguised for output in plan.outputs):
        return plan

    def output(leaf: Leaf) -> Output:
        if leaf.kind == "Tensor":
            return Output("Tensor")
        varies = isinstance(leaf.sizes[0], Unknown) or shapes.is_formula(leaf.sizes[0])
        return Output(leaf.kind, is_returned=varies)

    outputs = tuple(map(output, rule.leaves[: plan.result_count]))
    return Plan(signature, rule.result, outputs, is_composite=True)
