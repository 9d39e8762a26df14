"""A stitch for inputs of other sizes than its example's."""

import math
import pickle
import warnings

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from breaks import Model, eagerly, noisy, reverse
from common import gradient
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit

ROWS = 1, 2, 3, 6, 9
#: Each function of a ``Model`` and an input, with those of ``ROWS`` that its stitch must take.
#: The example has 6 rows, and for the others the stitch may raise instead.
CASES = {}


def takes(*rows):
    return lambda function: CASES.setdefault(function.__name__, (function, rows or ROWS))[0]


@takes()
def layers(m, x):
    return noisy(m.other, noisy(m.linear, x) + x)


@takes()
def prints_sizes(m, x):
    y = m.linear(x)
    print(y.shape, len(y), f"{y.size(0):3d} rows, {y.numel()} in all")
    return y.relu()


@takes()
def size_crosses_a_break(m, x):
    rows, columns = x.shape
    y = noisy(m.linear, x).flatten()
    return y.view(rows, columns) / rows**0.5 + torch.ones(rows, 4)


@takes()
def shape_crosses_a_break(m, x):
    shape = x.shape
    y = noisy(m.linear, x).flatten()
    return y.view(shape) + x.new_ones(shape), shape


@takes()
def sizes_in_eager_code(m, x):
    def work(y):
        rows = y.shape[0]
        return y.view(rows * 2, -1).sum(0) / y.numel() + torch.ones(rows, 2).sum(0), rows + 1

    y, more = eagerly(work)(m.linear(x))
    return y * more


@takes()
def attention(m, x):
    heads = m.linear(x).view(x.shape[0], 2, 2).transpose(0, 1)
    print("between")
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return m.other(mixed.transpose(0, 1).reshape(x.shape[0], -1))


@takes()
def convolution(m, x):
    images = F.conv2d(x.view(-1, 1, 2, 2), m.linear.weight.view(4, 1, 2, 2), padding=1)
    print("between")
    return F.max_pool2d(images.relu(), 2).flatten(1).softmax(1)


@takes()
def value_and_size(m, x):
    y = m.linear(x)
    return y * y.max().item() / len(y)


@takes()
def masked_then_counted(m, x):
    kept = eagerly(lambda y: y[y > -9])(m.linear(x))
    return kept.sum() / len(kept)


@takes()
def recurrent_layer(m, x):
    return m.other(m.lstm(m.linear(x))[0])


@takes()
def function_and_checkpoint(m, x):
    y = reverse(m.linear(x), True)
    return checkpoint(noisy, m.other, y, use_reentrant=False) / y.shape[0]


@takes(6, 9)
def branch_on_a_size(m, x):
    y = noisy(m.linear, x)
    return y.sin() if y.shape[0] > 4 else y.cos()


@takes(6, 9)
def branch_in_a_frame_without_a_graph(m, x):
    return eagerly(torch.sin if x.shape[0] > 4 else torch.cos)(x)


@takes(6, 9)
def branch_on_a_size_from_an_earlier_frame(m, x):
    rows = x.shape[0]
    y = noisy(m.linear, x[:1])
    return y.sin() if rows > 4 else y.cos()


@takes(2, 6)
def branch_in_eager_code(m, x):
    return eagerly(lambda y: y.sin() if y.size(0) % 2 == 0 else y.cos())(m.linear(x))


@takes(2, 3, 6, 9)
def branch_on_one(m, x):
    y = m.linear(x) + x
    return y.sin() if y.shape[0] == 1 else y.cos()


@takes(2, 3, 6, 9)
def branch_on_a_whole_shape(m, x):
    y = m.linear(x) + x
    return y.sin() if y.shape == (1, 4) or y.size(0) in (0, 1) else y.cos()


@takes(2, 3, 6, 9)
def squeezes(m, x):
    y = m.linear(x).squeeze()
    return y * y.dim()


@takes(2, 3, 6, 9)
def squeezes_in_eager_code(m, x):
    return eagerly(lambda y: y * y.squeeze().dim())(m.linear(x))


@takes(2, 3, 6, 9)
def operator_that_squeezes_by_itself(m, x):
    spread = torch.cov(m.linear(x))
    return spread.sum() * (1 + spread.dim())


@takes()
def strided_convolution(m, x):
    signal = F.conv1d(x.T[None], m.linear.weight[..., None], stride=3).relu()
    return signal.sum() / signal.size(2)


@takes(3, 6, 9)
def slice_that_may_be_cut_short(m, x):
    head = x[:2]
    return head.sum() / head.shape[0]


@takes(6, 9)
def branch_on_a_share(m, x):
    return x[: int(len(x) * 0.75)] if max(math.ceil(len(x) / 4), 1) > 1 else x


@takes(6)
def branch_on_what_no_node_computes(m, x):
    return x.sin() if math.log2(len(x)) > 2 else x.cos()


@takes(6)
def loop_over_rows(m, x):
    return sum(m.linear(x[row]) for row in range(x.shape[0]))


