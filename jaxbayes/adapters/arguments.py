"""The arguments of another library's model, and the entries of the data that hold them.

An observation has the name of its site, which may differ from that of its argument. Stored data
must restore the arguments, so each renaming is recorded in an entry of its own, a *marker*.
"""

import contextlib
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adapters.sites import Arguments
from jaxbayes.arrays import is_traced
from jaxbayes.data.alignment import Layout, align_entries
from jaxbayes.data.axes import LabelledArray
from jaxbayes.data.containers import is_frame, read_labelled
from jaxbayes.data.reading import as_array
from jaxbayes.errors import InputError

MARKER = re.compile(r"_(\w*)=(.+)")
"""`_y=obs` says that the entry `obs` holds the argument `y`, and `_=obs` that it holds none."""


class StoredData(NamedTuple):
    """Data split into the model's arguments and the observations that it computes."""

    arguments: dict[str, Any]
    observations: dict[str, Any]
    has_markers: bool


def create_markers(keys: Mapping[str, str], others: Collection[str]) -> dict[str, int]:
    """Markers for the entry of each argument in `keys`, and for `others`, which hold none."""
    pairs = [
        *((name, key) for name, key in keys.items() if name != key),
        *(("", x) for x in others),
    ]
    return {f"_{name}={key}": 0 for name, key in pairs}


def split_data(data: Mapping[Any, Any]) -> StoredData:
    """Undo the renamings. Data without markers are the arguments themselves."""
    data = _remove_labels(data)
    matches = {key: match for key in data if (match := MARKER.fullmatch(str(key)))}
    names = {match[2]: match[1] for match in matches.values()}
    entries = [(names.get(key, key), key, x) for key, x in data.items() if key not in matches]
    arguments = {name: value for name, _, value in entries if name}
    observations = {key: value for name, key, value in entries if not name}
    return StoredData(arguments, observations, bool(matches))


def _remove_labels(data: Mapping[Any, Any]) -> dict[Any, Any]:
    """Entries that this library has read are arrays to the model, whatever held them."""
    names = [name for name, x in data.items() if isinstance(x, LabelledArray)]
    values = {name: data[name].values for name in names}
    labelled = {name: data[name] if np.ndim(x) else x for name, x in values.items()}
    return {**data, **values, **convert_arrays(labelled, names)}


def is_plain_array(value: Any) -> bool:
    """Whether a tracer means the same as this value. `Series.std` and `2 * [1]` do not."""
    is_masked = isinstance(value, np.ma.MaskedArray)
    return isinstance(value, np.ndarray | jax.Array | float | np.floating) and not is_masked


def convert_arrays(arguments: Arguments, names: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `names` that hold numbers, as arrays. Labelled ones are aligned with each other."""
    entries = {}
    for name in names:
        value = arguments[name]
        if value is None or isinstance(value, int | np.integer | np.bool | Mapping | tuple):
            continue
        with contextlib.suppress(InputError, TypeError):
            entry = read_labelled(name, value)
            entries[name] = entry.replace_values(as_array(name, entry.values))
    if any(entry.axes for entry in entries.values()):
        entries = align_entries(entries, Layout(joint_inputs=[set(entries)], allows_any_order=True))
    return {name: entry.values for name, entry in entries.items()}


def read_plain_arrays(arguments: Arguments) -> dict[str, np.ndarray]:
    """The arguments that can be arrays of the data, which have no missing values."""
    arrays = convert_arrays(arguments, [k for k, x in arguments.items() if is_plain_array(x)])
    return {k: x for k, x in arrays.items() if is_traced(x) or not np.isnan(x).any()}


def compute_digest(value: Any) -> np.ndarray | None:
    """A number that stands in the data for an array that they cannot hold, such as labels."""
    if not isinstance(value, np.ndarray | list) and not is_frame(value):
        return None
    values = value.tolist() if isinstance(value, np.ndarray) else value
    text = repr(np.asarray(values).tolist() if is_frame(value) else values)
    return np.array(float(zlib.crc32(text.encode(errors="replace"))))
