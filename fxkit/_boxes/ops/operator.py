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
from fxkit._boxes.ops.run.differentiation import StateAtCall
from fxkit._compat.dispatch import OpOverload


@dataclass(eq=False)
class Operator:
    """One overload in ``torch.library``. For a backward one, ``plan`` is that of its forward."""

    plan: Plan
    op: OpOverload
    packing: Packing
    #: Set for a backward operator, and for the training overload that feeds it a residual.
    gradient: GradientPlan | None = None
    is_backward: bool = False
    #: What its fake kernel has told compilers, and its real kernel is held to.
    shape_checks: ShapeChecks = field(default_factory=ShapeChecks)
    #: What runs during a dry run, in place of a body with effects.
    made_up_result: Callable[[Sequence[Any]], Any] | None = None
    has_run: bool = False
    #: What the body has read in the latest call, if a backward operator runs it again.
    state_at_call: StateAtCall | None = None
    is_recomputed: bool = False
    #: It may be called by other code than that of ``torch.compile``, which guards what it reads.
    has_unguarded_callers: bool = False
    #: Traceable Python that returns what the operator returns, unless that involves a residual.
    body: Callable[..., Any] | None = None
    #: Registers its rule for a tensor subclass, and the subclasses for which that has been done.
    intercept_subclass: Callable[[type], None] | None = None
    subclasses: set[type] = field(default_factory=set)

    @property
    def box(self) -> Definition:
        return self.plan.signature.box

    def call(self, *operands: Any) -> Any:
        """Call the operator through the dispatcher."""
        return self.op(*self.packing.pack(operands)) if self.packing.lists else self.op(*operands)

    def arguments(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The user's call that a forward operator's operands stand for."""
        call = self.plan.signature.bind(operands)
        return (*call.module, *call.args), call.kwargs

    def accept_subclasses(self) -> None:
        """Take over from the ``__torch_dispatch__`` of each subclass that its signature has met."""
        for kind in self.plan.signature.subclasses - self.subclasses:
            self.subclasses.add(kind)
            if self.intercept_subclass is not None:
                self.intercept_subclass(kind)

    def forget(self) -> None:
        """Stop checking results against metadata that no longer holds."""
        self.shape_checks.forget()


OPERATORS: dict[OpOverload, Operator] = {}


def operator_of(target: object) -> Operator | None:
    """The operator behind a node's target, if fxkit defined it."""
    return OPERATORS.get(target) if isinstance(target, OpOverload) else None


def operands_of(node: fx.Node) -> list[Any]:
    """The arguments of an operator's node, one for each operand."""
    return OPERATORS[node.target].packing.unpack(node.args)  # type: ignore[index]
