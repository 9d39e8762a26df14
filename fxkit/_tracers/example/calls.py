"""Make a call on real values, add its node, and work out what is known of its result."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._compat.dispatch import storage_id, version
from fxkit._compat.tracing import has_hooks
from fxkit._graph import runtime
from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import LITERALS, is_structure
from fxkit._tracers.example.facts import DATA, NO_INPUTS, STATE, Facts
from fxkit._tracers.example.numbers import plain
from fxkit._tracers.recording.arguments import Tracked
from fxkit._tracers.recording.node_meta import (
    HELPER,
    leaves_of,
    name_of,
    updates_statistics,
    words,
    writes_in_place,
)
from fxkit._tracers.recording.torch_calls import SEEDING, is_own_generator, is_random

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

#: Calls whose results have as many parts as a size or a rank says.
_VARIABLE_LENGTH = words("split chunk unbind nonzero where gradient stride dim_order unravel")
#: Calls whose rank is decided by their other arguments alone.
_RESHAPES = words("view reshape expand repeat permute new_zeros new_ones new_full new_empty")
_RANDOM_LAYERS = words("Drop RReLU Attention Transformer Fractional")


class Calls:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run
        #: Whether a tensor that outlives the call was written to.
        self.has_written_outside = False
        #: The state in which the latest draw left each of the model's own generators, by its id.
        self.generators: dict[int, Tensor] = {}

    def torch_call(
        self, kind: str, target: Any, args: Any, kwargs: Any, naming: Any
    ) -> tuple[fx.Node, Any]:
        """Call one of PyTorch's functions or methods."""
        run, name = self._run, name_of(target)
        nodes = run.arguments.of_call(args, kwargs)
        args, kwargs = plain(args), kwargs and plain(kwargs)
        callee = _callee(kind, target)
        if is_own_generator(kwargs.get("generator")):
            callee = functools.partial(self._draw, callee)
        result = callee(*args, **kwargs)
        node = run.add_with_value(result, kind, target, *nodes, *naming)
        if not node.all_input_nodes and isinstance(result, LITERALS):
            run.graph.erase_node(node)  # Such as `torch._assert` on a condition that is guarded.
            return node, result

        is_reshape = name in _RESHAPES and torch.dtype not in map(type, (*args, *kwargs.values()))
        facts = self._derive(node, DATA if is_random(name) else 0, is_reshape)
        if is_random(name):
            run.effects.append(node)  # It moves the generator on.
        if updates_statistics(name):
            for known in (run.facts[one] for one in node.all_input_nodes[1:]):
                known.memory.written |= 0 if known.memory.is_outside else facts.own
        if name.startswith("squeeze"):
            facts.rank_from = None
        if target is runtime.store:
            run.forget_helpers()  # `x.data = y` may change the shape.
        written = None
        if is_write := writes_in_place(target, kwargs) or target is runtime.store:
            written = _destination(args, kwargs)
            self._see_write(node, leaves_of(_destination(node.args, node.kwargs)), facts.own)
        if args and isinstance(args[0], Tensor) and isinstance(first := node.args[0], fx.Node):
            _share_memory(facts, run.facts[first], args[0], result)
            if result is args[0] and not is_write:
                run.tensors.unchanged[node] = first
        if not (is_write or isinstance(result, Tensor)):
            self._guard_result(node, name, args, result)
        return node, run.objects.bind(result, node, written)

    def _draw(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Seeding a generator goes unheard, but it shows in the state, if only in a second run."""
        run, generator = self._run, kwargs["generator"]
        left = self.generators.get(id(generator))
        if left is not None and not torch.equal(left, generator.get_state()):
            raise run.refusal(SEEDING)
        result = callee(*args, **kwargs)
        self.generators[id(generator)] = generator.get_state()
        run.needs_second_look = run.needs_second_look or run.where()
        return result

    def _guard_result(self, node: fx.Node, name: str, args: Any, result: Any) -> None:
        """Guard what Python can tell from a result that is no tensor and no number."""
        run, varies = self._run, self._run.facts[node].depends_on
        if result is None and node.target is getattr:
            run.guard(node, "presence", False)
        elif result is None:
            run.note_effect(node)
        elif type(result) is bool:
            node.meta[HELPER] = True
            is_item = name == "item"  # Export cannot branch on it, but can check the tensor.
            tested = node.all_input_nodes[0] if is_item else node
            run.reading.decide(tested, result, is_tensor=is_item)
        elif not varies or type(result) in (int, float, torch.Size):
            return
        elif isinstance(result, LITERALS):
            run.guard(node, "value", result)
        elif name == "tolist":
            run.guard(node, "structure", describe(result, exact=False))
        elif isinstance(result, list | tuple) and _has_variable_length(name, args, result):
            run.guard(node, "len", len(result))

    def unseen_call(
        self, kind: str, target: Any, args: Any, kwargs: Any, naming: Any, compute: Any
    ) -> tuple[fx.Node, Any]:
        """Call a leaf or a box, of which only the arguments and the result can be seen."""
        run, given, objects = self._run, [*args, *kwargs.values()], []
        if all(type(one) is Tensor for one in given):
            nodes = run.arguments.of_call(args, kwargs)
        else:
            with run.arguments.by_reference(may_change=target in run.capture.changers):
                nodes = run.arguments.of_call(args, kwargs)
            args, kwargs = plain(args), plain(kwargs)
            given = list(run.arguments.contents((*args, *kwargs.values())))
            objects = [Tracked(one, None) for one in given if is_structure(one)]
        versions = [(one, version(one)) for one in given if isinstance(one, Tensor)]
        module: Any = run.capture.module_at(target) if kind == "call_module" else None
        is_stock = module is not None and _is_stock(module)
        callee = module if module is not None else compute or _callee(kind, target)
        if not (is_stock and _only_reads_parameters(module)):
            run.capture.snapshot.copy_parameters()
        if not is_stock:
            self.generators.clear()  # It may draw from them.
        was_set = is_stock and module in run.state.owners
        places = [] if is_stock and not module._modules else run.loans.check(kind, target, args)
        result = self._evaluate(callee, args, kwargs, is_stock and not was_set)
        run.loans.see_changes(places)
        node = run.add_with_value(result, kind, target, *nodes, *naming)

        is_fixed = is_stock and not _is_random_layer(type(module).__name__)
        facts = self._derive(node, STATE if is_fixed else DATA)
        written = [tensor for tensor, before in versions if version(tensor) != before]
        if written or not is_stock:
            self._see_write(node, [run.node_of(tensor) for tensor in written], facts.own)
        if not is_stock:
            facts.rank_from = None
            if not isinstance(result, Tensor):
                run.guard(node, "structure", describe(result, exact=False))
        run.objects.see_changes(target, objects)
        is_dirty = target is runtime.apply_function and any(result is one for one in written)
        return node, run.objects.bind(result, node, result if is_dirty else None)

    def _evaluate(self, callee: Any, args: Any, kwargs: Any, is_plain: bool) -> Any:
        try:
            if is_plain:
                return callee(*args, **kwargs)
            with self._run.function_mode:  # It notes new tensors, and unwraps traced sizes.
                return (callee.run if isinstance(callee, Box) else callee)(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            self._run.note_failure(error)
            raise

    def _derive(self, node: fx.Node, own: int, ignores_first_rank: bool = False) -> Facts:
        all_facts = self._run.facts
        ranks: frozenset[fx.Node] | None = NO_INPUTS
        for index, source in enumerate(node.all_input_nodes):
            known = all_facts[source]
            own |= known.depends_on
            counts = known.rank_from is not NO_INPUTS and (index or not ignores_first_rank)
            if counts and ranks is not None:
                ranks = None if known.rank_from is None else ranks | known.rank_from
        facts = all_facts[node] = Facts(own, ranks)
        return facts

    def _see_write(self, node: fx.Node, targets: list[Any], depends_on: int) -> None:
        run = self._run
        run.note_effect(node)
        for facts in (run.facts[one] for one in targets if isinstance(one, fx.Node)):
            facts.memory.written |= depends_on
            self.has_written_outside |= facts.memory.is_outside
            if facts.memory.is_outside or facts.own & DATA:
                run.effects.append(node)


def _destination(args: Any, kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0] if kwargs.get("out") is None else kwargs["out"]


def _share_memory(facts: Facts, source: Facts, tensor: Tensor, result: Any) -> None:
    """It matters only where a write through a view would change what is known."""
    if source.memory.is_outside or not source.own & DATA:
        part = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(part, Tensor) and storage_id(part) == storage_id(tensor):
            facts.memory = source.memory


def _has_variable_length(name: str, args: Any, result: Any) -> bool:
    if "split" in name and len(args) > 1 and isinstance(args[1], list | tuple):
        return False
    return type(result) is list or any(word in name for word in _VARIABLE_LENGTH)


def _callee(kind: str, target: Any) -> Any:
    if kind == "call_method":
        return lambda owner, /, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    return target


def _is_stock(module: nn.Module) -> bool:
    """Whether the kind and the rank of its result follow from those of its arguments."""
    return not (module._forward_hooks or module._forward_pre_hooks) and (
        type(module).__module__.startswith("torch.nn.modules.")
        and not isinstance(module, nn.Sequential)
    )


def _only_reads_parameters(layer: nn.Module) -> bool:
    """Those of such a stock layer, which are most of a model, need no copy to be put back."""
    has_other_code = layer._modules or has_hooks(layer) or "forward" in vars(layer)
    return not has_other_code and vars(layer).get("max_norm") is None


@functools.cache
def _is_random_layer(name: str) -> bool:
    return any(word in name for word in _RANDOM_LAYERS)
