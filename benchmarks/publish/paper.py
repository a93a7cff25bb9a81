"""The tables and pictures of ``docs/results.md``."""

from functools import cache
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.image import imread

from benchmarks.options import RESULTS
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.publish.claims import CLAIMS, Claim
from benchmarks.publish.markdown import difference, table, with_interval
from retroopt import Comparison
from retroopt._compare import figures as drawings
from retroopt._compare.statistics import Row
from retroopt._compare.tables import failure_note, label

_OURS = ("retrospective", "paper, mean", "paper, sum")
_ARMS = (*_OURS, "control", "label smoothing", "distillation")


def tables() -> dict[str, str]:
    usual = [name for name, workload in WORKLOADS.items() if not workload.arms and _load(name)]
    return {
        "claims": table(
            ["source", "setting", "paper", "ours: plain", "with the term", "outcome"],
            map(_claim, CLAIMS),
        ),
        "arms": table(["workload", "steps", "seeds", "plain", *_ARMS], map(_all_arms, usual)),
        "momentum": _by_momentum(Comparison.load(RESULTS / "digits-momentum.json")),
    }


def figures() -> dict[str, Figure]:
    momentum = Comparison.load(RESULTS / "digits-momentum.json")
    drawn = {
        "momentum-map": drawings.difference_map(momentum),
        "momentum-angles": drawings.learning_curves(momentum, "angle_term_task"),
    }
    for name in (name for name in WORKLOADS if (RESULTS / name / "plain.png").exists()):
        drawn[name] = figure = Figure((7, 3.2), layout="constrained")
        for axes, arm in zip(figure.subplots(1, 2), ("plain", "retrospective"), strict=True):
            axes.imshow(imread(RESULTS / name / f"{arm}.png"))
            axes.set_title(arm)
            axes.set_axis_off()
    return drawn


@cache
def _load(name: str | None) -> Comparison | None:
    path = RESULTS / f"{name}.json"
    return Comparison.load(path) if path.exists() else None


def _style(result: Comparison) -> str:
    return ".4f" if result.metric == "test_mse" else ".2f"


def _plain(result: Comparison, row: Row) -> str:
    return with_interval(row.mean, None, _style(result)) + failure_note(row)


def _steps(result: Comparison) -> str:
    steps, full = (int(result.environment[key]) for key in ("steps", "paper_steps"))
    return f"{steps:,}" if steps == full else f"{steps:,} of {full:,}"


def _claim(claim: Claim) -> list[str]:
    result, start = _load(claim.workload), [claim.source, claim.setting, claim.reported]
    arms: tuple[str, ...] = _OURS
    if result and claim.arm:
        arms = (claim.arm(int(result.environment["steps"])),)
    rows = [r for r in (result.rows if result else []) if r.arm in arms and r.grid == claim.grid]
    if result is None or not rows:
        aside = f"; see the stand-in `{claim.stand_in}`" if _load(claim.stand_in) else ""
        return [*start, "-", "-", f"not run{aside}"]
    # The arm with the paper's settings is shown, unless another bears the paper out.
    shown = max(rows, key=lambda row: (row.verdict == "better", row.arm == "paper, mean"))
    outcome = "reproduced" if shown.verdict == "better" else "not reproduced"
    if " of " in _steps(result):
        outcome += f" in {_steps(result)} steps"
    ours = f"{difference(shown, _style(result))} ({shown.arm})"
    return [*start, _plain(result, result.row("plain", **claim.grid)), ours, outcome]


def _all_arms(name: str) -> list[object]:
    result = Comparison.load(RESULTS / f"{name}.json")
    cells = {row.arm: difference(row, _style(result)) for row in result.rows}
    metric = result.metric.removeprefix("test_").replace("_", " ")
    title = f"{name}: {metric} {'↓' if result.goal == 'min' else '↑'}"
    plain = result.row("plain")
    return [
        title,
        _steps(result),
        plain.seeds,
        _plain(result, plain),
        *(cells.get(a, "-") for a in _ARMS),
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
