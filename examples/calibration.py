"""Is the eight schools posterior computed correctly, and would a wrong prior be noticed?"""

import jaxbayes as jb
from jaxbayes import distributions as dist

model = jb.Model(
    prior={
        "mu": dist.Normal(0, 5),
        "tau": dist.HalfCauchy(5),
        "theta": lambda mu, tau: dist.Normal(mu, tau).expand(8),
    },
    likelihood={"y": lambda theta, sigma: dist.Normal(theta, sigma)},
)
data = {"sigma": [15.0, 10, 16, 11, 9, 11, 10, 18]}
print(jb.run_calibration(model, data, replicates=1000, seed=0))

# The true means are spread more widely than the prior assumes, so the posterior is too narrow.
simulator = model.replace(prior={"mu": dist.Normal(0, 7)})
misspecified = jb.run_calibration(model, data, simulator=simulator, replicates=1000, seed=0)
print(misspecified)
misspecified.plot(["mu", "tau"]).savefig("rank_histograms.png", dpi=120)
