"""Give a data set's samples the indices that the memory needs."""

from collections.abc import Sized
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


class WithIndex[T](Dataset[tuple[Any, T]]):
    """Make a map-style data set yield ``(index, item)``.

    Wrap last, after any ``Subset``, so that the indices run from 0 to ``len(dataset) - 1``. A
    slice, list, array or mask that the data set accepts gives a tensor of indices.

    Example:
        >>> WithIndex(["cat", "dog"])[1]
        (1, 'dog')
        >>> WithIndex(["cat", "dog"])[::-1]
        (tensor([1, 0]), ['dog', 'cat'])
    """

    def __init__(self, dataset: Dataset[T]) -> None:
        indexable = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
        if isinstance(dataset, IterableDataset) or not indexable:
            raise TypeError(
                f"dataset must have __getitem__ and __len__, got {type(dataset).__name__}. "
                "A stream has no indices: yield your own with each sample, or use the snapshot."
            )
        self.dataset = dataset

    def __len__(self) -> int:
        return len(cast(Sized, self.dataset))

    def __getitem__(self, key: Any) -> tuple[Any, T]:
        item = self.dataset[key]
        return self._positions(key), item

    def __getitems__(self, keys: list[Any]) -> list[tuple[Any, Any]]:
        """Keep the batched reads of data sets that have them."""
        read_batch = getattr(self.dataset, "__getitems__", None)
        items = read_batch(keys) if read_batch else [self.dataset[key] for key in keys]
        return list(zip(map(self._positions, keys), items, strict=True))

    def _positions(self, key: Any) -> int | torch.Tensor:
        if isinstance(key, Integral):
            return int(key) % len(self)
        if isinstance(key, slice):
            key = range(len(self))[key]
        positions = np.asarray(key.cpu() if torch.is_tensor(key) else key)
        if positions.dtype == bool:
            positions = np.flatnonzero(positions)
        if positions.size and positions.dtype.kind not in "iu":
            raise TypeError(
                f"WithIndex takes positions in the data set, got {key!r:.80}. For other keys, "
                "such as a column's name, index its .dataset."
            )
        positions = positions.astype(np.int64) % len(self)
        return torch.from_numpy(positions) if positions.ndim else int(positions)
