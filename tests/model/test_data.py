"""Data as users hold it gives the result of clean arrays, or a message that names the cause."""

import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax import lax
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density

Y, X, G = np.array([1.0, 0.0, 3.0]), np.array([2.0, 5.0, 1.0]), np.array([1, 0, 1])
CLEAN, AT = {"y": Y, "x": X, "g": G}, {"a": np.array([0.3, -0.7]), "b": 0.25}
PRIOR = {"a": dist.Normal(0, 1).expand(2), "b": dist.Normal(0, 1)}
LINE = jb.Model(PRIOR, {"y": lambda a, b, x, g: dist.Normal(a[g] + b * x, 1)})
EXPECTED = stats.norm.logpdf(Y, AT["a"][G] + 0.25 * X).sum()
GROUPED = jb.Model(
    prior={"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)},
    likelihood=LINE.likelihood,
    dims={"a": "g"},
    groups="g",
)

HOLDERS = {
    "list": lambda x: x.tolist(),
    "tuple": lambda x: tuple(x.tolist()),
    "float": lambda x: x.astype(float),
    "float32": lambda x: x.astype(np.float32),
    "int8": lambda x: x.astype(np.int8),
    "uint8": lambda x: x.astype(np.uint8),
    "uint64": lambda x: x.astype(np.uint64),
    "big-endian": lambda x: x.astype(">f8"),
    "strided": lambda x: np.repeat(x, 2)[::2],
    "objects": lambda x: x.astype(object),
    "decimals": lambda x: [decimal.Decimal(int(each)) for each in x],
    "masked": np.ma.masked_invalid,
    "jax": jnp.asarray,
    "odd index": lambda x: pd.Series(x, index=[7, 3, 5]),
    "repeated index": lambda x: pd.Series(x, index=["u", "u", "v"]),
    "Int64": lambda x: pd.Series(x, dtype="Int64"),
    "Float32": lambda x: pd.Series(x, dtype="Float32"),
    "categorical": lambda x: pd.Series(x, dtype="category"),
    "pandas index": pd.Index,
    "polars": pl.Series,
    "polars UInt16": lambda x: pl.Series(x).cast(pl.UInt16),
}


def value(model, data, at=AT):
    return jb.log_likelihood(model, data, at=at)


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_holder_of_columns(holder):
    data = {name: HOLDERS[holder](x) for name, x in CLEAN.items()}
    assert value(LINE, data) == pytest.approx(EXPECTED, rel=1e-14)


@pytest.mark.parametrize(
    "frame",
    [
        lambda data: pd.DataFrame(data, index=[7, 3, 5]),
        lambda data: pd.DataFrame(data).convert_dtypes(),
        pl.DataFrame,
    ],
)
def test_frames_with_unused_columns(frame):
    data = frame(CLEAN | {"note": ["u", None, "w"], "gaps": [1.0, np.nan, 2.0]})
    assert value(LINE, data) == pytest.approx(EXPECTED, rel=1e-14)


def test_arrow():
    table = pa.table(CLEAN | {"note": ["u", None, "w"]})
    for data in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert value(LINE, data) == pytest.approx(EXPECTED, rel=1e-14)
    with pytest.raises(jb.InputError, match=r"x\[1\] is missing"):
        build_log_density(LINE, CLEAN | {"x": pd.Series([1, None, 2], dtype="int64[pyarrow]")})


def test_matrices():
    model = jb.Model(PRIOR, {"y": lambda a, X: dist.Normal(X @ a, 1)})
    matrix = np.stack([X, G], 1)
    for held in (
        matrix.tolist(),
        np.asfortranarray(matrix),
        pd.DataFrame({"x": X, "g": G.astype(bool)}),
        pl.DataFrame({"x": X, "g": G}),
        pd.Series(list(matrix)),
    ):
        expected = stats.norm.logpdf(Y, matrix @ AT["a"]).sum()
        assert value(model, {"y": Y, "X": held}) == pytest.approx(expected)
    with pytest.raises(jb.InputError, match="'X' is not a rectangular"):
        build_log_density(model, {"y": Y, "X": [[1, 2], [3], [4, 5]]})


FLAG, OTHER = np.array([True, False, True]), np.array([True, True, False])
TIMES = np.array([1_700_000_001, 1_700_000_002, 1_700_000_004])
ARITHMETIC = {
    "sum of flags": (lambda b, u, v: b * (u + v), FLAG, OTHER, [0.5, 0.25, 0.25]),
    "difference of flags": (lambda b, u, v: b * (u - v), FLAG, OTHER, [0, -0.25, 0.25]),
    "centred flag": (lambda b, u, v: u - u.mean(), FLAG, OTHER, [1 / 3, -2 / 3, 1 / 3]),
    "logic": (lambda b, u, v: b * (~u | v), FLAG, OTHER, [0.25, 0.25, 0]),
    "negated integers": (lambda b, u, v: jnp.where(~u, b, 0), 1 * FLAG, X, [0, 0.25, 0]),
    "negated floats": (lambda b, u, v: jnp.where(~u, b, 0), 1.0 * FLAG, X, [0, 0.25, 0]),
    "cubed timestamps": (lambda b, u, v: u**3 / 1e27, TIMES, X, (TIMES / 1e9) ** 3),
    "timestamps": (lambda b, u, v: u - 1.7e9, TIMES + 0.5, X, [1.5, 2.5, 4.5]),
    "beyond int64": (lambda b, u, v: u / 2.0**63, np.full(3, 2**63, np.uint64), X, [1, 1, 1]),
    "small integers": (lambda b, u, v: (u + v) / 100, *np.full((2, 3), 100, np.int8), [2, 2, 2]),
    "unsigned": (lambda b, u, v: u - v, np.uint8([1, 2, 3]), np.uint8([2, 2, 2]), [-1, 0, 1]),
    "reciprocal": (lambda b, u, v: u**-1 * jnp.ones(2)[v], [1, 2, 4], G, [1, 0.5, 0.25]),
    "filled": (lambda b, u, v: jnp.full_like(u, b), [1, 2, 4], X, [0.25, 0.25, 0.25]),
    "two float indices": (lambda b, u, v: jnp.eye(2)[u, v], 1.0 * G, [1.0, 1, 0], [1, 0, 0]),
    "carried": (
        lambda b, u, v: lax.scan(lambda last, x: (b * x, last), u[0], u)[1],
        [4, 8, 2],
        X,
        [4, 1, 2],
    ),
}


@pytest.mark.parametrize("case", ARITHMETIC)
def test_arithmetic_does_not_depend_on_the_dtype(case):
    mean, u, v, expected = ARITHMETIC[case]
    model = jb.Model({"b": PRIOR["b"]}, {"y": lambda mu: dist.Normal(mu, 1)}, {"mu": mean})
    actual = value(model, {"y": Y, "u": u, "v": v}, {"b": 0.25})
    assert actual == pytest.approx(stats.norm.logpdf(Y, expected).sum(), rel=1e-13)


def test_only_an_index_must_stay_whole():
    floats = {name: x.astype(float) for name, x in CLEAN.items()}
    assert build_log_density(LINE, floats).program is build_log_density(LINE, CLEAN).program
    np.testing.assert_array_equal(
        build_log_density(LINE, floats | {"x": X + 0.5}).data["x"], X + 0.5
    )
    for model in (LINE, LINE.replace()):
        with pytest.raises(jb.InputError, match=r"g\[2\] is 0.5, but must be a whole number"):
            build_log_density(model, floats | {"g": [1, 0, 0.5]})


def test_a_boolean_index_is_rejected_as_it_may_be_a_mask():
    with pytest.raises(jb.InputError, match=r"'y' failed: it indexes with booleans.*astype"):
        build_log_density(LINE, CLEAN | {"g": FLAG})
    assert value(GROUPED, CLEAN | {"g": FLAG}) == pytest.approx(EXPECTED)


@pytest.mark.parametrize("y", [FLAG, pd.Series(FLAG, dtype="boolean"), [1.0, 0.0, 1.0]])
def test_binary_observations(y):
    coin = jb.Model({"p": dist.Beta(1, 1)}, {"y": lambda p: dist.Bernoulli(p)})
    assert value(coin, {"y": y}, {"p": 0.2}) == pytest.approx(np.log(0.2 * 0.8 * 0.2))


def test_python_integers_are_static_unless_observed():
    model = jb.Model(
        prior={"p": lambda J: dist.Beta(1, 1).expand(J)},
        likelihood={"k": lambda p, n: dist.Binomial(n, p[0])},
    )
    target = build_log_density(model, {"J": 3, "n": np.int32(9), "k": 6})
    assert target.program.variables["p"].shape == (3,)
    assert build_log_density(model, {"J": 3, "n": 9, "k": 2}).program is target.program
    assert build_log_density(model, {"J": 4, "n": 9, "k": 6}).program.variables["p"].shape == (4,)
    with pytest.raises(jb.InputError, match=r"k is 10, but must be"):
        build_log_density(model, {"J": 3, "n": 9, "k": 10})


GAPS = [
    [1, np.nan, 0],
    [1, None, 0],
    np.ma.masked_equal([1, 9, 0], 9),
    pd.Series([1, pd.NA, 0], dtype="Int64"),
    pd.Series([True, pd.NA, False], dtype="boolean"),
    pd.Series([1, None, 0], dtype="category"),
    pl.Series([1, None, 0]),
    pl.Series([True, None, False]),
]


@pytest.mark.parametrize("gap", GAPS)
def test_missing_values_are_located(gap):
    for model, name in ((LINE, "y"), (LINE, "x"), (LINE, "g"), (GROUPED, "g")):
        with pytest.raises(jb.InputError, match=rf"{name}\[1\] is missing"):
            build_log_density(model, CLEAN | {name: gap})


def test_masked_observations():
    model = jb.Model(PRIOR, {"y": lambda b, seen: dist.Masked(dist.Normal(b, 1), seen)})
    actual = value(model, {"y": [1, np.nan, 3], "seen": FLAG})
    assert actual == pytest.approx(stats.norm.logpdf([1, 3], 0.25).sum())
    with pytest.raises(jb.InputError, match=r"y\[1\] is nan"):
        build_log_density(model, {"y": [1, np.nan, 3], "seen": OTHER})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (["u", "v", "w"], r"'x' must hold real numbers, but holds 'u'.*groups="),
        (["1", "2", "3"], "must hold real numbers"),
        (pd.date_range("2020-01-01", periods=3), "2020-01-01.*days"),
        (X * 1j, "must hold real numbers"),
    ],
)
def test_what_is_not_numbers(x, message):
    with pytest.raises(jb.InputError, match=message):
        build_log_density(LINE, CLEAN | {"x": x})


