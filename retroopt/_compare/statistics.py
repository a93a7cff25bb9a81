"""From runs to rows: tuning, paired intervals and verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Any, Literal

from scipy import stats

from retroopt._compare.run import Run

Goal = Literal["min", "max"]
Verdict = Literal["baseline", "better", "worse", "cannot tell with this many seeds"]

_UNDECIDED: Verdict = "cannot tell with this many seeds"


@dataclass(frozen=True)
class Row:
    """One arm at one point of the grid. Figures that cannot be computed are None.

    Attributes:
        tuned: The values chosen on the validation metric.
        seeds: The number of runs at those values, failed ones included.
        failed: How many of those diverged or crashed. The figures below leave them out.
        failed_in_tuning: How many runs failed at values that were not chosen.
        difference: The mean over seeds of this arm minus the baseline.
        interval: Of the difference. The intervals of a comparison hold jointly.
        seconds: The median wall time of a run.
        seconds_to_baseline: The median time to reach the baseline's final score on the same seed,
            or None if half of the runs or more never did.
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


def choose(runs: Sequence[Run], validation: str | None, goal: Goal) -> list[Run]:
    """The runs of the tuned values with the fewest failures, and then the best validation mean."""
    if validation is None:
        return list(runs)

    def badness(candidate: list[Run]) -> tuple[int, float]:
        scores = [score for run in candidate if (score := run.final(validation)) is not None]
        return len(candidate) - len(scores), _sign(goal) * fmean(scores or [0.0])

    candidates: dict[str, list[Run]] = {}
    for run in runs:
        candidates.setdefault(repr(run.tuned), []).append(run)
    return min(candidates.values(), key=badness)


def summarise(
    runs: Sequence[Run],
    baseline: Sequence[Run],
    *,
    metric: str,
    goal: Goal,
    alpha: float,
    failed_in_tuning: int,
) -> Row:
    """``alpha`` is this one row's share of the error rate."""
    reference = {run.seed: run.final(metric) for run in baseline}
    pairs = [(run.final(metric), reference[run.seed]) for run in runs]
    scores = [score for score, _ in pairs if score is not None]
    differences = [a - b for a, b in pairs if a is not None and b is not None]
    is_baseline = runs[0].arm == baseline[0].arm
    interval = mean_interval(differences, alpha)
    reached = median(_time_to_reach(run, reference[run.seed], metric, goal) for run in runs)
    return Row(
        arm=runs[0].arm,
        grid=runs[0].grid,
        tuned=runs[0].tuned,
        seeds=len(runs),
        failed=len(runs) - len(scores),
        failed_in_tuning=failed_in_tuning,
        mean=fmean(scores) if scores else None,
        deviation=stdev(scores) if len(scores) > 1 else None,
        difference=fmean(differences) if differences and not is_baseline else None,
        interval=interval,
        seconds=median(run.seconds for run in runs),
        seconds_to_baseline=None if reached == float("inf") else reached,
        verdict="baseline" if is_baseline else _verdict(pairs, interval, goal, alpha),
    )


def mean_interval(values: Sequence[float], alpha: float) -> tuple[float, float] | None:
    """Student's interval. Values that are all alike, as error rates can be, give no width."""
    if len(values) < 2 or (spread := stdev(values)) <= 1e-5 * abs(fmean(values)):
        return None
    half_width = float(stats.t.isf(alpha / 2, len(values) - 1)) * spread / len(values) ** 0.5
    return fmean(values) - half_width, fmean(values) + half_width


def _verdict(
    pairs: list[tuple[float | None, float | None]],
    interval: tuple[float, float] | None,
    goal: Goal,
    alpha: float,
) -> Verdict:
    if interval is not None and all(None not in pair for pair in pairs):
        if interval[0] <= 0 <= interval[1]:
            return _UNDECIDED
        return "better" if _sign(goal) * interval[0] < 0 else "worse"

    own_failures, their_failures = (
        sum(s is None for s in side) for side in zip(*pairs, strict=True)
    )
    counts = [[failures, len(pairs) - failures] for failures in (own_failures, their_failures)]
    if own_failures > their_failures and stats.fisher_exact(counts).pvalue <= alpha:
        return "worse"
    # A failure has no score, but it does have a rank: below any run that finished.
    costs = [[float("inf") if s is None else _sign(goal) * s for s in pair] for pair in pairs]
    wins, losses = sum(a < b for a, b in costs), sum(a > b for a, b in costs)
    if wins == losses or stats.binomtest(wins, wins + losses).pvalue > alpha:
        return _UNDECIDED
    if wins < losses:
        return "worse"
    return _UNDECIDED if own_failures > their_failures else "better"


def _time_to_reach(run: Run, score: float | None, metric: str, goal: Goal) -> float:
    if score is not None:
        for seconds, value in run.curve(metric):
            if value is not None and _sign(goal) * (value - score) <= 0:
                return seconds
    return float("inf")


def _sign(goal: Goal) -> int:
    """Turns a score into a cost."""
    return 1 if goal == "min" else -1
