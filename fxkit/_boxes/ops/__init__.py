"""The one way from a callable and a call to an operator.

Each of these stands only on those before it:

================  ================================================================================
``definition``    a body with its options and its registered functions
``flatten``       a call becomes a ``Signature`` and operands
``infer``         the body runs on stand-ins for those, which gives its ``OutputMetadata``
``plan``          that gives a ``Plan``, from which the operator's name and schema follow
``run``           what the operator does on every step
``register``      the plan becomes an ``Operator`` in ``torch.library``, once
``calls``         what a box, Dynamo (``under_dynamo``) and ``lower`` ask of all this
================  ================================================================================
"""

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.signature import call_module, signature_of
from fxkit._boxes.ops.operator import Operator, operands_of, operator_of
from fxkit._boxes.ops.register.define import define
from fxkit._boxes.ops.run.eager import call_eagerly

__all__ = [
    "Definition",
    "Operator",
    "call_eagerly",
    "call_module",
    "define",
    "operands_of",
    "operator_of",
    "signature_of",
]
