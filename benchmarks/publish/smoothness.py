"""The classification tables and pictures of ``docs/smoothness.md``."""

import json
import re
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval
from benchmarks.smoothness.__main__ import EPOCHS
from benchmarks.smoothness.corruptions import NAMES, mean_corruption_error
from benchmarks.smoothness.losses import COMBINATORIAL, CROSS_ENTROPY
from retroopt import Comparison
from retroopt._compare.labels import label
from retroopt._compare.statistics import mean_interval

_STEM = RESULTS / "smoothness-fashion-mnist"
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
    return _classification() | {"length": _lengths()}


def _classification() -> dict[str, str]:
    tuning, losses, sizes = (
        Comparison.load(f"{_STEM}-{p}.json") for p in ("tuning", "losses", "sizes")
    )
    baseline = _errors(losses, CROSS_ENTROPY, "argmax")

    def cells(arm: str) -> list[str]:
        def error(kind: str) -> str:
            return f"{fmean(run['test'] for run in _errors(losses, arm, kind)):.2f}"

        if arm == CROSS_ENTROPY:
            return [arm, error("argmax"), *"----"]
        pairs = list(zip(_errors(losses, arm, "10-nn"), baseline, strict=True))
        gaps = [own["test"] - theirs["test"] for own, theirs in pairs]
        corrupted = (
            _mean([mean_corruption_error(*pair, relative=relative) for pair in pairs], ".0f")
            for relative in (False, True)
        )
        others = f"{error('1-nn')} / {error('svc')}"
        return [_name(arm), error("10-nn"), _mean(gaps, "+.2f"), *corrupted, others]

    by_size = {row.arm: _errors(sizes, row.arm, "10-nn") for row in sizes.rows}
    slides = next(row.arm for row in losses.rows if _name(row.arm) == COMBINATORIAL)
    by_size["size 64"] = _errors(losses, slides, "10-nn")[: sizes.rows[0].seeds]
    ordered = sorted(by_size, key=lambda name: int(name.split()[1]))
    return {
        "tuned": "; ".join(f"{_name(r.arm)}: `{label(r.tuned)}`" for r in tuning.rows) + ".",
        "losses": table(
            ["loss", "test error, %", "minus cross-entropy", "MCE", "relative MCE", "1-NN / SVC"],
            (cells(row.arm) for row in losses.rows),
        ),
        "sizes": table(
            ["output", "10-NN test error, %"],
            ([name, _mean([run["test"] for run in by_size[name]], ".1f")] for name in ordered),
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
        return f"Only {EPOCHS} epochs of training were measured."
    return table(["data", "epochs", "loss", "test error, %", "minus cross-entropy", "spread"], rows)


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
    figure = Figure((8.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(losses.rows, "os^xD", strict=False):
        runs = _errors(losses, row.arm, "argmax" if row.arm == CROSS_ENTROPY else "10-nn")
        axes.plot(
            [fmean(run[name] for run in runs) for name in names],
            [name.replace("_", " ") for name in names],
            marker,
            label=_name(row.arm),
        )
    axes.set(xlabel="error, %, over five severities")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
