"""A call reads outer variables, its result keeps them, and equal traces share a program."""

import dataclasses
import functools
import gc
import types
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters.partial_eval import trace_to_jaxpr
from jax.extend.backend import get_backend
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports
from jaxbayes.model import cache
from jaxbayes.model.sufficient import attach_statistics

Y = np.array([0.5, -1.0, 2.0])
OFFSET = 1.0


@dataclasses.dataclass
class Settings:
    offset: float = 1.0

    def shift(self, x):
        return x + self.offset


def add_global_offset(carry, _):
    return carry + OFFSET, None


jitted_shift = jax.jit(lambda x: x + OFFSET)


def build_mutations():
    """For each way to read outer state: a function x -> x + offset, and a setter of the offset."""
    settings, array, module = Settings(), np.ones(3), types.ModuleType("settings")
    module.OFFSET, nested = 1.0, {"a": [types.SimpleNamespace(b=1.0)]}
    set_global = functools.partial(globals().__setitem__, "OFFSET")
    set_field = functools.partial(setattr, settings, "offset")
    inner = jax.jit(lambda x: x + array)

    def add_in_loop(x):
        return jax.lax.fori_loop(0, 1, lambda _, x: inner(x), x + jnp.zeros(3))

    return {
        "global": (lambda x: x + OFFSET, set_global),
        "field": (lambda x: x + settings.offset, set_field),
        "bound method": (settings.shift, set_field),
        "array in a partial": (functools.partial(jnp.add, array), array.fill),
        "module": (lambda x: x + module.OFFSET, functools.partial(setattr, module, "OFFSET")),
        "nested": (
            lambda x: x + nested["a"][0].b,
            functools.partial(setattr, nested["a"][0], "b"),
        ),
        "jitted helper": (jitted_shift, set_global),
        "scan body": (lambda x: jax.lax.scan(add_global_offset, x, length=1)[0], set_global),
        "array in a nested jit": (add_in_loop, array.fill),
    }


def build_shifted_model(form, shift):
    if form == "density":
        return jb.Density(lambda mu, data: dist.Normal(shift(mu), 1).log_prob(data["y"]).sum(), 0.0)
    if form == "custom":

        def likelihood(mu):
            return dist.Custom(lambda y: dist.Normal(shift(mu), 1).log_prob(y))

        return jb.Model({"mu": dist.Flat()}, {"y": likelihood})
    return jb.Model({"mu": dist.Flat()}, {"y": lambda mu: dist.Normal(shift(mu), 1)})


@pytest.mark.parametrize("form", ["model", "custom", "density"])
@pytest.mark.parametrize("case", build_mutations())
def test_each_density_keeps_the_outer_values_of_its_own_build(case, form):
    shift, set_offset = build_mutations()[case]
    model, densities = build_shifted_model(form, shift), []
    for offset in (5.0, 3.0, 1.0):
        set_offset(offset)
        densities.append((offset, jb.build_log_density(model, {"y": Y})))
    for offset, density in densities:
        assert density([0.25]) == pytest.approx(stats.norm.logpdf(Y, 0.25 + offset).sum())


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_derivative_rules_are_captured_with_the_arrays_that_they_read(mode):
    slope = np.full(1, 2.0)
    if mode == "jvp":
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (identity(*primals), slope * tangents[0]))
    else:
        identity = jax.custom_vjp(lambda x: x + 0 * slope)
        identity.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))

    def log_prob(x):
        return jax.lax.scan(lambda x, _: (identity(x), None), x, length=2)[0].sum()

    model = jb.Density(log_prob, [0.0])
    first, again = jb.build_log_density(model), jb.build_log_density(model)
    slope[0] = 3.0
    second = jb.build_log_density(model)
    assert first.program is again.program
    assert [jax.grad(density)(np.zeros(1))[0] for density in (first, second)] == [4, 9]


def test_derivative_rule_may_close_over_the_data():
    def likelihood(mu, x):
        scale = jax.custom_vjp(lambda m: m * x)
        scale.defvjp(lambda m: (m * x, None), lambda _, g: (g @ x,))
        return dist.Normal(scale(mu), 1)

    density = jb.build_log_density(
        jb.Model({"mu": dist.Flat()}, {"y": likelihood}), {"x": Y, "y": Y}
    )
    assert jax.grad(density)(np.zeros(1))[0] == pytest.approx(Y @ Y)


def test_callbacks_with_the_same_jaxpr_text_do_not_share_a_program():
    def build(function):
        def log_prob(x):
            return jax.pure_callback(function, jax.ShapeDtypeStruct((), x.dtype), x)

        return jb.build_log_density(jb.Density(log_prob, 0.0))

    assert [build(f)([1.0]) for f in (np.sin, np.cos)] == pytest.approx([np.sin(1), np.cos(1)])


