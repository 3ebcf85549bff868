"""Writing a model: entries, dims, groups, bind, replace and Density."""

import copy
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.model import build_log_density

STANDARD = dist.Normal(0, 1)
DATA = {"y": np.array([1.0, -2.0, 4.0]), "sigma": np.array([1.0, 2.0, 3.0])}


def schools():
    return jb.Model(
        prior={
            "theta": lambda mu, tau: dist.Normal(mu, tau).expand(3),
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
        },
        likelihood={"y": lambda _mean, sigma: dist.Normal(_mean, sigma)},
        derived={"_mean": lambda twice: twice / 2, "twice": lambda theta: 2 * theta},
        dims={"theta": "school", "y": "school"},
    )


def log_density(model, position, data=None):
    target = build_log_density(model, data)
    return jax.jit(target.program.compute_log_density)(np.array(position), target.arguments)


def test_the_log_density_with_entries_in_any_order():
    theta, mu, tau = np.array([0.1, 0.2, 0.3]), 0.4, 2.0
    expected = (
        stats.norm.logpdf(theta, mu, tau).sum()
        + stats.norm.logpdf(mu, 0, 5)
        + stats.halfcauchy.logpdf(tau, scale=5)
        + np.log(tau)
        + stats.norm.logpdf(DATA["y"], theta, DATA["sigma"]).sum()
    )
    assert log_density(schools(), [*theta, mu, np.log(tau)], DATA) == pytest.approx(expected)


def test_private_derived_values_are_not_recorded():
    assert list(build_log_density(schools(), DATA).program.recorded) == [
        "theta",
        "mu",
        "tau",
        "twice",
    ]


def test_a_support_that_depends_on_a_parameter_has_its_jacobian():
    model = jb.Model(
        {"top": dist.Flat(supports.positive), "x": lambda top: dist.Flat(supports.interval(0, top))}
    )
    assert log_density(model, [np.log(3), 0.0]) == pytest.approx(np.log(3 * 3 / 4))


def test_an_entry_may_name_its_own_observation_but_is_then_not_simulated():
    model = jb.Model(
        {"rho": STANDARD}, {"y": lambda rho, y: dist.Normal(rho * jnp.append(0, y[:-1]), 1)}
    )
    expected = stats.norm.logpdf(DATA["y"], [0, 0.5, -1]).sum()
    assert jb.log_likelihood(model, DATA, at={"rho": 0.5}) == pytest.approx(expected)
    with pytest.raises(jb.Error, match="'y' cannot be simulated"):
        jb.prior_predictive(model, DATA, seed=0)


def test_a_model_is_immutable():
    prior = {"a": STANDARD}
    model = jb.Model(prior)
    prior["b"] = STANDARD
    assert list(model.prior) == ["a"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.prior = prior
    with pytest.raises(TypeError):
        model.prior["b"] = STANDARD
    assert list(copy.deepcopy(model).entries) == ["a"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"prior": {"a": lambda b: 0, "b": lambda a: 0}}, "cycle: '.' needs '.' needs"),
        ({"prior": {"a": lambda a: 0}}, "cycle: 'a' needs 'a'"),
        ({"prior": {"a": STANDARD, "b": lambda a=1: 0}}, "'b', the default argument 'a' shadows"),
        ({"prior": {"a": STANDARD}, "derived": {"a": lambda: 0}}, "'a' is in two"),
        ({"prior": {"a": dist.Normal}}, "'a' must be a distribution"),
        ({"prior": {"a": 3.0}}, "'a' must be a distribution"),
        ({"prior": {"a": stats.norm(0, 1)}}, "'a' must be a distribution"),
        ({"prior": {"a": lambda *values: 0}}, "must name each thing"),
        ({"prior": [STANDARD]}, "prior must be a dict"),
        ({"prior": {"a": STANDARD}, "dims": {"a": "a"}}, "both a variable and a dim"),
        ({"prior": {"draw": STANDARD}}, "both a variable and a dim"),
        ({"prior": {"a": STANDARD}, "dims": {"a": ("k", "k")}}, "must differ"),
        ({"prior": {"a": STANDARD}, "groups": "a"}, "'a' is in groups"),
    ],
)
def test_faults_in_the_graph(parts, message):
    with pytest.raises(jb.InputError, match=message):
        jb.Model(**parts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prior": {"theta": lambda mu, tua: 0}}, "'theta' needs 'tua'.*Did you mean 'tau'"),
        ({"likelihood": {"y": lambda mu, sigma=1: 0}}, "default argument 'sigma' shadows"),
        ({"likelihood": {"y": lambda mu: mu}}, "'y' must return a distribution"),
        ({"derived": {"twice": lambda mu: STANDARD}}, "'twice' must return an array"),
        ({"derived": {"twice": lambda mu: None}}, "'twice' must return an array"),
        ({"derived": {"twice": lambda mu: np.exp(mu)}}, "'twice' failed.*Use jax.numpy"),
        ({"derived": {"twice": lambda mu: max(mu, 0)}}, "'twice' failed.*jnp.where"),
        ({"derived": {"twice": lambda theta: theta + jnp.ones(2)}}, r"'twice' failed.*\(3,\)"),
        ({"dims": {"thetas": "school"}}, "dims names 'thetas'.*Did you mean 'theta'"),
        ({"dims": {"mu": "school"}}, r"'mu' has shape \(\), which does not match its dims"),
        ({"prior": {"theta": STANDARD.expand(1)}}, "'school' has length 3 in 'y', but 1"),
    ],
)
def test_faults_that_show_with_the_data(changes, message):
    with pytest.raises(jb.InputError, match=message):
        build_log_density(schools().replace(**changes), DATA)


