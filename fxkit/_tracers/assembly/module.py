"""Finish the graphs, and build the module that holds what they name."""

from __future__ import annotations

import functools
import keyword
from typing import Any

from torch import Tensor, fx, nn

from fxkit._compat.modules import plain_tensors
from fxkit._compat.tracing import CALL_HOOKS, MEMBERS, STATE_HOOKS, STATE_METHODS
from fxkit._graph import runtime
from fxkit._graph.module import ROOT, GraphModule, Subgraph, copy_attributes, subgraph_of
from fxkit._tracers.recording.contexts import materialise
from fxkit._tracers.recording.node_meta import (
    AUGMENTED,
    CONTEXTS,
    EFFECT,
    HELPER,
    drop_unused_helpers,
)
from fxkit._tracers.runs.capture import Capture

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_STOCK_METHODS = {name: getattr(nn.Module, name) for name in ("train", *STATE_METHODS)}
_AUGMENTED_NAMES = {target: name for name, target in AUGMENTED.items()}


def assemble(capture: Capture, graph: fx.Graph) -> nn.Module:
    """The module that ``graph`` belongs on: the model's state and leaves in new containers."""
    graphs, subgraphs = [graph], {}
    for one in graphs:
        _finish(capture, one)
        for node in one.find_nodes(op="get_attr", sort=False):
            if node.target in capture.subgraphs and node.target not in subgraphs:
                subgraphs[node.target] = capture.subgraphs[node.target]
                graphs.append(subgraphs[node.target])
    root = _Root(capture, graphs).build()
    for one in graphs:
        _respell(capture, root, one)
    _name_what_subgraphs_use(capture, graph, graphs[1:])
    for name, subgraph in sorted(subgraphs.items()):
        root._modules[name] = subgraph_of(root, subgraph, name)
    return root


def _name_what_subgraphs_use(capture: Capture, graph: fx.Graph, subgraphs: list[fx.Graph]) -> None:
    """``fx.Transformer`` keeps only the modules and parameters that the outermost graph names."""

    def targets(one: fx.Graph) -> list[str]:
        return [str(node.target) for node in one.nodes if node.op in ("get_attr", "call_module")]

    named = (
        {*targets(graph), *capture.subgraphs, *capture.names.constants, ROOT} if subgraphs else ()
    )
    missing = [target for one in subgraphs for target in targets(one) if target not in named]
    if missing:
        with capture.inserting_before(graph.output_node()) as add:
            members = [
                add(name) for name in dict.fromkeys(one.partition(".")[0] for one in missing)
            ]
            for node in (*members, add(runtime.keep, *members)):
                node.meta.pop(HELPER, None)
                del node.meta[CONTEXTS]


def _finish(capture: Capture, graph: fx.Graph) -> None:
    nodes = drop_unused_helpers(list(graph.nodes))
    has_contexts = False
    for node in nodes:
        meta = node.meta
        has_contexts = has_contexts or bool(meta.get(CONTEXTS))
        if (
            meta.pop(EFFECT, False)
            and not node.users
            and (node.op != "call_function" or not node.is_impure())
        ):
            with capture.inserting_before(node.next, meta.get(CONTEXTS, ())) as add:
                add(runtime.keep, node)
        if node.op == "call_function" and node.target in _AUGMENTED_NAMES:
            _keep_left_operand(capture, node)
    if has_contexts:
        materialise(capture, graph)
    for node in graph.nodes:
        node.meta.pop(HELPER, None)
        node.meta.pop(CONTEXTS, None)


def _keep_left_operand(capture: Capture, node: fx.Node) -> None:
    """FX writes ``a += b; c = a``, which gives ``a`` a new value if it is a number."""
    left = node.args[0]
    if not isinstance(left, fx.Node) or (not capture.has_values and max(left.users) is not node):
        node.args = (_AUGMENTED_NAMES[node.target], *node.args)
        node.target = runtime.augmented


