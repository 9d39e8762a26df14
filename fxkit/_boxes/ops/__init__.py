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
