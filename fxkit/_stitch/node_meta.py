"""The entries of ``node.meta`` that a stitch writes."""

from __future__ import annotations

# Only while recording and assembling.

#: The ``Segment`` of the piece that the node will be in. ``None`` for one between pieces.
SEGMENT = "fxkit_segment"
#: The ``Checkpoint``s that the node lies in, outermost first.
CHECKPOINTS = "fxkit_checkpoints"
#: The node only reads something, and is dropped if nothing uses it.
IS_DISPOSABLE = "fxkit_is_disposable"
#: On a guard that holds one size to the example's: the node of that tensor.
FIXED_NODE = "fxkit_fixed_node"

# Also in the result.

#: What the node's value looked like on the example.
SKETCH = "fxkit_sketch"
#: The dimensions of the node's tensor that may have another size in another call. In the ``meta``
#: of ``Stitched.module``, a dict of those by the name of the value.
DYNAMIC_DIMS = "fxkit_dynamic_dims"
#: ``FIXED_NODE``, by the name of the value.
FIXED_VALUE = "fxkit_fixed_value"
#: On a guard: it holds what an operator assumed about sizes, and not what the model's code did.
FROM_OPERATOR = "fxkit_from_operator"
