"""Turn a record into a result, with what a reader should know before trusting it."""

import math

import torch
from torch import Tensor

from retroopt._audit import scoring
from retroopt._audit.record import Record
from retroopt._audit.result import AuditResult

_FEWEST_VISITS = 2


def judged(
    record: Record, classes: int, skipped: int, class_names: tuple[str, ...] | None
) -> AuditResult:
    found, seen = scoring.scores(record, classes), int(record.visits.count_nonzero())
    doubt = _doubt(record, found.contradicted, seen, classes)
    return AuditResult(
        score=found.score,
        flagged=torch.zeros_like(found.contradicted) if doubt else scoring.flags(found, seen),
        labels=record.labels.long(),
        alternative=found.alternative,
        visits=record.visits.clone(),
        forgotten=record.forgotten.clone(),
        wrong_share=math.nan if doubt else found.wrong_share,
        too_short=doubt,
        skipped=skipped,
        class_names=class_names,
    )


def _doubt(record: Record, contradicted: Tensor, seen: int, classes: int) -> str | None:
    if 2 * int((record.visits >= _FEWEST_VISITS).count_nonzero()) < seen:
        return "most samples were seen only once"
    # Naming the commonest class every time contradicts all the other labels.
    commonest = int((record.labels + 1).bincount(minlength=classes + 1)[1:].max())
    if int(contradicted.count_nonzero()) > 0.8 * (seen - commonest):
        return "the model is little better than a guess of the commonest class"
    return None