def test_bind():
    model = jb.Model(
        prior={f"mu_{k}": STANDARD for k in range(2)},
        likelihood={
            f"y {k}": jb.bind(lambda mu, k=k: dist.Normal(mu, k + 1), mu=f"mu_{k}")
            for k in range(2)
        },
    )
    actual = jb.log_likelihood(model, {"y 0": 1.0, "y 1": 2.0}, at={"mu_0": 0.5, "mu_1": -1})
    assert actual == pytest.approx(stats.norm.logpdf([1, 2], [0.5, -1], [1, 2]).sum())
    assert jb.bind(lambda **named: 0, a="u", b="v").needs == ("u", "v")
    with pytest.raises(jb.InputError, match=r"no argument 'mean'.*'means'"):
        jb.bind(lambda means: 0, mean="mu")
    with pytest.raises(jb.InputError, match="variable's name, not to 3"):
        jb.bind(lambda mu: 0, mu=3)


def test_replace_changes_adds_and_removes():
    model = schools()
    changed = model.replace(prior={"mu": lambda top: dist.Normal(top, 1), "top": STANDARD})
    assert changed.parents("mu") == {"top"}
    assert not model.parents("mu")
    alone = model.replace(likelihood={"y": None})
    assert build_log_density(alone).program.get_dimension() == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"priors": {}}, "Did you mean 'prior'"),
        ({"prior": {"thetta": STANDARD}}, "Did you mean 'theta'"),
        ({"derived": {"twise": None}}, "Did you mean 'twice'"),
    ],
)
def test_replace_notices_misspellings(changes, message):
    with pytest.raises(jb.InputError, match=message):
        schools().replace(**changes)


def test_priors_expand_to_groups_and_coords():
    model = jb.Model(
        prior={"a": STANDARD, "p": dist.Dirichlet([1, 1])},
        likelihood={"y": lambda a, county: dist.Normal(a[county, 0], 1)},
        dims={"a": ("county", "term"), "p": ("county", "side")},
        groups=["county"],
    )
    data = DATA | {"county": ["v", "u", "v"]}
    target = build_log_density(model, data, {"term": ["level", "slope"], "county": ["w", "v", "u"]})
    assert target.data["county"].tolist() == [1, 2, 1]
    assert target.get_labels("a")[:3] == ["a[w, level]", "a[w, slope]", "a[v, level]"]
    assert target.program.variables["p"] == ((3, 2), (3, 1))
    for coords, message in [
        ({"county": ["v", "w"]}, r"county\[1\] is 'u', which is not among"),
        ({"term": ["s", "s"]}, "distinct labels"),
        ({"terms": ["s"]}, "Did you mean 'term'"),
        ({"side": ["left", "middle", "right"]}, "'side' has length 2 in 'p', but 3"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            build_log_density(model, data, coords)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"taus": 1}, "Did you mean 'tau'"),
        ({"theta": [1, 2]}, r"'theta' has shape \(2,\), not \(3,\)"),
        ({"theta": [1, np.nan, 2]}, r"theta\[1\] is not a number"),
        ({"tau": -1}, "tau is outside its support"),
    ],
)
def test_values_from_the_user_are_checked(changes, message):
    with pytest.raises(jb.InputError, match=message):
        build_log_density(schools(), DATA).validate_values(
            {"theta": 0, "mu": 0, "tau": 1} | changes, "at"
        )


