"""The similarity graph of a batch of embeddings."""

import torch
from torch import Tensor

from retroopt import _checks
from retroopt._graph.edges import nearest_pairs
from retroopt._graph.forms import Laplacian, form_of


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


def graph_laplacian(weights: Tensor, laplacian: Laplacian = "combinatorial") -> Tensor:
    """``D - W``, or for ``"random-walk"`` ``I - W / D``, where ``D`` holds each row's sum.

    For one-hot labels ``Y``, ``trace(Y' L Y)`` of the first is the summed combinatorial loss. With
    the second, ``(L Y)[i, y_i]`` is the ``cut`` of sample ``i``. A sample with no weight has a row
    of zeros in both.

    Example:
        >>> weights = torch.tensor([[0.0, 2.0], [2.0, 0.0]])
        >>> graph_laplacian(weights)
        tensor([[ 2., -2.],
                [-2.,  2.]])
        >>> graph_laplacian(weights, laplacian="random-walk")
        tensor([[ 1., -1.],
                [-1.,  1.]])
    """
    form_of(laplacian)
    if _checks.float_tensor("weights", weights).ndim != 2 or weights.shape != weights.T.shape:
        raise ValueError(
            f"weights must be square, got shape {tuple(weights.shape)}. Pass the result of "
            "similarity_graph()."
        )
    degrees = weights.sum(1)
    matrix = degrees.diag() - weights
    if laplacian == "combinatorial":
        return matrix
    return matrix / degrees.masked_fill(degrees == 0, 1)[:, None]


def as_points(embeddings: Tensor, normalize: bool) -> tuple[Tensor, Tensor | None]:
    """The embeddings in at least single precision and, if normalised, the lengths they had."""
    if _checks.float_tensor("embeddings", embeddings).ndim != 2 or embeddings.shape[1] == 0:
        raise ValueError(
            f"embeddings must have shape (samples, dimensions), got {tuple(embeddings.shape)}. "
            "Use embeddings.reshape(len(embeddings), -1)."
        )
    points = embeddings.to(_checks.working_dtype(embeddings))
    if not switch("normalize", normalize):
        return points, None
    lengths = torch.linalg.vector_norm(points, dim=1, keepdim=True).clamp(min=1e-12)
    return points / lengths, lengths


def switch(name: str, value: bool) -> bool:
    """A string such as ``"False"``, from a command line, would count as true."""
    return bool(_checks.one_of(name, value, (True, False)))
