"""The fits of a model to resamples of its rows.

Weights on the original rows serve wherever they are equivalent, since one compiled program then
fits every resample. A model with a summary of its data is evaluated on the resampled data.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbayes._jaxpr.compilation import jit_function
from jaxbayes.data.reading import Size
from jaxbayes.errors import InputError, format_names
from jaxbayes.likelihood.prepared_rows import get_shared_coords, needs_preparation, prepare_rows
from jaxbayes.likelihood.refitting import Refitter, Variant
from jaxbayes.likelihood.resampling import Units, sample_counts
from jaxbayes.likelihood.row_dependence import RowAxes, find_row_dependence, take_rows
from jaxbayes.memory import count_bytes
from jaxbayes.model import LogDensity, build_log_density
from jaxbayes.model.replacement import decode_data
from jaxbayes.optimize import Objective, OptimizationResult
from jaxbayes.optimize.objective import ObjectiveArguments, ObjectiveFunction
from jaxbayes.results.batch_status import INVALID_DATA
from jaxbayes.results.fit import Refits

CHUNK_BYTES = 2**25
"""The size of the resampled data sets that are in memory together."""

type BuildResample = Callable[[np.ndarray], LogDensity]
"""The density of a resample, from the number of times that each row was drawn."""

_sample_counts = jit_function(sample_counts)


@dataclass(frozen=True, eq=False)
class RowBootstrap:
    """A fit, with the coordinates that it optimizes and the units that are resampled."""

    objective: Objective
    maximum: OptimizationResult
    is_free: np.ndarray
    units: Units

    def refit_resamples(self, key_data: np.ndarray, names: tuple[str, ...]) -> Refits:
        """Fit one resample for each row of `key_data`, and keep the variables in `names`."""
        target, row_count = self.objective.target, len(self.units.codes)
        dependence = find_row_dependence(
            self.objective, self.maximum.position, self.maximum.root, row_count
        )
        is_prepared = not needs_preparation(target, row_count)
        if is_prepared and dependence.is_separable:
            evaluated, undefined = dependence.summaries, dependence.undefined
        else:
            evaluated, undefined = frozenset(names), dependence.undefined | dependence.row_specific
        if invalid := [name for name in names if name in undefined]:
            raise InputError(
                f"The bootstrap cannot give {format_names(invalid)}: it belongs to rows that a "
                f"resample may lack, and depends on a summary of the resample, such as a mean. "
                f"Omit it with keep={[name for name in names if name not in undefined]}."
            )
        parts = []
        if resampled := tuple(name for name in names if name in evaluated):
            build = self._select_builder(dependence.axes, is_prepared)
            parts.append(self._refit_data_sets(build, key_data, resampled))
        if weighted := tuple(name for name in names if name not in evaluated):
            refitter = Refitter(self.objective, self.is_free, _weight_rows, self.units, weighted)
            parts.append(refitter.refit_replicates(self.maximum.position, key_data))
        estimate, stderr = (parts[0][k] | parts[-1][k] for k in (0, 1))
        return Refits(
            {name: estimate[name] for name in names},
            {name: stderr[name] for name in names},
            parts[0].status,
        )

    def _select_builder(self, axes: RowAxes | None, is_prepared: bool) -> BuildResample:
        target, row_count = self.objective.target, len(self.units.codes)
        if axes is None:
            raise InputError(
                "The bootstrap cannot apply prepare to a resample: it computes a summary of the "
                "rows, and the likelihood depends on their order or on an array outside the data. "
                "Pass every array of rows in the data, or use jb.sampling_distribution."
            )
        if (frequencies := self.units.frequencies) is not None:
            names = [k for k in axes if np.array_equal(target.data[k], frequencies)]
            if len(names) != 1 or not is_prepared:
                raise InputError(
                    "The model has frequency weights and a summary of the data. The bootstrap can "
                    "recompute that only if exactly one entry of the data holds the weights, and "
                    "the summary is in an entry, not in prepare. Rewrite it so, or repeat the rows."
                )
            return partial(_replace_entry, target, names[0])
        target.verify_source()

        def build(counts: np.ndarray) -> LogDensity:
            indices = np.repeat(np.arange(row_count), counts.astype(int))
            if is_prepared:
                sizes = [
                    k for k, x in target.data.items() if isinstance(x, Size) and x == row_count
                ]
                data = target.data | take_rows(target.data, axes, indices)
                data |= dict.fromkeys(sizes, Size(len(indices)))
            else:
                data = prepare_rows(target, row_count, indices)
                if any(np.shape(data[name])[0] != len(indices) for name in target.model.likelihood):
                    raise InputError("prepare drops rows of a resample.")
            if _get_signature(data) == _get_signature(target.data):
                resample = replace(target, arguments=target.arguments.replace_data(data))
                return resample if is_prepared else resample.validate()
            data = decode_data(data, target.model.groups, target.coords)
            return build_log_density(
                target.source, data, get_shared_coords(target), is_prepared=True
            )

        return build

    def _refit_data_sets(
        self, build: BuildResample, key_data: np.ndarray, names: tuple[str, ...]
    ) -> Refits:
        target, units = self.objective.target, jax.device_put(self.units)
        recorded, count = target.program.recorded, len(key_data)
        estimate, stderr = (
            {name: np.full((count, *recorded[name].shape), np.nan) for name in names}
            for _ in range(2)
        )
        status = np.full(count, INVALID_DATA, object)

        def iterate_resamples(indices: Iterable[int]) -> Iterator[tuple[int, LogDensity]]:
            for index in indices:
                with contextlib.suppress(InputError):
                    resample = build(np.asarray(_sample_counts(units, key_data[index])))
                    shapes = resample.program.recorded
                    if all(
                        shapes[k].shape == recorded[k].shape for k in [*target.model.prior, *names]
                    ):
                        yield index, resample

        # Each number of rows has its own program, so the resamples are fitted in that order.
        sizes = [np.asarray(_sample_counts(units, key)).sum() for key in key_data]
        resamples = iterate_resamples(np.argsort(sizes, kind="stable"))
        chunk_size = max(CHUNK_BYTES // count_bytes(target.data), 1)
        for _, group in itertools.groupby(resamples, lambda pair: pair[1].analysis):
            for chunk in itertools.batched(group, chunk_size):
                indices, densities = map(list, zip(*chunk, strict=True))
                rows = jax.tree.map(lambda *x: np.stack(x), *(x.data for x in densities))
                objective = replace(self.objective, target=densities[0])
                refitter = Refitter(objective, self.is_free, names=names)
                refits = refitter.refit_replicates(self.maximum.position, rows)
                for name in names:
                    estimate[name][indices] = refits.estimate[name]
                    stderr[name][indices] = refits.stderr[name]
                status[indices] = refits.status
        return Refits(estimate, stderr, status.astype(str))


def _get_signature(data: object) -> object:
    """What a compiled program fixes: the shapes, and static values such as a `Size`."""
    leaves, structure = jax.tree.flatten(data)
    return structure, list(map(np.shape, leaves))


def _replace_entry(target: LogDensity, name: str, values: np.ndarray) -> LogDensity:
    changes = {name: values.astype(target.data[name].dtype)}
    return replace(target, arguments=target.arguments.replace_data(changes))


def _weight_rows(
    function: ObjectiveFunction, arguments: ObjectiveArguments, units: Units, key_data: Array
) -> Variant:
    counts = sample_counts(units, key_data)
    if units.frequencies is None:
        return Variant({}, counts)
    return Variant({}, counts / jnp.where(units.frequencies > 0, units.frequencies, 1))
