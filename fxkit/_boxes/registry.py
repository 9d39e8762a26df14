"""Boxes for code that one cannot edit."""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import types
from collections.abc import Iterator
from typing import Any, TypeVar

from typing_extensions import Self

from fxkit._boxes.box import Box, check_options
from fxkit._boxes.sites import intercepted
from fxkit._boxes.stand_ins import is_function_class, is_module_target, mark_on
from fxkit._boxes.targets import box_in_namespace, box_of, new_box
from fxkit._boxes.wrap import is_recurrent
from fxkit._compat.dispatch import forget_compiled_code, recurrent_layers_allowed
from fxkit._compat.patching import Patches
from fxkit._errors import FxkitError
from fxkit._operators.built_ins import is_built_in, is_pytorchs
from fxkit._state.thread import thread_state
from fxkit._stored import stored

T = TypeVar("T")
#: Patches undo themselves when they are collected, and a user need not keep the registry.
_in_force: set[Patches] = set()


@stored("Registry")
class Registry:
    """Boxes for functions, methods, ``autograd.Function`` classes and modules that are not yours.

    A target may also be one of PyTorch's built-in functions, such as ``F.gelu``, a dotted name, or
    a Python module, which stands for its public functions that are written in Python.
    Passed to a tracer as ``wrap=``, a registry affects that tracer alone. While it is enabled, its
    targets are boxes for every tracer and compiler in the process. ``torch.compile`` is lazy, so
    the block must cover the calls.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.GELU())
        >>> with fxkit.Registry(nn.GELU):
        ...     program = torch.export.export(model, (torch.ones(2),))
        >>> [fxkit.box_of(node) for node in program.graph.nodes if fxkit.box_of(node)]
        [<Box fxkit_torch_nn_modules_activation::GELU>]
    """

    def __init__(self, *targets: Any) -> None:
        self._entries: dict[int, tuple[Any, Box[..., Any]]] = {}
        #: One for each ``enable()`` that has not been undone.
        self._enabled: list[Patches] = []
        for target in targets:
            self.add(target)

    @classmethod
    def of(cls, targets: Any) -> Registry:
        """The registry that a ``wrap=`` option means."""
        if isinstance(targets, Registry):
            return targets
        is_several = isinstance(targets, list | tuple | set | frozenset)
        return cls(*targets) if is_several else cls() if targets is None else cls(targets)

    def add(self, target: T, /, **options: Any) -> T:
        """Add a target, with the options of :func:`wrap`. It returns the target, as a decorator.

        Example:
            >>> registry = fxkit.Registry()
            >>> _ = registry.add(nn.LayerNorm, name="docs::layer_norm", recompute=True)
            >>> registry[nn.LayerNorm]
            <Box docs::layer_norm>
        """
        check_options(options)
        if isinstance(target, Registry):
            entries = list(target._entries.values())
        else:
            members = _members(target)
            if len(members) > 1 and options.get("name") is not None:
                raise FxkitError(f"{target!r} has several functions, so it cannot take one name=.")
            entries = [(member, self._box_for(member, options)) for member in members]
        for member, box in entries:
            is_new = self._entries.get(id(member), (None, None))[1] is not box
            self._entries[id(member)] = member, box
            for patches in self._enabled if is_new else ():
                _enable(patches, member, box)
                forget_compiled_code()
        return target

    def _box_for(self, member: Any, options: dict[str, Any]) -> Box[..., Any]:
        if not options and member in self:
            return self[member]
        if isinstance(member, Box):
            if options:
                raise FxkitError(f"{member.name} is a box already. Give its options to wrap().")
            return member
        if is_built_in(member) and options.get("name") is None:
            return box_in_namespace(member, "fxkit_torch", **options)
        marked = box_of(member) if is_module_target(member) and not options else None
        return marked if marked and marked.is_mark else new_box(member, options)

    def __getitem__(self, target: Any) -> Box[..., Any]:
        if target not in self:
            raise _NotRegistered(f"{target!r} is not in this registry. Add it first.")
        return self._entries[id(_resolved(target))][1]

    def __contains__(self, target: Any) -> bool:
        if id(target) in self._entries:
            return True
        try:
            return id(_resolved(target)) in self._entries
        except FxkitError:
            return False

    def __iter__(self) -> Iterator[Any]:
        return iter([target for target, _ in self._entries.values()])

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: Registry) -> Registry:
        return Registry(self, other) if isinstance(other, Registry) else NotImplemented

    def __repr__(self) -> str:
        return f"Registry({', '.join(box.name for _, box in self._entries.values())})"

    def enable(self) -> None:
        """Make the targets boxes for the whole process, until :meth:`disable`.

        Example:
            >>> registry = fxkit.Registry(nn.GELU)
            >>> registry.enable()
            >>> fxkit.box_of(nn.GELU()) is registry[nn.GELU]
            True
            >>> registry.disable()
        """
        if not self._enabled:
            self.__enter__()

    def disable(self) -> None:
        """Undo :meth:`enable`.

        Example:
            >>> registry = fxkit.Registry(nn.GELU)
            >>> registry.enable()
            >>> registry.disable()
            >>> print(fxkit.box_of(nn.GELU()))
            None
        """
        while self._enabled:
            self.__exit__()

    def __enter__(self) -> Self:
        with Patches() as patches:
            for target, box in self._entries.values():
                _enable(patches, target, box)
            self._enabled.append(patches.pop_all())
        _in_force.add(self._enabled[-1])
        self._forget_compiled_code()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._enabled:
            _in_force.remove(self._enabled[-1])
            self._enabled.pop().close()
            self._forget_compiled_code()

    def _forget_compiled_code(self) -> None:
        # Dynamo notices new code in a function, but not a new ``forward`` in a class.
        if not all(isinstance(target, Box) for target in self):
            forget_compiled_code()

    @contextlib.contextmanager
    def for_this_thread(self) -> Iterator[None]:
        """Make the targets boxes for this thread's tracer alone."""
        with Patches() as patches, thread_state(registry=self):
            for target in self:
                if not isinstance(target, Box):
                    patches.enter_context(intercepted(target, None))
            yield