def test_observations_never_broadcast_up():
    with pytest.raises(jb.InputError, match=r"\(3, 1\).*\(3,\)"):
        build_log_density(LINE, CLEAN | {"y": Y[:, None]})
    with pytest.raises(jb.InputError, match=r"\(3,\).*\(3, 3\)"):
        build_log_density(LINE, CLEAN | {"x": X[:, None]})
    with pytest.raises(jb.InputError, match=r"shape \(\).*\(3,\)"):
        build_log_density(LINE, CLEAN | {"y": 1.0})
    assert value(LINE, CLEAN | {"y": [Y, Y]}) == pytest.approx(2 * EXPECTED)


def test_impossible_values_are_located():
    counts = jb.Model({"rate": dist.Gamma(2, 1)}, {"k": lambda rate: dist.Poisson(rate)})
    for bad in (2.5, -1, np.inf):
        with pytest.raises(jb.InputError, match=rf"k\[1\] is {bad}"):
            build_log_density(counts, {"k": [1, bad, 3]})
    scaled = jb.Model(PRIOR, {"y": lambda b, sigma: dist.Normal(b, sigma)})
    with pytest.raises(jb.InputError, match=r"scale\[2\] is -1.0, but must be positive.*'sigma'"):
        build_log_density(scaled, {"y": Y, "sigma": [1.0, 1.0, -1.0]})


