"""The pictures of a comparison."""

import math
from collections.abc import Callable, Sequence
from functools import wraps

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from retroopt._compare.labels import label
from retroopt._compare.rows import Row
from retroopt._compare.run import Run
from retroopt._compare.wording import failure_note

RunsOf = Callable[[Row], list[Run]]


def _styled[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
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
def learning_curves(every_row: Sequence[Row], runs_of: RunsOf, metric: str) -> Figure:
    """The mean over seeds, with a band of one standard deviation. One panel a grid point."""
    points, colours = _by_point(every_row), _colours(every_row)
    columns = min(len(points), 5 if len(points) % 5 == 0 else 4)
    lines = math.ceil(len(points) / columns)
    figure = Figure((max(6.5, 2.3 * columns), 0.8 + (3 if columns == 1 else 2.2) * lines))
    figure.set_layout_engine("constrained")
    panels = figure.subplots(lines, columns, squeeze=False, sharex=True, sharey=True).flatten()
    late: list[float] = []
    for panel, (point, rows) in zip(panels, points.items(), strict=False):
        for row in rows:
            curves = [[value for _, value in run.curve(metric)] for run in runs_of(row)]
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
        if not any(run.curve(metric) for row in rows for run in runs_of(row)):
            panel.text(0.5, 0.5, "not reported", ha="center", transform=panel.transAxes)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for panel in panels[len(points) :]:
        panel.set_visible(False)
    low, high = panels[0].get_ylim()
    # Early reports would dwarf the late ones.
    if late and 0 < (span := max(late) - min(late)) < (high - low) / 3:
        panels[0].set_ylim(min(late) - span / 4, max(late) + span / 2)
    figure.supxlabel("report", fontsize=9)
    figure.supylabel(metric, fontsize=9)
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    figure.legend(
        handles, list(colours), loc="outside upper center", ncols=max(4, columns), frameon=False
    )
    return figure


@_styled
def paired_differences(every_row: Sequence[Row]) -> Figure:
    """Each seed's difference from the baseline, their mean, and its interval."""
    rows = [row for row in every_row if row.verdict != "baseline"]
    figure = Figure((5.5 + 2 * bool(rows[0].grid), 1 + 0.27 * len(rows)), layout="constrained")
    axes, colours = figure.subplots(), _colours(every_row)
    reach = 0.0
    for height, row in enumerate(rows):
        colour, gaps = colours[row.arm], row.differences
        reach = max([reach, *map(abs, gaps)])
        axes.plot(gaps, [height] * len(gaps), ".", color=colour, alpha=0.5)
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
    side = "left" if rows[0].goal == "min" else "right"
    axes.set_xlabel(f"{_difference_label(every_row)} ({side} is better)")
    return figure


@_styled
def difference_map(every_row: Sequence[Row]) -> Figure:
    """Grid points by arms. With momentum in the grid and an arm for each kappa, it maps the two."""
    points = _by_point([row for row in every_row if row.verdict != "baseline"])
    arms = [row.arm for row in next(iter(points.values()))]
    values = np.array([[row.difference for row in rows] for rows in points.values()], dtype=float)
    limit = float(np.nan_to_num(np.abs(values)).max()) or 1.0
    digits = max(0, 1 - math.floor(math.log10(limit)))
    figure = Figure((3.6 + 1.05 * len(arms), 1.3 + 0.4 * len(points)), layout="constrained")
    axes = figure.subplots()
    colours = "RdBu_r" if every_row[0].goal == "min" else "RdBu"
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
    figure.colorbar(image, label=_difference_label(every_row))
    return figure


def _by_point(rows: Sequence[Row]) -> dict[str, list[Row]]:
    points: dict[str, list[Row]] = {}
    for row in rows:
        points.setdefault(label(row.grid), []).append(row)
    return points


def _baseline(rows: Sequence[Row]) -> str:
    return next(row.arm for row in rows if row.verdict == "baseline")


def _difference_label(rows: Sequence[Row]) -> str:
    return f"{rows[0].metric} minus {_baseline(rows)}"


def _colours(rows: Sequence[Row]) -> dict[str, str]:
    others = dict.fromkeys(row.arm for row in rows if row.verdict != "baseline")
    return {_baseline(rows): "black"} | {arm: f"C{i}" for i, arm in enumerate(others)}
