"""Checkpoints: a journal of every chunk that the driver has computed.

Between chunks a run is deterministic host code. The same call therefore replays the journal, for
any method, and resumes where the journal ends.
"""

import contextlib
import hashlib
import os
import re
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxbayes.errors import Error, InputError, format_names
from jaxbayes.results.checkpoints import (
    DIGESTS,
    MAGIC,
    RecordIndex,
    decode_record,
    encode_record,
    scan_records,
)

SYNC_SECONDS = 5.0
"""A killed process loses no record. A machine that loses power may lose this much of the end."""


class CheckpointError(Error, OSError):
    """A checkpoint could not be written."""


class Journal:
    """The chunks of a run, by stage, block and first row. A stage is one call of the driver."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        """Open or create the journal of a run. `settings` are pytrees that identify the run."""
        if not isinstance(path, str | os.PathLike) or Path(path).expanduser().is_dir():
            raise InputError(f"checkpoint must be a path to a file, not {path!r}.")
        self.path, self._stage = Path(path).expanduser(), 0
        self._lock, self._sync_time = threading.Lock(), time.monotonic()
        self._is_writer = jax.process_index() == 0
        index = scan_records(self.path) if self.path.exists() else RecordIndex({}, 0, 0)
        self._index, self._size = index.extents, index.size
        self._file: BinaryIO | None = None
        if jax.process_count() > 1:
            from jax.experimental.multihost_utils import process_allgather

            if np.ptp(process_allgather(np.int32(len(self._index)))):
                raise InputError(f"Every process must see the same file at {self.path}.")
        self._run_digests = _compute_digests(settings)
        self._validate_run(list(settings))

    def begin_stage(self, *programs: Any) -> None:
        """Begin the next stage, which must run these programs if it has been begun before."""
        self._stage += 1
        digests = _compute_digests(identity := {"model or method": programs})
        if stored := self.read(DIGESTS, 0):
            self._compare_digests(list(identity), digests, stored[0])
        elif not any(stage == self._stage for stage, *_ in self._index):
            # With this copy of the run's digests, a corrupted file still identifies its run.
            self.write(DIGESTS, 0, digests, self._run_digests)

    def read(self, block: int, start: int) -> list[np.ndarray] | None:
        """Return the arrays stored under this key in the current stage, if any."""
        location = self._index.get((self._stage, block, start))
        return None if location is None else decode_record(self.path, location)

    def describe(self, kind: int, *arrays: np.ndarray) -> None:
        """Write metadata for `jb.load`, unless this stage already has a record of this `kind`."""
        if (self._stage, kind, 0) not in self._index:
            self.write(kind, 0, *arrays)

    def write(self, block: int, start: int, *arrays: np.ndarray) -> None:
        if not self._is_writer:
            return
        record = encode_record((self._stage, block, start), arrays)
        try:
            with self._lock:
                self._append(record)
        except OSError as error:
            raise CheckpointError(
                error.errno,
                f"Cannot write checkpoint={self.path}: {error.strerror}. Existing records are "
                f"intact. Fix the I/O error and repeat the call to resume.",
            ) from error

    def close(self) -> None:
        if self._file is not None:
            with self._file:
                _set_lock(self._file, is_locked=False)  # A forked child shares the descriptor.
                os.fsync(self._file.fileno())

    def _append(self, record: bytes) -> None:
        if self._file is None:
            self._file = self._open_exclusively()
            record = MAGIC[self._size :] + record
        remaining = memoryview(record)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]
        if time.monotonic() - self._sync_time > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._sync_time = time.monotonic()

    def _open_exclusively(self) -> BinaryIO:
        """The lock is taken at the first write, so several calls can replay a finished run."""
        file = self.path.open("ab", buffering=0)
        if _set_lock(file, is_locked=True) and os.fstat(file.fileno()).st_size == self._size:
            return file
        file.close()
        raise InputError(
            f"The checkpoint {self.path} is in use: another call is writing to it. Wait until that "
            f"call has ended, or choose another path. jb.load opens the draws that it holds."
        )

    def _validate_run(self, names: list[str]) -> None:
        """Raise unless the file is new or belongs to this run."""
        if extent := next((x for key, x in self._index.items() if key[1] == DIGESTS), None):
            self._compare_digests(names, self._run_digests, decode_record(self.path, extent)[-1])
            return
        expected = MAGIC + encode_record((0, DIGESTS, 0), (self._run_digests,))
        if self._size and not (
            self._size < len(expected) and expected.startswith(self.path.read_bytes())
        ):
            raise InputError(
                f"The checkpoint {self.path} is corrupted, and no record shows which run it "
                f"belongs to. It has not been modified. Delete it, or choose another path."
            )
        self.write(DIGESTS, 0, self._run_digests)

    def _compare_digests(self, names: list[str], actual: np.ndarray, stored: np.ndarray) -> None:
        comparisons = zip(names, actual, stored, strict=False)
        changed = [name for name, a, b in comparisons if a != b]
        if changed := changed if stored.dtype == actual.dtype else ["version"]:  # Text, in 0.2.0.
            raise InputError(
                f"The checkpoint {self.path} belongs to another run, which differs in its "
                f"{format_names(changed)}. Repeat the call that began it, or choose another path. "
                f"jb.load opens the draws that it holds."
            )


def _set_lock(file: BinaryIO, *, is_locked: bool) -> bool:
    """Take or release an advisory lock, and return False if another writer holds it."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)
            except BlockingIOError:
                return False
    return True


def _compute_digests(identity: Mapping[str, Any]) -> np.ndarray:
    return np.array([_compute_digest(tree) for tree in identity.values()], bytes)


def _compute_digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            array = np.asarray(leaf, order="C")
        else:  # A function counts by its name here, and by its program in `begin_stage`.
            array = np.frombuffer(re.sub(r" at 0x\w+", "", repr(leaf)).encode(), np.uint8)
        digest.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
        digest.update(array)
    return digest.hexdigest()
