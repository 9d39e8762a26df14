"""Read the call that a node makes: what it calls, its operands, and the values noted for them."""

from __future__ import annotations

import inspect
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxkit._boxes.box import Box
from fxkit._boxes.targets import box_of
from fxkit._compat import aot_autograd
from fxkit._compat.dispatch import schema_of
from fxkit._compat.modules import is_plain_call
from fxkit._graph.tags import OPAQUE, tags
from fxkit._operators.changes import Changing, SameObject
from fxkit._operators.metadata import OutputMetadata
from fxkit._operators.operator import Operator, operator_of
from fxkit._operators.tree import Record, Slot, Unsupported, flatten_result, subtrees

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
            if aot_autograd.is_functionalizing(node):
                args += [
                    aot_autograd.functionalized_argument(node, argument.name)
                    for argument in by_keyword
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
    """An interpreter that steps into unboxed graph modules, and leaves errors as they are."""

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
        return call_node_by_node(self.fetch_attr(target), args, kwargs, type(self))


def call_node_by_node(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[Interpreter] = Interpreter
) -> Any:
    """Call a model. A graph module is interpreted, which hands on its tags and its lines."""
    if isinstance(model, fx.GraphModule) and is_plain_call(model) and box_of(model) is None:
        return kind(model).call(args, kwargs)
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
        if aot_autograd.is_functionalizing(node):
            return aot_autograd.call_functionalized(*args, **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    return call


# The calls that `lower` leaves as Python, because no operator fits their results.
#
# Libraries take a shortcut when they can read values:
#
#     def make_mask(padding):
#         return None if not is_fake(padding) and padding.all() else expand(padding)
#
# An operator's results have one structure, but this call gives `None` on the example and a tensor
# on fakes. So it stays as it is, and so does each call that takes its result. A compiler then
# traces through them, as it does through the model itself.


def differs_on_fakes(result: Any, metadata: OutputMetadata) -> bool:
    """Whether a real result has more or fewer tensors than the body has returned on fakes."""
    parts = list(subtrees(tree.result if isinstance(tree := metadata.result, Changing) else tree))
    if metadata.origin != "derived" or any(isinstance(p, SameObject | Record) for p in parts):
        return False  # The operator compares these on each call, and raises.
    on_fakes = [metadata.leaves[part.index].kind for part in parts if isinstance(part, Slot)]
    try:
        real = flatten_result(result).leaves
    except Unsupported:  # So it has no structure that an operator could return.
        return True
    return sum(isinstance(leaf, Tensor) for leaf in real) != on_fakes.count("Tensor")


class PythonCalls:
    """Collects those calls while a module is planned."""

    def __init__(self) -> None:
        self._sources: set[fx.Node] = set()
        self._users: set[fx.Node] = set()

    def add(self, node: fx.Node, name: str, line: str) -> None:
        """Add a call whose result differs on fakes, and warn."""
        self._sources.add(node)
        warnings.warn(
            f"{name} returns another structure on fake tensors than on real ones, so it is not "
            "lowered, and neither are the calls that take its result. Make every path return the "
            f"same structure.\n{line}".rstrip(),
            stacklevel=1,
        )

    def add_if_it_takes_a_result(self, node: fx.Node) -> bool:
        """Add a call if it is given such a result, or a part of one. Says whether it is."""
        is_user = any(map(self._is_result, node.all_input_nodes))
        if is_user:
            self._users.add(node)
        return is_user

    def unbox(self) -> None:
        """Call the functions themselves, where a compiler would make operators of their boxes."""
        for node in self._sources | self._users:
            if isinstance(node.target, Box) and _only_marks_a_global(node.target):
                node.target = node.target.target
                node.meta.pop("fxkit_box", None)

    def _is_result(self, node: fx.Node) -> bool:
        if node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node):
            return self._is_result(node.args[0])
        return node in self._sources


def _only_marks_a_global(box: Box[..., Any]) -> bool:
    """Whether the box adds nothing to a function that can be pickled by its own name."""
    home = sys.modules.get(getattr(box.target, "__module__", ""))
    return box.is_bare and not box.effects and getattr(home, box.__name__, None) is box.target
