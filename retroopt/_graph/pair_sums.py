"""The sum of ``exp(-distance)`` over pairs of points, with its gradient in closed form.

For a pair at distance ``d``, the gradient at ``a`` is ``c * (b - a)`` with ``c = exp(-d) / d``. It
is gathered while the sum is, so nothing of the size of all pairs is ever kept.
"""

import itertools
import math

import torch
from torch import Tensor

CPU_TILE, ACCELERATOR_TILE = 384, 4096  # A CPU tile stays in the cache.
_PAIR_ELEMENTS = 1 << 22


def over_listed_pairs(points: Tensor, first: Tensor, second: Tensor, gradient: Tensor) -> Tensor:
    """The sum over these pairs. Its gradient is added to ``gradient``."""
    total = points.new_zeros(())
    size = max(1, _PAIR_ELEMENTS // points.shape[1])
    for i, j in zip(first.split(size), second.split(size), strict=True):
        difference = points[j] - points[i]
        distance = difference.norm(dim=1, keepdim=True)
        similarity = (-distance).exp()
        total += similarity.sum()
        # Points that coincide have no direction to part in.
        pull = difference.div_(distance.masked_fill(distance == 0, 1)).mul_(similarity)
        gradient.index_add_(0, i, pull).index_add_(0, j, pull, alpha=-1)
    return total


def over_different_classes(
    points: Tensor, labels: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The sum over unordered pairs of different classes, and if wanted its gradient."""
    count, size = points.shape[0], CPU_TILE if points.is_cpu else ACCELERATOR_TILE
    if count <= size:
        return _over_tiles(points, labels, size, with_gradient)
    size = math.ceil(count / math.ceil(count / size))  # No sliver at the end.
    labels, order = labels.sort()  # Most tiles then hold no pair of one class, and need no mask.
    total, gradient = _over_tiles(points.index_select(0, order), labels, size, with_gradient)
    return total, torch.empty_like(gradient).index_copy_(0, order, gradient)


def _over_tiles(
    points: Tensor, labels: Tensor, size: int, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    centred = points - points.mean(0)
    norms = (centred * centred).sum(1, keepdim=True)
    too_close = _cancellation_limit(norms)
    gradient = torch.zeros_like(points)
    pulls = torch.zeros_like(norms)  # Each point's sum of c.
    parts = (centred, norms, labels, gradient, pulls)
    blocks = [parts] if len(points) <= size else zip(*(p.split(size) for p in parts), strict=True)
    sums = []

    for (top, a), (side, b) in itertools.combinations_with_replacement(enumerate(blocks), 2):
        (a_points, a_norms, a_labels, a_gradient, a_pulls) = a
        (b_points, b_norms, b_labels, b_gradient, b_pulls) = b
        squared = (a_norms + b_norms.T).addmm_(a_points, b_points.T, alpha=-2)
        kept = None
        if top == side or a_labels[-1] == b_labels[0]:
            kept = torch.ne(a_labels[:, None], b_labels, out=torch.empty_like(squared))
            # Lifts the others clear of zero. Infinity would do, but exp is slow on it.
            squared.add_(1 - kept, alpha=1 + 2 * too_close)
        if squared.amin().item() <= too_close:
            close = squared <= too_close
            if top == side:
                close = close | close.T
            i, j = (close.triu() if top == side else close).nonzero().unbind(1)
            sums.append(over_listed_pairs(points, i + top * size, j + side * size, gradient))
            squared.masked_fill_(close, 1.0)
            kept = ~close if kept is None else kept.masked_fill_(close, 0.0)
        distance = squared.sqrt_()
        similarity = distance.neg().exp_()
        if kept is not None:
            similarity.mul_(kept)
        sums.append(similarity.sum() / 2 if top == side else similarity.sum())
        if with_gradient:
            coefficients = similarity.div_(distance)
            a_gradient.addmm_(coefficients, b_points)
            a_pulls.add_(coefficients.sum(1, keepdim=True))
            if top != side:
                b_gradient.addmm_(coefficients.T, a_points)
                b_pulls.add_(coefficients.sum(0)[:, None])

    total = sums[0] if len(sums) == 1 else torch.stack(sums).sum()
    return total, gradient.addcmul_(pulls, centred, value=-1)


def _cancellation_limit(norms: Tensor) -> float:
    """The squared distance under which ``|a|^2 + |b|^2 - 2 a.b`` is too coarse, and a - b is used.

    The sum is off by about ``eps * |a|^2``. That must be small beside the squared distance, for the
    gradient's direction, and beside the distance, for ``exp`` to be right wherever it matters.
    """
    largest: float = norms.max().item()
    coarse = 1e4 * torch.finfo(norms.dtype).eps * largest
    return max(2e-4 * largest, min(coarse, 20.0) ** 2)
