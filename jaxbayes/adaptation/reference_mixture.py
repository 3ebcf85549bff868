"""Fitting the mixture reference of tempering to draws, by EM with held-out model selection."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbayes.kernels.student_mixture import StudentMixture, compute_log_sum

MAX_DENSE_DIMENSION = 128
"""Every gradient applies the factor of each component, so larger factors are diagonal."""
UNIFORM_WEIGHT_SHARE = 0.2
"""This share of the weight is spread evenly, so that a component with no draws is still tried."""
MIN_PRIOR_COUNT = 5
"""A component's old moments count as this many draws, plus one for each dimension."""
EM_ITERATION_COUNT = 2
"""Every window refits the mixture from its last state, so each needs few iterations."""
NEW_COMPONENT_SHARE = 0.1
"""A new component starts from this share of the draws, around the one that is covered worst."""
HELD_OUT_BLOCK_LENGTH = 4
"""Blocks of draws are held out in turn, so that a mode that appears late is in both halves."""
MIN_GAIN = 0.02
"""A more flexible fit must raise the mean log density of the held-out draws by this much."""


def build_mixture(
    weights: np.ndarray,
    centers: np.ndarray,
    roots: Sequence[np.ndarray],
    angle_indices: tuple[int, ...] = (),
) -> StudentMixture:
    """Return a mixture, given for each component a covariance root or its standard deviations."""
    if centers.shape[1] > MAX_DENSE_DIMENSION:
        factors = np.array([x if x.ndim == 1 else np.linalg.norm(x, axis=1) for x in roots])
        inverses, log_determinants = 1 / factors, np.log(factors).sum(1)
    else:
        factors = np.array([np.diag(x) if x.ndim == 1 else x for x in roots])
        inverses, log_determinants = np.linalg.inv(factors), np.linalg.slogdet(factors)[1]
    log_weights = np.log(weights / weights.sum())
    return StudentMixture(log_weights, centers, factors, inverses, log_determinants, angle_indices)


def add_component(mixture: StudentMixture, center: np.ndarray, root: np.ndarray) -> StudentMixture:
    """Return `mixture` with one more component, whose weight is `NEW_COMPONENT_SHARE`."""
    weights = np.exp(mixture.log_weights) * (1 - NEW_COMPONENT_SHARE)
    return build_mixture(
        np.append(weights, NEW_COMPONENT_SHARE),
        np.vstack([mixture.centers, center]),
        [*mixture.factors, root],
        mixture.angle_indices,
    )


def compute_responsibilities(mixture: StudentMixture, positions: np.ndarray) -> np.ndarray:
    """Return the probability of each component given each row of `positions`."""
    joint = mixture.compute_joint_log_probs(mixture.whiten(positions))
    return np.exp(joint - compute_log_sum(joint)[:, None])


def update_mixture(
    mixture: StudentMixture, positions: np.ndarray, log_densities: np.ndarray, capacity: int
) -> StudentMixture:
    """Refit the weights; or the moments too; or add a component, as held-out draws prefer.

    Args:
        mixture: The last fit.
        positions: Draws from the posterior, of shape (chain, draw, d).
        log_densities: The log posterior at each.
        capacity: The maximum number of components.
    """
    is_held_out = np.arange(positions.shape[1]) // HELD_OUT_BLOCK_LENGTH % 2 == 1
    held_out, training = (np.concatenate(positions[:, x]) for x in (is_held_out, ~is_held_out))
    weights = compute_responsibilities(mixture, np.vstack([held_out, training])).mean(0)
    best = mixture.replace(log_weights=np.log(_smooth_weights(weights)))
    if not held_out.size:
        return best
    starts = [best]
    if len(weights) < capacity:
        starts.append(_add_worst_region(best, training, log_densities[:, ~is_held_out].ravel()))
    best_score = best.log_prob(held_out).mean()
    for candidate in starts:
        for _ in range(EM_ITERATION_COUNT):
            candidate = _run_em_step(candidate, training)
        if (score := candidate.log_prob(held_out).mean()) > best_score + MIN_GAIN:
            best, best_score = candidate, score
    return best


