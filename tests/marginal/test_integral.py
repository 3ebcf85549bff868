"""Marginal densities and their derivatives, against closed forms and numerical integration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist


def compute_log_likelihood(model, names, data, node_count=None, **values):
    marginal = jb.marginalize_parameters(model, names, node_count)
    return jb.log_likelihood(marginal, data, at=values)


def get_method(model, names, data, node_count=None):
    return jb.build_log_density(jb.marginalize_parameters(model, names, node_count), data).method


def test_restricted_likelihood_of_crossed_effects_has_exact_derivatives():
    rng = np.random.default_rng(0)
    a, b, x = np.arange(120) // 2, rng.integers(0, 7, 120), rng.normal(size=(120, 2))
    y = rng.normal(size=120) + rng.normal(size=60)[a]
    model = jb.Model(
        prior={
            "scales": dist.Flat(jb.supports.positive, 3),
            "beta": dist.Flat(shape=2),
            "u": lambda scales: dist.Normal(0, scales[0]).expand(60),
            "z": dist.Normal(0, 1).expand(7),
        },
        likelihood={
            "y": lambda beta, u, z, scales, x, a, b: dist.Normal(
                x @ beta + u[a] + scales[1] * z[b], scales[2]
            )
        },
    )
    marginal = jb.marginalize_parameters(model, ["beta", "u", "z"])
    density = jb.build_log_density(marginal, {"y": y, "x": x, "a": a, "b": b})

    def compute_expected(position):
        parts = np.array([a == a[:, None], b == b[:, None], np.eye(120)], float)
        precision = jnp.linalg.inv(jnp.tensordot(jnp.exp(2 * position), parts, 1))
        information = x.T @ precision @ x
        residual = y - x @ jnp.linalg.solve(information, x.T @ precision @ y)
        determinants = jnp.linalg.slogdet(precision)[1] - jnp.linalg.slogdet(information)[1]
        return (determinants - residual @ precision @ residual - 118 * np.log(2 * np.pi)) / 2

    def expand(function):
        gradient = jax.value_and_grad(function)
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (jnp.array([1.0, -2, 0.5]),)))(position)

    position = np.array([0.3, -0.5, 0.1])
    actual, expected = expand(density.compute_log_likelihood), expand(compute_expected)
    assert "exact" in density.method
    assert density.rule.structure.dense_names == ("beta",)
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-9)


def test_series_prior_is_split_into_a_band():
    y = np.random.default_rng(0).normal(size=200).cumsum()
    model = jb.Model(
        prior={
            "scale": dist.HalfNormal(1),
            "state": lambda scale: dist.Markov(
                dist.Normal(0, 2), lambda previous: dist.Normal(previous, scale), step_count=200
            ),
        },
        likelihood={"y": lambda state: dist.Normal(state, 1)},
    )
    density = jb.build_log_density(jb.marginalize_parameters(model, "state"), {"y": y})
    covariance = 4 + 0.49 * np.minimum.outer(np.arange(200), np.arange(200)) + np.eye(200)
    expected = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert jb.log_likelihood(density, at={"scale": 0.7}) == pytest.approx(expected, rel=1e-10)
    assert "exact" in density.method
    assert not density.rule.structure.dense_names
    assert not len(density.rule.structure.elimination.core)


def test_centered_multivariate_effects_are_exact_blocks():
    y, covariance = np.random.default_rng(0).normal(size=(30, 2)), np.array([[2, 0.5], [0.5, 1]])
    model = jb.Model(
        prior={
            "mu": dist.Normal(0, 1).expand(2),
            "u": lambda mu: dist.MultivariateNormal(mu, covariance).expand(30),
        },
        likelihood={"y": lambda u: dist.Normal(u, 1)},
    )
    density = jb.build_log_density(jb.marginalize_parameters(model, "u"), {"y": y})
    expected = stats.multivariate_normal([1, 2], covariance + np.eye(2)).logpdf(y).sum()
    assert jb.log_likelihood(density, at={"mu": [1, 2]}) == pytest.approx(expected)
    assert "exact" in density.method
    assert not density.rule.structure.dense_names


def test_hyperparameter_is_marginalized_below_a_remaining_prior():
    model = jb.Model(
        prior={"mu": dist.Normal(0, 2), "theta": lambda mu: dist.Normal(mu, 1).expand(3)},
        likelihood={"y": lambda theta: dist.Normal(theta, 1)},
    )
    y, theta = np.array([0.5, 1, 3]), np.array([0.1, 0.7, 2])
    density = jb.build_log_density(jb.marginalize_parameters(model, "mu"), {"y": y})
    prior = stats.multivariate_normal(cov=4 + np.eye(3)).logpdf(theta)
    assert density(theta) == pytest.approx(prior + stats.norm(theta).logpdf(y).sum())


COUNTS = np.array([0, 3, 1, 7, 2, 0, 12, 4])
GAMMA_POISSON = jb.Model(
    prior={"shape": dist.Exponential(1), "rate": lambda shape: dist.Gamma(shape, 0.5).expand(8)},
    likelihood={"y": lambda rate: dist.Poisson(rate)},
)


@pytest.mark.parametrize("node_count", [1, 60])
def test_gamma_poisson_has_closed_form_derivatives(node_count):
    """In log(rate), Laplace's method replaces Γ(a) by Stirling's formula."""
    marginal = jb.marginalize_parameters(GAMMA_POISSON, "rate", node_count)
    density = jb.build_log_density(marginal, {"y": COUNTS})

    def compute_expected(position):
        shape, gammaln = jnp.exp(position[0]), jax.scipy.special.gammaln
        a = shape + COUNTS
        stirling = (a - 0.5) * jnp.log(a) - a + np.log(2 * np.pi) / 2
        integral = (stirling if node_count == 1 else gammaln(a)) - a * np.log(1.5)
        return jnp.sum(integral + shape * np.log(0.5) - gammaln(shape) - gammaln(COUNTS + 1.0))

    def expand(function):
        position = jnp.array([1.2])
        return jax.jit(lambda x: jax.jvp(jax.value_and_grad(function), (x,), (x,)))(position)

    actual, expected = expand(density.compute_log_likelihood), expand(compute_expected)
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-6)


def test_quadrature_over_blocks_of_unequal_sizes():
    first, second = np.array([0, 0, 2, 2]), np.array([1, 1, 2, 2])
    y, x = np.array([1, 0, 4, 2]), np.array([1.0, -0.5, 0.2, 0.4])
    model = jb.Model(
        prior={"z": dist.Normal(0, 1).expand(3)},
        likelihood={"y": lambda z, x: dist.Poisson(jnp.exp(z[first] + x * z[second]))},
    )
    grid = np.linspace(-8, 8, 401)
    u, v = grid[:, None, None], grid[:, None]
    pair = stats.poisson(np.exp(u + x[:2] * v)).pmf(y[:2]).prod(-1) * stats.norm.pdf(grid)
    single = stats.poisson(np.exp(v + x[2:] * v)).pmf(y[2:]).prod(-1)
    expected = sum(
        np.log(integrate.trapezoid(f * stats.norm.pdf(grid), grid))
        for f in (integrate.trapezoid(pair, grid), single)
    )
    data = {"y": y, "x": x}
    assert compute_log_likelihood(model, "z", data, 25) == pytest.approx(expected, abs=1e-7)
    assert "quadrature with 9 nodes" in get_method(model, "z", data)


def test_mode_is_found_where_the_integrand_is_not_concave():
    y = np.array([-9.0, 0.3, 14.0])
    model = jb.Model(
        prior={"z": dist.Normal(0, 10).expand(3)},
        likelihood={"y": lambda z: dist.StudentT(8, z, 1)},
    )
    grid = np.linspace(-60, 60, 4001)
    density = stats.t(8, grid).pdf(y[:, None]) * stats.norm(0, 10).pdf(grid)
    expected = np.log(integrate.trapezoid(density, grid)).sum()
    assert compute_log_likelihood(model, "z", {"y": y}, 60) == pytest.approx(expected, abs=1e-4)


def test_coupled_discrete_parameters_with_unequal_ranges():
    trials, y = np.array([1, 3, 2, 4]), np.array([0.5, 2.0, 3.5])
    first, second = np.array([0, 1, 3]), np.array([1, 2, 3])
    model = jb.Model(
        prior={"p": dist.Beta(1, 1), "k": lambda p, trials: dist.Binomial(trials, p)},
        likelihood={"y": lambda k: dist.Normal(k[first] + k[second], 1)},
    )
    states = np.array(list(itertools.product(*map(range, trials + 1))))
    terms = stats.binom(trials, 0.3).logpmf(states).sum(1)
    terms += stats.norm(states[:, first] + states[:, second]).logpdf(y).sum(1)
    actual = compute_log_likelihood(model, "k", {"y": y, "trials": trials}, p=0.3)
    assert actual == pytest.approx(special.logsumexp(terms))


def test_discrete_effects_are_summed_inside_continuous_ones():
    y, group = np.array([0.2, 2.5, 1.0, -1.0, 3.0, 0.0]), np.arange(6) // 2
    model = jb.Model(
        prior={"u": dist.Normal(0, 1).expand(3), "k": dist.Bernoulli(0.3).expand(6)},
        likelihood={"y": lambda u, k, group: dist.Normal(u[group] + 2 * k, 1)},
    )
    states = np.array(list(itertools.product([0, 1], [0, 1])))
    densities = stats.multivariate_normal(cov=1 + np.eye(2)).pdf(y.reshape(3, 1, 2) - 2 * states)
    expected = np.log(densities @ stats.bernoulli(0.3).pmf(states).prod(1)).sum()
    data = {"y": y, "group": group}
    assert compute_log_likelihood(model, ["u", "k"], data, 60) == pytest.approx(expected, abs=1e-5)
    assert get_method(model, ["u", "k"], data).startswith("k by exact enumeration; u by adaptive")


def test_other_groups_get_a_new_plan_or_nan():
    model = jb.Model(
        prior={"mu": dist.Normal(0, 1), "u": lambda mu: dist.Normal(mu, 1).expand(3)},
        likelihood={"y": lambda u, group: dist.Normal(u[group], 1)},
    )
    y, old, new = np.arange(4.0), np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1])
    density = jb.build_log_density(jb.marginalize_parameters(model, "u"), {"y": y, "group": old})

    def compute_expected(y, group):
        return stats.multivariate_normal(cov=np.eye(4) + (group == group[:, None])).logpdf(y)

    def evaluate(changes):
        return density.replace_data(changes).compute_log_likelihood(np.zeros(1))

    assert evaluate({"group": new}) == pytest.approx(compute_expected(y, new))
    assert jax.jit(evaluate)({"y": -2 * y}) == pytest.approx(compute_expected(-2 * y, old))
    assert np.isnan(jax.jit(evaluate)({"group": new}))


@pytest.mark.parametrize(
    ("prior", "node_count", "message"),
    [
        (dist.Poisson(2).expand(30), None, "infinitely many"),
        (dist.Bernoulli(0.5).expand(30), None, "30 elements are coupled"),
        (dist.Laplace(0, 1).expand(30), 5, "block of 30"),
    ],
)
def test_intractable_integrals_raise(prior, node_count, message):
    model = jb.Model({"z": prior}, {"y": lambda z: dist.Normal(z.sum(), 1)})
    with pytest.raises(jb.InputError, match=message):
        get_method(model, "z", {"y": 1.0}, node_count)


@pytest.mark.parametrize(
    "build",
    [
        lambda z: dist.Binomial(50, logits=z),
        lambda z: dist.NegativeBinomial(mean=jnp.exp(z), dispersion=2.0),
        lambda z: dist.ZeroInflated(dist.Poisson(log_rate=z), logits=z),
        lambda z: dist.BetaBinomial(9, jnp.exp(z), jnp.exp(-z)),
        lambda z: dist.Truncated(dist.Gamma(2, jnp.exp(z)), 0.5),
        lambda z: dist.Categorical(logits=z[:, None] * np.arange(3)),
    ],
)
def test_families_keep_scalar_effects_independent(build):
    model = jb.Model({"z": dist.Normal(0, 1).expand(20)}, {"y": lambda z: build(z)})
    assert "quadrature with 15 nodes" in get_method(model, "z", {"y": np.ones(20)})


def test_invalid_arguments_raise():
    with pytest.raises(jb.InputError, match="Did you mean 'rate'"):
        jb.marginalize_parameters(GAMMA_POISSON, "rates")
    with pytest.raises(jb.InputError, match="node_count"):
        jb.marginalize_parameters(GAMMA_POISSON, "rate", 0)
