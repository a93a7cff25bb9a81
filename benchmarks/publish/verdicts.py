"""The verdict on each of the paper's claims, as tables and as one picture."""

import json
from itertools import groupby
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.workload import Workload
from benchmarks.publish.claims import CLAIMS, SUBJECTS, Claim
from benchmarks.publish.gains import Gain, exists, gain_cell, load, plain_cell
from benchmarks.publish.markdown import span, table
from benchmarks.publish.panels import MUTED, dot, legend_above, side_by_side
from retroopt import Comparison, Row

_COLOURS = {
    "reproduced": "#1b7837",
    "not reproduced": "#b2182b",
    "undecided": "#2166ac",
    "not run": MUTED,
}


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
        reported = "{} → {}".format(*claim.reported) if claim.reported else "better"
        ours = [plain_cell(result, row), gain_cell(row), row.seeds, verdict(row, claim.gain)]
        return [claim.setting, reported, *ours]

    def not_run(source: str, claims: list[Claim]) -> list[object]:
        names = [claim.workload for claim in claims if claim.workload]
        cost = span((costs[name] / 1e12 for name in names), ",.0f") if names else "no loader"
        return [source, SUBJECTS[source], len(claims), cost]

    def at_last_step(claim: Claim, result: Comparison, row: Row) -> list[object]:
        last = result.on("latest_test_error", "min")
        row = last.row(row.arm, **row.grid)
        claimed = f"{claim.gain:.2f}" if claim.gain else "better"
        return [claim.workload, claimed, plain_cell(last, row), gain_cell(row)]

    by_source = groupby(waiting, lambda claim: claim.source)
    return {
        "verdicts": table(
            ["workload and metric", "the paper", "our plain", "our gain", "seeds", "verdict"],
            (decided(*test) for test in tests),
        ),
        "last-step": table(
            ["workload", "the paper's gain", "our plain error", "our gain"],
            (at_last_step(*test) for test in tests if "lenet" in test.claim.setting),
        ),
        "not-run": table(
            ["in the paper", "subject", "claims not run", "TFLOP in a plain run"],
            (not_run(source, list(claims)) for source, claims in by_source),
        ),
    }


def headlines() -> dict[str, str]:
    rows = [test.row for test in _sorted_claims()[0] if test.claim.source == "Table 5"]
    gains = [gain for gain in map(Gain.of, rows) if gain]
    return {
        "graph-gain": span((gain.mean for gain in gains), ".1f"),
        "graph-verdicts": f"{sum(gain.low > 0 for gain in gains)} of {len(rows)}",
    }


def figure() -> Figure:
    """Every claim that the paper gives a figure for, with those that we have tested first."""
    tests, waiting = _sorted_claims()
    shown: list[tuple[Claim, Row | None]] = [(t.claim, t.row) for t in tests if t.claim.gain]
    shown += [(claim, None) for claim in waiting if claim.gain]
    labels = [f"{claim.source}: {claim.setting}" for claim, _ in shown]
    picture, [axes] = side_by_side([""], labels, row_height=0.2)
    axes.axvline(0, color="0.5", linewidth=1)
    gains = [claim.gain or 0 for claim, _ in shown]
    axes.plot(gains, range(len(shown)), "kD", markersize=4, zorder=3, label="the paper")
    for place, ((claim, row), tick) in enumerate(zip(shown, axes.get_yticklabels(), strict=True)):
        word = "not run" if row is None else verdict(row, claim.gain)
        colour = _COLOURS[word]
        if row is None:
            tick.set_color(colour)
        elif gain := Gain.of(row):
            dot(axes, place, gain.mean, gain[1:], colour)
        axes.text(
            1.01, place, word, color=colour, va="center", transform=axes.get_yaxis_transform()
        )
    axes.set_xlabel("gain over plain training, in points")
    axes.plot([], [], "o-", color="0.4", label="ours, with its 95% interval")
    legend_above(picture, axes)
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
