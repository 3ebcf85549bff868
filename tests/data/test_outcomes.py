"""An ordered outcome needs a declared order."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes import distributions as dist

LEVELS, CODES = ["low", "medium", "high"], [0, 2, 1, 2]
TEXT = [LEVELS[k] for k in CODES]
CUTPOINTS = {"c": dist.Ordered(dist.Normal(0, 1).expand(2))}


def build_model(likelihood=lambda c: dist.OrderedLogistic(0.0, c), prior=CUTPOINTS):
    return jb.Model(prior, {"y": likelihood}, groups="y")


@pytest.mark.parametrize(
    ("y", "coords"),
    [
        (TEXT, {"y": LEVELS}),
        ([1, 9, 5, 9], None),
        (pd.Categorical(TEXT, LEVELS, ordered=True), None),
        (pd.cut(CODES, 3), None),
        (pl.Series(TEXT, dtype=pl.Enum(LEVELS)), None),
        (pa.array(pd.Categorical(TEXT, LEVELS, ordered=True)), None),
    ],
)
def test_declared_order(y, coords):
    assert jb.build_log_density(build_model(), {"y": y}, coords).data["y"].tolist() == CODES


@pytest.mark.parametrize(
    "y",
    [
        TEXT,
        ["1", "10", "2"],
        pd.Series(TEXT, dtype="category"),
        pd.Categorical([1, 2, 3], [2, 1, 3]),
        pl.Series(TEXT, dtype=pl.Categorical),
        pa.array(TEXT).dictionary_encode(),
    ],
)
def test_undeclared_order_raises_input_error(y):
    with pytest.raises(jb.InputError, match=r"ordered outcome.*coords=.*ordered categorical"):
        jb.build_log_density(build_model(), {"y": y})


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda c: dist.Masked(dist.OrderedLogistic(c, np.array([0.0, 1])), True),
        lambda c: dist.Mixture([0.5, 0.5], dist.OrderedLogistic(c * jnp.arange(2), [0.0, 1])),
        lambda c: dist.Binomial(2, logits=c),
        lambda c: dist.Poisson(jnp.exp(c)),
    ],
)
def test_wrapped_and_numeric_families_need_an_order(likelihood):
    with pytest.raises(jb.InputError, match="ordered outcome"):
        jb.build_log_density(build_model(likelihood, {"c": dist.Normal(0, 1)}), {"y": TEXT})


def test_categorical_needs_an_order_only_with_ordered_cutpoints():
    def build_probit(c):
        return dist.Categorical(jnp.diff(norm.cdf(c), prepend=0, append=1))

    with pytest.raises(jb.InputError, match="ordered outcome"):
        jb.build_log_density(build_model(build_probit), {"y": TEXT})
    nominal = build_model(lambda p: dist.Categorical(p), {"p": dist.Dirichlet(np.ones(3))})
    assert jb.build_log_density(nominal, {"y": TEXT}).coords["y"].tolist() == sorted(LEVELS)


def test_unobserved_category_keeps_its_code():
    y = pd.Categorical(["high", "low"], LEVELS, ordered=True)
    assert jb.build_log_density(build_model(), {"y": y}).data["y"].tolist() == [2, 0]
