"""A stray index is refused however it is written, and valid indexing is let through."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

ROWS = 5
GOOD = np.array([0, 7, 3, 1, 2])


def model_of(pick):
    return jb.Model(
        prior={"a": dist.Normal(0, 1).expand(8)},
        likelihood={"y": lambda a, g: dist.Normal(jnp.sum(pick(a, g)), 1)},
    )


def check(model, g):
    build_log_density(model, {"y": 0.0, "g": g})


def scanned(step, rows):
    return lax.scan(lambda total, row: (total + step(row), None), 0.0, rows)[0]


def in_while(a, g):
    return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, a[g].sum()), (0, 0.0))[1]


def sum_while(step, is_running):
    """The total of `step(count)`, for as long as `is_running(count, total)`."""
    return lax.while_loop(
        lambda x: is_running(*x), lambda x: (x[0] + 1, x[1] + step(x[0])), (0, 0.0)
    )[1]


def sum_with_carried_arrays(a, g):
    def add(state):
        t, total, a, g = state
        return t + 1, total + a[g[t]], a, g

    return lax.while_loop(lambda x: x[0] < ROWS, add, (0, 0.0, a, g))[1]


def sum_with_data_count(step, g):
    return lax.fori_loop(0, jnp.sum(g > -5), lambda t, total: total + step(t), 0.0)


WAYS = {
    "brackets": lambda a, g: a[g],
    "columns": lambda a, g: jnp.stack([a, a])[:, g],
    "two axes": lambda a, g: jnp.tile(a, (ROWS, 1))[jnp.arange(ROWS), g],
    "one element": lambda a, g: a[g[3]],
    "take": lambda a, g: jnp.take(a, g),
    "take_along_axis": lambda a, g: jnp.take_along_axis(a, g, 0),
    "unsigned": lambda a, g: a[g.astype(jnp.uint8)],
    "segment_sum": lambda a, g: jax.ops.segment_sum(a[:ROWS], g, 8),
    "at.add": lambda a, g: a.at[g].add(1.0),
    "at.set": lambda a, g: a.at[g[3]].set(1.0),
    "dynamic_slice": lambda a, g: lax.dynamic_slice(a, [g[3]], [1]),
    "vmap": lambda a, g: jax.vmap(lambda k: a[k])(g),
    "vmap of both": lambda a, g: jax.vmap(lambda row, k: row[k])(jnp.tile(a, (ROWS, 1)), g),
    "jit": lambda a, g: jax.jit(lambda: a[g])(),
    "checkpoint": lambda a, g: jax.checkpoint(lambda a: a[g])(a),
    "scan": lambda a, g: scanned(lambda k: a[k], g),
    "scan of positions": lambda a, g: scanned(lambda t: a[g[t]], jnp.arange(ROWS)),
    "scan in scan": lambda a, g: scanned(lambda row: scanned(lambda k: a[k], row), g[None]),
    "fori_loop": lambda a, g: lax.fori_loop(0, ROWS, lambda t, total: total + a[g[t]], 0.0),
    "cond": lambda a, g: lax.cond(a[0] > 0, lambda: a[g], lambda: a[:ROWS]),
    "cond in scan": lambda a, g: scanned(lambda k: lax.cond(k != 0, lambda: a[k], lambda: 0.0), g),
    "while": in_while,
    "while with a counter": lambda a, g: sum_while(lambda t: a[g[t]], lambda t, _: t < ROWS),
    "while with carried arrays": sum_with_carried_arrays,
    "while with an early exit": lambda a, g: sum_while(
        lambda t: a[g[t]], lambda t, total: (t < ROWS) & (total < 9)
    ),
    "while until a total": lambda a, g: sum_while(lambda t: a[g[t]], lambda _, total: total < 9),
    "while test": lambda a, g: sum_while(lambda t: 1.0, lambda t, _: (t < ROWS) & (a[g[t]] < 9)),
    "fori_loop to a count in the data": lambda a, g: sum_with_data_count(lambda t: a[g[t]], g),
    "scatter in while": lambda a, g: sum_with_data_count(lambda t: a.at[g[t]].add(1.0).sum(), g),
    "while in scan": lambda a, g: scanned(
        lambda row: sum_with_data_count(lambda t: a[row[t]], row), g[None]
    ),
    "scan in while": lambda a, g: sum_with_data_count(
        lambda t: scanned(lambda k: a[k], g[t][None]), g
    ),
    "while in while": lambda a, g: sum_with_data_count(
        lambda s: sum_while(lambda t: a[g[t]], lambda t, _: t <= s), g
    ),
    "vmap of while": lambda a, g: jax.vmap(
        lambda count: sum_while(lambda t: a[g[t]], lambda t, _: t < count)
    )(jnp.array([2, ROWS])),
}


@pytest.mark.parametrize("way", WAYS)
def test_out_of_bounds_indices_are_rejected(way):
    model = model_of(WAYS[way])
    check(model, GOOD)
    for stray in (8, -1):
        with pytest.raises(jb.InputError, match=rf"is {stray}, but must be from 0 to 7") as error:
            check(model, np.where(np.arange(ROWS) == 3, stray, GOOD))
        assert "g[3]" in str(error.value) or "'g'" in str(error.value)


VALID = {
    "from the end": lambda a, g: a[-1] + a[np.array([0, -1])],
    "roll": lambda a, g: jnp.roll(a, g[0]) + jnp.roll(a, g[1]) + jnp.roll(a, -1),
    "clipped lag": lambda a, g: a[jnp.clip(g - 1, 0, 7)],
    "modulo": lambda a, g: a[g % 8] + jnp.take(a, g, mode="wrap"),
    "clip mode": lambda a, g: jnp.take(a, g, mode="clip") + a.at[g].get(mode="clip"),
    "fill value": lambda a, g: a.at[g].get(mode="fill", fill_value=0.0),
    "angles": lambda a, g: a[0] * jnp.where(g < 0, g + 4, g),
    "lag in a loop": lambda a, g: scanned(lambda t: a[t - 1], jnp.arange(8)),
    "guarded by cond": lambda a, g: scanned(
        lambda k: lax.cond((k >= 0) & (k < 8), lambda: a[k], lambda: 0.0), g
    ),
    "repeat": lambda a, g: jnp.repeat(a[:ROWS], (g > 5).astype(int), total_repeat_length=2),
    "nonzero": lambda a, g: a[jnp.nonzero(g >= 0, size=1)[0]],
    "sorted": lambda a, g: a[jnp.argsort(g)] + jnp.interp(g, jnp.arange(8.0), a) + jnp.median(g),
    "triangle": lambda a, g: jnp.zeros((3, 3)).at[jnp.tril_indices(3)].set(a[:6]),
    "while stops before the padding": lambda a, g: sum_while(
        lambda t: a[g[t + 3]], lambda t, _: (t < 2) & (g[t + 3] >= 0)
    ),
    "lag in a while loop": lambda a, g: sum_with_data_count(lambda t: a[t - 1], g),
    "ragged while under vmap": lambda a, g: jax.vmap(
        lambda start: sum_while(lambda t: a[start + t], lambda t, _: start + t < 8)
    )(g[3:]),
    "by a parameter": lambda a, g: a[jnp.argmax(a)],
}


@pytest.mark.parametrize("way", VALID)
def test_valid_indexing_raises_no_alarm(way):
    g = np.array([-1, 8, 20, 0, 3])
    np.testing.assert_array_equal(
        build_log_density(model_of(VALID[way]), {"y": 0.0, "g": g}).data["g"], g
    )


def test_the_message_names_the_row():
    with pytest.raises(jb.InputError, match=r"^g\[1\] is 8, but must be from 0 to 7"):
        check(model_of(WAYS["brackets"]), GOOD + 1)


def test_int32_overflow_index_raises_input_error():
    with pytest.raises(jb.InputError, match="4294967296"):
        check(model_of(WAYS["segment_sum"]), GOOD + 2**32)


@pytest.mark.parametrize("pick", [lambda a, g: a[8], lambda a, g: a[np.array([1, 8])]])
def test_out_of_bounds_literal_index_is_rejected(pick):
    with pytest.raises(jb.InputError, match="is 8"):
        check(model_of(pick), GOOD)


def test_loop_counter_beyond_the_array_raises_input_error():
    model = model_of(lambda a, g: lax.fori_loop(0, g, lambda t, total: total + a[t], 0.0))
    check(model, np.array(8))
    with pytest.raises(jb.InputError, match="is 8, but must be from 0 to 7"):
        check(model, np.array(9))


def test_a_window_must_fit():
    model = model_of(lambda a, g: lax.dynamic_slice(a, [g], [3]))
    check(model, np.array(5))
    with pytest.raises(jb.InputError, match="is 6, but must be from 0 to 5"):
        check(model, np.array(6))


def test_in_a_density():
    density = jb.Density(lambda a, data: -jnp.sum(a[data["rows"]["g"]] ** 2), init=np.zeros(8))
    build_log_density(density, {"rows": {"g": GOOD}})
    with pytest.raises(jb.InputError, match=r"rows\.g\[0\] is -1"):
        build_log_density(density, {"rows": {"g": GOOD - 1}})


def test_in_a_custom_distribution():
    model = jb.Model(
        prior={"a": dist.Normal(0, 1).expand(8)},
        likelihood={"y": lambda a, g: dist.Custom(lambda y: -((y - a[g]) ** 2))},
    )
    with pytest.raises(jb.InputError, match=r"g\[1\] is 8"):
        build_log_density(model, {"y": np.zeros(ROWS), "g": GOOD + 1})


def test_a_discrete_parameter_must_stay_within_what_it_indexes():
    model = jb.Model(
        prior={"a": dist.Normal(0, 1).expand(8), "k": lambda top: dist.DiscreteUniform(0, top)},
        likelihood={"y": lambda a, k: dist.Normal(a[k] - a[k - 1], 1)},
    )
    build_log_density(model, {"y": 0.0, "top": np.array(7)})
    with pytest.raises(jb.InputError, match=r"discrete parameters at an end.*is 8"):
        build_log_density(model, {"y": 0.0, "top": np.array(8)})
    with pytest.raises(jb.InputError, match="is 8"):
        build_log_density(model.replace(prior={"k": dist.Categorical(np.ones(9) / 9)}), {"y": 0.0})
    build_log_density(model.replace(prior={"k": dist.Poisson(1)}), {"y": 0.0})
