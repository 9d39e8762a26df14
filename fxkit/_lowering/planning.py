"""Decide which operator a node becomes."""

from __future__ import annotations

import contextlib
import inspect
import operator
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops import operator_of
from fxkit._boxes.ops.flatten.signature import FlatCall, Signature, flatten_call, shared_signature
from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import Assemble, Traced, Unsupported, flatten_result, number_kind
from fxkit._boxes.ops.infer.inference import NeedsRealInput, infer_metadata, needs_of
from fxkit._boxes.ops.infer.metadata import OutputMetadata
from fxkit._boxes.ops.plan import Plan, composite_plan, functional_plan
from fxkit._boxes.sketch import Sketch, sketch
from fxkit._boxes.targets import new_box, whole_call_box
from fxkit._compat import dispatch, shapes
from fxkit._compat.modules import is_plain_call
from fxkit._errors import LoweringError
from fxkit._graph.tags import OPAQUE, tags
from fxkit._stored import stored

_OPEN: Any = object()


class Lowering(NamedTuple):
    plan: Plan
    call: FlatCall
    #: Arguments that are nodes but were taken for a constant or for one form of container.
    assumed: dict[fx.Node, Any]
    #: What the operands were like, if their shapes are known. ``dissolve`` traces with such.
    sketches: tuple[Sketch, ...] | None


