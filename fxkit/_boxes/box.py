"""A callable that stays one node.

``Box.__call__`` finds out who is looking, and hands the call over:

==================================  ==========================================
Dynamo                              ``ops.under_dynamo`` adds an operator
one of fxkit's tracers              the tracer adds a node that calls the box
``make_fx``, AOTAutograd or export  ``ops.calls`` calls an operator
any other ``torch.fx`` tracer       the box adds such a node itself
nobody                              the body runs
==================================  ==========================================
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import keyword
import re
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from fxkit._boxes import pickling
from fxkit._boxes.stand_ins import definition_of
from fxkit._compat import dispatch
from fxkit._compat.dispatch import fx_state, is_capturing, is_defined, mode_count
from fxkit._compat.modules import is_plain_call
from fxkit._errors import FxkitError, did_you_mean
from fxkit._graph.tags import OPAQUE, as_annotation, check_tag
from fxkit._graph.tags import tags as tags_of
from fxkit._late_bound import late_bound
from fxkit._operators import built_ins
from fxkit._operators.calls import call_operator, call_uncaptured
from fxkit._operators.definition import Definition, Function, accepts
from fxkit._operators.operator import OPERATORS
from fxkit._state.equality import ATOMS
from fxkit._state.thread import this_thread
from fxkit._stored import stored

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
#: The options that are on or off, with their defaults.
_FLAGS = {"effects": False, "compile": False, "recompute": False, "strict": True}
_NEVER_TRACED = frozenset({Tensor, torch.nn.Parameter, *ATOMS})
OPTIONS = ("name", "tags", *_FLAGS)


@stored("Box")
class Box(Definition, Generic[P, R]):
    """A function, method or module that stays one node. :func:`wrap` and ``Registry`` make them.

    Attributes:
        name: The name of its operator, ``"namespace::name"``.
        tags: The tags of its nodes.

    Example:
        >>> @fxkit.wrap(name="docs::swish")
        ... def swish(x):
        ...     return x * x.sigmoid()
        >>> isinstance(swish, fxkit.Box), swish.name
        (True, 'docs::swish')
    """

    __name__: str
    #: How to make it again: a function and its arguments, to which the options are added.
    recipe: tuple[Any, ...] = ()
    #: ``wrap`` has put it on a module for good.
    is_mark = False
    #: How far a kernel or a backward may be from the body, beyond the rounding of its dtype.
    tolerance = 1e-4

    def __init__(
        self, body: Callable[P, R], target: Any, options: dict[str, Any], *, is_module: bool = False
    ) -> None:
        """``target`` is what the user named, which for a module is its class."""
        check_options(options)
        given = options.get("name")
        name = derived_name(target) if given is None else checked_name(given)
        flags = {flag: options.get(flag, default) for flag, default in _FLAGS.items()}
        super().__init__(body, name, is_module=is_module, **flags)
        self.tags = frozenset([OPAQUE, *_tag_list(options.get("tags", ()))])
        self.annotation = as_annotation(sorted(self.tags))
        self.target, self.options = target, options
        if isinstance(target, type) and issubclass(target, torch.autograd.Function):
            self.onnx = getattr(target, "symbolic", None)
            self.is_bare = self.onnx is None
        self._copy_name_and_doc(named_thing(target))
        dispatch.keep_through_dead_code_elimination(self)
        pickling.remember(self)

    def _copy_name_and_doc(self, named: Any) -> None:
        """Do what ``functools.wraps`` does, with names that FX can put into code."""
        self.__wrapped__, self.__doc__ = self.body, named.__doc__
        # From Python 3.14, reading them fails if they name what is not defined yet.
        with contextlib.suppress(NameError):
            self.__annotations__ = getattr(self.body, "__annotations__", {})
        is_legal = named.__name__.isidentifier()
        self.__name__ = named.__name__ if is_legal else self.name.partition("::")[2]
        self.__qualname__ = getattr(named, "__qualname__", self.__name__)
        module = getattr(named, "__module__", None) or "torch"
        # FX writes a function of these modules by its name, which would skip the box.
        is_built_in = module.partition(".")[0] in ("torch", "_operator", "builtins")
        self.__module__ = "fxkit" if is_built_in else module

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            from fxkit._operators.under_dynamo import call

            return call(self, args, kwargs)
        # An eager call on tensors and numbers must cost next to nothing.
        if self.is_bare and not (this_thread.is_busy or fx_state.CURRENT_PATCHER or mode_count()):
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) not in _NEVER_TRACED:
                    break
            else:
                return self.body(*args, **kwargs) if kwargs else self.body(*args)
        if self.kernels and not kwargs and (kernel := self._kernel_for(args)):
            result = kernel(*args)
            return self.body(*args) if result is NotImplemented else result
        return self._route(args, kwargs)

    def _kernel_for(self, args: tuple[Any, ...]) -> Function | None:
        """The kernel, if it can simply be called: nobody looks, and no gradient is needed."""
        is_watched = this_thread.is_busy or fx_state.CURRENT_PATCHER or mode_count()
        if is_watched or torch.is_grad_enabled() or self.onnx or dispatch.in_forward_ad():
            return None
        if len(args) != self._arity or not _NEVER_TRACED.issuperset(map(type, args)):
            return None
        is_plain = (
            isinstance(args[0], Tensor)
            and not dispatch.in_functorch()
            and not built_ins.are_diverted()
        )
        kernel = (
            self.kernels.get("cpu" if args[0].is_cpu else args[0].device.type) if is_plain else None
        )
        return kernel if kernel and accepts(kernel, len(args), ()) else None

    @functools.cached_property
    def _arity(self) -> int:
        """The number of the body's parameters, if a call can give them all by position."""
        kinds = [p.kind for p in self.parameters.parameters.values()] if self.parameters else []
        return len(kinds) if kinds and max(kinds) <= inspect.Parameter.POSITIONAL_OR_KEYWORD else -1

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if this_thread.dissolves is not None and this_thread.dissolves(self):
            return self.body(*args, **kwargs)
        if this_thread.tracer is not None:
            return this_thread.tracer.call_box(self, args, kwargs)
        if is_capturing():
            if not dispatch.in_functorch():
                return call_operator(self, args, kwargs)
        elif tracer := _stock_tracer(args, kwargs):
            return self._add_node(tracer, args, kwargs)
        elif self.onnx is not None and dispatch.jit_is_tracing():
            return late_bound("call_with_symbolic")(self, args, kwargs)
        return self.run(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The eager call, whoever may be tracing."""
        is_skipped = self.effects and this_thread.in_dry_run
        if self.backward is None and not self.kernels and not is_skipped:
            return self.body(*args, **kwargs)
        return call_uncaptured(self, args, kwargs)

    def _add_node(self, tracer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One node in the graph of a tracer that knows nothing of boxes."""
        root = getattr(tracer, "root", None)
        if args and (args[0] is root or isinstance(args[0], type)):  # No node can name these.
            if self.is_module:
                return self.body(*args, **kwargs)
            bound = types.MethodType(self, args[0])
            proxy = tracer.create_proxy("call_function", bound, args[1:], kwargs)
        elif self.is_module and root is not None and self._is_whole_call(args[0], tracer):
            proxy = tracer.create_proxy("call_module", tracer.scope.module_path, args[1:], kwargs)
            proxy.node.meta["fxkit_box"] = self
        else:
            proxy = tracer.create_proxy("call_function", self, args, kwargs)
        tags_of(proxy.node).update(self.tags)
        return proxy

    def _is_whole_call(self, module: torch.nn.Module, tracer: Any) -> bool:
        """Whether a ``call_module`` node would do exactly what this call of ``forward`` does."""
        is_current = tracer.submodule_paths.get(module) == tracer.scope.module_path
        return is_current and definition_of(module) is self and is_plain_call(module)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Box[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        # A built-in or a callable object in a class body does not become a method either.
        if instance is None or not isinstance(self.body, types.FunctionType | Box):
            return self
        if is_dynamo_compiling():
            return functools.partial(self, instance)  # type: ignore[arg-type]
        return types.MethodType(self, instance)

    def register_backward(self, function: F) -> F:
        """Give the gradient, which becomes the operator ``<name>_backward``.

        ``function(grad, *args, **kwargs)`` gets ``grad`` shaped like the result, and returns a
        gradient or ``None`` for each tensor argument. A keyword-only ``output`` gets the result.
        For a module, the module comes first, and the gradients of its parameters come from the
        body unless ``function`` returns them after those of the arguments.

        Example:
            >>> @fxkit.wrap
            ... def rounded(x):
            ...     return x.round()
            >>> @rounded.register_backward
            ... def straight_through(grad, x):
            ...     return grad
            >>> torch.func.grad(rounded)(torch.tensor(0.3))
            tensor(1.)
        """
        self._register(backward=self._checked("register_backward", function))
        return function

    def register_fake(self, function: F) -> F:
        """Say what the body returns. ``function`` takes its arguments and returns empty tensors.

        Example:
            >>> distinct = fxkit.wrap(lambda x: torch.tensor(sorted(set(x.tolist()))))
            >>> @distinct.register_fake
            ... def _(x):
            ...     return x.new_empty(torch.library.get_ctx().new_dynamic_size())
            >>> torch.compile(distinct, backend="aot_eager", fullgraph=True)(torch.ones(3))
            tensor([1.])
        """
        self._register(fake=self._checked("register_fake", function))
        return function

    def register_kernel(
        self, device: str | torch.device, *, tolerance: float | None = None
    ) -> Callable[[F], F]:
        """Give a faster forward for one type of device. It may return ``NotImplemented``.

        The body still gives the shapes and, by running again in backward, the gradients.
        :func:`patch` and :func:`audit` compare the kernel and a registered backward with the body.
        One that approximates on purpose gives a ``tolerance``, as a share of the largest element.

        Example:
            >>> cube = fxkit.wrap(lambda x: x**3)
            >>> @cube.register_kernel("cpu")
            ... def _(x):
            ...     return x * x * x if x.ndim == 1 else NotImplemented
            >>> cube(torch.tensor([2.0]))
            tensor([8.])
        """
        try:
            kind = torch.device(device).type
        except (RuntimeError, TypeError):
            raise FxkitError(
                f"{device!r} is no type of device. Write @box.register_kernel('cpu') or 'cuda'."
            ) from None

        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise FxkitError(f"tolerance is a number such as 0.01, not {tolerance!r}.")

        def register(function: F) -> F:
            self.tolerance = self.tolerance if tolerance is None else tolerance
            self._register(
                kernels=self.kernels | {kind: self._checked("register_kernel", function)}
            )
            return function

        return register

    def register_onnx(self, function: F) -> F:
        """Give the ONNX nodes. ``function(g, *args)`` gets a graph context and ONNX values.

        Example:
            >>> gelu = fxkit.wrap(lambda x: x * torch.sigmoid(1.702 * x))
            >>> @gelu.register_onnx
            ... def _(g, x):
            ...     return g.op("com.microsoft::QuickGelu", x, alpha_f=1.702)
        """
        self._register(onnx=self._checked("register_onnx", function))
        return function

    def _checked(self, method: str, function: F) -> F:
        """The function, if it is one."""
        if not callable(function):
            raise FxkitError(f"{method} of box {self.name} takes a function, not {function!r}.")
        return function

    def _register(self, **attributes: Any) -> None:
        """Set these attributes, and drop all that was inferred or compiled without them."""
        vars(self).update(attributes)
        self.is_bare = not (self.backward or self.onnx or self.kernels)
        for signature in self.signatures:
            signature.start_over(self)
        if self.signatures:
            dispatch.forget_compiled_code()

    def successor(self, body: Function | None) -> Self:
        copy = super().successor(body)
        copy.__wrapped__ = copy.target = copy.body
        copy.recipe = self.recipe[0], copy.body
        return copy

    def __repr__(self) -> str:
        return f"<Box {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Box[P, R]:
        return self


def check_options(options: dict[str, Any]) -> None:
    """Raise unless these are options of ``wrap`` that go together."""
    for option, value in options.items():
        if option not in OPTIONS:
            raise FxkitError(
                f"A box has no option {option!r}.{did_you_mean(option, OPTIONS)} "
                f"The options are {', '.join(OPTIONS)}."
            )
        if option in _FLAGS and not isinstance(value, bool):
            raise FxkitError(f"The option {option} is True or False, not {value!r}.")
    if options.get("effects") and (options.get("recompute") or options.get("compile")):
        raise FxkitError(
            "A box with effects=True runs its own body exactly once, so it can have neither "
            "recompute=True nor compile=True. Move the effects into a box of their own."
        )


def _tag_list(tags: object) -> list[str]:
    is_several = isinstance(tags, Iterable) and not isinstance(tags, str)
    return [check_tag(tag) for tag in (tags if is_several else [tags])]  # type: ignore[attr-defined]


def _stock_tracer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The ``torch.fx`` tracer that should see this call, if any."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is Tensor:
            continue
        for leaf in (
            dispatch.tree_leaves(value) if isinstance(value, list | tuple | dict) else (value,)
        ):
            if isinstance(leaf, fx.Proxy):
                return leaf.tracer
    # A box with no traced argument may still be random or have effects.
    return None if this_thread.in_dry_run else dispatch.symbolic_tracer_of_this_thread()


# The operator name of a box. It is part of every saved file, so these rules never change.


_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TAKEN_NAMESPACES = ("aten", "prim", "prims", "higher_order", "inductor", "onnx", "fxkit_runtime")


def named_thing(target: Any) -> Any:
    """The function or class that gives a callable its name."""
    while isinstance(target, functools.partial):
        target = target.func
    return target if isinstance(getattr(target, "__name__", None), str) else type(target)


def derived_name(target: Any) -> str:
    """``fxkit_<module and outer names>::<own name>``."""
    named = named_thing(target)
    outer = getattr(named, "__qualname__", "").rpartition(".")[0].replace("<locals>", "")
    words = re.findall(r"[A-Za-z0-9]+", f"{getattr(named, '__module__', None) or ''} {outer}")
    short = "anonymous" if named.__name__ == "<lambda>" else named.__name__
    short = re.sub(r"^__+|__+$", "", re.sub(r"[^A-Za-z0-9_]", "_", short))
    if not _is_legal(short):
        short = f"op_{short}"
    namespace = "_".join(["fxkit", *words])
    if namespace in _TAKEN_NAMESPACES:
        namespace += "_"
    return f"{namespace}::{short}"


def checked_name(name: object) -> str:
    """A ``name=`` option, if an operator can have it and no other library's does."""
    namespace, _, short = name.partition("::") if isinstance(name, str) else ("", "", "")
    if not (_is_legal(namespace) and _is_legal(short)) or hasattr(type(torch.ops), namespace):
        raise FxkitError(
            f"{name!r} is no operator name. Write it as 'namespace::name', such as 'mylib::gelu', "
            "with two Python identifiers of ASCII letters, digits and underscores."
        )
    if namespace in _TAKEN_NAMESPACES:
        raise FxkitError(
            f"The namespace of {name!r} is taken. Use your own, as in 'mylib::{short}'."
        )
    for operator in short, f"{short}_backward":
        if not is_defined(f"{namespace}::{operator}", "default"):
            continue
        if getattr(getattr(torch.ops, namespace), operator).default not in OPERATORS:
            raise FxkitError(
                f"Another library defines the operator {namespace}::{operator}. "
                "Choose another name."
            )
    return f"{name}"


def _is_legal(word: str) -> bool:
    # An operator namespace has the attributes ``name`` and ``_dir`` of its own.
    reserved = keyword.iskeyword(word) or word in ("name", "_dir", "NoneType", "Ellipsis")
    return bool(_IDENTIFIER.fullmatch(word)) and not reserved and not word.startswith("__")
