"""Carry each sample's index past the collator, which never sees it."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from retroopt._data import WithIndex

INDEX = "retroopt_index"


def add_indices(loader: Any) -> Any:
    """Make a finished loader put ``INDEX`` in each batch, where its rows have positions.

    By now the columns are chosen and the sampler has measured the data set, so neither can change.
    """
    inner = getattr(loader, "base_dataloader", loader)  # Accelerate's loaders hold torch's.
    if not isinstance(inner, DataLoader) or isinstance(inner.dataset, IterableDataset | _Indexed):
        return loader
    if inner.batch_sampler is not None:
        # A loader refuses a new data set, lest its sampler not fit. This one has the same length.
        vars(inner).update(dataset=_Indexed(inner.dataset), collate_fn=_Collator(inner.collate_fn))
    return loader


def required(index: Tensor | None, user: str) -> Tensor:
    if index is None:
        raise ValueError(
            f"{user} needs each sample's position in train_dataset. A stream has none, and a "
            "collator that packs, drops or sorts samples loses them. Use a data set with a length "
            "and a collator that keeps the rows, or train with memory='classes' or the snapshot "
            "and no audit."
        )
    return index


class _Indexed(WithIndex[Any]):
    def __getattr__(self, name: str) -> Any:
        """Accelerate and callbacks look for the data set's own methods, such as ``set_epoch``."""
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


@dataclass
class _Collator:
    collate: Callable[[list[Any]], Any]

    def __call__(self, pairs: Sequence[tuple[int, Any]]) -> Any:
        index, samples = zip(*pairs, strict=True)
        classes = list(map(_class_of, samples))  # First, because some collators take them out.
        batch = self.collate(list(samples))
        if isinstance(batch, MutableMapping) and _keeps_rows(batch.get("labels"), classes):
            batch = copy(batch)
            batch[INDEX] = torch.tensor(index)
        return batch


def _class_of(sample: object) -> int | None:
    label = sample.get("labels", sample.get("label")) if isinstance(sample, Mapping) else None
    label = label.item() if isinstance(label, Tensor) and label.numel() == 1 else label
    return int(label) if isinstance(label, Integral) else None


def _keeps_rows(labels: object, classes: list[Any]) -> bool:
    """As far as the labels show."""
    if not isinstance(labels, Tensor) or not labels.ndim:
        return True
    if None in classes or labels.numel() != len(classes):
        return len(labels) == len(classes)
    collated = labels.flatten().tolist()
    return collated == classes or sorted(collated) != sorted(classes)
