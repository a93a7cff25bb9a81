"""Emotion in text (Table 3), on stand-ins for the licence-restricted IEMOCAP and AVEC."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import Tensor, nn

from benchmarks.data import text
from benchmarks.models.dialogue_rnn import DialogueRNN
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import Reports, Workload, at_best_validation
from retroopt import Wrap
from retroopt._studies.data import Splits
from retroopt._studies.training import batches, predict, report_steps

DIALOGUES, SENTENCES = 30, 64  # In a batch.


def _fit(
    model: nn.Module,
    data: Splits,
    order: tuple[int, int, int],
    wrap: Wrap,
    criterion: Callable[[Tensor, Tensor], Tensor],
    score: Callable[[Tensor, Tensor], dict[str, float]],
) -> Reports:
    """``order`` is (steps, batch size, seed)."""
    steps, batch_size, seed = order
    opt = wrap(torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-5), model)
    for step, index in enumerate(
        islice(batches(len(data.train.labels), batch_size, seed), steps), 1
    ):
        x, y = data.train.batch(index, next(model.parameters()).device)
        opt.step(lambda net: net(x), target=y, criterion=criterion)
        if step in report_steps(steps, min(20, 1 + steps // 50)):
            yield {
                f"{part}_{name}": value
                for part, split in (("validation", data.validation), ("test", data.test))
                for name, value in score(predict(model, split), split.labels).items()
            }


def _emotions(
    data: Splits, steps: int, seed: int, wrap: Wrap, device: str, label_smoothing: float = 0.0
) -> Reports:
    def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
        guesses, labels = logits.argmax(1)[labels != text.PADDING], labels[labels != text.PADDING]
        f1 = f1_score(labels, guesses, average="weighted", zero_division=0)
        return {"f1": 100 * f1, "accuracy": 100 * (guesses == labels).double().mean().item()}

    model = DialogueRNN(data.train.inputs.shape[2] - 1, len(text.EMOTIONS)).to(device)
    criterion = partial(F.cross_entropy, label_smoothing=label_smoothing)
    reports = _fit(model, data, (steps, DIALOGUES, seed), wrap, criterion, score)
    return at_best_validation(reports, "f1", "max")


def _ratings(data: Splits, steps: int, seed: int, wrap: Wrap, device: str) -> Reports:
    def score(output: Tensor, ratings: Tensor) -> dict[str, float]:
        correlations = torch.cat([output, ratings], 1).T.corrcoef().diagonal(ratings.shape[1])
        return {"mse": F.mse_loss(output, ratings).item(), "r": correlations.mean().item()}

    hidden = nn.Linear(data.train.inputs.shape[1], 100), nn.ReLU(), nn.Dropout()
    model = nn.Sequential(nn.Dropout(), *hidden, nn.Linear(100, 3)).to(device)
    wrap = partial(wrap, activation="identity")
    reports = _fit(model, data, (steps, SENTENCES, seed), wrap, F.mse_loss, score)
    return at_best_validation(reports, "mse", "min")


def _schedule(epochs: int, batch_size: int, warmup_share: float, data: Splits) -> Schedule:
    epoch = max(1, len(data.train.labels) // batch_size)
    return Schedule(epochs * epoch, epoch, warmup_share)


WORKLOADS = {
    "meld-dialogue-rnn": Workload(
        text.meld,
        text.generated_dialogues,
        partial(_schedule, 60, DIALOGUES, 0.0),
        _emotions,
        len(text.EMOTIONS),
        "test_f1",
        "max",
    ),
    "emobank-mlp": Workload(
        text.emobank,
        text.generated_ratings,
        partial(_schedule, 100, SENTENCES, 0.75),
        _ratings,
        None,
        "test_mse",
    ),
}
