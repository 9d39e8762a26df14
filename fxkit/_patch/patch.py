"""``fxkit.patch``: run the example once, and keep a patch wherever a box has run."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from typing_extensions import Self

from fxkit._boxes.verify import why_not_the_body
from fxkit._compat import dispatch
from fxkit._compat.patching import Patches
from fxkit._errors import (
    FxkitError,
    checked_args,
    checked_kwargs,
    explaining,
)
from fxkit._patch.forwards import (
    Patched,
    Variants,
    WithHelpers,
    helpers_of,
    own_forward,
)
from fxkit._recognize.patterns import Pattern
from fxkit._recognize.recognize import Boxes, checked_boxes
from fxkit._state.dry_run import dry_run
from fxkit._state.thread import thread_state

#: The calls of boxes in a run: for each module and node, the name of the box.
Calls = dict[tuple[nn.Module, object], str]
_TOLERANCE = "\nIf it approximates on purpose, give register_kernel a tolerance=."


class Patch:
    """What :func:`patch` has done. Print it for the places, and for the near misses.

    Attributes:
        counts: For each box by name, the number of places at which it has run on the example.

    Example:
        >>> gelu = fxkit.wrap(lambda x: nn.functional.gelu(x), name="docs::patched_gelu")
        >>> with fxkit.patch(nn.Sequential(nn.GELU()), gelu, (torch.ones(2, 3),)) as patched:
        ...     print(isinstance(patched, fxkit.Patch), patched)
        True docs::patched_gelu: 1 place
          0
    """

    def __init__(
        self,
        boxes: Sequence[str],
        places: list[tuple[str, str]],
        misses: Callable[[], list[str]],
        forwards: dict[nn.Module, Any],
    ) -> None:
        self._places, self._misses, self._forwards = places, misses, forwards
        self.counts = {name: sum(box == name for box, _ in places) for name in boxes}

    def undo(self) -> None:
        """Give each module its own ``forward`` back.

        Example:
            >>> relu, model = fxkit.wrap(lambda x: x.relu()), nn.ReLU()
            >>> fxkit.patch(model, relu, (torch.ones(2, 3),)).undo()
            >>> "forward" in vars(model)
            False
        """
        for module, forward in self._forwards.items():
            if vars(module).get("forward") is forward:
                del vars(module)["forward"]
            forward.is_undone = True  # Somebody may have put a wrapper around it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = []
        for name, count in self.counts.items():
            lines.append(f"{name}: {count} place{'s' * (count != 1)}")
            lines += _grouped([module for box, module in self._places if box == name])
        misses = self._misses()
        return "\n".join([*lines, *(["Near misses:", *misses] if misses else [])])


def _grouped(names: Iterable[str]) -> list[str]:
    """A line for each module, or one with ``*`` for those that differ only in a layer's number."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)].append(name)
    return [
        f"  {key} ({len(found)})" if found[1:] else f"  {found[0]}" for key, found in groups.items()
    ]


def _near_misses(forwards: dict[str, Patched]) -> list[str]:
    """A line for each. They take trials to find, so that waits until somebody asks."""
    found = collections.defaultdict(list)
    for name, forward in forwards.items():
        for miss in dict.fromkeys(forward.misses()):
            found[miss].append(name)
    return [
        f"{line}, for {box}: {why}" for (box, why), at in found.items() for line in _grouped(at)
    ]


