"""Put a call of a box in the place of a match, behind checks of the match's conditions.

The three kinds of graph differ in what a call and a check are:

========================  =======================  ==============================================
graph                     the call                 a condition
========================  =======================  ==============================================
traced from an example    the box                  a ``guard`` node
Dynamo's                  the box                  one of Dynamo's guards, so it compiles again
exported, or ``make_fx``  the box's operator       ``aten._assert_scalar``
========================  =======================  ==============================================

The last two check dtypes, ranks and static sizes themselves.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.sketch import SKETCH, sketch
from fxkit._compat import aot_autograd, shapes
from fxkit._compat.dispatch import aten, tree_map_only
from fxkit._graph.outline import copy_value_meta
from fxkit._graph.runtime import enter_mode, guard, leave_mode
from fxkit._graph.tags import tags
from fxkit._lowering.bodies import inline
from fxkit._lowering.calls import call_of, fetch_target, has_noted_value, noted_value
from fxkit._operators.metadata import autocasting, current_autocast
from fxkit._recognize.conditions import Aspect, Condition
from fxkit._recognize.patterns import RegionInput
from fxkit._recognize.regions import waiting_for
from fxkit._recognize.search import Match, line_or_call
from fxkit._recognize.steps import Steps

_SYMBOLS = {operator.eq: "==", operator.ne: "!=", operator.le: "<="}
#: The aspects of a tensor that follow from the same aspects of the tensors that it is made from.
_INHERITED_ASPECTS = ("dtype", "device", "ndim")
_FIX = "Call recognize on a graph that was traced with an input like this one."


class Replacer:
    """Rewrites one graph."""

    def __init__(self, steps: Steps) -> None:
        self._owner, self._graph, self._steps = steps.owner, steps.owner.graph, steps
        #: What stands for each result that has been replaced. Later matches name the old nodes.
        self._replaced: dict[fx.Node, fx.Node] = {}
        #: The call for each match, by the last of its results.
        self._calls: dict[fx.Node, fx.Node] = {}
        self._erased: set[fx.Node] = set()
        self._traces: dict[Hashable, fx.GraphModule] = {}
        #: The mode that each node runs in, which a failing guard must leave.
        self._modes: dict[fx.Node, fx.Node | None] = {}
        entered: list[fx.Node | None] = [None]
        for node in self._graph.nodes:
            if node.target is enter_mode:
                entered.append(node)
            elif node.target is leave_mode:
                entered.pop()
            self._modes[node] = entered[-1]

    def replace_all(self, matches: Sequence[Match]) -> None:
        place = self._steps.position.__getitem__
        for match in sorted(matches, key=lambda match: max(map(place, match.region.results))):
            self._replace(match)
        # Matches may share the steps that compute sizes, so nothing goes before all are replaced.
        for match in sorted(matches, key=lambda match: -max(map(place, match.region.results))):
            self._erase(match)
        for node in self._steps.added.values():
            if not node.users and node not in self._erased:
                self._graph.erase_node(node)
        self._owner.recompile()

    def _inputs(self, match: Match) -> list[fx.Node]:
        return [self._replaced.get(node, node) for node in match.region.inputs]

    def _replace(self, match: Match) -> None:
        results, inputs = match.region.results, self._inputs(match)
        last = max(results)
        waiting = waiting_for(results)
        with self._graph.inserting_before(last):
            for condition in match.verdict.conditions:
                self._check(condition, inputs, match, last)
            self._guard_layer_modes(match, last)
            call, values = self._call(match, inputs, last)
            for index, old in enumerate(results):
                if not match.verdict.keeps_layout[index]:
                    order = match.region.result_specs[index].order
                    values[index] = self._laid_out(values[index], old, order)
                elif self._steps.is_written_after(old, last):  # The box may have saved it.
                    values[index] = self._unary(aten.clone.default, values[index], old)
            values = self._chosen(match, inputs, values)
            for old, new in zip(results, values, strict=True):
                old.replace_all_uses_with(new)
            if "val" in last.meta:
                with autocasting(match.region.autocast):
                    values = self._make_operator(call, values)
                for old, new in zip(results, values, strict=True):
                    old.name, new.name = new.name, old.name  # A program's signature has names.
        for node in waiting:
            last.prepend(node)
        self._replaced.update(zip(results, values, strict=True))
        self._calls[last] = call

    def _chosen(self, match: Match, inputs: list[fx.Node], values: list[fx.Node]) -> list[fx.Node]:
        """What takes the place of the region's results. Behind guards, that is the box's own."""
        return values

    def _call(
        self, match: Match, inputs: list[fx.Node], last: fx.Node
    ) -> tuple[fx.Node, list[fx.Node]]:
        """The box's node, and a node for each of its results."""
        pattern, results = match.pattern, match.region.results
        values = dict(match.binding)
        for name, leaf in match.binding.items():
            if isinstance(leaf, RegionInput):
                values[name] = inputs[leaf.index]
                if leaf.adapter:
                    values[name] = self._unary(
                        getattr(aten, leaf.adapter).default, values[name], last
                    )
                if self._steps.is_written_after(match.region.inputs[leaf.index], last):
                    values[name] = self._unary(aten.clone.default, values[name], last)
        args, kwargs = pattern.arguments(values)
        call = _placed_like(last, self._graph.call_function(pattern.box, args, kwargs))
        shared = set.intersection(*(set(tags(node)) for node in match.region.cut.members))
        tags(call).update(shared, pattern.box.tags)
        if not pattern.returns_tuple:
            return call, [copy_value_meta(last, call)]
        if SKETCH in last.meta:
            with shapes.Sandbox().mode:
                call.meta[SKETCH] = sketch(tuple(node.meta[SKETCH].make() for node in results))
        for key in ("val", "example_value"):
            if key in last.meta:
                call.meta[key] = tuple(node.meta[key] for node in results)
        items = [
            self._graph.call_function(operator.getitem, (call, i)) for i in range(len(results))
        ]
        return call, [
            _placed_like(last, copy_value_meta(old, item))
            for old, item in zip(results, items, strict=True)
        ]

    def _laid_out(self, node: fx.Node, like: fx.Node, order: tuple[int, ...]) -> fx.Node:
        """A copy with the strides of the region's result, on which a later ``view`` may count."""
        steps: list[tuple[Any, ...]] = [(aten.contiguous.default,)]
        if list(order) != sorted(order):
            back = [order.index(dim) for dim in range(len(order))]
            steps = [(aten.permute.default, list(order)), *steps, (aten.permute.default, back)]
        for target, *args in steps:
            node = self._unary(target, node, like, *args)
        return copy_value_meta(like, node)

    def _unary(self, target: Any, source: fx.Node, like: fx.Node, *args: Any) -> fx.Node:
        """A new call of an operator on one tensor, with its value noted as that tensor's is."""
        node = self._graph.call_function(target, (source, *args))
        for key in {"val", "example_value"}.intersection(source.meta):
            with source.meta[key].fake_mode:
                node.meta[key] = target(source.meta[key], *args)
        if SKETCH in source.meta:
            with shapes.Sandbox().mode:
                node.meta[SKETCH] = sketch(target(source.meta[SKETCH].make(), *args))
        return _placed_like(like, node)

    def _make_operator(self, call: fx.Node, results: list[fx.Node]) -> list[fx.Node]:
        """Put a trace of the call in its place, and return what then stands for ``results``."""
        nodes = call.all_input_nodes
        values = [noted_value(n) if has_noted_value(n) else fetch_target(n) for n in nodes]
        mode = aot_autograd.fake_mode_of([values, call.meta["val"]])
        assert mode is not None
        values = tree_map_only(
            Tensor, lambda t: t if aot_autograd.is_plain_fake(t) else mode.from_tensor(t), values
        )

        geometry = [(value.shape, value.stride(), value.dtype, value.device) for value in values]
        arguments = fx.map_arg((call.args, call.kwargs), lambda node: f"input {nodes.index(node)}")
        key = call.target, repr((arguments, geometry)), current_autocast()
        if key not in self._traces:
            self._traces[key] = aot_autograd.trace_on_fakes(
                call_of(call), values, mode, pre_dispatch=True
            )
        holder = self._graph.call_function(tuple, (results,))  # Its arguments follow the change.
        for node in inline(call, self._traces[key], nodes):
            _placed_like(call, node)
        results = holder.all_input_nodes
        self._graph.erase_node(holder)
        return results

    def _check(
        self, condition: Condition, inputs: list[fx.Node], match: Match, last: fx.Node
    ) -> None:
        left, compare, right = condition
        reads = [side for side in (left, right) if isinstance(side, Aspect)]
        if all(_is_fixed(read, inputs) for read in reads):
            return
        words = _in_words(left, inputs), _SYMBOLS[compare], _in_words(right, inputs)
        text = f"Box {match.pattern.box.name} matches only if {' '.join(words)}"
        if has_noted_value(last):
            self._check_symbols(condition, inputs, text, last)
        elif left.aspect in _INHERITED_ASPECTS and compare is operator.eq and len(reads) == 1:
            self._guard(
                inputs[left.input], left.aspect, right, f"{text}:\n{line_or_call(last)}", last
            )
        else:
            sides = [self._read(side, inputs) for side in (left, right)]
            holds = self._graph.call_function(compare, tuple(sides))
            self._guard(holds, "bool", True, f"{text}:\n{line_or_call(last)}", last)

    def _check_symbols(
        self, condition: Condition, inputs: list[fx.Node], text: str, last: fx.Node
    ) -> None:
        """In a compiler's graph, where only a symbol can have another value than the example's."""
        left, compare, right = condition
        holds = compare(*(_noted(side, inputs) for side in (left, right)))
        if not isinstance(holds, torch.SymBool):
            return
        if "val" not in last.meta:
            shapes.assume(holds)
            return
        sides = [self._read_size(side, inputs, last) for side in (left, right)]
        node = _placed_like(last, self._graph.call_function(compare, tuple(sides)))
        node.meta["val"] = holds
        check = self._graph.call_function(aot_autograd.assert_scalar, (node, f"{text}."))
        _placed_like(last, check).meta["val"] = None

    def _read(self, side: Any, inputs: list[fx.Node]) -> Any:
        if not isinstance(side, Aspect):
            return side
        node = inputs[side.input]
        if side.aspect == "autocast":
            device = self._graph.call_function(getattr, (node, "device"))
            kind = self._graph.call_function(getattr, (device, "type"))
            node = self._graph.call_function(torch.is_autocast_enabled, (kind,))
        elif side.aspect != "value":
            node = self._graph.call_function(getattr, (node, side.aspect))
        if side.dim is not None:
            node = self._graph.call_function(operator.getitem, (node, side.dim))
        return node

    def _read_size(self, side: Any, inputs: list[fx.Node], last: fx.Node) -> Any:
        value = _noted(side, inputs)
        if not isinstance(value, shapes.Symbolic):
            return value
        if side.dim is None:
            return inputs[side.input]
        node = self._graph.call_function(aten.sym_size.int, (inputs[side.input], side.dim))
        node.meta["val"] = value
        return _placed_like(last, node)

    def _guard(self, node: fx.Node, aspect: str, expected: Any, where: str, at: fx.Node) -> None:
        options = {"modes": self._modes[at]} if self._modes.get(at) else {}
        self._graph.call_function(guard, (node, aspect, expected, where), {**options, "fix": _FIX})

    def _guard_layer_modes(self, match: Match, last: fx.Node) -> None:
        """A dropout layer in ``eval()`` has gone into the box, and ``train()`` cannot wake it."""
        for node in match.region.nodes:
            if node.op == "get_attr" and not has_noted_value(last):  # Its number is in the call.
                (number,) = self._steps[node].behaviour.numbers
                where = f"Box {match.pattern.box.name} matches only if {node.target} == {number}"
                self._guard(self._graph.call_method("item", (node,)), "value", number, where, last)
                self._guard(node, "requires_grad", False, where, last)
            if not self._steps[node].behaviour.follows_mode:
                continue
            for path, part in fetch_target(node).named_modules(prefix=str(node.target)):
                flag = self._graph.create_node("get_attr", f"{path}.training")
                name = match.pattern.box.name
                where = f"Box {name} matches only if {path}.training == {part.training}"
                self._guard(flag, "bool", part.training, f"{where}:\n{line_or_call(last)}", last)

    def _erase(self, match: Match) -> None:
        """Erase the region's steps and what only they have used, but for those that others use."""
        inputs, pending = self._inputs(match), list(match.region.nodes)
        while pending:
            node = pending.pop()
            if node in self._erased or not all(map(self._only_reads_metadata, node.users)):
                continue
            self._erased.add(node)
            for user in list(node.users):
                if user.target is getattr:  # All tensors of a step are on one device.
                    user.replace_input_with(node, min(inputs[: len(match.region.leaf_specs)]))
                    continue
                if user.target is guard:
                    self._guard_leaves_instead(user, match)
                self._graph.erase_node(user)
            sources = [
                n
                for n in node.all_input_nodes
                if n in self._steps and not self._steps[n].behaviour.draws
            ]
            self._graph.erase_node(node)
            pending += [source for source in sources if not source.users]

    def _only_reads_metadata(self, node: fx.Node) -> bool:
        if node.target is guard:
            return node.args[1] in _INHERITED_ASPECTS
        is_device = node.target is getattr and node.args[1:] == ("device",)
        return is_device or node.target is aot_autograd.assert_tensor_metadata

    def _guard_leaves_instead(self, check: fx.Node, match: Match) -> None:
        """Guard the box's arguments in place of a tensor that is no longer computed."""
        aspect, where = str(check.args[1]), str(check.args[3])
        inputs = self._inputs(match)
        last = next(node for node in match.region.results if node in self._calls)
        with self._graph.inserting_before(self._calls[last]):
            for index, spec in enumerate(match.region.leaf_specs):
                expected = len(spec.shape) if aspect == "ndim" else getattr(spec, aspect)
                self._guard(inputs[index], aspect, expected, where, last)


