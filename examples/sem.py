"""Mediation through a latent variable: the fit, its diagram, and the posterior."""

import numpy as np
import pandas as pd

import jaxbayes as jb

rng, n = np.random.default_rng(0), 250
support = rng.normal(size=n)
confidence = 0.5 * support + 0.8 * rng.normal(size=n)
achievement = 0.6 * confidence + 0.2 * support + 0.7 * rng.normal(size=n)
items = np.kron(np.column_stack([support, confidence, achievement]), [1, 0.8, 1.1])
names = [f"{letter}{k}" for letter in "sca" for k in (1, 2, 3)]
frame = pd.DataFrame(items + 0.6 * rng.normal(size=items.shape), columns=names)

sem = jb.SEM("""
    support     =~ s1 + s2 + s3
    confidence  =~ c1 + c2 + c3
    achievement =~ a1 + a2 + a3
    confidence  ~ a*support
    achievement ~ b*confidence + support
    indirect := a*b
""")
fit = sem.fit(frame)
print(fit)
fit.plot().figure.savefig("sem.png", dpi=150)

draws = sem.sample(frame, seed=0)
print("\nThe indirect effect is 0.3. Its 95% interval is")
print("  {:.3f} to {:.3f} by the delta method,".format(*fit.interval()["indirect"]))
print(
    "  {:.3f} to {:.3f} in the posterior.".format(*np.quantile(draws["indirect"], [0.025, 0.975]))
)
print(f"The posterior predictive p-value is {draws.predictive_p_value(seed=0):.2f}.")
