"""The tables and the picture of ``docs/contest.md``."""

from collections.abc import Collection
from statistics import fmean

from matplotlib.figure import Figure
from scipy import stats

from benchmarks.contest.arms import (
    CLASS_MEMORY,
    ENTRANTS,
    FOR_WRONG_LABELS,
    SAMPLE_MEMORY,
    SMOOTHING,
    SNAPSHOT,
    entrants,
)
from benchmarks.contest.tasks import TASKS
from benchmarks.options import RESULTS
from benchmarks.publish.gains import Gain, load
from benchmarks.publish.markdown import table
from benchmarks.publish.panels import MUTED, OURS, RIVAL, dot, legend_above, side_by_side
from retroopt import Comparison

_FOLDER = RESULTS / "contest"
_DRAWN = {CLASS_MEMORY: OURS, SAMPLE_MEMORY: MUTED, SMOOTHING: RIVAL}


def tables() -> dict[str, str]:
    results = _results()
    noisy = {name: result for name, result in results.items() if TASKS[name].noisy}
    regression = {name: result for name, result in results.items() if not _classifies(name)}
    return {
        "summary": _summary(),
        "wrong-labels": _by_task(noisy, (CLASS_MEMORY, SAMPLE_MEMORY, FOR_WRONG_LABELS, "ELR")),
        "regression": _by_task(regression, (SAMPLE_MEMORY, SNAPSHOT, "weight average")),
        "not-run": _not_run(),
    }


def headlines() -> dict[str, str]:
    parts = {}
    for name, aside in (("searched", False), ("aside", True)):
        results = _classifiers(aside)
        ours, theirs = (mean_cut(results, arm).mean for arm in (CLASS_MEMORY, SMOOTHING))
        parts[f"{name}-tasks"] = str(len(results))
        parts[f"{name}-cut"], parts[f"{name}-smoothing"] = f"{ours:.1f}%", f"{theirs:.1f}%"
    return parts


def figures() -> dict[str, Figure]:
    results = {name: result for name, result in _results().items() if _classifies(name)}
    labels = [
        f"{name}{' (set aside)' * TASKS[name].set_aside}: {result.row('plain').mean:.1f}%"
        for name, result in results.items()
    ]
    titles = {"test_error": "cut in error, %", "test_nll": "cut in NLL, %"}
    picture, panels = side_by_side(list(titles.values()), labels, row_height=0.5)
    for axes, metric in zip(panels, titles, strict=True):
        axes.axvline(0, color="0.5", linewidth=1)
        for shift, (arm, colour) in enumerate(_DRAWN.items(), -1):
            axes.plot([], [], "o-", color=colour, label=arm)
            for place, result in enumerate(results.values()):
                if arm in _arms(result):
                    cut = mean_cut([result.on(metric, "min")], arm)
                    dot(axes, place + 0.24 * shift, cut.mean, cut[1:], colour)
    legend_above(picture, panels[0])
    return {"contest": picture}


def mean_cut(results: Collection[Comparison], arm: str) -> Gain:
    """The mean over tasks of the percentage of plain's score that ``arm`` removes.

    The interval is Welch's, over seeds.
    """
    cuts = [_cuts(result, arm) for result in results]
    mean, variances = fmean(map(fmean, cuts)), [stats.sem(own) ** 2 for own in cuts]
    shares = (variance**2 / (len(own) - 1) for variance, own in zip(variances, cuts, strict=True))
    freedom = sum(variances) ** 2 / sum(shares)
    half_width = float(stats.t.isf(0.025, freedom) * sum(variances) ** 0.5 / len(cuts))
    return Gain(mean, mean - half_width, mean + half_width)


def _cuts(result: Comparison, arm: str) -> list[float]:
    row, plain = result.row(arm), result.row("plain").mean
    if not plain or len(row.differences) < row.seeds:
        raise ValueError(f"A run failed, and the other seeds would flatter {arm!r} or plain.")
    return [-100 * difference / plain for difference in row.differences]


def _summary() -> str:
    groups = _classifiers(set_aside=True), _classifiers(set_aside=False)
    every = [result for group in groups for result in group]
    arms = list(entrants(TASKS["digits"]))[1:]
    complete = [result for result in every if _arms(result) >= set(arms)]

    def cells(arm: str) -> list[str]:
        means = (
            format(mean_cut(group, arm), "+.1f") if all(arm in _arms(r) for r in group) else "-"
            for group in (*groups, complete)
        )
        cuts = [mean_cut([result], arm) for result in every if arm in _arms(result)]
        better, worse = sum(cut.low > 0 for cut in cuts), sum(cut.high < 0 for cut in cuts)
        return [arm, *means, f"{better} better, {worse} worse, of {len(cuts)}"]

    header = ["cut in error, %", "set aside", "searched", f"the {len(complete)} with every arm"]
    return table([*header, "tasks"], map(cells, arms))


def _by_task(results: dict[str, Comparison], arms: tuple[str, ...]) -> str:
    rows = (
        [arm, *(format(mean_cut([result], arm), "+.1f") for result in results.values())]
        for arm in arms
    )
    return table(["cut in error, %", *results], rows)


def _not_run() -> str:
    results = _results()
    lacking = [n for n, result in results.items() if _arms(result) < set(entrants(TASKS[n]))]
    groups = {"Not run": TASKS.keys() - results.keys(), "Run with only some arms": lacking}
    lines = (
        f"- **{title}:** {', '.join(f'`{name}`' for name in sorted(names))}."
        for title, names in groups.items()
        if names
    )
    return "\n".join(lines)


def _results() -> dict[str, Comparison]:
    return {name: load(name, _FOLDER) for name in TASKS if (_FOLDER / f"{name}.json").exists()}


def _classifiers(set_aside: bool) -> list[Comparison]:
    own = (name for name in _results() if _classifies(name) and TASKS[name].set_aside == set_aside)
    return [load(name, _FOLDER) for name in own]


def _classifies(name: str) -> bool:
    return ENTRANTS[CLASS_MEMORY].enters(TASKS[name])


def _arms(result: Comparison) -> set[str]:
    return {row.arm for row in result.rows}
