"""Run a comparison."""

import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import torch
from tqdm.auto import tqdm

from retroopt import _checks
from retroopt._compare import storage
from retroopt._compare.arms import DEFAULT_ARMS, Arm, Grid, Wrap
from retroopt._compare.comparison import Comparison
from retroopt._compare.fingerprint import fingerprint, library_fingerprint
from retroopt._compare.plan import Planned, plan
from retroopt._compare.run import Job, Run, Train, UsageError, execute
from retroopt._compare.statistics import Goal
from retroopt._version import __version__


def compare(
    train: Train,
    *,
    goal: Goal,
    metric: str = "score",
    seeds: int | Iterable[int] = 5,
    arms: Mapping[str, Wrap | Arm] = DEFAULT_ARMS,
    baseline: str = "plain",
    grid: Grid | None = None,
    tune: Grid | None = None,
    validation: str | None = None,
    validation_goal: Goal | None = None,
    confidence: float = 0.95,
    directory: str | os.PathLike[str] | None = "retroopt-results",
    n_jobs: int | None = None,
    threads: int = 1,
    progress: bool = True,
) -> Comparison:
    """Find out whether looking back helps on your task.

    Args:
        train: ``train(seed, wrap, **values)``. It builds a model and an optimizer, trains with
            ``wrap(optimizer, model)``, and returns or yields a dict of metrics or one number.
            The global generators of torch, NumPy and Python are seeded for it.
        goal: ``"min"`` if a lower metric is better, else ``"max"``.
        metric: The one to judge, at its last report. A bare number is called ``"score"``.
        seeds: A count, or the seeds themselves.
        arms: Names, each with a function of ``(optimizer, model)`` or an :class:`Arm`.
        baseline: The arm that the others are compared with. ``"plain"`` is added if missing.
        grid: Values for ``train``. Each combination gets its own rows and its own baseline.
        tune: Values for ``train``. Each arm keeps the combination that is best on ``validation``.
        validation: The metric to tune on.
        validation_goal: Its direction, if that differs from ``goal``.
        confidence: The chance that all the intervals hold together.
        directory: Where each run is saved as it finishes, to resume from. None saves nothing.
        n_jobs: Runs at a time, as in joblib, whose active backend is used.
        threads: torch's threads in each run. Results depend on this, and not on ``n_jobs``.
        progress: Show a progress bar.

    Example:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> def train(seed, wrap):
        ...     x = torch.randn(200, 4)
        ...     y = x.argmax(1)
        ...     model = torch.nn.Linear(4, 4)
        ...     opt = wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        ...     for _ in range(20):
        ...         opt.step(lambda net: net(x[:100]), target=y[:100], criterion=F.cross_entropy)
        ...     return F.cross_entropy(model(x[100:]), y[100:])
        >>> result = compare(train, goal="min", seeds=3, directory=None, progress=False)
        >>> [row.arm for row in result.rows]
        ['plain', 'retrospective', 'control', 'distillation']
    """
    _checks.one_of("goal", goal, ("min", "max"))
    _checks.one_of("validation_goal", validation_goal, (None, "min", "max"))
    _checks.positive("confidence", _checks.fraction("confidence", confidence))
    arms = _with_baseline(arms, baseline)
    planned = plan(train, arms, seeds, grid, tune, _checks.count("threads", threads, minimum=1))
    _check_validation(any(p.labels["tuned"] for p in planned), validation, metric)
    needed = [metric] if validation is None else [metric, validation]

    files = {} if directory is None else _files(train, planned, Path(directory) / "runs")
    runs: dict[int, Run] = {}
    starts: dict[tuple[object, ...], Run] = {}

    def accept(number: int, outcome: dict[str, Any]) -> None:
        runs[number] = _judged(Run(**planned[number].labels, **outcome), needed)
        _check_pairing(runs[number], planned[number].job, starts)

    for number, file in files.items():
        # A crash may have been the machine's fault, so it gets another try.
        if file.exists() and (outcome := _saved(file))["status"] != "crashed":
            accept(number, outcome)

    # Seed by seed, so that drift in the machine's speed falls on all arms alike.
    waiting = sorted(set(range(len(planned))) - set(runs), key=lambda n: (planned[n].job.seed, n))
    parallel = joblib.Parallel(n_jobs, batch_size=1, return_as="generator_unordered")
    with tqdm(total=len(planned), initial=len(runs), unit="run", disable=not progress) as bar:
        calls = (joblib.delayed(_numbered)(n, train, planned[n].job) for n in waiting)
        for number, outcome in parallel(calls):
            if files:
                storage.write(files[number], outcome)
            accept(number, outcome)
            bar.update()

    return Comparison(
        runs=[runs[number] for number in sorted(runs)],
        metric=metric,
        goal=goal,
        baseline=baseline,
        validation=validation,
        validation_goal=validation_goal or goal,
        confidence=confidence,
        environment={
            "retroopt": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "machine": platform.machine(),
        },
    )


