"""Run a body once, in a dry run, and write down what it did as ``OutputMetadata``.

The operands are fake tensors, or real ones that belong to the caller of ``observe``. For::

    def body(x, total):
        total.add_(x.sum())
        return x[:2], x.sin()

it finds that operand 1 is written to, that the first result is ``aten.slice`` of operand 0, the
sizes of both results, and that the gradient of each reaches operand 0.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxkit._compat import autograd, dispatch, shapes
from fxkit._compat.dispatch import OpOverload, storage_id
from fxkit._compat.monitoring import unmonitored
from fxkit._compat.patching import Patches
from fxkit._compat.watching import OperatorWatcher, call_draws, written_tensors
from fxkit._errors import is_installed, without_warnings
from fxkit._graph.outline import reachable
from fxkit._operators.metadata import (
    Autocast,
    Leaf,
    Needs,
    OutputMetadata,
    Purity,
    Size,
    Unknown,
    View,
    ViewStep,
    autocasting,
    layout_of,
    wrapper_of,
)
from fxkit._operators.signature import Signature
from fxkit._operators.tree import Flattened, Flattener, Unsupported, number_kind
from fxkit._state.changes import Change
from fxkit._state.dry_run import DryRun, dry_run
from fxkit._state.functions import global_names
from fxkit._state.places import Pickled
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._state.structure import tensors_in
from fxkit._state.thread import thread_state

BodyRunner = Callable[[Sequence[Any]], Any]
#: Turns a number of the run into a ``Size``, or into ``None`` if it depends on a tensor's values.
ToFormula = Callable[[Any], Any]

_GENERATOR_STATE = frozenset({"fork_rng", "manual_seed", "set_rng_state", "set_state"})
#: With these a body can tell a capture's tensors from real ones, or does what is no operator. A
#: library that asks has a path for captures, but the user's own code may not.
_TELL_FAKES_APART = frozenset(
    "FakeTensor Parameter data_ptr grad grad_fn is_compiling is_exporting is_fake is_leaf "  # noqa: SIM905
    "record_function requires_grad retain_grad stream".split()
)
_BUILTINS_IN_DOUBT = frozenset({"breakpoint", "id", "input", "open", "type"})


@contextlib.contextmanager
def dry_run_of(signature: Signature, *functions: object) -> Iterator[DryRun]:
    """A dry run for some of a box's functions, unseen by any tracer and without warnings."""
    roots = (*functions, *signature.roots)
    on_fakes = dispatch.fake_mode() is not None
    with thread_state(tracer=None), without_warnings(), dry_run(*roots, on_fakes=on_fakes) as run:
        yield run


def observe(
    signature: Signature,
    run: BodyRunner,
    inputs: Sequence[Any],
    needs: Needs,
    autocast: Autocast,
    to_formula: ToFormula = lambda number: number,
) -> OutputMetadata:
    """Call ``run`` on ``inputs``, which it may change."""
    box, ran = signature.box, CodeThatRan()
    with torch.set_grad_enabled(needs is not None), autocasting(autocast):
        operands, sources = autograd.differentiable_aliases(inputs, needs or ())
        geometry = [_geometry(operands[index]) for index in signature.tensors]
        watcher = BodyWatcher(signature, operands)
        with dry_run_of(signature, box.fake) as dry:
            with watcher.watching():
                tree, results = _flatten_new(ran.call(functools.partial(run, operands)), dry)
            if geometry != [_geometry(operands[index]) for index in signature.tensors]:
                raise box.error("changes the shape or memory of a tensor that it is given.")
            written = tuple(sorted(watcher.written))
            values = [*results, *(operands[index] for index in written)]
            graph = _AutogradGraph(signature, watcher, sources, inputs)
            # This runs each backward of the user's, and a graph of the body holds what those read.
            leaves = ran.call(lambda: [leaf_of(v, to_formula, graph.reach(v)) for v in values])
            changes = dry.changes()
            purity, draws = _purity(signature, watcher, dry, changes)
            purity = purity if values else Purity.EFFECTS  # Why else would it be called?
            why_opaque = _why_opaque(purity, watcher, dry, functools.partial(run, operands))
        own = frozenset(change.address for change in changes)
        reads = Reads(signature.roots, ran, ignored=own, tensors=False)

    for position, result in enumerate(results):
        if isinstance(result, Tensor):
            view, shares_an_operand = _find_view(position, results, operands, watcher)
            if view is None:
                leaves[position] = replace(leaves[position], is_disguised=shares_an_operand)
            else:
                leaves[position] = replace(leaves[position], view=_in_formulas(view, to_formula))
    return OutputMetadata(
        tree,
        tuple(leaves),
        written,
        frozenset(graph.saved),
        purity,
        draws,
        needs=needs,
        why_opaque=why_opaque or _why_doubted(signature, reads, ran),
        has_own_backward=graph.has_function or "register_hook" in ran.names(),
        reads=reads,
        changes=own,
    )


