import sys

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import memory
from tests.mcmc.models import start_process, wait_for_processes

MODEL = jb.Model({"loc": dist.Normal(0, 1)}, {"y": lambda loc: dist.Normal(loc, 1)})
WIDE_MODEL = MODEL.replace(prior={"loc": dist.Normal(0, 1).expand(3000)})
DATA, ZEROS = {"y": [1.0, 2.0]}, np.zeros(3000)
MANY = 10**7
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups and RLIMIT_AS")


def sample_exact(y):
    return jb.conjugate(MODEL, {"y": y}).sample(seed=0)


REQUESTS = {
    "sample": lambda: jb.sample(MODEL, DATA, seed=0, draws=10**6),
    "batch": lambda: jb.sample(MODEL, {"y": np.zeros((1000, 2))}, batch="y", seed=0),
    "calibration": lambda: jb.run_calibration(MODEL, DATA, seed=0),
    "prior predictive": lambda: jb.prior_predictive(MODEL, DATA, seed=0, draws=MANY),
    "prediction": lambda: sample_exact([1.0]).predict({"y": ZEROS}, seed=0),
    "pointwise values": lambda: sample_exact(ZEROS).to_arviz(log_likelihood=True),
    "conjugate": lambda: jb.conjugate(MODEL, DATA).sample(seed=0, draws=MANY),
    "laplace": lambda: jb.laplace(MODEL, DATA).sample(seed=0, draws=MANY),
    "bootstrap": lambda: jb.bootstrap(MODEL, DATA, seed=0, replicates=MANY),
    "replicates": lambda: jb.sampling_distribution(
        MODEL, DATA, at={"loc": 0.0}, seed=0, replicates=MANY
    ),
    "information": lambda: jb.fisher_information(WIDE_MODEL, {"y": ZEROS}, at={"loc": ZEROS}),
    "scores": lambda: jb.score(WIDE_MODEL, {"y": ZEROS}, at={"loc": ZEROS}, pointwise=True),
    "hessian": lambda: jb.mle(WIDE_MODEL, {"y": ZEROS}),
    "batched hessian": lambda: jb.mle(WIDE_MODEL, {"y": ZEROS[None]}, batch="y"),
    "data": lambda: jb.mle(MODEL, {"y": np.broadcast_to(0.0, MANY)}),
    "batched data": lambda: jb.mle(MODEL, {"y": np.broadcast_to(0.0, (MANY, 2))}, batch="y"),
    "inversion": lambda: jb.inversion(probs=[1, 2], seed=0, draws=MANY),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_oversized_request_raises_input_error(name, monkeypatch):
    monkeypatch.setattr(memory, "_read_host_limits", lambda: [(70 * 10**6, "in this test")])
    with pytest.raises(jb.InputError, match=r"is needed, and 70\.0 MB is available in this test"):
        REQUESTS[name]()


CGROUP_TREES = {
    "0::/pod/job": {
        "pod/job/memory.max": "max",
        "pod/job/memory.current": "100",
        "pod/job/memory.stat": "active_file 0",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
    },
    "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/": {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 150",
    },
}


@linux_only
@pytest.mark.parametrize("membership", CGROUP_TREES, ids=["v2", "v1"])
def test_cgroup_limit_bounds_available_memory(membership, tmp_path, monkeypatch):
    for name, text in (CGROUP_TREES[membership] | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert memory.get_available_bytes() == 1000 - 700 + 50 + 150


ADDRESS_SPACE = """
import psutil, resource
jb.build_log_density(models.COUNTS, models.DATA)
limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    models.sample(draws=2 * 10**6)
except jb.InputError as error:
    print(error)
"""


@linux_only
def test_address_space_limit_bounds_available_memory():
    (output,) = wait_for_processes(start_process(ADDRESS_SPACE))
    assert "available under the address-space limit" in output
