"""`jb.load(path, model)` attaches the model that produced a file, and detects any other."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from jaxbayes.results.context import Context
from tests.results.models import COUNT_DATA, COUNTS, HIERARCHY, HIERARCHY_DATA

OLD_FILE = Path(__file__).with_name("hierarchy_0.2.0.nc")
"""HMC on partially centered effects, without reference values."""

CHANGES = {
    "'mu'": {"prior": {"mu": dist.Normal(0, 4.9)}},
    "'effect'": {"prior": {"effect": lambda mu, tau: dist.StudentT(30, mu, tau)}},
    "'y'": {"likelihood": {"y": lambda effect, site, scale: dist.Normal(-effect[site], scale)}},
    "'variance'": {"derived": {"variance": lambda tau: tau}},
}


@pytest.fixture(scope="module")
def draws():
    return jb.load(OLD_FILE, HIERARCHY)


def save_without_reference(draws, path, **changes):
    """Write a file as version 0.2.0 did."""
    dataclasses.replace(draws, _target=None, **changes).save(path)
    assert jb.load(path).context.reference is None


@pytest.mark.parametrize("name", CHANGES)
def test_changed_entry_is_named(draws, tmp_path, name):
    draws.save(path := tmp_path / "draws.nc")
    with pytest.raises(jb.InputError, match=f"does not match the stored result: .*{name}"):
        jb.load(path, HIERARCHY.replace(**CHANGES[name]))
    with pytest.raises(jb.InputError, match="does not match"):
        jb.load(OLD_FILE, HIERARCHY.replace(**CHANGES[name]))


def test_equivalent_model_is_accepted(draws, tmp_path):
    draws.save(path := tmp_path / "draws.nc")
    rewritten = HIERARCHY.replace(
        likelihood={"y": lambda effect, site, scale: dist.StudentT(np.inf, effect[site], scale)},
        derived={"variance": lambda tau: jnp.exp(2 * jnp.log(tau)), "extra": lambda mu: -mu},
    )
    for each in (path, OLD_FILE):
        assert_allclose(jb.load(each, rewritten).predict(seed=0)["extra"], -draws["mu"])


def test_file_opens_in_another_precision(draws, tmp_path):
    draws.save(path := tmp_path / "draws.nc")
    with jax.enable_x64(False):
        jb.load(path, HIERARCHY).save(path)
        with pytest.raises(jb.InputError, match="'y'"):
            jb.load(path, HIERARCHY.replace(**CHANGES["'y'"]))
    assert jb.load(path, HIERARCHY).target.source is HIERARCHY


def test_model_is_checked_without_parameter_draws(draws, tmp_path):
    kept = dataclasses.replace(draws, variables={"variance": draws["variance"]}, stats={})
    kept.save(path := tmp_path / "draws.nc")
    jb.load(path).save(path)  # The reference values survive a round trip without the model.
    jb.load(path, HIERARCHY)
    with pytest.raises(jb.InputError, match="'effect'"):
        jb.load(path, HIERARCHY.replace(**CHANGES["'effect'"]))


def test_different_structure_or_labels_are_rejected(draws, tmp_path):
    draws.save(path := tmp_path / "draws.nc")
    relabelled = HIERARCHY_DATA | {"site": ["a", "b", "c", "a"]}
    for model, message in [
        (HIERARCHY.replace(prior={"unused": dist.Normal(0, 1)}), "parameters differ in unused"),
        (HIERARCHY.replace(dims={"effect": "plot"}), "the dim|dims|rejects"),
        (build_log_density(HIERARCHY, relabelled), "labels of the dim 'site'"),
        (build_log_density(HIERARCHY, HIERARCHY_DATA | {"y": np.ones(4)}), "its data differ"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            jb.load(path, model)
    density = build_log_density(HIERARCHY, HIERARCHY_DATA)
    assert jb.load(path, density).target is density


@pytest.mark.filterwarnings("ignore::jaxbayes.ConvergenceWarning")
def test_checkpoint_identifies_model_and_labels(tmp_path):
    options = {"seed": 0, "chains": 1, "draws": 5, "warmup": 5, "method": jb.Metropolis()}
    options |= {"keep": "mu", "checkpoint": (path := tmp_path / "run")}
    jb.sample(HIERARCHY, HIERARCHY_DATA, **options)
    assert jb.load(path, HIERARCHY).shape == (1, 5)
    with pytest.raises(jb.InputError, match="'y'"):
        jb.load(path, HIERARCHY.replace(**CHANGES["'y'"]))
    with pytest.raises(jb.InputError, match="labels"):
        jb.sample(HIERARCHY, HIERARCHY_DATA | {"site": ["a", "b", "c", "a"]}, **options)


@pytest.mark.parametrize("has_jacobian", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_old_file_is_checked_by_lp(tmp_path, has_jacobian, dtype):
    rate = np.random.default_rng(0).gamma(34, 1 / 9, (2, 20))
    lp = stats.gamma.logpdf(rate, 2) + stats.poisson.logpmf(COUNT_DATA["x"], rate[..., None]).sum(
        -1
    )
    draws = jb.Draws.from_target(
        build_log_density(COUNTS, COUNT_DATA),
        {"rate": rate.astype(dtype)},
        {"lp": (lp + has_jacobian * np.log(rate)).astype(dtype)},
    )
    save_without_reference(draws, path := tmp_path / "draws.nc")
    jb.load(path, COUNTS)
    with pytest.raises(jb.InputError, match="'lp'"):
        jb.load(path, COUNTS.replace(prior={"rate": dist.Gamma(2, 1.05)}))


def test_ill_conditioned_model_raises_no_false_alarm():
    """The log determinant of a nearly singular kernel changes with the order of operations."""
    x = np.linspace(0, 1, 30)

    def build_model(square):
        def build_likelihood(length):
            kernel = jnp.exp(-square(x[:, None] - x, length)) + 1e-13 * np.eye(30)
            return dist.MultivariateNormal(np.zeros(30), kernel)

        model = jb.Model({"length": dist.LogNormal(0, 1)}, {"y": build_likelihood})
        return build_log_density(model, {"y": np.sin(3 * x)})

    first, second = build_model(lambda d, s: (d / s) ** 2), build_model(lambda d, s: d * d / s**2)
    references = [
        Context.from_target(target).add_reference(target, {}).reference
        for target in (first, second)
    ]
    assert not np.allclose(*(x.log_densities["y"][:, 0] for x in references), rtol=1e-7, atol=0)
    references[0].validate(second)


def test_density_is_checked(tmp_path):
    def build_density(power):
        return jb.Density(lambda x: -jnp.sum(abs(x) ** power), init=np.zeros(2))

    draws = jb.Draws.from_target(build_log_density(build_density(2)), {"x": np.zeros((1, 1, 2))})
    draws.save(path := tmp_path / "draws.nc")
    jb.load(path, build_density(2))
    with pytest.raises(jb.InputError, match="'log_prob'"):
        jb.load(path, build_density(3))


def test_prepare_is_applied_once(tmp_path):
    model = jb.Model(
        {"slope": dist.Flat()},
        {"y": lambda slope, x: dist.Normal(slope * x, 1e-9)},
        prepare=lambda data: {"x": np.log(data["raw"])} | {k: data[k] for k in data.keys() & {"y"}},
    )
    raw = np.array([2.0, 5.0])
    data = {"raw": raw, "y": 2 * np.log(raw)}
    target = build_log_density(model, data)
    draws = jb.Draws.from_target(target, {"slope": np.full((1, 1), 2.0)})
    draws.save(tmp_path / "draws.nc")
    for each in (draws, jb.load(tmp_path / "draws.nc", model, data)):
        assert_allclose(each.predict(seed=0)["y"][0, 0], 2 * np.log(raw), 1e-6)
        assert_allclose(each.predict({"raw": [9.0]}, seed=0)["y"][0, 0], 2 * np.log(9), 1e-6)


def test_model_with_a_callback_is_saved(tmp_path):
    """`jax.pure_callback` has no batching rule by default."""

    def build_model(function):
        def build_likelihood(mu):
            return dist.Normal(jax.pure_callback(function, mu, mu), 1)

        return jb.Model({"mu": dist.Normal(0, 1)}, {"y": build_likelihood})

    target = build_log_density(build_model(np.sinh), {"y": 1.0})
    jb.Draws.from_target(target, {"mu": np.ones((1, 5))}).save(path := tmp_path / "draws.nc")
    jb.load(path, build_model(np.sinh))
    with pytest.raises(jb.InputError, match="'y'"):
        jb.load(path, build_model(np.tanh))


def test_result_keeps_its_trace_when_a_closure_changes(tmp_path):
    offset = np.zeros(1)
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x + offset, 1e-9)})
    target = build_log_density(model, {"x": [1.0], "y": [2.0]})
    draws = jb.Draws.from_target(target, {"b": np.full((1, 1), 2.0)})
    offset[0] = 5
    assert_allclose(draws.predict(seed=0)["y"], 2, 1e-6)
    with pytest.raises(jb.Error, match="outer variable"):
        draws.predict({"x": [1.0, 2.0]}, seed=0)
    draws.save(path := tmp_path / "draws.nc")
    with pytest.raises(jb.InputError, match="'y'"):
        jb.load(path, model)
    offset[0] = 0
    assert_allclose(jb.load(path, model).predict({"x": [3.0]}, seed=0)["y"], 6, 1e-6)
