"""Draws of the effects from their conditional distribution, given draws of the rest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.marginal.effects import constrain_effects
from jaxbayes.marginal.entries import MarginalEntries, detach_plan
from jaxbayes.marginal.integrand import Context, Integrand
from jaxbayes.marginal.laplace import expand_integrand
from jaxbayes.marginal.rules import ContinuousRule, sum_segments
from jaxbayes.model import DensityArguments, Program, Values

SWEEP_COUNT = 16
"""Metropolis sweeps after the normal draw. Each multiplies what is left of its error by about 0.63,
the autocorrelation of an optimal random walk in one dimension."""
PROPOSAL_SCALE = 2.4
"""In conditional standard deviations (Gelman, Roberts and Gilks 1996)."""


def sample_joint_values(
    program: Program, values: Values, key: Array, arguments: DensityArguments
) -> dict[str, Array]:
    """Every recorded value of the joint model, with one conditional draw of the effects."""
    entries = program.entries
    if not isinstance(entries, MarginalEntries):
        return program.trace_constrained(values, arguments).recorded
    (rule, context), integrand = entries.bind_context(values, arguments), entries.integrand
    key, inner_key = jax.random.split(key)
    if integrand.is_discrete:
        log_weights = rule.compute_log_weights(integrand, context)[:, :-1]
        point = rule.decode_states(jax.random.categorical(key, log_weights, 0))
    else:
        point = _sample_continuous(integrand, rule, context, key)
    values = {**values, **constrain_effects(integrand, values, arguments, point)}
    return sample_joint_values(integrand.program, values, inner_key, detach_plan(arguments)[0])


def _sample_continuous(
    integrand: Integrand, rule: ContinuousRule, context: Context, key: Array
) -> Array:
    """A normal draw at the mode, then Metropolis updates of the effects of one color at once."""
    structure, size = rule.structure, integrand.size
    noise_key, sweep_key, dense_key = jax.random.split(key, 3)
    expansion = expand_integrand(integrand, structure, context)
    noise = jax.random.normal(noise_key, (size, 1))
    point = expansion.mode + expansion.solution.factor.scale_noise(structure, noise)[:, 0]
    if integrand.is_quadratic:
        return point
    if len(dense := structure.dense_indices):
        axes = (jnp.arange(size)[:, None] == dense).astype(point.dtype)
        directions = expansion.solution.factor.scale_noise(structure, axes).T
        point = _update_dense_effects(integrand, context, point, directions, dense_key)
    if not structure.color_count:
        return point
    scale = PROPOSAL_SCALE * lax.rsqrt(expansion.hessian.get_diagonal(structure))

    def update(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (point, terms), color = state, index % structure.color_count
        step_key, accept_key = jax.random.split(jax.random.fold_in(sweep_key, index))
        step = (structure.colors == color) * scale * jax.random.normal(step_key, (size,))
        proposed, owners = compute_terms(point + step), structure.term_effects[color]
        log_ratios = sum_segments(jnp.where(owners < size, proposed - terms, 0), owners, size)
        is_accepted = log_ratios > -jax.random.exponential(accept_key, (size,))
        is_changed = jnp.append(is_accepted, np.False_)[owners]
        return jnp.where(is_accepted, point + step, point), jnp.where(is_changed, proposed, terms)

    compute_terms = partial(_compute_terms, integrand, context)
    update_count = SWEEP_COUNT * structure.color_count
    return lax.fori_loop(0, update_count, update, (point, compute_terms(point)))[0]


def _update_dense_effects(
    integrand: Integrand, context: Context, point: Array, directions: Array, key: Array
) -> Array:
    """Metropolis sweeps along each row of `directions`, which whiten the normal approximation."""

    def compute_total(point: Array) -> Array:
        return integrand.compute_total(context, integrand.split_effects(point))

    def update(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (point, total), direction = state, directions[index % len(directions)]
        step_key, accept_key = jax.random.split(jax.random.fold_in(key, index))
        proposal = point + PROPOSAL_SCALE * jax.random.normal(step_key) * direction
        proposed = compute_total(proposal)
        is_accepted = proposed - total > -jax.random.exponential(accept_key)
        return jnp.where(is_accepted, proposal, point), jnp.where(is_accepted, proposed, total)

    update_count = SWEEP_COUNT * len(directions)
    return lax.fori_loop(0, update_count, update, (point, compute_total(point)))[0]


def _compute_terms(integrand: Integrand, context: Context, point: Array) -> Array:
    return integrand.compute_terms(context, integrand.split_effects(point))
