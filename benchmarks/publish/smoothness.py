"""The tables and pictures of ``docs/smoothness.md``."""

import json
import re
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import difference, table, with_interval
from benchmarks.smoothness.__main__ import EPOCHS
from benchmarks.smoothness.corruptions import NAMES, mean_corruption_error
from benchmarks.smoothness.losses import COMBINATORIAL, CROSS_ENTROPY, RANDOM_WALK
from benchmarks.smoothness.retrieval import CHOSEN_BY, SHAPES, best_at_alpha, best_settings
from benchmarks.smoothness.retrieval import RESULTS as RETRIEVAL
from benchmarks.smoothness.unseen import TASKS
from retroopt import Comparison, Row
from retroopt._compare.labels import label
from retroopt._compare.statistics import mean_interval

_STEM = RESULTS / "smoothness-fashion-mnist"
_TITLES = {"map_at_r": "MAP@R", "new_class_error": "new-class error", "spread": "spread"}
_CLASSES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


def tables() -> dict[str, str]:
    return _classification() | {"length": _lengths()} | _retrieval()


def _classification() -> dict[str, str]:
    tuning, losses, sizes = (
        Comparison.load(f"{_STEM}-{p}.json") for p in ("tuning", "losses", "sizes")
    )
    baseline = _errors(losses, CROSS_ENTROPY, "argmax")
    rows = []
    for arm in (row.arm for row in losses.rows):
        for kind in ["argmax"] if arm == CROSS_ENTROPY else ["1-nn", "10-nn", "svc"]:
            pairs = list(zip(_errors(losses, arm, kind), baseline, strict=True))
            cells = [_name(arm), kind, _mean([own["test"] for own, _ in pairs], ".2f")]
            if arm != CROSS_ENTROPY:
                cells.append(_mean([own["test"] - theirs["test"] for own, theirs in pairs], "+.2f"))
            if arm != CROSS_ENTROPY and kind != "svc":
                cells += [
                    _mean(
                        [mean_corruption_error(*pair, relative=relative) for pair in pairs], ".0f"
                    )
                    for relative in (False, True)
                ]
            rows.append(cells + ["-"] * (6 - len(cells)))

    by_size = {row.arm: _errors(sizes, row.arm, "10-nn") for row in sizes.rows}
    slides = next(row.arm for row in losses.rows if _name(row.arm) == COMBINATORIAL)
    by_size["size 64"] = _errors(losses, slides, "10-nn")[: sizes.rows[0].seeds]
    ordered = sorted(by_size, key=lambda name: int(name.split()[1]))
    return {
        "tuned": "; ".join(f"{_name(r.arm)}: `{label(r.tuned)}`" for r in tuning.rows) + ".",
        "losses": table(
            ["loss", "classifier", "test error, %", "minus cross-entropy", "MCE", "relative MCE"],
            rows,
        ),
        "sizes": table(
            ["embedding", "10-NN test error, %"],
            ([name, _mean([run["test"] for run in by_size[name]], ".2f")] for name in ordered),
        ),
    }


def _lengths() -> str:
    """The gap to cross-entropy, for each data set and length of training that has been run."""
    results = {}
    for file in RESULTS.glob("smoothness-*-losses.json"):
        [(data, epochs)] = re.findall(r"smoothness-(.+?)(?:-(\d+)-epochs)?-losses", file.stem)
        results[data, int(epochs or EPOCHS)] = Comparison.load(file)
    rows = []
    for (data, epochs), result in sorted(results.items()):
        baseline = [run["test"] for run in _errors(result, CROSS_ENTROPY, "argmax")]
        for row in result.rows:
            runs = result.runs_of(row)
            spreads = [
                value for run in runs if (value := run.history[-1].get("spread")) is not None
            ]
            gap = "-"
            if row.arm != CROSS_ENTROPY:
                pairs = zip(_errors(result, row.arm, "10-nn"), baseline, strict=True)
                gap = _mean([own["test"] - theirs for own, theirs in pairs], "+.2f")
            spread = _mean(spreads, ".1f") if spreads else "-"
            rows.append([data, epochs, _name(row.arm), f"{row.mean:.2f}", gap, spread])
    if len(results) == 1 and all(row[-1] == "-" for row in rows):  # It would repeat the main table.
        return "Only one length of training has been measured."
    return table(["data", "epochs", "loss", "test error, %", "minus cross-entropy", "spread"], rows)


