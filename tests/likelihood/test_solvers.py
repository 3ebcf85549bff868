"""Models that call solvers: derivatives without forward or reverse mode, and failures."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import information

TIMES = np.linspace(0.25, 4, 12)
DATA = {"t": TIMES, "y": np.random.default_rng(0).normal(3 * np.exp(-0.7 * TIMES), 0.1)}
AT = {"rate": 0.6, "amount": 2.9}


def build_decay_model(compute_decay):
    """`compute_decay(rate, t)` must equal exp(-rate * t)."""
    return jb.Model(
        {"rate": dist.LogNormal(0, 1), "amount": dist.Normal(0, 10)},
        {"y": lambda _decay, amount: dist.Normal(amount * _decay, 0.1)},
        derived={"_decay": compute_decay, "last": lambda _decay: _decay[-1]},
    )


def compute_closed_forms(rate, amount):
    """The Jacobian of the mean, and the three information matrices of the decay model."""
    decay = np.exp(-rate * TIMES)
    jacobian, residual = np.c_[-TIMES * amount * decay, decay], DATA["y"] - amount * decay
    cross, curvature = residual @ (-TIMES * decay), residual @ (TIMES**2 * amount * decay)
    expected, scores = 100 * jacobian.T @ jacobian, 100 * residual[:, None] * jacobian
    observed = expected - 100 * np.array([[curvature, cross], [cross, 0]])
    return {"expected": expected, "observed": observed, "outer": scores.T @ scores}


def assert_fit_matches_closed_form(fit, rtol):
    reference = optimize.curve_fit(
        lambda t, rate, amount: amount * np.exp(-rate * t), TIMES, DATA["y"], xtol=1e-14, ftol=1e-14
    )[0]
    covariance = np.linalg.inv(compute_closed_forms(*reference)["observed"])
    np.testing.assert_allclose([fit.estimate["rate"], fit.estimate["amount"]], reference, rtol)
    np.testing.assert_allclose(fit.covariance().matrix, covariance, rtol)
    slope = TIMES[-1] * np.exp(-reference[0] * TIMES[-1])
    assert fit.stderr()["last"] == pytest.approx(slope * covariance[0, 0] ** 0.5, rtol)


def call_numpy_exp(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@jax.custom_vjp
def compute_reverse_exp(x):
    return jnp.exp(x)


compute_reverse_exp.defvjp(lambda x: (compute_reverse_exp(x),) * 2, lambda y, g: (y * g,))


@jax.custom_jvp
def compute_callback_exp(x):
    return call_numpy_exp(x)


compute_callback_exp.defjvps(lambda tangent, _, x: call_numpy_exp(x) * tangent)


def compute_series_exp(x):
    def add_term(state):
        count, term, total = state
        return count + 1, term * -x / count, total + term

    def is_running(state):
        return (state[0] < 100) & (abs(state[1]).max() > 1e-17)

    return 1 / lax.while_loop(is_running, add_term, (1, jnp.ones_like(x), jnp.zeros_like(x)))[2]


def solve_diffrax(rate, t):
    term = diffrax.ODETerm(lambda time, state, rate: -rate * state)
    controller, saveat = diffrax.PIDController(1e-8, 1e-8), diffrax.SaveAt(ts=t)
    return diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        0,
        t[-1],
        0.1,
        1.0,
        rate,
        saveat=saveat,
        stepsize_controller=controller,
    ).ys


def solve_odeint(rate, t):
    return odeint(lambda state, time, rate: -rate * state, 1.0, jnp.append(0, t), rate)[1:]


DECAYS = {
    "custom_vjp": lambda rate, t: compute_reverse_exp(-rate * t),
    "callback": lambda rate, t: compute_callback_exp(-rate * t),
    "while_loop": lambda rate, t: compute_series_exp(-rate * t),
}


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("custom_vjp", "observed"),
        ("custom_vjp", "expected"),
        ("callback", "outer"),
        ("while_loop", "observed"),
    ],
)
def test_information_matches_closed_form(form, kind):
    actual = jb.fisher_information(build_decay_model(DECAYS[form]), DATA, at=AT, kind=kind)
    np.testing.assert_allclose(actual.matrix, compute_closed_forms(**AT)[kind], rtol=1e-8)


def test_odeint_fit_matches_closed_form():
    assert_fit_matches_closed_form(jb.mle(build_decay_model(solve_odeint), DATA), 1e-4)


def test_diffrax_fit_matches_closed_form_and_compiles_once(count_compilations):
    model = build_decay_model(solve_diffrax)
    assert_fit_matches_closed_form(jb.mle(model, DATA), 1e-4)
    # diffrax evaluates a few scalar operations eagerly whenever it is traced.
    eager_count = count_compilations(lambda: jb.build_log_density(model, DATA))
    assert count_compilations(lambda: jb.mle(model, DATA)) == eager_count <= 2


def test_batch_fit_with_callback_matches_closed_form():
    data = DATA | {"y": np.stack([DATA["y"], 2 * DATA["y"]])}
    fit = jb.mle(build_decay_model(DECAYS["callback"]), data, batch="y")
    estimate = fit.estimate["rate"][0], fit.estimate["amount"][0]
    covariance = np.linalg.inv(compute_closed_forms(*estimate)["observed"])
    assert fit.estimate["amount"][1] == pytest.approx(2 * estimate[1])
    assert fit.stderr()["rate"][0] == pytest.approx(covariance[0, 0] ** 0.5)


def test_prediction_allows_another_end_time_but_not_another_start_time():
    new_times = np.array([5.0, 6.0, 7.0])

    def predict(compute_decay):
        density = jb.build_log_density(build_decay_model(compute_decay), DATA)
        values = {name: np.full((1, 400), x) for name, x in AT.items()}
        draws = jb.Draws.from_target(density, values | {"last": np.zeros((1, 400))}, {}, {})
        return draws.predict({"t": new_times}, seed=0)["y"].mean((0, 1))

    expected = AT["amount"] * np.exp(-AT["rate"] * new_times)
    actual = predict(lambda rate, t: compute_reverse_exp(-rate * jnp.minimum(t, t[-1])))
    np.testing.assert_allclose(actual, expected, atol=0.025)
    with pytest.raises(jb.InputError, match=r"append=True|for the fitted rows"):
        predict(lambda rate, t: odeint(lambda y, _, rate: -rate * y, 1.0, t, rate))


def test_product_of_parameters_is_not_identified():
    model = jb.Model(
        {"a": dist.Flat(), "b": dist.Flat()},
        {"y": lambda a, b, t: dist.Normal(3 * compute_reverse_exp(-a * b * t), 0.1)},
    )
    with pytest.raises(jb.NotIdentifiedError):
        jb.mle(model, DATA, init={"a": 0.5, "b": 2.0})


def test_step_adapts_to_solver_tolerance_and_parameter_scale():
    @jax.custom_vjp
    def compute_rounded_exp(x, resolution):
        """A step function, as the result of a bisection is."""
        return jnp.round(jnp.exp(x) / resolution) * resolution

    compute_rounded_exp.defvjp(
        lambda *x: (compute_rounded_exp(*x),) * 2, lambda y, g: (y * g, None)
    )

    @jax.jit
    def compute_curvature(theta, scale, resolution):
        def compute_log_likelihood(theta):
            return -compute_rounded_exp(theta[0] / scale, resolution) - (theta[0] / scale) ** 2

        return information.observed(compute_log_likelihood, theta[None] * scale)[0, 0] * scale**2

    points = np.linspace(-1, 1, 41)
    for scale, resolution, rtol in [(1.0, 1e-6, 1e-3), (1e-6, 1e-15, 1e-7), (1e6, 1e-15, 1e-7)]:
        actual = jax.vmap(compute_curvature, (0, None, None))(points, scale, resolution)
        np.testing.assert_allclose(actual, np.exp(points) + 2, rtol)


def build_checked_model(limit):
    """The posterior is Normal(0, 1), and the comparison would hide a NaN."""

    def compute_mean(mu):
        checked = eqx.error_if(mu, mu > limit, "The solver diverged.")
        return jnp.where(checked < 100, checked, 0.0)

    return jb.Model(
        {"mu": dist.Flat()},
        {"y": lambda _mean: dist.Normal(_mean, 1)},
        derived={"_mean": compute_mean},
    )


def test_failed_check_is_nan_in_its_own_vmap_lane():
    density = jb.build_log_density(build_checked_model(4), {"y": 0.0})
    values = jax.vmap(density)(np.array([[1.0], [5.0]]))
    np.testing.assert_allclose(values, [stats.norm.logpdf(1), np.nan])


@pytest.mark.parametrize("method", [jb.Metropolis(), jb.Gibbs()], ids=["metropolis", "gibbs"])
def test_failure_in_the_tail_is_a_rejected_proposal(method, assert_moments):
    draws = jb.sample(build_checked_model(4), {"y": 0.0}, seed=0, method=method, draws=4000)
    assert_moments(draws["mu"], 0, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: jb.log_likelihood(model, {"y": 0.0}, at={"mu": 5.0}),
        lambda model: jb.mle(model, {"y": 6.0}),
        lambda model: jb.sample(model, {"y": 4.0}, seed=0, method=jb.Metropolis(), draws=4000),
        lambda model: jb.quadrature(model, {"y": 4.0}),
    ],
    ids=["log_likelihood", "mle", "sample", "quadrature"],
)
def test_failure_that_affects_the_result_names_the_entry(call):
    with pytest.raises(jb.Error, match=r"'_mean' failed at run time: The solver diverged\. Check"):
        call(build_checked_model(4))


def test_callback_exception_names_the_entry():
    def raise_exception(x):
        raise ZeroDivisionError("singular matrix")

    def compute_decay(rate, t):
        return jax.pure_callback(raise_exception, jax.ShapeDtypeStruct(t.shape, t.dtype), rate)

    with pytest.raises(jb.Error, match=r"'_decay' failed at run time: Zero.*: singular matrix"):
        jb.log_likelihood(build_decay_model(compute_decay), DATA, at=AT)


@pytest.mark.parametrize("call", [jb.mle, lambda *x: jb.sample(*x, seed=0)], ids=["mle", "sample"])
def test_missing_derivative_names_the_entry(call):
    with pytest.raises(jb.Error, match=r"'_decay' cannot be differentiated: .*custom_jvp"):
        call(build_decay_model(lambda rate, t: call_numpy_exp(-rate * t)), DATA)


def test_missing_batching_rule_names_the_entry():
    model = build_decay_model(lambda rate, t: jnp.exp(-eqx.internal.nonbatchable(rate) * t))
    with pytest.raises(jb.Error, match=r"'_decay' cannot be vectorized"):
        jb.prior_predictive(model, DATA, seed=0)


def test_differences_find_a_narrow_peak_far_from_the_origin():
    @jax.custom_vjp
    def compute_peak(x):
        return jnp.exp(-0.5 * x**2)

    compute_peak.defvjp(lambda x: (compute_peak(x), x), lambda x, g: (-g * x * compute_peak(x),))
    offsets = np.linspace(-3, 3, 13)
    model = jb.Model(
        {"center": dist.Flat()},
        {"y": lambda center, t: dist.Normal(compute_peak(t - center), 1)},
    )
    data = {"t": 6563 + offsets, "y": np.exp(-0.5 * offsets**2)}
    actual = jb.fisher_information(model, data, at={"center": 6563.0})
    np.testing.assert_allclose(actual, np.sum((offsets * data["y"]) ** 2), rtol=1e-6)
