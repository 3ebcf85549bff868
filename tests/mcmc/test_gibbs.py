"""Gibbs sampling against exact posteriors."""

import gc
import itertools
import json
import weakref
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxbayes as jb
from benchmarks import classical
from jaxbayes import distributions as dist
from jaxbayes.mcmc.parameterizations import build_constrained_density

COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"x": lambda rate: dist.Poisson(rate)})
X = {"x": np.array([3, 1, 4, 1])}


def compute_moments(grid, log_p):
    """The mean and sd of values on a grid, under an unnormalised log density."""
    p = special.softmax(log_p)
    mean = np.sum(p * grid)
    return mean, np.sum(p * (grid - mean) ** 2) ** 0.5


def get_reference_variables(name, d):
    if name == "pumps":
        thetas = {f"theta[{i + 1}]": d["theta"][..., i] for i in range(10)}
        return {"alpha": d["alpha"], "beta": d["beta"], **thetas}
    if name == "coal":
        return {"rate_early": d["early"], "rate_late": d["late"], "k": d["k"]}
    if name == "rats":
        sigmas = {
            k.replace("tau", "sigma").replace("_", "."): d[k] ** -0.5 for k in d if "tau" in k
        }
        means = {"alpha.c": d["alpha_c"], "beta.c": d["beta_c"]}
        return {"alpha0": d["alpha_c"] - 22 * d["beta_c"], **means, **sigmas}
    S = {f"Sigma[{i + 1},{j + 1}]": d["Sigma"][..., i, j] for i, j in [(0, 0), (0, 1), (1, 1)]}
    correlation = S["Sigma[1,2]"] / np.sqrt(S["Sigma[1,1]"] * S["Sigma[2,2]"])
    means = {f"mu.beta[{i + 1}]": d["mu"][..., i] for i in range(2)}
    return {"sigma": d["tau"] ** -0.5, "correlation": correlation, **means, **S}


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, jb.Gibbs()) for name in ("pumps", "rats", "birats", "coal")), ("coal", None)],
)
def test_classical_examples(name, method, shared, assert_moments):
    reference = json.loads((shared / "reference" / "classical" / f"{name}.json").read_text())
    for seed in range(3):
        draws = jb.sample(
            classical.MODELS[name], classical.load(name), seed=seed, method=method, draws=4000
        )
        actual = get_reference_variables(name, draws)
        for variable, truth in reference["posterior"].items():
            assert_moments(actual[variable], truth["mean"], truth["sd"])


def test_plan_lists_updates_and_reasons():
    plan = jb.Gibbs().plan(classical.MODELS["pumps"], classical.load("pumps"))
    assert str(plan).splitlines() == [
        "variable  update       why",
        "theta     exact gamma  conjugate to failures",
        "beta      exact gamma  conjugate to theta",
        "alpha     slice        the shape of the Gamma theta is not conjugate",
    ]
    plan = jb.Gibbs().plan(classical.MODELS["mixture"], classical.load("mixture"))
    assert [step.update for step in plan] == [
        *("exact normal", "exact gamma", "exact Dirichlet", "enumeration, in parallel")
    ]


def test_nearly_conjugate_models_are_not_drawn_exactly(assert_moments):
    model = jb.Model(
        prior={"a": dist.Normal(0, 2), "b": dist.Normal(0.5, 1).expand(2), "c": dist.Gamma(3, 2)},
        likelihood={
            "clipped": lambda a: dist.Normal(jnp.clip(a, -1, 1), 1),
            "crossed": lambda b: dist.Normal(b[0] + b[1] + 0.5 * b[0] * b[1], 1),
            "both": lambda c: dist.Normal(c, c**-0.5),
        },
    )
    data = {"clipped": 1.5, "crossed": 1.0, "both": 2.0}
    draws = jb.sample(model, data, seed=0, method=jb.Gibbs(), draws=4000)
    u, c, normal = np.linspace(-12, 12, 1201), np.linspace(0.005, 12, 1200), stats.norm.logpdf
    v = u[:, None]
    assert_moments(draws["a"], *compute_moments(u, normal(u, 0, 2) + normal(1.5, u.clip(-1, 1))))
    assert_moments(
        draws["b"],
        *compute_moments(u, normal(u, 0.5) + normal(v, 0.5) + normal(1, u + v + u * v / 2)),
    )
    assert_moments(
        draws["c"], *compute_moments(c, stats.gamma.logpdf(c, 3, scale=0.5) + normal(2, c, c**-0.5))
    )


def test_intercept_and_a_slope_are_drawn_together(assert_moments):
    prior = {"a": dist.Flat(), "b": dist.Flat(), "sigma": dist.Flat(jb.supports.positive)}
    model = jb.Model(prior, {"y": lambda a, b, x, sigma: dist.Normal(a + b * x, sigma)})
    x = np.arange(2000.0, 2020.0)
    y = np.random.default_rng(0).normal(0.3 * x)
    draws, line = (
        jb.sample(model, {"x": x, "y": y}, seed=0, method=jb.Gibbs()),
        stats.linregress(x, y),
    )
    assert_moments(draws["b"], line.slope, line.stderr * (18 / 15) ** 0.5)
    assert_moments(draws["sigma"] ** -2, 17 / np.sum((y - line.intercept - line.slope * x) ** 2))


