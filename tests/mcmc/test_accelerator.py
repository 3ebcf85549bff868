"""The code path of a GPU. Without one it runs on the CPU, with 64 chains by default."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from benchmarks.posteriors import MODELS, simulate
from jaxbayes import distributions as dist
from jaxbayes._jaxpr.blocked_loop import repeat_in_blocks
from jaxbayes.mcmc import chain_mapping, driver, memory, resident, threads
from jaxbayes.mcmc.hamiltonian import lockstep
from jaxbayes.mcmc.options import SamplingOptions, resolve_device
from jaxbayes.mcmc.sample import run_sampler
from jaxbayes.results.convergence import find_problems
from tests.mcmc.models import COUNTS, DATA, POSTERIOR, assert_identical, sample

CHAIN_COUNT = 64


@pytest.fixture(autouse=True)
def use_fewer_chains(accelerator_path, monkeypatch):
    monkeypatch.setattr(memory, "ACCELERATOR_CHAIN_COUNT", CHAIN_COUNT)


def test_default_is_many_chains_without_thinning(assert_moments):
    draws = sample()
    assert draws.shape == (CHAIN_COUNT, 200) and draws.attrs["device"] == "gpu"
    assert re.fullmatch(r"lock-step HMC of length \S+, dense metric", draws.attrs["method"])
    assert_moments(draws["rate"], POSTERIOR.mean(), POSTERIOR.std())


def test_centering_is_adapted_on_the_device(assert_moments):
    """Neal's funnel diverges unless it is non-centered. The tilt of `z` needs a scatter-add."""
    group = np.array([1, 0, 1, 1])
    funnel = jb.Model(
        {
            "v": dist.Normal(0, 3),
            "x": lambda v: dist.Normal(0, jnp.exp(v / 2)).expand(8),
            "z": dist.Normal(0, 1).expand(2),
        },
        {"y": lambda z, group: dist.Normal(z[group], 1)},
    )
    method = jb.LockStep(metric="low-rank")
    draws = jb.sample(funnel, {"group": group, "y": np.full(4, 2.0)}, seed=0, method=method)
    assert_moments(draws["v"], 0, 3)
    assert_moments(draws["z"], [1, 1.5], np.sqrt([1 / 2, 1 / 4]))


@pytest.mark.parametrize("method", [jb.Metropolis(), jb.Slice(), jb.Independence(), jb.Gibbs()])
def test_gradient_free_methods_default_to_many_chains(method, assert_moments):
    draws = sample(method=method)
    assert draws.shape == (CHAIN_COUNT, 200) and draws.attrs["device"] == "gpu"
    assert_moments(draws["rate"], POSTERIOR.mean(), POSTERIOR.std())


def test_discrete_parameters_default_to_many_chains(assert_moments):
    model = jb.Model(
        {"is_shifted": dist.Bernoulli(0.3), "loc": dist.Normal(0, 1)},
        {"y": lambda is_shifted, loc: dist.Normal(loc + 2 * is_shifted, 1)},
    )
    draws = jb.sample(model, {"y": 1.0}, seed=0)
    assert draws.shape == (CHAIN_COUNT, 200)
    assert_moments(draws["is_shifted"], 0.3)  # y is halfway between the two marginal means.


def test_chains_stay_on_the_device_between_windows(monkeypatch):
    sample(warmup=200)
    monkeypatch.setattr(resident, "compute_chunk_length", lambda _: 1000)
    lengths, pack_control = [], resident.pack_control
    monkeypatch.setattr(lockstep.MassMatrixPhaseAdapter, "update_state", None)
    monkeypatch.setattr(
        resident, "pack_control", lambda *x: lengths.append(x[1]) or pack_control(*x)
    )
    sample(warmup=200)  # It would raise if an update ran in Python.
    assert max(lengths) >= 40  # The last window, a fifth of the budget, is one call.


def test_draws_do_not_depend_on_chunks_or_resumption(monkeypatch, tmp_path):
    expected, path = sample(), tmp_path / "run.checkpoint"
    for module in (driver, resident):
        monkeypatch.setattr(module, "compute_chunk_length", lambda _: 7)
    assert_identical(sample(checkpoint=path), expected)
    content = path.read_bytes()
    for fraction in (0.15, 0.8):  # in the cross-chain warm-up, and in sampling
        path.write_bytes(content[: int(fraction * len(content))])
        assert_identical(sample(checkpoint=path), expected)


def test_error_in_a_background_transfer_is_raised():
    def fail():
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), threads.BackgroundQueue(True) as queue:
        queue.submit(fail)


@pytest.mark.parametrize("count", range(10))
def test_blocked_loop_runs_the_exact_count(count):
    assert jax.jit(lambda n: repeat_in_blocks(n, lambda x: 2 * x, 1))(count) == 2**count


def test_leapfrog_loop_has_one_predicate_for_all_chains():
    cached = sample().target.program._cache.values()
    loops = [x for x in cached if "_slope" in str(getattr(x, "row_specs", ""))]
    (text,) = [x.lowered.as_text() for x in loops if x.mapping.block_size == CHAIN_COUNT]
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv|all_|collective)", text)
    conditions = re.findall(r"cond \{(.*?)\} do", text, re.S)
    assert conditions and not any(f"{CHAIN_COUNT}x" in condition for condition in conditions)


