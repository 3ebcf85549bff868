"""The two ways in which new rows can depend on the fitted ones."""

from jaxbayes.errors import InputError


class FittedRowsChangedError(InputError):
    """Appending the new rows changes the distribution of the fitted ones."""

    def __str__(self) -> str:
        return (
            f"Appending the new data changes {self.args[0]} for the fitted rows, so this is no "
            f"longer the fitted model. It uses a summary of all the rows or groups, such as their "
            f"mean, number or range. Compute that beforehand and pass it as a scalar in the data; "
            f"or list the new groups in coords= when fitting."
        )


class AppendRequiredError(InputError):
    """The new rows have other distributions after the fitted rows than alone."""

    def __str__(self) -> str:
        return (
            f"For the new rows, {self.args[0]} depends on the fitted rows, as a cumulative sum, a "
            f"row number, a lag or a Cholesky factor does. If the new rows continue the fitted "
            f"ones, pass append=True."
        )
