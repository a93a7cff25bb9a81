"""One task of the contest, from tuning to the reported runs."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contest import tuning
from benchmarks.contest.arms import ENTRANTS
from benchmarks.contest.problems import Problem
from benchmarks.contest.tasks import Task
from benchmarks.contest.training import train
from retroopt import Arm, Comparison, compare

_START = "tuning starts at"


@dataclass(frozen=True)
class Contest:
    task: Task
    problem: Problem
    device: str
    options: dict[str, Any]
    """For ``compare``, without the seeds."""

    def run(self, names: Collection[str], seeds: int) -> Comparison:
        """Each row's ``tuned`` holds the settings that validation chose for it."""
        start = self._search.baseline()
        result = self._tested(self._tuned(names, start), range(seeds))
        return replace(result, environment=result.environment | {_START: json.dumps(start)})

    def extend(self, file: Path, names: Collection[str]) -> Comparison:
        """Run these arms on the seeds of a saved result, and keep its other arms."""
        earlier = Comparison.load(file)
        # A new search could end elsewhere, and leave these arms on another schedule than the rest.
        saved = earlier.environment.get(_START)
        start = json.loads(saved) if saved else earlier.row("plain").tuned
        arms = self._tuned(names, start)
        if len(arms) == 1:  # A comparison takes two.
            arms["plain"] = Arm(ENTRANTS["plain"].method, earlier.row("plain").tuned)
        new = self._tested(arms, sorted({run.seed for run in earlier.runs}))
        earlier = Comparison.load(file)  # Another command may have added arms meanwhile.
        runs = [
            run
            for name in ENTRANTS
            for run in (new if name in names else earlier).runs
            if run.arm == name
        ]
        made_with = dict.fromkeys(names, json.dumps(new.environment))
        environment = earlier.environment | made_with | {_START: json.dumps(start)}
        return replace(earlier, runs=runs, environment=environment)

    @property
    def _search(self) -> tuning.Search:
        validate = partial(train, self.task, self.problem, "validation", device=self.device)
        return tuning.Search(self.task, validate, self.options)

    def _tuned(self, names: Collection[str], start: tuning.Settings) -> dict[str, Arm]:
        return {
            name: Arm(ENTRANTS[name].method, self._search.refined(ENTRANTS[name], start))
            for name in names
        }

    def _tested(self, arms: dict[str, Arm], seeds: Sequence[int]) -> Comparison:
        result = compare(
            partial(train, self.task, self.problem, "test", device=self.device),
            metric="test_error",
            goal="min",
            arms=arms,
            baseline=next(iter(arms)),
            seeds=seeds,
            **self.options,
        )
        runs = [replace(run, tuned=dict(arms[run.arm].arguments)) for run in result.runs]
        return replace(result, runs=runs, environment=result.environment | {"device": self.device})
