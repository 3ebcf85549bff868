"""Predictions that depend on the fitted rows, against closed forms."""

import datetime
import pickle
import unicodedata

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

DRAW_COUNT = 4000
TINY = 1e-9
X = np.array([0.3, 1.1, 1.9, 3.2, 4.0, 5.5])
Y = np.sin(X)
NEW_X = np.array([1.5, 4.6, 7.0])


def build_draws(model, data, coords=None, count=DRAW_COUNT, **values):
    """Draws that all have the same values, so that a prediction has a closed form."""
    target = jb.build_log_density(model, data, coords)
    repeated = {k: np.broadcast_to(x, (1, count, *np.shape(x))) for k, x in values.items()}
    return jb.Draws.from_target(target, repeated)


def assert_multivariate_normal(draws, mean, covariance):
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws[0] - mean).T)
    error = 4.5 / DRAW_COUNT**0.5
    assert_allclose(whitened.mean(1), 0, atol=error)
    assert_allclose(np.atleast_2d(np.cov(whitened)), np.eye(len(mean)), atol=2**0.5 * error)


def compute_kernel(x, length, noise):
    return jnp.exp(-0.5 * (x[:, None] - x) ** 2 / length**2) + noise * jnp.eye(len(x))


def compute_conditional(noise):
    kernel, n = np.asarray(compute_kernel(np.append(X, NEW_X), 1.2, noise)), len(X)
    weights = np.linalg.solve(kernel[:n, :n], kernel[:n, n:]).T
    return weights @ Y, kernel[n:, n:] - weights @ kernel[:n, n:]


def test_marginal_gaussian_process_is_conditioned_on_the_observations(tmp_path):
    model = jb.Model(
        {"length": dist.LogNormal(0, 1)},
        {"y": lambda length, x: dist.MultivariateNormal(0, compute_kernel(x, length, 0.05))},
    )
    predicted = build_draws(model, {"x": X, "y": Y}, length=1.2).predict({"x": NEW_X}, seed=0)
    assert_multivariate_normal(predicted["y"], *compute_conditional(0.05))
    predicted.save(tmp_path / "new.nc")
    for each in (predicted, jb.load(tmp_path / "new.nc", model)):
        assert each.to_arviz().predictions["y"].shape == (1, DRAW_COUNT, 3)
        with pytest.raises(jb.Error, match="conditional on the fitted rows"):
            each.to_arviz(log_likelihood=True)
    fit = jb.mle(model, {"x": X, "y": Y}, fixed={"length": 1.2})
    assert_allclose(fit.predict({"x": NEW_X}).estimate["y"], compute_conditional(0.05)[0])


def test_latent_gaussian_process_is_conditioned_on_its_fitted_values():
    model = jb.Model(
        {"f": lambda x: dist.MultivariateNormal(0, compute_kernel(x, 1.2, 1e-6))},
        {"y": lambda f: dist.Normal(f, TINY)},
        dims={"f": "row", "y": "row"},
    )
    draws = build_draws(model, {"x": X, "y": Y}, {"row": list("abcdef")}, f=Y)
    predicted = draws.predict({"x": NEW_X}, seed=0, coords={"row": list("uvw")})
    assert_multivariate_normal(predicted["f"], *compute_conditional(1e-6))
    assert_allclose(predicted["y"], predicted["f"], atol=1e-7)
    assert predicted.to_arviz().posterior["f"]["row"].to_numpy().tolist() == list("uvw")


def test_noncentered_gaussian_process_requires_append():
    model = jb.Model(
        {"z": lambda x: dist.Normal(0, 1).expand(len(x))},
        {"y": lambda _f: dist.Normal(_f, TINY)},
        derived={"_f": lambda z, x: jnp.linalg.cholesky(compute_kernel(x, 1.2, 1e-6)) @ z},
    )
    z = np.linalg.solve(np.linalg.cholesky(compute_kernel(X, 1.2, 1e-6)), Y)
    draws = build_draws(model, {"x": X, "y": Y}, z=z)
    with pytest.raises(jb.InputError, match=r"'y', through '_f'.*append=True"):
        draws.predict({"x": NEW_X}, seed=0)
    predicted = draws.predict({"x": NEW_X}, seed=0, append=True, include_derived=["_f"])
    assert_multivariate_normal(predicted["_f"], *compute_conditional(1e-6))


