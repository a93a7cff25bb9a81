"""How much a visit counts, by when in the run it came."""

from dataclasses import dataclass

import torch
from torch import Tensor

_UNIT = 1 << 20  # Sums of integers do not depend on how the rows were grouped.
_FLOOR = 0.003


@dataclass
class Pace:
    """A model says most about the labels while it firmly contradicts some of them.

    Before that it knows too little, and afterwards it has memorised them. So the run is cut into
    stretches of about an eighth of an epoch, and each counts by the dissent in the one before: the
    mean square of the best rival's lead over the label. Dividing by the epoch keeps a long tail of
    half-memorised epochs from outvoting the few good ones.
    """

    rows: int = 0
    """Seen so far, by all ranks together."""
    weight: float = _FLOOR**3
    stretch_rows: int = 0
    stretch_dissent: int = 0

    def weigh(self, lead: Tensor, samples: int, ranks: int) -> Tensor:
        length = min(max(samples // (8 * ranks), 128), 8192)
        dissent = (lead.clamp(min=0).square() * _UNIT).long()
        weights, start = torch.empty_like(lead), 0
        while start < len(lead):
            rows = min(max(length - self.stretch_rows, 1), len(lead) - start)
            weights[start : start + rows] = self.weight
            self.stretch_dissent += int(dissent[start : start + rows].sum())
            self.stretch_rows += rows
            self.rows += rows * ranks
            start += rows
            if self.stretch_rows >= length:
                mean = self.stretch_dissent / (_UNIT * self.stretch_rows)
                self.weight = (mean + _FLOOR) ** 3 / (1 + self.rows / samples)
                self.stretch_rows = self.stretch_dissent = 0
        return weights
