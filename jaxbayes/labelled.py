"""A square matrix whose rows and columns have names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.errors import InputError, format_suggestion

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class LabelledMatrix:
    """An information or covariance matrix. `m["a", "b[0]"]` reads one element.

    Attributes:
        matrix: The numbers, as a NumPy array.
        labels: The name of each row, which is also that of each column.
    """

    matrix: np.ndarray
    labels: Sequence[str]

    def __post_init__(self) -> None:
        vars(self).update(matrix=np.asarray(self.matrix), labels=list(self.labels))
        if self.matrix.shape != (len(self.labels),) * 2:
            raise InputError(f"{len(self.labels)} labels do not fit the shape {self.matrix.shape}.")

    def __getitem__(self, pair: tuple[str, str]) -> float:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise InputError(f"Give the labels of a row and a column, not {pair!r}.")
        return float(
            self.matrix[
                find_label_index(pair[0], self.labels), find_label_index(pair[1], self.labels)
            ]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.matrix, dtype, copy=copy)

    def to_frame(self) -> "pd.DataFrame":
        """The matrix as a pandas frame."""
        import pandas as pd

        return pd.DataFrame(self.matrix, index=self.labels, columns=self.labels)

    def __repr__(self) -> str:
        return repr(self.to_frame())

    def _repr_html_(self) -> str | None:
        return self.to_frame()._repr_html_()


def find_label_index(label: str, labels: Sequence[str]) -> int:
    """Where a label is in a list, or an error that offers the nearest."""
    if label not in labels:
        raise InputError(f"No element is labelled {label!r}. {format_suggestion(label, labels)}")
    return labels.index(label)
