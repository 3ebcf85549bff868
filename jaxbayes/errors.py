"""The errors and warnings that jaxbayes raises, and the words and checks they have in common."""

import difflib
import math
import numbers
import operator
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

WARNING_KEY = "convergence_warning"
"""The entry of a result's `attrs` that holds the text of its `ConvergenceWarning`."""


class Error(Exception):
    """No right answer exists. The message says what is wrong, where, and what to do."""


class InputError(Error, ValueError):
    """A model, its data or an argument is not valid."""


class NoMaximumError(Error):
    """The objective keeps rising as some parameters run off to infinity."""


class NotIdentifiedError(Error):
    """Different values of the parameters fit the data equally well."""


class ConvergenceWarning(UserWarning):
    """A result was returned, but it should not be trusted as it stands."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Issue a warning from the user's line."""
    package = os.path.dirname(__file__) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package,))


def issue_recorded_warning(attrs: Mapping[str, Any]) -> None:
    """Issue the `ConvergenceWarning` that a result has recorded, if it has one."""
    if WARNING_KEY in attrs:
        warn(attrs[WARNING_KEY])


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to a misspelt one, or else lists them."""
    names = list(known)
    by_lower_case = {other.strip().lower(): other for other in names}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"The known names are: {format_names(names)}." if names else "No names are known."


def format_names(names: Iterable[Any], max_count: int = 8) -> str:
    """Names joined by commas, cut short when there are many."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - max_count} more" if len(words) > max_count else ""
    return ", ".join(words[:max_count]) + rest


def format_first_index(name: str, is_invalid: Any) -> str:
    """The first element at which `is_invalid` holds, written as in `y[3]`."""
    index = np.argwhere(np.asarray(is_invalid))[0]
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def describe_first_nonfinite(terms: Mapping[str, np.ndarray]) -> str | None:
    """In words, the first of some log densities that is not finite."""
    for name, term in terms.items():
        if (is_invalid := ~np.isfinite(term)).any():
            element = format_first_index(name, is_invalid)
            return f"the log density of {element} is {term[is_invalid][0]}"
    return None


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """An argument that must be an integer of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return operator.index(value)


def validate_positive(name: str, value: Any) -> float:
    """An argument that must be a finite number above zero."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def validate_probability(name: str, value: Any) -> float:
    """An argument that must lie strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be between 0 and 1, not {value!r}.")
    return float(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """An argument that must be one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """An argument that is one name or several."""
    if not isinstance(names, Iterable):
        raise InputError(f"Expected a name or a list of names, not {names!r}.")
    return (names,) if isinstance(names, str) else tuple(names)


def validate_names(
    role: str, names: str | Iterable[str], known: Collection[str], kind: str = "parameter"
) -> tuple[str, ...]:
    """An argument that is one name or several, each of which must be known."""
    for name in (names := as_names(names)):
        if name not in known:
            raise InputError(
                f"{role} names {name!r}, which is no {kind}. {format_suggestion(name, known)}"
            )
    return names
