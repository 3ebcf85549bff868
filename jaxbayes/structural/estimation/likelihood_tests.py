"""The chi-square tests of a maximum likelihood fit and of its baseline, with their scaling."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbayes.memory import require_memory
from jaxbayes.structural.estimation.chi_square import ChiSquare
from jaxbayes.structural.estimation.derivatives import compute_complete_information
from jaxbayes.structural.estimation.likelihood import LikelihoodPoint
from jaxbayes.structural.ram.moments import Moments
from jaxbayes.structural.ram.table import Row, Table
from jaxbayes.structural.statistics.clusters import get_cluster_correction
from jaxbayes.structural.statistics.fiml import run_em
from jaxbayes.structural.statistics.ordinal import MIN_CHECKED_BYTES
from jaxbayes.structural.statistics.patterns import Patterns
from jaxbayes.structural.statistics.samples import Sample
from jaxbayes.structural.syntax.parser import COVARIANCE, INTERCEPT

type TestPair = tuple[ChiSquare, ChiSquare]
"""The test of a model, and that of its baseline."""


def compute_likelihood_ratio(samples: Sequence[Sample], models: Sequence[Moments]) -> float:
    """Twice the log likelihood ratio of the unrestricted moments to a model's."""
    ratios = [
        sample.compute_log_likelihood(sample.moments) - sample.compute_log_likelihood(model)
        for sample, model in zip(samples, models, strict=True)
    ]
    return max(2 * float(sum(ratios)), 0.0)


def compute_likelihood_tests(
    point: LikelihoodPoint, estimator: str, predictors: list[int], parameter_count: int
) -> tuple[TestPair, TestPair | None]:
    """The tests; and for a robust `estimator`, those that the robust fit indices are based on.

    In the baseline all variables are independent, apart from the predictors among themselves.
    """
    table, samples = point.table, point.samples
    pairs = [(k, k) for k in range(len(table.observed))] + [*itertools.combinations(predictors, 2)]
    moments = [_estimate_baseline(sample, predictors) for sample in samples]
    points = point, _build_moment_point(point, moments, [pairs] * len(samples))
    moment_count = _count_moments(table, samples)
    model, baseline = (
        ChiSquare(compute_likelihood_ratio(samples, x), moment_count - count)
        for x, count in (
            (point.moments, parameter_count),
            (moments, len(points[1].table.first_rows)),
        )
    )
    if estimator == "ML":
        return (model, baseline), None
    if not all(sample.is_complete for sample in samples):
        return _scale_incomplete_tests(points, (model, baseline))
    if estimator == "MLM":
        traces = [_trace_moments(x, x.moments) - _trace_model(x, "moments") for x in points]
    else:
        total = _trace_moments(point, [sample.moments for sample in samples])
        traces = [total - _trace_model(x, "scores") for x in points]
    tests = _scale_tests((model, baseline), traces)
    return tests, tests


def _scale_tests(tests: TestPair, traces: Sequence[float]) -> TestPair:
    pairs = zip(tests, traces, strict=True)
    model, baseline = (ChiSquare.from_traces(x.statistic, x.df, trace) for x, trace in pairs)
    return model, baseline


def _count_moments(table: Table, samples: list[Sample]) -> int:
    """The number of modelled sample moments. A pair that is never observed together has none."""
    pair_count = sum(np.triu(sample.patterns.pairs).sum() for sample in samples)
    fixed_count = len(table.exogenous) * (len(table.exogenous) + 1) // 2
    return int(pair_count + len(samples) * (len(table.endogenous) * table.has_means - fixed_count))


def _estimate_baseline(sample: Sample, predictors: list[int]) -> Moments:
    mean, covariance = sample.patterns.estimate_independent_moments()
    if predictors:
        marginal = sample.select_variables(predictors)
        moments = marginal.moments
        moments = moments if sample.is_complete else run_em(marginal.patterns, moments)
        mean[predictors], covariance[np.ix_(predictors, predictors)] = moments
    return Moments(mean, covariance)


def _build_moment_point(
    point: LikelihoodPoint, moments: Sequence[Moments], pairs: Sequence[Iterable[Sequence[int]]]
) -> LikelihoodPoint:
    """A model at `moments`, whose parameters are each group's means and covariances `pairs`."""
    table, names, rows, values = point.table, point.table.observed, [], []
    for group, ((mean, covariance), own_pairs) in enumerate(zip(moments, pairs, strict=True)):
        cells = [(i, j, COVARIANCE, names[j], covariance[i, j]) for i, j in own_pairs]
        cells += [(i, i, INTERCEPT, "", x) for i, x in enumerate(mean) if table.has_means]
        for i, j, op, right, value in cells:
            row, is_fixed = Row(names[i], op, right, group), {i, j}.issubset(table.exogenous)
            rows.append(row._replace(value=value, role="exogenous") if is_fixed else row)
            values.append(value)
    return LikelihoodPoint(Table(names, (), tuple(rows)), point.samples, np.array(values))


