"""Decide which operator a node becomes.

A plan needs to know what the node's arguments and its result are like. The sources, in order:

1. a run on the example that ``lower`` was given (``Planner.from_values``);
2. the sketches that an example tracer has left on the nodes (``Planner.from_node``);
3. annotations (``Planner.from_node`` too). They give no shapes, so the plan is a composite one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import ARGUMENTS, SKETCH, Sketch, sketch
from fxkit._boxes.targets import box_in_namespace, box_of, new_box, whole_call_box
from fxkit._compat import dispatch, shapes
from fxkit._compat.modules import is_plain_call
from fxkit._compat.patching import UNKNOWN
from fxkit._errors import FxkitError, LoweringError, last_line
from fxkit._graph.runtime import describe
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import (
    PythonCalls,
    differs_on_fakes,
    fetch_target,
    home_of,
    is_runtime_helper,
)
from fxkit._operators.calls import flatten_used
from fxkit._operators.changes import Update
from fxkit._operators.constants import is_plain_object
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.inference import NeedsRealInput, infer_metadata, needs_of
from fxkit._operators.metadata import OutputMetadata, Purity
from fxkit._operators.plan import Plan, composite_plan, functional_plan, with_flags_built_in
from fxkit._operators.signature import FlatCall, Signature, shared_signature
from fxkit._operators.tree import (
    Assemble,
    Record,
    Traced,
    Tree,
    Unsupported,
    flatten_result,
    number_kind,
    subtrees,
)
from fxkit._state.functions import signature_of_function
from fxkit._state.structure import tensors_in
from fxkit._stored import stored

ValueOf = Callable[[fx.Node], Any]


class Lowering(NamedTuple):
    """All that it takes to put an operator in a node's place."""

    plan: Plan
    call: FlatCall
    #: Arguments that are nodes but were taken for a constant or for one form of container, each
    #: with a description of that.
    assumed: dict[fx.Node, str]
    #: What the operands were like, if their shapes are known. A body is traced with such.
    sketches: tuple[Sketch, ...] | None
    #: The operands that are buffers to which the body assigns.
    assigned: list[int]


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


