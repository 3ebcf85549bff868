"""What must hold for every family: its density, draws, moments, tails and quantiles agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxbayes import distributions as dist
from jaxbayes import supports

DRAWS = 20_000
MATRIX = np.array([[2.0, 0.5, -0.3], [0.5, 1.5, 0.4], [-0.3, 0.4, 1.0]])
LOC = np.array([1.0, -1.0, 0.5])
PROBS = np.array([0.2, 0.3, 0.5])
# Its components are {0, 2, 5, 6}, {1, 4} and the isolated node 3.
ADJACENCY = np.zeros((7, 7))
ADJACENCY[[0, 2, 0, 4, 5], [2, 5, 5, 1, 6]] = 1
LAPLACIAN = np.diag((ADJACENCY + ADJACENCY.T).sum(0)) - ADJACENCY - ADJACENCY.T


def softmax(t):
    return PROBS**t / (PROBS**t).sum()


def normal_pair(t):
    return dist.Normal(t * np.array([-2.0, 1.0]), t * np.array([0.5, 1.0]))


# Each makes a distribution from one number t, which is 1 in every test, and names SciPy's twin.
SCALARS = {
    "Normal": (lambda t: dist.Normal(t, 2 * t), stats.norm(1, 2)),
    "StudentT": (lambda t: dist.StudentT(9 * t, t, 2 * t), stats.t(9, 1, 2)),
    "Cauchy": (lambda t: dist.Cauchy(t, 2 * t), stats.cauchy(1, 2)),
    "Logistic": (lambda t: dist.Logistic(t, 2 * t), stats.logistic(1, 2)),
    "Laplace": (lambda t: dist.Laplace(t, 2 * t), stats.laplace(1, 2)),
    "HalfNormal": (lambda t: dist.HalfNormal(2 * t), stats.halfnorm(0, 2)),
    "HalfCauchy": (lambda t: dist.HalfCauchy(2 * t), stats.halfcauchy(0, 2)),
    "LogNormal": (lambda t: dist.LogNormal(t, t / 2), stats.lognorm(0.5, 0, np.e)),
    "Exponential": (lambda t: dist.Exponential(2 * t), stats.expon(0, 0.5)),
    "Gamma": (lambda t: dist.Gamma(0.4 * t, 2 * t), stats.gamma(0.4, 0, 0.5)),
    "InverseGamma": (lambda t: dist.InverseGamma(9 * t, 2 * t), stats.invgamma(9, 0, 2)),
    "ChiSquared": (lambda t: dist.ChiSquared(5 * t), stats.chi2(5)),
    "Weibull": (lambda t: dist.Weibull(1.7 * t, 2 * t), stats.weibull_min(1.7, 0, 2)),
    "Uniform": (lambda t: dist.Uniform(-1, 3), stats.uniform(-1, 4)),
    "Beta": (lambda t: dist.Beta(0.7 * t, 3 * t), stats.beta(0.7, 3)),
    "Bernoulli": (lambda t: dist.Bernoulli(0.3 * t), stats.bernoulli(0.3)),
    "Binomial": (lambda t: dist.Binomial(70, 0.6 * t), stats.binom(70, 0.6)),
    "BetaBinomial": (lambda t: dist.BetaBinomial(40, 2 * t, 3 * t), stats.betabinom(40, 2, 3)),
    "Poisson": (lambda t: dist.Poisson(log_rate=t), stats.poisson(np.e)),
    "NegativeBinomial": (lambda t: dist.NegativeBinomial(12 * t, 4 * t), stats.nbinom(4, 0.25)),
    "Geometric": (lambda t: dist.Geometric(0.3 * t), stats.geom(0.3, loc=-1)),
    "DiscreteUniform": (lambda t: dist.DiscreteUniform(-2, 4), stats.randint(-2, 5)),
    "Categorical": (
        lambda t: dist.Categorical(logits=t * np.log(np.arange(1, 13))),
        stats.rv_discrete(values=(range(12), np.arange(1, 13) / 78)),
    ),
    "OrderedLogistic": (
        lambda t: dist.OrderedLogistic(t, t * (1 + np.log([0.25, 1]))),
        stats.rv_discrete(values=(range(3), PROBS)),
    ),
    "Truncated": (
        lambda t: dist.Truncated(dist.Normal(t, 2 * t), -1, 2),
        stats.truncnorm(-1, 0.5, 1, 2),
    ),
    "Truncated count": (lambda t: dist.Truncated(dist.Geometric(0.3 * t), 1), stats.geom(0.3)),
    "HalfStudentT": (lambda t: dist.HalfStudentT(9 * t, 2 * t), None),
    "SkewNormal": (lambda t: dist.SkewNormal(t, 2 * t, -3 * t), stats.skewnorm(-3, 1, 2)),
    "ZeroInflated": (lambda t: dist.ZeroInflated(dist.Poisson(3 * t), 0.2 * t), None),
    "Hurdle": (lambda t: dist.Hurdle(dist.NegativeBinomial(2 * t, 0.7 * t), logits=-t), None),
    "Hurdle binomial": (lambda t: dist.Hurdle(dist.Binomial(9, 0.2 * t), 0.3), None),
    "Zero-truncated Poisson": (lambda t: dist.Truncated(dist.Poisson(0.8 * t), 1), None),
    "Mixture of a list": (
        lambda t: dist.Mixture([0.3, 0.7], [dist.Logistic(-t, t), dist.Normal(t, 2 * t)]),
        None,
    ),
    "Mixture": (lambda t: dist.Mixture([0.3 * t, 1 - 0.3 * t], normal_pair(t)), None),
    "Truncated mixture": (
        lambda t: dist.Truncated(dist.Mixture([0.3, 0.7], normal_pair(t)), high=1.5),
        None,
    ),
}
OTHERS = {
    "ZeroSumNormal": (
        lambda t: dist.ZeroSumNormal(2 * t, 3),
        stats.multivariate_normal(cov=4 * (np.eye(3) - 1 / 3), allow_singular=True).logpdf,
    ),
    "ICAR": (
        lambda t: dist.ICAR([[0, 2], [2, 0], [2, 5], [0, 5], [4, 1], [5, 6]], 2 * t, 7),
        stats.multivariate_normal(cov=4 * np.linalg.pinv(LAPLACIAN), allow_singular=True).logpdf,
    ),
    "Multinomial": (
        lambda t: dist.Multinomial(40, softmax(t)),
        stats.multinomial(40, PROBS).logpmf,
    ),
    "Dirichlet": (lambda t: dist.Dirichlet(9 * t * PROBS), stats.dirichlet(9 * PROBS).logpdf),
    "MultivariateNormal": (
        lambda t: dist.MultivariateNormal(t * LOC, t * MATRIX),
        stats.multivariate_normal(LOC, MATRIX).logpdf,
    ),
    "MultivariateNormal by precision": (
        lambda t: dist.MultivariateNormal(t * LOC, precision=t * np.linalg.inv(MATRIX)),
        stats.multivariate_normal(LOC, MATRIX).logpdf,
    ),
    "MultivariateNormal by factor": (
        lambda t: dist.MultivariateNormal(t * LOC, chol=t * np.linalg.cholesky(MATRIX)),
        stats.multivariate_normal(LOC, MATRIX).logpdf,
    ),
    "MultivariateStudentT": (
        lambda t: dist.MultivariateStudentT(9 * t, t * LOC, t * MATRIX),
        stats.multivariate_t(LOC, MATRIX, 9).logpdf,
    ),
    "Wishart": (lambda t: dist.Wishart(4.5 * t, t * MATRIX), stats.wishart(4.5, MATRIX).logpdf),
    "InverseWishart": (
        lambda t: dist.InverseWishart(16 * t, t * MATRIX),
        stats.invwishart(16, MATRIX).logpdf,
    ),
    "LKJ": (lambda t: dist.LKJ(3, 2 * t), None),
    "LKJCholesky": (lambda t: dist.LKJCholesky(4, 1.5 * t), None),
    "Ordered": (lambda t: dist.Ordered(dist.Gamma(3 * t, t).expand(3)), None),
}
MAKERS = {name: make for name, (make, _) in (SCALARS | OTHERS).items()}


def assert_mean(values, expected):
    error = values.std(0) / np.sqrt(len(values))
    assert (abs(values.mean(0) - expected) <= 4.5 * error + 1e-10).all()


def draws_and_moments(make, t):
    law = make(t)
    x = law.sample(jax.random.key(1), DRAWS)
    log_prob, score = jax.jvp(lambda t: make(t).log_prob(x), (t,), (1.0,))
    moments = None if isinstance(law, dist.Ordered) else (law.mean(), law.variance())
    return x, log_prob, score, moments


def check_draws(law, x, score, moments):
    assert x.shape == (DRAWS, *law.event_shape)
    assert x.dtype.kind == ("i" if law.support.is_discrete else "f")
    assert law.support.contains(x).all()
    assert_mean(score, 0.0)
    if moments and np.isfinite(moments[1]).all():
        assert_mean(x, moments[0])
        assert_mean((x - moments[0]) ** 2, moments[1])


@pytest.mark.parametrize("name", SCALARS)
def test_scalar_family(name, run):
    make, twin = SCALARS[name]
    support = make(1.0).support
    levels = np.array([0, 1e-12, 1e-4, 0.11, 0.47, 0.83, 1 - 1e-6, 1])
    if support.is_discrete:
        grid = np.arange(-5.0, 400)
        weights = np.ones_like(grid)
    else:
        # Midpoints in unconstrained coordinates, crowded about the kink of the Laplace density.
        steps = (np.arange(-2000, 2000) + 0.5) / (140 if support is supports.real else 400)
        free = 1 + np.sinh(steps) * np.tanh(steps) ** 2

    def compute(t):
        law = make(t)
        if support.is_discrete:
            points, total = grid, (weights * jnp.exp(law.log_prob(grid))).sum()
        else:
            (points, log_slopes), u = support.map_elements(free), jnp.gradient(free)
            total = (jnp.exp(law.constrain(free)[1] + log_slopes) * u).sum()
        quantiles = law.quantile(levels)
        tails = law.log_tails(jnp.concatenate([quantiles, quantiles - 1, points]))
        return draws_and_moments(make, t), total, points, quantiles, tails

    (x, log_prob, score, moments), total, points, quantiles, (lower, upper) = run(compute, 1.0)
    check_draws(make(1.0), x, score, moments)
    assert total == pytest.approx(1, abs=1e-12 if support.is_discrete else 2e-5)
    np.testing.assert_allclose(np.exp(lower) + np.exp(upper), 1, rtol=1e-14)

    at_quantiles, before, cdf = np.split(np.exp(lower), [levels.size, 2 * levels.size])
    assert (quantiles[0], quantiles[-1]) == (support.low, support.high)
    if support.is_discrete:
        assert ((before < levels) & (levels <= at_quantiles))[1:-1].all()
    else:
        np.testing.assert_allclose(at_quantiles, levels, rtol=1e-9, atol=1e-15)
    # Kolmogorov's distance, on the grid.
    seen = np.searchsorted(np.sort(x), points, side="right") / DRAWS
    assert abs(seen - cdf).max() < 2.2 / np.sqrt(DRAWS)

    if twin:
        density = twin.logpmf if support.is_discrete else twin.logpdf
        np.testing.assert_allclose(log_prob, density(x), rtol=1e-11, atol=1e-12)
        np.testing.assert_allclose(cdf, twin.cdf(points), rtol=1e-9, atol=1e-14)
        np.testing.assert_allclose(moments, twin.stats(), rtol=1e-10)


@pytest.mark.parametrize("name", OTHERS)
def test_family_of_vectors_or_matrices(name, run):
    make, twin = OTHERS[name]
    law = make(1.0)
    x, log_prob, score, moments = run(lambda t: draws_and_moments(make, t), 1.0)
    check_draws(law, x, score, moments)
    if twin:
        np.testing.assert_allclose(log_prob[:20], [twin(one) for one in x[:20]], rtol=1e-10)
    if law.support.is_discrete:
        return

    # The density integrates to 1: importance sampling in unconstrained coordinates.
    free = np.asarray(law.support.unconstrain(x))
    cover = stats.multivariate_t(free.mean(0), np.cov(free.T), df=4, seed=0)
    u = cover.rvs(DRAWS)

    def log_density(u):
        x, log_prob, log_jacobian = law.constrain(u)
        return log_prob + log_jacobian, law.log_prob(x) + log_jacobian

    direct, through_value = run(jax.vmap(log_density), u)
    assert_mean(np.exp(direct - cover.logpdf(u)), 1.0)
    is_ordinary = abs(u - free.mean(0)).max(1) < 2
    np.testing.assert_allclose(direct[is_ordinary], through_value[is_ordinary], atol=1e-7)


@pytest.mark.parametrize("name", MAKERS)
def test_shapes_under_vmap_and_expand(name):
    make, key = MAKERS[name], jax.random.key(0)
    event = jax.eval_shape(lambda: make(1.0).sample(key)).shape

    def shapes(t):
        law = make(t).expand((4, 2))
        assert type(law) is type(make(t))
        assert (law.batch_shape, law.event_shape) == ((4, 2), event)
        x = law.sample(key, 5)
        return x, law.log_prob(x), law.log_prob(x[0, 0, 0])

    found = jax.eval_shape(jax.vmap(shapes), np.ones(3))
    assert [each.shape for each in found] == [(3, 5, 4, 2, *event), (3, 5, 4, 2), (3, 4, 2)]


def test_every_family_is_tested():
    elsewhere = {"Distribution", "Flat", "Custom", "Censored", "Masked"}
    elsewhere |= {"Weighted", "Markov", "HiddenMarkov", "VonMises"}
    assert set(dist.__all__) - elsewhere <= set(MAKERS)


SUPPORTS = [
    (supports.real, (2,)),
    (supports.positive, (2,)),
    (supports.interval(-1, 3), (2,)),
    (supports.interval(None, 3), (2,)),
    (supports.interval([0, -np.inf, 1, -np.inf], [2, 5, np.inf, np.inf]), (4,)),
    (supports.simplex, (2, 4)),
    (supports.ordered, (2, 3)),
    (supports.ordered, (20,)),
    (supports.positive_ordered, (3,)),
    (supports.OrderedVector(supports.unit_interval), (3,)),
    (supports.OrderedVector(supports.interval(None, 1)), (3,)),
    (supports.positive_definite, (2, 3, 3)),
    (supports.cholesky_factor, (3, 3)),
    (supports.correlation, (4, 4)),
    (supports.correlation_cholesky, (2, 4, 4)),
]


@pytest.mark.parametrize(("support", "shape"), SUPPORTS, ids=str)
def test_a_support_is_a_bijection_with_the_jacobian_it_claims(support, shape, run):
    u = np.random.default_rng(0).normal(size=support.free_shape(shape))

    def compute(u):
        slopes = jax.jacfwd(lambda u: support.free_elements(support.constrain(u)[0]))(u)
        return *support.constrain(u), slopes

    x, log_jacobian, slopes = run(compute, u)
    assert x.shape == shape and support.contains(x).all()
    assert not support.contains(np.full(shape, np.nan)).any()
    np.testing.assert_allclose(support.unconstrain(x), u, atol=1e-9)
    np.testing.assert_allclose(support.from_free_elements(support.free_elements(x)), x, atol=1e-12)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(slopes.reshape(u.size, -1))[1], abs=1e-9)


def test_multinomial_with_traced_trials_has_its_gradient(run):
    def compute_log_prob(probs, trials, x):
        return dist.Multinomial(trials, probs).log_prob(x)

    x = np.array([5.0, 10, 15])
    np.testing.assert_allclose(run(jax.grad(compute_log_prob), PROBS, 30.0, x), x / PROBS)
