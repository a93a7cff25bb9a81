"""What the audit knows of each sample: 41 bytes, however many classes there are."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from retroopt._audit.visits import RIVALS, Visits

UNSEEN = -1
_SLICE = 1 << 18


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
    def empty(cls, samples: int) -> "Record":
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
        self.probability.index_add_(0, at, weight * (-visits.loss).exp())
        own = self.rivals.index_select(0, at), self.rival_probability.index_select(0, at)
        rivals, sums = strongest(*own, visits.rivals, weight[:, None] * visits.rival_probability)
        self.rivals.index_copy_(0, at, rivals)
        self.rival_probability.index_copy_(0, at, sums)

    def note_outcomes(self, at: Tensor, right: Tensor) -> None:
        """A sample is forgotten when it is classified wrongly, having been right the last time."""
        self.forgotten.index_add_(0, at, (self.was_right.index_select(0, at) & ~right).int())
        self.was_right.index_copy_(0, at, right)

    def absorb(self, other: "Record") -> None:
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
    """Pool two short lists of classes in each row, and keep those with the largest sums."""
    sums, other_sums = sums.T.contiguous(), other_sums.T.contiguous()  # Long rows vectorise.
    for own, own_sum in zip(classes.T, sums, strict=True):
        moved = other_sums * (own == other_classes.T)
        own_sum += moved.sum(0)
        other_sums = other_sums - moved
    pooled, places = torch.cat([sums, other_sums]).T.contiguous(), []
    largest = []
    for _ in range(RIVALS):
        value, place = pooled.max(1, keepdim=True)
        pooled.scatter_(1, place, -1)
        largest.append(value)
        places.append(place)
    names = torch.cat([classes, other_classes], 1).gather(1, torch.cat(places, 1))
    return names, torch.cat(largest, 1)


def rounds(sample: Tensor) -> Iterator[Tensor]:
    """Rows in which no sample repeats: each sample's first visit, then its second, and so on."""
    ordered, order = sample.sort(stable=True)
    position = torch.arange(len(sample), device="cpu")
    starts = torch.cat([ordered.new_ones(1, dtype=torch.bool), ordered[1:] != ordered[:-1]])
    repeat = position - (position * starts).cummax(0).values
    for number in range(int(repeat.max()) + 1):
        yield order[repeat == number]