@pytest.mark.parametrize("step_count", [1, 4])
def test_autoregressive_forecast_matches_its_moving_average_form(step_count):
    def build_series(phi, n):
        initial = dist.Flat(shape=2)
        return dist.Markov(initial, lambda y: dist.Normal(0.3 + phi @ y[::-1], 0.5), n, order=2)

    model, phi = jb.Model({"phi": dist.Flat(shape=2)}, {"y": build_series}), np.array([0.6, -0.3])
    means, weights = list(Y), [0.0, 1.0]
    for _ in range(step_count):
        means.append(0.3 + phi @ means[:-3:-1])
        weights.append(phi @ weights[:-3:-1])
    lags = np.subtract.outer(*[np.arange(step_count)] * 2)
    factor = 0.5 * np.tril(np.array(weights[1:])[lags])
    data = {"y": Y, "n": len(Y)}
    predicted = build_draws(model, data, phi=phi).predict({"n": step_count}, seed=0)
    assert_multivariate_normal(predicted["y"], means[len(Y) :], factor @ factor.T)
    fit = jb.mle(model, data, fixed={"phi": phi})
    assert_allclose(fit.predict({"n": step_count}).estimate["y"], means[len(Y) :])


def build_walk(step_count):
    return dist.Markov(dist.Flat(), lambda level: dist.Normal(level, 0.4), step_count)


WALK_COVARIANCE = 0.4**2 * np.minimum.outer([1, 2, 3], [1, 2, 3]) + 0.2**2 * np.eye(3)


def test_local_level_forecast_continues_from_the_last_level():
    model = jb.Model(
        {"level": lambda t: build_walk(len(t))}, {"y": lambda level: dist.Normal(level, 0.2)}
    )
    draws = build_draws(model, pd.DataFrame({"t": range(6), "y": Y}), level=Y)
    predicted = draws.predict(pd.DataFrame({"t": [6, 7, 8]}), seed=0)
    assert_multivariate_normal(predicted["y"], np.full(3, Y[-1]), WALK_COVARIANCE)
    assert predicted["level"].shape == (1, DRAW_COUNT, 3)


def test_series_of_fixed_length_is_not_passed_off_as_a_forecast():
    model = jb.Model({"level": build_walk(6)}, {"y": lambda level: dist.Normal(level, 0.2)})
    with pytest.raises(jb.InputError, match="fixed number of rows"):
        build_draws(model, {"y": Y}, level=Y).predict(pd.DataFrame({"t": [6, 7]}), seed=0)


def test_walk_over_group_labels_continues_but_takes_no_inserted_label():
    model = jb.Model(
        {"step": dist.Normal(0, 0.4)},
        {"y": lambda step, year: dist.Normal(jnp.cumsum(step)[year], 0.2)},
        dims={"step": "year"},
        groups="year",
    )
    draws = build_draws(model, {"year": [1, 2, 4, 5, 6, 7], "y": Y}, step=Y)
    predicted = draws.predict({"year": [8, 9, 10]}, seed=0, new_groups=True)
    assert_multivariate_normal(predicted["y"], np.full(3, Y.sum()), WALK_COVARIANCE)
    with pytest.raises(jb.InputError, match="'y' depends on their order"):
        draws.predict({"year": [3]}, seed=0, new_groups=True)


def test_markov_prior_over_group_labels_continues_but_takes_no_inserted_label():
    model = jb.Model(
        {"level": build_walk},
        {"y": lambda level, year: dist.Normal(level[year], 0.2)},
        dims={"level": "year"},
        groups="year",
    )
    draws = build_draws(model, {"year": [1, 2, 4, 5, 6, 7], "step_count": 6, "y": Y}, level=Y)
    for years in ([8, 9, 10], [8, 9, 10, 10]):
        predicted = draws.predict({"year": years, "step_count": 9}, seed=0, new_groups=True)
        assert_multivariate_normal(predicted["y"][..., :3], np.full(3, Y[-1]), WALK_COVARIANCE)
    with pytest.raises(jb.InputError, match="'level' depends on their order"):
        draws.predict({"year": [3], "step_count": 7}, seed=0, new_groups=True)


def test_group_count_that_equals_the_row_count_is_not_taken_for_it():
    model = jb.Model(
        {"a": lambda n: dist.Normal(0, 1).expand(n)}, {"y": lambda a, k: dist.Normal(a[k], TINY)}
    )
    draws = build_draws(model, {"k": [0, 1], "n": 2, "y": [0.0, 0]}, count=1, a=[5.0, 7])
    assert_allclose(draws.predict({"k": [1, 1], "n": 2}, seed=0)["y"], 7, 1e-6)


