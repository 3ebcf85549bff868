"""Weak priors that follow the scale of the data, and the map from their parameters to a table.

With s the standard deviation of a variable in the sample:

| parameter | prior |
| --- | --- |
| path from j to i | Normal(0, 2.5 sᵢ / sⱼ) |
| variance | its root is HalfNormal(2 s), so it is Gamma(1/2, 1 / (8 s²)) |
| covariances | correlations are uniform: LKJ(1) where all of a set covary |
| intercept | Normal(the sample mean, 5 s), wider where its causes are far from zero |
| threshold | the first as an intercept, and each increment Exponential with mean 2 |
| scale factor | Gamma(2, 1) |
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.arrays import Numbers, get_namespace
from jaxbayes.errors import InputError, format_names
from jaxbayes.structural.bayes.parameters import (
    LOCATION_SCALE,
    Assemble,
    Parameters,
    build_variance_prior,
)
from jaxbayes.structural.bayes.reflections import find_reflections
from jaxbayes.structural.estimation.identification import validate_identification
from jaxbayes.structural.estimation.starting_values import (
    compute_starting_values,
    get_model_scale_moments,
)
from jaxbayes.structural.ram.moments import compute_implied
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.ram.table import Table
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import COVARIANCE, INTERCEPT, LOADING, SCALE, THRESHOLD

PATH_SCALE = 2.5


class TableParameters(Parameters):
    """The priors of a table's free parameters. A covariance is a correlation times two sds."""

    def __init__(
        self,
        table: Table,
        samples: list[Sample],
        user_priors: Mapping[Any, Any] | None,
        start: np.ndarray | None = None,
    ) -> None:
        super().__init__(table, samples)
        for constraint in table.constraints:
            raise InputError(
                f"Line {constraint.line}: the posterior cannot be constrained by '{constraint}'. "
                f"Use a shared label, a fixed value, lower() or upper(), or a prior."
            )
        fixed = table.get_fixed_values([sample.moments for sample in samples])
        start = compute_starting_values(table, fixed, samples) if start is None else start
        self.initial = fixed + table.row_jacobian @ start
        self.constants = {"fixed": np.append(fixed, 1.0)}
        self._scales = [
            compute_variable_scales(table, self.initial, k, s) for k, s in enumerate(samples)
        ]
        self._user_priors, self._matrices = read_user_priors(table, user_priors)
        validate_identification(table, known=self._user_priors)

        # The index of each row's value among the elements of the priors.
        self._source: dict[int, int] = {}
        self._correlations: list[int] = []
        self._sparse: list[np.ndarray] = []
        self._previous_thresholds: dict[int, int] = {}
        for group in range(len(samples)):
            for block in list(self._find_covariance_blocks(group)):
                self._add_block(group, block)
        for parameter, k in enumerate(table.first_rows):
            if k not in self._source:
                self._add_scalar(k, self._user_priors.get(parameter))
        self.assemble = self._build_assembler()
        self.reported_names = table.list_estimated_names()

    def _add_scalar(self, k: int, prior: dist.Distribution | None) -> None:
        table, row = self.table, self.table.rows[k]
        (i, j), (causes, effects) = table.get_cell(row), self._scales[row.group]
        start, unit = self.initial[k], None
        default: dist.Distribution
        if row.is_variance:
            default = build_variance_prior(2 * effects[i])
        elif row.op == COVARIANCE:
            start, unit = 0.0, effects[i] * effects[j]
            default = dist.Normal(0, unit)
        elif row.op == INTERCEPT:
            unit = effects[i]
            default = self._build_intercept_prior(row.group, row.left, unit)
        elif row.op == SCALE:
            default = dist.Gamma(2.0, 1.0)
        elif row.op == THRESHOLD:
            unit = effects[i]
            default = dist.Normal(
                start, self._build_intercept_prior(row.group, row.left, unit).scale
            )
        else:
            unit = effects[i] / causes[j]
            default = dist.Normal(0, PATH_SCALE * unit)
        tied_rows = np.flatnonzero(table.parameter_index == table.parameter_index[k]).tolist()
        low, high = self._get_bounds(k)
        if low is not None or high is not None:
            prior = dist.Truncated(prior or default, low, high)
        previous = None if prior else self._find_previous_threshold(k)
        if previous is None:
            offset = self.add_parameter(row.name, prior or default, start, unit)
        else:
            offset = self.add_threshold_increment(row.name, start - self.initial[previous])
            self._previous_thresholds |= dict.fromkeys(tied_rows, previous)
        self._source |= dict.fromkeys(tied_rows, offset)

    def _get_bounds(self, k: int) -> tuple[float | None, float | None]:
        """The tightest `lower()` and `upper()` among the rows that are tied to row `k`."""
        index = self.table.parameter_index
        bounds = [(op, limit) for row, op, limit in self.table.bounds if index[row] == index[k]]
        lows, highs = ([limit for op, limit in bounds if op == side] for side in "><")
        return max(lows, default=None), min(highs, default=None)

    def _find_previous_threshold(self, k: int) -> int | None:
        """The row of the threshold below row `k`, if it is fixed or already has a prior."""
        table, row = self.table, self.table.rows[k]
        if row.op != THRESHOLD or row.right == "t1":
            return None
        previous = table.names.index(row._replace(right=f"t{int(row.right[1:]) - 1}").name)
        return previous if previous in self._source or table.parameter_index[previous] < 0 else None

    def _build_intercept_prior(self, group: int, name: str, unit: float) -> dist.Normal:
        """An intercept is a mean less paths times their causes' means, and as uncertain."""
        table, sample = self.table, self.samples[group]
        i, paths = table.variables[name], table.matrix_indices[group].paths
        causes = paths.j[(paths.i == i) & (paths.j != i)]
        means = compute_implied(table, self.initial, group).moments.mean
        means[: len(table.observed)] = sample.moments.mean
        distance = np.linalg.norm(means[causes] / self._scales[group][0][causes])
        center = means[table.variables[table.units.get(name, name)]]
        if name in table.latent and name not in table.units:
            center, distance = 0.0, np.hypot(distance, center / unit)
        return dist.Normal(center, unit * np.hypot(LOCATION_SCALE, PATH_SCALE * distance))

    def _find_covariance_blocks(self, group: int) -> Iterator[list[int]]:
        """Sets of variables whose disturbances are joined by covariances."""
        from scipy.sparse.csgraph import connected_components

        table, size = self.table, len(self.table.variables)
        is_joined = np.zeros((size, size), bool)
        for k, i, j in zip(*table.matrix_indices[group].covariances, strict=True):
            is_joined[i, j] = table.rows[k].value != 0
        count, labels = connected_components(is_joined, directed=False)
        blocks = [np.flatnonzero(labels == label).tolist() for label in range(count)]
        for named in self._matrices:
            if sorted(named) not in blocks:
                names = format_names(list(table.variables)[i] for i in named)
                raise InputError(
                    f"{names} have a joint prior, so they must covary with each other alone."
                )
        orders = {tuple(sorted(named)): list(named) for named in self._matrices}
        yield from (orders.get(tuple(block), block) for block in blocks if len(block) > 1)

    def _add_block(self, group: int, block: list[int]) -> None:
        """The priors of the covariances within a set, which keep its matrix valid if they can."""
        table, size = self.table, len(block)
        cells = {
            frozenset((i, j)): k
            for k, i, j in zip(*table.matrix_indices[group].covariances, strict=True)
        }
        rows = np.array([[cells.get(frozenset((i, j)), -1) for j in block] for i in block])
        pairs = [
            (a, b)
            for b, a in itertools.combinations(range(size), 2)
            if rows[a, b] >= 0 and table.rows[rows[a, b]].value != 0
        ]
        is_plain = all(self._has_default_prior(rows[pair]) for pair in pairs)
        is_plain &= all(table.rows[k].value != 0 for k in rows.diagonal())
        is_full = len(pairs) == size * (size - 1) // 2
        names = ", ".join(list(table.variables)[i] for i in block)
        suffix = f".g{group + 1}" * (group > 0)
        prior = self._matrices.get(tuple(block))
        is_covariance = prior is not None and isinstance(prior.support, supports.PositiveDefinite)
        is_free = is_plain and is_full
        is_free &= not is_covariance or all(map(self._has_default_prior, rows.diagonal()))
        if prior and not is_free:
            raise InputError(
                f"{names} have a joint prior, so each element that it covers must be free, with no "
                f"shared label and no prior of its own."
            )
        if not is_plain:
            self.unconstrained_blocks.append((group, block))
        elif prior is not None and is_covariance:
            offset = self.add_parameter(
                f"cov({names}){suffix}", prior, np.diag(self.initial[rows.diagonal()])
            )
            self._source |= {k: offset + at for at, k in enumerate(rows.ravel())}
        elif prior or (is_full and size > 2):
            offset = self.add_parameter(
                f"cor({names}){suffix}", prior or dist.LKJ(size, 1.0), np.eye(size)
            )
            self._source |= {rows[a, b]: offset + a * size + b for a, b in pairs}
        else:
            offsets = np.full((size, size), -1)
            for pair in pairs:
                row = table.rows[rows[pair]]
                name = f"{'cor' if size == 2 else 'link'}({row.left}, {row.right}){suffix}"
                offsets[pair] = self.add_parameter(name, dist.Uniform(-1, 1), 0.0, 1.0)
                self._source[rows[pair]] = offsets[pair]
            if size > 2:
                self._sparse.append(np.stack([offsets, rows]))
        self._correlations += [rows[pair] for pair in pairs if is_plain and not is_covariance]

    def _has_default_prior(self, k: int) -> bool:
        """Whether a row is free, is tied to no other, and has the default prior."""
        parameter = self.table.parameter_index[k]
        is_alone = (self.table.parameter_index == parameter).sum() == 1
        is_default = parameter not in self._user_priors and self._get_bounds(k) == (None, None)
        return bool(parameter >= 0 and is_alone and is_default)

    def _build_assembler(self) -> Assemble:
        """The map from the priors' elements to the rows. It holds no number from the data."""
        table, count = self.table, len(self.table.rows)
        source = np.array([self._source.get(k, self.size + k) for k in range(count)])
        end, sparse = self.size + count + 1, [offsets for offsets, _ in self._sparse]
        for offsets, rows in self._sparse:
            source[rows[offsets >= 0]] = end + np.flatnonzero(offsets >= 0)
            end += offsets.size
        variances = {
            (row.group, row.left): k for k, row in enumerate(table.rows) if row.is_variance
        }
        first, second = np.full((2, count), self.size + count)
        for k in self._correlations:
            row = table.rows[k]
            first[k] = source[variances[row.group, row.left]]
            second[k] = source[variances[row.group, row.right]]

        assemble = partial(_assemble, source, first, second, sparse)
        if not self._previous_thresholds:
            return assemble
        differences = np.eye(count)
        differences[list(self._previous_thresholds), list(self._previous_thresholds.values())] = -1
        rows = np.flatnonzero([row.op == THRESHOLD for row in table.rows])
        sums = np.linalg.inv(differences[np.ix_(rows, rows)]).round() - np.eye(len(rows))
        return partial(_accumulate_thresholds, assemble, rows, sums)

    def align_draws(self, raw: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray], int]:
        """Each factor whose sign is not identified is reflected to match its starting loadings."""
        table, modes = self.table, 1
        for signs, loadings in find_reflections(table, self._is_symmetric):
            cells = [(table.rows[k].group, table.get_cell(table.rows[k])[0]) for k in loadings]
            weights = (
                self.initial[loadings] / np.array([self._scales[g][0][i] for g, i in cells]) ** 2
            )
            agreement = raw[..., [self._source[k] for k in loadings]] @ weights
            raw = np.where(agreement[..., None] < 0, raw * self._expand_signs(signs), raw)
            modes *= 2
        values = np.moveaxis(self.assemble(raw, self.constants), -1, 0)
        named = {x: values[k] for k, x in enumerate(table.names) if x in self.reported_names}
        with np.errstate(all="ignore"):
            return raw, named | table.evaluate_definitions(values), modes

    def _expand_signs(self, rows: np.ndarray) -> np.ndarray:
        """From a sign for each row, the sign for each element of the priors."""
        signs = np.ones(self.size)
        signs[list(self._source.values())] = rows[list(self._source)]
        for name, prior in self.priors.items():
            if prior.event_shape:
                matrix = signs[self.slices[name]].reshape(prior.event_shape)
                signs[self.slices[name]] = np.minimum(matrix, matrix.T).ravel()
        return signs

    def _is_symmetric(self, k: int) -> bool:
        """Whether a free row's prior is the same at −x as at x."""
        name = next(name for name, part in self.slices.items() if self._source[k] < part.stop)
        prior, parameters = self.priors[name], self.priors[name].parameters
        if prior.event_shape:
            return not np.triu(parameters.get("scale", np.eye(2)), 1).any()
        if isinstance(prior, dist.Uniform):
            return bool(parameters["low"] == -parameters["high"])
        is_real = prior.support is supports.real
        return is_real and bool(parameters.get("loc", 1) == 0)