class Planner:
    """Plans the nodes of one module. Nodes with the same target get the same box."""

    def __init__(self) -> None:
        self._boxes: dict[Hashable, Box[..., Any]] = {}
        self._annotations = AnnotatedExamples()
        self._fake_mode: dispatch.FakeTensorMode | None = None
        self.python_calls = PythonCalls()

    def from_values(
        self, node: fx.Node, value_of: ValueOf, *, has_shapes: bool = True
    ) -> Callable[[Any], Lowering | None]:
        """Begin a plan from the node's arguments, before the call can change them.

        Returns:
            A function that takes the call's result and finishes the plan. It gives ``None`` for
            tagged arithmetic that computes no tensor, and for a call that must stay Python.
        """
        if self.python_calls.add_if_it_takes_a_result(node):
            return lambda result: None
        is_opaque = _is_box_or_leaf(node)
        if not is_opaque and not _may_compute_tensors(node, value_of):
            return lambda result: None
        with _naming(node):
            signature, call = self._flattened(node, value_of, has_shapes=has_shapes)
            metadata = _metadata_of(signature, call) if has_shapes else None
        sketches = tuple(map(sketch, call.operands)) if has_shapes else None
        assumed = {
            given: describe(value_of(given), exact=False)
            for given in node.all_input_nodes
            if _may_vary(given, value_of(given)) and not _is_operand(value_of(given))
        }

        def finish(result: Any) -> Lowering | None:
            if metadata and result is not UNKNOWN and differs_on_fakes(result, metadata):
                self.python_calls.add(node, signature.box.name, last_line(node))
                return None
            with _naming(node):
                if metadata is None:
                    plan = _plan_from_result(signature, result, node)
                else:
                    plan = _plan_from_metadata(signature, call, metadata)
            gives_tensors = any(output.kind == "Tensor" for output in plan.outputs)
            if not (is_opaque or gives_tensors or (metadata and metadata.written)):
                return None
            # The plan outlives the example, whose tensors it should not keep.
            operands = [None if isinstance(value, Tensor) else value for value in call.operands]
            flat = call._replace(operands=operands, objects=[])
            return Lowering(plan, flat, assumed, sketches, signature.assigned_buffers)

        return finish

    def from_node(self, node: fx.Node) -> Lowering | None:
        """Plan from what an example tracer noted, or else from annotations."""
        if value_of := self._sketched_inputs(node):
            result = self._fake_value(node) if SKETCH in node.meta else UNKNOWN
            return self.from_values(node, value_of)(result)

        values, result = self._annotations.examples_for(node)
        for given, value in values.items():
            if value is UNKNOWN:
                raise _needs_example(node, f"the type of its argument {given.name}")
        return self.from_values(node, _with_attributes(values), has_shapes=False)(result)

    def purity_of(self, node: fx.Node) -> Purity:
        """What a call does on fakes, in either mode. A write or a doubt counts as effects."""
        value_of = self._sketched_inputs(node)
        if value_of is None:
            return Purity.EFFECTS
        try:
            signature, call = self._flattened(node, value_of)
            found = [
                infer_metadata(signature, _in_mode(call, mode), None, ()).metadata
                for mode in ((True, False) if _has_switch(call) else (True,))
            ]
        except FxkitError:  # No operator could make this call, so nothing is known of it.
            return Purity.EFFECTS
        return max(Purity.EFFECTS if metadata.written else metadata.purity for metadata in found)

    def _sketched_inputs(self, node: fx.Node) -> ValueOf | None:
        """Fake values for the node's inputs, if an example tracer has seen them all."""
        inputs = [given for given in node.all_input_nodes if given.op != "get_attr"]
        values = self._fake_arguments(node)
        others = [given for given in inputs if given not in values]
        if not all(map(_is_sketched, others)) or not (inputs or SKETCH in node.meta):
            return None
        return _with_attributes(values | {given: self._fake_value(given) for given in others})

    def _fake_arguments(self, node: fx.Node) -> dict[fx.Node, Any]:
        """What a node with an object, such as a cache, was given at this very call.

        The sketches on its inputs would show the object as it was at first, and they may come from
        different examples.
        """
        values: dict[fx.Node, Any] = {}

        def match(given: Any, value: Any) -> None:
            if isinstance(given, fx.Node):
                if not isinstance(value, nn.Module) and _may_vary(given, value):
                    values[given] = value
            elif isinstance(given, dict):
                match(list(given.values()), [value[key] for key in given])
            elif isinstance(given, list | tuple):
                for pair in zip(given, value, strict=True):
                    match(*pair)

        if arguments := node.meta.get(ARGUMENTS):
            with self._faking():
                match((node.args, node.kwargs), arguments.make())
        return values

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        self._fake_mode = self._fake_mode or shapes.Sandbox().mode
        with self._fake_mode, torch.inference_mode(False):
            yield

    def _fake_value(self, node: fx.Node) -> Any:
        """A node that only builds an object has no sketch, and is called."""
        if node.op == "get_attr":
            return fetch_target(node)
        with self._faking():
            if SKETCH in node.meta:
                return node.meta[SKETCH].make()
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._fake_value)
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def _flattened(
        self, node: fx.Node, value_of: ValueOf, *, has_shapes: bool = True
    ) -> tuple[Signature, FlatCall]:
        """Take the node's call apart. Each operand remembers the node that it comes from."""

        def traced(given: fx.Node) -> Any:
            value = value_of(given)
            return Traced(value, given, varies=_may_vary(given, value) or type(value) is bool)

        box, module = self._box_and_module(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), traced)
        new_flattener = functools.partial(CallFlattener, live=box.effects, follow_modes=True)
        infer = _metadata_of if has_shapes else lambda signature, call: None
        call = flatten_used(box, (*module, *args), dict(kwargs), new_flattener, infer)
        return shared_signature(box, call.form), call

    def _box_and_module(self, node: fx.Node) -> tuple[Box[..., Any], tuple[Traced, ...]]:
        """The node's box, and the module or object that it is called on, if there is one."""
        box, target = box_of(node), node.target
        if node.op == "call_module":
            leaf = fetch_target(node)
            return self._box_of_leaf(leaf, box), (Traced(leaf, target),)
        if box is not None and isinstance(target, types.MethodType):
            return box, (Traced(target.__self__, target.__self__),)
        function = Method(target) if isinstance(target, str) else target
        return box or self._shared(function, lambda: _box_of_function(function)), ()

    def _box_of_leaf(self, leaf: nn.Module, box: Box[..., Any] | None) -> Box[..., Any]:
        has_own_forward = box is None and "forward" in vars(leaf)
        if has_own_forward or not is_plain_call(leaf):
            return self._shared((type(leaf), box), lambda: whole_call_box(leaf, box))
        return box or self._shared(type(leaf), lambda: new_box(type(leaf), {}))

    def _shared(self, key: object, make: Callable[[], Box[..., Any]]) -> Box[..., Any]:
        key = key if isinstance(key, Hashable) else id(key)
        if key not in self._boxes:
            self._boxes[key] = make()
        return self._boxes[key]


