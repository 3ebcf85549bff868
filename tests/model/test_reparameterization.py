"""In any centring, the surface is the model's own density under a change of variables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.adaptation import CenteringAdapter, CenteringState
from jaxbayes.kernels.integrators import GradientState
from jaxbayes.model import build_log_density
from jaxbayes.model.reparameterized_density import ReparameterizedDensity

RNG = np.random.default_rng(0)
DATA = {"y": RNG.normal(size=200), "g": RNG.integers(8, size=200), "x": RNG.normal(size=200)}
TOP = {"mu": dist.Normal(1, 2), "tau": dist.HalfNormal(1)}
SHAPE = np.array([[1.0, 0.6], [0.6, 2.0]])

# Each has priors below TOP, a mean, and the number of elements that can be recentred.
MODELS = {
    "levels": (
        {
            "state": lambda mu, tau: dist.StudentT(3 + tau, mu, tau).expand(2),
            "spread": lambda tau: dist.HalfCauchy(tau),
            "a": lambda state, spread: dist.Normal(jnp.repeat(state, 4), spread),
        },
        lambda a, g, mu, x: a[g] + mu * x,
        11,
    ),
    "scales": (
        {
            "a": lambda mu, tau: dist.LogNormal(mu, tau).expand(8),
            "b": lambda a: dist.Laplace(0, a[:2]),
            "top": lambda tau: dist.Uniform(0, tau),
        },
        lambda a, b, g, x, top: jnp.sin(a[g] * x) + b[0] * top,
        10,
    ),
    "vectors": (
        {
            "a": lambda mu, tau: dist.MultivariateNormal(mu * jnp.ones(2), tau * SHAPE).expand(2),
            "b": lambda a, tau: dist.MultivariateNormal(a[0], chol=tau * np.tril(SHAPE)),
            "c": lambda tau: dist.MultivariateNormal(np.zeros(2), precision=tau * SHAPE),
        },
        lambda a, b, c, g, x: a[g % 2, 0] + (b @ c) * x,
        6,
    ),
    "non-centred": (
        {
            "a": lambda mu, tau: dist.Normal(mu, tau),
            "local": dist.HalfCauchy(1).expand(16),
            "z": dist.StudentT(5, 0, 1).expand(16),
            "plain": dist.Normal(0, 1).expand(16),
        },
        lambda a, tau, local, z, plain, g, x: a + (tau * local * z)[g] + tau * plain[g] ** 2 * x,
        17,
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_density_and_gradient_under_any_centering(case):
    prior, mean, centred = MODELS[case]
    likelihood = {"y": lambda _mean, tau: dist.Normal(_mean, 1 + tau)}
    target = build_log_density(jb.Model(TOP | prior, likelihood, {"_mean": mean}), DATA)
    program, (surface, arguments) = target.program, ReparameterizedDensity.from_target(target)
    assert len(surface.centered_indices) == centred

    def evaluate(x, arguments):
        def plain_position(x):
            u = program.unconstrain(surface.compute_recorded(x, arguments), arguments.density)
            return u, u

        jacobian, u = jax.jacfwd(plain_position, has_aux=True)(x)
        state, frame = (
            GradientState.from_position(surface.build_function(arguments), x),
            surface.compute_location_scale(x, arguments),
        )
        return state, frame, u, program.compute_log_density(u, arguments.density), jacobian

    compiled = jax.jit(evaluate, compiler_options={"xla_backend_optimization_level": 0})

    def at(x, c):
        return jax.device_get(compiled(x, arguments._replace(centering=c)))

    rng = np.random.default_rng(1)
    for c in (np.zeros(centred), np.ones(centred), *rng.random((5, centred))):
        x, step = rng.normal(size=(2, surface.dimension)) * [[0.5], [1e-6]]
        state, frame, u, plain, jacobian = at(x, c)
        assert state.log_density == pytest.approx(plain + np.linalg.slogdet(jacobian)[1], rel=1e-11)
        rise = at(x + step, c)[0].log_density - at(x - step, c)[0].log_density
        assert 2 * state.gradient @ step == pytest.approx(rise, rel=1e-5)

        other = rng.random(centred)
        x[surface.centered_indices] = CenteringAdapter().remap_positions(
            CenteringState(c), CenteringState(other), x[surface.centered_indices], *frame
        )
        np.testing.assert_allclose(at(x, other)[2], u, atol=1e-12)
    np.testing.assert_allclose(at(x, surface.default_centering)[2], x, atol=1e-12)
