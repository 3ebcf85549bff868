"""A conjugate posterior as the next prior: a success rate, learnt from one batch after another."""

import jaxbayes as jb
from jaxbayes import distributions as dist

model = jb.Model(prior={"p": dist.Beta(1, 1)}, likelihood={"hits": lambda p: dist.Binomial(20, p)})

log_evidence = 0.0
for hits in (13, 11, 16):
    result = jb.conjugate(model, {"hits": hits})
    log_evidence += result.log_evidence
    model = model.replace(prior=result.posterior)
    print(f"after {hits} of 20: {result}")

print(f"log evidence of all three batches: {log_evidence:.4f}")