def compute_variable_scales(
    table: Table, initial: np.ndarray, group: int, sample: Sample
) -> tuple[np.ndarray, np.ndarray]:
    """The scale of each variable, and of each variable's equation.

    A latent variable has that of its marker, or else the one that the starting values imply.
    """
    scales = np.sqrt(np.abs(compute_implied(table, initial, group).moments.covariance.diagonal()))
    scales[: len(table.observed)] = np.sqrt(
        get_model_scale_moments(table, sample).covariance.diagonal()
    )
    for row in table.rows:
        if row.group == group and row.op == LOADING and row.value:
            i, j = table.get_cell(row)
            scales[j] = max(scales[j], scales[i] / abs(row.value))
    scales = np.where(scales > 0, scales, 1.0)
    return scales, scales[[table.variables[table.units.get(v, v)] for v in table.variables]]


def _assemble(
    source: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    sparse: list[np.ndarray],
    raw: Numbers,
    constants: Mapping[str, Numbers],
) -> Numbers:
    """Each row is the element `source` times the root of the product of `first` and `second`."""
    xp = get_namespace(raw)
    parts = [raw, xp.broadcast_to(constants["fixed"], (*raw.shape[:-1], len(source) + 1))]
    parts += [
        _build_sparse_correlation(raw, offsets).reshape(*raw.shape[:-1], -1) for offsets in sparse
    ]
    every = xp.concatenate(parts, -1)
    return every[..., source] * xp.sqrt(every[..., first] * every[..., second])


