"""The checkpoint file format, and the draws in it, which every later version can read.

The file is `MAGIC` followed by append-only records. A record is its key and length, arrays in
NumPy's format, and a checksum. An incomplete or corrupted record is skipped, which makes each write
atomic. No byte is ever overwritten: a resumed run appends the records that it lacks.

A key is (stage, block, first draw). A chunk's record holds the block's last states, its recorded
values and its statistics, each of shape (chain, draw, column). Negative blocks hold metadata.
"""

import io
import json
import math
import mmap
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.errors import WARNING_KEY, InputError
from jaxbayes.model import LogDensity
from jaxbayes.results.context import Context
from jaxbayes.results.files import DrawsRecord
from jaxbayes.results.manifest import Manifest, decode_context, encode_context, format_json

MAGIC = b"jaxbayes checkpoint, format 1\n"
MAX_CORRUPTED_MAGIC_BYTES = 4
"""The first line of an unrelated file differs from `MAGIC` in far more bytes."""
READ_COPY_COUNT = 3
"""`read_checkpoint` holds the rows of each stage, their concatenation, and the variables."""
HEADER = struct.Struct("<3qQ")
CHECKSUM = struct.Struct("<I")
DIGESTS, CONTEXT, ATTRS, COLUMNS = -1, -2, -3, -4
DRAW_COUNT = "draw_count"
"""The key that marks the `ATTRS` record of a finished run."""

type Key = tuple[int, int, int]
type Extent = tuple[int, int]
"""The offset and the length of a record's body, in bytes."""


class RecordIndex(NamedTuple):
    """The intact records of a file, its size, and the number of its bytes that are in no record."""

    extents: dict[Key, Extent]
    size: int
    skipped_byte_count: int


def is_checkpoint(prefix: bytes) -> bool:
    """Whether a file's first bytes are `MAGIC`, perhaps corrupted, but not of another format."""
    if len(prefix) < len(MAGIC) or re.match(rb"jaxbayes checkpoint, format (?!1\n)\d+\n", prefix):
        return False
    return sum(a != b for a, b in zip(prefix, MAGIC, strict=False)) <= MAX_CORRUPTED_MAGIC_BYTES


def encode_record(key: Key, arrays: tuple[np.ndarray, ...]) -> bytes:
    body = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(body, array, allow_pickle=False)
    record = HEADER.pack(*key, body.tell()) + body.getvalue()
    return record + CHECKSUM.pack(zlib.crc32(record))


def decode_record(path: Path, extent: Extent) -> list[np.ndarray]:
    with path.open("rb") as file:
        file.seek(extent[0])
        arrays = []
        while file.tell() < sum(extent):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return arrays


