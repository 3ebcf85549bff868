"""Formula text and data become model matrices, or an InputError. Nothing here compiles."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytest import approx

import jaxbayes as jb
from jaxbayes.regression.design import Design
from jaxbayes.regression.formula import format_term, parse_formula
from jaxbayes.regression.table import read_table
from tests.regression.r_cases import simulate_frame

FRAME = simulate_frame(60)


def build_design(formula, data=FRAME, **options):
    return Design.from_data(jb.Regression(formula, **options)._specification, data)


def describe_formula(text):
    formula = parse_formula(text, True, ["p", "q"])
    random = [
        f"({' + '.join(map(format_term, x.terms))} {'|' if x.is_correlated else '||'} "
        f"{format_term(x.group)})"
        for x in formula.random_terms
    ]
    offsets = [f"offset({x.text})" for x in formula.offsets]
    return " + ".join([*map(format_term, formula.terms), *offsets, *random])


@pytest.mark.parametrize(
    "text, expected",
    [
        ("y~a*b-a", "Intercept + b + a:b"),
        ("y ~ -1 + a:b + b:a + c", "c + a:b"),
        ("y ~ (a + b + c)^2 - 1 - b:c", "a + b + c + a:b + a:c"),
        ("y ~ 0 + a/b + c %in% d - d", "a + a:b + d:c"),
        ("y ~ (x - 1) + log( x ) + log(x)", "x + log( x )"),
        ("y ~\r\n\tlog (x) +\n offset(log(t))", "Intercept + log (x) + offset(log(t))"),
        ("y ~ a + (a*b - a) - c", "Intercept + a + b + a:b"),
        ("y ~ a + (b - 1)", "a + b"),
        ("y ~ . - q + (1|g)", "Intercept + p + (Intercept | g)"),
        ("y ~ (x||g) - 1", "(Intercept + x || g)"),
        ("y ~ 0 + (0 + x | a:b) + (-1+z|c)", "(x | a:b) + (z | c)"),
        ("y ~ 0 + (1 | a/b/c)", "(Intercept | a) + (Intercept | a:b) + (Intercept | a:b:c)"),
        (
            "y ~ `a | b` + Sepal.Length + log(class)",
            "Intercept + a | b + Sepal.Length + log(class)",
        ),
        ("y ~ 0 + relevel(a, '(0, 1]')", "relevel(a, '(0, 1]')"),
    ],
)
def test_formula_expands_as_in_r(text, expected):
    assert describe_formula(text) == expected


@pytest.mark.parametrize(
    "text, fault, message",
    [
        ("y ~ x z", "z", "operator is missing"),
        ("y ~ x +", "+", "term is missing"),
        ("y ~ x + (1 | g", "(", "matching"),
        ("y ~ x + 1 | g", "|", "in parentheses"),
        ("y ~ x + (1 | )", ")", "term is missing"),
        ("y ~ I(z * x %in% c(1, 2))", "I", "add parentheses"),
        ("y ~ I(2 * x %% 3)", "I", "add parentheses"),
        ("y ~ I(x %in% z)", "I", "list of constants"),
        ("y ~ x + 2", "2", "literals"),
        ("y ~ x:(z | g)", "z", "inside another term"),
        ("y ~ x + lgo(z)", "lgo", "Did you mean 'log'"),
        ("y ~ x $ z", "$", "Unknown operator"),
        ("y ~ x:offset(t)", "offset", "only be added"),
        ("y ~ (a + b)^c", "c", "exponent"),
        ("y ~ I(x - x.mean())", "I", "Did you mean 'mean'"),
        ("x + z", "x", "response ~ terms"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuvw"), "a", "4,000 terms"),
    ],
)
def test_error_points_at_fault(text, fault, message):
    with pytest.raises(jb.InputError, match=message) as info:
        jb.Regression(text)
    *_, line, caret = str(info.value).splitlines()
    assert line[caret.index("^") :].startswith(fault)


def test_random_text_gives_design_or_input_error():
    symbols = [*"+++--**::/^||~()()(),.01[]{}'`%!=$\\ \n", "||", "**", "%in%", "2", "é", "\0"]
    calls = ["log", "C", "I", "bs", "ns", "cc", "cr", "poly", "scale", "offset", "relevel", "mean"]
    arguments = ["x", "a", "g", "t", "3", "0", "-1", "'p'", "df=4", "Sum", "[1]", "None", "x^999"]
    arguments += ["knots=[0]", "levels=['p']", "a==1", "poly(x,2)", "c()", "9^9^9", "df=1e9"]
    rng, design_count = np.random.default_rng(0), 0

    def draw_term(depth):
        choice = rng.integers(6 if depth else 3)
        if choice < 2:
            return rng.choice(["x", "t", "a", "b", "g", "h", "1", "0"], p=[0.16] * 6 + [0.02] * 2)
        if choice == 2:
            parts = [rng.choice(list("xta")), *rng.choice(arguments, rng.integers(3))]
            return f"{rng.choice(calls)}({', '.join(rng.permutation(parts)[::-1])})"
        operator = rng.choice(["+", "+", "+", "*", ":", "/", "-", "|", "||"])
        return f"({draw_term(depth - 1)} {operator} {draw_term(depth - 1)})"

    for _ in range(1000):
        text = f"y ~ {draw_term(2)} + {draw_term(1)}"
        for position in rng.integers(len(text), size=rng.choice([0, 0, 1, 2])):
            text = text[:position] + rng.choice(symbols) + text[position + rng.integers(2) :]
        try:
            with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
                design = build_design(text)
        except jb.InputError:
            continue
        assert np.isfinite(design.predictors[0].matrix.values).all(), text
        design_count += 1
    assert design_count > 100


@pytest.mark.parametrize("text", ["(" * 3000 + "x" + ":z)" * 3000, "I(" + "-" * 50_000 + "x)"])
def test_deep_nesting_raises_input_error(text):
    with pytest.raises(jb.InputError):
        jb.Regression(f"y ~ {text}")


def test_formulas_column_names_and_labels_run_no_code(tmp_path):
    code = f"open({str(tmp_path / 'marker')!r}, 'w')"
    for text in (code, f"I({code})", f"{{{code}}}", "I(x.__class__)", "I([z for z in x])"):
        with pytest.raises(jb.InputError):
            build_design(f"y ~ {text}")
    frame = pd.DataFrame(
        {"y": FRAME.y, code: FRAME.x, "a": FRAME.a.replace({"p": code, "r": "__r"})}
    )
    names = build_design("y ~ .", frame).coefficient_names[0]
    assert names == ["Intercept", code, f"a[{code}]", "a[q]"]
    assert not list(tmp_path.iterdir())


def test_transforms_keep_their_fitted_state():
    formula = "y ~ bs(x, 5) + ns(t, 3) + cc(share, 3) + poly(n, 2) + scale(size) + I(k - mean(k))"
    encoder = build_design(formula + " + C(a, Sum) + offset(center(heavy))").encoders[0]
    rows = encoder.encode(read_table(FRAME[7:8], FRAME.columns))
    assert rows.matrix.values == approx(encoder.rows.matrix.values[7:8])
    assert rows.offset == approx(encoder.rows.offset[7:8])


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        pd.DataFrame.convert_dtypes,
        pd.DataFrame.to_xarray,
        lambda x: x.to_dict("list"),
        lambda x: x.astype(object),
        lambda x: x.astype({"a": "category", "g": "category"}).set_axis(["row"] * len(x)),
        lambda x: pl.from_pandas(x).cast({"a": pl.Categorical, "g": pl.UInt8}),
        lambda x: dict(x.rename(index=str)) | {"x": x.rename(index=str).x[::-1]},
    ],
)
def test_containers_give_the_same_design(convert):
    frame = FRAME.assign(a=FRAME.a.mask(FRAME.index == 2), x=FRAME.x.mask(FRAME.index == 5))
    formula = "y ~ x * a + (1 | g:h)"
    expected, actual = (
        build_design(formula, FRAME.drop([2, 5])),
        build_design(formula, convert(frame)),
    )
    assert np.flatnonzero(actual.is_incomplete).tolist() == [2, 5]
    assert actual.coefficient_names == expected.coefficient_names
    assert actual.predictors[0].matrix.values == approx(expected.predictors[0].matrix.values)
    actual_group, expected_group = (x.groups[0].rows.group for x in (actual, expected))
    assert (actual_group.codes == expected_group.codes).all()
    assert (actual_group.labels == expected_group.labels).all()


def test_distinct_labels_stay_distinct_groups():
    frame = FRAME[:6].assign(
        a=["p:q", "p"] * 3, b=["r", "q:r"] * 3, g=pd.array([2**60, 2**60 + 1] * 2 + [None] * 2)
    )
    assert [x.level_count for x in build_design("y ~ (1 | a:b) + (1 | g)", frame).groups] == [2, 2]


def test_aliased_columns_are_dropped_with_warning():
    frame = FRAME.assign(z=2 * FRAME.x - 1, time=1.7e9 + 60 * FRAME.t)
    with pytest.warns(jb.ConvergenceWarning, match="dropped: z"):
        design = build_design("y ~ x + z + time", frame)
    assert design.coefficient_names == [["Intercept", "x", "time"]]
    design.encoders[0].encode(read_table(frame, frame.columns))
    with pytest.raises(jb.InputError, match="no unique prediction"):
        design.encoders[0].encode(read_table(frame.assign(z=0), frame.columns))


@pytest.mark.parametrize(
    "formula, options, columns, message",
    [
        ("y ~ Itme", {}, {}, "Did you mean 'item'"),
        ("y ~ log(x)", {}, {}, r"log\(x\) is nan in row"),
        ("y ~ x", {}, {"x": np.inf}, "x is inf in row 0"),
        ("y ~ x", {}, {"x": np.nan}, "None of the 60 rows"),
        ("y ~ x", {}, {"x": ["n/a", *map(str, range(59))]}, "numbers as text, and also 'n/a'"),
        ("y ~ x", {}, {"x": pd.date_range("2020", periods=60)}, "Convert it to numbers"),
        ("y ~ a", {}, {"a": "p"}, "only the level 'p'"),
        ("y ~ relevel(a, 's')", {}, {}, "'s' is not a level"),
        ("a ~ x", {}, {}, "one column of numbers"),
        ("a ~ x", {"family": "ordinal"}, {}, "declared order"),
        ("a ~ x", {"family": "bernoulli"}, {}, "2 levels"),
        ("t ~ x", {"family": "poisson"}, {}, "must be a count"),
        ("k ~ x", {"family": "binomial"}, {}, "at most trials="),
        ("y ~ x", {"weights": "x"}, {}, "at least 0"),
        ("y ~ (1 | g)", {}, {"g": 1}, "2 levels or more"),
        ("y ~ (1 | g)", {}, {"g": range(60)}, "a level for each row"),
        ("y ~ (1 | g) + (x | g)", {}, {}, "Intercept of g is repeated"),
        ("y ~ x", {"link": "logit"}, {}, "link must be one of"),
        ("y ~ x", {"zero_inflation": "~ 1"}, {}, "needs one of the families"),
    ],
)
def test_invalid_input_names_its_cause(formula, options, columns, message):
    with pytest.raises(jb.InputError, match=message):
        build_design(formula, FRAME.assign(**columns), **options)


def test_percent_operators_accept_unambiguous_operands():
    x = np.arange(9.0)
    formula = "y ~ 0 + I((2 * x) %% 3) + I(x^2 %% 5) + I(x %% 4 %in% c(0, 1))"
    matrix = build_design(formula, {"y": x, "x": x}).predictors[0].matrix.values
    assert matrix == approx(np.column_stack([2 * x % 3, x**2 % 5, x % 4 < 2]))


def test_relevel_changes_the_order_of_the_levels():
    data = {"y": ["no", "yes", "yes", "no"], "a": list("pqrr")}
    design = build_design("relevel(y, 'yes') ~ C(relevel(a, 'r'), Sum)", data, family="bernoulli")
    assert design.response.tolist() == [1, 0, 0, 1]
    assert design.predictors[0].matrix.values[:3, 1:].tolist() == [[0, 1], [-1, -1], [1, 0]]
    rows = design.encoders[0].encode(read_table({"a": ["p"]}, ["a"]))
    assert rows.matrix.values.tolist() == [[1, 0, 1]]


def test_numeric_categories_of_a_response():
    frame = pd.DataFrame({"y": pd.Categorical([7, 3, 3], categories=[7, 3])})
    assert build_design("y ~ 1", frame, family="binomial", trials=10).response.tolist() == [7, 3, 3]
    with pytest.raises(jb.InputError, match="declared order"):
        build_design("y ~ 1", frame, family="ordinal")


@pytest.mark.parametrize(
    "labels",
    [
        np.array([1.0, 2.5]),
        np.array(["2020-01-01", "2020-01-01T06:30:15"], "datetime64[s]"),
        np.array([86400, 15], "timedelta64[s]"),
    ],
)
def test_nested_level_matches_in_a_subset_of_the_rows(labels):
    frame = pd.DataFrame({"y": FRAME.y, "a": np.tile(labels, 30), "g": np.arange(60) // 10})
    fit = jb.Regression("y ~ (1 | g:a)").fit(frame.assign(y=frame.y + 3 * frame.g))
    assert fit.predict(frame[:1]).estimate["y"] == approx(fit.predict().estimate["y"][:1])


def test_marginal_effect_of_a_step_is_not_zero():
    fit = jb.Regression("y ~ I(x > 0) + I(t * (t > 0)) + (1 | g)").fit(FRAME)
    with pytest.warns(jb.ConvergenceWarning, match="no derivative in x"):
        effects = fit.compute_marginal_effects().estimate
    assert np.isnan(effects["x"]) and effects["t"] == approx(fit.estimate["I(t * (t > 0))"])


@pytest.mark.parametrize("group", ["b", "b:h"])
def test_boolean_level_matches_after_a_missing_value(group):
    is_high = np.arange(60) >= 30
    frame = FRAME.assign(y=FRAME.y + 5 * is_high, b=[*is_high[:-1].tolist(), None])
    fit = jb.Regression(f"y ~ (1 | {group})").fit(frame)
    actual = fit.predict(frame.assign(b=is_high), new_groups=True).estimate["y"]
    assert actual[:-1] == approx(fit.predict().estimate["y"])
