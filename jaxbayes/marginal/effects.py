"""The conditional distribution of the effects at one value of the other parameters."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function, jit_large_program
from jaxbayes.arrays import get_real_dtype
from jaxbayes.errors import Error, InputError, validate_names
from jaxbayes.marginal.density import MarginalDensity
from jaxbayes.marginal.elimination import compute_pair_keys
from jaxbayes.marginal.entries import MarginalEntries, detach_plan
from jaxbayes.marginal.hessian import Factor
from jaxbayes.marginal.integrand import Integrand
from jaxbayes.marginal.laplace import Solution
from jaxbayes.marginal.rules import ContinuousRule
from jaxbayes.marginal.structure import HessianStructure
from jaxbayes.memory import require_memory
from jaxbayes.model import DensityArguments, Values
from jaxbayes.optimize.coordinates import get_coordinate_maps

_solve = jit_function(Factor.solve)


class RandomEffects(Mapping[str, np.ndarray]):
    """The conditional mode of each marginalized parameter, by name, given the other parameters.

    Continuous effects are at their joint mode on the unconstrained scale. Discrete ones are at
    their most probable values given those. No variance includes the uncertainty of the other
    parameters.
    """

    def __init__(
        self, target: MarginalDensity, values: Values, solution: Solution | None = None
    ) -> None:
        self._target, self._integrand = target.centered, target.centered.integrand
        self._values = {name: values[name] for name in target.program.variables}
        self._known_solution = solution if self._target is target else None
        self._source = target, self._values

    def __getitem__(self, name: str) -> np.ndarray:
        return self._modes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modes)

    def __len__(self) -> int:
        return len(self._modes)

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomEffects, self._source

    def __repr__(self) -> str:
        return repr(self._modes)

    @cached_property
    def sd(self) -> dict[str, np.ndarray]:
        """The conditional standard deviation of each element."""
        if self._integrand.is_discrete:
            return self._discrete_summary[1]
        inverse, dense = self._inverse, self._structure.dense_indices
        variances = inverse.entries[: self._integrand.size].copy()
        variances[dense] = inverse.border[dense].diagonal()
        sd = {name: self._constrain_sd(name, np.sqrt(variances)) for name in self._integrand.names}
        return sd | (self._inner.sd if self._inner else {})

    def compute_covariance(self, name: str) -> np.ndarray:
        """The conditional covariance matrix of one parameter's unconstrained elements."""
        indices = self._get_indices(name)
        return self._compute_columns(indices)[indices]

    def compute_block_covariance(self, name: str, given: str | Iterable[str] = ()) -> np.ndarray:
        """The same along the last axis only, of shape `(..., k, k)`; for a vector, the variances.

        Args:
            name: The parameter.
            given: Other marginalized parameters to condition on, such as fixed effects under REML.
        """
        indices, structure = self._get_indices(name), self._structure
        rows = columns = indices = indices.reshape(self._integrand.shapes[name])
        if indices.ndim > 1:
            rows, columns = np.broadcast_arrays(indices[..., None], indices[..., None, :])
        keys = compute_pair_keys(structure.rows, structure.columns, structure.size)
        requested, order = compute_pair_keys(rows, columns, structure.size), np.argsort(keys)
        entries = order[keys[order].searchsorted(requested).clip(max=len(keys) - 1)]
        if name not in structure.dense_names and (keys[entries] == requested).all():
            covariance = self._inverse.entries[entries] / np.where(rows == columns, 1, 2)
        else:
            covariance = self.compute_covariance(name)[
                rows - indices.min(), columns - indices.min()
            ]
        if given := validate_names("given", given, self._integrand.names, "continuous effect"):
            fixed = np.concatenate([self._get_indices(other) for other in given])
            cross = self._compute_columns(fixed)
            cross = np.linalg.solve(np.linalg.cholesky(cross[fixed]), cross.T).T
            covariance = covariance - np.sum(cross[rows] * cross[columns], -1)
        return covariance

    @cached_property
    def _modes(self) -> dict[str, np.ndarray]:
        return self._own_modes | dict(self._inner or {})

    @cached_property
    def _inner(self) -> "RandomEffects | None":
        if isinstance(base := self._target.base, MarginalDensity):
            return RandomEffects(base, self._values | self._own_modes)
        return None

    @cached_property
    def _own_modes(self) -> dict[str, np.ndarray]:
        integrand = self._integrand
        if integrand.is_discrete:
            return self._discrete_summary[0]
        mode = np.asarray(self._solution.mode)
        if np.isnan(mode).any():
            raise Error(f"No conditional mode of {', '.join(integrand.names)} was found.")
        if not all(map(self._is_real, integrand.names)):
            modes = self._call(_constrain_effects, mode)
            return {name: modes[name] for name in integrand.names}
        shapes = integrand.shapes.items()
        return {name: mode[integrand.get_indices(name)].reshape(shape) for name, shape in shapes}

    @cached_property
    def _discrete_summary(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return self._call(_summarize_discrete)

    @cached_property
    def _solution(self) -> Solution:
        return self._known_solution or self._call(_find_solution)

    @cached_property
    def _inverse(self) -> Any:
        return jax.tree.map(np.asarray, self._solution.inverse)

    @property
    def _structure(self) -> HessianStructure:
        rule = self._target.rule
        assert isinstance(rule, ContinuousRule)
        return rule.structure

    def _get_indices(self, name: str) -> np.ndarray:
        if self._integrand.is_discrete:
            raise InputError("Discrete effects have no covariance matrix. Read .sd, or sample.")
        validate_names("name", [name], self._integrand.names, "continuous effect")
        return self._integrand.get_indices(name)

    def _compute_columns(self, indices: np.ndarray) -> np.ndarray:
        """Some columns of the inverse Hessian."""
        size, dense = self._integrand.size, self._structure.dense_indices
        if np.isin(indices, dense).all():
            columns = self._inverse.border[:, np.searchsorted(dense, indices)]
            return columns / np.where(np.isin(np.arange(size), dense), 1, 2)[:, None]
        require_memory(
            4 * size * len(indices) * get_real_dtype().itemsize,
            f"the covariance matrix of {len(indices):,} effects",
            "Read .sd, or use compute_block_covariance.",
        )
        rhs = (np.arange(size)[:, None] == indices).astype(get_real_dtype())
        return np.asarray(_solve(self._solution.factor, self._structure, rhs))

    def _is_real(self, name: str) -> bool:
        coordinates = get_coordinate_maps(self._target.base)[name]
        return coordinates.is_elementwise and not coordinates.is_constrained.any()

    def _constrain_sd(self, name: str, sd: np.ndarray) -> np.ndarray:
        """The delta method."""
        indices, shape = self._integrand.get_indices(name), self[name].shape
        if self._is_real(name):
            return sd[indices].reshape(shape)
        if get_coordinate_maps(self._target.base)[name].is_elementwise:
            directions = np.zeros((1, len(sd)), sd.dtype)
            directions[0, indices] = sd[indices]
        else:
            directions = np.zeros((len(indices), len(sd)), sd.dtype)
            directions[:, indices] = np.linalg.cholesky(self.compute_covariance(name)).T
        changes = self._call(_differentiate_effects, self._solution.mode, directions)[name]
        return np.sqrt(np.sum(changes**2, 0))

    def _call(self, function: Any, *more: Any) -> Any:
        target = self._target
        compiled = target.program.get_or_build(
            function, lambda: jit_large_program(partial(function, target.entries))
        )
        return jax.tree.map(np.asarray, compiled(self._values, target.arguments, *more))


def constrain_effects(
    integrand: Integrand, values: Values, arguments: DensityArguments, point: Array
) -> dict[str, Array]:
    """The constrained effects, from their vector. `arguments` are those of the marginal density."""
    trace = integrand.trace_model(values, detach_plan(arguments)[0], integrand.split_effects(point))
    return {name: trace.values[name] for name in integrand.names}


def _constrain_effects(entries: MarginalEntries, *inputs: Any) -> dict[str, Array]:
    return constrain_effects(entries.integrand, *inputs)


def _differentiate_effects(
    entries: MarginalEntries, values: Values, arguments: Any, point: Array, directions: Array
) -> dict[str, Array]:
    constrain = partial(constrain_effects, entries.integrand, values, arguments)
    return jax.vmap(jax.linearize(constrain, point)[1])(directions)


def _find_solution(entries: MarginalEntries, values: Values, arguments: Any) -> Solution:
    return entries.integrate(values, arguments)[1]


def _summarize_discrete(entries: MarginalEntries, values: Values, arguments: Any) -> Any:
    (rule, context), integrand = entries.bind_context(values, arguments), entries.integrand
    log_weights = rule.compute_log_weights(integrand, context)[:, :-1]
    probabilities = jax.nn.softmax(log_weights, 0)[:, rule.blocks.effect_blocks]
    states = jax.vmap(rule.decode_states)(jnp.indices(log_weights.shape)[0])
    deviations = states - jnp.sum(probabilities * states, 0)
    sd = jnp.sqrt(jnp.sum(probabilities * deviations**2, 0))
    mode = rule.decode_states(log_weights.argmax(0))
    return integrand.split_effects(mode), integrand.split_effects(sd)