def test_hidden_markov_forecast_starts_from_the_filtered_state():
    transition = np.array([[0.9, 0.1], [0.3, 0.7]])

    def build_series(loc, n):
        return dist.HiddenMarkov([0.5, 0.5], transition, dist.Normal(loc, 0.1).expand((n, 2)))

    model = jb.Model({"loc": dist.Flat(shape=2)}, {"y": build_series})
    draws = build_draws(model, {"y": [0.0, 0, 9], "n": 3}, loc=[0.0, 9])
    shares = (draws.predict({"n": 2}, seed=0)["y"] > 4).mean((0, 1))
    assert_allclose(shares, [0.7, (transition @ transition)[1, 1]], atol=0.03)


def test_spatial_effect_of_a_new_group_is_conditioned_on_the_fitted_groups():
    model = jb.Model(
        {"f": lambda location: dist.MultivariateNormal(0, compute_kernel(location, 1.2, 1e-6))},
        {"y": lambda f, site: dist.Normal(f[site], TINY)},
        dims={"f": "site"},
        groups="site",
    )
    draws = build_draws(model, {"site": list("bdfhjl"), "location": X, "y": Y}, f=Y)
    new_data = {"site": list("ace"), "location": np.append(X, NEW_X)}
    predicted = draws.predict(new_data, seed=0, new_groups=True)
    assert_multivariate_normal(predicted["y"], *compute_conditional(1e-6))


def test_new_group_under_a_sum_to_zero_prior_raises():
    model = jb.Model(
        {"z": dist.Normal(0, 1)},
        {"y": lambda z, g: dist.Normal((z - z.mean())[g], 1)},
        dims={"z": "g"},
        groups="g",
    )
    draws = build_draws(model, {"g": [1, 2], "y": [0.0, 0]}, z=[0.0, 1])
    with pytest.raises(jb.InputError, match="for the fitted rows"):
        draws.predict({"g": [3]}, seed=0, new_groups=True, append=True)


def build_line(compute_mean, **options):
    return jb.Model({"b": dist.Flat()}, {"y": compute_mean}, **options)


def test_table_as_long_as_the_rows_is_replaced_unless_it_is_summarized():
    data = {"g": [0, 1, 2], "u": [1.0, 2, 4], "y": np.zeros(3)}
    model = build_line(lambda b, u, g: dist.Normal(b * u[g], TINY), groups="g")
    draws = build_draws(model, data, count=1, b=2.0)
    for g, u in [([2], [1.0, 2, 4]), ([2, 0], [5.0, 6, 7]), ([2, 2, 0], [1.0, 2, 4])]:
        actual = draws.predict({"g": g, "u": u}, seed=0)["y"][0, 0]
        assert_allclose(actual, 2 * np.array(u)[g], 1e-6)
    model = build_line(lambda b, u, g: dist.Normal(b * (u - u.mean())[g], TINY), groups="g")
    with pytest.raises(jb.InputError):
        build_draws(model, data, count=1, b=2.0).predict({"g": [1], "u": [5.0, 6, 7]}, seed=0)


def test_replaced_scalar_and_data_dependent_prior_are_accepted():
    model = jb.Model(
        {"b": lambda x: dist.Normal(0, 1 / x.std())},
        {"y": lambda b, x, trials: dist.Binomial(trials, logits=b * x)},
    )
    draws = build_draws(model, {"x": [1.0, 2], "trials": 20, "y": [19, 20]}, count=1, b=99.0)
    assert draws.predict({"x": [1.0, -1], "trials": 3}, seed=0)["y"].tolist() == [[[3, 0]]]
    assert draws.predict({"x": [1.0, 2], "trials": [4, 5]}, seed=0)["y"].tolist() == [[[4, 5]]]


def test_custom_density_that_couples_rows_raises():
    def build_likelihood(b, x):
        return dist.Custom(lambda y: -((y - b * (x - x.mean())) ** 2))

    draws = build_draws(build_line(build_likelihood), {"x": X, "y": Y}, b=2.0)
    with pytest.raises(jb.InputError, match="for the fitted rows"):
        draws.predict({"x": NEW_X, "y": NEW_X}, seed=0)


