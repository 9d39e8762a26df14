"""Notice that traced code has lent a leaf other parameters or hooks, which its node would lack."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from fxkit._compat.patching import Patches

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

_FIX = "Trace through it with inline=, or pass the module around it in leaves=."


def _hooks(module: nn.Module) -> list[int]:
    return [
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
    ]


class LeafStates:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._before = {one: (list(one._parameters.values()), _hooks(one)) for one in modules}
        #: Any other layer may replace its buffers itself.
        self._buffers = {
            one: dict(one._buffers)
            for one in self._before
            if one._buffers and type(one).__module__.startswith("torch.nn.modules.")
        }

    def forget_buffer(self, module: nn.Module, name: str) -> None:
        """The graph replays an assignment to it."""
        self._buffers.get(module, {}).pop(name, None)

    def has_other_parameters(self, module: nn.Module) -> bool:
        before, buffers = self._before.get(module), self._buffers.get(module)
        if buffers and any(module._buffers.get(name) is not buffers[name] for name in buffers):
            return True
        return bool(before and any(map(operator.is_not, module._parameters.values(), before[0])))

    def new_hooks(self, module: nn.Module) -> set[int]:
        now = _hooks(module)
        return set(now).difference(self._before.get(module, ((), now))[1]) if now else set()

    def is_altered(self, leaf: nn.Module) -> bool:
        for one in leaf.modules() if leaf._modules else (leaf,):
            if self.has_other_parameters(one) or self.new_hooks(one):
                return True
        return False


def call_altered(
    run: Run, leaf: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Trace through a layer of PyTorch's. A chosen leaf may only have gained hooks that listen."""
    states = run.capture.leaf_states
    if not run.tracer.keeps_whole(leaf):
        return forward(*args, **kwargs)
    what = f"The model gives the leaf {type(leaf).__name__} other parameters or hooks as it runs."

    def listening(hook: Callable[..., Any]) -> Callable[..., None]:
        def listen(*args: Any) -> None:
            if hook(*args) is not None:
                raise run.refusal(what, _FIX)

        return listen

    with Patches() as patches:
        for module in leaf.modules():
            new = states.new_hooks(module)
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in new.intersection(hooks) if run.has_values else ():
                    patches.set_item(hooks, key, listening(hooks[key]))
                    new.remove(key)
            if new or states.has_other_parameters(module):
                raise run.refusal(what, _FIX)
        return run.result_of(run.tracer.call_module(leaf, forward, args, kwargs))
