"""The tables of ``docs/wrong-labels.md``."""

import json
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from benchmarks.audit.tasks import HELD_OUT, TASKS
from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval
from retroopt._compare.statistics import mean_interval

Run = dict[str, Any]
Tasks = dict[str, list[Run]]
Measure = Callable[[Run, str], dict[str, float]]
"""One method's figure in each of its settings."""

_OURS, _RIVALS = "LabelAudit", ("cleanlab", "aum")
_FOLDER = RESULTS / "audit"


def tables() -> dict[str, str]:
    development, held_out, suspects = map(_read, ("development", "held-out", "suspects"))
    runs = development["tasks"] | held_out["tasks"]
    noisy, clean = (
        {name: runs[name] for name, task in TASKS.items() if (task.errors == "clean") == wanted}
        for wanted in (False, True)
    )
    scores, filters = tuned(noisy, _precision), tuned(noisy, _f1)
    versions = development["versions"]
    folds = [run["fold_runs"] for own in runs.values() for run in own]
    right = [
        fmean(run["right_suggestions"] / run["methods"][_OURS]["hits"][""] for run in own)
        for own in noisy.values()
    ]
    pairs = (f"{a} → {b} ({count})" for a, b, count in suspects["confusions"][:3])
    return {
        "ranking": _beside_rivals(noisy, _precision, scores, max, ".3f"),
        "flags": _beside_rivals(noisy, _f1, filters, max, ".3f"),
        "suggestions": (
            f"For the wrong labels that the audit flagged, it suggested the true class "
            f"{min(right):.0%} to {max(right):.0%} of the time, by task."
        ),
        "clean": _beside_rivals(clean, _flags, filters, min, ".0f"),
        "mending": _mending(noisy | clean),
        "suspects": f"{suspects['conclusion']} The commonest pairs are {', '.join(pairs)}.",
        "tuned": (
            f"cleanlab {versions['cleanlab']} ranks by `{scores['cleanlab']}` and flags by "
            f"`{filters['cleanlab']}`. Its folds cost {min(folds):.1f} to {max(folds):.1f} whole "
            f"runs. aum {versions['aum']} ranks at `{scores['aum']}` and flags at "
            f"`{filters['aum']}`. Run on: {development['hardware']}."
        ),
        "cost": cost(_read("cost")) if (_FOLDER / "cost.json").exists() else "Not measured.",
    }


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


def _difference(values: Sequence[float], style: str) -> str:
    low, high = mean_interval(values, 0.05)
    text = with_interval(fmean(values), (low, high), "+" + style)
    return f"**{text}**" if low > 0 or high < 0 else text


def _title(name: str) -> str:
    return ", ".join(TASKS[name]) + " †" * (name in HELD_OUT)


def _beside_rivals(
    tasks: Tasks, measure: Measure, chosen: dict[str, str], best: Callable[..., float], style: str
) -> str:
    rows = []
    for name, runs in tasks.items():
        ours, cleanlab, aum = (_means(runs, measure, method) for method in (_OURS, *_RIVALS))
        gaps = [measure(r, _OURS)[""] - measure(r, "cleanlab")[chosen["cleanlab"]] for r in runs]
        values = ours[""], cleanlab[chosen["cleanlab"]], best(cleanlab.values()), aum[chosen["aum"]]
        cells = [f"{value:{style}}" for value in values]
        rows.append([_title(name), *cells[:2], _difference(gaps, style), *cells[2:]])
    return table(["task", _OURS, "cleanlab", "difference", "cleanlab in hindsight", "aum"], rows)


def _mending(tasks: Tasks) -> str:
    rows = []
    for name, runs in tasks.items():
        errors = [run["test_error"] for run in runs]
        wrong = fmean(run["wrong"] / run["samples"] for run in runs)
        estimated = fmean(run["estimated_share"] for run in runs)
        rows.append(
            [
                _title(name),
                f"{100 * wrong:.1f} / {100 * estimated:.1f}",
                f"{fmean(error['as given'] for error in errors):.1f}",
                *(
                    _difference([error[way] - error["as given"] for error in errors], ".1f")
                    for way in ("dropped", "relabelled")
                ),
            ]
        )
    return table(["task", "wrong / estimated, %", "test error, %", "dropped", "relabelled"], rows)
