"""Scores and informations against closed forms, and against E[s sᵀ] summed or simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import information, supports
from jaxbayes.information.chain import second_order_log_prob

COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
X = np.array([2, 0, 5, 3, 1, 4])


def test_poisson_score_and_information_match_closed_forms():
    data, at = {"x": X}, {"rate": 3.0}

    def matrix(**options):
        return jb.fisher_information(COUNTS, data, at=at, **options)["rate", "rate"]

    assert_allclose(jb.log_likelihood(COUNTS, data, at=at), stats.poisson(3).logpmf(X).sum())
    assert_allclose(
        jb.log_likelihood(COUNTS, data, at=at, pointwise=True), stats.poisson(3).logpmf(X)
    )
    assert_allclose(jb.score(COUNTS, data, at=at)["rate"], X.sum() / 3 - 6)
    assert_allclose(jb.score(COUNTS, data, at=at, pointwise=True)["rate"], X / 3 - 1, atol=1e-14)
    assert_allclose([matrix(), matrix(per_observation=True)], [6 / 3, 1 / 3])
    assert_allclose(matrix(kind="observed"), X.sum() / 9)
    assert_allclose(matrix(kind="outer"), np.sum((X / 3 - 1) ** 2))


def test_both_definitions_give_one_over_rate():
    x = np.arange(80)
    mass = stats.poisson(3).pmf(x)
    squared = jb.score(COUNTS, {"x": x}, at={"rate": 3}, pointwise=True)["rate"] ** 2
    curvature = jax.jit(
        jax.vmap(lambda x: information.observed(lambda t: dist.Poisson(t).log_prob(x), [3.0]))
    )(x)
    assert_allclose([mass @ squared, mass @ curvature[:, 0, 0]], 1 / 3)


def square(t):
    return jnp.array([[t[0], t[1]], [t[1], t[2]]])


# The trapezoidal rule after a change of variable is exact to rounding for these smooth integrands.
STEP = 1 / 32
T = np.arange(-4.5, 4.5, STEP)
LINE = np.sinh(2 * np.sinh(T)), STEP * 2 * np.cosh(T) * np.cosh(2 * np.sinh(T))
U = np.arange(-60, 60, 1 / 16)
HALF_LINE = np.exp(U), np.exp(U) / 16
V = U[abs(U) < 30]
UNIT = 1 / (1 + np.exp(-V)), 1 / (2 + 2 * np.cosh(V)) / 16
SPLIT = np.r_[0.3 - HALF_LINE[0], 0.3 + HALF_LINE[0]], np.tile(HALF_LINE[1], 2)
SHORT = HALF_LINE[0][abs(U) < 25], HALF_LINE[1][abs(U) < 25]


def integers(stop):
    return np.arange(stop), np.ones(stop)


SUMMED = {
    "Normal": (lambda t: dist.Normal(*t), [0.3, 1.5], LINE),
    "StudentT": (lambda t: dist.StudentT(*t), [4.0, 0.3, 1.5], LINE),
    "Cauchy": (lambda t: dist.Cauchy(*t), [0.3, 1.5], LINE),
    "Logistic": (lambda t: dist.Logistic(*t), [0.3, 1.5], LINE),
    "Laplace": (lambda t: dist.Laplace(*t), [0.3, 1.5], SPLIT),
    "HalfNormal": (lambda t: dist.HalfNormal(*t), [1.5], HALF_LINE),
    "HalfCauchy": (lambda t: dist.HalfCauchy(*t), [1.5], HALF_LINE),
    "LogNormal": (lambda t: dist.LogNormal(*t), [0.3, 1.5], HALF_LINE),
    "Exponential": (lambda t: dist.Exponential(*t), [1.5], HALF_LINE),
    "Gamma": (lambda t: dist.Gamma(*t), [2.5, 1.5], HALF_LINE),
    "InverseGamma": (lambda t: dist.InverseGamma(*t), [2.5, 1.5], HALF_LINE),
    "ChiSquared": (lambda t: dist.ChiSquared(*t), [3.5], HALF_LINE),
    "Weibull": (lambda t: dist.Weibull(*t), [1.7, 2.5], SHORT),
    "Beta": (lambda t: dist.Beta(*t), [2.5, 1.5], UNIT),
    "Bernoulli": (lambda t: dist.Bernoulli(t[0]), [0.3], integers(2)),
    "Binomial": (lambda t: dist.Binomial(7, logits=t[0]), [0.3], integers(8)),
    "BetaBinomial": (lambda t: dist.BetaBinomial(7, *t), [2.5, 1.5], integers(8)),
    "Poisson": (lambda t: dist.Poisson(log_rate=t[0]), [1.2], integers(60)),
    "NegativeBinomial": (lambda t: dist.NegativeBinomial(*t), [40.0, 0.3], integers(6000)),
    "Geometric": (lambda t: dist.Geometric(t[0]), [0.3], integers(150)),
    "Categorical": (lambda t: dist.Categorical(logits=t), [0.3, -1.0, 0.5], integers(3)),
    "OrderedLogistic": (lambda t: dist.OrderedLogistic(t[0], t[1:]), [0.3, -1, 0.5], integers(3)),
    "HalfStudentT": (lambda t: dist.HalfStudentT(*t), [4.0, 1.5], HALF_LINE),
    "SkewNormal": (lambda t: dist.SkewNormal(*t), [0.3, 1.5, -2.0], LINE),
    "VonMises": (lambda t: dist.VonMises(*t), [0.3, 1.5], (np.arange(64) / 32 * np.pi, np.pi / 32)),
    "ZeroInflated": (
        lambda t: dist.ZeroInflated(dist.Binomial(7, t[0]), t[1]),
        [0.2, 0.3],
        integers(8),
    ),
    "Hurdle": (lambda t: dist.Hurdle(dist.Poisson(t[0]), logits=t[1]), [1.5, 0.3], integers(60)),
    "Truncated": (lambda t: dist.Truncated(dist.Normal(*t), low=0), [-0.3, 1.5], HALF_LINE),
    "Truncated count": (lambda t: dist.Truncated(dist.Poisson(*t), low=1), [1.5], integers(60)),
}


@pytest.mark.parametrize("family", SUMMED)
def test_family_information_is_variance_of_its_score(family):
    distribution, theta, (x, weights) = SUMMED[family]

    @jax.jit
    def parts(theta):
        each = information.scores(lambda t: distribution(t).log_prob(x), theta)
        return information.expected(distribution, theta), each, distribution(theta).log_prob(x)

    actual, each, log_mass = map(np.asarray, parts(np.array(theta)))
    mass = weights * np.exp(log_mass)
    each, mass = each[mass > 0], mass[mass > 0]
    assert_allclose(actual, each.T * mass @ each, rtol=1e-8, atol=1e-10)


S = np.array([[2.0, 0.6], [0.6, 1.0]])
SIMULATED = {
    "cov": (
        lambda t: dist.MultivariateNormal(t[:2], square(t[2:])),
        [0, 1, 2, 0.6, 1],
        stats.multivariate_normal([0, 1], S),
    ),
    "precision": (
        lambda t: dist.MultivariateNormal(t[:2], precision=square(t[2:])),
        [0, 1, 2, 0.6, 1],
        stats.multivariate_normal([0, 1], np.linalg.inv(S)),
    ),
    "chol": (
        lambda t: dist.MultivariateNormal(t[:2], chol=jnp.tril(square(t[2:]))),
        [0, 1, 2, 0.6, 1],
        stats.multivariate_normal([0, 1], np.tril(S) @ np.triu(S)),
    ),
    "MultivariateStudentT": (
        lambda t: dist.MultivariateStudentT(t[0], t[1:3], square(t[3:])),
        [3, 0, 1, 2, 0.6, 1],
        stats.multivariate_t([0, 1], S, 3),
    ),
    "Dirichlet": (dist.Dirichlet, [2, 1.5, 3], stats.dirichlet([2, 1.5, 3])),
    "Multinomial": (
        lambda t: dist.Multinomial(6, jnp.append(t, 1 - t.sum())),
        [0.2, 0.5],
        stats.multinomial(6, [0.2, 0.5, 0.3]),
    ),
    "Wishart": (lambda t: dist.Wishart(t[0], square(t[1:])), [5, 2, 0.6, 1], stats.wishart(5, S)),
    "InverseWishart": (
        lambda t: dist.InverseWishart(t[0], square(t[1:])),
        [5, 2, 0.6, 1],
        stats.invwishart(5, S),
    ),
}


@pytest.mark.parametrize("family", SIMULATED)
def test_vector_family_information_is_variance_of_its_score(family):
    distribution, theta, reference = SIMULATED[family]

    @jax.jit
    def parts(theta, x):
        return information.expected(distribution, theta), information.scores(
            lambda t: distribution(t).log_prob(x), theta
        )

    actual, each = map(
        np.asarray, parts(np.array(theta, float), reference.rvs(20_000, random_state=0))
    )
    products = each[:, :, None] * each[:, None, :]
    assert np.all(abs(actual - products.mean(0)) < 4.5 * stats.sem(products))


def test_lkj_information_is_its_constant_curvature():
    def distribution(theta):
        return dist.LKJ(4, theta[0])

    def both(theta):
        observed = information.observed(lambda t: distribution(t).log_prob(np.eye(4)), theta)
        return information.expected(distribution, theta), observed

    assert_allclose(*jax.jit(both)(np.array([1.7])))


def test_pure_functions_compose_and_take_batches_of_directions():
    design = np.random.default_rng(0).normal(size=(9, 5))

    def log_det(theta, batch_size):
        matrix = information.expected(
            lambda t: dist.Poisson(log_rate=design @ t), theta, None, batch_size
        )
        return jnp.linalg.slogdet(matrix)[1]

    thetas = np.random.default_rng(1).normal(size=(2, 5)) / 3
    actual = jax.jit(jax.vmap(jax.grad(lambda theta: log_det(theta, 2))))(thetas)
    for theta, gradient in zip(thetas, actual, strict=True):
        weighted = design * np.exp(design @ theta / 2)[:, None]
        leverages = np.sum(np.linalg.qr(weighted)[0] ** 2, 1)
        assert_allclose(gradient, leverages @ design)


def test_simplex_and_matrix_vary_through_their_free_elements():
    model = jb.Model(
        {"p": dist.Flat(supports.simplex, 3), "S": dist.Flat(supports.positive_definite, (2, 2))},
        {"k": lambda p: dist.Categorical(p), "y": lambda S: dist.MultivariateNormal(0, S)},
    )
    data, p = {"k": [0, 1, 1, 2], "y": np.ones((5, 2))}, np.array([0.2, 0.3, 0.5])
    actual = jb.fisher_information(model, data, at={"p": p, "S": S})
    assert actual.labels == ["p[0]", "p[1]", "S[0, 0]", "S[1, 0]", "S[1, 1]"]
    inverse = np.linalg.inv(actual.matrix)
    assert_allclose(inverse[:2, :2], (np.diag(p) - np.outer(p, p))[:2, :2] / 4)
    assert_allclose(np.diag(inverse)[2:], np.array([2 * 4, 2 + 0.36, 2]) / 5)
    assert_allclose(jb.score(model, data, at={"p": p, "S": S})["p"], [5 - 2, 2 / 0.3 - 2, 0])


def test_masked_observations_carry_no_information():
    model = COUNTS.replace(
        likelihood={"x": lambda rate, seen: dist.Masked(dist.Poisson(rate), seen)}
    )
    data = {"x": [2, np.nan, 5], "seen": [True, False, True]}
    assert_allclose(jb.fisher_information(model, data, at={"rate": 4}).matrix, 2 / 4)
    assert_allclose(jb.fisher_information(model, data, at={"rate": 4}, per_observation=True), 1 / 4)


def test_expected_information_needs_no_observations():
    model = COUNTS.replace(likelihood={"x": lambda rate, days: dist.Poisson(rate * days)})
    assert_allclose(jb.fisher_information(model, {"days": [1, 2, 5]}, at={"rate": 4}).matrix, 2)


@pytest.mark.parametrize(
    "distribution",
    [
        lambda rate: dist.Uniform(0, rate),
        lambda rate: dist.Censored(dist.Exponential(rate), is_right=np.array([True, False])),
        lambda rate: dist.Mixture([0.5, 0.5], dist.Normal(rate * np.array([0, 1]), 1)),
        lambda rate: dist.Custom(lambda x: jnp.log(rate) - rate * x),
        lambda rate: dist.Truncated(dist.Normal(0, 1), high=rate),
        lambda rate: dist.Truncated(dist.OrderedLogistic(rate, [0.0, 1.0]), low=1),
    ],
)
def test_without_formula_error_points_to_the_observed_information(distribution):
    with pytest.raises(jb.Error, match='"observed"'):
        jb.fisher_information(
            COUNTS.replace(likelihood={"x": distribution}), {"x": [1, 2]}, at={"rate": 3}
        )


def test_infinite_degrees_of_freedom_and_dispersion_give_their_limits():
    def distributions(theta):
        return [dist.StudentT(np.inf, theta[0], 2.0), dist.NegativeBinomial(theta[1], np.inf)]

    actual = jax.jit(lambda theta: information.expected(distributions, theta))(np.array([0.0, 5.0]))
    assert_allclose(actual, np.diag([1 / 4, 1 / 5]))


def test_density_has_score_and_only_observed_information():
    density = jb.Density(lambda p: -jnp.sum(p["a"]["w"] ** 2), {"a": {"w": np.zeros(2)}})
    at = {"a": {"w": [1.0, 2.0]}}
    assert_allclose(jb.score(density, at=at)["a"]["w"], [-2, -4])
    assert_allclose(jb.fisher_information(density, at=at, kind="observed").matrix, 2 * np.eye(2))
    for kind in ("expected", "outer"):
        with pytest.raises(jb.Error, match='"observed"'):
            jb.fisher_information(density, at=at, kind=kind)


def test_invalid_arguments_are_named_in_error():
    with pytest.raises(jb.InputError, match="kind must be one of"):
        jb.fisher_information(COUNTS, {"x": X}, at={"rate": 3}, kind="sandwich")
    with pytest.raises(jb.InputError, match="Did you mean 'rate'"):
        jb.fisher_information(COUNTS, {"x": X}, at={"rate": 3})["rate", "rat"]
    with pytest.raises(jb.InputError, match="no likelihood"):
        jb.score(jb.Model(COUNTS.prior), at={"rate": 3})


def test_chain_rule_through_family_gives_same_hessian():
    y, seen = np.array([0.5, np.nan, 2.0, 3.0]), np.array([True, False, True, True])

    def distribution(t):
        weibull = dist.Weibull(t[0] ** 2, jnp.exp(t[0] + t[1] * np.arange(4)))
        return dist.Masked(dist.Censored(weibull, is_right=y > 1), seen)

    def both(theta):
        chained = information.expansion(lambda t: second_order_log_prob(distribution(t), y), theta)
        return chained, information.expansion(lambda t: distribution(t).log_prob(y), theta)

    for chained, direct in zip(*jax.jit(both)(np.array([1.2, -0.3])), strict=True):
        assert_allclose(chained, direct, equal_nan=False)


@pytest.mark.parametrize("call", [jb.log_likelihood, jb.score, jb.fisher_information])
def test_negative_scale_is_reported_when_it_depends_on_parameter(call):
    model = jb.Model({"s": dist.HalfNormal(1)}, {"y": lambda s, size: dist.Normal(0, s * size)})
    with pytest.raises(jb.InputError, match=r"In 'y', scale\[1\] is -6.0, but must be positive"):
        call(model, {"y": [0.1, 0.2, 0.3], "size": [1.0, -3.0, 1.0]}, at={"s": 2})
