"""A model for one shape of data: pure functions of the parameters and the arguments."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes._jaxpr.config import get_device_key
from jaxbayes._jaxpr.stacking import map_stacked, sum_scalars
from jaxbayes.arrays import Numbers, Shape
from jaxbayes.data.reading import unwrap_data
from jaxbayes.distributions import Distribution
from jaxbayes.errors import Error
from jaxbayes.model.density import Density, ParameterTree
from jaxbayes.model.evaluation import Entries, UserEntries
from jaxbayes.model.failures import call_compiled
from jaxbayes.model.graph import ModelGraph
from jaxbayes.model.groups import Lookup
from jaxbayes.model.model import Model
from jaxbayes.model.packing import split_vector
from jaxbayes.model.trace import DensityArguments, Trace, Values

type GetValue = Callable[[str, Distribution], Any]
"""Gives a parameter its constrained value, from its name and its prior."""
type Constrained = tuple[Numbers, Numbers, Numbers]
"""A constrained value, its log prior density, and the log Jacobian: `Distribution.constrain`."""
type Constrain = Callable[[Mapping[str, Distribution], Mapping[str, Array]], dict[str, Constrained]]


def constrain_parameters(
    priors: Mapping[str, Distribution], parts: Mapping[str, Array]
) -> dict[str, Constrained]:
    """The parameters that have these priors, from their parts of a position."""
    calls = {name: (prior, parts[name]) for name, prior in priors.items()}
    return map_stacked(lambda prior, part: prior.constrain(part), calls)


def sample_distributions(
    key: Array, distributions: Mapping[str, Distribution], indices: Mapping[str, int]
) -> dict[str, Array]:
    """One draw from each distribution, with `key` folded by the index of its name."""
    calls = {name: (x, np.uint32(indices[name])) for name, x in distributions.items()}
    return map_stacked(lambda x, index: x.sample(jax.random.fold_in(key, index)), calls)


class Variable(NamedTuple):
    """The shape of a parameter and of its unconstrained form (`None` if it is discrete)."""

    shape: Shape
    unconstrained_shape: Shape | None

    @staticmethod
    def from_prior(prior: Distribution) -> "Variable":
        shape, support = prior.batch_shape + prior.event_shape, prior.support
        return Variable(shape, None if support.is_discrete else support.free_shape(shape))

    @property
    def is_discrete(self) -> bool:
        return self.unconstrained_shape is None


@dataclass(eq=False)
class Program:
    """The static part of a `LogDensity`. Its methods work under `jit`, `vmap` and `grad`.

    All models with the same trace share one program, so it holds no data, labels or prior numbers.

    A *position* is the flat, unconstrained vector of the continuous parameters, in the order of
    `variables`. Parameters in `fixed` are held at constrained values and are not part of it.

    Attributes:
        parameter_tree: The nesting of the parameters of a `Density`; `None` for a `Model`.
        recorded: The shape and dtype of each parameter and public derived value.
    """

    model: ModelGraph
    entries: Entries
    parameter_tree: ParameterTree | None = None
    variables: dict[str, Variable] = field(default_factory=dict)
    recorded: dict[str, jax.ShapeDtypeStruct] = field(default_factory=dict)
    lookups: list[Lookup] = field(default_factory=list)
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    @staticmethod
    def from_model(
        model: Model, sizes: Mapping[str, int], density: Density | None = None
    ) -> "Program":
        """A program that calls the user's functions. Its `variables` are yet to be filled in."""
        tree = density.parameter_tree if density else None
        return Program(model._copy_graph(), UserEntries(model, density, sizes), tree)

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """A compiled function or an analysis, cached with the program for the present device."""
        key = key, get_device_key()
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    @property
    def cache_size(self) -> int:
        return len(self._cache)

    def get_batched(self, key: Hashable, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        """`function(draw, arguments)`, compiled for a batch of draws and cached under `key`."""
        compiled = self.get_or_build(key, lambda: jit_function(jax.vmap(function, (0, None))))
        return lambda draws, arguments: call_compiled(self, arguments, compiled, draws, arguments)

    @property
    def parameter_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each parameter."""
        return {name: self.recorded[name] for name in self.variables}

    @property
    def discrete(self) -> list[str]:
        """The names of the discrete parameters."""
        return [name for name, variable in self.variables.items() if variable.is_discrete]

    def get_slices(self, fixed: Collection[str] = ()) -> dict[str, slice]:
        """The indices of each continuous parameter in a position."""
        slices, start = {}, 0
        for name, (_, shape) in self.variables.items():
            if shape is not None and name not in fixed:
                slices[name] = slice(start, start := start + math.prod(shape))
        return slices

    def get_dimension(self, fixed: Collection[str] = ()) -> int:
        return sum(part.stop - part.start for part in self.get_slices(fixed).values())

    def run_entries(
        self,
        arguments: DensityArguments,
        get_value: GetValue,
        get_absent: GetValue | None = None,
        rejects_failures: bool = False,
    ) -> Trace:
        """Evaluate the entries in order, with `get_value(name, prior)` for each parameter.

        An entry that needs an absent observation gets `get_absent(name, distribution)`: by
        default, an interior point of its support. `rejects_failures` is for values that an
        algorithm proposes: an entry whose solver fails there is NaN, instead of raising an error.
        """

        def get_values(priors: Mapping[str, Distribution]) -> Values:
            return {name: get_value(name, prior) for name, prior in priors.items()}

        return self.run_stacked_entries(arguments, get_values, get_absent, rejects_failures)

    def run_stacked_entries(
        self,
        arguments: DensityArguments,
        get_values: Callable[[Mapping[str, Distribution]], Values],
        get_absent: GetValue | None = None,
        rejects_failures: bool = False,
    ) -> Trace:
        """The same, where `get_values` takes as many priors at once as the order allows."""
        get_absent = get_absent or _get_interior_point
        model, evaluator = self.model, self.entries.create_evaluator(arguments, rejects_failures)
        values = {} if self.parameter_tree else dict(unwrap_data(arguments.data))
        distributions, pending = dict[str, Distribution](), dict[str, Distribution]()

        def flush() -> None:
            values.update(get_values(dict(pending)))
            pending.clear()

        def visit(name: str) -> None:
            for other in model.needs[name]:
                if other not in values and other not in distributions:
                    visit(other)
                if other in pending:
                    flush()
                if other not in values:
                    values[other] = get_absent(other, distributions[other])
            result = evaluator.evaluate(name, values)
            (values if name in model.derived else distributions)[name] = result
            if name in model.prior:
                pending[name] = result

        for name in model.needs:
            if name not in (values if name in model.derived else distributions):
                visit(name)
        flush()
        return Trace(model, arguments, values, distributions, evaluator.finish(values))

    def trace_constrained(
        self, values: Values, arguments: DensityArguments, rejects_failures: bool = False
    ) -> Trace:
        """The trace at constrained values of all the parameters."""
        return self.run_entries(
            arguments, lambda name, _: jnp.asarray(values[name]), None, rejects_failures
        )

    def trace_unconstrained(
        self,
        position: Array,
        arguments: DensityArguments,
        fixed: Values | None = None,
        constrain: Constrain | None = None,
    ) -> Trace:
        """The trace at a position, with the log Jacobian of the map to constrained values.

        `constrain` replaces `constrain_parameters`, for a position in other coordinates.
        """
        fixed, results = fixed or {}, dict[str, Constrained]()
        shapes = {k: self.variables[k].unconstrained_shape or () for k in self.get_slices(fixed)}
        parts = split_vector(position, shapes)

        def get_values(priors: Mapping[str, Distribution]) -> Values:
            free = {name: prior for name, prior in priors.items() if name not in fixed}
            results.update((constrain or constrain_parameters)(free, parts))
            return {k: results[k][0] if k in free else jnp.asarray(fixed[k]) for k in priors}

        trace = self.run_stacked_entries(arguments, get_values, rejects_failures=True)
        log_priors = {name: log_prior for name, (_, log_prior, _) in results.items()}
        log_jacobian = sum_scalars(x for *_, x in results.values() if not isinstance(x, float) or x)
        return replace(trace, log_jacobian=log_jacobian, log_priors=log_priors)

    def trace_free_elements(
        self, point: Array, arguments: DensityArguments, discrete: Values
    ) -> Trace:
        """The trace at `Trace.get_free_elements` of the continuous parameters."""
        slices = self.get_slices()

        def get_value(name: str, prior: Distribution) -> Array:
            if name not in slices:
                return jnp.asarray(discrete[name])
            part = point[slices[name]].reshape(self.variables[name].unconstrained_shape)
            return prior.support.from_free_elements(part)

        return self.run_entries(arguments, get_value, rejects_failures=True)

    def unconstrain(
        self, values: Values, arguments: DensityArguments, fixed: Collection[str] = ()
    ) -> Array:
        """The position of constrained values of all the parameters, omitting those in `fixed`."""
        trace = self.trace_constrained(values, arguments)
        parts = [
            trace.distributions[name].support.unconstrain(trace.values[name]).ravel()
            for name in self.get_slices(fixed)
        ]
        return jnp.concatenate(parts) if parts else jnp.zeros(0)

    def compute_log_density(
        self, position: Array, arguments: DensityArguments, fixed: Values | None = None
    ) -> Array:
        """The unnormalized log posterior density of a position."""
        return self.trace_unconstrained(position, arguments, fixed).compute_log_density()

    def simulate(
        self,
        key: Array,
        values: Values,
        arguments: DensityArguments,
        fixed: Collection[str] = (),
        retained: Collection[str] = (),
        sample: Callable[..., Values] = sample_distributions,
    ) -> dict[str, Array]:
        """New observations given the parameters, each of the shape that it has in the data.

        An observation that another entry needs is drawn first, and its new value is passed on.
        Those in `fixed` keep their values, and are not returned. Those in `retained` are drawn,
        but entries see their real values. `sample` replaces `sample_distributions`.
        """
        model, evaluator = self.model, self.entries.create_evaluator(arguments, False)
        if self.parameter_tree:
            raise Error("A Density has no observations to simulate. Write it as a jb.Model.")
        scope = unwrap_data(arguments.data) | {k: jnp.asarray(values[k]) for k in model.prior}
        requested = [name for name in model.likelihood if name not in fixed]
        shapes = {name: jnp.shape(scope.pop(name)) for name in requested if name in scope}
        real = {name: arguments.data[name] for name in retained}
        indices = {name: index for index, name in enumerate(model.likelihood)}
        while not scope.keys() >= model.likelihood.keys():
            pending = (name for name in model.needs if name not in scope)
            ready = [k for k in pending if all(x in scope or x in real for x in model.needs[k])]
            if not ready:
                name = next(name for name in model.likelihood if name not in scope)
                raise Error(
                    f"{name!r} cannot be simulated, because its distribution depends on its own "
                    f"observed value: draws would be one-step predictions, not a new series."
                )
            expanded = {}
            for name in ready:
                scope[name] = result = evaluator.evaluate(name, ChainMap(real, scope))
                if name in model.likelihood:
                    shape = shapes.get(name, result.batch_shape + result.event_shape)
                    expanded[name] = result.expand(shape[: len(shape) - len(result.event_shape)])
            scope |= sample(key, expanded, indices)
        return {name: scope[name] for name in requested}


def _get_interior_point(name: str, distribution: Distribution) -> Array:
    point = distribution.support.interior_point(distribution.event_shape)
    point = jnp.asarray(point, int if distribution.support.is_discrete else float)
    return jnp.broadcast_to(point, distribution.batch_shape + distribution.event_shape)
