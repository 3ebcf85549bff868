"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).

The ladder has two legs that meet at the posterior (Surjanovic, Syed, Bouchard-Côté and Campbell
2022). One starts at a wide reference, usually the prior, and can reach modes that are not known.
The other starts at a mixture that is fitted to the known modes, and needs few replicas.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.arrays import Numbers
from jaxbayes.kernels.base import GRADIENT_COUNT, Info, Kernel, select
from jaxbayes.kernels.enumeration import sample_categorical
from jaxbayes.kernels.lockstep import LockStepHMC
from jaxbayes.kernels.student_mixture import StudentMixture, compute_log_sum
from jaxbayes.variates.standard import streams, uniform

LOG_RATIOS = "_log_ratios"
"""The key of `Info` for log(posterior / reference) at each replica, with its leg's reference."""
MAX_STEP_FACTOR = 1.5
"""A step size is uniform up to this multiple of the tuned one, so some steps fit narrow regions."""
TARGET_ACCEPT = 0.7
"""Near the optimum of HMC, 0.65 (Beskos, Pillai, Roberts, Sanz-Serna and Stuart 2013)."""
MAX_DISCRETE_UPDATES = 256
"""The elements that one transition updates. Each update evaluates the whole density."""
MAX_UNBOUNDED_JUMP = 64
"""The longest proposal for an integer that has no finite range."""


class ReplicaHMC(LockStepHMC):
    """The default move. Its few steps run in a plain loop, which compiles the gradient once."""

    def _repeat_step[T](self, count: Numbers, take_step: Callable[[T], T], initial: T) -> T:
        return lax.fori_loop(0, count, lambda _, carry: take_step(carry), initial)


class Replica(NamedTuple):
    """The unconstrained position, and the elements of the discrete parameters as one vector."""

    continuous: Numbers
    discrete: Numbers


class LogTerms(NamedTuple):
    """The log prior with its Jacobian, its terms for discrete parameters, and the log posterior."""

    prior: Array
    discrete_prior: Array
    posterior: Array


class TemperedDensity(Protocol):
    """What `ParallelTempering` takes in place of a log density function."""

    def compute_terms(self, replica: Replica) -> LogTerms: ...

    def sample_prior(self, key: Array) -> Replica: ...

    def sample_discrete(self, key: Array, continuous: Array) -> Replica:
        """Complete `continuous` with draws from the priors of the discrete parameters."""

    def compute_bounds(self, replica: Replica) -> tuple[Array, Array]:
        """Return the range of each discrete element, as reals that may be infinite."""


class TemperingState(NamedTuple):
    """The state of one ladder. `position` and `log_density` are those of its posterior replica.

    Attributes:
        is_fresh: Whether a replica has not been at the posterior since it left a reference.
        log_step_offsets: What adaptation has added to the log of each replica's step size.
        rejection_sums: The sum of the rejection probabilities of each pair's swaps.
        swap_counts: The number of terms in that sum. Those with a density of 0 are omitted, since
            no spacing of the ladder makes them rarer.
    """

    position: Replica
    log_density: Numbers
    replicas: Replica
    is_fresh: Numbers
    log_step_offsets: Numbers
    rejection_sums: Numbers
    swap_counts: Numbers


