"""Image classification data, as bytes of shape (samples, channels, height, width)."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision import datasets

from benchmarks.data.files import unpacked
from retroopt._studies import data
from retroopt._studies.data import Split, Splits


def fashion_mnist(folder: Path) -> Splits:
    """From ``folder``, from torchvision's layout in it, or from Debian's package."""
    for place in (folder, folder / "raw", folder / "FashionMNIST/raw", data.DEBIAN_FASHION_MNIST):
        if any(place.glob("train-images[-.]idx3-ubyte*")):
            return data.fashion_mnist(place)
    datasets.FashionMNIST(folder, download=True)
    return data.fashion_mnist(folder)


def cifar(classes: int, folder: Path) -> Splits:
    """From images in ``cifar-10/{train,test}/CLASS/``, or else from the publisher's files."""
    if (root := folder / f"cifar-{classes}").is_dir():
        return class_folders(root, classes, 32)
    source = {10: datasets.CIFAR10, 100: datasets.CIFAR100}[classes]
    parts = (source(folder, train=train, download=True) for train in (True, False))
    return Splits.holding_out(
        *(Split(_channels_first(p.data), torch.tensor(p.targets)) for p in parts)
    )


def svhn(folder: Path) -> Splits:
    """From images in ``svhn/{train,test}/CLASS/``, or else from the publisher's files."""
    if (root := folder / "svhn").is_dir():
        return class_folders(root, 10, 32)
    parts = (datasets.SVHN(folder, split, download=True) for split in ("train", "test"))
    return Splits.holding_out(*(Split(torch.tensor(p.data), torch.tensor(p.labels)) for p in parts))


def tiny_imagenet(folder: Path) -> Splits:
    """The published validation images serve as the test set, whose own labels are not public.

    From images in ``tiny-imagenet/{train,test}/CLASS/``, or else from the publisher's archive.
    """
    if (root := folder / "tiny-imagenet").is_dir():
        return class_folders(root, 200, 64)
    root = unpacked(
        folder / "tiny-imagenet-200", "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
    )
    train = datasets.ImageFolder(root / "train")
    rows = (line.split() for line in (root / "val/val_annotations.txt").read_text().splitlines())
    test = [(root / "val/images" / name, train.class_to_idx[label]) for name, label, *_ in rows]
    return Splits.holding_out(_shuffled(train, 64), read_images(test, "RGB", 64))


def class_folders(root: Path, classes: int, size: int) -> Splits:
    """``root/{train,test}/CLASS/`` holds the images. Classes are numbered by their sorted names."""
    parts = root / "train", root / "test"
    train, test = ({f.name for f in part.glob("[!.]*") if f.is_dir()} for part in parts)
    if train != test or len(train) != classes:
        odd = f", and {min(train ^ test)!r} is in only one" if train ^ test else ""
        raise ValueError(
            f"{root} needs the same {classes} folders of images, one for each class, in train/ and "
            f"in test/. They have {len(train)} and {len(test)}{odd}. Complete it, or remove it to "
            "use the publisher's files."
        )
    return Splits.holding_out(*(_shuffled(_VisibleImages(part), size) for part in parts))


class _VisibleImages(datasets.ImageFolder):  # type: ignore[misc]
    """Notebooks and macOS leave hidden folders and files among the images."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.samples: list[tuple[str, int]] = [
            (file, label) for file, label in self.samples if not Path(file).name.startswith(".")
        ]

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        names = sorted(f.name for f in Path(directory).glob("[!.]*") if f.is_dir())
        return names, {name: label for label, name in enumerate(names)}


def _shuffled(images: datasets.ImageFolder, size: int) -> Split:
    """In one fixed order. The files come class by class, and the last ones are held out."""
    order = np.random.RandomState(0).permutation(len(images))
    return read_images((images.samples[i] for i in order), "RGB", size)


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
        try:
            with Image.open(file) as image:
                resized = image.convert(mode).resize((size, size), Image.Resampling.LANCZOS)
        except OSError as error:
            raise ValueError(f"{file} is not a readable image ({error}). Restore it.") from None
        arrays.append(np.atleast_3d(np.asarray(resized)))
        labels.append(label)
    return Split(_channels_first(np.stack(arrays)), torch.tensor(labels))


def shift_and_flip(images: Tensor) -> Tensor:
    """The CIFAR augmentation of He et al.: up to four pixels each way, and a mirror."""
    height, width = images.shape[2:]
    draws = zip(F.pad(images, (4,) * 4), torch.randint(9, (len(images), 2)).tolist(), strict=True)
    crops = torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in draws])
    kept = torch.rand(len(images), 1, 1, 1) < 0.5  # On the CPU, so every device gets the same.
    return crops.where(kept.to(images.device), crops.flip(3))


def _channels_first(images: NDArray[np.uint8]) -> Tensor:
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()
