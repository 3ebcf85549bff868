"""Sufficient statistics for normal observations whose mean is provably affine.

If y ~ Normal(A u + c, σ), where u is a few values computed from the parameters in any way and A and
c come from the data, then ‖y − c − A u‖² = ‖R (u, −1)‖² for the triangular factor R of [A, y − c].
A gradient then costs nothing for each row. Values picked by a group's index give each group a small
block of R of its own. The shapes follow from the traced program, never from the data's values.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes._jaxpr.cost import estimate_cost
from jaxbayes._jaxpr.flat import FlatJaxpr, Node, bind_inputs, trace_function
from jaxbayes._jaxpr.linearity import is_affine
from jaxbayes.arrays import get_epsilon
from jaxbayes.distributions import Normal
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.program import Program
from jaxbayes.model.trace import DensityArguments, ReducedTerm, Values
from jaxbayes.pytree import static

MIN_ROW_COUNT = 64
"""Fewer rows cost less than the fixed part of a gradient, so a reduction would gain nothing."""
MAX_COLUMN_COUNT = 1000
MAX_DESIGN_SIZE = 2**28
"""The QR factorization takes cubic time in the columns, and holds the design: here up to 2 GB."""
MIN_GROUP_COUNT = 8
"""Fewer groups are treated as ordinary columns, which is as cheap and also serves crossed ones."""


class Statistics(ReducedTerm):
    """R in blocks, for K values in each of G groups, and p values common to all rows."""

    reduction: "Reduction" = static()
    within: Any  # (K, K, G)
    across: Any  # (p + 1, K, G)
    common: Any  # (p + 1, p + 1)

    @property
    def is_exact_fit(self) -> bool:
        """Whether the least sum of squares is nothing but rounding error."""
        size = math.hypot(np.linalg.norm(self.common[:, -1]), np.linalg.norm(self.across[-1]))
        return abs(self.common[-1, -1]) <= 1000 * get_epsilon() * size

    def compute_log_likelihood(self, parameters: Values, arguments: DensityArguments) -> Array:
        parts, scale = self.reduction.compute_residuals(parameters, arguments, self)
        squares = sum(jnp.sum(jnp.square(x)) for x in parts)
        return compute_normal_log_prob(squares, scale, self.reduction.rows)


class Reduction:
    """One observation's likelihood in terms of `Statistics`."""

    def __init__(self, name: str, flat: FlatJaxpr, grouped: list[Node], common: list[Node]) -> None:
        self.name, self.flat, self.grouped, self.common = name, flat, grouped, common
        self.rows = math.prod(flat.outputs[0].shape)
        self.groups = grouped[0].shape[0] if grouped else 1
        self.k = sum(math.prod(node.shape[1:]) for node in grouped)
        self.p = sum(math.prod(node.shape) for node in common)

    def compute_residuals(
        self, parameters: Values, data: Any, statistics: Statistics
    ) -> tuple[list[Array], Array]:
        """R (u, −1), in its common part and then any within groups; and the scale."""
        known = bind_inputs(self.flat.inputs, (parameters, data.replace(statistics=None)))
        grouped, common, scale = self.flat.evaluate(
            (self.grouped, self.common, self.flat.outputs[1]), known
        )
        u = jnp.concatenate([*map(jnp.ravel, common), -np.ones(1)])
        parts = [statistics.common @ u]
        if grouped:
            v = jnp.concatenate([x.reshape(self.groups, -1).T for x in grouped])
            parts.append(jnp.sum(statistics.within * v, 1) + jnp.tensordot(u, statistics.across, 1))
        return parts, jnp.reshape(scale, ())

    def compute_statistics(self, program: Program, data: Any) -> Statistics | None:
        """`None` if some row draws on more than one group, or the design is not finite."""
        k, p, groups = self.k, self.p, self.groups
        # Columns of A: a unit for each value, in all groups at once. Then each again, weighted by
        # the group's number, to tell each row's group; then a random direction, to test all that.
        u, v = np.eye(2 * k + p + 1, p, -2 * k), np.zeros((2 * k + p + 1, groups, k))
        v[:k], v[k : 2 * k] = np.eye(k)[:, None], np.eye(k)[:, None] * np.arange(groups)[:, None]
        v[-1] = np.random.default_rng(0).uniform(1, 2, (groups, k))
        # JAX's caches keep this object in a pytree structure, so it must hold no compiled code.
        design = program.get_or_build(self, lambda: jit_function(self._apply_design))
        offset, columns = (np.asarray(x, float) for x in design(u, v, data))
        w, y = columns[:k], data.data[self.name].ravel() - offset
        if not (np.isfinite(columns).all() and np.isfinite(y).all()):
            return None
        group = np.sum(w * columns[k : 2 * k], 0) / np.maximum(np.sum(w * w, 0), 1e-300)
        group = np.clip(np.rint(group), 0, groups - 1).astype(int)
        terms = w * v[-1].T[:, group]
        if np.any(abs(terms.sum(0) - columns[-1]) > 100 * get_epsilon() * abs(terms).sum(0)):
            return None
        design = np.concatenate([w, columns[2 * k : -1], y[None]])
        blocks, rest = _orthogonalize(design, k, group, groups)
        common = np.zeros((p + 1, p + 1))
        common[: self.rows] = np.linalg.qr(rest.T, mode="r")
        return Statistics(self, blocks[:, :k], blocks[:, k:].swapaxes(0, 1), common)

    def _apply_design(self, u: Array, v: Array, data: Any) -> tuple[Array, Array]:
        """c, and A times each of some directions."""

        def mean(u: Array, v: Array) -> Array:
            known = bind_inputs(self.flat.inputs[1], data)
            for node in self.common:
                known[node], u = u[: (size := math.prod(node.shape))].reshape(node.shape), u[size:]
            for node in self.grouped:
                known[node], v = (
                    v[:, : (size := math.prod(node.shape[1:]))].reshape(node.shape),
                    v[:, size:],
                )
            return jnp.ravel(self.flat.evaluate(self.flat.outputs[0], known))

        zero = jnp.zeros_like(u[0]), jnp.zeros_like(v[0])
        return jax.vmap(lambda *d: jax.jvp(mean, zero, d), out_axes=(None, 0))(u, v)


