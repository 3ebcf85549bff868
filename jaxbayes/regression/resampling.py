"""Bootstrap replicates of a regression. Each keeps the fitted knots, levels and columns."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.random import wrap_key_data
from jaxbayes.regression.design import Design
from jaxbayes.regression.encoder import GroupRows
from jaxbayes.regression.likelihood import Inputs
from jaxbayes.regression.prediction import LinearPredictors
from jaxbayes.regression.solution import Arrays, Solution
from jaxbayes.regression.table import Categorical

PADDING_SHARE = 0.4
"""Of the rows. The resamples of balanced clusters then lie midway between two lengths."""


def generate_replicates(
    design: Design, solution: Solution, clusters: np.ndarray | None, key_data: np.ndarray
) -> Iterator[Design]:
    """Resample rows or clusters; or, for a mixed model without clusters, simulate the response."""
    if clusters is not None and clusters.max() < 1:
        raise InputError("clusters must hold at least two different labels.")
    if clusters is None and design.weights is not None:
        if (design.weights % 1).any():
            raise InputError(
                "Weights that are not whole numbers can only be resampled by clusters."
            )
        if design.groups:  # Each observation that a row stands for gets its own response.
            design = _select_rows(
                design, np.repeat(np.arange(len(design.table)), design.weights.astype(int))
            )
            design.weights = None
    for key in key_data:
        if not design.groups:
            yield _reweight_rows(design, clusters, np.random.default_rng(key))
        elif clusters is None:
            yield _simulate_response(design, solution, key)
        else:
            yield _resample_clusters(design, clusters, np.random.default_rng(key))


def _reweight_rows(design: Design, clusters: np.ndarray | None, rng: np.random.Generator) -> Design:
    """Multiplicities as weights keep the shapes, so that all replicates share one program."""
    replicate = copy.copy(design)
    weights = np.ones(len(design.table)) if design.weights is None else design.weights
    if clusters is None:
        counts = rng.multinomial(round(weights.sum()), weights / weights.sum())
    else:
        size = clusters.max() + 1
        counts = weights * np.bincount(rng.integers(size, size=size), minlength=size)[clusters]
    replicate.weights = counts.astype(float)
    return replicate


def _simulate_response(design: Design, solution: Solution, key_data: np.ndarray) -> Design:
    """The parametric bootstrap of lme4's `bootMer`, with new random effects."""
    rng, replicate = np.random.default_rng(key_data), copy.copy(design)
    modes = [rng.normal(size=x.shape) for x in solution.modes]
    etas = LinearPredictors(design, design.table, True, False).evaluate(solution.values, modes)
    inputs = Inputs.from_design(design)
    values = solution.values | ({inputs.trials: design.trials} if inputs.trials else {})
    response = _draw_response(inputs, etas, values, key_data)
    replicate.response = np.asarray(response, design.response.dtype)
    return replicate


@partial(jax.jit, static_argnums=0)
def _draw_response(
    inputs: Inputs, etas: jax.Array, values: Arrays, key_data: jax.Array
) -> jax.Array:
    return inputs.build_response(list(etas), values).sample(wrap_key_data(key_data))


def _resample_clusters(design: Design, clusters: np.ndarray, rng: np.random.Generator) -> Design:
    """Each copy of a cluster has its own levels of the grouping factors that are nested in it."""
    sizes = np.bincount(clusters)
    members = np.split(np.argsort(clusters, kind="stable"), np.cumsum(sizes)[:-1])
    drawn = rng.integers(len(sizes), size=len(sizes))
    rows = np.concatenate([members[k] for k in drawn])
    copies = np.repeat(np.arange(len(drawn)), sizes[drawn])
    # Rows of weight zero round the length up, so that replicates share a few compiled programs.
    padding = 0, -len(rows) % math.ceil(PADDING_SHARE * len(clusters))
    replicate = _select_rows(design, np.pad(rows, padding, "edge"))
    replicate.weights = np.pad(
        np.ones(len(rows)) if design.weights is None else design.weights[rows], padding
    )
    copies = np.pad(copies, padding, "edge")
    for index, (original, group) in enumerate(zip(design.groups, replicate.groups, strict=True)):
        pairs = np.unique(original.rows.group.codes * len(sizes) + clusters)
        is_nested = len(pairs) == original.level_count
        keys = copies * is_nested * original.level_count + group.rows.group.codes
        labels, codes = np.unique(keys, return_inverse=True)
        recoded = group.rows._replace(group=Categorical(codes, labels))
        replicate.groups[index] = group._replace(rows=recoded)
        replicate.predictors[group.predictor].groups[group.name] = recoded
    return replicate


def _select_rows(design: Design, rows: np.ndarray) -> Design:
    def select_group(group: GroupRows) -> GroupRows:
        matrix = group.matrix._replace(values=group.matrix.values[rows])
        return group._replace(group=group.group[rows], matrix=matrix)

    selected = copy.copy(design)
    selected.table, selected.response = design.table.select_rows(rows), design.response[rows]
    selected.trials, selected.weights = (
        None if x is None else x[rows] for x in (design.trials, design.weights)
    )
    selected.predictors = [
        x._replace(
            matrix=x.matrix._replace(values=x.matrix.values[rows]),
            offset=None if x.offset is None else x.offset[rows],
            groups={name: select_group(group) for name, group in x.groups.items()},
        )
        for x in design.predictors
    ]
    selected.groups = [
        x._replace(rows=selected.predictors[x.predictor].groups[x.name]) for x in design.groups
    ]
    return selected
