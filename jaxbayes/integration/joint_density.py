"""A model's joint density as an integrand: evaluated at many points at once, from NumPy."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxbayes._jaxpr.compilation import jit_for_device
from jaxbayes._jaxpr.mapping import map_in_batches
from jaxbayes.arrays import get_max_float, get_real_dtype
from jaxbayes.errors import InputError
from jaxbayes.integration.boxes import IntegrandValues
from jaxbayes.integration.enumeration import enumerate_configurations
from jaxbayes.model import LogDensity, Program
from jaxbayes.model.failures import attribute_errors
from jaxbayes.model.packing import pack
from jaxbayes.optimize.coordinates import get_angle_mask, get_constrained_mask

MAX_DIMENSION = 4
# By dimension: the most joint values of the discrete parameters, and the points in one call.
MAX_PIECE_COUNTS = (2**20, 2**14, 2**12, 256, 32)
BATCH_SIZES = (1024, 256, 1024, 4096, 4096)
MAX_BATCH_TERM_COUNT = 2**18
MAX_NAN_CALL_COUNT, MAX_NAN_POINT_COUNT = 64, 1024
"""Bounds on the calls whose NaN points are kept, and on the points of each."""

type PointFunction = Callable[..., Any]
"""A function of the program, the data, the discrete parameters, and what else a point has."""


def get_safe_magnitude() -> float:
    """A size whose square is still well short of overflow."""
    return get_max_float() ** 0.45


class JointDensity:
    """The joint density of a target, over positions and values of the discrete parameters.

    Attributes:
        discrete: The discrete parameters, with a row for each piece.
        limits: The range of each coordinate that floating-point numbers can serve: (side, axis).
        nan_points: Pieces and points at which the density was NaN.
        inner_limits: Where the outer eighth of that range begins.
    """

    def __init__(self, target: LogDensity) -> None:
        self.target, self.dimension = target, target.program.get_dimension()
        if self.dimension > MAX_DIMENSION:
            raise InputError(
                f"Quadrature takes up to {MAX_DIMENSION} continuous dimensions, but this model "
                f"has {self.dimension}. Use jb.laplace or jb.sample."
            )
        self.discrete = enumerate_configurations(target, MAX_PIECE_COUNTS[self.dimension])
        self.piece_count = max(map(len, self.discrete.values()), default=1)
        self.is_constrained = get_constrained_mask(target)
        self.is_angle = get_angle_mask(target)
        self.limits = np.outer([-1, 1], np.full(self.dimension, get_safe_magnitude()))
        self.inner_limits = np.sign(self.limits) * get_safe_magnitude() ** (7 / 8)
        self._data = jax.device_put(target.arguments)
        self.nan_points: list[tuple[np.ndarray, np.ndarray]] = []
        self.term_count = term_count = max(
            [1, *(len(x) for x in jax.tree.leaves(target.data) if x.ndim)]
        )
        self._batch_size = min(
            max(MAX_BATCH_TERM_COUNT // term_count // 8, 1) * 8, BATCH_SIZES[self.dimension]
        )

    def compile(
        self, function: PointFunction, key: Hashable = None, is_sequential: bool = False
    ) -> Any:
        """A function over batches of points. With a key, it is kept with the model.

        Use `is_sequential` for loops: under `vmap`, each would wait for the longest.
        """
        program = self.target.program

        def batched(data: Any, *rows: Any) -> Any:
            evaluate = partial(function, program, data)
            return (
                jax.lax.map(lambda row: evaluate(*row), rows)
                if is_sequential
                else jax.vmap(evaluate)(*rows)
            )

        return (
            program.get_or_build(key, lambda: jit_for_device(batched))
            if key
            else jit_for_device(batched)
        )

    def map(self, compiled: Any, piece: np.ndarray, *rows: np.ndarray, batch_size: int = 0) -> Any:
        """Its results at any number of points, in double precision."""
        with np.errstate(over="ignore"):
            reals = [x.astype(get_real_dtype(), copy=False) for x in rows]

        def evaluate(part: Any) -> Any:
            discrete = {name: x[part[0]] for name, x in self.discrete.items()}
            return compiled(self._data, discrete, *part[1:])

        with attribute_errors(self.target.program, self._data):
            results = map_in_batches(evaluate, (piece, *reals), batch_size or self._batch_size)
        return jax.tree.map(lambda x: x.astype(float, copy=False), results)

    def compile_recorded(self, names: Iterable[str]) -> Callable[..., Any]:
        """The compiled function that gives the elements of some variables, concatenated."""
        names = tuple(names)
        return self.compile(partial(_compute_recorded, names), ("recorded", names))

    def compute_log_density(self, piece: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self.map(self.compile(_compute_log_density, "integrand"), piece, points)

    def __call__(self, piece: np.ndarray, points: np.ndarray) -> IntegrandValues:
        """The integrand. Where the density is not a finite number, it counts as zero.

        So it does outside one period of an angle.
        """
        log_density = self.compute_log_density(piece, points)
        if len(self.nan_points) < MAX_NAN_CALL_COUNT and np.isnan(log_density).any():
            rows = np.flatnonzero(np.isnan(log_density))
            rows = rows[:: 1 + len(rows) // MAX_NAN_POINT_COUNT]
            self.nan_points.append((piece[rows], points[rows]))
        is_near_limit = np.zeros(len(points), bool)
        for u, (low, high), inner in zip(points.T, self.limits.T, self.inner_limits.T, strict=True):
            if not inner[0] <= u.min() <= u.max() <= inner[1]:
                log_density[~((low <= u) & (u <= high))] = -np.inf
                is_near_limit |= (u < inner[0]) | (u > inner[1])
        log_density[(abs(points[:, self.is_angle]) > np.pi).any(1)] = -np.inf
        log_density[~np.isfinite(log_density)] = -np.inf
        return IntegrandValues(log_density, np.zeros((0, len(points))), is_near_limit)

    def find_limits(self, piece: int, center: np.ndarray) -> None:
        """See how far each constrained coordinate can go before its value stops changing.

        A probability rounds to one at a logit of 37. The density seems to end there, though it
        may not have fallen at all.
        """
        axes = np.flatnonzero(self.is_constrained)
        if not len(axes):
            return
        probes = np.outer([-1, 1], math.log(get_safe_magnitude()) * 0.9 ** np.arange(48)[::-1])
        base = np.where(self.is_constrained, center.clip(-10, 10), center.clip(*self.inner_limits))
        is_moved = np.eye(self.dimension, dtype=bool)[axes, None, None]
        points = np.where(is_moved, probes[..., None], base)
        flat = points.reshape(-1, self.dimension)
        values = self.map(
            self.compile_recorded(self.target.program.get_slices()), np.full(len(flat), piece), flat
        )
        values = values.reshape(*points.shape[:-1], -1)
        is_resolved = (values[:, :, 1:] != values[:, :, :-1]).any(-1)
        is_resolved &= (np.abs(values[:, :, 1:]) <= get_safe_magnitude()).all(-1)
        last = np.where(is_resolved, np.arange(is_resolved.shape[-1]), 0).max(-1)
        self.limits[:, axes] = probes[[0, 1], last].T
        self.inner_limits[:, axes] = 7 / 8 * self.limits[:, axes]


def _compute_log_density(
    program: Program, data: Any, discrete: Any, position: jax.Array
) -> jax.Array:
    return program.compute_log_density(position, data, discrete)


def _compute_recorded(
    names: tuple[str, ...], program: Program, data: Any, discrete: Any, position: jax.Array
) -> jax.Array:
    values = program.trace_unconstrained(position, data, discrete).values
    return pack({name: values[name] for name in names})
