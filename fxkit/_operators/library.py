"""Declare one overload in ``torch.library``, and attach its kernels.

Kernels here take one positional argument for each operand. ``Declaration`` unpacks the lists of a
long schema for them, and drops the unused keyword that keeps overloads apart.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat import backends, dispatch, shapes
from fxkit._operators import backward, forward, real_runs
from fxkit._operators.gradients import differentiate
from fxkit._operators.inference import ANY_NEEDS, infer_metadata
from fxkit._operators.metadata import (
    Operands,
    TensorPattern,
    Wrapper,
    autocasting,
    current_autocast,
    empty,
    variables_at,
    wrapper_of,
)
from fxkit._operators.observe import PLANS, dry_run_of
from fxkit._operators.operator import OPERATORS, Operator
from fxkit._operators.plan import GradientPlan, Packing, Plan, as_list, as_returned, digest, schema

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
            backends.finish_reads_before_writes(op)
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
                backends.keep_out_of_cuda_graphs(operator.op)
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


# Serve tensor subclasses that wrap other tensors, such as `DTensor` and quantised weights.
#
# Such a subclass has rules for PyTorch's operators and none for a box's. But it needs none, since
# the body consists of PyTorch's operators. So the subclass is kept from seeing the operator at all.
#
# Eagerly, that is just a call of the kernel. Under a capture, which must end with a graph of plain
# tensors, the call becomes one of a *local* overload. That takes the tensors inside the wrappers,
# wraps them again for the body, and returns the tensors inside its results:
#
#     Norm.train_v1(x: DTensor, weight: DTensor) -> (DTensor, residual)
#     Norm.train_v1_local_2f(x._local_tensor, weight._local_tensor) -> (Tensor, residual)
#
# All this happens below autograd, for the backward operator separately. So each gradient keeps the
# placement that it has in eager mode, and nothing is sent that eager would not send.


#: For each argument or result, how it wraps other tensors, or ``None`` if it does not.
Wrappers = tuple[Wrapper | None, ...]
_lock = threading.RLock()


class SubclassRule:
    """What an operator does in place of a subclass's ``__torch_dispatch__``."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration, self._operator = declaration, declaration.operator
        self._local_overloads: dict[tuple[Wrappers, Wrappers], Operator] = {}
        self._gradient_wrappers: dict[Any, Wrappers] = {}

    def __call__(self, subclass: type, args: list[Any]) -> Any:
        if not dispatch.is_capturing():
            return self._declaration.run_real(args)
        given, returned = tuple(map(wrapper_of, args)), self._wrappers_of_results(args)
        with _lock:
            if (given, returned) not in self._local_overloads:
                self._local_overloads[given, returned] = self._declare(given, returned)
        results = as_list(self._local_overloads[given, returned].call(*_unwrapped(args, given)))
        return as_returned(_wrapped(results, returned))

    def _wrappers_of_results(self, args: list[Any]) -> Wrappers:
        operator, plan = self._operator, self._operator.plan
        if operator.is_backward and operator.gradient:
            seen = Operands(args)
            if seen.key not in self._gradient_wrappers:
                found = _wrappers_of_gradients(operator, operator.gradient, seen)
                self._gradient_wrappers[seen.key] = found
            return self._gradient_wrappers[seen.key]
        autocast = plan.autocast or current_autocast()
        leaves = infer_metadata(plan.signature, args, ANY_NEEDS, autocast).metadata.result_leaves
        outputs = [leaf.wrapper for leaf in leaves] + [wrapper_of(args[i]) for i in plan.written]
        extra = len(dispatch.schema_of(operator.op).returns) - len(plan.returned)
        return (*(outputs[index] for index in plan.returned), *[None] * extra)

    def _declare(self, given: Wrappers, returned: Wrappers) -> Operator:
        outer, declaration = self._operator, self._declaration
        arguments = [f"Tensor _inner_{index}" for index in range(_count_extra(given))]
        local = Declaration(
            outer.plan,
            f"{declaration.overload}_local_{digest(given, returned)}",
            [*declaration.arguments, *arguments],
            [*declaration.returns, *["Tensor"] * _count_extra(returned)],
            outer.gradient,
            is_backward=outer.is_backward,
        )

        def real(args: Sequence[Any]) -> list[Any]:
            results = as_list(declaration.run_real(_wrapped(args, given)))
            for position, wrapper in enumerate(returned):
                results[position] = _parts_as_planned(outer, results[position], wrapper)
            return _spread(results)

        def fake(args: Sequence[Any]) -> list[Any]:
            results = as_list(declaration.run_fake(_wrapped(args, given)))
            return _spread([_empty_parts(*pair) for pair in zip(results, returned, strict=True)])

        local.below_autograd(real, fake)
        return local.operator


