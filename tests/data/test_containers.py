"""One table gives the same log density and labels in every container, dtype and order."""

import datetime
import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

ROW_COUNT = 12
CODES = np.arange(ROW_COUNT) % 3
X = np.random.default_rng(0).integers(0, 9, ROW_COUNT)
Y = np.random.default_rng(1).integers(0, 40, ROW_COUNT) / 4
EFFECTS = np.array([0.5, -1.0, 2.0])
MODEL = jb.Model(
    prior={"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)},
    likelihood={"y": lambda a, b, x, g: dist.Normal(a[g] + b * x, 1)},
    dims={"a": "g"},
    groups="g",
)
DENSITY = jb.Density(lambda b, data: -jnp.sum((data["y"] - b * data["x"]) ** 2), init=0.0)
AT = {"a": EFFECTS, "b": 0.25}
EXPECTED = stats.norm.logpdf(Y, EFFECTS[CODES] + 0.25 * X).sum()

DAYS = np.array(["2020-01-30", "2020-02-01", "2021-01-01"], "M8[D]")
ZONED = pd.DatetimeIndex(DAYS).tz_localize("Asia/Tokyo")
LEVELS = ["low", "medium", "high"]
WIDE = [2**60, 2**60 + 1, 2**60 + 2]
# The expected labels, and the Arrow array that holds them.
LABELS = {
    "text": (["a", "b", "c"], pa.array(["a", "b", "c"])),
    "ordered": (LEVELS, pa.array(pd.Categorical(LEVELS, LEVELS, ordered=True))),
    "integer": (WIDE, pa.array(WIDE)),
    "decimal": (WIDE, pa.array(map(decimal.Decimal, WIDE))),
    "date": (DAYS.tolist(), pa.array(DAYS)),
    "timestamp": (DAYS.tolist(), pa.array(DAYS.astype("M8[ns]"))),
    "time zone": (list(ZONED), pa.array(ZONED)),
}
X_TYPES = [pa.int8(), pa.uint64(), pa.float32(), pa.decimal128(22, 2)]
Y_TYPES = [pa.float64(), pa.float32(), pa.decimal128(10, 2)]


def convert_to_polars(table):
    """polars drops the order of an Arrow dictionary, so it is declared again."""
    frame = pl.from_arrow(table)
    is_ordered = getattr(table.schema.field("g").type, "ordered", False)
    return frame.cast({"g": pl.String}).cast({"g": pl.Enum(LEVELS)}) if is_ordered else frame


def convert_to_pandas(table, rng, **options):
    indexes = [range(len(table)), rng.permutation(len(table)), [f"r{k}" for k in range(len(table))]]
    return table.to_pandas(**options).set_axis(indexes[rng.integers(3)])


def convert_to_series(table, rng):
    """Each column in its own row order, except the observation."""
    frame = convert_to_pandas(table, rng)
    return {k: x if k == "y" else x.sample(frac=1, random_state=rng) for k, x in frame.items()}


def convert_to_data_arrays(table, rng):
    series = convert_to_series(table, rng)
    return {name: xr.DataArray(x.array, {"row": x.index}) for name, x in series.items()}


CONTAINERS = {
    "arrow": lambda table, rng: table,
    "arrow chunks": lambda table, rng: pa.concat_tables([table[:5], table[5:]]),
    "arrow batch": lambda table, rng: table.to_batches()[0],
    "arrow arrays": lambda table, rng: {k: table[k].combine_chunks() for k in table.column_names},
    "polars": lambda table, rng: convert_to_polars(table),
    "polars to arrow": lambda table, rng: pa.table(convert_to_polars(table)),
    "polars series": lambda table, rng: convert_to_polars(table).to_dict(),
    "pandas": convert_to_pandas,
    "pandas arrow": lambda table, rng: convert_to_pandas(table, rng, types_mapper=pd.ArrowDtype),
    "pandas series": convert_to_series,
    "dataset": lambda table, rng: convert_to_pandas(table, rng).to_xarray(),
    "data arrays": convert_to_data_arrays,
}


def build_table(rng, label_type="text", null_column=None):
    """The rows in their fixed order, with random dtypes and a random order of columns."""
    columns = {
        "g": LABELS[label_type][1].take(CODES),
        "x": pa.array(X).cast(X_TYPES[rng.integers(len(X_TYPES))]),
        "y": pa.array(Y).cast(Y_TYPES[rng.integers(len(Y_TYPES))]),
        "note": pa.array(["unused", None] * (ROW_COUNT // 2)),
    }
    if null_column:
        columns[null_column] = columns[null_column].take([0, None, *range(2, ROW_COUNT)])
    return pa.table({name: columns[name] for name in rng.permutation(list(columns)).tolist()})


@pytest.fixture(params=CONTAINERS)
def convert(request):
    rng = np.random.default_rng(list(request.param.encode()))
    return lambda *args: CONTAINERS[request.param](build_table(rng, *args), rng)


@pytest.mark.parametrize("label_type", LABELS)
def test_log_density_and_labels(convert, label_type):
    density = jb.build_log_density(MODEL, convert(label_type))
    assert density.coords["g"].tolist() == LABELS[label_type][0]
    for name, expected in {"g": CODES, "x": X, "y": Y}.items():
        assert_array_equal(density.data[name], expected)
    assert density.compute_log_likelihood(np.append(EFFECTS, 0.25)) == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("label_type", "column"), [*((x, "g") for x in LABELS), ("text", "x"), ("text", "y")]
)
def test_null_raises_input_error(convert, label_type, column):
    with pytest.raises(jb.InputError, match=rf"{column}\[\d+\] is missing"):
        jb.build_log_density(MODEL, convert(label_type, column))


def test_bare_density(convert):
    assert jb.build_log_density(DENSITY, convert())([0.5]) == pytest.approx(
        -np.sum((Y - 0.5 * X) ** 2)
    )


@pytest.mark.parametrize("label_type", ["ordered", "date", "time zone"])
def test_replace_data(convert, label_type):
    labels = LABELS[label_type][1].take(CODES[::-1])
    density = jb.build_log_density(MODEL, {"g": labels, "x": X + 0.5, "y": Y + 1})
    data = convert(label_type)
    changes = {name: data[name] for name in "gxy"} if isinstance(data, dict) else data
    assert jb.log_likelihood(density.replace_data(changes), at=AT) == pytest.approx(EXPECTED)


def test_predict(convert):
    model = MODEL.replace(derived={"mean": lambda a, b, x, g: a[g] + b * x})
    density = jb.build_log_density(model, {"g": DAYS.tolist(), "x": [0.5, 1, 2], "y": np.ones(3)})
    draws = jb.Draws.from_target(density, {"a": EFFECTS[None, None], "b": np.full((1, 1), 0.25)})
    assert_allclose(draws.predict(convert("date"), seed=0)["mean"][0, 0], EFFECTS[CODES] + X / 4)


def test_structural_models(convert):
    data, slope = convert(), np.polyfit(X, Y, 1)[0]
    assert jb.SEM("y ~ x").fit(data).estimate["y ~ x"] == pytest.approx(slope)
    system = jb.SimultaneousEquations("y ~ x").fit(data, method="2sls")
    assert system.estimate["y ~ x"] == pytest.approx(slope)
    grouped = jb.SEM("y ~ x", group="g").fit(convert("date"))
    slopes = [value for name, value in grouped.estimate.items() if name.startswith("y ~ x")]
    expected = [np.polyfit(X[k::3], Y[k::3], 1)[0] for k in range(3)]
    assert_allclose(sorted(slopes), sorted(expected), atol=1e-5)


@pytest.fixture(scope="module")
def mean_model():
    return jb.Model({"m": dist.Flat()}, {"y": lambda m: dist.Normal(m, 1)})


def test_clusters(convert, mean_model):
    data = convert("ordered")
    expected = np.linalg.norm(np.bincount(CODES, Y - Y.mean())) / ROW_COUNT
    actual = jb.mle(mean_model, data).stderr("sandwich", clusters=data["g"])["m"]
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(X, dtype=pl.Int128),
        pl.Series(X).cast(pl.Decimal(20, 2)),
        pa.array(X).dictionary_encode(),
        pd.Series(X, dtype="Sparse[int]"),
        xr.DataArray(X),
    ],
    ids=["Int128", "Decimal", "dictionary", "Sparse", "DataArray"],
)
def test_numeric_dtypes(column):
    assert jb.log_likelihood(MODEL, {"g": CODES, "x": column, "y": Y}, at=AT) == pytest.approx(
        EXPECTED
    )