def _box_of_function(function: Callable[..., Any]) -> Box[..., Any]:
    if isinstance(function, Method):
        return box_in_namespace(function, "fxkit_tensor")
    if isinstance(function, types.BuiltinFunctionType) and home_of(function).startswith("torch"):
        return box_in_namespace(function, "fxkit_torch")
    return new_box(function, {})


def _is_box_or_leaf(node: fx.Node) -> bool:
    """False for arithmetic that happens to be tagged."""
    is_marked = OPAQUE in tags(node) or node.meta.get("is_wrapped")
    is_python = isinstance(node.target, types.FunctionType)
    return node.op == "call_module" or box_of(node) is not None or bool(is_marked and is_python)


def _may_compute_tensors(node: fx.Node, value_of: ValueOf) -> bool:
    """False for arithmetic on numbers, and for picking a tensor out of a container."""
    if node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node):
        return isinstance(value_of(node.args[0]), Tensor)
    has_tensor = bool(tensors_in([value_of(given) for given in node.all_input_nodes]))
    return has_tensor or home_of(node.target).startswith("torch")


def _metadata_of(signature: Signature, call: FlatCall) -> OutputMetadata | None:
    needs = needs_of(signature, call.operands)
    try:
        return infer_metadata(signature, call.operands, needs, ()).metadata
    except NeedsRealInput:  # The operator still runs eagerly. Capturing it raises this again.
        return None


def _plan_from_metadata(signature: Signature, call: FlatCall, metadata: OutputMetadata) -> Plan:
    plan = functional_plan(signature, metadata, ())
    # A module's mode, or a switch that is an input, can turn on writes and views later.
    if plan.is_plain and not _has_switch(call):
        return plan
    leaves = metadata.leaves[: plan.result_count]
    plan = composite_plan(signature, metadata.result, [leaf.kind for leaf in leaves])
    has_objects = any(map(_is_for_an_object, subtrees(plan.result)))
    return with_flags_built_in(plan, metadata) if has_objects else plan


def _is_for_an_object(tree: Tree) -> bool:
    """Whether this part of a result changes an argument, or makes an object that is no pytree."""
    is_new = isinstance(tree, Record) and not dataclasses.is_dataclass(tree.kind)
    return is_new or isinstance(tree, Update)


def _plan_from_result(signature: Signature, result: Any, node: fx.Node) -> Plan:
    if result is UNKNOWN:
        raise _needs_example(node, "the type of its result")
    try:
        tree, values = flatten_result(result)
    except Unsupported as error:
        raise signature.box.error(f"returns {error}, which no operator can return.") from None
    return composite_plan(signature, tree, [number_kind(value) or "Tensor" for value in values])


def _switches(call: FlatCall) -> list[int]:
    """The operands that are ``bool``s which the graph supplies."""
    return [
        index
        for index, (handle, *steps) in enumerate(call.paths)
        if call.form.kinds[index] == "bool" and (handle or steps)
    ]


def _has_switch(call: FlatCall) -> bool:
    return bool(_switches(call))


def _in_mode(call: FlatCall, mode: bool) -> list[Any]:
    switches = _switches(call)
    return [mode if index in switches else value for index, value in enumerate(call.operands)]


