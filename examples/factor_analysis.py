"""Twelve questions and an unknown number of traits: choose the number, rotate, and plot."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxbayes as jb

rng = np.random.default_rng(0)
traits = rng.multivariate_normal(np.zeros(3), 0.3 + 0.7 * np.eye(3), 500)
answers = np.kron(traits, [0.8, 0.7, 0.6, 0.5]) + 0.65 * rng.normal(size=(500, 12))
frame = pd.DataFrame(answers, columns=[f"q{k}" for k in range(1, 13)])

table = jb.FactorAnalysis(factors=4).compare(frame)
print(table.round(3).to_string())
fit = jb.FactorAnalysis(factors=table.bic.idxmin(), rotation="oblimin").fit(frame)
print(fit.loadings.assign(uniqueness=fit.uniquenesses).round(2))
print(fit.factor_correlations.round(2))

errors = fit.stderr()
figure, axes = plt.subplots(1, fit.loadings.shape[1], sharex=True, sharey=True, figsize=(8, 3.5))
for ax, (factor, loadings) in zip(axes, fit.loadings.items(), strict=True):
    margins = [1.96 * errors[f"{factor} =~ {question}"] for question in frame]
    ax.errorbar(loadings, frame.columns, xerr=margins, fmt="o", markersize=4)
    ax.axvline(0, color="grey", linewidth=0.5)
    ax.set(title=factor, xlabel="loading, with 95% interval")
axes[0].invert_yaxis()
figure.savefig("factor_analysis.png", dpi=150, bbox_inches="tight")
