"""How much do patients with three binary visits differ? Laplace's method beside quadrature."""

import warnings

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
patient = np.repeat(np.arange(500), 3)
logits = -0.5 + 2.5 * rng.normal(size=500)[patient]
data = {"patient": patient, "relapse": rng.random(1500) < 1 / (1 + np.exp(-logits))}
model = jb.Model(
    prior={"mu": dist.Normal(0, 5), "scale": dist.HalfNormal(5), "z": dist.Normal(0, 1)},
    likelihood={
        "relapse": lambda mu, scale, z, patient: dist.Bernoulli(logits=mu + scale * z[patient])
    },
    dims={"z": "patient"},
    groups="patient",
)

print("The data were simulated with scale 2.5.")
for node_count in (1, None):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", jb.ConvergenceWarning)
        fit = jb.mle(jb.marginalize_parameters(model, "z", node_count), data)
    print(f"{fit.marginalization}: {fit.estimate['scale']:.2f} ± {fit.stderr()['scale']:.2f}")
    for record in records:
        print(f"    {record.message}")

effects = fit.random_effects
print(f"The first patient's z is {effects['z'][0]:.2f} ± {effects.sd['z'][0]:.2f}.")
