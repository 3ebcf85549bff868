"""Fourteen cures in twenty patients, as read by someone with an open mind and by a sceptic."""

import jaxbayes as jb
from jaxbayes import distributions as dist

trial = jb.Model(
    prior={"p": dist.Beta(2, 2)},
    likelihood={"cured": lambda p: dist.Binomial(20, p)},
)
priors = {"open": {}, "sceptical": {"p": dist.Beta(8, 24)}}
comparison = jb.compare_priors(trial, {"cured": 14}, priors=priors, seed=0)

print(comparison.table(kind="stats"))
print(comparison.draws["sceptical"].prior_sensitivity())
print(jb.model_probabilities(comparison.draws))
comparison.plot("p").figure.savefig("prior_sensitivity.png", dpi=120)
