"""Normal effects that sum to zero."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import special, supports
from jaxbayes.arrays import Numbers, Shape, as_real, get_real_dtype, is_traced
from jaxbayes.distributions.base import Distribution
from jaxbayes.errors import InputError, validate_integer
from jaxbayes.memory import require_memory
from jaxbayes.pytree import static
from jaxbayes.supports import Support, ZeroSum
from jaxbayes.variates import standard


class IntrinsicNormal(Distribution):
    """A normal distribution of precision Q / scale² on the subspace where Q is definite."""

    scale: Numbers
    size: int = static()
    domain: ZeroSum

    _domains: ClassVar[dict[str, Support]] = {"scale": supports.positive}

    @property
    def support(self) -> Support:
        return self.domain

    @property
    def event_shape(self) -> Shape:
        return (self.size,)

    @property
    def rank(self) -> int:
        """The dimension of the support."""
        return self.size - self.domain.block_count

    def _set_size(self, size: int) -> None:
        if is_traced(size):
            raise InputError(f"{self._name}: size must be a Python integer, not an array.")
        self._assign(size=validate_integer("size", size))

    def _arguments(self) -> dict[str, Any]:
        return {**self.parameters, "size": self.size}

    def _compute_quadratic_form(self, x: Numbers) -> Numbers:
        """xᵀ Q x, less the log of the product of the nonzero eigenvalues of Q."""
        raise NotImplementedError

    def _log_prob(self, x: Numbers) -> Numbers:
        form = self._compute_quadratic_form(special.divide(x, self.scale[..., None]))
        return -0.5 * form - self.rank * (special.log(self.scale) + special.HALF_LOG_2PI)

    def _mean(self) -> Numbers:
        return 0.0


class ZeroSumNormal(IntrinsicNormal):
    """`size` independent Normal(0, scale) effects, given that they sum to zero.

    The covariance is scale² (I − 11ᵀ / size).
    """

    def __init__(self, scale: Numbers, size: int) -> None:
        self._set_size(size)
        self._assign(domain=supports.zero_sum)
        self._set(scale=scale)

    def _compute_quadratic_form(self, x: Numbers) -> Numbers:
        return (x * x).sum(-1)

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        z = standard.normal(key, (*shape, self.size))
        return self.scale[..., None] * self.domain.project(z)

    def _variance(self) -> Numbers:
        return self.scale[..., None] ** 2 * (1 - 1 / self.size)


class ICAR(IntrinsicNormal):
    """The intrinsic conditional autoregression: ∝ exp(−Σ (xᵢ − xⱼ)² / (2 scale²)) over the edges.

    The effects sum to zero in each connected component, so a node with no edge has the effect 0.

    Args:
        edges: Concrete pairs of node indices, of shape (edge, 2). Repeats and order are ignored.
        scale: The standard deviation of an effect with one neighbor, given that neighbor.
        size: The number of nodes.
    """

    edges: Numbers
    log_determinant: Numbers
    """The log of the product of the nonzero eigenvalues of the graph's Laplacian."""

    def __init__(self, edges: Numbers, scale: Numbers, size: int) -> None:
        from scipy import sparse

        self._set_size(size)
        edges = _validate_edges(edges, self.size)
        adjacency = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (self.size,) * 2)
        count, blocks = sparse.csgraph.connected_components(adjacency, directed=False)
        domain = ZeroSum(tuple(blocks.tolist()) if count > 1 else None)
        # Kirchhoff's theorem: a component's size times the determinant without one of its nodes.
        free = domain.free_elements(np.arange(self.size))
        laplacian = sparse.csgraph.laplacian((adjacency + adjacency.T).tocsr()).tocsr()
        pivots = sparse.linalg.splu(laplacian[free][:, free].tocsc(), "MMD_AT_PLUS_A").U.diagonal()
        log_determinant = np.log(abs(pivots)).sum() + np.log(np.bincount(blocks)).sum()
        self._assign(edges=edges, domain=domain, log_determinant=as_real(log_determinant))
        self._set(scale=scale)

    def _compute_quadratic_form(self, x: Numbers) -> Numbers:
        x = jnp.asarray(x)
        differences = x[..., self.edges[:, 0]] - x[..., self.edges[:, 1]]
        return (differences * differences).sum(-1) - self.log_determinant

    def _compute_covariance_root(self) -> jax.Array:
        """R of shape (rank, size), for which RᵀR is the covariance at scale 1."""
        require_memory(
            4 * self.size**2 * get_real_dtype().itemsize,
            f"draws or variances of an ICAR with {self.size:,} nodes",
            "Use jb.sample, which needs only its log density.",
        )
        adjacency = jnp.zeros((self.size,) * 2).at[self.edges[:, 0], self.edges[:, 1]].set(1.0)
        adjacency += adjacency.T
        free = self.domain.free_elements(np.arange(self.size))
        laplacian = (jnp.diag(adjacency.sum(0)) - adjacency)[free][:, free]
        # The density is constant along each component's mean, so fix one node and then center.
        inverse = special.invert_lower(special.cholesky(laplacian))
        return self.domain.project(jnp.zeros((self.rank, self.size)).at[:, free].set(inverse))

    def _sample(self, key: jax.Array, shape: Shape) -> Numbers:
        z = standard.normal(key, (*shape, self.rank))
        return self.scale[..., None] * jnp.matmul(
            z, self._compute_covariance_root(), precision="highest"
        )

    def _variance(self) -> Numbers:
        return self.scale[..., None] ** 2 * (self._compute_covariance_root() ** 2).sum(0)


def _validate_edges(edges: Numbers, size: int) -> np.ndarray:
    """The distinct edges, each with its smaller index first."""
    if is_traced(edges):
        raise InputError(
            "ICAR: edges fix the number of parameters, so they cannot be an entry of the data. Let "
            "the model's function close over the array."
        )
    array = np.asarray(edges)
    if array.ndim != 2 or array.shape[1] != 2 or not array.size or array.dtype.kind not in "iuf":
        raise InputError(
            f"ICAR: edges must be node indices of shape (edge, 2), not {array.dtype} of shape "
            f"{array.shape}. For an adjacency matrix, pass np.argwhere(matrix)."
        )
    is_valid = supports.integer_interval(0, size - 1).contains(array).all(1)
    if not (is_valid := is_valid & (array[:, 0] != array[:, 1])).all():
        row = int(np.argmin(is_valid))
        raise InputError(
            f"ICAR: edges[{row}] is {array[row]}, but must be two different integers from 0 to "
            f"{size - 1}."
        )
    return np.unique(np.sort(array.astype(np.int32)), axis=0)
