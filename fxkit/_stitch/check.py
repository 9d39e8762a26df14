"""Compare a stitched module with its model, on the example.

The recording cannot see everything: a global counter, the clock, C code that writes to a tensor.
Such things show in two calls in a row.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxkit._errors import GuardError, TraceError
from fxkit._graph.module import ROOT
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.snapshot import Snapshot, preserved
from fxkit._objects.structure import LITERALS, attributes_of, is_structure, items_of
from fxkit._stitch.inputs_outputs import Stored
from fxkit._stitch.printing import diverted

#: Rounding, as a share of a tensor's largest value. Libraries take other paths when compiled.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Example(NamedTuple):
    model: Callable[..., Any]
    #: The module whose state the model has. For a function it is empty.
    root: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Puts the model and the arguments back.
    snapshot: Snapshot


def check(
    module: nn.Module, example: Example, stored: Sequence[Stored], may_differ_in_text: bool
) -> None:
    """Raise unless the module does twice what the model does twice."""
    stand_in, attributes = vars(module)[ROOT], Snapshot(values=False)
    attributes.add(stand_in)
    actual = _two_calls(module, stand_in, example, stored, calls=2)
    attributes.restore()
    with torch.compiler.set_stance("force_eager"):
        expected = _two_calls(example.model, example.root, example, stored, calls=len(actual))

    for ordinal, want, got in zip(("first", "second"), expected, actual, strict=False):
        for what in {**want, **got}:
            if _is_close(want.get(what), got.get(what)):
                continue
            problem = f"{what} differs from the model's in the {ordinal} call with the example"
            if what == "the printed text" and may_differ_in_text:
                warnings.warn(f"The stitch prints what it recorded: {problem}.", stacklevel=5)
                return
            raise TraceError(
                f"Cannot stitch: {problem}, so the model depends on something that a graph "
                "cannot hold, such as Python state that changes. Keep that state in a buffer, or "
                "that code whole with fxkit.wrap(effects=True)."
            )


def sees_changing_sizes(example: Example) -> bool:
    """Whether the sizes that the model's Python reads follow its state, as of a growing buffer."""
    sizes: list[list[Any]] = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Size) or func in (
                Tensor.size,
                Tensor.__len__,
                Tensor.numel,
            ):
                sizes[-1].append(result)
            return result

    with forked_generators(), muted(), torch.compiler.set_stance("force_eager"):
        for _ in range(3):
            sizes.append([])
            with preserved(example.args, example.kwargs), Sizes():
                example.model(*example.args, **example.kwargs)
    example.snapshot.restore()
    return sizes[1] != sizes[2]  # The first call may only have built a table.


def _two_calls(
    function: Callable[..., Any],
    root: nn.Module,
    example: Example,
    stored: Sequence[Stored],
    calls: int,
) -> list[dict[str, Any]]:
    seen: list[dict[str, Any]] = []
    printed: list[str] = []
    with forked_generators():
        for _ in range(calls):
            printed.clear()
            try:
                with (
                    diverted(lambda _, text: printed.append(text)),
                    preserved(example.args, example.kwargs),
                ):
                    result = function(*example.args, **example.kwargs)
                    found = _kept(result, "the result", example.snapshot)
                    found |= _kept(
                        (example.args, example.kwargs), "the arguments", example.snapshot
                    )
            except GuardError:
                if not seen:
                    raise
                break  # The model's own state has led to another path, and the module says so.
            found["the printed text"] = "".join(printed)
            for path, name, is_new in stored:
                owner = root.get_submodule(path)
                value = getattr(owner, name)
                found |= _kept(value, f"{path}.{name}".lstrip("."), example.snapshot)
                if is_new:  # If the model reads it again, its next result is not the graph's.
                    setattr(owner, name, _spoiled(value))
            seen.append(found)
    example.snapshot.restore()
    return seen


def _spoiled(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_spoiled, value))
    if isinstance(value, dict):
        return {key: _spoiled(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return torch.where(value == 0, 1, 0).to(value.dtype)
    return value + 1 if isinstance(value, int | float) else value


def _kept(value: Any, name: str, snapshot: Snapshot) -> dict[str, Any]:
    found = {}
    for path, part in _parts(value, name):
        found[path] = part.detach().clone() if isinstance(part, Tensor) else part
        if isinstance(part, Tensor):
            found[f"the gradient of {path}"] = _gradient_reaches(part, snapshot)
    return found


def _parts(value: Any, path: str, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Tensor, *LITERALS)):
        yield path, value
    elif is_structure(value) and id(value) not in inside:
        items = items_of(value) or {}
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _parts(item, f"{path}[{key!r}]", (*inside, id(value)))
        for name, item in attributes_of(value).items():
            yield from _parts(item, f"{path}.{name}", (*inside, id(value)))


def _gradient_reaches(tensor: Tensor, snapshot: Snapshot) -> set[int] | None:
    """The ids of the parameters and inputs that the tensor's backward gets to, if it has one."""
    reached: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in reached:
            reached.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    leaves = [step.variable for step in reached if hasattr(step, "variable")]
    return {id(leaf) for leaf in leaves if leaf in snapshot} if tensor.requires_grad else None


def _is_close(expected: Any, actual: Any) -> bool:
    if isinstance(expected, set) and isinstance(actual, set):
        return expected <= actual  # A reentrant checkpoint hides the leaves inside it.
    if isinstance(expected, float) and isinstance(actual, float):
        expected, actual = torch.tensor([expected, actual], dtype=torch.float64)
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return type(expected) is type(actual) and bool(expected == actual)
    if expected.is_nested or expected.is_meta or expected.is_quantized:
        return True
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    expected, actual = expected.to_dense(), actual.to_dense()
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(expected, actual)
    tolerance = _TOLERANCES.get(expected.dtype, 1e-3) * float(
        expected.abs().nan_to_num(posinf=0).max()
    )
    return torch.allclose(actual, expected, rtol=0, atol=tolerance + 1e-7, equal_nan=True)
