"""Which of 5,000 genes respond to a treatment? One negative binomial regression for each."""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist

rng = np.random.default_rng(0)
gene_count, treated = 5000, np.repeat([0, 1], 30)
effects = np.where(rng.random(gene_count) < 0.1, rng.choice([-0.8, 0.8], gene_count), 0)
means = np.exp(rng.normal(4, 0.7, (gene_count, 1)) + effects[:, None] * treated)
data = {"treated": treated, "count": rng.negative_binomial(4, 4 / (4 + means))}

model = jb.Model(
    prior={"base": dist.Normal(4, 2), "effect": dist.Normal(0, 1), "size": dist.LogNormal(1, 1)},
    likelihood={
        "count": lambda base, effect, size, treated: dist.NegativeBinomial(
            jnp.exp(base + effect * treated), size
        )
    },
)
fit = jb.mle(model, data, batch="count")
print(fit.counts)

p_values = 2 * stats.norm.sf(abs(fit.estimate["effect"] / fit.stderr()["effect"]))
is_selected = stats.false_discovery_control(p_values) < 0.05
print(f"Wald tests select {is_selected.sum()} genes, {np.sum(effects[is_selected] == 0)} falsely.")

null = model.replace(
    prior={"effect": None},
    likelihood={"count": lambda base, size: dist.NegativeBinomial(jnp.exp(base), size)},
)
log_evidences = [jb.laplace(each, data, batch="count").log_evidence for each in (model, null)]
is_selected = log_evidences[0] - log_evidences[1] > np.log(20)
print(
    f"Bayes factors above 20 select {is_selected.sum()}, {np.sum(effects[is_selected] == 0)} "
    f"falsely."
)