class _Root:
    """Copies the tree of modules, down to the leaves."""

    def __init__(self, capture: Capture, graphs: list[fx.Graph]) -> None:
        self._capture, names = capture, capture.names
        self._by_path = {path or ROOT: module for module, path in names.modules.items()}
        self._targets = {
            op: [node for graph in graphs for node in graph.find_nodes(op=op, sort=False)]
            for op in ("call_module", "get_attr")
        }
        self._leaves = {self._by_path.get(node.target) for node in self._targets["call_module"]}
        self._leaves |= capture.read_leaves
        #: The modules that are arguments of calls, and so need their classes and attributes.
        self._passed = {
            self._by_path.get(node.target)
            for node in self._targets["get_attr"]
            if any(user.target is not runtime.store for user in node.users)
        }
        self._read = {node.target for nodes in self._targets.values() for node in nodes}
        self._copies: dict[int, Any] = {}

    def build(self) -> nn.Module:
        capture = self._capture
        root = self._copy(capture.model, False)
        for name, value in capture.names.constants.items():
            if name in self._read and type(value) is Tensor:
                root.register_buffer(name, value, persistent=False)
            elif name in self._read:
                vars(root)[name] = value
        for name, value in vars(capture.names.root).items():  # What other tracers have set there.
            if name in self._read and not hasattr(root, name) and name not in capture.subgraphs:
                vars(root)[name] = root if name == ROOT else value
        return root

    def _copy(self, module: nn.Module, is_passed: bool) -> nn.Module:
        capture, kind = self._capture, type(module)
        if id(module) in self._copies:
            return self._copies[id(module)]  # type: ignore[no-any-return]
        is_stock = kind.__module__.startswith(("torch.nn", "torch.ao.nn", "torch.jit"))
        is_untouched = (
            is_stock
            and not isinstance(module, _CONTAINERS)
            and capture.opened.isdisjoint(module.modules())
        )
        if module is not capture.model and (module in self._leaves or is_untouched):
            return module
        is_passed = is_passed or module in self._passed
        if isinstance(module, fx.GraphModule):
            is_passed = False
        children = {
            id(child): self._copy(child, is_passed)
            for child in module._modules.values()
            if child is not None and not isinstance(child, Subgraph)
        }
        if is_passed or kind in _CONTAINERS or _has_own_ways(module):
            copy = object.__new__(kind)
            copy_attributes(module, copy, {**children, id(module): copy})
            for name in () if is_passed else CALL_HOOKS:
                vars(copy)[name].clear()
        else:
            copy = nn.Module()
            vars(copy).update({name: vars(module)[name].copy() for name in MEMBERS})
            vars(copy)["_modules"] = {
                name: children.get(id(child))
                for name, child in module._modules.items()
                if not isinstance(child, Subgraph)
            }
            vars(copy)["training"] = module.training
        self._copies[id(module)] = copy
        for name, value in plain_tensors(module).items():
            if capture.names.member(module, name) in self._read:
                vars(copy).pop(name, None)
                copy._buffers[name] = value
                copy._non_persistent_buffers_set.add(name)
        return copy


def _has_own_ways(module: nn.Module) -> bool:
    """Whether ``train``, ``state_dict`` or ``load_state_dict`` need the module's own class."""
    kind = type(module)
    return not isinstance(module, fx.GraphModule) and (
        any(getattr(kind, name) is not stock for name, stock in _STOCK_METHODS.items())
        or any(map(vars(module).get, STATE_HOOKS))
    )


@functools.cache
def _taken_names() -> frozenset[str]:
    """What a ``GraphModule`` has and a module has not, such as ``graph`` and ``code``."""
    return frozenset(dir(GraphModule(nn.Module(), fx.Graph()))) - frozenset(dir(nn.Module()))


def _respell(capture: Capture, root: nn.Module, graph: fx.Graph) -> None:
    """Reach members whose names generated code cannot spell, and those that it assigns to."""
    stored = {
        node.args[1]
        for node in graph.find_nodes(op="call_function", target=runtime.store, sort=False)
        if getattr(node.args[0], "target", None) == ROOT
    }
    for op in ("call_module", "get_attr"):
        for node in graph.find_nodes(op=op, sort=False):
            parts = str(node.target).split(".")
            if (
                parts[0] in _taken_names()
                or node.target in stored
                or any(map(_is_unspellable, parts))
            ):
                _respell_one(capture, root, node, parts)


@functools.lru_cache(maxsize=1024)
def _is_unspellable(name: str) -> bool:
    return (
        keyword.iskeyword(name)
        or (not name.isidentifier() and repr(name)[1:-1] != name)
        or '"' in name
    )


def _respell_one(capture: Capture, root: nn.Module, node: fx.Node, parts: list[str]) -> None:
    owner, path = root, list[str]()
    for depth, name in enumerate(parts):
        value = getattr(owner, name)
        needs_alias = _is_unspellable(name) or not depth
        if not isinstance(value, nn.Module) and needs_alias:
            vars(root)[ROOT] = root
            with capture.inserting_before(node) as add:
                holder = add(".".join(path) or ROOT)
            del holder.meta[HELPER], holder.meta[CONTEXTS]
            node.op, node.target, node.args = "call_function", runtime.member, (holder, name)
            return
        if _is_unspellable(name) or (not depth and name in _taken_names()):
            name = "".join(letter if letter.isalnum() else "_" for letter in name) + "_"
            while getattr(owner, name, value) is not value:
                name += "_"
            vars(owner)[name] = value
        owner = value
        path.append(name)
    node.target = ".".join(path)
