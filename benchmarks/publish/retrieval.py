"""The retrieval tables and picture of ``docs/smoothness.md``."""

import json
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.publish.gains import load
from benchmarks.publish.markdown import difference, table
from benchmarks.publish.panels import MUTED, OURS, RIVAL, dot, side_by_side
from benchmarks.smoothness.losses import COMBINATORIAL, RANDOM_WALK
from benchmarks.smoothness.retrieval import CHOSEN_BY, RESULTS, SHAPES, best_at_alpha
from benchmarks.smoothness.unseen import TASKS, UNTRAINED
from retroopt import Comparison
from retroopt._compare.statistics import mean_interval

_TITLES = {
    "precision_at_1": "precision@1\n(higher is better)",
    "map_at_r": "MAP@R\n(higher is better)",
    "new_class_error": "new-class error\n(lower is better)",
    "spread": "spread\n(0 is a collapse)",
}
_COLOURS = {RANDOM_WALK: OURS, COMBINATORIAL: OURS, UNTRAINED: MUTED}


def tables() -> dict[str, str]:
    return {"retrieval": _precision(), "alpha": _alphas(), "neighbors": _neighbors()}


def figures() -> dict[str, Figure]:
    return {f"retrieval-{task}": _picture(task) for task in TASKS}


def _values(result: Comparison, arm: str, metric: str) -> list[float]:
    values = (run.final(metric) for run in result.runs_of(result.row(arm)))
    return [value for value in values if value is not None]


def _picture(task: str) -> Figure:
    result = load(task, RESULTS)
    arms = [*SHAPES, UNTRAINED]
    figure, panels = side_by_side(list(_TITLES.values()), arms, row_height=0.22)
    for axes, metric in zip(panels, _TITLES, strict=True):
        for place, arm in enumerate(arms):
            if arm == UNTRAINED and not TASKS[task].random_start:  # It has no seeds.
                value = json.loads((RESULTS / f"{task}-untrained.json").read_text())[metric]
                interval = value, value
            else:
                values = _values(result, arm, metric)
                value, interval = fmean(values), mean_interval(values, 0.05)
            dot(axes, place, value, interval, _COLOURS.get(arm, RIVAL))
    figure.suptitle(task.capitalize(), x=0.01, ha="left", fontweight="bold")
    return figure


def _precision() -> str:
    def cell(task: str, arm: str) -> str:
        row = load(task, RESULTS).row(arm)
        return f"{row.mean:.1f}" if arm == RANDOM_WALK else difference(row, ".1f")

    return table(
        ["precision@1", *map(str.capitalize, TASKS)],
        ([arm, *(cell(task, arm) for task in TASKS)] for arm in SHAPES),
    )


def _alphas() -> str:
    def cell(task: str, alpha: float) -> str:
        report = best_at_alpha(load(f"{task}-tuning", RESULTS), alpha).history[-1]
        return f"{report[CHOSEN_BY]:.1f} / {report['precision_at_1']:.1f}"

    alphas = SHAPES[RANDOM_WALK]
    return table(
        ["MAP@R / precision@1", *(f"`alpha={alpha:g}`" for alpha in alphas)],
        ([task.capitalize(), *(cell(task, alpha) for alpha in alphas)] for task in TASKS),
    )


def _neighbors() -> str:
    result = load("omniglot-neighbors", RESULTS)
    return table(
        ["loss", "precision@1", "minus untrained"],
        ([row.arm, f"{row.mean:.1f}", difference(row, ".1f")] for row in result.rows),
    )
