"""The one way from a callable and a call to an operator.

Each step stands only on those before it:

==========================  =================================================================
``definition``              a body with its options and its registered functions
``flatten``                 a call becomes a ``Signature`` and operands
``inference``               the body runs on fake operands, which gives its ``OutputMetadata``
``plan``                    that gives a ``Plan``, from which name and schema follow
``forward``, ``backward``   what the operator does on every step; for a pure box, its ``traces``
``define``                  the plan becomes an ``Operator`` in ``torch.library``, once
``calls``                   what a box, Dynamo (``under_dynamo``) and ``lower`` ask of all this
==========================  =================================================================
"""
