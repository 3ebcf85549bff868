"""The entries that the likelihood model and the posterior model of a regression share."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.arrays import Numbers
from jaxbayes.model import bind
from jaxbayes.model.entries import Entry
from jaxbayes.regression.design import Design
from jaxbayes.regression.encoder import PredictorRows
from jaxbayes.regression.families import build_distribution


class GroupInputs(NamedTuple):
    """The variables of one grouping factor. `slopes` is `None` for an intercept alone."""

    effects: str
    codes: str
    slopes: str | None


class PredictorInputs(NamedTuple):
    """The variables of one linear predictor."""

    coefficients: str
    matrix: str
    offset: str | None
    groups: tuple[GroupInputs, ...]

    def list_names(self) -> list[str]:
        names = [*self[:3], *(name for group in self.groups for name in group)]
        return [name for name in names if name is not None]


class Inputs(NamedTuple):
    """The names by which a model refers to the arrays and the parameters of a regression."""

    family: str
    link: str
    predictors: tuple[PredictorInputs, ...]
    trials: str | None
    weights: str | None

    @classmethod
    def from_design(cls, design: Design, code_names: Sequence[str] | None = None) -> "Inputs":
        groups = [
            GroupInputs(
                f"_effects_{k}",
                code_names[k] if code_names else f"_codes_{k}",
                None if group.rows.matrix.terms == ["Intercept"] else f"_slopes_{k}",
            )
            for k, group in enumerate(design.groups)
        ]
        predictors = tuple(
            PredictorInputs(
                f"_coefficients_{k}",
                f"_matrix_{k}",
                None if rows.offset is None else f"_offset_{k}",
                tuple(x for x, y in zip(groups, design.groups, strict=True) if y.predictor == k),
            )
            for k, rows in enumerate(design.predictors)
        )
        trials = None if design.trials is None else "_trials"
        weights = None if design.weights is None else "_weights"
        specification = design.specification
        return cls(specification.family, specification.link, predictors, trials, weights)

    @property
    def groups(self) -> list[GroupInputs]:
        return [group for predictor in self.predictors for group in predictor.groups]

    def build_arrays(
        self, rows: Sequence[PredictorRows], trials: np.ndarray | None, weights: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The data of a model, apart from the response."""
        arrays = {self.trials: trials, self.weights: weights}
        for names, predictor in zip(self.predictors, rows, strict=True):
            arrays |= {names.matrix: predictor.matrix.values, names.offset: predictor.offset}
            for group_names, group in zip(names.groups, predictor.groups.values(), strict=True):
                arrays[group_names.codes] = group.group.codes
                arrays[group_names.slopes] = group.matrix.values
        return {name: x for name, x in arrays.items() if name is not None and x is not None}

    def build_likelihood(self, auxiliary_names: Mapping[str, str]) -> Entry:
        """The entry of the response. `auxiliary_names` maps each role to its variable."""
        names = [name for predictor in self.predictors for name in predictor.list_names()]
        names += filter(None, (self.trials, self.weights))
        return bind(partial(_build_entry, self), **{x: x for x in names}, **auxiliary_names)

    def compute_predictors(self, values: Mapping[str, Numbers]) -> list[Numbers]:
        """The linear predictors, from effects that have a row for each level."""
        etas = []
        for names in self.predictors:
            eta = values[names.matrix] @ values[names.coefficients]
            if names.offset:
                eta = eta + values[names.offset]
            for group in names.groups:
                effects, codes = values[group.effects], values[group.codes]
                if group.slopes:
                    eta = eta + (effects[codes] * values[group.slopes]).sum(-1)
                else:
                    eta = eta + effects[:, 0][codes]
            etas.append(eta)
        return etas

    def build_response(
        self, etas: Sequence[Numbers], values: Mapping[str, Numbers]
    ) -> dist.Distribution:
        """The distribution of the response, given auxiliary parameters by their roles."""
        trials = {"trials": values[self.trials]} if self.trials else {}
        distribution = build_distribution(self.family, self.link, etas[0], {**values, **trials})
        if len(etas) > 1:
            distribution = dist.ZeroInflated(distribution, logits=etas[1])
        return dist.Weighted(distribution, values[self.weights]) if self.weights else distribution


def _build_entry(inputs: Inputs, **values: Numbers) -> dist.Distribution:
    return inputs.build_response(inputs.compute_predictors(values), values)