class ParallelTempering(Kernel[TemperingState]):
    """Redraw both ends of the ladder, move the other replicas, and swap neighbors.

    Replica r targets reference^(1 − β_r) · posterior^β_r. Before each move it draws a component of
    `mixture` given its position, and the move conditions on that label. So each mode has its own
    mass matrix, and the density stays invariant.

    Attributes:
        kernel: A reversible kernel for the continuous parameters. Each move sets its `metric`.
        inverse_temperatures: β, which rises from 0 to 1 at `posterior_index`, and falls to 0.
        replica_count: The replicas in use. Arrays have a fixed size, and the rest of each is idle.
        wide_reference: The reference of the first leg, or `None` for the prior.
        mixture: The reference of the second leg.
        prior_precisions: The first leg's reference precision in each component's coordinates.
        step_sizes: The factor on the metric of each replica.
        gain: The learning rate of the log step sizes. The density is invariant only with 0.
    """

    kernel: Any
    inverse_temperatures: Numbers
    posterior_index: Numbers
    replica_count: Numbers
    wide_reference: StudentMixture | None
    mixture: StudentMixture
    prior_precisions: Numbers
    step_sizes: Numbers
    gain: Numbers = 0.0

    def init(self, log_density: Any, position: Replica) -> TemperingState:
        count = len(self.inverse_temperatures)
        replicas = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), position)
        zeros, log_posterior = jnp.zeros(count), log_density.compute_terms(position).posterior
        return TemperingState(
            position, log_posterior, replicas, zeros > 0, zeros, zeros[1:], zeros[1:]
        )

    def step(
        self, key: Array, log_density: Any, state: TemperingState
    ) -> tuple[TemperingState, Info]:
        exponents, indices = self._compute_exponents(), np.arange(len(self.inverse_temperatures))
        move_key, reference_key, swap_key = streams(key, 3)
        step_sizes, last = self.step_sizes * jnp.exp(state.log_step_offsets), self.replica_count - 1

        def move_replica(index: Array) -> tuple[Replica, Array, Array]:
            rows = _take_rows((state.replicas, exponents, step_sizes), index)
            return self._move_replica(jax.random.fold_in(move_key, index), log_density, *rows)

        idle = state.replicas, jnp.full(len(indices), TARGET_ACCEPT), jnp.zeros(len(indices), int)
        moved, acceptance_rates, gradient_counts = _map_replicas(move_replica, 1, last, idle)
        is_fresh = state.is_fresh
        for index, new in zip(
            (0, last), self._sample_references(reference_key, log_density), strict=True
        ):
            # A draw that overflows, or is outside the period of an angle, is rejected.
            is_replaced = (indices == index) & jnp.isfinite(new.continuous).all()
            moved, is_fresh = select(is_replaced[:, None], new, moved), is_fresh | is_replaced

        def evaluate_replica(index: Array) -> Array:
            replica = _take_rows(moved, index)
            # Only these replicas can take part in a swap on the second leg in this transition.
            log_mixture = lax.cond(
                index >= self.posterior_index - 1,
                lambda: self.mixture.log_prob(replica.continuous),
                lambda: jnp.zeros(()),
            )
            return self._evaluate_ends(log_density, replica, log_mixture)

        terms = _map_replicas(evaluate_replica, 0, last + 1, jnp.zeros((len(indices), 3)))
        state = state._replace(is_fresh=is_fresh)
        state, order, restart_count = self._swap_replicas(swap_key, state, exponents, terms)
        errors = acceptance_rates - TARGET_ACCEPT
        state = state._replace(
            position=_take_rows(moved, order[self.posterior_index]),
            log_density=terms[order[self.posterior_index], 2],
            replicas=_take_rows(moved, order),
            log_step_offsets=state.log_step_offsets + self.gain * errors,
        )
        references = jnp.where(indices < self.posterior_index, terms[:, 0], terms[:, 1])
        return state, {
            "acceptance_rate": acceptance_rates[self.posterior_index],
            "restarted": restart_count > 0,
            LOG_RATIOS: terms[:, 2] - references,
            GRADIENT_COUNT: gradient_counts.sum(),
        }

    def _compute_exponents(self) -> Array:
        """Return each replica's powers of the wide reference, the mixture and the posterior."""
        beta = jnp.asarray(self.inverse_temperatures)
        is_first_leg = np.arange(len(beta)) < self.posterior_index
        return jnp.stack([(1 - beta) * is_first_leg, (1 - beta) * ~is_first_leg, beta], axis=1)

    def _evaluate_ends(
        self, density: TemperedDensity, replica: Replica, log_mixture: Array
    ) -> Array:
        """Return the log densities of the wide reference, the mixture and the posterior."""
        terms, x = density.compute_terms(replica), replica.continuous
        log_wide = terms.prior
        if self.wide_reference is not None:
            log_wide = self.wide_reference.log_prob(x) + terms.discrete_prior
        ends = jnp.stack([log_wide, log_mixture + terms.discrete_prior, terms.posterior])
        return jnp.where(jnp.isfinite(ends), ends, -jnp.inf)

    def _move_replica(
        self,
        key: Array,
        density: TemperedDensity,
        replica: Replica,
        exponents: Array,
        step_size: Array,
    ) -> tuple[Replica, Array, Array]:
        """Return the replica, the acceptance rate of its continuous move, and its gradients."""
        label_key, uniform_key, step_key, discrete_key = streams(key, 4)
        if len(replica.discrete):
            replica = _update_discrete(
                discrete_key,
                lambda x: _sum_terms(exponents, self._evaluate_ends(density, x, jnp.zeros(()))),
                density.compute_bounds,
                replica,
            )
        if not len(replica.continuous):
            return replica, jnp.ones(()), jnp.zeros((), int)
        # Tempering widens each component. On the second leg, these scales are 1.
        scales = lax.rsqrt(exponents[0] * self.prior_precisions + exponents[1] + exponents[2])
        log_volumes = jnp.log(scales).sum(-1)

        def compute_joint_log_probs(position: Array) -> Array:
            whitened = self.mixture.whiten(position) / scales
            return self.mixture.compute_joint_log_probs(whitened) - log_volumes

        joint = compute_joint_log_probs(replica.continuous)
        label = sample_categorical(label_key, joint)
        component = _take_rows(self.mixture, label[None]).replace(log_weights=np.zeros(1))

        def compute_surrogate(position: Array) -> Array:
            """The replica's log density, with one component in place of the whole mixture."""
            (log_component,) = component.compute_joint_log_probs(component.whiten(position))
            ends = self._evaluate_ends(
                density, replica._replace(continuous=position), log_component
            )
            return _sum_terms(exponents, ends)

        u = uniform(uniform_key, (2,))
        factor = step_size * MAX_STEP_FACTOR * u[0]
        kernel = self.kernel.replace(metric=self.mixture.get_metric(label, factor * scales[label]))
        state = kernel.init(compute_surrogate, replica.continuous)
        state, info = kernel.step(step_key, compute_surrogate, state)
        # The joint density of the position and the label is the surrogate times this power of the
        # label's probability, so a second acceptance step corrects for it.
        joints = jnp.stack([joint, compute_joint_log_probs(state.position)])
        old, new = (1 - exponents[1]) * (joints[:, label] - compute_log_sum(joints))
        position = jnp.where(jnp.log(u[1]) < new - old, state.position, replica.continuous)
        gradient_count = jnp.asarray(kernel.count_gradients(info))
        return (
            replica._replace(continuous=position),
            info["acceptance_rate"],
            gradient_count + (gradient_count > 0),  # `init` has evaluated one too.
        )

    def _sample_references(self, key: Array, density: TemperedDensity) -> tuple[Replica, Replica]:
        """Return a draw from the wide reference, and one from the mixture."""
        first_key, last_key, *discrete_keys = streams(key, 4)
        last = density.sample_discrete(discrete_keys[1], self.mixture.sample(last_key))
        if self.wide_reference is None:
            return density.sample_prior(first_key), last
        return density.sample_discrete(
            discrete_keys[0], self.wide_reference.sample(first_key)
        ), last

    def _swap_replicas(
        self, key: Array, state: TemperingState, exponents: Array, terms: Array
    ) -> tuple[TemperingState, Array, Array]:
        """Propose swaps of the even pairs, and then of the odd pairs.

        Returns:
            The state with new statistics, the permutation of the replicas, and the number of fresh
            replicas that have reached the posterior.
        """
        count = len(terms)
        indices, u = np.arange(count), uniform(key, (count - 1,))
        order, restart_count = jnp.asarray(indices), jnp.zeros((), int)
        for parity in (0, 1):
            is_proposed = (indices[:-1] % 2 == parity) & (indices[1:] < self.replica_count)
            log_ratios = _sum_terms(jnp.diff(exponents, axis=0), -jnp.diff(terms[order], axis=0))
            probabilities = jnp.exp(jnp.minimum(log_ratios, 0))
            is_swapped = (is_proposed & (u < probabilities)).astype(int)
            partners = indices + jnp.pad(is_swapped, (0, 1)) - jnp.pad(is_swapped, (1, 0))
            order, is_fresh = order[partners], state.is_fresh[partners]
            restart_count += is_fresh[self.posterior_index]
            is_counted = is_proposed & jnp.isfinite(log_ratios)
            state = state._replace(
                is_fresh=is_fresh & (indices != self.posterior_index),
                rejection_sums=state.rejection_sums + jnp.where(is_counted, 1 - probabilities, 0),
                swap_counts=state.swap_counts + is_counted,
            )
        return state, order, restart_count


