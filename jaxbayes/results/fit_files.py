"""The file format of a fit.

A file is a NumPy `.npz` archive, read without pickle. Its member `jaxbayes_fit` is UTF-8 JSON:
`{"format": 1, "record": ...}`, in which `{"$array": k}` stands for the member `array_k`. The key
`"type"` of the record names the class of the fit, which defines the other keys.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxbayes.errors import InputError
from jaxbayes.results.files import FilePath, open_atomically, validate_format
from jaxbayes.results.manifest import Manifest

FORMAT = 1
MAGIC = b"PK\x03\x04"
MANIFEST_MEMBER = "jaxbayes_fit"


def write_fit(path: FilePath, record: Manifest) -> None:
    """Write a record of JSON values and NumPy arrays."""
    arrays: dict[str, Any] = {}

    def encode_array(array: np.ndarray | np.generic) -> object:
        if isinstance(array, np.generic):
            return array.item()
        arrays[f"array_{len(arrays)}"] = np.asarray(array)
        return {"$array": len(arrays) - 1}

    text = json.dumps({"format": FORMAT, "record": record}, default=encode_array)
    arrays[MANIFEST_MEMBER] = np.frombuffer(text.encode(), np.uint8)
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_fit(path: Path) -> Manifest:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a complete file from Fit.save: {error}") from None
    if MANIFEST_MEMBER not in arrays:
        raise InputError(f"{path} was not written by Fit.save. Open it with np.load.")

    def decode_array(item: Manifest) -> object:
        is_array = len(item) == 1 and isinstance(item.get("$array"), int)
        return arrays[f"array_{item['$array']}"] if is_array else item

    manifest = json.loads(arrays[MANIFEST_MEMBER].tobytes(), object_hook=decode_array)
    validate_format(path, manifest["format"], FORMAT)
    return manifest["record"]
