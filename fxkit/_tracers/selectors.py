"""Ways to point at modules and functions: a class, an instance, a glob or a function."""

from __future__ import annotations

import fnmatch
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import fx, nn

from fxkit._errors import FxkitError, did_you_mean

Selector: TypeAlias = type[nn.Module] | nn.Module | str | Callable[..., Any]
Selectors: TypeAlias = Selector | Iterable[Selector]

#: Containers that cannot be called. Selecting one selects what it holds.
_LISTS = (nn.ModuleList, nn.ModuleDict)


class Selection:
    """The checked selectors of one option."""

    def __init__(self, selectors: Selectors | None, option: str) -> None:
        self.option = option
        self.classes: tuple[type[nn.Module], ...] = ()
        self.instances: list[nn.Module] = []
        self.globs: list[str] = []
        self.functions: list[Callable[..., Any]] = []
        if selectors is None:
            return
        if isinstance(selectors, str | nn.Module | Mapping | torch.Tensor | bytes):
            self._add(selectors)
        else:
            for selector in selectors if isinstance(selectors, Iterable) else [selectors]:
                self._add(selector)

    def _add(self, selector: Any) -> None:
        if isinstance(selector, str):
            self.globs.append(selector)
        elif isinstance(selector, nn.Module):
            self.instances.append(selector)
        elif inspect.isclass(selector) and issubclass(selector, nn.Module):
            self.classes += (selector,)
        elif callable(selector) and (
            not inspect.isclass(selector) or issubclass(selector, torch.autograd.Function)
        ):
            self.functions.append(selector)
        else:
            raise FxkitError(
                f"{self.option} got {selector!r}, which is no selector. Give a module class, a "
                "module, a glob on qualified names such as 'blocks.*', a function, or a list "
                "of those."
            )

    @property
    def selects_all(self) -> bool:
        """Whether it selects every node, also those of the root's own code."""
        return "**" in self.globs

    def is_called_by(self, node: fx.Node) -> bool:
        """Whether the node calls one of the selected functions, or a box of it."""
        if node.op == "call_method":
            return getattr(torch.Tensor, str(node.target), None) in self.functions
        called = node.target, getattr(node.target, "body", None)
        return any(function is target for function in self.functions for target in called)

    def is_run_by(self, frame: FrameType) -> bool:
        """Whether the frame is that of one of the selected functions."""
        bodies = map(inspect.unwrap, self.functions)
        return any(getattr(body, "__code__", None) is frame.f_code for body in bodies)

    def modules(self, root: nn.Module) -> set[int]:
        """The ids of the selected modules. A glob or an instance must be found in ``root``."""
        if not (self.classes or self.instances or self.globs):
            return set()
        named = dict(root.named_modules(remove_duplicate=False))
        found = [module for module in named.values() if isinstance(module, self.classes)]
        for glob in self.globs:
            found += self._matches(glob, named)
        present = set(map(id, named.values()))
        for instance in self.instances:
            if id(instance) not in present and vars(instance).get("_modules") is not root._modules:
                raise FxkitError(
                    f"{self.option} got a {type(instance).__name__} that is no part of the model. "
                    "Give one of the model's own submodules, or the class."
                )
            found.append(instance if id(instance) in present else root)
        for module in found:
            if isinstance(module, _LISTS):
                found += module.children()
        return set(map(id, found))

    def _matches(self, glob: str, named: dict[str, nn.Module]) -> list[nn.Module]:
        pattern = _compile(glob)
        found = [module for name, module in named.items() if name and pattern.fullmatch(name + ".")]
        if glob in named:
            found.append(named[glob])
        if not found and glob != "**":
            names = [name for name in named if name]
            deeper = [f"**.{glob}"] if any(name.endswith(f".{glob}") for name in names) else []
            hint = did_you_mean(glob, deeper) or did_you_mean(glob, names)
            raise FxkitError(
                f"{self.option} got the glob {glob!r}, which matches no submodule."
                + (hint or f" The first names are {names[:8]}.")
            )
        return found


def _compile(glob: str) -> re.Pattern[str]:
    """A pattern for a qualified name with a dot after it."""
    *levels, last = glob.split(".")
    any_levels = r"(?:.+\.)"
    parts = [f"{any_levels}?" if level == "**" else _translate(level) + r"\." for level in levels]
    parts.append(any_levels if last == "**" else _translate(last) + r"\.")
    return re.compile("".join(parts))


def _translate(level: str) -> str:
    """A pattern for one level. Unlike those of ``fnmatch``, its wildcards stop at a dot."""
    wildcards = {"**": ".*", "*": "[^.]*", "?": "[^.]"}
    return "".join(
        wildcards.get(piece) or fnmatch.translate(piece).removesuffix("\\Z").removesuffix("\\z")
        for piece in re.split(r"(\*\*|\*|\?)", level)
    )
