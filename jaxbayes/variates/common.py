"""What the samplers for a user's own density share."""

import enum
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxbayes import special
from jaxbayes.arrays import (
    Numbers,
    Shape,
    get_epsilon,
    get_max_float,
    get_namespace,
    get_real_dtype,
    is_traced,
)
from jaxbayes.errors import InputError
from jaxbayes.supports import Interval

type LogProb = Callable[[Numbers], Numbers]

# A function of more operations than this, or with larger arrays inside, is worth compiling.
FEW_OPERATIONS = 32
SMALL_ARRAY = 2**21


class Status(enum.IntEnum):
    """How a sampler's set-up ended. Unless it is `OK`, the draws are NaN."""

    OK = 0
    NO_MASS = 1
    NOT_A_NUMBER = 2
    IMPROPER = 3
    NOT_LOG_CONCAVE = 4
    UNRESOLVED = 5
    BROKEN_ENVELOPE = 6


def first_failure(*checks: tuple[Numbers, Status]) -> Numbers:
    """The status of the first check whose condition holds."""
    status: Numbers = int(Status.OK)
    for has_failed, failure in reversed(checks):
        status = special.where(has_failed, int(failure), status)
    return status


def host_or_jit[F: Callable[..., Any]](function: F) -> F:
    """Run in NumPy on concrete arguments: a set-up takes a millisecond, but a second to compile."""
    traced = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
            if is_traced(arguments):
                return traced(*arguments)
            return function(*jax.device_get(arguments))

    return cast(F, call)


def scalar_valued(function: LogProb) -> LogProb:
    """The user's function, held to one real number for each value."""

    def checked(x: Numbers) -> Numbers:
        value = jnp.asarray(function(x), float)
        if value.size != 1:
            raise InputError(
                f"The function must give one number for one value, not an array of shape "
                f"{value.shape}. Sum over the observations."
            )
        return value.reshape(())

    return checked


def over_points(function: Callable[..., Any], shape: Shape) -> Callable[..., Any]:
    """Map a function over the first axis of arrays of this shape, or concrete ones of any length.

    The function is traced anew, so it never sees stale values of what it closes over. A short one
    then runs an operation at a time, which takes less than compiling it would.
    """
    points = jax.ShapeDtypeStruct(shape, get_real_dtype())
    try:
        program = jax.make_jaxpr(jax.vmap(function))(points)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise InputError(
            "The function cannot be traced by JAX. Write it with jax.numpy in place of NumPy, "
            "SciPy or math, and with jnp.where in place of if."
        ) from error
    widest = max((getattr(v.aval, "size", 0) for e in program.eqns for v in e.outvars), default=0)
    run: Callable[..., Any] = jaxpr_as_fun(program)
    if widest > SMALL_ARRAY:
        rows = max(shape[0] * SMALL_ARRAY // widest, 1)
        run = jax.jit(lambda x: jax.tree.leaves(jax.lax.map(function, x, batch_size=rows)))
    elif len(program.eqns) > FEW_OPERATIONS:
        run = jax.jit(run)

    def evaluate(x: Numbers) -> Any:
        if len(x) == shape[0]:
            results = run(x)
            return results[0] if len(results) == 1 else tuple(results)
        filled = np.resize(x, (-(-len(x) // shape[0]), *shape))
        parts = [evaluate(part) for part in filled]
        return get_namespace(parts).concatenate(parts)[: len(x)]

    return evaluate


def repeat[State](step: Callable[[State], State], state: Any) -> State:
    """Step until `state.is_done`: in Python on concrete values, and in one loop under tracing."""
    while not is_traced(state):
        if state.is_done:
            return state
        state = step(state)
    return jax.lax.while_loop(lambda state: ~state.is_done, step, state)


def reach(support: Interval) -> tuple[Numbers, Numbers]:
    """The stretch of `support.spread` within which a density is examined.

    Towards infinity it stops where a cube still does not overflow. Towards a finite end it stops
    where the distance from that end still has a few digits.
    """
    xp = get_namespace(support)
    low, high = xp.asarray(support.low, float), xp.asarray(support.high, float)
    far, digits = get_max_float() ** 0.33, get_epsilon() ** 0.8

    def gap(end: Numbers) -> Numbers:
        return xp.clip(abs(end) * digits, 1 / far, (high - low) * 1e-4)

    first = xp.where(xp.isinf(low), -far, low + gap(low))
    last = xp.where(xp.isinf(high), far, high - gap(high))
    return support.unspread(first), support.unspread(last)


def first_grid(support: Interval, count: int) -> jax.Array:
    """Points across `reach`, closest together at ordinary magnitudes."""
    xp = get_namespace(support)
    start, end = reach(support)
    return xp.sinh(xp.linspace(xp.arcsinh(start), xp.arcsinh(end), count))
