"""From the record to scores and flags.

The samples on which the model is sure show how labels go wrong in this data set: of those that it
puts in class ``j``, a share ``T[j, y]`` carries the label ``y``. By Bayes' rule, the odds that a
label ``y`` is wrong are then about ``sum(T[j, y] * p[j] for j != y) / p[y]``. So a contradiction
counts for more between two classes that are often mixed up.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroopt._audit.record import UNSEEN, Record

# A sample's vote is its highest probability to this power. Telling real mix-ups from classes that
# are merely hard to separate takes surer samples than counting them all does.
_POWER_FOR_SHARE, _POWER_FOR_PAIRS = 4, 6
_DISCOUNT = 1.5
_FLAGS_FOR_EACH_ERROR = 1.1


class Scores(NamedTuple):
    score: Tensor
    alternative: Tensor
    contradicted: Tensor
    """Whether the model, on average, preferred another class to the label."""
    wrong_share: float


class _Mistakes(NamedTuple):
    """``T``, as a rate for every pair and an excess for some. No table of all pairs is built."""

    pairs: Tensor
    excess: Tensor
    background: float
    wrong_share: float

    def rate(self, pairs: Tensor) -> Tensor:
        place = torch.searchsorted(self.pairs, pairs)
        return self.background + self.excess[place] * (self.pairs[place] == pairs)


def scores(record: Record, classes: int) -> Scores:
    mistakes = _mistakes(record, classes)
    score, contradicted = torch.empty_like(record.loss), torch.empty_like(record.was_right)
    alternative = torch.empty_like(record.labels, dtype=torch.long)
    for rows, part in record.slices():
        seen, rivals = part.visits > 0, part.rivals.long()
        own, rival = part.probability / part.weight, part.rival_probability / part.weight[:, None]
        support = mistakes.rate(rivals * classes + part.labels[:, None]) * rival
        rest = mistakes.background * (1 - own - rival.sum(1)).clamp(min=0)
        # The mean loss stands for -log p[y]: memorising moves it less than the mean probability.
        odds = (support.sum(1) + rest).clamp(min=1e-30).log() + part.loss / part.weight
        score[rows] = odds.where(seen, -torch.inf)
        best = rivals.gather(1, support.argmax(1, keepdim=True))[:, 0]
        alternative[rows] = best.where(seen & (rival[:, 0] > 0), UNSEEN)
        contradicted[rows] = rival[:, 0] > own
    return Scores(score, alternative, contradicted, mistakes.wrong_share)


def flags(found: Scores, seen: int) -> Tensor:
    """The top of the contradicted labels: a few more than are estimated to be wrong."""
    count = min(
        round(_FLAGS_FOR_EACH_ERROR * found.wrong_share * seen),
        int(found.contradicted.count_nonzero()),
    )
    if count == 0:
        return torch.zeros_like(found.contradicted)
    lowest = lowest_of_top(found.score[found.contradicted], count)
    return found.contradicted & (found.score >= lowest)


def lowest_of_top(values: Tensor, count: int) -> float:
    """torch.topk would take four times the memory."""
    return float(np.partition(values.numpy(), -count)[-count])


def _mistakes(record: Record, classes: int) -> _Mistakes:
    # The last pair is beyond all others, so that a search always ends on one.
    pairs, votes = torch.tensor([classes**2]), torch.zeros(1, dtype=torch.float64)
    against = cast = 0.0
    for _, part in record.slices():
        seen, rival = part.visits > 0, part.rival_probability[:, 0]
        predicted = part.rivals[:, 0].where(rival > part.probability, part.labels).long()
        sureness = (rival.maximum(part.probability) / part.weight)[seen].double()
        against += float((sureness**_POWER_FOR_SHARE)[(rival > part.probability)[seen]].sum())
        cast += float((sureness**_POWER_FOR_SHARE).sum())
        new = (predicted * classes + part.labels)[seen]
        pairs, place = torch.cat([pairs, new]).unique(return_inverse=True)
        votes = place.bincount(torch.cat([votes, sureness**_POWER_FOR_PAIRS]))
    predicted, total = pairs // classes, float(votes.sum())
    wrong = votes * (predicted != pairs % classes)
    # A vote or two for a pair may be chance, or the very sample being judged. Those are shared out.
    excess = (wrong - _DISCOUNT).clamp(min=0)
    background = (float((wrong - excess).sum()) + 1) / (total + 1) / (classes - 1)
    excess /= predicted.bincount(votes)[predicted] + 1
    return _Mistakes(pairs, excess.float(), background, against / cast)
