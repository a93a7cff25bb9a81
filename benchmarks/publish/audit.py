"""The tables and pictures of ``docs/wrong-labels.md``."""

import json
from collections.abc import Callable
from functools import cache
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.audit.tasks import HELD_OUT, TASKS
from benchmarks.options import RESULTS
from benchmarks.publish.markdown import span, table, with_interval
from benchmarks.publish.panels import MUTED, OURS, RIVAL, dot, legend_above, side_by_side
from retroopt._compare.statistics import mean_interval

Run = dict[str, Any]
Tasks = dict[str, list[Run]]
Measure = Callable[[Run, str], dict[str, float]]
"""One method's figure in each of its settings."""

_OURS, _RIVALS = "LabelAudit", ("cleanlab", "aum")
_HINDSIGHT = "cleanlab in hindsight"
_MARKS = {
    _OURS: ("o", OURS),
    "cleanlab": ("s", RIVAL),
    _HINDSIGHT: ("|", RIVAL),
    "aum": ("x", MUTED),
}
_FOLDER = RESULTS / "audit"


def tables() -> dict[str, str]:
    development, suspects, noisy = _read("development"), _read("suspects"), _noisy()
    scores, filters = tuned(noisy, _precision), tuned(noisy, _f1)
    versions = development["versions"]
    folds = (run["fold_runs"] for own in (noisy | _tasks("clean")).values() for run in own)
    right = (
        fmean(run["right_suggestions"] / run["methods"][_OURS]["hits"][""] for run in own)
        for own in noisy.values()
    )
    pairs = (f"{a} → {b} ({count})" for a, b, count in suspects["confusions"][:3])
    return {
        "summary": _summary(),
        "suggestions": span(right, ".0%"),
        "clean-share": span(map(_estimate, _tasks("clean").values()), ".0%"),
        "crowd-share": span(map(_estimate, _tasks("crowd").values()), ".0%"),
        "suspects": f"{suspects['conclusion']} The commonest pairs are {', '.join(pairs)}.",
        "tuned": (
            f"cleanlab {versions['cleanlab']} ranks by `{scores['cleanlab']}` and flags by "
            f"`{filters['cleanlab']}`. Its folds cost {span(folds, '.1f')} whole "
            f"runs. aum {versions['aum']} ranks at `{scores['aum']}` and flags at "
            f"`{filters['aum']}`. Run on: {development['hardware']}."
        ),
    }


def headlines() -> dict[str, str]:
    def beside_cleanlab(*errors: str) -> str:
        tasks = _tasks(*errors).values()
        methods = [_by_method(runs, _precision, tuned(_noisy(), _precision)) for runs in tasks]
        ours, theirs = (fmean(fmean(own[m]) for own in methods) for m in (_OURS, _HINDSIGHT))
        return f"{ours:.2f} against {theirs:.2f}"

    return {
        "audit-similar": beside_cleanlab("similar", "crowd"),
        "audit-uniform": beside_cleanlab("uniform"),
    }


def cost_table() -> dict[str, str]:
    return {"audit": cost(_read("cost"))}


def figures() -> dict[str, Figure]:
    return {"audit-detection": _detection(), "audit-mending": _mending()}


def tuned(noisy: Tasks, measure: Measure) -> dict[str, str]:
    """Each rival's setting with the best mean on the development tasks."""
    runs = [run for name, own in noisy.items() if name not in HELD_OUT for run in own]
    means = {rival: _means(runs, measure, rival) for rival in _RIVALS}
    return {rival: max(found, key=found.__getitem__) for rival, found in means.items()}


def cost(figures: dict[str, Any]) -> str:
    rows = []
    for step in figures["steps"]:
        share = step["update_seconds"] / step["step_seconds"]
        middle, *bounds = (ratio - 1 for ratio in step["ratio"])
        rows.append(
            [
                f"{step['batch']} x {step['classes']}",
                f"{1e3 * step['step_seconds']:.1f} ms",
                f"{1e6 * step['update_seconds']:.0f} µs ({share:.1%})",
                with_interval(middle, bounds, "+.1%"),
            ]
        )
    memory = figures["memory"]
    return (
        table(["batch x classes", "plain step", "time in `update`", "change in the step"], rows)
        + f"\n\n{memory['samples']:,} samples of {memory['classes']} classes add "
        f"{memory['training_bytes'] / 1e6:.0f} MB to the process during training, and "
        f"{memory['result_bytes'] / 1e6:.0f} MB at the peak of `compute()` and the summary, which "
        f"take {memory['result_seconds']:.0f} s. Measured on: {figures['hardware']}."
    )


@cache
def _read(name: str) -> Any:
    return json.loads((_FOLDER / f"{name}.json").read_text())


def _precision(run: Run, method: str) -> dict[str, float]:
    return dict(run["methods"][method]["average_precision"])


def _flags(run: Run, method: str) -> dict[str, float]:
    return dict(run["methods"][method]["flags"])


def _f1(run: Run, method: str) -> dict[str, float]:
    hits = run["methods"][method]["hits"]
    return {k: 2 * hits[k] / (flags + run["wrong"]) for k, flags in _flags(run, method).items()}


