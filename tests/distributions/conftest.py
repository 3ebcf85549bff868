import jax
import pytest


@pytest.fixture(scope="session")
def run():
    """Call a function as one program, compiled in haste: these tests mostly compile."""

    def run(function, *arguments):
        options = {"xla_backend_optimization_level": 0}
        return jax.device_get(jax.jit(function, compiler_options=options)(*arguments))

    return run
