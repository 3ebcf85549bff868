"""The profiled likelihood of a linear mixed model, from the cross-products of its columns.

It is the marginal likelihood of `likelihood_model`, rewritten in sufficient statistics. It runs in
NumPy, so nothing is compiled and no evaluation reads the rows. The method is the blocked Cholesky
factor of MixedModels.jl (Bates et al. 2015), with an analytic gradient.

With Λ the relative covariance factor, y ~ Normal(X β, σ² (I + Z Λ Λᵀ Zᵀ)). Z₁ holds the columns of
the grouping factor with the most effects, and R = [Z₂ X y] all others. Z₁ᵀ Z₁ is block diagonal, so
that factor is absorbed level by level, into V₁ = I + Z₁ Λ₁ Λ₁ᵀ Z₁ᵀ. What remains is dense.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

MAX_DENSE_SIZE = 3000
"""Columns of R. Beyond them, the sparse factor of `mle` is faster for nested grouping factors."""
MAX_ELEMENT_COUNT = 2 * 10**7
"""Of Z₁ᵀ R as a dense matrix, or of the list of its pairs: 160 MB for each copy."""
PAIR_COST = 100
"""One indexed update takes as long as this many multiplications in BLAS."""


class TooLargeError(Exception):
    """The cross-products exceed the limits of this method."""


class Grouping(NamedTuple):
    """A grouping factor: the level of each row, and its columns of effects."""

    codes: np.ndarray
    slopes: np.ndarray
    level_count: int

    @property
    def size(self) -> int:
        return self.level_count * self.slopes.shape[1]

    def build_matrix(self, weights: np.ndarray) -> Any:
        """Z, with each row multiplied by its weight."""
        row_count, width = self.slopes.shape
        columns = self.codes[:, None] * width + np.arange(width)
        layout = (self.slopes * weights[:, None]).ravel(), columns.ravel()
        return sparse.csr_array((*layout, width * np.arange(row_count + 1)), (row_count, self.size))


class CrossProducts:
    """The sufficient statistics. `groupings[0]` is the one to absorb.

    Attributes:
        blocks: The diagonal blocks of Z₁ᵀ Z₁.
        coupling: N = Z₁ᵀ R, sparse or dense.
        pairs: If N is sparse, the products of its elements within a level; see `_list_pairs`.
        gram: Rᵀ R.
        spans: The columns of R that belong to each further grouping factor.
        df: The divisor of the penalized residual sum of squares.
    """

    def __init__(
        self, groupings: Sequence[Grouping], columns: np.ndarray, weights: np.ndarray, reml: bool
    ) -> None:
        """`columns` is [X y], and `weights` are frequencies."""
        first, *others = groupings
        if (size := sum(x.size for x in others) + columns.shape[1]) > MAX_DENSE_SIZE:
            raise TooLargeError
        self.reml, self.df = reml, weights.sum() - reml * (columns.shape[1] - 1)
        products = (weights * x * y for x, y in itertools.product(first.slopes.T, repeat=2))
        sums = [np.bincount(first.codes, x, first.level_count) for x in products]
        self.blocks = np.stack(sums, 1).reshape(-1, *[first.slopes.shape[1]] * 2)
        bounds = [0, *itertools.accumulate(x.size for x in others)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self.effect_count = bounds[-1]
        root_weights = np.sqrt(weights)
        columns, leading = columns * root_weights[:, None], first.build_matrix(root_weights).T
        self.coupling, self.gram = leading @ columns, columns.T @ columns
        self.pairs: Any = None
        if others:
            rest = sparse.hstack([x.build_matrix(root_weights) for x in others], "csr")
            border, crossed = rest.T @ columns, sparse.csr_array(leading @ rest)
            self.gram = np.block([[(rest.T @ rest).toarray(), border], [border.T, self.gram]])
            width = first.slopes.shape[1]
            counts = np.diff(crossed.indptr[::width]) + float(width * columns.shape[1])
            if counts @ counts / 2 < min(MAX_ELEMENT_COUNT, first.size * size**2 / PAIR_COST):
                self.coupling = sparse.hstack([crossed, sparse.csr_array(self.coupling)], "csr")
                self.pairs = _list_pairs(self.coupling, width)
            elif first.size * size > MAX_ELEMENT_COUNT:
                raise TooLargeError
            else:
                self.coupling = np.hstack([crossed.toarray(), self.coupling])

    def absorb_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Nᵀ B N, for a symmetric, block diagonal B."""
        if self.pairs is None:
            return self.coupling.T @ _multiply_blocks(blocks, self.coupling)
        half = (self.pairs.T @ blocks.ravel()).reshape(self.gram.shape)
        return half + half.T

    def project_blocks(self, matrix: np.ndarray) -> np.ndarray:
        """The diagonal blocks of N M Nᵀ, for a symmetric M: the adjoint of `absorb_blocks`."""
        if self.pairs is None:
            width = self.blocks.shape[-1]
            return _extract_product_blocks(self.coupling, self.coupling @ matrix, width)
        half = (self.pairs @ matrix.ravel()).reshape(self.blocks.shape)
        return half + half.mT


