"""Draws in netCDF files.

A file is the tree that ArviZ takes, plus two attributes on its root: `jaxbayes_format`, the version
of this layout, and `jaxbayes_manifest`, JSON for everything that the tree does not hold.
"""

import contextlib
import errno
import functools
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.memory import require_memory
from jaxbayes.results.arviz_export import escape_slashes
from jaxbayes.results.context import Context
from jaxbayes.results.manifest import decode_context, encode_context, format_json

if TYPE_CHECKING:
    import xarray as xr

type Group = Literal["posterior", "prior", "posterior_predictive", "predictions"]
type FilePath = str | os.PathLike[str]

FORMAT = 1
FILE_IMAGE_RATIO = 1.125
"""A `BytesIO` overallocates by an eighth."""
MAX_STEM_LENGTH = 50
"""So many characters of UTF-8 leave room for a suffix in a file name of 255 bytes."""


class DrawsRecord(NamedTuple):
    """The fields of `Draws` that a file holds."""

    variables: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    attrs: dict[str, Any]
    group: Group
    context: Context


@contextlib.contextmanager
def open_atomically(path: FilePath) -> Iterator[BinaryIO]:
    """A temporary file that replaces `path` once it is completely written to disk.

    A symbolic link is followed, and an existing file passes on its permissions.
    """
    destination = Path(path).expanduser().resolve()
    stem = destination.name[:MAX_STEM_LENGTH]
    temporary = destination.parent / f".{stem}.{secrets.token_hex(4)}.partial"
    try:
        is_replacement = destination.exists()
        if is_replacement and not destination.is_file():
            raise OSError(errno.EISDIR if destination.is_dir() else errno.EINVAL, "Not a file")
        mode = 0o600 if is_replacement else 0o666
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            if is_replacement:
                _copy_permissions(destination, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group, owner, mode and access control list, as far as this process may."""
    status = source.stat()
    for user, group in [(-1, status.st_gid), (status.st_uid, -1)] if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.chown(destination, user, group)
    with contextlib.suppress(OSError):  # Some network file systems have no modes.
        shutil.copystat(source, destination)


def validate_format(path: Path, actual: int, supported: int) -> None:
    if actual > supported:
        raise InputError(
            f"{path} has format {actual}, but this version reads format {supported}. Upgrade "
            f"jaxbayes."
        )


def write_draws(path: FilePath, tree: "xr.DataTree", record: DrawsRecord) -> None:
    """Write `tree`, with the manifest from which `read_draws` restores `record`."""
    manifest = {
        "variables": {name: x.dtype.name for name, x in record.variables.items()},
        "group": record.group,
        "attrs": record.attrs,
        **encode_context(record.context)[0],
    }
    tree = tree.map_over_datasets(_convert_object_labels)
    tree.attrs = {"jaxbayes_format": FORMAT, "jaxbayes_manifest": format_json(manifest)}
    require_memory(
        FILE_IMAGE_RATIO * tree.nbytes,
        f"the image of the file {os.fspath(path)}",
        "Free some memory, or write each variable with np.save.",
    )
    # HDF5 does not recover from a failed write, so it writes to memory and Python to the disk.
    # The view must be released: CPython crashes if it collects one in a cycle with its `BytesIO`.
    with tree.to_netcdf(engine="h5netcdf") as image, open_atomically(path) as file:
        file.write(image)


def read_draws(path: Path) -> DrawsRecord:
    import xarray as xr

    with path.open("rb") as file:
        try:
            tree = xr.load_datatree(file, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a complete netCDF file: {error}") from None
    if "jaxbayes_format" not in tree.attrs:
        raise InputError(f"{path} was not written by Draws.save. Open it with az.from_netcdf.")
    validate_format(path, tree.attrs["jaxbayes_format"], FORMAT)
    manifest = json.loads(tree.attrs["jaxbayes_manifest"])

    def read_groups(*groups: str) -> dict[str, np.ndarray]:
        nodes = [tree[group] for group in groups if group in tree.children]
        return {str(name): x.to_numpy() for node in nodes for name, x in node.data_vars.items()}

    data = read_groups("observed_data", "constant_data", "predictions_constant_data")
    context = decode_context(manifest, data)
    stored = read_groups(manifest["group"], "posterior", "prior_predictive")
    variables = {
        name: stored[escape_slashes(name)].astype(dtype, copy=False)
        for name, dtype in manifest["variables"].items()
    }
    stats = read_groups("sample_stats")
    return DrawsRecord(variables, stats, manifest["attrs"], manifest["group"], context)


def _convert_object_labels(node: "xr.Dataset") -> "xr.Dataset":
    dims = [dim for dim in node.coords if node[dim].to_numpy().dtype == object]
    return node.assign_coords({dim: list(map(str, node[dim].to_numpy())) for dim in dims})
