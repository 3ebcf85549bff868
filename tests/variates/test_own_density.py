import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_sigmoid
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports, variates

DRAWS = 50_000
real, positive, unit = supports.real, supports.positive, supports.unit_interval


def normal(loc=0.0, scale=1.0, shift=0.0):
    return lambda x: shift - 0.5 * ((x - loc) / scale) ** 2


def gamma(shape):
    return lambda x: (shape - 1) * jnp.log(x) - x


def beta(a, b):
    return lambda x: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x)


def student(df):
    return lambda x: -(df + 1) / 2 * jnp.log1p(x * x / df)


def two_modes(far, scale):
    return lambda x: jnp.logaddexp(normal()(x), normal(far, scale, -np.log(scale))(x))


LOG_CONCAVE = {
    "normal": (normal(), real, stats.norm.cdf),
    "normal, raised": (normal(shift=1000.0), real, stats.norm.cdf),
    "normal, lowered": (normal(shift=-1000.0), real, stats.norm.cdf),
    "far from its bound": (normal(116, 3.81), positive, stats.norm(116, 3.81).cdf),
    "narrow": (normal(5.3, 1e-6), real, stats.norm(5.3, 1e-6).cdf),
    "minute": (normal(0, 1e-30), real, stats.norm(0, 1e-30).cdf),
    "wide": (normal(-1e30, 1e29), real, stats.norm(-1e30, 1e29).cdf),
    "timestamps": (normal(1e9, 60.0), real, stats.norm(1e9, 60).cdf),
    "far tail": (normal(), supports.interval(40), stats.truncnorm(40, np.inf).cdf),
    "upper bound": (lambda x: x, supports.interval(None, 2), lambda x: np.exp(x - 2)),
    "flat": (lambda x: 0.0, supports.interval(-1, 3), stats.uniform(-1, 4).cdf),
    "kink": (lambda x: -abs(x - 0.3), real, stats.laplace(0.3).cdf),
    "cliff": (lambda x: jnp.where(x > 1, -x, -jnp.inf), real, stats.expon(1).cdf),
    "gumbel": (lambda x: -x - jnp.exp(-x), real, stats.gumbel_r.cdf),
    "gamma": (gamma(2.5), positive, stats.gamma(2.5).cdf),
    "beta": (beta(2, 300), unit, stats.beta(2, 300).cdf),
}
OTHERS = {
    "cauchy": (student(1), real, stats.cauchy.cdf),
    "heavier than cauchy": (student(0.2), real, stats.t(0.2).cdf),
    "student": (student(30), real, stats.t(30).cdf),
    "pole": (gamma(0.05), positive, stats.gamma(0.05).cdf),
    "two poles": (beta(0.5, 0.5), unit, stats.beta(0.5, 0.5).cdf),
    "two modes": (two_modes(6, 1), real, lambda x: (stats.norm.cdf(x) + stats.norm.cdf(x - 6)) / 2),
    "narrow second mode": (
        two_modes(1000, 0.1),
        real,
        lambda x: (stats.norm.cdf(x) + stats.norm.cdf(x, 1000, 0.1)) / 2,
    ),
    "steps": (
        lambda x: jnp.where(x > 0.3, jnp.log(3.0), 0.0),
        unit,
        lambda x: (x + 2 * np.maximum(x - 0.3, 0)) / 2.4,
    ),
    "waves": (
        lambda x: jnp.log1p(jnp.cos(40 * np.pi * x)),
        unit,
        lambda x: x + np.sin(40 * np.pi * x) / (40 * np.pi),
    ),
}
IMPROPER = {
    "sigmoid": (log_sigmoid, real),
    "flat": (lambda x: 0.0, real),
    "rising": (lambda x: x, positive),
    "reciprocal at zero": (gamma(0.0), positive),
    "reciprocal at infinity": (lambda x: -jnp.log1p(x), positive),
}


def assert_follows(draws, cdf):
    assert stats.kstest(np.asarray(draws), cdf).pvalue > 1e-4


@pytest.mark.parametrize("name", LOG_CONCAVE | OTHERS)
def test_inversion_is_as_accurate_as_it_reports(name):
    log_prob, support, cdf = (LOG_CONCAVE | OTHERS)[name]
    draws = jb.inversion(log_prob, support=support, draws=DRAWS, seed=1)
    assert draws.shape == (DRAWS,) and support.contains(draws).all()
    assert_follows(draws, cdf)
    levels = np.linspace(1e-6, 1 - 1e-6, 2001)
    x = np.asarray(variates.invert(log_prob, support).quantile(levels))
    rounding = abs(cdf(x * (1 + 1e-15)) - cdf(x))
    assert (abs(cdf(x) - levels) <= 3 * draws.error + rounding).all()
    assert draws.error < (1e-6 if name in ("timestamps", "narrow", "two poles", "waves") else 1e-9)


@pytest.mark.parametrize("name", LOG_CONCAVE)
def test_adaptive_rejection_draws_from_log_concave_densities(name):
    log_prob, support, cdf = LOG_CONCAVE[name]
    draws = jb.adaptive_rejection(log_prob, support=support, draws=DRAWS, seed=2)
    assert draws.shape == (DRAWS,) and support.contains(draws).all()
    assert 0.9 < draws.acceptance_rate <= 1
    assert_follows(draws, cdf)


@pytest.mark.parametrize("name", OTHERS)
def test_adaptive_rejection_refuses_other_densities(name):
    log_prob, support, _ = OTHERS[name]
    with pytest.raises(jb.InputError, match="not log-concave"):
        jb.adaptive_rejection(log_prob, support=support, draws=1, seed=0)


