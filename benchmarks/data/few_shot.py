"""Few-shot data. No class is in more than one of the three splits."""

import io
import zipfile
from itertools import groupby
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from benchmarks.data import images
from benchmarks.data.files import fetched, unpacked
from retroopt._studies.data import Split, Splits

_OMNIGLOT = (
    "https://raw.githubusercontent.com/brendenlake/omniglot/"
    "057f034baf2ecb8530bc5710e5a23584d2a519cc/python/"
)
_CUB = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"


def omniglot(folder: Path) -> Splits:
    """The evaluation alphabets are the test set. The last twelfth of the rest validates."""

    def read(name: str) -> Split:
        with zipfile.ZipFile(fetched(folder / "omniglot" / name, _OMNIGLOT + name)) as archive:
            files = sorted(n for n in archive.namelist() if PurePosixPath(n).match("[0-9]*.png"))
            characters = groupby(files, lambda file: PurePosixPath(file).parent)
            samples = (
                (io.BytesIO(archive.read(file)), label)
                for label, (_, drawings) in enumerate(characters)
                for file in drawings
            )
            pictures, labels = images.read_images(samples, "L", 28)
        return Split(255 - pictures, labels)

    background = read("images_background.zip")
    classes = int(background.labels.max()) + 1
    held_out = background.labels >= classes - max(1, classes // 12)
    parts = _classes(background, ~held_out), _classes(background, held_out)
    return Splits(*parts, read("images_evaluation.zip"))


def cub(size: int, folder: Path) -> Splits:
    """Split as by Chen et al. (2019): even classes to train on, and the odd ones in turn."""
    species = sorted((unpacked(folder / "CUB_200_2011", _CUB) / "images").glob("[0-9]*"))
    files = (
        (f, label) for label, kind in enumerate(species) for f in sorted(kind.glob("[!.]*.jpg"))
    )
    whole = images.read_images(files, "RGB", size)
    masks = whole.labels % 2 == 0, whole.labels % 4 == 1, whole.labels % 4 == 3
    return Splits(*(_classes(whole, mask) for mask in masks))


def generated() -> Splits:
    whole = images.generated((1, 28, 28), classes=15, samples=102).train
    return Splits(*(_classes(whole, whole.labels // 5 == part) for part in range(3)))


def _classes(whole: Split, mask: Tensor) -> Split:
    """Some classes, numbered from zero."""
    return Split(whole.inputs[mask], torch.unique(whole.labels[mask], return_inverse=True)[1])
