"""The similarity graph of a batch of embeddings."""

import torch
from torch import Tensor

from retroopt import _checks

_SEARCH_ELEMENTS = 1 << 22


def similarity_graph(
    embeddings: Tensor, *, alpha: float = 1.0, normalize: bool = True, neighbors: int | None = None
) -> Tensor:
    """The dense weights ``exp(-alpha * ||f_i - f_j||)`` behind :func:`graph_smoothness_loss`.

    The diagonal is zero. With ``neighbors``, so is every pair in which neither is among the other's
    nearest.

    Example:
        >>> similarity_graph(torch.tensor([[0.0], [1.0]]), normalize=False)
        tensor([[0.0000, 0.3679],
                [0.3679, 0.0000]])
    """
    points = as_points(embeddings, normalize)[0] * _checks.positive("alpha", alpha)
    edges = ~torch.eye(len(points), dtype=torch.bool, device=points.device)
    if (neighbors := _checks.count_or_none("neighbors", neighbors)) is not None:
        edges = torch.zeros_like(edges).index_put(nearest_pairs(points, neighbors), edges.any())
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    return (-distances).exp() * (edges | edges.T)


def graph_laplacian(weights: Tensor) -> Tensor:
    """``L = D - W``. For one-hot labels ``Y``, ``trace(Y' L Y)`` is the summed smoothness loss.

    Example:
        >>> graph_laplacian(torch.tensor([[0.0, 2.0], [2.0, 0.0]]))
        tensor([[ 2., -2.],
                [-2.,  2.]])
    """
    if _checks.float_tensor("weights", weights).ndim != 2 or weights.shape != weights.T.shape:
        raise ValueError(
            f"weights must be square, got shape {tuple(weights.shape)}. Pass the result of "
            "similarity_graph()."
        )
    return weights.sum(1).diag() - weights


def as_points(embeddings: Tensor, normalize: bool) -> tuple[Tensor, Tensor | None]:
    """The embeddings in at least single precision and, if normalised, the lengths they had."""
    if _checks.float_tensor("embeddings", embeddings).ndim != 2 or embeddings.shape[1] == 0:
        raise ValueError(
            f"embeddings must have shape (samples, dimensions), got {tuple(embeddings.shape)}. "
            "Use embeddings.reshape(len(embeddings), -1)."
        )
    points = embeddings.to(_checks.working_dtype(embeddings))
    if not normalize:
        return points, None
    lengths = torch.linalg.vector_norm(points, dim=1, keepdim=True).clamp(min=1e-12)
    return points / lengths, lengths


@torch.no_grad()
def nearest_pairs(points: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """The pairs ``i < j`` in which either is among the other's nearest."""
    count = len(points)
    rows = torch.arange(count, device=points.device)
    if count < 2:
        return rows[:0], rows[:0]
    # Distances from a matrix product cancel badly, and single precision would misrank them.
    points = points.double() - points.double().mean(0)
    nearest = []
    for block in rows.split(max(1, _SEARCH_ELEMENTS // count)):
        distances = torch.cdist(points[block], points).scatter_(1, block[:, None], torch.inf)
        nearest.append(distances.topk(min(neighbors, count - 1), largest=False).indices)
    own, other = rows[:, None], torch.cat(nearest)
    pairs = (own.minimum(other) * count + own.maximum(other)).unique()
    return pairs // count, pairs % count
