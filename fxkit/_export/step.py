"""A call of a model as a function from named tensors to named tensors.

::

    model(input_ids=tokens, past_key_values=cache)           # The call,
    step(input_ids=tokens, past_key_values_layers_0_keys=k)  # and its step, which returns
    {"logits": ..., "past_key_values_layers_0_keys_next": ...}

The step builds the call's objects around the tensors that it is given, as a box's operator does.
After the call it takes them apart again, and returns what differs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import dispatch
from fxkit._compat.patching import ABSENT
from fxkit._errors import FxkitError, explaining
from fxkit._graph.runtime import NUMBERS
from fxkit._operators.constants import same_constant
from fxkit._operators.definition import schema_names
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.tree import Constant, Path, Slot, Tree, UnflattenContext, Unsupported
from fxkit._state.changes import Change
from fxkit._state.dry_run import dry_run
from fxkit._state.equality import is_same
from fxkit._state.functions import names_of_positions, taking
from fxkit._state.structure import attributes_of, is_structure
from fxkit._tracers.judge import lost_notes, lost_state

Tensors = dict[str, Tensor]


class FlatArguments(CallFlattener):
    """A call's arguments, taken apart.

    Attributes:
        values: The tensors, and the numbers that count as tensors, by name.
        constants: All else that a call could change in them, by the path that errors give.
    """

    def __init__(self, arguments: dict[str, Any], numbers: Collection[str] = ()) -> None:
        """``numbers`` are the paths of the Python numbers that are to be values."""
        super().__init__()
        self.opens_all, self._numbers = True, numbers
        self.constants: dict[str, Any] = {}
        try:
            self._trees = {name: self.flatten(v, (None,), name) for name, v in arguments.items()}
        except Unsupported as error:
            raise FxkitError(
                f"No program can take the argument {error}. It takes tensors, and containers and "
                "plain objects of them. Leave that one out, or keep it in the model."
            ) from None
        own = [index for index, is_state in enumerate(self.is_state) if not is_state]
        self._slots = dict(zip(schema_names([self.names[i] for i in own]), own, strict=True))
        self.values = {name: self.leaves[index] for name, index in self._slots.items()}

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if where in self._numbers and isinstance(value, NUMBERS):
            return self.operand(value, path, where)
        tree = super().flatten(value, path, where)
        if not self.in_state and not isinstance(tree, Slot):
            is_list = isinstance(value, list | tuple | dict)
            self.constants[where] = (
                value if isinstance(tree, Constant) else (type(value), is_list and len(value))
            )
        return tree

    def around(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """New arguments with these values in them, and the objects that have been made for that."""
        leaves = list(self.leaves)
        for name, index in self._slots.items():
            leaves[index] = values[name]
        context = UnflattenContext(leaves)
        arguments = {name: tree.build(context) for name, tree in self._trees.items()}
        return arguments, list(context.objects.values())


def set_forward(
    module: nn.Module, function: Callable[[dict[str, Any]], Tensors], names: Collection[str]
) -> None:
    """Give a module a parameter for each name, as export's guards cannot read ``**kwargs``."""

    def forward(*args: Any, **kwargs: Any) -> Tensors:
        return function(dict(zip(names, args, strict=False)) | kwargs)

    vars(module)["forward"] = taking(names, forward)


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is, and a number as a tensor with no dimensions."""
    dtype = torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)


class ExportedStep(nn.Module):
    """A model that takes named tensors and numbers, and returns a flat dict of tensors."""

    def __init__(self, model: Callable[..., Any], examples: Sequence[tuple[Any, Any]]) -> None:
        """It makes up to two dry runs of each example, to see what a call does to its arguments."""
        super().__init__()
        self.model, self.training = model, getattr(model, "training", False)
        self._positional = names_of_positions(model, len(examples[0][0]))
        self._numbers, self._written = set[str](), set[str]()
        for example in examples:
            lost_notes(self._observe(FlatArguments(self._named(*example))), model, *example)
        self._example = FlatArguments(self._named(*examples[0]), self._numbers)
        #: The example's tensors, and the numbers that a call changes.
        self.values = self._example.values
        set_forward(self, self._step, self.values)

    def values_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The values of another call, which may differ from the example only in those."""
        other = FlatArguments(self._named(args, kwargs), self._numbers)
        for path in _changed(self._example, other):
            raise FxkitError(f"The examples differ in {path}, which is no input of the program.")
        return other.values

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._positional, args, strict=True)) | dict(kwargs)

    def _call(self, arguments: dict[str, Any]) -> Any:
        kwargs = {name: v for name, v in arguments.items() if name not in self._positional}
        return self.model(*(arguments[name] for name in self._positional), **kwargs)

    def _observe(self, example: FlatArguments) -> list[Change]:
        """Find the numbers that a call changes in its arguments, and the tensors that it writes to.

        Returns what it changes in the model.
        """
        with torch.inference_mode(False):  # Or they would count no writes.
            copies = {name: value.detach().clone() for name, value in example.values.items()}
        arguments, old = example.around(copies)[0], dispatch.versions(list(copies.values()))
        with dry_run(self.model) as run, torch.no_grad():
            with explaining(FxkitError, "The model fails on the example"):
                self._call(arguments)
            if run.draws.from_python:
                raise lost_state("Python's or NumPy's generator")
            after, changes = FlatArguments(arguments), run.changes()
            self._written |= {
                n for n, v in zip(copies, old, strict=True) if dispatch.version(copies[n]) != v
            }
            changed = _changed(example, after)
            self._numbers |= {
                p
                for p in changed
                if all(type(f.constants.get(p)) in (int, float) for f in (example, after))
            }
            if others := set(changed) - self._numbers:
                self._call(arguments)
                for path in others.intersection(_changed(after, FlatArguments(arguments))):
                    raise FxkitError(
                        f"Each call changes {path}, which is neither a tensor nor a number, so no "
                        "program can pass it on. Keep that state in a tensor of a fixed place."
                    )
        return [change for change in changes if not change.adds_a_hook]

    def _step(self, values: dict[str, Any]) -> Tensors:
        # The program itself writes to no input.
        given = {name: x.clone() if name in self._written else x for name, x in values.items()}
        arguments, objects = self._example.around(given)
        results = dict(_tensors_in(self._call(arguments), "", set(map(id, objects))))
        after = FlatArguments(arguments, self._numbers)
        for path in (p for p in after.names if type(self._example.constants.get(p)) is int):
            raise FxkitError(
                f"A call changes {path}, which the example's leaves as it was. Give an example in "
                "which it changes, so that it becomes an input of the program."
            )
        state = {
            f"{name}_next": as_tensor(value)
            for name, value in after.values.items()
            if value is not given.get(name)
            or name in self._written
            or not isinstance(value, Tensor)
        }
        names = schema_names([path or "result" for path in results], taken=list(state))
        return dict(zip(names, results.values(), strict=True)) | state


def _changed(before: FlatArguments, after: FlatArguments) -> list[str]:
    paths = before.constants | after.constants
    pairs = (
        (path, before.constants.get(path, ABSENT), after.constants.get(path, ABSENT))
        for path in paths
    )
    return [path for path, old, new in pairs if not (is_same(old, new) or same_constant(old, new))]


def _tensors_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors and numbers of a result by their paths, but for those in the objects ``seen``."""
    if isinstance(value, (Tensor, *NUMBERS)) and not isinstance(value, bool):
        yield path, as_tensor(value)
    elif is_structure(value) and id(value) not in seen:
        if isinstance(value, tuple | list):
            keys = getattr(value, "_fields", range(len(value)))
            parts: dict[Any, Any] = dict(zip(keys, value, strict=True))
        else:
            parts = dict(value) if isinstance(value, dict) else attributes_of(value)
            parts = {
                k: v
                for k, v in parts.items()
                if isinstance(value, dict) or type(v) not in (int, float)
            }
        for key, part in parts.items():
            yield from _tensors_in(
                part,
                f"{path or 'result'}.{key}" if type(key) is int else f"{path}.{key}",
                seen | {id(value)},
            )
