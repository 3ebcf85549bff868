"""Posteriors with several modes: the search in `sample`, tempering, and tied discrete values."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import kernels
from jaxbayes.results.convergence import find_problems

ROOT = jb.Model(
    {"root": lambda center: dist.Normal(center, 2)},
    {"y": lambda root: dist.Normal(root**2, 0.1)},
    derived={"is_positive": lambda root: root > 0},
)
DATA = {"y": 4.0, "center": 1.0}
GRID = np.linspace(-4, 4, 80_001)
JOINT = stats.norm.pdf(GRID, 1, 2) * stats.norm.pdf(4.0, GRID**2, 0.1)
POSITIVE_WEIGHT = JOINT[GRID > 0].sum() / JOINT.sum()


def test_default_method_weighs_modes_within_its_gradient_budget(assert_moments):
    draws = jb.sample(ROOT, DATA, seed=0)
    assert "parallel tempering" in draws.attrs["method"]
    assert_moments(1.0 * draws["is_positive"], POSITIVE_WEIGHT)
    assert_moments(draws["root"] ** 2, JOINT @ GRID**2 / JOINT.sum())
    untempered = jb.sample(ROOT, DATA, seed=0, init={"root": 2.0})
    assert "HMC" in untempered.attrs["method"]
    assert draws.attrs["gradient_count"] < 30 * untempered.attrs["gradient_count"]


def test_evidence_and_its_error_match_quadrature():
    runs = [jb.sample(ROOT, DATA, seed=seed, method=jb.Tempering()) for seed in range(12)]
    values, errors = np.array([draws.log_evidence(seed=0) for draws in runs]).T
    scores = (values - np.log(np.trapezoid(JOINT, GRID))) / errors
    assert errors.max() < 0.02
    assert 0.005 < stats.chi2.cdf(scores @ scores, len(scores)) < 0.995


def test_prior_leg_finds_a_mode_without_the_search(assert_moments):
    draws = jb.sample(ROOT, DATA, seed=0, method=jb.Tempering(), init={"root": -2.0})
    assert_moments(1.0 * draws["is_positive"], POSITIVE_WEIGHT)


@pytest.mark.parametrize("keep", [None, "is_positive"])
def test_untempered_method_lists_modes_and_weights(keep):
    message = rf"several modes.*{POSITIVE_WEIGHT:.0%} near root = 2;.*jb.Tempering"
    with pytest.warns(jb.ConvergenceWarning, match=message):
        jb.sample(ROOT, DATA, seed=0, method=jb.HMC(), keep=keep)


def test_single_chain_warns_of_the_mode_that_it_misses():
    with pytest.warns(jb.ConvergenceWarning, match="shares of the draws are 100%, 0%"):
        jb.sample(ROOT, DATA, seed=0, method=jb.HMC(), chains=1)


def test_symmetric_copies_warn_and_start_no_tempering():
    with pytest.warns(jb.ConvergenceWarning, match="symmetric copies.*sign"):
        draws = jb.sample(ROOT, DATA | {"center": 0.0}, seed=0)
    assert "tempering" not in draws.attrs["method"]


def test_chains_start_in_the_only_mode_with_mass():
    draws = jb.sample(ROOT, {"y": 400.0, "center": -3.0}, seed=0)
    assert "tempering" not in draws.attrs["method"]
    assert draws["root"].max() < -19.9


def test_checkpoint_resumes_and_loads_a_tempered_run(tmp_path):
    path, options = tmp_path / "run.checkpoint", {"seed": 3, "thin": 2, "keep": "is_positive"}
    expected = jb.sample(ROOT, DATA, **options)
    jb.sample(ROOT, DATA, checkpoint=path, **options)
    path.write_bytes(path.read_bytes()[: 2 * path.stat().st_size // 3])
    for actual in (jb.sample(ROOT, DATA, checkpoint=path, **options), jb.load(path)):
        np.testing.assert_array_equal(actual["is_positive"], expected["is_positive"])
        assert actual.attrs == expected.attrs
        assert actual.stats.keys() == {"lp", "acceptance_rate", "restarted"}


@pytest.mark.filterwarnings("ignore::jaxbayes.ConvergenceWarning")
@pytest.mark.parametrize("warmup", [0, 1, 50])
def test_short_runs_take_the_requested_warmup(warmup):
    draws = jb.sample(ROOT, DATA, seed=0, method=jb.Tempering(), warmup=warmup, draws=3, chains=1)
    assert draws.attrs["warmup"] == warmup
    assert np.isfinite(draws["root"]).all()


def test_tempering_passes_calibration():
    result = jb.run_calibration(ROOT, DATA, seed=0, replicates=100, method=jb.Tempering(), chains=2)
    assert result.p_value["root"] > 0.01


def test_batch_reports_only_the_data_set_with_two_modes():
    data = {"y": [4.0, 400.0], "center": [1.0, -3.0]}
    with pytest.warns(jb.ConvergenceWarning, match="several modes"):
        draws = jb.sample(ROOT, data, seed=0, batch=["y", "center"])
    assert list(draws.status) == ["not converged", "converged"]
    assert draws["root"][..., 1].max() < -19.9


def test_many_vectorized_chains_on_an_improper_prior(accelerator_path, assert_moments):
    def compute_log_prob(x):
        narrow, wide = dist.Normal(-6, 0.2).log_prob(x), dist.Normal(4, 1).log_prob(x)
        return jnp.logaddexp(narrow.sum(), np.log(3) + wide.sum())

    model, method = jb.Density(compute_log_prob, np.zeros(2)), jb.Tempering(replicas=6)
    draws = jb.sample(model, seed=0, method=method, chains=32, draws=150)
    assert_moments(1.0 * (draws["x"][..., 0] < -3), 0.25)
    evidence = draws.log_evidence(seed=0)
    assert abs(evidence.value - np.log(4)) < 4 * evidence.stderr


SPIKE_AND_SLAB = jb.Model(
    {
        "z": dist.Bernoulli(0.3).expand(3),
        "b": lambda z: dist.Normal(0, jnp.where(z == 1, 2.0, 1e-4)),
    },
    {"y": lambda b: dist.Normal(b, 0.5)},
)
EFFECTS = np.array([0.0, 1.0, 1.6])
TERMS = np.array([[0.7], [0.3]]) * stats.norm.pdf(EFFECTS, 0, np.hypot([[1e-4], [2.0]], 0.5))


@pytest.mark.parametrize("method", [jb.Gibbs(), jb.Tempering(kernel=kernels.RandomWalk(moves=3))])
def test_indicators_mix_with_their_coefficients(method, assert_moments):
    draws = jb.sample(SPIKE_AND_SLAB, {"y": EFFECTS}, seed=0, method=method, draws=3000)
    for index, probability in enumerate(TERMS[1] / TERMS.sum(0)):
        assert_moments(1.0 * draws["z"][..., index], probability)
        assert_moments(draws["b"][..., index], probability * EFFECTS[index] * 4 / 4.25)
    if isinstance(method, jb.Tempering):
        evidence = draws.log_evidence(seed=0)
        assert abs(evidence.value - np.log(TERMS.sum(0)).sum()) < 4 * evidence.stderr


def test_rare_indicator_leaves_its_initial_value(assert_moments):
    model = jb.Model(
        {"z": dist.Bernoulli(0.02), "x": lambda z: dist.Normal(20.0 * z, 1)},
        {"y": lambda z: dist.Normal(z, 0.2)},
    )
    expected = special.expit(special.logit(0.02) + (0.7**2 - 0.3**2) / 0.08)
    assert_moments(1.0 * jb.sample(model, {"y": 0.7}, seed=0)["z"], expected)


def test_stuck_indicator_is_named():
    z = np.zeros((4, 100, 3), int)
    z[0, :, 1] = 1
    target = jb.build_log_density(SPIKE_AND_SLAB, {"y": EFFECTS})
    variables = {"z": z, "b": np.random.default_rng(0).normal(size=z.shape)}
    assert "discrete z[1] never moved" in find_problems(jb.Draws.from_target(target, variables))[0]


def test_invalid_options_and_models_raise():
    with pytest.raises(jb.InputError, match="replicas"):
        jb.Tempering(replicas=2)
    with pytest.raises(jb.InputError, match="metric"):
        jb.Tempering(kernel="hmc")
    model = jb.Model({"counts": dist.Multinomial(5, np.ones(3) / 3)})
    with pytest.raises(jb.InputError, match="cannot move the discrete counts"):
        jb.sample(model, seed=0, method=jb.Tempering())


def test_modes_of_an_angle_get_their_weights_in_any_period(assert_moments):
    """The search reports the second mode at 2π − 2.6, and the draws hold it at −2.6."""
    model = jb.Model(
        {"angle": dist.VonMises(0, 0.01)},
        {"y": lambda angle: dist.Mixture([0.5, 0.5], dist.VonMises(angle + np.r_[0, 2.6], 30))},
    )
    draws = jb.sample(model, {"y": 0.0}, seed=0, draws=3000)
    grid = np.linspace(-np.pi, np.pi, 4000, endpoint=False)
    likelihood = np.exp(30 * np.cos(grid)) + np.exp(30 * np.cos(grid + 2.6))
    joint = np.exp(0.01 * np.cos(grid)) * likelihood
    assert "parallel tempering" in draws.attrs["method"]
    assert_moments(1.0 * (abs(draws["angle"]) < 1.3), joint[abs(grid) < 1.3].sum() / joint.sum())


def test_chains_start_in_the_heaviest_mode_of_a_centered_hierarchy():
    """The groups do not differ, so every run in centered coordinates descends a funnel."""
    model = jb.Model(
        {
            "x": dist.Normal(0, 30),
            "scale": dist.HalfNormal(1),
            "effects": lambda scale: dist.Normal(0, scale).expand(8),
        },
        {"y": lambda x: dist.Cauchy(x, 0.1), "z": lambda effects: dist.Normal(effects, 1)},
    )
    data = {"y": [-1, -1.1, -0.9, 0, 40, 40.1, 39.9, 40.05, 39.95, 40], "z": np.zeros(8)}
    assert jb.sample(model, data, seed=0)["x"].min() > 39


def test_missed_mode_is_reported_with_too_many_discrete_elements_for_tempering():
    model = jb.Model(
        {
            "x": dist.Mixture([0.3, 0.7], dist.Normal([0, 60], 1)),
            "z": dist.Bernoulli(0.5).expand(40),
        },
        {"y": lambda z: dist.Normal(z, 1)},
    )
    with pytest.warns(jb.ConvergenceWarning, match="70% near x = 60.*given the discrete values"):
        jb.sample(model, {"y": np.zeros(40)}, seed=0)
