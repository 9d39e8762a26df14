"""Run code without leaving a mark on the random generators or on the terminal."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import torch

from fxkit._compat.dispatch import without_modes
from fxkit._compat.patching import SharedPatches
from fxkit._objects.thread import this_thread, thread_state


class TorchGenerators:
    """PyTorch's global generators at one moment."""

    def __init__(self) -> None:
        with without_modes():
            self._cpu = torch.get_rng_state()
            self._devices = [module.get_rng_state(index) for module, index in _devices_in_use()]

    def restore(self) -> None:
        with without_modes():
            torch.set_rng_state(self._cpu)
            for (module, index), state in zip(_devices_in_use(), self._devices, strict=False):
                module.set_rng_state(state, index)

    def moved(self) -> bool:
        now = TorchGenerators()
        with without_modes():
            return not all(map(torch.equal, [self._cpu, *self._devices], [now._cpu, *now._devices]))


class RandomState:
    """The global generators of PyTorch, Python and NumPy at one moment."""

    def __init__(self) -> None:
        self._torch, self._python = TorchGenerators(), random.getstate()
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
        now = RandomState()
        numpy_moved = bool(self._numpy) and pickle.dumps(self._numpy) != pickle.dumps(now._numpy)
        return numpy_moved or self._python != now._python


def _devices_in_use() -> list[tuple[Any, int]]:
    accelerator = torch.accelerator.current_accelerator()
    module: Any = accelerator and torch.get_device_module(accelerator)
    if not module or not getattr(module, "is_initialized", module.is_available)():
        return []
    return [(module, index) for index in range(module.device_count())]


@contextlib.contextmanager
def forked_generators() -> Iterator[RandomState]:
    """Put every global generator back afterwards."""
    state = RandomState()
    try:
        yield state
    finally:
        state.restore()


class _ThreadStream:
    """Stands in for ``sys.stdout``, so that muting one thread leaves the others audible."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return (this_thread.printed or self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_thread_stream = SharedPatches(
    lambda patches: patches.set(sys, "stdout", _ThreadStream(sys.stdout))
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
    with muted(), forked_generators():
        if generators:
            generators.restore()
        yield