def _why_opaque(purity: Purity, watcher: BodyWatcher, run: DryRun, call: Callable[[], Any]) -> str:
    """Why the operators of this run cannot stand for the body, or ``""``."""
    mode = dispatch.fake_mode()
    if purity is Purity.EFFECTS:
        return "it has effects, which a trace of its body would not repeat"
    if purity is Purity.OPAQUE or mode is None:
        return OutputMetadata.why_opaque
    if shapes.has_read_values(mode):
        return "its body computes a size or a number from real values"
    if run.draws.from_torch:  # An operator on fake tensors draws nothing.
        return "its body sets the state of a generator"
    if any(catches_failure(call, operator) for operator in watcher.may_fail):
        return "its body catches the failure of an operator"
    return watcher.why_opaque


def _why_doubted(signature: Signature, reads: Reads, ran: CodeThatRan) -> str:
    """Why the body may do on real tensors what it has not done on fake ones, or ``""``."""
    names = ran.names()
    doubts = names & (_GENERATOR_STATE | signature.tensor_attributes)
    doubts |= ran.names(installed=False) & _TELL_FAKES_APART
    own = {
        name for code in ran if not is_installed(code.co_filename) for name in global_names(code)
    }
    for name in sorted(doubts | (own & _BUILTINS_IN_DOUBT)):
        return f"its body uses `{name}`, which a trace cannot follow"
    return reads.unguarded and f"its body uses {reads.unguarded}, which a trace cannot follow"


def _flatten_new(result: Any, run: DryRun) -> Flattened:
    """Take a result apart. The caller gets copies of its objects, so those must be new ones."""
    if type(result) is Flattened:
        return result
    flattener = Flattener()
    tree = flattener.flatten(result, (None,), "the result")
    for value in flattener.plain_objects:
        if value in run:
            raise Unsupported(value, "an object that it did not make")
    return Flattened(tree, flattener.leaves)


def _purity(
    signature: Signature, watcher: BodyWatcher, run: DryRun, changes: list[Change]
) -> tuple[Purity, bool]:
    """The purity of the body that has just run, and whether it drew from any global generator."""
    box = signature.box
    has_own_generator = any(isinstance(change.place, Pickled) for change in changes)
    if (has_own_generator or watcher.has_own_generator) and (box.recompute or box.kernels):
        raise box.error(
            "draws from a generator of its own, so running it again for its gradients would draw "
            "other numbers. Use PyTorch's global generator, or drop recompute=True and its kernels."
        )
    from_torch, from_python = run.draws.from_torch, run.draws.from_python
    purity = max(watcher.purity, Purity.RANDOM if from_torch else Purity.PURE)
    if changes or run.printed or from_python:
        purity = Purity.EFFECTS
    return purity, watcher.draws or from_torch or from_python


def _geometry(tensor: Tensor) -> tuple[int, ...]:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return storage_id(tensor), tensor.ndim, *map(shapes.estimate, sizes)


def leaf_of(value: Any, to_formula: ToFormula, reach: frozenset[int] = frozenset()) -> Leaf:
    """Describe a tensor or a number of a run."""

    def size(number: Any) -> Size:
        formula = to_formula(number)
        return Unknown(str(number)) if formula is None else formula

    if not isinstance(value, Tensor):
        return Leaf(number_kind(value) or "", (size(value),))
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise NotImplementedError(f"an operator cannot return a tensor like this: {value.layout}")
    wrapper = wrapper_of(dispatch.waited(value))
    sizes, order = tuple(map(size, value.shape)), layout_of(value)[0]
    return Leaf("Tensor", sizes, value.dtype, value.device, order, reach=reach, wrapper=wrapper)