def test_integers_beyond_64_bits_are_floats_as_numbers_and_exact_as_labels():
    wide = pl.Series([2**70 + int(k) for k in CODES], dtype=pl.Int128)
    density = jb.build_log_density(MODEL, {"g": wide, "x": wide, "y": Y})
    assert density.coords["g"].tolist() == [2**70, 2**70 + 1, 2**70 + 2]
    assert_array_equal(density.data["x"], 2.0**70)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(["v", "u", "v"]).dictionary_encode(), ["u", "v"]),
        (pa.table(pd.DataFrame({"g": pd.Categorical(list("vuv"), ["v", "u"])})), ["v", "u"]),
    ],
)
def test_unordered_dictionary_is_sorted_unless_it_was_a_pandas_categorical(column, expected):
    table = column if isinstance(column, pa.Table) else pa.table({"g": column})
    table = table.append_column("x", [X[:3]]).append_column("y", [Y[:3]])
    assert jb.build_log_density(MODEL, table).coords["g"].tolist() == expected


def test_instants_match_across_time_zones_but_not_naive_times():
    data = {"g": ZONED.tz_convert("UTC")[CODES], "x": X, "y": Y}
    assert_array_equal(jb.build_log_density(MODEL, data, {"g": ZONED}).data["g"], CODES)
    naive = [datetime.datetime(*day.timetuple()[:3]) for day in DAYS.tolist()]
    with pytest.raises(jb.InputError, match="not among the labels"):
        jb.build_log_density(MODEL, data, {"g": naive})


