"""Continuous families with an atom at zero, interval censoring, and angles."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

DRAW_COUNT = 20_000
KOLMOGOROV_BOUND = 2.2 / DRAW_COUNT**0.5


@pytest.mark.parametrize(
    ("distribution", "remainder"),
    [
        (dist.Hurdle(dist.LogNormal(0, 1), 0.3), stats.lognorm(1)),
        (dist.Hurdle(dist.Normal(0, 1), 0.3), stats.halfnorm()),
        (dist.ZeroInflated(dist.Normal(0, 1), 0.3), stats.norm()),
    ],
)
def test_continuous_base_has_atom_at_zero(distribution, remainder, run):
    x, levels = np.array([-1.0, 0.0, 0.5, 3.0]), np.array([0.1, 0.4, 0.6, 0.99])

    def evaluate(d):
        truncated = dist.Truncated(d, 0, 1).log_prob(0.0)
        draws = d.sample(jax.random.key(0), DRAW_COUNT)
        return d.log_prob(x), d.log_cdf(x), d.quantile(levels), truncated, draws

    log_prob, log_cdf, quantiles, truncated, draws = run(evaluate, distribution)
    cdf, below = 0.3 * (x >= 0) + 0.7 * remainder.cdf(x), 0.7 * remainder.cdf(0)
    np.testing.assert_allclose(np.exp(log_prob), np.where(x == 0, 0.3, 0.7 * remainder.pdf(x)))
    np.testing.assert_allclose(np.exp(log_cdf), cdf)
    expected = remainder.ppf((levels - np.clip(levels - below, 0, 0.3)) / 0.7)
    np.testing.assert_allclose(quantiles, expected, atol=1e-12)
    np.testing.assert_allclose(np.exp(truncated), 0.3 / (0.3 + 0.7 * remainder.cdf(1) - below))
    assert abs((draws[:, None] <= x).mean(0) - cdf).max() < KOLMOGOROV_BOUND


def test_atom_cannot_be_a_prior():
    density = jb.build_log_density(jb.Model({"b": dist.ZeroInflated(dist.Normal(), 0.5)}), {})
    with pytest.raises(jb.Error, match="point mass at zero"):
        density(np.zeros(1))


def test_interval_censoring_matches_scipy(run):
    x, upper = np.array([0.0, 1.0, 2.0, 2.0, 800.0]), np.array([1.0, 1.0, np.inf, 5.0, 801.0])

    def evaluate(rate):
        return dist.Censored(dist.Gamma(1, rate), upper=upper).log_prob(x)

    def compute_expected(rate):
        return np.where(
            upper > x,
            -rate * x + np.log1p(-np.exp(rate * (x - upper)) * (upper > x)),
            np.log(rate) - rate * x,
        )

    value, gradient = run(lambda rate: (evaluate(rate), jax.jacrev(evaluate)(rate)), 2.0)
    np.testing.assert_allclose(value, compute_expected(2.0))
    slope = (compute_expected(2 + 1e-6) - compute_expected(2 - 1e-6)) / 2e-6
    np.testing.assert_allclose(gradient, slope, 1e-6)
    assert dist.Censored(dist.Gamma(2, 1), upper=upper).admits(x).all()
    assert not dist.Censored(dist.Gamma(2, 1), is_right=True, upper=3).admits(1.0)


def test_interval_of_counts_includes_both_ends():
    actual = dist.Censored(dist.Poisson(2.0), upper=[2, 5, 0]).log_prob([0, 3, 4])
    mass = stats.poisson(2).pmf(np.arange(6))
    np.testing.assert_allclose(np.exp(actual), [mass[:3].sum(), mass[3:].sum(), mass[4]])


def test_mixture_of_a_list_needs_one_kind_of_support():
    with pytest.raises(jb.InputError, match="one kind of support"):
        dist.Mixture([0.5, 0.5], [dist.Poisson(1), dist.Normal()])
    mixture = dist.Mixture([0.4, 0.6], [dist.Gamma(2, 1), dist.Uniform(-1, 1)])
    x = np.array([-2, -0.5, 0.5, 2])
    expected = 0.4 * stats.gamma(2).pdf(x) + 0.3 * (abs(x) < 1)
    np.testing.assert_allclose(np.exp(mixture.log_prob(x)), expected)
    assert (mixture.support.low, mixture.support.high) == (-1, np.inf)


def test_von_mises_matches_scipy(run):
    loc, concentration = np.array([3.0, 0.0, -7.0, 1.0]), np.array([4.0, 1e-9, 0.5, 30.0])
    x, levels = np.linspace(-3.1, 3.1, 9)[:, None], np.array([[0.01], [0.5], [0.9]])

    def evaluate(loc):
        d = dist.VonMises(loc, concentration)
        draws = d.sample(jax.random.key(0), DRAW_COUNT)
        return d.log_prob(x), d.log_cdf(x), d.quantile(levels), d.variance(), draws

    log_prob, log_cdf, quantiles, variance, draws = run(evaluate, loc)
    reference = stats.vonmises(concentration, loc)
    cdf = reference.cdf(x) - reference.cdf(-np.pi)
    np.testing.assert_allclose(log_prob, reference.logpdf(x))
    np.testing.assert_allclose(np.exp(log_cdf), cdf, atol=1e-11)
    np.testing.assert_allclose(
        reference.cdf(quantiles) - reference.cdf(-np.pi) - levels, 0, atol=1e-10
    )
    assert abs((draws[:, None] <= x).mean(0) - cdf).max() < KOLMOGOROV_BOUND
    spread = 1 - np.cos(draws - loc)
    assert (abs(spread.mean(0) - variance) < 4.5 * stats.sem(spread)).all()


def test_angles_in_degrees_are_rejected():
    model = jb.Model({"mu": dist.VonMises(0, 0)}, {"y": lambda mu: dist.VonMises(mu, 1)})
    with pytest.raises(jb.InputError, match="radians"):
        jb.build_log_density(model, {"y": np.array([10.0, 350.0])})


def test_mixture_of_angles_has_circular_moments():
    weights, components = np.array([0.3, 0.7]), dist.VonMises([3.0, -2.8], [10.0, 4.0])
    angles = np.linspace(-np.pi, np.pi, 200, endpoint=False)
    density = stats.vonmises([10.0, 4.0], [3.0, -2.8]).pdf(angles[:, None]) @ weights
    resultant = np.average(np.exp(1j * angles), weights=density)
    series = dist.HiddenMarkov(weights, np.eye(2), components.expand((3, 2)))
    for each in (dist.Mixture(weights, components), series):
        np.testing.assert_allclose(each.mean(), np.angle(resultant), rtol=1e-12)
        np.testing.assert_allclose(each.variance(), 1 - abs(resultant), rtol=1e-12)
    with pytest.raises(jb.Error, match="mean of ZeroInflated is not known"):
        dist.ZeroInflated(components, 0.5).mean()


def test_ordered_rejects_an_atom_at_zero():
    with pytest.raises(jb.InputError, match="continuous distributions"):
        dist.Ordered(dist.ZeroInflated(dist.Normal(0, 1), 0.5).expand(2))


def test_mixture_of_masked_components_counts_only_observed_rows():
    is_observed = np.array([True, False, True])
    components = [dist.Masked(dist.Normal(0, scale), is_observed) for scale in (1, 3)]
    frequencies = dist.Mixture([0.5, 0.5], components).get_frequencies()
    np.testing.assert_array_equal(frequencies, is_observed)
