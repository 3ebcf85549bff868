"""Posterior draws of a structural model."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxbayes.errors import Error, InputError, validate_integer
from jaxbayes.memory import require_memory
from jaxbayes.model import LogDensity, build_log_density
from jaxbayes.random import generate_key_data
from jaxbayes.results.context import Context
from jaxbayes.results.draws import Draws, attach_model
from jaxbayes.results.pickling import PickledModel, pickle_model, unpickle_model
from jaxbayes.results.reference import ModelMismatchError, select_draws
from jaxbayes.structural.bayes.parameters import Parameters
from jaxbayes.structural.bayes.row_model import (
    OUTCOMES,
    RowModel,
    build_row_arrays,
    build_row_model,
    require_continuous,
)
from jaxbayes.structural.estimation.likelihood_tests import compute_likelihood_ratio
from jaxbayes.structural.estimation.scores import sample_conditional
from jaxbayes.structural.ram.moments import ImpliedModel, compute_implied
from jaxbayes.structural.ram.names import NameResolver
from jaxbayes.structural.statistics.samples import Sample, build_sample

if TYPE_CHECKING:
    import pandas as pd

    from jaxbayes.results.bridge import Evidence

PRIOR_COORDINATES_KEY = "prior_coordinates"
"""The sample statistic that holds, in a file, the draws of the priors' parameters."""


class DrawSource(NamedTuple):
    """The priors, the draws of their parameters, and the number of symmetric modes."""

    parameters: Parameters
    raw: np.ndarray
    modes: int


