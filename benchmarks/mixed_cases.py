"""The regressions whose R results are in a reference directory, as calls of `jb.Regression`."""

import json
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import jaxbayes as jb

CASES = [
    *("insurance/unweighted", "insurance/weighted", "housing/logit", "housing/probit"),
    *("sleepstudy/reml", "sleepstudy/ml", "sleepstudy/uncorrelated_reml"),
    *("sleepstudy/uncorrelated_ml", "penicillin/reml", "penicillin/ml"),
    *("cbpp/laplace", "cbpp/agq25", "grouseticks/laplace", "verbagg/laplace"),
    *("salamanders/nbinom2", "salamanders/zero_inflated_poisson", "insteval/reml", "insteval/ml"),
]
FAMILIES = {"gaussian": "normal", "nbinom2": "negative_binomial"}


class Case(NamedTuple):
    regression: jb.Regression
    frame: pd.DataFrame
    options: dict
    reference: dict


def load_case(directory: Path, name: str) -> Case:
    data_name, fit_name = name.split("/")
    description = json.loads((directory / f"{data_name}.json").read_text())
    reference = description["fits"][fit_name]
    frame = pd.read_csv(directory / description["data"])
    for column, factor in description["factors"].items():
        is_response = reference["formula"].startswith(f"{column} ~")
        frame[column] = pd.Categorical(frame[column].astype(str), factor["levels"], is_response)
    regression = jb.Regression(
        reference["formula"],
        FAMILIES.get(reference["family"], reference["family"]),
        link=reference["link"],
        weights=reference.get("weights"),
        zero_inflation=reference.get("zi_formula"),
    )
    node_count = 25 if fit_name == "agq25" else 1
    options = {"reml": reference["method"] == "REML", "node_count": node_count}
    return Case(regression, frame, options, reference)