def _wrappers_of_gradients(operator: Operator, gradient: GradientPlan, args: Operands) -> Wrappers:
    """Differentiate the body on fakes. The gradient of a replicated weight may be a partial sum."""
    plan, box = operator.plan, operator.box
    operands = gradient.split(args.pattern).operands
    like_operands = tuple(operands[index].wrapper for index in gradient.given)
    if not any(like_operands) or box.effects:
        return like_operands
    run = functools.partial(forward.run_functional, plan, run=plan.signature.run_body)
    with dispatch.outside_capture(), shapes.Sandbox().entered(), autocasting(plan.autocast):
        fakes = real_runs.made_up(args.pattern, variables_at(args.hints))
        _, grads, operands, extra = gradient.split(fakes)
        try:
            with dry_run_of(plan.signature, box.backward), torch.no_grad():
                if gradient.style == "registered":
                    found = backward.registered(gradient, grads, operands, extra)
                else:
                    found = differentiate(
                        run, operands, gradient.for_each_result(grads), gradient.inputs
                    )
        except Exception:  # It needs real values. Each real gradient is checked against this.
            return like_operands
    return tuple(
        like if found.get(index) is None else wrapper_of(found[index])
        for index, like in zip(gradient.given, like_operands, strict=True)
    )


# In a local overload, the first tensor of each wrapper takes its place, and the others come last.


def _count_extra(wrappers: Wrappers) -> int:
    return sum(len(wrapper.parts()) - 1 for wrapper in wrappers if wrapper)


def _spread(groups: Sequence[list[Any]]) -> list[Any]:
    return [*(group[0] for group in groups), *(part for group in groups for part in group[1:])]


def _unwrapped(values: Sequence[Any], wrappers: Wrappers) -> list[Any]:
    pairs = zip(values, wrappers, strict=True)
    return _spread([dispatch.plain_tensors([v]) if wrapper else [v] for v, wrapper in pairs])


def _wrapped(values: Sequence[Any], wrappers: Wrappers) -> list[Any]:
    extra = iter(values[len(wrappers) :])

    def wrap(first: Tensor, wrapper: Wrapper) -> Tensor:
        return wrapper.around(iter([first, *(next(extra) for _ in wrapper.parts()[1:])]))

    pairs = zip(values, wrappers, strict=False)
    return [wrap(value, wrapper) if wrapper else value for value, wrapper in pairs]


def _empty_parts(result: Any, wrapper: Wrapper | None) -> list[Any]:
    parts: list[TensorPattern] = wrapper.parts() if wrapper else []
    return [empty(part.sizes, part, part.order) for part in parts] or [result]


def _parts_as_planned(operator: Operator, result: Any, wrapper: Wrapper | None) -> list[Any]:
    """The tensors inside a result, made a compiler's to overwrite."""
    result = dispatch.waited(result)
    found = wrapper_of(result)
    if found is None and wrapper is None:
        return [result]
    if wrapper is None or not wrapper.fits(result):
        raise operator.box.error(
            f"returned {found or 'a plain tensor'} where its graph was compiled for "
            f"{wrapper or 'a plain tensor'}. Make every path return the same kind of tensor."
        )
    pairs = zip(dispatch.plain_tensors([result]), wrapper.parts(), strict=True)
    return [forward.private_with_order(part, planned.order) for part, planned in pairs]
