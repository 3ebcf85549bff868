"""When did a rate of accidents fall? Gibbs sampling of a change point, on simulated counts."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

year = np.arange(1900, 2000)
data = {"year": year, "accidents": np.random.default_rng(1).poisson(np.where(year <= 1940, 3, 1))}

model = jb.Model(
    prior={
        "early": dist.Gamma(1, 1),
        "late": dist.Gamma(1, 1),
        "change": dist.DiscreteUniform(1900, 1998),
    },
    derived={"rate": lambda early, late, change, year: jnp.where(year <= change, early, late)},
    likelihood={"accidents": lambda rate: dist.Poisson(rate)},
)

print(jb.Gibbs().plan(model, data))
draws = jb.sample(model, data, seed=0)  # A discrete parameter makes Gibbs the default.
print(draws.summary(["early", "late"]))
print("5%, 50% and 95% points of the change:", np.quantile(draws["change"], [0.05, 0.5, 0.95]))

figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
top.plot(year, data["accidents"], ".", color="grey", label="observed")
top.plot(year, draws["rate"].mean(axis=(0, 1)), label="posterior mean rate")
top.set_ylabel("accidents")
top.legend()
bottom.hist(draws["change"].ravel(), bins=year - 0.5, density=True)
bottom.set(xlabel="last year of the early rate", ylabel="posterior probability")
figure.savefig("change_point.png")
print("The plot is in change_point.png.")
