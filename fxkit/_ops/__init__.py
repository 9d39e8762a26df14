"""The one way from a callable and a call to an operator.

A call is flattened into a ``Signature`` and operands. A rehearsal gives a ``Rule`` for operands
like these, the rule gives a ``Plan``, and the plan is registered once as an ``Operator``. Only
``forward``, ``backward`` and ``eager`` run on every step.
"""

from fxkit._ops.definition import Definition
from fxkit._ops.eager import call_eagerly
from fxkit._ops.fakes import made_up_result
from fxkit._ops.operator import Operator, operands_of, operator_of
from fxkit._ops.register import call_captured, define
from fxkit._ops.signature import call_module, signature_of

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
