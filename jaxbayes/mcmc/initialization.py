"""Initialization: overdispersed positions, so that R-hat can detect chains that do not mix."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.mcmc.initial_region import (
    InitialRegion,
    InitialValues,
    complete_initial_values,
    get_initial_region,
)
from jaxbayes.mcmc.method import WarmupRequest
from jaxbayes.mcmc.mode_checks import select_initial_modes
from jaxbayes.model.initialization_errors import describe_nonfinite_term
from jaxbayes.model.trace import Values
from jaxbayes.optimize.candidates import BOX_RADIUS
from jaxbayes.optimize.modes import Mode
from jaxbayes.results.convergence import get_superchain_size

if TYPE_CHECKING:
    from jaxbayes.model.batch import Batch

RADII = (BOX_RADIUS,) * 10 + (1.0, 0.5, 0.1, 1e-2, 1e-4, 1e-14) * 3 + (4.0, 8.0, 16.0, 32.0) * 18
"""The half-width for each of 100 attempts. A narrow box avoids overflow, and a wide one reaches a
support that the data have moved far from the origin. No box is a point, since a density that is
finite only there has no mass."""
INTEGER_SHIFTS = (0, 0, *(shift for k in range(12) for shift in (4**k, 0, -(4**k))))
"""Added to the prior draws of integers in each attempt. The data may bound many of them from one
side, as for latent counts, so that no prior draw satisfies all the bounds."""
MAX_REPORTED_ATTEMPTS = 20
"""The error message describes the best of this many failed attempts, and the last."""
MODE_INFLATION = 1.5
"""The box around a mode is ±3 standard deviations, so its variance is three times the mode's."""


def select_initial_region(request: WarmupRequest) -> InitialRegion:
    """Return the region of `init=`, or the modes that the search selects, or the default box."""
    region = get_initial_region(request.target, request.init, request.chain_count)
    return region._replace(modes=select_initial_modes(request.get_search()))


def find_initial_positions(
    request: WarmupRequest,
    region: InitialRegion,
    is_valid: Callable[[np.ndarray, Values], np.ndarray],
) -> InitialValues:
    """Return a position, and values of the discrete parameters, for each chain.

    Args:
        request: The model, the number of chains and the random generator.
        region: Where to draw from.
        is_valid: Returns for each chain whether it can start from a position and discrete values.
            Its last call is for the result.
    """
    attempts: list[InitialValues] = []
    is_invalid = np.ones(request.chain_count, bool)
    for values in generate_initial_values(request, region):
        if attempts:
            for new, old in zip(*map(jax.tree.leaves, (values, attempts[-1])), strict=True):
                new[~is_invalid] = old[~is_invalid]
        if not (is_invalid := ~np.asarray(is_valid(*values))).any():
            return values
        attempts = [*attempts[:MAX_REPORTED_ATTEMPTS], values]
    failures = [jax.tree.map(lambda x: x[is_invalid.argmax()], values) for values in attempts]
    raise InputError(
        f"No starting point has a finite density and gradient: "
        f"{describe_nonfinite_term(request.target, failures)}. Check that entry and its data, or "
        f"give init= values at which it is finite."
    )


def generate_initial_values(
    request: WarmupRequest, region: InitialRegion, batch: "Batch | None" = None
) -> Iterator[InitialValues]:
    """Yield the candidates of each attempt for all chains, after any leading axis of data sets."""
    is_fully_fixed = region.fixed.keys() == request.target.program.variables.keys()
    for attempt in range(1 if is_fully_fixed else len(RADII)):
        yield _sample_initial_values(request, region, attempt, batch)


def sample_around_modes(
    rng: np.random.Generator, modes: Sequence[Mode], count: int, radius: float = BOX_RADIUS
) -> np.ndarray:
    """Return `count` positions in boxes around `modes`, which take them in turn."""
    offsets = MODE_INFLATION * radius * _sample_latin_hypercube(rng, count, len(modes[0].position))
    return np.array(
        [
            mode.position + InitialRegion(mode.position, mode.root, {}).scale_offsets(offset)
            for mode, offset in zip(itertools.cycle(modes), offsets)
        ]
    )


def _sample_initial_values(
    request: WarmupRequest, region: InitialRegion, attempt: int, batch: "Batch | None"
) -> InitialValues:
    """The chains of a superchain share one point, as nested R-hat requires."""
    target, chain_count, rng = request.target, request.chain_count, request.rng
    superchains = np.arange(chain_count) // get_superchain_size(chain_count)
    radius, count = RADII[attempt], superchains[-1] + 1
    if region.modes and radius <= BOX_RADIUS:
        return sample_around_modes(rng, region.modes, count, radius)[superchains], {}
    offsets = radius * _sample_latin_hypercube(rng, count, len(region.center))
    if radius <= BOX_RADIUS:  # A wide box must reach far, however narrow the prior or the fit.
        offsets = region.scale_offsets(offsets)
    positions = region.center + offsets[superchains]
    if not (region.fixed or target.program.discrete):
        return (np.tile(positions, (batch.size, 1, 1)) if batch else positions), {}
    key_data = rng.integers(2**32, size=(chain_count, 2), dtype=np.uint32)[superchains]
    shift, strata = INTEGER_SHIFTS[attempt % len(INTEGER_SHIFTS)], None
    if attempt == 0 and target.program.discrete:  # Later attempts avoid values of probability 0.
        strata = rng.random() + superchains / count
    return complete_initial_values(
        batch or target, positions, region.fixed, key_data, shift, strata
    )


def _sample_latin_hypercube(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    """Return `count` points in (−1, 1), so that every coordinate has some on each side of 0."""
    strata = rng.permuted(np.tile(np.arange(count)[:, None], dimension), axis=0)
    return 2 * (strata + rng.random((count, dimension))) / count - 1
