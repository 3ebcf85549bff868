"""The path diagram: causes on the left, effects on the right, and indicators by their factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.structural.ram.table import Row, Table
from jaxbayes.structural.syntax.parser import COVARIANCE, LOADING, REGRESSION

BOX_HEIGHT, BOX_SPACING = 0.32, 0.16  # of a box, and between boxes, in inches
ARROW_LENGTH = 1.2  # the length of an arrow
CHARACTER_WIDTH = 0.075

type Positions = dict[str, np.ndarray]


def draw_diagram(table: Table, estimates: Mapping[str, float], group: int, ax: Any) -> Any:
    """Boxes are observed and ellipses latent. Fixed paths are dashed, and covariances are arcs."""
    import matplotlib.pyplot as plt
    from matplotlib.patches import Ellipse, Rectangle

    rows = [row for row in table.rows if row.group == group and _is_drawn(row)]
    width = max(0.55, CHARACTER_WIDTH * max(map(len, table.variables)) + 0.25)
    positions = _compute_positions(table, rows, width + ARROW_LENGTH)
    corners = np.array(list(positions.values()))
    margin = np.array([width / 2 + 1.1, 0.5])
    low, high = corners.min(0) - margin, corners.max(0) + margin
    if ax is None:
        ax = plt.figure(figsize=tuple(np.minimum(high - low, 60))).add_axes((0, 0, 1, 1))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set_axis_off()
    shapes = {}
    for name, (x, y) in positions.items():
        shape: Any = Rectangle(
            (x - width / 2, y - BOX_HEIGHT / 2), width, BOX_HEIGHT, facecolor="white"
        )
        if name in table.latent:
            shape = Ellipse((x, y), width + 0.15, 1.6 * BOX_HEIGHT, facecolor="#e8eef6")
        shape.set(edgecolor="black", zorder=3)
        shapes[name] = ax.add_patch(shape)
        ax.text(x, y, name, ha="center", va="center", size=9, zorder=4, parse_math=False)
    for row in rows:
        effect, cause = (list(table.variables)[k] for k in table.get_cell(row))
        _draw_edge(ax, row, cause, effect, positions, shapes, estimates[row.name], width)
    return ax


def _is_drawn(row: Row) -> bool:
    is_link = row.op in (LOADING, REGRESSION, COVARIANCE) and not row.is_variance
    return is_link and row.role == "parameter" and row.value != 0


def _compute_positions(table: Table, rows: list[Row], stride: float) -> Positions:
    """Columns by depth. Indicators share the last, and each factor is level with its own."""
    names = list(table.variables)
    paths = [(*table.get_cell(row), row.op) for row in rows if row.op != COVARIANCE]
    structural = {k for i, j, op in paths if op != LOADING for k in (i, j)}
    leaves: dict[str, list[str]] = {name: [] for name in names}
    for i, j, _ in paths:
        if names[i] in table.observed and i not in structural and names[i] in leaves:
            leaves[names[j]].append(names[i])
            del leaves[names[i]]
    depth = _compute_depths(list(leaves), [(names[j], names[i]) for i, j, _ in paths])
    last, pitch, bottom = max(depth.values()), BOX_HEIGHT + BOX_SPACING, 0.0
    positions: dict[str, tuple[float, float]] = {}
    for factor in sorted(filter(leaves.__getitem__, leaves), key=depth.__getitem__):
        heights = bottom - pitch * np.arange(len(leaves[factor]))
        positions |= {
            x: ((last + 1) * stride, y) for x, y in zip(leaves[factor], heights, strict=True)
        }
        positions[factor], bottom = (
            (depth[factor] * stride, heights.mean()),
            heights[-1] - 1.5 * pitch,
        )
    middle = (bottom + 1.5 * pitch) / 2
    for column in range(last + 1):
        pending = [name for name in leaves if depth[name] == column and name not in positions]
        # They stay out of the bands that loadings cross, and off the line from first to last.
        if any(leaves[name] and depth[name] <= column for name in leaves):
            top = bottom
        else:
            top = middle + pitch * (len(pending) - 1 + 3 * (0 < column < last))
        positions |= {
            name: (column * stride, top - 2 * pitch * k) for k, name in enumerate(pending)
        }
    return {name: np.array(position) for name, position in positions.items()}


def _is_blocked(start: np.ndarray, end: np.ndarray, positions: Positions) -> bool:
    """Whether a straight arrow would pass through another variable."""
    points = start + np.linspace(0, 1, 40)[:, None] * (end - start)
    others = [x for x in positions.values() if (x != start).any() and (x != end).any()]
    return any((np.abs(points - position) < BOX_HEIGHT).all(1).any() for position in others)


def _compute_depths(names: list[str], paths: list[tuple[str, str]]) -> dict[str, int]:
    """The longest chain of causes behind each variable. Paths that close a loop are skipped."""
    depth: dict[str, int] = {}

    def visit(name: str, chain: frozenset[str]) -> int:
        if name not in depth:
            causes = [a for a, b in paths if b == name and a not in chain and (b, a) not in paths]
            depth[name] = max([visit(cause, chain | {name}) + 1 for cause in causes] or [0])
        return depth[name]

    return {name: visit(name, frozenset([name])) for name in names}


def _draw_edge(
    ax: Any,
    row: Row,
    cause: str,
    effect: str,
    positions: Positions,
    shapes: Any,
    value: float,
    width: float,
) -> None:
    from matplotlib.patches import FancyArrowPatch

    start, end = positions[cause].copy(), positions[effect].copy()
    is_covariance, is_stacked = row.op == COVARIANCE, abs(start[0] - end[0]) < 1e-9
    rightmost = max(position[0] for position in positions.values())
    bend, patches = 0.0, {"patchA": shapes[cause], "patchB": shapes[effect]}
    if is_covariance and is_stacked:
        outward = 1 if 0 < start[0] == rightmost else -1
        start[0] = end[0] = start[0] + outward * (width / 2 + 0.03)
        length = abs(end[1] - start[1])
        bend = outward * np.sign(end[1] - start[1]) * min(0.2 + 0.45 * length, 1.6) / length
    elif is_covariance or is_stacked or (row.op != LOADING and _is_blocked(start, end, positions)):
        bend = 0.3
    color = "#707070" if is_covariance else "black"
    arrow = FancyArrowPatch(
        tuple(start),
        tuple(end),
        arrowstyle="<|-|>" if is_covariance else "-|>",
        connectionstyle=f"arc3,rad={bend}",
        linestyle="-" if row.value is None else "--",
        linewidth=0.8,
        color=color,
        mutation_scale=9,
        **patches,
    )
    ax.add_patch(arrow)
    control = (start + end) / 2 + bend * np.array([end[1] - start[1], start[0] - end[0]])
    t = 0.5 if bend else max(0.55, 1 - (width / 2 + 0.5) / float(np.linalg.norm(end - start)))
    x, y = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
    text = f"{value:.2f}" if 0.01 <= abs(value) < 1e4 else f"{value:.2g}"
    ax.text(x, y, text, ha="center", va="center", size=8, color=color, bbox=box, zorder=2)
