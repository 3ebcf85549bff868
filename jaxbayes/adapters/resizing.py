"""Arguments for new rows: what only gives the model a shape follows the arrays that changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbayes.adapters.sites import Arguments


@dataclass(frozen=True)
class ArgumentShapes:
    """The arguments that a model was last traced with.

    Attributes:
        observed: The arrays that are observations. A prediction leaves them out.
    """

    arrays: Mapping[str, jax.ShapeDtypeStruct] = field(default_factory=dict)
    integers: Mapping[str, int] = field(default_factory=dict)
    observed: frozenset[str] = frozenset()

    def find_absent(self, arguments: Arguments) -> frozenset[str]:
        return self.observed - arguments.keys()

    def add_placeholders(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments with placeholders for absent observations, shaped like the new rows."""
        changes = {old: new for old, new in self._pair_lengths(arguments) if old != new}
        absent = {name: self.arrays[name] for name in self.find_absent(arguments)}
        return dict(arguments) | {
            name: np.zeros([changes.get(length, length) for length in old.shape], old.dtype)
            for name, old in absent.items()
        }

    def resize_integers(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments with each integer that was the length of an array at its present length."""
        pairs = self._pair_lengths(arguments)
        lengths = dict(pairs) | {old: new for old, new in pairs if old != new}
        return dict(arguments) | {k: lengths[n] for k, n in self.integers.items() if n in lengths}

    def find_stale_constants(self, arguments: Arguments, constants: Arguments) -> list[str]:
        """The untraced arguments, such as a Series, with a length that the arrays have changed."""
        lengths = {old for old, new in self._pair_lengths(arguments) if old != new}
        return [name for name, x in constants.items() if lengths & set(getattr(x, "shape", ()))]

    def _pair_lengths(self, arguments: Arguments) -> list[tuple[int, int]]:
        return [
            pair
            for name in self.arrays.keys() & arguments.keys()
            for pair in zip(self.arrays[name].shape, np.shape(arguments[name]), strict=False)
        ]
