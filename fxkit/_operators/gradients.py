"""A box's gradients, from its registered backward or from running its body again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._compat import dispatch
from fxkit._compat.autograd import detached
from fxkit._operators.signature import Signature
from fxkit._operators.tree import Tree, UnflattenContext, flatten_result
from fxkit._state.functions import signature_of_function
from fxkit._state.isolation import RandomState, drawing_again


@functools.lru_cache(maxsize=256)
def wants_output(backward: Callable[..., Any]) -> bool:
    """Whether a registered backward has the keyword-only parameter ``output``."""
    if not inspect.isfunction(backward) and not isinstance(backward, functools.partial):
        return False
    parameter = signature_of_function(backward).parameters.get("output")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def from_registered(
    signature: Signature,
    operands: Sequence[Any],
    result: Tree,
    grads: Sequence[Tensor | None],
    outputs: Sequence[Any] | None,
    needs: Sequence[int],
) -> Gradients:
    """Call the registered backward. What it leaves out of ``needs`` comes from the body."""
    box, form = signature.box, signature.form
    assert box.backward is not None
    extra = {} if outputs is None else {"output": result.build(UnflattenContext(outputs))}
    returned = signature.run_registered(
        box.backward, operands, result.build(UnflattenContext(grads)), **extra
    )
    found = _by_operand(signature, dispatch.tree_leaves(_in_order(returned, signature)))
    for index, grad in found.items():
        if grad is None:
            continue
        operand = operands[index]
        if not isinstance(grad, Tensor) or grad.shape != operand.shape:
            got = f"shape {tuple(grad.shape)}" if isinstance(grad, Tensor) else type(grad).__name__
            raise box.error(
                f"has a register_backward function that returns {got} for {form.names[index]}, "
                f"which has shape {tuple(operand.shape)}. Return a tensor of that shape, or None."
            )
        is_floating = operand.is_floating_point() or operand.is_complex()
        found[index] = grad.to(operand.dtype) if is_floating else None
    if rest := [index for index in needs if index not in found]:
        found |= _state_gradients(signature, operands, grads, rest)
    return found


def _in_order(returned: Any, signature: Signature) -> Any:
    """Put the gradients that a backward returns in a dict into the order of the argument's keys.

    Of several dicts with the same keys, the first goes with the first.
    """
    orders = list(signature.dict_keys)

    def arranged(value: Any) -> Any:
        if type(value) in (tuple, list):
            return list(map(arranged, value))
        if not isinstance(value, dict):
            return value
        fitting = (at for at, keys in enumerate(orders) if value.keys() <= set(keys))
        keys = list(value) if (at := next(fitting, None)) is None else orders.pop(at)
        return [arranged(value[key]) for key in keys if key in value]

    return arranged(returned) if orders else returned


def _by_operand(signature: Signature, returned: list[Any]) -> Gradients:
    """Match the gradients that a backward returns to the operands, by their number.

    There is one for each tensor argument. There may also be a ``None`` for each argument that is
    ``None``, or else one gradient for each of the module's parameters.
    """
    form = signature.form
    arguments = [index for index in signature.tensors if not form.is_state[index]]
    for slots in arguments, form.argument_slots(), arguments + form.parameter_slots():
        pairs = list(zip(slots, returned, strict=False))
        if len(slots) == len(returned) and all(g is None for slot, g in pairs if slot is None):
            return {slot: grad for slot, grad in pairs if slot is not None}
    if not arguments and returned == [None]:
        return {}
    names = ", ".join(form.names[index] for index in arguments)
    raise signature.box.error(
        f"has a register_backward function that returns {len(returned)} gradients. "
        f"Return one, or None, for each of its {len(arguments)} tensor arguments: {names}."
    )


def _state_gradients(
    signature: Signature, operands: Sequence[Any], grads: Sequence[Any], needs: Sequence[int]
) -> Gradients:
    """The gradients of parameters that a registered backward leaves out, from the body."""

    def refuse() -> Exception:
        names = ", ".join(signature.form.names[index] for index in needs)
        return signature.box.error(
            f"has a register_backward function that gives no gradient for {names}, and a body "
            "that cannot run twice to supply it. Return the gradients of the module's parameters "
            "after those of the arguments, or pass such tensors as arguments."
        )

    def run(inputs: Sequence[Any]) -> list[Any]:
        versions = [dispatch.version(inputs[index]) for index in signature.tensors]
        generators = RandomState(devices_of(inputs))
        leaves = flatten_result(signature.run_body(inputs))[1]
        wrote = versions != [dispatch.version(inputs[index]) for index in signature.tensors]
        if wrote or generators.has_moved():
            raise refuse()
        return leaves

    if signature.box.effects:
        raise refuse()
    with drawing_again(RandomState(devices_of(operands))):
        return differentiate(run, with_own_buffers(signature, operands), grads, needs)


def with_own_buffers(signature: Signature, operands: Sequence[Any]) -> list[Any]:
    """The operands with copies of the buffers, which running the body again must not update."""
    buffers = [i for i in signature.form.buffer_slots() if not operands[i].requires_grad]
    return [value.clone() if index in buffers else value for index, value in enumerate(operands)]


# Gradients from running a function again under autograd.


#: The gradients of a call's operands, by position.
Gradients = dict[int, Tensor | None]


def differentiate(
    run: Callable[[Sequence[Any]], Sequence[Any]],
    operands: Sequence[Any],
    grads: Sequence[Tensor | None],
    needs: Sequence[int],
) -> Gradients:
    """Call ``run`` and return the gradients of the operands in ``needs``.

    ``grads`` has one entry for each of its results. If autograd is on, the gradients are
    differentiable in their turn.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            _input(operand, index in needs, create_graph)
            if isinstance(operand, Tensor)
            else operand
            for index, operand in enumerate(operands)
        ]
        pairs = [
            (value, grad)
            for value, grad in zip(run(inputs), grads, strict=True)
            if grad is not None and value.requires_grad
        ]
    if not pairs or not needs:
        return {}
    values, grads = zip(*pairs, strict=True)
    wanted = [inputs[index] for index in needs]
    found = torch.autograd.grad(values, wanted, grads, allow_unused=True, create_graph=create_graph)
    return dict(zip(needs, found, strict=True))


def _input(tensor: Tensor, is_needed: bool, create_graph: bool) -> Tensor:
    if create_graph and tensor.requires_grad:
        return tensor.view_as(tensor)  # The same tensor may be two operands.
    return detached(tensor).requires_grad_(is_needed)


def devices_of(operands: Sequence[Any]) -> list[torch.device] | None:
    """The accelerators whose generators a body with these operands may draw from.

    As for a checkpoint, those are the operands' own. If none is on an accelerator, the body must
    name its devices itself, so the answer is ``None``, which stands for all that are in use.
    """
    devices = [operand.device for operand in operands if isinstance(operand, Tensor)]
    return [device for device in dict.fromkeys(devices) if device.type != "cpu"] or None


class StateAtCall:
    """The Python state that a body finds in a call, and must find again if it runs again."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._reads = signature, signature.state_now()
        self._own: set[str] = set()

    def finish(self) -> None:
        """Call this after the first run. What that has changed itself is no setting."""
        self._own = {name for name, _ in self._reads.changes(self._signature.roots)}

    def check(self) -> None:
        for name, _ in self._reads.changes(self._signature.roots):
            if name not in self._own:
                raise self._signature.box.error(
                    f"must run again for its gradients, and {name} has changed since the call. "
                    "Change it after backward, or pass it as an argument."
                )
