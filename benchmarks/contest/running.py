"""One task of the contest, from tuning to the reported runs."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.contest import tuning
from benchmarks.contest.arms import entrants
from benchmarks.contest.problems import Problem
from benchmarks.contest.tasks import Task
from benchmarks.contest.training import train
from retroopt import Arm, Comparison, compare


def run(
    task: Task, problem: Problem, only: Collection[str], device: str, seeds: int, **options: Any
) -> Comparison:
    """Each row's ``tuned`` holds the settings that validation chose for it."""
    validate = partial(train, task, problem, "validation", device=device)
    search = tuning.Search(task, validate, options)
    start = search.baseline()
    arms = {
        name: Arm(entrant.method, search.refined(entrant, start))
        for name, entrant in entrants(task).items()
        if name == "plain" or name in only
    }
    test = partial(train, task, problem, "test", device=device)
    result = compare(test, metric="test_error", goal="min", arms=arms, seeds=seeds, **options)
    runs = [replace(run, tuned=dict(arms[run.arm].arguments)) for run in result.runs]
    return replace(result, runs=runs, environment=result.environment | {"device": device})
