"""The tables and pictures of ``docs/results.md``."""

from dataclasses import replace
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.image import imread

from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.lenet import READINGS
from benchmarks.publish import scope, verdicts
from benchmarks.publish.gains import PILOTS, exists, gain_cell, load, plain_cell
from benchmarks.publish.markdown import table, with_interval
from retroopt import Comparison, Row, Run
from retroopt._compare import figures as drawings

_PICTURED = ("lenet-relu", "fashion-mnist-acgan-narrow")


def tables() -> dict[str, str]:
    return {
        **verdicts.tables(),
        **scope.tables(),
        "readings": _readings(),
        "pilots": _pilots(),
        "data-checks": _data_checks(),
        "clamped": _with_clamping(load("fashion-mnist-lenet")),
        "without-momentum": _against_neither(load("lenet-without-momentum")),
        "momentum": _by_momentum(load("digits-momentum")),
    }


def figures() -> dict[str, Figure]:
    momentum = load("digits-momentum")
    return {
        "paper-verdicts": verdicts.figure(),
        "momentum-map": drawings.difference_map(momentum.rows),
    } | {name: _pictures(name) for name in _PICTURED}


def _pictures(name: str) -> Figure:
    """What seed 0 drew in each arm."""
    files = sorted((PILOTS / name).glob("*.png"), key=lambda file: file.stem != "plain")
    figure = Figure((3.5 * len(files), 3), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files)), files, strict=True):
        axes.imshow(imread(file))
        axes.set_title("plain" if file.stem == "plain" else "with the term")
        axes.set_axis_off()
    return figure


def _readings() -> str:
    def scores(runs: list[Run], metric: str) -> str:
        values = (run.final(metric) for run in runs)
        return ", ".join("diverged" if value is None else f"{value:.1f}" for value in values)

    def cells(name: str) -> list[str]:
        screen, full = load("lenet-screen"), f"lenet-baselines-{name}"
        runs = screen.runs_of(screen.row("plain" if name == "relu" else name))
        at_length = scores(load(full).runs, "test_error") if exists(full) else "not run"
        return [name, scores(runs, screen.metric), at_length]

    header = ["reading", "screen: validation error of each seed"]
    return table([*header, "in full: test error at momentum 0.5, 0.7, 0.9"], map(cells, READINGS))


def _pilots() -> str:
    def cells(result: Comparison, row: Row) -> list[object]:
        steps, full = (int(result.environment[key]) for key in ("steps", "paper_steps"))
        length = f"{steps:,}" if steps == full else f"{steps:,} of {full:,}"
        return [length, row.seeds, plain_cell(result, row), row.arm, gain_cell(row)]

    names = ("fashion-mnist-lenet", *_PICTURED, "spoken-digits-lenet")
    results = {name: load(name, PILOTS) for name in names}
    return table(
        ["workload and metric", "steps", "seeds", "plain", "arm", "gain"],
        (
            [f"{name}, {result.metric.replace('_', ' ')}", *cells(result, row)]
            for name, result in results.items()
            for row in result.rows
            if row.arm != "plain"
        ),
    )


def _data_checks() -> str:
    def cells(name: str) -> list[str]:
        chance = 100 - 100 / (WORKLOADS[name].classes or 1)
        error = plain_cell(load(name), load(name).rows[0]) if exists(name) else "not run"
        return [name, error, f"{chance:.1f}"]

    names = (name for name in WORKLOADS if name.endswith("-check"))
    return table(["workload", "test error, %", "by guessing"], map(cells, names))


def _with_clamping(result: Comparison) -> str:
    names = {"paper, mean": "the paper's", "paper, clamped": "clamped at zero"}
    rows = ([name, gain_cell(result.row(arm))] for arm, name in names.items())
    return table(["term", "gain on fashion-mnist-lenet"], rows)


def _against_neither(result: Comparison) -> str:
    names = {"neither": "neither", "plain": "momentum 0.5", "term alone": "the term"}
    rows = map(replace(result, baseline="neither").row, names)
    return table(
        ["SGD with", "test error, %", "gain over neither"],
        ([names[row.arm], with_interval(row.mean, None, ".2f"), gain_cell(row)] for row in rows),
    )


def _by_momentum(result: Comparison) -> str:
    def angle(momentum: str, name: str) -> str:
        runs = result.runs_of(result.row("kappa 2", momentum=momentum, matched=False))
        values = [value for run in runs for _, value in run.curve(name) if value is not None]
        return f"{fmean(values):.0f}°" if values else "-"

    def cells(momentum: str) -> list[str]:
        plain = (result.row("plain", momentum=momentum, matched=m).mean for m in (False, True))
        angles = (angle(momentum, name) for name in ("angle_term_task", "angle_term_momentum"))
        return [momentum, *(with_interval(mean, None, ".2f") for mean in plain), *angles]

    header = ["momentum", "plain error, %", "at a matched rate", "angle to task", "to momentum"]
    return table(header, map(cells, dict.fromkeys(row.grid["momentum"] for row in result.rows)))
