import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

COUNTS = jb.Model(
    {"rate": lambda a, b: dist.Gamma(a, b)},
    {"x": lambda rate: dist.Poisson(rate)},
    derived={"wait": lambda rate: 1 / rate, "bump": lambda rate: (rate - 3) ** 2},
)
COUNTS_DATA = {"a": 2.0, "b": 1.0, "x": np.random.default_rng(0).poisson(3, 20)}
STUDENT = jb.Model({"x": lambda df, loc, scale: dist.StudentT(df, loc, scale)})
NORMAL = jb.Model(
    {"v": dist.InverseGamma(2, 3), "mu": lambda v: dist.Normal(1, jnp.sqrt(v / 0.5))},
    {"y": lambda mu, v: dist.Normal(mu, jnp.sqrt(v))},
)
PAIR = jb.Model({"x": lambda at, sd: dist.Mixture([0.3, 0.7], dist.Normal(at, sd))})
EDGES = jb.Model({"p": lambda a, b: dist.Beta(a, b)})


def compute_gamma_poisson_posterior(a, b, x):
    """The exact posterior and log evidence."""
    shape, rate = a + x.sum(), b + len(x)
    log_z = special.gammaln(shape) - shape * np.log(rate) + a * np.log(b) - special.gammaln(a)
    return stats.gamma(shape, scale=1 / rate), log_z - special.gammaln(x + 1).sum()


def assert_covers(actual, error, expected, max_error):
    assert np.all(abs(actual - expected) <= error + 1e-13 * (1 + abs(expected)))
    assert np.all(error < max_error)


def test_reported_error_bounds_gamma_poisson():
    rng = np.random.default_rng(1)
    for a, b, rate in np.exp(rng.uniform([-2, -3, -4], [3, 2, 4], (60, 3))):
        data = {"a": a, "b": b, "x": rng.poisson(rate, 20)}
        posterior, log_z = compute_gamma_poisson_posterior(**data)
        result = jb.quadrature(COUNTS, data)
        assert abs(result.log_evidence - log_z) < 1e-10
        assert_covers(result.log_evidence, result.error, log_z, 1e-10)
        assert_covers(result.mean["rate"], result.mean_error["rate"], posterior.mean(), 1e-9)
        assert_covers(result.sd["rate"], result.sd_error["rate"], posterior.std(), 1e-9)


def test_reported_error_bounds_normal_mean_and_variance():
    rng = np.random.default_rng(2)
    for loc, scale in zip(rng.normal(0, 30, 25), np.exp(rng.normal(0, 2, 25)), strict=True):
        y = rng.normal(loc, scale, 3)
        marginal = stats.multivariate_t(np.ones(3), 3 / 2 * (np.eye(3) + 2), df=4)
        result = jb.quadrature(NORMAL, {"y": y})
        assert_covers(result.log_evidence, result.error, marginal.logpdf(y), 1e-8)
        assert_covers(result.mean["mu"], result.mean_error["mu"], (0.5 + y.sum()) / 3.5, 1e-5)


def test_marginals_of_a_mean_and_a_variance():
    y = np.array([0.3, 2.9, 4.0])
    mean, shape = (0.5 + y.sum()) / 3.5, 3.5
    scale = 3 + (y @ y + 0.5 - 3.5 * mean**2) / 2
    result = jb.quadrature(NORMAL, {"y": y})
    student = stats.t(2 * shape, mean, np.sqrt(scale / shape / 3.5))
    for name, law in {"mu": student, "v": stats.invgamma(shape, scale=scale)}.items():
        curve = result.marginal(name)
        assert_covers(curve.density, curve.error, law.pdf(curve.values), 1e-7)
        assert law.cdf(curve.values[0]) < 1e-4 > law.sf(curve.values[-1])
    assert_allclose(result.summary().loc["mu", ["mean", "sd"]], [mean, student.std()], 1e-8)


