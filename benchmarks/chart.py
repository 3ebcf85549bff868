"""Draw docs/speed.svg from the first table of docs/performance.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


def first_table():
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main():
    rows = first_table()[::-1]
    ratios = [float(row["÷ best peer"]) for row in rows]
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    colours = ["0.3", *["C0"] * (len(rows) - 1)]
    bars = axes.barh(
        [row["posterior"] for row in rows], [x - 1 for x in ratios], left=1, color=colours
    )
    axes.bar_label(bars, [f"{x:.3g}×" for x in ratios], padding=3)
    axes.set(xscale="log", xlim=(1, 1.6 * max(ratios)), xlabel="ESS per second ÷ the best peer's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
    return figure


if __name__ == "__main__":
    main()
