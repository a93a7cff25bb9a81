"""What a label audit found, as numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._audit.scoring import lowest_of_top


class Confusion(NamedTuple):
    label: int
    suggested: int
    samples: int


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """:class:`AuditResult` describes the attributes, and adds the output."""

    score: Tensor
    flagged: Tensor
    labels: Tensor
    alternative: Tensor
    visits: Tensor
    forgotten: Tensor
    wrong_share: float
    too_short: str | None
    skipped: int
    class_names: tuple[str, ...] | None

    @cached_property
    def suggested(self) -> Tensor:
        """The likeliest true class: the alternative where flagged, and elsewhere the label."""
        return self.alternative.where(self.flagged, self.labels)

    @cached_property
    def confusions(self) -> list[Confusion]:
        """The flagged samples by label and suggested class, with the commonest pair first."""
        labels, suggested = self.labels[self.flagged], self.alternative[self.flagged]
        base = int(self.alternative.max()) + 2
        pairs, counts = (labels * base + suggested).unique(return_counts=True)
        found = zip(pairs.tolist(), counts.tolist(), strict=True)
        confusions = (Confusion(pair // base, pair % base, count) for pair, count in found)
        return sorted(confusions, key=lambda confusion: -confusion.samples)

    @property
    def conclusion(self) -> str:
        """What the audit found, in a sentence or two."""
        if self.too_short:
            return (
                f"The run was too short to tell which labels are wrong: {self.too_short}. "
                "Nothing is flagged, and the scores are a rough guide. Train for longer."
            )
        return (
            f"{int(self.flagged.count_nonzero()):,} of {int(self.visits.count_nonzero()):,} labels "
            f"are flagged. An estimated {self.wrong_share:.1%} are wrong."
        )

    def most_suspect(self, count: int | None = None) -> Tensor:
        """The indices of the samples that were seen, from the highest score down."""
        seen = int(self.visits.count_nonzero())
        count = seen if count is None else min(seen, _checks.count("count", count))
        if count == 0:
            return torch.zeros(0, dtype=torch.long, device="cpu")
        # Sorting only the top keeps the summary of a large data set quick and small.
        top = (self.score >= lowest_of_top(self.score, count)).nonzero()[:, 0]
        return top[self.score[top].argsort(descending=True, stable=True)[:count]]
