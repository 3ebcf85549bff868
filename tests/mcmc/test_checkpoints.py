import errno
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import progress
from jaxbayes.mcmc import loops
from jaxbayes.mcmc.journal import Journal
from jaxbayes.results import checkpoints
from tests.mcmc import models
from tests.mcmc.models import COUNTS, DATA, assert_identical, build_counts_model, sample

RUN = {"chains": 4, "draws": 3000}


@pytest.fixture(scope="module")
def uninterrupted():
    return sample(**RUN)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, uninterrupted):
    path = tmp_path_factory.mktemp("finished") / "run"
    assert_identical(sample(**RUN, checkpoint=path), uninterrupted)
    return path


@pytest.fixture
def transition_counts(monkeypatch):
    """The number of transitions that each call of a compiled loop computes."""
    counts, call = [], loops.Loop.__call__

    def counted(loop, own, shared):
        counts.extend([int(shared[2][1])] if len(shared) == 3 else [])
        return call(loop, own, shared)

    monkeypatch.setattr(loops.Loop, "__call__", counted)
    return counts


def test_finished_checkpoint_is_replayed(finished, uninterrupted, transition_counts):
    before = finished.read_bytes()
    assert_identical(sample(**RUN, checkpoint=str(finished), progress=False), uninterrupted)
    assert transition_counts == [] and finished.read_bytes() == before


@pytest.mark.parametrize("share", [0, 1e-5, 1e-3, 0.02, 0.5, 0.999])
def test_truncated_checkpoint_resumes(finished, uninterrupted, tmp_path, transition_counts, share):
    whole, path = finished.read_bytes(), tmp_path / "run"
    path.write_bytes(whole[: int(share * len(whole))])
    assert_identical(sample(**RUN, checkpoint=path), uninterrupted)
    assert 0 < sum(transition_counts) < (1.1 - share) * 4 * (3000 + uninterrupted.attrs["warmup"])
    transition_counts.clear()
    assert_identical(sample(**RUN, checkpoint=path), uninterrupted)
    assert transition_counts == []


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 0x40]) + content[offset + 1 :]


FIRST_LENGTH_OFFSET = len(checkpoints.MAGIC) + 26
CORRUPTIONS = {
    "magic": lambda content: flip_bit(content, 3),
    "length of the first record": lambda content: flip_bit(content, FIRST_LENGTH_OFFSET),
    "identity": lambda content: flip_bit(content, 300),
    "zeroed block": lambda content: content[:40] + bytes(4096) + content[4136:],
    "warm-up": lambda content: flip_bit(content, 20_000),
    "draws": lambda content: flip_bit(content, len(content) * 9 // 10),
    "last record": lambda content: flip_bit(content, len(content) - 10),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupted_checkpoint_resumes_only_its_own_run(finished, uninterrupted, tmp_path, name):
    (path := tmp_path / "run").write_bytes(content := CORRUPTIONS[name](finished.read_bytes()))
    with pytest.raises(jb.InputError, match="differs in its seed"):
        sample(seed=1, **RUN, checkpoint=path)
    assert path.read_bytes() == content
    assert_identical(sample(**RUN, checkpoint=path), uninterrupted)
    assert path.read_bytes().startswith(content)
    assert_identical(jb.load(path), uninterrupted)


def test_checkpoint_without_intact_identity_is_not_modified(finished, tmp_path):
    (path := tmp_path / "run").write_bytes(content := flip_bit(finished.read_bytes()[:1200], 300))
    with pytest.raises(jb.InputError, match="no record shows which run"):
        sample(**RUN, checkpoint=path)
    assert path.read_bytes() == content


def test_load_of_corrupted_checkpoint_returns_all_draws_or_reports(
    finished, uninterrupted, tmp_path
):
    content, path, outcomes = finished.read_bytes(), tmp_path / "run", set()
    for offset, _ in checkpoints.scan_records(finished).extents.values():
        path.write_bytes(flip_bit(content, offset + 20))
        try:
            assert_identical(jb.load(path), uninterrupted)
            outcomes.add(None)
        except (jb.InputError, jb.ConvergenceWarning) as error:
            assert "corrupted" in str(error)
            outcomes.add(type(error))
    assert outcomes >= {None, jb.InputError, jb.ConvergenceWarning}


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_second_writer_raises_input_error(uninterrupted, tmp_path, monkeypatch):
    path = tmp_path / "run"

    def start_second_run(journal, *programs):
        monkeypatch.undo()
        content = path.read_bytes()
        with pytest.raises(jb.InputError, match="in use"):
            sample(**RUN, checkpoint=path)
        assert path.read_bytes() == content
        journal.begin_stage(*programs)

    monkeypatch.setattr(Journal, "begin_stage", start_second_run)
    assert_identical(sample(**RUN, checkpoint=path), uninterrupted)
    assert Journal.begin_stage is not start_second_run


def test_writer_with_outdated_index_raises_input_error(tmp_path):
    first = Journal(path := tmp_path / "run", {"seed": 0})
    second = Journal(path, {"seed": 0})
    first.write(0, 0, np.zeros(1))
    first.close()
    with pytest.raises(jb.InputError, match="in use"):
        second.write(0, 0, np.zeros(1))


def test_loaded_run_repeats_its_warning(tmp_path):
    with pytest.warns(jb.ConvergenceWarning, match="cap of") as original:
        draws = sample(draws=10, target_ess=1e6, checkpoint=tmp_path / "run")
    draws.save(tmp_path / "run.nc")
    for name in ("run", "run.nc"):
        with pytest.warns(jb.ConvergenceWarning) as repeated:
            jb.load(tmp_path / name)
        assert [str(x.message) for x in repeated] == [str(original[0].message)]
        assert repeated[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"draws": 3001}, "draws"),
        ({"chains": 3}, "chains"),
        ({"thin": 2}, "thin"),
        ({"warmup": 300}, "warmup"),
        ({"keep": "rate"}, "keep"),
        ({"target_ess": 10}, "target_ess"),
        ({"init": {"rate": 1.0}}, "init"),
        ({"method": jb.NUTS()}, "method"),
        ({"data": {"x": DATA["x"][::-1]}}, "data"),
        ({"model": build_counts_model(shape=2.001)}, "model"),
    ],
)
def test_different_run_raises_input_error(finished, change, named):
    before = finished.read_bytes()
    call = {"model": COUNTS, "data": DATA, "seed": 0, **RUN, **change}
    with pytest.raises(jb.InputError, match=f"another run, which differs in its {named}"):
        jb.sample(**call, checkpoint=finished)
    assert finished.read_bytes() == before


