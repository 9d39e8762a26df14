"""A dry run undoes all that its own thread did, and nothing else."""

import array
import contextlib
import contextvars
import dataclasses
import functools
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit
from fxkit._compat.patching import Patches, SharedPatches
from fxkit._state.dry_run import dry_run
from fxkit._state.walk import children, walk

STEP = 0
NOTES = {}


def count():
    global STEP
    STEP += 1


class Counter:
    calls = 0

    def bump(self):
        type(self).calls += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int = 0


def with_attribute():
    with_attribute.calls += 1


def with_default(seen=[]):  # noqa: B006
    seen.append(1)


with_attribute.calls = 0
TABLE, SLOTTED, COUNTER = {"a": [functools.partial(count)]}, Slotted(), Counter()
SETTINGS = types.ModuleType("settings")
SETTINGS.step, ARRAY, LARGE = 0, np.zeros(3), np.zeros(2**20)
PACKED, LOCAL, ROWS = array.array("i", [0]), threading.local(), iter([1, 2])
CURRENT, PARENT = contextvars.ContextVar("current", default=0), weakref.ref(COUNTER)
CHANGES = {
    "PACKED": lambda: PACKED.append(1),
    "LOCAL.calls": lambda: setattr(LOCAL, "calls", 1),
    "ROWS": lambda: next(ROWS),
    "current": lambda: CURRENT.set(1),
    "PARENT.calls": lambda: setattr(PARENT(), "calls", 1),
    "STEP": lambda: TABLE["a"][0](),
    "Counter.calls": lambda: getattr(COUNTER, "bu" + "mp")(),
    "SLOTTED.calls": lambda: setattr(SLOTTED, "calls", 1),
    "NOTES.key": lambda: NOTES.update(key=1),
    "with_attribute.calls": lambda: with_attribute(),
    "with_default": lambda: with_default(),
    "settings.step": lambda: setattr(SETTINGS, "st" + "ep", 1),
    "ARRAY": lambda: ARRAY.fill(1),
    "LARGE": lambda: LARGE.fill(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_undone_however_it_is_reached(name):
    with dry_run(CHANGES[name]) as run:
        CHANGES[name]()
        assert [change.name for change in run.changes()] == [name]
    assert not run.changes()


def test_a_generator_that_has_moved_on_is_reported():
    steps = (step for step in range(9))
    next(steps)
    with pytest.raises(fxkit.FxkitError, match="cannot put back"), dry_run(steps) as run:
        assert not run.changes()
        next(steps)
        assert len(run.changes()) == 1


def test_an_equal_or_a_derived_attribute_is_no_change():
    model = nn.utils.weight_norm(nn.Linear(2, 2))
    model.scale, model.calls = 0.5, 0
    with dry_run(model) as run:
        model.last, model.scale, model.calls = model(torch.ones(2)), float("0.5"), 1
        names = {change.name for change in run.changes()}
    assert names == {"Linear.last", "Linear.calls"}
    assert not hasattr(model, "last")


WRITES = {
    "in place": lambda m: m.running_mean.add_(1),
    "through a view": lambda m: m.weight.detach()[1:].zero_(),
    "twice": lambda m: (m.running_var[:1].add_(1), m.running_var.mul_(3)),
    "out": lambda m: torch.ones(2, out=m.running_mean),
    "statistics": lambda m: m(torch.randn(3, 2)),
    "in inference mode": lambda m: torch.inference_mode()(m)(torch.randn(3, 2)),
    "numpy": lambda m: m.weight.detach().numpy().fill(7),
    "data": lambda m: setattr(m.weight, "data", torch.zeros(5)),
    "resize": lambda m: m.running_mean.resize_(7),
    "history": lambda m: m.running_mean.add_(m.weight),
    "frozen": lambda m: m.requires_grad_(False),
    "backward": lambda m: (m.weight.sum() + m.bias.sum()).backward(),
    "optimizer": lambda m: torch.optim.SGD(m.parameters(), 1.0, foreach=True).step(),
    "zero_grad": lambda m: m.zero_grad(),
    "hook": lambda m: m.weight.register_hook(torch.neg),
    "compiled": lambda m: m.update(m.running_mean),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_tensor_is_undone(name):
    def state(model):
        tensors = model.state_dict(keep_vars=True).values()
        slope = torch.autograd.grad(model.weight.sum(), model.weight)
        return slope, [(t.clone(), t.requires_grad, t.grad is None or t.grad + 0) for t in tensors]

    model = nn.BatchNorm1d(2)
    model.weight.grad = torch.ones(2)
    model.update = torch.compile(lambda x: x.add_(1)) if name == "compiled" else None
    before = state(model)
    with dry_run(model):
        WRITES[name](model)
    assert_close(state(model), before)


def test_control_flow_operators_run():
    x = torch.ones(2)
    with dry_run(x):
        assert_close(torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)), x + 1)


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.fixture
def company():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield
    done.set()


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_own_draws_are_seen_and_rewound(name, company):
    with dry_run() as run:
        drawn = DRAWS[name]()
        assert (run.draws.from_torch, run.draws.from_python) == (name == "torch", name != "torch")
    assert DRAWS[name]() == drawn


@pytest.mark.parametrize("also_draws", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_another_threads_draws_are_neither_blamed_nor_repeated(name, also_draws, company):
    drawn = []
    with dry_run() as run:
        in_another_thread(lambda: drawn.append(DRAWS[name]()))
        if also_draws:
            DRAWS[name]()
        assert (run.draws.from_torch or run.draws.from_python) == also_draws
    assert DRAWS[name]() != drawn[0] and type(random) is types.ModuleType


def test_seeding_and_forking_are_undone(company):
    torch.rand(1)
    before = torch.get_rng_state()
    with dry_run():
        with torch.random.fork_rng():
            torch.rand(1)
        torch.manual_seed(0)
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), before)


