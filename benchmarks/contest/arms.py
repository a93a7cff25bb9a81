"""Who takes part in a task."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.contest import methods
from benchmarks.contest.tasks import Task
from retroopt import Wrap

CLASS_MEMORY, SAMPLE_MEMORY, SNAPSHOT = "class memory", "sample memory", "snapshot"
FOR_WRONG_LABELS, SMOOTHING = "sample memory, agreement 3", "label smoothing"
_SMOOTHINGS = (0.1, 0.03, 0.3)


def _classifies(task: Task) -> bool:
    return task.activation == "softmax"


class Entrant(NamedTuple):
    method: Wrap
    strengths: tuple[float, ...] = ()
    """To tune, the usual one first. Ours have none: their defaults serve every task."""
    enters: Callable[[Task], bool] = _classifies


ENTRANTS = {
    "plain": Entrant(methods.Plain, enters=lambda _: True),
    CLASS_MEMORY: Entrant(methods.Distilled("classes")),
    SAMPLE_MEMORY: Entrant(methods.Distilled("samples"), enters=lambda task: not task.mixup),
    FOR_WRONG_LABELS: Entrant(methods.Distilled("samples", 3), enters=lambda task: task.noisy),
    SNAPSHOT: Entrant(methods.Distilled(None), enters=lambda _: True),
    "batch means": Entrant(methods.BatchMeans),
    SMOOTHING: Entrant(methods.LabelSmoothing, _SMOOTHINGS),
    "smoothing and average": Entrant(methods.SmoothedAverage, _SMOOTHINGS),
    "online smoothing": Entrant(methods.OnlineSmoothing, (0.5, 0.25, 0.75)),
    "ELR": Entrant(methods.EarlyLearning, (3.0, 1.0, 7.0), lambda task: task.noisy),
    "weight average": Entrant(
        methods.WeightAverage, (0.07, 0.02, 0.2), lambda task: not _classifies(task)
    ),
}


def entrants(task: Task) -> dict[str, Entrant]:
    return {name: entrant for name, entrant in ENTRANTS.items() if entrant.enters(task)}
