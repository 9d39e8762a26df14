"""The placeholders of a stitch, and the guards on how it is called."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._compat.cpython.questions import compared_by_identity
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._graph.module import ROOT
from fxkit._graph.names import fresh_name
from fxkit._objects.structure import LITERALS, attributes_of, is_numpy_item, is_structure, items_of
from fxkit._stitch.node_meta import IS_DISPOSABLE
from fxkit._stitch.recording.recorder import Recorder
from fxkit._tracers.recording.signature import Signature
from fxkit._tracers.recording.tracked import Tracked

_FIX_FOR_SHAPES = "Stitch with dynamic=True, or again with an input like this one."
#: FX hands these to the code that it interprets, and the model may want to change its copy.
_MUTABLE_TYPES: dict[type, type] = {immutable_list: list, immutable_dict: dict}


class Inputs:
    """Gives the model its own copy of the example, with a node and guards for each part.

    A copy has a new identity, so an argument cannot be mistaken for a global or an attribute that
    is the same object in the example.
    """

    def __init__(self, recorder: Recorder, root: nn.Module) -> None:
        self._recorder, self._flat, self._root = recorder, recorder.flat, root
        #: The nodes of the tensor inputs, with the names that they have in ONNX.
        self.names: dict[fx.Node, str] = {}
        #: The copies of the example's lists, dicts and objects, by ``id``.
        self.tracked: dict[int, Tracked] = {}
        self._examples: dict[fx.Node, Tensor] = {}
        #: The copy of each part of the example and its node, by the ``id`` of the original.
        self._copies: dict[int, tuple[Any, fx.Node]] = {}

    def add(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Add the placeholders and their guards, and return the arguments for the model."""
        flat, signature = self._flat, Signature(forward, kwargs)
        given = signature.bind(args, kwargs)
        flat.graph.set_codegen(signature.codegen(kwargs, len(args)))
        nodes = [
            flat.graph.create_node("placeholder", slot.target, slot.default_args)
            for slot in signature.slots
        ]
        for slot, node in zip(signature.slots, nodes, strict=True):
            flat.guard(node, *slot.kind_guard(given), f"The argument {slot.target}")
            if slot.name in given:
                given[slot.name] = self._copy(given[slot.name], node, slot.name)
                if slot.is_variadic:  # The caller has no such object for the model to change.
                    self.tracked.pop(id(given[slot.name]), None)
        #: The guards that only a whole run can call for go after this node.
        self._grad_mode = flat.add(torch.is_grad_enabled)
        self._grad_mode.meta[IS_DISPOSABLE] = True
        model_args, model_kwargs = signature.call(given, len(args))
        return tuple(model_args), model_kwargs

    def _copy(self, value: Any, node: fx.Node, name: str) -> Any:
        """The model's copy of one part of the example, which the user calls ``name``."""
        where = f"The argument {name}"
        if isinstance(value, LITERALS):
            return value
        if id(value) in self._copies and not isinstance(value, tuple):
            copy, earlier = self._copies[id(value)]
            self._flat.guard(node, "identity", earlier, where)
            return copy
        if isinstance(value, Tensor):
            copy = self._copy_tensor(value, node, name)
        elif is_structure(value):
            copy = self._copy_structure(value, node, name)
        else:
            copy = value
            self._flat.guard(node, "value" if is_numpy_item(value) else "identity", value, where)
        self._copies[id(value)] = copy, node
        return copy

    def _copy_structure(self, value: Any, node: fx.Node, name: str) -> Any:
        items, attributes = items_of(value), attributes_of(value)
        for key in items if isinstance(items, dict) else range(len(items or ())):
            if not isinstance(items[key], LITERALS):
                item = self._flat.add_item(node, key)
                items[key] = self._copy(items[key], item, f"{name}[{key!r}]")
        for key, attribute in attributes.items():
            if not isinstance(attribute, LITERALS):
                member = self._flat.add(runtime.member, node, key)
                attributes[key] = self._copy(attribute, member, f"{name}.{key}")
        copy = runtime.build(_MUTABLE_TYPES.get(type(value), type(value)), items, attributes)
        self.tracked[id(copy)] = Tracked(copy, node)
        return copy

    def _copy_tensor(self, tensor: Tensor, node: fx.Node, name: str) -> Tensor:
        flat, options, where = self._flat, self._recorder.options, f"The argument {name}"
        if options.inputs_require_grad and (tensor.is_floating_point() or tensor.is_complex()):
            copy = tensor.detach().requires_grad_().clone()
        elif type(tensor) not in (Tensor, nn.Parameter):
            copy = tensor  # A subclass may have attributes that a copy would lack.
        elif tensor.is_leaf:
            copy = tensor.detach().requires_grad_(tensor.requires_grad)
        else:
            copy = tensor.view_as(tensor)
        flat.bind(copy, node)
        identifier = re.sub(r"\W+", "_", name).strip("_")
        self.names[node] = fresh_name(identifier, lambda taken: taken in self.names.values())
        self._examples[node] = tensor
        flat.guard(node, "dtype", tensor.dtype, where)
        flat.guard(node, "device", tensor.device, where)
        if options.dynamic:
            self._recorder.sizes.mark_varying(copy)
            self._recorder.sizes.guard_rank(copy, where)
        else:
            flat.guard(node, "shape", tuple(tensor.shape), where, fix=_FIX_FOR_SHAPES)
        return copy

    # Guards that depend on what the model turned out to do.

    def guard_what_was_read(self, *, grad_mode: bool, attributes: dict[str, Tensor]) -> None:
        """Guard, at the start of the graph, the facts about the call that the model may have read.

        Args:
            grad_mode: Whether to guard ``torch.is_grad_enabled()``.
            attributes: The tensors whose shapes are to be guarded, by their path in the model.
        """
        flat = self._flat
        with flat.graph.inserting_before(self._grad_mode.next):
            if grad_mode:
                enabled = self._recorder.entry_modes.grad
                flat.guard(self._grad_mode, "value", enabled, "torch.is_grad_enabled()")
            if self._recorder.findings.may_read("training", users_only=False):
                mode = flat.add(runtime.mode_of, flat.add_attribute(ROOT))
                flat.guard(mode, "value", runtime.mode_of(self._root), "The model's mode")
            for path, tensor in attributes.items():
                where = f"The attribute {path}"
                flat.guard(flat.add_attribute(path), "shape", tuple(tensor.shape), where)
            self._guard_autocast()
            self._guard_requires_grad()
            self._guard_strides()
            self._guard_distinctness()

    def _guard_autocast(self) -> None:
        flat, tensors = self._flat, (*self._examples.values(), *self._root.parameters())
        devices = sorted({tensor.device.type for tensor in tensors})
        for device in filter(torch.amp.is_autocast_available, devices):
            dtype = self._recorder.entry_modes.autocast.get(device)
            is_on = flat.add(torch.is_autocast_enabled, device)
            flat.guard(is_on, "value", dtype is not None, f"torch.is_autocast_enabled({device!r})")
            if dtype is not None:
                flat.guard(flat.add(torch.get_autocast_dtype, device), "value", dtype, "Autocast")

    def _guard_requires_grad(self) -> None:
        """If Dynamo has dropped a backward, no tensor may start to need a gradient."""
        findings, flat = self._recorder.findings, self._flat
        is_read = findings.may_read("requires_grad")
        is_dropped = findings.dropped_backward and not self._recorder.options.inputs_require_grad
        for node, example in self._examples.items():
            if is_read or (is_dropped and not example.requires_grad):
                where = f"The argument {self.names[node]}"
                flat.guard(node, "requires_grad", example.requires_grad, where)
        for name, parameter in self._root.named_parameters():
            if findings.dropped_backward and not parameter.requires_grad:
                flat.guard(parameter, "requires_grad", False, f"The parameter {name}")

    def _guard_strides(self) -> None:
        findings, flat = self._recorder.findings, self._flat
        if not (findings.relies_on_strides or findings.may_read("stride", "is_contiguous")):
            return
        for node, example in self._examples.items():
            where = f"The argument {self.names[node]}, for its strides"
            if example.layout is not torch.strided:
                continue
            if self._recorder.options.dynamic and example.is_contiguous():
                flat.guard(flat.add("is_contiguous", node), "bool", True, where)
            else:
                flat.guard(flat.add("stride", node), "value", example.stride(), where)

    def _guard_distinctness(self) -> None:
        """Code that asks ``query is key`` has been told that two inputs are two objects."""
        compares_identities = any(
            is_user_file(code.co_filename) and compared_by_identity(code)
            for code in self._recorder.findings.codes.values()
        )
        if compares_identities and len(self._examples) > 1:
            where = "The tensor arguments, which the model compares with `is`"
            self._flat.guard((list(self._examples), []), "distinctness", True, where)
