"""The placeholders of a stitch, and the guards that every argument has."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._graph.names import fresh_name
from fxkit._graph.runtime.guards import describe
from fxkit._objects.structure import LITERALS, attributes_of, is_numpy_item, is_structure, items_of
from fxkit._stitch.node_meta import IS_DISPOSABLE
from fxkit._stitch.recording.flat_graph import FIX_FOR_PATHS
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

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._flat = recorder, recorder.flat
        #: The nodes of the tensor inputs, with the names that they have in ONNX.
        self.names: dict[fx.Node, str] = {}
        #: The copies of the example's lists, dicts and objects, by ``id``.
        self.tracked: dict[int, Tracked] = {}
        #: The example's own tensor for each of those nodes.
        self.examples: dict[fx.Node, Tensor] = {}
        #: The copy of each part of the example and its node, by the ``id`` of the original.
        self._copies: dict[int, tuple[Any, fx.Node]] = {}

    def add(
        self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Add the placeholders and their guards, and return the arguments for the model."""
        flat, given = self._flat, signature.bind(args, kwargs)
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
        #: It only marks the place for the guards that are known once the model has run.
        self.last_node = flat.add(runtime.keep)
        self.last_node.meta[IS_DISPOSABLE] = True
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
        elif type(value).__module__ == "numpy" and not is_numpy_item(value):
            raise TraceError(
                f"Cannot stitch: the argument {name} is a NumPy array, which no graph can follow. "
                "Pass a tensor."
            )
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

    def _copy_attributes(self, tensor: Tensor, copy: Tensor, node: fx.Node, name: str) -> None:
        """Give a tensor's copy what the model may look for on it: ``x.grad``, ``x.scale``."""
        if "grad" in self._recorder.questions.facts and tensor.is_leaf and tensor.grad is not None:
            copy.grad = tensor.grad.clone()
        for key, attribute in vars(tensor).items():
            if not key.startswith("_"):
                member = self._flat.add(runtime.member, node, key)
                self._flat.guard(member, "kind", describe(attribute), f"The argument {name}.{key}")
                setattr(copy, key, self._copy(attribute, member, f"{name}.{key}"))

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
        if copy is not tensor:
            self._copy_attributes(tensor, copy, node, name)
        flat.bind(copy, node)
        identifier = re.sub(r"\W+", "_", name).strip("_")
        self.names[node] = fresh_name(identifier, lambda taken: taken in self.names.values())
        self.examples[node] = tensor
        flat.guard(node, "dtype", tensor.dtype, where)
        flat.guard(node, "device", tensor.device, where)
        if options.dynamic:
            self._recorder.sizes.mark_varying(copy)
            self._recorder.sizes.guard_rank(copy, where)
        else:
            fix = FIX_FOR_PATHS if options.why_static else _FIX_FOR_SHAPES
            flat.guard(node, "shape", tuple(tensor.shape), where, fix=fix)
        return copy