def _is_fixed(read: Aspect, inputs: list[fx.Node]) -> bool:
    """Whether it is a size or the rank of a parameter, which keeps its shape."""
    node = inputs[read.input]
    is_parameter = node.op == "get_attr" and isinstance(fetch_target(node), nn.Parameter)
    return is_parameter and read.aspect in ("shape", "ndim")


def _placed_like(source: fx.Node, node: fx.Node) -> fx.Node:
    """Note that a new node comes from the same place in the model as ``source``."""
    for key in ("stack_trace", "nn_module_stack"):
        if key in source.meta:
            node.meta[key] = source.meta[key]
    if "torch_fn" in source.meta:  # An export needs one. Quantizers take it for the kind of layer.
        node.meta["torch_fn"] = (
            node.name,
            f"OpOverload.{getattr(node.target, '__name__', node.name)}",
        )
    return node


def _noted(side: Any, inputs: list[fx.Node]) -> Any:
    if not isinstance(side, Aspect):
        return side
    node = inputs[side.input]
    value = noted_value(node) if has_noted_value(node) else fetch_target(node)
    value = value if side.aspect == "value" else getattr(value, side.aspect)
    return value if side.dim is None else value[side.dim]


def _in_words(side: Any, inputs: list[fx.Node]) -> str:
    if not isinstance(side, Aspect):
        return repr(side)
    attribute = "" if side.aspect == "value" else f".{side.aspect}"
    return inputs[side.input].name + attribute + ("" if side.dim is None else f"[{side.dim}]")