def test_expectations_and_derived_values():
    result, posterior = (
        jb.quadrature(COUNTS, COUNTS_DATA),
        compute_gamma_poisson_posterior(**COUNTS_DATA)[0],
    )
    assert_covers(*result.expectation(lambda rate: rate > 3), posterior.sf(3), 1e-11)
    powers = result.expectation(lambda wait: wait ** -np.arange(40.0).reshape(2, 20))
    exact = special.poch(posterior.args[0], np.arange(40)) / 21.0 ** np.arange(40)
    assert_allclose(powers.value, exact.reshape(2, 20), 1e-10)
    wait = stats.invgamma(posterior.args[0], scale=21)
    assert result.mean["wait"] == pytest.approx(wait.mean(), rel=1e-11)
    assert_allclose(result.marginal("wait", [-1, 0.3, 0.9]).density, wait.pdf([-1, 0.3, 0.9]), 1e-9)
    with pytest.raises(jb.Error, match="'bump' always rises"):
        result.marginal("bump")
    with pytest.raises(jb.InputError, match="Did you mean 'rate'"):
        result.expectation(lambda rat: rat)
    with pytest.raises(jb.InputError, match="Did you mean 'rate'"):
        result.mean["rat"]


def test_coal(shared):
    folder = shared / "reference" / "classical"
    reference = json.loads((folder / "coal.json").read_text())
    model = jb.Model(
        {
            "rate_early": dist.Gamma(1, 1),
            "rate_late": dist.Gamma(1, 1),
            "k": dist.DiscreteUniform(1, 111),
        },
        {
            "disasters": lambda year, k, rate_early, rate_late: dist.Poisson(
                jnp.where(year <= 1850 + k, rate_early, rate_late)
            )
        },
    )
    result = jb.quadrature(model, pd.read_csv(folder / "coal.csv"))
    assert result.log_evidence == pytest.approx(reference["log_marginal_likelihood"], abs=1e-7)
    for name, moments in reference["posterior"].items():
        assert_allclose([result.mean[name], result.sd[name]], list(moments.values()), 1e-9)
    assert_allclose(result.marginal("k").density, reference["probability_of_k_1_to_111"], atol=1e-9)


def test_a_range_may_depend_on_another_discrete_parameter():
    model = jb.Model(
        {"k": lambda n: dist.Binomial(n, 0.3).expand(2), "n": dist.DiscreteUniform(1, 5)}
    )
    result = jb.quadrature(model)
    assert result.log_evidence == pytest.approx(0, abs=1e-13)
    exact = stats.binom.pmf(np.arange(7)[:, None], np.arange(1, 6), 0.3).mean(1)
    assert_allclose(result.marginal("k[1]", np.arange(7)).density, exact, 1e-12)
    with pytest.raises(jb.InputError, match=r"one element of 'k': k\[0\], k\[1\]"):
        result.marginal("k")


def test_a_simplex():
    result = jb.quadrature(jb.Model({"p": dist.Dirichlet([2.0, 3, 4])}))
    assert_covers(result.log_evidence, result.error, 0, 1e-8)
    curve = result.marginal("p[2]", [0.1, 0.5, 0.9])
    assert_covers(curve.density, curve.error, stats.beta(4, 5).pdf(curve.values), 1e-7)


def test_a_mass_far_from_the_start_is_found():
    density = jb.Density(dist.Normal(116, 3.81).log_prob, 1.0, {"x": supports.positive})
    assert jb.quadrature(density).log_evidence == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("loc, scale", [(0, 1e-6), (1234.5, 1e-6), (-1e9, 1), (3, 1e8)])
def test_any_location_and_scale(loc, scale):
    result = jb.quadrature(STUDENT, {"df": 30.0, "loc": float(loc), "scale": float(scale)})
    assert_covers(result.log_evidence, result.error, 0, 1e-5)
    assert_covers(result.sd["x"], result.sd_error["x"], scale * np.sqrt(30 / 28), 1e-5 * scale)


def test_posterior_narrower_than_rounding_raises():
    with pytest.raises(jb.Error, match="Rounding error swamps"):
        jb.quadrature(STUDENT, {"df": 30.0, "loc": 1e9, "scale": 1e-8})


