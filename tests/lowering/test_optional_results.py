"""Results that are ``None`` on some calls and a tensor on others."""

import pickle

import pytest
import torch
from stages import compiled
from torch.testing import assert_close

import fxkit

POSITIVE, MIXED = torch.ones(3), torch.tensor([1.0, -2.0, 3.0])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "body, count",
    [
        (lambda x: (x * 2, None if x.min() > 0 else x > 0), lambda result: result[1] is None),
        (lambda x: {"a": x * 2, "b": None if x.min() > 0 else x > 0}, lambda r: r["b"] is None),
        (lambda x: [x * 2] if x.min() > 0 else [x * 2, x * 3], len),
    ],
    ids=["tuple", "dict", "list"],
)
def test_a_call_is_kept_if_only_its_structure_is_used(body, count, backend):
    box = fxkit.wrap(body)
    function = torch.compile(lambda x: x + count(box(x)), backend=backend, fullgraph=True)
    assert_close(function(POSITIVE), POSITIVE + 1)
    with pytest.raises(fxkit.LoweringError, match="another structure"):
        function(MIXED)


@pytest.mark.parametrize("gives_example", [True, False])
def test_a_mask_that_is_skipped_on_real_values_is_followed_after_lowering(gives_example):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(20, (2, 5))
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    padded = example | {"attention_mask": torch.tensor([[1, 0, 0, 1, 1], [1] * 5])}
    traced = fxkit.trace(model, (), example, auto_leaves=True)
    with pytest.warns(UserWarning, match="another structure on fake tensors"):
        lowered = fxkit.lower(traced, (), example) if gives_example else fxkit.lower(traced)
    for module in lowered, pickle.loads(pickle.dumps(lowered)), compiled(lowered):
        for call in example, padded:
            assert_close(module(**call).logits, model(**call).logits)
