"""From a maximum in unconstrained coordinates to constrained values and their standard errors."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes import information
from jaxbayes.arrays import get_epsilon
from jaxbayes.errors import Error, InputError, validate_choice
from jaxbayes.information.differences import linearize
from jaxbayes.likelihood import observations
from jaxbayes.model.packing import pack, unpack
from jaxbayes.optimize import Objective, OptimizationResult
from jaxbayes.optimize.newton import compute_inverse_root
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction, pad_basis

COVARIANCE_KINDS = ("observed", "expected", "outer", "sandwich")
BOUNDARY_DISTANCE = 1e6
"""An unconstrained step after which every support's transform has saturated."""


@dataclass(frozen=True, eq=False)
class DeltaMethod:
    """The first-order expansion of every recorded value at a maximum."""

    objective: Objective
    maximum: OptimizationResult

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """The constrained values. Those on a boundary are at their limits."""
        values, drift = self._values_and_jacobian[0], self.maximum.boundary_direction
        if drift is None:
            return values
        limits = compute_constrained_values(
            self.objective, self.maximum.position + BOUNDARY_DISTANCE * drift
        )[0]
        return {
            name: np.where(self.is_on_boundary[name] & ~np.isnan(limits[name]), limits[name], x)
            for name, x in values.items()
        }

    @property
    def labels(self) -> list[str]:
        """The label of each element of the values."""
        target = self.objective.target
        return target.get_labels(*target.program.recorded)

    @property
    def jacobian(self) -> np.ndarray:
        """The derivative of each element of the parameters (rows) by each coordinate."""
        return self._values_and_jacobian[1]

    @cached_property
    def is_on_boundary(self) -> dict[str, np.ndarray]:
        """The elements that owe most of their variance to directions that have no curvature."""
        if self.maximum.boundary_root is None:
            return {
                name: np.zeros(x.shape, bool) for name, x in self._values_and_jacobian[0].items()
            }
        boundary_variances, interior_variances = (
            self._compute_variances(self.maximum.boundary_root),
            self._compute_variances(self.maximum.root),
        )
        return {
            name: boundary_variances[name] > interior_variances[name] for name in boundary_variances
        }

    def compute_element(
        self, position: np.ndarray, index: int | np.integer
    ) -> tuple[float, np.ndarray]:
        """One element of the recorded values, numbered as in `pack`, and its gradient."""
        value, gradient = self.objective.call(_compute_element, position, int(index))
        return float(value), gradient

    def compute_stderr(self, root: np.ndarray) -> dict[str, np.ndarray]:
        """The standard error of each element, where the position has covariance R Rᵀ."""
        errors = {name: np.sqrt(x) for name, x in self._compute_variances(root).items()}
        if self.maximum.boundary_root is None:
            return errors
        return {name: np.where(self.is_on_boundary[name], np.nan, x) for name, x in errors.items()}

    def compute_root(self, kind: str | None, clusters: Any = None) -> np.ndarray:
        """R, with R Rᵀ the covariance of the position by one of `COVARIANCE_KINDS`."""
        kind = "observed" if kind is None else validate_choice("kind", kind, COVARIANCE_KINDS)
        target, root = self.objective.target, self.maximum.root
        if clusters is not None and kind != "sandwich":
            raise InputError('clusters= requires kind="sandwich".')
        if kind == "observed":
            return root
        if self.objective.kind != "likelihood":
            raise Error(f'A posterior mode has only kind="observed", not {kind!r}: use jb.mle.')
        if self.maximum.smoothed_root is not None and kind != "sandwich":
            root = self.maximum.smoothed_root
        codes = None
        if clusters is not None:
            codes = observations.broadcast_to_terms(
                target, observations.get_cluster_codes(target, clusters)
            )
        observations.require_matrix_memory(target, f"the {kind} covariance", kind != "expected")
        # In the coordinates of this root the observed information is the identity, so the others
        # are well conditioned, and the sandwich covariance equals the outer-product matrix.
        matrix = self.objective.get_compiled(
            _compute_information, kind.replace("sandwich", "outer")
        )(self.maximum.position, self.objective.arguments, pad_basis(root), codes)
        matrix = np.asarray(matrix)[: root.shape[1], : root.shape[1]]
        if np.isnan(root).any():
            return root
        inverse, is_definite = compute_inverse_root(
            np.nan_to_num(matrix), floor=get_epsilon() ** 0.6
        )
        if kind == "sandwich" and observations.count_observations(target, self.values) > 1:
            eigenvalues, eigenvectors = np.linalg.eigh(matrix)
            return root @ (eigenvectors * np.sqrt(eigenvalues.clip(min=0)))
        if not is_definite or (
            kind != "expected" and (matrix.diagonal() < get_epsilon() ** 0.6).any()
        ):
            raise Error(
                f"The {kind} information is singular here, as it is when there are too few "
                f'separate observations for the parameters. Use kind="observed".'
            )
        return root @ inverse

    @cached_property
    def _values_and_jacobian(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return compute_constrained_values(self.objective, self.maximum.position)

    def _compute_variances(self, root: np.ndarray) -> dict[str, np.ndarray]:
        program = self.objective.target.program
        flat = np.sum((self.jacobian @ root) ** 2, 1)
        variances = unpack(flat, program.parameter_shapes)
        if len(program.recorded) > len(variances):
            variances |= self.objective.call(
                _compute_derived_variances, self.maximum.position, pad_basis(root)
            )
        return {name: variances[name] for name in program.recorded}


def compute_constrained_values(
    objective: Objective, position: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The recorded values at a position, and the Jacobian of the parameters."""
    flat, jacobian = objective.call(_compute_values_and_jacobian, position)
    return unpack(flat, objective.target.program.recorded), jacobian


def compute_free_root(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments, root: Array
) -> tuple[Array, Array]:
    """The free constrained elements at a position, and a covariance root mapped onto them."""

    def compute_elements(position: Array) -> Array:
        names = function.program.get_slices(arguments.fixed)
        return function.trace(position, arguments).get_free_elements(names)

    linear = linearize(compute_elements, position, root)
    return linear.value, jax.vmap(linear.apply, 1, 1)(linear.directions)


def compute_variances(function: Any, position: Array, root: Array, batch_size: int) -> Any:
    """The diagonal of J R Rᵀ Jᵀ for each output of a function, J being its Jacobian."""
    _, derivative, root = linearize(function, position, root)
    size = min(batch_size, max(root.shape[1], 1))
    blocks = jnp.pad(root, ((0, 0), (0, -root.shape[1] % size)))
    blocks = blocks.T.reshape(blocks.shape[1] // size, size, len(root))

    def compute_block(directions: Array) -> Any:
        return jax.tree.map(lambda x: jnp.sum(x * x, 0), jax.vmap(derivative)(directions))

    if len(blocks) == 1:
        return compute_block(blocks[0])
    return jax.tree.map(lambda x: x.sum(0), jax.lax.map(compute_block, blocks))


def _compute_values_and_jacobian(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments
) -> tuple[Array, Array]:
    jacobian = information.scores(lambda u: pack(function.trace(u, arguments).parameters), position)
    return pack(function.trace(position, arguments).recorded), jacobian


def _compute_derived_variances(
    function: ObjectiveFunction, position: Array, arguments: Any, root: Array
) -> Any:
    def compute_derived(position: Array) -> dict[str, Array]:
        trace = function.trace(position, arguments)
        return {n: x.astype(float) for n, x in trace.recorded.items() if n in trace.model.derived}

    return compute_variances(compute_derived, position, root, function.batch_size)


def _compute_information(
    function: ObjectiveFunction,
    kind: str,
    position: Array,
    arguments: Any,
    basis: Array,
    clusters: Any,
) -> Array:
    compute_trace, free_names = (
        partial(function.trace, arguments=arguments),
        function.program.get_slices(arguments.fixed),
    )
    return observations.compute_information_matrix(
        kind, compute_trace, free_names, position, basis, function.batch_size, clusters
    )


def _compute_element(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments, index: Array
) -> Any:
    return jax.value_and_grad(lambda u: pack(function.trace(u, arguments).recorded)[index])(
        position
    )