def test_other_values_of_one_shape_compile_nothing(count_compilations):
    model = jb.Model({"mu": STANDARD}, {"y": lambda mu, sigma: dist.Normal(mu, sigma)})

    def evaluate(k):
        actual = jb.log_likelihood(model, DATA | {"y": np.full(3, float(k))}, at={"mu": k})
        assert actual == pytest.approx(stats.norm.logpdf(0, 0, DATA["sigma"]).sum())

    evaluate(0)
    assert count_compilations(lambda: list(map(evaluate, range(50)))) == 0


class Layer(NamedTuple):
    weight: object
    bias: object


def test_a_density_over_a_nested_pytree():
    def log_prob(params, data):
        first, second = params["layers"]
        mean = data["x"] @ first.weight + first.bias + second["gain"]
        return -jnp.sum(mean**2) - params["noise"]["scale"]

    init = {"layers": [Layer([1, 2], 3), {"gain": 0.5}], "noise": {"scale": 2.0}}
    names = ["layers.0.weight", "layers.0.bias", "layers.1.gain", "noise.scale"]
    data = {"x": [[1, 0], [0, 1]], "title": "unused"}
    for declared in ({"noise.scale": supports.positive}, {"noise": {"scale": supports.positive}}):
        density = jb.Density(log_prob, init, declared)
        assert list(build_log_density(density, data).program.variables) == names
        actual = log_density(density, [1, 2, 3, 0.5, np.log(2)], data)
        assert actual == pytest.approx(-(4.5**2) - 5.5**2 - 2 + np.log(2))
    assert jb.log_likelihood(density, data, at=init) == pytest.approx(actual - np.log(2))


def test_a_density_keeps_its_own_copy_of_init():
    init = {"a": np.ones(2)}
    density = jb.Density(lambda p: -jnp.sum(p["a"] ** 2), init)
    init["a"][:], init["b"] = 7, 0.0
    assert jb.log_likelihood(density, at=density.init) == -2


def test_the_data_of_a_density():
    ragged = jb.Density(lambda x, series: x * sum(jnp.sum(each) for each in series), 0.0)
    assert jb.log_likelihood(ragged, [np.ones(2), np.ones(3)], at=2.0) == 10
    density = jb.Density(lambda x, data: x * jnp.sum(data["height"]), 0.0)
    frame = pd.DataFrame({"height": [1, 2], "name": ["u", None], "day": pd.Timestamp(0)})
    assert jb.log_likelihood(density, frame, at=2.0) == 6
    with pytest.raises(jb.InputError, match="Did you mean 'Height'"):
        build_log_density(density, frame.rename(columns=str.title))
    with pytest.raises(jb.InputError, match=r"log_prob\(params\) failed.*'data'"):
        build_log_density(density)


def test_faults_in_a_density():
    with pytest.raises(jb.InputError, match="Did you mean 'sigma'"):
        jb.Density(jnp.sum, {"sigma": 1.0}, {"sigm": supports.positive})
    with pytest.raises(jb.InputError, match=r"scalar, not shape \(2,\)"):
        build_log_density(jb.Density(lambda x: -(x**2), [0.0, 0.0]))
    with pytest.raises(jb.InputError, match="same dotted name"):
        jb.Density(jnp.sum, {"a.b": 0.0, "a": {"b": 0.0}})


def test_a_prior_is_right_where_its_value_underflows():
    model = jb.Model({"x": dist.Gamma(0.001, 1)})
    assert log_density(model, [-2000.0]) == pytest.approx(-2 - math.lgamma(0.001))
