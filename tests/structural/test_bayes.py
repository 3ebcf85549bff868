import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.model import build_log_density
from jaxbayes.structural.bayes.moment_model import MomentModel
from jaxbayes.structural.bayes.row_model import build_row_model
from jaxbayes.structural.ram.moments import compute_implied
from tests.structural.lavaan_cases import INVARIANT, THREE, TWO, simulate_frame

TRUTH = {
    "f =~ x2": 0.8,
    "g =~ x6": 1.2,
    "f ~~ g": 0.4,
    "g ~~ g": 1,
    "x1 ~~ x1": 0.5,
    "x4 ~1": 3,
    "ratio": 1.5,
}


@pytest.fixture(scope="module")
def cfa():
    return jb.SEM("f =~ x1 + a*x2 + b*x3; g =~ x4 + x5 + x6; ratio := b / a")


@pytest.fixture(scope="module")
def draws(cfa, two_factors):
    return cfa.sample(two_factors(), seed=0)


def test_interval_coverage_without_recompilation(cfa, draws, two_factors, caplog):
    ranks, p_values = [], []
    for seed in range(1, 21):
        with jax.log_compiles():
            run = cfa.sample(two_factors(seed, n=400 + seed), seed=seed)
        ranks.append([np.mean(run[name] < value) for name, value in TRUTH.items()])
        p_values.append(run.predictive_p_value(seed=0, replicates=100))
    # 140 intervals of 80%, a little correlated.
    assert np.mean(abs(np.array(ranks) - 0.5) < 0.4) == approx(0.8, abs=0.12)
    assert np.mean(p_values) == approx(0.5, abs=0.13)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_misspecified_model_has_small_p_value(cfa, two_factors):
    data = two_factors().assign(x1=lambda d: d.x1 + 0.7 * d.x4)
    assert cfa.sample(data, seed=0).predictive_p_value(seed=0, replicates=200) < 0.02


def test_priors_follow_the_scale_of_the_data(cfa, draws, two_factors):
    scaled = cfa.sample(two_factors() * [1e4, 1e-3, 1, 1, 1, 1], seed=1)
    for name, unit in {"a": 1e-7, "f~~f": 1e8, "g ~~ f": 1e4}.items():
        assert scaled[name].mean() / unit == approx(
            draws[name].mean(), abs=0.15 * draws[name].std()
        )


def test_scores(cfa, draws, two_factors):
    fit, actual = cfa.fit(two_factors()), draws.scores(seed=0)["f"]
    assert actual.shape == (4, 1000, 400)
    assert actual.mean((0, 1)) == approx(fit.scores().f.to_numpy(), abs=0.06)
    full = fit.implied_covariance().matrix
    assert actual.var((0, 1)).mean() == approx(1 / np.linalg.inv(full[:7, :7])[6, 6], rel=0.06)


def test_saved_draws_round_trip(cfa, two_factors, tmp_path):
    data, path = two_factors(), tmp_path / "cfa.nc"
    labels = [f"pupil {k}" for k in range(len(data))]
    draws = cfa.sample(data, seed=0, keep=["a", "g~~f"], coords={"row": labels})
    assert list(draws) == ["f =~ x2", "f ~~ g"]
    draws.save(path)
    assert np.array_equal(jb.load(path)["f ~~ g"], draws["f ~~ g"])
    restored = jb.load(path, cfa.model(data))
    assert restored.coords["row"].tolist() == labels and restored.stats.keys() == draws.stats.keys()
    assert np.array_equal(restored["a"], draws["a"])
    assert np.array_equal(restored.parameters()["cor(f, g)"], draws.parameters()["cor(f, g)"])
    p_values = [run.predictive_p_value(seed=0, replicates=50) for run in (draws, restored)]
    assert p_values[0] == p_values[1]
    for other in cfa.model(two_factors(1)), jb.SEM("f =~ x1 + x2 + x3").model(data):
        with pytest.raises(jb.InputError, match="does not match"):
            jb.load(path, other)
    for wrong in {"keep": "f =~ x1"}, {"keep": []}, {"coords": {"row": labels[1:]}}:
        with pytest.raises(jb.InputError):
            cfa.sample(data, seed=0, **wrong)


def test_pickled_draws_keep_their_model(draws):
    restored = pickle.loads(pickle.dumps(draws))
    assert restored.predictive_p_value(seed=0) == draws.predictive_p_value(seed=0)
    assert np.array_equal(restored["g~~f"], draws["f ~~ g"])


