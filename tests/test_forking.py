import os

import pytest

from tests.mcmc.models import start_process, wait_for_processes

FORKS = """
import multiprocessing, warnings
warnings.simplefilter("ignore")
model, data = models.COUNTS, models.DATA

def report_outcomes(calls):
    for call in calls:
        try:
            call()
            print("returned", flush=True)
        except jb.Error as error:
            print("spawn" if '"spawn"' in str(error) else error, flush=True)

def run_forked(*calls):
    child = multiprocessing.get_context("fork").Process(target=report_outcomes, args=(calls,))
    child.start()
    child.join(120)
    child.kill()

run_forked(lambda: jb.log_likelihood(model, data, at={"rate": [1.0, 2.0]}))
exact = jb.conjugate(model, data)
draws = exact.sample(seed=0)
run_forked(
    lambda: draws["rate"].mean(),
    models.sample,
    lambda: jb.mle(exact.target),
    lambda: exact.sample(seed=1),
    lambda: draws.predict(seed=0),
    lambda: jb.inversion(probs=[1, 2], seed=0),
    lambda: jb.distributions.Gamma(2, 1).quantile(0.5),
)
report_outcomes([lambda: exact.sample(seed=1)])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_raises_only_if_parent_has_initialized_jax():
    (output,) = wait_for_processes(start_process(FORKS))
    assert output.split() == ["returned"] * 2 + ["spawn"] * 6 + ["returned"]
