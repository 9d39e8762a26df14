"""Make an ONNX file fail on the inputs that it would be wrong for, and refuse what it cannot hold.

ONNX has no assertion, and a runtime drops a node that no output needs. So a guard becomes an index
into the graph's first output, which is out of range when the guard fails::

    check(ok, "x.sum() > 0")     ->     y = Gather(Unsqueeze(y), Gather([0], Cast(Not(ok))))

The inner ``Gather`` is named after the guard's message, which the runtime's error then shows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram

from fxkit._compat import exporters as exporter
from fxkit._compat.dispatch import aten
from fxkit._errors import FxkitError, TraceError
from fxkit._export.export import plain_text
from fxkit._graph.outline import INPUTS, reachable
from fxkit._graph.runtime import check_op

#: The key, in the ``metadata_props`` of a node that fails, of its message.
MESSAGE_KEY = "fxkit.check"


def keep_assertions(module: fx.GraphModule) -> None:
    """Add a guard beside each of PyTorch's assertions that the exporter would drop."""
    for node in list(module.graph.nodes):
        # The others on numbers are bounds that the export has derived, such as `u0 >= 0`.
        fixes_a_number = node.target is aten._assert_scalar.default and "Eq(" in str(node.args[1])
        if fixes_a_number or node.target in (aten._assert_async.default, aten._assert_async.msg):
            ok, message = (*node.args, "An assertion has failed.")[:2]
            with module.graph.inserting_before(node):
                if fixes_a_number:
                    to_tensor = aten.scalar_tensor.default
                    ok = module.graph.call_function(to_tensor, (ok,), {"dtype": torch.bool})
                module.graph.call_function(check_op, (ok, message, True)).meta = dict(node.meta)


def tie_checks_to_output(program: ExportedProgram, module: fx.GraphModule) -> exporter.Translations:
    """Pass a graph's first output through each of its guards. Returns their translations."""
    translations: exporter.Translations = {}
    output = module.graph.output_node()
    for check in module.graph.find_nodes(op="call_function", target=check_op):
        specs = program.graph_signature.output_specs if module is program.graph_module else None
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        position = next(
            (
                at
                for at, node in enumerate(results)
                if isinstance(node, fx.Node)
                and isinstance(node.meta.get("val"), torch.Tensor)
                and (specs is None or specs[at].kind.name == "USER_OUTPUT")
            ),
            None,
        )
        if position is None:
            raise FxkitError(f"A check needs a tensor among the results.\n{check.args[1]}")
        translate, result = _failing_unless(plain_text(str(check.args[1]))), results[position]
        with module.graph.inserting_before(output):
            results[position] = module.graph.call_function(translate, (result, check.args[0]))
        results[position].meta = dict(result.meta)
        if specs is not None:
            specs[position].arg = type(specs[position].arg)(results[position].name)
        output.args, translations[translate] = (tuple(results),), translate
        module.graph.erase_node(check)
    return translations


def _failing_unless(message: str) -> Callable[..., Any]:
    def checked(value, ok):  # type: ignore[no-untyped-def]  # The exporter would parse annotations.
        from onnxscript import opset18 as op

        has_failed = op.Not(
            op.Cast(op.Reshape(ok, op.Constant(value_ints=[1])), to=ir.DataType.BOOL)
        )
        zero = op.Constant(value_ints=[0])
        index = op.Gather(zero, op.Cast(has_failed, to=ir.DataType.INT64))
        index.producer().metadata_props[MESSAGE_KEY] = message
        return op.Gather(op.Unsqueeze(value, zero), op.Squeeze(index))

    return checked


def refuse_lost_updates(program: ExportedProgram) -> list[str]:
    """Refuse the update of a weight that a result depends on. Returns the names of the others.

    That includes batch norm in training, to which the exporter would give its running statistics.
    """
    signature, nodes = program.graph_signature, program.graph.nodes
    ends = (n for n in nodes if n.name in signature.user_outputs or n.target is check_op)
    weights = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
    updated = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    for name in {weights.get(node.name) for node in reachable(ends, INPUTS)}.intersection(updated):
        raise TraceError(
            f"The model updates its buffer {name} and computes with it, and an ONNX file keeps no "
            "state. Call eval(), or pass that tensor as an argument, and export with dynamic=True "
            "or return it."
        )
    return [*updated, *signature.user_inputs_to_mutate.values()]
