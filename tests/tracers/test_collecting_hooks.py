"""Hooks that fill a container are traced through only if it belongs to the call."""

import contextvars
import pickle

import pytest
import torch
from torch import nn

import fxkit

COLLECTED = contextvars.ContextVar("collected", default=None)
KEPT = []


def collect(module, args, output):
    COLLECTED.get().append(output)


def begin(module, args):
    COLLECTED.set([])


def keep(module, args, output):
    KEPT.append(COLLECTED.get())


def hooked_block():
    block = nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.Sequential(nn.Tanh()))
    for layer in block:
        layer.register_forward_hook(collect)
    return block


class Collector(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = hooked_block()

    def forward(self, x):
        token = COLLECTED.set(outputs := [])
        self.block(x)
        COLLECTED.reset(token)
        return torch.stack(outputs)


def test_what_hooks_collect_for_the_call_is_traced():
    model, x = Collector(), torch.randn(5, 3)
    traced = fxkit.trace(model, (torch.randn(2, 3),))
    assert not traced.graph.find_nodes(op="get_attr")
    torch.testing.assert_close(traced(x), model(x))


def test_hidden_states_of_a_model_that_installs_its_hooks_on_the_first_call():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, options = transformers.BertModel(config).eval(), {"output_hidden_states": True}
    first, second = torch.randint(50, (2, 5)), torch.randint(50, (3, 7))
    traced = fxkit.trace(model, (first,), options, more_examples=[((second,), options)])
    loaded = pickle.loads(pickle.dumps(traced))
    for tokens in first, second:
        expected = model(tokens, **options).hidden_states
        torch.testing.assert_close(loaded(tokens, **options).hidden_states, expected)


def test_a_container_that_the_caller_set_is_filled_on_each_call():
    def run():
        block, x = hooked_block(), torch.randn(5, 3)
        COLLECTED.set(outputs := [])
        traced = fxkit.trace(block, (torch.randn(2, 3),))
        assert outputs == []
        traced(x)
        block(x)
        torch.testing.assert_close(outputs[:2], outputs[2:])

    contextvars.copy_context().run(run)


@pytest.mark.parametrize("is_read_by_a_hook", [False, True])
def test_a_container_that_another_hook_set_is_filled_on_each_call(is_read_by_a_hook):
    def run():
        block, x = hooked_block(), torch.randn(5, 3)
        block.register_forward_pre_hook(begin)
        if is_read_by_a_hook:
            block.register_forward_hook(keep)
        traced = fxkit.trace(nn.Sequential(block), (torch.randn(2, 3),))
        traced(x)
        actual = COLLECTED.get()
        block(x)
        assert len(actual) == 2
        torch.testing.assert_close(actual, COLLECTED.get())

    contextvars.copy_context().run(run)


@pytest.mark.parametrize("key", ["'all'", "id(module)"])
def test_a_package_that_logs_activations_goes_on_doing_so(key):
    source = f"def log(module, args, output): LOG.setdefault({key}, []).append(output)"
    package = {"LOG": {}}
    exec(compile(source, "site-packages/recorder.py", "exec"), package)
    block, x = nn.Sequential(nn.Sequential(nn.Tanh()), nn.Sequential(nn.ReLU())), torch.randn(3)
    for layer in block:
        layer.register_forward_hook(package["log"])
    traced = fxkit.trace(block, (torch.randn(2),))
    package["LOG"].clear()
    traced(x)
    logged = [output for outputs in package["LOG"].values() for output in outputs]
    torch.testing.assert_close(logged, [x.tanh(), x.tanh().relu()])


@pytest.mark.parametrize("changes", [False, True])
def test_a_hook_that_the_first_call_puts_on_a_leaf_may_only_listen(changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model, tokens = transformers.LlamaModel(config).eval(), torch.ones(1, 3, dtype=torch.long)

    def step(tokens):
        if changes:
            model.layers[0].register_forward_hook(lambda module, args, result: result * 2)
        return model(tokens, use_cache=False, output_hidden_states=True).last_hidden_state

    if changes:
        with pytest.raises(fxkit.TraceError):
            fxkit.trace(step, (tokens,), leaves=type(model.layers[0]))
    else:
        traced = fxkit.trace(step, (tokens,), leaves=type(model.layers[0]))
        torch.testing.assert_close(traced(tokens), step(tokens))
