"""The fit of a structural equation model."""

from typing import TYPE_CHECKING, Any

from jaxbayes.errors import InputError, format_names
from jaxbayes.labelled import LabelledMatrix
from jaxbayes.structural.estimation.least_squares import LeastSquaresPoint
from jaxbayes.structural.estimation.scores import compute_factor_scores
from jaxbayes.structural.estimation.table_fit import TableFit
from jaxbayes.structural.ram.moments import compute_implied, compute_observed_moments
from jaxbayes.structural.sem import diagram
from jaxbayes.structural.sem.modification import compute_modification_indices

if TYPE_CHECKING:
    import pandas as pd


class SEMFit(TableFit):
    """What `SEM.fit` returns. Print it for the fit indices and the parameter table.

    Wherever there is a `group`, it is a label from the data, and by default the first.
    """

    @property
    def groups(self) -> list[Any]:
        """The labels of the groups. Names in the second end with `.g2`, and so on."""
        return [sample.label for sample in self._point.samples if sample.group_column]

    def implied_covariance(self, group: Any = None) -> LabelledMatrix:
        """The model's covariance of all the variables, observed and latent."""
        table = self._point.table
        model = compute_implied(table, self._point.values, self._get_group_index(group))
        return LabelledMatrix(model.moments.covariance, list(table.variables))

    def sample_covariance(self, group: Any = None) -> LabelledMatrix:
        """The sample covariances that were fitted, with the divisor n.

        With ordinal items they hold the polychoric and polyserial correlations, and are conditional
        on the exogenous predictors.
        """
        sample = self._point.samples[self._get_group_index(group)]
        if sample.ordinal is not None:
            return LabelledMatrix(sample.ordinal.covariance, sample.ordinal.names)
        return LabelledMatrix(sample.moments.covariance, self._point.table.observed)

    def residuals(self, group: Any = None) -> LabelledMatrix:
        """The matrix of `sample_covariance` less the one that the model implies."""
        point, k = self._point, self._get_group_index(group)
        if isinstance(point, LeastSquaresPoint):
            residuals = point.observed[k].covariance - point.implied[k].covariance
            return LabelledMatrix(residuals, point.observed[k].names)
        implied = compute_observed_moments(point.table, point.values, k)
        residuals = point.samples[k].moments.covariance - implied.covariance
        return LabelledMatrix(residuals, point.table.observed)

    def modification_indices(self) -> "pd.DataFrame":
        """What freeing each fixed or absent parameter would do, the largest first.

        `mi` is the expected fall in chi-square, and `epc` the expected change in the parameter.
        """
        import pandas as pd

        indices = pd.DataFrame(
            compute_modification_indices(self._centered_point), columns=["name", "mi", "epc"]
        )
        return indices.set_index("name").rename_axis(None).sort_values("mi", ascending=False)

    def scores(self, data: Any = None, method: str = "regression") -> "pd.DataFrame":
        """Factor scores, with a row for each row of the data.

        Args:
            data: New rows. By default those that were fitted, with NaN where one was left out.
            method: `"regression"` for conditional means, or `"bartlett"` for unbiased scores.
                With ordinal items, the scores are posterior modes.
        """
        point = self._point
        return compute_factor_scores(point.table, point.values, point.samples, data, method)

    def plot(self, standardized: bool = True, group: Any = None, ax: Any = None) -> Any:
        """Draw the path diagram with its estimates, and return the Matplotlib axes."""
        estimates = self.standardized().estimate if standardized else self.estimate
        return diagram.draw_diagram(self._point.table, estimates, self._get_group_index(group), ax)

    def _get_group_index(self, label: Any) -> int:
        if label is not None and label not in self.groups:
            raise InputError(
                f"There is no group {label!r}. The groups are: {format_names(self.groups)}."
            )
        return 0 if label is None else self.groups.index(label)