def _accumulate_thresholds(
    assemble: Assemble, rows: np.ndarray, sums: np.ndarray, raw: Numbers, constants: Any
) -> Numbers:
    """Add the thresholds below to each increment. `sums` is a matrix over `rows`."""
    values = assemble(raw, constants)
    indices = np.zeros(values.shape[-1], int)
    indices[rows] = np.arange(len(rows))
    is_threshold = np.isin(np.arange(len(indices)), rows)
    return values + is_threshold * (values[..., rows] @ sums.T)[..., indices]


def _build_sparse_correlation(raw: Numbers, offsets: np.ndarray) -> Numbers:
    """A correlation matrix with zeros wherever `offsets` is negative, from links in (−1, 1).

    It is L Lᵀ scaled to a unit diagonal. A link r sets r / √(1 − r²) in the unit triangle L, so
    that it is the correlation itself for a lone pair, and the other elements make the zeros.
    """
    xp, size = get_namespace(raw), len(offsets)
    links = xp.where(offsets >= 0, raw[..., offsets], 0.0)
    factor = links / xp.sqrt(1 - links**2) + np.eye(size)
    for j in range(1, size - 1):
        is_zero = (offsets < 0) & (np.arange(size)[:, None] > j) & (np.arange(size) == j)
        if is_zero.any():
            cancelling = -(factor[..., :j] * factor[..., j, None, :j]).sum(-1, keepdims=True)
            factor = xp.where(is_zero, cancelling, factor)
    factor = factor / xp.sqrt((factor**2).sum(-1, keepdims=True))
    return (factor[..., :, None, :] * factor[..., None, :, :]).sum(-1)


def read_user_priors(
    table: Table, user_priors: Mapping[Any, Any] | None
) -> tuple[dict[int, dist.Distribution], dict[tuple[int, ...], dist.Distribution]]:
    """The user's priors: on single free parameters, and on matrices of some variables."""
    names, scalars, matrices = NameResolver(table), {}, {}
    for key, prior in Parameters.validate_priors(user_priors).items():
        if isinstance(key, tuple):
            if not set(key) <= table.variables.keys() or prior.event_shape != (len(key),) * 2:
                raise InputError(
                    f"The prior of {key} must be on a matrix, with a variable for each row."
                )
            if not isinstance(prior.support, supports.PositiveDefinite | supports.Correlation):
                raise InputError(
                    f"The prior of {key} must be on a covariance or correlation matrix."
                )
            matrices[tuple(table.variables[name] for name in key)] = prior
            continue
        parameter = int(
            table.parameter_index[table.names.index(names.resolve_name(key, table.names))]
        )
        if parameter < 0:
            raise InputError(f"{key!r} is fixed, so it takes no prior. Free it with NA*.")
        if parameter in scalars:
            raise InputError(f"{key!r} has two priors, under two of its names. Keep one.")
        scalars[parameter] = prior
    return scalars, matrices
