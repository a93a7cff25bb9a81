"""The verdict on each of the paper's claims, as tables and as one picture."""

import json
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.workload import Workload
from benchmarks.publish.claims import CLAIMS, Claim
from benchmarks.publish.gains import Gain, exists, gain_cell, load, plain_cell
from benchmarks.publish.markdown import table
from retroopt import Comparison, Row

_COLOURS = {"reproduced": "#1b7837", "not reproduced": "#b2182b", "undecided": "#2166ac"}


class Test(NamedTuple):
    claim: Claim
    result: Comparison
    row: Row


def verdict(row: Row, claimed: float | None) -> str:
    """``claimed`` is the paper's gain, or None if it claims one without giving its size."""
    if (gain := Gain.of(row)) is None:  # compare's own verdict counts a failed run as a loss.
        return {"better": "reproduced", "worse": "not reproduced"}.get(row.verdict, "undecided")
    if gain.low > 0:
        return "reproduced"
    return "not reproduced" if gain.high < (claimed or 0) else "undecided"


def is_as_planned(result: Comparison, workload: Workload) -> bool:
    """A run that was shortened, or that chose its own seeds, gets no verdict."""
    seeds = range(workload.first_seed, workload.first_seed + workload.seeds)
    full_length = result.environment["steps"] == result.environment["paper_steps"]
    return full_length and {run.seed for run in result.runs} == set(seeds)


def tables() -> dict[str, str]:
    tests, waiting = _sorted_claims()
    costs = json.loads((RESULTS / "paper-costs.json").read_text())

    def decided(claim: Claim, result: Comparison, row: Row) -> list[object]:
        ours = [row.seeds, plain_cell(result, row), gain_cell(row), verdict(row, claim.gain)]
        return [*_described(claim), f"+{claim.gain:.2f}" if claim.gain else "-", *ours]

    def not_run(claim: Claim) -> list[object]:
        if claim.workload is None:
            return [*_described(claim), "-", "no loader"]
        seeds = WORKLOADS[claim.workload].seeds
        return [*_described(claim), seeds, f"{costs[claim.workload] / 1e12:,.0f}"]

    start = ["source", "workload and metric", "the paper"]
    return {
        "verdicts": table(
            [*start, "its gain", "seeds", "our plain", "our gain", "verdict"],
            (decided(*test) for test in tests),
        ),
        "not-run": table([*start, "seeds", "TFLOP in a plain run"], map(not_run, waiting)),
    }


def figure() -> Figure:
    tests, waiting = _sorted_claims()
    claims = [claim for claim in (*(test.claim for test in tests), *waiting) if claim.gain]
    rows = {test.claim.setting: test.row for test in tests}
    picture = Figure((8.5, 1 + 0.22 * len(claims)), layout="constrained")
    axes = picture.subplots()
    axes.axvline(0, color="0.6", linewidth=1)
    gains = [claim.gain or 0 for claim in claims]
    axes.plot(gains, range(len(claims)), "kD", markersize=4, zorder=3, label="the paper")
    for place, claim in enumerate(claims):
        row = rows.get(claim.setting)
        word = verdict(row, claim.gain) if row else "not run"
        colour = _COLOURS.get(word, "0.45")
        if row and (gain := Gain.of(row)):
            reach = gain.high - gain.mean
            axes.errorbar(gain.mean, place, xerr=reach, fmt="o", color=colour, capsize=3)
        axes.text(
            1.01, place, word, color=colour, va="center", transform=axes.get_yaxis_transform()
        )
    axes.set_yticks(range(len(claims)), [f"{c.source}: {c.setting}" for c in claims], fontsize=9)
    axes.set(ylim=(len(claims) - 0.4, -0.6), xlabel="gain over plain training, in points")
    axes.grid(axis="y", color="0.93")
    axes.errorbar([], [], xerr=[], fmt="o", color="0.3", label="ours, with its 95% interval")
    picture.legend(loc="outside upper center", ncols=2, frameon=False)
    return picture


def _sorted_claims() -> tuple[list[Test], list[Claim]]:
    """Those that have been tested, and the others."""
    tests, waiting = [], []
    for claim in CLAIMS:
        if claim.workload and exists(claim.workload):
            result, workload = load(claim.workload), WORKLOADS[claim.workload]
            arm = claim.arm or workload.planned
            rows = [row for row in result.rows if (row.arm, row.grid) == (arm, claim.grid)]
            if rows and is_as_planned(result, workload):
                tests.append(Test(claim, result, rows[0]))
                continue
        waiting.append(claim)
    return tests, waiting


def _described(claim: Claim) -> list[str]:
    reported = "{} → {}".format(*claim.reported) if claim.reported else "better"
    return [claim.source, claim.setting, reported]
