"""Make a call on real values, add its node, and work out what is known of its result.

Of PyTorch's own functions and layers much is known: the rank of the result follows from those of
the arguments, and its structure is always the same. A leaf or a box may return anything, so its
result depends on everything, and a guard checks its structure.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import ARGUMENTS, sketch_arguments
from fxkit._compat import bytecode
from fxkit._compat.dispatch import is_own_generator, storage_id, version
from fxkit._compat.watching import (
    OperatorWatcher,
    may_draw,
    without_torch_function,
    written_tensors,
)
from fxkit._graph import runtime
from fxkit._graph.runtime import describe
from fxkit._recording.arguments import Arguments
from fxkit._recording.call_stack import Scope
from fxkit._recording.facts import DATA, NO_INPUTS, STATE, Facts, meta_for
from fxkit._recording.listener import active
from fxkit._recording.numbers import plain
from fxkit._recording.objects import value_of
from fxkit._recording.observers import SEEDING, name_of, writes_in_place
from fxkit._recording.recorder import EFFECT, HELPER, GraphRecorder, leaves_of
from fxkit._state.changes import Tracked
from fxkit._state.structure import LITERALS, is_numpy_item, is_structure
from fxkit._tracers.attributes import Assignments
from fxkit._tracers.capture import Capture
from fxkit._tracers.leaf_state import LeafStateCheck
from fxkit._tracers.results import LeafResults, Results
from fxkit._tracers.values import ExampleValues

#: Parts of the names of the calls that return a tuple as long as a size or a rank says.
_VARIABLE_LENGTH = (
    *("split", "chunk", "unbind", "nonzero", "where"),
    *("gradient", "stride", "dim_order", "unravel"),
)
#: The methods whose rank is decided by their other arguments alone.
_RESHAPES = frozenset(
    {
        "view",
        "reshape",
        "expand",
        "repeat",
        "permute",
        "new_zeros",
        "new_ones",
        "new_full",
        "new_empty",
    }
)


class NodeCall(NamedTuple):
    """The arguments of ``create_proxy``."""

    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The name and the annotation of the node.
    naming: tuple[Any, ...]

    def callee(self) -> Callable[..., Any]:
        if self.op == "call_method":
            return lambda owner, /, *args, **kwargs: getattr(owner, self.target)(*args, **kwargs)
        return self.target


class _Operators:
    """What the operators behind one call have really done."""

    def __init__(self) -> None:
        self.has_drawn = False
        self.written: list[Tensor] = []

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_drawn |= may_draw(operator)
        self.written += written_tensors(operator, args, kwargs)
        return operator(*args, **kwargs)


class Calls:
    """The calls of one run."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        values: ExampleValues,
        arguments: Arguments,
        results: Results,
        assignments: Assignments,
        leaf_state: LeafStateCheck | None,
    ) -> None:
        self._capture, self._recorder, self._values = capture, recorder, values
        self._arguments, self._results, self._facts = arguments, results, values.facts
        self._assignments, self._leaf_state = assignments, leaf_state
        self.leaf_results = LeafResults(capture.search, recorder, values, arguments, results)
        #: Whether a tensor that outlives the call was written to.
        self.has_written_state = False
        #: The state in which the latest draw left each of the model's generators, by its ``id``.
        self.generators: dict[int, Tensor] = {}
        #: The line and the calls of the first such draw.
        self.first_draw: tuple[str, list[Scope]] | None = None

    # PyTorch's functions and methods.

    def torch_call(self, call: NodeCall) -> tuple[fx.Node, Any]:
        """The node of the call, and what the model is to see of its result."""
        nodes, name = self._arguments.of_call(call.args, call.kwargs), name_of(call.target)
        args, kwargs = plain(call.args), plain(call.kwargs)
        callee, operators = call.callee(), _Operators()
        if is_own_generator(kwargs.get("generator")):
            callee = functools.partial(self._draw, callee)
        with self._watching(nodes, operators):
            result = callee(*args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray") and any(map(is_numpy_item, leaves_of(args))):
            nodes = nodes[0], {**nodes[1], "dtype": result.dtype}  # The node has Python's numbers.
        node = self._add_node(call, nodes, result)
        if not node.all_input_nodes and isinstance(result, LITERALS):
            node.graph.erase_node(node)  # Such as `torch._assert` on a condition that is guarded.
            return node, result

        is_reshape = name in _RESHAPES and torch.dtype not in map(type, (*args, *kwargs.values()))
        facts = self._derive(node, DATA if operators.has_drawn else 0, is_reshape)
        if name.startswith(("squeeze", "cov", "corrcoef")):  # Their rank follows the sizes.
            facts.rank_from = None
        if operators.has_drawn:
            self._recorder.effects.append(node)  # It moves the generator on.
        self._note_unannounced_writes(call, operators.written, facts.own)
        if call.target is runtime.store:
            self._recorder.clear_caches()  # `x.data = y` may change the shape.

        written = None
        if is_write := call.target is runtime.store or writes_in_place(call.target, kwargs):
            written = _destination(args, kwargs)
            self._note_write(node, leaves_of(_destination(node.args, node.kwargs)), facts.own)
        if args and isinstance(args[0], Tensor) and isinstance(first := node.args[0], fx.Node):
            _share_memory(facts, self._facts[first], args[0], result)
            if result is args[0] and not is_write:
                self._values.tensors.unchanged[node] = first
        if not is_write and (not isinstance(result, Tensor) or node.args[1:] == ("grad",)):
            self._guard_result(node, name, args, result)
        return node, self._results.bind(result, node, written)

    def _note_unannounced_writes(
        self, call: NodeCall, written: list[Tensor], depends_on: int
    ) -> None:
        """Batch norm updates its statistics, though nothing in the call says so."""
        storages = set(map(storage_id, written))
        for tensor in leaves_of((call.args, call.kwargs)) if written else ():
            if isinstance(tensor, Tensor) and storage_id(tensor) in storages:
                memory = self._facts[self._values.node_of(tensor)].memory
                memory.written |= 0 if memory.outlives_call else depends_on

    def _draw(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Seeding a generator goes unseen, but it shows in the state, if only in a second run."""
        generator = kwargs["generator"]
        left = self.generators.get(id(generator))
        if left is not None and not torch.equal(left, generator.get_state()):
            raise self._recorder.refuse(SEEDING)
        result = callee(*args, **kwargs)
        self.generators[id(generator)] = generator.get_state()
        self.first_draw = self.first_draw or (self._recorder.where(), self._recorder.stack.scopes())
        return result

    def _guard_result(self, node: fx.Node, name: str, args: Any, result: Any) -> None:
        """Guard what Python can tell from a result that is no tensor, or that may be ``None``."""
        guard = functools.partial(self._recorder.guard, node)
        if node.target is getattr and (result is None or node.args[1] == "grad"):
            guard("presence", result is not None)
        elif result is None:
            node.meta[EFFECT] = True
        elif type(result) is bool:
            node.meta[HELPER] = True
            is_item = name == "item"  # Export cannot branch on it, but can check the tensor.
            tested = node.all_input_nodes[0] if is_item else node
            self._values.decisions.decide(tested, result, is_tensor=is_item)
        elif name == "tolist" and self._facts[node].depends_on:
            guard("structure", describe(result, exact=False))
        elif not self._facts[node].depends_on or type(result) in (int, float, torch.Size):
            return
        elif isinstance(result, LITERALS):
            guard("value", result)
        elif isinstance(result, list | tuple) and _has_variable_length(name, args, result):
            frame = self._recorder.stack.innermost()
            is_expected = frame is not None and bytecode.is_unpacked(frame)
            is_asked_for = name == "chunk" and len(node.all_input_nodes) == 1
            guard("len", len(result), stays=is_expected or is_asked_for)

    # Leaves and boxes.

    def opaque_call(
        self, call: NodeCall, compute: Callable[..., Any] | None, follows: bool
    ) -> tuple[fx.Node, Any]:
        """Like ``torch_call``, for a call of which only the arguments and the result can be seen.

        ``compute`` stands in for the node's target, if it is given. ``follows`` is as for
        ``LeafResults.bind``.
        """
        nodes, args, kwargs, given = self._pass_arguments(call)
        objects = [Tracked(value, None) for value in given if is_structure(value)]
        versions = _versions(given)
        only_tensors = all(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        module = self._capture.names.module_at(call.target) if call.op == "call_module" else None
        is_stock = module is not None and _is_stock(module)
        if not is_stock:
            self.generators.clear()  # It may draw from them.

        places = self._leaf_state.check(call.op, call.target, args) if self._leaf_state else []
        is_plain = is_stock and module not in self._assignments.owners
        callee = module if module is not None else compute or call.callee()
        operators = _Operators()
        with self._values.without_stand_ins(given), self._watching(nodes, operators):
            sketch = None if only_tensors else sketch_arguments(args, kwargs, plain)
            result = self._evaluate(callee, args, kwargs, is_plain)
        if self._leaf_state:
            self._leaf_state.note_changes(callee, places)
        node = self._add_node(call, nodes, result)
        if sketch is not None:
            node.meta[ARGUMENTS] = sketch

        facts = self._derive(node, STATE if is_stock and not operators.has_drawn else DATA)
        written = [
            tensor
            for (tensor, old), (_, new) in zip(versions, _versions(given), strict=True)
            if old != new
        ]
        if written or not is_stock:
            self._note_write(node, list(map(self._values.node_of, written)), facts.own)
        if not is_stock:
            facts.rank_from = None
        self._results.rebind_changed(call.target, objects)
        is_dirty = call.target is runtime.apply_function and any(
            result is tensor for tensor in written
        )
        if is_stock or is_dirty:
            return node, self._results.bind(result, node, result if is_dirty else None)
        is_leaf = module is not None or isinstance(callee, Box)
        return node, self.leaf_results.bind(callee, result, node, follows and is_leaf)

    def _pass_arguments(self, call: NodeCall) -> tuple[Any, Any, Any, list[Any]]:
        """The node's arguments, the callee's ``args`` and ``kwargs``, and all that is in those."""
        given = [*call.args, *call.kwargs.values()]
        if all(type(value) is Tensor for value in given):
            return self._arguments.of_call(call.args, call.kwargs), call.args, call.kwargs, given
        with self._arguments.by_reference(may_change=call.target in self._capture.lessons.changers):
            nodes = self._arguments.of_call(call.args, call.kwargs)
        args, kwargs = plain(call.args), plain(call.kwargs)
        return nodes, args, kwargs, self._known_contents((*args, *kwargs.values()))

    def _known_contents(self, values: tuple[Any, ...]) -> list[Any]:
        """What is in some arguments, but for the parts of a passed object that have no nodes."""
        tracked, passed = self._arguments.tracked, self._results.passed
        found, closed = [], passed.keys() - tracked.keys()
        for part in self._arguments.contents(values, closed):
            behind = value_of(part)
            if id(behind) in closed:
                found += [item for item in self._arguments.contents(behind) if id(item) in tracked]
            elif id(behind) in passed and behind is not part:
                found += self._arguments.contents(behind)
            else:
                found.append(behind)
        return found

    def _evaluate(self, callee: Any, args: Any, kwargs: Any, is_plain: bool) -> Any:
        """Run a leaf or a box. Unless it ``is_plain``, it may meet traced sizes or keep tensors."""
        recorder, was_on_meta = self._recorder, active.is_leaf_on_meta
        try:
            if is_plain:
                return callee(*args, **kwargs)
            given = leaves_of((args, kwargs))
            active.is_leaf_on_meta = any(isinstance(arg, Tensor) and arg.is_meta for arg in given)
            with recorder.observers.function_mode, recorder.stack.inside(None, sys._getframe()):
                return (callee.run if isinstance(callee, Box) else callee)(*args, **kwargs)
        except Exception as error:
            recorder.raised_in_leaf = error
            if isinstance(error, RuntimeError | IndexError | ValueError):
                recorder.note_failure(error)
            raise
        finally:
            active.is_leaf_on_meta = was_on_meta

    # Both.

    def _watching(self, nodes: Any, operators: _Operators) -> AbstractContextManager[None]:
        """Watch a call's operators if a draw or a write could turn a constant into data."""
        used = [leaf for leaf in leaves_of(nodes) if isinstance(leaf, fx.Node)]
        has_data = any(self._facts[node].depends_on & DATA for node in used)
        tensors = (node for node in used if "tensor_meta" in node.meta)
        if has_data and all(self._facts[node].depends_on & (DATA | STATE) for node in tensors):
            return nullcontext()
        return OperatorWatcher(operators.run).in_this_thread()

    def _add_node(self, call: NodeCall, nodes: Any, result: Any) -> fx.Node:
        create = functools.partial(
            self._recorder.tracer.create_node, call.op, call.target, *nodes, *call.naming
        )
        return self._recorder.with_meta(call.target, meta_for(result), create)

    def _derive(self, node: fx.Node, depends_on: int, ignores_first_rank: bool = False) -> Facts:
        """The facts of a node, from those of its arguments and what it ``depends_on`` itself."""
        rank_from: frozenset[fx.Node] | None = NO_INPUTS
        for index, source in enumerate(node.all_input_nodes):
            known = self._facts[source]
            depends_on |= known.depends_on
            counts = known.rank_from is not NO_INPUTS and (index or not ignores_first_rank)
            if counts and rank_from is not None:
                rank_from = None if known.rank_from is None else rank_from | known.rank_from
        facts = self._facts[node] = Facts(depends_on, rank_from)
        return facts

    def _note_write(self, node: fx.Node, targets: list[Any], depends_on: int) -> None:
        node.meta[EFFECT] = True
        for facts in (self._facts[target] for target in targets if isinstance(target, fx.Node)):
            facts.memory.written |= depends_on
            self.has_written_state |= facts.memory.outlives_call
            if facts.memory.outlives_call or facts.own & DATA:
                self._recorder.effects.append(node)


def _versions(values: list[Any]) -> list[tuple[Tensor, int]]:
    with without_torch_function():
        return [(value, version(value)) for value in values if isinstance(value, Tensor)]


def _destination(args: Any, kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0] if kwargs.get("out") is None else kwargs["out"]


def _share_memory(facts: Facts, source: Facts, tensor: Tensor, result: Any) -> None:
    """Note that a result is a view. It matters only where a write would change what is known."""
    if source.memory.outlives_call or source.memory.has_views or not source.own & DATA:
        part = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(part, Tensor) and storage_id(part) == storage_id(tensor):
            facts.memory, source.memory.has_views = source.memory, True


def _has_variable_length(name: str, args: Any, result: Any) -> bool:
    if "split" in name and len(args) > 1 and isinstance(args[1], list | tuple):
        return False
    return type(result) is list or any(word in name for word in _VARIABLE_LENGTH)


def _is_stock(module: nn.Module) -> bool:
    """Whether the kind and the rank of its result follow from those of its arguments."""
    if module._forward_hooks or module._forward_pre_hooks or isinstance(module, nn.Sequential):
        return False
    return type(module).__module__.startswith("torch.nn.modules.")
