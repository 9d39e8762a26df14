"""Get round the names that FX's generated code cannot spell, or that mean something else in it.

A child called ``in`` or ``graph`` gets an alias such as ``in_``. A tensor with such a name is read
through ``runtime.member``, so that it stays live. A keyword such as ``"a.b"`` is passed through
``runtime.call_with_keywords``.
"""

from __future__ import annotations

import functools
import keyword

from torch import fx, nn

from fxkit._graph import runtime
from fxkit._graph.module import ROOT, GraphModule
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.recording.signature import is_spellable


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
