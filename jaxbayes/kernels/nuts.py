"""The no-U-turn sampler (Hoffman and Gelman 2014), with multinomial draws (Betancourt 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import Info, Kernel, LogDensityFunction, select
from jaxbayes.kernels.integrators import (
    MAX_ENERGY_ERROR,
    GradientState,
    PhasePoint,
    compute_energy,
    take_leapfrog_step,
)
from jaxbayes.kernels.metrics import DiagonalMetric, Metric
from jaxbayes.pytree import static
from jaxbayes.variates.standard import normal, uniform


class Trajectory(NamedTuple):
    """A trajectory as it grows. Momenta at both ends point outwards."""

    front: PhasePoint
    back: PhasePoint
    draw: tuple[GradientState, Array]  # one of its states, drawn by weight, with its energy
    weight: Array  # the sum of exp(−energy), relative to the start
    steps: Array
    acceptance: Array  # summed over steps
    has_turned: Array
    has_diverged: Array

    @property
    def can_extend(self) -> Array:
        return ~(self.has_turned | self.has_diverged)


class NUTS(Kernel[GradientState]):
    """The no-U-turn sampler: double a trajectory, forwards or backwards, until it makes a U-turn.

    Attributes:
        step_size: The leapfrog step size.
        metric: L, where L Lᵀ is the inverse mass matrix.
        jitter: Each transition varies its step within this fraction. A fixed step can put every
            doubling just past a full orbit, where the U-turn is not detected.
        depth_limit: A lower bound than `max_depth` that can change without a new compilation.
        max_depth: The maximum tree depth.
    """

    step_size: Numbers
    metric: Metric = DiagonalMetric()
    jitter: Numbers = 0.15
    depth_limit: Numbers = 30
    max_depth: int = static(default=10)

    def init(self, log_density: LogDensityFunction, position: Array) -> GradientState:
        return GradientState.from_position(log_density, position)

    def step(
        self, key: Array, log_density: LogDensityFunction, state: GradientState
    ) -> tuple[GradientState, Info]:
        momentum_key, jitter_key, doubling_key, leaf_key = jax.random.split(key, 4)
        metric, limit = self.metric, jnp.minimum(self.depth_limit, self.max_depth)
        step = self.step_size * (1 + self.jitter * (2 * uniform(jitter_key, ()) - 1))
        p = normal(momentum_key, state.position.shape)
        start_energy = compute_energy(state.log_density, p)

        def compute_force(z: Array) -> tuple[Array, GradientState]:
            new_state = GradientState.from_position(log_density, state.position + metric.colour(z))
            return metric.pull(new_state.gradient), new_state

        def add_leaf(carry: tuple[Array, Trajectory, Array]) -> tuple[Array, Trajectory, Array]:
            leaf, path, checkpoints = carry
            front, new_state = take_leapfrog_step(compute_force, path.front, step)
            new_energy = compute_energy(new_state.log_density, front.p)
            # The cap matters only far from the posterior, where energy can fall without bound.
            weight = jnp.exp(jnp.minimum(start_energy - new_energy, _get_max_log_weight(p)))
            u = uniform(jax.random.fold_in(leaf_key, path.steps), ())
            checkpoints, has_turned = _check_subtrees(leaf, front, checkpoints)
            path = path._replace(
                front=front,
                draw=select(
                    u * (path.weight + weight) < weight, (new_state, new_energy), path.draw
                ),
                weight=path.weight + weight,
                steps=path.steps + 1,
                acceptance=path.acceptance + jnp.minimum(weight, 1.0),
                has_turned=has_turned,
                has_diverged=new_energy - start_energy > MAX_ENERGY_ERROR,
            )
            return leaf + 1, path, checkpoints

        def double_trajectory(
            carry: tuple[Array, Trajectory, Array],
        ) -> tuple[Array, Trajectory, Array]:
            depth, old, checkpoints = carry
            u, v = uniform(jax.random.fold_in(doubling_key, depth), (2,))
            front, back = select(v < 0.5, (old.front, old.back), (old.back, old.front))
            _, new, checkpoints = lax.while_loop(
                lambda carry: (carry[0] < 1 << depth) & carry[1].can_extend,
                add_leaf,
                (
                    jnp.zeros((), int),
                    old._replace(front=front, back=back, weight=zero),
                    checkpoints,
                ),
            )
            # Favouring the new half over the old moves further, and leaves the density invariant.
            is_accepted = new.can_extend & (u * old.weight < new.weight)
            merged = new._replace(
                draw=select(is_accepted, new.draw, old.draw),
                weight=old.weight + new.weight,
                has_turned=new.has_turned | _is_u_turn(back.z, -back.p, new.front),
            )
            return depth + 1, merged, checkpoints

        zero, false = jnp.zeros_like(start_energy), jnp.zeros((), bool)
        start = PhasePoint(jnp.zeros_like(p), p, metric.pull(state.gradient))
        ends = start, start._replace(p=-p)
        path = Trajectory(
            *ends, (state, start_energy), zero + 1, jnp.zeros((), int), zero, false, false
        )
        checkpoints = jnp.zeros((self.max_depth, 2, *p.shape), p.dtype)
        depth, path, _ = lax.while_loop(
            lambda carry: (carry[0] < limit) & carry[1].can_extend,
            double_trajectory,
            (path.steps, path, checkpoints),
        )
        return path.draw[0], {
            "acceptance_rate": path.acceptance / path.steps,
            "diverging": path.has_diverged,
            "energy": path.draw[1],
            "n_steps": path.steps,
            "reached_max_treedepth": path.can_extend,
            "tree_depth": depth,
        }

    def count_gradients(self, info: Info) -> Numbers:
        return info["n_steps"]


def _get_max_log_weight(like: Array) -> float:
    return 0.5 * float(jnp.finfo(like.dtype).maxexp)


def _is_u_turn(z: Array, p: Array, end: PhasePoint) -> Array:
    """Whether either end of a span that began at (z, p) is moving towards the other."""
    span = end.z - z
    return (jnp.sum(span * p) < 0) | (jnp.sum(span * end.p) < 0)


def _check_subtrees(leaf: Array, phase: PhasePoint, checkpoints: Array) -> tuple[Array, Array]:
    """Look for a turn in each subtree that ends at this leaf, without recursion.

    A subtree of 2ᵏ leaves ends here if the leaf's number ends in k ones, and began at that number
    with those ones cleared. So each leaf is stored under its count of ones, and those still
    needed lie just below the current one (Phan, Pradhan and Jankowiak 2019).
    """
    bit_count = lax.population_count(leaf)
    subtree_count = lax.population_count(leaf & ~(leaf + 1))
    checkpoints = lax.dynamic_update_index_in_dim(
        checkpoints, jnp.stack([phase.z, phase.p]), bit_count, 0
    )

    def check(k: Array, has_turned: Array) -> Array:
        z, p = lax.dynamic_index_in_dim(checkpoints, k, keepdims=False)
        return has_turned | _is_u_turn(z, p, phase)

    return checkpoints, lax.fori_loop(
        bit_count - subtree_count, bit_count, check, jnp.zeros((), bool)
    )
