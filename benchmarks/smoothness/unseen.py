"""Train an embedding on some classes, and measure it on others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from joblib import Memory
from torch import Tensor, nn

from benchmarks.data import few_shot, labelled_texts
from benchmarks.smoothness import scores
from benchmarks.smoothness.losses import LOSSES
from benchmarks.smoothness.training import descend
from retroopt import Wrap
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import predict

CLASSES_A_BATCH, SAMPLES_A_CLASS = 32, 4
OLD_CLASSES = 80  # Of the training classes, those that are measured.
UNTRAINED = "untrained"
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Task(NamedTuple):
    load: Callable[[Path], Splits]
    model: Callable[[Tensor], nn.Module]
    """Takes the training inputs."""
    learning_rates: list[float]
    random_start: bool = True


@dataclass(frozen=True)
class Experiment:
    model: Callable[[Tensor], nn.Module]
    train: Split
    unseen: Split
    steps: int
    device: str

    def __call__(
        self,
        seed: int,
        wrap: Wrap,
        *,
        loss: str,
        lr: float = 0,
        shape: float = 0,
        blind: bool = False,
        **options: Any,
    ) -> dict[str, float]:
        """``blind`` makes each sample a class of its own. ``options`` are for the loss."""
        model = self.model(self.train.inputs).to(self.device)
        opt = wrap(torch.optim.Adam(model.parameters()), model)
        if loss != UNTRAINED:
            batches = (self.train.batch(i, self.device) for i in _balanced(self.train.labels, seed))
            if blind:
                batches = ((x, torch.arange(len(x))) for x, _ in batches)
            descend(model, opt, LOSSES[loss](shape, **options), batches, lr, self.steps)
        old, new = (
            Split(predict(model, split), split.labels)
            for split in (self.train.take(self.train.labels < OLD_CLASSES), self.unseen)
        )
        claims = {"spread": scores.spread(old), "new_class_error": scores.new_class_error(old, new)}
        return scores.retrieval(new) | claims


def _balanced(labels: Tensor, seed: int) -> Iterator[Tensor]:
    """Batches without end, of a few samples from each of some classes."""
    generator = torch.Generator().manual_seed(seed)
    members = labels.argsort(stable=True).split(labels.bincount().tolist())

    def some(count: int, of: int) -> Tensor:
        return torch.randperm(of, generator=generator)[:count]

    while True:
        classes = (members[c] for c in some(CLASSES_A_BATCH, len(members)).tolist())
        yield torch.cat([own[some(SAMPLES_A_CLASS, len(own))] for own in classes])


def _strided_convnet(images: Tensor) -> nn.Module:
    """Three convolutions that each halve a 28 x 28 image, and an embedding of size 64."""
    layers: list[nn.Module] = []
    for inputs, outputs, size in ((images.shape[1], 16, 5), (16, 32, 3), (32, 64, 3)):
        convolution = nn.Conv2d(inputs, outputs, size, 2, size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 64))
    return model.to(memory_format=torch.channels_last)


def _linear_map(features: Tensor) -> nn.Module:
    """It starts as the identity, so that untrained it gives the pretrained features."""
    layer = nn.Linear(features.shape[1], features.shape[1], bias=False)
    nn.init.eye_(layer.weight)
    return layer


def _banking77(folder: Path) -> Splits:
    """In one fixed shuffle, 38 intents train, 14 validate and 25 test, on 40 queries each."""
    corpus = labelled_texts.banking77(folder)
    order = torch.randperm(len(corpus.classes), generator=torch.Generator().manual_seed(0))
    encode, splits = Memory("retroopt-results", verbose=0).cache(_sentence_features), []
    parts = corpus.train, corpus.test, corpus.test
    for part, classes in zip(parts, order.split([38, 14, 25]), strict=True):
        rows = torch.isin(part.labels, classes).nonzero()[:, 0]
        features = encode([part.texts[row] for row in rows.tolist()])
        splits.append(Split(features, part.labels[rows].unique(return_inverse=True)[1]))
    return Splits(*splits)


def _sentence_features(texts: list[str]) -> Tensor:
    from transformers import AutoModel, AutoTokenizer  # Slow to import, and only this needs it.

    tokenizer, model = AutoTokenizer.from_pretrained(_ENCODER), AutoModel.from_pretrained(_ENCODER)
    features = torch.empty(len(texts), model.requires_grad_(False).config.hidden_size)
    lengths = torch.tensor([len(tokens) for tokens in tokenizer(texts)["input_ids"]])
    for rows in lengths.argsort(stable=True).split(64):  # Like lengths need little padding.
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        features[rows] = nn.functional.normalize(states.sum(1))
    return features


TASKS = {
    "omniglot": Task(few_shot.omniglot, _strided_convnet, [0.005, 0.02, 0.08]),
    "banking77": Task(_banking77, _linear_map, [0.0003, 0.001, 0.003], random_start=False),
}
GENERATED = Task(lambda _: few_shot.generated(), _strided_convnet, [0.01])
