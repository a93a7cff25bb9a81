"""Check each run as it comes in, so that a mistake costs one run and not the whole comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from scipy import stats

from retroopt._compare.pairing import check_pairing
from retroopt._compare.plan import Planned
from retroopt._compare.rules import Rules
from retroopt._compare.run import Outcome, Run, UsageError

_SEEDS_TO_GIVE_UP = 3


class Intake:
    """``assumed_goal`` says that nothing but the default gave the validation metric its goal."""

    def __init__(self, planned: Sequence[Planned], rules: Rules, *, assumed_goal: bool) -> None:
        self._planned, self._rules, self._assumed_goal = planned, rules, assumed_goal
        self.runs: dict[int, Run] = {}
        self._working: set[str] = set()
        self._crashing: frozenset[str] = frozenset()

    def waiting(self) -> Iterator[int]:
        """Seed by seed, so that drift in the machine's speed falls on all arms alike.

        An arm that has only crashed so far goes first, to find out whether it always does.
        """
        left = [number for number in range(len(self._planned)) if number not in self.runs]
        left.sort(key=lambda number: self._planned[number].job.seed)
        while left:
            urgent = (n for n in left if self._planned[n].labels["arm"] in self._crashing)
            left.remove(number := next(urgent, left[0]) if self._crashing else left[0])
            yield number

    def accept(self, number: int, outcome: Outcome) -> None:
        run = Run(**self._planned[number].labels, **outcome)
        if run.status == "finished":
            run = self._checked(run)
        check_pairing(run, self.runs.values())
        self.runs[number] = run
        if run.error is None:
            self._working.add(run.arm)
        self._crashing = (self._crashing | {run.arm}) - self._working
        if run.arm in self._crashing:
            self._check_crashes(run)

    def _checked(self, run: Run) -> Run:
        """A run whose final metric is not finite has diverged."""
        rules = self._rules
        for name in filter(None, (rules.metric, rules.validation)):
            if name not in run.metrics:
                raise UsageError(
                    f"train reported {sorted(run.metrics)}, and not {name!r}. Name one of those in "
                    "metric= and validation=, or report this one."
                )
            if run.final(name) is None:
                return replace(run, status="diverged")
        validated = [report for report in run.history if rules.validation in report]
        if rules.stops_early and not all(rules.metric in report for report in validated):
            raise UsageError(
                f"train reported {rules.validation!r} without {rules.metric!r}, so the run cannot "
                "be judged at its best validation report. Report both in one dict, or pass "
                "judge_at='last'."
            )
        if self._assumed_goal and not self._working:
            pairs = [(r[str(rules.validation)], r.get(rules.metric)) for r in validated]
            if _move_apart([pair for pair in pairs if None not in pair]):
                raise UsageError(
                    f"{rules.validation!r} moves against {rules.metric!r}, so it may have the "
                    "other goal. Give its own, as validation_goal='min' or 'max'."
                )
        return run

    def _check_crashes(self, run: Run) -> None:
        own = {n: p.job.seed for n, p in enumerate(self._planned) if p.labels["arm"] == run.arm}
        seeds = sorted(set(own.values()))[:_SEEDS_TO_GIVE_UP]
        if all(number in self.runs for number, seed in own.items() if seed in seeds):
            raise RuntimeError(
                f"Arm {run.arm!r} crashed in every run of seeds {seeds}. The last error:\n\n"
                + str(run.error).rstrip()
            )


def _move_apart(pairs: Sequence[tuple[float | None, float | None]]) -> bool:
    if len(pairs) < 4 or any(len(set(side)) == 1 for side in zip(*pairs, strict=True)):
        return False
    return bool(stats.spearmanr(pairs).statistic < -0.8)
