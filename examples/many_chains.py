"""Hundreds of short chains on a logistic regression, with a checkpoint and a saved result.

On a GPU, leave out `chains` and `draws`: the defaults then suit the device.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 4))
truth = np.array([1.0, -0.5, 0.0, 0.25])
data = {"X": X, "y": rng.logistic(size=1000) < X @ truth}

model = jb.Model(
    prior={"beta": dist.Normal(0, 2).expand(4)},
    likelihood={"y": lambda X, beta: dist.Bernoulli(logits=X @ beta)},
)

# Run the script again, or interrupt it, and this call resumes from the file.
draws = jb.sample(model, data, seed=0, chains=256, draws=50, checkpoint="many_chains.checkpoint")
print(draws.attrs["method"])
print(draws.summary())

tree = draws.to_arviz()
nested = az.rhat_nested(tree, superchain_ids=np.arange(256) // 16)
print("Nested R-hat:", nested["beta"].values.round(4))
draws.save("many_chains.nc")

figure, axes = plt.subplots(1, 4, figsize=(10, 2.5), sharey=True, layout="constrained")
for k, axis in enumerate(axes):
    axis.hist(draws["beta"][..., k].ravel(), bins=50, density=True)
    axis.axvline(truth[k], color="black", label="true value")
    axis.set_xlabel(f"beta[{k}]")
axes[0].legend()
figure.savefig("many_chains.png")
