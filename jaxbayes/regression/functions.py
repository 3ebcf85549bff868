"""The functions that a formula can call.

Each is either elementwise or keeps what it learns from the fitted rows in `state`, so that a new
row is encoded in the same way whichever other rows come with it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from formulaic import transforms
from formulaic.transforms import contrasts
from scipy import special

from jaxbayes.data.labels import find_labels
from jaxbayes.errors import format_names, format_suggestion
from jaxbayes.memory import require_memory
from jaxbayes.regression.table import Categorical, Column, as_categorical

MAX_BASIS_SIZE = 1000
"""The limit on `df` and `degree`. A cubic spline builds dense matrices of that order."""

type State = dict[str, Any]


class Basis(NamedTuple):
    """Several numeric columns that are one variable."""

    matrix: np.ndarray


class Function(NamedTuple):
    """An implementation, and whether it takes a `State` as its first argument."""

    implementation: Callable[..., Any]
    is_stateful: bool = False


def as_numbers(value: object) -> np.ndarray:
    if isinstance(value, Categorical):
        raise ValueError(f"it needs numbers, not the labels {format_names(value.labels, 3)}")
    if not isinstance(value, np.ndarray | np.number | np.bool_ | int | float):
        raise ValueError(f"it needs numbers, not a {type(value).__name__}")
    return np.asarray(value, float)


def apply_elementwise(function: np.ufunc, *arguments: object) -> np.ndarray:
    if len(arguments) != function.nin:  # A further argument of a ufunc would be its output.
        raise ValueError(f"it takes {function.nin} argument(s), not {len(arguments)}")
    return function(*map(as_numbers, arguments))


def _as_column(value: object) -> Column:
    if isinstance(value, Categorical) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return value
    raise ValueError(f"its first argument must be a column, not a {type(value).__name__}")


def _compute_statistic(function: Callable[..., Any], state: State, x: object) -> np.ndarray:
    if not state:
        state["value"] = function(as_numbers(_as_column(x)))
    return state["value"]


def _rescale(
    function: Callable[..., Any], state: State, x: object, *arguments: Any, **options: Any
) -> np.ndarray:
    return function(as_numbers(_as_column(x)), *arguments, **options, _state=state)


def _expand_basis(function: Callable[..., Any], state: State, x: object, **options: Any) -> Basis:
    values = as_numbers(_as_column(x))
    for name in ("df", "degree"):
        size = options.get(name)
        if size is not None and not (isinstance(size, int) and 0 < size <= MAX_BASIS_SIZE):
            raise ValueError(f"{name} must be an integer from 1 to {MAX_BASIS_SIZE}, not {size!r}")
        require_memory(8 * len(values) * (size or 0), f"a basis with {name}={size}", "Reduce it.")
    result = function(values, **options, _state=state)
    columns = list(result.values()) if isinstance(result, dict) else list(np.asarray(result).T)
    return Basis(np.column_stack(columns))


def _expand_polynomial(state: State, x: object, degree: int = 1, raw: bool = False) -> Basis:
    if not state and not raw and degree >= len(np.unique(as_numbers(x))):
        raise ValueError(f"degree={degree} must be less than the number of distinct values")
    return _expand_basis(transforms.poly, state, x, degree=degree, raw=raw)


def _expand_b_spline(state: State, x: object, df: int | None = None, **options: Any) -> Basis:
    if isinstance(options.get("knots"), list):
        options["knots"] = sorted(options["knots"])
    options = {"extrapolation": "extend", "df": df} | options
    return _expand_basis(transforms.basis_spline, state, x, **options)


def _expand_cubic_spline(
    function: Callable[..., Any], state: State, x: object, df: int | None = None, **options: Any
) -> Basis:
    """Centered by default, since the full basis spans the intercept."""
    return _expand_basis(function, state, x, **{"constraints": "center", "df": df} | options)


def _expand_natural_spline(state: State, x: object, df: int | None = None, **options: Any) -> Basis:
    """The space of R's `ns`, whose knots are quantiles of all values, not of the distinct ones."""
    if isinstance(df, int) and 0 < df <= MAX_BASIS_SIZE and "knots" not in options:
        levels = np.linspace(0, 1, df + 1)[1:-1]
        knots = _compute_statistic(partial(np.quantile, q=levels), state, x)
        df, options = None, options | {"knots": knots}
    return _expand_cubic_spline(transforms.natural_cubic_spline, state, x, df, **options)