def compute_normal_log_prob(squares: Any, scale: Array, count: float) -> Array:
    """The log density of some normal observations, from the sum of their squared residuals."""
    return -0.5 * squares / scale**2 - count * (jnp.log(scale) + 0.5 * math.log(2 * math.pi))


def _orthogonalize(
    columns: np.ndarray, k: int, group: np.ndarray, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Modified Gram-Schmidt on the first k columns within each group: rows of R, and the rest."""
    blocks = np.zeros((k, len(columns), groups))
    for i in range(k):
        blocks[i, i] = norm = np.sqrt(np.bincount(group, columns[i] ** 2, groups))
        unit = columns[i] / np.where(norm > 0, norm, 1)[group]
        for j in range(i + 1, len(columns)):
            blocks[i, j] = np.bincount(group, unit * columns[j], groups)
            columns[j] -= unit * blocks[i, j, group]
    return blocks, columns[k:]


def attach_statistics(target: LogDensity) -> DensityArguments:
    """The target's arguments, with sufficient statistics where they make the density cheaper."""
    program, arguments = target.program, target.arguments.replace(statistics=None)

    def build() -> DensityArguments:
        observed = [name for name in program.model.likelihood if name in target.data]
        reductions = filter(None, (find_reduction(program, name, arguments) for name in observed))
        statistics = {each.name: each.compute_statistics(program, arguments) for each in reductions}
        return arguments.replace(statistics={k: x for k, x in statistics.items() if x} or None)

    return target.get_or_build(attach_statistics, build)


def find_reduction(program: Program, name: str, data: Any) -> Reduction | None:
    """It depends on the shape of the data, not on their values."""
    return program.get_or_build((Reduction, name), lambda: _analyze_mean(program, name, data))


def _analyze_mean(program: Program, name: str, data: Any) -> Reduction | None:
    def mean_and_scale(parameters: Values, data: Any) -> tuple[Array, Array] | None:
        distribution = program.trace_constrained(parameters, data).distributions[name]
        if type(distribution) is not Normal or distribution.scale.size != 1:
            return None
        return jnp.broadcast_to(distribution.loc, data.data[name].shape), jnp.asarray(
            distribution.scale
        )

    rows = data.data[name].size
    if rows < MIN_ROW_COUNT:
        return None
    flat = trace_function(mean_and_scale, program.parameter_shapes, data, keep_derivatives=True)
    if flat.outputs is None:
        return None
    varying = flat.get_dependents(jax.tree.leaves(flat.inputs[0]))

    # Walk back from the mean through affine operations, until the values are fewer than the rows.
    frontier, values, multiplied = {flat.outputs[0]} & varying, [], set[Node]()
    for operation in reversed(flat.operations):
        if large := [x for x in operation.outputs if x in frontier and math.prod(x.shape) >= rows]:
            if not is_affine(operation, varying):
                return None
            frontier.difference_update(large)
            sources = [node for node in operation.inputs if node in varying]
            frontier.update(sources)
            values += sources
            multiplied.update(sources if operation.name == "dot_general" else ())
    values = [node for node in dict.fromkeys(values) if node in frontier]
    if len(values) < len(frontier) or not all(np.issubdtype(x.dtype, np.floating) for x in values):
        return None

    indexed = [node for node in values if node.shape and node not in multiplied]
    groups = max((node.shape[0] for node in indexed), default=0)
    grouped = [node for node in indexed if node.shape[0] == groups >= MIN_GROUP_COUNT]
    reduction = Reduction(name, flat, grouped, [node for node in values if node not in grouped])
    columns = reduction.k + reduction.p + 1
    before = estimate_cost(flat.get_required_operations(flat.outputs[:1], values)) + 4 * rows
    after = reduction.groups * reduction.k * columns + (reduction.p + 1) ** 2
    fits = columns <= MAX_COLUMN_COUNT and rows * (columns + reduction.k) <= MAX_DESIGN_SIZE
    return reduction if fits and 2 * after < before else None
