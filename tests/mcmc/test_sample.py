import _thread
import gc
import signal
import threading
import tracemalloc
import weakref
from collections import OrderedDict

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import progress
from jaxbayes.mcmc import driver, memory, threads
from tests.mcmc.models import COUNTS, DATA, POSTERIOR, assert_identical, sample

short = pytest.mark.filterwarnings("ignore::jaxbayes.errors.ConvergenceWarning")


@pytest.fixture(scope="module")
def reference_run():
    return sample(chains=4)


def test_shapes_types_and_moments(reference_run, assert_moments):
    assert reference_run["rate"].shape == (4, 1000, 2) and reference_run["is_first"].dtype == bool
    assert {"lp", "diverging", "energy", "acceptance_rate"} <= reference_run.stats.keys()
    np.testing.assert_allclose(reference_run["total"], reference_run["rate"].sum(axis=2))
    assert_moments(reference_run["rate"], POSTERIOR.mean(), POSTERIOR.std())
    assert not np.array_equal(sample(seed=1, chains=4)["rate"], reference_run["rate"])


def test_draws_do_not_depend_on_progress_bar(reference_run, capsys):
    assert_identical(sample(chains=4, progress=True), reference_run)
    assert "4000/4000" in capsys.readouterr().err
    assert_identical(sample(chains=4, progress=False), reference_run)
    sample(chains=4)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("cores", [1, 4])
def test_draws_do_not_depend_on_threads_or_chunks(reference_run, monkeypatch, cores):
    monkeypatch.setattr(threads, "get_core_count", lambda: cores)
    monkeypatch.setattr(driver, "compute_chunk_length", lambda _: 3 + 4 * cores)
    assert_identical(sample(chains=4), reference_run)


def test_concurrent_calls_are_independent(reference_run):
    results = []
    callers = [threading.Thread(target=lambda: results.append(sample(chains=4))) for _ in range(6)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert len(results) == 6
    for result in results:
        assert_identical(result, reference_run)


@short
def test_thin_and_keep_subset_the_same_chains(reference_run):
    thinned = sample(chains=4, draws=200, thin=5, keep="total")
    assert list(thinned) == ["total"]
    np.testing.assert_array_equal(thinned["total"], reference_run["total"][:, 4::5])
    steps = reference_run.stats["n_steps"].reshape(4, 200, 5).sum(axis=2)
    np.testing.assert_array_equal(thinned.stats["n_steps"], steps)
    with pytest.raises(jb.Error, match="'rate' was not kept"):
        thinned.to_arviz(log_likelihood=True)


@short
def test_memory_does_not_grow_with_thinning(reference_run):
    def measure_peak(thin):
        tracemalloc.start()
        sample(chains=4, draws=100, thin=thin)
        maximum = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return maximum

    assert measure_peak(200) < measure_peak(1) + 100_000


def test_ctrl_c_stops_every_chain_at_its_next_chunk(reference_run, monkeypatch, request):
    # A process that was started in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    chunks = []

    def advance(bar, draws):
        if bar._name == "sampling":
            chunks.append(draws)
            if len(chunks) == 3:
                _thread.interrupt_main()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "advance", advance)
        sample(chains=4, draws=10**6, thin=100)
    assert sum(chunks) < 10**5
    assert_identical(sample(chains=4), reference_run)


@short
def test_fifty_fits_compile_nothing(reference_run):
    compiled, rng = [], np.random.default_rng(0)

    def listen(event, seconds, **_):
        compiled.extend([event] if "mlir" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for seed in range(50):
            data = {"x": rng.poisson(1 + seed, (3, 2))}
            jb.sample(COUNTS, data, seed=seed, chains=1 + seed % 5, draws=10 + seed)
        assert compiled == []
        jax.jit(jnp.sin)(np.zeros(17))
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@short
def test_evicted_programs_are_garbage_collected(monkeypatch):
    monkeypatch.setattr("jaxbayes.model.cache._analyses", OrderedDict())
    monkeypatch.setattr("jaxbayes.model.cache.MAX_PROGRAM_COUNT", 0)
    model = jb.Model({"x": dist.Normal(0, 1)})
    program = jb.sample(model, seed=0, method=jb.Slice(), draws=10).target.program
    loops = [x.compiled.result() for x in program._cache.values() if hasattr(x, "compiled")]
    references = [weakref.ref(x) for x in [model, program, *loops]]
    assert len(loops) >= 2
    del model, program, loops
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be"),
        ({"draws": 10.5}, "draws must be"),
        ({"thin": True}, "thin must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"seed": None}, "seed must be"),
        ({"keep": "rates"}, "Did you mean 'rate'"),
        ({"keep": []}, "nothing to keep"),
        ({"method": "NUTS"}, "must be a method"),
        ({"method": jb.NUTS}, "must be a method"),
        ({"method": jb.LockStep(), "chains": 8}, "at least 32 chains"),
        ({"target_ess": 0}, "positive number"),
        ({"target_ess": np.nan}, "positive number"),
        ({"max_draws": 5000}, "cap under target_ess"),
        ({"target_ess": 10, "max_draws": 5, "draws": 6}, "less than draws"),
        ({"thin": 10**8}, "at most 2,147,483,648 transitions"),
        ({"checkpoint": True}, "checkpoint must be a path"),
        ({"chains": 1000, "draws": 10**9}, r"111,250\.0 GB.*thin=.*keep=.*'rate'"),
        ({"chains": 10**11, "draws": 1}, "not enough memory"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(jb.InputError, match=message):
        sample(**options)


def test_complex_variable_raises_input_error():
    with pytest.raises(jb.InputError, match="'wave' is complex"):
        jb.sample(COUNTS.replace(derived={"wave": lambda rate: jnp.exp(1j * rate)}), DATA, seed=0)


def test_target_ess_extends_the_run(reference_run):
    draws = sample(chains=4, draws=100, target_ess=3000)
    table = az.summary(draws.to_arviz(), round_to="none")
    assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 3000
    assert table["r_hat"].max() <= 1.01 and 100 < draws.shape[1] < 10_000
    np.testing.assert_array_equal(draws["rate"][:, :500], reference_run["rate"][:, :500])
    assert draws.stats["lp"].shape == draws.shape
    assert sample(chains=4, target_ess=100).shape == (4, 1000)


def test_max_draws_warning_states_the_cap(monkeypatch):
    with pytest.warns(jb.ConvergenceWarning, match="cap of 700 draws"):
        assert sample(chains=4, draws=100, target_ess=1e6, max_draws=700).shape == (4, 700)
    with pytest.warns(jb.ConvergenceWarning, match="cap of 1,000 draws"):
        sample(chains=4, draws=10, target_ess=1e6)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 10**6)
    with pytest.warns(jb.ConvergenceWarning, match="cap of"):
        assert sample(chains=4, draws=100, target_ess=1e6)["rate"].nbytes < 10**6 / 4
