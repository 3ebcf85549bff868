"""One gamma-Poisson posterior four ways: exactly, by quadrature, by Laplace and by sampling."""

import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

counts = jb.Model(
    prior={"rate": dist.Gamma(2, 1)},
    likelihood={"x": lambda rate: dist.Poisson(rate)},
)
x = np.random.default_rng(0).poisson(3, 512)
data = {"x": x[:4]}

exact = jb.conjugate(counts, data)
integrated = jb.quadrature(counts, data)
expanded = jb.laplace(counts, data, scale="natural")
draws = jb.sample(counts, data, seed=0)
bridged = draws.log_evidence(seed=0)

print(f"The posterior is {exact.posterior['rate']}: 2 + Σx = {2 + x[:4].sum()}, 1 + n = 5.")
print(f"exact log evidence  {exact.log_evidence:.12f}")
print(f"quadrature          {integrated.log_evidence:.12f} ± {integrated.error:.0e}")
print(f"bridge sampling     {bridged.value:.4f} ± {bridged.stderr:.4f}")
print(f"Laplace             {expanded.log_evidence:.4f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
curve = integrated.marginal("rate", at=np.linspace(0, 6, 61))
normal = dist.Normal(expanded.mode["rate"], expanded.covariance()["rate", "rate"] ** 0.5)
left.hist(draws["rate"].ravel(), 40, range=(0, 6), density=True, color="0.85", label="draws")
left.plot(curve.values, np.exp(exact.posterior["rate"].log_prob(curve.values)), label="exact")
left.plot(curve.values, curve.density, "k.", markersize=4, label="quadrature")
left.plot(curve.values, np.exp(normal.log_prob(curve.values)), "--", label="Laplace")
left.set(xlabel="rate", ylabel="density", title="The posterior after four counts")
left.legend(frameon=False)

# The total of n counts is Poisson(n × rate). Written so, one compilation serves every n.
total = counts.replace(likelihood={"x": lambda rate, n: dist.Poisson(n * rate)})
sizes = 2.0 ** np.arange(2, 10)
cases = [{"x": x[: int(n)].sum(), "n": n} for n in sizes]
errors = [jb.conjugate(total, d).log_evidence - jb.laplace(total, d).log_evidence for d in cases]
right.loglog(sizes, errors, "o", color="C1", label="Laplace")
right.loglog(sizes, errors[-1] * sizes[-1] / sizes, "k:", label="1 / n")
right.set(xlabel="n", ylabel="error of the log evidence", title="Laplace's error falls as 1 / n")
right.legend(frameon=False)
figure.savefig("evidence.png", dpi=120)