def test_misspelt_and_repeated_names():
    model = jb.Model(PRIOR, {"y": lambda b, weight: dist.Normal(b * weight, 1)})
    with pytest.raises(jb.InputError, match=r"'y' needs 'weight'.*Did you mean 'Weight '"):
        build_log_density(model, pd.DataFrame({"y": Y, "Weight ": X}))
    with pytest.raises(jb.InputError, match="more than one column named 'y'"):
        build_log_density(model, pd.DataFrame(np.ones((3, 3)), columns=["y", "weight", "y"]))
    with pytest.raises(jb.InputError, match="a data frame or an xarray Dataset, not ndarray"):
        build_log_density(model, Y)


@pytest.mark.parametrize(
    ("held", "labels"),
    [
        (["v", "u", "v"], ["u", "v"]),
        ([30, 4, 30], [4, 30]),
        (pd.Series(["v", "u", "v"], index=[2, 0, 1], dtype="string"), ["u", "v"]),
        (pd.Categorical(["hi", "lo", "hi"], ["lo", "mid", "hi"]), ["lo", "hi"]),
        (pl.Series(["hi", "lo", "hi"], dtype=pl.Enum(["lo", "mid", "hi"])), ["lo", "hi"]),
        (pl.Series(["v", "u", "v"], dtype=pl.Categorical), ["u", "v"]),
    ],
)
def test_labels(held, labels):
    assert build_log_density(GROUPED, CLEAN | {"g": held}).coords["g"].tolist() == labels
    assert value(GROUPED, CLEAN | {"g": held}) == pytest.approx(EXPECTED)


