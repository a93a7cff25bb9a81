"""What the audit knows of each sample: 41 bytes, however many classes there are."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from retroopt._audit.visits import RIVALS, Visits

UNSEEN = -1
_SLICE = 1 << 17
_Entry = tuple[Tensor, Tensor]
"""A class and its sum, for each row."""


class Record(NamedTuple):
    """``loss`` and the probabilities are sums over visits, each visit times its weight."""

    labels: Tensor
    visits: Tensor
    forgotten: Tensor
    was_right: Tensor
    weight: Tensor
    loss: Tensor
    probability: Tensor
    rivals: Tensor
    rival_probability: Tensor

    @classmethod
    def empty(cls, samples: int) -> Self:
        with torch.device("cpu"), torch.inference_mode(False):
            return cls(
                labels=torch.full((samples,), UNSEEN, dtype=torch.int32),
                visits=torch.zeros(samples, dtype=torch.int32),
                forgotten=torch.zeros(samples, dtype=torch.int32),
                was_right=torch.zeros(samples, dtype=torch.bool),
                weight=torch.zeros(samples, dtype=torch.float32),
                loss=torch.zeros(samples, dtype=torch.float32),
                probability=torch.zeros(samples, dtype=torch.float32),
                rivals=torch.zeros(samples, RIVALS, dtype=torch.int32),
                rival_probability=torch.zeros(samples, RIVALS, dtype=torch.float32),
            )

    def slices(self) -> Iterator[tuple[slice, "Record"]]:
        """Views, so that work on millions of samples needs little room."""
        for start in range(0, len(self.labels), _SLICE):
            rows = slice(start, start + _SLICE)
            yield rows, Record(*(column[rows] for column in self))

    def add(self, visits: Visits, weight: Tensor) -> None:
        """No sample may appear twice."""
        at = visits.sample
        self.visits.index_add_(0, at, torch.ones_like(at, dtype=torch.int32))
        self.weight.index_add_(0, at, weight)
        self.loss.index_add_(0, at, weight * visits.loss)
        self.probability.index_add_(0, at, weight * visits.probability)
        own = self.rivals.index_select(0, at), self.rival_probability.index_select(0, at)
        rivals, sums = strongest(*own, visits.rivals, weight[:, None] * visits.rival_probability)
        self.rivals.index_copy_(0, at, rivals)
        self.rival_probability.index_copy_(0, at, sums)

    def note_outcomes(self, at: Tensor, right: Tensor) -> None:
        """A sample is forgotten when it is classified wrongly, having been right the last time."""
        self.forgotten.index_add_(0, at, (self.was_right.index_select(0, at) & ~right).int())
        self.was_right.index_copy_(0, at, right)

    def absorb(self, other: Self) -> None:
        """Add another rank's visits."""
        for name in ("visits", "forgotten", "was_right", "weight", "loss", "probability"):
            getattr(self, name).add_(getattr(other, name))
        rivals, sums = strongest(*self[-2:], *other[-2:])
        self.rivals.copy_(rivals)
        self.rival_probability.copy_(sums)

    def keep_only_labels(self) -> None:
        for column in self[1:]:
            column.zero_()


def strongest(
    classes: Tensor, sums: Tensor, other_classes: Tensor, other_sums: Tensor
) -> tuple[Tensor, Tensor]:
    """Pool two pairs of classes in each row, and keep the two with the largest sums."""
    own = list(zip(classes.T.contiguous(), sums.T.contiguous(), strict=True))
    new = []
    for name, amount in zip(other_classes.T.contiguous(), other_sums.T.contiguous(), strict=True):
        for place, (own_name, own_sum) in enumerate(own):
            moved = amount * (name == own_name)
            own[place], amount = (own_name, own_sum + moved), amount - moved
        new.append((name, amount))
    # Whole columns at a time: sorting four numbers in each row would take several times as long.
    first, second = _larger_first(*own)
    for entry in new:
        first, second = _larger_first(first, _larger_first(second, entry)[0])
    return torch.stack([first[0], second[0]], 1), torch.stack([first[1], second[1]], 1)


def _larger_first(one: _Entry, other: _Entry) -> tuple[_Entry, _Entry]:
    shift = (other[0] - one[0]) * (other[1] > one[1])
    return (one[0] + shift, one[1].maximum(other[1])), (other[0] - shift, one[1].minimum(other[1]))


def rounds(sample: Tensor) -> Iterator[Tensor]:
    """Rows in which no sample repeats: each sample's first visit, then its second, and so on."""
    position = np.arange(len(sample))
    # One key for sample and row, because a stable argsort is five times slower.
    ordered, rows = np.divmod(np.sort(sample.numpy() * len(sample) + position), len(sample))
    while len(rows):
        first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        yield torch.from_numpy(rows[first])
        ordered, rows = ordered[~first], rows[~first]
