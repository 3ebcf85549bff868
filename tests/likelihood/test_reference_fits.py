"""Published and certified fits, to six digits."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

KINDS = {
    "observed": "observed",
    "expected": "expected",
    "outer_product": "outer",
    "sandwich": "sandwich",
}
POSITIVE = dist.Flat(supports.positive)


@pytest.fixture(scope="module")
def case(shared):
    def load(name):
        path = shared / "reference" / "classical" / name
        table = path.with_suffix(".csv")
        frame = pd.read_csv(table) if table.exists() else None
        return frame, json.loads(path.with_suffix(".json").read_text())

    return load


def regression(size, likelihood, derived=None, **others):
    return jb.Model({"b": dist.Flat(shape=size), **others}, {"y": likelihood}, derived)


def assert_matches(actual, names, published):
    flat = np.concatenate([np.ravel(actual[name]) for name in names])
    assert_allclose(flat[: len(published)], list(published.values()), rtol=5e-7)


def assert_fit(fit, names, reference):
    assert fit.status == "converged"
    assert_matches(fit.estimate, names, reference["estimates"])
    assert fit.log_likelihood == pytest.approx(reference["log_likelihood"], rel=1e-9)
    for key in KINDS.keys() & reference["standard_errors"].keys():
        assert_matches(fit.stderr(KINDS[key]), names, reference["standard_errors"][key])


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_spector(case, link):
    from statsmodels.datasets import spector

    frame, reference = spector.load().data, case("spector")[1][link]
    distribution = {
        "logit": lambda X, b: dist.Bernoulli(logits=X @ b),
        "probit": lambda X, b: dist.Bernoulli(jax.scipy.special.ndtr(X @ b)),
    }[link]
    X = np.c_[np.ones(32), frame[["GPA", "TUCE", "PSI"]]]
    fit = jb.mle(regression(4, distribution), {"X": X, "y": frame["GRADE"]})
    assert_fit(fit, ["b"], reference)
    expected, outer = fit.covariance("expected").matrix, fit.covariance("outer").matrix
    mixed = np.sqrt(np.diag(expected @ np.linalg.solve(outer, expected)))
    assert_matches({"b": mixed}, ["b"], reference["standard_errors"]["sandwich_expected_bread"])
    if link == "logit":
        published = np.transpose(list(reference["profile_95_intervals"].values()))
        assert_allclose(fit.interval(0.95, method="profile")["b"], published, rtol=5e-7)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_quine(case, family):
    frame, reference = case("quine")
    X = np.c_[np.ones(146), pd.get_dummies(frame[["Eth", "Sex", "Age", "Lrn"]], drop_first=True)]
    model, names = regression(7, lambda X, b: dist.Poisson(log_rate=X @ b)), ["b"]
    if family == "negative_binomial":
        names += ["alpha", "theta"]
        model = regression(
            7,
            lambda X, b, theta: dist.NegativeBinomial(jnp.exp(X @ b), theta),
            {"alpha": lambda theta: 1 / theta},
            theta=POSITIVE,
        )
    assert_fit(jb.mle(model, {"X": X, "y": frame["Days"]}), names, reference[family])


def test_gehan(case):
    frame, reference = case("gehan")
    model = regression(
        2,
        lambda b, shape, control, event: dist.Censored(
            dist.Weibull(shape, jnp.exp(b[0] + b[1] * control)), is_right=event == 0
        ),
        {"log_scale": lambda shape: -jnp.log(shape), "scale": lambda shape: 1 / shape},
        shape=POSITIVE,
    )
    fit = jb.mle(model, frame.assign(y=frame["time"], control=frame["treat"] == "control"))
    assert_fit(fit, ["b", "log_scale", "scale", "shape"], reference)
    with pytest.raises(jb.Error, match=r'Censored.*"observed"'):
        fit.stderr("expected")


CURVES = {
    "misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "thurber": lambda b, x: (
        (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_nist_curves_from_both_starts(case, name):
    frame, reference = case(f"nist_{name}")
    size, errors = len(reference["estimates"]), reference["standard_errors"]
    model = regression(size, lambda b, x, s: dist.Normal(CURVES[name](b, x), s), s=POSITIVE)
    for start in ("start_1", "start_2"):
        fit = jb.mle(model, frame, init={"b": list(reference[start].values())})
        assert_fit(fit, ["b"], reference)
        assert_matches(fit.stderr("expected"), ["b"], errors["expected_ml"])
        assert_allclose(fit.stderr()["b"], list(errors["observed_ml"].values()), rtol=5e-6)


def test_longley(case):
    frame, reference = case("nist_longley")
    model = regression(7, lambda X, b, s: dist.Normal(X @ b, s), s=POSITIVE)
    fit = jb.mle(model, {"X": np.c_[np.ones(16), frame.iloc[:, 1:]], "y": frame["TOTEMP"]})
    assert_fit(fit, ["b"], reference)
    for kind in ("observed", "expected"):
        assert_matches(fit.stderr(kind), ["b"], reference["standard_errors"]["ml"])