class _NotRegistered(FxkitError, KeyError):
    __str__ = FxkitError.__str__


def _enable(patches: Patches, target: Any, box: Box[..., Any]) -> None:
    if isinstance(target, Box):
        return
    patches.enter_context(intercepted(target, box))
    if is_recurrent(target):
        patches.enter_context(recurrent_layers_allowed())
    elif is_function_class(target):
        from fxkit._compat import dynamo

        # Otherwise Dynamo traces ``forward`` and ``backward`` without looking at ``apply``.
        patches.enter_context(dynamo.allowed_in_graph(target))
    elif isinstance(target, types.FunctionType) and is_pytorchs(target):
        from fxkit._compat import dynamo

        dynamo.trace_into(patches, target)


def _resolved(target: Any) -> Any:
    """The object to intercept for a name, a method or an ``apply``."""
    if isinstance(target, str):
        try:
            target = pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise FxkitError(
                f"Cannot find {target!r}: {error}. Give a dotted name such as 'package.module.f'."
            ) from None
    if is_function_class(owner := getattr(target, "__self__", None)) and target.__name__ == "apply":
        return owner
    if isinstance(target, types.MethodType | staticmethod | classmethod):
        target = target.__func__
    site = mark_on(target)
    return site.target if is_function_class(getattr(site, "target", None)) else target


def _members(target: Any) -> list[Any]:
    target = _resolved(target)
    if isinstance(target, types.ModuleType):
        exported = getattr(target, "__all__", None)
        members = [
            value
            for name, value in vars(target).items()
            if isinstance(value, types.FunctionType)
            and not (inspect.isgeneratorfunction(value) or inspect.iscoroutinefunction(value))
            and (name in exported if exported else value.__module__ == target.__name__)
            and not name.startswith("_")
        ]
        if not members:
            raise FxkitError(
                f"The module {target.__name__} has no public function written in Python."
            )
        return members
    if isinstance(target, types.FunctionType | Box) or is_module_target(target):
        return [target]
    if is_function_class(target) or is_built_in(target):
        return [target]
    if not callable(target) or isinstance(target, type):
        raise FxkitError(
            f"A registry takes functions, methods, autograd.Functions, module classes and "
            f"instances, Python modules and dotted names, not {target!r}."
        )
    raise FxkitError(
        f"Calls of {target!r} cannot be intercepted, because it is neither written in Python nor "
        "one of PyTorch's operations. Add the function that calls it, or call fxkit.wrap(it) "
        "in its place."
    )