def test_load_detects_other_priors_and_opens_predictions(cfa, draws, two_factors, tmp_path):
    draws.save(path := tmp_path / "draws.nc")
    with pytest.raises(jb.InputError, match="log density of 'x1 ~~ x1'"):
        jb.load(path, cfa.model(two_factors(), priors={"x1 ~~ x1": dist.Gamma(2, 2)}))
    draws.predict(seed=0).save(path)
    assert jb.load(path, cfa.model(two_factors())).group == "posterior_predictive"


def test_arviz_log_likelihood_is_by_row(draws, two_factors):
    tree, data = draws.to_arviz(log_likelihood=True), two_factors()
    point = {name: draws[name][2, 7] for name in draws}
    L = np.array(
        [
            [1, point["f =~ x2"], point["f =~ x3"], 0, 0, 0],
            [0, 0, 0, 1, point["g =~ x5"], point["g =~ x6"]],
        ]
    ).T
    covariance = L @ [[point["f ~~ f"], point["f ~~ g"]], [point["f ~~ g"], point["g ~~ g"]]] @ L.T
    distribution = stats.multivariate_normal(
        [point[f"{x} ~1"] for x in data], covariance + np.diag([point[f"{x} ~~ {x}"] for x in data])
    )
    assert tree.log_likelihood["observed"].values[2, 7] == approx(distribution.logpdf(data))
    assert list(draws.summary(["a", "ratio"]).index) == ["f =~ x2", "ratio"]


def test_mle_of_row_model_matches_fit(two_factors):
    sem, data = jb.SEM("f =~ x1 + x2 + x3; f ~ x4; x1 ~ 1"), two_factors()
    fit, other = sem.fit(data), jb.mle(sem.model(data), data)
    assert other.log_likelihood == approx(fit.log_likelihood)
    for kind in "expected", "sandwich":
        errors = other.stderr(kind)
        assert errors == approx({name: fit.stderr(kind)[name] for name in errors}, rel=1e-6)


def test_row_and_moment_models_have_equal_density():
    sem = jb.SEM(THREE + "; x1 ~~ x4 + x7; x4 ~~ x8; x2 ~~ v*x5; x3 ~~ v*x6", **INVARIANT)
    priors = {("g", "f", "h"): dist.InverseWishart(5, np.eye(3)), "f =~ x2": dist.StudentT(3, 1, 2)}
    parameters = sem._build_parameters(data := simulate_frame(["x1", "x5"]), priors)
    point, reduced = (
        parameters.sample_initial_values(np.random.default_rng(0), 0.5),
        MomentModel(parameters),
    )

    def terms(target, values):
        def evaluate_terms(values, data):
            trace = target.program.trace_constrained(values, data)
            return trace.compute_log_prior(), trace.compute_log_likelihood()

        return np.array(jax.jit(evaluate_terms)(values, target.arguments))

    by_row = terms(build_log_density(build_row_model(parameters), data), point)
    assert terms(
        build_log_density(reduced.build(), reduced.data), reduced.stack_values(point)
    ) == approx(by_row)
    values = parameters.assemble(
        np.concatenate([np.ravel(x) for x in point.values()]), parameters.constants
    )
    expected = 0
    for group, sample in enumerate(parameters.samples):
        moments = compute_implied(parameters.table, values, group).moments
        for row in sample.rows:
            is_observed = np.flatnonzero(~np.isnan(row))
            expected += stats.multivariate_normal.logpdf(
                row[is_observed], *moments.select(is_observed)
            )
    assert by_row[1] == approx(expected)
    assert values[parameters.table.names.index("f ~~ h.g2")] == point["cov(g, f, h).g2"][1, 2]


def test_cyclic_covariance_prior_is_positive_definite():
    parameters = jb.SEM(THREE + "; x1 ~~ x4 + x7; x8 ~~ x4 + x7; x9 ~~ x8")._build_parameters(
        simulate_frame(), None
    )
    rng = np.random.default_rng(0)
    for _ in range(50):
        point = parameters.sample_initial_values(rng, 1.0)
        raw = np.concatenate(
            [rng.uniform(-1, 1, 1) if "link" in k else np.ravel(x) for k, x in point.items()]
        )
        values = parameters.assemble(raw, parameters.constants)
        assert np.linalg.eigvalsh(compute_implied(parameters.table, values).disturbances)[0] > 0


