"""Score every method's record of one task and seed, in each of its settings."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from cleanlab.filter import find_label_issues  # type: ignore[import-untyped]
from cleanlab.rank import get_label_quality_scores  # type: ignore[import-untyped]
from sklearn.metrics import average_precision_score
from torch import Tensor

from benchmarks.audit import training
from benchmarks.audit.inputs import Inputs
from benchmarks.audit.recording import Recording, recording
from benchmarks.audit.tasks import EPOCHS, Task
from retroopt import AuditResult, LabelAudit
from retroopt._studies.data import Split

_CLEANLAB_SCORES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
_CLEANLAB_FILTERS = (
    *("prune_by_noise_rate", "prune_by_class", "both", "confident_learning"),
    *("predicted_neq_given", "low_normalized_margin", "low_self_confidence"),
)
_AUM_PERCENTILES = (99, 95, 90, 80, 50)

Settings = dict[str, Tensor]
"""For each setting of a method, one score or one flag for each sample."""


def measured(task: Task, inputs: Inputs, seed: int, cache: Path) -> dict[str, Any]:
    run = recording(task, inputs, seed, cache)
    labels, result = run["labels"], _replayed(run)
    # A long run's folds stop while the learning rate is still high, so the short run's compete.
    folds = min(
        [run, recording(task._replace(length="short"), inputs, seed, cache)],
        key=lambda folds: F.nll_loss(folds["probabilities"].log(), labels).item(),
    )
    methods = {
        "LabelAudit": ({"": result.score}, {"": result.flagged}),
        "cleanlab": _cleanlab(labels, folds["probabilities"]),
        "aum": _aum(run["areas"], run["moved"]),
    }
    wrong = labels != inputs.train.labels
    mended = {
        "dropped": Split(inputs.train.inputs, labels).take(~result.flagged),
        "relabelled": Split(inputs.train.inputs, result.suggested),
    }
    errors = {k: _test_error(task, train, inputs.test, seed, cache) for k, train in mended.items()}
    return {
        "samples": len(labels),
        "wrong": int(wrong.sum()),
        "estimated_share": None if result.too_short else result.wrong_share,
        "right_suggestions": int((wrong & (result.suggested == inputs.train.labels)).sum()),
        "fold_runs": run["fold_runs"],
        "methods": {name: _judged(*found, wrong) for name, found in methods.items()},
        "test_error": {"as given": run["test_error"], **errors},
    }


def _replayed(run: Recording) -> AuditResult:
    audit = LabelAudit(len(run["labels"]))
    for output, index in zip(run["outputs"].split(5000), run["index"].split(5000), strict=True):
        audit.update(output, run["labels"][index], index)
    return audit.compute()


def _cleanlab(labels: Tensor, probabilities: Tensor) -> tuple[Settings, Settings]:
    given = labels.numpy(), probabilities.numpy()
    scores = {
        score + ", adjusted" * adjusted: -torch.tensor(
            get_label_quality_scores(*given, method=score, adjust_pred_probs=adjusted)
        )
        for score in _CLEANLAB_SCORES
        for adjusted in (False, True)
        if not (adjusted and "entropy" in score)  # cleanlab refuses that pair.
    }
    flags = {
        name: torch.tensor(find_label_issues(*given, filter_by=name, n_jobs=1))
        for name in _CLEANLAB_FILTERS
    }
    return scores, flags


def _aum(areas: dict[str, Tensor], moved: Tensor) -> tuple[Settings, Settings]:
    """A sample that was moved to the extra class in one run is judged by the other."""
    scores, flags, kept = {}, {}, ~moved
    for stop, area in areas.items():
        scores[stop] = -(area * kept).sum(0) / kept.sum(0)
        for percentile in _AUM_PERCENTILES:
            below = [a < a[m].quantile(percentile / 100) for a, m in zip(area, moved, strict=True)]
            flags[f"{stop}, percentile {percentile}"] = below[1].where(moved[0], below[0])
    return scores, flags


def _judged(scores: Settings, flags: Settings, wrong: Tensor) -> dict[str, dict[str, float]]:
    return {
        "average_precision": {
            name: round(float(average_precision_score(wrong, score)), 4)
            for name, score in scores.items()
            if wrong.any()
        },
        "flags": {name: int(flag.sum()) for name, flag in flags.items()},
        "hits": {name: int((flag & wrong).sum()) for name, flag in flags.items()},
    }


def _test_error(task: Task, train: Split, test: Split, seed: int, cache: Path) -> float:
    """Kept under a digest of the labels, so that new flags mean a new run."""
    digest = hashlib.sha256(train.labels.numpy().tobytes()).hexdigest()[:16]
    path = cache / f"{task.name}-{seed}-{digest}.json"
    if not path.exists():
        model = training.trained(train, int(test.labels.max()) + 1, EPOCHS[task.length], seed)
        path.write_text(json.dumps(training.error_percent(model, test)))
    return float(json.loads(path.read_text()))