@dataclass(frozen=True, eq=False, repr=False)
class StructuralDraws(Draws):
    """`Draws` of a structural model's free and defined parameters, under lavaan's names.

    For `to_arviz(log_likelihood=True)` and `predict`, one observation is one row, and the
    variable `"observed"` holds the modelled columns in the order of `coords["variable"]`.
    """

    _source: DrawSource | PickledModel[DrawSource] = field(kw_only=True)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.variables[self._resolve_name(name)]

    def summary(self, var_names: str | list[str] | None = None, **options: Any) -> "pd.DataFrame":
        """ArviZ's table, as for `Draws`. A parameter may be named by its label."""
        names = [var_names] if isinstance(var_names, str) else var_names
        return super().summary(names and [self._resolve_name(name) for name in names], **options)

    @cached_property
    def target(self) -> LogDensity:
        """The model with one observation to a row, and its data."""
        model = build_row_model(self._draw_source.parameters).replace(dims=self.context.dims)
        return build_log_density(model, self.context.data, self.context.coords, is_prepared=True)

    def parameters(self) -> dict[str, np.ndarray]:
        """The draws of the priors' own parameters, such as correlations for covariances."""
        return self._draw_source.parameters.split_raw(self._draw_source.raw)

    def log_evidence(self, *, seed: int, check_priors: bool = True) -> "Evidence":
        """As for `Draws`, with the symmetric modes included."""
        if self._draw_source.parameters.unconstrained_blocks:
            raise Error(
                "The evidence is not available where a covariance is fixed, equated or has a prior "
                "of its own: the priors are then truncated, with an unknown constant."
            )
        result = super().log_evidence(seed=seed, check_priors=check_priors)
        return result._replace(value=result.value + math.log(self._draw_source.modes))

    def scores(self, *, seed: int) -> dict[str, np.ndarray]:
        """Draws of each latent variable for each row, of shape `(chain, draw, row)`.

        They carry the uncertainty of the parameters too. A row that was left out has NaN.
        """
        parameters, rng = (
            self._draw_source.parameters,
            np.random.default_rng(generate_key_data(seed)),
        )
        require_continuous(parameters.table, "Draws of the scores")
        latent, size = parameters.table.latent, len(parameters.table.observed)
        values = parameters.compute_reported_values(
            self._draw_source.raw.reshape(-1, parameters.size)
        )
        row_count = len(parameters.samples[0].index)
        require_memory(
            8 * len(latent) * len(values) * row_count,
            f"{len(values):,} draws of the scores of {row_count:,} rows",
            "Sample fewer draws.",
        )
        result = np.full((len(latent), len(values), row_count), np.nan)
        for k, sample, model in self._iterate_models(values):
            result[:, k, sample.positions] = sample_conditional(rng, model, sample)[:, size:].T
        return {name: x.reshape(*self.shape, -1) for name, x in zip(latent, result, strict=True)}

    def predictive_p_value(self, *, seed: int, replicates: int = 1000) -> float:
        """How often replicated data fit worse than the real data, by the chi-square at each draw.

        It is near 0.5 for a good model, and under 0.05 for a poor one (Scheines, Hoijtink and
        Boomsma 1999). Missing values are first drawn from their posterior.

        Args:
            seed: Fixes the result.
            replicates: How many of the draws to use, evenly spaced.
        """
        parameters, rng = (
            self._draw_source.parameters,
            np.random.default_rng(generate_key_data(seed)),
        )
        require_continuous(parameters.table, "Posterior predictive p-values")
        replicates = validate_integer("replicates", replicates)
        require_memory(
            8 * replicates * (parameters.size + 4 * len(parameters.table.observed)),
            f"{replicates:,} replicates",
            "Request fewer replicates.",
        )
        raw = self._draw_source.raw.reshape(-1, parameters.size)
        raw = raw[np.linspace(0, len(raw) - 1, replicates).astype(int)]
        size, predictor_count = len(parameters.table.observed), len(parameters.table.exogenous)
        replicated = [
            _sample_replicated_chi_square(rng, s, size, predictor_count, replicates)
            for s in parameters.samples
        ]
        excess = -np.sum(replicated, 0)
        for k, sample, model in self._iterate_models(
            parameters.assemble(raw, parameters.constants)
        ):
            if not sample.is_complete:
                sample = build_sample(sample_conditional(rng, model, sample)[:, :size])
            excess[k] += compute_likelihood_ratio([sample], [model.moments.select(slice(size))])
        return float(np.mean(excess < 0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As for `Draws`. `jb.load(path, sem.model(frame))` gives these draws back whole."""
        stats, context = (
            self.stats | {PRIOR_COORDINATES_KEY: self._draw_source.raw},
            self._add_reference(),
        )
        Draws(self.variables, stats, self.attrs, self.group, context).save(path)

    def __reduce__(self) -> tuple[object, ...]:
        restore = partial(StructuralDraws, _source=pickle_model(self._source))
        return restore, (self.variables, self.stats, self.attrs, self.group, self.context)

    @property
    def _draw_source(self) -> DrawSource:
        return unpickle_model(self._source)

    def _add_reference(self) -> Context:
        if not self.context.observed:  # There is no row model.
            return self.context
        return self.context.add_reference(self.target, select_draws(self.parameters()))

    def _resolve_name(self, name: str) -> str:
        if name in self.variables:
            return name
        return NameResolver(self._draw_source.parameters.table).resolve_name(name, self.variables)

    def _iterate_models(self, values: np.ndarray) -> Iterator[tuple[int, Sample, ImpliedModel]]:
        parameters = self._draw_source.parameters
        for k, one in enumerate(values):
            for group, sample in enumerate(parameters.samples):
                yield k, sample, compute_implied(parameters.table, one, group)


def build_row_context(parameters: Parameters, coords: Mapping[str, Any] | None = None) -> Context:
    """The rows that were used, in their order. `coords["row"]` labels all those of the frame."""
    table, samples = parameters.table, parameters.samples
    labels = {dim: np.asarray(x) for dim, x in (coords or {}).items()}
    if any(dim != "row" or x.shape != (len(samples[0].index),) for dim, x in labels.items()):
        raise InputError("coords may hold only 'row', with a label for each row of the data.")
    if samples[0].rows is None or table.ordinal_indices:
        return Context({}, {}, {}, (), ())
    positions = np.concatenate([sample.positions for sample in samples])
    order = np.argsort(positions)
    rows = np.concatenate([sample.rows for sample in samples])[order]
    groups = np.repeat(np.arange(len(samples)), [sample.n for sample in samples])[order]
    labels = {dim: x[positions[order]] for dim, x in labels.items()}
    labels["variable"] = np.delete(table.observed, table.exogenous)
    data = build_row_arrays(table, rows, groups)
    return Context({OUTCOMES: ("row", "variable")}, labels, data, (OUTCOMES,), ())


def attach_row_model(saved: Draws, model: RowModel) -> Draws:
    """Loaded draws with their structural model.

    Raises:
        ModelMismatchError: The syntax, the data or the priors of `model` differ.
    """
    if (
        PRIOR_COORDINATES_KEY not in saved.stats
    ):  # They are from `jb.sample(model, frame)`, or from `predict`.
        return attach_model(saved, model.replace(dims=saved.context.dims))
    parameters, stats, context = model.parameters, dict(saved.stats), saved.context
    raw = stats.pop(PRIOR_COORDINATES_KEY)
    if not _contains_arrays(build_row_context(parameters).data, context.data, 0):
        raise ModelMismatchError("its data frame differs")
    if raw.shape[-1] != parameters.size:
        raise ModelMismatchError("it has a different number of parameters")
    raw, named, modes = parameters.align_draws(raw)
    if not _contains_arrays(
        named, saved.variables, 1e-4
    ):  # A rotation is no more accurate than that.
        raise ModelMismatchError("it does not reproduce the reported parameters")
    origin = DrawSource(parameters, raw, modes)
    draws = StructuralDraws(
        saved.variables, stats, saved.attrs, saved.group, context, _source=origin
    )
    if context.reference:
        context.reference.validate(draws.target)
    return draws


def _contains_arrays(
    whole: Mapping[str, np.ndarray], part: Mapping[str, np.ndarray], tolerance: float
) -> bool:
    """Whether `whole` has every array of `part`, within `tolerance`."""
    return all(
        np.shape(whole.get(name, ())) == x.shape
        and np.allclose(whole[name], x, 1e-6, tolerance, True)
        for name, x in part.items()
    )


def _sample_replicated_chi_square(
    rng: np.random.Generator, sample: Sample, size: int, predictor_count: int, count: int
) -> Any:
    """The chi-square of data drawn at the very parameters that it tests.

    By Bartlett's decomposition its distribution does not depend on them, so no rows are drawn.
    """
    n, free = sample.n, size - predictor_count
    squares = rng.chisquare(n - 1 - predictor_count - np.arange(free), (count, free)) / n
    others = free * (free - 1) // 2 + free * (predictor_count + sample.has_means)
    return n * (squares - np.log(squares) - 1).sum(1) + rng.gamma(others / 2, 2, count)
