"""What a conversion carries over, what it refuses, and the forms of data that it takes."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpyro import distributions as nd
from numpyro.contrib.control_flow import cond
from scipy import stats

import jaxbayes as jb
from benchmarks.galleries import data, numpyro_models, pymc_models
from jaxbayes import distributions as dist
from jaxbayes.model.hierarchy import find_hierarchy
from jaxbayes.model.sufficient import attach_statistics

ROWS = {"x": data.x, "y": data.y}


def build_numpyro_density(function, arguments):
    return jb.build_log_density(jb.convert_numpyro_model(function), arguments)


def test_import_loads_neither_library():
    code = (
        "import sys, jaxbayes as jb; jb.sample, jb.convert_numpyro_model, jb.convert_pymc_model;"
        "sys.exit('numpyro' in sys.modules or 'pymc' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("library", ["numpyro", "pymc"])
def test_names_dims_and_rewrites_carry_over(library):
    def build(name):
        if library == "numpyro":
            return build_numpyro_density(*numpyro_models.MODELS[name])
        return jb.build_log_density(jb.convert_pymc_model(pymc_models.build_model(name)), {})

    regression, hierarchy = build("regression"), build("varying_intercepts")
    assert set(regression.program.recorded) == {"intercept", "slope", "sigma", "mean"}
    assert regression.model.dims["obs"] == ("row",)
    np.testing.assert_array_equal(regression.data["obs"], data.y)
    assert "obs" in attach_statistics(regression).statistics
    assert find_hierarchy(hierarchy).centered == ["intercept"]
    assert hierarchy.get_labels("intercept")[1] == {"pymc": "intercept[b]"}.get(
        library, "intercept[1]"
    )


def test_rebuilt_model_shares_its_program():
    first = build_numpyro_density(numpyro_models.regression, ROWS)
    second = build_numpyro_density(numpyro_models.regression, {"x": data.y, "y": data.x})
    assert first.program is second.program


def test_data_in_any_form_give_one_density():
    frame, position = (
        pd.DataFrame(ROWS).rename(index=str).assign(note="text"),
        np.array([0.3, 1.0, -0.2]),
    )
    expected = float(build_numpyro_density(numpyro_models.regression, ROWS)(position))
    shuffled = frame.sample(frac=1, random_state=0)
    lists = {name: x.tolist() for name, x in ROWS.items()}
    for form in (frame, lists, {"x": frame.x, "y": shuffled.y}):
        actual = build_numpyro_density(numpyro_models.regression, form)(position)
        assert float(actual) == pytest.approx(expected)


def test_series_keeps_the_meaning_that_pandas_gives_it():
    def model(y):
        numpyro.sample("y", nd.Normal(numpyro.sample("mu", nd.Normal()), y.std()), obs=y.to_numpy())

    density = build_numpyro_density(model, {"y": pd.Series([1.0, 2.0, 4.0])})
    expected = stats.norm(0, np.std([1, 2, 4], ddof=1)).logpdf([1, 2, 4]).sum()
    assert float(density.compute_log_likelihood(np.zeros(1))) == pytest.approx(expected)


def test_data_that_the_trace_holds_cannot_be_replaced():
    hierarchy = build_numpyro_density(*numpyro_models.MODELS["varying_intercepts"])
    with pytest.raises(jb.InputError, match="outside JAX"):
        hierarchy.replace_data({"group": data.group[::-1]})
    weighted = build_numpyro_density(*numpyro_models.MODELS["weighted"])
    with pytest.raises(jb.InputError, match="'log_y' is computed from it"):
        weighted.replace_data({"y": np.ones(data.ROW_COUNT)})


def test_pymc_data_are_replaced_by_name_and_follow_set_data():
    model, position = pymc_models.build_model("regression"), np.zeros(3)
    converted = jb.convert_pymc_model(model)
    density = jb.build_log_density(converted, {"x": np.zeros(2), "y": [1.0, 2.0]})
    expected = stats.norm.logpdf([1, 2]).sum()
    assert float(density.compute_log_likelihood(position)) == pytest.approx(expected)
    pm.set_data({"y": np.ones(data.ROW_COUNT)}, model)
    actual = jb.build_log_density(converted, {}).compute_log_likelihood(position)
    assert float(actual) == pytest.approx(data.ROW_COUNT * stats.norm.logpdf(1))
    with pytest.raises(jb.InputError, match="'z'"):
        jb.build_log_density(converted, {"z": data.x})


def test_replace_changes_a_prior():
    model = jb.convert_numpyro_model(numpyro_models.regression)
    changed = model.replace(prior={"slope": dist.Normal(0, 10)})
    priors = [
        jb.build_log_density(x, ROWS).compute_log_prior(np.zeros(3)) for x in (model, changed)
    ]
    assert float(priors[0] - priors[1]) == pytest.approx(np.log(2))


def sample_with_param():
    numpyro.sample("x", nd.Normal(numpyro.param("offset", 0.0)))


def sample_subsample():
    with numpyro.plate("rows", 100, subsample_size=10):
        numpyro.sample("x", nd.Normal())


def sample_discrete_series():
    def advance(previous, _):
        return numpyro.sample("state", nd.Bernoulli(0.2 + 0.6 * previous)), None

    numpyro_models.scan(advance, 0, jnp.arange(5))


def sample_sphere():
    numpyro.sample("direction", nd.ProjectedNormal(jnp.ones(3)))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (sample_with_param, "offset"),
        (sample_subsample, "rows"),
        (sample_discrete_series, "state"),
        (sample_sphere, "direction"),
    ],
)
def test_numpyro_feature_is_refused_by_name(function, name):
    with pytest.raises(jb.InputError, match=name):
        build_numpyro_density(function, {})


def add_minibatch():
    batch = pm.Minibatch(data.y, batch_size=5)
    pm.Normal("unsupported", pm.Normal("mu"), observed=batch, total_size=len(data.y))


def add_noise():
    pm.Deterministic("unsupported", pm.Normal("mu") + pm.Normal.dist())


def add_python_operation():
    class Double(pt.Op):
        itypes = otypes = (pt.dscalar,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = 2 * inputs[0]

    pm.Normal("unsupported", Double()(pm.Normal("mu")), observed=1.0)


@pytest.mark.parametrize("add_variables", [add_minibatch, add_noise, add_python_operation])
def test_pymc_feature_is_refused_by_name(add_variables):
    with pm.Model() as model:
        add_variables()
    with pytest.raises(jb.InputError, match="'unsupported'"):
        jb.build_log_density(jb.convert_pymc_model(model), {})


def test_pymc_dims_module_is_refused_by_name():
    import pymc.dims

    with pm.Model(coords={"group": range(3)}) as model:
        pymc.dims.Normal("effect", dims="group")
    with pytest.raises(jb.InputError, match=r"pymc\.dims.*effect"):
        jb.build_log_density(jb.convert_pymc_model(model), {})


def test_pymc_multivariate_family_has_parameters_for_each_row():
    counts = np.array([[1, 1, 2], [4, 0, 0]])
    with pm.Model() as model:
        pm.DirichletMultinomial("counts", 4, pm.HalfNormal("alpha", shape=(2, 3)), observed=counts)
    density = jb.build_log_density(jb.convert_pymc_model(model), {})
    position = np.linspace(-1, 1, 6)
    expected = stats.dirichlet_multinomial.logpmf(counts, np.exp(position).reshape(2, 3), 4).sum()
    assert float(density.compute_log_likelihood(position)) == pytest.approx(expected)


def test_observed_subclass_needs_no_support():
    class Quadratic(nd.Distribution):
        def __init__(self, loc):
            self.loc = loc
            super().__init__(jnp.shape(loc))

        def log_prob(self, value):
            return -((value - self.loc) ** 2)

    def model(y):
        numpyro.sample("y", Quadratic(numpyro.sample("mu", nd.Normal())), obs=y)

    density = build_numpyro_density(model, {"y": np.array([1.0, 2.0])})
    assert float(density.compute_log_likelihood(np.zeros(1))) == pytest.approx(-5)


@pytest.mark.parametrize("batch_shape", [(4,), (2, 4)])
def test_unused_elements_of_obs_mask_depend_on_no_parameter(batch_shape):
    y, is_observed = np.ones(batch_shape), np.array([True, False, True, True])

    def model(y):
        sigma = numpyro.sample("sigma", nd.HalfNormal())
        with numpyro.plate_stack("row", batch_shape):
            numpyro.sample("y", nd.LogNormal(1.0, sigma), obs=y, obs_mask=is_observed)

    density = build_numpyro_density(model, {"y": y})
    log_y = np.linspace(-1, 1, y.size).reshape(batch_shape)
    prior = stats.norm(np.where(is_observed, 0, 1), np.where(is_observed, 1, 2))
    expected = stats.halfnorm.logpdf(2) + np.log(2) + prior.logpdf(log_y).sum()
    actual = density.compute_log_prior(np.append(np.log(2), log_y))
    assert float(actual) == pytest.approx(expected)


def test_site_inside_cond_has_the_prior_of_its_branch():
    def model():
        def sample_effect(loc):
            return lambda _: numpyro.sample("effect", nd.Normal(loc, 2.0))

        is_positive = numpyro.sample("switch", nd.Normal()) > 0
        cond(is_positive, sample_effect(1.0), sample_effect(-3.0), None)

    density = build_numpyro_density(model, {})
    for switch, loc in [(0.5, 1), (-0.5, -3)]:
        expected = stats.norm.logpdf(switch) + stats.norm(loc, 2).logpdf(0.2)
        position = density.unconstrain_values({"switch": switch, "effect": 0.2})
        assert float(density(position)) == pytest.approx(expected)


def sample_regression(row_count, x, y=None, is_doubled=False):
    slope = numpyro.sample("slope", nd.Normal())
    with numpyro.plate("row", row_count):
        numpyro.sample("obs", nd.Normal((2 if is_doubled else 1) * slope * x), obs=y)


def test_fit_with_a_boolean_argument_is_loaded_and_predicts_one_row(tmp_path):
    model = jb.convert_numpyro_model(sample_regression)
    arguments = {**ROWS, "row_count": data.ROW_COUNT, "is_doubled": True}
    fit = jb.posterior_mode(model, arguments)
    fit.save(tmp_path / "fit")
    for result in (fit, jb.load(tmp_path / "fit", model, arguments)):
        actual = result.predict({"x": np.ones(1)}).estimate["obs"]
        assert actual == pytest.approx([4 * data.x @ data.y / (4 * data.x @ data.x + 1)])


def test_prediction_names_an_argument_that_cannot_be_resized():
    def model(x, y):
        mean = numpyro.sample("slope", nd.Normal()) * x
        numpyro.sample("obs", nd.Normal(mean).mask(~np.isnan(y)), obs=y)

    arguments = {"x": np.ones(3), "y": np.array([1.0, np.nan, 2.0])}
    fit = jb.posterior_mode(jb.convert_numpyro_model(model), arguments)
    assert fit.estimate["slope"] == pytest.approx(1)
    with pytest.raises(jb.InputError, match="fitted length: y"):
        fit.predict({"x": np.ones(2)})
