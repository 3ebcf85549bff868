"""The priors of a structural model, and the map from their parameters to a table's rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import special
from jaxbayes.arrays import Numbers
from jaxbayes.errors import InputError
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample

LOCATION_SCALE = 5.0
"""The prior sd of an intercept or a first threshold, in sds of the variable."""
MEAN_THRESHOLD_INCREMENT = 2.0

type Assemble = Callable[[Numbers, Mapping[str, Numbers]], Numbers]
"""From `raw`, the elements of all priors end to end, and constants, to a value for each row."""


class Parameters:
    """Priors by name, each with a starting value and its offset in `raw`.

    Attributes:
        assemble: Depends on the data through `constants` alone, so it compiles once.
        reported_names: The names of the reported variables.
        unconstrained_blocks: By group, variables whose covariance matrix the priors do not keep
            positive definite.
    """

    assemble: Assemble
    constants: dict[str, np.ndarray]
    reported_names: list[str]

    def __init__(self, table: Table, samples: list[Sample]) -> None:
        self.table, self.samples, self.size = table, samples, 0
        self.priors: dict[str, dist.Distribution] = {}
        self.slices: dict[str, slice] = {}
        self.unconstrained_blocks: list[tuple[int, list[int]]] = []
        self._starts: dict[str, tuple[np.ndarray, float | None]] = {}

    def add_parameter(
        self, name: str, prior: dist.Distribution, start: Any, unit: float | None = None
    ) -> int:
        """Append a parameter, and return its offset. Without `unit`, its jitter is a factor."""
        offset, self.size = self.size, self.size + np.size(start)
        self.priors[name], self.slices[name] = prior, slice(offset, self.size)
        self._starts[name] = np.asarray(start, float), unit
        return offset

    def add_threshold_increment(self, name: str, start: float) -> int:
        """Append a threshold as its distance from the one below, which keeps the two in order."""
        prior = dist.Gamma(1.0, 1 / MEAN_THRESHOLD_INCREMENT)
        return self.add_parameter(f"increment({name})", prior, max(start, 0.01))

    def sample_initial_values(
        self, rng: np.random.Generator, jitter: float
    ) -> dict[str, np.ndarray]:
        """An overdispersed initial point for one chain."""
        values = {}
        for name, (start, unit) in self._starts.items():
            prior, noise = self.priors[name], jitter * rng.uniform(-1, 1, start.shape)
            if prior.event_shape:
                scales = np.sqrt(start.diagonal())
                noise = np.tril(noise, -1) * np.outer(scales, scales) / (2 * len(start))
                value = start + noise + noise.T
            else:
                value = start * 2**noise if unit is None else start + noise * unit / 4
            is_inside = np.all(prior.support.contains(value))
            values[name] = value if is_inside else np.asarray(prior.support.constrain(noise)[0])
        return values

    def split_raw(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        """Each parameter, from arrays whose last axis is `raw`."""
        return {
            name: raw[..., part].reshape(raw.shape[:-1] + self._starts[name][0].shape)
            for name, part in self.slices.items()
        }

    def align_draws(self, raw: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray], int]:
        """Draws folded onto one of the posterior's equal modes.

        Returns:
            The folded draws, the reported variables by name, and the number of modes.
        """
        raise NotImplementedError

    def compute_reported_values(self, raw: np.ndarray) -> np.ndarray:
        """The rows of the table, with the factors as they are reported."""
        return self.assemble(raw, self.constants)

    @staticmethod
    def validate_priors(user_priors: Any) -> Mapping[Any, dist.Distribution]:
        """The argument `priors`, as a mapping."""
        if user_priors is not None and not isinstance(user_priors, Mapping):
            raise InputError(
                f"priors must be a dict of distributions by name, not {user_priors!r}."
            )
        for name, prior in (user_priors or {}).items():
            if not isinstance(prior, dist.Distribution) or prior.support.is_discrete:
                raise InputError(
                    f"The prior of {name!r} must be a continuous distribution, not {prior!r}."
                )
            if prior.batch_shape or (prior.event_shape and not isinstance(name, tuple)):
                raise InputError(f"The prior of {name!r} must be for one number, not {prior!r}.")
        return user_priors or {}


def build_variance_prior(scale: float) -> dist.Distribution:
    """The distribution of the square of HalfNormal(scale)."""
    return dist.Gamma(0.5, 0.5 / scale**2)


def compute_valid_values(
    table: Table,
    assemble: Assemble,
    unconstrained_blocks: Sequence[tuple[int, list[int]]],
    raw: Numbers,
    constants: Any,
) -> Numbers:
    """The value of each row, or NaN where the disturbances have no valid covariance."""
    values = assemble(raw, constants)
    for group, block in unconstrained_blocks:
        matrix = compute_implied(table, values, group).disturbances[np.ix_(block, block)]
        values = jnp.where(jnp.isnan(special.cholesky(matrix)).any(), np.nan, values)
    return values
