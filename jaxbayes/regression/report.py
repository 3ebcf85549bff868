"""The printed form of a regression's fit, in the layout of lme4's summary."""

import html
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbayes.errors import format_names
from jaxbayes.regression.design import Design
from jaxbayes.results.tables import TABLE_STYLE


class Section(NamedTuple):
    title: str
    table: pd.DataFrame
    has_index: bool = True


def describe_rows(design: Design) -> list[str]:
    """What was fitted, and what was left out."""
    line = f"Observations: {design.observation_count:,}"
    if design.weights is not None:
        line += f" (weights of {len(design.table):,} rows)"
    counts = {group.name: group.level_count for group in design.groups}
    if counts:
        line += "; groups: " + "; ".join(f"{name}, {count:,}" for name, count in counts.items())
    lines, missing_count = [line], int(design.is_incomplete.sum())
    unweighted_count = len(design.source) - len(design.table) - missing_count
    for count, cause in (missing_count, "missing values"), (unweighted_count, "a weight of 0"):
        if count:
            lines.append(f"{count:,} row{'s' * (count > 1)} dropped for {cause}")
    if design.aliased_names:
        lines.append(f"Rank deficient; columns dropped: {format_names(design.aliased_names)}")
    if design.categories is not None and design.specification.family != "ordinal":
        lines.append(f"Success: {design.response_name} = {design.categories[1]}")
    return lines


def build_sections(
    design: Design, estimate: Mapping[str, np.ndarray], summary: pd.DataFrame
) -> list[Section]:
    sections, start = [], 0
    if design.groups:
        sections.append(Section("Random effects", _build_variance_table(design, estimate), False))
    for title, names in zip(
        ["Fixed effects", "Zero inflation"], design.coefficient_names, strict=False
    ):
        sections.append(Section(title, summary.iloc[start : start + len(names)]))
        start += len(names)
    if not (design.groups and design.specification.family == "normal"):
        count = sum(np.size(estimate[name]) for name in design.auxiliary_names.values())
        table = summary.iloc[len(summary) - count :].drop(columns=["z", "p"])
        sections.append(Section("Family parameters", table))
    return [section for section in sections if len(section.table)]


def format_text(heading: list[str], sections: list[Section]) -> str:
    parts = [f"{x.title}:\n{x.table.to_string(index=x.has_index, **TABLE_STYLE)}" for x in sections]
    return "\n\n".join(["\n".join(heading), *parts])


def format_html(heading: list[str], sections: list[Section]) -> str:
    parts = [
        f"<b>{x.title}</b>{x.table.to_html(index=x.has_index, **TABLE_STYLE)}" for x in sections
    ]
    return f"<div><p>{'<br>'.join(map(html.escape, heading))}</p>{''.join(parts)}</div>"


def _build_variance_table(design: Design, estimate: Mapping[str, np.ndarray]) -> pd.DataFrame:
    rows = []
    for group in design.groups:
        for index, name in enumerate(group.effect_names):
            sd = estimate[group.format_sd(index)]
            correlations = [
                estimate[group.format_correlation(*x)] for x in group.pairs if x[1] == index
            ]
            text = " ".join(f"{x:5.2f}" for x in correlations)
            rows.append(("" if index else group.name, name, sd**2, sd, text))
    if design.specification.family == "normal":
        sigma = estimate[design.auxiliary_names["sigma"]]
        rows.append(("Residual", "", sigma**2, sigma, ""))
    table = pd.DataFrame(rows, columns=["Groups", "Name", "Variance", "Std.Dev.", "Corr"])
    return table if any(group.pairs for group in design.groups) else table.drop(columns="Corr")
