"""Save and restore the global random generators, and collect what one thread prints."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

import torch

from fxkit._compat.dispatch import without_modes
from fxkit._compat.patching import SharedPatches
from fxkit._objects.thread import this_thread, thread_state


class TorchGenerators:
    """PyTorch's global generators at one moment: the CPU's, and those of some accelerators."""

    def __init__(self, devices: Iterable[torch.device] | None = None) -> None:
        """With ``devices=None``, those of all devices that the process has begun to use."""
        chosen = _devices_in_use() if devices is None else devices
        self._devices = list({device for device in chosen if device.type not in ("cpu", "meta")})
        with without_modes():
            self.states = [torch.get_rng_state()] + [
                torch.get_device_module(device).get_rng_state(device) for device in self._devices
            ]

    def restore(self) -> None:
        with without_modes():
            torch.set_rng_state(self.states[0])
            for device, state in zip(self._devices, self.states[1:], strict=True):
                torch.get_device_module(device).set_rng_state(state, device)

    def moved(self) -> bool:
        now = TorchGenerators(self._devices)
        with without_modes():
            return not all(map(torch.equal, self.states, now.states))


class RandomState:
    """The global generators of PyTorch, Python and NumPy at one moment."""

    def __init__(self, devices: Iterable[torch.device] | None = None) -> None:
        """``devices`` are as for ``TorchGenerators``. A rerun passes those of its operands."""
        self.devices = None if devices is None else list(devices)
        self._torch, self._python = TorchGenerators(self.devices), random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and numpy.get_state(legacy=False)

    def restore(self) -> None:
        self._torch.restore()
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)

    def torch_moved(self) -> bool:
        """Whether PyTorch has drawn a number since."""
        return self._torch.moved()

    def python_moved(self) -> bool:
        """Whether Python or NumPy has drawn a number since."""
        now = RandomState(())
        numpy_moved = bool(self._numpy) and pickle.dumps(self._numpy) != pickle.dumps(now._numpy)
        return numpy_moved or self._python != now._python


def _devices_in_use() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator()
    module: Any = accelerator and torch.get_device_module(accelerator)
    if not accelerator or not getattr(module, "is_initialized", module.is_available)():
        return []
    return [torch.device(accelerator.type, index) for index in range(module.device_count())]


class DivertedStream:
    """Stands in for ``sys.stdout`` or ``sys.stderr``, and asks where each write is to go."""

    def __init__(self, stream: TextIO, destination: Callable[[], Any]) -> None:
        """``destination()`` gives another stream, or ``None`` for the usual one."""
        self._stream, self._destination = stream, destination

    def write(self, text: str) -> int:
        return (self._destination() or self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_thread_stream = SharedPatches(
    lambda patches: patches.set(
        sys, "stdout", DivertedStream(sys.stdout, lambda: this_thread.printed)
    )
)


@contextlib.contextmanager
def muted() -> Iterator[io.StringIO]:
    """Collect what this thread prints instead of showing it."""
    printed = io.StringIO()
    with _thread_stream.held(), thread_state(printed=printed):
        yield printed


@contextlib.contextmanager
def drawing_again(generators: RandomState | None = None) -> Iterator[None]:
    """Run a body a second time: silently, with the random numbers that it drew the first time."""
    current = RandomState(generators.devices if generators else None)
    try:
        if generators:
            generators.restore()
        with muted():
            yield
    finally:
        current.restore()
