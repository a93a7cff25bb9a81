"""Which pairs a sparse graph joins: near neighbours, or those that a miner chose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from retroopt import _checks

Edges = tuple[Tensor, Tensor]
"""The two ends of each pair. Each pair comes once, with the lower index first."""

_SEARCH_ELEMENTS = 1 << 22


@torch.no_grad()
def nearest_pairs(points: Tensor, neighbors: int) -> Edges:
    """The pairs in which either is among the other's nearest."""
    count, device = len(points), points.device
    rows = torch.arange(count, device=device)
    if count < 2:
        return rows[:0], rows[:0]
    # Distances from a matrix product cancel badly, and single precision would misrank them.
    points = (points.cpu() if points.is_mps else points).double()  # MPS has no float64.
    points = points - points.mean(0)
    nearest = []
    for block in rows.to(points.device).split(max(1, _SEARCH_ELEMENTS // count)):
        distances = torch.cdist(points[block], points).scatter_(1, block[:, None], torch.inf)
        nearest.append(distances.topk(min(neighbors, count - 1), largest=False).indices)
    return _each_once(rows[:, None], torch.cat(nearest).to(device), count)


def mined_pairs(indices_tuple: Sequence[Tensor], labels: Tensor) -> Edges:
    """The pairs in pytorch-metric-learning's triplets, or in its positive and negative pairs."""
    if not (
        isinstance(indices_tuple, tuple | list)
        and len(indices_tuple) in (3, 4)
        and all(isinstance(part, Tensor) and part.ndim == 1 for part in indices_tuple)
        and all(_checks.holds_integers(part) or len(part) == 0 for part in indices_tuple)
    ):
        raise TypeError(
            "indices_tuple must be a miner's vectors of indices: (anchors, positives, negatives), "
            f"or (anchors, positives, anchors, negatives). Got {indices_tuple!r:.80}."
        )
    parts = [part.to(labels.device, torch.int64) for part in indices_tuple]
    anchors, positives, others, negatives = *parts[:2], parts[2 * (len(parts) == 4)], parts[-1]
    if len(anchors) != len(positives) or len(others) != len(negatives):
        raise ValueError(
            f"indices_tuple has vectors of lengths {[len(part) for part in parts]}. Give each "
            "anchor one partner."
        )
    ends = torch.stack([torch.cat([anchors, others]), torch.cat([positives, negatives])])
    if ((ends < 0) | (ends >= len(labels))).any():
        raise ValueError(
            f"indices_tuple points outside the {len(labels)} samples. Mine it from this batch."
        )
    kin = labels[ends[0]] == labels[ends[1]]
    if not kin[: len(anchors)].all() or kin[len(anchors) :].any():
        raise ValueError(
            "indices_tuple has a positive of another class, or a negative of the anchor's own. "
            "Mine it with the labels that the loss gets."
        )
    first, second = ends[:, ends[0] != ends[1]]
    return _each_once(first, second, len(labels))


def _each_once(first: Tensor, second: Tensor, count: int) -> Edges:
    pairs = (first.minimum(second) * count + first.maximum(second)).unique()
    return pairs // count, pairs % count
