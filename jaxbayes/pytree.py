"""Frozen dataclasses that JAX can pass through `jit`, `vmap` and `grad`."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Mark a field as part of the tree's structure: hashable, and never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Subclasses are frozen dataclasses whose fields are the children of a pytree.

    JAX rebuilds a tree with placeholders for leaves, so rebuilding goes round `__init__`, which is
    then free to check and convert its arguments. A subclass that writes its own `__init__` stores
    its fields with `self._assign(...)`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A __repr__ that a base class has written by hand must not be overwritten.
        is_plain = cls.__repr__ is object.__repr__ or hasattr(cls.__repr__, "__wrapped__")
        has_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, init=not has_init, repr=is_plain)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(tree)
            return [values[name] for name in traced], tuple([values[name] for name in fixed])

        def unflatten(structure: tuple[Any, ...], children: Any) -> Pytree:
            tree = object.__new__(cls)
            vars(tree).update(zip(fixed + traced, (*structure, *children), strict=True))
            return tree

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def _assign(self, **fields: Any) -> None:
        vars(self).update(fields)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        for name in changes.keys() - self.__dataclass_fields__.keys():  # type: ignore[attr-defined]
            raise TypeError(f"{type(self).__name__} has no field {name!r}.")
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), **changes)
        return tree
