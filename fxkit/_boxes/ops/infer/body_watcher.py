"""See a body's writes, views and random draws as its operators go by."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.infer.metadata import Purity, ViewStep
from fxkit._compat import autograd, dispatch
from fxkit._compat.cpython.monitoring import unmonitored
from fxkit._compat.dispatch import OpOverload, storage_id
from fxkit._compat.watching import OperatorWatcher, call_draws, written_tensors
from fxkit._objects.structure import tensors_in

#: The plan of each of fxkit's own operators. A body may call other boxes.
PLANS: dict[OpOverload, Any] = {}
#: The names of the operators that raise for some values begin with these.
_MAY_FAIL = (
    "linalg",
    "_linalg",
    "cholesky",
    "_assert",
    "index",
    "gather",
    "embedding",
    "multinomial",
)


class BodyWatcher:
    """Notes what the operators of one run of a body do."""

    def __init__(self, signature: Signature, operands: Sequence[Any]) -> None:
        self._box = signature.box
        #: The operand that lies in each storage.
        self.operand_in = {storage_id(operands[index]): index for index in signature.tensors}
        #: The storages of the operands, and of all tensors that the body has made.
        self.known_storages = set(self.operand_in)
        #: The operands that the body has written to.
        self.written: set[int] = set()
        self.purity = Purity.PURE
        self.draws = False
        #: Why a replay of the operators would not be the body, if that shows in them.
        self.why_opaque = ""
        #: The operators that it has called and that raise for some values.
        self.may_fail: set[Any] = set()
        self._hooks = autograd.saved_tensor_hooks()
        #: It has drawn from a generator other than the global ones.
        self.has_own_generator = False
        #: For each view, by ``id``: itself, its base, and the step from the base to it.
        self.views: dict[int, tuple[Tensor, Tensor, ViewStep]] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return OperatorWatcher(self._call).in_this_thread()

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs)
        for tensor in written_tensors(op, args, kwargs):
            self._note_write(storage_id(tensor))
        purity, draws = _purity_of(op, args, kwargs)
        self.purity, self.draws = max(self.purity, purity), self.draws or draws
        if draws and dispatch.is_own_generator(kwargs.get("generator")):
            self.purity, self.has_own_generator = Purity.EFFECTS, True
        if str(op).removeprefix("aten.").startswith(_MAY_FAIL):
            self.may_fail.add(op)
        with unmonitored():
            result = op(*args, **kwargs)
        self.why_opaque = self.why_opaque or self._why_opaque(op, (args, kwargs), result)
        self._note_results(op, args, kwargs, result)
        return result

    def _why_opaque(self, op: Any, arguments: Any, result: Any) -> str:
        if op in PLANS and not (PLANS[op].is_pure or PLANS[op].is_composite):
            return "its body calls an opaque box"
        if autograd.saved_tensor_hooks() != self._hooks:
            return "its body saves tensors through hooks, as a checkpoint does"
        given = tensors_in(arguments)
        is_literal = op is torch.ops.aten.lift_fresh.default
        if not is_literal and any(map(dispatch.is_real_tensor, given)):
            return "its body reads a tensor that is none of its operands"
        if isinstance(result, Tensor) and any(t.ndim and t.device != result.device for t in given):
            return "its body moves a tensor to another device"
        return ""

    def _note_write(self, storage: int) -> None:
        if storage not in self.known_storages:
            raise self._box.error(
                "writes to a tensor that is neither an argument nor part of a module that it "
                "is given. Pass that tensor in, or declare the box with effects=True."
            )
        if storage in self.operand_in:
            self.written.add(self.operand_in[storage])

    def _note_results(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        has_several = isinstance(result, list | tuple)
        is_operator = isinstance(op, OpOverload)  # A higher-order operator has no tags.
        is_view = is_operator and op.is_view and op is not torch.ops.aten.lift_fresh.default
        for index, tensor in enumerate(result if has_several else [result]):
            if not isinstance(tensor, Tensor):
                continue
            if is_view:
                step = op, args[1:], kwargs, index if has_several else None
                self.views[id(tensor)] = tensor, args[0], step
            elif is_operator and torch.Tag.inplace_view in op.tags:
                self.views.pop(id(tensor), None)
            else:
                self.known_storages.add(storage_id(tensor))


def _purity_of(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Purity, bool]:
    """The purity of one call of an operator, and whether it draws random numbers."""
    if not isinstance(op, OpOverload):
        return Purity.OPAQUE, False  # A higher-order operator, whose functions are not watched.
    if op in PLANS:
        return PLANS[op].purity, PLANS[op].draws
    if dispatch.is_collective(op):
        # Compilers may drop an unused functional collective, in a box as they do outside.
        return (Purity.EFFECTS if op.namespace == "c10d" else Purity.OPAQUE), False
    return (Purity.RANDOM, True) if call_draws(op, args, kwargs) else (Purity.PURE, False)


class _Failure(torch.linalg.LinAlgError, IndexError):  # type: ignore[misc,name-defined]
    """What an operator may raise for the values that it is given."""


def catches_failure(call: Callable[[], object], operator: Any) -> bool:
    """Whether the call goes on, or raises something else, when this operator fails."""

    def fail(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is operator:
            raise _Failure
        return op(*args, **kwargs)

    try:
        with OperatorWatcher(fail).in_this_thread():
            call()
    except Exception as error:
        return not isinstance(error, _Failure)
    return True