def propose_integer(u: Array, current: Array, low: Numbers, high: Numbers) -> Array:
    """Return a symmetric proposal from two uniforms: a mostly short jump, wrapped in its range."""
    value_count, is_finite = high - low + 1.0, jnp.isfinite(high - low)
    length = jnp.floor(jnp.where(is_finite, value_count, MAX_UNBOUNDED_JUMP) ** (u[0] * u[0]))
    value = current + jnp.where(u[1] < 0.5, length, -length)
    return jnp.where(is_finite, low + (value - low) % value_count, value).astype(int)


def _take_rows[T](tree: T, index: Numbers) -> T:
    return jax.tree.map(lambda x: jnp.asarray(x)[index], tree)


def _map_replicas[T](function: Callable[[Array], T], start: int, stop: Numbers, idle: T) -> T:
    """Return `idle` with `function(index)` in the rows from `start` to `stop`.

    An accelerator computes all rows under `vmap`. On a CPU a loop is as fast, and skips idle rows.
    """
    if is_cpu_backend():
        return lax.fori_loop(
            start,
            stop,
            lambda i, rows: jax.tree.map(lambda x, row: x.at[i].set(row), rows, function(i)),
            jax.tree.map(jnp.asarray, idle),
        )
    indices = np.arange(len(jax.tree.leaves(idle)[0]))
    is_used = (indices >= start) & (indices < stop)
    return jax.vmap(lambda i, row: select(jnp.asarray(is_used)[i], function(i), row))(indices, idle)


