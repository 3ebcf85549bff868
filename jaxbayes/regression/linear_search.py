"""Newton's method on the profiled likelihood of a linear mixed model.

This is an optional shortcut. It returns only a regular maximum, and leaves anything else to `mle`,
which diagnoses it. The tests compare the two.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes.optimize.newton import compute_inverse_root
from jaxbayes.regression.cross_products import CrossProducts, Grouping, Profile, TooLargeError

MAX_ITERATION_COUNT, MAX_HALVING_COUNT = 50, 20
AVERAGE_INFORMATION_ITERATION_COUNT = 8
"""It converges linearly, in fewer than these with many groups. Then the Hessian takes over."""
MAX_RELATIVE_STEP = 0.9
"""Of the largest entry. At 1, a limited step could end on the saddle point at zero."""
TOLERANCE = 1e-6
"""On the Newton decrement before a last step, which leaves an error of 1e-6 standard errors."""
DIFFERENCE_STEP = 1e-5
"""Relative to the size of a factor. The Hessian's forward differences are accurate to this."""
EIGENVALUE_FLOOR = 1e-8
"""Of an information matrix with a unit diagonal. Below it, the variances may not be identified."""
MAX_RELATIVE_SCALE = 1e4
"""Effects that exceed σ by more lose eight digits in the cross-products."""


class LinearMaximum(NamedTuple):
    """The estimates. `root` has a column for each of `entries` and then one for σ."""

    entries: np.ndarray
    sigma: float
    root: np.ndarray
    coefficients: np.ndarray
    coefficient_root: np.ndarray
    modes: list[np.ndarray]
    log_likelihood: float


class _Point:
    """The profile at a vector of the relative factors' free entries."""

    def __init__(
        self, products: CrossProducts, bases: Sequence[np.ndarray], position: np.ndarray
    ) -> None:
        self.products, self.bases, self.position = products, bases, position
        parts = np.split(position, np.cumsum(list(map(len, bases)))[:-1])
        factors = [(x[:, None, None] * basis).sum(0) for x, basis in zip(parts, bases, strict=True)]
        self.profile = Profile(products, factors)

    def move(self, step: np.ndarray) -> "_Point":
        return _Point(self.products, self.bases, self.position + step)

    @cached_property
    def factor_gradients(self) -> list[np.ndarray]:
        return self.profile.compute_gradient()

    @cached_property
    def gradient(self) -> np.ndarray:
        pairs = zip(self.bases, self.factor_gradients, strict=True)
        return np.concatenate([(basis * gradient).sum((1, 2)) for basis, gradient in pairs])

    def compute_average_information(self) -> np.ndarray:
        """With the curvature of Λ Λᵀ where that is positive, which dominates near a boundary."""
        factors = self.profile.factors
        changes = (basis @ x.T for basis, x in zip(self.bases, factors, strict=True))
        joint = self.profile.compute_average_information([x + x.mT for x in changes])
        information = joint[:-1, :-1] - np.outer(joint[-1, :-1], joint[-1, :-1]) / joint[-1, -1]
        start = 0
        for basis, factor, gradient in zip(self.bases, factors, self.factor_gradients, strict=True):
            values, vectors = np.linalg.eigh(-gradient @ np.linalg.pinv(factor))
            rows = ((vectors * np.sqrt(values.clip(min=0))).T @ basis).reshape(len(basis), -1)
            span = slice(start, start := start + len(basis))
            information[span, span] += rows @ rows.T
        return information

    def compute_observed_information(self) -> tuple[np.ndarray, np.ndarray]:
        """The negative Hessian, and the gradient of log σ."""
        sizes = [abs(x).max(initial=1 / math.sqrt(self.products.df)) for x in self.profile.factors]
        steps = DIFFERENCE_STEP * np.repeat(sizes, list(map(len, self.bases)))
        rows, slopes = [], []
        for step, change in zip(steps, np.diag(steps), strict=True):
            other = self.move(change)
            rows.append((self.gradient - other.gradient) / step)
            slopes.append(math.log(other.profile.variance / self.profile.variance) / (2 * step))
        return (np.array(rows) + np.transpose(rows)) / 2, np.array(slopes)

    def is_identified(self) -> bool:
        """Whether the covariances, and not only their factors, have a regular information."""
        joint = self.profile.compute_average_information([x + x.mT for x in self.bases])
        return bool(compute_inverse_root(joint, EIGENVALUE_FLOOR)[1])


