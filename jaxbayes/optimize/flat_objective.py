"""An objective over a flat vector, with derivatives as NumPy arrays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxbayes.errors import format_names
from jaxbayes.optimize.newton import DerivativeFunction, NewtonResult, run_newton


@dataclass(frozen=True, eq=False)
class FlatObjective:
    """An objective over a flat vector.

    Attributes:
        compute_derivatives: Its value and derivatives, on NumPy arrays; see `run_newton`.
        labels: The name of each coordinate, for messages.
        is_constrained: Which coordinates reach a bound of a support as they go to infinity.
        name: What messages call the objective.
        compiled_newton: If given, a faster `run_newton` along every coordinate.
    """

    compute_derivatives: DerivativeFunction
    labels: Sequence[str]
    is_constrained: np.ndarray
    name: str = "log likelihood"
    compiled_newton: Callable[[np.ndarray], NewtonResult] | None = None

    def run_newton(self, start: np.ndarray, basis: np.ndarray, **options: float) -> NewtonResult:
        return run_newton(
            self.compute_derivatives, start, basis, is_constrained=self.is_constrained, **options
        )

    def maximize(self, start: np.ndarray, basis: np.ndarray) -> NewtonResult:
        """`run_newton` along a selection of the coordinates, compiled where possible."""
        if self.compiled_newton and basis.shape[1] == len(start):
            return self.compiled_newton(start)
        return self.run_newton(start, basis)

    def compute_value(self, position: np.ndarray) -> float:
        """The objective, with −inf for NaN."""
        no_directions = np.zeros((len(position), 0), position.dtype)
        value = float(self.compute_derivatives(position, no_directions)[0])
        return -np.inf if np.isnan(value) else value

    def format_labels(self, mask: np.ndarray) -> str:
        return format_names(dict.fromkeys(itertools.compress(self.labels, mask)))
