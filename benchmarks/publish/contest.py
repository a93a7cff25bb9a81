"""The tables of ``docs/contest.md``."""

import json
from collections.abc import Iterable, Mapping
from statistics import fmean

from scipy import stats

from benchmarks.contest.arms import FOR_WRONG_LABELS, MEMORY, SNAPSHOT, entrants
from benchmarks.contest.running import HALVED
from benchmarks.contest.tasks import TASKS
from benchmarks.options import RESULTS
from benchmarks.publish.markdown import difference, table, with_interval
from retroopt import Comparison
from retroopt._compare.rows import Row
from retroopt._compare.statistics import mean_interval

Results = Mapping[str, Comparison]

_FOLDER = RESULTS / "contest"
_OURS = (MEMORY, SNAPSHOT, FOR_WRONG_LABELS)
_RIVALS = tuple(arm for arm in entrants(TASKS["digits"]) if arm not in ("plain", *_OURS))
_FOR_CLASSES = tuple(entrants(TASKS["characters"]))[1:]


def tables() -> dict[str, str]:
    files = {name: _FOLDER / f"{name}.json" for name in TASKS}
    every = {name: Comparison.load(file) for name, file in files.items() if file.exists()}
    results = {name: result for name, result in every.items() if not TASKS[name].for_classes}
    for_classes = {name: result for name, result in every.items() if name not in results}
    aside = {name: result for name, result in results.items() if TASKS[name].set_aside}
    searched = {name: result for name, result in results.items() if name not in aside}
    classifiers = {n: r for n, r in aside.items() if TASKS[n].activation != "identity"}
    return {
        "classes": _differences(for_classes, "test_error", _FOR_CLASSES),
        "classes-nll": _differences(for_classes, "test_nll", _FOR_CLASSES),
        "not-run": "Not run yet: "
        + ", ".join(f"`{name}`" for name in TASKS if name not in every)
        + ".",
        "summary": _summary(aside, searched),
        "set-aside": _differences(aside, "test_error", _OURS + _RIVALS),
        "searched": _differences(searched, "test_error", _OURS + _RIVALS),
        "nll": _differences(classifiers, "test_nll", _OURS + _RIVALS),
        "calibration": _differences(classifiers, "test_calibration_error", _OURS + _RIVALS),
        "halved": _differences(aside, "test_error", ("plain" + HALVED, MEMORY + HALVED)),
        "wrong-labels": _against_elr({n: r for n, r in results.items() if TASKS[n].wrong_labels}),
    }


def mean_cut(results: Iterable[Comparison], arm: str) -> tuple[float, tuple[float, float]]:
    """The mean over tasks of the percentage of plain's error that ``arm`` removes.

    The interval is Welch's, over seeds. A task where the arm does not apply counts as no cut.
    """
    means, variances, shares = [], [], []
    for result in results:
        cuts = _cuts(result, arm)
        means.append(fmean(cuts or [0]))
        if len(cuts) > 1:
            variances.append(stats.sem(cuts) ** 2)
            shares.append(variances[-1] ** 2 / (len(cuts) - 1))
    freedom = sum(variances) ** 2 / sum(shares)
    half_width = float(stats.t.isf(0.025, freedom) * sum(variances) ** 0.5 / len(means))
    return fmean(means), (fmean(means) - half_width, fmean(means) + half_width)


def _cuts(result: Comparison, arm: str) -> list[float]:
    scale = -100 / (result.row("plain").mean or 1)
    return [scale * change for change in _paired(result, arm, "plain")]


def _paired(result: Comparison, arm: str, other: str) -> list[float]:
    own, theirs = (
        {run.seed: run.final(result.metric) for run in result.runs if run.arm == name}
        for name in (arm, other)
    )
    pairs = ((score, theirs[seed]) for seed, score in own.items())
    return [a - b for a, b in pairs if a is not None and b is not None]


def _summary(aside: Results, searched: Results) -> str:
    costs = [json.loads((_FOLDER / f"{name}-costs.json").read_text()) for name in aside]

    def cells(arm: str) -> list[str]:
        every = (*aside.values(), *searched.values())
        verdicts = [row.verdict for result in every for row in result.rows if row.arm == arm]
        ratios = sorted(cost[arm][0] for cost in costs if arm in cost)
        return [
            arm,
            *(with_interval(*mean_cut(part.values(), arm), "+.1f") for part in (aside, searched)),
            f"{verdicts.count('better')}, {verdicts.count('worse')} of {len(verdicts)}",
            " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios[0], ratios[-1]))),
        ]

    header = ["arm", "cut in error, %: set aside", "searched", "tasks better, worse", "step time"]
    return table(header, map(cells, (MEMORY, SNAPSHOT, *_RIVALS)))


def _differences(results: Results, metric: str, arms: tuple[str, ...]) -> str:
    def cells(name: str, result: Comparison) -> list[object]:
        rows: dict[str, Row] = {row.arm: row for row in result.on(metric, "min").rows}
        style = ".4f" if TASKS[name].activation == "identity" else ".2f"
        style = ".3f" if metric == "test_nll" else style
        plain = with_interval(rows["plain"].mean, None, style)
        changes = (difference(rows[arm], style) if arm in rows else "-" for arm in arms)
        return [name, rows["plain"].seeds, plain, *changes]

    return table(["task", "seeds", "plain", *arms], (cells(*item) for item in results.items()))


def _against_elr(results: Results) -> str:
    def cells(name: str, result: Comparison) -> list[str]:
        errors = (result.row(arm).mean for arm in ("plain", "ELR", FOR_WRONG_LABELS))
        changes = _paired(result, FOR_WRONG_LABELS, "ELR")
        gap = with_interval(fmean(changes), mean_interval(changes, 0.05), "+.2f")
        return [name, *(with_interval(error, None, ".2f") for error in errors), gap]

    header = ["task", "plain", "ELR", FOR_WRONG_LABELS, "ours less ELR"]
    return table(header, (cells(*item) for item in results.items()))
