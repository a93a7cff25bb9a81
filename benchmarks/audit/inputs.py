"""Each data set as the small networks take it: pixels, or features that are computed once."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models

from benchmarks.data import images, labelled_texts
from benchmarks.data.text import _encoder
from retroopt._studies.data import Split

_TRAINING_IMAGES, _TEST_IMAGES = 10_000, 4_000


class Inputs(NamedTuple):
    train: Split
    """With the true labels."""
    test: Split
    published: Tensor
    """The training labels as published."""


def load(name: str, folder: Path, cache: Path) -> Inputs:
    path = cache / f"{name}.pt"
    if not path.exists():
        train, test, published = _LOADERS[name](folder)
        cache.mkdir(parents=True, exist_ok=True)
        torch.save([*train, *test, published], path)
    saved = torch.load(path, weights_only=True)
    return Inputs(Split(*saved[:2]), Split(*saved[2:4]), saved[4])


def generated() -> Inputs:
    """Four clusters, for the quick size."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 4
    whole = Split(torch.randn(400, 8, generator=generator) + 4 * torch.eye(8)[labels], labels)
    train, test = whole.take(slice(300)), whole.take(slice(300, None))
    return Inputs(train, test, train.labels.where(torch.arange(300) % 7 > 0, 0))


def _fashion_mnist(folder: Path) -> Inputs:
    train, _, test = images.fashion_mnist(folder)
    train, test = train.take(slice(_TRAINING_IMAGES)), test.take(slice(_TEST_IMAGES))
    return Inputs(train, test, train.labels)


def _cifar_10(folder: Path) -> Inputs:
    """What a ResNet-18 that was trained on ImageNet makes of the images, at 64 x 64 pixels."""
    network = models.resnet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    network.fc = nn.Identity()
    network.eval().to(memory_format=torch.channels_last)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    @torch.no_grad()
    def features(split: Split, size: int) -> Split:
        order = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(0))
        pixels, labels = split.take(order[:size])
        batches = (F.interpolate(b / 255, 64, mode="bilinear") for b in pixels.split(50))
        return Split(torch.cat([network((b - mean) / deviation) for b in batches]), labels)

    splits = images.cifar(10, folder)
    train, test = features(splits.train, _TRAINING_IMAGES), features(splits.test, _TEST_IMAGES)
    centre = train.inputs.mean(0)
    axes = torch.linalg.eigh(train.inputs.T.cov()).eigenvectors[:, -128:]
    scale = ((train.inputs - centre) @ axes).std()
    train, test = (Split((s.inputs - centre) @ axes / scale, s.labels) for s in (train, test))
    return Inputs(train, test, train.labels)


def _words(corpus: labelled_texts.Corpus) -> Inputs:
    encode = _encoder(corpus.train.texts, 200)
    train, test = (Split(encode(p.texts), p.true_labels) for p in (corpus.train, corpus.test))
    return Inputs(train, test, corpus.train.labels)


_LOADERS: dict[str, Callable[[Path], Inputs]] = {
    "noisy-ag-news": lambda folder: _words(labelled_texts.noisy_ag_news(folder)),
    "fashion-mnist": _fashion_mnist,
    "cifar-10": _cifar_10,
    "banking77": lambda folder: _words(labelled_texts.banking77(folder)),
}
