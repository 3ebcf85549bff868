"""The uncertainty of linear predictors that include random effects, for predictions.

Given the parameters θ, the spherical effects u are approximately normal around their mode, with
the precision H = I + Aᵀ W A: A maps them to the linear predictors, and W is the negative Hessian of
each row's log density. The mode moves with θ by H⁻¹ ∂s/∂θ, where s is the score of u (Kass and
Steffey 1989).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy import sparse

from jaxbayes.memory import require_memory
from jaxbayes.regression.design import Design
from jaxbayes.regression.likelihood import Inputs
from jaxbayes.regression.solution import Arrays, Solution, get_factor_name

CHUNK_ROW_COUNT = 4096
"""Rows that are whitened together. With 1,000 crossed effects they take 33 MB."""
MAX_AUXILIARY_VALUE = 1e12
"""Stands for an infinite dispersion or df, at which derivatives are not defined."""


class _Stage(NamedTuple):
    """One block column of a Cholesky factor of H: L₁₁⁻ᵀ, and L₂₁ᵀ."""

    inverse_factor: Any
    coupling: Any


class EffectCovariance:
    """A blocked Cholesky factor of H, which is dense only over crossed grouping factors."""

    def __init__(self, design: Design, solution: Solution) -> None:
        self.design, self.solution = design, solution
        self.order = np.argsort([-x.size for x in solution.modes], kind="stable")
        sizes = np.array([solution.modes[k].size for k in self.order])
        self.starts = dict(zip(self.order, np.cumsum(sizes) - sizes, strict=True))
        self.size = int(sizes.sum())
        inputs = Inputs.from_design(design)
        data = inputs.build_arrays(design.predictors, design.trials, design.weights)
        values = solution.values | {
            role: np.minimum(solution.values[role], MAX_AUXILIARY_VALUE)
            for role in design.auxiliary_names.keys() & {"df", "dispersion"}
        }
        arguments = inputs, data, design.response, values, solution.root, solution.modes
        curvatures, score_shifts = jax.tree.map(np.asarray, _differentiate_rows(*arguments))
        maps = self.build_maps([(x.rows.group.codes, x.rows.matrix.values) for x in design.groups])
        precision = sparse.eye_array(self.size, format="csr")
        for left, row in zip(maps, curvatures, strict=True):
            for right, curvature in zip(maps, row, strict=True):
                precision = precision + left.T @ sparse.diags_array(curvature.astype(float)) @ right
        self.stages = self._factorize(sparse.csr_array(precision))
        shifts = np.hstack([score_shifts[k].reshape(len(score_shifts[k]), -1) for k in self.order])
        self.whitened_shifts = self._whiten(shifts)

    def build_maps(self, groups: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Any]:
        """A for each predictor, from each group's codes and slopes. A code of −1 has no effects."""
        shape = len(groups[0][0]), self.size
        maps = [sparse.csr_array(shape) for _ in self.design.encoders]
        for index, (codes, slopes) in enumerate(groups):
            maps[self.design.groups[index].predictor] += self._build_map(index, codes, slopes)
        return maps

    def analyze_rows(self, maps: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """For linear functions A u, their conditional covariance and their shift with θ.

        The shapes are (rows, functions, functions) and (directions, functions, rows).
        """
        row_count, direction_count = maps[0].shape[0], len(self.whitened_shifts[0])
        covariance = np.zeros((row_count, len(maps), len(maps)))
        shifts = np.zeros((direction_count, len(maps), row_count))
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            rows = slice(start, start + CHUNK_ROW_COUNT)
            whitened = [self._whiten(x[rows]) for x in maps]
            for i, left in enumerate(whitened):
                for part, shift in zip(left, self.whitened_shifts, strict=True):
                    shifts[:, i, rows] += (part @ shift.T).T
                for j, right in enumerate(whitened):
                    products = ((x * y).sum(1) for x, y in zip(left, right, strict=True))
                    covariance[rows, i, j] = sum(products)
        return covariance, shifts

    def compute_effect_sds(self, index: int) -> np.ndarray:
        """The standard deviation of each effect of one group, given the parameters."""
        level_count, size = self.solution.modes[index].shape
        codes = np.repeat(np.arange(level_count), size)
        selector = self._build_map(index, codes, np.tile(np.eye(size), (level_count, 1)))
        return np.sqrt(self.analyze_rows([selector])[0]).reshape(level_count, size)

    def _build_map(self, index: int, codes: np.ndarray, slopes: np.ndarray) -> Any:
        loadings = slopes @ self.solution.values[get_factor_name(index)] * (codes >= 0)[:, None]
        size = loadings.shape[1]
        columns = self.starts[index] + np.maximum(codes, 0)[:, None] * size + np.arange(size)
        pointers = size * np.arange(len(codes) + 1)
        return sparse.csr_array(
            (loadings.ravel(), columns.ravel(), pointers), (len(codes), self.size)
        )

    def _factorize(self, matrix: Any) -> list[_Stage]:
        """Eliminate grouping factors while they are block diagonal, and the rest as one block."""
        stages = []
        for index in self.order:
            level_count, size = self.solution.modes[index].shape
            stop = level_count * size
            leading = matrix[:stop, :stop].tocoo()
            if (leading.row // size != leading.col // size).any():
                break
            blocks = np.zeros((level_count, size, size))
            blocks[leading.row // size, leading.row % size, leading.col % size] = leading.data
            inverses = np.linalg.inv(np.linalg.cholesky(blocks)).mT
            layout = inverses, np.arange(level_count), np.arange(level_count + 1)
            inverse = sparse.bsr_array(layout, (stop, stop)).tocsr()
            stages.append(_Stage(inverse, sparse.csr_array(inverse.T @ matrix[:stop, stop:])))
            matrix = matrix[stop:, stop:] - stages[-1].coupling.T @ stages[-1].coupling
        if size := matrix.shape[0]:
            request = f"the covariance of {size:,} crossed effects"
            require_memory(3 * 8 * size**2, request, "Use random_effects=False.")
            factor = scipy.linalg.cholesky(matrix.toarray())
            stages.append(_Stage(scipy.linalg.solve_triangular(factor, np.eye(size)), None))
        return stages

    def _whiten(self, rows: Any) -> list[Any]:
        """The column blocks of `rows` L⁻ᵀ."""
        parts = []
        for inverse, coupling in self.stages:
            parts.append(rows[:, : inverse.shape[0]] @ inverse)
            if coupling is not None:
                rows = rows[:, inverse.shape[0] :] - parts[-1] @ coupling
        return parts


@partial(jax.jit, static_argnums=0)
def _differentiate_rows(
    inputs: Inputs, data: Arrays, y: jax.Array, values: Arrays, root: Arrays, modes: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """W, of shape (predictors, predictors, rows), and ∂s/∂θ along each direction of `root`."""

    def compute_etas(values: Arrays, modes: list[jax.Array]) -> jax.Array:
        effects = {
            names.effects: modes[k] @ values[get_factor_name(k)].T
            for k, names in enumerate(inputs.groups)
        }
        return jnp.stack(inputs.compute_predictors({**data, **values, **effects}))

    def compute_log_likelihood(etas: jax.Array, values: Arrays) -> jax.Array:
        return jnp.sum(inputs.build_response(list(etas), data | values).log_prob(y))

    def compute_score(values: Arrays) -> list[jax.Array]:
        return jax.grad(lambda u: compute_log_likelihood(compute_etas(values, u), values))(modes)

    etas = compute_etas(values, modes)
    _, multiply = jax.linearize(lambda x: -jax.grad(compute_log_likelihood)(x, values), etas)
    directions = jnp.broadcast_to(jnp.eye(len(etas))[:, :, None], (len(etas), *etas.shape))
    shifts = jax.lax.map(jax.linearize(compute_score, values)[1], root)
    return jax.vmap(multiply)(directions), shifts
