"""How a model's entries depend on its rows, found by evaluating them on rearranged rows.

Weighting the original rows equals resampling them only if each term depends on its own row alone.
A *summary* is any other dependence that ignores the order of the rows, such as `x.mean()`.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_for_single_use
from jaxbayes.arrays import Numbers
from jaxbayes.errors import InputError, format_names
from jaxbayes.model import LogDensity
from jaxbayes.model.failures import call_compiled
from jaxbayes.optimize import Objective
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction
from jaxbayes.results.prediction.comparison import compare_elements

MAX_LAYOUT_COUNT = 64
PROBE_OFFSET = 0.01
"""The distance from the estimate, in standard errors: a slope of exactly 0 would hide its data."""

type RowAxes = Mapping[str, int]
"""The row axis of each entry of the data that has one."""


class RowDependence(NamedTuple):
    """What a resample changes.

    Attributes:
        axes: The entries to resample. `None` if the terms depend on the order of the rows, through
            a lag or an array outside the data, so that only weights keep each row's distribution.
        is_separable: Whether the objective has no summary.
        summaries: The recorded values that have a summary, and do not depend on the order.
        row_specific: Those that belong to particular rows, and have no summary.
        undefined: Those that do both.
    """

    axes: RowAxes | None
    is_separable: bool
    summaries: frozenset[str]
    row_specific: frozenset[str]
    undefined: frozenset[str]


class _Outputs(NamedTuple):
    terms: dict[str, Numbers]
    """The log likelihood of each row."""
    priors: dict[str, Numbers]
    """The parameters, whose supports may depend on the data, and their terms in the objective."""
    derived: dict[str, Numbers]


def take_rows(
    data: Mapping[str, np.ndarray], axes: RowAxes, indices: np.ndarray
) -> dict[str, np.ndarray]:
    """The entries that hold rows, at `indices`."""
    return {name: np.take(data[name], indices, axis) for name, axis in axes.items()}


def find_row_dependence(
    objective: Objective, position: np.ndarray, root: np.ndarray, row_count: int
) -> RowDependence:
    """Compare the model near an estimate on its rows, on a permutation, and on subsets.

    Raises:
        InputError: The likelihood has a summary, and also depends on the order of the rows.
    """
    rng = np.random.default_rng(0)
    offset = np.nan_to_num(root) @ rng.standard_normal(root.shape[1])
    probe = _Probe(objective, (position + PROBE_OFFSET * offset).astype(position.dtype), row_count)
    order = rng.permutation(row_count)
    cycle = np.roll(order, 1)[np.argsort(order)]  # It moves every row.
    layouts = list(
        itertools.islice(_iterate_layouts(objective.target, row_count), MAX_LAYOUT_COUNT)
    )
    axes = next((x for x in layouts if not probe.find_changes(x, cycle).terms), None)
    if axes is None:
        return _analyze_ordered_rows(probe, layouts[0])
    # Each half lacks some rows, so one of them changes even a maximum.
    halves = [np.resize(half, row_count) for half in np.array_split(order, 2)]
    changes = [probe.find_changes(axes, indices) for indices in halves]
    changed = {name for x in changes for name in x.derived}
    ordered = set(probe.find_changes(axes, cycle).derived)
    undefined = (changed & probe.row_level) - ordered
    undefined |= ordered & probe.find_distant_changes(axes).derived
    row_specific = (ordered | probe.row_level) - undefined
    summaries = changed - row_specific - undefined
    is_separable = not any(x.terms or x.priors for x in changes)
    return RowDependence(axes, is_separable, *map(frozenset, (summaries, row_specific, undefined)))


class _Changes(NamedTuple):
    """The names of the `_Outputs` that differ."""

    terms: set[str]
    priors: set[str]
    derived: set[str]


class _Probe:
    """The model at one position, on any selection of rows of the original size."""

    def __init__(self, objective: Objective, position: np.ndarray, row_count: int) -> None:
        self._objective, self._position, self._row_count = objective, position, row_count
        self._original = self._evaluate({})
        self.row_level = {k for k, x in self._original.derived.items() if self._is_row_level(k, x)}

    def find_changes(self, axes: RowAxes, indices: np.ndarray) -> _Changes:
        """The outputs that neither stay as they are nor follow their rows."""
        return self._compare(axes, indices, np.ones(self._row_count, bool), 0.0)

    def find_distant_changes(self, axes: RowAxes) -> _Changes:
        """The outputs of which most elements change if only the middle rows do. A lag moves few."""
        indices, third = np.arange(self._row_count), self._row_count // 3
        is_kept = (indices < third) | (indices >= self._row_count - third)
        return self._compare(axes, np.where(is_kept, indices, 0), is_kept, 0.5)

    def _compare(
        self, axes: RowAxes, indices: np.ndarray, is_compared: np.ndarray, max_fraction: float
    ) -> _Changes:
        outputs = self._evaluate(take_rows(self._objective.target.data, axes, indices))

        def has_changed(name: str, old: np.ndarray, new: np.ndarray, follows_rows: bool) -> bool:
            if follows_rows:
                axis = old.shape.index(self._row_count)
                old = np.take(old, indices[is_compared], axis)
                new = np.compress(is_compared, new, axis)
            is_changed = ~compare_elements(old, new, self._objective.has_solvers)
            return is_changed.sum() > follows_rows * max_fraction * is_changed.size

        original = self._original
        rows = original.terms, (), self.row_level
        return _Changes(
            *(
                {name for name in old if has_changed(name, old[name], new[name], name in names)}
                for old, new, names in zip(original, outputs, rows, strict=True)
            )
        )

    def _is_row_level(self, name: str, value: np.ndarray) -> bool:
        data, model = self._objective.target.data, self._objective.target.model
        inputs = (np.shape(data[k]) for k in model.parents(name) if k in data)
        return self._row_count in value.shape and any(self._row_count in x for x in inputs)

    def _evaluate(self, changes: Mapping[str, np.ndarray]) -> _Outputs:
        objective, program = self._objective, self._objective.target.program
        compiled = program.get_or_build(
            (_compute_outputs, objective.kind),
            lambda: jit_for_single_use(partial(_compute_outputs, objective.function)),
        )
        density = objective.target.arguments.replace_data(changes)
        arguments = ObjectiveArguments(density, dict(objective.fixed), None)
        return jax.device_get(call_compiled(program, density, compiled, self._position, arguments))


def _analyze_ordered_rows(probe: _Probe, axes: RowAxes) -> RowDependence:
    changes = probe.find_distant_changes(axes)
    if names := sorted(changes.terms | changes.priors):
        raise InputError(
            f"The bootstrap cannot evaluate {format_names(names)} on a resample: it depends on "
            f"many rows together, as through a mean or a recursion, and also on their order, a "
            f"sparse matrix or an array outside the data. Pass every array of rows in the data, or "
            f"use the parametric bootstrap, jb.sampling_distribution."
        )
    return RowDependence(None, True, frozenset(), frozenset(), frozenset(changes.derived))


def _iterate_layouts(target: LogDensity, row_count: int) -> Iterator[RowAxes]:
    """Every array with an axis of the rows' length holds rows; then with one or two exceptions.

    A lookup table may have that length by coincidence, and a square matrix may be transposed.
    """
    arrays = {k: x for k, x in target.data.items() if isinstance(x, np.ndarray)}
    options = {k: np.flatnonzero(np.equal(x.shape, row_count)).tolist() for k, x in arrays.items()}
    default = {name: axes[0] for name, axes in options.items() if axes}
    others = [name for name in default if name not in target.model.likelihood]
    exceptions = [(name, axis) for name in others for axis in [*options[name][1:], None]]
    for count in range(3):
        for selected in itertools.combinations(exceptions, count):
            yield {k: axis for k, axis in (default | dict(selected)).items() if axis is not None}


def _compute_outputs(
    function: ObjectiveFunction, position: Array, arguments: ObjectiveArguments
) -> _Outputs:
    trace = function.trace(position, arguments)
    priors = trace.compute_terms(() if function.kind == "likelihood" else trace.model.prior)
    terms = trace.compute_terms(trace.model.likelihood)
    return _Outputs(
        {name: x.reshape(len(x), -1).sum(1) for name, x in terms.items()},
        {k: jnp.append(x, priors.get(k, 0)) for k, x in trace.parameters.items()},
        {name: x for name, x in trace.recorded.items() if name in trace.model.derived},
    )