def maximize_linear_model(
    groupings: Sequence[Grouping],
    bases: Sequence[np.ndarray],
    relative_entries: Sequence[np.ndarray],
    columns: np.ndarray,
    weights: np.ndarray,
    reml: bool,
) -> LinearMaximum | None:
    """The maximum, or `None` if the model is too large for this method or has no regular one.

    Args:
        groupings: The grouping factors.
        bases: For each, the indicator matrix of each free entry of its covariance factor.
        relative_entries: For each, the initial values of those entries, in units of σ.
        columns: [X y].
        weights: The frequency of each row.
        reml: Whether β is integrated out.
    """
    order = np.argsort([-x.size for x in groupings], kind="stable")
    start = np.concatenate([relative_entries[k] for k in order])
    try:
        products = CrossProducts([groupings[k] for k in order], columns, weights, reml)
        with np.errstate(all="ignore"):
            result = _search(_Point(products, [bases[k] for k in order], start))
    except (TooLargeError, np.linalg.LinAlgError):
        return None
    if result is None:
        return None
    point, root, sigma_slopes = result
    profile, sigma = point.profile, math.sqrt(point.profile.variance)
    # From the relative entries and log σ, whose variance given them is 1 / (2 df), to L and σ.
    log_sigmas = np.append(sigma_slopes @ root, 1 / math.sqrt(2 * products.df))
    entry_root = np.pad(root, ((0, 0), (0, 1))).T + np.outer(log_sigmas, point.position)
    indices = np.argsort(np.repeat(order, [len(bases[k]) for k in order]), kind="stable")
    pairs = zip(profile.compute_scores(), profile.factors, strict=True)
    modes = [score @ factor / sigma for score, factor in pairs]
    return LinearMaximum(
        sigma * point.position[indices],
        sigma,
        sigma * np.column_stack([entry_root[:, indices], log_sigmas]),
        profile.coefficients,
        profile.compute_coefficient_root(),
        [modes[k] for k in np.argsort(order)],
        profile.log_likelihood,
    )


def _search(point: _Point) -> tuple[_Point, np.ndarray, np.ndarray] | None:
    """The maximum, a root of its covariance, and the gradient of log σ."""
    uses_hessian = False
    for iteration in range(MAX_ITERATION_COUNT):
        if not uses_hessian:
            root, is_definite = compute_inverse_root(
                point.compute_average_information(), EIGENVALUE_FLOOR
            )
            is_close = np.sum((point.gradient @ root) ** 2) < TOLERANCE
            uses_hessian = (
                is_close or not is_definite or iteration >= AVERAGE_INFORMATION_ITERATION_COUNT
            )
        if uses_hessian:
            information, sigma_slopes = point.compute_observed_information()
            root, is_definite = compute_inverse_root(information, EIGENVALUE_FLOOR)
        step = root @ (point.gradient @ root)
        if uses_hessian and step @ point.gradient < TOLERANCE:
            is_accurate = abs(point.position).max() < MAX_RELATIVE_SCALE
            is_regular = is_definite and is_accurate and point.is_identified()
            return (point.move(step), root, sigma_slopes) if is_regular else None
        step *= min(1, MAX_RELATIVE_STEP * abs(point.position).max(initial=1) / abs(step).max())
        for halving_count in range(MAX_HALVING_COUNT):
            trial = point.move(step / 2**halving_count)
            if trial.profile.log_likelihood > point.profile.log_likelihood:
                point = trial
                break
            if not uses_hessian and halving_count:
                uses_hessian = True
                break
        else:
            return None
    return None