def test_methods_of_a_distribution_subclass_are_part_of_the_key():
    settings = Settings()

    class Shifted(dist.Normal):
        def __init__(self, loc, scale):
            super().__init__(loc, scale)

        def _log_prob(self, x):
            return super()._log_prob(x - settings.offset)

    model = jb.Model({"x": Shifted(0, 1)})
    for settings.offset in (1.0, 4.0):
        assert jb.build_log_density(model)([0.0]) == pytest.approx(
            stats.norm.logpdf(settings.offset)
        )


PRIORS = {
    "normal": (lambda a: dist.Normal(a - 1, a), lambda a: stats.norm(a - 1, a)),
    "gamma": (lambda a: dist.Gamma(a, a), lambda a: stats.gamma(a, scale=1 / a)),
    "beta": (lambda a: dist.Beta(a, 1), lambda a: stats.beta(a, 1)),
    "uniform": (lambda a: dist.Uniform(-a, 2 * a), lambda a: stats.uniform(-a, 3 * a)),
    "truncated": (
        lambda a: dist.Truncated(dist.Normal(0, a), low=-a),
        lambda a: stats.truncnorm(-1, np.inf, scale=a),
    ),
    "in a function": (
        lambda a: lambda x: dist.Normal(0, a * x.sum()),
        lambda a: stats.norm(0, 1.5 * a),
    ),
    "custom": (
        lambda a: dist.Custom(lambda x: -0.5 * (x - a) ** 2 - np.log(2 * np.pi) / 2),
        lambda a: stats.norm(a),
    ),
    "from jax": (lambda a: lambda: dist.Normal(0, jnp.sqrt(a)), lambda a: stats.norm(0, a**0.5)),
}


@pytest.mark.parametrize("case", PRIORS)
def test_other_numbers_in_a_prior_share_the_program(case):
    build_prior, build_expected = PRIORS[case]
    programs = set()
    for a in (1.0, 2.5):
        density = jb.build_log_density(jb.Model({"theta": build_prior(a)}), {"x": Y})
        programs.add(density.program)
        trace = density.program.trace_constrained({"theta": 0.4}, density.arguments)
        assert trace.compute_log_prior() == pytest.approx(build_expected(a).logpdf(0.4))
    assert len(programs) == 1


def test_rebuilt_model_with_other_numbers_compiles_nothing(count_compilations):
    def fit(scale):
        x = np.arange(3.0) * scale
        model = jb.Model({"b": dist.Normal(0, scale)}, {"y": lambda b: dist.Normal(b * x, 1)})
        precision = scale**-2 + x @ x
        mode = jb.posterior_mode(model, {"y": Y * scale}).estimate["b"]
        assert mode == pytest.approx(x @ Y * scale / precision)
        draws = jb.sample(model, {"y": Y * scale}, seed=0)["b"]
        assert draws.std() == pytest.approx(precision**-0.5, rel=0.1)

    fit(1.0)
    assert count_compilations(lambda: fit(0.3)) == 0


def test_conjugacy_follows_the_bounds_and_literals_of_each_model():
    def build(high, link=lambda p: p):
        likelihood = {"k": lambda p: dist.Binomial(9, link(p))}
        return jb.Model({"p": dist.Uniform(0, high)}, likelihood)

    assert jb.conjugate(build(1.0), {"k": 6}).posterior["p"].mean() == pytest.approx(7 / 11)
    for model in build(0.5), build(1.0, lambda p: 0.9 - p):
        with pytest.raises(jb.Error, match="No closed form"):
            jb.conjugate(model, {"k": 6})


