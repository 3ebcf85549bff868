"""A label picks its own element, whichever other labels happen to occur."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

LEAGUE = jb.Model(
    prior={"skill": dist.Normal(0, 1)},
    likelihood={"gap": lambda skill, home, away: dist.Normal(skill[home] - skill[away], 1e-9)},
    dims={"skill": "home"},
    groups=["home", "away"],
)
GAMES = {"home": ["A", "B", "C"], "away": ["B", "C", "D"], "gap": [-1.0, -2, -4]}
SKILL = np.array([1.0, 2, 4, 8])
LEVELS = jb.Model({"b": dist.Flat()}, {"y": lambda b, u, g: dist.Normal(b * u[g], 1)}, groups="g")


def test_groups_that_pick_from_one_array_share_their_labels():
    actual = jb.log_likelihood(LEAGUE, GAMES, at={"skill": SKILL})
    assert actual == pytest.approx(3 * stats.norm.logpdf(0, 0, 1e-9))


@pytest.mark.parametrize("dim", ["home", "team"])
def test_the_coords_of_the_array_code_its_groups(dim):
    target = build_log_density(LEAGUE.replace(dims={"skill": dim}), GAMES, {dim: list("DCBA")})
    assert target.data["home"].tolist() == [3, 2, 1]
    assert target.data["away"].tolist() == [2, 1, 0]


def test_coords_that_disagree_are_rejected():
    with pytest.raises(jb.InputError, match="their coords differ"):
        build_log_density(LEAGUE, GAMES, {"home": list("ABCD"), "away": list("DCBA")})


def test_a_dim_may_give_other_names_to_the_labels():
    model = LEVELS.replace(dims={"u": "town"})
    target = build_log_density(
        model, {"g": [7, 3], "u": [0.0, 1], "y": [0.0, 0]}, {"town": ["Ely", "Rye"]}
    )
    assert target.data["g"].tolist() == [1, 0]


def test_shared_labels_grow_together():
    draws = jb.Draws.from_target(build_log_density(LEAGUE, GAMES), {"skill": SKILL[None, None]})
    new = draws.predict({"home": ["D", "A"], "away": ["A", "E"]}, seed=0, new_groups=True)
    assert_allclose(new["gap"][0, 0], [7, 1 - new["skill"][0, 0, 4]], atol=1e-6)


def test_an_array_with_room_for_absent_labels_needs_coords():
    data = {"g": [0, 2], "u": [10.0, 11, 12], "y": [0.0, 0]}
    with pytest.raises(jb.InputError, match="2 distinct labels, but picks from 3"):
        build_log_density(LEVELS, data)
    assert build_log_density(LEVELS, data, {"g": range(3)}).data["g"].tolist() == [0, 2]


DAYS = [datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)]


@pytest.mark.parametrize(
    "labels", [DAYS, pl.Series(DAYS), np.array(DAYS, "M8[ns]"), pd.cut([5, 1], [0, 2, 6])]
)
def test_labels_are_known_again_after_saving(labels, tmp_path):
    target = build_log_density(LEVELS, {"g": labels, "u": [0.0, 1000], "y": [0.0, 0]})
    jb.Draws.from_target(target, {"b": np.ones((1, 1))}).save(tmp_path / "draws.nc")
    new = jb.load(tmp_path / "draws.nc", LEVELS).predict({"g": labels, "u": [0.0, 1000]}, seed=0)
    assert_allclose(new["y"][0, 0], [1000, 0], atol=5)


RATINGS = jb.Model(
    {"cuts": dist.Ordered(dist.Normal(0, 1).expand(2))},
    {"y": lambda cuts: dist.OrderedLogistic(0, cuts)},
    groups="y",
)


def test_an_observed_category_that_never_occurs_does_not_shift_the_others():
    with pytest.raises(jb.InputError, match="2 distinct labels, but picks from 3"):
        build_log_density(RATINGS, {"y": [1, 3, 3]})
    target = build_log_density(RATINGS, {"y": [1, 3, 3]}, {"y": [1, 2, 3]})
    assert target.data["y"].tolist() == [0, 2, 2]
    draws = jb.Draws.from_target(target, {"cuts": np.array([[[-99.0, -98]]])})
    assert draws.predict(pd.DataFrame({"id": [1, 2]}), seed=0)["y"].tolist() == [[[2, 2]]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": ["east", "east "]}, "differ only in spaces"),
        ({"u": [1.0]}, "picks from 1 values. Give a value for each"),
        ({"u": pd.Series({"west": 1, "north": 2})}, "but lacks east"),
    ],
)
def test_labels_that_do_not_fit(changes, message):
    with pytest.raises(jb.InputError, match=message):
        build_log_density(LEVELS, {"g": ["east", "west"], "u": [0.0, 1], "y": [0.0, 0]} | changes)


def test_coords_may_stop_short_of_those_that_they_share():
    games = {"home": ["A", "D"], "away": ["B", "A"], "gap": [-1.0, 7]}
    target = build_log_density(LEAGUE, games, {"home": list("ABCD"), "away": list("AB")})
    new = jb.Draws.from_target(target, {"skill": SKILL[None, None]}).predict(games, seed=0)
    assert_allclose(new["gap"][0, 0], [-1, 7], atol=1e-6)


def roomy(prior, pick=lambda z, s, g: (s * z)[g]):
    return jb.Model(
        {"z": prior, "s": dist.HalfNormal(1)},
        {"y": lambda z, s, g: dist.Normal(pick(z, s, g), 1)},
        groups="g",
    )


SUBSET = {"g": ["b", "d"], "y": [0.0, 0]}


def test_exchangeable_effects_may_have_unused_elements_until_they_are_given_values():
    model = roomy(dist.Normal(0, 1).expand(4))
    actual = jb.log_likelihood(model, SUBSET, at={"z": 0, "s": 1})
    assert actual == pytest.approx(2 * stats.norm.logpdf(0))
    with pytest.raises(jb.InputError, match="2 distinct labels, but picks from 4"):
        jb.log_likelihood(model, SUBSET, at={"z": SKILL, "s": 1})


@pytest.mark.parametrize(
    "model",
    [
        roomy(dist.Normal(SKILL, 1)),
        roomy(dist.Ordered(dist.Normal(0, 1).expand(4))),
        roomy(dist.Normal(0, 1).expand(4), lambda z, s, g: z.cumsum()[g]),
        roomy(dist.Normal(0, 1).expand(4), lambda z, s, g: (z + SKILL)[g]),
        roomy(dist.Normal(0, 1).expand(3), lambda z, s, g: jnp.append(0, z)[g]),
    ],
)
def test_distinguishable_elements_may_not_be_unused_unless_the_labels_are_positions(model):
    with pytest.raises(jb.InputError, match="2 distinct labels, but picks from 4"):
        build_log_density(model, SUBSET)
    assert build_log_density(model, SUBSET | {"g": [1, 0]}).data["g"].tolist() == [1, 0]


@pytest.mark.parametrize("pad", [lambda z: jnp.append(z, 0), lambda z: jnp.pad(z, (0, 2))])
def test_effects_may_be_padded_at_the_end(pad):
    model = roomy(dist.Normal(0, 1).expand(2), lambda z, s, g: pad(z)[g])
    actual = jb.log_likelihood(model, SUBSET, at={"z": [1, 2], "s": 1})
    assert actual == pytest.approx(stats.norm.logpdf([1, 2]).sum())


def test_effects_that_are_also_observed_by_position_have_no_unused_elements():
    model = roomy(dist.Normal(0, 1).expand(4)).replace(
        likelihood={"u": lambda z: dist.Normal(z, 1)}
    )
    with pytest.raises(jb.InputError, match="2 distinct labels, but picks from 4"):
        build_log_density(model, SUBSET | {"u": SKILL})


def test_segment_sum_allows_unused_indices():
    model = roomy(dist.Flat(), lambda z, s, g: jax.ops.segment_sum(z * jnp.ones(2), g, 9)[g])
    actual = jb.log_likelihood(model, SUBSET, at={"z": 2, "s": 1})
    assert actual == pytest.approx(2 * stats.norm.logpdf(2))
