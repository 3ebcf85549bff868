"""The data of a model before its `prepare`, which a density keeps in order to check new rows."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxbayes.arrays import get_epsilon
from jaxbayes.data.appending import copy_raw_data, select_entries
from jaxbayes.data.containers import is_table, read_entries
from jaxbayes.data.reading import unwrap_data
from jaxbayes.errors import InputError
from jaxbayes.model.inputs import convert_entries, read_inputs
from jaxbayes.model.log_density import LogDensity
from jaxbayes.model.model import Model


def validate_raw_data(density: LogDensity, model: Model, raw_data: Any) -> None:
    """Raise unless `model` prepares the data of `density` from `raw_data`."""
    prepared = model.prepare(copy_raw_data(raw_data)) if model.prepare else raw_data
    inputs = read_inputs(model, prepared, density.coords, needs_observations=False)
    arrays = convert_entries(inputs.model, inputs.entries, inputs.coords)[0]
    for name in (name for name in model.data_names if name in density.data):
        expected, actual = (
            jax.tree.leaves(unwrap_data(x.get(name))) for x in (density.data, arrays)
        )
        if len(expected) != len(actual) or not all(map(_are_close, expected, actual)):
            raise InputError(
                f"The entry {name!r} of the data differs from the fitted one. Pass the data of "
                f"the fit; or if prepare, or an outer variable that it reads, has changed since, "
                f"restore it."
            )


def select_required_raw_data(density: LogDensity) -> Any:
    """The entries of the raw data that `prepare` needs, found by bisection. Others may be private.

    Returns:
        `None` if the raw data have no named entries, or no longer give the prepared data.
    """
    model, raw_data = density.source, density.raw_data
    if not isinstance(model, Model) or not (type(raw_data) is dict or is_table(raw_data)):
        return None

    def is_sufficient(names: list[Hashable]) -> bool:
        try:
            validate_raw_data(density, model, select_entries(raw_data, names))
        except Exception:  # A user's function may raise anything for an absent column.
            return False
        return True

    kept = list(read_entries(raw_data))
    if not is_sufficient(kept):
        return None
    pending = [kept]
    while pending:  # Each part is halved, so there are fewer than two rounds for each name.
        part = pending.pop()
        if is_sufficient(rest := [name for name in kept if name not in part]):
            kept = rest
        elif len(part) > 1:
            pending += [part[: len(part) // 2], part[len(part) // 2 :]]
    return select_entries(raw_data, kept)


def _are_close(expected: Any, actual: Any) -> bool:
    """Another machine may round `prepare`'s functions differently."""
    if np.shape(expected) != np.shape(actual):
        return False
    if np.array_equal(expected, actual):
        return True
    expected, tolerance = np.asarray(expected, float), get_epsilon() ** 0.6
    scale = np.max(np.abs(expected), initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, tolerance, get_epsilon() ** 0.8 * scale, equal_nan=True)
