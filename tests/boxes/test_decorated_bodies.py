"""Bodies behind a decorator that declares a signature."""

import functools
import inspect

import pytest
import torch
from common import skip_on_old_torch
from stages import compiled
from torch import nn
from torch.testing import assert_close

import fxkit


def with_old_name(function):
    """Takes ``factor`` for ``scale``, and says so in its signature."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if "factor" in kwargs:
            kwargs["scale"] = kwargs.pop("factor")
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    old = inspect.Parameter("factor", inspect.Parameter.KEYWORD_ONLY, default=None)
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), old])
    return wrapper


@with_old_name
def scaled(x, scale=1.0):
    return x.sin() * scale


class Scaled(nn.Module):
    @with_old_name
    def forward(self, x, scale=1.0):
        return x.sin() * scale


class Model(nn.Module):
    def __init__(self, inner, options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return self.inner(x, **self.options)


SPELLINGS = [{}, {"scale": 2.0}, {"factor": 3.0}]


@pytest.mark.parametrize("options", SPELLINGS)
def test_a_box_is_called_as_the_user_spelled_it(options):
    skip_on_old_torch("takes a box in an instance attribute for a descriptor")
    x = torch.randn(3)
    assert_close(compiled(Model(fxkit.wrap(scaled), options))(x), scaled(x, **options))


@pytest.mark.parametrize("options", SPELLINGS)
def test_a_lowered_leaf_is_called_as_the_user_spelled_it(options):
    model, x = Model(Scaled(), options), torch.randn(3)
    lowered = fxkit.lower(fxkit.trace(model, (x,), leaves=[Scaled]), (x,))
    assert sum(fxkit.box_of(node) is not None for node in lowered.graph.nodes) == 1
    assert_close(lowered(x), model(x))


@pytest.mark.parametrize("options", SPELLINGS)
def test_a_root_is_called_as_the_user_spelled_it(options):
    x = torch.randn(3)
    assert_close(fxkit.trace(Scaled(), (x,), options)(x, **options), scaled(x, **options))