def scan_records(path: Path) -> RecordIndex:
    """Find every intact record, also those after a corrupted one."""
    with path.open("rb") as file:
        prefix = file.read(len(MAGIC))
        if len(prefix) < len(MAGIC) and MAGIC.startswith(prefix):
            return RecordIndex({}, len(prefix), 0)
        if not is_checkpoint(prefix):
            raise InputError(
                f"{path} is not a checkpoint that this version can read. It has not been "
                f"modified. Choose another path."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _scan_content(content)


def _scan_content(content: mmap.mmap) -> RecordIndex:
    """Every body begins with NumPy's magic string, which locates the candidates for a record."""
    extents, size = {}, len(content)
    offset, skipped_byte_count = len(MAGIC) + HEADER.size, size - len(MAGIC)
    while (offset := content.find(np.lib.format.MAGIC_PREFIX, offset)) >= 0:
        stage, block, start, length = HEADER.unpack_from(content, offset - HEADER.size)
        end = offset + length
        if end + CHECKSUM.size <= size and CHECKSUM.unpack_from(content, end) == (
            zlib.crc32(memoryview(content)[offset - HEADER.size : end]),
        ):
            extents[stage, block, start] = offset, length
            skipped_byte_count -= HEADER.size + length + CHECKSUM.size
            offset = end
        offset += 1
    return RecordIndex(extents, size, skipped_byte_count)


def encode_json(value: object) -> np.ndarray:
    return np.array(format_json(value).encode())


def build_context_record(target: LogDensity) -> list[np.ndarray]:
    """The arrays of the `CONTEXT` record: labels, reference values and data."""
    manifest, arrays = encode_context(Context.from_target(target).add_reference(target, {}))
    return [encode_json(manifest | {"arrays": list(arrays)}), *arrays.values()]


def read_checkpoint(path: Path) -> DrawsRecord:
    """The draws that every chain has completed. If any are missing, `attrs` hold a warning."""
    extents, _, skipped_byte_count = scan_records(path)

    def read_metadata(block: int) -> dict[int, Manifest]:
        keys = sorted(key for key in extents if key[1] == block)
        return {key[0]: json.loads(decode_record(path, extents[key])[0].item()) for key in keys}

    layouts, parts, planned_count = read_metadata(COLUMNS), [], 0
    for stage, layout in enumerate(layouts.values(), min(layouts, default=0)):
        if stage not in layouts:
            break
        part, longest_count = _read_stage(path, extents, stage, layout)
        parts.append(part)
        planned_count += (count := layout.get("draws", longest_count))
        if part.shape[1] < count:
            break
    parts = [part for part in parts if part.size]
    if not parts or (0, CONTEXT, 0) not in extents:
        reason = "is corrupted or incomplete" if skipped_byte_count else "is incomplete"
        raise InputError(
            f"The checkpoint {path} {reason}, and has no draws yet that can be read. Repeat its "
            f"call to resume."
        )
    rows, layout, start = np.concatenate(parts, axis=1), layouts[min(layouts)], 0
    groups: dict[str, dict[str, np.ndarray]] = {"variables": {}, "stats": {}, "private": {}}
    for kind, name, shape, dtype in layout["columns"]:
        columns = rows[..., start : (start := start + math.prod(shape))]
        groups[kind][name] = columns.reshape(*rows.shape[:2], *shape).astype(dtype)
    text, *data = decode_record(path, extents[0, CONTEXT, 0])
    manifest, attrs = json.loads(text.item()), dict[str, Any]()
    context = decode_context(manifest, dict(zip(manifest["arrays"], data, strict=True)))
    for record in read_metadata(ATTRS).values():
        attrs |= record
    # Version 0.2.0 stored no number of draws, so only corrupted bytes show an unfinished run.
    is_finished = DRAW_COUNT in attrs if "draws" in layout else not skipped_byte_count
    expected_count = attrs.pop(DRAW_COUNT, planned_count)
    if rows.shape[1] < expected_count or not is_finished:
        attrs[WARNING_KEY] = _describe_missing_draws(path, rows.shape[1], expected_count)
    variables = {name: groups["variables"][name] for name in layout["names"]}
    return DrawsRecord(variables, groups["stats"], attrs, "posterior", context)


def _describe_missing_draws(path: Path, actual: int, expected: int) -> str:
    count = f"{actual:,} of {expected:,}" if actual < expected else f"{actual:,}"
    return (
        f"The checkpoint {path} holds {count} draws for each chain, because its run is unfinished "
        f"or the file is corrupted. Draws {'are' if actual < expected else 'may be'} missing, and "
        f"convergence has not been checked. Repeat the call that began the run to resume it."
    )


def _read_stage(
    path: Path, extents: dict[Key, Extent], stage: int, layout: Manifest
) -> tuple[np.ndarray, int]:
    """The rows that every block of a stage has completed, and the length of the longest block."""
    blocks, counts = [], []
    for block in range(math.ceil(layout["chains"] / layout["block"])):
        chunks, completed = [], 0
        while (key := (stage, block, completed)) in extents:
            chunks.append(np.concatenate(decode_record(path, extents[key])[1:], axis=2))
            completed += chunks[-1].shape[1]
        if not chunks:
            return np.empty((0, 0, 0)), 1
        blocks.append(np.concatenate(chunks, axis=1))
        counts.append(completed)
    rows = np.concatenate([rows[:, : min(counts)] for rows in blocks])
    return rows[: layout["chains"]], max(counts)
