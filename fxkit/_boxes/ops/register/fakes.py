"""The fake kernels, which make empty results from metadata and note what they have promised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.flatten.tree import UnflattenContext
from fxkit._boxes.ops.infer.inference import ANY_NEEDS, Inferred, infer_metadata
from fxkit._boxes.ops.infer.metadata import Leaf, Unknown, current_autocast, empty
from fxkit._boxes.ops.operator import Operator
from fxkit._boxes.ops.plan import GradientPlan, digest
from fxkit._boxes.ops.run.forward import unplanned_write
from fxkit._compat import dispatch, shapes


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


def backward(gradient: GradientPlan, args: Sequence[Any]) -> list[Tensor]:
    """The fake kernel of a backward operator."""
    operands = gradient.split(args).operands
    return [torch.empty_like(operands[index]) for index in gradient.given]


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
    if operator.shape_checks.add(metadata, inferred.operands):
        salt_caches(operator, inferred.operands.pattern, metadata)
    else:
        salt_caches(operator)


def salt_caches(operator: Operator, *facts: object) -> None:
    """Make the keys of the on-disk compile caches depend on these facts, and on all earlier ones.

    The caches know an operator by its name alone, but a graph depends on what was inferred for it.
    """
    if facts:
        operator.cache_salts.add(digest(*facts))
    dispatch.salt_compile_caches(f"fxkit {operator.op}", digest(sorted(operator.cache_salts)))