def test_labels_that_are_independent_and_labels_that_are_not(assert_moments):
    model = jb.Model(
        prior={
            "z": dist.Categorical([0.2, 0.5, 0.3]).expand(3),
            "on": dist.Bernoulli(0.4).expand(3),
        },
        likelihood={
            "rating": lambda z, item: dist.Normal(z[item], 1),
            "total": lambda on, size: dist.Normal(on @ size, 1),
        },
    )
    rating, item, size = (
        np.array([0.1, 2.0, 1.2, 1.9]),
        np.array([0, 2, 0, 2]),
        np.array([1.0, 2, 3]),
    )
    data = {"rating": rating, "item": item, "total": 3.2, "size": size}
    plan, draws = jb.Gibbs().plan(model, data), jb.sample(model, data, seed=0, draws=3000)
    assert (plan["z"].update, plan["on"].update) == (
        "enumeration, in parallel",
        "enumeration, in turn",
    )
    z, on = (np.array(list(itertools.product(range(n), repeat=3))) for n in (3, 2))
    p = special.softmax(
        np.log([0.2, 0.5, 0.3])[z].sum(1) + stats.norm.logpdf(rating, z[:, item]).sum(1)
    )
    assert_moments(draws["z"], p @ z)
    p = special.softmax(stats.bernoulli.logpmf(on, 0.4).sum(1) + stats.norm.logpdf(3.2, on @ size))
    assert_moments(draws["on"], p @ on)


def test_integers_with_wide_or_moving_ranges(assert_moments):
    model = jb.Model(
        prior={
            "n": dist.Poisson(5000.0),
            "first": dist.DiscreteUniform(0, 5),
            "second": lambda first, last: dist.DiscreteUniform(first + 1, last[0]),
        },
        likelihood={
            "seen": lambda n: dist.Binomial(n, 0.1),
            "y": lambda second: dist.Normal(second, 2),
        },
    )
    draws = jb.sample(model, {"seen": 480, "y": 4.0, "last": [9]}, seed=0, draws=3000)
    assert_moments(draws["n"], 480 + 4500, 4500**0.5)
    first, second = np.meshgrid(np.arange(6), np.arange(10))
    log_p = np.where(second > first, stats.norm.logpdf(4, second, 2) - np.log(9 - first), -np.inf)
    assert_moments(draws["second"], *compute_moments(second, log_p))


def test_independent_elements_are_sliced_in_parallel(assert_moments):
    model = jb.Model(
        {"s": dist.LogNormal(0, 1).expand(3)}, {"x": lambda s, g, t: dist.Poisson(t * s[g])}
    )
    data = {
        "x": np.array([0, 90000, 3, 2]),
        "g": np.array([0, 1, 2, 2]),
        "t": np.array([1, 1e5, 1, 1]),
    }
    assert jb.Gibbs().plan(model, data)["s"].update == "slice, in parallel"
    draws, u = jb.sample(model, data, seed=0, method=jb.Gibbs()), np.linspace(-7, 5, 24001)
    for k, (count, exposure) in enumerate([(0, 1), (90000, 1e5), (5, 2)]):
        log_p = -(u**2) / 2 + count * u - exposure * np.exp(u)
        assert_moments(np.log(draws["s"][..., k]), *compute_moments(u, log_p))


def test_every_kind_of_block(assert_moments):
    """Each normal variable is correlated with the next, so that stale values would show."""
    names = "abcdefgh"
    prior = {"a": dist.Normal(1, 1)}
    for before, name in itertools.pairwise(names):
        prior[name] = jb.bind(lambda x: dist.Normal(0.6 * x + 0.4, 0.8), x=before)
    blocks = {
        "a": lambda b: dist.Normal(0.6 * b + 0.4, 0.8),
        "b": jb.Metropolis(),
        "c": jb.Metropolis(
            lambda key, now: {"c": now["c"] + jax.random.normal(key)}, symmetric=True
        ),
        "d": jb.Independence(),
        "e": jb.Independence(dist.Cauchy(0, 2)),
        ("f", "g"): jb.HMC(),
        "h": jb.kernels.RandomWalk(),
    }
    draws = jb.sample(jb.Model(prior), seed=0, method=jb.Gibbs(blocks), draws=2000, thin=3)
    for before, name in itertools.pairwise(names):
        assert_moments(draws[name], 1, 1)
        assert_moments((draws[name] - 1) * (draws[before] - 1), 0.6)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: dist.Gamma(1.999 + x.sum(), 1 + len(x)),
        lambda x: dist.Truncated(dist.Gamma(2 + x.sum(), 1 + len(x)), low=1),
    ],
)
def test_wrong_conditional_raises_input_error(wrong):
    with pytest.raises(jb.InputError, match="not the one that the model implies"):
        jb.sample(COUNTS, X, seed=0, method=jb.Gibbs({"rate": wrong}))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"rat": jb.Slice()}, "Did you mean 'rate'"),
        ({"rate": jb.Slice(), ("rate",): jb.NUTS()}, "twice"),
        ({"rate": jb.NUTS}, "must be a method"),
        ({"rate": lambda y: dist.Gamma(y, 1)}, "needs 'y'"),
        ({"rate": lambda x: x.mean()}, "must return a distribution"),
        ({"rate": lambda x: dist.Gamma(x, 1)}, r"has shape \(4,\)"),
        ({"rate": lambda x: dist.Poisson(1)}, "must be continuous"),
    ],
)
def test_invalid_blocks(blocks, message):
    with pytest.raises(jb.InputError, match=message):
        jb.sample(COUNTS, X, seed=0, method=jb.Gibbs(blocks))