def test_checkpoint_identity_includes_data_transforms(tmp_path):
    """Sufficient statistics hide the difference from the compiled loops."""
    data = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 100)), strict=True))

    def run(curve):
        likelihood = {"y": lambda b, x: jb.distributions.Normal(b * curve(x), 1)}
        model = jb.Model({"b": jb.distributions.Normal(0, 1)}, likelihood)
        return jb.sample(model, data, seed=0, checkpoint=tmp_path / "run")

    run(jax.numpy.sin)
    with pytest.raises(jb.InputError, match=r"differs in its .*model"):
        run(jax.numpy.cos)


def test_checkpoint_identity_includes_method_options(tmp_path):
    sample(method=jb.NUTS(target_accept=0.9), checkpoint=tmp_path / "run")
    with pytest.raises(jb.InputError, match="method"):
        sample(method=jb.NUTS(target_accept=0.95), checkpoint=tmp_path / "run")


def test_unrelated_file_is_not_modified(tmp_path):
    (path := tmp_path / "notes.txt").write_text("precious")
    with pytest.raises(jb.InputError, match="not a checkpoint"):
        sample(checkpoint=path)
    assert path.read_text() == "precious"
    with pytest.raises(jb.Error, match="Cannot write checkpoint"):
        sample(checkpoint=tmp_path / "missing_directory" / "run")


def test_load_returns_checkpoint_draws(finished, uninterrupted, tmp_path):
    loaded = jb.load(finished, COUNTS)
    assert_identical(loaded, uninterrupted)
    assert (loaded.attrs, list(loaded.variables)) == (
        uninterrupted.attrs,
        list(uninterrupted.variables),
    )
    np.testing.assert_array_equal(loaded.target.data["x"], DATA["x"])

    content = finished.read_bytes()
    (tmp_path / "cut").write_bytes(content[:-1000])
    with pytest.warns(jb.ConvergenceWarning, match="of 3,000 draws .* Draws are missing"):
        some = jb.load(tmp_path / "cut")["rate"]
    assert 0 < some.shape[1] < 3000
    np.testing.assert_array_equal(some, uninterrupted["rate"][:, : some.shape[1]])
    (tmp_path / "cut").write_bytes(content[:2000])
    with pytest.raises(jb.InputError, match="no draws yet"):
        jb.load(tmp_path / "cut")


