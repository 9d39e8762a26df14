"""Read the call that a node makes: what it calls, its operands, and the values noted for them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.operator import Operator, operator_of
from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import schema_of
from fxkit._compat.modules import is_plain_call
from fxkit._graph.tags import OPAQUE, tags

#: The key of the sketches of the operands that ``lower`` planned an operator's node for.
OPERAND_SKETCHES = "fxkit_operands"


class OperatorCall(NamedTuple):
    """A call of one of fxkit's operators."""

    operator: Operator
    #: One entry for each argument of the operator, with the lists of a long schema unpacked.
    args: list[Any]

    @property
    def operands(self) -> list[Any]:
        """The operands of the forward call. A backward operator has its gradients before them."""
        gradient, first = self.operator.gradient, 0
        if gradient is not None and self.operator.is_backward:
            first = len(gradient.outputs) + (gradient.style == "taped")
        return self.args[first : first + len(self.operator.plan.signature.form.kinds)]


def operator_call(node: fx.Node) -> OperatorCall | None:
    """The call that a node makes, if it is to one of fxkit's operators.

    It also sees through PyTorch's wrappers, such as ``with_effects(token, op, *args)``.
    """
    if node.op != "call_function":
        return None
    for position, candidate in enumerate((node.target, *node.args[:2])):
        if found := operator_of(candidate):
            args = list(node.args[position:])
            by_keyword = schema_of(found.op).arguments[len(args) :]
            if make_fx.is_functionalizing(node):
                args += [
                    make_fx.functionalized_argument(node, argument.name) for argument in by_keyword
                ]
            else:
                args += [node.kwargs.get(argument.name) for argument in by_keyword]
            return OperatorCall(found, found.packing.unpack(args))
    return None


def is_selected(node: fx.Node, tag: str) -> bool:
    """Whether ``lower`` with this tag turns the node into an operator, if it computes tensors.

    The default tag also stands for what ``torch.fx`` itself keeps whole: the functions of
    ``torch.fx.wrap``, and leaves from outside ``torch.nn``.
    """
    if not node.op.startswith("call_") or operator_of(node.target):
        return False
    if is_runtime_helper(node.target):
        return False
    box = box_of(node)
    if tag in tags(node) or (box is not None and tag in box.tags):
        return True
    if tag != OPAQUE:
        return False
    if node.op == "call_module":
        leaf = fetch_target(node)
        is_stock = type(leaf).__module__.startswith(("torch.nn", "torch.ao.nn"))
        return not is_stock and not isinstance(leaf, fx.GraphModule)
    is_fxs_own = home_of(node.target).startswith(("math", "builtins", "torch.fx"))
    return bool(node.meta.get("is_wrapped")) and not is_fxs_own


def is_runtime_helper(target: object) -> bool:
    """Whether it is a guard, a mode switch or the like, which means something only in its graph."""
    is_helper = home_of(target).startswith(("fxkit._", "torch.ops.higher_order"))
    return is_helper and not isinstance(target, Box)


def home_of(target: object) -> str:
    """The name of the Python module that defines a node's target, or ``""``."""
    return getattr(target, "__module__", None) or ""


class Interpreter(fx.Interpreter):
    """Also steps into children that are graph modules and no boxes, and leaves errors as they are."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        names = {
            node: str(node.target).strip("*") for node in self.graph.find_nodes(op="placeholder")
        }
        if hasattr(self.module, "_in_spec") or not set(names.values()) <= bound.arguments.keys():
            return self.run(*bound.arguments.values())
        return self.run(initial_env={node: bound.arguments[name] for node, name in names.items()})

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        child = self.fetch_attr(target)
        if isinstance(child, fx.GraphModule) and is_plain_call(child) and box_of(child) is None:
            return type(self)(child).call(args, kwargs)
        return child(*args, **kwargs)


def call_node_by_node(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a model. A graph module is interpreted, which hands on its tags and its lines."""
    if isinstance(model, fx.GraphModule) and is_plain_call(model) and box_of(model) is None:
        return Interpreter(model).call(args, kwargs)
    return model(*args, **kwargs)


def fetch_target(node: fx.Node) -> Any:
    """The attribute that a ``get_attr`` or ``call_module`` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def noted_value(node: fx.Node) -> Any:
    """The fake value that AOTAutograd, export or Dynamo has noted on a node.

    Raises:
        KeyError: There is none.
    """
    return node.meta["val" if "val" in node.meta else "example_value"]


def has_noted_value(node: fx.Node) -> bool:
    """Whether :func:`noted_value` finds one."""
    return "val" in node.meta or "example_value" in node.meta


def call_of(node: fx.Node) -> Callable[..., Any]:
    """A node's call as a function of the values of its input nodes."""

    def call(*inputs: Any) -> Any:
        values = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if make_fx.is_functionalizing(node):
            return make_fx.call_functionalized(*args, **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    return call
