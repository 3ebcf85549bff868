"""A Keynesian economy, in which least squares overstates the propensity to consume."""

import numpy as np
import pandas as pd

import jaxbayes as jb

rng, n = np.random.default_rng(0), 200
spending, rate, wealth = rng.normal([20, 4, 50], [2, 1, 5], (n, 3)).T
mood, animal_spirits = rng.multivariate_normal([0, 0], [[4, 1], [1, 2]], n).T
consumption, investment = 10 + 0.1 * wealth + mood, 15 - 1.5 * rate + animal_spirits
income = (consumption + investment + spending) / (1 - 0.6 - 0.1)
frame = pd.DataFrame({"income": income, "spending": spending, "rate": rate, "wealth": wealth})
frame = frame.assign(consumption=consumption + 0.6 * income, investment=investment + 0.1 * income)

economy = jb.SimultaneousEquations(
    """
    consumption ~ c*income + wealth
    investment  ~ i*income + rate
    multiplier := 1 / (1 - c - i)
    """,
    identities="income = consumption + investment + spending",
)
ordinary = jb.SEM("consumption ~ c*income + wealth").fit(frame)
fits = {"ols": ordinary} | {name: economy.fit(frame, name) for name in ("2sls", "3sls", "fiml")}

print("The propensity to consume is 0.6.")
for name, fit in fits.items():
    print(f"  {name:4}  {fit.estimate['c']:.3f} ± {fit.stderr()['c']:.3f}")
print(
    "The multiplier is 3.33, with 95% interval {:.2f} to {:.2f}.".format(
        *fit.interval()["multiplier"]
    )
)
print(fit.reduced_form().round(2))
print(fit.diagnostics().round(2))
