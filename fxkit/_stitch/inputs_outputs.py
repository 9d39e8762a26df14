"""Where a call meets its caller: the arguments, the result, and what the model keeps."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._compat.modules import BUFFERS, CALL_HOOKS
from fxkit._errors import FxkitError, TraceError
from fxkit._graph import runtime
from fxkit._graph.module import ROOT
from fxkit._graph.runtime.guards import describe
from fxkit._objects.places import Entries, Place
from fxkit._objects.structure import LITERALS, attributes_of, is_numpy_item, is_structure, items_of
from fxkit._stitch.numbers import is_number
from fxkit._stitch.recorder import Recorder

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class Stored(NamedTuple):
    """An attribute that the call sets."""

    module: str
    name: str
    #: It held no tensor before, so nothing shows whether the next call would read it.
    is_new: bool


class Boundary:
    """Writes the two ends of a tape."""

    def __init__(self, recorder: Recorder, root: nn.Module, needs_gradients: bool) -> None:
        self._recorder, self._tape, self._root = recorder, recorder.tape, root
        self._needs_gradients = needs_gradients
        #: The model's tensor inputs, with the names that they have in ONNX.
        self.inputs: dict[fx.Node, str] = {}
        #: The tensors and computed numbers in its result, in order.
        self.results: list[fx.Node] = []
        self.stored: list[Stored] = []
        self._examples: dict[fx.Node, Tensor] = {}
        #: For each argument that is an object, the model's copy and its node, by the copy's id.
        self._objects: dict[int, tuple[Any, fx.Node, Any, dict[str, Any]]] = {}
        self._copies: dict[int, tuple[Any, fx.Node]] = {}
        #: The attributes that the call replaces with a tensor of another shape, as they were.
        self.resized: list[tuple[str, Tensor]] = []
        self._built: dict[int, Any] = {}

    # The arguments.

    def enter(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Make the placeholders and their guards, and return the arguments for the model."""
        bound = _bind(forward, args, kwargs)
        nodes, has_defaults = {}, False
        for name, parameter in bound.signature.parameters.items():
            stars = _STARS.get(parameter.kind, "")  # type: ignore[call-overload]
            has_defaults |= parameter.default is not parameter.empty
            default = parameter.default if type(parameter.default) in LITERALS else None
            nodes[name] = self._tape.graph.create_node(
                "placeholder", stars + name, (default,) if has_defaults and not stars else ()
            )
        for name, node in nodes.items():
            where = f"The argument {node.target}"
            if node.target != name:
                empty: Any = {} if str(node.target).startswith("**") else ()
                extras = bound.arguments.get(name, empty)
                self._tape.guard(node, "extras", describe(extras) if extras else "nothing", where)
            else:
                given = bound.arguments[name] if name in bound.arguments else node.args[0]
                self._tape.guard(node, "kind", describe(given), where)
            if name in bound.arguments:
                bound.arguments[name] = self._take(bound.arguments[name], node, name)
        self._start = self._tape.graph.call_function(torch.is_grad_enabled)
        given_names = [name for name in kwargs if name in nodes and nodes[name].target == name]
        by_name = {name: bound.arguments.pop(name) for name in given_names}
        return bound.args, bound.kwargs | by_name

    def _take(self, value: Any, node: fx.Node, name: str) -> Any:
        """A twin of an argument, so that it differs from a global that happens to be the same."""
        tape, where = self._tape, f"The argument {name}"
        if isinstance(value, LITERALS):
            return value
        if id(value) in self._copies and not isinstance(value, tuple):
            twin, earlier = self._copies[id(value)]
            tape.guard(node, "identity", earlier, where)
            return twin
        if isinstance(value, Tensor):
            twin = self._twin(value)
            tape.bind(twin, node)
            self.inputs[node], self._examples[node] = re.sub(r"\W+", "_", name).strip("_"), value
            for aspect in ("dtype", "device"):
                tape.guard(node, aspect, getattr(value, aspect), where)
            tape.guard(node, "shape", tuple(value.shape), where)
        elif is_structure(value):
            items, attributes = items_of(value), attributes_of(value)
            for key in items if isinstance(items, dict) else range(len(items or ())):
                if not isinstance(items[key], LITERALS):
                    part = str(key) if str(node.target).startswith("**") else f"{name}[{key!r}]"
                    items[key] = self._take(items[key], tape.item(node, key), part)
            for key, attribute in attributes.items():
                if not isinstance(attribute, LITERALS):
                    member = tape.add(runtime.member, (node, key))
                    attributes[key] = self._take(attribute, member, f"{name}.{key}")
            twin = runtime.build(_mutable_kind(value), items, attributes)
            if not str(node.target).startswith("*"):
                self._objects[id(twin)] = (twin, node, items_of(twin), attributes_of(twin))
        else:
            tape.guard(node, "value" if is_numpy_item(value) else "identity", twin := value, where)
        self._copies[id(value)] = twin, node
        return twin

    def _twin(self, tensor: Tensor) -> Tensor:
        if self._needs_gradients and (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.detach().requires_grad_().clone()
        if type(tensor) not in (Tensor, nn.Parameter):
            return tensor
        if tensor.is_leaf:
            return tensor.detach().requires_grad_(tensor.requires_grad)
        return tensor.view_as(tensor)

    def guard_what_was_read(self, grad_mode: bool, state_sizes: bool) -> None:
        """Guard the facts about the call that the code which ran may have looked at."""
        recorder, tape, graph = self._recorder, self._tape, self._tape.graph
        with graph.inserting_before(self._start.next):
            if grad_mode:
                tape.guard(self._start, "value", recorder.usual.grad, "torch.is_grad_enabled()")
            if "training" in recorder.names:
                mode = tape.add(runtime.mode_of, (tape.attribute(ROOT),))
                tape.guard(mode, "value", runtime.mode_of(self._root), "The model's mode")
            tensors = (*self._examples.values(), *self._root.parameters())
            for device in sorted({tensor.device.type for tensor in tensors}):
                if torch.amp.is_autocast_available(device):
                    self._guard_autocast(device)
            for node, example in self._examples.items():
                where = f"The argument {self.inputs[node]}"
                if "requires_grad" in recorder.user_names or self._lacks_gradient(example):
                    tape.guard(node, "requires_grad", example.requires_grad, where)
                if example.layout is torch.strided and (
                    recorder.relies_on_strides or {"stride", "is_contiguous"} & recorder.user_names
                ):
                    strides = tape.add("stride", (node,), op="call_method")
                    tape.guard(strides, "value", example.stride(), f"{where}, for its strides")
            for name, old in self.resized if state_sizes else ():
                tape.guard(graph.get_attr(name), "shape", tuple(old.shape), f"The attribute {name}")
            for name, parameter in self._root.named_parameters():
                if self._lacks_gradient(parameter):
                    tape.guard(parameter, "requires_grad", False, f"The parameter {name}")

    def _lacks_gradient(self, tensor: Tensor) -> bool:
        """Whether a backward that Dynamo dropped would be missed if the tensor had a gradient."""
        was_given_one = self._needs_gradients and not isinstance(tensor, nn.Parameter)
        return self._recorder.dropped_backward and not (tensor.requires_grad or was_given_one)

    def _guard_autocast(self, device: str) -> None:
        tape, dtype = self._tape, self._recorder.usual.autocast.get(device)
        is_on = tape.add(torch.is_autocast_enabled, (device,))
        tape.guard(is_on, "value", dtype is not None, f"torch.is_autocast_enabled({device!r})")
        if dtype is not None:
            tape.guard(tape.add(torch.get_autocast_dtype, (device,)), "value", dtype, "Autocast")

    # The result.

    def leave(self, result: Any, changes: list[Place]) -> None:
        """Write back what the call changed, and return its result."""
        returned = self._rebuilt(result, self.results)
        for twin, node, items, attributes in self._objects.values():
            now = attributes_of(twin)
            changed = {k: v for k, v in now.items() if not _is_same(v, attributes.get(k, now))}
            deleted = [name for name in attributes if name not in now]
            new_items = None if _is_same(items_of(twin), items) else items_of(twin)
            if changed or deleted or new_items is not None:
                parts = self._rebuilt(new_items, []), self._rebuilt(changed, [])
                self._tape.add(runtime.refill, (node, *parts, deleted))
        for place in changes:
            self._keep(place)
        self._tape.add("output", (returned,), op="output")

    def _keep(self, place: Place) -> None:
        owner = place.owner
        tables = vars(owner) if owner is not None else {}
        if any(place.holder is tables.get(name) for name in CALL_HOOKS):
            return  # Libraries install their hooks during the first call.
        if isinstance(place.holder, torch.Generator):
            return
        is_attribute = place.holder is tables or place.holder is tables.get(BUFFERS)
        if not (is_attribute and isinstance(place, Entries)):
            raise _unreplayable(place.label)
        path = next((path for path, one in self._root.named_modules() if one is owner), None)
        for name in place.changed_keys():
            old, new = place.saved.get(name), place.holder.get(name)
            if _is_same(old, new):
                continue
            sources: list[fx.Node] = []
            value = self._rebuilt(new, sources)
            if not sources and old is None:
                continue  # A fact that is looked up once.
            if path is None or not sources or isinstance(new, nn.Parameter):
                raise _unreplayable(f"{type(owner).__name__}.{name}")
            self._tape.add(runtime.store, (owner, name, value))
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape != new.shape:
                self.resized.append((f"{path}.{name}".lstrip("."), old))
            is_new = not isinstance(old, Tensor) and _depends_on_input(sources)
            self.stored.append(Stored(path, name, is_new))

    def _rebuilt(self, value: Any, sources: list[fx.Node]) -> Any:
        """What stands for a value in the graph. Its tensors and numbers go into ``sources``."""
        if is_number(value) or isinstance(value, Tensor):
            sources.append(self._tape.argument(value))
            return sources[-1]
        if not is_structure(value) or isinstance(value, torch.Size):
            return value
        items, attributes = items_of(value), attributes_of(value)
        if isinstance(items, dict):
            items = {key: self._rebuilt(item, sources) for key, item in items.items()}
        elif items is not None:
            items = [self._rebuilt(item, sources) for item in items]
        if type(value) in (tuple, list, dict) and id(value) not in self._objects:
            return type(value)(items)
        # A model output is both a dict and a dataclass, whose tensors count once.
        noted = sources if items is None else []
        if id(value) not in self._built:
            self._built[id(value)] = value  # An object that holds itself stays as it is.
            attributes = {name: self._rebuilt(one, noted) for name, one in attributes.items()}
            self._built[id(value)] = (
                self._objects[id(value)][1]
                if id(value) in self._objects
                else self._tape.add(runtime.build, (type(value), items, attributes))
            )
        return self._built[id(value)]


def _bind(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        signature = inspect.signature(forward)
    except ValueError:  # A built-in.
        signature = inspect.signature(lambda *args, **kwargs: None)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise FxkitError(f"The example does not fit the model's arguments: {error}.") from None


def _mutable_kind(value: Any) -> type:
    """FX hands its own frozen lists and dicts to the code that it interprets."""
    kind = type(value)
    return kind.__base__ if kind.__name__.startswith("immutable_") else kind  # type: ignore[return-value]


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return _is_same([*old.items()], [*new.items()])
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) in LITERALS and bool(old == new)


def _depends_on_input(nodes: list[fx.Node]) -> bool:
    pending, seen = list(nodes), set(nodes)
    while pending:
        node = pending.pop()
        if node.op == "placeholder":
            return True
        pending += (fresh := set(node.all_input_nodes) - seen)
        seen |= fresh
    return False


def _unreplayable(what: str) -> TraceError:
    return TraceError(
        f"Cannot stitch: the model changes {what}, which a graph cannot replay.\n"
        "Keep that state in a buffer, or change it in a box with effects=True."
    )
