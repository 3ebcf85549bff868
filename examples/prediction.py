"""Clinics' success rates: check the prior, check the fit, and predict for a new clinic."""

import arviz as az
import numpy as np
import pandas as pd

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
clinic = np.repeat(list("ABCDEF"), 8)
rates = np.repeat(rng.beta(6, 4, 6), 8)
weeks = pd.DataFrame({"clinic": clinic, "treated": 20, "cured": rng.binomial(20, rates)})

model = jb.Model(
    prior={
        "mu": dist.Normal(0, 1.5),
        "tau": dist.HalfNormal(1),
        "a": lambda mu, tau: dist.Normal(mu, tau),
    },
    likelihood={"cured": lambda a, clinic, treated: dist.Binomial(treated, logits=a[clinic])},
    dims={"a": "clinic"},
    groups=["clinic"],
)
expected = jb.prior_predictive(model, weeks, seed=0)["cured"]
print(
    "Before the data, 90% of weeks have from {:.0f} to {:.0f} cures.".format(
        *np.quantile(expected, [0.05, 0.95])
    )
)

draws = jb.sample(model, weeks, seed=0)
az.plot_ppc_rootogram(draws.predict(seed=0).to_arviz()).savefig("predictive_check.png", dpi=120)
coming = pd.DataFrame({"clinic": ["A", "new"], "treated": 100})
print(draws.predict(coming, seed=0, new_groups=True).summary("cured", kind="stats"))