@stored("Method")
@dataclass(frozen=True)
class Method:
    """The body for a ``call_method`` node."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


def attribute(owner: Any, target: str) -> Any:
    return operator.attrgetter(target)(owner)


def is_selected(node: fx.Node, tag: str) -> bool:
    if not node.op.startswith("call_") or operator_of(node.target) or _is_plumbing(node.target):
        return False
    box = box_of(node)
    if tag in tags(node) or (box is not None and tag in box.tags):
        return True
    if tag != OPAQUE:
        return False
    if node.op == "call_module":
        leaf = attribute(node.graph.owning_module, str(node.target))
        is_stock = type(leaf).__module__.startswith(("torch.nn", "torch.ao.nn"))
        return not is_stock and not isinstance(leaf, fx.GraphModule)
    home = getattr(node.target, "__module__", None) or ""
    return bool(node.meta.get("is_wrapped")) and not home.startswith(
        ("math", "builtins", "torch.fx")
    )


def _is_plumbing(target: Any) -> bool:
    """Guards, modes and the like mean something only in the graph itself."""
    home = getattr(target, "__module__", None) or ""
    return home.startswith(("fxkit._", "torch.ops.higher_order")) and not isinstance(target, Box)


class Planner:
    def __init__(self) -> None:
        self._boxes: dict[Any, Box[..., Any]] = {}
        #: The stand-ins for results whose type an annotation gave.
        self._annotated: dict[fx.Node, Any] = {}
        self._fakes: Any = None

    def from_values(
        self, node: fx.Node, value_of: Callable[[fx.Node], Any], *, has_shapes: bool = True
    ) -> Callable[[Any], Lowering | None]:
        """Look at the arguments, before the call changes them. The answer takes the result."""
        if not self._is_whole(node) and not _has_tensor(node, value_of):
            return lambda result: None

        def traced(one: fx.Node) -> Any:
            value = value_of(one)
            return Traced(value, one, varies=one.op != "get_attr" or type(value) is bool)

        with _at(node):
            box, module = self._box(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), traced)
            flattener = CallFlattener(live=box.effects, follow_modes=True)
            call = flatten_call(box, (*module, *args), dict(kwargs), flattener)
            signature = shared_signature(box, call.form)
            metadata = self._rule(signature, call) if has_shapes else None
        sketches = tuple(map(sketch, call.operands)) if has_shapes else None
        values = {one: value_of(one) for one in node.all_input_nodes if one.op != "get_attr"}
        assumed = {one: value for one, value in values.items() if not _is_operand(value)}

        def finish(result: Any) -> Lowering | None:
            with _at(node):
                plan = _plan(signature, call, metadata, result, node)
            gives_tensors = any(one.kind == "Tensor" for one in plan.outputs)
            if not (self._is_whole(node) or gives_tensors or (metadata and metadata.written)):
                return None
            # The plan outlives the example, whose tensors it should not keep.
            operands = [None if isinstance(one, Tensor) else one for one in call.operands]
            return Lowering(plan, call._replace(operands=operands), assumed, sketches)

        return finish

    def from_node(self, node: fx.Node) -> Lowering | None:
        """Plan from what an example tracer noted, or else from annotations."""
        inputs = [one for one in node.all_input_nodes if one.op != "get_attr"]
        if all(map(_is_sketched, inputs)) and (inputs or "fxkit_sketch" in node.meta):
            self._fakes = self._fakes or shapes.Sandbox().mode
            with self._fakes, torch.inference_mode(False):
                values = {one: _from_sketch(one) for one in inputs}
                result = node.meta["fxkit_sketch"].make() if "fxkit_sketch" in node.meta else _OPEN
            return self.from_values(node, lambda one: _or_attribute(values, one))(result)

        hints = self._hints(node)
        values = {one: self._stand_in(node, one, hints) for one in inputs}
        result = self._annotated[node] = _example_of(hints.get("return", _OPEN))
        if unknown := [one.name for one, value in values.items() if value is _OPEN]:
            raise _needs_example(node, f"the type of its argument {unknown[0]}")
        finish = self.from_values(node, lambda one: _or_attribute(values, one), has_shapes=False)
        return finish(result)

    @staticmethod
    def _is_whole(node: fx.Node) -> bool:
        """Whether it is a box or a leaf, and not arithmetic that happens to be tagged."""
        is_marked = OPAQUE in tags(node) or node.meta.get("is_wrapped")
        is_python = isinstance(node.target, types.FunctionType)
        return node.op == "call_module" or box_of(node) is not None or bool(is_marked and is_python)

    def _box(self, node: fx.Node) -> tuple[Box[..., Any], tuple[Traced, ...]]:
        """The node's box, and the module that it is called on."""
        box = box_of(node)
        if node.op != "call_module":
            target = Method(str(node.target)) if node.op == "call_method" else node.target
            if isinstance(target, types.MethodType) and box:
                return box, (Traced(target.__self__, target.__self__),)
            return box or self._shared(target, lambda: new_box(target, {})), ()
        leaf = attribute(node.graph.owning_module, str(node.target))
        module = (Traced(leaf, node.target),)
        has_own_forward = box is None and "forward" in vars(leaf)
        if has_own_forward or not is_plain_call(leaf):
            return self._shared((type(leaf), box), lambda: whole_call_box(leaf, box)), module
        return box or self._shared(type(leaf), lambda: new_box(type(leaf), {})), module

    def _shared(self, key: Any, make: Callable[[], Box[..., Any]]) -> Box[..., Any]:
        key = key if isinstance(key, typing.Hashable) else id(key)
        if key not in self._boxes:
            self._boxes[key] = make()
        return self._boxes[key]

    @staticmethod
    def _rule(signature: Signature, call: FlatCall) -> OutputMetadata | None:
        with contextlib.suppress(NeedsRealInput):  # It is raised again if the module is captured.
            return infer_metadata(
                signature, call.operands, needs_of(signature, call.operands), ()
            ).metadata
        return None

    def _hints(self, node: fx.Node) -> dict[str | int, Any]:
        """The annotations of the node's callable, by name and by position."""
        function: Any = node.target
        if node.op == "call_module":
            function = attribute(node.graph.owning_module, str(node.target)).forward
        try:
            signature = inspect.signature(function, eval_str=True)
        except (TypeError, ValueError, NameError):  # It is a built-in, or names a missing type.
            return {}
        hints: dict[str | int, Any] = {"return": signature.return_annotation}
        for position, (name, parameter) in enumerate(signature.parameters.items()):
            hints[name] = hints[position] = parameter.annotation
        return hints

    def _stand_in(self, node: fx.Node, given: fx.Node, hints: dict[str | int, Any]) -> Any:
        places: list[Any] = [*enumerate(node.args), *node.kwargs.items()]
        declared = [hints.get(key) for key, value in places if value is given]
        found = [
            self._annotated.get(given, _OPEN),
            *map(_example_of, [given.type or _OPEN, *declared]),
        ]
        return next((value for value in found if value is not _OPEN and value is not None), _OPEN)


