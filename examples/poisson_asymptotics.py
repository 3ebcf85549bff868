"""The Poisson rate: its information, its estimate, and the approach of that to the normal."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import supports

RATE = 0.8
model = jb.Model(
    prior={"rate": dist.Flat(supports.positive)},
    likelihood={"x": lambda rate: dist.Poisson(rate)},
)
truth = {"rate": RATE}

# I(λ) is both E[score²] and −E[second derivative]. Averages over a large sample show it.
data = {"x": np.random.default_rng(0).poisson(RATE, 100_000)}
print(f"1 / rate: {1 / RATE:.4f}")
for kind in ("expected", "outer", "observed"):
    information = jb.fisher_information(model, data, at=truth, kind=kind, per_observation=True)
    print(f"{kind} information: {information['rate', 'rate']:.4f}")
print(f"estimate {jb.mle(model, data).estimate['rate']:.5f}, mean {data['x'].mean():.5f}")

figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
standardised = {"z": lambda rate, x: np.sqrt(len(x) / RATE) * (rate - RATE)}
for n, panel in zip((8, 400), panels, strict=True):
    study = jb.sampling_distribution(
        model.replace(derived=standardised), {"x": np.zeros(n)}, at=truth, replicates=10_000, seed=0
    )
    distance = stats.kstest(study.estimate["z"], "norm").statistic
    print(f"n = {n}: distance from Normal(0, 1) {distance:.3f}, {study.counts}")
    study.plot("z", ax=panel).set(
        title=f"n = {n}: 95% intervals cover {study.coverage()['rate']:.1%}",
        xlabel="√(n I) (estimate − rate)",
        ylim=(0, 0.52),
    )
figure.savefig("poisson_asymptotics.png", dpi=120)
