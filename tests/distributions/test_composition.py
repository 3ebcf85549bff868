import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxbayes import distributions as dist
from jaxbayes import supports

KEY = jax.random.key(0)
MATRIX = np.array([[2.0, 0.5, -0.3], [0.5, 1.5, 0.4], [-0.3, 0.4, 1.0]])
LOC, POINT = np.array([1.0, -1.0, 0.5]), np.array([0.3, 0.9, -2.0])


@pytest.mark.parametrize(
    "law",
    [
        dist.MultivariateNormal(LOC, MATRIX),
        dist.MultivariateNormal(LOC, precision=MATRIX),
        dist.MultivariateStudentT(4, LOC, np.stack([MATRIX, 2 * MATRIX])),
    ],
    ids=["covariance", "precision", "batch of t"],
)
@pytest.mark.parametrize(("given", "rest"), [([2, 0], [1]), (-2, [0, 2])])
def test_joint_is_marginal_times_conditional(law, given, rest, run):
    def compute(x):
        parts = law.marginal(given).log_prob(x[..., given])
        return law.log_prob(x), parts + law.condition(given, x[..., given]).log_prob(x[..., rest])

    np.testing.assert_allclose(*run(compute, POINT), rtol=1e-12)


def test_marginals_are_the_textbook_families():
    normal = dist.MultivariateNormal(LOC, MATRIX)
    assert repr(normal.marginal(2)) == "Normal(loc=0.5, scale=1)"
    assert repr(normal.condition([2], [1.5]).marginal([0])) == (
        "MultivariateNormal(loc=[0.7], cov=[[1.91]])"
    )
    assert repr(dist.Dirichlet([1, 2, 3, 4]).marginal(1)) == "Beta(alpha=2, beta=8)"
    assert (
        repr(dist.Dirichlet([1, 2, 3, 4]).marginal([3, 0])) == "Dirichlet(concentration=[4, 1, 5])"
    )
    counts = dist.Multinomial(9, [0.2, 0.3, 0.5]).expand(4)
    assert repr(counts.marginal(1)) == "Binomial(trials=9, probs=0.3).expand((4,))"
    assert counts.marginal([2]).parameters["probs"].tolist() == [0.5, 0.5]


def test_censoring_truncation_masking_and_mixing_compose(run):
    x, right = np.array([1.0, 2.0, 0.8, np.nan]), np.array([False, True, False, True])
    left, seen = np.array([False, False, True, False]), ~np.isnan(x)

    def laws(scale):
        mixture = dist.Mixture([0.3, 0.7], dist.Weibull([1.5, 0.8], scale))
        bounded = dist.Truncated(mixture, 0.5, 4.0)
        yield dist.Masked(dist.Censored(bounded, right, left), seen)
        yield dist.Truncated(dist.Censored(dist.Masked(mixture, seen), right, left), 0.5, 4.0)

    def expected(scale):
        twin = stats.weibull_min(np.array([[1.5], [0.8]]), scale=scale)
        low, first, second, high = [0.3, 0.7] @ twin.cdf([0.5, 0.8, 2.0, 4.0])
        terms = np.array([([0.3, 0.7] @ twin.pdf(1.0))[0], high - second, first - low])
        return np.append(np.log(terms / (high - low)), 0.0)

    def compute(scale):
        values, pull_back = jax.vjp(
            lambda s: jnp.stack([law.log_prob(x) for law in laws(s)]), scale
        )
        return values, pull_back(np.ones((2, 4)))[0]

    values, slope = run(compute, 2.0)
    np.testing.assert_allclose(values, [expected(2.0)] * 2, rtol=1e-12)
    assert slope == pytest.approx((expected(2.00001) - expected(1.99999)).sum() / 1e-5)
    for law in laws(2.0):
        assert law.admits(x).all() and not law.admits(np.full(4, 5.0))[:3].any()