def _trace_model(point: LikelihoodPoint, kind: str) -> float:
    """The effective number of parameters, tr(A⁻¹ B)."""
    bread = point.get_covariance("expected" if kind == "moments" else "observed")
    return float((bread * point.get_information(kind)).sum())


def _trace_moments(point: LikelihoodPoint, models: Sequence[Moments]) -> float:
    """tr(W Γ), with W the normal-theory weight at `models`, without forming either matrix.

    It sums |M|² / 2 + |m|² over the units, for their whitened and centered second and first
    moments M and m, net of the part that the fixed predictors explain.
    """
    total = 0.0
    for sample, model in zip(point.samples, models, strict=True):
        whitener = np.linalg.inv(np.linalg.cholesky(model.covariance)).T
        a, b = (x @ whitener for x in sample.compute_deviations(point.table.exogenous))
        mean_square = (a.T @ a - b.T @ b) / sample.n
        if sample.clusters is None:
            squares = np.vecdot(a, a) ** 2 + np.vecdot(b, b) ** 2 - 2 * np.vecdot(a, b) ** 2
            second, first = squares.sum() - sample.n * (mean_square**2).sum(), ((a - b) ** 2).sum()
        else:
            order, ends = np.argsort(sample.clusters), np.cumsum(np.bincount(sample.clusters))
            plus, minus = (a + b)[order], (a - b)[order]
            first = (np.add.reduceat(minus, np.append(0, ends[:-1])) ** 2).sum()
            second = 0.0
            for start, end in itertools.pairwise([0, *ends.tolist()]):
                product = plus[start:end].T @ minus[start:end] - (end - start) * mean_square
                second += np.vdot(product, product + product.T) / 2
        correction = get_cluster_correction(sample.clusters)
        total += correction * (second / 2 + first * point.table.has_means) / sample.n
    return total


def _scale_incomplete_tests(
    points: tuple[LikelihoodPoint, LikelihoodPoint], tests: TestPair
) -> tuple[TestPair, TestPair]:
    """The tests of Yuan and Bentler (2000), and the FIML-C tests of Zhang and Savalei (2023).

    The latter estimate the statistics that complete data would have given.
    """
    samples = points[0].samples
    pairs = [np.argwhere(np.triu(x.patterns.pairs)).tolist() for x in samples]
    size = sum(map(len, pairs))
    if (byte_count := 8 * 10 * size**2) > MIN_CHECKED_BYTES:
        request = f"the information of {size:,} covariances, which the scaled test needs"
        require_memory(byte_count, request, "Use missing='listwise', or fewer variables.")
    saturated = _build_moment_point(points[0], [x.moments for x in samples], pairs)
    observed, outer = map(saturated.get_information, ("observed", "scores"))
    projected = np.linalg.solve(observed, outer)
    traces = [np.trace(projected) - _trace_model(x, "scores") for x in points]

    complete = sum(
        x.row_jacobian.T
        @ (x.sample.n * compute_complete_information(x.directions, x.statistics.precision))
        @ x.row_jacobian
        for x in saturated.groups
    )
    total = (np.linalg.solve(observed, complete) * projected.T).sum()
    filled = [Sample(Patterns.from_moments(x.n, x.moments), x.moments) for x in samples]
    filled_tests = []
    for point, test in zip(points, tests, strict=True):
        delta = _compute_moment_jacobian(point, saturated.table)
        inverse = point.invert_information(delta.T @ observed @ delta)
        weighted = complete @ delta
        cross = ((projected @ delta).T @ weighted * inverse).sum()
        square = (delta.T @ outer @ delta @ inverse * (inverse @ delta.T @ weighted)).sum()
        statistic = compute_likelihood_ratio(filled, point.moments)
        filled_tests.append(ChiSquare.from_traces(statistic, test.df, total - 2 * cross + square))
    return _scale_tests(tests, traces), (filled_tests[0], filled_tests[1])


def _compute_moment_jacobian(point: LikelihoodPoint, saturated: Table) -> np.ndarray:
    """The derivatives of the free parameters of `saturated` in those of `point`."""
    jacobian = np.empty((len(saturated.rows), len(point.table.first_rows)))
    for group, (_, covariances, means) in zip(point.groups, saturated.matrix_indices, strict=True):
        (u, v, c), (rows, i, j) = group.directions, covariances
        jacobian[rows] = (u[i] * v[j] + v[i] * u[j]) @ group.row_jacobian
        jacobian[means.rows] = (u * c)[means.i] @ group.row_jacobian
    return jacobian[saturated.first_rows]
