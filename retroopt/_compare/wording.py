"""What the rows mean, in sentences."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from retroopt._compare.goals import Goal
from retroopt._compare.labels import label
from retroopt._compare.rows import UNDECIDED, Row, Verdict
from retroopt._compare.rules import Rules
from retroopt._compare.run import Run
from retroopt._compare.statistics import MOST_SEEDS

OtherRows = Mapping[str, Sequence[Row]]

_FINDINGS: dict[Verdict, str] = {
    "better": "did better",
    "worse": "did worse",
    "no useful difference": "made no useful difference",
    UNDECIDED: "could not be told from it",
    "no verdict until rerun": "must wait for runs that died of the machine",
}


def conclusion(rows: Sequence[Row], other_rows: OtherRows, rules: Rules) -> str:
    """One sentence. It names any other metric on which a winner did worse, and any failures."""
    clauses = [
        f"{arms} {finding}"
        for verdict, finding in _FINDINGS.items()
        if (arms := _arms([row for row in rows if row.verdict == verdict], rows))
    ]
    winners = [(row.arm, row.grid) for row in rows if row.verdict == "better"]
    catches = []
    for metric, others in other_rows.items():
        losers = [r for r in others if r.verdict == "worse" and (r.arm, r.grid) in winners]
        if losers:
            who = "" if len(losers) == len(winners) else f"{_arms(losers, rows)} did "
            catches.append((bool(who), f"{who}worse on {metric}"))
    if catches:
        # Those with no subject come first, where they follow the winners.
        clauses[0] += f", but {_listed([catch for _, catch in sorted(catches)])}"
    if failing := _arms([row for row in rows if row.failed], rows):
        clauses.append(f"{failing} had runs that failed")
    seeds = f"{rows[0].seeds} seed{'s' * (rows[0].seeds > 1)}"
    return f"Against {rules.baseline} on {rules.metric}, over {seeds}: {'; '.join(clauses)}."


def verdict_in_full(row: Row) -> str:
    """An undecided row says what it has ruled out, and what would decide it."""
    if row.verdict != UNDECIDED or not row.bound or row.seeds_needed is None:
        return row.verdict
    unit = 10.0 ** (math.floor(math.log10(row.bound)) - 1)
    bound, seeds = math.ceil(row.bound / unit) * unit, float(f"{row.seeds_needed:.2g}")
    # Beyond this the difference is under one standard error, and may be none at all.
    is_floor = row.seeds_needed >= min(6 * row.seeds, MOST_SEEDS)
    needs = f"{seeds:.0f} seeds or more" if is_floor else f"about {seeds:.0f} seeds"
    return f"cannot tell: any difference is under {bound:.2g}; needs {needs}"


def metric_title(metric: str, goal: Goal | None) -> str:
    ways = {"min": "lower is better", "max": "higher is better", None: "no goal given"}
    return f"{metric} ({ways[goal]})"


def verdicts_in_brief(rows: Sequence[Row]) -> str:
    verdicts = dict.fromkeys(row.verdict for row in rows if row.verdict != "baseline")
    parts = (
        f"{'cannot tell' if verdict == UNDECIDED else verdict} for "
        + _arms([row for row in rows if row.verdict == verdict], rows)
        for verdict in sorted(verdicts, key=lambda verdict: verdict == UNDECIDED)
    )
    return f"{metric_title(rows[0].metric, rows[0].goal)}: {'; '.join(parts)}."


def failure_note(row: Row) -> str:
    return f" ({row.failed} failed)" if row.failed else ""


def method_notes(rows: Sequence[Row], rules: Rules) -> list[str]:
    level, way = f"{rules.confidence * 100:g}%", "Lower" if rules.goal == "min" else "Higher"
    best = f"{'lowest' if rules.validation_goal == 'min' else 'highest'} {rules.validation}"
    notes = [
        f"{way} is better. Mean ± standard deviation over seeds. Differences from {rules.baseline} "
        f"are paired by seed; their intervals hold jointly at {level}.",
        f"Each run is judged at its {best if rules.stops_early else 'last report'}. Times are "
        f"medians. 'to match' is the time to reach the score of {rules.baseline}.",
    ]
    if rules.planned is not None:
        notes.append(f"{rules.planned} was planned, so it holds at {level} apart from the others.")
    if rules.margin is not None:
        notes.append(f"A difference under {rules.margin:g} counts as not useful.")
    if rules.validation is not None and any(row.tuned for row in rows):
        notes.append(f"Each arm was tuned for the {best}, with the same budget.")
    if any(row.failed for row in rows):
        notes.append("Means leave failed runs out. Verdicts count each as a loss, in a sign test.")
    if any(row.interrupted for row in rows):
        notes.append("To repeat only the interrupted runs, run it again with resume=True.")
    return notes


def failure_notes(runs: Iterable[Run]) -> list[str]:
    failures = Counter(
        (run.status == "interrupted", run.arm, label(run.grid | run.tuned), run.cause)
        for run in runs
        if run.status != "finished"
    )
    return [
        f"{'Interrupted' if interrupted else 'Failed'}: {count} of {arm}"
        f"{f' ({setting})' if setting else ''}: {cause}"
        for (interrupted, arm, setting, cause), count in failures.items()
    ]


def parting_notes(steps: Mapping[str, int], baseline: str) -> list[str]:
    return [
        f"By step {step}, {arm} had other batches than {baseline}. Unless they follow the weights, "
        "draw them from a generator of their own, for a narrower interval."
        for arm, step in steps.items()
    ]


def _arms(some: Sequence[Row], every: Sequence[Row]) -> str:
    points = Counter(row.arm for row in every)
    return _listed(
        [
            f"{arm} (at {count} of {points[arm]} settings)" if points[arm] > 1 else arm
            for arm, count in Counter(row.arm for row in some).items()
        ]
    )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