def test_a_mixture_of_vectors_and_one_of_many_values(run):
    vectors = dist.Mixture([0.3, 0.7], dist.MultivariateNormal([LOC, -LOC], MATRIX))
    many, x = dist.Mixture([0.3, 0.7], dist.Gamma([2, 5], [3.0])), np.linspace(0.1, 5, 2**14)
    found = run(
        lambda x: (
            vectors.log_prob(POINT),
            vectors.mean(),
            vectors.sample(KEY, 4),
            many.log_prob(x),
        ),
        x,
    )
    densities = [stats.multivariate_normal(loc, MATRIX).pdf(POINT) for loc in (LOC, -LOC)]
    assert found[0] == pytest.approx(np.log(np.dot([0.3, 0.7], densities)))
    np.testing.assert_allclose(found[1], -0.4 * LOC)
    assert found[2].shape == (4, 3)
    np.testing.assert_allclose(
        np.exp(found[3]), stats.gamma.pdf(x[:, None], [2, 5], 0, 1 / 3) @ [0.3, 0.7]
    )


def test_truncation_keeps_a_heavy_tail_heavy(run):
    def moments(high):
        law = dist.Truncated(dist.Cauchy(), 0, high)
        return law.mean(), law.variance()

    means, variances = run(moments, np.array([np.inf, 1e6]))
    assert means[0] == variances[0] == np.inf
    assert means[1] == pytest.approx(np.log1p(1e12) / 2 / np.arctan(1e6), rel=1e-8)


def test_ordered_unlike_elements_are_drawn_by_rejection_and_are_not_called_proper(run):
    law = dist.Ordered(dist.Normal([1.0, 0.0], 1))
    gaps = np.diff(run(lambda: law.sample(KEY, 5000)))[:, 0]
    assert stats.kstest(gaps, stats.truncnorm(0.5**0.5, np.inf, -1, 2**0.5).cdf).pvalue > 1e-4
    assert not law.is_proper and dist.Ordered(dist.Normal([0.0, 0.0], 1)).is_proper


def test_custom_maps_a_function_of_one_value_and_keeps_integers(run):
    table = jnp.log(np.array([0.2, 0.8]))

    def forward(path):
        return jax.lax.scan(lambda total, k: (total + table[k], None), 0.0, path)[0]

    law = dist.Custom(forward, support=supports.boolean, event_shape=3)
    found = run(law.log_prob, np.array([[0, 1, 1], [1, 1, 1], [0, 2, 1]]))
    np.testing.assert_allclose(np.exp(found), [0.128, 0.512, 0])


@pytest.mark.parametrize(
    "sample",
    [
        lambda key: LOC + jax.random.normal(key, (3,)),
        lambda key, shape: LOC + jax.random.normal(key, shape),
        dist.Normal(LOC, 1).sample,
    ],
    ids=["one draw", "whole shape", "leading shape"],
)
def test_custom_draws_are_independent_whatever_the_form_of_sample(sample, run):
    x = run(lambda: dist.Custom(jnp.negative, sample=sample).sample(KEY, 4000))
    np.testing.assert_allclose(x.mean(0), LOC, atol=0.07)
    np.testing.assert_allclose(np.cov(x.T), np.eye(3), atol=0.1)


def test_parameters_read_back_as_given_and_survive_jit_and_pickle():
    law = dist.NegativeBinomial(pd.Series([1, 2], index=[7, 3], dtype="Int64"), True).expand((3, 2))
    for copy in (law, jax.jit(lambda d: d)(law), pickle.loads(pickle.dumps(law))):
        assert {k: v.tolist() for k, v in copy.parameters.items()} == {
            "mean": [1, 2],
            "dispersion": 1,
        }
        assert list(copy.parameters) == ["mean", "dispersion"] and copy.batch_shape == (3, 2)
    assert list(dist.Binomial(3, logits=0.0).parameters) == ["trials", "logits"]
    for family in dist.LKJ, dist.LKJCholesky:
        assert family(**family(3, 2.0).parameters).parameters == {"dim": 3, "concentration": 2}


def test_unlike_custom_elements_are_not_taken_for_order_statistics():
    def normals(loc):
        return dist.Custom(
            lambda x: jax.scipy.stats.norm.logpdf(x, loc),
            sample=lambda key: loc + jax.random.normal(key, np.shape(loc)),
        )

    assert dist.Ordered(normals(0.0).expand(3)).is_proper
    assert not dist.Ordered(normals(LOC)).is_proper


def test_a_batch_of_distributions_can_be_mapped_over(run):
    law = dist.Truncated(dist.Normal(LOC, np.ones(3)), low=LOC)
    found = run(jax.vmap(lambda one: one.log_prob(2.0)), law)
    np.testing.assert_allclose(found, stats.halfnorm.logpdf(2, LOC))
