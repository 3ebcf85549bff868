"""A model's log density in other JAX libraries: optax optimizes it, and BlackJAX samples it."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbayes as jb
from jaxbayes import distributions as dist

model = jb.Model(
    prior={"beta": dist.Normal(0, 2).expand(2), "dispersion": dist.Gamma(2, 0.5)},
    likelihood={
        "y": lambda X, beta, dispersion: dist.NegativeBinomial(jnp.exp(X @ beta), dispersion)
    },
)
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(300), rng.normal(size=300)])
y = rng.negative_binomial(4, 4 / (4 + np.exp(X @ [1.0, 0.5])))
density = jb.build_log_density(model, {"X": X, "y": y})

optimizer = optax.adam(0.05)


def update(carry, _):
    position, state = carry
    step, state = optimizer.update(-jax.grad(density)(position), state)
    return (optax.apply_updates(position, step), state), None


origin = jnp.zeros(density.dimension)
(mode, _), _ = jax.lax.scan(update, (origin, optimizer.init(origin)), length=500)

inverse_mass_matrix = jnp.linalg.inv(-jax.hessian(density)(mode))
nuts = blackjax.nuts(density, step_size=0.7, inverse_mass_matrix=inverse_mass_matrix)


def transition(state, key):
    state, _ = nuts.step(key, state)
    return state, state.position


_, positions = jax.lax.scan(transition, nuts.init(mode), jax.random.split(jax.random.key(0), 2000))
values, draws = jax.vmap(density.constrain_position)(positions), jb.sample(density, seed=0)

np.set_printoptions(precision=2)
for name, value in density.constrain_position(mode).items():
    print(f"{name}: optax mode", np.ravel(value))
    print("  BlackJAX mean", np.ravel(values[name].mean(0)))
    print("  jb.sample mean", np.ravel(draws[name].mean((0, 1))))
