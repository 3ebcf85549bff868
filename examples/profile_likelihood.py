"""A dose-response curve: Wald and profile intervals for its slope and its median lethal dose."""

import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

model = jb.Model(
    prior={"intercept": dist.Flat(), "slope": dist.Flat()},
    likelihood={
        "deaths": lambda intercept, slope, dose: dist.Binomial(8, logits=intercept + slope * dose)
    },
    derived={"ld50": lambda intercept, slope: -intercept / slope},
)
dose = np.arange(1.0, 6.0)
deaths = np.random.default_rng(1).binomial(8, 1 / (1 + np.exp(4 - 1.5 * dose)))

fit = jb.mle(model, {"dose": dose, "deaths": deaths})
print(fit)
print(jb.likelihood_ratio_test(fit, {"slope": 0}))

figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for name, panel in zip(("slope", "ld50"), panels, strict=True):
    low, high = fit.interval(0.95, method="profile")[name]
    print(f"95% profile interval of {name}: {low:.3f} to {high:.3f}")
    fit.plot_profile(name, ax=panel)
figure.savefig("profile_likelihood.png", dpi=120)
