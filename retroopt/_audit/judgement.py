"""Turn a record into a result, with what a reader should know before trusting it."""

import math

import torch

from retroopt._audit import scoring
from retroopt._audit.pace import skill
from retroopt._audit.record import Record
from retroopt._audit.result import AuditResult

_FEWEST_VISITS, _LEAST_SKILL = 2, 0.1
_ROUNDING, _WIDE_SPAN = 1e-3, 0.6


def judged(
    record: Record, classes: int, skipped: int, class_names: tuple[str, ...] | None
) -> AuditResult:
    found, seen = scoring.scores(record, classes), int(record.visits.count_nonzero())
    doubt = _doubt(record, seen, classes)
    if classes == 2:
        _refuse_a_sigmoid(record, would_flag=not doubt)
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


def _refuse_a_sigmoid(record: Record, would_flag: bool) -> None:
    """No batch can show this mistake, since a new model's logits may all lie between 0 and 1."""
    least, greatest = math.inf, -math.inf
    for _, part in record.slices():
        logit = (part.probability / part.weight).logit() * (2 * part.labels - 1)
        if len(logit := logit[part.visits > 0]):
            least, greatest = min(least, float(logit.min())), max(greatest, float(logit.max()))
    within = least > -_ROUNDING and greatest < 1 + _ROUNDING
    if within and (would_flag or greatest - least > _WIDE_SPAN):
        raise ValueError(
            "output seems to hold probabilities: every sample's logit lay between 0 and 1, so the "
            "model never chose class 0. Start a new LabelAudit, and pass the logits from before "
            "the sigmoid, or output.logit(1e-6). If these are logits, train for longer."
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
