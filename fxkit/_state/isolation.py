"""Keep a dry run's random draws and prints apart from those of the rest of the program."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TextIO

import torch

from fxkit._compat.dispatch import without_modes
from fxkit._compat.patching import Patches, SharedPatches
from fxkit._compat.watching import without_torch_function
from fxkit._state.thread import this_thread, thread_state


class RandomState:
    """The global generators of PyTorch, Python and NumPy at one moment."""

    def __init__(self, devices: Iterable[torch.device] | None = None, python: bool = True) -> None:
        """Save those of the CPU and of ``devices``, or of all devices that the process uses."""
        chosen = _devices_in_use() if devices is None else devices
        self.devices = list({device for device in chosen if device.type not in ("cpu", "meta")})
        with without_modes():
            self.torch = [torch.get_rng_state()] + [
                torch.get_device_module(device).get_rng_state(device) for device in self.devices
            ]
        self.python = {name: _state_of(name) for name in _python_generators() if python}

    def restore(self) -> None:
        with without_modes():
            torch.default_generator.set_state(self.torch[0])
            for device, state in zip(self.devices, self.torch[1:], strict=True):
                torch.get_device_module(device).set_rng_state(state, device)
        for name, state in self.python.items():
            _set_state(name, state)

    def has_moved(self) -> bool:
        """Whether a number has been drawn since."""
        now = RandomState(self.devices)
        is_python_same = self.python.items() <= now.python.items()
        with without_modes():
            return not is_python_same or not all(map(torch.equal, self.torch, now.torch))


def _python_generators() -> list[str]:
    """The modules that have a global generator, as far as they are imported."""
    return [name for name in ("random", "numpy.random") if name in sys.modules]


def _state_of(name: str) -> Any:
    """The state of such a module's generator, in a form that ``==`` compares."""
    module = sys.modules[name]
    return random.getstate() if module is random else pickle.dumps(module.get_state(legacy=False))


def _set_state(name: str, state: Any) -> None:
    module = sys.modules[name]
    random.setstate(state) if module is random else module.set_state(pickle.loads(state))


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


# Tell a dry run's random draws from those of other threads, which share its generators.
#
# Rewinding a generator after another thread has drawn from it would give that thread the same
# numbers again, and its draws are not the model's fault. So each move of a generator is put down to
# one side, and a generator that another thread has moved is left where it is.
#
# For PyTorch, the dry run sees its own operators, and any other move is foreign. Python and NumPy
# have no such hook. There the module `random` gets a subclass whose attributes, for other threads
# only, report their calls, and any other move is the model's. That errs on the side of a refusal,
# and can go once those generators can be set for one thread. In a process with one thread, none of
# this is needed.


class _Generator:
    """One global generator, and who has moved it."""

    def __init__(self, read: Callable[[], Any], rewind: Callable[[], None]) -> None:
        self._read, self._rewind = read, rewind
        self._last = read()
        self.moved_by_us = self.moved_by_others = False

    def settle(self, *, ours: bool) -> None:
        """Put any move since the last call down to one side."""
        last, self._last = self._last, self._read()
        if self._last != last:
            self.moved_by_us |= ours
            self.moved_by_others |= not ours

    def rewind(self) -> None:
        if self.moved_by_us and not self.moved_by_others:
            self._rewind()
        self._last, self.moved_by_us = self._read(), False


class Draws:
    """The global generators of PyTorch, Python and NumPy during one dry run."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.has_company = threading.active_count() > 1
        with without_torch_function():
            self._torch = _Generator(_torch_state, RandomState(python=False).restore)
        #: The states that this run has had. Forking a generator comes back to one of them.
        self._our_states = {_torch_state()} if self.has_company else set()
        self.by_module = {
            name: _Generator(partial(_state_of, name), partial(_set_state, name, _state_of(name)))
            for name in _python_generators()
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Hear of other threads' calls of ``random`` and ``numpy.random`` during a block."""
        with contextlib.ExitStack() as stack:
            if self.has_company:
                stack.callback(_running.discard, self)
                _running.add(self)
                stack.enter_context(_reporting_modules.held())
            yield

    def run_operator(self, call: Callable[[], Any]) -> Any:
        """Run an operator of this thread's that may draw."""
        self._settle_torch()
        try:
            return call()
        finally:
            self._torch.settle(ours=True)
            self._our_states.add(_torch_state())

    def _settle_torch(self) -> None:
        is_ours = not self.has_company or _torch_state() in self._our_states or _is_just_seeded()
        self._torch.settle(ours=is_ours)

    @property
    def from_torch(self) -> bool:
        """Whether this thread has moved one of PyTorch's generators."""
        self._settle_torch()
        return self._torch.moved_by_us

    @property
    def from_python(self) -> bool:
        """Whether this thread has moved Python's or NumPy's generator."""
        with _lock:
            for generator in self.by_module.values():
                generator.settle(ours=True)
        return any(generator.moved_by_us for generator in self.by_module.values())

    def rewind(self) -> None:
        """Put back each generator that only this thread has moved."""
        if self.from_torch:
            with without_torch_function():
                self._torch.rewind()
        if self.from_python:
            for generator in self.by_module.values():
                generator.rewind()


def _torch_state() -> int:
    with without_torch_function(), without_modes():
        states = RandomState(python=False).torch
        return hash(tuple(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states))


def _is_just_seeded() -> bool:
    """``torch.manual_seed`` runs no operator. It is taken for the model's own."""
    with without_torch_function(), without_modes():
        fresh = torch.Generator().manual_seed(torch.initial_seed())
        return torch.equal(fresh.get_state(), torch.get_rng_state())


_running: set[Draws] = set()
_lock = threading.RLock()


class _ReportingModule(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        others = [draws for draws in list(_running) if draws.thread != threading.get_ident()]
        if not others or name.startswith("_") or not callable(value) or isinstance(value, type):
            return value
        if name in ("getstate", "get_state"):  # Reports call these, and would call one another.
            return value
        module = super().__getattribute__("__name__")
        generators = [draws.by_module[module] for draws in others if module in draws.by_module]

        @functools.wraps(value)
        def call_and_report(*args: Any, **kwargs: Any) -> Any:
            with _lock:
                for generator in generators:
                    generator.settle(ours=True)
                try:
                    return value(*args, **kwargs)
                finally:
                    for generator in generators:
                        generator.settle(ours=False)

        return call_and_report


def _make_modules_report(patches: Patches) -> None:
    for name in _python_generators():
        patches.set(sys.modules[name], "__class__", _ReportingModule)


_reporting_modules = SharedPatches(_make_modules_report)
