"""Finish the graphs, and build the module that holds what they name.

That module mirrors the model's tree, so it has all of its ``state_dict`` keys. Leaves, parameters
and buffers are the model's own. Modules that were traced through are replaced by empty containers,
so that editing the result leaves the model alone.
"""

from __future__ import annotations

import functools
import itertools
import keyword
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxkit._compat.modules import CALL_HOOKS, plain_tensors
from fxkit._compat.tracing import STATE_HOOKS, STATE_METHODS, STATE_TABLES
from fxkit._graph import runtime
from fxkit._graph.module import ROOT, GraphModule, Subgraph, copy_attributes, subgraph_of
from fxkit._graph.outline import copy_value_meta, free_variables, used_outside
from fxkit._recording.call_stack import Names
from fxkit._recording.observers import AUGMENTED
from fxkit._recording.placeholders import is_spellable
from fxkit._recording.recorder import (
    CHECKPOINT,
    CONTEXTS,
    EFFECT,
    HELPER,
    Context,
    drop_unused_helpers,
)
from fxkit._tracers.editor import GraphEditor

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_STOCK_METHODS = {name: getattr(nn.Module, name) for name in ("train", *STATE_METHODS)}
_AUGMENTED_NAMES = {target: name for name, target in AUGMENTED.items()}


class Copies(NamedTuple):
    """The modules of a model that its graph does not share."""

    #: The graph's copy of each.
    twins: dict[nn.Module, nn.Module]
    #: Those that are arguments of calls, whose copies have all their attributes.
    passed: list[nn.Module]


def assemble(
    editor: GraphEditor,
    model: nn.Module,
    graph: fx.Graph,
    *,
    opened: set[nn.Module],
    read_leaves: set[nn.Module],
    has_values: bool,
) -> tuple[nn.Module, Copies]:
    """The module that ``graph`` belongs on, and what it has copied of the model.

    ``opened`` holds the modules that were traced through, and ``read_leaves`` the leaves whose
    attributes the graph reads.
    """
    graphs, subgraphs = [graph], {}
    for current in graphs:  # The list grows on the way.
        _finish(editor, current, has_values)
        for op in "get_attr", "call_module":
            for node in current.find_nodes(op=op, sort=False):
                if node.target in editor.subgraphs and node.target not in subgraphs:
                    subgraphs[node.target] = editor.subgraphs[node.target]
                    graphs.append(subgraphs[node.target])
    tree = _TreeCopy(editor.names, model, graphs, opened, read_leaves)
    root = tree.build(editor.subgraphs)
    for current in graphs:
        respell_members(editor, root, current)
    _name_what_subgraphs_use(editor, graph, graphs[1:])
    for current in graphs:
        for node in current.nodes:
            node.meta.pop(HELPER, None)
            node.meta.pop(CONTEXTS, None)
    for name, subgraph in sorted(subgraphs.items()):
        root._modules[name] = subgraph_of(root, subgraph, name)
    return root, tree.copies


def _finish(editor: GraphEditor, graph: fx.Graph, has_values: bool) -> None:
    if has_values:
        read_sizes_directly(graph)
    for node in drop_unused_helpers(list(graph.nodes)):
        contexts = node.meta.get(CONTEXTS, ())
        is_unused_effect = node.meta.pop(EFFECT, False) and not node.users
        if is_unused_effect and (node.op != "call_function" or not node.is_impure()):
            with editor.inserting_before(node.next, contexts) as add:
                add(runtime.keep, node)  # Or dead-code elimination would drop it.
        if node.op == "call_function" and node.target in _AUGMENTED_NAMES:
            _keep_left_operand(node, has_values)
    add_context_nodes(editor, graph)
    respell_keywords(editor, graph)


def read_sizes_directly(graph: fx.Graph) -> None:
    """Write ``x.size(0)`` for ``x.shape[0]``, where nothing needs the whole shape."""
    for shape in drop_unused_helpers(list(graph.nodes)):
        if shape.target is getattr and shape.args[1] == "shape" and HELPER in shape.meta:
            items = list(shape.users)
            if all(item.target is operator.getitem and type(item.args[1]) is int for item in items):
                for item in items:
                    with graph.inserting_before(shape):
                        size = graph.call_method("size", (shape.args[0], item.args[1]))
                    size.meta = dict(shape.meta)
                    item.replace_all_uses_with(copy_value_meta(item, size))
                    graph.erase_node(item)
                graph.erase_node(shape)


def _keep_left_operand(node: fx.Node, has_values: bool) -> None:
    """FX writes ``c = iadd(a, b)`` as ``a += b; c = a``, which is wrong if ``a`` is a number.

    With an example it is a tensor. Without one, that matters only if ``a`` is used again.
    """
    left = node.args[0]
    if not isinstance(left, fx.Node) or (not has_values and max(left.users) is not node):
        node.args = (_AUGMENTED_NAMES[node.target], *node.args)
        node.target = runtime.augmented


