"""The one way from a callable and a call to an operator.

A call is flattened into a ``Signature`` and operands. Inference gives the ``OutputMetadata`` for
operands like these, that gives a ``Plan``, and the plan is registered once as an ``Operator``. Only
what is in ``run`` happens on every step.
"""

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.fakes import made_up_result
from fxkit._boxes.ops.flatten.signature import call_module, signature_of
from fxkit._boxes.ops.operator import Operator, operands_of, operator_of
from fxkit._boxes.ops.register import call_captured, define
from fxkit._boxes.ops.run.eager import call_eagerly

__all__ = [
    "Definition",
    "Operator",
    "call_captured",
    "call_eagerly",
    "call_module",
    "define",
    "made_up_result",
    "operands_of",
    "operator_of",
    "signature_of",
]