def build_prepared_draws(transform, convert):
    def prepare(data):
        prepared = {"x": transform(np.asarray(data["raw"], float))}
        return prepared | ({"y": data["y"]} if "y" in data else {})

    model = build_line(lambda b, x: dist.Normal(b * x, TINY), prepare=prepare)
    return build_draws(model, convert({"raw": X, "y": Y, "name": ["secret"] * 6}), count=1, b=1.0)


def build_dataset(columns):
    return xr.Dataset({name: ("row", x) for name, x in columns.items()})


@pytest.mark.parametrize("convert", [dict, pd.DataFrame, pl.DataFrame, build_dataset])
def test_prepare_is_checked_on_the_raw_rows_together(convert):
    def predict(transform, **options):
        draws = build_prepared_draws(transform, convert)
        return draws.predict(convert({"raw": [2, 9]}), seed=0, **options)["y"][0, 0]

    assert_allclose(predict(np.log), np.log([2, 9]), 1e-6)
    assert_allclose(predict(np.cumsum, append=True), X.sum() + np.array([2, 11]), 1e-6)
    with pytest.raises(jb.InputError, match=r"'x' that prepare computes.*append=True"):
        predict(np.cumsum)
    with pytest.raises(jb.InputError, match="'x' that prepare computes for the fitted rows"):
        predict(stats.zscore, append=True)


def test_prepare_may_sort_drop_and_count_rows():
    def prepare(frame):
        frame = frame.dropna().sort_values("x")
        return {**frame, "n": len(frame)}

    model = build_line(lambda b, x, n: dist.Normal(b * x, TINY).expand(n), prepare=prepare)
    draws = build_draws(model, pd.DataFrame({"x": X[::-1], "y": Y}), count=1, b=1.0)
    predicted = draws.predict(pd.DataFrame({"x": [2.0, np.nan, 1]}), seed=0)
    assert_allclose(predicted["y"][0, 0], [1, 2], 1e-6)


def test_stored_draws_need_the_raw_data_and_the_same_prepare(tmp_path):
    draws, path = build_prepared_draws(np.log, pd.DataFrame), tmp_path / "draws.nc"
    model, frame = draws.target.source, pd.DataFrame({"raw": X, "y": Y})
    draws.save(path)
    assert b"secret" not in path.read_bytes() + cloudpickle.dumps(draws)
    with pytest.raises(jb.InputError, match=r"jb.load\(path, model, data\)"):
        jb.load(path, model).predict({"raw": [2.0]}, seed=0)
    for stored in (jb.load(path, model, frame), pickle.loads(pickle.dumps(draws))):
        assert_allclose(stored.predict({"raw": [2.0]}, seed=0)["y"], np.log(2), 1e-6)
    changed = build_prepared_draws(np.sqrt, dict).target.source
    with pytest.raises(jb.InputError, match="'x' of the data differs"):
        jb.load(path, changed, frame)


def test_prepare_that_reads_a_changed_variable_raises():
    settings = {"scale": 1.0}
    draws = build_prepared_draws(lambda x: x * settings["scale"], dict)
    settings["scale"] = 2.0
    with pytest.raises(jb.InputError, match="'x' of the data differs"):
        draws.predict({"raw": [2.0]}, seed=0)


def test_loaded_draws_detect_reordered_labels(tmp_path):
    model = jb.Model({"a": dist.Flat(shape=(3, 1))}, {"y": lambda a, x: dist.Normal(a * x, TINY)})
    x = pd.DataFrame(np.ones((3, 2)), list("uvw"))
    build_draws(model, {"x": x, "y": x}, count=1, a=[[1.0], [2], [3]]).save(tmp_path / "draws.nc")
    loaded, new_x = jb.load(tmp_path / "draws.nc", model), x[[0]]
    assert_allclose(loaded.predict({"x": new_x}, seed=0)["y"][0, 0], [[1], [2], [3]], 1e-6)
    with pytest.raises(jb.InputError, match="labels of the fit in another order"):
        loaded.predict({"x": new_x[::-1]}, seed=0)


NOON = pd.Timestamp("2020-06-01 12:00")


