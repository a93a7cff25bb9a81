"""Who takes part in a task."""

from functools import partial
from typing import NamedTuple

from benchmarks.contest import methods
from benchmarks.contest.tasks import Task
from retroopt import DistillWrapper
from retroopt._compare.arms import Wrap

MEMORY, SNAPSHOT, FOR_WRONG_LABELS = "memory", "snapshot", "memory, agreement 3"
CLASS_MEMORY = "class memory"
_SMOOTHINGS = (0.1, 0.03, 0.3)


class Entrant(NamedTuple):
    method: Wrap
    strengths: tuple[float, ...] = ()
    """To tune, the usual one first. Ours have none: their defaults serve every task."""


def entrants(task: Task) -> dict[str, Entrant]:
    if task.for_classes:
        return _for_classes(task)
    classifies = task.activation != "identity"
    for_wrong_labels = partial(DistillWrapper, agreement=3)
    candidates = {
        "plain": (Entrant(methods.Plain), True),
        MEMORY: (Entrant(methods.Wrapped(DistillWrapper, memory=True)), task.remembers),
        SNAPSHOT: (Entrant(methods.Wrapped(DistillWrapper, memory=False)), True),
        FOR_WRONG_LABELS: (
            Entrant(methods.Wrapped(for_wrong_labels, memory=True)),
            task.wrong_labels > 0,
        ),
        "label smoothing": (Entrant(methods.LabelSmoothing, _SMOOTHINGS), classifies),
        "weight average": (Entrant(methods.WeightAverage, (0.07, 0.02, 0.2)), True),
        "Lookahead": (Entrant(methods.SlowWeights, (0.5, 0.3, 0.8)), True),
        "ELR": (Entrant(methods.EarlyLearning, (3.0, 1.0, 7.0)), classifies and task.remembers),
        "SAM": (Entrant(methods.SharpnessAware, (0.05, 0.02, 0.2)), True),
    }
    return {name: entrant for name, (entrant, applies) in candidates.items() if applies}


def _for_classes(task: Task) -> dict[str, Entrant]:
    sample_memory = {MEMORY: Entrant(methods.Wrapped(DistillWrapper, memory=True))}
    return {
        "plain": Entrant(methods.Plain),
        CLASS_MEMORY: Entrant(methods.Wrapped(DistillWrapper, memory="classes")),
        "batch means": Entrant(methods.BatchMeans),
        **(sample_memory if task.remembers else {}),
        "label smoothing": Entrant(methods.LabelSmoothing, _SMOOTHINGS),
        "smoothing and average": Entrant(methods.SmoothedAverage, _SMOOTHINGS),
        "online smoothing": Entrant(methods.OnlineSmoothing, (0.5, 0.25, 0.75)),
    }
