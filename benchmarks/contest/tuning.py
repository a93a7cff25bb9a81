"""Choose each arm's settings on validation data, with seeds that no reported run uses."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from benchmarks.contest.methods import Plain
from benchmarks.contest.problems import Problem
from benchmarks.contest.tasks import Task
from benchmarks.contest.training import train
from retroopt import Arm, compare
from retroopt._compare.arms import Wrap

Settings = dict[str, Any]

_FIRST_SEED = 1000
# AdamW's decay is decoupled, and so on another scale.
_WEIGHT_DECAYS = {
    "sgd": (5e-4, 0.0, 2e-3, 8e-3),
    "adam": (5e-4, 0.0, 1e-4, 2e-3),
    "adamw": (0.01, 0.1, 0.5, 2.0),
}


def tuned_baseline(task: Task, problem: Problem, **options: Any) -> Settings:
    """First the learning rate and its schedule, and then the weight decay. Every arm starts here."""
    decays = _WEIGHT_DECAYS[task.optimizer]
    rates = [
        {"lr": round(task.lr * factor, 5), "schedule": schedule, "weight_decay": decays[0]}
        for factor, schedule in product((1 / 3, 1, 3, 9), ("cosine", "constant"))
    ]
    chosen = best(task, problem, Plain, rates, **options)
    return best(task, problem, Plain, [chosen | {"weight_decay": d} for d in decays], **options)


def best(
    task: Task, problem: Problem, method: Wrap, trials: Sequence[Settings], **options: Any
) -> Settings:
    named = {str(trial): trial for trial in trials}
    result = compare(
        partial(train, task, problem, "validation"),
        metric="validation_error",
        goal="min",
        arms={name: Arm(method, trial) for name, trial in named.items()},
        baseline=str(trials[0]),
        **options | {"seeds": range(_FIRST_SEED, _FIRST_SEED + task.tuning_seeds)},
    )
    return named[min(result.rows, key=lambda row: (row.failed, row.mean or 0)).arm]
