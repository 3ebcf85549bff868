"""The modes of each piece of a joint density, by the shared search with Newton's method."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes import information
from jaxbayes.errors import InputError
from jaxbayes.integration.boxes import concatenate_rows, take_rows
from jaxbayes.integration.joint_density import JointDensity
from jaxbayes.integration.partition import Modes
from jaxbayes.model import Program
from jaxbayes.optimize import Objective, run_newton
from jaxbayes.optimize.bfgs import Endpoints, Termination
from jaxbayes.optimize.candidates import CandidateSampler, generate_fallback_starts
from jaxbayes.optimize.concavity import is_unimodal
from jaxbayes.optimize.driver import unconstrain_values
from jaxbayes.optimize.multistart import Basins, find_basins
from jaxbayes.supports.scalars import wrap_angle

CANDIDATE_COUNT = 63
"""With the fallback starts, 128 points are screened in every piece."""
BATCH_SIZE = 16
START_COUNT = 3
"""For each piece: the default start, and the best candidates."""
MAX_SEARCHED_PIECES = 32
"""The highest pieces get the full search, which takes a few milliseconds for each."""
MAX_EVALUATIONS = 120
ITERATION_COST_PER_TERM = 100
"""A rough cost of a Newton iteration for each observation, in the units of `estimate_cost`."""
MAX_LOG_POSITION = 15.0
"""A run that ends beyond this in a logarithm or a logit, at no regular maximum, has diverged."""
DUPLICATE_DISTANCE = 0.1


@dataclass(eq=False)
class PieceOptimizer:
    """The `Optimizer` of one piece. It reuses what quadrature compiles."""

    joint: JointDensity
    piece: int
    cost: float
    gradient_count: int = 0

    def evaluate(self, positions: np.ndarray) -> Endpoints:
        """Return values only: the gradients are zero."""
        self.gradient_count += len(positions)
        value = self.joint(np.full(len(positions), self.piece), positions).log_density
        zeros = np.zeros_like(positions)
        return Endpoints(positions, zeros, zeros, value, zeros[:, 0], zeros[:, 0])

    def maximize(self, starts: np.ndarray) -> Endpoints:
        piece = np.full(len(starts), self.piece)
        position, root, value, is_regular, count = _run_newton(self.joint, piece, starts)
        self.gradient_count += int(count.sum())
        termination = np.where(is_regular, Termination.CONVERGED, Termination.STALLED)
        scale = np.linalg.norm(root, axis=2)
        return Endpoints(position, np.zeros_like(position), scale, value, count, termination)


def find_piece_modes(joint: JointDensity, init: Any) -> Modes:
    """The distinct modes of each piece, the highest first. It also sets the limits of `joint`."""
    dimension, all_pieces = joint.dimension, np.arange(joint.piece_count)
    if not dimension:
        centers = np.zeros((joint.piece_count, 0))
        return Modes(all_pieces, centers, np.zeros((joint.piece_count, 0, 0)))
    piece, starts = _find_starts(joint, _get_initial_position(joint, init))
    center, axes, height, is_regular, _ = _run_newton(joint, piece, starts)
    best = np.lexsort((height, is_regular))[-1]
    joint.find_limits(piece[best], center[best])

    # A run that diverged has found no mode, but the mass may be finite, as in a funnel.
    lower, upper = joint.inner_limits
    has_diverged = (joint.is_constrained & (abs(center) > MAX_LOG_POSITION)).any(1)
    has_diverged &= is_regular == 0
    has_diverged |= ~((lower < center) & (center < upper)).all(1)
    has_diverged |= ~np.isfinite(height + np.linalg.slogdet(np.nan_to_num(axes))[1])
    rows = np.flatnonzero(has_diverged)
    _, first, group = np.unique(piece[rows], return_index=True, return_inverse=True)
    asymmetric_offset = np.sqrt(np.arange(1, dimension + 1) / 10)
    center[rows], axes[rows] = starts[rows[first[group]]] + asymmetric_offset, np.eye(dimension)
    modes = Modes(piece, np.where(joint.is_angle, wrap_angle(center), center), axes)
    for is_axis in np.eye(dimension, dtype=bool)[joint.is_angle]:
        # The mass of a mode near one end of the period continues at the other end.
        opposite = np.where(is_axis, -np.copysign(np.pi, modes.center), modes.center)
        modes = concatenate_rows(modes, modes._replace(center=opposite))
    order = np.argsort(-joint(modes.piece, modes.center).log_density, kind="stable")
    modes = _drop_duplicates(take_rows(modes, order))
    # A piece with no density at any start takes the mode of the best piece.
    empty = np.setdiff1d(all_pieces, piece)
    borrowed = take_rows(modes, np.zeros(len(empty), int))._replace(piece=empty)
    return concatenate_rows(modes, borrowed)


def _get_initial_position(joint: JointDensity, init: Any) -> np.ndarray:
    """The position of the values that a user gave, which is zero where they gave none."""
    if not (values := joint.target.get_initial_values(init)):
        return np.zeros(joint.dimension)
    discrete = {name: values.pop(name, x[0]) for name, x in joint.discrete.items()}
    return unconstrain_values(Objective(joint.target, "unconstrained", discrete), values)


def _find_starts(joint: JointDensity, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the piece and the position of each start."""
    target, rng, is_free = joint.target, np.random.default_rng(0), np.ones(len(start), bool)

    def build_sampler(piece: int) -> CandidateSampler:
        discrete = {name: x[piece] for name, x in joint.discrete.items()}
        return CandidateSampler(target, discrete, start, is_free)

    draws = build_sampler(0).sample(rng, CANDIDATE_COUNT)[0]
    candidates = np.vstack([*generate_fallback_starts(start, is_free), draws])
    pieces = np.repeat(np.arange(joint.piece_count), len(candidates))
    values = joint(pieces, np.tile(candidates, (joint.piece_count, 1))).log_density
    values = values.reshape(joint.piece_count, -1)
    columns = np.argsort(-values, axis=1, kind="stable")[:, :START_COUNT]
    columns = np.roll(columns, 1, axis=1)
    columns[:, 0] = 0
    piece, rank = np.nonzero(np.take_along_axis(values, columns, 1) > -np.inf)
    starts = candidates[columns[piece, rank]]
    if not (len(piece) and is_unimodal(target, "unconstrained", joint.discrete)):
        cost = ITERATION_COST_PER_TERM * joint.dimension * (joint.term_count + BATCH_SIZE)
        for index in np.argsort(-values.max(1), kind="stable")[:MAX_SEARCHED_PIECES].tolist():
            if basins := find_basins(PieceOptimizer(joint, index, cost), build_sampler(index), rng):
                piece = np.r_[piece, np.full(len(basins.maxima.value), index)]
                starts = np.vstack([starts, _get_basin_starts(basins)])
    if not len(piece):
        raise InputError(
            "No point was found at which the density is finite and above zero. Check the model, or "
            "give such a point with init=."
        )
    return piece, starts


