"""The result of an optimization, and its status."""

import enum
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxbayes.errors import NoMaximumError, NotIdentifiedError


class Status(enum.StrEnum):
    """How an optimization ended. A member equals the string that the manual shows.

    Attributes:
        remedy: What a user can do about it. Messages end with this.
    """

    remedy: str

    def __new__(cls, value: str, remedy: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.remedy = value, remedy
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    CONVERGED = "converged"
    BOUNDARY = "boundary", 'Use interval(method="profile") or jb.bootstrap.'
    CORNER = "corner", 'Use kind="expected" or jb.bootstrap; for a posterior, use jb.sample.'
    """The maximum is at a non-differentiable point."""
    NOT_CONVERGED = (
        "not converged",
        "Give other starting values with init=, and check that the model is smooth in its "
        "parameters.",
    )
    NO_MAXIMUM = "no maximum", "Fix that parameter, use a proper prior, or try another init=."
    """The supremum is not attained, as under separation."""
    NOT_IDENTIFIED = (
        "not identified",
        "Fix or drop one parameter for each such direction, or use a proper prior.",
    )

    def build_message(self, cause: str) -> str:
        return f"{cause} {self.remedy}"


SUCCESS_STATUSES = (Status.CONVERGED, Status.BOUNDARY, Status.CORNER)
"""The statuses of an optimization that has reached a maximum."""


@dataclass(frozen=True, eq=False)
class OptimizationResult:
    """The end of an optimization, in unconstrained coordinates.

    Attributes:
        position: The best point found. On a boundary it is a finite point next to it.
        value: The objective there.
        root: R, with R Rᵀ the inverse of the negative Hessian. It has no column for a direction
            that is fixed, or that leads to a boundary, and is NaN where there is no maximum.
        status: How the optimization ended.
        message: The same in words, with the names of the parameters and a remedy.
        boundary_direction: On a boundary, the direction in which it lies.
        boundary_root: On a boundary, the columns that were removed from `root`.
        smoothed_root: At a corner, where `root` is NaN, that of a smoothed objective.
        has_rival: Whether `message` reports another maximum of which the user must be warned.
    """

    position: np.ndarray
    value: float
    root: np.ndarray
    status: Status = Status.CONVERGED
    message: str = ""
    boundary_direction: np.ndarray | None = None
    boundary_root: np.ndarray | None = None
    smoothed_root: np.ndarray | None = None
    has_rival: bool = False

    @property
    def covariance(self) -> np.ndarray:
        """The inverse of the negative Hessian."""
        return self.root @ self.root.T

    def require_maximum(self) -> Self:
        """Return `self`, or raise if the maximum does not exist or is not identified."""
        if self.status == Status.NO_MAXIMUM:
            raise NoMaximumError(self.message)
        if self.status == Status.NOT_IDENTIFIED:
            raise NotIdentifiedError(self.message)
        return self