def _sum_terms(exponents: Array, log_densities: Array) -> Array:
    """Return the log of a product of powers, in which 0⁰ is 1."""
    return (exponents * jnp.where(exponents == 0, 0, log_densities)).sum(-1)


def _update_discrete(
    key: Array,
    log_density: Callable[[Replica], Array],
    compute_bounds: Callable[[Replica], tuple[Array, Array]],
    replica: Replica,
) -> Replica:
    """Apply Metropolis updates to consecutive discrete elements, from a random first one."""
    size = len(replica.discrete)
    update_count = min(size, MAX_DISCRETE_UPDATES)
    offset_key, uniform_key = streams(key)
    offset = (size * uniform(offset_key)).astype(int)
    uniforms = uniform(uniform_key, (update_count, 3))

    def update_element(step: Array, carry: tuple[Replica, Array]) -> tuple[Replica, Array]:
        (current, log_p), u = carry, uniforms[step]
        index = (offset + step) % size
        low, high = (bound[index] for bound in compute_bounds(current))
        value = propose_integer(u[:2], current.discrete[index], low, high)
        discrete = jnp.where(np.arange(size) == index, value, current.discrete)
        candidate = current._replace(discrete=discrete)
        candidate_log_p = log_density(candidate)
        return select(jnp.log(u[2]) < candidate_log_p - log_p, (candidate, candidate_log_p), carry)

    return lax.fori_loop(0, update_count, update_element, (replica, log_density(replica)))[0]
