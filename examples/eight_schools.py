"""The effects of coaching in eight schools (Rubin 1981): a summary table and a trace plot."""

import arviz as az

import jaxbayes as jb
from jaxbayes import distributions as dist

schools = jb.Model(
    prior={
        "mu": dist.Normal(0, 5),
        "tau": dist.HalfCauchy(5),
        "theta": lambda mu, tau: dist.Normal(mu, tau).expand(8),
    },
    likelihood={"y": lambda theta, sigma: dist.Normal(theta, sigma)},
    dims={"theta": "school", "y": "school"},
)
data = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "sigma": [15, 10, 16, 11, 9, 11, 10, 18]}

draws = jb.sample(schools, data, seed=0, coords={"school": list("ABCDEFGH")})
print(draws.summary())

az.plot_trace(draws.to_arviz(), figure_kwargs={"layout": "constrained"}).savefig(
    "eight_schools.png"
)
print("The trace plot is in eight_schools.png.")
