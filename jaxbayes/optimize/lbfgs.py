"""Limited-memory BFGS, which needs gradients only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def run_lbfgs(
    function: Callable[[Array], Array],
    start: Array,
    scale: Array | float = 1.0,
    max_steps: int = 500,
) -> Array:
    """The point that optax's L-BFGS reaches as it maximizes a function. It works under `jit`.

    Args:
        function: The objective, to be maximized.
        start: The first point, at which the objective is finite.
        scale: A rough standard error for each coordinate, which removes the units.
        max_steps: It stops sooner once the gain of a step is negligible.
    """
    import optax

    def compute_loss(z: Array) -> Array:
        value = function(start + scale * z)
        return jnp.where(jnp.isnan(value), jnp.inf, -value)

    solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(compute_loss)

    def take_step(carry: Any) -> Any:
        z, state, count, _ = carry
        value, grad = value_and_grad(z, state=state)
        update, state = solver.update(grad, state, z, value=value, grad=grad, value_fn=compute_loss)
        gain = value - optax.tree.get(state, "value")
        return jnp.where(gain > 0, z + update, z), state, count + 1, gain > 1e-10

    z = jnp.zeros_like(start)
    initial = z, solver.init(z), 0, jnp.array(True)
    z, *_ = jax.lax.while_loop(lambda carry: carry[3] & (carry[2] < max_steps), take_step, initial)
    return start + scale * z