def test_cache_releases_the_least_recently_used_programs(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAM_COUNT", 3)

    def build(size):
        return jb.build_log_density(jb.Model({"evicted": dist.Normal(0, 1).expand(size)}))

    kept, programs = build(1), [weakref.ref(build(size).program) for size in range(2, 8)]
    gc.collect()
    assert [program() is not None for program in programs] == [False] * 3 + [True] * 3
    assert kept([0.0]) == pytest.approx(stats.norm.logpdf(0))


def test_evicted_programs_leave_no_executables(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAM_COUNT", 1)
    model, counts = build_shifted_model("model", jnp.sin), []
    for row_count in range(100, 104):
        arguments = attach_statistics(jb.build_log_density(model, {"y": np.arange(row_count)}))
        assert arguments.statistics
        jax.jit(lambda x: x).trace(arguments)
        gc.collect()
        counts.append(len(get_backend().live_executables()))
    assert counts[-1] <= counts[1]


def test_program_is_replaced_when_full_but_not_for_its_number_of_entries(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAM_SIZE", 5)
    names = [f"y{k}" for k in range(12)]
    model = jb.Model({"mu": dist.Normal(0, 1)}, dict.fromkeys(names, lambda mu: dist.Normal(mu, 1)))
    build_density = functools.partial(jb.build_log_density, model, dict.fromkeys(names, Y))
    density = build_density()
    attach_statistics(density)
    assert build_density().program is density.program
    for key in range(100):
        density.program.get_or_build(key, object)
    assert build_density().program is not density.program


def test_cache_keeps_neither_the_model_nor_its_arrays():
    array = np.ones(100)

    def likelihood(mu, array=array):
        return dist.Custom(lambda y: -((y - mu * array.sum()) ** 2), supports.real)

    model = jb.Model({"mu": dist.Normal(0, 1)}, {"y": likelihood})
    jb.log_likelihood(model, {"y": Y}, at={"mu": 0})
    references = weakref.ref(model), weakref.ref(array)
    del model, likelihood, array
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_prediction_on_new_rows_raises_if_the_model_has_changed():
    settings = Settings()
    model = jb.Model({"mu": dist.Normal(0, 9)}, {"y": lambda mu: dist.Normal(mu, settings.offset)})
    draws = jb.conjugate(model, {"y": Y}).sample(seed=0, draws=100)
    settings.offset = 1000.0
    assert draws.predict(seed=0)["y"].std() < 2
    with pytest.raises(jb.Error, match="no longer gives the density"):
        draws.predict({"y": np.zeros(5)}, seed=0)
    settings.offset = 1.0
    assert draws.predict({"y": np.zeros(5)}, seed=0)["y"].std() < 2


@pytest.mark.parametrize(
    "run_again",
    [
        lambda density: density.rebuild({"y": np.zeros(5)}, None),
        jb.jeffreys,
        cloudpickle.dumps,
        lambda density: jb.compare_priors(density, priors={"own": {}}, seed=0),
    ],
)
def test_change_that_affects_only_distant_values_is_detected(run_again):
    settings = Settings(offset=50.0)
    model = build_shifted_model("model", lambda mu: jnp.minimum(mu, settings.offset))
    density = jb.build_log_density(model, {"y": Y})
    settings.offset = 500.0
    with pytest.raises(jb.Error, match="no longer gives the density"):
        run_again(density)


def test_model_with_a_new_callback_in_each_trace_is_compared_by_value():
    settings = Settings()

    def shift(mu):
        offset = settings.offset
        return jax.pure_callback(lambda x: np.asarray(x + offset), mu, mu)

    density = jb.build_log_density(build_shifted_model("model", shift), {"y": Y})
    assert density.rebuild({"y": [1.0]}, None)([0.0]) == pytest.approx(stats.norm.logpdf(0))
    settings.offset = 2.0
    with pytest.raises(jb.Error, match="no longer gives the log density of 'y'"):
        density.rebuild({"y": [1.0]}, None)


def test_entry_may_close_over_random_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    model = build_shifted_model("model", lambda mu: mu + jax.vmap(jax.random.normal)(keys))
    density = jb.build_log_density(model, {"y": Y}).rebuild({"y": -Y}, None)
    expected = stats.norm.logpdf(-Y, jax.vmap(jax.random.normal)(keys)).sum()
    assert density([0.0]) == pytest.approx(expected)


def test_private_values_may_be_objects_that_jax_cannot_compare():
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["mu"], meta_fields=["x"])
    @dataclasses.dataclass
    class Line:
        mu: float
        x: np.ndarray

    model = jb.Model(
        {"mu": dist.Flat()},
        {"y": lambda _line, _table: dist.Normal(_line.mu * _line.x + _table[1], 1)},
        derived={"_line": lambda mu: Line(mu, Y.copy()), "_table": lambda mu: {1: mu, "a": mu}},
    )
    for _ in range(2):
        value = jb.log_likelihood(model, {"y": Y}, at={"mu": 1.0})
        assert value == pytest.approx(3 * stats.norm.logpdf(1))


def test_unread_entry_that_selects_a_formula_is_kept():
    def log_density(mu, data):
        return -jnp.sum((mu - data["y"]) ** (4 if "w" in data else 2))

    density = jb.build_log_density(jb.Density(log_density, 0.0), {"y": Y, "w": Y})
    assert density([0.0]) == pytest.approx(-np.sum(Y**4))


def test_model_owns_the_arrays_of_its_distributions():
    loc = np.zeros(2)
    model = jb.Model({"mu": dist.Flat()}, {"y": dist.Normal(loc, 1)})
    loc += 100
    actual = jb.log_likelihood(model, {"y": [0.0, 0]}, at={"mu": 0})
    assert actual == pytest.approx(2 * stats.norm.logpdf(0))


def test_density_of_one_precision_raises_in_the_other():
    model = jb.Model({"mu": dist.Normal(0, 1)})
    density = jb.build_log_density(model)
    with jax.enable_x64(False):
        assert jb.build_log_density(model)([0.0]).dtype == np.float32
        with pytest.raises(jb.Error, match="jax_enable_x64"):
            density([0.0])


def test_repeated_calls_leave_no_traces_in_jax(monkeypatch, count_compilations):
    monkeypatch.setattr("jaxbayes._jaxpr.config.EVICTION_INTERVAL", 5)
    model = build_shifted_model("model", jitted_shift)

    def count_jaxprs_after(call_count):
        for _ in range(call_count):
            jb.log_likelihood(model, {"y": Y}, at={"mu": 0})
        return len(trace_to_jaxpr.cache_keys())

    before = count_jaxprs_after(10)
    assert count_jaxprs_after(50) <= before + 10
    assert count_compilations(lambda: count_jaxprs_after(10)) == 0