@pytest.mark.parametrize(
    ("label", "spelling"),
    [
        ("St Ives", "St Ives "),
        ("St Ives", "St\N{NO-BREAK SPACE} Ives"),
        ("é", unicodedata.normalize("NFD", "é")),
        ("a", "\N{ZERO WIDTH SPACE}a"),
        ("7", 7.0),
        (NOON, NOON.tz_localize("UTC")),
        (NOON.tz_localize("Asia/Tokyo"), NOON),
        (NOON.tz_localize("Asia/Tokyo"), NOON.tz_localize("UTC")),
        (datetime.date(2020, 6, 1), NOON.normalize().tz_localize("Europe/Paris")),
    ],
)
def test_label_spelt_differently_is_not_a_new_group(label, spelling):
    model = jb.Model(
        {"a": dist.Normal(0, 1)}, {"y": lambda a, g: dist.Normal(a[g], 1)}, {}, {"a": "g"}, "g"
    )
    draws = build_draws(model, {"g": [label], "y": [0.0]}, count=1, a=[0.0])
    with pytest.raises(jb.InputError, match="Write the label as in the fit"):
        draws.predict({"g": [spelling]}, seed=0, new_groups=True)


ROW_WISE = [
    jnp.sin,
    jnp.abs,
    lambda x: jnp.where(x > 0, x, 0.1 * x),
    lambda x: jnp.stack([x, x**2], 1).mean(1),
    lambda x: jnp.sort(jnp.stack([x, -x]), 0)[0],
    lambda x: jnp.interp(x, jnp.arange(6.0), jnp.arange(6.0) ** 2),
    lambda x: jnp.abs(x[:, None] - jnp.arange(6)).sum(1),
    lambda x: x[::-1][::-1] + jnp.ones(len(x)),
]
ROW_COUPLED = [
    jnp.cumsum,
    lambda x: x - x.mean(),
    lambda x: x / len(x),
    lambda x: x / jnp.sqrt(x @ x),
    lambda x: x - x[0],
    lambda x: x - x[:2].mean(),
    lambda x: x + jnp.arange(len(x)),
    lambda x: jnp.roll(x, 1),
    lambda x: jnp.diff(x, prepend=0),
    lambda x: x + jnp.argsort(jnp.argsort(x)),
    lambda x: x - jnp.quantile(x, 0.3),
    lambda x: jnp.convolve(x, jnp.ones(2))[:-1],
]


@pytest.mark.parametrize("seed", range(24))
def test_fitted_rows_get_their_fitted_means_or_an_error(seed):
    rng = np.random.default_rng(seed)
    is_coupled, x = seed < len(ROW_COUPLED), rng.normal(size=6)
    functions = [ROW_WISE[seed % len(ROW_WISE)], ROW_WISE[rng.integers(len(ROW_WISE))]]
    functions[rng.integers(2)] = ROW_COUPLED[seed] if is_coupled else rng.choice(ROW_WISE)
    is_prepared = rng.random() < 0.3

    def compute_mean(b, x):
        return functions[1](b * (x if is_prepared else functions[0](x)))

    def prepare(data):
        return {**data, "x": np.asarray(functions[0](jnp.asarray(data["x"])))}

    model = build_line(
        lambda b, x: dist.Normal(compute_mean(b, x), TINY), prepare=prepare if is_prepared else None
    )
    draws = build_draws(model, {"x": x, "y": x}, count=1, b=1.7)
    rows = [np.arange(3, 6), rng.permutation(6), rng.integers(6, size=1)][seed % 3]
    try:
        actual = draws.predict({"x": x[rows]}, seed=0)["y"][0, 0]
    except jb.InputError:
        assert is_coupled
    else:
        assert_allclose(actual, functions[1](1.7 * functions[0](x))[rows], atol=1e-6)


def test_rows_with_the_labels_of_a_parameter_keep_its_elements():
    model = jb.Model(
        {"theta": dist.Normal(50, TINY)},
        {"y": lambda theta, s: dist.Normal(theta, s)},
        dims={"theta": "school", "y": "school"},
    )
    draws = build_draws(
        model, {"s": [1.0, 1], "y": [0.0, 0]}, {"school": ["a", "b"]}, 1, theta=[1.0, 2]
    )
    for labels, expected in [("ab", [1, 2]), ("cd", [50, 50])]:
        predicted = draws.predict({"s": pd.Series(TINY, list(labels))}, seed=0)
        assert_allclose(predicted["y"][0, 0], expected, 1e-6)


