"""The `Model` that a regression maximizes, and its log density.

The effects of a level are L u, with u standard normal and L lower triangular. The entries of L are
unconstrained, so a singular covariance is a regular maximum, and not a limit at infinity.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes._jaxpr.config import get_device_key
from jaxbayes.arrays import Numbers, get_real_dtype
from jaxbayes.model import LogDensity, Model, bind, build_log_density
from jaxbayes.model.cache import MAX_PROGRAM_COUNT, is_cached
from jaxbayes.regression.design import Design, list_blocks
from jaxbayes.regression.likelihood import Inputs
from jaxbayes.regression.solution import Arrays, get_factor_name

RESPONSE = "_response"


class Structure(NamedTuple):
    """All that the model depends on. `group_shapes` has the level count and the block sizes."""

    inputs: Inputs
    coefficient_counts: tuple[int, ...]
    group_shapes: tuple[tuple[int, tuple[int, ...]], ...]
    auxiliary: tuple[str, ...]
    threshold_count: int

    @classmethod
    def from_design(cls, design: Design) -> "Structure":
        return cls(
            Inputs.from_design(design),
            tuple(map(len, design.coefficient_names)),
            tuple((group.level_count, group.rows.block_sizes) for group in design.groups),
            tuple(design.auxiliary_names),
            0 if design.categories is None else len(design.categories) - 1,
        )


def get_log_density(structure: Structure, data: Arrays) -> LogDensity:
    """The model reads no outer variable, so one trace serves all data of the same shapes."""
    shapes = tuple((x.shape, x.dtype) for x in data.values())
    templates = _get_templates((structure, shapes, get_real_dtype(), get_device_key()))
    for template in templates:
        if is_cached(template.analysis):
            return replace(template, arguments=template.arguments.replace(data=data)).validate()
    density = build_log_density(_build_model(structure), data)
    templates[:] = [replace(density, arguments=density.arguments.replace(data=None))]
    return density


@functools.lru_cache(MAX_PROGRAM_COUNT)
def _get_templates(key: Hashable) -> list[LogDensity]:
    """A list for the last density of a key, without its data."""
    return []


def get_spherical_name(index: int) -> str:
    return f"random_effects_{index}"


@functools.lru_cache(MAX_PROGRAM_COUNT)
def build_triangle_basis(block_sizes: tuple[int, ...]) -> np.ndarray:
    """For each free entry of a block diagonal, lower triangular matrix, its indicator matrix."""
    entries = [(i, j) for block in list_blocks(block_sizes) for i in block for j in block if j <= i]
    basis = np.zeros((len(entries), sum(block_sizes), sum(block_sizes)))
    basis[range(len(entries)), *zip(*entries, strict=True)] = 1
    return basis


def _scale_effects(block_sizes: tuple[int, ...], spherical: Numbers, entries: Numbers) -> Numbers:
    if max(block_sizes) == 1:
        return spherical * entries
    return spherical @ (entries[:, None, None] * build_triangle_basis(block_sizes)).sum(0).T


def _build_model(structure: Structure) -> Model:
    inputs, coefficient_counts, group_shapes, auxiliary, threshold_count = structure
    prior, derived = dict[str, Any](), dict[str, Any]()
    for names, count in zip(inputs.predictors, coefficient_counts, strict=True):
        if count:
            prior[names.coefficients] = dist.Flat(shape=count)
        else:
            derived[names.coefficients] = lambda: np.zeros(0)
    for index, (level_count, sizes) in enumerate(group_shapes):
        factor, spherical = get_factor_name(index), get_spherical_name(index)
        prior[factor] = dist.Flat(shape=len(build_triangle_basis(sizes)))
        prior[spherical] = dist.Normal(0, 1).expand((level_count, sum(sizes)))
        scale = bind(partial(_scale_effects, sizes), spherical=spherical, entries=factor)
        derived[inputs.groups[index].effects] = scale
    for name in auxiliary:
        is_ordered = name == "thresholds"
        prior[name] = (
            dist.Flat(supports.ordered, threshold_count)
            if is_ordered
            else dist.Flat(supports.positive)
        )
    return Model(prior, {RESPONSE: inputs.build_likelihood({x: x for x in auxiliary})}, derived)
