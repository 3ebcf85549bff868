"""The search for modes, on densities whose modes and weights are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.optimize.modes import find_modes

REAL, POSITIVE = dist.Flat(), dist.Flat(supports.positive)
PRIOR_MIXTURE = jb.Model({"x": lambda w, m, s: dist.Mixture(w, dist.Normal(m, s))})
ROOT = jb.Model(
    {"root": lambda loc: dist.Normal(loc, 3)}, {"y": lambda root: dist.Normal(root**2, 0.1)}
)
FREQUENCY = jb.Model(
    {"frequency": REAL}, {"y": lambda frequency, t: dist.Normal(jnp.sin(frequency * t), 0.1)}
)
CAUCHY = jb.Model({"m": REAL}, {"y": lambda m: dist.Cauchy(m, 0.1)})
NORMAL_MIXTURE = jb.Model(
    {
        "w": dist.Flat(supports.simplex, 2),
        "m": dist.Flat(shape=2),
        "s": dist.Flat(supports.positive, 2),
    },
    {"y": lambda w, m, s: dist.Mixture(w, dist.Normal(m, s))},
)


def run_search(model, data=None, seed=0, **options):
    return find_modes(jb.build_log_density(model, data), np.random.default_rng(seed), **options)


def simulate_sinusoid(frequency, seed=0):
    t = np.linspace(0, 10, 100)
    return {"t": t, "y": np.random.default_rng(seed).normal(np.sin(frequency * t), 0.1)}


@pytest.mark.parametrize(
    "centers, scales", [([-50, 80], [1, 2]), ([0, 37.3], [1, 1e-3]), ([0, 0], [1, 1000])]
)
def test_weights_of_distant_narrow_and_concentric_components(centers, scales):
    data = {"w": [0.8, 0.2], "m": np.array(centers, float), "s": np.array(scales, float)}
    for seed in range(5):
        search = run_search(PRIOR_MIXTURE, data, seed)
        assert_allclose(search.weights, [0.8, 0.2], atol=0.01)
        assert_allclose([abs(mode.root.item()) for mode in search.modes], scales, rtol=0.05)
        assert search.symmetry is None and "80% near x = " in search.describe_modes()


@pytest.mark.parametrize("dimension", [20, 80])
def test_all_modes_are_found_in_high_dimensions(dimension):
    centers = 3 * np.random.default_rng(0).normal(size=(3, dimension))
    centers *= 3 * dimension**0.5 / np.linalg.norm(centers, axis=1, keepdims=True)
    weights = np.array([0.5, 0.3, 0.2])

    def compute_log_prob(x):
        return jax.nn.logsumexp(np.log(weights) - 2 * ((x - centers) ** 2).sum(1))

    for seed in range(3):
        search = run_search(jb.Density(compute_log_prob, np.zeros(dimension)), seed=seed)
        assert_allclose(search.weights, weights, atol=0.01)
        assert_allclose([mode.position for mode in search.modes], centers, atol=0.01)


def test_accelerator_path_finds_the_same_weights(accelerator_path):
    data = {"w": [0.8, 0.2], "m": [-50.0, 80.0], "s": [1.0, 2.0]}
    assert_allclose(run_search(PRIOR_MIXTURE, data).weights, [0.8, 0.2], atol=0.01)


def test_centered_hierarchy_has_no_mode():
    model = jb.Model(
        {"tau": dist.HalfCauchy(5), "theta": lambda tau: dist.Normal(0, tau).expand(8)},
        {"y": lambda theta: dist.Normal(theta, 10)},
    )
    for seed in range(5):
        search = run_search(model, {"y": [28.0, 8, -3, 7, -1, 1, 18, 12]}, seed)
        assert not search.modes and search.unconverged_count > 0


def test_corners_and_nan_regions_add_no_modes():
    def compute_log_prob(x):
        return -abs(x[:3] - 1).sum() - (jnp.log(x[3]) - 1) ** 2

    for seed in range(10):
        search = run_search(jb.Density(compute_log_prob, np.ones(4)), seed=seed)
        assert len(search.get_distinct_modes()) <= 1


def test_angle_has_one_mode_and_is_integrated_over_one_period():
    model = jb.Model({"a": dist.VonMises(0, 0.1)}, {"y": lambda a: dist.VonMises(a, 3)})
    for loc in 0.5, 3.1, -np.pi:
        y = np.random.default_rng(0).vonmises(loc, 3, 30)
        assert len(run_search(model, {"y": y}).modes) == 1
        concentration = abs(0.1 + 3 * np.exp(1j * y).sum())
        expected = np.log(special.i0(concentration) / special.i0(0.1))
        expected -= len(y) * np.log(2 * np.pi * special.i0(3))
        assert jb.quadrature(model, {"y": y}).log_evidence == pytest.approx(expected, abs=1e-8)


def test_model_without_gradient_gives_empty_result():
    def compute_log_prob(x):
        return jax.pure_callback(lambda x: -(x**2), jax.ShapeDtypeStruct((), x.dtype), x)

    search = run_search(jb.Density(compute_log_prob, 0.0))
    assert not search.modes and not search.is_unimodal


@pytest.mark.parametrize("frequency", [3.0, -11.0, 24.0])
def test_mle_finds_frequency_and_prefers_lowest_alias(frequency):
    for seed in range(3):
        fit = jb.mle(FREQUENCY, simulate_sinusoid(frequency, seed))
        assert fit.estimate["frequency"] == pytest.approx(frequency, abs=0.01)
        assert fit.status == "converged" and "other local maxima" in fit.message


def test_init_turns_the_search_off():
    fit = jb.mle(FREQUENCY, simulate_sinusoid(3.0), init={"frequency": 0.0})
    assert abs(fit.estimate["frequency"]) < 0.1 and not fit.message


def test_mle_finds_frequency_with_unknown_amplitude_phase_and_scale():
    model = jb.Model(
        {"f": POSITIVE, "a": dist.Flat(shape=2), "sigma": POSITIVE},
        {
            "y": lambda f, a, sigma, t: dist.Normal(
                a[0] * jnp.sin(f * t) + a[1] * jnp.cos(f * t), sigma
            )
        },
    )
    for rng in map(np.random.default_rng, range(2)):
        t, frequency = rng.uniform(0, 30, 120), rng.uniform(2, 12)
        data = {"t": t, "y": rng.normal(5 * np.sin(frequency * t + rng.uniform(0, 6)), 2)}
        assert jb.mle(model, data).estimate["f"] == pytest.approx(frequency, abs=0.03)


def test_mle_warns_only_of_a_close_rival():
    y = np.array([-1, -1.1, -0.9, 40, 40.1, 39.9, 40.05])
    fit = jb.mle(CAUCHY, {"y": y})
    expected = optimize.minimize_scalar(
        lambda m: -stats.cauchy.logpdf(y, m, 0.1).sum(), bounds=(39, 41), options={"xatol": 1e-8}
    )
    assert fit.estimate["m"] == pytest.approx(expected.x) and "m = -0.99" in fit.message
    with pytest.warns(jb.ConvergenceWarning, match="do not rule it out"):
        fit = jb.mle(CAUCHY, {"y": [-1, -1.1, -0.9, 40, 40.08, 39.92, 19.5]})
    assert fit.estimate["m"] == pytest.approx(40, abs=0.01)


def test_mle_of_mixture_names_label_switching_and_skips_spurious_maxima():
    for rng in map(np.random.default_rng, range(6)):
        y = rng.normal(np.repeat([100.0, 104.0], [40, 60]))
        y[:2] = 97.0, 97.001
        fit = jb.mle(NORMAL_MIXTURE, {"y": y})
        assert_allclose(np.sort(fit.estimate["m"]), [100, 104], atol=0.6)
        assert "label switching" in fit.message


def test_fixed_elements_stay_fixed_in_the_search():
    y = np.random.default_rng(0).normal(np.repeat([100.0, 110.0], [40, 60]))
    fit = jb.mle(NORMAL_MIXTURE, {"y": y}, fixed={"m[0]": 110.0})
    assert_allclose(fit.estimate["m"], [110, y[:40].mean()])


def test_batch_matches_single_fits():
    y = np.random.default_rng(0).standard_cauchy((40, 5)) * 0.3 + 50 * np.arange(40)[:, None]
    with pytest.warns(jb.ConvergenceWarning, match="have a rival maximum"):
        fit = jb.mle(CAUCHY, {"y": y}, batch=["y"])
    grid = np.median(y, 1)[:, None] + np.linspace(-5, 5, 10_001)
    expected = stats.cauchy.logpdf(y[:, None], grid[..., None], 0.1).sum(2).max(1)
    assert_allclose(fit.log_likelihood, expected, atol=1e-3)


def test_laplace_warns_of_symmetry_and_of_rival_mode():
    with pytest.warns(jb.ConvergenceWarning, match="change of sign in root.*positive"):
        assert jb.laplace(ROOT, {"y": [4.0, 4.1], "loc": 0.0}).mode["root"] > 0
    # The prior odds of the two roots are exp(2 · 2.012 · 2 / 9) = 2.45.
    with pytest.warns(jb.ConvergenceWarning, match="71% near root = -2.01.*29% near root = 2.01"):
        assert jb.laplace(ROOT, {"y": [4.0, 4.1], "loc": -2.0}).mode["root"] < 0
    assert jb.laplace(ROOT, {"y": [4.0, 4.1], "loc": -30.0}).mode["root"] < 0


def test_laplace_selects_by_mass_and_posterior_mode_by_height():
    data = {"w": [0.9, 0.1], "m": [30.0, -30.0], "s": [2.0, 1e-4]}
    with pytest.warns(jb.ConvergenceWarning, match="90% near x = 30; 10% near x = -30"):
        assert jb.laplace(PRIOR_MIXTURE, data).mode["x"] == pytest.approx(30)
    assert jb.posterior_mode(PRIOR_MIXTURE, data).estimate["x"] == pytest.approx(-30)


def test_quadrature_covers_narrow_components():
    for center, scale in (37.3, 1e-3), (-5e3, 0.1), (0.5, 1e-4):
        data = {"w": [0.5, 0.5], "m": [0.0, center], "s": [1.0, scale]}
        result = jb.quadrature(PRIOR_MIXTURE, data)
        assert result.log_evidence == pytest.approx(0, abs=1e-8)
        assert result.mean["x"] == pytest.approx(center / 2)


def test_quadrature_finds_frequency():
    model = FREQUENCY.replace(prior={"frequency": dist.Normal(0, 10)})
    result = jb.quadrature(model, simulate_sinusoid(17.0))
    assert result.mean["frequency"] == pytest.approx(17, abs=0.01)


@pytest.mark.parametrize("link", [jnp.sqrt, jnp.log])
def test_quadrature_warns_of_nan_density(link):
    model = jb.Model({"x": dist.Normal(0, 1)}, {"y": lambda x: dist.Normal(link(x), 1)})
    with pytest.warns(jb.ConvergenceWarning, match="NaN beside the posterior's mass, from x = "):
        jb.quadrature(model, {"y": [0.5]})


@pytest.mark.parametrize(
    "call", [jb.mle, jb.laplace, lambda *x: jb.sample(*x, seed=0)], ids=["mle", "laplace", "sample"]
)
def test_callback_that_aborts_the_search_gives_a_warning(call):
    def validate_range(x):
        if abs(x) > 1e5:
            raise ValueError("out of range")
        return x

    @jax.custom_jvp
    def compute_mean(x):
        return jax.pure_callback(validate_range, jax.ShapeDtypeStruct((), x.dtype), x)

    compute_mean.defjvp(lambda primals, tangents: (compute_mean(*primals), *tangents))
    model = jb.Model({"x": dist.Normal(0, 1e6)}, {"y": lambda x: dist.Normal(compute_mean(x), 1)})
    with pytest.warns(jb.ConvergenceWarning, match="search for modes was aborted.*out of range"):
        call(model, {"y": 0.5})
