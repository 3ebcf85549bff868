"""A maximum, a boundary, an escape, a ridge and a failure are told apart."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import information, optimize, supports

REAL, POSITIVE = dist.Flat(), dist.Flat(supports.positive)
LOGISTIC = jb.Model(
    {"intercept": REAL, "slope": REAL},
    {"y": lambda intercept, slope, x: dist.Bernoulli(logits=intercept + slope * x)},
)
LINEAR = jb.Model(
    {"b": dist.Flat(shape=3), "s": POSITIVE}, {"y": lambda X, b, s: dist.Normal(X @ b, s)}
)
COUNTS = jb.Model({"b": dist.Flat(shape=3)}, {"y": lambda X, b: dist.Poisson(log_rate=X @ b)})


def simulate_design(seed, n=60):
    rng = np.random.default_rng(seed)
    return np.c_[np.ones(n), rng.normal(size=(n, 2))], rng


@pytest.mark.parametrize("x", [[-2, -1, 1, 2], [-1, 0, 0, 1]])
@pytest.mark.parametrize("unit", [1.0, 1e6, 1e-6])
def test_separation_names_the_slope(x, unit):
    with pytest.raises(jb.NoMaximumError, match="as slope goes"):
        jb.mle(LOGISTIC, {"x": unit * np.array(x), "y": [0, 0, 1, 1]})


def test_separation_is_detected_from_diverged_start():
    with pytest.raises(jb.NoMaximumError):
        jb.mle(LOGISTIC, {"x": [-1.0, 0, 0, 1], "y": [0, 0, 1, 1]}, init={"slope": 1e4})


def test_an_estimate_exists_just_when_the_outcomes_overlap():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x = np.round(rng.normal(size=8), seed % 3) * 10.0 ** rng.integers(-6, 7)
        x = x + seed % 2 * 50 * np.ptp(x)
        y = np.r_[0, 1, (x[2:] - x.mean()) / x.std() + rng.logistic(size=6) / 2 > 0]
        if x[y == 0].max() > x[y == 1].min() and x[y == 1].max() > x[y == 0].min():
            assert jb.mle(LOGISTIC, {"x": x, "y": y}).status == "converged", seed
        else:
            with pytest.raises(jb.NoMaximumError):
                jb.mle(LOGISTIC, {"x": x, "y": y})


def test_a_weak_prior_gives_separated_data_a_mode():
    model = LOGISTIC.replace(prior={"intercept": dist.Normal(0, 1), "slope": dist.Normal(0, 1e4)})
    fit = jb.posterior_mode(model, {"x": [-1.0, 0, 0, 1], "y": [0, 0, 1, 1]})
    slope = fit.estimate["slope"]
    assert fit.status == "converged"
    assert 2 / (1 + np.exp(slope)) == pytest.approx(slope / 1e8, rel=1e-4)


def test_a_reference_group_with_no_events_has_no_maximum():
    X = np.c_[np.ones(60), np.repeat(np.eye(3), 20, 0)[:, 1:]]
    with pytest.raises(jb.NoMaximumError, match=r"b\[0\], b\[1\], b\[2\]"):
        jb.mle(COUNTS, {"X": X, "y": np.repeat([0, 3, 5], 20)})


def test_an_exact_fit_has_no_maximum():
    X, _ = simulate_design(0)
    exact = (X @ np.random.default_rng(k).normal(size=3) * 10.0**k for k in range(8))
    for y in (np.zeros(60), X @ [1.0, 2, 3], *exact):
        with pytest.raises(jb.NoMaximumError, match="without bound as s goes"):
            jb.mle(LINEAR, {"X": X, "y": y})


@pytest.mark.parametrize("log_prob", [jax.nn.log_sigmoid, lambda x: x])
def test_unbounded_density_has_no_maximum(log_prob):
    with pytest.raises(jb.NoMaximumError, match="as x goes"):
        jb.mle(jb.Density(log_prob, 0.0))


@pytest.mark.parametrize("mean", [lambda a, b: a + b, lambda a, b: a * b])
def test_a_ridge_names_its_parameters(mean):
    model = jb.Model(
        {"a": REAL, "b": REAL, "s": POSITIVE}, {"y": lambda a, b, s: dist.Normal(mean(a, b), s)}
    )
    for seed in range(20):
        y = np.random.default_rng(seed).normal(3, 1, 10) * 10.0 ** (seed % 7 - 3)
        with pytest.raises(jb.NotIdentifiedError, match="identify a, b:"):
            jb.mle(model, {"y": y})


def test_collinear_and_empty_columns_are_named():
    for seed in range(20):
        X, rng = simulate_design(seed)
        X[:, 2] = X[:, 1] * (seed and 10.0 ** rng.uniform(-6, 6))
        names = r"b\[1\], b\[2\]" if seed else r"b\[2\]"
        for model in (LINEAR, COUNTS):
            with pytest.raises(jb.NotIdentifiedError, match=f"identify {names}:"):
                jb.mle(model, {"X": X, "y": rng.poisson(3, 60)})


def test_free_logits_are_not_identified():
    model = jb.Model({"z": dist.Flat(shape=3)}, {"y": lambda z: dist.Categorical(logits=z)})
    with pytest.raises(jb.NotIdentifiedError, match="1 direction"):
        jb.mle(model, {"y": [0, 1, 1, 2, 2, 2]})
    fit = jb.mle(model, {"y": [0, 1, 1, 2, 2, 2]}, fixed={"z[0]": 0})
    assert_allclose(fit.estimate["z"], np.log([1, 2, 3]), atol=1e-8)


def test_the_units_of_the_data_do_not_matter():
    for seed in range(30):
        X, rng = simulate_design(seed)
        y, units = rng.poisson(np.exp(X @ [2, 0.5, -0.5])), 10.0 ** rng.integers(-6, 7, 3)
        for model, size in ((COUNTS, 1), (LINEAR, 10.0 ** rng.integers(-9, 10))):
            plain = jb.mle(model, {"X": X, "y": y})
            scaled = jb.mle(model, {"X": X * units, "y": y * size})
            assert_allclose(scaled.estimate["b"] * units / size, plain.estimate["b"], rtol=1e-6)
            assert_allclose(scaled.stderr()["b"] * units / size, plain.stderr()["b"], rtol=1e-6)


def test_timestamps_are_identified():
    X, rng = simulate_design(1)
    y = X @ [1, 2, 3] + rng.normal(size=60)
    plain = jb.mle(LINEAR, {"X": X, "y": y})
    stamped = jb.mle(LINEAR, {"X": X * [1, 100, 1] + [0, 1.7e9, 0], "y": y})
    assert_allclose(stamped.estimate["b"][1:] * [100, 1], plain.estimate["b"][1:], rtol=1e-6)
    assert_allclose(stamped.stderr()["b"][1:] * [100, 1], plain.stderr()["b"][1:], rtol=1e-6)


def test_underdispersion_is_a_boundary():
    model = jb.Model(
        {"mean": POSITIVE, "dispersion": POSITIVE},
        {"x": lambda mean, dispersion: dist.NegativeBinomial(mean, dispersion)},
        {"alpha": lambda dispersion: 1 / dispersion},
    )
    fit = jb.mle(model, {"x": [2, 3, 2, 3, 2, 3]})
    assert fit.status == "boundary"
    assert fit.estimate == {"mean": pytest.approx(2.5), "dispersion": np.inf, "alpha": 0}
    for kind in ("observed", "expected"):
        assert_allclose(list(fit.stderr(kind).values()), [(2.5 / 6) ** 0.5, np.nan, np.nan], 1e-6)
    assert_allclose(fit.covariance().matrix, [[2.5 / 6, np.nan], [np.nan, np.nan]], rtol=1e-6)
    low, high = fit.interval(method="profile")["dispersion"]
    held = jb.mle(model, {"x": [2, 3, 2, 3, 2, 3]}, fixed={"dispersion": low})
    assert 2 * (fit.log_likelihood - held.log_likelihood) == pytest.approx(3.841459)
    assert high == np.inf


def test_no_events_is_a_boundary():
    model = jb.Model({"rate": POSITIVE}, {"x": lambda rate: dist.Poisson(rate)})
    fit = jb.mle(model, {"x": [0] * 5})
    assert (fit.status, fit.estimate["rate"]) == ("boundary", 0)
    assert np.isnan(fit.stderr()["rate"])
    assert "boundary of rate" in repr(fit)
    assert_allclose(fit.interval(method="profile")["rate"], [0, 3.841459 / 10], rtol=1e-6)


def test_an_empty_category_alone_is_on_the_boundary():
    model = jb.Model({"p": dist.Flat(supports.simplex, 3)}, {"x": lambda p: dist.Categorical(p)})
    fit = jb.mle(model, {"x": [0, 2, 2, 2]})
    assert fit.status == "boundary"
    assert_allclose(fit.estimate["p"], [0.25, 0, 0.75], rtol=1e-7)
    assert_allclose(fit.stderr()["p"], np.sqrt([3 / 64, np.nan, 3 / 64]), rtol=1e-6)


def test_a_variance_component_is_zero_just_when_it_should_be():
    model = jb.Model({"v": POSITIVE}, {"y": lambda v: dist.Normal(0, jnp.sqrt(1 + v))})
    for seed in range(40):
        y = np.random.default_rng(seed).normal(size=20)
        fit = jb.mle(model, {"y": y}, init={"v": 10.0 ** (seed % 20 - 14)})
        assert fit.status == ("converged" if np.mean(y**2) > 1 else "boundary")
        assert fit.estimate["v"] == pytest.approx(max(np.mean(y**2) - 1, 0), rel=1e-6)


def test_a_mixture_leaves_its_symmetric_start():
    model = jb.Model(
        {"w": dist.Flat(supports.simplex, 2), "m": dist.Flat(shape=2)},
        {"y": lambda w, m: dist.Mixture(w, dist.Normal(m, 1))},
    )
    y = np.random.default_rng(0).normal(np.repeat([-8, 8], [30, 70]))
    fit = jb.mle(model, {"y": y})
    assert_allclose(np.sort(fit.estimate["m"]), [y[:30].mean(), y[30:].mean()])
    assert_allclose(np.sort(fit.estimate["w"]), [0.3, 0.7])


@pytest.mark.parametrize("has_missing_values", [False, True])
@pytest.mark.filterwarnings("ignore:.*The data do not rule it out")
def test_mixture_far_from_start_reaches_global_maximum(has_missing_values):
    def build_likelihood(w, m, s, seen):
        mixture = dist.Mixture(w, dist.Normal(m, s))
        return dist.Masked(mixture, seen) if has_missing_values else mixture

    model = jb.Model(
        {
            "w": dist.Flat(supports.simplex, 2),
            "m": dist.Flat(supports.ordered, 2),
            "s": dist.Flat(supports.positive, 2),
        },
        {"y": build_likelihood},
    )
    for rng in map(np.random.default_rng, range(12)):
        unit, share = rng.choice([0.1, 1, 10]), rng.uniform(0.15, 0.85)
        m, s = unit * np.array([50, rng.uniform(53, 58)]), unit * rng.uniform(0.5, 1.5, 2)
        labels = (rng.random(200) > share).astype(int)
        seen = rng.random(200) < (0.7 if has_missing_values else 1)
        data = {"y": np.where(seen, rng.normal(m[labels], s[labels]), np.nan), "seen": seen}
        best = jb.mle(model, data, init={"w": [share, 1 - share], "m": m, "s": s})
        assert jb.mle(model, data).log_likelihood > best.log_likelihood - 1e-6


def test_heavy_tailed_fit_avoids_local_maximum_at_outlier():
    model = jb.Model({"m": REAL}, {"y": lambda m: dist.Cauchy(m, 1)})
    assert jb.mle(model, {"y": [3, 99, 100, 101, 197]}).estimate["m"] == pytest.approx(100)


def test_an_edge_is_no_regular_maximum():
    model = jb.Model({"top": POSITIVE}, {"x": lambda top: dist.Uniform(0, top)})
    with pytest.warns(jb.ConvergenceWarning, match="edge"):
        fit = jb.mle(model, {"x": [3.0, 17.0, 8.0]})
    assert fit.status == "not converged"
    assert fit.estimate["top"] == pytest.approx(17)
    assert np.isnan(fit.stderr()["top"])


def test_laplace_errors_give_least_absolute_deviations():
    model = LINEAR.replace(likelihood={"y": lambda X, b, s: dist.Laplace(X @ b, s)})
    for seed in range(10):
        X, rng = simulate_design(seed)
        X, y = X * [1, 1e4, 1e-3], 1000 + X.sum(1) + 10.0 ** (seed % 5 - 2) * rng.laplace(size=60)
        fit, dual = jb.mle(model, {"X": X, "y": y}), linprog(-y, None, None, X.T, [0] * 3, (-1, 1))
        s = -dual.fun / 60
        assert fit.status == "corner"
        assert_allclose(fit.estimate["b"], -dual.eqlin.marginals, rtol=1e-5)
        assert fit.log_likelihood == pytest.approx(-60 * (np.log(2 * s) + 1))
        assert np.isnan(fit.stderr()["b"]).all()
        errors = s * np.linalg.inv(X.T @ X).diagonal() ** 0.5
        assert_allclose(fit.stderr("expected")["b"], errors, rtol=1e-6)
    with pytest.raises(jb.Error, match="needs a smooth"):
        fit.interval(method="profile")
    with pytest.raises(jb.NotIdentifiedError):
        jb.mle(model, {"X": X[:, [0, 1, 1]], "y": y})


def test_a_laplace_prior_gives_soft_thresholding():
    model = jb.Model({"m": dist.Laplace(0, 1).expand(2)}, {"y": lambda m: dist.Normal(m, 1)})
    for y, mode, status in [([0.5, -3], [0, -2], "corner"), ([1.5, -3], [0.5, -2], "converged")]:
        fit = jb.posterior_mode(model, {"y": y})
        assert fit.status == status
        assert_allclose(fit.estimate["m"], mode, atol=1e-7)
    assert_allclose(fit.stderr()["m"], 1)


def test_generic_corner_is_not_classified_as_ridge():
    model = jb.Model({"m": REAL}, {"x": lambda m: dist.Custom(lambda x: -abs(x - m))})
    with pytest.warns(jb.ConvergenceWarning):
        assert jb.mle(model, {"x": [1.0, 2.0, 4.0, 7.0, 20.0]}).status == "not converged"


def test_a_term_that_is_never_finite_is_named():
    model = jb.Model({"m": REAL}, {"x": lambda m: dist.Custom(lambda x: jnp.log(x) - m**2)})
    with pytest.raises(jb.InputError, match=r"log density of x\[1\] is nan"):
        jb.mle(model, {"x": [1.0, -1.0]})


def test_pure_optimizers_run_under_jit_and_vmap():
    def valley(x):
        return -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2

    starts = np.array([[-1.2, 1], [0, 5], [3, -3]])
    ends = jax.jit(jax.vmap(partial(optimize.run_newton, partial(information.expansion, valley))))(
        starts
    )
    assert_allclose(ends.position, 1, rtol=1e-7)
    assert_allclose(ends.information[0], [[802, -400], [-400, 200]], rtol=1e-6)
    assert_allclose(jax.jit(partial(optimize.run_lbfgs, valley))(starts[0]), 1, rtol=1e-3)


def test_second_fit_compiles_nothing_and_model_is_garbage_collected(count_compilations):
    model = jb.Model({"m": REAL}, {"y": lambda m: dist.Normal(m, 1)})
    jb.mle(model, {"y": [1.0, 2.0]}).stderr()
    assert count_compilations(lambda model=model: jb.mle(model, {"y": [3.0, 5.0]}).stderr()) == 0
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_an_empty_middle_category_closes_a_gap_between_cutpoints():
    model = jb.Model(
        {"c": dist.Flat(supports.ordered, 2)}, {"y": lambda c: dist.OrderedLogistic(0, c)}
    )
    fit = jb.mle(model, {"y": [0, 2, 2, 2]})
    assert fit.status == "boundary"
    assert_allclose(fit.estimate["c"], -np.log(3))


def test_a_singular_covariance_is_a_boundary():
    model = jb.Model(
        {"S": dist.Flat(supports.positive_definite, (3, 3))},
        {"y": lambda S: dist.MultivariateNormal(0, S + np.eye(3))},
    )
    for seed in range(17, 27):  # In 24 and 25 the second pivot is almost zero too.
        y = np.random.default_rng(seed).multivariate_normal(np.zeros(3), np.eye(3) + 1, 30)
        fit, (sizes, axes) = jb.mle(model, {"y": y}), np.linalg.eigh(y.T @ y / 30)
        assert fit.status == ("converged" if sizes[0] > 1 else "boundary")
        assert_allclose(fit.estimate["S"], axes * (sizes - 1).clip(min=0) @ axes.T, atol=1e-3)


def test_sufficient_statistics_match_least_squares_and_keep_diagnostics():
    X, rng = simulate_design(0, 6000)
    y = X.sum(1) + rng.normal(size=6000)
    fit, (b, squares, *_) = jb.mle(LINEAR, {"X": X, "y": y}), np.linalg.lstsq(X, y)
    assert fit.objective.arguments.density.statistics
    assert_allclose(fit.estimate["b"], b, rtol=1e-9)
    assert_allclose(fit.covariance().matrix[:3, :3], np.linalg.inv(X.T @ X) * squares / 6000)
    with pytest.raises(jb.NotIdentifiedError, match=r"b\[1\].*b\[2\]"):
        jb.mle(LINEAR, {"X": X[:, [0, 1, 1]] * [1, 1, 3], "y": y})
    with pytest.raises((jb.NoMaximumError, jb.ConvergenceWarning)):
        jb.mle(LINEAR, {"X": X, "y": X @ b})


def test_large_problem_uses_lbfgs_and_batched_tangents(monkeypatch):
    monkeypatch.setattr("jaxbayes.optimize.objective.MAX_TANGENT_COUNT", 100_000)
    model = jb.Model(
        {"a": dist.Flat(shape=600)},
        {"y": lambda a: dist.Poisson(log_rate=a)},
        {"rate": lambda a: jnp.exp(a)},
    )
    y = np.random.default_rng(0).poisson(20, (2, 600))
    fit = jb.mle(model, {"y": y})
    assert_allclose(fit.estimate["rate"], y.mean(0))
    assert_allclose(fit.stderr()["rate"], np.sqrt(y.mean(0) / 2))
    with pytest.raises(jb.InputError, match="limit is 10,000"):
        jb.mle(jb.Density(jnp.sum, np.zeros(10_001)))