def _is_sketched(node: fx.Node) -> bool:
    if node.op == "get_attr" or SKETCH in node.meta:
        return True
    builds_object = isinstance(node.target, type | Assemble) or is_runtime_helper(node.target)
    return builds_object and all(map(_is_sketched, node.all_input_nodes))


def _with_attributes(values: dict[fx.Node, Any]) -> ValueOf:
    """The values of these nodes, and the real attribute for a ``get_attr`` node."""
    return lambda node: values[node] if node in values else fetch_target(node)


def _may_vary(node: fx.Node, value: object) -> bool:
    """False for an attribute of the module, unless it is an object that calls may change."""
    is_object = is_plain_object(value) and not (callable(value) or dataclasses.is_dataclass(value))
    return node.op != "get_attr" or is_object


def _is_operand(value: object) -> bool:
    return isinstance(value, Tensor | nn.Module | torch.Generator) or number_kind(value) is not None


def _needs_example(node: fx.Node, what: str) -> LoweringError:
    return LoweringError(
        f"Cannot lower the node {node.name}: neither tracing nor an annotation gives {what}. "
        "Pass an example, as in lower(module, args), or annotate the function."
    )


@contextlib.contextmanager
def _naming(node: fx.Node) -> Iterator[None]:
    """Name the node, and the line that made it, in an error."""
    try:
        yield
    except LoweringError as error:
        line = last_line(node)
        source = f", from\n{line}" if line else "."
        error.args = (f"{error}\nThis is the node {node.name}{source}",)
        raise


# Example values from type annotations, for lowering a graph that was traced without an example.
#
# `def pool(x: Tensor, size: int) -> tuple[Tensor, Tensor]` tells all that a composite operator's
# schema needs. `list[Tensor]` does not, since it leaves the length open.


class AnnotatedExamples:
    """Finds examples node by node. A result's annotation also serves the nodes that use it."""

    def __init__(self) -> None:
        self._results: dict[fx.Node, Any] = {}

    def examples_for(self, node: fx.Node) -> tuple[dict[fx.Node, Any], Any]:
        """An example or ``UNKNOWN`` for each input that is no attribute, and for the result."""
        annotations = _annotations_of(node)
        inputs = {
            given: self._example_for_input(node, given, annotations)
            for given in node.all_input_nodes
            if given.op != "get_attr"
        }
        self._results[node] = _example_of(annotations.get("return", UNKNOWN))
        return inputs, self._results[node]

    def _example_for_input(
        self, node: fx.Node, given: fx.Node, annotations: dict[str | int, Any]
    ) -> Any:
        arguments: list[Any] = [*enumerate(node.args), *node.kwargs.items()]
        declared = [annotations.get(key) for key, value in arguments if value is given]
        candidates = [
            self._results.get(given, UNKNOWN),
            *map(_example_of, [given.type or UNKNOWN, *declared]),
        ]
        known = (value for value in candidates if value is not UNKNOWN and value is not None)
        return next(known, UNKNOWN)


def _annotations_of(node: fx.Node) -> dict[str | int, Any]:
    """Those of the node's callable, by the name and by the position of each parameter."""
    function: Any = fetch_target(node).forward if node.op == "call_module" else node.target
    try:
        try:
            signature = signature_of_function(function, eval_str=True)
        except (NameError, AttributeError):  # One names a missing type. The others may still do.
            signature = signature_of_function(function)
    except (TypeError, ValueError):  # It is a method's name, or a built-in.
        return {}
    annotations: dict[str | int, Any] = {"return": signature.return_annotation}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        annotations[name] = annotations[position] = parameter.annotation
    return annotations


def _example_of(annotation: Any) -> Any:
    """A value of the annotated type, if the annotation leaves nothing about its form open."""
    if annotation in (Tensor, nn.Parameter, "Tensor", "torch.Tensor"):
        return torch.empty(0)
    for number in int, float, bool:
        if annotation in (number, number.__name__):
            return number()
    if annotation in (None, type(None), "None"):
        return None
    parts = [_example_of(part) for part in typing.get_args(annotation)]
    is_known = parts and all(part is not UNKNOWN for part in parts)
    return tuple(parts) if typing.get_origin(annotation) is tuple and is_known else UNKNOWN
