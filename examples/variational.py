"""What does the mean-field approximation lose? Two variational fits beside a sampled posterior."""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

# The predictor is far from zero, so the intercept and the slope are strongly correlated.
rng = np.random.default_rng(0)
age = rng.uniform(40, 80, 2000)
data = {"age": age, "disease": rng.random(2000) < 1 / (1 + np.exp(4 - 0.06 * age))}
model = jb.Model(
    prior={"intercept": dist.Normal(0, 10), "slope": dist.Normal(0, 1)},
    likelihood={
        "disease": lambda intercept, slope, age: dist.Bernoulli(logits=intercept + slope * age)
    },
)

results = {"jb.sample": jb.sample(model, data, seed=0)}
for covariance in ("dense", "diagonal"):
    fit = jb.fit_variational(model, data, seed=0, covariance=covariance)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", jb.ConvergenceWarning)
        results[covariance] = fit.sample(seed=1)
    print(f"{covariance}: ELBO {fit.elbo:.2f} ± {fit.elbo_error:.2f}")
    for record in records:
        print(f"    {record.message}")

figure, ax = plt.subplots(layout="constrained")
for label, draws in results.items():
    print(f"{label:10} slope {draws['slope'].mean():.4f}, sd {draws['slope'].std():.4f}")
    ax.scatter(draws["intercept"][0], draws["slope"][0], s=4, alpha=0.5, label=label)
ax.set(xlabel="intercept", ylabel="slope")
ax.legend()
figure.savefig("variational.png", dpi=120)
