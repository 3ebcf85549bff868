"""Unconstrained log density for HMC, with partial centering and loop invariants hoisted."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_device, use_full_precision
from jaxbayes._jaxpr.cost import estimate_cost
from jaxbayes._jaxpr.flat import FlatJaxpr, trace_function
from jaxbayes._jaxpr.folding import ConstantFolding
from jaxbayes._jaxpr.hoisting import Invariants, LoopInvariantSplit, attach_gradient
from jaxbayes._jaxpr.scatter import sort_scatter_adds
from jaxbayes._jaxpr.stacking import map_stacked
from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.distributions import Distribution, Markov
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import sufficient
from jaxbayes.model.centering import LocationScale, constrain_centered, constrain_noncentered
from jaxbayes.model.hierarchy import find_hierarchy
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.packing import split_vector
from jaxbayes.model.program import Constrained, constrain_parameters
from jaxbayes.model.trace import DensityArguments, Trace
from jaxbayes.model.whitening import SeriesFrame, compute_series_frame, constrain_whitened

MATRIX_OPERATIONS = {"dot_general", "triangular_solve"}
MAX_CHUNK_INVARIANT_COST = 2e5
"""Costlier invariants are computed once for a run, not for each chunk. This is about the cost of
the dispatch that doing so takes."""


class ReparameterizedArguments(NamedTuple):
    """The arrays that a `ReparameterizedDensity` takes.

    Attributes:
        centering: c for each element of `ReparameterizedDensity.centered_indices`.
        folded: What follows from the constants alone.
        invariants: What follows from the data, if that is costly. They are otherwise `None`, and
            must be set to `None` whenever the data are replaced.
        sites: The Gaussian sites of the whitened series, of shape (2, state), if there are any.
    """

    density: DensityArguments
    centering: Numbers
    folded: list[np.ndarray]
    invariants: Invariants | None = None
    sites: Numbers = None


class ReparameterizedDensity:
    """A position is the program's, except that hierarchical parameters are partly centered.

    Attributes:
        centered_indices: The indices of those elements in a position.
        default_centering: The c for each of them that gives the program's own coordinates.
        series_size: How many of the first of them are states of whitened series.
        cost: The cost of one gradient, in the units of `estimate_cost`.
        matrix_cost: The part of that which is in matrix products and solves.
        value_cost: The part of it which only the value of the density needs.
    """

    def __init__(self, target: LogDensity, fixed: DensityArguments, rescales: bool) -> None:
        self.program = program = target.program
        self.dimension = program.get_dimension()
        centered, scale_parameters, self.series = find_hierarchy(target)
        centered = [*self.series, *centered]
        self.scale_parameters = scale_parameters if rescales else {}
        self.children = [*centered, *self.scale_parameters]
        indices = {name: np.arange(x.start, x.stop) for name, x in program.get_slices().items()}
        self.centered_indices = np.concatenate([np.zeros(0, int), *map(indices.get, self.children)])
        centered_count = sum(len(indices[name]) for name in centered)
        self.default_centering = 1.0 * (np.arange(len(self.centered_indices)) < centered_count)
        self.series_size = sum(len(indices[name]) for name in self.series)
        self.default_sites = (
            np.zeros((2, self.series_size), get_real_dtype()) if self.series else None
        )
        self.origin = np.zeros(self.dimension, get_real_dtype())

        def compute_gradient(fixed: DensityArguments, varying: tuple[Array, ...]) -> object:
            def compute_log_density(position: Array) -> Array:
                return self.trace_position(position, fixed, *varying[1:])[0].compute_log_density()

            return jax.value_and_grad(compute_log_density)(varying[0])

        with use_full_precision():
            flat = trace_function(
                compute_gradient, fixed, (self.origin, self.default_centering, self.default_sites)
            )
        flat = sort_scatter_adds(flat)
        self._folding = folding = ConstantFolding(flat, flat.inputs[0].constants)
        inputs = (flat.inputs[0], folding.results), flat.inputs[1]
        flat = FlatJaxpr(inputs, folding.remaining, flat.outputs)
        self._split = LoopInvariantSplit(flat)
        self._compute_invariants = jit_for_device(self._split.compute_invariants)
        operations = self._split.body_operations
        for_gradient = set(flat.get_required_operations(flat.outputs[1:]))
        self.cost = estimate_cost(operations)
        self.value_cost = estimate_cost(op for op in operations if op not in for_gradient)
        self.matrix_cost = estimate_cost(op for op in operations if op.name in MATRIX_OPERATIONS)
        self._has_costly_invariants = self._split.invariant_cost > MAX_CHUNK_INVARIANT_COST

    @staticmethod
    def from_target(
        target: LogDensity, rescales: bool = True
    ) -> tuple["ReparameterizedDensity", ReparameterizedArguments]:
        """The density of a target, and arguments that leave it in the program's coordinates.

        Without `rescales`, effects that are written non-centered stay so.
        """
        program = target.program
        if discrete := program.discrete:
            raise InputError(
                f"Gradient methods cannot move the discrete {format_names(discrete)}. Leave "
                f"method= out, or use jb.Gibbs()."
            )
        fixed = sufficient.attach_statistics(target)
        density = program.get_or_build(
            (ReparameterizedDensity, rescales, *fixed.get_statistics()),
            partial(ReparameterizedDensity, target, fixed, rescales),
        )
        folded = target.get_or_build(density, partial(density._folding.evaluate, fixed.constants))
        invariants = None
        if density._has_costly_invariants:
            invariants = density._compute_invariants((fixed, folded))
        return density, ReparameterizedArguments(
            fixed, density.default_centering, folded, invariants, density.default_sites
        )

    def build_function(self, arguments: ReparameterizedArguments) -> Callable[[Array], Array]:
        """The log density of a position, for reverse mode only. Call this outside the loop."""
        fixed = arguments.density, arguments.folded
        invariants = arguments.invariants or self._split.compute_invariants(fixed)
        body = self._split.build_loop_body(fixed, invariants)
        return attach_gradient(
            jax.jit(lambda position: body((position, arguments.centering, arguments.sites)))
        )

    def compute_recorded(
        self, position: Array, arguments: ReparameterizedArguments
    ) -> dict[str, Array]:
        """The constrained values and the public derived values."""
        return self._trace_arguments(position, arguments)[0].recorded

    def compute_location_scale(
        self, position: Array, arguments: ReparameterizedArguments
    ) -> LocationScale:
        """The location and log scale of each element in `centered_indices`."""
        each = self._trace_arguments(position, arguments)[1]
        loc, log_scale = (
            jnp.concatenate([np.zeros(0), *(each[name][k] for name in self.children)])
            for k in range(2)
        )
        return LocationScale(loc, log_scale)

    def compute_series_frame(
        self, position: Array, gradient: Array, arguments: ReparameterizedArguments
    ) -> SeriesFrame:
        """The frame of the whitened series, where the log density has this `gradient`."""
        trace = self._trace_arguments(position, arguments)[0]
        size, frames = self.series_size, []
        columns = (
            gradient[self.centered_indices[:size]],
            arguments.centering[:size],
            arguments.sites,
        )
        parts = [self._split_series(x) for x in columns]
        for name in self.series:
            prior = cast(Markov, trace.distributions[name])
            frames.append(
                compute_series_frame(prior, trace.values[name], *(x[name] for x in parts))
            )
        return jax.tree.map(lambda *x: jnp.concatenate([y.ravel() for y in x]), *frames)

    def _split_series(self, states: Array) -> dict[str, Array]:
        """Split the last axis of `states` among the whitened series."""
        shapes = {name: self.program.variables[name].shape for name in self.series}
        split = partial(split_vector, shapes=shapes)
        return split(states) if states.ndim == 1 else jax.vmap(split)(states)

    def _trace_arguments(
        self, position: Array, arguments: ReparameterizedArguments
    ) -> tuple[Trace, dict[str, LocationScale]]:
        return self.trace_position(
            position, arguments.density, arguments.centering, arguments.sites
        )

    def trace_position(
        self, position: Array, arguments: DensityArguments, centering: Array, sites: Numbers = None
    ) -> tuple[Trace, dict[str, LocationScale]]:
        variables, location_scales = self.program.variables, dict[str, LocationScale]()
        shapes = {name: variables[name].unconstrained_shape or () for name in self.children}
        centerings = split_vector(centering, shapes)
        if self.series:
            sites = self._split_series(jnp.asarray(self.default_sites if sites is None else sites))

        def constrain(
            priors: Mapping[str, Distribution], parts: Mapping[str, Array]
        ) -> dict[str, Constrained]:
            centered, scaled, whitened, others = {}, {}, {}, {}
            for name, prior in priors.items():
                if name in self.scale_parameters:
                    log_scale = sum(parts[scale] for scale in self.scale_parameters[name])
                    scaled[name] = prior, parts[name], centerings[name], log_scale
                elif name in self.series:
                    whitened[name] = prior, parts[name], centerings[name], sites[name]
                elif name in centerings:
                    centered[name] = prior, parts[name], centerings[name]
                else:
                    others[name] = prior
            results = constrain_parameters(others, parts)
            for function, calls in (
                (constrain_centered, centered),
                (constrain_noncentered, scaled),
                (constrain_whitened, whitened),
            ):
                for name, (value, log_prior, location_scale) in map_stacked(
                    function, calls
                ).items():
                    results[name], location_scales[name] = (value, log_prior, 0.0), location_scale
            return results

        return self.program.trace_unconstrained(
            position, arguments, None, constrain
        ), location_scales
