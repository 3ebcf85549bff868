"""What a tempered run reports besides its draws: the evidence, and whether the ladder works."""

from collections.abc import Iterator

import numpy as np

from jaxbayes.adaptation.ladder import Ladder
from jaxbayes.kernels.tempering import ParallelTempering
from jaxbayes.results.bridge import NORMALIZER_KEYS
from jaxbayes.results.diagnostics import compute_ess

MIN_RESTART_COUNT, MIN_RESTART_RATE = 100, 0.025
"""Each restart is an independent draw of the mode, so this many give a weight to about ±0.05. A
short run needs only the rate that gives them in 4 × 1,000 draws."""


@np.errstate(all="ignore")
def estimate_log_normalizer(kernel: ParallelTempering, log_ratios: np.ndarray) -> dict[str, float]:
    """Return the `attrs` for the log integral of the density, from the leg of the mixture.

    Neighbors i and j are joined by the geometric bridge (Meng and Wong 1996): with h = (βⱼ − βᵢ)/2,
    Zⱼ / Zᵢ = Eᵢ[exp(h Δ)] / Eⱼ[exp(−h Δ)]. The error is that of the delta method.

    Args:
        kernel: The kernel of the run.
        log_ratios: Δ = log(posterior / reference), of shape (chain, draw, replica).
    """
    count = int(kernel.replica_count)
    ladder = Ladder(np.asarray(kernel.inverse_temperatures)[:count], int(kernel.posterior_index))
    half_steps = np.diff(ladder.split_legs(ladder.inverse_temperatures)[1]) / 2
    leg = ladder.split_legs(np.moveaxis(log_ratios, 2, 0)[:count])[1].astype(float)
    value, influence = 0.0, np.zeros(leg.shape[1:])
    for half_step, lower, upper in zip(half_steps, leg[:-1], leg[1:], strict=True):
        for sign, log_terms in ((1, half_step * lower), (-1, -half_step * upper)):
            terms = np.exp(log_terms - log_terms.max())
            value += sign * (np.log(terms.mean()) + log_terms.max())
            influence += sign * terms / terms.mean()
    ess = compute_ess(influence) if influence.shape[1] > 3 else len(influence)
    estimate = float(value), float(influence.std() / np.sqrt(min(ess, influence.size)))
    return dict(zip(NORMALIZER_KEYS, estimate, strict=True)) if np.isfinite(estimate).all() else {}


def check_restarts(is_restarted: np.ndarray) -> Iterator[str]:
    """Report a ladder through which too few draws of a reference reach the posterior."""
    if (count := is_restarted.sum()) < min(MIN_RESTART_COUNT, MIN_RESTART_RATE * is_restarted.size):
        yield (
            f"Only {count} of {is_restarted.size} draws follow a restart from a reference of "
            f"tempering, so the weights of the modes are unreliable. Use jb.Tempering() with more "
            f"replicas=, or raise thin=."
        )
