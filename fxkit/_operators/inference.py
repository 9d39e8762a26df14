"""Find the ``OutputMetadata`` for a call, once for each kind of operands.

The first of these that works is used:

1. the function that ``register_fake`` was given,
2. the body on fake tensors,
3. the body on real tensors (``real_runs``).

Each runs outside the capture that asks, on operands that are made anew from their pattern. So
nothing that the body does is recorded, and its conditions on sizes reach the capture only through
``OutputMetadata.conditions``.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fxkit._compat import dispatch, shapes
from fxkit._compat.aot_autograd import triton_launches_skipped
from fxkit._compat.bytecode import returns_a_value
from fxkit._errors import FxkitError, LoweringError, first_line
from fxkit._operators import real_runs
from fxkit._operators.metadata import (
    Autocast,
    Leaf,
    Needs,
    Operands,
    OutputMetadata,
    Purity,
    TensorPattern,
    Unknown,
    View,
    all_hold,
    variables_at,
)
from fxkit._operators.observe import BodyRunner, observe
from fxkit._operators.real_runs import generalised
from fxkit._operators.signature import Signature
from fxkit._operators.tree import Constant, Unsupported
from fxkit._state.equality import same_values
from fxkit._state.thread import this_thread

#: For callers that want only sizes, which do not depend on who requires a gradient.
ANY_NEEDS: Any = object()
#: Gives a real tensor, or ``None``, for each operand. It is called only if the body needs values.
FindExamples = Callable[[], Sequence[Any]]

#: How many states of a body's surroundings are remembered for one kind of operands.
_MOST_KNOWN = 16
_HAS_EFFECTS = "it has effects"


class NeedsRealInput(LoweringError):
    """The body runs only on real input. It can still be called eagerly."""


class Inferred(NamedTuple):
    metadata: OutputMetadata
    operands: Operands


def needs_of(signature: Signature, operands: Sequence[Any]) -> Needs:
    """The operands that require a gradient, or ``None`` if gradients are off."""
    if not torch.is_grad_enabled():
        return None
    return tuple(index for index in signature.tensors if operands[index].requires_grad)


def infer_metadata(
    signature: Signature,
    operands: Sequence[Any],
    needs: Needs,
    autocast: Autocast,
    find_examples: FindExamples | None = None,
) -> Inferred:
    """The metadata for these operands, from the signature's cache if it is there.

    It is inferred again when something that the body has read has changed, such as a config.
    """
    for index in signature.tensors:
        if operands[index].layout is not torch.strided or operands[index].is_nested:
            name = signature.form.names[index]
            raise signature.box.error(f"is given {name}, which is sparse or nested. Make it dense.")
    is_eager = signature.box.compile and dispatch.is_ordinary(operands)
    first = next(
        (key[0][0] for key in signature.metadata if is_eager and type(key[0]) is tuple), ()
    )
    seen = Operands(operands, first)
    signature.subclasses.update(type(operands[index]) for index in seen.wrappers)
    known = signature.metadata.setdefault((seen.key, autocast, dispatch.attention_backends()), [])
    fitting = [
        metadata for metadata in reversed(known) if all_hold(metadata.conditions, seen.hints)
    ]
    current = [m for m in fitting if m.reads is None or not m.reads.changes(signature.roots)]
    found = [metadata for metadata in current if needs is ANY_NEEDS or metadata.needs == needs]
    if not found:
        needs = None if needs is ANY_NEEDS else needs
        find_examples = find_examples or (lambda: list(map(dispatch.real_behind, operands)))
        with dispatch.outside_capture():
            new = _Inference(signature, seen, needs, autocast, find_examples, current).run()
        stale = [old for old in fitting if not any(old is metadata for metadata in current)]
        if any(_sizes(old) != _sizes(new) for old in stale):
            signature.epoch += 1
            known.clear()
        known[:] = [*known[-_MOST_KNOWN:], replace(new, needs=needs)]
        found = known[-1:]
    # What a body reads counts for its caller too, unless it changes state, and so stays Python.
    if this_thread.ran is not None and found[0].reads is not None and not found[0].changes:
        this_thread.ran.update(found[0].reads.ran or {})
    return Inferred(found[0], seen)


def _sizes(metadata: OutputMetadata) -> list[Any]:
    """The views and sizes that a graph relies on, and that its operator checks."""
    return [
        (leaf.view, *[None if type(size) is Unknown else size for size in leaf.sizes])
        for leaf in metadata.leaves
    ]


class _Inference:
    """One inference. ``earlier`` is what is known for other ``needs``."""

    def __init__(
        self,
        signature: Signature,
        operands: Operands,
        needs: Needs,
        autocast: Autocast,
        find_examples: FindExamples,
        earlier: Sequence[OutputMetadata],
    ) -> None:
        self.signature, self.box = signature, signature.box
        self.operands, self.pattern, self.hints = operands, operands.pattern, operands.hints
        self.needs, self.autocast = needs, autocast
        self._find_examples, self._earlier = find_examples, earlier
        self._made_up_runs = real_runs.MadeUpRuns(self.pattern)

    def run(self) -> OutputMetadata:
        try:
            if self.box.fake is not None:
                return self._with_safe_views(self._from_registered_fake(self.box.fake))
            if self.box.effects:
                return self._for_effects_alone()
            return self._with_safe_views(self._from_body())
        except Unsupported as error:
            raise self.box.error(
                f"returns {error}, which no operator can return. "
                "Results are tensors, numbers and constants, in containers and in new objects."
            ) from None

    def _for_effects_alone(self) -> OutputMetadata:
        if returns_a_value(self.box.body):
            raise self.box.error(
                "has effects=True, so its body never runs at capture. Say what it returns with "
                "register_fake."
            )
        return OutputMetadata(
            Constant(None), (), purity=Purity.EFFECTS, origin="registered", why_opaque=_HAS_EFFECTS
        )

    def _from_body(self) -> OutputMetadata:
        try:
            if any(isinstance(operand, Unknown) for operand in self.pattern):
                raise NotImplementedError("a number that it is given depends on data")
            return self._from_fakes()
        except Unsupported:
            raise
        except Exception as error:  # Fake tensors have no values, so any body may fail on them.
            # The error of a box inside this one may also be due to the fakes.
            if isinstance(error, FxkitError) and self.box.name in str(error):
                raise
            failure = error
        metadata = self._from_real_runs(failure, general=True)
        return replace(metadata, purity=max(metadata.purity, Purity.OPAQUE), origin="learned")

    # On fake tensors.

    def _from_fakes(self) -> OutputMetadata:
        run = self.signature.run_body
        at_sizes = functools.partial(self._on_static_fakes, run, self.needs)
        if not self.hints:
            return at_sizes(self.hints)
        probe = functools.partial(_attempt, at_sizes)
        try:
            metadata, pinned = self._on_symbolic_fakes(run, self.needs)
        except Exception:  # Some operators take only plain sizes. A real fault is raised below.
            return generalised(at_sizes(self.hints), self.hints, probe)
        # A loop over a size, as in a recurrent layer, pins it although the result does not care.
        pinned = [index for index in pinned if self.hints[index] > 1]
        moved = ([n + (i == index) for i, n in enumerate(self.hints)] for index in pinned)
        if any(map(probe, moved)):
            learned = generalised(at_sizes(self.hints), self.hints, probe)
            return learned if learned.origin == "learned" else metadata
        return metadata

    def _on_static_fakes(
        self, run: BodyRunner, needs: Needs, sizes: Sequence[int]
    ) -> OutputMetadata:
        return self._in_sandbox(shapes.Sandbox(), run, needs, sizes)

    def _on_symbolic_fakes(self, run: BodyRunner, needs: Needs) -> tuple[OutputMetadata, list[int]]:
        """The metadata, and the variables that the run has pinned to the example's values."""
        sandbox = shapes.Sandbox()
        sizes = sandbox.sizes(self.hints, self.operands.numbers)
        metadata = self._in_sandbox(sandbox, run, needs, sizes)
        metadata = replace(metadata, conditions=sandbox.conditions())
        # A formula that Python cannot compute should fail here, and not in the middle of a step.
        for formula in (*metadata.conditions, *(n for leaf in metadata.leaves for n in leaf.sizes)):
            shapes.evaluate(formula, variables_at(self.hints))
        return metadata, sandbox.fixed()

    def _in_sandbox(
        self, sandbox: shapes.Sandbox, run: BodyRunner, needs: Needs, sizes: Sequence[Any]
    ) -> OutputMetadata:
        with sandbox.entered():
            inputs = real_runs.made_up(self.pattern, variables_at(sizes))
            return observe(self.signature, run, inputs, needs, self.autocast, sandbox.formula)

    # On real tensors.

    def _from_real_runs(self, failure: Exception, *, general: bool) -> OutputMetadata:
        """``failure`` is why fakes will not do. ``general`` asks for formulas for other sizes."""
        examples, tensors = self._find_examples(), self.signature.tensors
        real = [index for index in tensors if examples[index] is not None]
        errors: list[Exception] = []
        if real == tensors:
            try:
                return self._from_example(examples, branches=shapes.needs_values(failure))
            except (FxkitError, Unsupported):
                raise
            except Exception as error:  # It is no true example if a box with effects came before.
                errors.append(error)
                real = [index for index in real if self.signature.form.is_state[index]]
        for metadata in self._earlier:
            if metadata.has_seen_an_example:
                return _reaching_all(metadata, self.needs)

        def on_made_up(fill: real_runs.Fill, sizes: Sequence[int]) -> OutputMetadata:
            self._made_up_runs.check_devices()
            inputs = real_runs.made_up(self.pattern, variables_at(sizes), fill)
            real_runs.copy_examples(inputs, examples, real)
            return self._on_real(inputs, self._run_within_bounds)

        runs = {}
        for fill in real_runs.FILLS:
            try:
                runs[fill] = on_made_up(fill, self.hints)
            except (FxkitError, Unsupported):
                raise
            except Exception as error:  # Made-up values are often not what a body wants.
                errors.append(error)
        if not runs:
            raise self._explain(failure, errors)
        metadata = real_runs.merged(self.box, list(runs.values()))
        if not (general and self.hints):
            return metadata
        at_sizes = functools.partial(on_made_up, next(iter(runs)))
        return generalised(metadata, self.hints, functools.partial(_attempt, at_sizes))

    def _from_example(self, examples: Sequence[Any], *, branches: bool) -> OutputMetadata:
        inputs = real_runs.made_up(self.pattern, variables_at(self.hints))
        real_runs.copy_examples(inputs, examples, self.signature.tensors)
        metadata = self._on_real(inputs, self.signature.run_body)
        metadata = real_runs.from_one_run(self.box, metadata, self.operands, branches=branches)
        return replace(metadata, has_seen_an_example=True)

    def _run_within_bounds(self, operands: Sequence[Any]) -> Any:
        return self._made_up_runs.call(functools.partial(self.signature.run_body, operands))

    def _on_real(self, inputs: Sequence[Any], run: BodyRunner) -> OutputMetadata:
        plain = set(self.signature.tensors).difference(self.operands.wrappers)
        before = {index: inputs[index].clone() for index in plain}

        def run_and_show_writes(operands: Sequence[Any]) -> Any:
            """A write through NumPy calls no operator, so repeat it with one."""
            result = run(operands)
            for index, old in before.items():
                if not same_values(old, new := operands[index].detach()):
                    new.copy_(new.clone())
            return result

        return observe(self.signature, run_and_show_writes, inputs, self.needs, self.autocast)

    def _explain(self, failure: Exception, errors: Sequence[Exception]) -> BaseException:
        if all((type(error), str(error)) == (type(failure), str(failure)) for error in errors):
            return failure  # It has nothing to do with values: the body rejects this call.
        tensors = {index: self.pattern[index] for index in self.signature.tensors}
        on_meta = [index for index, tensor in tensors.items() if tensor.device.type == "meta"]
        advice = "Say what it returns with register_fake."
        if 0 < len(on_meta) < len(tensors):
            advice = (
                f"{self.signature.form.names[on_meta[0]]} is on the meta device. If a hook loads "
                "it for each call, give the box effects=True and a register_fake function."
            )
        error = self.box.error(
            f"runs neither on fake tensors ({first_line(failure)}) nor on real ones "
            f"({first_line(errors[0])}). {advice}",
            errors[0],
            NeedsRealInput,
        )
        error.__cause__ = errors[0]
        return error

    # With a registered fake.

    def _from_registered_fake(self, fake: Callable[..., Any]) -> OutputMetadata:
        """Sizes come from the fake. Views, writes and gradients come from the body, if it runs."""
        run = functools.partial(self.signature.run_registered, fake)
        try:
            promised = self._on_symbolic_fakes(run, None)[0]
        except FxkitError:
            raise
        except Exception as error:
            problem = f"has a register_fake function that fails: {first_line(error)}"
            raise self.box.error(problem, error) from error
        seen = None if self.box.effects else self._seen_of_body()
        if seen is None or seen.result != promised.result:
            purity = Purity.EFFECTS if self.box.effects or not promised.leaves else Purity.OPAQUE
            why = _HAS_EFFECTS if purity is Purity.EFFECTS else OutputMetadata.why_opaque
            seen = replace(_reaching_all(promised, self.needs), purity=purity, why_opaque=why)
        leaves = [
            replace(own, view=self._general(real), is_disguised=real.is_disguised, reach=real.reach)
            for own, real in zip(promised.result_leaves, seen.result_leaves, strict=False)
        ]
        for index, new_value in seen.new_values.items():
            leaves.append(replace(new_value, sizes=self.pattern[index].sizes))
        return seen.with_leaves(leaves, conditions=promised.conditions, origin="registered")

    def _seen_of_body(self) -> OutputMetadata | None:
        """What the body does at the example's sizes, or ``None`` if that cannot be seen."""
        try:
            with triton_launches_skipped():
                return self._on_static_fakes(self.signature.run_body, self.needs, self.hints)
        except FxkitError:
            raise
        except Exception as error:  # That is what the fake is for.
            failure = error
        if not self.needs or self.box.backward is not None:
            return None
        # Only a real call shows whether a gradient flows. If it fails, all are taken to.
        with contextlib.suppress(Exception):
            metadata = self._from_real_runs(failure, general=False)
            return replace(metadata, purity=max(metadata.purity, Purity.OPAQUE))
        return None

    def _general(self, leaf: Leaf) -> View | None:
        """A leaf's view, unless it holds only at the example's sizes, because it lists some."""
        steps = leaf.view.steps if leaf.view and self.hints else ()
        lists_sizes = any(isinstance(arg, list) for _, args, _, _ in steps for arg in args)
        return None if lists_sizes else leaf.view

    def _with_safe_views(self, metadata: OutputMetadata) -> OutputMetadata:
        """Have the operator copy those views of operands that cannot be made again outside it."""
        bases = {leaf.view.base for leaf in metadata.leaves if leaf.view and leaf.view.of_operand}
        floating = {index for index in bases if self.pattern[index].dtype.is_floating_point}
        with_gradients = metadata
        if floating - set(self.needs or ()) and not self.box.effects:
            # A view can have a gradient of its own, which shows only while gradients are on.
            needs = tuple(sorted(floating))
            at_sizes = functools.partial(self._on_static_fakes, self.signature.run_body, needs)
            found = _attempt(at_sizes, self.hints)
            if found and len(found.leaves) == len(metadata.leaves):
                with_gradients = found

        def safe(leaf: Leaf, leaf_with_gradients: Leaf) -> Leaf:
            if not leaf.view or not leaf.view.of_operand:
                return leaf
            if leaf_with_gradients.is_disguised or self.box.backward is not None:
                return replace(leaf, view=None, is_disguised=True)
            # The body saw a dense tensor in place of one with gaps, where `view` may fail.
            base: TensorPattern = self.pattern[leaf.view.base]
            was_made_dense = base.strides and (self.hints or metadata.origin == "learned")
            may_fail = any("view" in str(s[0]) or "strided" in str(s[0]) for s in leaf.view.steps)
            return replace(leaf, view=None) if was_made_dense and may_fail else leaf

        return metadata.with_leaves(list(map(safe, metadata.leaves, with_gradients.leaves)))


def _reaching_all(metadata: OutputMetadata, needs: Needs) -> OutputMetadata:
    """The metadata for a body whose gradients are not known: any of them may flow."""
    reach = frozenset(needs or ())
    leaves = [replace(leaf, reach=reach) if leaf.is_floating else leaf for leaf in metadata.leaves]
    return metadata.with_leaves(leaves)


def _attempt(
    at_sizes: Callable[[Sequence[int]], OutputMetadata], sizes: Sequence[int]
) -> OutputMetadata | None:
    try:
        return at_sizes(sizes)
    except Exception:  # The body does not accept these sizes, which is an answer too.
        return None
