"""The search for the modes of a centered hierarchy, whose own density is unbounded."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes.model import LogDensity
from jaxbayes.model.reparameterized_density import ReparameterizedArguments, ReparameterizedDensity
from jaxbayes.optimize.candidates import CandidateSampler
from jaxbayes.optimize.local_optimizer import LocalOptimizer
from jaxbayes.optimize.modes import Mode, ModeSearch, find_modes, run_search

TANGENT_COUNT = 32
"""The random tangents that convert a diagonal root. They give each element to about ±12%."""


def find_sampling_modes(target: LogDensity, rng: np.random.Generator) -> ModeSearch:
    """Call `find_modes`, and repeat it under the opposite centering if a run found no mode.

    A funnel has no maximum, so the mass of its basin is unknown in centered coordinates. The
    positions and roots of the result are in the program's coordinates in either case.
    """
    first = find_modes(target, rng)
    if not first.unconverged_count:
        return first
    density, arguments = ReparameterizedDensity.from_target(target)
    # Effects written as `scale * z` that the data determine lie on a thin, curved ridge, along
    # which runs stop at spurious maxima. Centered coordinates straighten it.
    is_ridge = not density.default_centering.any()
    if is_ridge and (len(first.modes) < 2 or not density.default_centering.size):
        return first
    arguments = arguments._replace(centering=np.full_like(density.default_centering, is_ridge))

    def build_optimizer(scale: np.ndarray, is_constrained: np.ndarray) -> LocalOptimizer:
        optimizer = LocalOptimizer.from_target(target, scale, is_constrained)
        return replace(optimizer, arguments=arguments)  # This reuses the compiled loop.

    def convert_modes(modes: list[Mode]) -> list[Mode]:
        if len(modes) == 1 and modes[0].is_box_basin:
            return modes  # It is discarded below, so the conversion need not be compiled.
        return [_convert_mode(density, arguments, mode, rng) for mode in modes]

    sampler = CandidateSampler(target, {}, density.origin, np.ones(density.dimension, bool))
    search = run_search(build_optimizer, sampler, rng, True, convert_modes)
    gradient_count = first.gradient_count + search.gradient_count
    if not (search.modes or search.failure) or (is_ridge and search.unconverged_count):
        search = first
    elif len(search.modes) == 1 and search.modes[0].is_box_basin:
        search = replace(search, modes=())  # The default initial box serves.
    return replace(search, irregular=first.irregular, gradient_count=gradient_count)


def _convert_mode(
    density: ReparameterizedDensity,
    arguments: ReparameterizedArguments,
    mode: Mode,
    rng: np.random.Generator,
) -> Mode:
    """Map a position and its root to the program's coordinates, in which the mass is the same."""
    is_diagonal, tangents = mode.root.ndim == 1, mode.root.T
    if is_diagonal:
        tangents = mode.root * rng.standard_normal((TANGENT_COUNT, len(mode.root)))
    compiled = density.program.get_or_build(
        (_map_tangents, density), lambda: jit_for_single_use(partial(_map_tangents, density))
    )
    inputs = arguments, mode.position, tangents.astype(mode.position.dtype)
    position, tangents = jax.device_get(compiled(*inputs))
    root = np.sqrt((tangents**2).mean(0)) if is_diagonal else tangents.T
    return replace(mode, position=position, root=root)


def _map_tangents(
    density: ReparameterizedDensity,
    arguments: ReparameterizedArguments,
    position: Array,
    tangents: Array,
) -> tuple[Array, Array]:
    def convert_position(x: Array) -> Array:
        trace, _ = density.trace_position(
            x, arguments.density, arguments.centering, arguments.sites
        )
        return density.program.unconstrain(trace.parameters, arguments.density)

    converted, apply_jacobian = jax.linearize(convert_position, position)
    return converted, jax.vmap(apply_jacobian)(tangents)
