"""Random keys that are quick to compile and to run.

`key(seed)` is an ordinary JAX key, so `jax.random` takes it. Its bits are those of SplitMix64
(Steele, Lea and Flood 2014): a counter passed through a mixing function, here once more to keep the
streams of different keys apart. That takes a few instructions, where threefry takes a hundred.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl

from jaxbayes.errors import validate_integer

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
KEY_BYTES = 8


def _mix(z: Any) -> Any:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _join_words(words: Array) -> Array:
    return words[0].astype(jnp.uint64) << np.uint64(32) | words[1].astype(jnp.uint64)


def _split_words(state: Array) -> Array:
    shifts = np.uint64(32) - np.uint64(32) * lax.broadcasted_iota(
        jnp.uint64, (*state.shape, 2), state.ndim
    )
    words = (state[..., None] >> shifts).astype(jnp.uint32)
    # Older compilers never finish with a chain of keys that they are allowed to fuse.
    return lax.optimization_barrier(words) if jax.__version_info__ < (0, 12) else words


def _hash(words: Array, counter: Array, purpose: int) -> Array:
    """Bits, splits and folds of one key come from counters that cannot meet."""
    state = _join_words(words)
    with np.errstate(over="ignore"):
        offset = GOLDEN * (counter + np.uint64(purpose << 62))
    return _mix(_mix(state + offset) ^ state)


def _build_counters(shape: tuple[int, ...]) -> Any:
    """A few are constants, so that the work on them is done while tracing."""
    size = math.prod(shape)
    counters = np.arange(size, dtype=np.uint64) if size <= 256 else lax.iota(jnp.uint64, size)
    return counters.reshape(shape)


def _generate_bits(words: Array, width: int, shape: tuple[int, ...]) -> Array:
    return (_hash(words, _build_counters(shape), 1) >> np.uint64(64 - width)).astype(f"uint{width}")


SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _split_words(seed.astype(jnp.uint64)),
    split=lambda words, shape: _split_words(_hash(words, _build_counters(shape), 2)),
    random_bits=_generate_bits,
    fold_in=lambda words, number: _split_words(_hash(words, jnp.asarray(number, jnp.uint64), 3)),
    name="splitmix64",
    tag="mix",
)


def generate_key_data(seed: int, *path: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """The contents of independent keys for a seed, made without compiling anything.

    Each `path` of integers gives another stream. Pass the words into a compiled function, and turn
    them into keys there with `wrap`.
    """
    sequence = np.random.SeedSequence(validate_integer("seed", seed, minimum=0), spawn_key=path)
    return sequence.generate_state(2 * math.prod(shape)).reshape(*shape, 2)


def wrap_key_data(words: Any) -> Array:
    """Keys from their contents. Without 64-bit integers they are Philox keys, of the same size."""
    return jax.random.wrap_key_data(
        words, impl=SPLITMIX if jax.config.jax_enable_x64 else "philox4x32"
    )


def describe_key() -> jax.ShapeDtypeStruct:
    """The abstract value of one key, for tracing."""
    return jax.eval_shape(wrap_key_data, np.zeros(2, np.uint32))


def convert_to_threefry(key: Array) -> Array:
    """A key of JAX's usual kind, for a user's function: `jax.random.poisson` takes no other."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def key(seed: int) -> Array:
    """The key for a seed."""
    return wrap_key_data(generate_key_data(seed))