def patch(
    model: nn.Module,
    boxes: Boxes,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    drop: str | Iterable[str] = (),
) -> Patch:
    """Change a model in place, so that what computes a box's body runs as that box.

    The model keeps its classes, modules and weights. A call for which a match does not hold runs
    the model's own code. Each kernel and backward is first compared with its body on the example.

    Args:
        model: Any module. It needs no compiler, before or after.
        boxes: One box of a function or several, as for :func:`recognize`.
        args: An example of the model's positional arguments.
        kwargs: An example of its keyword arguments.
        drop: Fields of the result, such as ``"logits"``, that are ``None`` in a call where they
            alone stand in the way of a match.

    Raises:
        FxkitError: The example fails, nothing matches, or a kernel differs from its body. The model
            is then as it was.

    Example:
        >>> @fxkit.wrap(name="docs::norm")
        ... def norm(x, weight, eps: float):
        ...     return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4, eps=1e-5))
        >>> fxkit.patch(model, norm, (torch.ones(2, 4),)).counts
        {'docs::norm': 1}
    """
    if not isinstance(model, nn.Module):
        raise FxkitError(f"patch takes an nn.Module, not a {type(model).__name__}.")
    patterns = [Pattern(box, with_backward=False) for box in checked_boxes(boxes)]
    args, kwargs = checked_args(args), checked_kwargs(kwargs)
    variants = Variants(patterns, [drop] if isinstance(drop, str) else list(drop))
    names = {module: name or "the model" for name, module in model.named_modules()}
    free = [module for module in names if "forward" not in vars(module)]
    forwards: dict[nn.Module, Any] = {m: Patched(m, own_forward(m), variants, m) for m in free}

    def run(forwards: dict[nn.Module, Any], check: bool) -> Calls:
        return _run_example(lambda: model(*args, **kwargs), (model, args, kwargs), forwards, check)

    calls = run(forwards, check=False)
    # Functions that hold all of a module's matches take its place, so that it needs no graph.
    counts = collections.Counter(module for module, _ in calls)
    callers = [module for module in free if counts[module] or forwards[module].has_failed]
    helped = {m: WithHelpers(m, helpers_of(m), variants) for m in callers if helpers_of(m)}
    in_helpers = collections.Counter(m for m, _ in run(helped, check=False)) if helped else {}
    chosen = {module: forwards[module] for module in free if counts[module]}
    for module in (module for module in in_helpers if in_helpers[module] >= counts[module]):
        used = [name for name, helper in helped[module].helpers.items() if helper.has_matched]
        chosen[module] = WithHelpers(module, used, variants)
    places = [(box, names[module]) for (module, _), box in run(chosen, check=True).items()]
    misses = functools.partial(_near_misses, {names[m]: forward for m, forward in forwards.items()})
    result = Patch([pattern.box.name for pattern in patterns], places, misses, chosen)
    if not places:
        skipped = (
            " Modules with a forward of their own are left alone." if names.keys() - free else ""
        )
        raise FxkitError(f"Nothing in this call of the model matches a box.{skipped}\n{result}")
    for module, forward in chosen.items():
        vars(module)["forward"] = forward
    dispatch.forget_compiled_code()
    return result


def _run_example(
    call: Callable[[], object], roots: tuple[Any, ...], forwards: dict[nn.Module, Any], check: bool
) -> Calls:
    """Make a dry run with these patches. With ``check``, compare each box with its body."""
    calls: Calls = {}
    turns: collections.Counter[Any] = collections.Counter()

    def observe(node: object, box: Any, args: Any, kwargs: Any, module: nn.Module) -> None:
        turns[module, node] += 1
        calls[module, (node, turns[module, node])] = box.name
        turns[kind := (node, repr([getattr(arg, "shape", arg) for arg in args]))] += 1
        if (
            check
            and turns[kind] == 1
            and (why := why_not_the_body(box, args, kwargs, backward=True))
        ):
            fix = _TOLERANCE if "differs" in why else ""
            raise FxkitError(f"Box {box.name} is not patched in, because {why}{fix}")

    with Patches() as patches:
        for module, forward in forwards.items():
            patches.set_item(vars(module), "forward", forward)
        # Until a kernel has been compared with its body, the body gives the values.
        dissolves = None if check else lambda box: not box.effects
        failing = explaining(FxkitError, "The model fails on the example given to patch")
        observed = thread_state(observer=observe, dissolves=dissolves)
        with failing, dry_run(*roots), torch.no_grad(), observed:
            call()
    return calls
