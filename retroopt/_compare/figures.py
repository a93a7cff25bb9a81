"""The pictures of a comparison."""

import math
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from retroopt._compare.comparison import Comparison
from retroopt._compare.statistics import Row
from retroopt._compare.tables import failure_note, label

P = ParamSpec("P")


def _styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> Figure:
        # Users' names are text, never mathematics.
        with mpl.rc_context(
            {
                "text.parse_math": False,
                "text.usetex": False,
                "font.size": 9,
                "axes.spines.top": False,
                "axes.spines.right": False,
            }
        ):
            return draw(*args, **kwargs)

    return styled


@_styled
def learning_curves(comparison: Comparison, metric: str) -> Figure:
    """The mean over seeds, with a band of one standard deviation. One panel a grid point."""
    points, colours = _by_point(comparison), _colours(comparison)
    columns = min(len(points), 5 if len(points) % 5 == 0 else 4)
    lines = math.ceil(len(points) / columns)
    figure = Figure((max(6.5, 2.3 * columns), 0.8 + (3 if columns == 1 else 2.2) * lines))
    figure.set_layout_engine("constrained")
    panels = figure.subplots(lines, columns, squeeze=False, sharex=True, sharey=True).flatten()
    late: list[float] = []
    for panel, (point, rows) in zip(panels, points.items(), strict=False):
        for row in rows:
            curves = [[value for _, value in run.curve(metric)] for run in comparison.runs_of(row)]
            table = np.full((len(curves), max(map(len, curves))), np.nan)
            for line, curve in zip(table, curves, strict=True):
                line[: len(curve)] = np.array(curve, dtype=float)
            values = np.ma.masked_invalid(table)
            mean, spread = values.mean(0), values.std(0)
            reports, colour = np.arange(1, table.shape[1] + 1), colours[row.arm]
            panel.plot(reports, mean, color=colour, marker="o" if len(reports) == 1 else None)
            panel.fill_between(
                reports, mean - spread, mean + spread, color=colour, alpha=0.12, lw=0
            )
            late += mean[len(mean) // 5 :].compressed().tolist()
        panel.set_title(point, fontsize=8)
        if not any(run.curve(metric) for row in rows for run in comparison.runs_of(row)):
            panel.text(0.5, 0.5, "not reported", ha="center", transform=panel.transAxes)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for panel in panels[len(points) :]:
        panel.set_visible(False)
    low, high = panels[0].get_ylim()
    if (
        late and 0 < (span := max(late) - min(late)) < (high - low) / 3
    ):  # Early reports dwarf these.
        panels[0].set_ylim(min(late) - span / 4, max(late) + span / 2)
    figure.supxlabel("report", fontsize=9)
    figure.supylabel(metric, fontsize=9)
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    figure.legend(
        handles, list(colours), loc="outside upper center", ncols=max(4, columns), frameon=False
    )
    return figure


@_styled
def paired_differences(comparison: Comparison) -> Figure:
    """Each seed's difference from the baseline, their mean, and its interval."""
    rows = [row for row in comparison.rows if row.arm != comparison.baseline]
    figure = Figure((7.5, 1 + 0.27 * len(rows)), layout="constrained")
    axes, colours, metric = figure.subplots(), _colours(comparison), comparison.metric
    reach = 0.0
    for height, row in enumerate(rows):
        baseline = comparison.runs_of(comparison.row(comparison.baseline, **row.grid))
        pairs = zip(comparison.runs_of(row), baseline, strict=True)
        scores = np.array([(a.final(metric), b.final(metric)) for a, b in pairs], dtype=float)
        colour, gaps = colours[row.arm], scores[:, 0] - scores[:, 1]
        reach = max(reach, np.nan_to_num(np.abs(gaps)).max())
        axes.plot(gaps, [height] * len(scores), ".", color=colour, alpha=0.5)
        if row.interval:
            axes.plot(row.interval, [height, height], color=colour)
        if row.difference is not None:
            axes.plot(row.difference, height, "D", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    if reach:  # With few seeds an interval is so wide that it would squeeze the points to a line.
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, -3 * reach), min(right, 3 * reach))
    names = [
        ", ".join(filter(None, (label(row.grid), row.arm))) + failure_note(row) for row in rows
    ]
    axes.set_yticks(range(len(rows)), names)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    side = "left" if comparison.goal == "min" else "right"
    axes.set_xlabel(f"{metric} minus {comparison.baseline} ({side} is better)")
    return figure


@_styled
def difference_map(comparison: Comparison) -> Figure:
    """Grid points by arms. With momentum in the grid and an arm for each kappa, it maps the two."""
    points = {
        point: [row for row in rows if row.arm != comparison.baseline]
        for point, rows in _by_point(comparison).items()
    }
    arms = [row.arm for row in next(iter(points.values()))]
    values = np.array([[row.difference for row in rows] for rows in points.values()], dtype=float)
    limit = float(np.nan_to_num(np.abs(values)).max()) or 1.0
    digits = max(0, 1 - math.floor(math.log10(limit)))
    figure = Figure((3.6 + 1.05 * len(arms), 1.3 + 0.4 * len(points)), layout="constrained")
    axes = figure.subplots()
    colours = "RdBu_r" if comparison.goal == "min" else "RdBu"
    image = axes.pcolormesh(values, cmap=colours, vmin=-limit, vmax=limit)
    for y, rows in enumerate(points.values()):
        for x, row in enumerate(rows):
            text = "" if row.difference is None else f"{row.difference:+.{digits}f}"
            text += " *" * (row.verdict in ("better", "worse")) + failure_note(row).replace(
                " ", "\n", 1
            )
            colour = "white" if abs(values[y, x]) > 0.6 * limit else "black"
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(np.arange(len(arms)) + 0.5, arms, rotation=20, ha="right")
    axes.set_yticks(np.arange(len(points)) + 0.5, list(points))
    axes.invert_yaxis()
    axes.set_title("Blue is better; * marks a verdict", fontsize=9)
    figure.colorbar(image, label=f"{comparison.metric} minus {comparison.baseline}")
    return figure


def _by_point(comparison: Comparison) -> dict[str, list[Row]]:
    points: dict[str, list[Row]] = {}
    for row in comparison.rows:
        points.setdefault(label(row.grid), []).append(row)
    return points


def _colours(comparison: Comparison) -> dict[str, str]:
    others = dict.fromkeys(row.arm for row in comparison.rows if row.arm != comparison.baseline)
    return {comparison.baseline: "black"} | {arm: f"C{i}" for i, arm in enumerate(others)}
