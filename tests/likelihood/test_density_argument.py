"""Top-level calls take a prebuilt `LogDensity`, and the likelihood works under JAX transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from tests.results.models import COUNT_DATA, COUNTS

AT = {"rate": 3.0}
X = COUNT_DATA["x"]
CALLS = {
    "log_likelihood": lambda *inputs: jb.log_likelihood(*inputs, at=AT),
    "score": lambda *inputs: jb.score(*inputs, at=AT),
    "fisher_information": lambda *inputs: jb.fisher_information(*inputs, at=AT).matrix,
    "mle": lambda *inputs: jb.mle(*inputs).estimate,
    "posterior_mode": lambda *inputs: jb.posterior_mode(*inputs).estimate,
    "laplace": lambda *inputs: jb.laplace(*inputs).log_evidence,
    "quadrature": lambda *inputs: jb.quadrature(*inputs).log_evidence,
    "conjugate": lambda *inputs: jb.conjugate(*inputs).log_evidence,
    "prior_predictive": lambda *inputs: jb.prior_predictive(*inputs, seed=0, draws=3).variables,
    "bootstrap": lambda *inputs: jb.bootstrap(*inputs, seed=0, replicates=9).estimate,
    "sampling_distribution": lambda *inputs: (
        jb.sampling_distribution(*inputs, at=AT, seed=0, replicates=9).estimate
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_density_replaces_model_and_data(name):
    density = build_log_density(COUNTS, COUNT_DATA)
    np.testing.assert_equal(CALLS[name](density), CALLS[name](COUNTS, COUNT_DATA))


def test_jeffreys_takes_density_and_prepares_its_data_once():
    model = COUNTS.replace(prepare=lambda data: {"x": data["x"] + 1})
    density = jb.jeffreys(build_log_density(model, COUNT_DATA))
    assert jb.posterior_mode(density).estimate["rate"] == pytest.approx((40 - 0.5) / 8)


def test_score_of_prebuilt_bare_density_is_nested():
    density = build_log_density(jb.Density(lambda p: -(p[0]["a"] ** 2), init=({"a": 0.0},)))
    assert jb.score(density, at=({"a": 2.0},)) == ({"a": -4},)


def test_log_likelihood_and_score_support_transforms():
    def compute_value(rate):
        return jb.log_likelihood(COUNTS, COUNT_DATA, at={"rate": rate})

    def compute_score(rate, **options):
        return jb.score(COUNTS, COUNT_DATA, at={"rate": rate}, **options)["rate"]

    rates = np.array([2.0, 3.0])
    assert_allclose(jax.jit(compute_value)(3.0), stats.poisson.logpmf(X, 3).sum())
    assert_allclose(jax.jit(lambda: compute_value(3.0))(), stats.poisson.logpmf(X, 3).sum())
    assert_allclose(jax.vmap(jax.grad(compute_value))(rates), X.sum() / rates - 8)
    assert_allclose(jax.jit(jax.vmap(compute_score))(rates), X.sum() / rates - 8)
    for compute_curvature in (jax.grad(compute_score), jax.hessian(compute_value)):
        assert_allclose(compute_curvature(3.0), -X.sum() / 9)
    assert_allclose(jax.jit(lambda rate: compute_score(rate, pointwise=True))(2.0), X / 2 - 1)
    assert not np.isfinite(jax.jit(compute_value)(-1.0))
    with pytest.raises(jb.Error, match="cannot be called under"):
        jax.jit(lambda rate: jb.fisher_information(COUNTS, COUNT_DATA, at={"rate": rate}))(3.0)


def test_traced_score_of_simplex_varies_its_free_elements():
    model = jb.Model({"p": dist.Dirichlet(np.ones(3))}, {"k": lambda p: dist.Categorical(p)})
    actual = jax.jit(lambda p: jb.score(model, {"k": [0, 1, 1, 2]}, at={"p": p})["p"])
    assert_allclose(actual(jnp.array([0.2, 0.3, 0.5])), [1 / 0.2 - 2, 2 / 0.3 - 2, 0])


def test_log_likelihood_supports_traced_data():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(mu, 1)})
    density, y = build_log_density(model, {"y": np.zeros(2)}), np.array([[1.0, 2], [3, 5]])

    def compute_value(y):
        return jb.log_likelihood(density.replace_data({"y": y}), at={"mu": 1.0})

    assert_allclose(jax.jit(jax.vmap(compute_value))(y), stats.norm.logpdf(y, 1).sum(1))
    assert_allclose(jax.grad(compute_value)(y[1]), 1 - y[1])
    scores = jax.vmap(lambda y: jb.score(density.replace_data({"y": y}), at={"mu": 1.0})["mu"])
    assert_allclose(scores(y), [1, 6])


def test_traced_out_of_bounds_index_gives_nan():
    model = jb.Model({"a": dist.Flat(shape=2)}, {"y": lambda a, g: dist.Normal(a[g], 1)})
    density = jb.build_log_density(model, {"g": [0], "y": [0.0]})

    def evaluate(g):
        return jb.log_likelihood(density.replace_data({"g": g}), at={"a": [0.0, 1.0]})

    expected = np.array([0, -0.5, np.nan]) - np.log(2 * np.pi) / 2
    np.testing.assert_allclose(jax.vmap(evaluate)(np.arange(3)[:, None]), expected)