def _get_basin_starts(basins: Basins) -> np.ndarray:
    """Return each regular maximum, and for any other basin a start, as its end may be far out."""
    first = basins.starts[np.unique(basins.labels, return_index=True)[1]]
    is_regular = basins.maxima.termination == Termination.CONVERGED
    return np.where(is_regular[:, None], basins.maxima.position, first)


def _run_newton(joint: JointDensity, piece: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
    function = functools.partial(_maximize_density, joint.is_constrained)
    compiled = joint.compile(function, _maximize_density, is_sequential=True)
    return joint.map(compiled, piece, starts, batch_size=BATCH_SIZE)


def _maximize_density(
    is_constrained: np.ndarray, program: Program, data: Any, discrete: Any, start: jax.Array
) -> list[jax.Array]:
    log_density = functools.partial(program.compute_log_density, arguments=data, fixed=discrete)
    derivatives = functools.partial(information.expansion, log_density)
    end = run_newton(
        derivatives, start, is_constrained=is_constrained, max_evaluations=MAX_EVALUATIONS
    )
    return [end.position, end.root, end.value, end.is_regular, end.evaluation_count]


def _drop_duplicates(modes: Modes) -> Modes:
    """Drop each mode that is within a fraction of a scale of an earlier one, by both scales."""
    inverse = np.linalg.inv(modes.axes)
    kept, remaining = [], np.arange(len(modes.piece))
    while len(remaining):
        _, first, group = np.unique(modes.piece[remaining], return_index=True, return_inverse=True)
        kept.append(remaining[first])
        leader = kept[-1][group]
        offset = (modes.center[remaining] - modes.center[leader])[..., None]
        distance = np.maximum(np.abs(inverse[leader] @ offset), np.abs(inverse[remaining] @ offset))
        remaining = remaining[distance.max((1, 2)) > DUPLICATE_DISTANCE]
    return take_rows(modes, np.sort(np.concatenate(kept)))
