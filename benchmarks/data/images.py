"""Image classification data, as bytes of shape (samples, channels, height, width)."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import datasets

from benchmarks.data.files import unpacked
from retroopt._studies import data
from retroopt._studies.data import Split, Splits


def fashion_mnist(folder: Path) -> Splits:
    for place in (folder, data.DEBIAN_FASHION_MNIST):
        if any(place.glob("train-images-idx3-ubyte*")):
            return data.fashion_mnist(place)
    datasets.FashionMNIST(folder, download=True)
    return data.fashion_mnist(folder)


def cifar(classes: int, folder: Path) -> Splits:
    source = {10: datasets.CIFAR10, 100: datasets.CIFAR100}[classes]
    parts = (source(folder, train=train, download=True) for train in (True, False))
    return Splits.holding_out(
        *(Split(_channels_first(p.data), torch.tensor(p.targets)) for p in parts)
    )


def svhn(folder: Path) -> Splits:
    parts = (datasets.SVHN(folder, split, download=True) for split in ("train", "test"))
    return Splits.holding_out(*(Split(torch.tensor(p.data), torch.tensor(p.labels)) for p in parts))


def tiny_imagenet(folder: Path) -> Splits:
    """The published validation images serve as the test set, whose own labels are not public."""
    root = unpacked(
        folder / "tiny-imagenet-200", "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
    )
    train = datasets.ImageFolder(root / "train")
    samples = [train.samples[i] for i in np.random.RandomState(0).permutation(len(train))]
    rows = (line.split() for line in (root / "val/val_annotations.txt").read_text().splitlines())
    test = [(root / "val/images" / name, train.class_to_idx[label]) for name, label, *_ in rows]
    return Splits.holding_out(read_images(samples, "RGB", 64), read_images(test, "RGB", 64))


def cifar10_c(folder: Path, corruption: str) -> list[Split]:
    """One corruption of CIFAR-10's test set, at its five severities."""
    root = unpacked(
        folder / "CIFAR-10-C", "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar"
    )
    images = _channels_first(np.load(root / f"{corruption}.npy"))
    labels = torch.tensor(np.load(root / "labels.npy")).long()
    return list(map(Split, images.chunk(5), labels.chunk(5)))


def generated(shape: tuple[int, int, int], classes: int = 10, samples: int = 24) -> Splits:
    """Noisy copies of one pattern a class, for the quick size."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.rand(classes, *shape, generator=generator)
    labels = torch.arange(samples) % classes
    noise = torch.rand(samples, *shape, generator=generator)
    whole = Split((127 * (patterns[labels] + noise)).byte(), labels)
    return Splits(*map(whole.take, torch.arange(samples).split([samples - 12, 6, 6])))


def read_images(
    samples: Iterable[tuple[str | Path | IO[bytes], int]], mode: str, size: int
) -> Split:
    """``samples`` are (file, label)."""
    arrays, labels = [], []
    for file, label in samples:
        with Image.open(file) as image:
            resized = image.convert(mode).resize((size, size), Image.Resampling.LANCZOS)
        arrays.append(np.atleast_3d(np.asarray(resized)))
        labels.append(label)
    return Split(_channels_first(np.stack(arrays)), torch.tensor(labels))


def shift_and_flip(images: Tensor) -> Tensor:
    """The CIFAR augmentation of He et al.: up to four pixels each way, and a mirror."""
    height, width = images.shape[2:]
    draws = zip(F.pad(images, (4,) * 4), torch.randint(9, (len(images), 2)).tolist(), strict=True)
    crops = torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in draws])
    return crops.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(3))


def _channels_first(images: np.typing.NDArray[np.uint8]) -> Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()
