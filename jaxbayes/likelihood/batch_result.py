"""What the results of `mle(batch=)` and `laplace(batch=)` have in common."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from jaxbayes.likelihood.refitting import Columns
from jaxbayes.model.batch import BATCH_DIM
from jaxbayes.results.batch_status import count_statuses, format_counts
from jaxbayes.results.tables import Tabulated

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class BatchResult(Tabulated):
    """Results along a leading axis of data sets. They are NaN where there is no estimate."""

    _columns: Columns

    @property
    def status(self) -> np.ndarray:
        """A status as in `Fit`; or `"no maximum"`, `"not identified"` or `"invalid data"`."""
        return self._columns["status"].astype(str)

    @property
    def message(self) -> np.ndarray:
        """The explanation of each status that is not `"converged"`."""
        return self._columns["message"]

    @property
    def counts(self) -> dict[str, int]:
        """The number of data sets with each status."""
        return count_statuses(self._columns["status"])

    def __len__(self) -> int:
        return len(self._columns["status"])

    def _validate_index(self, index: int) -> int:
        return range(len(self))[operator.index(index)]

    def _index_by_batch(self, table: "pd.DataFrame", labels: list[str]) -> "pd.DataFrame":
        import pandas as pd

        levels = [range(len(self)), labels]
        return table.set_axis(pd.MultiIndex.from_product(levels, names=[BATCH_DIM, None]))

    def _get_heading(self) -> list[str]:
        return [f"{len(self):,} data sets: {format_counts(self.status)}"]


def restore_dtypes(values: Columns, dtypes: Mapping[str, DTypeLike]) -> Columns:
    """Cast integer and boolean variables back from floats, unless they contain NaN."""
    names = [name for name, dtype in dtypes.items() if np.dtype(dtype).kind in "biu"]
    return values | {k: values[k].astype(dtypes[k]) for k in names if not np.isnan(values[k]).any()}