def test_another_threads_training_and_printing_stay(capsys):
    model = nn.Linear(2, 2)
    expected = model.bias.detach() - 1

    def train():
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        print("theirs")

    with dry_run(model) as run:
        print("ours", model(torch.ones(2)).shape[0])
        in_another_thread(train)
    assert_close((model.bias.detach(), model.bias.grad), (expected, torch.ones(2)))
    assert (run.printed, capsys.readouterr().out) == ("ours 2\n", "theirs\n")


def test_patches_are_no_changes_whether_they_come_or_go():
    with Patches() as going, Patches() as coming:
        going.set(Counter, "extra", count)
        with dry_run(COUNTER, count) as run:
            going.close()
            coming.set_item(globals(), "STEP", -1)
            assert not run.changes()
        assert STEP == -1 and not hasattr(Counter, "extra")


def test_a_full_cache_gets_no_fake_entry():
    cached = functools.lru_cache(maxsize=1)(lambda n: [n])
    cached(1)
    with dry_run(cached, on_fakes=True):
        cached(2)
    assert cached.cache_info().currsize == 0


def test_a_walk_follows_data_and_on_request_code_and_opaque_objects():
    x = torch.ones(1)
    held = {"f": functools.partial(lambda: (x, TABLE)), "rest": iter([SLOTTED])}

    def reaches(value, **options):
        return any(found is value for found in walk(held, **options))

    assert [key for key, _ in children(held)] == ["f", "rest"]
    assert reaches(x) and not reaches(count) and not reaches(SLOTTED)
    assert reaches(count, code=True) and reaches(SLOTTED, opaque=True)
    assert not reaches(x, into=lambda value: not callable(value))


def test_an_interrupt_at_any_moment_leaves_no_patch(monkeypatch):
    # Each log that an earlier test has left to the garbage collector would add moments.
    monkeypatch.setattr("fxkit._compat.patching._logs", [])
    target = types.SimpleNamespace(first=1, second=2)

    def install(patches):
        patches.set(target, "first", None)
        patches.set_item(vars(target), "third", None)

    shared = SharedPatches(install)

    def use(moment):
        events = iter(range(moment))

        def interrupt(frame, event, argument):
            # On Python 3.10, an error from a tracer as a generator resumes skips its handlers.
            # No signal can do that.
            resumes = event == "call" and frame.f_lasti >= 0 and sys.version_info < (3, 11)
            if event in ("call", "line") and not resumes and next(events, None) is None:
                raise KeyboardInterrupt
            return interrupt

        before = sys.gettrace()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.settrace(interrupt)
                with shared.held():
                    pass
                return True
            finally:
                sys.settrace(before)

    for moment in range(1000):
        finished = use(moment)
        assert vars(target) == {"first": 1, "second": 2}, moment
        if finished:
            break
    assert finished


def test_patches_of_one_attribute_may_end_in_either_order():
    class Owner:
        value = "original"

    first, second = Patches(), Patches()
    first.set(Owner, "value", "first")
    second.set(Owner, "value", "second")
    first.close()
    assert Owner.value == "second"
    second.close()
    assert Owner.value == "original"
