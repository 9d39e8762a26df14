"""Declare one overload in ``torch.library``, and attach its kernels.

Kernels here take one positional argument for each operand. ``Declaration`` unpacks the lists of a
long schema for them, and drops the unused keyword that keeps overloads apart.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._boxes.ops.infer.body_watcher import PLANS
from fxkit._boxes.ops.operator import OPERATORS, Operator
from fxkit._boxes.ops.packing import Packing
from fxkit._boxes.ops.plan import GradientPlan, Plan, as_returned, schema
from fxkit._compat import dispatch, inductor

#: Takes the operands, and returns a list of what the operator returns.
ListKernel = Callable[[Sequence[Any]], list[Any]]
#: The key at which a kernel runs before ``torch.func`` has touched the call.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


class Declaration:
    """A new overload. If the name is taken, as by another body, it gets ``_2`` and so on."""

    def __init__(
        self,
        plan: Plan,
        overload: str,
        arguments: list[str],
        returns: list[str],
        gradient: GradientPlan | None = None,
        *,
        is_backward: bool = False,
    ) -> None:
        name = plan.signature.box.name + ("_backward" if is_backward else "")
        namespace, _, short = name.partition("::")
        candidates = itertools.chain([overload], (f"{overload}_{n}" for n in itertools.count(2)))
        overload = next(free for free in candidates if not dispatch.is_defined(name, free))
        self._name = short if overload == "default" else f"{short}.{overload}"
        self._library = _library(namespace)
        self.overload, self.arguments, self.returns = overload, arguments, returns
        #: The kernels below autograd, once they are attached.
        self.run_real: Callable[[Sequence[Any]], Any]
        self.run_fake: Callable[[Sequence[Any]], Any]

        packing, tags = Packing(arguments), _tags(plan, gradient, is_backward)
        self._library.define(self._name + schema(overload, packing.arguments, returns), tags=tags)
        op = getattr(getattr(getattr(torch.ops, namespace), short), overload)
        self.operator = OPERATORS[op] = Operator(plan, op, packing, gradient, is_backward)
        PLANS[op] = plan
        if torch.Tag.nondeterministic_seeded in tags:
            dispatch.keep_twins_apart(op)
        if plan.mutated:
            inductor.finish_reads_before_writes(op)
        if plan.is_ordered and not is_backward:
            dispatch.order_effects(self._library, op)
        elif (plan.must_be_kept or not plan.is_pure) and not is_backward:
            fx.node.has_side_effect(op)

    def kernel(self, key: str) -> Callable[[Callable[..., Any]], None]:
        """A decorator that makes a function the kernel for a dispatch key."""
        return lambda function: self._library.impl(self._name, self._unpacking(function), key)

    def _unpacking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        packing = self.operator.packing
        if not packing.lists:
            return dispatch.hidden_from_dynamo(function)
        return dispatch.hidden_from_dynamo(lambda *args, **_: function(*packing.unpack(args)))

    def intercept(self, kind: type, rule: Callable[[Any, list[Any]], Any]) -> None:
        """Run ``rule(mode, operands)`` where a mode or subclass of this kind would get the call."""

        def dispatched(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return rule(mode, self.operator.packing.unpack(args))

        torch.library.register_torch_dispatch(self.operator.op, kind, dispatched, lib=self._library)

    def intercept_subclasses(self, rule: Callable[[Any, list[Any]], Any]) -> None:
        """Have the rule serve each subclass that ``Operator.accept_subclasses`` finds."""
        self.operator.intercept_subclass = lambda kind: self.intercept(kind, rule)

    def below_autograd(
        self, real: ListKernel, fake: ListKernel, pack: Callable[[list[Any]], Any] = as_returned
    ) -> None:
        """Attach the kernels for real and for fake tensors."""
        operator = self.operator

        def on_real(*args: Any, **_: bool) -> Any:
            return pack(real(args))

        def on_fakes(*args: Any, **_: bool) -> Any:
            if operator.plan.is_ordered:
                inductor.keep_out_of_cuda_graphs(operator.op)
            if dispatch.fake_mode() is not None:
                return pack(fake(args))
            # One meta operand brings the dispatcher here. It may be a weight that the body loads.
            if all(arg.is_meta for arg in args if isinstance(arg, Tensor)):
                results = fake(args)
                if all(result.is_meta for result in results if isinstance(result, Tensor)):
                    return pack(results)
            return on_real(*args)

        def count_flops(mode: Any, args: list[Any]) -> Any:
            """The counter steps aside while a kernel runs, so it would count nothing."""
            if dispatch.is_capturing() or dispatch.has_flop_formula(mode, operator.op):
                return mode.__torch_dispatch__(operator.op, (), operator.packing.pack(args), {})
            with mode:
                return on_real(*args)

        self.run_real = lambda args: pack(real(args))
        self.run_fake = lambda args: pack(fake(args))
        self.kernel("CompositeExplicitAutograd")(on_real)
        torch.library.register_fake(operator.op, self._unpacking(on_fakes), lib=self._library)
        self.intercept(dispatch.flop_counting_mode(), count_flops)

    def redispatch(self, args: Sequence[Any]) -> Any:
        """Go on below autograd, without the dispatcher where it could only come back here."""
        if not self.operator.plan.may_be_reimplemented and dispatch.is_ordinary(args):
            return self.run_real(args)
        if dispatch.has_wrapper_subclass(args) and not dispatch.is_capturing():
            return self.run_real(args)
        with dispatch.below_autograd():
            return self.operator.call(*args)


def _tags(plan: Plan, gradient: GradientPlan | None, is_backward: bool) -> list[torch.Tag]:
    tags = [torch.Tag.pt2_compliant_tag]
    if plan.is_composite or not plan.is_pure or (gradient and gradient.style == "taped"):
        tags.append(torch.Tag.cudagraph_unsafe)  # A replay would skip the Python in it.
    if plan.is_composite:
        tags.append(torch.Tag.maybe_aliasing_or_mutating)
    elif (plan.draws or not plan.is_pure) and not is_backward:
        tags.append(torch.Tag.nondeterministic_seeded)  # It keeps equal calls from being merged.
    return tags
