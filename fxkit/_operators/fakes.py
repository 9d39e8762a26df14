"""The fake kernels, which make empty results from metadata and note what they have promised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._compat import dispatch, shapes
from fxkit._compat.backends import of_this_compilation, recompile_unless
from fxkit._operators.backward import empty_residual
from fxkit._operators.forward import unplanned_write
from fxkit._operators.inference import ANY_NEEDS, Inferred, infer_metadata
from fxkit._operators.metadata import (
    Leaf,
    OutputMetadata,
    Unknown,
    current_autocast,
    empty,
    variables_at,
)
from fxkit._operators.operator import Operator
from fxkit._operators.plan import GradientPlan, Plan, digest
from fxkit._operators.replicas import Replica
from fxkit._operators.signature import Signature
from fxkit._operators.traces import warn_not_compiled
from fxkit._operators.tree import UnflattenContext, subtrees


def forward(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    """The fake kernel of a functional operator."""
    plan = operator.plan
    inferred = infer_metadata(
        plan.signature, operands, ANY_NEEDS, plan.autocast or current_autocast()
    )
    metadata, seen = inferred
    for condition in metadata.conditions:
        shapes.assume(shapes.evaluate(condition, seen.values))
    promise(operator, inferred)
    unknowns: dict[Unknown, Any] = {}

    def number(formula: Any, kind: str) -> Any:
        if not isinstance(formula, Unknown):
            return shapes.evaluate(formula, seen.values)
        mode = dispatch.fake_mode()
        if mode is None or mode.shape_env is None:
            raise operator.box.error(
                "returns a size or number that depends on values, which this capture cannot "
                "express. Use torch.compile, torch.export or aot_graphs."
            )
        if formula not in unknowns:
            unknowns[formula] = shapes.unknown_number(mode, kind)
        return unknowns[formula]

    def output(index: int) -> Any:
        if index >= plan.result_count:
            old = operands[plan.written[index - plan.result_count]]
            return empty(old.shape, old, plan.outputs[index].order)
        leaf = metadata.leaves[index]
        if leaf.kind != "Tensor":
            # Dynamo takes no plain number from an operator.
            value = leaf.sizes[0]
            return number(value if shapes.is_formula(value) else Unknown(f"#{index}"), leaf.kind)
        order = plan.outputs[index].order
        if order is not None and len(order) != len(leaf.sizes):
            raise operator.box.error("was captured for operands of another rank. Capture it again.")
        return empty([number(size, "size") for size in leaf.sizes], leaf, order)

    return [output(index) for index in plan.returned]


def made_up_result(signature: Signature, operands: Sequence[Any]) -> Any:
    """Zeros in the shape of a result, for a box with effects that must not run now."""
    metadata = infer_metadata(signature, operands, ANY_NEEDS, current_autocast()).metadata
    # Zero times the inputs keeps the result in the autograd graph, as the real one may be.
    floating = [operands[i] for i in signature.tensors if operands[i].is_floating_point()]
    link = sum(tensor.flatten()[:0].sum() for tensor in floating if tensor.requires_grad)

    def made_up(leaf: Leaf) -> Any:
        sizes = [shapes.LIKELY_SIZE if isinstance(size, Unknown) else size for size in leaf.sizes]
        if leaf.kind != "Tensor":
            return {"SymInt": int, "float": float, "bool": bool}[leaf.kind](sizes[0])
        zeros = empty(sizes, leaf, leaf.order).zero_()
        return zeros.add_(link) if leaf.is_floating else zeros

    return metadata.result.build(UnflattenContext(list(map(made_up, metadata.leaves))))


def residuals(gradient: GradientPlan, operands: Sequence[Any]) -> list[Tensor]:
    """What the fake kernel of a training overload returns after the results."""
    if gradient.halves is None:
        return [empty_residual(gradient.forward)]
    return _like(gradient.halves.residuals, gradient.halves.sizes_in(operands))


def backward(gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    """The fake kernel of a backward operator."""
    _, _, operands, extra = gradient.split(args)
    if gradient.halves is None:
        return [torch.empty_like(operands[index]) for index in gradient.given]
    return _like(gradient.halves.gradients, extra[len(gradient.halves.saved) :])


def _like(leaves: Sequence[Leaf], sizes: Sequence[Any]) -> list[Tensor]:
    values = variables_at(sizes)
    return [empty([shapes.evaluate(n, values) for n in x.sizes], x, x.order) for x in leaves]


def promise(operator: Operator, inferred: Inferred) -> None:
    """Make sure that the operator fits these operands, and check its results from now on."""
    plan, metadata = operator.plan, inferred.metadata
    if metadata.result != plan.result:
        raise operator.box.error(
            "returns another structure for these operands than its operator was defined for. "
            "Lower or export again with an example of this call."
        )
    for index in set(metadata.written) - {*plan.written, *plan.mutated}:
        raise unplanned_write(plan, index)
    promised = operator.shape_checks.add(metadata, inferred.operands)
    operator.checks_reads |= any(
        old.reads and old.reads.changes(plan.signature.roots) for old in operator.shape_checks.made
    )
    salt_caches(operator, inferred.operands.pattern, metadata)
    if dispatch.in_torch_compile() or operator.box.compile:
        is_plain = not (inferred.operands.wrappers or promised.seen.unguarded)
        promised.may_trace |= (
            promised.trace is None and is_plain and is_worth_tracing(plan, metadata)
        )
    if operator.box.compile and metadata.why_opaque:
        warn_not_compiled(operator.box.name, metadata.why_opaque)
    guard_reads(plan.signature, metadata)


def is_worth_tracing(plan: Plan, metadata: OutputMetadata) -> bool:
    """Whether the box is pure, and has no recurrent layer, which a trace would unroll."""
    kinds = [tree.kind for tree in subtrees(plan.signature.form) if isinstance(tree, Replica)]
    is_recurrent = any(issubclass(kind, torch.nn.RNNBase) for kind in kinds)
    is_needed = plan.signature.box.compile or metadata.draws
    return plan.is_pure and not metadata.why_opaque and (is_needed or not is_recurrent)


def guard_reads(signature: Signature, metadata: OutputMetadata) -> None:
    """Have ``torch.compile`` compile again when something changes that the body has read.

    From then on the box is opaque, so its body sees each change itself. Only a switch may change
    the form of its results, and is still guarded.
    """
    reads, unguarded = metadata.reads, frozenset(signature.changing)
    if reads is None or not dispatch.in_torch_compile():
        return

    key = *map(id, signature.roots), frozenset(reads.ran or ()), unguarded
    signatures = of_this_compilation().setdefault(key, [])  # Equal layers share one guard.
    signatures.append(signature)

    def holds() -> bool:
        if not (changes := reads.changes(signature.roots)):
            return True
        for each in signatures:
            each.changing.update(name for name, _ in changes)
        return all(name in unguarded and not isinstance(old, bool | None) for name, old in changes)

    recompile_unless(holds, f"the Python state that box {signature.box.name} reads", once_for=key)


def salt_caches(operator: Operator, *facts: object) -> None:
    """Make the keys of the on-disk compile caches depend on these facts.

    The caches know an operator by its name alone, but a graph depends on what was inferred for it.
    """
    if dispatch.in_torch_compile():
        salts = of_this_compilation().setdefault(operator, set())
        salts.add(digest(*facts))
        dispatch.salt_compile_caches(f"fxkit {operator.op}", digest(sorted(salts)))
