"""Call a box while nothing is capturing, with the gradient that it would have under a compiler.

For most boxes that is the body under plain autograd. A registered backward, a kernel or
``recompute=True`` takes an ``autograd.Function``, which also serves ``torch.func``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._compat import dispatch
from fxkit._operators import gradients
from fxkit._operators.gradients import Gradients, StateAtCall, devices_of, differentiate
from fxkit._operators.metadata import OutputMetadata, autocasting, current_autocast
from fxkit._operators.signature import Signature
from fxkit._operators.tree import SINGLE, Tree, UnflattenContext, flatten_result
from fxkit._state.isolation import RandomState, drawing_again


def call_eagerly(signature: Signature, operands: Sequence[Any]) -> Any:
    """Do what the body does, views and writes included, with the box's own gradient."""
    box = signature.box
    if box.backward is None and not box.kernels and not box.recompute:
        return signature.run_body(operands)
    is_transformed = dispatch.in_functorch() or dispatch.in_forward_ad()
    if is_transformed and box.backward is None:
        return signature.run_body(operands)
    needs_gradient = torch.is_grad_enabled() and dispatch.any_requires_grad(*operands)
    if not is_transformed and not needs_gradient:
        return run_fastest(signature, operands)
    call = _EagerCall(signature, operands)
    leaves = _OwnGradient.apply(call, *operands)
    return call.result.build(UnflattenContext(leaves))


class _EagerCall:
    """What backward needs to know about one call, but for its tensors."""

    def __init__(self, signature: Signature, operands: Sequence[Any]) -> None:
        self.signature = signature
        self.result: Tree = SINGLE
        self.needs = [index for index in signature.tensors if operands[index].requires_grad]
        #: The gradients come from running the body again, and not from a registered backward.
        self.runs_again = signature.box.backward is None
        if self.runs_again:
            self.generators, self.autocast = RandomState(devices_of(operands)), current_autocast()
            copies = gradients.with_own_buffers(signature, operands)
            #: Copies of the operands that the first run may write to.
            self.old_values = {
                i: copies[i] for i in signature.tensors if copies[i] is not operands[i]
            }
            for index in _known_writes(signature).difference(self.needs, self.old_values):
                self.old_values[index] = operands[index].clone()

    def forward(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The leaves of the result. A write that the gradients would miss is refused."""
        signature = self.signature
        watched = self.needs
        if self.runs_again:
            watched = [index for index in signature.tensors if index not in self.old_values]
        versions = [dispatch.version(operands[index]) for index in watched]
        self.state = StateAtCall(signature) if self.runs_again else None
        self.result, leaves = flatten_result(run_fastest(signature, operands))
        if self.state:
            self.state.finish()
        for index, old in zip(watched, versions, strict=True):
            if dispatch.version(operands[index]) != old:
                raise write_without_gradient(signature, index)
        return tuple(_as_output(leaf, operands) for leaf in leaves)

    def gradients(
        self, operands: list[Any], outputs: list[Any] | None, grads: Sequence[Any]
    ) -> Gradients:
        signature = self.signature
        if not self.runs_again:
            state = [index for index in self.needs if signature.form.is_state[index]]
            return gradients.from_registered(
                signature, operands, self.result, grads, outputs, state
            )
        if signature.box.effects:
            raise signature.box.error(
                "has effects, so its body cannot run again for its gradients."
            )
        if self.state:
            self.state.check()
        for index, old in self.old_values.items():
            operands[index] = old.clone()

        def run(inputs: Sequence[Any]) -> list[Any]:
            with autocasting(self.autocast):
                return flatten_result(signature.run_body(inputs))[1]

        with drawing_again(self.generators):
            return differentiate(run, operands, grads, self.needs)


def _known_writes(signature: Signature) -> set[int]:
    """The operands that inference has seen the body write to."""
    known = (found for entries in signature.metadata.values() for found in entries)
    return {i for found in known if isinstance(found, OutputMetadata) for i in found.written}


def write_without_gradient(signature: Signature, index: int) -> Exception:
    return signature.box.error(
        f"writes to {signature.form.names[index]}, and its gradient, which is registered or "
        "recomputed, cannot account for that. Write to a copy and return it."
    )


def _as_output(leaf: Any, operands: Sequence[Any]) -> Any:
    """A leaf of the result as ``_OwnGradient`` returns it.

    Autograd forbids writing to a view that a ``Function`` returns. So a view of anything but an
    operand is detached from its base.
    """
    if not isinstance(leaf, Tensor):
        return leaf
    base = dispatch.base_of(leaf)
    shared = any(
        isinstance(value, Tensor) and dispatch.base_of(value) is base for value in operands
    )
    return leaf.view_as(leaf) if shared else leaf.detach()


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _OwnGradient(torch.autograd.Function):
    """Runs a ``_EagerCall``. Its inputs are that call and the operands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Any, ...]:
        return inputs[0].forward(inputs[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        call, *operands = inputs
        ctx.call, ctx.count = call, len(operands)
        backward = call.signature.box.backward
        ctx.wants_output = backward is not None and gradients.wants_output(backward)
        if call.runs_again:
            operands = [None if i in call.old_values else v for i, v in enumerate(operands)]
        values = [*operands, *(output if ctx.wants_output else ())]
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        #: For each differentiable result, the arguments of `torch.zeros` that give one like it.
        ctx.floating = [
            {"size": x.shape, "dtype": x.dtype, "device": x.device} if _is_floating(x) else None
            for x in output
        ]
        ctx.set_materialize_grads(not call.runs_again)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = _OwnGradient.pull_back(ctx, grads)
        return None, *(found.get(index) for index in range(ctx.count))

    @staticmethod
    def pull_back(ctx: Any, grads: Sequence[Any]) -> Gradients:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        values = [other if tensor is None else tensor for tensor, other in saved]
        grads = [grad if like else None for grad, like in zip(grads, ctx.floating, strict=True)]
        outputs = values[ctx.count :] if ctx.wants_output else None
        call: _EagerCall = ctx.call
        return call.gradients(values[: ctx.count], outputs, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        """The forward derivative.

        Backward is linear in the gradient, so this is the backward of backward.
        """
        moving = {i: tangent for i, tangent in enumerate(tangents[1:]) if _is_floating(tangent)}

        def pull_back(*floating: Tensor) -> dict[int, Tensor]:
            given = iter(floating)
            found = _OwnGradient.pull_back(ctx, [like and next(given) for like in ctx.floating])
            grads = {i: grad for i, grad in found.items() if grad is not None and i in moving}
            if not all(grad.requires_grad for grad in grads.values()):
                raise ctx.call.signature.box.error(
                    "has no forward-mode derivative, because PyTorch cannot differentiate its "
                    "register_backward function. Write that function with PyTorch's operators."
                )
            return grads

        zeros = [torch.zeros(**like) for like in ctx.floating if like]
        grads, push_forward, *_ = torch.func.vjp(pull_back, *zeros)
        pushed = iter(push_forward({index: moving[index] for index in grads}))
        return tuple(like and next(pushed) for like in ctx.floating)


# Run a box by its kernel, or else by its body.


def run_fastest(signature: Signature, operands: Sequence[Any]) -> Any:
    """Run the kernel for the operands' device if there is one that accepts them, else the body."""
    if kernels := signature.box.kernels:
        devices = (operands[index].device.type for index in signature.tensors)
        device = next((device for device in devices if device != "cpu"), "cpu")
        if device in kernels:
            result = signature.run_registered(kernels[device], operands)
            if result is not NotImplemented:
                return result
    return signature.run_body(operands)