def test_later_changes_to_the_users_arrays_do_not_reach_the_target():
    frame, labels = pd.DataFrame(CLEAN), np.array([0, 1])
    data = {name: x.copy() for name, x in CLEAN.items()}
    targets = [build_log_density(GROUPED, data, {"g": labels}), build_log_density(GROUPED, frame)]
    for array in (*data.values(), labels):
        array[:] = 9
    frame.iloc[:] = 9
    for target in targets:
        np.testing.assert_equal(target.data, CLEAN)
        assert target.coords["g"].tolist() == [0, 1]


def test_draws_from_a_frame_outlive_changes_to_it():
    frame = pd.DataFrame(CLEAN | {"g": ["v", "u", "v"]}, index=[7, 3, 5])
    draws = jb.sample(GROUPED, frame, seed=0, init=jb.posterior_mode(GROUPED, frame))
    frame.loc[:, ["y", "x"]] = 9.0
    design = np.column_stack([np.eye(2)[G], X])
    mean = np.linalg.solve(design.T @ design + np.eye(3), design.T @ Y)
    actual = np.append(draws["a"].mean((0, 1)), draws["b"].mean())
    np.testing.assert_allclose(
        actual, mean, atol=0.1
    )  # Each sd is below 1, with an ESS over 1,600.
    np.testing.assert_array_equal(draws.target.data["y"], Y)


def test_series_with_different_omitted_rows_are_rejected_but_lags_are_not():
    with pytest.raises(jb.InputError, match="differ in some rows"):
        build_log_density(
            LINE, CLEAN | {"x": pd.Series(X, [0, 1, 3]), "y": pd.Series(Y, [0, 2, 3])}
        )
    for rows in ([2, 3, 4], [0, 1, 2]):
        build_log_density(LINE, CLEAN | {"x": pd.Series(X, [1, 2, 3]), "y": pd.Series(Y, rows)})


def test_text_among_numbers_is_located():
    with pytest.raises(jb.InputError, match=r"x\[2\] is 'n/a'"):
        build_log_density(LINE, pd.DataFrame(CLEAN | {"x": ["2", None, "n/a"]}))


def test_data_for_a_parameter_that_nothing_needs_are_not_ignored():
    with pytest.raises(jb.InputError, match="Move the entry to likelihood"):
        build_log_density(jb.Model({**PRIOR, **LINE.likelihood}), CLEAN)


def test_simulated_data_may_carry_the_true_values():
    model = jb.Model({"mu": dist.Normal(0, 1), "theta": lambda mu: dist.Normal(mu, 1)})
    assert build_log_density(model, {"mu": 0.3, "theta": 0.5}).data == {}
    assert build_log_density(jb.Model({"sigma": dist.HalfNormal(1)}), {"sigma": 2.0}).data == {}


def test_independent_samples_may_each_have_their_own_omitted_rows():
    model = jb.Model({"m": dist.Flat()}, dict.fromkeys("xy", lambda m: dist.Normal(m, 1)))
    target = build_log_density(model, {"x": pd.Series(X, [0, 1, 3]), "y": pd.Series(Y, [0, 2, 3])})
    np.testing.assert_array_equal(target.data["y"], Y)


def test_a_density_keeps_an_entry_whose_presence_it_tests():
    density = jb.Density(lambda m, data: -(m**2) * (3 if "flag" in data else 2), init=0.0)
    assert jb.score(density, {"flag": np.zeros(2)}, at=1.0) == -6
