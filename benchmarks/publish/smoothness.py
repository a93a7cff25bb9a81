"""The tables and pictures of ``docs/smoothness.md``."""

import json
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval
from benchmarks.smoothness.corruptions import NAMES, mean_corruption_error
from benchmarks.smoothness.training import BASELINE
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
    tuning, losses, sizes = (
        Comparison.load(f"{_STEM}-{p}.json") for p in ("tuning", "losses", "sizes")
    )
    baseline = _errors(losses, BASELINE, "argmax")
    rows = []
    for arm in (row.arm for row in losses.rows):
        for kind in ["argmax"] if arm == BASELINE else ["1-nn", "10-nn", "svc"]:
            pairs = list(zip(_errors(losses, arm, kind), baseline, strict=True))
            cells = [arm, kind, _mean([own["test"] for own, _ in pairs], ".2f")]
            if arm != BASELINE:
                cells.append(_mean([own["test"] - theirs["test"] for own, theirs in pairs], "+.2f"))
            if arm != BASELINE and kind != "svc":
                cells += [
                    _mean(
                        [mean_corruption_error(*pair, relative=relative) for pair in pairs], ".0f"
                    )
                    for relative in (False, True)
                ]
            rows.append(cells + ["-"] * (6 - len(cells)))

    by_size = {row.arm: _errors(sizes, row.arm, "10-nn") for row in sizes.rows}
    by_size["size 64"] = _errors(losses, "smoothness", "10-nn")[: sizes.rows[0].seeds]
    ordered = sorted(by_size, key=lambda name: int(name.split()[1]))
    return {
        "tuned": "; ".join(f"{row.arm}: `{label(row.tuned)}`" for row in tuning.rows) + ".",
        "losses": table(
            ["loss", "classifier", "test error, %", "minus cross-entropy", "MCE", "relative MCE"],
            rows,
        ),
        "sizes": table(
            ["embedding", "10-NN test error, %"],
            ([name, _mean([run["test"] for run in by_size[name]], ".2f")] for name in ordered),
        ),
    }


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
    for row, marker in zip(losses.rows, "os^x", strict=True):
        runs = _errors(losses, row.arm, "argmax" if row.arm == BASELINE else "10-nn")
        axes.plot(
            [fmean(run[name] for run in runs) for name in names], names, marker, label=row.arm
        )
    axes.set(xlabel="error, %, over five severities")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
