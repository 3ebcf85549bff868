"""The public log density, against closed forms and under JAX's transformations."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

MODEL = jb.Model(
    prior={"effect": dist.Normal(0, 3), "sigma": dist.HalfNormal(2)},
    derived={"gap": lambda effect: effect[1] - effect[0]},
    likelihood={"y": lambda effect, sigma, site, x: dist.Normal(effect[site] * x, sigma)},
    dims={"effect": "site"},
    groups=["site"],
)
DATA = {"site": ["b", "a", "b"], "x": [1, 2, 3], "y": [1, 0, 4]}
POSITION = np.array([0.3, -0.4, 0.2])


def compute_expected(position=POSITION, codes=(1, 0, 1), x=DATA["x"], y=DATA["y"]):
    """The log prior with the Jacobian, and the log likelihood."""
    effect, sigma = position[:2], np.exp(position[2])
    prior = stats.norm.logpdf(effect, 0, 3).sum() + stats.halfnorm.logpdf(sigma, 0, 2)
    return prior + position[2], stats.norm.logpdf(y, effect[list(codes)] * x, sigma).sum()


@pytest.fixture(scope="module")
def density():
    return jb.build_log_density(MODEL, DATA)


def test_terms_and_values_match_their_closed_forms(density):
    prior, likelihood = compute_expected()
    assert density.dimension == 3
    assert density(POSITION) == pytest.approx(prior + likelihood)
    assert density.compute_log_prior(POSITION) == pytest.approx(prior)
    assert density.compute_log_likelihood(POSITION) == pytest.approx(likelihood)
    values = density.constrain_position(POSITION)
    assert (values["sigma"], values["gap"]) == pytest.approx((np.exp(0.2), -0.7))
    np.testing.assert_allclose(density.unconstrain_values(values), POSITION)
    round_trip = jax.jit(lambda x: density.unconstrain_values(density.constrain_position(x)))
    np.testing.assert_allclose(round_trip(POSITION), POSITION)


def test_derivatives_of_both_modes_match_finite_differences(density):
    def differentiate(function):
        steps = 1e-5 * np.eye(3)
        return np.array([function(POSITION + h) - function(POSITION - h) for h in steps]) / 2e-5

    expected = differentiate(lambda x: sum(compute_expected(x)))
    for derivative in jax.grad, jax.jacfwd:
        np.testing.assert_allclose(derivative(density)(POSITION), expected, rtol=1e-7)
    hessian = jax.hessian(density)(POSITION)
    np.testing.assert_allclose(hessian, differentiate(jax.grad(density)), rtol=1e-6, atol=1e-9)


def test_density_is_an_argument_that_compiles_once_for_rebuilt_models(density, count_compilations):
    evaluate = jax.jit(lambda density, position: density(position))
    evaluate(density, POSITION)
    wider = MODEL.replace(prior={"effect": dist.Normal(0, 6)})
    other = jb.build_log_density(wider, DATA | {"y": [2, 2, 2]})
    assert count_compilations(lambda: evaluate(other, POSITION)) == 0
    stacked = jax.tree.map(lambda *x: jnp.stack(x), density, other)
    actual = jax.vmap(evaluate, (0, None))(stacked, POSITION)
    np.testing.assert_allclose(actual, [density(POSITION), other(POSITION)])
    with pytest.raises(jb.InputError, match=r"jax\.vmap"):
        jb.mle(stacked)


def test_labels_survive_a_jitted_function(density):
    identity = jax.jit(lambda density: density)
    other = jb.build_log_density(MODEL, DATA | {"site": ["v", "u", "v"]})
    assert [identity(x).coords["site"].tolist() for x in (density, other)] == [
        ["a", "b"],
        ["u", "v"],
    ]


def test_replace_data_takes_labels_and_floats_for_integers(density):
    changes = {"site": ["a", "a", "b"], "x": [0.5, 1.5, 2.5], "y": [0.25, 0.5, 0.75]}
    expected = sum(compute_expected(codes=(0, 0, 1), x=changes["x"], y=changes["y"]))
    assert density.replace_data(changes)(POSITION) == pytest.approx(expected)
    assert density.replace_data(pd.DataFrame(changes).assign(note="z"))(POSITION) == pytest.approx(
        expected
    )
    traced = {"site": np.array([0, 0, 1]), "x": np.array(changes["x"]), "y": np.array(changes["y"])}
    assert jax.jit(lambda x: density.replace_data(x)(POSITION))(traced) == pytest.approx(expected)
    returned = jax.jit(density.replace_data)(traced)
    at = density.constrain_position(POSITION)
    assert jb.log_likelihood(returned, at=at) == pytest.approx(expected - compute_expected()[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [1.0, 2.0]}, r"'y' has shape \(2,\), not \(3,\)"),
        ({"y": [1.0, np.nan, 2.0]}, r"y\[1\] is missing"),
        ({"site": ["a", "b", "c"]}, "not among the labels"),
        ({"why": [1, 2, 3]}, "no data entry"),
    ],
)
def test_replace_data_validates_concrete_values(density, changes, message):
    with pytest.raises(jb.InputError, match=message):
        density.replace_data(changes)


def test_data_that_a_transformation_made_invalid_are_rejected_by_top_level_calls():
    model = jb.Model({"rate": dist.Gamma(2, 1)}, {"k": lambda rate: dist.Poisson(rate)})
    density = jb.build_log_density(model, {"k": [1, 2]})
    with pytest.raises(jb.InputError, match=r"k\[1\] is -2"):
        jb.mle(jax.jit(density.replace_data)({"k": np.array([1, -2])}))


def test_replace_data_moves_the_imputed_elements():
    model = jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(mu, 1)}, impute="y")
    density = jb.build_log_density(model, {"y": [np.nan, 1.0, 2.0]})
    moved = density.replace_data({"y": [3.0, 4.0, np.nan]})
    assert moved.coords["y_position"].tolist() == [2]
    assert moved([0.0, 0.5]) == pytest.approx(stats.norm.logpdf([3, 4, 0.5]).sum())
    with pytest.raises(jb.InputError, match="2 missing values"):
        density.replace_data({"y": [np.nan, np.nan, 2.0]})


def test_density_can_be_built_from_traced_priors_and_data():
    def compute(scale, y):
        model = jb.Model({"mu": dist.Normal(0, scale)}, {"y": lambda mu: dist.Normal(mu, 1)})
        return jb.build_log_density(model, {"y": y})(jnp.ones(1))

    by_scale, by_data = jax.jit(jax.grad(compute, (0, 1)))(2.0, np.array([3.0, 0.0]))
    assert by_scale == pytest.approx(1 / 8 - 1 / 2)
    np.testing.assert_allclose(by_data, [-2, 1])


def test_discrete_parameters_are_a_separate_argument():
    model = jb.Model({"k": dist.Poisson(2.0), "x": lambda k: dist.Normal(k, 1)})
    density = jb.build_log_density(model)
    assert density([0.5], {"k": 3}) == pytest.approx(
        stats.poisson.logpmf(3, 2) + stats.norm.logpdf(2.5)
    )
    with pytest.raises(jb.InputError, match="Give the discrete k"):
        density([0.5])


def test_invalid_arguments_are_named(density):
    with pytest.raises(jb.InputError, match=r"shape \(3,\), not \(4,\)"):
        density(np.zeros(4))
    with pytest.raises(jb.InputError, match="sigma is outside its support"):
        density.unconstrain_values({"effect": 0, "sigma": -1})
    with pytest.raises(jb.InputError, match="already holds its data"):
        jb.mle(density, DATA)


def test_pickle_restores_the_density(density):
    restored = pickle.loads(cloudpickle.dumps(density))
    assert restored(POSITION) == density(POSITION)
    assert restored.coords["site"].tolist() == ["a", "b"]


def test_jitted_function_returns_each_density_with_its_own_prepare_and_start():
    copy = jax.jit(lambda density: density)
    for transform in np.log, np.sqrt:
        model = jb.Model(
            {"b": dist.Flat()},
            {"y": lambda b, x: dist.Normal(b * x, 1)},
            prepare=lambda data, transform=transform: {**data, "x": transform(data["x"])},
        )
        assert copy(jb.build_log_density(model, {"x": [2.0], "y": [1.0]})).source is model
    for start in 2.1, -2.1:
        density = jb.build_log_density(
            jb.Density(lambda p: -((p["a"] ** 2 - 4) ** 2), {"a": start})
        )
        assert jb.posterior_mode(copy(density)).estimate["a"] == pytest.approx(2 * np.sign(start))


def test_integers_that_replace_booleans_keep_their_values():
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x, 1)})
    density = jb.build_log_density(model, {"x": [True, False], "y": [0.0, 0.0]})

    def evaluate(x):
        return density.replace_data({"x": x})([1.0])

    x = np.array([3, 2])
    assert [evaluate(x), jax.jit(evaluate)(x)] == pytest.approx([stats.norm.logpdf(x).sum()] * 2)


def test_simulated_counts_are_not_cast_to_the_booleans_that_were_observed():
    likelihood = {"n": dist.Poisson(5), "z": lambda n, mu: dist.Normal(n + mu, 1e-3)}
    model = jb.Model({"mu": dist.Normal(0, 1e-3)}, likelihood)
    draws = jb.prior_predictive(model, {"n": [True, False], "z": [0.0, 0.0]}, seed=0, draws=50)
    assert np.max(draws["n"]) > 1
    np.testing.assert_allclose(draws["z"], draws["n"], atol=0.01)


@pytest.mark.parametrize("name", ["x", "y"])
def test_replace_data_aligns_a_series_in_another_order(name):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [2.0, 4.0, 6.0]})
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x, 1)})
    density = jb.build_log_density(model, frame)
    assert density.replace_data(frame[::-1])([1.0]) == pytest.approx(density([1.0]))
    assert density.replace_data({name: frame[name][::-1]})([1.0]) == pytest.approx(density([1.0]))
