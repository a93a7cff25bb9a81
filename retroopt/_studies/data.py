"""The two data sets of the built-in studies."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_GET_FASHION_MNIST = (
    "Install Debian's dataset-fashion-mnist, or put the four files from "
    "github.com/zalandoresearch/fashion-mnist in a folder and name it with --data-dir"
)


class Split(NamedTuple):
    inputs: Tensor
    """Floats, or bytes that stand for the range 0 to 1."""
    labels: Tensor

    def batch(self, index: Tensor | slice, device: torch.device | str) -> tuple[Tensor, Tensor]:
        inputs, labels = self.inputs[index].to(device), self.labels[index].to(device)
        return inputs / 255 if inputs.dtype is torch.uint8 else inputs, labels

    def take(self, index: Tensor | slice) -> "Split":
        return Split(self.inputs[index].clone(), self.labels[index].clone())


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split

    @classmethod
    def holding_out(cls, train: Split, test: Split) -> Self:
        """The last twelfth of the training data becomes the validation data."""
        cut = len(train.labels) - max(1, len(train.labels) // 12)
        return cls(train.take(slice(cut)), train.take(slice(cut, None)), test)


def digits() -> Splits:
    """scikit-learn's 1,797 handwritten digits, in one fixed shuffle: 1,000, 297 and 500."""
    from sklearn.datasets import load_digits  # Slow to import, and workers do not need it.

    images, labels = load_digits(return_X_y=True)
    whole = Split(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(labels)))
    return Splits(*map(whole.take, order.split([1000, 297, 500])))


def fashion_mnist(folder: Path = DEBIAN_FASHION_MNIST) -> Splits:
    """55,000 images to train on, 5,000 to validate on, and the 10,000 test images."""

    def read(part: str) -> Split:
        images, labels = (
            _read_idx(folder, f"{part}-images", 3),
            _read_idx(folder, f"{part}-labels", 1),
        )
        if images.shape != (len(labels), 28, 28) or labels.max() > 9:
            raise ValueError(
                f"The {part} files in {folder} are not 28 x 28 images with one label from 0 to 9 "
                f"each. {_GET_FASHION_MNIST}."
            )
        return Split(images[:, None], labels.long())

    return Splits.holding_out(read("train"), read("t10k"))


def _read_idx(folder: Path, stem: str, dimensions: int) -> Tensor:
    name = f"{stem}-idx{dimensions}-ubyte"
    # Browsers unpack downloads, some archivers put a dot in the name, and torchvision has folders.
    places = (folder, folder / "raw", folder / "FashionMNIST" / "raw")
    names = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    candidates = (place / each for place in places for each in names)
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has no {name}.gz. {_GET_FASHION_MNIST}.")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
        values = np.frombuffer(content, np.uint8, offset=4 * (dimensions + 1))
        if magic != 0x800 + dimensions or not 0 < len(values) == math.prod(shape):
            raise ValueError("its header does not match its content")
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). {_GET_FASHION_MNIST}.") from None
    return torch.tensor(values).view(shape)
