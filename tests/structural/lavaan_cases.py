"""Models whose lavaan output is kept in lavaan.json.

To make that file again: `python -m tests.structural.lavaan_cases Rscript`, with the R packages
lavaan and jsonlite installed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

DIRECTORY = Path(__file__).parent
TWO = "f =~ x1 + x2 + x3; g =~ x4 + x5 + x6"
THREE = TWO + "; h =~ x7 + x8 + x9"
INVARIANT = {"group": "school", "equal": ["loadings", "intercepts"]}
GROWTH = "i =~ 1*x1 + 1*x2 + 1*x4 + 1*x6; s =~ 0*x1 + 1*x2 + 2*x4 + 3*x6"
ITEMS, ORDINAL = TWO.replace("x", "u"), {"ordered": [f"u{k}" for k in range(1, 7)]}
MIXED = "f =~ u1 + u2 + x3; g =~ x5 + u4 + x6"
METRIC = ["loadings", "thresholds"]
SCALAR = {"group": "school", "equal": [*METRIC, "intercepts"]}
# For each name: the syntax, the options of jb.SEM, and the columns that have missing values.
CASES = {
    "mediation": ("x4 ~ a*z1 + z2; x7 ~ b*x4 + c*z1; x8 ~ x4; ab := a*b; t := ab + c^2", {}, []),
    "mimic": (TWO + "; f ~ z1 + z2; g ~ f; x7 ~ g; x8 ~ f; x1 ~~ x4", {}, []),
    "second order": (THREE + "; top =~ f + g + h", {"std_lv": True}, []),
    "modifiers": ('f =~ NA*x1 + x2 + equal("f=~x2")*x3 + 0.2*x4; f~~2*f; g=~x5; x2~1', {}, []),
    "label on a marker": ("f =~ a*x1 + x2 + x3; g =~ x4 + a*x5 + x6; x2~~v*x2; x3~~v*x3", {}, []),
    "loop": ("x1 ~ x4 + x2; x4 ~ x1 + x5 + z1; x1 ~~ x4", {}, []),
    "random predictor": ("x4 ~ x1 + x2 + z1; x1 ~~ x2", {}, []),
    "growth": ("i =~ 1*x1 + 1*x2 + 1*x4 + 1*x6; s =~ 0*x1 + 1*x2 + 2*x4 + 3*x6; i + s ~ 1;"
               "x1 + x2 + x4 + x6 ~ 0*1", {}, []),
    "configural": ("f =~ x1 + c(a, b)*x2 + x3 + x4; d := a - b", {"group": "school"}, []),
    "scalar": (TWO + "; g ~ f + z1", {**INVARIANT, "partial": ["x3 ~ 1"]}, []),
    "scalar, unit variances": (TWO, {**INVARIANT, "std_lv": True}, []),
    "missing": (TWO + "; g ~ f + z1", {}, ["x1", "x2", "x5"]),
    "missing, in groups": (TWO, INVARIANT, ["x1", "x5"]),
    "listwise": (TWO, {"missing": "listwise"}, ["x1", "x5"]),
    "partial marker": (TWO, {"group": "school", "equal": "loadings", "partial": "f =~ x1"}, []),
    "marker labels": ("f =~ c(a, b)*x1 + x2 + x3; g =~ c(1, NA)*x4 + x5 + x6", INVARIANT, []),
    "growth defaults": (GROWTH + "; i + s ~ z1; x2 ~ z2", {"growth": True}, []),
    "growth, in groups": (GROWTH, {"growth": True, "group": "school"}, ["x2"]),
    "orthogonal": (THREE + "; f ~~ g", {"orthogonal": True, "meanstructure": True}, []),
    "no means": (TWO, {"group": "school", "meanstructure": False}, []),
    "effects coding": ("f =~ NA*x1 + a*x1 + b*x2 + c*x3; g =~ x4 + x5 + x6; x1 ~ i*1; x2 ~ j*1;"
                       "x3 ~ k*1; f ~ 1; a == 3 - b - c; 0 == i + j + k", {}, []),
    "nonlinear equality": ("x4 ~ a*z1; x7 ~ b*x4 + c*z1; ab := a*b; ab == c^2; 2*ab == 2*c^2",
                           {}, []),
    "inequalities": ("f =~ x1 + a*x2 + b*x3; g =~ x4 + c*x5 + x6; a > b; c > 0", {}, []),
    "bounds": ("f =~ x1 + lower(0.9)*x2 + x3 + upper(5)*x4", {}, []),
    "interaction": ("x4 ~ z1 + z2 + a*z1:z2; p := pnorm(a); q := qnorm(p / 2)", {}, []),
    "moderated mediation": ("x4 ~ z1; x7 ~ x4 + z2 + x4:z2", {}, []),
    "blocks": ("group: 1\nf =~ x1 + a*x2 + x3 + x4\ngroup: 2\nf =~ x1 + a*x2 + x3 + x4\nx1 ~~ x4",
               {"group": "school"}, []),
    "invariant blocks": (f"group: 1\n{TWO}\ngroup: 2\n{TWO}; x1 ~~ x4", INVARIANT, []),
    "constants": ("f =~ x1 + c(rep(a, 2))*x2 + (4/3)*x3 + rep(0.5, 2)*x4", {"group": "school"}, []),
    "several lines": ("f =~ x1 + x2 + x3 + x4; f =~ NA*x1; f =~ a*x1 + a*x2; f ~~ 1*f", {}, []),
    "phantom": ("x1 ~ z1; x2 ~ z1; p =~ 0; p ~~ 0*p; p ~ a*x1; x2 ~ 2*p; x3 ~ x2", {}, []),
    "MLM": (TWO + "; g ~ f + z1 + z2", {"estimator": "MLM"}, []),
    "MLM, nested": (TWO + "; g ~ f + 0*z1 + z2", {"estimator": "MLM"}, []),
    "MLM, in groups": (TWO + "; g ~ z1", {"estimator": "MLM", **INVARIANT}, ["x1"]),
    "MLM, clusters": (TWO + "; f ~ z1", {"estimator": "MLM", "cluster": "room"}, []),
    "MLR": (TWO + "; g ~ f + z1", {"estimator": "MLR", "group": "school"}, []),
    "MLR, nested": (TWO + "; g ~ f + z1", {"estimator": "MLR", **INVARIANT}, []),
    "MLR, missing": (TWO + "; g ~ f + z1", {"estimator": "MLR", **INVARIANT}, ["x1", "x5"]),
    "MLR, constrained": ("f =~ x1 + a*x2 + b*x3 + x4 + x5; a + b == 2", {"estimator": "MLR"}, []),
    "clusters, missing": (TWO, {"cluster": "room"}, ["x1", "x5"]),
    "clusters, in groups": (TWO + "; f ~ z1", {"cluster": "room", "group": "school"}, []),
    "ordinal": (ITEMS, ORDINAL, []),
    "ordinal, nested": (ITEMS.replace("u2", "a*u2").replace("u5", "a*u5"), ORDINAL, []),
    "ordinal, theta": (ITEMS + "; u2 ~~ u5", {**ORDINAL, "parameterization": "theta"}, []),
    "ordinal, listwise": (ITEMS, {**ORDINAL, "std_lv": True}, ["u1", "u5"]),
    "ordinal, clusters": (ITEMS, {**ORDINAL, "cluster": "room"}, []),
    "ordinal, constrained": ("f =~ u1 + a*u2 + b*u3 + u4 + u5 + u6; a + b == 2", ORDINAL, []),
    "ordinal, configural": (ITEMS, {**ORDINAL, "group": "school"}, []),
    "ordinal, metric": (ITEMS, {**ORDINAL, "group": "school", "equal": METRIC}, []),
    "ordinal, scalar": (ITEMS, {**ORDINAL, **SCALAR, "partial": "u3 | t1"}, []),
    "ordinal, strict": (ITEMS, {**ORDINAL, "group": "school", "parameterization": "theta",
                                "equal": [*SCALAR["equal"], "residuals"]}, []),
    "ordinal, stated": (ITEMS + "; u2 | a*t1 + b*t2; u6 | a*t1 + b*t2; u6 ~*~ NA*u6", ORDINAL, []),
    "ordinal, covariates": (ITEMS + "; f ~ z1 + z2; g ~ f; u2 ~ z1", ORDINAL, []),
    "ordinal mediator": ("u2 ~ a*z1; u4 ~ b*u2 + z1; x7 ~ u4 + z2; ab := a*b",
                         {"ordered": ["u2", "u4"], "parameterization": "theta"}, []),
    "mixed": (MIXED, {"ordered": ["u1", "u2", "u4"]}, []),
    "mixed, pairwise": (MIXED + "; g ~ f + z1", {"ordered": ["u1", "u2", "u4"],
                                                "missing": "pairwise"}, ["u1", "x5", "x6"]),
    "mixed, in groups": (MIXED + "; g ~ f + z1", {"ordered": ["u1", "u2", "u4"], **SCALAR}, []),
}  # fmt: skip
NESTED_IN = {
    "MLM, nested": "MLM",
    "MLR, nested": "MLR",
    "ordinal, nested": "ordinal",
    "ordinal, metric": "ordinal, configural",
    "ordinal, scalar": "ordinal, configural",
}
SCORED = [
    *("mimic", "second order", "modifiers", "label on a marker", "growth", "missing", "listwise"),
    *("ordinal", "mixed"),
]
LAVAAN_OPTIONS = {"equal": "group.equal", "partial": "group.partial", "std_lv": "std.lv"}


def simulate_frame(incomplete_columns=(), n=300):
    """RandomState's stream is frozen, so these rows never change. u1..u9 are x1..x9, binned."""
    rng = np.random.RandomState(1)
    z, school = rng.normal(size=(n, 2)) + np.array([3, -1]), rng.randint(2, size=n)
    general = 0.4 * z[:, 0] - 0.3 * z[:, 1] + rng.normal(size=n) + 0.4 * school
    factors = 0.6 * general[:, None] + 0.7 * rng.normal(size=(n, 3))
    rows = factors @ np.kron(np.eye(3), [1, 0.7, 1.3]) + 0.7 * rng.standard_t(8, (n, 9))
    frame = pd.DataFrame(rows, columns=[f"x{k}" for k in range(1, 10)])
    for k, column in enumerate(rows.T):
        frame[f"u{k + 1}"] = 1 + np.digitize(column, sorted([0.8, 1.6, 0, 2.2][: k % 4 + 1]))
    for name in incomplete_columns:
        frame[name] = frame[name].mask(rng.rand(n) < 0.1 + 0.2 * (rows[:, 2] > 1))
    room = np.argsort(np.argsort(general + rows[:, 8])) // 4
    return frame.assign(
        z1=z[:, 0], z2=z[:, 1], school=np.array(["south", "north"])[school], room=room
    )


def build_job(name, csv):
    syntax, options, incomplete_columns = CASES[name]
    simulate_frame(incomplete_columns).to_csv(csv, index=False)
    if incomplete_columns and "ordered" not in options and options.get("estimator") != "MLM":
        options = {"missing": "ml"} | options
    return {
        "call": "growth" if "growth" in options else "sem",
        "syntax": syntax,
        "csv": csv,
        "options": {LAVAAN_OPTIONS.get(k, k): x for k, x in options.items() if k != "growth"},
        "has_scores": name in SCORED,
        "nested_in": NESTED_IN.get(name),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        jobs = {name: build_job(name, f"{directory}/{k}.csv") for k, name in enumerate(CASES)}
        (path := Path(directory, "jobs.json")).write_text(json.dumps(jobs))
        command = [sys.argv[1], DIRECTORY / "lavaan.R", path, DIRECTORY / "lavaan.json"]
        subprocess.run(command, check=True)
