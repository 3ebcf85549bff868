"""Settings that are fixed when JAX starts: the devices, the hosts and the precision."""

import json
import socket

import numpy as np

from tests.mcmc.models import POSTERIOR, start_process, wait_for_processes

SAMPLE = """
draws = models.sample(chains=42, draws=300, **options)
cached = draws.target.program._cache.values()
loops = [x for x in cached if "_slope" in str(getattr(x, "row_specs", ""))]
print(len(loops[0].compiled.result().output_shardings[0].device_set))
np.save(sys.argv[1], draws["rate"])
"""


def assert_independent_and_correct(rate, assert_moments):
    assert rate.shape == (42, 300, 2) and len(np.unique(rate[:, -1, 0])) == 42
    assert_moments(rate, POSTERIOR.mean(), POSTERIOR.std())


def test_chains_are_sharded_over_four_devices(tmp_path, assert_moments):
    (output,) = wait_for_processes(
        start_process("options = {}" + SAMPLE, tmp_path / "rate", JAX_NUM_CPU_DEVICES="4")
    )
    assert output.split() == ["4"]
    assert_independent_and_correct(np.load(tmp_path / "rate.npy"), assert_moments)


ONE_DEVICE = """
draws = models.sample(device=jax.devices()[1])
loops = [x for x in draws.target.program._cache.values() if hasattr(x, "compiled")]
print(*{device.id for x in loops for device in x.compiled.result().output_shardings[0].device_set})
models.assert_identical(models.sample(), draws)
"""


def test_run_is_compiled_for_the_requested_device():
    (output,) = wait_for_processes(start_process(ONE_DEVICE, JAX_NUM_CPU_DEVICES="2"))
    assert output.split() == ["1"]


TWO_HOSTS = """
from jax.experimental.multihost_utils import sync_global_devices

jax.distributed.initialize(
    sys.argv[2], 2, int(sys.argv[3]), cluster_detection_method="deactivate",
    coordinator_bind_address=sys.argv[2], initialization_timeout=120,
)
options = {"checkpoint": sys.argv[4]}
first = models.sample(chains=42, draws=300, **options)
if jax.process_index() == 0:
    with open(sys.argv[4], "r+b") as file:
        file.truncate(file.seek(0, 2) // 2)
sync_global_devices("cut")
"""


def test_two_processes_share_one_run_and_its_checkpoint(tmp_path, assert_moments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = TWO_HOSTS + SAMPLE + "models.assert_identical(first, draws)"
    hosts = [
        start_process(
            code, tmp_path / str(k), address, k, tmp_path / "run", JAX_NUM_CPU_DEVICES="2"
        )
        for k in range(2)
    ]
    assert [output.split()[-1] for output in wait_for_processes(*hosts)] == ["4", "4"]
    first, second = (np.load(tmp_path / f"{k}.npy") for k in range(2))
    np.testing.assert_array_equal(first, second)
    assert_independent_and_correct(first, assert_moments)


FLOAT32 = """
import json, warnings

def log_prob(x, data):
    return data["offset"] - jax.numpy.sum(jax.numpy.log(jax.numpy.cosh(x - data["at"])))

density = jb.Density(log_prob, init=np.zeros(2))
for k, (chains, offset, at) in enumerate(json.loads(sys.argv[2])):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        brief = {"draws": 50, "warmup": 100, "init": np.full(2, at)} if k > 1 else {}
        draws = jb.sample(density, {"offset": offset, "at": at}, seed=0, chains=chains, **brief)
    np.save(f"{sys.argv[1]}/{k}", draws["x"])
    print(json.dumps([str(warning.message) for warning in caught]))
"""


def test_float32(tmp_path, assert_moments):
    cases = [(4, -1e6, 0.0), (32, -1e6, 0.0), (4, -1e8, 0.0), (4, 0.0, 3e7)]
    (output,) = wait_for_processes(
        start_process(FLOAT32, tmp_path, json.dumps(cases), JAX_ENABLE_X64="0")
    )
    warned = [" ".join(json.loads(line)) for line in output.splitlines()]
    for k in range(2):
        x = np.load(tmp_path / f"{k}.npy")
        assert x.dtype == np.float32 and warned[k] == ""
        assert_moments(x, 0, np.pi / 2)
    assert "float32 cannot resolve the log density" in warned[2]
    assert "float32 cannot resolve x" in warned[3]
