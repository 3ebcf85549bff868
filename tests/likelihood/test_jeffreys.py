"""The Jeffreys prior against its closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.model import build_log_density

COUNTS = jb.Model({"rate": dist.Gamma(20, 1)}, {"x": lambda rate: dist.Poisson(rate)})
NORMAL = jb.Model(
    {"s": dist.HalfNormal(1), "m": dist.Normal(0, 1)},
    {"y": lambda m, s, g, n: dist.Normal(m[g], s).expand(n)},
    dims={"m": "g"},
    groups="g",
)
GROUPED = {"g": list("aab"), "y": [1.0, 2.0, 4.0], "n": 3}


def log_prior(model, data, at):
    target = build_log_density(model, data)
    return jax.jit(lambda at, data: target.program.trace_constrained(at, data).compute_log_prior())(
        at, target.arguments
    )


def test_closed_forms():
    at = {"m": np.array([0.5, 1.0]), "s": 2.0}
    information = [2 / 4, 1 / 4, 2 * 3 / 4]
    assert_allclose(log_prior(jb.jeffreys(NORMAL), GROUPED, at), np.log(information).sum() / 2)
    expected = np.log(information[2]) / 2 + stats.norm.logpdf(at["m"]).sum()
    assert_allclose(log_prior(jb.jeffreys(NORMAL, "s"), GROUPED, at), expected)


def test_simplex_gets_dirichlet_of_halves():
    model = jb.Model({"p": dist.Flat(supports.simplex, 3)}, {"x": lambda p: dist.Categorical(p)})
    mode = jb.posterior_mode(jb.jeffreys(model), {"x": [0, 1, 1, 2, 2, 2]})
    assert_allclose(mode.estimate["p"], np.array([0.5, 1.5, 2.5]) / 4.5)


def test_jeffreys_prior_can_be_sampled_but_has_no_evidence():
    model, data = jb.jeffreys(COUNTS), {"x": [2, 0, 1]}
    rate = jb.sample(model, data, seed=0)["rate"]
    assert stats.kstest(rate[:, ::10].ravel(), stats.gamma(3.5, scale=1 / 3).cdf).pvalue > 0.001
    with pytest.raises(jb.Error, match="improper"):
        _ = jb.laplace(model, data).log_evidence


def test_mode_of_separated_data_is_firth_estimate():
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b: dist.Bernoulli(logits=b)})
    assert_allclose(jb.posterior_mode(jb.jeffreys(model), {"y": [1] * 4}).estimate["b"], np.log(9))


def test_hyperparameters_and_unknown_names_raise_error():
    with pytest.raises(jb.InputError, match="depends on s"):
        jb.jeffreys(NORMAL.replace(prior={"m": lambda s: dist.Normal(0, s)}))
    with pytest.raises(jb.InputError, match="Did you mean 'rate'"):
        jb.jeffreys(COUNTS, "rat")