def test_discrete_parameters_that_a_block_cannot_move():
    with pytest.raises(jb.InputError, match="NUTS cannot move the discrete k"):
        jb.Gibbs({"k": jb.NUTS()}).plan(jb.Model({"k": dist.Poisson(1)}))
    with pytest.raises(jb.InputError, match="fixed total"):
        jb.Gibbs().plan(jb.Model({"k": dist.Multinomial(3, [0.5, 0.5])}))


def test_new_data_do_not_recompile(caplog, assert_moments):
    model = COUNTS.replace()
    first = jb.sample(model, X, seed=0, method=jb.Gibbs())["rate"]
    with jax.log_compiles():
        other = jb.sample(model, {"x": X["x"] + 5}, seed=1, method=jb.Gibbs(), draws=1500)["rate"]
        again = jb.sample(model, X, seed=0, method=jb.Gibbs())["rate"]
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert np.array_equal(first, again)
    assert_moments(other, 31 / 5, 31**0.5 / 5)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_weakly_determined_hierarchy_mixes_through_its_funnel(assert_moments):
    model = jb.Model(
        prior={
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
            "theta": lambda mu, tau: dist.Normal(mu, tau).expand(8),
        },
        likelihood={"y": lambda theta, sigma: dist.Normal(theta, sigma)},
    )
    y, sigma = (
        np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
        np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
    )
    draws = jb.sample(model, {"y": y, "sigma": sigma}, seed=0, method=jb.Gibbs())
    u = np.linspace(-12, 6, 200)
    marginal = [
        stats.multivariate_normal(cov=25 + np.diag(sigma**2 + v)).logpdf(y) for v in np.exp(2 * u)
    ]
    assert_moments(
        np.log(draws["tau"]), *compute_moments(u, marginal + u - np.log1p(np.exp(2 * u) / 25))
    )


def test_adaptive_rejection(assert_moments):
    model = jb.Model({"x": dist.Gamma([3.0, 40.0], 2)})
    draws = jb.sample(model, seed=0, method=jb.Gibbs({"x": jb.AdaptiveRejection()}))
    assert_moments(draws["x"], [1.5, 20], np.sqrt([3, 40]) / 2)
    with pytest.raises(jb.Error, match="not log-concave"):
        jb.sample(jb.Model({"x": dist.Cauchy(0, 1)}), seed=0, method=jb.AdaptiveRejection())


def test_latent_counts_are_initialized_above_observations(assert_moments):
    model = jb.Model({"n": dist.Poisson(2.0).expand(8)}, {"y": lambda n: dist.Binomial(n, 0.25)})
    assert_moments(jb.sample(model, {"y": 3 * np.arange(8)}, seed=0)["n"], 3 * np.arange(8) + 1.5)


def test_sufficient_statistics_preserve_draws(monkeypatch):
    model = jb.Model(
        prior={
            "a": dist.Normal(0, 2).expand(10),
            "b": dist.Normal(0, 1).expand(3),
            "z": dist.Bernoulli(0.5).expand(3),
            "tau": dist.Gamma(2, 1),
        },
        likelihood={"y": lambda a, b, z, tau, g, X: dist.Normal(a[g] + X @ (b * z), tau**-0.5)},
    )
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(300, 3)), "g": rng.integers(9, size=300)}
    data["y"] = rng.normal(data["g"] / 5 + 0.2 * data["X"][:, 0])
    options = {"seed": 0, "chains": 1, "draws": 20, "warmup": 10}
    with pytest.warns(jb.ConvergenceWarning):
        reduced = jb.sample(model, data, **options)
        monkeypatch.setattr("jaxbayes.model.sufficient.MIN_ROW_COUNT", 1000)
        monkeypatch.setattr("jaxbayes.model.cache._analyses", OrderedDict())
        plain = jb.sample(model, data, **options)
    assert (
        build_constrained_density(reduced.target).arguments.get_statistics()
        and not build_constrained_density(plain.target).arguments.get_statistics()
    )
    for name in model.prior:
        np.testing.assert_allclose(reduced[name], plain[name], rtol=1e-8)
    np.testing.assert_allclose(reduced.stats["lp"], plain.stats["lp"])
