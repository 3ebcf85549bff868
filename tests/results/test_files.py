import errno
import gc
import os
import stat

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.results.files import open_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and limits")

COUNTS = jb.Model({"rate": dist.Gamma(2, 1)}, {"y": lambda rate: dist.Poisson(rate)})
DATA = {"y": [1, 2]}


@pytest.fixture(scope="module", params=["draws", "fit"])
def result(request):
    if request.param == "fit":
        return jb.mle(COUNTS, DATA)
    return jb.conjugate(COUNTS, DATA).sample(seed=0, draws=100)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_save_through_symbolic_link_keeps_link_and_mode(result, tmp_path, mode):
    (path := tmp_path / ("é" * 125)).touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    result.save(link)
    assert link.is_symlink() and get_mode(path) == mode
    assert path.stat().st_size > 0 and len(list(tmp_path.iterdir())) == 2


def test_temporary_file_has_the_final_mode(tmp_path):
    (reference := tmp_path / "reference").touch()
    with open_atomically(path := tmp_path / "result"):
        pass
    assert get_mode(path) == get_mode(reference)
    path.chmod(0o640)
    with open_atomically(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o640


def test_failed_save_keeps_older_file(result, tmp_path):
    import resource

    result.save(path := tmp_path / "result")
    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            result.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
    del caught  # The traceback is a reference cycle that holds the image of the file.
    gc.collect()


def test_save_does_not_replace_special_file(result, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a file"):
        result.save(path)
    assert path.is_fifo()


def fit_uniform():
    prior = {"high": dist.Flat(jb.supports.positive)}
    return jb.mle(jb.Model(prior, {"y": lambda high: dist.Uniform(0, high)}), {"y": [1.0, 2.0]})


def sample_poor_approximation():
    return jb.laplace(jb.Model({"x": dist.Cauchy(0, 1)}), {}).sample(seed=0)


def fit_heywood_case():
    covariance = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    return jb.FactorAnalysis(factors=1).fit(covariance, n=100)


def fit_batch_with_invalid_data():
    return jb.mle(COUNTS, {"y": [[1, 2], [1, -2]]}, batch="y")


@pytest.mark.parametrize(
    "compute",
    [fit_uniform, fit_batch_with_invalid_data, sample_poor_approximation, fit_heywood_case],
)
def test_load_repeats_convergence_warning(compute, tmp_path):
    with pytest.warns(jb.ConvergenceWarning) as original:
        compute().save(path := tmp_path / "result")
    with pytest.warns(jb.ConvergenceWarning) as repeated:
        jb.load(path)
    assert str(repeated.pop().message) == str(original.pop().message)
