"""A constant sparse matrix whose products are quick to differentiate."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Sparse:
    """torch would transpose the matrix at each backward pass, which takes most of an epoch.

    Attributes:
        rows: The matrix, as CSR.
        columns: Its transpose, as CSR, with positions among the matrix's values for values.
    """

    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Sparse":
        entries = matrix.to_sparse().coalesce()
        order = torch.arange(len(entries.values()), device=matrix.device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # CSR is "in beta".
            rows = entries.to_sparse_csr()
            return cls(rows, _with_values(rows, order).to_sparse_coo().t().to_sparse_csr())

    def to(self, device: str) -> "Sparse":
        return type(self)(self.rows.to(device), self.columns.to(device))

    def dropout(self, p: float, training: bool) -> "Sparse":
        """As on the dense matrix, whose zeros would stay zero."""
        if not training or not p:
            return self
        return replace(self, rows=_with_values(self.rows, F.dropout(self.rows.values(), p)))

    def __matmul__(self, dense: Tensor) -> Tensor:
        product: Tensor = _Product.apply(self, dense)
        return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Sparse, dense: Tensor) -> Tensor:
        context.matrix = matrix
        return _times(matrix.rows, matrix.rows.values(), dense)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        rows, columns = context.matrix.rows, context.matrix.columns
        return None, _times(columns, rows.values().index_select(0, columns.values()), gradient)


def _times(pattern: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return F.embedding_bag(
        pattern.col_indices(),
        dense.detach().contiguous(),
        pattern.crow_indices(),
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


def _with_values(pattern: Tensor, values: Tensor) -> Tensor:
    indices = pattern.crow_indices(), pattern.col_indices()
    return torch.sparse_csr_tensor(*indices, values, pattern.shape, check_invariants=False)
