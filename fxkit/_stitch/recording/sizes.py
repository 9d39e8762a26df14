"""Which tensors can have another shape in another call, and the guards that this calls for.

Such a tensor *varies*. Without ``dynamic=True`` the inputs are guarded to the example's shapes, so
only a result such as ``x[mask]`` varies, and its whole shape is guarded as soon as Python or Dynamo
looks at it. With ``dynamic=True`` the inputs vary too. Python then gets traced numbers for sizes,
and each of Dynamo's conditions on sizes becomes a guard.
"""

from __future__ import annotations

import traceback
from typing import Any

from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._compat.dispatch import version
from fxkit._compat.stitching.shape_guards import Condition, FrameShapes, Origin, Size
from fxkit._errors import is_user_file, user_line
from fxkit._stitch.node_meta import DYNAMIC_DIMS, FIXED_NODE, FROM_OPERATOR
from fxkit._stitch.recording.flat_graph import FlatGraph
from fxkit._stitch.recording.numbers import TracedNumber

_FIX_FOR_ONE = (
    "As in torch.compile, a size that is 0 or 1 in the example stays fixed. "
    "Stitch an example in which it is larger."
)


class Sizes:
    """Knows the tensors that vary, and guards what is assumed about them."""

    def __init__(self, flat: FlatGraph, dynamic: bool) -> None:
        self._flat, self.dynamic = flat, dynamic
        #: Each tensor that varies, with the line that made it.
        self._varying: Any = WeakIdKeyDictionary()
        #: The traced number that each carrier holds as its size. See ``TracedNumber.carrier``.
        self._carried: Any = WeakIdKeyDictionary()
        #: The tensors whose shapes Python or Dynamo may have looked at.
        self._looked_at: Any = WeakIdKeyDictionary()
        self._guarded: set[Any] = set()

    def mark_varying(self, tensor: Tensor) -> None:
        """Note that a tensor, which has its node by now, may have another shape in another call."""
        self._varying[tensor] = user_line()
        node = self._flat.node_of(tensor)
        if self.dynamic and node is not None and not tensor.is_nested:
            node.meta[DYNAMIC_DIMS] = {dim for dim, size in enumerate(tensor.shape) if size > 1}

    def varies(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._varying

    def note_number(self, number: TracedNumber) -> None:
        if number.carrier.ndim:
            self._carried[number.carrier] = number.fx_node

    def carried_node(self, tensor: Tensor) -> fx.Node | None:
        """The node of the number that this tensor carries as its size, if it is a carrier."""
        node: fx.Node | None = self._carried.get(tensor)
        return node

    def note_look(self, tensor: Tensor) -> None:
        self._looked_at[tensor] = True

    def was_looked_at(self, tensor: Tensor) -> bool:
        return tensor in self._looked_at

    # Guards.

    def guard_shape(self, tensor: Tensor) -> None:
        """Guard the whole shape of a tensor if it varies, which it then does no more."""
        if self.varies(tensor):
            self._flat.guard(tensor, "shape", tuple(tensor.shape), self._varying.pop(tensor))

    def guard_all_shapes(self) -> None:
        for tensor in list(self._varying):
            self.guard_shape(tensor)

    def guard_rank(self, tensor: Tensor, where: str = "") -> None:
        """Guard the number of dimensions of a tensor if it varies, as after ``squeeze()``."""
        if self.varies(tensor) and self._is_new(self._key(tensor), "ndim"):
            node, within = self._flat.node_of(tensor), self._flat.open_eager_segment
            where = where or f"The tensor {node}, made at\n{self._varying[tensor]}"
            self._flat.guard(node, "ndim", tensor.ndim, where, within=within)

    def guard_frame(self, shapes: FrameShapes) -> None:
        """Guard what Dynamo has assumed about the tensors that it compiled a frame for."""
        for tensor in shapes.tensors:
            self.note_look(tensor)
            if self.dynamic:
                self.guard_rank(tensor)
            else:
                self.guard_shape(tensor)
        if self.dynamic:
            for size in shapes.static:
                self._guard_size(size, Origin())
            for condition in shapes.conditions():
                if fixed := condition.fixes():
                    self._guard_size(fixed, condition.origin)
                else:
                    self._guard_condition(condition)

    def _guard_size(self, size: Size, origin: Origin) -> None:
        if not self._can_change(size) or not self._is_new(self._key(size.tensor), size.dim):
            return
        where = _where(f"the size {self._name_of(size)}", origin)
        options: dict[str, Any] = {"fix": _FIX_FOR_ONE} if size.value < 2 else {}
        guard = self._flat.guard(self._read(size), "value", size.value, where, **options)
        guard.meta[FROM_OPERATOR] = origin.is_operator
        node = guard.meta[FIXED_NODE] = self._flat.node_of(size.tensor)
        assert node is not None
        node.meta.get(DYNAMIC_DIMS, set()).discard(size.dim)

    def _guard_condition(self, condition: Condition) -> None:
        sizes = [size for size in condition.sizes.values() if self._can_change(size)]
        text = condition.text(self._name_of)
        if not sizes or not self._is_new(text, frozenset(self._key(s.tensor) for s in sizes)):
            return

        def value_of(size: Size) -> fx.Node | int:
            return self._read(size) if self._can_change(size) else size.value

        holds = condition.evaluate(value_of, self._flat.add)
        guard = self._flat.guard(holds, "bool", True, _where(text, condition.origin))
        guard.meta[FROM_OPERATOR] = condition.origin.is_operator

    def _can_change(self, size: Size) -> bool:
        return self.varies(size.tensor) or (size.dim == 0 and size.tensor in self._carried)

    def _read(self, size: Size) -> fx.Node:
        """A node for the size, outside any piece."""
        node = self._flat.node_of(size.tensor)
        return self.carried_node(size.tensor) or self._flat.add("size", node, size.dim)

    def _name_of(self, size: Size) -> str:
        if not self._can_change(size):
            return str(size.value)
        node = self._flat.node_of(size.tensor)
        return str(node) if size.tensor in self._carried else f"{node}.size({size.dim})"

    def _key(self, tensor: Tensor) -> tuple[fx.Node | None, int]:
        """It has the version in it, because a call such as ``unsqueeze_`` changes the shape."""
        return self._flat.node_of(tensor), version(tensor)

    def _is_new(self, *guard: object) -> bool:
        """Whether no such guard has been asked for yet."""
        is_new = guard not in self._guarded
        self._guarded.add(guard)
        return is_new


def _where(subject: str, origin: Origin) -> str:
    """The place for a guard's message: the user's line if Dynamo knew it, and what it relies on."""
    frames = [frame for frame in origin.stack if is_user_file(frame.filename)]
    plain = [(frame.filename, frame.lineno or 0, frame.name, frame.line) for frame in frames[-1:]]
    line = "".join(traceback.format_list(plain))
    return f"{line}  The model relies on {subject}."