def _find_view(
    position: int, results: Sequence[Any], operands: Sequence[Any], watcher: BodyWatcher
) -> tuple[View | None, bool]:
    """How to make a result again without a copy, and whether it is in an operand's memory.

    There is no such way if a hook or an ``autograd.Function`` gives it a gradient of its own.
    """
    result = results[position]
    shares_an_operand = storage_id(result) in watcher.operand_in
    bases: dict[int, int] = {}
    if shares_an_operand:
        bases = {id(operand): index for index, operand in enumerate(operands)}
    else:
        for index, other in enumerate(results):
            # Of two results that are the same tensor, the first is the base.
            if other is not result or index < position:
                bases.setdefault(id(other), index)

    tensor = result
    steps: list[Any] = []
    while True:
        if dispatch.has_gradient_hooks(tensor) and (shares_an_operand or steps):
            return None, shares_an_operand
        if id(tensor) in bases:
            break
        if id(tensor) not in watcher.views or autograd.is_custom_backward(tensor.grad_fn):
            return None, shares_an_operand
        _, tensor, step = watcher.views[id(tensor)]
        steps.insert(0, step)
    if tensor.requires_grad and not result.requires_grad:
        steps.append((torch.ops.aten.detach.default, (), {}, None))
    return View(shares_an_operand, bases[id(tensor)], tuple(steps)), shares_an_operand


def _in_formulas(view: View, to_formula: ToFormula) -> View | None:
    """The view with formulas for its symbolic sizes, or ``None`` if it depends on values."""
    steps = []
    for op, args, kwargs, index in view.steps:
        for arg in dispatch.tree_leaves(args):
            if isinstance(arg, Tensor) or (arg is not None and to_formula(arg) is None):
                return None
        steps.append((op, dispatch.tree_map_only(torch.SymInt, to_formula, args), kwargs, index))
    return view._replace(steps=tuple(steps))


class _AutogradGraph:
    """Reads the graph that the body has built."""

    def __init__(
        self,
        signature: Signature,
        watcher: BodyWatcher,
        sources: dict[int, GradientEdge],
        inputs: Sequence[Any],
    ) -> None:
        self._box, self._watcher, self._sources = signature.box, watcher, sources
        # Backward is cheap on fakes, but would add conditions on symbolic sizes.
        sizes = [size for index in signature.tensors for size in inputs[index].shape]
        is_static = all(type(size) is int for size in sizes)
        self._is_cheap_to_run = is_static and dispatch.fake_mode() is not None
        #: The operands that the graph keeps for backward, as far as ``reach`` has seen it.
        self.saved: set[int] = set()
        #: Whether it has the node of an ``autograd.Function`` other than a box's.
        self.has_function = False

    def reach(self, value: Any) -> frozenset[int]:
        """The operands that get a gradient through a value."""
        if not isinstance(value, Tensor) or not value.requires_grad:
            return frozenset()
        root = get_gradient_edge(value)
        source_nodes = {edge.node for edge in self._sources.values()}
        edges, should_run = set[Any]([(root.node, root.output_nr)]), self._is_cheap_to_run
        for node in reachable([root.node], autograd.next_nodes, lambda n: n not in source_nodes):
            self._refuse_hidden_parameter(getattr(node, "variable", None))
            should_run |= autograd.is_custom_backward(node)
            self.has_function |= autograd.is_custom_backward(node) and not hasattr(node, "training")
            storages = set(map(storage_id, autograd.saved_by(node)))
            self.saved |= {i for key, i in self._watcher.operand_in.items() if key in storages}
            edges.update(node.next_functions)
        reached = [i for i, edge in self._sources.items() if (edge.node, edge.output_nr) in edges]
        return frozenset(self._not_none(value, reached) if should_run and reached else reached)

    def _refuse_hidden_parameter(self, leaf: Any) -> None:
        if isinstance(leaf, Tensor) and storage_id(leaf) not in self._watcher.known_storages:
            raise self._box.error(
                f"uses a tensor of shape {tuple(leaf.shape)} that requires a gradient but is "
                "hidden from its operator, so the gradient would be lost. Pass it as an argument."
            )

    def _not_none(self, value: Tensor, reached: list[int]) -> list[int]:
        """Leave out the operands for which a backward returns ``None``, by running it."""
        edges = [self._sources[index] for index in reached]
        try:
            grads = torch.autograd.grad(
                value, edges, torch.ones_like(value), retain_graph=True, allow_unused=True
            )
        except Exception:  # It needs real values. The backward operator reports a surprise.
            return reached
        return [index for index, grad in zip(reached, grads, strict=True) if grad is not None]


# See a body's writes, views and random draws as its operators go by.


#: The plan of each of fxkit's own operators. A body may call other boxes.
PLANS: dict[OpOverload, Any] = {}
#: The names of the operators that raise for some values begin with these.
_MAY_FAIL = (
    "linalg",
    "_linalg",
    "cholesky",
    "_assert",
    "index",
    "gather",
    "embedding",
    "multinomial",
)


