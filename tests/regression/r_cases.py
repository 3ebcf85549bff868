"""Simulated regressions whose R output is kept in r_results.json.

To make that file again: `python -m tests.regression.r_cases Rscript`, with the R packages lme4,
glmmTMB and jsonlite installed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

DIRECTORY = Path(__file__).parent
# For each name: the formula, the options of jb.Regression, those of fit, and the call in R.
FIXED_CASES = {
    "interactions": ("y ~ (x + a + b)^2 - x:b", {}, {"reml": True}, "lm(F, d)"),
    "no intercept": ("y ~ 0 + x:a + b + a", {}, {}, "lm(F, d)"),
    "nested": ("y ~ a/x + I(x^2) + I(x > 0 & t < 2)", {}, {}, "lm(F, d)"),
    "splines": ("y ~ bs(x, df = 6) + poly(t, 2) + scale(n)", {}, {}, "lm(F, d)"),
    "natural spline": ("y ~ ns(x, 4) + a", {}, {}, "lm(F, d)"),
    "contrasts": ("y ~ C(a, contr.sum) * C(b, contr.helmert)", {}, {}, "lm(F, d)"),
    "cloglog": ("flag ~ x + a", {"family": "bernoulli", "link": "cloglog"}, {},
                "glmmTMB(F, d, binomial('cloglog'))"),
    "gamma": ("size ~ x + b", {"family": "gamma", "link": "inverse"}, {},
              "glmmTMB(F, d, Gamma('inverse'), start = list(beta = c(1, 0, 0)))"),
    "student t": ("heavy ~ x", {"family": "student_t"}, {}, "glmmTMB(F, d, t_family)"),
    "beta": ("share ~ x + a", {"family": "beta"}, {}, "glmmTMB(F, d, beta_family)"),
    "log normal mean": ("size ~ x", {"link": "log"}, {}, "glmmTMB(F, d, gaussian('log'))"),
    "square root": ("count ~ b", {"family": "poisson", "link": "sqrt"}, {},
                    "glm(F, poisson('sqrt'), d)"),
}  # fmt: skip
MIXED_CASES = {
    "three effects": ("y ~ x + t + (x + t | g)", {}, {}, "lmer(F, d, control = tight)"),
    "nested groups": ("y ~ x + a + (1 | g/h)", {}, {"reml": False},
                      "lmer(F, d, REML = FALSE, control = tight)"),
    "crossed slopes": ("y ~ x + (x | g) + (1 | item) + (1 | g:b)", {}, {},
                       "lmer(F, d, control = tight)"),
    "singular": ("heavy ~ x + (x | item)", {}, {}, "lmer(F, d, control = tight)"),
    "offset": ("count ~ x + offset(log(t)) + (x | g)", {"family": "poisson"}, {},
               "glmmTMB(F, d, poisson)"),
    "probit": ("cbind(k, n - k) ~ x + (1 | g)", {"family": "binomial", "link": "probit"}, {},
               "glmmTMB(F, d, binomial('probit'))"),
    "mixed gamma": ("size ~ x + (1 | g)", {"family": "gamma"}, {}, "glmmTMB(F, d, Gamma('log'))"),
    "mixed beta": ("share ~ x + (1 | g)", {"family": "beta"}, {}, "glmmTMB(F, d, beta_family)"),
    "mixed zeros": ("zeros ~ x + (1 | g)",
                    {"family": "negative_binomial", "zero_inflation": "~ t + (1 | item)"}, {},
                    "glmmTMB(F, d, nbinom2, ziformula = ~ t + (1 | item))"),
}  # fmt: skip
CASES = FIXED_CASES | MIXED_CASES
NEW_ROWS = [3, 100, 399]


def simulate_frame(row_count=400):
    rng = np.random.default_rng(18)
    g, h, item = (rng.integers(size, size=row_count) for size in (20, 3, 12))
    x, t = rng.normal(size=row_count), rng.uniform(1, 3, row_count)
    a, b = rng.choice(list("pqr"), row_count), rng.choice(list("uv"), row_count)
    effects = rng.normal(size=(20, 3))[g] * [0.7, 0.4, 0.5]
    eta = 0.3 + (0.5 + effects[:, 1]) * x + effects[:, 0]
    nested = rng.normal(0, 0.5, (20, 3))[g, h] + rng.normal(0, 0.4, (20, 2))[g, 1 * (b == "u")]
    crossed, n = rng.normal(0, 0.8, 12)[item], rng.integers(1, 9, row_count)
    mean = expit(eta)
    return pd.DataFrame(
        {"g": g, "h": h, "item": item, "x": x, "t": t, "a": a, "b": b, "n": n}
        | {
            "y": rng.normal(eta + 0.4 * (a == "q") + effects[:, 2] * t + nested + crossed, 0.6),
            "flag": rng.binomial(1, mean),
            "k": rng.binomial(n, mean),
            "count": rng.poisson(t * np.exp(eta)),
            "size": rng.gamma(3, np.exp(eta / 3) / 3),
            "share": rng.beta(12 * mean, 12 * (1 - mean)),
            "heavy": x + rng.standard_t(4, row_count),
            "zeros": rng.negative_binomial(4, 4 / (4 + np.exp(1 + eta)))
            * rng.binomial(1, expit(2 - t / 2 + crossed)),
        }
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        simulate_frame().to_csv(data_path := Path(directory) / "data.csv", index=False)
        calls = {name: case[3].replace("(F,", f"({case[0]},") for name, case in CASES.items()}
        arguments = [data_path, json.dumps(calls), json.dumps(NEW_ROWS)]
        script, output = DIRECTORY / "r_cases.R", DIRECTORY / "r_results.json"
        subprocess.run([sys.argv[1], script, *arguments, output], check=True)
