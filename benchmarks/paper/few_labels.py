"""A dropout MLP with few labelled samples, trained as the graph networks are."""

from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

from benchmarks.data import images, labelled_texts
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import Reports, Workload, at_best_validation
from retroopt import Wrap
from retroopt._studies.data import Split, Splits, digits
from retroopt._studies.training import batches, error, report_steps

LABELLED, VALIDATED, TESTED = 200, 500, 2000


def _few(data: Splits, labelled: int = LABELLED) -> Splits:
    sizes = labelled, VALIDATED, TESTED
    return Splits(*(split.take(slice(size)) for split, size in zip(data, sizes, strict=True)))


def _news(folder: Path) -> Splits:
    """With the true labels. The vocabulary comes from all the training texts, without theirs."""
    corpus = labelled_texts.noisy_ag_news(folder)
    words = TfidfVectorizer(max_features=1000, stop_words="english").fit(corpus.train.texts)

    def drawn(part: labelled_texts.Texts) -> Split:
        order = torch.randperm(len(part.texts), generator=torch.Generator().manual_seed(0))[:TESTED]
        features = words.transform([part.texts[i] for i in order]).toarray()
        return Split(torch.tensor(features, dtype=torch.float32), part.true_labels[order])

    known = drawn(corpus.train)
    return _few(Splits(known, known.take(slice(LABELLED, None)), drawn(corpus.test)))


def _train(
    batch_size: int,
    lr: float,
    data: Splits,
    steps: int,
    seed: int,
    wrap: Wrap,
    device: str,
    label_smoothing: float = 0.0,
    dropout: float = 0.5,
) -> Reports:
    inputs, labels = data.train
    hidden = nn.Linear(inputs[0].numel(), 64), nn.ReLU(), nn.Dropout(dropout)
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, int(labels.max()) + 1)).to(device)
    opt = wrap(torch.optim.Adam(model.parameters(), lr, weight_decay=5e-4, fused=True), model)
    criterion = partial(F.cross_entropy, label_smoothing=label_smoothing)

    def reports() -> Reports:
        for step, index in enumerate(islice(batches(len(labels), batch_size, seed), steps), 1):
            x, y = data.train.batch(index, device)
            opt.step(lambda net: net(x), target=y, criterion=criterion)
            if step in report_steps(steps):
                parts = {"validation_accuracy": data.validation, "test_accuracy": data.test}
                yield {name: 100 - error(model, split) for name, split in parts.items()}

    *_, last = at_best_validation(reports(), "accuracy", "max")
    yield last


_task = partial(
    Workload, generate=partial(images.generated, (1, 8, 8)), metric="test_accuracy", goal="max"
)
_WHOLE_BATCH = partial(_train, LABELLED, 0.01)

TASKS = {
    "digits-200": _task(
        lambda _: _few(digits()), schedule=lambda _: Schedule(100), train=_WHOLE_BATCH, classes=10
    ),
    "news-200": _task(_news, schedule=lambda _: Schedule(100), train=_WHOLE_BATCH, classes=4),
    "fashion-1000": _task(
        lambda folder: _few(images.fashion_mnist(folder), 1000),
        schedule=lambda _: Schedule(500),
        train=partial(_train, 50, 0.003),
        classes=10,
    ),
}
