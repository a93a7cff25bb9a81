"""Text classification data, as the texts themselves with their class numbers."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.data.files import fetched

_RAW = "https://raw.githubusercontent.com/"
_BANKING = (
    _RAW + "PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/"
    "banking_data/"
)
_NEWS = _RAW + "hhf-hd/NoisyAG-News/94f5e5b24d49a64c0128caf90247869f991bd7c0/dataset/"
_REMEDY = "Remove it to download it again."


class Texts(NamedTuple):
    texts: list[str]
    labels: Tensor
    true_labels: Tensor
    """The same as ``labels``, unless the publisher gives both."""


class Corpus(NamedTuple):
    train: Texts
    test: Texts
    classes: list[str]


def banking77(folder: Path) -> Corpus:
    """Casanueva et al.'s banking queries: 10,003 to train on and 3,080 to test, in 77 intents."""
    paths = [fetched(folder / "banking77" / n, _BANKING + n) for n in ("train.csv", "test.csv")]
    parts = [_columns(path, ("text", "category")) for path in paths]
    classes = sorted(set(parts[0][1]))

    def numbered(path: Path, texts: list[str], categories: list[str]) -> Texts:
        labels = _numbers(path, categories, classes)
        return Texts(texts, labels, labels)

    return Corpus(numbered(paths[0], *parts[0]), numbered(paths[1], *parts[1]), classes)


def noisy_ag_news(folder: Path) -> Corpus:
    """10,000 news texts as crowd workers labelled them, and AG News's 7,600 test texts.

    The training texts are the publisher's validation part at the medium level of noise.
    """

    def read(name: str) -> Texts:
        path = fetched(folder / "noisy_ag_news" / name, _NEWS + name)
        texts, *labels = _columns(path, ("text", "label", "gt"))
        return Texts(texts, *(_numbers(path, column, "0123") for column in labels))

    classes = ["world", "sports", "business", "science and technology"]
    return Corpus(read("samples10000valMed.csv"), read("samplesTest.csv"), classes)


def _columns(path: Path, names: Sequence[str]) -> list[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, strict=True)
            if missing := [name for name in names if name not in (reader.fieldnames or ())]:
                raise ValueError(f"it lacks the columns {missing}")
            rows = []
            for row in reader:
                if None in row or not all(row[name] for name in names):
                    raise ValueError(f"line {reader.line_num} does not match the header")
                rows.append(row)
        if not rows:
            raise ValueError("it has no rows")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} is not the publisher's file: {error}. {_REMEDY}") from None
    return [[row[name] for row in rows] for name in names]


def _numbers(path: Path, labels: list[str], classes: Sequence[str]) -> Tensor:
    number = {name: position for position, name in enumerate(classes)}
    if unknown := sorted(set(labels) - set(number)):
        raise ValueError(f"{path} has the unknown class {unknown[0]!r}. {_REMEDY}")
    return torch.tensor([number[label] for label in labels])