def test_undefined_moments_are_nonfinite():
    cauchy, two = (
        jb.quadrature(STUDENT, {"df": df, "loc": 1.0, "scale": 1.0}) for df in (1.0, 2.0)
    )
    assert_covers(cauchy.log_evidence, cauchy.error, 0, 1e-11)
    assert np.isnan([cauchy.mean["x"], cauchy.sd["x"]]).all()
    assert (two.mean["x"], two.sd["x"]) == (pytest.approx(1), np.inf)
    assert two.expectation(lambda x: jnp.exp(x)).value == np.inf


@pytest.mark.parametrize(
    "at, sd", [([-6, 6], [1, 1]), ([-6, 6], [0.01, 0.01]), ([0, 1], [1e-4, 3])]
)
def test_every_mode_is_integrated(at, sd):
    result = jb.quadrature(PAIR, {"at": np.array(at, float), "sd": np.array(sd, float)})
    assert_covers(result.log_evidence, result.error, 0, 1e-10)
    assert result.mean["x"] == pytest.approx(np.dot([0.3, 0.7], at))


def test_a_likelihood_that_jumps_at_the_mode():
    model = jb.Model({"top": dist.Gamma(4, 1)}, {"y": lambda top: dist.Uniform(0, top)})
    result = jb.quadrature(model, {"y": [1, 2, 3.3]})
    assert_covers(result.log_evidence, result.error, -3.3 - np.log(6), 1e-11)


def test_a_proper_density_without_a_mode():
    model = jb.Model({"tau": dist.HalfNormal(1), "x": lambda tau: dist.Normal(0, tau).expand(2)})
    with pytest.warns(jb.ConvergenceWarning, match="stopped at a relative error"):
        result = jb.quadrature(model, tolerance=1e-9)
    assert_covers(result.log_evidence, result.error, 0, 1e-2)


def test_mass_that_rounds_onto_a_bound_is_counted_as_error():
    result = jb.quadrature(EDGES, {"a": 0.5, "b": 0.5})
    assert 1e-10 < abs(result.log_evidence) < result.error < 1e-6
    with pytest.raises(jb.Error, match="beyond the reach of floating-point"):
        jb.quadrature(EDGES, {"a": 3.0, "b": 0.01})


FLAT = {"a": dist.Flat(), "b": dist.Flat()}
IMPROPER = {
    "sigmoid": jb.Density(jax.nn.log_sigmoid, 0.0),
    "low plateau": jb.Density(lambda x: jnp.logaddexp(-(x**2), -500), 0.0),
    "1/x": jb.Density(lambda x: -jnp.log1p(x), 1.0, {"x": supports.positive}),
    "sum": jb.Model(FLAT, {"y": lambda a, b: dist.Normal(a + b, 1)}),
    "product": jb.Model(FLAT, {"y": lambda a, b: dist.Normal(a * b, 1)}),
}


@pytest.mark.parametrize("model", IMPROPER.values(), ids=IMPROPER)
def test_improper_posterior_raises(model):
    with pytest.raises(jb.Error, match="improper"):
        jb.quadrature(model, {"y": [1.0, 2.0]} if isinstance(model, jb.Model) else None)


def test_a_flat_prior_gives_moments_but_no_evidence():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(mu, 1)})
    result = jb.quadrature(model, {"y": [1000.0]})
    assert_allclose(
        [result.mean["mu"], result.sd["mu"], np.exp(result.log_normaliser)], [1e3, 1, 1]
    )
    with pytest.raises(jb.Error, match="distribution of mu is improper"):
        _ = result.log_evidence


@pytest.mark.parametrize(
    "prior, message",
    [
        ({"x": dist.Normal(0, 1).expand(5)}, "up to 4 continuous dimensions"),
        ({"n": dist.Poisson(3)}, "'n' has infinitely many"),
        ({"z": dist.Bernoulli(0.5).expand(2000)}, "at most 1,048,576"),
        (
            {"a": dist.Gamma(2, 1), "k": lambda a: dist.DiscreteUniform(0, jnp.ceil(a))},
            "'k' depends on a continuous",
        ),
    ],
)
def test_limits_raise_input_error(prior, message):
    with pytest.raises(jb.InputError, match=message):
        jb.quadrature(jb.Model(prior))