@takes(6)
def len_in_eager_code(m, x):
    return eagerly(lambda y: y / len(y))(m.linear(x))


@pytest.mark.parametrize("name", CASES)
def test_each_size_is_right_or_guarded(name, capsys):
    function, rows = CASES[name]
    model = Model(function)
    # Boxing a recurrent layer turns this on for good, and Dynamo then unrolls the sequence.
    with torch._dynamo.config.patch(allow_rnn=False):
        module = fxkit.stitch(model, (torch.randn(6, 4),), dynamic=True).module
    for x in (torch.randn(count, 4) for count in ROWS):
        capsys.readouterr()
        expected, printed = model(x), capsys.readouterr().out
        try:
            actual = module(x)
        except fxkit.GuardError:
            assert len(x) not in rows
            continue
        assert_close(actual, expected)
        assert capsys.readouterr().out == printed
        if isinstance(expected, torch.Tensor):
            assert_close(gradient(module, x), gradient(model, x))


def test_a_convolution_takes_sizes_that_need_another_kernel():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU())
    module = fxkit.stitch(model, (torch.randn(2, 2, 8),), dynamic=True).module
    for x in torch.randn(1, 2, 20000), torch.randn(40, 2, 5):
        assert_close(module(x), model(x))


def test_sizes_that_are_equal_in_the_example_may_differ():
    def model(a, b):
        return noisy(torch.sin, a).sum() / len(a) + b / len(b)

    module = fxkit.stitch(model, (torch.randn(3), torch.randn(3)), dynamic=True).module
    a, b = torch.randn(2), torch.randn(5)
    assert_close(pickle.loads(pickle.dumps(module))(a, b), model(a, b))


def test_an_argument_that_is_handed_back_for_some_sizes_only():
    def model(a, b):
        return eagerly(lambda: torch.broadcast_tensors(a, b)[0].sum() + a)()

    module = fxkit.stitch(model, (torch.randn(3), torch.randn(3)), dynamic=True).module
    a, b = torch.randn(1), torch.randn(5)
    assert_close(module(a, b), model(a, b))


def test_a_guard_says_what_to_do():
    module = fxkit.stitch(lambda x: x / len(x), (torch.ones(1),), dynamic=True).module
    assert_close(module(torch.ones(2)), torch.full((2,), 0.5))
    with pytest.raises(fxkit.GuardError, match="dynamic=True"):
        fxkit.stitch(lambda x: x / len(x), (torch.ones(3),)).module(torch.ones(2))
    module = fxkit.stitch(Model(branch_on_a_size), (torch.ones(6, 4),), dynamic=True).module
    with pytest.raises(fxkit.GuardError, match=r"y\.shape\[0\] > 4"):
        module(torch.ones(2, 4))


def test_the_shape_of_an_attribute_that_follows_the_input_is_read_again():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.ones(3))

        def forward(self, x):
            result, self.last = x / len(self.last), x.clone()
            return result

    module = fxkit.stitch(Remembers(), (torch.ones(3),), dynamic=True).module
    assert_close(module(torch.ones(5)), torch.ones(5) / 3)
    assert_close(module(torch.ones(5)), torch.ones(5) / 5)


def run_files(paths, **values):
    values = {name: value.numpy() for name, value in values.items()}
    for path in paths:
        session = onnxruntime.InferenceSession(path)
        results = session.run(None, {slot.name: values[slot.name] for slot in session.get_inputs()})
        values |= zip((slot.name for slot in session.get_outputs()), results, strict=True)
    return torch.from_numpy(values["output_0"])


@pytest.mark.parametrize("function", [size_crosses_a_break, sizes_in_eager_code])
def test_the_onnx_files_take_other_sizes(function, tmp_path):
    model = Model(function).eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paths = fxkit.stitch(model, (torch.randn(6, 4),), dynamic=True).to_onnx(tmp_path)
    assert not [str(warning.message) for warning in caught if "a guard" in str(warning.message)]
    for x in torch.randn(1, 4), torch.randn(9, 4):
        assert_close(run_files(paths, x=x), model(x).detach())


def test_the_onnx_files_keep_a_fixed_size_and_check_a_branch(tmp_path):
    def model(x):
        total = sum(x[:, column] for column in range(x.shape[1]))
        return total if x.shape[0] > 4 else -total

    paths = fxkit.stitch(model, (torch.randn(6, 3),), dynamic=True).to_onnx(tmp_path)
    assert_close(run_files(paths, x=(x := torch.randn(9, 3))), model(x))
    for shape in (9, 4), (3, 3):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run_files(paths, x=torch.randn(shape))


def test_a_language_model_takes_other_batches_and_lengths():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    llama = transformers.LlamaForCausalLM(config).eval()

    def model(tokens):
        return noisy(lambda ids: llama(ids).logits, tokens)

    module = fxkit.stitch(model, (torch.randint(50, (2, 5)),), dynamic=True).module
    for shape in (3, 7), (4, 3):
        tokens = torch.randint(50, shape)
        assert_close(module(tokens), model(tokens))