class Profile:
    """The likelihood at relative factors Λₖ, maximized over β and σ.

    Raises:
        LinAlgError: Rounding has left no residual variance.
    """

    def __init__(self, products: CrossProducts, factors: Sequence[np.ndarray]) -> None:
        self.products, self.factors = products, factors
        blocks, first, count = products.blocks, factors[0], products.effect_count
        self._diagonal = np.ones(len(products.gram))
        for span, factor in zip(products.spans, factors[1:], strict=True):
            self._diagonal[span] = factor[0, 0]
        precisions = first.T @ blocks @ first + np.eye(len(first))
        inverses, log_determinant = _invert_blocks(precisions)
        absorbers = first @ inverses @ first.T
        self.residualizers = np.eye(len(first)) - absorbers @ blocks
        """J for each level, with V₁⁻¹ Z₁ = Z₁ J."""
        self.gram = products.gram - products.absorb_blocks(absorbers)
        """Rᵀ V₁⁻¹ R."""
        penalized = self._scale_rows(self._scale_columns(self.gram, True), True)
        penalized[range(count), range(count)] += 1
        self.lower, failure = lapack.dpotrf(penalized.T, lower=True, overwrite_a=True)
        pivots = self.lower.diagonal()
        if failure or products.df <= 0 or not np.isfinite(pivots).all():
            raise np.linalg.LinAlgError
        self.integrated_count = len(pivots) - 1 if products.reml else count
        log_determinant += 2 * np.log(pivots[: self.integrated_count]).sum()
        self.variance = float(pivots[-1] ** 2 / products.df)
        constant = products.df * (1 + math.log(2 * math.pi * self.variance))
        self.log_likelihood = -float(log_determinant + constant) / 2
        last = np.zeros(len(pivots))
        last[-1] = pivots[-1]
        self.spherical = lapack.dtrtrs(self.lower, last, lower=True, trans=1)[0]
        """(−u₂, −β, 1), the combination of the columns [Z₂ Λ₂, X, y] that is left to V₁."""

    @property
    def coefficients(self) -> np.ndarray:
        return -self.spherical[self.products.effect_count : -1]

    def compute_coefficient_root(self) -> np.ndarray:
        """R, with Rᵀ R the covariance of β given the variances."""
        span = slice(self.products.effect_count, -1)
        return math.sqrt(self.variance) * np.linalg.inv(self.lower[span, span])

    def compute_scores(self) -> list[np.ndarray]:
        """Zₖᵀ V⁻¹ (y − X β), with a row for each level. Times Λₖ, it is the mode of σ uₖ."""
        products, combination = self.products, self._scale_rows(self.spherical)
        leading = (products.coupling @ combination).reshape(len(products.blocks), 1, -1)
        rest, pairs = self.gram @ combination, zip(products.spans, self.factors[1:], strict=True)
        return [
            (leading @ self.residualizers)[:, 0],
            *(rest[k].reshape(-1, len(x)) for k, x in pairs),
        ]

    def compute_gradient(self) -> list[np.ndarray]:
        """The derivative of the log likelihood in each entry of each Λₖ."""
        products, size = self.products, self.integrated_count
        # The adjoint of the penalized cross-products, through the log determinant and the residual.
        adjoint = np.outer(self.spherical / self.variance, self.spherical)
        if size:
            inverse = lapack.dpotri(self.lower[:size, :size], lower=True)[0]
            adjoint[:size, :size] += inverse
            np.fill_diagonal(inverse, 0)
            adjoint[:size, :size] += inverse.T
        scaled_adjoint = self._scale_columns(adjoint)
        moments = products.project_blocks(self._scale_rows(scaled_adjoint))
        residualizers = self.residualizers
        leading = (residualizers.mT @ moments - products.blocks) @ residualizers
        gradients = [leading.sum(0) @ self.factors[0]]
        for span, factor in zip(products.spans, self.factors[1:], strict=True):
            blocks = _extract_product_blocks(self.gram[span], scaled_adjoint[span], len(factor))
            gradients.append(-blocks.sum(0))
        return gradients

    def compute_average_information(self, directions: Sequence[np.ndarray]) -> np.ndarray:
        """The mean of the observed and the expected information (Gilmour et al. 1995).

        Args:
            directions: For each grouping factor, some symmetric changes of Λₖ Λₖᵀ. The result has
                a row for each, and a last row for log σ².
        """
        products, scores = self.products, self.compute_scores()
        count, start = sum(map(len, directions)) + 1, 0
        # Each direction's working variate dV V⁻¹ (y − X β), as coefficients of Z₁ and of R.
        leading, rest = np.zeros((scores[0].size, count)), np.zeros((len(self.gram), count))
        for target, score, changes in zip(
            [leading, *(rest[span] for span in products.spans)], scores, directions, strict=True
        ):
            target[:, start : start + len(changes)] = (score @ changes).reshape(len(changes), -1).T
            start += len(changes)
        rest[products.effect_count :, -1] = self.spherical[products.effect_count :]
        residualized = _multiply_blocks(self.residualizers, leading)
        cross = products.coupling.T @ residualized
        projections = cross + self.gram @ rest
        gram = leading.T @ _multiply_blocks(products.blocks, residualized)
        gram += cross.T @ rest + rest.T @ projections
        scaled = self._scale_rows(projections, transpose=True)
        explained = lapack.dtrtrs(self.lower, scaled, lower=True)[0][:-1]
        return (gram - explained.T @ explained) / (2 * self.variance)

    def _scale_rows(self, matrix: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Λ₂ @ matrix, or Λ₂ᵀ @ matrix, with Λ₂ extended by the identity over X and y."""
        result = (matrix.T * self._diagonal).T
        for span, factor in zip(self.products.spans, self.factors[1:], strict=True):
            if len(factor) > 1:
                result[span] = _multiply_blocks(factor.T if transpose else factor, matrix[span])
        return result

    def _scale_columns(self, matrix: np.ndarray, transpose: bool = False) -> np.ndarray:
        return self._scale_rows(matrix.T, transpose).T


def _list_pairs(matrix: Any, width: int) -> Any:
    """The sparse map from a matrix M to one triangle of the terms of the blocks of N M Nᵀ."""
    row_count, size = matrix.shape
    rows = np.repeat(np.arange(row_count, dtype=np.int32), np.diff(matrix.indptr))
    elements, starts = np.arange(matrix.nnz, dtype=np.int32), matrix.indptr[rows - rows % width]
    counts = elements - starts + 1
    ends = np.cumsum(counts, dtype=np.int32)
    right = np.arange(ends[-1], dtype=np.int32) - np.repeat(ends - counts - starts, counts)
    values = np.repeat(matrix.data, counts) * matrix.data[right]
    values[ends - 1] /= 2
    sources = np.repeat(rows * width, counts) + (rows % width)[right]
    targets = np.repeat(matrix.indices * size, counts) + matrix.indices[right]
    return sparse.coo_array((values, (sources, targets)), (row_count * width, size**2))


def _invert_blocks(blocks: np.ndarray) -> tuple[np.ndarray, float]:
    """The inverse of each positive definite matrix, and the sum of their log determinants."""
    if blocks.shape[-1] == 1:
        return 1 / blocks, np.log(blocks).sum()
    return np.linalg.inv(blocks), np.linalg.slogdet(blocks)[1].sum()


def _multiply_blocks(blocks: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The product of a block diagonal matrix, given by its blocks, with a matrix or a vector."""
    width = blocks.shape[-1]
    return (blocks @ matrix.reshape(len(matrix) // width, width, -1)).reshape(matrix.shape)


def _extract_product_blocks(left: np.ndarray, right: np.ndarray, width: int) -> np.ndarray:
    """The diagonal blocks of left @ rightᵀ."""
    shape = len(left) // width, width, -1
    return np.einsum("gin,gjn->gij", left.reshape(shape), right.reshape(shape))
