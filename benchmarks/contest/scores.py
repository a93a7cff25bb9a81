"""How good a model's outputs are. Lower is better in every score."""

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import Tensor

from retroopt._terms.task import Activation

_BINS = 15


def scores(output: Tensor, labels: Tensor, activation: Activation) -> dict[str, float]:
    """The error is the percentage wrong, 100 less the F1 score, or the mean squared error."""
    if activation == "identity":
        return {"error": F.mse_loss(output, labels).item()}
    logits, labels = as_classes(output, labels, activation)
    confidence, guesses = logits.softmax(1).nan_to_num().max(1)
    right = (guesses == labels).double()
    score = right.mean() if activation == "softmax" else f1_score(labels, guesses, zero_division=0)
    return {
        "error": 100 * (1 - float(score)),
        "nll": F.cross_entropy(logits, labels).item(),
        "calibration_error": 100 * calibration_error(confidence.flatten(), right.flatten()),
    }


def as_classes(output: Tensor, labels: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """One logit under a sigmoid is two classes, the first with a logit of zero."""
    if activation == "sigmoid":
        return F.pad(output, (1, 0)), labels[:, 0].long()
    return output, labels


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    return torch.bincount(bins, right - confidence).abs().sum().item() / len(right)
