"""The draws of `sample(batch=)`, with the convergence check of each data set."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from jaxbayes.data.names import make_unique_name
from jaxbayes.errors import WARNING_KEY, Error, InputError
from jaxbayes.model import LogDensity, ModelLike
from jaxbayes.model.batch import BATCH_DIM, Batch
from jaxbayes.results.batch_status import INVALID_DATA, count_statuses, format_counts, warn_by_index
from jaxbayes.results.context import BatchMetadata, Context
from jaxbayes.results.convergence import find_problems, format_problems, screen_data_sets
from jaxbayes.results.draws import Draws, attach_model
from jaxbayes.results.pickling import unpickle_model
from jaxbayes.results.reference import Arrays

NOT_INITIALIZED = "not initialized"
SCREEN_BLOCK_BYTES = 2**24
"""The draws that are screened at once, which are copied."""


@dataclass(frozen=True, eq=False, repr=False)
class BatchDraws(Draws):
    """`Draws` of shape `(chain, draw, batch, ...)`, from `sample(batch=)`.

    `draws[k]` gives the ordinary `Draws` of data set k, for prediction, evidence and PSIS-LOO.
    """

    @property
    def status(self) -> np.ndarray:
        """For each data set: `"converged"`, or `"not converged"` if it fails a diagnostic.

        With `"invalid data"` or `"not initialized"` it has no draws: they are NaN, or integer 0.
        """
        return np.array(self._metadata.status)

    @property
    def message(self) -> np.ndarray:
        """The explanation of each status that is not `"converged"`."""
        return np.array(self._metadata.message, object)

    @property
    def counts(self) -> dict[str, int]:
        """The number of data sets with each status."""
        return count_statuses(self.status)

    @property
    def target(self) -> LogDensity:
        raise Error("This needs the draws of one data set. Select it from the batch with draws[k].")

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)
        metadata, context = self._metadata, self.context
        index = range(len(metadata.status))[operator.index(key)]
        if metadata.status[index] in (INVALID_DATA, NOT_INITIALIZED):
            raise InputError(f"Data set {index} has no draws: {metadata.message[index]}")
        rows = {name: context.data[name][index, ...] for name in metadata.names}
        target = None if self._target is None else unpickle_model(self._target)
        if target is not None:
            target = replace(target, arguments=target.arguments.replace_data(rows))
        dims = {name: tuple(axes) for name, axes in metadata.dims.items()}
        context = replace(
            context, dims=dims, data=context.data | rows, batch=None, batch_references=()
        )
        variables, stats = (_select(arrays, index) for arrays in (self.variables, self.stats))
        message = metadata.message[index]
        attrs = self.attrs | ({WARNING_KEY: format_problems([message])} if message else {})
        return Draws(variables, stats, attrs, self.group, context, target)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{len(self.status):,} data sets: {format_counts(self.status)}"

    @property
    def _metadata(self) -> BatchMetadata:
        assert self.context.batch is not None
        return self.context.batch

    @property
    def _sampled_indices(self) -> np.ndarray:
        return np.flatnonzero(~np.isin(self.status, (INVALID_DATA, NOT_INITIALIZED)))

    def _add_reference(self) -> Context:
        indices = self._sampled_indices
        try:
            context = self.context.add_batch_references(lambda k: self[k].target, indices)
        except Error:  # The model was not attached, or did not survive pickling.
            return self.context
        return replace(context, reference=self[indices[0]]._add_reference().reference)


def build_batch_draws(
    batch: Batch,
    variables: Arrays,
    stats: Arrays,
    attrs: Mapping[str, Any],
    errors: Mapping[int, str],
    other_problems: Mapping[int, Sequence[str]] = MappingProxyType({}),
) -> BatchDraws:
    """Label and diagnose the draws of a batch, and issue one warning for all its failures.

    Args:
        batch: The data sets.
        variables: Arrays of shape `(chain, draw, batch, ...)`.
        stats: The same for the sample statistics.
        attrs: The metadata of the run.
        errors: Why each data set that has no draws has none, by its index.
        other_problems: The problems that only the sampler knows, by the index of their data set.
    """
    status, message = np.full(batch.size, "converged", object), np.full(batch.size, "", object)
    for index, error in errors.items():
        status[index] = INVALID_DATA if index in batch.errors else NOT_INITIALIZED
        message[index] = error
    indices = np.delete(np.arange(batch.size), list(errors))
    size = max(SCREEN_BLOCK_BYTES // max(sum(x[:, :, 0].nbytes for x in variables.values()), 1), 1)
    diverging = {"diverging": stats["diverging"]} if "diverging" in stats else {}
    for block in np.split(indices, range(size, len(indices), size)):
        is_flagged = screen_data_sets(
            batch.target, _select(variables, block), _select(diverging, block)
        )
        is_flagged |= np.array([bool(other_problems.get(k)) for k in block.tolist()], bool)
        for index in block[is_flagged].tolist():
            draws = Draws.from_target(
                batch.target, _select(variables, index), _select(stats, index)
            )
            if problems := [*other_problems.get(index, ()), *find_problems(draws)]:
                status[index], message[index] = "not converged", " ".join(problems)
    warn_of_unconverged(status, message)
    context = _build_context(batch, {**stats, **variables}, status.tolist(), message.tolist())
    return BatchDraws(dict(variables), dict(stats), dict(attrs), "posterior", context, batch.target)


def warn_of_unconverged(status: np.ndarray, message: np.ndarray) -> None:
    warn_by_index(status, message, status != "converged", "have draws that should not be trusted")


def attach_batch_model(draws: BatchDraws, model: ModelLike) -> BatchDraws:
    """Loaded draws with their model, which is checked on some of the data sets."""
    model = model.source if isinstance(model, LogDensity) else model
    attached = replace(draws, _target=attach_model(draws[draws._sampled_indices[0]], model).target)
    draws.context.validate_batch(lambda index: attached[index].target)
    return attached


def _select(arrays: Arrays, index: int | np.ndarray) -> dict[str, np.ndarray]:
    return {name: x[:, :, index] for name, x in arrays.items()}


def _build_context(batch: Batch, draws: Arrays, status: list[str], message: list[str]) -> Context:
    context, model = Context.from_target(batch.target), batch.target.model
    used = {*model.needs, *model.groups}.union(*model.dims.values())
    dim = make_unique_name(BATCH_DIM, used)
    ranks = {name: x.ndim - 3 for name, x in draws.items()}
    ranks |= {name: x.ndim - 1 for name, x in batch.data.items()}
    defaults = {
        name: [make_unique_name(f"{name}_dim_{k}", used) for k in range(rank)]
        for name, rank in ranks.items()
    }
    dims = {name: (dim, *context.dims.get(name, defaults[name])) for name in ranks}
    data = dict(batch.data)
    for name, x in batch.data.items() if batch.errors else ():  # These rows hold another data set.
        data[name] = x.copy()
        data[name][list(batch.errors)] = np.nan if x.dtype.kind == "f" else 0
    metadata = BatchMetadata(list(batch.data), context.dims, status, message)
    return replace(context, dims={**context.dims, **dims}, data=context.data | data, batch=metadata)
