"""Evaluation of a model's entries by calling the user's functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._jaxpr.solvers import SolverReplay
from jaxbayes.data.reading import unwrap_data
from jaxbayes.distributions import Distribution
from jaxbayes.errors import InputError
from jaxbayes.model.density import Density
from jaxbayes.model.entries import annotate_errors, is_numpyro_distribution
from jaxbayes.model.model import Model
from jaxbayes.model.trace import FACTOR, DensityArguments, Values


class Evaluator(Protocol):
    """One pass over the entries of a model, each after those that it needs."""

    def evaluate(self, name: str, values: Values) -> Any:
        """The derived value or the distribution of an entry."""

    def finish(self, values: Values) -> dict[str, jax.Array]:
        """End the pass, and return the terms that belong to no entry."""


class Entries(Protocol):
    """The entries of a model, as user functions or as a captured trace of them."""

    @property
    def replay(self) -> SolverReplay | None:
        """What runs the trace, if there is one."""

    def create_evaluator(self, arguments: DensityArguments, rejects_failures: bool) -> Evaluator:
        """With `rejects_failures`, a solver that fails gives NaN, where possible, and no error."""


@dataclass(frozen=True, eq=False)
class UserEntries:
    """Entries that call the user's functions on every pass.

    Attributes:
        sizes: The length of each dim that has coordinates.
    """

    model: Model
    density: Density | None
    sizes: Mapping[str, int]
    replay = None

    def create_evaluator(self, arguments: DensityArguments, rejects_failures: bool) -> Evaluator:
        return _UserEvaluator(self, arguments.data)


@dataclass(frozen=True, eq=False)
class _UserEvaluator:
    entries: UserEntries
    data: Any

    def evaluate(self, name: str, values: Values) -> Any:
        model, subject = self.entries.model, f"The entry {name!r}"
        with annotate_errors(subject):
            result = model.entries[name](values)
            if name not in model.derived and is_numpyro_distribution(result):
                from jaxbayes.distributions.numpyro_adapter import convert_distribution

                result = convert_distribution(result, is_latent=name in model.prior)
        if result is None or isinstance(result, Distribution) == (name in model.derived):
            expected = "an array" if name in model.derived else "a distribution"
            actual = "an array" if isinstance(result, jax.Array) else type(result).__name__
            raise InputError(f"{subject} must return {expected}, not {actual}.")
        if name in model.derived:
            with annotate_errors(subject):
                return result if name.startswith("_") else jnp.asarray(result)
        return self._expand_to_dims(name, result) if name in model.prior else result

    def finish(self, values: Values) -> dict[str, jax.Array]:
        density = self.entries.density
        return {FACTOR: density.factor(values, unwrap_data(self.data))} if density else {}

    def _expand_to_dims(self, name: str, prior: Distribution) -> Distribution:
        sizes, dims = self.entries.sizes, self.entries.model.dims.get(name, ())
        dims = dims[: max(len(dims) - len(prior.event_shape), 0)]
        if sizes.keys().isdisjoint(dims):
            return prior
        shape = tuple(sizes.get(dim, 1) for dim in dims)
        try:
            return prior.expand(np.broadcast_shapes(shape, prior.batch_shape))
        except ValueError:
            raise InputError(
                f"The prior of {name!r} has shape {prior.batch_shape}, but the coordinates of its "
                f"dims {dims} give {shape}."
            ) from None