def test_chains_of_either_sign_are_aligned():
    matrix = pd.DataFrame(0.49 + 0.51 * np.eye(4), columns=list("abcd"))
    init = [{f"f =~ {name}": sign * 0.7 for name in "abcd"} for sign in (1, -1, 1, -1)]
    run = jb.SEM("f =~ a + b + c + d", std_lv=True).sample(matrix, n=500, seed=0, init=init)
    assert np.array([run[f"f =~ {name}"].mean(1) for name in "abcd"]) == approx(0.7, abs=0.02)
    assert run.predictive_p_value(seed=0) > 0.5


@pytest.mark.parametrize(
    ("syntax", "options", "priors", "modes"),
    [
        (TWO, {}, None, 1),
        (TWO, {"std_lv": True}, None, 4),
        (TWO, {"std_lv": True}, {"f =~ x1": dist.Normal(0, 1), "g =~ x4": dist.Normal(1, 1)}, 2),
        (TWO, {"std_lv": True, **INVARIANT}, None, 4),
        (TWO, {"std_lv": True, "group": "school"}, None, 16),
        ("f =~ x1 + a*x2 + x3; g =~ x4 + a*x5 + x6", {"std_lv": True}, None, 2),
        (THREE + "; top =~ f + g + h", {"std_lv": True}, None, 16),
        (THREE + "; f ~ z1; x1 ~~ x4", {"std_lv": True}, None, 8),
    ],
)
def test_alignment_changes_no_observed_moment(syntax, options, priors, modes):
    parameters = jb.SEM(syntax, **options)._build_parameters(simulate_frame(), priors)
    point = parameters.sample_initial_values(np.random.default_rng(0), 1.0)
    raw = np.concatenate([np.ravel(-x if "=~" in name else x) for name, x in point.items()])
    folded, named, actual = parameters.align_draws(raw)
    assert actual == modes
    assert (named["f =~ x2"] > 0) == (modes > 1)
    for group in range(len(parameters.samples)):
        size = slice(len(parameters.table.observed))
        before, after = (
            compute_implied(
                parameters.table, parameters.assemble(x, parameters.constants), group
            ).moments.select(size)
            for x in (raw, folded)
        )
        assert np.vstack(after) == approx(np.vstack(before))


def test_user_prior_identifies_parameter(two_factors):
    sem, data = jb.SEM("f =~ x1 + x2"), two_factors()
    with pytest.raises(jb.NotIdentifiedError):
        sem.model(data)
    assert sem.model(data, priors={"f=~x2": dist.Normal(1, 0.1)}).prior["f =~ x2"].scale == 0.1


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"f =~ x9": dist.Normal(0, 1)}, "Did you mean"),
        ({"f =~ x1": dist.Normal(0, 1)}, "is fixed"),
        ({"a": dist.Normal(0, 1), "f =~ x2": dist.Normal(0, 2)}, "two priors"),
        ({"a": 3}, "continuous distribution"),
        ({("f", "x1"): dist.LKJ(2)}, "covary with each other alone"),
        ({("f", "g"): dist.LKJ(3)}, "a variable for each row"),
    ],
)
def test_invalid_prior_raises_input_error(cfa, two_factors, priors, message):
    with pytest.raises(jb.InputError, match=message):
        cfa.sample(two_factors(), seed=0, priors=priors)


def test_exploratory_draws_are_rotated_like_the_fit(two_factors):
    analysis, data = jb.FactorAnalysis(2, rotation="oblimin"), two_factors(n=2000)
    fit, run = analysis.fit(data), analysis.sample(data, seed=0)
    assert list(run) == list(fit.estimate)
    for name, error in fit.stderr().items():
        assert run[name].mean() == approx(fit.estimate[name], abs=0.3 * error)
        assert run[name].std() == approx(error, rel=0.15)


def test_simultaneous_equations_agree_with_fiml_in_a_large_sample():
    rng = np.random.default_rng(0)
    income, cost, u, v = rng.normal(size=(4, 3000))
    p = (8 + income + cost + 0.5 * u - v) / 1.5
    data = {"q": 10 + income + u - p, "p": p, "income": income, "cost": cost}
    system = jb.SimultaneousEquations(
        {"demand": "q ~ p + income", "supply": "q ~ p + cost"}, None, ["income", "cost"]
    )
    fit, run = system.fit(data), system.sample(data, seed=0)
    for name in run:
        assert run[name].mean() == approx(fit.estimate[name], abs=0.3 * fit.stderr()[name])
        assert run[name].std() == approx(fit.stderr()[name], rel=0.15)
    assert 0.3 < run.predictive_p_value(seed=0) < 0.7