def _numbered(number: int, train: Train, job: Job) -> tuple[int, dict[str, Any]]:
    return number, execute(train, job)


def _with_baseline(arms: Mapping[str, Wrap | Arm], baseline: str) -> dict[str, Wrap | Arm]:
    if not isinstance(arms, Mapping) or not arms.keys() - {baseline}:
        raise ValueError(f"arms must be a dict with an arm besides {baseline!r}, got {arms!r}.")
    _checks.one_of("baseline", baseline, list(dict.fromkeys(["plain", *arms])))
    return {baseline: DEFAULT_ARMS["plain"], **arms}


def _check_validation(tuned: bool, validation: str | None, metric: str) -> None:
    if tuned and validation in (None, metric):
        raise ValueError(
            f"tune needs a validation metric other than {metric!r}, got validation={validation!r}. "
            "Choosing on the reported metric would flatter it: report both from train."
        )
    if validation is not None and not tuned:
        raise ValueError("validation has no effect without tune. Pass the values to tune as tune=.")


def _files(train: Train, planned: list[Planned], folder: Path) -> dict[int, Path]:
    """Each run's file, named after all that its result depends on."""
    folder.mkdir(parents=True, exist_ok=True)
    shared = (library_fingerprint(), fingerprint(train))
    digests: dict[int, str] = {}
    files = {}
    for number, (job, labels) in enumerate(planned):
        for part in (job.wrap, job.arguments):
            if id(part) not in digests:
                digests[id(part)] = fingerprint(part)
        own = (labels["arm"], digests[id(job.wrap)], digests[id(job.arguments)])
        files[number] = folder / f"{fingerprint((shared, own, job.seed, job.threads))[:24]}.json"
    return files


def _saved(file: Path) -> dict[str, Any]:
    outcome = storage.read(file)
    try:
        Run("", 0, {}, {}, **outcome)
    except TypeError as error:
        raise storage.damaged(file, error) from None
    return outcome


def _judged(run: Run, needed: list[str]) -> Run:
    """Mark a run whose final metric is not finite as diverged."""
    for name in needed if run.status == "finished" else ():
        if not run.curve(name):
            reported = sorted({key for report in run.history for key in report})
            raise UsageError(
                f"train reported {reported}, and not {name!r}. Name one of those in metric= and "
                "validation=, or report this one."
            )
        if run.final(name) is None:
            return replace(run, status="diverged")
    return run


def _check_pairing(run: Run, job: Job, starts: dict[tuple[object, ...], Run]) -> None:
    if run.start is not None:
        other = starts.setdefault((run.seed, repr(job.arguments)), run)
        if other.start != run.start:
            raise UsageError(
                f"With seed {run.seed}, arms {other.arm!r} and {run.arm!r} began from different "
                "weights, so they are no pair. Build the model inside train, and draw random "
                "numbers only from the seed or the global generators."
            )
