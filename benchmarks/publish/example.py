"""The comparison that ``docs/compare.md`` shows: the default arms, for a GCN on Cora."""

from dataclasses import replace

from matplotlib.figure import Figure

from benchmarks.publish.gains import PILOTS, load
from retroopt import DEFAULT_ARMS, Comparison
from retroopt._compare.figures import paired_differences


def tables() -> dict[str, str]:
    conclusion, table, *_ = str(_result()).split("\n\n")
    return {"printed": f"```text\n{conclusion}\n\n{table}\n```"}


def figures() -> dict[str, Figure]:
    return {"compare-differences": paired_differences(_result().rows)}


def _result() -> Comparison:
    pilot = load("cora-gcn", PILOTS)
    return replace(pilot, runs=[run for run in pilot.runs if run.arm in DEFAULT_ARMS])
