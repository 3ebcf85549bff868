"""Does a Likert scale measure the same trait in two countries, so that their means compare?"""

import numpy as np
import pandas as pd

import jaxbayes as jb

rng = np.random.default_rng(0)
is_second = np.arange(1600) >= 800
trust = rng.normal(size=1600) + 0.4 * is_second
responses = np.outer(trust, [0.8, 0.7, 0.7, 0.6, 0.7]) + 0.65 * rng.normal(size=(1600, 5))
responses[:, 4] += 0.5 * is_second  # The translation of q5 is easier to agree with.
frame = pd.DataFrame(np.digitize(responses, [-0.8, 0, 0.8]), columns=[f"q{k}" for k in range(1, 6)])
frame["country"] = np.where(is_second, "B", "A")


def fit_model(equal, partial=()):
    syntax = "trust =~ q1 + q2 + q3 + q4 + q5"
    return jb.SEM(syntax, ordered=True, group="country", equal=equal, partial=partial).fit(frame)


configural = fit_model([])
metric = fit_model(["thresholds", "loadings"])
scalar = fit_model(["thresholds", "loadings", "intercepts"])
print("Equal thresholds and loadings:", metric.likelihood_ratio_test(configural))
print("Equal intercepts too:", scalar.likelihood_ratio_test(metric))
print(scalar.modification_indices().head(3))

partial = fit_model(["thresholds", "loadings", "intercepts"], partial="q5 ~ 1")
print("Equal intercepts, except q5:", partial.likelihood_ratio_test(metric))
for name, fit in {"scalar": scalar, "partial": partial}.items():
    difference = fit.estimate["trust ~1.g2"] / fit.estimate["trust ~~ trust"] ** 0.5
    print(f"Difference of the means, {name} invariance: {difference:.2f} sd (true: 0.40)")