def _plan(
    signature: Signature,
    call: FlatCall,
    metadata: OutputMetadata | None,
    result: Any,
    node: fx.Node,
) -> Plan:
    if metadata is not None:
        plan = functional_plan(signature, metadata, ())
        # A module's mode, or a switch that is an input, can turn on writes and views later.
        kinds = zip(call.form.kinds, call.paths, strict=True)
        has_switch = any(kind == "bool" and (path[0] or path[1:]) for kind, path in kinds)
        if plan.is_plain and not has_switch:
            return plan
        leaves = metadata.leaves[: plan.result_count]
        return composite_plan(signature, metadata.result, [leaf.kind for leaf in leaves])
    if result is _OPEN:
        raise _needs_example(node, "the type of its result")
    try:
        tree, values = flatten_result(result)
    except Unsupported as error:
        raise signature.box.error(f"returns {error}, which no operator can return.") from None
    return composite_plan(signature, tree, [number_kind(value) or "Tensor" for value in values])


def _example_of(annotation: Any) -> Any:
    """A value of the annotated type, if the annotation leaves nothing about its form open."""
    if annotation in (Tensor, nn.Parameter, "Tensor", "torch.Tensor"):
        return torch.empty(0)
    if annotation in (int, float, bool):
        return annotation()
    if annotation is None or annotation is type(None):
        return None
    parts = [_example_of(part) for part in typing.get_args(annotation)]
    is_closed = parts and all(part is not _OPEN for part in parts)
    return tuple(parts) if typing.get_origin(annotation) is tuple and is_closed else _OPEN


def _is_sketched(node: fx.Node) -> bool:
    if node.op == "get_attr" or "fxkit_sketch" in node.meta:
        return True
    builds = isinstance(node.target, type | Assemble) or _is_plumbing(node.target)
    return builds and all(map(_is_sketched, node.all_input_nodes))


def _from_sketch(node: fx.Node) -> Any:
    """A fake value for a node. One that only builds an object has no sketch, and is called."""
    if node.op == "get_attr":
        return _or_attribute({}, node)
    if "fxkit_sketch" in node.meta:
        return node.meta["fxkit_sketch"].make()
    args, kwargs = fx.map_arg((node.args, node.kwargs), _from_sketch)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _or_attribute(values: dict[fx.Node, Any], node: fx.Node) -> Any:
    return values[node] if node in values else attribute(node.graph.owning_module, str(node.target))


def _is_operand(value: Any) -> bool:
    return isinstance(value, Tensor | nn.Module) or number_kind(value) is not None


def _has_tensor(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> bool:
    """Whether a node may compute tensors, as opposed to picking one out of a container."""
    if node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node):
        return isinstance(value_of(node.args[0]), Tensor)
    values = dispatch.tree_leaves([value_of(one) for one in node.all_input_nodes])
    home = getattr(node.target, "__module__", None) or ""
    return home.startswith("torch") or any(isinstance(value, Tensor) for value in values)


def _needs_example(node: fx.Node, what: str) -> LoweringError:
    return LoweringError(
        f"Cannot lower the node {node.name}: neither tracing nor an annotation gives {what}. "
        "Pass an example, as in lower(module, args), or annotate the function."
    )


@contextlib.contextmanager
def _at(node: fx.Node) -> typing.Iterator[None]:
    """Name the node, and the line that made it, in an error."""
    try:
        yield
    except LoweringError as error:
        line = "\n".join((node.stack_trace or "").rstrip().splitlines()[-2:])
        error.args = (
            f"{error}\nThis is the node {node.name}" + (f", from\n{line}" if line else "."),
        )
        raise
