"""The form of a problem, in which ``model(inputs)`` predicts ``labels``, and those on pictures."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.data import images
from retroopt._studies.data import Split, Splits
from retroopt._studies.models import mlp


class Problem(NamedTuple):
    data: Splits
    model: Callable[[], nn.Module]
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None


def long_tailed_digits(data: Splits) -> Problem:
    """From 100 training images of the first class to 3 of the last."""
    return Problem(_long_tailed(data, 100, 0.68), mlp)


def long_tailed_fashion(data: Splits) -> Problem:
    """From 3,000 training images of the first class to 30 of the last."""
    return Problem(_long_tailed(data, 3000, 0.6), _small_convnet)


def overlapping_clouds() -> Splits:
    """Ten Gaussian clouds in 20 dimensions, as a small table whose features are mostly noise."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(6000) % 10
    centres, noise = torch.randn(10 + len(labels), 20, generator=generator).split([10, len(labels)])
    whole = Split(centres[labels] / 2 + noise, labels)
    return Splits(*map(whole.take, torch.arange(len(labels)).split([320, 680, 5000])))


def table(data: Splits) -> Problem:
    return Problem(data, partial(mlp, data.train.inputs.shape[1]))


def wrong_labels(data: Splits) -> Problem:
    """A tenth of the training images. 40% get another class's label, the same in every run."""
    (inputs, labels), generator = _first(data.train, 0.1), torch.Generator().manual_seed(0)
    wrong = torch.randperm(len(labels), generator=generator) < round(0.4 * len(labels))
    shifts = torch.randint(1, 10, labels.shape, generator=generator)
    train = Split(inputs, (labels + wrong * shifts) % 10)
    return Problem(data._replace(train=train), _small_convnet)


def speech(data: Splits) -> Problem:
    shrunk = (
        Split(F.adaptive_avg_pool2d(split.inputs.float(), 28), split.labels) for split in data
    )
    return Problem(Splits(*shrunk), _small_convnet)


def cifar(data: Splits, mixup: bool = False) -> Problem:
    """A fifth of the training images, so that a small network fits them in a few minutes."""
    train = _first(data.train, 0.2)
    classes = int(data.train.labels.max()) + 1
    augment = partial(_mixed, classes) if mixup else _cropped
    return Problem(data._replace(train=train), partial(_convnet, 3, 32, classes), augment)


def characters(data: Splits) -> Problem:
    """241 of Omniglot's characters. Of 20 drawings, 12 train, 3 validate and 5 test."""
    whole = data.train.take(data.train.labels < 241)
    share = place_in_class(whole.labels) / whole.labels.bincount()[whole.labels]
    masks = share <= 0.6, (share > 0.6) & (share <= 0.75), share > 0.75
    return Problem(Splits(*map(whole.take, masks)), partial(_convnet, 1, 12, 241), _shifted)


def _first(split: Split, share: float) -> Split:
    return split.take(slice(max(12, round(share * len(split.labels)))))


def _long_tailed(data: Splits, most: int, ratio: float) -> Splits:
    labels = data.train.labels
    return data._replace(train=data.train.take(place_in_class(labels) <= most * ratio**labels))


def place_in_class(labels: Tensor) -> Tensor:
    """Counted from 1."""
    return F.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0]


def _small_convnet() -> nn.Module:
    """Of LeNet's size. It strides where LeNet pools, and so runs three times as fast."""
    convolutions = nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(16 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*convolutions, *head)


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
