"""Run a body once, on fake or made-up tensors, and write down what it did."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.flatten.tree import flatten_result, number_kind
from fxkit._boxes.ops.infer.metadata import (
    Autocast,
    Leaf,
    OutputMetadata,
    Purity,
    Unknown,
    View,
    autocasting,
    layout_of,
)
from fxkit._boxes.ops.infer.surroundings import Surroundings, held_by
from fxkit._boxes.ops.operator import operator_of
from fxkit._compat import dispatch, shapes
from fxkit._compat.dispatch import storage_id
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.thread import thread_state

aten = torch.ops.aten
Run = Callable[[Sequence[Any]], Any]


class _Source(torch.autograd.Function):
    """Makes an operand require a gradient without being a leaf, so that it can be written to."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None]:
        return None, None


class _Watcher(dispatch.TorchDispatchMode):
    """Sees writes, views and randomness as the body's operators go by."""

    def __init__(self, signature: Signature, operands: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._box = signature.box
        self.storages = {storage_id(operands[i]): i for i in signature.tensors}
        self.known = set(self.storages)
        self.written: set[int] = set()
        self.purity = Purity.PURE
        self.draws = False
        #: For each view by ``id``: itself, its base and the step between them.
        self.views: dict[int, tuple[Tensor, Tensor, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        named = _named(func, args, kwargs)
        for tensor in _written_by(func, named):
            if storage_id(tensor) not in self.known:
                raise self._box.error(
                    "writes to a tensor that is neither an argument nor part of a module that it "
                    "is given. Pass that tensor in, or declare the box with effects=True."
                )
            if storage_id(tensor) in self.storages:
                self.written.add(self.storages[storage_id(tensor)])
        if inner := operator_of(func):
            self.purity = max(self.purity, inner.plan.purity)
            self.draws |= inner.plan.draws
        elif _draws(func, named):
            self.purity, self.draws = max(self.purity, Purity.RANDOM), True
        result = func(*args, **kwargs)
        many = isinstance(result, list | tuple)
        is_view = func.is_view and func is not aten.lift_fresh.default
        for index, one in enumerate(result if many else (result,)):
            if isinstance(one, Tensor) and is_view:
                self.views[id(one)] = (
                    one,
                    args[0],
                    (func, args[1:], kwargs, index if many else None),
                )
            elif isinstance(one, Tensor) and torch.Tag.inplace_view in func.tags:
                self.views.pop(id(one), None)
            elif isinstance(one, Tensor):
                self.known.add(storage_id(one))
        return result


def _written_by(func: Any, named: dict[str, Any]) -> Iterator[Tensor]:
    if torch.Tag.inplace_view in func.tags:
        return
    arguments = dispatch.schema_of(func).arguments
    names = [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
    # Batch normalisation updates its statistics without saying so in its schema.
    if "running_mean" in named and named.get("training", "momentum" in named):
        names += [] if "no_training" in str(func) else ["running_mean", "running_var"]
    values = dispatch.tree_leaves([named.get(name) for name in names])
    yield from (value for value in values if isinstance(value, Tensor))


def _draws(func: Any, named: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    # Attention and recurrent layers carry the tag whether or not they drop anything.
    arguments = {one.name: one for one in dispatch.schema_of(func).arguments}
    switches = arguments.keys() & {"dropout_p", "dropout", "train", "training"}
    return all(
        named.get(name, arguments[name].default_value) not in (0, False) for name in switches
    )


def draws(call: Callable[[], object]) -> bool:
    """Whether this thread draws from PyTorch's generators during the call."""
    found = []

    class Watcher(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            found.append(func.namespace != "prim" and _draws(func, _named(func, args, kwargs)))
            return func(*args, **kwargs or {})

    with muted(), Watcher():  # type: ignore[no-untyped-call]
        call()
    return any(found)


def _named(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (one.name for one in dispatch.schema_of(func).arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})


@contextlib.contextmanager
def no_trace_left(signature: Signature, *functions: Any) -> Iterator[dict[str, bool]]:
    """Undo what the block does to Python's state, and say afterwards what that was."""
    around = Surroundings([*functions, *held_by(signature.form)])
    found: dict[str, bool] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(thread_state(tracer=None, in_dry_run=True))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        printed, generators = stack.enter_context(muted()), stack.enter_context(forked_generators())
        try:
            yield found
        finally:
            changed = around.restore()
        found["effects"] = bool(changed or printed.tell())
        found["own_generator"] = any(
            hasattr(one, "seed") or hasattr(one, "spawn") for one in changed
        )
        found["torch_draws"], found["python_draws"] = (
            generators.torch_moved(),
            generators.python_moved(),
        )


def observe(
    signature: Signature,
    run: Run,
    inputs: Sequence[Any],
    needs: tuple[int, ...] | None,
    autocast: Autocast,
    formula: Callable[[Any], Any] = lambda number: number,
) -> OutputMetadata:
    """Call ``run`` on ``inputs``, which it may change. ``formula`` translates symbolic sizes."""
    box = signature.box
    with torch.set_grad_enabled(needs is not None), autocasting(autocast):
        operands, anchor = list(inputs), torch.empty(0, requires_grad=True)
        for index in needs or ():
            operands[index] = _Source.apply(anchor, [inputs[index]])
        sources = {operands[index].grad_fn: index for index in needs or ()}
        before = {index: _geometry(operands[index]) for index in signature.tensors}
        watcher = _Watcher(signature, operands)
        with no_trace_left(signature, box.body, box.fake) as python:
            with watcher:
                result, values = flatten_result(run(operands))
            if any(_geometry(operands[index]) != old for index, old in before.items()):
                raise box.error("changes the shape or memory of a tensor that it is given.")
            written = tuple(sorted(watcher.written))
            values += [operands[index] for index in written]
            # Backward is cheap on fakes, but would add conditions on symbolic sizes.
            sizes = [size for index in signature.tensors for size in inputs[index].shape]
            is_cheap = dispatch.fake_mode() is not None and all(type(n) is int for n in sizes)
            graph = _AutogradGraph(signature, watcher, sources, always_confirm=is_cheap)
            leaves = [_leaf(value, formula, graph.reach(value)) for value in values]

    for position, value in enumerate(values[: len(values) - len(written)]):
        if isinstance(value, Tensor):
            facts = _aliasing(position, values[: len(values) - len(written)], operands, watcher)
            leaves[position] = _with_aliasing(leaves[position], *facts, formula)
    purity = max(watcher.purity, Purity.RANDOM if python["torch_draws"] else Purity.PURE)
    if python["effects"] or python["python_draws"] or not values:
        purity = Purity.EFFECTS
    draws = watcher.draws or python["torch_draws"] or python["python_draws"]
    if python["own_generator"] and (box.recompute or box.kernels):
        raise box.error(
            "draws from a generator of its own, so running it again for its gradients would draw "
            "other numbers. Use PyTorch's global generator, or drop recompute=True and its kernels."
        )
    return OutputMetadata(
        result, tuple(leaves), written, frozenset(graph.saved), purity, draws, needs=needs
    )


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return storage_id(tensor), tensor.ndim, *map(shapes.estimate, sizes)


def _leaf(value: Any, formula: Callable[[Any], Any], reach: frozenset[int]) -> Leaf:
    def size(number: Any) -> Any:
        found = formula(number)
        return Unknown(str(number)) if found is None else found

    if not isinstance(value, Tensor):
        return Leaf(number_kind(value) or "", (size(value),))
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise NotImplementedError(f"an operator cannot return a tensor like this: {value.layout}")
    sizes, order = tuple(map(size, value.shape)), layout_of(value)[0]
    return Leaf("Tensor", sizes, value.dtype, value.device, order, reach=reach)


def _aliasing(
    position: int, results: list[Any], operands: list[Any], watcher: _Watcher
) -> tuple[View | None, bool]:
    """The view that a result is, and whether it shares an operand's memory in any other way."""
    value = results[position]
    bases = {id(one): (False, i) for i, one in reversed(list(enumerate(results))) if i != position}
    if bases.get(id(value), (False, -1))[1] > position:
        del bases[id(value)]  # Of two that are the same tensor, the first is the base.
    if shares_an_operand := storage_id(value) in watcher.storages:
        bases = {id(one): (True, i) for i, one in enumerate(operands)}
    tensor = value
    steps: list[Any] = []
    while True:
        if dispatch.has_gradient_hooks(tensor) and (shares_an_operand or steps):
            return None, shares_an_operand
        if id(tensor) in bases:
            break
        if id(tensor) not in watcher.views or dispatch.is_custom_backward(tensor.grad_fn):
            return None, shares_an_operand
        _, tensor, step = watcher.views[id(tensor)]
        steps.append(step)
    if tensor.requires_grad and not value.requires_grad:
        steps.insert(0, (aten.detach.default, (), {}, None))
    return View(*bases[id(tensor)], tuple(reversed(steps))), False


def _with_aliasing(
    leaf: Leaf, view: View | None, is_disguised: bool, formula: Callable[[Any], Any]
) -> Leaf:
    if view is None:
        return replace(leaf, is_disguised=is_disguised)
    steps = []
    for op, args, kwargs, index in view.steps:
        flat = dispatch.tree_leaves(args)
        if any(isinstance(v, Tensor) or (v is not None and formula(v) is None) for v in flat):
            return leaf  # The view depends on data.
        steps.append((op, dispatch.tree_map_only(torch.SymInt, formula, args), kwargs, index))
    return replace(leaf, view=view._replace(steps=tuple(steps)))


class _AutogradGraph:
    """Finds which operands a result's gradient reaches."""

    def __init__(
        self, signature: Signature, watcher: _Watcher, sources: dict[Any, int], always_confirm: bool
    ) -> None:
        self._always_confirm = always_confirm
        self._box, self._watcher, self._sources = signature.box, watcher, sources
        self.saved: set[int] = set()

    def reach(self, value: Any) -> frozenset[int]:
        if not isinstance(value, Tensor) or not value.requires_grad:
            return frozenset()
        reached, confirm = {}, self._always_confirm
        pending: list[Any] = [torch.autograd.graph.get_gradient_edge(value).node]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if node in self._sources:
                reached[self._sources[node]] = node
                continue
            self._check_leaf(getattr(node, "variable", None))
            confirm |= dispatch.is_custom_backward(node)
            kept = map(storage_id, dispatch.saved_by(node))
            self.saved |= {self._watcher.storages[s] for s in kept if s in self._watcher.storages}
            pending += [following for following, _ in node.next_functions]
        return frozenset(self._confirmed(value, reached) if confirm and reached else reached)

    def _check_leaf(self, leaf: Any) -> None:
        if isinstance(leaf, Tensor) and storage_id(leaf) not in self._watcher.known:
            raise self._box.error(
                f"uses a tensor of shape {tuple(leaf.shape)} that requires a gradient but is "
                "hidden from its operator, so the gradient would be lost. Pass it as an argument."
            )

    @staticmethod
    def _confirmed(value: Tensor, reached: dict[int, Any]) -> list[int]:
        """A backward may return ``None``, which only running it shows."""
        edges = [torch.autograd.graph.GradientEdge(node, 0) for node in reached.values()]
        try:
            grads = torch.autograd.grad(
                value, edges, torch.ones_like(value), retain_graph=True, allow_unused=True
            )
        except Exception:  # It needs real values. The backward operator reports a surprise.
            return list(reached)
        return [index for index, grad in zip(reached, grads, strict=True) if grad is not None]
