"""One task of the contest, from tuning to the reported runs, and what its arms cost."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.contest import tuning
from benchmarks.contest.arms import MEMORY, Entrant, entrants
from benchmarks.contest.problems import Problem
from benchmarks.contest.tasks import Task
from benchmarks.contest.training import steps, train
from benchmarks.speed import timing
from retroopt import Arm, Comparison, compare

HALVED = ", half the steps"


def run(task: Task, problem: Problem, device: str, seeds: int, **options: Any) -> Comparison:
    """Each row's ``tuned`` holds the settings that validation chose for it."""
    validate = partial(train, task, problem, "validation", device=device)
    search = tuning.Search(task, validate, options)
    start = search.baseline()
    chosen = {
        name: (entrant, search.refined(entrant, start)) for name, entrant in entrants(task).items()
    }
    arms = {name: Arm(entrant.method, settings) for name, (entrant, settings) in chosen.items()}
    if task.set_aside and not task.for_classes:
        for name in ("plain", MEMORY):
            arms[name + HALVED] = Arm(arms[name].wrap, {**arms[name].arguments, "length": 0.5})
    test = partial(train, task, problem, "test", device=device)
    result = compare(test, metric="test_error", goal="min", arms=arms, seeds=seeds, **options)
    runs = [replace(run, tuned=dict(arms[run.arm].arguments)) for run in result.runs]
    return replace(result, runs=runs, environment=result.environment | {"device": device})


def step_costs(task: Task, problem: Problem, device: str, seconds: float) -> dict[str, list[float]]:
    """Each arm's step time over the plain one's, with its interval. It needs an idle machine."""

    def stepper(entrant: Entrant) -> Callable[[], object]:
        settings: dict[str, Any] = {"lr": task.lr, "schedule": "constant", "weight_decay": 0.01}
        settings |= {"strength": max(entrant.strengths, default=0), "length": 1e6, "device": device}
        return partial(next, steps(task, problem, 0, entrant.method, **settings))

    steppers = {name: stepper(entrant) for name, entrant in entrants(task).items()}
    times = timing.interleaved(steppers, torch.device(device), seconds)
    return {name: timing.paired_ratio(times[name], times["plain"]) for name in times}
