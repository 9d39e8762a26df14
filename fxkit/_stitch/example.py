"""The call that is being stitched, and how it is made as plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxkit._errors import FxkitError
from fxkit._objects.dry_run import DryRun
from fxkit._tracers.recording.interception.patches import eager_compilers
from fxkit._tracers.recording.signature import Signature


class Example(NamedTuple):
    """A model with the arguments of one call."""

    model: Callable[..., Any]
    #: The module whose state the model has. For a function it is empty.
    root: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The dry run that all calls are made in.
    run: DryRun

    @property
    def signature(self) -> Signature:
        """The model's parameters, with the keywords of this call among them."""
        forward = self.model.forward if isinstance(self.model, nn.Module) else self.model
        return Signature(forward, self.kwargs)

    def call_eagerly(self) -> Any:
        """Call the model without compiling anything, even the parts that the user has compiled."""
        with eager_compilers():
            return self.model(*self.args, **self.kwargs)


def root_of(model: Callable[..., Any]) -> nn.Module:
    """The module whose state the model has. For a function it is an empty one."""
    owner = getattr(model, "__self__", model)
    root = owner if isinstance(owner, nn.Module) else nn.Module()
    if isinstance(root, torch.jit.ScriptModule):
        raise FxkitError("Dynamo cannot see into TorchScript. Stitch the module that was scripted.")
    if any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
        raise FxkitError("The model has lazy parameters. Call it once before stitching it.")
    return root
