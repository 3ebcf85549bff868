"""Profile likelihoods.

An endpoint of a profile interval for g(θ) is the extreme of g over the region in which the log
likelihood is within z²/2 of its maximum. For a linear g that is one root to find, with a
warm-started Newton maximization in a hyperplane at each iteration. For any other g, the hyperplane
is rotated until it is tangent to a level set of g.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.errors import Error, validate_integer, warn
from jaxbayes.labelled import find_label_index
from jaxbayes.likelihood.delta import DeltaMethod
from jaxbayes.model.packing import flatten_values, unpack
from jaxbayes.optimize.newton import compute_inverse_root, compute_step_fraction
from jaxbayes.results.intervals import Interval

if TYPE_CHECKING:
    import pandas as pd

MAX_ROTATIONS = 60
MAX_ROOT_ITERATIONS = 60


class ContourPoint(NamedTuple):
    """A point on the contour of the region or, where that is unbounded, the origin of a ray."""

    position: np.ndarray
    value: float
    unbounded_direction: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Profiler:
    """Profiles of the elements of a fit, which are numbered as in `pack`."""

    delta_method: DeltaMethod
    is_free: np.ndarray

    def __post_init__(self) -> None:
        if self.delta_method.maximum.status == "not converged":
            raise Error("A profile starts from the maximum, but this fit did not converge.")
        if self.delta_method.maximum.status == "corner":
            raise Error(f"A profile needs a smooth likelihood. {self.delta_method.maximum.message}")

    def compute_table(self, label: str, z: float, points: int) -> "pd.DataFrame":
        """Values of an element at which the signed root of the deviance runs from −z to z."""
        import pandas as pd

        roots, index = (
            np.linspace(-z, z, validate_integer("points", points, 2)),
            find_label_index(label, self.delta_method.labels),
        )
        rows = [self.find_endpoint(index, root) for root in roots]
        table = pd.DataFrame(rows, columns=["value", "log_likelihood"])
        return table.drop_duplicates("value", ignore_index=True)

    def find_endpoint(self, index: int, z: float) -> tuple[float, float]:
        """An element's value where the signed root deviance is z, and the log likelihood there.

        If the deviance never grows so large, the value is the element's bound.
        """
        maximum, sign = self.delta_method.maximum, np.sign(z)
        estimate, gradient = self._compute_element(maximum.position, index)
        if abs(z) < 1e-9 or not gradient.any():
            return float(flatten_values(self.delta_method.values)[index]), maximum.value
        normal, damping, previous_angle = self._normalize(sign * gradient), 1.0, np.inf
        with np.errstate(all="ignore"):
            for _ in range(MAX_ROTATIONS):
                if (point := self._find_contour_point(normal, abs(z))) is None:
                    break
                if point.unbounded_direction is not None:
                    return self._compute_limit(
                        point.position, point.unbounded_direction, index, sign
                    ), point.value
                value, gradient = self._compute_element(point.position, index)
                rotation = self._normalize(sign * gradient) - normal
                if (angle := np.linalg.norm(rotation @ self._root)) < get_epsilon() ** 0.3:
                    # A ratio comes out on the wrong side when it has passed through infinity.
                    return value if sign * (value - estimate) >= 0 else sign * np.inf, point.value
                damping, previous_angle = (
                    damping / 2 if angle > 0.8 * previous_angle else damping,
                    angle,
                )
                normal = self._normalize(normal + damping * rotation)
        warn(
            f"An endpoint of the profile of {self.delta_method.labels[index]} was not found, and "
            f"is NaN. The likelihood may have another local maximum or a boundary, or the value "
            f"may be strongly nonlinear."
        )
        return np.nan, np.nan

    @cached_property
    def _root(self) -> np.ndarray:
        """A root of the covariance, in which a direction to a boundary is one short step long."""
        maximum = self.delta_method.maximum
        if maximum.boundary_root is None:
            return maximum.root
        return np.concatenate(
            [maximum.root, maximum.boundary_root / abs(maximum.boundary_root).max(0)], 1
        )

    def _normalize(self, normal: np.ndarray) -> np.ndarray:
        return normal / np.linalg.norm(normal @ self._root)

    def _compute_element(self, position: np.ndarray, index: int) -> tuple[float, np.ndarray]:
        value, gradient = self.delta_method.compute_element(position, index)
        return value, gradient * self.is_free

    def _compute_limit(
        self, position: np.ndarray, direction: np.ndarray, index: int, sign: float
    ) -> float:
        """The limit of an element along a ray, whose small components are rounding error."""
        standardized = np.nan_to_num(abs(direction) / np.linalg.norm(self._root, axis=1))
        direction = direction * (standardized > 1e-4 * standardized.max())
        first_limit, second_limit = (
            self._compute_element(position + t * direction, index)[0] for t in (1e3, 1e6)
        )
        return second_limit if np.isclose(first_limit, second_limit) else sign * np.inf

    def _find_contour_point(self, normal: np.ndarray, z: float) -> ContourPoint | None:
        """Translate the hyperplane with this normal until its maximum has a deviance of z².

        The root is found by Newton's method in the offset t, within a bracket. `inner` is the last
        point with a smaller deviance, and `direction` the tangent there of the path of maxima.
        """
        surface, maximum = self.delta_method.objective.flat, self.delta_method.maximum
        transversal, tangents = _split_basis(self._root, normal)
        inner, inner_t, inner_z, outer_t = maximum.position, 0.0, 0.0, np.inf
        direction, t = transversal, z
        for _ in range(MAX_ROOT_ITERATIONS):
            step_fraction = compute_step_fraction(
                (t - inner_t) * direction, inner - maximum.position, surface.is_constrained
            )
            t = inner_t + step_fraction * (t - inner_t)
            point = surface.run_newton(inner + (t - inner_t) * direction, tangents)
            is_maximum = point.value > -np.inf and point.decrement < get_epsilon() ** 0.25
            root_deviance = (
                np.sqrt(max(2 * (maximum.value - point.value), 0)) if is_maximum else np.inf
            )
            if point.value > maximum.value + 1e-3:
                break
            if abs(root_deviance - z) < (
                1e-3 if outer_t - inner_t < 1e-9 * t else get_epsilon() ** 0.5
            ):
                return ContourPoint(point.position, point.value)
            _, gradient, curvature = surface.compute_derivatives(
                point.position, np.c_[transversal, tangents]
            )
            if root_deviance < z:
                is_flat = abs(root_deviance**2 - inner_z**2) < 1e-7 and outer_t == np.inf
                if is_flat and self._is_outward(point.position - inner, t):
                    return ContourPoint(point.position, point.value, point.position - inner)
                inverse, _ = compute_inverse_root(
                    np.nan_to_num(curvature[1:, 1:]), 1000 * get_epsilon()
                )
                direction = transversal - tangents @ inverse @ (curvature[0, 1:] @ inverse)
                inner, inner_t, inner_z = point.position, t, root_deviance
            else:
                outer_t = t
            proposal, limit = (
                t + (root_deviance - z) * root_deviance / gradient[0],
                min(outer_t, 4 * inner_t + z),
            )
            t = proposal if inner_t < proposal < limit else (inner_t + limit) / 2
        return None

    def _is_outward(self, step: np.ndarray, t: float) -> bool:
        """Next to a boundary the likelihood is locally flat in the inward direction too."""
        drift = self.delta_method.maximum.boundary_direction
        return t > 10 and (drift is None or step @ drift > 0 or t > 1000)


def _split_basis(root: np.ndarray, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A direction that crosses the hyperplanes at a unit rate, and those that lie in them.

    These come by elimination, as a rotation would mix directions of very different curvature.
    """
    rates = normal @ root
    pivot = np.argmax(abs(rates))
    return root @ rates, np.delete(root - np.outer(root[:, pivot], rates / rates[pivot]), pivot, 1)


@dataclass(eq=False, repr=False)
class ProfileIntervals(Mapping[str, Interval]):
    """Profile intervals by name, each computed on first access."""

    profiler: Profiler
    z: float
    _cache: dict[str, Interval] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Interval:
        if name not in self._cache:
            values = self.profiler.delta_method.values
            indices = unpack(np.arange(len(flatten_values(values))), values)[name]
            endpoints = [
                [self.profiler.find_endpoint(k, z)[0] for k in indices.flat]
                for z in (-self.z, self.z)
            ]
            self._cache[name] = Interval(
                *(np.reshape(endpoint, indices.shape)[()] for endpoint in endpoints)
            )
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self.profiler.delta_method.values

    def __iter__(self) -> Iterator[str]:
        return iter(self.profiler.delta_method.values)

    def __len__(self) -> int:
        return len(self.profiler.delta_method.values)

    def __repr__(self) -> str:
        return repr(dict(self))
