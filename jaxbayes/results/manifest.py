"""A `Context` as JSON and named arrays, which every file format stores."""

import collections
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxbayes.data.reading import Size
from jaxbayes.data.sparse import SparseMatrix
from jaxbayes.results.arviz_export import escape_slashes, flatten_data
from jaxbayes.results.context import BatchMetadata, Context
from jaxbayes.results.reference import Arrays, ReferenceValues

type Manifest = Mapping[str, Any]
"""A JSON object."""


def format_json(value: object) -> str:
    """JSON text, with arrays as nested lists."""
    return json.dumps(value, default=lambda x: np.asarray(x).tolist())


def encode_context(context: Context) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest of `context`, and the arrays of its data by name."""
    arrays = flatten_data(context)
    manifest = {
        "dims": context.dims,
        "coords": {dim: encode_coordinates(labels) for dim, labels in context.coords.items()},
        "data": _encode_structure(context.data, iter(arrays)),
        "observed": context.observed,
        "groups": context.groups,
        "columns": context.columns,
        "reference": context.reference and _encode_reference(context.reference),
        "row_digest": context.row_digest,
        "axis_digests": context.axis_digests,
        "batch": context.batch and context.batch._asdict(),
        "batch_references": [(k, _encode_reference(x)) for k, x in context.batch_references],
    }
    return manifest, {escape_slashes(name): x for name, x in arrays.items()}


def decode_context(manifest: Manifest, arrays: Arrays) -> Context:
    reference, batch = manifest.get("reference"), manifest.get("batch")
    return Context(
        dims={name: tuple(dims) for name, dims in manifest["dims"].items()},
        coords={dim: np.array(*labels) for dim, labels in manifest["coords"].items()},
        data=_decode_structure(manifest["data"], arrays),
        observed=tuple(manifest["observed"]),
        groups=tuple(manifest["groups"]),
        columns=manifest.get("columns"),
        reference=reference and _decode_reference(reference),
        row_digest=manifest.get("row_digest"),
        axis_digests=manifest.get("axis_digests"),
        batch=batch and BatchMetadata(**batch),
        batch_references=tuple(
            (index, _decode_reference(x)) for index, x in manifest.get("batch_references", ())
        ),
    )


def encode_coordinates(labels: np.ndarray) -> tuple[list[object], str]:
    """The arguments of `np.array` for some labels. Objects other than numbers become text."""
    if labels.dtype.kind in "mM":
        return labels.astype(np.int64).tolist(), labels.dtype.str
    values: list[Any] = labels.tolist()
    return [
        x if isinstance(x, int | float | np.number) else str(x) for x in values
    ], labels.dtype.str


def _encode_reference(reference: ReferenceValues) -> Manifest:
    return {
        kind: {name: {"shape": x.shape, "values": x.ravel().tolist()} for name, x in part.items()}
        for kind, part in vars(reference).items()
    }


def _decode_reference(manifest: Manifest) -> ReferenceValues:
    parts = (manifest[kind] for kind in ("points", "log_densities", "derived"))
    return ReferenceValues(
        *({name: np.reshape(x["values"], x["shape"]) for name, x in part.items()} for part in parts)
    )


def _encode_structure(data: object, names: Iterator[str]) -> Manifest | None:
    """The nesting of the data, with each array replaced by its name. JAX sorts a dict's keys."""
    if isinstance(data, dict):
        return {"dict": [(key, _encode_structure(data[key], names)) for key in sorted(data)]}
    if isinstance(data, SparseMatrix):
        return {"sparse": [next(names) for _ in jax.tree.leaves(data)], "shape": data.shape}
    if isinstance(data, list):
        return {"list": [_encode_structure(item, names) for item in data]}
    if isinstance(data, tuple):
        items = [_encode_structure(item, names) for item in data]
        return {"tuple": items, "fields": getattr(data, "_fields", None)}
    return None if data is None else {"size" if isinstance(data, Size) else "array": next(names)}


def _decode_structure(structure: Manifest | None, arrays: Arrays) -> object:
    match structure:
        case {"dict": items}:
            return {key: _decode_structure(item, arrays) for key, item in items}
        case {"list": items}:
            return [_decode_structure(item, arrays) for item in items]
        case {"tuple": items, "fields": fields}:
            items = tuple(_decode_structure(item, arrays) for item in items)
            return collections.namedtuple("Data", fields)(*items) if fields else items
        case {"sparse": names, "shape": [row_count, column_count]}:
            values, rows, columns = (arrays[escape_slashes(name)] for name in names)
            return SparseMatrix(values, rows, columns, (row_count, column_count))
        case {"size": name}:
            return Size(arrays[escape_slashes(name)])
        case {"array": name}:
            return arrays[escape_slashes(name)]
    return None
