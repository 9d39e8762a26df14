"""Ordinary Python is traced rightly or refused, by the judge that compares all that eager does."""

import copy
import pickle

import cases
import pytest
import spellings
import torch
from common import skip_on_old_torch
from judge import judge

import fxkit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = cases.CASES | spellings.CASES
GUARDED = (
    "shape_branch range_over_dim varargs_forward isinstance_tensor optional_none value_branch "
    "value_loop branch_in_no_grad mask_then_none"
)
VERDICTS = dict.fromkeys(cases.CASES, "ok") | dict.fromkeys(GUARDED.split(), "guarded")
VERDICTS |= spellings.VERDICTS
#: Neither a proxy nor a guard that is traced again can answer `a is b`.
WITHOUT_IDENTITY = [
    name for name in CASES if name not in ("branch_on_identity", "identity_of_a_result")
]


def trace(case, root=None, **options):
    root = case.model if root is None else root
    return fxkit.trace(
        root, *vars(case.first).values(), wrap=case.wrap, leaves=case.leaves, **options
    )


def check(name, capture, expected):
    verdict = judge(CASES[name], capture)
    assert verdict.kind == expected, verdict.detail
    error = {"ok": "", "guarded": "GuardError", "refused": "TraceError"}[expected]
    assert verdict.detail.startswith(error)


@pytest.mark.parametrize("name", CASES)
def test_one_example(name):
    check(name, trace, VERDICTS[name])


@pytest.mark.parametrize("name", CASES)
def test_both_examples(name):
    def capture(case):
        return trace(case, more_examples=[(case.second.args, case.second.kwargs)])

    check(name, capture, VERDICTS[name].replace("guarded", "ok"))


@pytest.mark.parametrize("name", WITHOUT_IDENTITY)
def test_a_copy_of_the_result_traced_again(name):
    check(name, lambda case: trace(case, copy.deepcopy(trace(case))), VERDICTS[name])


@pytest.mark.parametrize("name", sorted(cases.CASES.keys() - {"tensor_grad_hook"}))
def test_pickled(name):
    check(name, lambda case: pickle.loads(pickle.dumps(trace(case))), VERDICTS[name])


@pytest.mark.parametrize("name", WITHOUT_IDENTITY)
def test_symbolic_tracing_is_never_wrong(name):
    verdict = judge(
        CASES[name], lambda case: fxkit.trace(case.model, wrap=case.wrap, leaves=case.leaves)
    )
    assert verdict.kind != "wrong", verdict.detail


LOST_BY_STOCK_FX = (
    "shape_assert training_flag no_grad_block autocast_block autograd_function root_hook setitem "
    "checkpoint_reentrant checkpoint_nonreentrant tensor_grad_hook augmented_assign_alias "
    "scratch_tensor_reused buffer_counter fresh_noise print_between_layers size_updated_in_place "
    "buffer_sliced_by_size buffer_rebound"
)


@pytest.mark.parametrize("name", LOST_BY_STOCK_FX.split())
def test_symbolic_tracing_keeps_what_stock_fx_loses(name):
    check(name, lambda case: fxkit.trace(case.model), "ok")


@pytest.mark.parametrize("name", GUARDED.split())
def test_guards_and_paths_compile_as_one_graph(name):
    def capture(case):
        traced = trace(case, more_examples=[(case.second.args, case.second.kwargs)])
        return torch.compile(traced, backend="aot_eager", fullgraph=True)

    if name == "shape_branch":
        skip_on_old_torch("cannot compile a path that slices by a size")
    check(name, capture, "ok")


@pytest.mark.parametrize("expected", [True, False])
def test_a_guard_on_a_static_size_compiles(expected):
    x = torch.ones(3 if expected else 1)
    traced = fxkit.trace(lambda x: x.sin() if len(x) > 2 else x.cos(), (x,))
    assert torch.equal(torch.compile(traced, backend="eager", fullgraph=True)(x), traced(x))
