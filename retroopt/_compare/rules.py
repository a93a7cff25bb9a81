"""How a comparison judges its runs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from retroopt._compare.goals import Goal, cost_sign
from retroopt._compare.run import Run

JudgeAt = Literal["best", "last"]


@dataclass(frozen=True)
class Rules:
    """The arguments of ``compare`` that bear on a verdict. ``goal`` is None if it is unknown."""

    metric: str
    goal: Goal | None
    baseline: str
    validation: str | None
    validation_goal: Goal
    confidence: float
    judge_at: JudgeAt
    margin: float | None
    planned: str | None

    @property
    def stops_early(self) -> bool:
        return self.validation is not None and self.judge_at == "best"

    def score(self, run: Run, metric: str) -> float | None:
        """The value by which the run is judged, or None if it failed."""
        if not self.stops_early or run.status != "finished":
            return run.final(metric)
        assert self.validation is not None
        costs = [
            (cost_sign(self.validation_goal) * value, number)
            for number, report in enumerate(run.history)
            if (value := report.get(self.validation)) is not None
        ]
        return run.history[min(costs)[1]].get(metric, run.final(metric)) if costs else None

    def alpha(self, arm: str, compared: Collection[str]) -> float:
        """A row's share of the error rate, by Bonferroni. ``compared`` is each row's arm."""
        sharing = sum(other == arm for other in compared) if arm == self.planned else len(compared)
        return (1 - self.confidence) / max(1, sharing)
