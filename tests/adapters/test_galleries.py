"""A converted model has the log density and the gradient that its own library gives."""

import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density
from pymc.model.transform.conditioning import remove_value_transforms

import jaxbayes as jb
from benchmarks.galleries import numpyro_models, pymc_models


def assert_same_density(density, compute_expected):
    """`compute_expected` gives the value and gradient at constrained values, with no Jacobian."""
    program, rng = density.program, np.random.default_rng(0)

    def evaluate(position, discrete):
        trace = program.trace_unconstrained(position, density.arguments, discrete)
        return trace.compute_log_density() - trace.log_jacobian, trace.parameters

    @jax.jit
    def differentiate(position, direction, discrete):
        return jax.jvp(lambda x: evaluate(x, discrete), (position,), (direction,))

    for _ in range(3):
        position, direction = 0.7 * rng.normal(size=(2, density.dimension))
        discrete = {name: rng.integers(10, 30) for name in program.discrete}
        (actual, values), (slope, tangents) = differentiate(position, direction, discrete)
        expected, gradient = compute_expected(values)
        assert actual == pytest.approx(float(expected), rel=1e-8)
        expected_slope = sum(np.vdot(gradient[k], tangents[k]) for k in values if k not in discrete)
        assert slope == pytest.approx(float(expected_slope), rel=1e-6)


@pytest.mark.parametrize("name", numpyro_models.MODELS)
def test_numpyro_density_is_reproduced(name):
    function, data = numpyro_models.MODELS[name]

    def compute_log_joint(values):
        return log_density(function, (), data, values)[0]

    density = jb.build_log_density(jb.convert_numpyro_model(function), data)
    assert_same_density(density, jax.jit(jax.value_and_grad(compute_log_joint, allow_int=True)))


@pytest.mark.parametrize("name", pymc_models.MODELS)
def test_pymc_density_is_reproduced(name):
    model = pymc_models.build_model(name)
    density = jb.build_log_density(jb.convert_pymc_model(model), {})
    model.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
    plain = remove_value_transforms(model)
    continuous = plain.continuous_value_vars
    outputs = [plain.logp(), *(plain.dlogp([plain.values_to_rvs[x]]) for x in continuous)]
    function = plain.compile_fn(
        outputs, inputs=plain.value_vars, mode="FAST_COMPILE", on_unused_input="ignore"
    )

    def compute_expected(values):
        value, *gradients = function({k: np.asarray(x) for k, x in values.items()})
        return value, {x.name: g for x, g in zip(continuous, gradients, strict=True)}

    assert_same_density(density, compute_expected)
