"""A NumPyro model, unchanged, through sampling, prediction and the Laplace approximation."""

import numpy as np
import numpyro
import numpyro.distributions as nd

import jaxbayes as jb


def dose_response(dose, responded=None):
    intercept = numpyro.sample("intercept", nd.Normal(0, 2))
    slope = numpyro.sample("slope", nd.Normal(0, 2))
    with numpyro.plate("patient", len(dose)):
        numpyro.sample("response", nd.Bernoulli(logits=intercept + slope * dose), obs=responded)


rng = np.random.default_rng(0)
dose = rng.uniform(0, 2, 200)
data = {"dose": dose, "responded": rng.logistic(size=200) < 1.5 * dose - 1}

model = jb.convert_numpyro_model(dose_response)
draws = jb.sample(model, data, seed=0)
print(draws.summary())
print(
    "Response rates:",
    draws.predict({"dose": np.array([0.0, 2.0])}, seed=1)["response"].mean((0, 1)),
)
print("Log evidence:", jb.laplace(model, data).log_evidence)
