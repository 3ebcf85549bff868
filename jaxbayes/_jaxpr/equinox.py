"""What the jaxpr passes know about Equinox, on which diffrax is built. It is never imported."""

import inspect
from collections.abc import Hashable
from pathlib import PurePath
from typing import Any

from jax.extend import core

from jaxbayes._jaxpr.flat import Node, Operation

_CHECK_FILE = "/equinox/_errors.py"
_WRAPPER_FILE = "/equinox/_ad.py"
"""Defines `filter_custom_jvp` and `filter_custom_vjp`, which hide the location of a rule."""
_TRUSTED_FILES = (_CHECK_FILE, "/equinox/internal/", "/lineax/_norm.py")


def is_trusted_rule(equation: core.JaxprEqn) -> bool:
    """Whether a custom derivative is a library rule that follows from the primal jaxpr alone."""
    name, _, location = equation.params["call_jaxpr"].debug_info.func_src_info.partition(" at ")
    if _WRAPPER_FILE in _as_posix(location):
        if name == "_nondifferentiable":
            return True
        location = get_caller_file(equation)
    return any(file in _as_posix(location) for file in _TRUSTED_FILES)


def is_library_code(equation: core.JaxprEqn) -> bool:
    """Whether an equation was written in Equinox or in one of the solvers that are built on it."""
    packages = ("equinox", "diffrax", "optimistix", "lineax")
    return any(f"-packages/{name}/" in get_caller_file(equation) for name in packages)


def get_caller_file(equation: core.JaxprEqn) -> str:
    """The innermost file in an equation's traceback, outside JAX and Equinox's wrappers."""
    traceback = equation.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    files = (_as_posix(frame.file_name) for frame in frames)
    return next((x for x in files if "/jax/" not in x and _WRAPPER_FILE not in x), "")


def get_callback_key(callback: Any) -> Hashable:
    """`error_if` defines new callbacks on each trace, which differ only in their messages."""
    function = getattr(callback, "callback_func", None)
    if not inspect.isfunction(function) or function.__module__ != "equinox._errors":
        return callback
    return function.__code__, tuple(inspect.getclosurevars(function).nonlocals.get("msgs", ()))


def get_failure_predicate(operation: Operation) -> Node | None:
    """The `pred` of an `error_if`, before it is reduced over `vmap` axes; otherwise `None`.

    Such an operation returns its leading operands unless an element of `pred` is true.
    """
    if operation.name != "custom_jvp_call":
        return None
    rest = operation.inputs[len(operation.outputs) :]
    reduced = [node for node in rest if node.primitive_name == "unvmap_any"]
    if len(reduced) != 1 or not get_caller_file(operation.equation).endswith(_CHECK_FILE):
        return None
    return reduced[0].operands[0]


def _as_posix(path: str) -> str:
    return PurePath(path).as_posix()
