"""The operators that fxkit has defined, and what each knows about itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.shape_checks import ShapeChecks
from fxkit._boxes.ops.packing import Packing
from fxkit._boxes.ops.plan import GradientPlan, Plan
from fxkit._compat.dispatch import OpOverload


@dataclass(eq=False)
class Operator:
    plan: Plan
    op: OpOverload
    packing: Packing
    #: Set for a backward operator, and for the training overload that feeds it a residual.
    gradient: GradientPlan | None = None
    is_backward: bool = False
    promises: ShapeChecks = field(default_factory=ShapeChecks)
    #: What runs in place of a body with effects while the thread is only rehearsing.
    stand_in: Callable[[Sequence[Any]], Any] | None = None
    has_run: bool = False
    #: Digests of all that its rehearsals have shown.
    salts: set[str] = field(default_factory=set)
    #: Traceable Python that returns what the operator returns, unless that involves a residual.
    body: Callable[..., Any] | None = None

    @property
    def box(self) -> Definition:
        return self.plan.signature.box

    def call(self, *operands: Any) -> Any:
        return self.op(*self.packing.pack(operands)) if self.packing.lists else self.op(*operands)

    def arguments(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The user's call that a forward operator's operands stand for."""
        call = self.plan.signature.bind(operands)
        return (*call.module, *call.args), call.kwargs


OPERATORS: dict[OpOverload, Operator] = {}


def operator_of(target: object) -> Operator | None:
    """The operator behind a node's target, if fxkit defined it."""
    return OPERATORS.get(target) if isinstance(target, OpOverload) else None


def operands_of(node: fx.Node) -> list[Any]:
    """The arguments of an operator's node, one for each operand."""
    return OPERATORS[node.target].packing.unpack(node.args)  # type: ignore[index]