class BodyWatcher:
    """Notes what the operators of one run of a body do."""

    def __init__(self, signature: Signature, operands: Sequence[Any]) -> None:
        self._box = signature.box
        #: The operand that lies in each storage.
        self.operand_in = {storage_id(operands[index]): index for index in signature.tensors}
        #: The storages of the operands, and of all tensors that the body has made.
        self.known_storages = set(self.operand_in)
        #: The operands that the body has written to.
        self.written: set[int] = set()
        self.purity = Purity.PURE
        self.draws = False
        #: Why a replay of the operators would not be the body, if that shows in them.
        self.why_opaque = ""
        #: The operators that it has called and that raise for some values.
        self.may_fail: set[Any] = set()
        self._hooks = autograd.saved_tensor_hooks()
        #: It has drawn from a generator other than the global ones.
        self.has_own_generator = False
        #: For each view, by ``id``: itself, its base, and the step from the base to it.
        self.views: dict[int, tuple[Tensor, Tensor, ViewStep]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A block around the run. A generator that is put back shows only at that very call."""

        @functools.wraps(original := torch.set_rng_state)
        def set_rng_state(state: Tensor) -> None:
            self.why_opaque = "its body sets the state of a generator"
            original(state)

        with Patches() as patches, OperatorWatcher(self._call).in_this_thread():
            patches.set(torch, "set_rng_state", set_rng_state)
            yield

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs)
        for tensor in written_tensors(op, args, kwargs):
            self._note_write(storage_id(tensor))
        purity, draws = _purity_of(op, args, kwargs)
        self.purity, self.draws = max(self.purity, purity), self.draws or draws
        if draws and dispatch.is_own_generator(kwargs.get("generator")):
            self.purity, self.has_own_generator = Purity.EFFECTS, True
        if str(op).removeprefix("aten.").startswith(_MAY_FAIL):
            self.may_fail.add(op)
        with unmonitored():
            result = op(*args, **kwargs)
        self.why_opaque = self.why_opaque or self._why_opaque(op, (args, kwargs), result)
        self._note_results(op, args, kwargs, result)
        return result

    def _why_opaque(self, op: Any, arguments: Any, result: Any) -> str:
        if op in PLANS and not (PLANS[op].is_pure or PLANS[op].is_composite):
            return "its body calls an opaque box"
        if autograd.saved_tensor_hooks() != self._hooks:
            return "its body saves tensors through hooks, as a checkpoint does"
        given = tensors_in(arguments)
        is_literal = op is torch.ops.aten.lift_fresh.default
        if not is_literal and any(map(dispatch.is_real_tensor, given)):
            return "its body reads a tensor that is none of its operands"
        if isinstance(result, Tensor) and any(t.ndim and t.device != result.device for t in given):
            return "its body moves a tensor to another device"
        return ""

    def _note_write(self, storage: int) -> None:
        if storage not in self.known_storages:
            raise self._box.error(
                "writes to a tensor that is neither an argument nor part of a module that it "
                "is given. Pass that tensor in, or declare the box with effects=True."
            )
        if storage in self.operand_in:
            self.written.add(self.operand_in[storage])

    def _note_results(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        has_several = isinstance(result, list | tuple)
        is_operator = isinstance(op, OpOverload)  # A higher-order operator has no tags.
        is_view = is_operator and op.is_view and op is not torch.ops.aten.lift_fresh.default
        for index, tensor in enumerate(result if has_several else [result]):
            if not isinstance(tensor, Tensor):
                continue
            if is_view:
                step = op, args[1:], kwargs, index if has_several else None
                self.views[id(tensor)] = tensor, args[0], step
            elif is_operator and torch.Tag.inplace_view in op.tags:
                self.views.pop(id(tensor), None)
            else:
                self.known_storages.add(storage_id(tensor))


def _purity_of(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Purity, bool]:
    """The purity of one call of an operator, and whether it draws random numbers."""
    if not isinstance(op, OpOverload):
        return Purity.OPAQUE, False  # A higher-order operator, whose functions are not watched.
    if op in PLANS:
        return PLANS[op].purity, PLANS[op].draws
    if dispatch.is_collective(op):
        # Compilers may drop an unused functional collective, in a box as they do outside.
        return (Purity.EFFECTS if op.namespace == "c10d" else Purity.OPAQUE), False
    return (Purity.RANDOM, True) if call_draws(op, args, kwargs) else (Purity.PURE, False)


class _Failure(torch.linalg.LinAlgError, IndexError):  # type: ignore[misc]
    """What an operator may raise for the values that it is given."""


def catches_failure(call: Callable[[], object], operator: Any) -> bool:
    """Whether the call goes on, or raises something else, when this operator fails."""

    def fail(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is operator:
            raise _Failure
        return op(*args, **kwargs)

    try:
        with OperatorWatcher(fail).in_this_thread():
            call()
    except Exception as error:
        return not isinstance(error, _Failure)
    return True
