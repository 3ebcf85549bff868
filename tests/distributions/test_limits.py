"""Edges of supports, limits of parameters, extreme draws, and input that must be refused."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import special, supports

KEY, DRAWS, INF = jax.random.key(0), 40_000, np.inf


def test_counts_have_the_right_distribution_at_any_mean(run):
    means = np.array([0.0, 0.02, 9.9, 49.9, 50.0, 1e8, 1e15])
    trials = np.array([0, 1, 99, 100, 1000, 1e12, 1e15, 7])
    probs = np.array([0.5, 0.3, 0.5, 0.5, 0.999, 1e-11, 0.3, 1.0])

    def draw(means, trials, probs):
        laws = dist.Poisson(means), dist.Binomial(trials, probs)
        # A single draw turns to rejection at a lower mean.
        alone = jax.vmap(dist.Poisson(10.0).sample)(jax.random.split(KEY, DRAWS))
        return [law.sample(KEY, DRAWS) for law in laws] + [alone[:, None]]

    twins = [*map(stats.poisson, means), *map(stats.binom, trials, probs), stats.poisson(10)]
    for x, twin in zip(np.hstack(run(draw, means, trials, probs)).T, twins, strict=True):
        mean, variance = twin.mean(), twin.var()
        squares = (x - mean) ** 2
        assert abs(squares.mean() - variance) <= 4.5 * squares.std() / np.sqrt(DRAWS)
        points = np.floor(mean + np.sqrt(variance) * np.linspace(-3, 3, 13))
        cdf = twin.cdf(points) if mean < 1e7 else stats.norm.cdf(points, mean, variance**0.5)
        assert abs((x[:, None] <= points).mean(0) - cdf).max() < 2 / np.sqrt(DRAWS)


def test_draws_from_a_far_tail(run):
    x = run(lambda low: dist.Truncated(dist.Normal(0, 1), low=low).sample(KEY, DRAWS), 40.0)
    assert x.min() >= 40 and x.mean() == pytest.approx(40.0249688, abs=4 * 0.025 / np.sqrt(DRAWS))
    assert run(lambda: dist.Truncated(dist.Normal(), low=40).mean()) == pytest.approx(40.0249688)


def test_draws_at_extreme_shapes_stay_inside_the_support(run):
    def draw(a):
        laws = dist.Gamma(a), dist.InverseGamma(a), dist.Beta(a, a), dist.Dirichlet(a * np.ones(3))
        draws = [law.sample(KEY, DRAWS) for law in laws]
        return draws, [law.log_prob(x) for law, x in zip(laws, draws, strict=True)]

    compiled = jax.jit(draw, compiler_options={"xla_backend_optimization_level": 0})
    (gamma, _, beta, dirichlet), log_probs = jax.device_get(compiled(0.001))
    assert np.isfinite(log_probs).all() and (gamma > 0).all()
    assert (gamma < 1e-100).mean() == pytest.approx(stats.gamma.cdf(1e-100, 0.001), abs=0.01)
    assert (beta > 0.5).mean() == pytest.approx(0.5, abs=0.01)
    assert supports.simplex.contains(dirichlet).all()
    np.testing.assert_allclose((dirichlet > 0.5).mean(0), 1 / 3, atol=0.01)
    (gamma, *_), _ = compiled(1e15)
    assert stats.kstest((gamma - 1e15) / 1e15**0.5, stats.norm.cdf).pvalue > 1e-4


def test_gamma_draws_are_differentiable_in_their_shape(run):
    slopes = run(
        jax.vmap(jax.grad(lambda a: dist.Gamma(a, 2).sample(KEY, 5000).mean())), np.array([0.5, 3])
    )
    np.testing.assert_allclose(slopes, 0.5, atol=0.03)


# The distribution at a parameter, that parameter, a value, and its log density.
LIMITS = [
    (lambda t: dist.Bernoulli(logits=t), INF, 1, 0.0),
    (lambda t: dist.Bernoulli(logits=t), -INF, 1, -INF),
    (dist.Bernoulli, 0.0, 0, 0.0),
    (dist.Bernoulli, 1.0, 0, -INF),
    (lambda t: dist.Binomial(5, logits=t), INF, 5, 0.0),
    (lambda t: dist.Binomial(5, logits=t), -INF, 0, 0.0),
    (lambda t: dist.Binomial(5, logits=t), INF, 4, -INF),
    (lambda t: dist.Binomial(5, t), 1.0, 5, 0.0),
    (dist.Poisson, 0.0, 0, 0.0),
    (dist.Poisson, 0.0, 2, -INF),
    (lambda t: dist.Poisson(log_rate=t), -INF, 0, 0.0),
    (lambda t: dist.Poisson(log_rate=t), INF, 2, -INF),
    (lambda t: dist.NegativeBinomial(t, 2), 0.0, 0, 0.0),
    (lambda t: dist.NegativeBinomial(t, 2), 0.0, 1, -INF),
    (lambda t: dist.NegativeBinomial(2.5, t), INF, 3, stats.poisson.logpmf(3, 2.5)),
    (dist.StudentT, INF, 1.5, stats.norm.logpdf(1.5)),
    (dist.Geometric, 1.0, 0, 0.0),
    (lambda t: dist.Categorical(logits=[t, 0.0]), INF, 0, 0.0),
    (lambda t: dist.Categorical(logits=[t, 0.0]), INF, 1, -INF),
    (lambda t: dist.Categorical([t, 1 - t]), 0.0, 1, 0.0),
    (lambda t: dist.OrderedLogistic(t, [0.0, 1.0]), INF, 2, 0.0),
    (lambda t: dist.Gamma(1.0, t), 2.0, 0.0, np.log(2)),
    (lambda t: dist.Dirichlet([1.0, t]), 2.0, [0.0, 1.0], np.log(2)),
    (lambda t: dist.Mixture([t, 1 - t], dist.Normal([0, 50], 1)), 0.0, 0.0, stats.norm.logpdf(50)),
    (lambda t: dist.Mixture([0.5, 0.5], dist.Poisson([0.0, t])), 2.0, 1, -2.0),
    (lambda t: dist.Mixture([0.5, 0.5], dist.Uniform([0, t], [1, 3])), 2.0, 0.5, -np.log(2)),
    (lambda t: dist.Truncated(dist.Normal(t, 1), 0, 1e-12), 0.3, 5e-13, np.log(1e12)),
    (lambda t: dist.Truncated(dist.Normal(t, 1), [-INF], [INF + t]), 1.0, 1, stats.norm.logpdf(0)),
    (lambda t: dist.Censored(dist.LogNormal(t, 1), is_right=True), 0.3, 0.0, 0.0),
    (lambda t: dist.Masked(dist.Gamma(t, 1), False), 0.3, np.nan, 0.0),
]
OUTSIDE = [
    (dist.HalfNormal, -1.0),
    (dist.LogNormal, 0.0),
    (dist.Exponential, -INF),
    (dist.Gamma, -1.0),
    (dist.Gamma, INF),
    (dist.InverseGamma, 0.0),
    (dist.Weibull, -1.0),
    (lambda t: dist.Beta(t, t), 1.5),
    (lambda t: dist.Bernoulli(t), 2),
    (lambda t: dist.Binomial(3, t), 4),
    (dist.Poisson, 2.5),
    (lambda t: dist.NegativeBinomial(t, t), -1),
    (lambda t: dist.Categorical([t, 1 - t]), 2),
    (lambda t: dist.Multinomial(3, [t, 1 - t]), [1, 1]),
    (lambda t: dist.Dirichlet([t, t]), [0.5, 0.6]),
    (lambda t: dist.Wishart(3 + t, np.eye(2)), [[1, 2], [2, 1]]),
    (lambda t: dist.InverseWishart(3 + t, np.eye(2)), [[1, 0.5], [0, 1]]),
    (lambda t: dist.LKJ(2, t), [[2, 0], [0, 1]]),
    (lambda t: dist.LKJCholesky(2, t), [[1, 0], [0.5, 1]]),
    (lambda t: dist.Ordered(dist.Normal(t, 1).expand(2)), [1, 0]),
    (lambda t: dist.Truncated(dist.Normal(t, 1), low=0), -1),
    (lambda t: dist.Flat(supports.positive), -1),
    (lambda t: dist.Custom(lambda x: t * jnp.log(x), support=supports.positive), -1.0),
]


def test_limits_and_edges_give_the_limiting_value_and_no_nan(run):
    cases = LIMITS + [(make, 0.5, x, -INF) for make, x in OUTSIDE]

    def compute(inputs):
        return [
            jax.value_and_grad(lambda t, make=make, x=x: make(t).log_prob(x).sum())(t)
            for (make, *_), (t, x) in zip(cases, inputs, strict=True)
        ]

    found = run(compute, [(t, np.array(x)) for _, t, x, _ in cases])
    for row, ((*_, expected), (value, slope)) in enumerate(zip(cases, found, strict=True)):
        assert value == pytest.approx(expected, rel=1e-11, abs=1e-300), row
        assert np.isfinite(slope) or expected == -INF, row


def test_the_score_of_a_mixture_weight_is_right_at_zero(run):
    slope = run(
        jax.grad(lambda w: dist.Mixture([w, 1 - w], dist.Normal([0, 1], 1)).log_prob(0.0)), 0.0
    )
    assert slope == pytest.approx(np.exp(0.5) - 1)


INVALID = [
    (lambda t: dist.Normal(0, t), -1.0, "scale must be positive"),
    (lambda t: dist.Normal(t, 1), np.nan, "loc must be a finite number"),
    (lambda t: dist.Normal(0, [1, t]), 0.0, r"scale\[1\] is 0"),
    (dist.StudentT, -2.5, "df"),
    (dist.HalfCauchy, -1.0, "scale"),
    (dist.Exponential, -1.0, "rate"),
    (dist.Gamma, -1.5, "shape"),
    (lambda t: dist.Weibull(t, t), -1.0, "shape"),
    (lambda t: dist.Uniform(1, t), 1.0, "high must be above 1"),
    (lambda t: dist.Beta(t, 1), -1.5, "alpha"),
    (dist.Bernoulli, 1.5, "probs must be between 0 and 1"),
    (lambda t: dist.Binomial(t, 0.5), 2.5, "trials must be a non-negative integer"),
    (dist.Poisson, -1.0, "rate"),
    (lambda t: dist.NegativeBinomial(t, 1), -0.5, "mean"),
    (dist.Geometric, 0.0, "probs"),
    (lambda t: dist.DiscreteUniform(1, t), 0.0, "high"),
    (lambda t: dist.Categorical([t, 0.5]), 0.2, "probs must be .* sum to 1"),
    (lambda t: dist.Categorical(logits=[t, t]), -INF, "logits"),
    (lambda t: dist.OrderedLogistic(0, [0, 1, t]), 0.5, "cutpoints must be an increasing"),
    (lambda t: dist.MultivariateNormal(0, [[1, t], [t, 1]]), 2.0, "cov must be a symmetric"),
    (lambda t: dist.MultivariateNormal(0, chol=[[1, t], [0, 1]]), 0.5, "chol must be a lower"),
    (lambda t: dist.Wishart(t, np.eye(3)), 1.5, "df must be above 2"),
    (lambda t: dist.Mixture([t, 0.5], dist.Normal([0, 1], 1)), 0.2, "weights"),
    (lambda t: dist.Truncated(dist.Exponential(), high=t), -1.0, "nothing is left"),
    (lambda t: dist.Censored(dist.Normal(), is_right=t, is_left=t), 1.0, "both true"),
    (lambda t: dist.Masked(dist.Normal(), t), 2.0, "observed must be 0 or 1"),
]


def test_invalid_parameters_are_refused_by_name_or_have_no_density(run):
    for make, value, message in INVALID:
        with pytest.raises(jb.InputError, match=message):
            make(value)

    def compute(values):
        laws = [make(t) for (make, *_), t in zip(INVALID, values, strict=True)]
        return [
            law.log_prob(np.eye(3) if law.event_shape[1:] else np.ones(law.event_shape)).sum()
            for law in laws
        ]

    assert not np.isfinite(run(compute, [value for _, value, _ in INVALID])).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.Normal(np.zeros(3), np.ones(2)), r"loc \(3,\) and scale \(2,\)"),
        (lambda: dist.Normal("a", 1), "loc must be numbers"),
        (lambda: dist.Normal(0, None), "scale must be numbers"),
        (lambda: dist.Normal(np.zeros(3), 1).expand(2), "cannot expand"),
        (lambda: dist.Normal().sample(0), "takes a key"),
        (lambda: dist.Bernoulli(0.5, logits=0.0), "exactly one"),
        (lambda: dist.Dirichlet(1.0), "must be a vector"),
        (lambda: dist.Dirichlet([1, 1]).log_prob([1, 0, 0]), r"shape \(2,\)"),
        (lambda: dist.Dirichlet([1, 1]).quantile(0.5), "no quantiles"),
        (lambda: dist.Dirichlet([1, 1]).marginal([0, 0]), "distinct"),
        (lambda: dist.MultivariateNormal(np.zeros(3), np.eye(2)), "2 × 2"),
        (lambda: dist.MultivariateNormal(0, np.eye(2)).condition([0, 1], [0, 0]), "left over"),
        (lambda: dist.Mixture([0.5, 0.5], dist.Normal(np.zeros(3), 1)), "last axes"),
        (lambda: dist.Ordered(dist.Normal()), "expand"),
        (lambda: dist.Flat(supports.simplex), "needs a shape"),
        (lambda: dist.Flat().sample(KEY), "improper"),
        (lambda: dist.Custom(jnp.sum).expand(3).log_prob(np.ones(3)), "one number for each"),
        (lambda: dist.Custom(jnp.negative).sample(KEY), "sample="),
        (lambda: dist.Custom(jnp.negative).log_cdf(0.0), "no distribution function"),
        (lambda: supports.interval(1, 0), "below high"),
    ],
)
def test_misuse_is_refused_with_its_cause(call, message):
    with pytest.raises(jb.Error, match=message):
        call()


def test_tails_and_quantiles_at_huge_shapes(run):
    shapes, z = np.array([[1e5], [5e6], [2e7], [1e13]]), np.array([-30, -1.9, 0.3, 2.1])
    x = np.round(shapes + z * np.sqrt(shapes))

    def compute(shapes, x):
        gamma, beta = dist.Gamma(shapes), dist.Beta(shapes, 3 * shapes)
        return (
            gamma.log_cdf(x),
            beta.log_cdf(x / (4 * shapes)),
            gamma.quantile(jnp.exp(gamma.log_cdf(x))),
        )

    def log_area(log_density, end, sd):
        with mp.workdps(35):
            area = mp.quad(
                lambda t: mp.exp(log_density(end - sd * t) - log_density(end)),
                [0, 0.3, 2, 6, 15],
                method="gauss-legendre",
                maxdegree=4,
            )
            return float(mp.log(sd * area) + log_density(end))

    gamma, beta, quantiles = run(compute, shapes, x)
    np.testing.assert_allclose(quantiles, x, rtol=1e-13)
    for (row, column), end in np.ndenumerate(x):
        a, sd = mp.mpf(shapes[row, 0]), mp.mpf(shapes[row, 0] ** 0.5)

        def of_gamma(t, a=a):
            return (a - 1) * mp.log(t) - t - mp.loggamma(a)

        def of_beta(t, a=a):
            log_beta = mp.loggamma(a) + mp.loggamma(3 * a) - mp.loggamma(4 * a)
            return (a - 1) * mp.log(t) + (3 * a - 1) * mp.log1p(-t) - log_beta

        assert gamma[row, column] == pytest.approx(log_area(of_gamma, mp.mpf(end), sd), rel=1e-9)
        exact = log_area(of_beta, mp.mpf(end / (4 * shapes[row, 0])), sd / (4 * a))
        assert beta[row, column] == pytest.approx(exact, rel=1e-8)


def test_the_normal_quantile_inverts_any_tail(run):
    log_tails = -np.geomspace(np.log(2), 1e12, 200)
    back = run(lambda t: special.normal_log_tail(special.normal_tail_quantile(t)), log_tails)
    np.testing.assert_allclose(back, log_tails, rtol=1e-13)


def test_higher_derivatives_of_tails_and_quantiles(run):
    def compute(a):
        second = jax.grad(jax.grad(lambda a: dist.Gamma(a).log_sf(4.0)))(a)
        return second, jax.grad(lambda a: dist.Gamma(a).quantile(0.3))(a)

    # At a whole-number shape the continued fraction ends early, but its derivatives do not.
    second, slope = run(compute, 2.0)
    exact = mp.diff(lambda a: mp.log(mp.gammainc(a, 4, regularized=True)), 2, 2)
    assert second == pytest.approx(float(exact), rel=1e-10)
    assert slope == pytest.approx(np.diff(stats.gamma.ppf(0.3, [2 - 1e-5, 2 + 1e-5]))[0] / 2e-5)


def test_third_derivatives_at_logit_zero_and_a_central_t(run):
    def compute(t):
        third = jax.grad(jax.grad(jax.grad(lambda t: dist.Bernoulli(logits=t + 1).log_prob(1))))(t)
        second = jax.grad(jax.grad(lambda t: dist.Bernoulli(logits=t).log_prob(1)))(t)
        return third, second, jax.grad(dist.StudentT(3.0).log_cdf)(t)

    p = 1 / (1 + np.exp(-1))
    expected = [-p * (1 - p) * (1 - 2 * p), -0.25, 2 * stats.t.pdf(0, 3)]
    np.testing.assert_allclose(run(compute, 0.0), expected, rtol=1e-12)


def test_densities_in_unconstrained_coordinates_outlast_rounding(run):
    def compute(u):
        laws = dist.Gamma(0.001), dist.InverseGamma(0.001), dist.Beta(0.5, 0.01)
        return [
            sum(law.constrain(sign * u)[1:]) for law, sign in zip(laws, (-1, 1, 1), strict=True)
        ]

    gamma = -2 - float(mp.loggamma(0.001))
    beta = -20 - float(mp.log(mp.beta(0.5, 0.01)))
    np.testing.assert_allclose(run(compute, 2000.0), [gamma, gamma, beta], rtol=1e-11)


SINGLE_PRECISION = """
import jax, jax.numpy as jnp, numpy as np, jaxbayes as jb
from jaxbayes import distributions as dist
from scipy import stats

def compute(key):
    gamma, counts = dist.Gamma(2.5), dist.Poisson(1e6)
    far = dist.Normal().log_sf(40.0)
    return far, gamma.quantile(0.2), counts.log_prob(1e6), counts.sample(key, 9999).var() / 1e6

found = jax.jit(compute, compiler_options={"xla_backend_optimization_level": 0})(jax.random.key(0))
assert all(value.dtype == np.float32 for value in found)
exact = [stats.norm.logsf(40), stats.gamma.ppf(0.2, 2.5), stats.poisson.logpmf(1e6, 1e6), 1]
assert np.allclose(found, exact, rtol=np.array([1e-5, 1e-5, 1e-5, 0.06])), found
for method in (jb.inversion, jb.adaptive_rejection):
    x = method(lambda x: 1.5 * jnp.log(x) - x, support=jb.supports.positive, draws=9999, seed=0)
    assert x.dtype == np.float32 and stats.kstest(x, stats.gamma(2.5).cdf).pvalue > 1e-4
"""


def test_single_precision():
    environment = {**os.environ, "JAX_ENABLE_X64": "0"}
    subprocess.run(
        [sys.executable, "-W", "error", "-c", SINGLE_PRECISION], env=environment, check=True
    )
