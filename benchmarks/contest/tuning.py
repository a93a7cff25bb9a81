"""Choose each arm's settings on validation data, with seeds that no reported run uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from benchmarks.contest.arms import Entrant
from benchmarks.contest.methods import Plain
from benchmarks.contest.tasks import Task
from retroopt import Arm, Wrap, compare

Settings = dict[str, Any]

_FIRST_SEED = 1000
# AdamW's decay is decoupled, and so on another scale.
_WEIGHT_DECAYS = {
    "sgd": (5e-4, 1e-4, 2e-3, 8e-3),
    "adamw": (0.01, 0.1, 0.5, 2.0),
}


@dataclass(frozen=True)
class Search:
    task: Task
    train: Callable[..., dict[str, float]]
    options: dict[str, Any]
    """For ``compare``, without the seeds."""

    def baseline(self) -> Settings:
        """The learning rate and its schedule, and then the weight decay. Every arm starts here."""
        decays = _WEIGHT_DECAYS[self.task.optimizer]
        rates = [
            {"lr": round(self.task.lr * factor, 5), "schedule": schedule, "weight_decay": decays[0]}
            for factor, schedule in product((1 / 3, 1, 3, 9), ("cosine", "constant"))
        ]
        chosen = self._best(Plain, rates)
        return self._best(Plain, [chosen | {"weight_decay": decay} for decay in decays])

    def refined(self, entrant: Entrant, start: Settings) -> Settings:
        """Five trials: three learning rates, then two more strengths, or else weight decays."""
        others = [{"weight_decay": start["weight_decay"] * factor} for factor in (0.25, 2)]
        if entrant.strengths:
            usual, *others = ({"strength": strength} for strength in entrant.strengths)
            start = start | usual
        rates = [start | {"lr": round(start["lr"] * factor, 5)} for factor in (1, 0.5, 3)]
        chosen = self._best(entrant.method, rates)
        return self._best(entrant.method, [chosen, *(chosen | other for other in others)])

    def _best(self, method: Wrap, trials: Sequence[Settings]) -> Settings:
        # Named by their values, so that a trial that comes up again is not run again.
        named = {str(trial): trial for trial in trials}
        result = compare(
            self.train,
            metric="validation_error",
            goal="min",
            arms={name: Arm(method, trial) for name, trial in named.items()},
            baseline=str(trials[0]),
            seeds=range(_FIRST_SEED, _FIRST_SEED + self.task.tuning_seeds),
            **self.options,
        )
        return named[min(result.rows, key=lambda row: (row.failed, row.mean or 0)).arm]
