"""A ``GraphModule`` that is copied and pickled as it is, without being traced again.

PyTorch's own class pickles its code and traces that when it is loaded, which loses tags and turns
``+=`` into ``+``. This one stores its nodes. It also stands on a *root*: a copy of the traced
model's tree of modules, which shares the model's tensors and leaves::

    traced._root.blocks is traced.blocks  # The two share their dicts of members.
    traced.path_0                         # A ``Subgraph``. It finds `blocks.0` on the same root.

The root is what keeps the model's own ``train()``, ``state_dict`` keys and plain attributes.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch import fx, nn
from torch.export import ExportedProgram

from fxkit._compat.tracing import STATE_TABLES
from fxkit._graph.pickling import copy_graph, graph_from_state, graph_state
from fxkit._graph.runtime import enter_mode, leave_after_error
from fxkit._graph.shared_state import SHARED_STATE, SharedState, Watched, check_under_dynamo
from fxkit._late_bound import late_bound
from fxkit._state.functions import signature_of_function
from fxkit._stored import stored

#: The attribute that holds the stand-in for the traced model, in which targets are also looked up.
ROOT = "_root"


@stored("GraphModule")
class GraphModule(fx.GraphModule):
    """What fxkit's tracers return.

    The outermost one shares its dicts of parameters, buffers and children with its ``_root``.
    A subgraph has none of its own and finds them there, so no ``state_dict`` key comes twice.
    """

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_modules" in state and name in state["_modules"]:
            return state["_modules"][name]
        root = state.get(ROOT)
        if root is not None and name not in self._parameters and name not in self._buffers:
            for members in (root._modules, root._parameters, root._buffers, root.__dict__):
                if name in members:
                    return members[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, fx.Graph):  # The model may have a child that is called `graph`.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        if (root := self._own_root()) is not None:
            root.train(mode)  # The model's class may keep parts of it frozen.
        if shared := vars(self).get(SHARED_STATE):
            shared.accept_modes()
        return self

    def _own_root(self) -> nn.Module | None:
        """The root, unless this is a subgraph, which only borrows it."""
        root: nn.Module | None = vars(self).get(ROOT)
        return root if root is not None and root._modules is self._modules else None

    def _save_to_state_dict(self, *args: Any) -> None:
        saver: Any = super() if self._own_root() is None else self._own_root()
        saver._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        loader: Any = super() if self._own_root() is None else self._own_root()
        loader._load_from_state_dict(*args)

    def delete_all_unused_submodules(self) -> None:
        """Like PyTorch's, but a module that only a subgraph uses counts as used."""
        graph = fx.Graph()
        for module in (self, *[child for child in self.children() if isinstance(child, Subgraph)]):
            for node in module.graph.nodes:
                if node.op in ("get_attr", "call_module"):
                    graph.create_node(node.op, node.target)
        own, vars(self)["_graph"] = self.graph, graph
        try:
            super().delete_all_unused_submodules()
        finally:
            vars(self)["_graph"] = own

    def recompile(self) -> fx.graph.PythonCode:
        code = super().recompile()
        if self.graph.find_nodes(op="call_function", target=enter_mode, sort=False):
            type(self).forward = _leaving_modes(type(self).forward)
        if vars(self).get(SHARED_STATE):
            type(self).forward = _checking_shared_state(type(self).forward)
        return code

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_graph"}
        state["_tracer_cls"] = None
        state.pop(SHARED_STATE, None)
        return _blank, (_kind(self), type(self).__name__), (state, graph_state(self.graph))

    def __setstate__(self, state: Any) -> None:
        attributes, graph = state
        vars(self).update(attributes)
        self.graph = graph_from_state(graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        result: GraphModule = _blank(_kind(self), type(self).__name__)
        memo[id(self)] = result
        state = {name: value for name, value in vars(self).items() if name != "_graph"}
        for value in vars(state.get(ROOT, self)).values():
            if isinstance(value, torch.jit.ScriptFunction):  # It cannot be copied, and need not be.
                memo[id(value)] = value
        vars(result).update(copy.deepcopy(state, memo))
        result.graph = copy_graph(self.graph)
        return result

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return late_bound("mimebundle")(self)

    def __copy__(self) -> GraphModule:
        return copy_graphs(self)


@stored("Subgraph")
class Subgraph(GraphModule):
    """A path or a checkpointed region, which one node of another graph runs."""

    def __call__(self, *args: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (
            torch.fx.traceback.has_preserved_node_meta()
        ):
            return fx.Interpreter(self).run(*args)  # It hands the tags on to export.
        return self.forward(*args)

    def for_dynamo(self) -> Subgraph:
        """A copy whose code annotates its own calls with their tags.

        ``torch.cond`` traces a branch's generated code, where ``node.meta`` would be lost.
        """
        graph = copy_graph(self.graph)
        for node in graph.nodes:
            if node.op.startswith("call_") and node.meta.get("custom"):
                node.op, node.target = "call_function", _annotated(node.meta["custom"], node, self)
        twin: Subgraph = _blank(Subgraph, type(self).__name__)
        vars(twin).update(vars(self))
        twin.graph = graph
        return twin


def _annotated(annotation: dict[str, Any], node: fx.Node, owner: nn.Module) -> Callable[..., Any]:
    """A function that makes the node's call inside ``fx.traceback.annotate``."""
    op, target = node.op, node.target
    callee: Any = owner.get_submodule(str(target)) if op == "call_module" else target

    def annotated(*args: Any, **kwargs: Any) -> Any:
        with torch.fx.traceback.annotate(annotation):
            if op == "call_method":
                return getattr(args[0], callee)(*args[1:], **kwargs)
            return callee(*args, **kwargs)

    return annotated


def _kind(module: fx.GraphModule) -> type[GraphModule]:
    return Subgraph if isinstance(module, Subgraph) else GraphModule


@stored("_blank")
def _blank(kind: type[GraphModule], name: str) -> Any:
    """An empty instance. FX gives each a class of its own, to hold its ``forward``."""
    module = kind.__new__(kind)
    type(module).__name__ = name
    return module


def _leaving_modes(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``forward`` leave ``no_grad`` and autocast when it raises, as ``with`` would."""

    @functools.wraps(forward)
    def forward_or_leave(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        try:
            return forward(*args, **kwargs)
        except BaseException as error:
            leave_after_error(error.__traceback__ and error.__traceback__.tb_next)
            raise

    return forward_or_leave


def _checking_shared_state(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def check_and_forward(self: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            check_under_dynamo(self._shared_state.key)
            return forward(self, *args, **kwargs)
        self._shared_state.check()
        result = forward(self, *args, **kwargs)
        if self._shared_state.checks_afterwards:
            self._shared_state.check()
        return result

    return check_and_forward


def watch_state(module: fx.GraphModule, *watched: Watched, **changes: Any) -> None:
    """Have the module check more before each call. ``changes`` are fields of ``SharedState``."""
    old = vars(module).get(SHARED_STATE) or SharedState()
    vars(module)[SHARED_STATE] = dataclasses.replace(old, watched=old.watched + watched, **changes)
    module.recompile()


def on_root(
    root: nn.Module, graph: fx.Graph, name: str, check: SharedState | None = None
) -> GraphModule:
    """The graph module that has all the state of ``root``, which it takes over."""
    module = GraphModule(nn.Module(), fx.Graph(), name)
    shared = (
        *STATE_TABLES,
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    )
    vars(module).update({key: vars(root)[key] for key in shared})
    vars(module).update({ROOT: root, "training": root.training})
    if check is not None:  # The graph reads the root's mode from the module.
        pairs = [(original, module) for original, twin in check.twins if twin is root]
        vars(module)[SHARED_STATE] = dataclasses.replace(check, twins=(*check.twins, *pairs))
    module.graph = graph
    return module


def subgraph_of(root: nn.Module, graph: fx.Graph, name: str) -> Subgraph:
    """A graph module that has no state, and finds its targets on ``root``."""
    module = Subgraph(nn.Module(), fx.Graph(), name)
    vars(module).update({ROOT: root, "training": root.training})
    module.graph = graph
    return module


def graph_modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The module and all its subgraphs. Each of them resolves the targets of its own nodes."""
    return (part for part in _containers(module) if isinstance(part, fx.GraphModule))


def all_nodes(*modules: nn.Module) -> list[fx.Node]:
    """The nodes of every graph that lies anywhere in some modules, in leaves too."""
    parts = (part for module in modules for part in module.modules())
    return [node for part in parts if isinstance(part, fx.GraphModule) for node in part.graph.nodes]


def _containers(module: fx.GraphModule) -> list[nn.Module]:
    """The modules below ``module`` that are no leaves and lie in none."""
    leaves = {
        id(owner.get_submodule(str(node.target)))
        for owner in module.modules()
        if isinstance(owner, fx.GraphModule)
        for node in owner.graph.find_nodes(op="call_module", sort=False)
    }
    found: dict[int, nn.Module] = {}
    pending = collections.deque[Any]([module])
    while pending:
        part = pending.popleft()
        if part is None or id(part) in found:
            continue
        if id(part) not in leaves or isinstance(part, fx.GraphModule):
            found[id(part)] = part
            pending += part._modules.values()
            pending += [vars(part).get(ROOT)] if isinstance(part, GraphModule) else []
    return list(found.values())


def copy_graphs(module: fx.GraphModule) -> GraphModule:
    """A copy with new graphs and containers, but the same parameters, buffers and leaves."""
    return copy_modules(_containers(module))[id(module)]


def copy_modules(originals: Iterable[nn.Module]) -> dict[int, Any]:
    """Copy some modules of a tree, and give the copies by the ``id`` of their originals.

    Each copy has dicts, lists and a graph of its own, which refer to the other copies. Tensors,
    and the modules that are not among ``originals``, are shared.
    """
    originals = list(originals)
    copies: dict[int, Any] = {
        id(module): _blank(_kind(module), type(module).__name__)
        if isinstance(module, fx.GraphModule)
        else object.__new__(type(module))
        for module in originals
    }
    for module in originals:
        copy_attributes(module, copies[id(module)], copies)
    for module in originals:
        if shared := vars(module).get(SHARED_STATE):
            vars(copies[id(module)])[SHARED_STATE] = shared.for_copies(copies)
        if isinstance(module, fx.GraphModule):
            copies[id(module)].graph = copy_graph(module.graph)
    return copies


def copy_attributes(source: nn.Module, target: nn.Module, copies: dict[int, Any]) -> None:
    """Give ``target`` its own copy of each container, with the objects in ``copies`` replaced."""

    def swap(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        return copies.get(id(value), value)

    for name, value in vars(source).items():
        kind = type(value)
        if id(value) not in copies and kind in (dict, collections.OrderedDict):
            copies[id(value)] = kind({key: swap(item) for key, item in value.items()})
        elif id(value) not in copies and kind in (list, set):
            copies[id(value)] = kind(map(swap, value))
        vars(target)[name] = swap(value)


def program_like(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    """An exported program like another, with this graph module."""
    result = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=copy.deepcopy(program.graph_signature),
        state_dict=dict(program.state_dict),
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )
    # The constructor takes none of the conditions on the inputs' sizes.
    vars(result).update({key: value for key, value in vars(program).items() if "guards" in key})
    return result


def module_of(function: Callable[..., Any]) -> nn.Module:
    """A module with the function's signature, from which the inputs take their names."""
    if isinstance(function, nn.Module):
        return function
    module = nn.Module().eval()
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        module.owner = owner

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    with contextlib.suppress(ValueError):  # A built-in has none.
        forward.__signature__ = signature_of_function(function)  # type: ignore[attr-defined]
    module.forward = forward
    return module


# Names for new attributes, nodes and values.


def fresh_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    """The first free one of ``x``, ``x_1``, ``x_2``, ...

    Example:
        >>> fresh_name("relu", {"relu", "relu_1"}.__contains__)
        'relu_2'
    """
    names = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
    return next(name for name in names if not is_taken(name))
