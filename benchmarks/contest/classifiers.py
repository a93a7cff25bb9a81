"""The data, models and augmentation of the contest's classifier tasks."""

import re
import zlib
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contest.problems import Problem, pictures
from benchmarks.data import images, labelled_texts
from benchmarks.data.labelled_texts import Corpus, Texts
from retroopt._studies.data import Split, Splits

_WORDS, _BUCKETS, _TOKENS = 48, 8192, 32


def cifar(data: Splits, mixup: bool = False) -> Problem:
    """A fifth of the training images, so that a small network fits them in a few minutes."""
    train = data.train.take(slice(max(12, len(data.train.labels) // 5)))
    classes = int(data.train.labels.max()) + 1
    augment = partial(_mixed, classes) if mixup else _cropped
    return Problem(data._replace(train=train), partial(_convnet, 3, 32, classes), augment)


def characters(data: Splits) -> Problem:
    """241 of Omniglot's characters. Of 20 drawings, 12 train, 3 validate and 5 test."""
    whole = data.train.take(data.train.labels < 241)
    share = _place_in_class(whole.labels) / whole.labels.bincount()[whole.labels]
    masks = share <= 0.6, (share > 0.6) & (share <= 0.75), share > 0.75
    return Problem(Splits(*map(whole.take, masks)), partial(_convnet, 1, 12, 241), _shifted)


def long_tailed(data: Splits) -> Problem:
    """Each class has 0.6 of the training images of the one before: the last a hundredth."""
    labels = data.train.labels
    kept = _place_in_class(labels) <= 3000 * 0.6**labels
    return pictures(data._replace(train=data.train.take(kept)))


def news(corpus: Corpus) -> Problem:
    """A bag of hashed words. Validation has the crowd's labels too, as a user's would."""

    def hashed(texts: Texts) -> Split:
        words = (re.findall(r"\w+", text.lower())[:_WORDS] for text in texts.texts)
        rows = ([1 + zlib.crc32(word.encode()) % (_BUCKETS - 1) for word in row] for row in words)
        return Split(torch.tensor([row + [0] * (_WORDS - len(row)) for row in rows]), texts.labels)

    def model() -> nn.Module:
        bag = nn.EmbeddingBag(_BUCKETS, 16, padding_idx=0)
        nn.init.normal_(bag.weight, std=0.1)
        return nn.Sequential(bag, nn.Linear(16, len(corpus.classes)))

    return Problem(_with_validation(hashed(corpus.train), hashed(corpus.test)), model)


def pretrained_and_queries(folder: Path) -> tuple[Any, Splits]:
    from transformers import AutoModel, AutoTokenizer

    name, corpus = "sentence-transformers/all-MiniLM-L6-v2", labelled_texts.banking77(folder)
    tokenizer = AutoTokenizer.from_pretrained(name)
    shape = {"max_length": _TOKENS, "padding": "max_length", "truncation": True}
    train, test = (
        Split(torch.tensor(tokenizer(part.texts, **shape).input_ids), part.labels)
        for part in (corpus.train, corpus.test)
    )
    return AutoModel.from_pretrained(name), _with_validation(train, test)


def generated_queries() -> tuple[Any, Splits]:
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = torch.randint(1, 20, (24, 6), generator=torch.Generator().manual_seed(0))
    whole = Split(tokens, tokens[:, 0] % 3)
    return BertModel(BertConfig(**sizes)), _with_validation(whole, whole)


def generated_news() -> Corpus:
    labels = torch.arange(24) % 4
    texts = Texts([f"topic{label} word{n}" for n, label in enumerate(labels)], labels, labels)
    return Corpus(texts, texts, list("abcd"))


def intents(source: tuple[Any, Splits]) -> Problem:
    """The encoder's last layer under a new head. What lies below is frozen, so it is run once."""
    encoder, data = source

    @torch.no_grad()
    def encoded(split: Split) -> Split:
        def states(tokens: Tensor) -> Tensor:
            output = encoder.eval()(tokens, attention_mask=tokens > 0, output_hidden_states=True)
            return torch.cat([output.hidden_states[-2], tokens[..., None] > 0], 2).half()

        return Split(torch.cat([*map(states, split.inputs.split(250))]), split.labels)

    model = partial(_LastLayer, encoder.encoder.layer[-1], int(data.train.labels.max()) + 1)
    return Problem(Splits(*map(encoded, data)), model)


class _LastLayer(nn.Module):
    """Its inputs are the states of each token, and last a 1 where the token is no padding."""

    def __init__(self, layer: Any, classes: int) -> None:
        super().__init__()
        self.layer = deepcopy(layer).train()
        self.head = nn.Linear(layer.output.dense.out_features, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[:, : int(inputs[..., -1].sum(1).max())].float()
        states, real = inputs[..., :-1], inputs[..., -1:]
        states = self.layer(states, attention_mask=real.mT[:, None].log())
        logits: Tensor = self.head((states * real).sum(1) / real.sum(1))
        return logits


def _place_in_class(labels: Tensor) -> Tensor:
    """Counted from 1."""
    return F.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0]


def _with_validation(train: Split, test: Split) -> Splits:
    """A sixth of the training data, in one fixed shuffle."""
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    cut = len(order) // 6
    return Splits(train.take(order[cut:]), train.take(order[:cut]), test)


def _convnet(channels: int, width: int, classes: int) -> nn.Module:
    layers, sizes = nn.Sequential(), (channels, width, 2 * width, 4 * width, 4 * width)
    for before, after, stride in zip(sizes, sizes[1:], (2, 2, 2, 1), strict=False):
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(after), nn.ReLU()])
    return layers.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, classes)])


def _cropped(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return images.shift_and_flip(x), y


def _shifted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch by up to two pixels. A character's mirror image would be another one."""
    return x.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3)), y


def _mixed(classes: int, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = images.shift_and_flip(x), F.one_hot(y, classes).float()
    share = torch.distributions.Beta(0.2, 0.2).sample().item()
    return x.lerp(x.roll(1, 0), share), y.lerp(y.roll(1, 0), share)