@pytest.mark.parametrize("name", IMPROPER)
def test_improper_densities_are_refused(name):
    log_prob, support = IMPROPER[name]
    with pytest.raises(jb.InputError, match="not proper"):
        jb.inversion(log_prob, support=support, seed=0)
    with pytest.raises(jb.InputError, match=r"not proper|not log-concave"):
        jb.adaptive_rejection(log_prob, support=support, seed=0)


def test_inversion_takes_a_quantile_function():
    draws = jb.inversion(quantile=lambda p: -jnp.log1p(-p), draws=DRAWS, seed=3)
    assert_follows(draws, stats.expon.cdf)


@pytest.mark.parametrize("size", [1, 5, 300])
def test_inversion_takes_a_table(size):
    weights = np.random.default_rng(size).integers(0, 5, size) + (np.arange(size) == 0)
    counts = np.bincount(jb.inversion(probs=list(weights), draws=DRAWS, seed=4), minlength=size)
    expected = DRAWS * weights / weights.sum()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("rate", [3.0, 1e9])
def test_inversion_finds_the_mass_on_the_integers(rate):
    support = supports.nonnegative_integer
    draws = jb.inversion(dist.Poisson(rate).log_prob, support=support, draws=DRAWS, seed=5)
    assert draws.dtype.kind == "i" and draws.error < 1e-10
    assert abs(draws.mean() - rate) < 4 * np.sqrt(rate / DRAWS)
    assert abs(draws.var() / rate - 1) < 4 * np.sqrt(2.4 / DRAWS)


def test_rejection_reports_the_known_acceptance_rate():
    # The normal kernel over the Cauchy density is greatest at ±1.
    log_bound = np.log(2 * np.pi) - 0.5
    draws = jb.rejection(normal(), proposal=dist.Cauchy(), log_bound=log_bound, draws=DRAWS, seed=6)
    assert_follows(draws, stats.norm.cdf)
    assert draws.acceptance_rate == pytest.approx(np.sqrt(np.e / (2 * np.pi)), abs=0.006)


def test_rejection_draws_vectors():
    def disc(x):
        return jnp.where(x @ x < 1, 0.0, -jnp.inf)

    square = dist.Uniform(-1, 1).expand(2)
    draws = jb.rejection(disc, proposal=square, log_bound=np.log(4), draws=DRAWS, seed=7)
    assert_follows((draws**2).sum(1), stats.uniform.cdf)
    assert draws.acceptance_rate == pytest.approx(np.pi / 4, abs=0.007)


@pytest.mark.parametrize(
    ("log_prob", "proposal", "log_bound"),
    [(normal(), dist.Cauchy(), 1.33), (student(30), dist.Normal(0, 2), 3.0)],
    ids=["bound too low", "tails too light, beyond any draw"],
)
def test_rejection_refuses_a_broken_envelope(log_prob, proposal, log_bound):
    with pytest.raises(jb.InputError, match="envelope lies below the target"):
        jb.rejection(log_prob, proposal=proposal, log_bound=log_bound, draws=10, seed=0)


def test_rejection_gives_up_when_nothing_is_accepted():
    with pytest.raises(jb.Error, match="proposals were accepted"):
        jb.rejection(normal(), proposal=dist.Cauchy(), log_bound=100.0, draws=10**5, seed=0)


@pytest.mark.parametrize("method", [jb.inversion, jb.adaptive_rejection])
def test_the_seed_fixes_the_draws_and_closures_stay_fresh(method):
    def log_prob(x):
        return -0.5 * (x - loc) ** 2

    loc = 0.0
    first = method(log_prob, draws=100, seed=0)
    assert (first == method(log_prob, draws=200, seed=0)[:100]).all()
    assert (first != method(log_prob, draws=100, seed=1)).all()
    loc = 50.0
    assert method(log_prob, draws=100, seed=0).mean() == pytest.approx(50, abs=0.5)


def test_the_result_is_an_array_with_a_report():
    draws = jb.inversion(normal(), seed=0)
    assert type(draws.mean()) is np.float64 and type(draws + 1) is np.ndarray
    assert pickle.loads(pickle.dumps(draws)).error == draws.error > 0


def test_a_likelihood_of_many_observations_is_evaluated_in_batches():
    y = np.random.default_rng(0).normal(3, 1, 1000)
    draws = jb.inversion(lambda m: -0.5 * jnp.sum((y - m) ** 2), draws=DRAWS, seed=0)
    assert_follows(draws, stats.norm(y.mean(), 1000**-0.5).cdf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"log_prob": [0.2, 0.8]}, "must be a function"),
        ({"log_prob": normal(), "draws": 0}, "draws"),
        ({"log_prob": normal(), "draws": 10**15}, "not enough memory"),
        ({"log_prob": normal(), "support": (0, 1)}, "jb.supports"),
        ({"log_prob": normal(), "support": supports.simplex}, "one interval"),
        ({"log_prob": lambda x: np.exp(x)}, "jax.numpy"),
        ({"log_prob": lambda x: x * np.ones(3)}, "one number"),
        ({"log_prob": lambda x: -jnp.inf}, "wherever it was tried"),
        ({"log_prob": gamma(0.5)}, "NaN"),
        ({"log_prob": normal(1e9, 1e-6)}, "too narrow"),
        ({"log_prob": lambda k: 0.0, "support": supports.nonnegative_integer}, "not proper"),
        ({"log_prob": lambda k: 0.0, "support": supports.integer_interval(0, 1e9)}, "spread"),
        ({"quantile": lambda p: -p}, "must rise"),
        ({"probs": [0.5, -0.1]}, r"probs\[1\]"),
        ({"probs": [0, 0]}, "all be zero"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(jb.InputError, match=message):
        jb.inversion(**arguments, seed=0)
