"""A traceable test for several maxima, which decides the data sets of a batch that are searched."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.model.packing import pack
from jaxbayes.optimize.candidates import CandidateSampler, Source
from jaxbayes.optimize.newton import NewtonResult
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction

CANDIDATE_COUNT, START_COUNT = 32, 2
"""The candidates that are evaluated for each data set, and the best ones that are optimized."""
MAX_EVALUATIONS = 30
"""For those runs. Every data set of a block waits for the slowest."""
MIN_GAIN = 0.01
"""A run that ends irregularly counts as a disagreement if it is this much higher."""


class SharedCandidates(NamedTuple):
    """Candidates for every data set of a batch.

    Attributes:
        is_observation: The elements that each data set replaces by its own observations.
        levels: Uniform numbers, which select those observations.
    """

    positions: Numbers
    is_free: Numbers
    is_observation: Numbers
    levels: Numbers

    @staticmethod
    def from_sampler(sampler: CandidateSampler) -> "SharedCandidates":
        rng, dtype = np.random.default_rng(0), get_real_dtype()
        positions, sources = sampler.sample(rng, CANDIDATE_COUNT)
        is_observation = (sources == Source.DATA)[:, None] & ~sampler.is_constrained
        levels = rng.random(positions.shape).astype(dtype)
        return SharedCandidates(positions.astype(dtype), sampler.is_free, is_observation, levels)

    def select_starts(
        self, function: ObjectiveFunction, arguments: ObjectiveArguments, start: Array
    ) -> Array:
        """Return the `START_COUNT` candidates with the highest values for one data set."""
        data, positions = arguments.density.data, self.positions
        observations = pack({k: data[k] for k in function.program.model.likelihood if k in data})
        if observations.size:
            own = observations[(self.levels * observations.size).astype(int)]
            positions = jnp.where(self.is_observation, own, positions)
        positions = jnp.where(self.is_free, positions, start)
        values = lax.map(lambda x: function.compute_value(x, arguments, 1), positions)
        return positions[lax.top_k(jnp.nan_to_num(values, nan=-np.inf), START_COUNT)[1]]


def compare_starts(
    maximize: Callable[..., NewtonResult], start: Array, others: Array, max_evaluations: Array
) -> tuple[NewtonResult, Array]:
    """Return the run from `start`, and whether it is regular and no other run contradicts it."""

    def run(row: tuple[Array, Array]) -> tuple[NewtonResult, Array]:
        result = maximize(row[0], max_evaluations=row[1])
        return result, result.is_regular

    limits = jnp.array([max_evaluations, *[MAX_EVALUATIONS] * len(others)])
    results, is_regular = lax.map(run, (jnp.vstack([start, others]), limits))
    first = jax.tree.map(lambda x: x[0], results)
    gain = results.value - first.value
    distance = abs(results.position - first.position) / (1 + abs(first.position))
    is_elsewhere = (abs(gain) > MIN_GAIN) | (distance > MIN_GAIN).any(1)
    return first, is_regular[0] & ~(is_regular & is_elsewhere | (gain > MIN_GAIN)).any()
