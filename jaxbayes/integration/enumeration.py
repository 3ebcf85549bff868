"""Every joint value of a model's discrete parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import supports
from jaxbayes._jaxpr.flat import FlatJaxpr, bind_inputs, trace_function
from jaxbayes.errors import InputError
from jaxbayes.model import LogDensity


def enumerate_configurations(target: LogDensity, max_count: int) -> dict[str, np.ndarray]:
    """The discrete parameters, with a row for each joint value, of which there may be `max_count`.

    The range of one may depend on the data and on other discrete parameters.
    """
    program = target.program
    rows: dict[str, np.ndarray] = {}
    discrete = [n for n in target.model.entries if n in program.discrete]
    count = 1
    for name in discrete:
        flat = program.get_or_build(("range", name), lambda name=name: _trace_bounds(target, name))  # type: ignore[misc]

        def compute_bounds(values: Any, flat: FlatJaxpr = flat) -> Any:
            known = {flat.inputs[0][other]: x for other, x in values.items()}
            return flat.evaluate(
                flat.outputs, known | bind_inputs(flat.inputs[1], target.arguments)
            )

        shape = program.variables[name].shape
        bounds = np.asarray(jax.vmap(compute_bounds, axis_size=count)(rows), np.float64).reshape(
            count, 2, -1
        )
        low, lengths = bounds[:, 0], np.maximum(bounds[:, 1] - bounds[:, 0] + 1, 0)
        if not np.isfinite(lengths).all():
            raise InputError(
                f"Quadrature sums over finite ranges, but {name!r} has infinitely many values. "
                f"Bound it with dist.Truncated, or use jb.sample."
            )
        with np.errstate(over="ignore"):
            if (total := lengths.prod(1).sum()) > max_count:
                raise InputError(
                    f"With {name!r}, the discrete parameters have {total:.3g} joint values, but "
                    f"quadrature sums over at most {max_count:,} for this model. Use jb.sample."
                )
        count, repeats = int(total), lengths.prod(1).astype(int)
        parent = np.repeat(np.arange(len(low)), repeats)
        rank = np.arange(count) - np.searchsorted(parent, parent)
        # The elements are the digits of the rank, each in the base that is its own length.
        bases = lengths[parent].astype(int)
        digits = rank[:, None] // (np.cumprod(bases, 1) // bases) % bases
        rows = {other: x[parent] for other, x in rows.items()}
        rows[name] = (low[parent] + digits).astype(int).reshape(count, *shape)
    return rows


def _trace_bounds(target: LogDensity, name: str) -> FlatJaxpr:
    program = target.program

    def compute_bounds(values: Any, data: Any) -> jax.Array:
        support = program.trace_constrained(values, data).distributions[name].support
        if not isinstance(support, supports.IntegerInterval):
            raise InputError(f"Quadrature cannot sum over {name!r}, which is {support}.")
        shape = program.variables[name].shape
        return jnp.stack([jnp.broadcast_to(end, shape) for end in (support.low, support.high)])

    flat = trace_function(compute_bounds, program.parameter_shapes, target.arguments)
    if flat.outputs in flat.get_dependents(flat.inputs[0][n] for n in program.get_slices()):
        raise InputError(f"The range of {name!r} depends on a continuous parameter. Use jb.sample.")
    return flat