def _retrieval() -> dict[str, str]:
    parts, alphas = {}, []
    for task in TASKS:
        tuning, test = (Comparison.load(RETRIEVAL / f"{task}{p}.json") for p in ("-tuning", ""))
        best = best_settings(tuning)
        settings = [
            f"{own['lr']:g}, {own['shape']:g}" if "lr" in own else "-"
            for own in (best[row.arm] for row in test.rows)
        ]
        parts[task] = _scores(test, ("map_at_r", "new_class_error", "spread"), settings)
        if not TASKS[task].random_start:
            report = json.loads((RETRIEVAL / f"{task}-untrained.json").read_text())
            named = {"precision_at_1": "precision@1"} | _TITLES
            scores = ", ".join(f"{title} {report[metric]:.1f}" for metric, title in named.items())
            parts[task] += f"\n\nThe features without training: {scores}."
        runs = (best_at_alpha(tuning, alpha) for alpha in SHAPES[RANDOM_WALK])
        cells = (
            f"{r.history[-1][CHOSEN_BY]:.1f}, {r.history[-1]['precision_at_1']:.1f}" for r in runs
        )
        alphas.append([task, *cells])
    neighbors = Comparison.load(RETRIEVAL / "omniglot-neighbors.json")
    return parts | {
        "alpha": table(
            ["MAP@R, precision@1 at `alpha`", *(f"{a:g}" for a in SHAPES[RANDOM_WALK])], alphas
        ),
        "neighbors": _scores(neighbors, ("spread",)),
    }


def _scores(result: Comparison, others: Sequence[str], settings: Sequence[str] = ()) -> str:
    def mean(row: Row, metric: str) -> str:
        values = (run.history[-1][metric] for run in result.runs_of(row))
        return _mean([value for value in values if value is not None], ".1f")

    columns = {
        "loss": [row.arm for row in result.rows],
        "precision@1": [mean(row, "precision_at_1") for row in result.rows],
        f"minus {result.baseline}": [difference(row, ".1f") for row in result.rows],
        **{_TITLES[metric]: [mean(row, metric) for row in result.rows] for metric in others},
        **({"`lr`, `shape`": list(settings)} if settings else {}),
    }
    return table(list(columns), zip(*columns.values(), strict=True))


def _name(arm: str) -> str:
    """Some result files call the combinatorial form by the name of the whole method."""
    return COMBINATORIAL if arm == "smoothness" else arm


def figures() -> dict[str, Figure]:
    return {"smoothness-plane": _plane(), "smoothness-corruptions": _corruptions()}


def _errors(result: Comparison, arm: str, kind: str) -> list[dict[str, float]]:
    """For each seed, one classifier's error on each set of images."""
    reports = (run.history[-1] for run in result.runs_of(result.row(arm)))
    return [
        {
            k.split("/")[1]: v
            for k, v in report.items()
            if k.startswith(f"{kind}/") and v is not None
        }
        for report in reports
    ]


def _mean(values: Sequence[float], style: str) -> str:
    return with_interval(fmean(values), mean_interval(values, 0.05), style)


def _plane() -> Figure:
    picture = json.loads(_STEM.with_name(f"{_STEM.name}-plane.json").read_text())
    points, labels = np.array(picture["points"]), np.array(picture["labels"])
    figure = Figure((8.5, 3.6), layout="constrained")
    raw, around = figure.subplots(1, 2)
    angles = np.degrees(np.arctan2(points[:, 1], points[:, 0]))
    for number, name in enumerate(_CLASSES):
        own = labels == number
        raw.scatter(points[own, 0], points[own, 1], s=4, label=name)
        around.hist(angles[own], bins=120, range=(-180, 180), alpha=0.7)
    raw.set(title="The network's two outputs", aspect="equal", adjustable="datalim")
    around.set(title="Their direction, which the loss sees", xlabel="degrees")
    figure.legend(loc="outside right center", frameon=False, markerscale=3)
    return figure


def _corruptions() -> Figure:
    losses, names = Comparison.load(f"{_STEM}-losses.json"), ["clean", *NAMES]
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(losses.rows, "os^xD", strict=False):
        runs = _errors(losses, row.arm, "argmax" if row.arm == CROSS_ENTROPY else "10-nn")
        axes.plot(
            [fmean(run[name] for run in runs) for name in names],
            names,
            marker,
            label=_name(row.arm),
        )
    axes.set(xlabel="error, %, over five severities")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