def pad_mixture(
    mixture: StudentMixture, capacity: int, prior_scales: np.ndarray
) -> tuple[StudentMixture, np.ndarray]:
    """Return `mixture` with `capacity` components, and the prior precision in each of them.

    Each factor is rotated, which leaves its distribution unchanged, so that the precision of a
    normal with the standard deviations `prior_scales` is diagonal in its coordinates.
    """
    if mixture.factors.ndim == 2:
        precisions = (mixture.factors / prior_scales) ** 2
    else:
        _, singular_values, rotations = np.linalg.svd(mixture.factors / prior_scales[:, None])
        precisions = singular_values**2
        mixture = mixture.replace(
            factors=mixture.factors @ rotations.mT, inverses=rotations @ mixture.inverses
        )
    indices = np.arange(capacity)
    rows = np.minimum(indices, len(precisions) - 1)
    padded = jax.tree.map(lambda x: x[rows], mixture)
    log_weights = np.where(indices == rows, padded.log_weights, -np.inf)
    return padded.replace(log_weights=log_weights), precisions[rows]


def _smooth_weights(weights: np.ndarray) -> np.ndarray:
    return (1 - UNIFORM_WEIGHT_SHARE) * weights + UNIFORM_WEIGHT_SHARE / len(weights)


def _run_em_step(mixture: StudentMixture, positions: np.ndarray) -> StudentMixture:
    """One EM step for t components, in the old whitened coordinates, which are well conditioned."""
    dimension, df = positions.shape[1], mixture.degrees_of_freedom
    whitened, prior_count = mixture.whiten(positions), MIN_PRIOR_COUNT + dimension
    responsibilities = compute_responsibilities(mixture, positions)
    row_weights = responsibilities * (df + dimension) / (df + (whitened**2).sum(-1))
    centers, roots = [], []
    for index, factor in enumerate(mixture.factors):
        z, weights = whitened[:, index], row_weights[:, index]
        total = weights.sum() + prior_count
        mean = weights @ z / total
        deviations = (z - mean) * np.sqrt(weights)[:, None]
        if factor.ndim == 1:
            shift, root = (
                factor * mean,
                factor * np.sqrt(((deviations**2).sum(0) + prior_count) / total),
            )
        else:
            scatter = (deviations.T @ deviations + prior_count * np.eye(dimension)) / total
            shift, root = factor @ mean, factor @ np.linalg.cholesky(scatter)
        centers.append(mixture.centers[index] + shift)
        roots.append(root)
    weights = _smooth_weights(responsibilities.mean(0))
    return build_mixture(weights, np.array(centers), roots, mixture.angle_indices)


def _add_worst_region(
    mixture: StudentMixture, positions: np.ndarray, log_densities: np.ndarray
) -> StudentMixture:
    """Add a component for the neighbors of the draw that has the largest importance weight."""
    log_weights = np.nan_to_num(log_densities - mixture.log_prob(positions))
    worst = np.argmax(log_weights)
    parent = compute_responsibilities(mixture, positions[worst, None]).argmax()
    z, factor = mixture.whiten(positions)[:, parent], mixture.factors[parent]
    order = np.argsort(((z - z[worst]) ** 2).sum(1))
    nearest = order[: max(int(NEW_COMPONENT_SHARE * len(z)), 1)]
    # Around a new mode with few draws, most neighbors lie in other modes, and have low weights.
    nearest = nearest[log_weights[nearest] >= (log_weights[worst] + np.median(log_weights)) / 2]
    scales = np.sqrt((len(nearest) * z[nearest].var(0) + 1) / (len(nearest) + 1))
    mean = z[nearest].mean(0)  # Unlike positions, whitened angles lie in one period.
    shift = factor * mean if factor.ndim == 1 else factor @ mean
    return add_component(mixture, mixture.centers[parent] + shift, factor * scales)
