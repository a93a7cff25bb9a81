"""From runs to rows: tuning, figures and verdicts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Any, Literal, NamedTuple

from retroopt._compare import statistics
from retroopt._compare.goals import Goal, cost_sign
from retroopt._compare.rules import Rules
from retroopt._compare.run import Run

Verdict = Literal[
    "baseline",
    "better",
    "worse",
    "higher",
    "lower",
    "no useful difference",
    "cannot tell with this many seeds",
    "no verdict until rerun",
]

UNDECIDED: Verdict = "cannot tell with this many seeds"


@dataclass(frozen=True)
class Row:
    """One arm at one point of the grid, on one metric. Figures that cannot be computed are None.

    Attributes:
        tuned: The values chosen on the validation metric.
        seeds: The number of runs at those values, failed ones included.
        failed: How many of those diverged or crashed. The figures below leave them out.
        failed_in_tuning: How many runs failed at values that were not chosen.
        difference: The mean over seeds of this arm minus the baseline.
        interval: Of the difference. The intervals of a metric hold jointly.
        seconds: The median wall time of a run.
        seconds_to_baseline: The median time to reach the baseline's score on the same seed, or
            None if half of the runs or more never did.
        verdict: "higher" and "lower" are for a metric whose ``goal`` is unknown.
        interrupted: How many runs died of the machine, at any tuned values.
        seeds_needed: For an undecided row, about how many seeds in all would decide it. The
            estimate stops at 1,000.
        differences: This arm minus the baseline, for each seed on which both finished.
        settings: The wrapper's class and options, and the arm's arguments.
    """

    arm: str
    grid: dict[str, Any]
    tuned: dict[str, Any]
    seeds: int
    failed: int
    failed_in_tuning: int
    mean: float | None
    deviation: float | None
    difference: float | None
    interval: tuple[float, float] | None
    seconds: float
    seconds_to_baseline: float | None
    verdict: Verdict
    metric: str
    goal: Goal | None
    interrupted: int
    seeds_needed: int | None
    differences: list[float]
    settings: dict[str, Any]

    @property
    def bound(self) -> float | None:
        """Any difference is smaller than this. None if failed runs leave that open."""
        if self.interval is None or len(self.differences) < self.seeds:
            return None
        return max(map(abs, self.interval))


class Entry(NamedTuple):
    """The runs of one arm at one point of the grid."""

    chosen: list[Run]
    """Those at the values that tuning chose, one for each seed."""
    others: list[Run]

    @property
    def interrupted(self) -> int:
        return sum(run.status == "interrupted" for run in self.chosen + self.others)


Entries = dict[tuple[str, str], Entry]
"""By the point of the grid and the arm."""


def tuned_entries(runs: Iterable[Run], rules: Rules) -> Entries:
    """Each keeps the values with the fewest failures, and then the best validation mean."""

    def badness(candidate: list[Run]) -> tuple[int, float]:
        scores = (rules.score(run, rules.validation or rules.metric) for run in candidate)
        costs = [cost_sign(rules.validation_goal) * s for s in scores if s is not None]
        return len(candidate) - len(costs), fmean(costs or [0.0])

    grouped: dict[tuple[str, str], dict[str, list[Run]]] = {}
    for run in runs:
        candidates = grouped.setdefault((repr(run.grid), run.arm), {})
        candidates.setdefault(repr(run.tuned) if rules.validation else "", []).append(run)
    entries = {}
    for key, candidates in grouped.items():
        best, *rest = sorted(candidates.values(), key=badness)
        entries[key] = Entry(best, [run for candidate in rest for run in candidate])
    return entries


def make_rows(entries: Entries, rules: Rules) -> list[Row]:
    compared = [arm for _, arm in entries if arm != rules.baseline]
    return [
        _row(entry, entries[point, rules.baseline], rules, rules.alpha(arm, compared))
        for (point, arm), entry in entries.items()
    ]


def _row(entry: Entry, baseline: Entry, rules: Rules, alpha: float) -> Row:
    def failures(runs: list[Run]) -> int:
        return sum(r.status != "interrupted" and rules.score(r, rules.metric) is None for r in runs)

    runs, first = entry.chosen, entry.chosen[0]
    reference = {run.seed: rules.score(run, rules.metric) for run in baseline.chosen}
    pairs = [(rules.score(run, rules.metric), reference[run.seed]) for run in runs]
    scores = [score for score, _ in pairs if score is not None]
    whole = [(a, b) for a, b in pairs if a is not None and b is not None and entry is not baseline]
    differences = [a - b for a, b in whole]
    interval, needed = None, None
    if (spread := statistics.paired_deviation(whole)) is not None:
        interval = statistics.student_interval(fmean(differences), spread, len(whole), alpha)

    verdict: Verdict
    if entry is baseline:
        verdict = "baseline"
    elif entry.interrupted or baseline.interrupted:
        verdict = "no verdict until rerun"
    elif interval is None or spread is None or len(whole) < len(pairs):
        verdict = _ranked_verdict(pairs, rules.goal, alpha)
    elif (verdict := _interval_verdict(interval, rules)) == UNDECIDED:
        mean = fmean(differences)
        needed = statistics.seeds_to_decide(mean, spread, len(whole), alpha, rules.margin)

    reached = median(_time_to_reach(run, reference[run.seed], rules) for run in runs)
    return Row(
        arm=first.arm,
        grid=first.grid,
        tuned=first.tuned,
        seeds=len(runs),
        failed=failures(runs),
        failed_in_tuning=failures(entry.others),
        mean=fmean(scores) if scores else None,
        deviation=stdev(scores) if len(scores) > 1 else None,
        difference=fmean(differences) if differences else None,
        interval=interval,
        seconds=median(run.seconds for run in runs),
        seconds_to_baseline=None if reached == math.inf else reached,
        verdict=verdict,
        metric=rules.metric,
        goal=rules.goal,
        interrupted=entry.interrupted,
        seeds_needed=needed,
        differences=differences,
        settings=max((run.settings for run in runs), key=len) | first.arguments,
    )


def _interval_verdict(interval: tuple[float, float], rules: Rules) -> Verdict:
    low, high = interval
    if rules.margin is not None and -rules.margin < low and high < rules.margin:
        return "no useful difference"
    if low <= 0 <= high:
        return UNDECIDED
    if rules.goal is None:
        return "lower" if high < 0 else "higher"
    return "better" if cost_sign(rules.goal) * low < 0 else "worse"


def _ranked_verdict(
    pairs: Sequence[tuple[float | None, float | None]], goal: Goal | None, alpha: float
) -> Verdict:
    def cost(score: float | None) -> float:
        return math.inf if score is None else cost_sign(goal) * score

    if goal is None:  # A failure is neither high nor low.
        return UNDECIDED
    side = statistics.lower_cost([(cost(a), cost(b)) for a, b in pairs], alpha)
    return "better" if side > 0 else "worse" if side < 0 else UNDECIDED


def _time_to_reach(run: Run, score: float | None, rules: Rules) -> float:
    if score is not None and rules.goal is not None:
        for seconds, value in run.curve(rules.metric):
            if value is not None and cost_sign(rules.goal) * (value - score) <= 0:
                return seconds
    return math.inf