def _name_what_subgraphs_use(
    editor: GraphEditor, graph: fx.Graph, subgraphs: list[fx.Graph]
) -> None:
    """Mention it in the outermost graph, since ``fx.Transformer`` keeps only what that names."""

    def targets(of: fx.Graph) -> list[str]:
        return [str(node.target) for node in of.nodes if node.op in ("get_attr", "call_module")]

    named = {*targets(graph), *editor.subgraphs, *editor.names.constants, ROOT}
    missing = [
        target for subgraph in subgraphs for target in targets(subgraph) if target not in named
    ]
    if missing:
        with editor.inserting_before(graph.output_node()) as add:
            members = dict.fromkeys(target.partition(".")[0] for target in missing)
            add(runtime.keep, *map(add, members))


class _TreeCopy:
    """Copies the tree of modules, down to the leaves."""

    def __init__(
        self,
        names: Names,
        model: nn.Module,
        graphs: list[fx.Graph],
        opened: set[nn.Module],
        read_leaves: set[nn.Module],
    ) -> None:
        self._names, self._model, self._opened = names, model, opened
        by_target = {path or ROOT: module for module, path in names.modules.items()}
        calls, reads = (
            [node for graph in graphs for node in graph.find_nodes(op=op, sort=False)]
            for op in ("call_module", "get_attr")
        )
        self._leaves = {by_target.get(node.target) for node in calls} | read_leaves
        #: The modules that are arguments of calls, and so need their classes and attributes.
        self._passed = {
            by_target.get(node.target)
            for node in reads
            if any(user.target is not runtime.store for user in node.users)
        }
        self._targets = {node.target for node in (*calls, *reads)}
        self.copies = Copies({}, [])

    def build(self, subgraph_names: Collection[str]) -> nn.Module:
        root = self._copy(self._model, is_passed=False)
        for name, value in self._names.constants.items():
            if name in self._targets and type(value) is Tensor:
                root.register_buffer(name, value, persistent=False)
            elif name in self._targets:
                vars(root)[name] = value
        for name, value in vars(self._names.root).items():  # What other tracers have set there.
            if name in self._targets and not hasattr(root, name) and name not in subgraph_names:
                vars(root)[name] = root if name == ROOT else value
        return root

    def _is_shared(self, module: nn.Module) -> bool:
        """Whether it is a leaf, or a stock layer that was not traced through."""
        if module is self._model or module in self._leaves:
            return module is not self._model
        is_stock = type(module).__module__.startswith(("torch.nn", "torch.ao.nn", "torch.jit"))
        is_layer = is_stock and not isinstance(module, _CONTAINERS)
        return is_layer and self._opened.isdisjoint(module.modules())

    def _copy(self, module: nn.Module, is_passed: bool) -> nn.Module:
        if module in self.copies.twins:
            return self.copies.twins[module]
        if self._is_shared(module):
            return module
        is_passed = (is_passed or module in self._passed) and not isinstance(module, fx.GraphModule)
        members = {
            name: child
            for name, child in module._modules.items()
            if not isinstance(child, Subgraph)
        }
        children: dict[int, Any] = {
            id(child): self._copy(child, is_passed)
            for child in members.values()
            if child is not None
        }
        if is_passed or type(module) in _CONTAINERS or _needs_its_class(module):
            copy = object.__new__(type(module))
            copy_attributes(module, copy, {**children, id(module): copy})
            for name in () if is_passed else CALL_HOOKS:  # They are in the graph by now.
                vars(copy)[name].clear()
        else:
            copy = nn.Module()
            vars(copy).update({name: vars(module)[name].copy() for name in STATE_TABLES})
            vars(copy)["_modules"] = {
                name: children.get(id(child)) for name, child in members.items()
            }
            vars(copy)["training"] = module.training
        self.copies.twins[module] = copy
        self.copies.passed.extend([module] if is_passed else [])
        for name, value in plain_tensors(module).items():  # As buffers, they follow `to()`.
            if self._names.member(module, name) in self._targets:
                vars(copy).pop(name, None)
                copy._buffers[name] = value
                copy._non_persistent_buffers_set.add(name)
        return copy


def _needs_its_class(module: nn.Module) -> bool:
    """Whether its ``train``, ``state_dict`` or ``load_state_dict`` is not a plain module's."""
    kind = type(module)
    return not isinstance(module, fx.GraphModule) and (
        any(getattr(kind, name) is not stock for name, stock in _STOCK_METHODS.items())
        or any(map(vars(module).get, STATE_HOOKS))
    )


# Turn the notes on nodes about modes and checkpoints into nodes.
#
# A stretch of nodes noted with `("grad", False)` gets an `enter_mode` before it and a
# `leave_mode` after it. A stretch in a checkpoint moves into a subgraph, which one
# `run_checkpointed` node calls.