def test_saved_zoned_labels_match_in_another_zone(tmp_path):
    density = jb.build_log_density(MODEL, {"g": ZONED, "x": X[:3], "y": Y[:3]})
    variables = {"a": 1000 * EFFECTS[None, None], "b": np.zeros((1, 1))}
    jb.Draws.from_target(density, variables).save(tmp_path / "draws.nc")
    new_data = {"g": ZONED.tz_convert("UTC"), "x": X[:3]}
    actual = jb.load(tmp_path / "draws.nc", MODEL).predict(new_data, seed=0, new_groups=True)
    assert_allclose(actual["y"][0, 0], 1000 * EFFECTS, atol=10)


def test_multi_index_gives_tuples_as_labels():
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)])
    density = jb.build_log_density(MODEL, {"g": index[CODES], "x": X, "y": Y}, {"g": index})
    assert_array_equal(density.data["g"], CODES)


@pytest.mark.parametrize("unit", ["M8[ns]", "m8[ns]"])
def test_times_in_a_matrix_raise_input_error(unit):
    model = jb.Model({"b": dist.Flat()}, {"y": lambda b, x: dist.Normal(b * x.sum(1), 1)})
    with pytest.raises(jb.InputError, match="must hold real numbers"):
        jb.build_log_density(model, {"x": pd.DataFrame({"t": X.astype(unit), "u": X}), "y": Y})


def test_factor_analysis_names_the_columns_of_a_data_array():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(99, 1)) + rng.normal(size=(99, 3)), columns=list("cab"))
    expected = jb.FactorAnalysis(1).fit(frame).loadings
    for data in (xr.DataArray(frame), frame.to_xarray(), pa.table(frame)):
        pd.testing.assert_frame_equal(jb.FactorAnalysis(1).fit(data).loadings, expected)


def test_repeated_unused_columns_and_lazy_frames():
    frame = pd.DataFrame(np.column_stack([CODES, X, Y, X, X]), columns=list("gxyzz"))
    assert jb.log_likelihood(MODEL, frame, at=AT) == pytest.approx(EXPECTED)
    with pytest.raises(jb.InputError, match="collect"):
        jb.build_log_density(MODEL, pl.LazyFrame({"g": CODES, "x": X, "y": Y}))