def test_no_compiled_loop_has_a_scatter_add():
    model = jb.Model(
        {"effect": dist.Normal(0, 1).expand(2)},
        {"y": lambda total: dist.Cauchy(total, 1)},
        derived={"total": lambda effect, group: jnp.zeros(2).at[group].add(effect[group])},
    )
    data = {"group": np.array([1, 0, 1]), "y": np.zeros(2)}
    draws = jb.sample(model, data, seed=0, method=jb.Slice())
    np.testing.assert_allclose(draws["total"], draws["effect"] * [1, 2])
    texts = [
        x.lowered.as_text() for x in draws.target.program._cache.values() if hasattr(x, "lowered")
    ]
    assert len(texts) >= 2 and not any("unique_indices = false" in text for text in texts)


def test_device_summaries_find_the_same_problems_as_the_host(monkeypatch):
    monkeypatch.setattr(driver, "compute_chunk_length", lambda _: 7)
    model = jb.Model(
        {"x": dist.Mixture(np.array([0.5, 0.5]), dist.Normal(np.array([-60.0, 60.0]), 1))},
        derived={"root": lambda x: jnp.sqrt(x), "pair": lambda x: jnp.stack([x, -x])},
    )
    options = SamplingOptions(seed=0, draws=30, method=jb.Metropolis())
    summaries = {}

    def keep_summaries(draws, _, device_summaries):
        summaries.update(device_summaries)
        return draws

    draws = run_sampler(jb.build_log_density(model, {}), options, keep_summaries)
    for name in draws:
        np.testing.assert_array_equal(summaries[name].maximum, draws[name].max((0, 1)))
    np.testing.assert_array_equal(summaries["pair"].minimum, draws["pair"].min((0, 1)))
    lower = np.sort(draws["x"][:, 0])[CHAIN_COUNT // 5]
    np.testing.assert_array_equal(summaries["x"].low_counts, (draws["x"] <= lower).sum(1))
    problems = find_problems(draws, summaries)
    assert problems == find_problems(draws)
    assert "root are not finite" in problems[0] and "R-hat is high" in " ".join(problems)


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("schools", {}, None),
        ("irt", {}, None),
        ("garch", {}, "cpu"),
        ("schools", {"chains": 4}, "cpu"),
        ("wells", {"method": jb.NUTS()}, "cpu"),
        ("schools", {"device": "cpu"}, "cpu"),
    ],
)
def test_device_is_selected_by_operation_counts(name, options, expected):
    density = jb.build_log_density(MODELS[name], simulate(name))
    assert resolve_device(density, SamplingOptions(seed=0, **options)) == expected


def test_few_chains_on_many_rows_stay_on_the_accelerator():
    data = {"X": np.ones((500_000, 7)), "y": np.zeros(500_000, int)}
    density = jb.build_log_density(MODELS["wells"], data)
    assert resolve_device(density, SamplingOptions(seed=0, chains=4)) is None


def test_cpu_run_has_the_cpu_defaults():
    draws = sample(device="cpu")
    assert draws.shape == (4, 1000) and draws.attrs["device"] == "cpu"
    assert_identical(sample(chains=4), draws)


@pytest.mark.parametrize("device", ["tpu", "", 0, ["cpu"]])
def test_unavailable_device_raises_input_error(device):
    with pytest.raises(jb.InputError, match=r"device must be a jax\.Device or one of .*'cpu'"):
        sample(device=device)


def test_few_chains_run_under_vmap_on_request(monkeypatch, assert_moments):
    monkeypatch.setattr("jaxbayes.mcmc.options.select_device", lambda *_: None)
    assert chain_mapping.select_chain_mapping(4).is_vectorized
    assert_moments(sample(method=jb.NUTS())["rate"], POSTERIOR.mean(), POSTERIOR.std())


def test_chains_that_exceed_device_memory_raise_input_error(monkeypatch):
    monkeypatch.setattr(memory, "get_device_bytes", lambda: 10**4)
    with pytest.raises(jb.InputError, match=r"64 chains: .* MB is available on each device"):
        jb.sample(COUNTS, DATA, seed=0, chains=CHAIN_COUNT)


def test_default_chain_count_fits_memory(monkeypatch):
    def select_default(row_count, dimension):
        model = jb.Model(
            {"b": dist.Normal(0, 1).expand(dimension)},
            {"y": lambda b: dist.Bernoulli(logits=b[0] * np.ones(row_count))},
        )
        density = jb.build_log_density(model, {"y": np.ones(row_count, int)})
        return memory.select_chain_count(density, ["b"], 200)

    monkeypatch.setattr(memory, "ACCELERATOR_CHAIN_COUNT", 1024)
    monkeypatch.setattr(memory, "get_device_bytes", lambda: 10**9)
    assert select_default(100, 2) == 1024
    assert 32 <= select_default(10_000, 2) < 1024
    assert select_default(10**6, 2) == 4
    monkeypatch.setattr(memory, "get_device_bytes", lambda: 10**11)
    assert select_default(100, 10_000) == 128
