"""A warm-up composed from `jb.adaptation`: NUTS with dual averaging and a dense mass matrix."""

import functools

import jax
import numpy as np

import jaxbayes as jb
from jaxbayes import adaptation, kernels
from jaxbayes import distributions as dist

model = jb.Model(
    prior={"beta": dist.Normal(0, 5).expand(2)},
    likelihood={"y": lambda beta, x: dist.Poisson(log_rate=beta[0] + beta[1] * x)},
)
rng = np.random.default_rng(0)
x = rng.normal(5, 1, 200)
density = jb.build_log_density(model, {"x": x, "y": rng.poisson(np.exp(0.4 * x - 1))})


@functools.partial(jax.jit, static_argnames="length")
def run_window(kernel, density, positions, key, length):
    """Return the states and statistics of a window, with the leading axes (chain, draw)."""

    def step(state, key):
        state, info = kernel.step(key, density, state)
        return state, (state.inner, info)

    def run_chain(position, keys):
        return jax.lax.scan(step, kernel.init(density, position), keys)[1]

    return jax.vmap(run_chain)(positions, jax.random.split(key, (len(positions), length)))


step_adapter = adaptation.StepSizeAdapter(target_accept=0.85)
mass_adapter = adaptation.MassMatrixAdapter()
schedule = [
    adaptation.Phase(mass_adapter, window_lengths=(40, 40, 40)),
    adaptation.Phase(None, window_lengths=(40,)),  # the step size alone
]

step_state, mass_state = step_adapter.init_state(), mass_adapter.init_state(density.dimension)
positions, key = rng.uniform(-1, 1, (4, density.dimension)), jax.random.key(0)
for phase in schedule:
    for length in phase.get_window_lengths():
        key, window_key = jax.random.split(key)
        kernel = step_adapter.wrap_kernel(step_state, kernels.NUTS(1.0, mass_state.metric))
        states, info = jax.device_get(run_window(kernel, density, positions, window_key, length))
        positions = states.position[:, -1]
        step_state = step_adapter.update_state(step_state, info["step_size"])
        if phase.adapter is not None:
            mass_state = phase.adapter.update_state(mass_state, states.position, states.gradient)

tuned = kernels.NUTS(step_state.step_size, mass_state.metric)
init = [density.constrain_position(position) for position in positions]
draws = jb.sample(density, seed=0, method=tuned, init=init, warmup=0)
print(f"step size {step_state.step_size:.2f}, {draws.stats['n_steps'].mean():.1f} steps a draw")
print(draws["beta"].mean(axis=(0, 1)))