def _means(runs: list[Run], measure: Measure, method: str) -> dict[str, float]:
    return {k: fmean(measure(run, method)[k] for run in runs) for k in measure(runs[0], method)}


def _tasks(*errors: str) -> Tasks:
    """Those with these kinds of error, kind by kind."""
    runs = _read("development")["tasks"] | _read("held-out")["tasks"]
    return {name: runs[name] for kind in errors for name in TASKS if TASKS[name].errors == kind}


def _noisy() -> Tasks:
    return _tasks("similar", "crowd", "uniform")


def _estimate(runs: list[Run]) -> float:
    return fmean(run["estimated_share"] for run in runs)


def _title(name: str) -> str:
    data, errors, length = TASKS[name]
    return f"{errors}: {data}, {length}" + " †" * (name in HELD_OUT)


def _by_method(runs: list[Run], measure: Measure, chosen: dict[str, str]) -> dict[str, list[float]]:
    """Each method's figure on each seed of one task."""
    means = _means(runs, measure, "cleanlab")
    best = (min if measure is _flags else max)(means, key=means.__getitem__)
    settings = {
        _OURS: (_OURS, ""),
        "cleanlab": ("cleanlab", chosen["cleanlab"]),
        _HINDSIGHT: ("cleanlab", best),
        "aum": ("aum", chosen["aum"]),
    }
    return {name: [measure(r, method)[k] for r in runs] for name, (method, k) in settings.items()}


def _record(tasks: list[dict[str, list[float]]], rival: str, sign: int) -> str:
    """On how many tasks the audit is ahead, undecided and behind."""
    gaps = ([sign * (a - b) for a, b in zip(t[_OURS], t[rival], strict=True)] for t in tasks)
    intervals = [mean_interval(own, 0.05) for own in gaps]
    ahead, behind = sum(low > 0 for low, _ in intervals), sum(high < 0 for _, high in intervals)
    return f"{ahead} / {len(tasks) - ahead - behind} / {behind}"


def _summary() -> str:
    def cells(title: str, errors: str, measure: Measure, tuned_on: Measure) -> list[str]:
        chosen = tuned(_noisy(), tuned_on)
        tasks = [_by_method(runs, measure, chosen) for runs in _tasks(errors).values()]
        sign, style = (-1, ".0f") if measure is _flags else (1, ".2f")
        means = (f"{fmean(fmean(task[method]) for task in tasks):{style}}" for method in _MARKS)
        records = (_record(tasks, rival, sign) for rival in ("cleanlab", _HINDSIGHT))
        return [f"{title}: {errors}", *means, *records]

    rows = [
        cells(title, errors, measure, measure)
        for title, measure in (("ranking", _precision), ("flags", _f1))
        for errors in ("similar", "crowd", "uniform")
    ]
    header = ["mean over tasks", *_MARKS, "against cleanlab", "against hindsight"]
    return table(header, [*rows, cells("number of flags", "clean", _flags, _f1)])


def _detection() -> Figure:
    noisy = _noisy()
    measures = {"ranking: average precision": _precision, "flags: F1": _f1}
    figure, panels = side_by_side(list(measures), list(map(_title, noisy)))
    for axes, measure in zip(panels, measures.values(), strict=True):
        tasks = [_by_method(runs, measure, tuned(noisy, measure)) for runs in noisy.values()]
        for method, (marker, colour) in _MARKS.items():
            axes.plot(
                [fmean(task[method]) for task in tasks],
                range(len(tasks)),
                marker,
                color=colour,
                label=method,
                markersize=12 if method == _HINDSIGHT else 5.5,
                markeredgewidth=1.5,
                zorder=3 if method == _OURS else 2,
            )
        axes.set_xlabel("higher is better")
    legend_above(figure, panels[0])
    return figure


def _mending() -> Figure:
    tasks = _noisy() | _tasks("clean")
    titles = ["wrong labels, %", "test error, %", "its change, in points"]
    figure, (shares, errors, changes) = side_by_side(
        titles, list(map(_title, tasks)), row_height=0.25
    )
    for place, runs in enumerate(tasks.values()):
        wrong = fmean(run["wrong"] / run["samples"] for run in runs)
        shares.plot(100 * wrong, place, "k|", markersize=11, markeredgewidth=1.5)
        shares.plot(100 * _estimate(runs), place, "x", color=MUTED)
        errors.barh(place, fmean(run["test_error"]["as given"] for run in runs), color="0.75")
        for way, shift, colour in (("dropped", -0.17, OURS), ("relabelled", 0.17, RIVAL)):
            gaps = [run["test_error"][way] - run["test_error"]["as given"] for run in runs]
            dot(changes, place + shift, fmean(gaps), mean_interval(gaps, 0.05), colour)
    changes.axvline(0, color="0.5", linewidth=1)
    errors.set_xlabel("with the labels as given")
    changes.set_xlabel("left is better")
    changes.plot([], [], "k|", markersize=11, markeredgewidth=1.5, label="true share")
    changes.plot([], [], "x", color=MUTED, label="the audit's estimate")
    changes.plot([], [], "o-", color=OURS, label="flagged samples dropped")
    changes.plot([], [], "o-", color=RIVAL, label="relabelled")
    legend_above(figure, changes)
    return figure
