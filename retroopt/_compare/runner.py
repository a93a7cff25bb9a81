"""Run a comparison."""

import pickle
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence

import torch
from tqdm.auto import tqdm

from retroopt import _checks
from retroopt._compare.arms import DEFAULT_ARMS, Arm, Grid, Wrap
from retroopt._compare.comparison import Comparison
from retroopt._compare.dispatch import dispatch
from retroopt._compare.goals import Goal, goal_by_name, measure
from retroopt._compare.intake import Intake
from retroopt._compare.plan import Planned, plan
from retroopt._compare.rules import JudgeAt, Rules
from retroopt._compare.run import Outcome, Train, UsageError
from retroopt._compare.saved_runs import SavedRuns
from retroopt._compare.shipment import Shipment
from retroopt._files import File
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
    judge_at: JudgeAt = "best",
    goals: Mapping[str, Goal] | None = None,
    confidence: float = 0.95,
    margin: float | None = None,
    planned: str | None = None,
    directory: File | None = "retroopt-results",
    resume: bool = False,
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
        metric: The one to judge. A bare number is called ``"score"``.
        seeds: A count, or the seeds themselves.
        arms: Names, each with a function of ``(optimizer, model)`` or an :class:`Arm`.
        baseline: The arm that the others are compared with. ``"plain"`` is added if missing.
        grid: Values for ``train``. Each combination gets its own rows and its own baseline.
        tune: Values for ``train``. Each arm keeps the combination with the fewest failed runs, and
            then the best mean of ``validation``.
        validation: The metric that chooses each run's best report, and the tuned values. Without
            it, a run is judged at its last report.
        validation_goal: Its direction, if its name does not give that. A bare ``val`` or
            ``validation`` is taken to share ``goal``.
        judge_at: ``"last"`` judges and tunes at the last report, in spite of ``validation``.
        goals: The directions of other reported metrics whose names do not give them.
        confidence: The chance that all the intervals of a metric hold together.
        margin: The smallest difference that matters. An arm that is shown to be closer than this
            to the baseline gets the verdict "no useful difference".
        planned: The one arm that you set out to test. Its interval is not widened for the others.
        directory: Where each run is saved as it finishes. None saves nothing.
        resume: Reuse the saved runs with the same arm, seed and values. Changes to your code or
            data are not seen.
        n_jobs: Runs at a time, as in joblib, whose active backend is used. By default, one.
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
    if _checks.one_of("resume", resume, (False, True)) and directory is None:
        raise ValueError("resume=True needs the directory with the saved runs, got directory=None.")
    arms, goals = _with_baseline(arms, baseline), _goals(goals)
    threads = _checks.count("threads", threads, minimum=1)
    to_run = plan(train, arms, seeds, grid, tune, threads, metric)
    _check_validation(any(p.labels["tuned"] for p in to_run), validation, metric, judge_at)
    if validation is not None:
        validation_goal = validation_goal or _validation_goal(validation, metric, goal, goals)
    rules = Rules(
        metric=metric,
        goal=goal,
        baseline=baseline,
        validation=validation,
        validation_goal=validation_goal or goal,
        confidence=_checks.positive("confidence", _checks.fraction("confidence", confidence)),
        judge_at=_checks.one_of("judge_at", judge_at, ("best", "last")),
        margin=_checks.positive_or_none("margin", margin),
        planned=_checks.one_of("planned", planned, [None, *(a for a in arms if a != baseline)]),
    )

    intake = Intake(to_run, rules, assumed_goal=validation is not None and validation_goal is None)
    saved = None if directory is None else SavedRuns(directory, train, to_run)
    if saved and resume:
        _reuse(saved, intake, len(to_run))
    elif saved and (folder := saved.latest()):
        _say(f"Starting afresh. With resume=True, the runs in {folder} would be reused.")
    _run_the_rest(train, to_run, intake, saved, n_jobs, progress)

    environment = {
        "retroopt": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
    runs = [run for _, run in sorted(intake.runs.items())]
    return Comparison(runs, environment=environment, goals=goals, **vars(rules))


def _reuse(saved: SavedRuns, intake: Intake, total: int) -> None:
    try:
        for number, outcome in saved.resume():
            intake.accept(number, outcome)
    except UsageError as error:
        error.add_note("These are saved runs. If train has changed since, leave resume=True out.")
        raise
    _say(f"Reusing {len(intake.runs)} of {total} runs from {saved.folder or saved.root}.")


def _run_the_rest(
    train: Train,
    to_run: Sequence[Planned],
    intake: Intake,
    saved: SavedRuns | None,
    n_jobs: int | None,
    progress: bool,
) -> None:
    def finished(number: int, outcome: Outcome) -> None:
        if saved:
            saved.save(number, outcome)
        intake.accept(number, outcome)
        bar.update()

    shipment, total = Shipment(train, [one.job for one in to_run]), len(to_run)
    bar = tqdm(
        total=total,
        initial=len(intake.runs),
        unit="run",
        disable=not progress,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # A log keeps every refresh.
    )
    try:
        with bar:
            dispatch(shipment, intake.waiting(), n_jobs, finished)
    except BaseException as error:
        done = sum(run.error is None for run in intake.runs.values())
        if saved and done and not isinstance(error, UsageError):
            _say(
                f"Stopped with {done} of {total} runs saved in {saved.folder}. To go on from "
                "there, run it again with resume=True."
            )
        if isinstance(error, pickle.PicklingError):
            error.add_note(
                "train uses an object that cannot be sent to a worker, such as an open file or a "
                "logger's writer. Create it inside train, or pass n_jobs=1."
            )
        raise


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _with_baseline(arms: Mapping[str, Wrap | Arm], baseline: str) -> dict[str, Wrap | Arm]:
    if not isinstance(arms, Mapping) or not arms.keys() - {baseline}:
        raise ValueError(f"arms must be a dict with an arm besides {baseline!r}, got {arms!r}.")
    _checks.one_of("baseline", baseline, list(dict.fromkeys(["plain", *arms])))
    return {baseline: DEFAULT_ARMS["plain"], **arms}


def _goals(goals: Mapping[str, Goal] | None) -> dict[str, Goal]:
    if not isinstance(goals, Mapping | None):
        raise TypeError(f"goals must be a dict such as {{'nll': 'min'}}, got {goals!r}.")
    items = (goals or {}).items()
    return {name: _checks.one_of(f"goals[{name!r}]", way, ("min", "max")) for name, way in items}


def _check_validation(tuned: bool, validation: str | None, metric: str, judge_at: JudgeAt) -> None:
    if validation == metric or (tuned and validation is None):
        raise ValueError(
            f"{'tune' if tuned else 'Judging at the best report'} needs a validation metric other "
            f"than {metric!r}, got validation={validation!r}. Choosing on the reported metric "
            "would flatter it: report both from train."
        )
    if validation is not None and not tuned and judge_at == "last":
        raise ValueError("validation has no effect with judge_at='last' and no tune. Leave it out.")


def _validation_goal(
    validation: str, metric: str, goal: Goal, goals: Mapping[str, Goal]
) -> Goal | None:
    """None for a name such as "val", which is taken for the same measure on other data."""
    found = goals.get(validation) or goal_by_name(validation, metric, goal)
    if found is None and measure(validation):
        raise ValueError(
            f"The name {validation!r} does not say whether lower or higher is better. Pass "
            "validation_goal='min' or 'max'."
        )
    return found
