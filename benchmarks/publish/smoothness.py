"""The classification tables and pictures of ``docs/smoothness.md``."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval
from benchmarks.publish.panels import OURS, RIVAL, legend_above
from benchmarks.smoothness.__main__ import EPOCHS
from benchmarks.smoothness.corruptions import NAMES, mean_corruption_error
from benchmarks.smoothness.losses import COMBINATORIAL, CROSS_ENTROPY, RANDOM_WALK
from retroopt import Comparison, Row
from retroopt._compare.labels import label
from retroopt._compare.statistics import mean_interval

_STEM = RESULTS / "smoothness-fashion-mnist"
_DATA = {
    "fashion-mnist": "Fashion-MNIST",
    "cifar-10": "CIFAR-10",
    "cifar-100": "CIFAR-100",
    "svhn": "SVHN",
}
_FORMS = {COMBINATORIAL: RIVAL, RANDOM_WALK: OURS}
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


class _Length(NamedTuple):
    data: str
    epochs: int
    result: Comparison


def tables() -> dict[str, str]:
    losses = Comparison.load(f"{_STEM}-losses.json")
    return {
        "losses": _losses(losses),
        "length": _length_table(),
        "sizes": _sizes(losses),
        "tuned": _tuned(),
    }


def figures() -> dict[str, Figure]:
    return {
        "smoothness-plane": _plane(),
        "smoothness-corruptions": _corruptions(),
        "smoothness-length": _length_picture(),
    }


def _losses(result: Comparison) -> str:
    baseline = _errors(result, CROSS_ENTROPY, "argmax")

    def cells(row: Row) -> list[str]:
        start = [row.arm, f"{row.mean:.2f}"]
        if row.arm == CROSS_ENTROPY:
            return [*start, *"-----"]
        pairs = list(zip(_errors(result, row.arm, "10-nn"), baseline, strict=True))
        corrupted = (
            _mean([mean_corruption_error(*pair, relative=relative) for pair in pairs], ".0f")
            for relative in (False, True)
        )
        spread = fmean(run.history[-1]["spread"] or 0 for run in result.runs_of(row))
        others = (
            fmean(run["test"] for run in _errors(result, row.arm, k)) for k in ("1-nn", "svc")
        )
        rest = [f"{spread:.0f}", "{:.2f} / {:.2f}".format(*others)]
        return [*start, _mean(row.differences, "+.2f"), *corrupted, *rest]

    header = ["loss", "test error, %", "minus cross-entropy", "MCE", "relative MCE", "spread"]
    return table([*header, "1-NN / SVC"], map(cells, result.rows))


def _sizes(losses: Comparison) -> str:
    sizes = Comparison.load(f"{_STEM}-sizes.json")
    by_size = {row.arm: _errors(sizes, row.arm, "10-nn") for row in sizes.rows}
    by_size["size 64"] = _errors(losses, COMBINATORIAL, "10-nn")[: sizes.rows[0].seeds]
    ordered = sorted(by_size, key=lambda name: int(name.split()[1]))
    return table(
        ["output", "10-NN test error, %"],
        ([name, _mean([run["test"] for run in by_size[name]], ".1f")] for name in ordered),
    )


def _tuned() -> str:
    def line(data: str, epochs: int, result: Comparison) -> str:
        winners = "; ".join(f"{row.arm} `{label(row.tuned)}`" for row in result.rows)
        return f"- {_DATA[data]}, at {epochs} epochs: {winners}."

    return "\n".join(line(*length) for length in _lengths("tuning"))


def _lengths(part: str) -> list[_Length]:
    """Each data set and length of training for which this part has been run."""
    found = []
    for file in RESULTS.glob(f"smoothness-*-{part}.json"):
        [(data, epochs)] = re.findall(rf"smoothness-(.+?)(?:-(\d+)-epochs)?-{part}", file.stem)
        found.append(_Length(data, int(epochs or EPOCHS), Comparison.load(file)))
    return sorted(found, key=lambda length: (list(_DATA).index(length.data), length.epochs))


def _length_table() -> str:
    def cells(data: str, epochs: int, result: Comparison) -> list[object]:
        baseline = result.row(CROSS_ENTROPY)
        gaps = (_mean(result.row(form).differences, "+.2f") for form in _FORMS)
        return [_DATA[data], epochs, baseline.seeds, f"{baseline.mean:.2f}", *gaps]

    header = ["data", "epochs", "seeds", "cross-entropy's error, %", *_FORMS]
    return table(header, (cells(*length) for length in _lengths("losses")))


def _length_picture() -> Figure:
    by_data = {data: list(own) for data, own in groupby(_lengths("losses"), attrgetter("data"))}
    figure = Figure((8.5, 3.2), layout="constrained")
    panels = figure.subplots(1, len(by_data), squeeze=False)[0]
    for axes, (data, lengths) in zip(panels, by_data.items(), strict=True):
        epochs = [length.epochs for length in lengths]
        for form, colour in _FORMS.items():
            gaps = [length.result.row(form).differences for length in lengths]
            halves = [mean_interval(own, 0.05)[1] - fmean(own) for own in gaps]
            style: dict[str, Any] = {"marker": "o", "capsize": 3, "color": colour, "label": form}
            axes.errorbar(epochs, list(map(fmean, gaps)), halves, **style)
        axes.axhline(0, color="0.5", linewidth=1)
        axes.set(title=_DATA[data], xlabel="epochs", xticks=epochs)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("error minus cross-entropy's, in points")
    legend_above(figure, panels[0])
    return figure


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
            label=row.arm,
        )
    axes.set(xlabel="error, %, over five severities")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