def test_panel_of_series_continues_along_time():
    def build_series(b, n):
        return dist.Markov(dist.Normal(0, 1), lambda y: dist.Normal(b * y, TINY), n).expand(2)

    draws = build_draws(
        build_line(build_series), {"y": [[0, 0, 4], [0, 0, 8]], "n": 3}, count=1, b=0.5
    )
    assert_allclose(draws.predict({"n": 2}, seed=0)["y"][0, 0], [[2, 1], [4, 2]], 1e-6)


def test_distance_matrix_of_as_many_new_rows_is_not_predicted_by_the_prior():
    model = build_line(lambda b, distances: dist.MultivariateNormal(0, jnp.exp(-b * distances)))
    draws = build_draws(model, {"distances": abs(X[:, None] - X), "y": Y}, count=1, b=1.0)
    with pytest.raises(jb.InputError):
        draws.predict({"distances": abs(Y[:, None] - Y)}, seed=0)


def test_solver_predicts_times_between_the_fitted_ones():
    diffrax = pytest.importorskip("diffrax")

    def build_likelihood(b, t):
        term, saveat = diffrax.ODETerm(lambda _, y, rate: -rate * y), diffrax.SaveAt(ts=t)
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, t[-1], 0.1, 1.0, b, saveat=saveat)
        return dist.Normal(solution.ys, TINY)

    draws = build_draws(build_line(build_likelihood), {"t": X, "y": Y}, count=1, b=1.0)
    assert_allclose(draws.predict({"t": [1.0, 2]}, seed=0)["y"][0, 0], np.exp([-1, -2]), 1e-4)


def test_latent_process_of_fixed_size_is_not_reused_at_other_inputs():
    model = jb.Model(
        {"f": lambda x: dist.MultivariateNormal(np.zeros(6), compute_kernel(x, 1.2, 1e-6))},
        {"y": lambda f: dist.Normal(f, 0.1)},
    )
    with pytest.raises(jb.InputError, match="'f' has a fixed size"):
        build_draws(model, {"x": X, "y": Y}, f=Y).predict({"x": X + 1.5}, seed=0)


def test_changed_covariate_of_fitted_groups_requires_redraw():
    model = jb.Model(
        {"a": lambda w: dist.Normal(w, TINY)},
        {"y": lambda a, g: dist.Normal(a[g], TINY)},
        dims={"a": "g"},
        groups="g",
    )
    draws = build_draws(model, {"g": list("aabbcc"), "w": NEW_X, "y": Y}, count=2, a=NEW_X)
    new_data = {"g": ["b"], "w": 2 * NEW_X}
    with pytest.raises(jb.InputError, match="'w' has changed, and with it the prior of 'a'"):
        draws.predict(new_data, seed=0)
    assert_allclose(draws.predict(new_data, seed=0, redraw="a")["y"], 2 * NEW_X[1])


def test_walk_over_unsorted_labels_requires_the_position_of_new_ones():
    model = jb.Model(
        {"step": dist.Normal(1, TINY)},
        {"y": lambda step, month: dist.Normal(jnp.cumsum(step)[month], TINY)},
        dims={"step": "month"},
        groups="month",
    )
    months = ["Jan", "Feb", "Mar", "Apr", "May", "Jun"]
    data = {"month": months[:4], "y": Y[:4]}
    draws = build_draws(model, data, {"month": months[:4]}, count=2, step=np.ones(4))
    with pytest.raises(jb.InputError, match="'y' depends on their order"):
        draws.predict({"month": months[4:]}, seed=0, new_groups=True)
    new_data = {"month": pd.Categorical(months[4:], months)}
    assert_allclose(draws.predict(new_data, seed=0, new_groups=True)["y"][0, 0], [5, 6])


def test_new_observation_of_a_latent_covariate_is_not_ignored():
    model = jb.Model(
        {"u": lambda row_count: dist.Normal(0, 1).expand(row_count)},
        {"x": lambda u: dist.Normal(u, 0.1), "y": lambda u: dist.Normal(2 * u, 0.1)},
    )
    draws = build_draws(model, {"row_count": 6, "x": X, "y": Y}, count=2, u=X)
    message = "'y' is not predicted conditional on the new values of 'x'"
    with pytest.raises(jb.InputError, match=message):
        draws.predict({"row_count": 3, "x": NEW_X}, seed=0)
    with pytest.warns(UserWarning, match="is not predicted conditional"):
        draws.predict({"row_count": 3, "x": NEW_X, "y": NEW_X}, seed=0)
    assert draws.predict({"row_count": 3}, seed=0)["y"].shape == (1, 2, 3)
