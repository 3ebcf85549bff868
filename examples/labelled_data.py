"""Ordinal ratings of sites by year, from an xarray Dataset whose variables differ in dim order."""

import numpy as np
import pandas as pd
import xarray as xr

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
levels = ["low", "medium", "high"]
quality = pd.Series({"north": 1.0, "east": -1.0, "west": 0.0})
rain = rng.normal(size=(3, 100))
latent = quality.to_numpy()[:, None] + 1.5 * rain + rng.logistic(size=rain.shape)
data = xr.Dataset(
    {
        "rating": (("site", "year"), np.take(levels, np.digitize(latent, [-1, 1]))),
        "rain": (("year", "site"), rain.T),
    },
    coords={"site": list(quality.index), "year": range(1925, 2025)},
)

model = jb.Model(
    prior={
        "quality": dist.Normal(0, 1),
        "slope": dist.Normal(0, 3),
        "cutpoints": dist.Ordered(dist.Normal(0, 3).expand(2)),
    },
    likelihood={
        "rating": lambda quality, slope, cutpoints, rain: dist.OrderedLogistic(
            quality[:, None] + slope * rain, cutpoints
        )
    },
    dims={"quality": "site"},
    groups=["rating"],
)

# The Dataset labels the sites, and coords= declares the order of the ratings.
print(jb.sample(model, data, seed=0, coords={"rating": levels}).summary())

# A Series is matched by label, in any order.
fit = jb.mle(model, data, coords={"rating": levels}, fixed={"quality": quality.sort_index()})
print(f"slope given the true qualities: {fit.estimate['slope']:.2f} (simulated with 1.5)")
