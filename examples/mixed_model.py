"""Does a drug reduce seizures? Counts from patients within clinics, by likelihood and by MCMC."""

import numpy as np
import pandas as pd

import jaxbayes as jb

rng, patient_count, visit_count = np.random.default_rng(0), 80, 4
patient = np.repeat(np.arange(patient_count), visit_count)
frame = pd.DataFrame(
    {
        "clinic": patient // 8,
        "patient": patient % 8,
        "arm": np.where(patient % 2, "drug", "control"),
        "weeks": rng.integers(1, 5, len(patient)),
    }
)
effects = rng.normal(0, 0.4, 10)[frame.clinic] + rng.normal(0, 0.5, patient_count)[patient]
frame["seizures"] = rng.poisson(frame.weeks * np.exp(0.8 - 0.5 * (frame.arm == "drug") + effects))

regression = jb.Regression("seizures ~ arm + offset(log(weeks)) + (1 | clinic/patient)", "poisson")
fit = regression.fit(frame)
print(fit)
print("\nThe change in seizures in one week, averaged over the population of patients:")
print(fit.compute_marginal_effects(frame.assign(weeks=1)))

draws = regression.sample(frame, seed=0)
print(f"\nThe rate ratio is {np.exp(-0.5):.2f}. Its 95% interval is")
print("  {:.2f} to {:.2f} by likelihood,".format(*np.exp(fit.interval()["arm[drug]"])))
posterior_bounds = np.exp(np.quantile(draws["arm[drug]"], [0.025, 0.975]))
print("  {:.2f} to {:.2f} in the posterior.".format(*posterior_bounds))
