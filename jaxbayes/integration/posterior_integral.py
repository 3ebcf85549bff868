"""The integral of a model's joint density, and expectations under it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.errors import Error, NotIdentifiedError, format_names
from jaxbayes.integration.adaptive import Integral, integrate_adaptively
from jaxbayes.integration.boxes import IntegrandValues
from jaxbayes.integration.joint_density import JointDensity, get_safe_magnitude
from jaxbayes.integration.modes import find_piece_modes
from jaxbayes.integration.partition import InitialPartition, build_initial_partition
from jaxbayes.model import LogDensity
from jaxbayes.model.packing import unpack
from jaxbayes.optimize import get_free_labels

TOLERANCES = (1e-12, 1e-12, 1e-8, 1e-6, 1e-3)  # By dimension.
FEATURE_BATCH_SIZE = 32
MAX_RELATIVE_ERROR = 0.1


class Estimate(NamedTuple):
    """A number or an array, and a bound on its absolute error."""

    value: Any
    error: Any


@dataclass(frozen=True, eq=False)
class PosteriorIntegral:
    """Where the mass of a joint density lies, and how much there is.

    Attributes:
        noise: The relative rounding error of the density.
    """

    joint: JointDensity
    partition: InitialPartition
    integral: Integral
    noise: float
    tolerance: float
    effort: float

    @classmethod
    def from_target(
        cls, target: LogDensity, init: Any = None, tolerance: float | None = None, effort: float = 1
    ) -> "PosteriorIntegral":
        """Integrate a target, or raise an error if it has no finite integral."""
        joint = JointDensity(target)
        tolerance = tolerance or TOLERANCES[joint.dimension]
        with np.errstate(all="ignore"):
            partition = build_initial_partition(joint, find_piece_modes(joint, init), tolerance)
            _check_tails(joint, partition)
            noise = _estimate_noise(joint, partition)
            if not noise < MAX_RELATIVE_ERROR:
                raise Error(
                    "Rounding error swamps the posterior: it is too narrow for where it lies, or "
                    "its log density is too large. Centre and scale the data."
                )
            tolerance = max(tolerance, noise)
            integral = integrate_adaptively(
                joint, partition.maps, partition.boxes, tolerance, effort
            )
        if not integral.value.sum() > 0:
            raise Error("The density is zero at every point tried. Check the model and its data.")
        if integral.diverges[0]:
            raise _build_improper_error(
                "the density has not died away where the search for its end stopped"
            )
        if not integral.error.sum() < MAX_RELATIVE_ERROR * integral.value.sum():
            raise Error(
                "Quadrature did not find even one digit. The posterior may be improper, along a "
                "curved ridge for instance. If it is not, raise effort=, or use jb.sample."
            )
        return cls(joint, partition, integral, noise, tolerance, effort)

    @property
    def log_total(self) -> Estimate:
        """The log of the integral."""
        total = self.integral.value.sum()
        error = float(self.integral.error.sum() / total + self.noise)
        return Estimate(float(self.integral.log_unit + np.log(total)), error)

    @property
    def mode(self) -> dict[str, np.ndarray]:
        """The constrained values of the parameters at the heaviest mode."""
        program, modes = self.joint.target.program, self.partition.modes
        values = {name: x[modes.piece[0]] for name, x in self.joint.discrete.items()}
        if names := program.get_slices():
            flat = self.joint.map(
                self.joint.compile_recorded(names), modes.piece[:1], modes.center[:1]
            )[0]
            values |= unpack(flat, {name: program.recorded[name] for name in names})
        return values

    def compute_moments(
        self, compiled: Callable[..., Any], order: int
    ) -> tuple[np.ndarray, Estimate]:
        """The values g₀ of a compiled function at the mode, and E (g − g₀)ᵏ for k up to `order`.

        A moment that does not exist is infinite, or NaN if it has no sign.
        """
        modes = self.partition.modes
        origin = self.joint.map(compiled, modes.piece[:1], modes.center[:1])[0]
        origin = np.where(np.isfinite(origin), origin, 0.0)
        parts = [
            slice(k, k + FEATURE_BATCH_SIZE) for k in range(0, len(origin), FEATURE_BATCH_SIZE)
        ]
        with np.errstate(all="ignore"):
            results = [self._integrate_moments(compiled, origin, part, order) for part in parts]
        return origin, Estimate(*np.concatenate([np.zeros((2, order, 0)), *results], -1))

    def _integrate_moments(
        self, compiled: Any, origin: np.ndarray, part: slice, order: int
    ) -> np.ndarray:
        cap = get_safe_magnitude() ** (2 / order)

        def integrand(piece: np.ndarray, points: np.ndarray) -> IntegrandValues:
            log_density, _, is_near_limit = self.joint(piece, points)
            g = self.joint.map(lambda *rows: np.asarray(compiled(*rows))[:, part], piece, points)
            g = (g - origin[part]).T
            if not np.abs(g).max() < cap:
                is_near_limit |= ~(np.abs(g) < cap).all(0)
                g = np.nan_to_num(g).clip(-cap, cap)
            return IntegrandValues(log_density, np.concatenate([g, g * g][:order]), is_near_limit)

        results = integrate_adaptively(
            integrand, self.partition.maps, self.integral.boxes, self.tolerance, self.effort
        )
        value, error, size = (
            x.sum(0) / results.value[:, 0].sum()
            for x in (results.value, results.error, results.size)
        )
        error += size * (error[0] + self.noise)
        error[size == 0] = error[0] + self.noise
        diverges = results.diverges | results.diverges[0]
        limit = np.where(np.abs(value) > 0.9 * size, value * np.inf, np.nan)
        value, error = np.where(diverges, limit, value), np.where(diverges, np.nan, error)
        return np.stack([value[1:], error[1:]]).reshape(2, order, -1)


def _build_improper_error(reason: str) -> Error:
    return Error(
        f"The posterior is improper, or has mass beyond the reach of floating-point numbers: "
        f"{reason}. Use priors that are proper and less diffuse."
    )


def _check_tails(joint: JointDensity, partition: InitialPartition) -> None:
    """Raise for a density with a ridge, or one that becomes flat along a coordinate."""
    if not (dimension := joint.dimension):
        return
    labels = np.array(get_free_labels(joint.target))
    piece, center, axes = (column[0] for column in partition.modes)

    # From a point off every line of symmetry, so that the neck of a funnel is not followed.
    base = center + axes @ np.sqrt(np.arange(2, 2 + dimension) / 20)
    fractions, limits = np.array([0.5, 0.7, 0.9]), joint.limits.T[..., None]
    is_log = joint.is_constrained[:, None, None]
    far = np.where(is_log, limits * fractions, np.sign(limits) * np.abs(limits) ** fractions)
    points = np.where(np.eye(dimension, dtype=bool)[:, None, None], far[..., None], base)
    log_f = joint(np.full(far.size, piece), points.reshape(-1, dimension)).log_density
    log_mass = log_f.reshape(far.shape) + np.where(is_log, 0, np.log(np.abs(far)))
    is_flat = (np.diff(log_mass) > -1e-6).all(-1) & np.isfinite(log_mass).all(-1)
    # A bounded coordinate may rightly rise for a while, to a mode that is near its end.
    is_flat &= np.abs(far[..., 0]) > np.abs(center)[:, None]
    if is_flat.any():
        raise _build_improper_error(
            f"the density does not fall off in {format_names(labels[is_flat.any(1)])}"
        )

    directions, lengths, _ = np.linalg.svd(axes / np.linalg.norm(axes, axis=1, keepdims=True))
    if lengths[-1] < get_epsilon() ** 0.75:
        raise NotIdentifiedError(
            f"The posterior is improper: it is flat along a ridge in "
            f"{format_names(labels[np.abs(directions[:, 0]) > 0.01])}. Drop one of them, or give "
            f"it a proper prior."
        )


def _estimate_noise(joint: JointDensity, partition: InitialPartition) -> float:
    """The rounding error of the log density near the mode, from differences of high order."""
    piece, center, axes = (column[0] for column in partition.modes)
    points = center + np.outer(np.arange(-24, 24) / 1024, axes.sum(1) / np.pi)
    log_f = joint(np.full(len(points), piece), points).log_density
    log_f = log_f[log_f > -np.inf]
    scatter = np.median(np.abs(np.diff(log_f, 6))) / 5 if len(log_f) > 6 else 0.0
    # The least that it can be, from the sizes of the value and of the position in scales.
    sizes = 32 + 8 * np.abs(log_f).max(initial=0) + (abs(np.linalg.inv(axes)) @ abs(center)).sum()
    return float(scatter + get_epsilon() * sizes)
