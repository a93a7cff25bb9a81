"""Which way a metric is better."""

import re
from typing import Literal

Goal = Literal["min", "max"]

_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "dev", "eval", "test"})
_USUAL: dict[Goal, str] = {
    "min": "loss error err nll mse rmse mae perplexity ppl ece brier wer cer fid",
    "max": "accuracy acc auc auroc f1 precision recall iou miou map dice bleu r2 psnr reward",
}


def cost_sign(goal: Goal | None) -> int:
    """Turns a score into a cost."""
    return -1 if goal == "max" else 1


def measure(name: str) -> list[str]:
    """The words of a metric's name, without the split: ``val/top1_acc`` gives top1 and acc."""
    return [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _SPLITS]


def goal_by_name(name: str, metric: str, goal: Goal) -> Goal | None:
    """``goal`` if it measures what ``metric`` does, else the usual way for its last word."""
    words = measure(name)
    if words and words == measure(metric):
        return goal
    if not words or {"neg", "negative", "minus", "inverse"} & set(words):
        return None
    return next((way for way, known in _USUAL.items() if words[-1] in known.split()), None)
