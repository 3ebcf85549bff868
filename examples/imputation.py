"""A regression with a missing covariate wherever the response is high, on simulated data."""

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
x = rng.normal(1, 1, 300)
y = rng.normal(2 * x, 2)
data = {"x": np.where(y > 3.5, np.nan, x), "y": y}

model = jb.Model(
    prior={
        "intercept": dist.Normal(0, 10),
        "slope": dist.Normal(0, 10),
        "sigma": dist.HalfNormal(5),
        "centre": dist.Normal(0, 10),
        "spread": dist.HalfNormal(5),
    },
    likelihood={
        "x": lambda centre, spread: dist.Normal(centre, spread),
        "y": lambda intercept, slope, x, sigma: dist.Normal(intercept + slope * x, sigma),
    },
    impute="x",
)

print(jb.Gibbs().plan(model, data))
draws = jb.sample(model, data, seed=0, method=jb.Gibbs())
is_complete = ~np.isnan(data["x"])
print(f"slope with nothing missing: {np.polyfit(x, y, 1)[0]:.2f}")
print(f"from the complete rows alone: {np.polyfit(x[is_complete], y[is_complete], 1)[0]:.2f}")
print(f"with imputation: {draws['slope'].mean():.2f} ± {draws['slope'].std():.2f}")
