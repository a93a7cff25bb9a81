"""Give a data set's samples the indices that the memory needs."""

from collections.abc import Sized
from typing import Any, TypeVar, cast

from torch.utils.data import Dataset, IterableDataset

T = TypeVar("T")


class WithIndex(Dataset[tuple[int, T]]):
    """Make a map-style data set yield ``(index, item)``.

    Wrap last, after any ``Subset``, so that the indices run from 0 to ``len(dataset) - 1``.

    Example:
        >>> WithIndex(["cat", "dog"])[1]
        (1, 'dog')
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

    def __getitem__(self, index: int) -> tuple[int, T]:
        item = self.dataset[index]
        return index % len(self), item

    def __getitems__(self, indices: list[int]) -> list[tuple[int, Any]]:
        """Keep the batched reads of data sets that have them."""
        read_batch = getattr(self.dataset, "__getitems__", None)
        items = read_batch(indices) if read_batch else [self.dataset[i] for i in indices]
        return [(i % len(self), item) for i, item in zip(indices, items, strict=True)]