def _build_categorical(
    x: object, coding: contrasts.Contrasts | None = None, levels: list[Any] | None = None
) -> Categorical:
    if not isinstance(coding, contrasts.Contrasts | None):
        raise ValueError("its second argument must be a coding, such as Sum or Treatment('a')")
    variable = replace(as_categorical(_as_column(x)), contrasts=coding)
    if levels is None:
        return variable
    if not isinstance(levels, list):
        raise ValueError(f"levels must be a list, not {levels!r}")
    labels = np.array(levels, object)
    codes = variable.recode(labels)
    for row in np.flatnonzero(codes < 0)[:1]:
        raise ValueError(f"the label {variable.get_label(row)!r} is not in levels")
    return replace(variable, codes=codes, labels=labels, is_ordered=True)


def _relevel(state: State, x: object, ref: object) -> Categorical:
    """Move `ref` to the first level. Rows other than the fitted ones need not contain it."""
    variable = as_categorical(_as_column(x)).drop_unused_labels()
    is_reference = find_labels(variable.labels, np.array([ref], object)) == 0
    if not state.setdefault("has_reference", is_reference.any()):
        suggestion = format_suggestion(str(ref), list(map(str, variable.labels)))
        raise ValueError(f"the reference {ref!r} is not a level. {suggestion}")
    order = np.argsort(~is_reference, kind="stable")
    return Categorical(np.argsort(order)[variable.codes], variable.labels[order])


def _select(condition: object, if_true: object, if_false: object) -> np.ndarray:
    return np.where(*map(as_numbers, (condition, if_true, if_false)))


ELEMENTWISE: dict[str, np.ufunc] = {
    **{
        name: getattr(np, name)
        for name in (
            *("abs", "sign", "sqrt", "square", "power", "floor", "ceil", "minimum", "maximum"),
            *("exp", "expm1", "log", "log2", "log10", "log1p"),
            *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "tanh", "arcsinh"),
        )
    },
    "pmin": np.minimum,
    "pmax": np.maximum,
    "logit": special.logit,
    "expit": special.expit,
}
STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "std": np.std,
    "sd": partial(np.std, ddof=1),
}
CONTRASTS: dict[str, type[contrasts.Contrasts]] = {
    name: coding
    for coding, names in {
        contrasts.TreatmentContrasts: ("Treatment", "contr.treatment"),
        contrasts.SumContrasts: ("Sum", "contr.sum"),
        contrasts.HelmertContrasts: ("Helmert", "contr.helmert"),
        contrasts.DiffContrasts: ("Diff", "contr.diff"),
        contrasts.PolyContrasts: ("Poly", "contr.poly"),
    }.items()
    for name in names
}
FUNCTIONS: dict[str, Function] = {
    **{name: Function(partial(apply_elementwise, x)) for name, x in ELEMENTWISE.items()},
    **{name: Function(partial(_compute_statistic, x), True) for name, x in STATISTICS.items()},
    **{name: Function(coding) for name, coding in CONTRASTS.items()},
    **dict.fromkeys(["C", "factor", "as.factor"], Function(_build_categorical)),
    **dict.fromkeys(["where", "ifelse"], Function(_select)),
    "I": Function(lambda x: x),
    "c": Function(lambda *items: list(items)),
    "relevel": Function(_relevel, True),
    "scale": Function(partial(_rescale, transforms.scale), True),
    "center": Function(partial(_rescale, transforms.center), True),
    "poly": Function(_expand_polynomial, True),
    "bs": Function(_expand_b_spline, True),
    "ns": Function(_expand_natural_spline, True),
    "cr": Function(partial(_expand_cubic_spline, transforms.natural_cubic_spline), True),
    "cc": Function(partial(_expand_cubic_spline, transforms.cyclic_cubic_spline), True),
}
