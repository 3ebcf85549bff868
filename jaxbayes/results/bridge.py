"""The marginal likelihood from posterior draws, by bridge sampling."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes.errors import Error, warn
from jaxbayes.model import DensityArguments, LogDensity, Values
from jaxbayes.optimize.coordinates import get_angle_mask
from jaxbayes.random import generate_key_data
from jaxbayes.results.diagnostics import compute_ess
from jaxbayes.results.gaussian_proposal import fit_gaussian_proposal
from jaxbayes.results.pointwise import map_over_draws
from jaxbayes.results.reference import Arrays

STREAM = 0x627269
"""Separates this random stream from those of a sampler with the same seed."""
MIN_DRAW_COUNT = 100
PROPOSALS_PER_DRAW = 4
"""Proposal draws are independent and need no gradient, so they are the cheaper sample."""
MAX_PROPOSAL_COUNT = 2**16
MAX_BLOCK_ELEMENTS = 2**21
"""Bounds the memory of one block of proposal draws, at 16 MB."""
MAX_STDERR = 0.25
"""Above this, the two samples overlap in too few draws for the standard error to be reliable."""

NORMALIZER_KEYS = ("log_normalizer", "log_normalizer_stderr")
"""The `attrs` in which a tempered run stores its estimate of the log integral of the density."""

type Index = slice | tuple[slice, slice]


class Evidence(NamedTuple):
    """An estimate of a log marginal likelihood, with its standard error."""

    value: float
    stderr: float


def estimate_log_evidence(target: LogDensity, parameters: Arrays, seed: int) -> Evidence:
    """Bridge sampling between the symmetrized posterior and a normal proposal q.

    The first half of the draws fits q, and the second half enters the estimate. Averaging the
    posterior with its reflection keeps its integral and removes its skewness (warp III of Meng and
    Schilling 2002). Discrete parameters are proposed by their empirical frequencies.
    """
    program, arguments = target.program, target.arguments
    chain_count, draw_count = next(iter(parameters.values())).shape[:2]
    if chain_count * draw_count < MIN_DRAW_COUNT:
        raise Error(f"Bridge sampling needs at least {MIN_DRAW_COUNT} draws. Raise draws=.")
    unconstrain = program.get_batched("positions", program.unconstrain)
    positions = map_over_draws(unconstrain, dict(parameters), arguments).astype(float, copy=False)
    if not np.isfinite(positions).all():
        raise Error(
            "Some draws have been rounded onto the edge of their support, so the posterior has "
            "mass that floating-point numbers cannot represent. Use priors that are less extreme."
        )

    angle_indices = np.flatnonzero(get_angle_mask(target))

    def evaluate_reflections(
        point: tuple[Array, Values], shared: tuple[Array, DensityArguments]
    ) -> Array:
        (offset, discrete), (mean, arguments) = point, shared
        reflections = mean + np.array([[1], [-1]]) * offset
        compute = jax.vmap(program.compute_log_density, (0, None, None))
        # The density is periodic in an angle, and the draws cover one period.
        is_inside = (abs(reflections[:, angle_indices]) <= math.pi).all(1)
        return jnp.where(is_inside, compute(reflections, arguments, discrete), -np.inf)

    compiled = program.get_batched("reflections", evaluate_reflections)
    training, held_out = _split_draws(chain_count, draw_count)
    rows = positions[training].reshape(math.prod(positions[training].shape[:2]), -1)
    proposal = fit_gaussian_proposal(rows)
    dimension = len(proposal.mean)
    discrete = {name: parameters[name] for name in program.discrete}
    pools = {name: x[training].reshape(len(rows), -1) for name, x in discrete.items()}

    def compute_log_ratio(offset: np.ndarray, z: np.ndarray, discrete: Arrays) -> np.ndarray:
        """The log of the symmetrized posterior over q, at `offset` from q's mean (z, whitened)."""
        log_p = map_over_draws(compiled, (offset, discrete), (proposal.mean, arguments))
        log_p = np.moveaxis(np.where(log_p < np.inf, log_p, -np.inf), -1, 0)
        log_q = -(np.vecdot(z, z) + dimension * math.log(2 * math.pi)) / 2 - proposal.log_det
        log_q += sum(_compute_log_frequency(pools[name], x) for name, x in discrete.items())
        return np.logaddexp(*log_p) - math.log(2) - log_q

    rng = np.random.default_rng(generate_key_data(seed, STREAM))

    def evaluate_proposals(count: int) -> np.ndarray:
        discrete = {}
        for name, pool in pools.items():
            values = np.take_along_axis(
                pool, rng.integers(len(pool), size=(count, pool.shape[1])), 0
            )
            discrete[name] = values.reshape(1, count, *program.variables[name].shape)
        z = rng.standard_normal((count, dimension))
        return compute_log_ratio(proposal.color(z)[None], z[None], discrete).ravel()

    count = min(PROPOSALS_PER_DRAW * chain_count * draw_count, MAX_PROPOSAL_COUNT)
    size = max(MAX_BLOCK_ELEMENTS // max(dimension, 1), 1)
    offsets = positions[held_out] - proposal.mean
    discrete = {name: x[held_out] for name, x in discrete.items()}
    result = _solve_bridge(
        compute_log_ratio(offsets, proposal.whiten(offsets), discrete),
        np.concatenate([evaluate_proposals(min(size, count - k)) for k in range(0, count, size)]),
    )
    if not result.stderr <= MAX_STDERR:
        warn(
            f"The posterior is too far from normal for bridge sampling with this many draws: the "
            f"standard error is {result.stderr:.2g}, and the true error may be far larger. Raise "
            f"draws=, or write hierarchical effects in non-centered form."
        )
    return result


def _solve_bridge(at_posterior: np.ndarray, at_proposal: np.ndarray) -> Evidence:
    """The optimal bridge estimate (Meng and Wong 1996) from values of log(p / q).

    With l = p / q and s the ratio of the sample sizes, Z solves
    E_q[l / (s l + Z)] = E_p[Z / (s l + Z)]. The standard error is that of Frühwirth-Schnatter
    (2004), which allows for autocorrelation.

    Args:
        at_posterior: At posterior draws, of shape `(chain, draw)`.
        at_proposal: At independent draws from q.
    """
    from scipy.optimize import brentq

    finite = np.concatenate([x[np.isfinite(x)] for x in (at_posterior, at_proposal)])
    if not (np.isfinite(at_posterior).any() and np.isfinite(at_proposal).any()):
        raise Error(
            "Bridge sampling failed: a normal density fitted to the draws does not overlap them. "
            "Marginalize any discrete parameters, or raise draws=."
        )
    clipped = np.clip(at_posterior, finite.min(), finite.max())
    log_s = math.log(_compute_bounded_ess(clipped) / at_proposal.size)

    def compute_log_terms(log_z: float) -> tuple[np.ndarray, np.ndarray]:
        from_posterior = -np.logaddexp(log_s + at_posterior - log_z, 0)
        return from_posterior, -np.logaddexp(log_s, log_z - at_proposal)

    # One side increases with Z and the other decreases, so the root is unique.
    def compute_residual(log_z: float) -> float:
        increasing, decreasing = map(_log_mean_exp, compute_log_terms(log_z))
        return increasing - decreasing

    log_z = brentq(compute_residual, finite.min() - 50, finite.max() + 50, xtol=1e-10, maxiter=2000)
    f, g = (np.exp(x - _log_mean_exp(x)) for x in compute_log_terms(log_z))
    return Evidence(float(log_z), math.sqrt(f.var() / _compute_bounded_ess(f) + g.var() / g.size))


def _log_mean_exp(x: np.ndarray) -> float:
    return x.max() + math.log(np.exp(x - x.max()).mean())


def _compute_bounded_ess(x: np.ndarray) -> float:
    """A chain of under four draws has no measurable autocorrelation, and counts as one draw."""
    return min(compute_ess(x), x.size) if x.shape[1] >= 4 else len(x)


def _split_draws(chain_count: int, draw_count: int) -> tuple[Index, Index]:
    """The indices of two nearly independent halves of the draws."""
    if chain_count > draw_count:
        return np.s_[: chain_count // 2], np.s_[chain_count // 2 :]
    return np.s_[:, : draw_count // 2], np.s_[:, draw_count // 2 :]


def _compute_log_frequency(pool: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The log probability of draws whose elements are sampled independently from `pool`."""
    total = np.zeros(x.shape[:2])
    elements = np.moveaxis(x.reshape(*total.shape, -1), -1, 0)
    for column, values in zip(np.sort(pool.T), elements, strict=True):
        count = np.searchsorted(column, values, "right") - np.searchsorted(column, values, "left")
        with np.errstate(divide="ignore"):
            total += np.log(count / len(column))
    return total
