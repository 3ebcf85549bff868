"""The package's keys give uniform bits, and streams that are independent of each other."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import random

COUNT, LEVEL = 2**15, 1e-5


@pytest.fixture(scope="module", params=["zero", "seeded"])
def streams(request):
    """64-bit words by each route from one key, even the worst-looking key."""
    return jax.device_get(
        _streams(np.zeros(2, np.uint32) if request.param == "zero" else random.generate_key_data(0))
    )


@jax.jit
def _streams(words):
    key, numbers = random.wrap_key_data(words), jnp.arange(COUNT, dtype=jnp.uint32)
    first = jax.vmap(lambda key: jax.random.bits(key, (), jnp.uint64))
    children = jax.random.split(key, COUNT)
    folded = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    chain = jax.lax.scan(lambda key, _: tuple(jax.random.split(key)), key, length=COUNT)[1]
    return {
        "bits": jax.random.bits(key, (COUNT,), jnp.uint64),
        "split": first(children),
        "fold_in": first(folded),
        "split of split": first(jax.vmap(lambda key: jax.random.split(key)[1])(children)),
        "chain of splits": first(jax.vmap(jax.random.fold_in)(chain, numbers)),
        "nearby keys": first(
            random.wrap_key_data(words + jnp.stack([0 * numbers, numbers + 1], 1))
        ),
    }


def test_no_word_repeats(streams):
    words = np.concatenate(list(streams.values()))
    assert len(np.unique(words)) == len(words)


def test_every_byte_is_uniform(streams):
    for words in streams.values():
        for byte in words.view(np.uint8).reshape(COUNT, 8).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > LEVEL


def test_streams_are_independent_of_each_other_and_of_their_past(streams):
    pairs = [*itertools.combinations(streams.values(), 2)]
    pairs += [(words[lag:], words[:-lag]) for words in streams.values() for lag in (1, 2)]
    for (a, b), shift in itertools.product(pairs, np.uint64([0, 60])):
        cells = (16 * (a >> shift & 15) + (b >> shift & 15)).astype(int)
        assert stats.chisquare(np.bincount(cells, minlength=256)).pvalue > LEVEL


def test_the_mixer_is_that_of_splitmix64():
    """The first output of the reference generator from a state of zero."""
    assert random._mix(np.array([random.GOLDEN])).tolist() == [0xE220A8397B1DCDAF]


def test_jax_draws_from_the_key():
    @jax.jit
    def draws(key):
        shape = (5000,)
        single = jax.random.uniform(key, shape, jnp.float32)
        return single, jax.random.normal(key, shape), jax.random.randint(key, shape, 0, 7)

    single, normal, integers = jax.device_get(draws(random.key(1)))
    assert stats.kstest(single, "uniform").pvalue > LEVEL
    assert stats.kstest(normal, "norm").pvalue > LEVEL
    assert stats.chisquare(np.bincount(integers)).pvalue > LEVEL


def test_seeds_and_paths_give_their_own_words():
    paths = [(0,), (1,), (0, 0), (0, 1), (0, 0, 0), (2**70,)]
    assert len({random.generate_key_data(*path).tobytes() for path in paths}) == len(paths)
    np.testing.assert_array_equal(random.generate_key_data(5), random.generate_key_data(np.int8(5)))
    for seed in (-1, 0.5, None, True):
        with pytest.raises(jb.InputError, match="seed must be an integer"):
            random.key(seed)


def test_a_custom_sampler_may_use_all_of_jax_random():
    law = dist.Custom(
        lambda k: 0.0 * k,
        dist.Poisson(1).support,
        sample=lambda key, shape: jax.random.poisson(key, 3.0, shape),
    )
    assert np.mean(law.sample(random.key(0), 10_000)) == pytest.approx(3, abs=4 * 0.03**0.5 / 10)
