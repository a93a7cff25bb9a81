"""The tables and pictures of ``docs/results.md``."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.image import imread

from benchmarks.options import RESULTS
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.publish.claims import CLAIMS, Claim
from benchmarks.publish.markdown import difference, table, with_interval
from retroopt import Comparison
from retroopt._compare import figures as drawings
from retroopt._compare.labels import label
from retroopt._compare.rows import Row
from retroopt._compare.wording import failure_note

LONGER = RESULTS / "longer"
"""Second runs of some workloads, with fewer arms and more steps."""

_OURS = ("retrospective", "paper, mean", "paper, sum")
_ARMS = (*_OURS, "control", "label smoothing", "distillation")
_ABLATIONS = {"batch-size": "Figure 7", "optimizer": "Figures 8, 10", "period": "Figure 9"}


def tables() -> dict[str, str]:
    return {
        "arms": _by_arm(RESULTS, _ARMS),
        "longer": _by_arm(LONGER, (*_OURS, "paper, control")),
        "claims": table(
            ["source", "setting", "paper", "ours: plain", "with the term", "outcome"],
            map(_claim, CLAIMS),
        ),
        "ablations": table(
            ["source", "setting", "steps", "seeds", "plain error, %", "with the term", "control"],
            (row for name in _ABLATIONS for row in _ablation(name)),
        ),
        "momentum": _by_momentum(Comparison.load(RESULTS / "digits-momentum.json")),
    }


def figures() -> dict[str, Figure]:
    momentum = Comparison.load(RESULTS / "digits-momentum.json")
    acgan = Comparison.load(LONGER / "fashion-mnist-acgan-narrow.json")
    return {
        "acgan-scores": drawings.learning_curves(acgan.rows, acgan.runs_of, acgan.metric),
        "momentum-map": drawings.difference_map(momentum.rows),
        "momentum-angles": drawings.learning_curves(
            momentum.rows, momentum.runs_of, "angle_term_task"
        ),
    } | {name: _pictures(name) for name in WORKLOADS if (LONGER / name).is_dir()}


def _pictures(name: str) -> Figure:
    """What seed 0 drew in each arm."""
    files = sorted((LONGER / name).glob("*.png"), key=lambda file: file.stem != "plain")
    figure = Figure((3.5 * len(files), 3), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files)), files, strict=True):
        axes.imshow(imread(file))
        axes.set_title(file.stem)
        axes.set_axis_off()
    return figure


@cache
def _load(name: str | None, folder: Path = RESULTS) -> Comparison | None:
    path = folder / f"{name}.json"
    return Comparison.load(path) if path.exists() else None


def _longest(name: str | None) -> Comparison | None:
    results = filter(None, (_load(name), _load(name, LONGER)))
    return max(results, key=lambda result: int(result.environment["steps"]), default=None)


def _style(result: Comparison) -> str:
    return ".4f" if result.metric == "test_mse" else ".2f"


def _plain(result: Comparison, row: Row) -> str:
    return with_interval(row.mean, None, _style(result)) + failure_note(row)


def _steps(result: Comparison) -> str:
    steps, full = (int(result.environment[key]) for key in ("steps", "paper_steps"))
    return f"{steps:,}" if steps == full else f"{steps:,} of {full:,}"


def _claim(claim: Claim) -> list[str]:
    result, start = _longest(claim.workload), [claim.source, claim.setting, claim.reported]
    arms: tuple[str, ...] = _OURS
    if result and claim.arm:
        arms = (claim.arm(int(result.environment["steps"])),)
    rows = [r for r in (result.rows if result else []) if r.arm in arms and r.grid == claim.grid]
    if result is None or not rows:
        return [*start, "-", "-", f"not run{_on_stand_in(claim.stand_in)}"]
    # The arm with the paper's settings is shown, unless another bears the paper out.
    shown = max(rows, key=lambda row: (row.verdict == "better", row.arm == "paper, mean"))
    outcome = "reproduced" if shown.verdict == "better" else "not reproduced"
    if " of " in _steps(result):
        outcome += f" in {_steps(result)} steps"
    ours = f"{difference(shown, _style(result))} ({shown.arm})"
    return [*start, _plain(result, result.row("plain", **claim.grid)), ours, outcome]


def _on_stand_in(name: str | None) -> str:
    if not (result := _longest(name)):
        return ""
    gained = any(row.arm in _OURS and row.verdict == "better" for row in result.rows)
    return f"; {'**a gain**' if gained else 'no gain seen'} on the stand-in `{name}`"


def _by_arm(folder: Path, arms: Sequence[str]) -> str:
    def cells(name: str, result: Comparison) -> list[object]:
        differences = {row.arm: difference(row, _style(result)) for row in result.rows}
        metric, plain = result.metric.removeprefix("test_").replace("_", " "), result.row("plain")
        title = f"{name}: {metric} {'↓' if result.goal == 'min' else '↑'}"
        start = [title, _steps(result), plain.seeds, _plain(result, plain)]
        return [*start, *(differences.get(arm, "-") for arm in arms)]

    usual = {name: _load(name, folder) for name, w in WORKLOADS.items() if not w.arms}
    return table(
        ["workload", "steps", "seeds", "plain", *arms],
        (cells(name, result) for name, result in usual.items() if result),
    )


def _ablation(name: str) -> Iterator[list[object]]:
    result = Comparison.load(RESULTS / f"ablation-{name}.json")
    controls = {label(row.grid): row for row in result.rows if row.arm == "control"}
    for row in (row for row in result.rows if row.arm not in ("plain", "control")):
        point, style = label(row.grid), _style(result)
        yield [
            *(_ABLATIONS[name], point or row.arm, _steps(result), row.seeds),
            _plain(result, result.row("plain", **row.grid)),
            difference(row, style),
            difference(controls[point], style) if controls else "-",
        ]


def _by_momentum(result: Comparison) -> str:
    def angle(row: Row, name: str) -> str:
        values = [v for run in result.runs_of(row) for _, v in run.curve(name) if v is not None]
        return f"{fmean(values):.0f}°" if values else "-"

    def cells(plain: Row) -> list[str]:
        term, control = (result.row(arm, **plain.grid) for arm in ("kappa 2", "control"))
        differences = [difference(row, _style(result)) for row in (term, control)]
        angles = [angle(term, name) for name in ("angle_term_task", "angle_term_momentum")]
        return [label(plain.grid), _plain(result, plain), *differences, *angles]

    return table(
        ["setting", "plain error, %", "kappa 2", "control", "term to task", "term to momentum"],
        (cells(row) for row in result.rows if row.arm == "plain"),
    )
