"""The names that ArviZ, xarray and HDF5 reserve."""

import re
from collections.abc import Container, Iterable
from typing import Any

from jaxbayes.errors import InputError

SUMMARY_DIMS = ("summary", "ci_bound")
"""ArviZ adds these dims to the draws that it summarizes. They collide with variables too."""
RESERVED_DIMS = (*SUMMARY_DIMS, "label")
"""A model's dims of these names are exported with a trailing underscore."""
UNSTORABLE_NAME = re.compile(r"^\.?$|^_nc4_non_coord_|[\x00\ud800-\udfff]")
"""The path of a group, the prefix that netCDF strips, and characters that HDF5 cannot encode."""


def check_storable_names(names: Iterable[str]) -> None:
    """Reject the names of variables and dims that a netCDF file cannot hold."""
    for name in names:
        if not isinstance(name, str) or UNSTORABLE_NAME.search(name):
            raise InputError(f"{name!a} is not a valid name in a netCDF file. Rename it.")


def make_unique_name(name: str, used: Container[Any]) -> str:
    """`name`, with as many trailing underscores as make it differ from the `used` names."""
    while name in used:
        name += "_"
    return name
