"""Turn a record into a result, with what a reader should know before trusting it."""

import math

import torch

from retroopt._audit import scoring
from retroopt._audit.pace import skill
from retroopt._audit.record import Record
from retroopt._audit.result import AuditResult

_FEWEST_VISITS, _LEAST_SKILL = 2, 0.1


def judged(
    record: Record, classes: int, skipped: int, class_names: tuple[str, ...] | None
) -> AuditResult:
    found, seen = scoring.scores(record, classes), int(record.visits.count_nonzero())
    doubt = _doubt(record, seen, classes)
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


def _doubt(record: Record, seen: int, classes: int) -> str | None:
    if 2 * int((record.visits >= _FEWEST_VISITS).count_nonzero()) < seen:
        return "most samples were seen only once"
    if _skill(record, seen, classes) < _LEAST_SKILL:
        return "the model did little better than guessing by the sizes of the classes"
    return None


def _skill(record: Record, seen: int, classes: int) -> float:
    sizes, total = torch.zeros(classes, dtype=torch.float64), 0.0
    for _, part in record.slices():
        sizes += part.labels[part.visits > 0].bincount(minlength=classes)
        total += float((part.probability / part.weight).nansum())
    return skill(total / seen, float((sizes / seen).square().sum()))