def test_load_concatenates_target_ess_rounds(tmp_path):
    draws = sample(draws=100, target_ess=2000, checkpoint=tmp_path / "run")
    assert draws.shape[1] > 100
    assert_identical(jb.load(tmp_path / "run"), draws)
    extents = checkpoints.scan_records(tmp_path / "run").extents
    last_round = extents[max(key for key in extents if key[1] == checkpoints.COLUMNS)]
    os.truncate(tmp_path / "run", last_round[0])
    with pytest.warns(jb.ConvergenceWarning, match="Draws may be missing"):
        assert jb.load(tmp_path / "run").shape[1] < draws.shape[1]


def test_checkpoint_of_format_1_still_loads():
    """The run that wrote this checkpoint also saved its draws as netCDF."""
    here = Path(__file__).parent
    old, saved = jb.load(here / "format_1.checkpoint"), jb.load(here / "format_1.nc")
    assert_identical(old, saved)
    assert old["rate"].shape == (2, 5, 2)
    assert list(old.coords["site"]) == ["north", "south"]


def test_keyboard_interrupt_preserves_finished_chunks(
    uninterrupted, tmp_path, monkeypatch, transition_counts
):
    done = []

    def advance(bar, draws):
        done.append(draws)
        if sum(done) > 6000:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "advance", advance)
        sample(**RUN, checkpoint=tmp_path / "run")
    assert_identical(sample(**RUN, checkpoint=tmp_path / "run"), uninterrupted)
    assert sum(transition_counts) == 4 * (3000 + uninterrupted.attrs["warmup"])


def test_full_disk_stops_the_run_and_keeps_the_checkpoint(
    uninterrupted, tmp_path, transition_counts
):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700_001, limits[1]))
    try:
        with pytest.raises(jb.Error, match="repeat the call to resume") as caught:
            sample(**RUN, checkpoint=tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EFBIG
    transition_counts.clear()
    assert_identical(sample(**RUN, checkpoint=tmp_path / "run"), uninterrupted)
    assert 0 < sum(transition_counts) < 10_000


KILLED = """
import os, signal
from jaxbayes.mcmc.journal import Journal

def append(self, record, append=Journal._append):
    is_last = self.path.exists() and self.path.stat().st_size > 300_000
    append(self, record[:100] if is_last else record)
    if is_last:
        os.kill(os.getpid(), signal.SIGKILL)

Journal._append = append
models.sample(chains=4, draws=3000, method=eval(sys.argv[2]), checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("method", [None, jb.Gibbs()])
def test_run_killed_in_mid_write_resumes_in_another_process(tmp_path, transition_counts, method):
    path = tmp_path / "run"
    killed = models.start_process(KILLED, path, method and "jb.Gibbs()", PYTHONHASHSEED="random")
    killed.communicate(timeout=300)
    assert killed.returncode == -signal.SIGKILL
    uninterrupted, whole = sample(**RUN, method=method), sum(transition_counts)
    assert_identical(sample(**RUN, method=method, checkpoint=path), uninterrupted)
    assert whole < sum(transition_counts) < 2 * whole - 1000


@pytest.mark.parametrize(
    "options", [{"chains": 40, "draws": 100}, {"draws": 50, "target_ess": 900}]
)
def test_many_chain_and_target_ess_runs_resume(tmp_path, options):
    uninterrupted, path = sample(**options), tmp_path / "run"
    sample(**options, checkpoint=path)
    whole = path.read_bytes()
    for share in (0.1, 0.3, 0.5, 0.9):
        path.write_bytes(whole[: int(share * len(whole))])
        assert_identical(sample(**options, checkpoint=path), uninterrupted)


def test_checkpoint_identity_includes_labels(tmp_path):
    model = COUNTS.replace(dims={"rate": "site"})
    options = {"seed": 0, "method": jb.Gibbs(), "checkpoint": tmp_path / "run"}
    jb.sample(model, DATA, coords={"site": ["a", "b"]}, **options)
    with pytest.raises(jb.InputError, match="differs in its labels"):
        jb.sample(model, DATA, coords={"site": ["x", "y"]}, **options)


def test_checkpoint_rejects_a_callback_that_computes_something_else(tmp_path):
    def sample(factor):
        def scale(a):
            return jax.pure_callback(
                lambda x: np.asarray(factor * x), a, a, vmap_method="sequential"
            )

        model = jb.Model({"a": dist.Normal(0, 1)}, {"y": lambda a: dist.Normal(scale(a), 1)})
        options = {"method": jb.Slice(), "chains": 1, "draws": 400, "checkpoint": tmp_path / "run"}
        return jb.sample(model, {"y": 1.0}, seed=0, **options)

    sample(1.0)
    with pytest.raises(jb.InputError, match="model"):
        sample(2.0)
