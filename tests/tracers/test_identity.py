"""Each ``is`` in traced code is seen, and the code that is rewritten for that works as before."""

import argparse
import contextlib
import enum
import inspect
import traceback
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit
from fxkit._compat import bytecode, rewriting

X = torch.ones(2, 4)


def rewritten(function, seen):
    test = bytecode.IdentityTest(lambda left, right: seen.append((left, right)) or left is right)
    return types.FunctionType(rewriting.rewritten(function.__code__, {}, {}, test), globals())


def test_loops_handlers_and_lines_survive_the_rewriting():
    def function(values):
        found = []
        for value in values:
            with contextlib.suppress(KeyError):
                try:
                    found.append(1 / value if value is not None else {}[value])
                except ZeroDivisionError as error:
                    found.append(traceback.extract_tb(error.__traceback__)[0].lineno)
        return found, list(value is True for value in values)  # noqa: C400

    seen = []
    assert rewritten(function, seen)([2, None, 0]) == function([2, None, 0])
    assert seen == [(2, None), (None, None), (0, None), (2, True), (None, True), (0, True)]


def test_a_large_module_has_the_same_steps_and_jumps_afterwards():
    def outline(code):
        listing = bytecode.steps(code)
        jumps = [bytecode.index_at(code, step.value) for step in listing if step.is_jump]
        inner = [outline(item) for item in code.co_consts if isinstance(item, types.CodeType)]
        return len(listing), jumps, inner

    code = compile(inspect.getsource(argparse), "argparse", "exec")
    new = rewriting.rewritten(
        code, {}, {}, bytecode.IdentityTest(lambda left, right: left is right)
    )
    assert outline(new) == outline(code) and not rewriting.has_unreported_tests(new)


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@pytest.mark.parametrize(
    ("model", "usual", "other"),
    [
        (lambda x, batch: x if batch.get("mask") is None else -x, {"mask": X}, {}),
        (lambda x, pair: x if pair[1] is None else -x, (X, X), (X, None)),
        (lambda x, flag: x if flag is True else -x, False, True),
        (lambda x, mode: x if mode is Mode.FAST else -x, Mode.SLOW, Mode.FAST),
        (lambda x, y: x if x is y else -x, X + 1, X),
    ],
)
def test_a_symbolic_trace_guards_it(model, usual, other):
    traced = fxkit.trace(model)
    assert_close(traced(X, usual), model(X, usual))
    with pytest.raises(fxkit.GuardError):
        traced(X, other)


@pytest.mark.parametrize("args", [None, (X,)], ids=["symbolic", "example"])
@pytest.mark.parametrize(
    "is_missing", [lambda out: [out][0] is None, lambda out: not isinstance(out, torch.Tensor)]
)
def test_a_leaf_that_returned_a_tensor_is_not_trusted_to_go_on(args, is_missing):
    def positive(x):
        return x if x.sum() > 0 else None

    traced = fxkit.trace(lambda x: x * is_missing(positive(x)), args, wrap=positive)
    assert_close(traced(X), X * 0)
    with pytest.raises(fxkit.GuardError):
        traced(-X)


def test_a_result_that_is_its_argument_is_so_wherever_the_model_asks():
    dropout = nn.Dropout().eval()

    def model(x):
        results = [dropout(x)]
        return x * 2 if results[0] is x else x

    traced = fxkit.trace(model, (X,))
    assert_close(traced(-X), model(-X))
    with pytest.raises(fxkit.GuardError):
        traced.train()(X)
