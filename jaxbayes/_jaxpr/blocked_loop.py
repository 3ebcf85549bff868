"""A loop with a dynamic trip count that an accelerator runs with few returns to the host."""

import functools
from collections.abc import Callable

from jax import lax

from jaxbayes._jaxpr.compilation import is_cpu_backend
from jaxbayes.arrays import Numbers

BLOCK_LENGTH = 4
"""The iterations between two reads by the host. The body is compiled once for each."""


def repeat_in_blocks[T](count: Numbers, body: Callable[[T], T], initial: T) -> T:
    """Apply `body` `count` times. `count` must not be batched, or `vmap` runs every branch.

    On an accelerator the host reads the predicate of a dynamic loop before each iteration, but it
    queues a loop of static length at once. So the iterations run in blocks of static length.
    """

    def repeat(count: Numbers, carry: T) -> T:
        return lax.fori_loop(0, count, lambda _, carry: body(carry), carry)

    if is_cpu_backend():
        return repeat(count, initial)
    block_count, remainder = lax.div(count, BLOCK_LENGTH), lax.rem(count, BLOCK_LENGTH)
    carry = lax.fori_loop(0, block_count, lambda _, carry: repeat(BLOCK_LENGTH, carry), initial)
    return lax.switch(remainder, [functools.partial(repeat, n) for n in range(BLOCK_LENGTH)], carry)
