"""How much a visit counts, by when in the run it came."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from retroopt._audit.visits import Visits

_UNIT = 1 << 20  # Sums of integers do not depend on how the rows were grouped.
_FLOOR, _SOME_SKILL, _ENOUGH_SKILL = 0.003, 0.02, 0.6


def skill(probability: float, guess: float) -> float:
    """The labels' mean probability, from 0 for a guess by the classes' sizes to 1 for certainty."""
    return (probability - guess) / (1 - guess) if guess < 1 else 0.0


def _weight(dissent: float, learned: float, epoch: float) -> float:
    return ((dissent + _FLOOR) * min(max(learned, _SOME_SKILL), _ENOUGH_SKILL)) ** 3 / (1 + epoch)


@dataclass
class Pace:
    """A model says most about the labels while it is skilled, yet firmly contradicts some of them.

    Before that it knows too little, and afterwards it has memorised them. So the run is cut into
    stretches of about an eighth of an epoch, and each counts by the skill and the dissent in the
    one before. Dissent is the mean square of the best rival's lead over the label. Dividing by the
    epoch keeps a long tail of half-memorised epochs from outvoting the few good ones.
    """

    rows: int = 0
    """Seen so far, by all ranks together."""
    weight: float = _weight(0, 0, 0)
    stretch_dissent: int = 0
    stretch_probability: int = 0
    class_sizes: Tensor = field(default_factory=lambda: torch.zeros(2, 0, device="cpu").long())
    """Rows with each label: in the whole run, and in this stretch."""

    def weigh(self, visits: Visits, samples: int, classes: int, ranks: int) -> Tensor:
        if not self.class_sizes.numel():
            self.class_sizes = visits.labels.new_zeros(2, classes)
        length = min(max(samples // (8 * ranks), 128), 8192)
        measures = torch.stack([visits.lead.clamp(min=0).square(), visits.probability])
        measures, weights = (measures * _UNIT).long(), torch.empty_like(visits.loss)
        start = 0
        while start < len(weights):
            missing = max(length - int(self.class_sizes[1].sum()), 1)
            rows = slice(start, min(start + missing, len(weights)))
            weights[rows] = self.weight
            dissent, probability = measures[:, rows].sum(1).tolist()
            self.stretch_dissent += dissent
            self.stretch_probability += probability
            self.class_sizes = self.class_sizes + visits.labels[rows].bincount(minlength=classes)
            self.rows += (rows.stop - start) * ranks
            if rows.stop - start == missing:
                self._end_stretch(samples)
            start = rows.stop
        return weights

    def _end_stretch(self, samples: int) -> None:
        run, stretch = self.class_sizes
        rows = int(stretch.sum())
        guess = int((run * stretch).sum()) / (int(run.sum()) * rows)
        learned = skill(self.stretch_probability / (_UNIT * rows), guess)
        self.weight = _weight(self.stretch_dissent / (_UNIT * rows), learned, self.rows / samples)
        self.class_sizes = torch.stack([run, 0 * stretch])
        self.stretch_dissent = self.stretch_probability = 0
