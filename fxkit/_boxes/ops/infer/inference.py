"""Find the rule for a call: from a registered fake, from the body on fakes, or from real calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.flatten.tree import Constant, Unsupported
from fxkit._boxes.ops.infer import real_runs
from fxkit._boxes.ops.infer.metadata import (
    Autocast,
    Leaf,
    Operands,
    OutputMetadata,
    Purity,
    TensorPattern,
    Unknown,
)
from fxkit._boxes.ops.infer.observe import Run, observe
from fxkit._boxes.ops.infer.surroundings import Surroundings, held_by
from fxkit._compat import dispatch, shapes
from fxkit._errors import FxkitError, LoweringError
from fxkit._objects.equality import same_values
from fxkit._objects.functions import returns_a_value

Needs = tuple[int, ...] | None
#: For callers that want only sizes, which do not depend on who requires a gradient.
ANY_NEEDS: Any = object()


class NeedsRealInput(LoweringError):
    """The body runs only on real input. It can still be called eagerly."""


class Inferred(NamedTuple):
    metadata: OutputMetadata
    operands: Operands


def needs_of(signature: Signature, operands: Sequence[Any]) -> Needs:
    if not torch.is_grad_enabled():
        return None
    return tuple(index for index in signature.tensors if operands[index].requires_grad)


def infer_metadata(
    signature: Signature,
    operands: Sequence[Any],
    needs: Needs,
    autocast: Autocast,
    examples: Sequence[Any] | None = None,
) -> Inferred:
    """The rule for these operands. ``examples`` are real values for them, where any are known."""
    for index in signature.tensors:
        if operands[index].layout is not torch.strided or operands[index].is_nested:
            name = signature.form.names[index]
            raise signature.box.error(f"is given {name}, which is sparse or nested. Make it dense.")
    seen = Operands(operands)
    known = signature.rules.setdefault((seen.pattern, _types(seen.pattern), autocast), [])
    fitting = [metadata for metadata in reversed(known) if metadata.holds_at(seen.hints)]
    if needs is ANY_NEEDS and fitting:
        return Inferred(fitting[0], seen)
    needs = None if needs is ANY_NEEDS else needs
    around = Surroundings([signature.box.body, *held_by(signature.form)], arrays=False).values()
    for metadata in fitting:
        if metadata.needs == needs and metadata.surroundings == around:
            return Inferred(metadata, seen)

    with dispatch.outside_capture():
        metadata = _Inference(signature, seen, needs, autocast, examples or operands).metadata()
    if any(old.surroundings != around and _outline(old) != _outline(metadata) for old in fitting):
        signature.epoch += 1
        known.clear()
    known.append(metadata := replace(metadata, needs=needs, surroundings=around))
    return Inferred(metadata, seen)


def _types(pattern: Sequence[Any]) -> tuple[type, ...]:
    return tuple(map(type, pattern))  # Since 1 == 1.0 == True.


def _outline(metadata: OutputMetadata) -> list[Any]:
    """What a graph relies on, and its operator checks."""
    return [
        (leaf.view, *[None if type(n) is Unknown else n for n in leaf.sizes])
        for leaf in metadata.leaves
    ]


class _Inference:
    def __init__(
        self,
        signature: Signature,
        seen: Operands,
        needs: Needs,
        autocast: Autocast,
        examples: Sequence[Any],
    ) -> None:
        self.signature, self.box = signature, signature.box
        self.pattern, self.hints = seen.pattern, seen.hints
        self.needs, self.autocast = needs, autocast
        self.examples = examples

    def metadata(self) -> OutputMetadata:
        try:
            if self.box.fake is not None:
                return self._registered()
            if self.box.effects:
                return self._effects_only()
            return self._views_settled(self._derived_or_learned())
        except Unsupported as error:
            raise self.box.error(
                f"returns {error}, which no operator can return. "
                "Results are tensors, numbers, immutable objects and pytrees of those."
            ) from None

    def _effects_only(self) -> OutputMetadata:
        if returns_a_value(self.box.body):
            raise self.box.error(
                "has effects=True, so its body never runs at capture. Say what it returns with "
                "register_fake."
            )
        return OutputMetadata(Constant(None), (), purity=Purity.EFFECTS, origin="registered")

    def _derived_or_learned(self) -> OutputMetadata:
        try:
            if any(isinstance(operand, Unknown) for operand in self.pattern):
                raise NotImplementedError("a number that it is given depends on data")
            return self._derived()
        except (FxkitError, Unsupported) as error:
            if isinstance(error, Unsupported) or self.box.name in str(error):
                raise
            cause: Exception = error
        except Exception as error:  # Fake tensors have no values, so any body may fail on them.
            cause = error
        metadata = self._learned(cause)
        if not self.hints:
            return metadata
        probe = functools.partial(_attempt, lambda hints: next(self._real_runs(hints, [])))
        return real_runs.generalised(metadata, self.hints, probe)

    def _derived(self) -> OutputMetadata:
        run = self.signature.run_body
        if not self.hints:
            return self._on_fakes(run, self.hints)
        at_other_sizes = functools.partial(_attempt, functools.partial(self._on_fakes, run))
        try:
            metadata, pinned = self._on_symbolic_fakes(run)
        except Exception:  # Some operators take only plain sizes. A real fault is raised below.
            return real_runs.generalised(
                self._on_fakes(run, self.hints), self.hints, at_other_sizes
            )
        # A loop over a size, as in a recurrent layer, pins it although the result does not care.
        moved = ([n + (i == index) for i, n in enumerate(self.hints)] for index in pinned)
        if any(map(at_other_sizes, moved)):
            static = self._on_fakes(run, self.hints)
            learned = real_runs.generalised(static, self.hints, at_other_sizes)
            return learned if learned.origin == "learned" else metadata
        return metadata

    def _on_fakes(self, run: Run, hints: Sequence[int], needs: Needs = ANY_NEEDS) -> OutputMetadata:
        return self._in_sandbox(shapes.Sandbox(), run, hints, needs)

    def _on_symbolic_fakes(
        self, run: Run, needs: Needs = ANY_NEEDS
    ) -> tuple[OutputMetadata, list[int]]:
        sandbox = shapes.Sandbox()
        sizes = [sandbox.size(index, hint) for index, hint in enumerate(self.hints)]
        metadata = self._in_sandbox(sandbox, run, sizes, needs)
        metadata = replace(metadata, conditions=sandbox.conditions())
        # Formulas that Python cannot compute would only fail later.
        values = _values(self.hints)
        for size in (
            *metadata.conditions,
            *(size for leaf in metadata.leaves for size in leaf.sizes),
        ):
            shapes.evaluate(size, values)
        return metadata, sandbox.fixed()

    def _in_sandbox(
        self, sandbox: shapes.Sandbox, run: Run, sizes: Sequence[Any], needs: Needs
    ) -> OutputMetadata:
        needs = self.needs if needs is ANY_NEEDS else needs
        with sandbox.mode, shapes.python_dispatcher(), shapes.fake_context(sandbox.mode):
            inputs = real_runs.made_up(self.pattern, _values(sizes))
            return observe(self.signature, run, inputs, needs, self.autocast, sandbox.formula)

    def _learned(self, cause: Exception) -> OutputMetadata:
        errors: list[Exception] = []
        rules = list(self._real_runs(self.hints, errors))
        if rules:
            metadata = real_runs.merged(self.box, rules)
            return replace(metadata, purity=max(metadata.purity, Purity.OPAQUE), origin="learned")
        if all((type(error), str(error)) == (type(cause), str(cause)) for error in errors):
            raise cause  # It has nothing to do with values: the body rejects this call.
        raise self.box.error(
            f"runs neither on fake tensors ({_brief(cause)}) nor on made-up ones "
            f"({_brief(errors[0])}). Say what it returns with register_fake.",
            errors[0],
            NeedsRealInput,
        ) from errors[0]

    def _real_runs(self, hints: Sequence[int], errors: list[Exception]) -> Iterator[OutputMetadata]:
        for inputs in self._real_inputs(hints):
            tensors = self.signature.tensors
            before = {index: inputs[index].clone() for index in tensors}

            def run(operands: Sequence[Any], before: dict[int, Tensor] = before) -> Any:
                result = self.signature.run_body(operands)
                for index, old in before.items():
                    # A write through NumPy is invisible, so repeat it where it can be seen.
                    if not same_values(old, new := operands[index].detach()):
                        new.copy_(new.clone())
                return result

            try:
                yield observe(self.signature, run, inputs, self.needs, self.autocast)
            except (FxkitError, Unsupported):
                raise
            except Exception as error:  # Made-up values are often not what a body wants.
                errors.append(error)

    def _real_inputs(self, hints: Sequence[int]) -> Iterator[list[Any]]:
        def with_examples(inputs: list[Any], indices: Sequence[int]) -> list[Any]:
            for index in indices:
                if self.examples[index].shape == inputs[index].shape:
                    inputs[index].copy_(self.examples[index].detach())
            return inputs

        real = [index for index in self.signature.tensors if _is_real(self.examples[index])]
        state = [index for index in real if self.signature.form.is_state[index]]
        made_up = functools.partial(real_runs.made_up, self.pattern, _values(hints))
        if real != state:
            yield with_examples(made_up(real_runs.FILLS[0]), real)
        for fill in real_runs.FILLS:
            yield with_examples(made_up(fill), state)

    def _registered(self) -> OutputMetadata:
        """Sizes from the fake. The rest comes from the body, if that can be looked at."""
        run = functools.partial(self.signature.run_registered, self.box.fake)  # type: ignore[arg-type]
        try:
            metadata = self._on_symbolic_fakes(run, None)[0]
        except FxkitError:
            raise
        except Exception as error:
            problem = f"has a register_fake function that fails: {_brief(error)}"
            raise self.box.error(problem, error) from error
        facts = None if self.box.effects else self._facts()
        count = len(metadata.leaves) - len(metadata.written)
        if facts is None or facts.result != metadata.result:
            reach = frozenset(self.needs or ())
            leaves = [
                replace(one, reach=reach) if one.is_floating else one for one in metadata.leaves
            ]
            purity = Purity.EFFECTS if self.box.effects or not leaves else Purity.OPAQUE
            facts = metadata.with_leaves(leaves, purity=purity)
        leaves = [
            replace(
                own, view=self._portable(seen), is_disguised=seen.is_disguised, reach=seen.reach
            )
            for own, seen in zip(metadata.leaves[:count], facts.leaves, strict=False)
        ]
        for index, seen in zip(facts.written, facts.leaves[count:], strict=True):
            leaves.append(replace(seen, sizes=self.pattern[index].sizes))
        registered = facts.with_leaves(leaves, conditions=metadata.conditions, origin="registered")
        return self._views_settled(registered)

    def _facts(self) -> OutputMetadata | None:
        try:
            return self._on_fakes(self.signature.run_body, self.hints)
        except FxkitError:
            raise
        except Exception:  # That is what the fake is for.
            pass
        if not self.needs or self.box.backward is not None:
            return None
        # Only a real call shows whether a gradient flows.
        rules = list(self._real_runs(self.hints, []))
        with contextlib.suppress(FxkitError):  # Made-up values took a path that the fake rules out.
            if rules and (metadata := real_runs.merged(self.box, rules)):
                return replace(metadata, purity=max(metadata.purity, Purity.OPAQUE))
        return None

    def _portable(self, leaf: Leaf) -> Any:
        """A view seen at the example's sizes holds at others only if it names no size."""
        steps = leaf.view.steps if leaf.view and self.hints else ()
        return None if any(isinstance(a, list) for step in steps for a in step[1]) else leaf.view

    def _views_settled(self, metadata: OutputMetadata) -> OutputMetadata:
        """Copy the views of operands that cannot be made again outside the operator."""
        bases = {leaf.view.base for leaf in metadata.leaves if leaf.view and leaf.view.of_operand}
        if not bases:
            return metadata
        floating = {i for i in bases if self.pattern[i].dtype.is_floating_point}
        watched = metadata
        if floating - set(self.needs or ()) and not self.box.effects:
            # A view can have a gradient of its own, which shows only while gradients are on.
            on_fakes = functools.partial(self._on_fakes, self.signature.run_body, self.hints)
            found = _attempt(on_fakes, tuple(sorted(floating)))
            watched = found if found and len(found.leaves) == len(metadata.leaves) else metadata

        def settled(leaf: Leaf, with_gradients: Leaf) -> Leaf:
            if not leaf.view or not leaf.view.of_operand:
                return leaf
            if with_gradients.is_disguised or self.box.backward is not None:
                return replace(leaf, view=None, is_disguised=True)
            base: TensorPattern = self.pattern[leaf.view.base]
            was_made_dense = base.strides and (self.hints or metadata.origin == "learned")
            return replace(leaf, view=None) if was_made_dense else leaf

        return metadata.with_leaves(list(map(settled, metadata.leaves, watched.leaves)))


def _attempt(probe: Callable[[Any], OutputMetadata], point: Any) -> OutputMetadata | None:
    try:
        return probe(point)
    except Exception:  # The body does not accept this variation, which is an answer too.
        return None


def _values(sizes: Sequence[Any]) -> dict[Any, Any]:
    return {shapes.variable(index): size for index, size in enumerate(sizes)}


def _is_real(example: Any) -> bool:
    return type(example) in (Tensor, torch.nn.Parameter) and dispatch.has_values(example)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
