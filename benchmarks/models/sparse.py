"""A constant sparse matrix whose products are quick to differentiate."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class _Pattern(NamedTuple):
    """As in CSR: each entry's column, and where each row starts and the last one ends."""

    columns: Tensor
    starts: Tensor

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns,
            dense.detach().contiguous(),
            self.starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )


class Sparse(NamedTuple):
    """torch would transpose the matrix at each backward pass, which takes most of an epoch."""

    values: Tensor
    pattern: _Pattern
    transposed: _Pattern
    order: Tensor
    """Where each entry of the transpose is among the values."""

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        entries = matrix.to_sparse().coalesce()
        rows, columns = entries.indices()
        ordered, order = columns.sort(stable=True)
        row_starts, column_starts = (
            torch.searchsorted(each, torch.arange(size + 1))
            for each, size in zip((rows, ordered), matrix.shape, strict=True)
        )
        patterns = _Pattern(columns, row_starts), _Pattern(rows[order], column_starts)
        return cls(entries.values(), *patterns, order)

    @property
    def width(self) -> int:
        return len(self.transposed.starts) - 1

    def to(self, device: str) -> Self:
        own, transposed = (_Pattern(*(x.to(device) for x in pattern)) for pattern in self[1:3])
        return type(self)(self.values.to(device), own, transposed, self.order.to(device))

    def dropout(self, p: float, training: bool) -> Self:
        """As on the dense matrix, whose zeros would stay zero."""
        return self._replace(values=F.dropout(self.values, p, training))

    def __matmul__(self, dense: Tensor) -> Tensor:
        product: Tensor = _Product.apply(self, dense)
        return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Sparse, dense: Tensor) -> Tensor:
        context.matrix = matrix
        return matrix.pattern.times(matrix.values, dense)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        matrix = context.matrix
        return None, matrix.transposed.times(matrix.values.index_select(0, matrix.order), gradient)