def add_context_nodes(editor: GraphEditor, graph: fx.Graph) -> None:
    """Do that for one graph. Its new subgraphs still have the notes of their inner contexts."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    _add_at_depth(editor, nodes, 0, None)


def _add_at_depth(
    editor: GraphEditor, nodes: list[fx.Node], depth: int, outer: fx.Node | None
) -> None:
    """``nodes`` share their first ``depth`` contexts, of which ``outer`` enters the last."""

    def context_of(node: fx.Node) -> Context | None:
        contexts = node.meta.get(CONTEXTS, ())
        return contexts[depth] if depth < len(contexts) else None

    stretches = [(context, list(group)) for context, group in itertools.groupby(nodes, context_of)]
    for context, stretch in stretches:
        if context is None:
            for node in stretch if outer is not None else ():
                if node.target in (runtime.guard, runtime.check_assert):
                    node.update_kwarg("modes", outer)  # It leaves them before it raises.
        elif context[0] == CHECKPOINT:
            _checkpoint(editor, stretch, depth + 1, dict(context[2]))
        else:
            options = {"outer": outer} if outer else {}
            with editor.inserting_before(stretch[0]) as add:
                entered = add(runtime.enter_mode, *context, **options)
            with editor.inserting_before(stretch[-1].next) as add:
                add(runtime.leave_mode, entered)
            _add_at_depth(editor, stretch, depth + 1, entered)


def _checkpoint(
    editor: GraphEditor, nodes: list[fx.Node], depth: int, options: dict[str, Any]
) -> None:
    inside, operands, results = set(nodes), free_variables(nodes), used_outside(nodes)
    name = editor.add_outlined("checkpointed", nodes, operands, results, depth)
    with editor.inserting_before(nodes[0]) as add:
        if "context_fn" in options:
            options["context_fn"] = add(editor.names.constant(options["context_fn"]))
        call = add(runtime.run_checkpointed, add(name), *operands, **options)
        for index, result in enumerate(results):
            item = copy_value_meta(result, add(operator.getitem, call, index))
            result.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        node.graph.erase_node(node)


# Get round the names that FX's generated code cannot spell, or that mean something else in it.
#
# A child called `in` or `graph` gets an alias such as `in_`. A tensor with such a name is read
# through `runtime.member`, so that it stays live. A keyword such as `"a.b"` is passed through
# `runtime.call_with_keywords`.


def respell_keywords(editor: GraphEditor, graph: fx.Graph) -> None:
    """Rewrite the calls that have a keyword which is no identifier."""
    for node in list(graph.nodes):
        if node.kwargs and not all(map(is_spellable, node.kwargs)):
            args = node.args
            with editor.inserting_before(node) as add:
                if node.op == "call_method":
                    callee, args = add(getattr, args[0], node.target), args[1:]
                elif node.op == "call_module":
                    callee = add(node.target)
                else:
                    callee = add(editor.names.constant(node.target))
            node.args, node.kwargs = (callee, args, dict(node.kwargs)), {}
            _retarget(node, runtime.call_with_keywords)


def respell_members(editor: GraphEditor, root: nn.Module, graph: fx.Graph) -> None:
    """Rewrite the targets that need it.

    That includes what the graph assigns to the root, which FX would copy to the graph module.
    """
    stored = {
        node.args[1]
        for node in graph.find_nodes(op="call_function", target=runtime.store, sort=False)
        if getattr(node.args[0], "target", None) == ROOT
    }
    for op in ("call_module", "get_attr"):
        for node in graph.find_nodes(op=op, sort=False):
            parts = str(node.target).split(".")
            is_taken = parts[0] in _graph_module_names() or node.target in stored
            if is_taken or any(map(_is_unspellable, parts)):
                _respell(editor, root, node, parts)


def _respell(editor: GraphEditor, root: nn.Module, node: fx.Node, parts: list[str]) -> None:
    owner, path = root, list[str]()
    for name in parts:
        value, is_top = getattr(owner, name), not path
        if not isinstance(value, nn.Module) and (is_top or _is_unspellable(name)):
            vars(root)[ROOT] = root
            with editor.inserting_before(node) as add:
                node.args = add(".".join(path) or ROOT), name
            _retarget(node, runtime.member)
            return
        if _is_unspellable(name) or (is_top and name in _graph_module_names()):
            name = "".join(letter if letter.isalnum() else "_" for letter in name) + "_"
            while getattr(owner, name, value) is not value:
                name += "_"
            vars(owner)[name] = value
        owner = value
        path.append(name)
    node.target = ".".join(path)


def _retarget(node: fx.Node, function: object) -> None:
    """Make a node a call of a function. FX finds nodes through a table by op and target."""
    graph = node.graph
    with graph.inserting_before(node):
        call = graph.create_node("call_function", function, node.args, node.kwargs, node.name)  # type: ignore[arg-type]
    call.meta = node.meta
    node.replace_all_uses_with(call)
    graph.erase_node(node)


@functools.cache
def _graph_module_names() -> frozenset[str]:
    """What a ``GraphModule`` has and a module has not, such as ``graph`` and ``code``."""
    return frozenset(dir(GraphModule(nn.Module(), fx.Graph()))) - frozenset(dir(nn.Module()))


@functools.lru_cache(maxsize=1024)
def _is_unspellable(name: str) -> bool:
    """FX writes any other name as ``getattr(self, "name")``, without escaping it."""
    needs_escapes = not name.isidentifier() and repr(name)[1:-1] != name
    return keyword.iskeyword(name) or needs_escapes or '"' in name
